"""The SVG of a node, with its top left corner at the origin: an op, a block or a tensor."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from workbench.analysis.blocks import Block
from workbench.backends.npu.precompiled.layer_groups import format_index_range
from workbench.graph import Op, Tensor
from workbench.graph.op_traits import OpFamily
from workbench.utils.formatting import format_count, shorten_name, shorten_text
from workbench.views.graph.layout import NODE_HEIGHT
from workbench.views.graph.npu_layers import LayerNode
from workbench.views.markup import escape_text
from workbench.views.text_metrics import estimate_text_width, truncate_text

NODE_WIDTH = 164
BLOCK_WIDTH = 200
MAX_BLOCK_WIDTH = 280
PORT_HEIGHT = 18
_PADDING = 8
_TOGGLE_WIDTH = 26
_FIRST_BASELINE, _SECOND_BASELINE = 14, 28
_COMPUTE_FAMILIES = {OpFamily.CONVOLUTION, OpFamily.DEPTHWISE, OpFamily.DENSE, OpFamily.CUSTOM}

_estimate_width = lru_cache(4096)(estimate_text_width)


class NodeStyle(NamedTuple):
    tone: str
    value: str | None  # the overlay's label, or None without an overlay
    badge: str | None


class BlockSummary(NamedTuple):
    family: str
    caption: str


class NodeSvg(NamedTuple):
    """The attributes and the content of a `<g>`."""

    attributes: str
    content: str


def _round_up_to_even(width: float) -> int:
    return 2 * ceil(width / 2)


@lru_cache(1024)
def _fit_name(name: str, max_width: float, is_bold: bool = False) -> str:
    """Return the longest end of `name` that fits `max_width`, escaped."""
    length = int(max_width / 5)
    while (width := _estimate_width(text := shorten_name(name, length), is_bold)) > max_width:
        if len(text) < 2:
            break
        length = min(len(text) - 1, ceil(len(text) * max_width / width))
    return escape_text(text)


def _format_index(op: Op) -> str:
    return format_index_range(op.layer_indices) if isinstance(op, LayerNode) else str(op.index)


def _get_note(op: Op) -> str:
    fused = str(op.attributes.get("fused_activation_function", "NONE"))
    return "opens ▸" if op.subgraphs else "" if fused == "NONE" else shorten_text(fused, 12)


def _get_name_margin(op: Op) -> float:
    """Return the pixels of a node's width that the padding and the note take from its name."""
    return 2 * _PADDING + 2 + _estimate_width(_get_note(op))


def compute_op_width(op: Op) -> int:
    index_width = _estimate_width("0" * len(_format_index(op)) + " ")
    needed = 2 * _PADDING + index_width + _estimate_width(shorten_text(op.type, 36), True)
    if isinstance(op, LayerNode):  # its name is a number, which must not be truncated
        needed = max(needed, _estimate_width(op.name) + _get_name_margin(op) + 1)
    return max(NODE_WIDTH, _round_up_to_even(needed))


def draw_op(op: Op, name: str, width: float, style: NodeStyle) -> NodeSvg:
    content = (
        f'<rect class="face" width="{width}" height="{NODE_HEIGHT}" rx="6"/>'
        f'<text class="type" x="{_PADDING}" y="{_FIRST_BASELINE}">'
        f'<tspan class="index">{_format_index(op)}</tspan>'
        f" {escape_text(shorten_text(op.type, 36))}</text>"
        + _draw_second_line(_fit_name(name, width - _get_name_margin(op)), _PADDING, style)
    )
    if note := _get_note(op):
        kind = "opens" if op.subgraphs else "fused"
        position = f'x="{width - _PADDING + 1}" y="{_SECOND_BASELINE}"'
        content += f'<text class="{kind}" {position}>{escape_text(note)}</text>'
    attributes = f'{_format_style("node", style)} data-op="{op.index}"'
    return NodeSvg(attributes, content + _draw_badge(style.badge, width))


def _format_style(kind: str, style: NodeStyle) -> str:
    state = " valued" * (style.value is not None) + " flagged" * bool(style.badge)
    return f'class="{kind}{state}" data-tone="{style.tone}"'


def _draw_second_line(escaped_name: str, x: int, style: NodeStyle) -> str:
    value = escape_text(style.value) if style.value else ""
    return (
        f'<text class="name" x="{x}" y="{_SECOND_BASELINE}">{escaped_name}</text>'
        f'<text class="value" x="{x}" y="{_SECOND_BASELINE}">{value}</text>'
    )


def _draw_badge(badge: str | None, node_width: float) -> str:
    if not badge:
        return ""
    width = _round_up_to_even(_estimate_width(badge, True) + 8)
    left = node_width - width + 4
    return (
        f'<rect class="badge" x="{left}" y="-11" width="{width}" height="14" rx="7"/>'
        f'<text class="badge" x="{left + width // 2}" y="0">{escape_text(badge)}</text>'
    )


