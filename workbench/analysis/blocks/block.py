"""A block: a group of ops that a view can collapse into one node."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

type Item = Block | int  # a block, or the index of an op


@dataclass(eq=False)
class Block:
    """Consecutive items of one topological order, so that collapsing it never forms a cycle.

    Attributes:
        kind: "scope" for ops that share a name prefix, "repeat" for one period of a repeated op
            sequence, or "segment" for the items between two cuts that few tensors cross.
        name: The end of the scope, the repeat's label, or the segment's range.
        children: The items directly inside, in topological order.
        scope: The whole name prefix of a scope, such as "encoder/layer.0/attention".
        index: The position in `BlockTree.blocks`.
        parent: The enclosing block, or None at the top level.
        ops: The indices of all ops inside, at any depth.
    """

    kind: Literal["scope", "repeat", "segment"]
    name: str
    children: list[Item] = field(repr=False)
    scope: str = ""
    index: int = -1
    parent: Block | None = field(default=None, repr=False)
    ops: list[int] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.ops = list_ops(self.children)


def list_ops(items: Iterable[Item]) -> list[int]:
    return [op for item in items for op in (item.ops if isinstance(item, Block) else (item,))]
