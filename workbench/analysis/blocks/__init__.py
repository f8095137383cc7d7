"""Nested blocks of ops, by name scope and by repeated structure."""

from workbench.analysis.blocks.block import Block, Item, list_ops
from workbench.analysis.blocks.tree import BlockTree, build_block_tree

__all__ = ["Block", "BlockTree", "Item", "build_block_tree", "list_ops"]
