"""Layout assignment: preferences flow backward from consumers, and choices are made forward."""

import math
from collections.abc import Sequence

from workbench.graph import Shape, Tensor
from workbench.transforms.convert.emitter import Emitter
from workbench.transforms.convert.layout import Layout, choose_stored_shapes
from workbench.transforms.convert.terms import CONVOLUTIONS, Term, TermGraph

# Ops whose builtins read row-major operands. Every other op works in any order of its axes.
_ROW_MAJOR_OPS = (
    *CONVOLUTIONS,
    *("avg_pool2d", "max_pool2d", "resize_nearest", "resize_bilinear", "matmul", "gather"),
    *("depth_to_space", "space_to_depth"),
)
_INNERMOST_AXIS_OPS = ("softmax", "log_softmax", "local_normalization", "argsort")


def find_preferred_layouts(
    graph: TermGraph, output_layouts: Sequence[Layout]
) -> dict[Term, Layout]:
    """Return, for each term, the layout that its first consumer would read without a transpose.

    An axis stays split into digits only if all consumers agree.
    """
    preferred = dict(zip(graph.outputs, output_layouts, strict=True))
    for term in reversed(graph.terms):
        for operand in term.data_inputs:
            layout = _get_operand_preference(term, operand, preferred.get(term))
            if (other := preferred.get(operand)) and other.runs != layout.runs:
                layout = layout.merge_digits(range(len(operand.shape)))
            preferred[operand] = layout
    return preferred


def _get_operand_preference(term: Term, operand: Term, layout: Layout | None) -> Layout:
    row_major = Layout.create(operand.shape)
    if layout is None or term.op in _ROW_MAJOR_OPS or 0 in term.shape:
        return row_major
    if term.op == "transpose":
        return layout.untranspose(term.attributes["perms"])
    if term.op == "reshape":
        return layout.reshape(operand.shape) or row_major
    if len(operand.shape) != len(term.shape):
        return row_major
    if term.op in _INNERMOST_AXIS_OPS:
        layout = layout.merge_digits([term.attributes["axis"]])
        layout = layout.move_innermost(term.attributes["axis"])
    if term.op != "concat" and sum(x.data is None for x in term.inputs) > 1:
        layout = layout.merge_digits(range(len(term.shape)))  # the other operand may not follow
    return layout.resize(operand.shape)


def choose_layout(emitter: Emitter, term: Term, axes: Sequence[int] = ()) -> Layout:
    """Return the layout of `term`, with one digit for each of `axes`, that is cheapest to reach."""
    operands = [x for x in term.data_inputs if x.data is None]
    preferred = emitter.preferred_layouts.get(term) or Layout.create(term.shape)
    operands.sort(key=lambda x: -math.prod(x.shape))
    layouts = [emitter.get_layout(x).merge_digits(axes).resize(term.shape) for x in operands]
    if len(set(layouts)) == 1 and operands[0].shape == operands[-1].shape == term.shape:
        return layouts[0]

    def compute_cost(layout: Layout) -> tuple[int, ...]:
        moved = [x for x in operands if not emitter.find_tensor(x, layout.resize(x.shape))]
        later_count = int(layout.runs != preferred.runs)
        return len(moved) + later_count, len(moved), sum(math.prod(x.shape) for x in moved)

    return min(dict.fromkeys([*layouts, preferred.merge_digits(axes)]), key=compute_cost)


def read_operands(
    emitter: Emitter,
    layout: Layout,
    operands: Sequence[Term],
    result_shape: Shape,
    axes: Sequence[int] = (),
) -> tuple[list[Tensor], Shape, dict[int, int]]:
    """Return `operands` in `layout`, the stored shape of the result, and each axis's dimension."""
    layouts = [layout.resize(x.shape) for x in operands]
    found = map(emitter.find_tensor, operands, layouts, strict=True)
    current_shapes = (*(tensor and tensor.shape for tensor in found), None)
    logical_shapes = (*(x.shape for x in operands), result_shape)
    shapes, dims = choose_stored_shapes(layout, logical_shapes, tuple(axes), current_shapes)
    return (
        list(map(emitter.get_tensor, operands, layouts, shapes[:-1], strict=True)),
        shapes[-1],
        dims,
    )