def summarize_block(block: Block, ops: Sequence[Op], families: Sequence[str]) -> BlockSummary:
    """Characterize `block` by its commonest compute op, or else by its commonest op."""
    computing = [op for op in block.ops if families[op] in _COMPUTE_FAMILIES] or block.ops
    counts = Counter((ops[op].type, families[op]) for op in computing)
    op_type, family = counts.most_common(1)[0][0]
    type_count = sum(ops[op].type == op_type for op in block.ops)
    return BlockSummary(family, f"{format_count(len(block.ops), 'op')} · {type_count:,} {op_type}")


def compute_block_width(block: Block) -> int:
    needed = _TOGGLE_WIDTH + _estimate_width(shorten_name(block.name, 60), True) + _PADDING
    return min(max(BLOCK_WIDTH, _round_up_to_even(needed)), MAX_BLOCK_WIDTH)


def draw_block(
    block: Block, caption: str, width: int, style: NodeStyle, open_size: tuple[str, str] | None
) -> NodeSvg:
    """Draw the closed `block`, or the frame of `open_size` that surrounds its children."""
    text_width = width - _TOGGLE_WIDTH - _PADDING
    if open_size:
        shapes = (
            f'<rect class="body" width="{open_size[0]}" height="{open_size[1]}" rx="6"/>'
            f'<rect class="face" width="{open_size[0]}" height="{NODE_HEIGHT}" rx="6"/>'
        )
    else:
        shapes = (
            f'<rect class="face" width="{width}" height="{NODE_HEIGHT}" rx="6"/>'
            f'<path class="stack" d="M{width + 3} 6V{NODE_HEIGHT - 4}q0 7 -7 7H6"/>'
            + _draw_badge(style.badge, width)
        )
    content = (
        f'{shapes}<g class="toggle">'
        f'<rect width="{_TOGGLE_WIDTH - 3}" height="{NODE_HEIGHT}" rx="6"/>'
        f'<path d="{"M8 14l5 6l5 -6" if open_size else "M10 12l6 5l-6 5"}"/></g>'
        f'<text class="type" x="{_TOGGLE_WIDTH}" y="{_FIRST_BASELINE}">'
        f"{_fit_name(block.name, text_width, is_bold=True)}</text>"
        + _draw_second_line(escape_text(truncate_text(caption, text_width)), _TOGGLE_WIDTH, style)
    )
    kind = "expanded" if open_size else "node collapsed"
    return NodeSvg(f'{_format_style(kind, style)} data-block="{block.index}"', content)


def draw_terminal(tensors: Sequence[Tensor], role: str) -> NodeSvg:
    """Draw one or several inputs or outputs of the graph."""
    middle, max_width = NODE_WIDTH // 2, NODE_WIDTH - 3 * _PADDING
    title, caption = tensors[0].name or role, f"{role} · {tensors[0].type_name}"
    if len(tensors) > 1:
        title = format_count(len(tensors), role)
        caption = ", ".join(dict.fromkeys(tensor.type_name for tensor in tensors))
    content = (
        f'<rect class="face" width="{NODE_WIDTH}" height="{NODE_HEIGHT}" rx="{NODE_HEIGHT // 2}"/>'
        f'<text class="type" x="{middle}" y="{_FIRST_BASELINE}">'
        f"{_fit_name(title, max_width, is_bold=True)}</text>"
        f'<text class="name" x="{middle}" y="{_SECOND_BASELINE}">'
        f"{escape_text(truncate_text(caption, max_width))}</text>"
    )
    return NodeSvg(f'class="node terminal" {format_tensor_attributes(tensors)}', content)


def compute_port_width(label: str) -> int:
    return _round_up_to_even(_estimate_width(label) + 2 * _PADDING)


def draw_port(tensors: Sequence[Tensor], label: str) -> NodeSvg:
    """Draw the point at which `tensors` enter or leave a block."""
    width = compute_port_width(label)
    content = (
        f'<rect class="face" width="{width}" height="{PORT_HEIGHT}" rx="{PORT_HEIGHT // 2}"/>'
        f'<text x="{width // 2}" y="13">{escape_text(label)}</text>'
    )
    return NodeSvg(f'class="port" {format_tensor_attributes(tensors)}', content)


def format_tensor_attributes(tensors: Sequence[Tensor]) -> str:
    """Return the attributes of a mark that stands for `tensors`."""
    indices = " ".join(str(tensor.index) for tensor in tensors)
    return f'data-tensor="{tensors[0].index}"' + f' data-bundle="{indices}"' * (len(tensors) > 1)
