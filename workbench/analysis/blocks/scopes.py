"""Blocks by name scope: the op `encoder/layer.0/Add` is in `encoder`, and there in `layer.0`."""

from collections.abc import Sequence
from itertools import pairwise, takewhile

from workbench.analysis.blocks.block import Block, Item
from workbench.analysis.blocks.dataflow import Dataflow

MIN_SCOPE_OPS = 3
_MAX_SCOPE_DEPTH = 32

type Scope = tuple[str, ...]


def split_op_name(name: str) -> list[str]:
    """Return the parts of a path. A converter joins fused ops' names with ";"; the first counts."""
    return [part for part in name.partition(";")[0].split("/") if part]


def group_by_scope(dataflow: Dataflow) -> list[Item]:
    """Return the graph's top-level items, in topological order."""
    order = dataflow.choose_order()
    scopes = _infer_scopes(dataflow, order)

    def group_ops(ops: list[int], depth: int) -> list[Item]:
        keys = {op: scopes[op][depth] if depth < len(scopes[op]) else op for op in ops}
        items: list[Item] = []
        for run in dataflow.sort_groups(keys):
            name = keys[run[0]]
            if isinstance(name, int) or len(run) < MIN_SCOPE_OPS:
                items += run
                continue
            match group_ops(run, depth + 1):
                case [Block() as only_child]:
                    only_child.name = f"{name}/{only_child.name}"
                    items.append(only_child)
                case children:
                    scope = "/".join(scopes[run[0]][: depth + 1])
                    items.append(Block("scope", name, children, scope))
        return items

    return group_ops(order, 0)


def _infer_scopes(dataflow: Dataflow, order: Sequence[int]) -> list[Scope]:
    """Return each op's scope. Ops that a converter inserted or shares take their neighbours'."""
    scopes = [tuple(split_op_name(op.name)[:-1][:_MAX_SCOPE_DEPTH]) for op in dataflow.graph.ops]
    anchors = [
        position
        for position, op in enumerate(order)
        if scopes[op] and dataflow.depends_on_input[op]
    ]
    for before, after in pairwise(anchors):
        if after > before + 1:
            common = _get_common_scope([scopes[order[before]], scopes[order[after]]])
            for op in order[before + 1 : after]:
                scopes[op] = common
    for op in reversed(order):
        if dataflow.successors[op] and not dataflow.depends_on_input[op]:
            scopes[op] = _get_common_scope([scopes[other] for other in dataflow.successors[op]])
    return scopes


def _get_common_scope(scopes: Sequence[Scope]) -> Scope:
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*scopes, strict=False))
    return tuple(parts[0] for parts in levels)
