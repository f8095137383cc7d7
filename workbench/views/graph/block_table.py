"""The main graph's blocks as a result."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from workbench.analysis.blocks import Block, BlockTree
from workbench.analysis.blocks.tree import MAX_FLAT_OPS
from workbench.analysis.tables import count_weight_bytes, make_dataframe
from workbench.errors import InputError
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option
from workbench.views.graph.overlays import Overlay

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = "block", "parent", "kind", "name", "scope", "op_count", "ops", "weight_bytes"


class BlockTable(Displayable):
    """The blocks of a graph view, each before those inside it, with every overlay's measures."""

    def __init__(self, tree: BlockTree, overlays: Iterable[Overlay]) -> None:
        self._tree, self._overlays = tree, list(overlays)

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per block. A block's ops and measures include those of the blocks inside it."""
        rows = (
            {
                "block": block.index,
                "parent": block.parent and block.parent.index,
                "kind": block.kind,
                "name": block.name,
                "scope": block.scope,
                "op_count": len(block.ops),
                "ops": sorted(block.ops),
                "weight_bytes": count_block_weight_bytes(self._tree, block),
            }
            for block in self._tree.blocks
        )
        table = make_dataframe(rows, _COLUMNS).astype({"parent": "Int64"})
        for overlay in self._overlays:
            table = table.assign(**overlay.blocks.columns)
        return table

    def get_terminal_table(self) -> "pd.DataFrame":
        return self.table.drop(columns="ops")

    def summary(self) -> str:
        blocks = self._tree.blocks
        if blocks:
            top_count = sum(block.parent is None for block in blocks)
            return f"{format_count(len(blocks), 'block')}, {top_count:,} at the top level."
        return (
            f"No blocks. A graph of up to {MAX_FLAT_OPS} ops has them only with "
            f"{format_option('blocks', True)}."
        )


def count_block_weight_bytes(tree: BlockTree, block: Block) -> int:
    ops = tree.dataflow.graph.ops
    return count_weight_bytes(tensor for op in block.ops for tensor in ops[op].operands)


def find_blocks(tree: BlockTree, key: object) -> list[Block]:
    """Return the block with the index `key`, or those with the name or the scope `key`."""
    blocks = tree.blocks
    found = [
        block
        for block in blocks
        if not isinstance(key, bool) and key in (block.index, block.name, block.scope or block.name)
    ]
    if not found:
        example = f", such as {blocks[0].name!r}" if blocks else ""
        raise InputError(
            f"block must be an index, a name or a scope in .blocks.table{example}, "
            f"got {key!r:.60}. The graph has {format_count(len(blocks), 'block')}."
        )
    return found
