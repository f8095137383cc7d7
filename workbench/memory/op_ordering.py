"""Op scheduling: a topological order of the main graph with a lower peak of live bytes."""

from typing import NamedTuple

from workbench.graph import Graph, Network, Tensor
from workbench.graph.editor import GraphEditor, has_side_effects
from workbench.memory.buffers import align_size
from workbench.memory.liveness import is_planned

_MAX_EXPANSIONS = 20_000  # partial schedules extended in one search
_MAX_BRANCHES = 8  # ready ops tried at each step
_MAX_OPS = 5_000


class _PartialSchedule(NamedTuple):
    peak_bytes: int
    live_bytes: int
    done_mask: int  # bit `i` is set if op `i` is scheduled
    ready: tuple[int, ...]
    history: tuple | None  # a linked list: (last op index, earlier history)


def reorder_ops(network: Network) -> Network:
    """Return a copy of `network` in an order with a lower peak, or `network` if none is found.

    Tensors keep their indices.
    """
    order = _OpOrderSearch(network.main).find_order() if len(network.main.ops) <= _MAX_OPS else None
    if order is None:
        return network
    editor = GraphEditor(network)
    editor.set_op_order(network.main.ops[index] for index in order)
    return editor.finalize(keep_dead_tensors=True)


class _OpOrderSearch:
    """A beam search over sets of scheduled ops, which is exhaustive for a narrow graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._consumer_masks = dict.fromkeys(graph.tensors, 0)
        self._predecessor_masks = [0] * len(graph.ops)
        self._successors: list[list[int]] = [[] for _ in graph.ops]
        producers: dict[Tensor | None, int] = {}  # key None: the last op with side effects
        for index, op in enumerate(graph.ops):
            # Ops with side effects or without operands keep their relative order.
            effects = [None] if has_side_effects(op) or not op.operands else []
            for predecessor in {
                producers[key] for key in (*op.operands, *effects) if key in producers
            }:
                self._predecessor_masks[index] |= 1 << predecessor
                self._successors[predecessor].append(index)
            producers.update(dict.fromkeys((*op.outputs, *effects), index))
            for tensor in op.operands:
                self._consumer_masks[tensor] |= 1 << index
        for tensor in graph.outputs:
            self._consumer_masks[tensor] |= 1 << len(graph.ops)
        self._bytes = {t: align_size(t.nbytes) * is_planned(t) for t in graph.tensors}

    def find_order(self) -> list[int] | None:
        graph = self._graph
        live_bytes = sum(
            self._bytes[tensor] for tensor in set(graph.inputs) if self._consumer_masks[tensor]
        )
        ready = tuple(index for index, mask in enumerate(self._predecessor_masks) if not mask)
        file_order = _PartialSchedule(live_bytes, live_bytes, 0, ready, None)
        beam = [file_order]
        for index in range(len(graph.ops)):
            file_order = self._schedule_op(file_order, index)
            extended = [
                self._schedule_op(old, op) for old in beam for op in old.ready[:_MAX_BRANCHES]
            ]
            extended.sort(key=lambda partial: (partial.peak_bytes, partial.live_bytes))
            distinct: dict[int, _PartialSchedule] = {}
            for partial in extended:
                distinct.setdefault(partial.done_mask, partial)
            beam = list(distinct.values())[: max(1, _MAX_EXPANSIONS // len(graph.ops))]
        if beam[0].peak_bytes >= file_order.peak_bytes:
            return None
        order, history = [], beam[0].history
        while history:
            index, history = history
            order.append(index)
        return order[::-1]

    def _schedule_op(self, partial: _PartialSchedule, index: int) -> _PartialSchedule:
        op = self._graph.ops[index]
        done_mask = partial.done_mask | 1 << index
        step_bytes = partial.live_bytes + sum(self._bytes[tensor] for tensor in op.outputs)
        dead = [t for t in {*op.operands, *op.outputs} if not self._consumer_masks[t] & ~done_mask]
        unblocked = [
            successor
            for successor in self._successors[index]
            if not self._predecessor_masks[successor] & ~done_mask
        ]
        ready = (*unblocked, *(other for other in partial.ready if other != index))
        live_bytes = step_bytes - sum(self._bytes[tensor] for tensor in dead)
        return _PartialSchedule(
            max(partial.peak_bytes, step_bytes),
            live_bytes,
            done_mask,
            ready,
            (index, partial.history),
        )
