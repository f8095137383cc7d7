"""The hierarchy of a graph's blocks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase

from workbench.analysis.blocks.block import Block, Item
from workbench.analysis.blocks.dataflow import Dataflow
from workbench.analysis.blocks.scopes import group_by_scope
from workbench.analysis.blocks.structure import MAX_CHILDREN, StructureGrouper
from workbench.graph import Graph, Tensor

MAX_FLAT_OPS = 100  # by default, a graph of up to this many ops has no blocks
MAX_TOP_LEVEL_NODES = 30  # with the inputs and outputs, unless they leave too few for the ops
_MIN_TOP_LEVEL_ITEMS = 6
_MAX_SCOPE_SHARE = 1 / 3  # a top-level scope with more of the ops is replaced by its children


@dataclass
class BlockTree:
    """`items` is the top level. `blocks` holds every block, each before those inside it."""

    dataflow: Dataflow
    items: list[Item]
    blocks: list[Block]

    @cached_property
    def boundaries(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        """For each block, the tensors that enter it and those that leave it."""
        return [self.dataflow.find_boundary(block.ops) for block in self.blocks]


def build_block_tree(
    graph: Graph, families: Sequence[str], is_grouped: bool | None = None
) -> BlockTree:
    """Group the ops of `graph`, each of which has one of `families`.

    Args:
        is_grouped: False for a tree with no blocks. None groups only above `MAX_FLAT_OPS` ops.
    """
    dataflow = Dataflow(graph)
    if not (len(graph.ops) > MAX_FLAT_OPS if is_grouped is None else is_grouped):
        return BlockTree(dataflow, list(range(len(graph.ops))), [])
    free_count = MAX_TOP_LEVEL_NODES - len(graph.inputs) - len(graph.outputs)
    max_count = min(max(free_count, _MIN_TOP_LEVEL_ITEMS), MAX_CHILDREN)
    grouper = StructureGrouper(dataflow, families)
    items = list(_unwrap_large_scopes(group_by_scope(dataflow), len(graph.ops)))
    items = grouper.group_items(items, max_count)
    blocks = list(_iterate_blocks(items, None))
    for index, block in enumerate(blocks):
        block.index = index
        if block.kind == "repeat" and _is_mostly_named(block, _list_scopes(block)):
            block.kind = "segment"  # the file's names say more than a letter would
    _name_repeats([block for block in blocks if block.kind == "repeat"], grouper)
    for block in blocks:
        if block.kind == "segment":
            block.name = _name_segment(block)
    return BlockTree(dataflow, items, blocks)


def _unwrap_large_scopes(items: list[Item], op_count: int) -> Iterator[Item]:
    """Show a transformer's layers at the top level, rather than one block named "encoder"."""
    for item in items:
        if isinstance(item, int) or len(item.ops) <= _MAX_SCOPE_SHARE * op_count:
            yield item
            continue
        children = [child for child in item.children if isinstance(child, Block)]
        is_dominant = len(item.ops) > (1 - _MAX_SCOPE_SHARE) * op_count
        if not is_dominant and 2 * sum(len(child.ops) for child in children) < len(item.ops):
            yield item  # most of its ops would be left without a scope
            continue
        for child in () if is_dominant else children:
            child.name = f"{item.name}/{child.name}"
        yield from _unwrap_large_scopes(item.children, op_count)


def _iterate_blocks(items: list[Item], parent: Block | None) -> Iterator[Block]:
    for item in items:
        if isinstance(item, Block):
            item.parent = parent
            yield item
            yield from _iterate_blocks(item.children, item)


def _name_repeats(repeats: list[Block], grouper: StructureGrouper) -> None:
    """Name each "repeat A.2": a letter for its sequence of op types, and its ordinal."""
    patterns: dict[int, int] = {}
    counts: Counter[int] = Counter()
    for block in sorted(repeats, key=lambda block: block.parent is not None):
        patterns.setdefault(grouper.get_signature(block), len(patterns))
    for block in repeats:
        pattern = patterns[grouper.get_signature(block)]
        counts[pattern] += 1
        cycle, letter = divmod(pattern, len(ascii_uppercase))
        block.name = f"repeat {ascii_uppercase[letter]}{cycle or ''}.{counts[pattern]}"


def _name_segment(segment: Block) -> str:
    """Name it after its first and last named blocks if those hold most ops, else after its ops."""
    named = list(_iterate_named_blocks(segment))
    if not _is_mostly_named(segment, named):
        first, last = min(segment.ops), max(segment.ops)
        is_range = last - first + 1 == len(segment.ops)
        return f"ops {first}–{last}" if is_range else f"ops among {first}–{last}"
    first_name, last_name = named[0].name, named[-1].name
    if first_name == last_name:
        return f"{first_name} …"
    shared_length = max(
        (
            index + 1
            for index, character in enumerate(first_name)
            if character in "/ ._" and last_name.startswith(first_name[: index + 1])
        ),
        default=0,
    )
    return f"{first_name} … {last_name[shared_length:]}"


def _is_mostly_named(block: Block, named: list[Block]) -> bool:
    return 3 * sum(len(child.ops) for child in named) >= 2 * len(block.ops)


def _list_scopes(block: Block) -> list[Block]:
    return [child for child in _iterate_named_blocks(block) if child.kind == "scope"]


def _iterate_named_blocks(segment: Block) -> Iterator[Block]:
    for child in segment.children:
        if isinstance(child, Block):
            yield from _iterate_named_blocks(child) if child.kind == "segment" else [child]
