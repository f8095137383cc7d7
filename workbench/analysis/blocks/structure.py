"""Blocks by structure, which needs no names: tandem repeats of op types, and narrow cuts."""

import math
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from workbench.analysis.blocks.block import Block, Item, list_ops
from workbench.analysis.blocks.dataflow import Dataflow
from workbench.graph import Tensor
from workbench.graph.op_traits import OpFamily

MAX_CHILDREN = 24
_TARGET_CHILDREN = 12  # of a level that must be divided
_MIN_SEGMENT_ITEMS = 9  # on average
_MIN_REPEAT_OPS = 6
_MIN_REPEAT_COVERAGE = 1 / 8  # of a level's items
_MAX_PERIOD = 2048  # in items; it keeps the search linear
# A cut costs 1 per tensor that crosses it. These break ties in favour of the start of a layer.
_COST_BEFORE: dict[str, float] = dict.fromkeys(
    (OpFamily.ACTIVATION, OpFamily.ELEMENTWISE, OpFamily.CONVERSION), 0.6
)
_COST_AFTER: dict[str, float] = dict.fromkeys((OpFamily.DATA_MOVEMENT, OpFamily.DEPTHWISE), 0.3)
_IMBALANCE_COST = 0.5  # for a cut that is one whole segment away from the even division


class Repeat(NamedTuple):
    """The items from `start` to `stop` have the same signature every `period` items."""

    start: int
    stop: int
    period: int


def find_tandem_repeats(signatures: Sequence[int], min_length: float) -> list[Repeat]:
    """Return the maximal runs of two or more periods, longest first, then by period."""
    values = np.array(signatures)
    repeats: dict[tuple[int, int], int] = {}
    for period in range(1, min(len(values) // 2, _MAX_PERIOD) + 1):
        matches = (values[period:] == values[:-period]).tobytes() + b"\0"
        needle, end = b"\1" * max(period, math.ceil(min_length) - period), 0
        while (start := matches.find(needle, end)) >= 0:
            end = matches.index(b"\0", start)
            repeats.setdefault((start, end + period), period)
    found = [Repeat(start, stop, period) for (start, stop), period in repeats.items()]
    return sorted(found, key=lambda repeat: (repeat.start - repeat.stop, repeat.period))


class StructureGrouper:
    """Groups items until no level has more than `MAX_CHILDREN`. It never reorders them."""

    def __init__(self, dataflow: Dataflow, families: Sequence[str]) -> None:
        self._dataflow, self._families = dataflow, families
        self._signatures: dict[Hashable, int] = {}
        self._op_signatures = [
            self._intern((op.type, len(operands)))
            for op, operands in zip(dataflow.graph.ops, dataflow.operands, strict=True)
        ]

    def _intern(self, key: Hashable) -> int:
        return self._signatures.setdefault(key, len(self._signatures))

    def get_signature(self, item: Item) -> int:
        """Return a number that is equal for items with the same op types and operand counts."""
        if isinstance(item, int):
            return self._op_signatures[item]
        return self._intern(tuple(self._op_signatures[op] for op in item.ops))

    def group_items(self, items: list[Item], max_count: int = MAX_CHILDREN) -> list[Item]:
        """Return at most `max_count` items, and group the children of each block likewise."""
        target_count = min(max_count, _TARGET_CHILDREN)
        if len(items) > max_count:
            items = self._group_repeats(items, max_count, target_count)
        if len(items) > max_count:
            items = self._split_items(items, target_count)
        for item in items:
            if isinstance(item, Block):
                item.children = self.group_items(item.children)
        return items

    def _group_repeats(self, items: list[Item], max_count: int, target_count: int) -> list[Item]:
        """Make a block of each period, and divide the rest in proportion to its size."""
        repeats = self._select_repeats(items)
        if not repeats:
            return items
        op_count = len(list_ops(items))

        def divide(part: list[Item]) -> list[Item]:
            share = len(list_ops(part)) / op_count
            return self._split_items(part, max(1, round(target_count * share)))

        grouped: list[Item] = []
        position = 0
        period_count = sum((stop - start) // period for start, stop, period in repeats)
        for start, stop, period in repeats:
            periods = items[start:stop]
            if period > 1:
                starts = range(start, stop, period)
                periods = [Block("repeat", "", items[first : first + period]) for first in starts]
            is_crowded = len(periods) > target_count / 2 and period_count > max_count - 4
            grouped += divide(items[position:start]) + (divide(periods) if is_crowded else periods)
            position = stop
        return grouped + divide(items[position:])

    def _select_repeats(self, items: list[Item]) -> list[Repeat]:
        """Return disjoint repeats in order, each trimmed to whole periods between narrow cuts."""
        min_length = _MIN_REPEAT_COVERAGE * len(items)
        costs: list[float] = []
        selected: list[Repeat] = []
        signatures = [*map(self.get_signature, items)]
        for start, stop, period in find_tandem_repeats(signatures, min_length):
            if len(list_ops(items[start : start + period])) < _MIN_REPEAT_OPS:
                continue
            for other in selected:  # longer than this one, so it overlaps at most one end
                if other.start <= start < other.stop:
                    start = other.stop
                elif start < other.start < stop:
                    stop = other.start
            if stop - start < max(2 * period, min_length):
                continue
            costs = costs or self._compute_cut_costs(items)
            phases = [range(first, stop + 1, period) for first in range(start, start + period)]
            # A run often begins with the tail of the layer before it, so the last phase wins a tie.
            cuts = min(
                (cuts for cuts in reversed(phases) if len(cuts) > 2),
                key=lambda cuts: (round(fmean(costs[cut] for cut in cuts[1:-1]), 3), -len(cuts)),
            )
            selected.append(Repeat(cuts[0], cuts[-1], period))
        return sorted(selected)

    def _split_items(self, items: list[Item], max_count: int) -> list[Item]:
        """Divide `items` into at most `max_count` segments of similar length, at cheap cuts."""
        if len(items) <= max(max_count, 2):
            return items
        count = min(max_count, math.ceil(len(items) / _MIN_SEGMENT_ITEMS))
        costs, cuts = self._compute_cut_costs(items), [0]
        for remaining_count in range(count, 1, -1):
            length = (len(items) - cuts[-1]) / remaining_count
            ideal = cuts[-1] + length
            window = range(math.ceil(ideal - length / 2), math.ceil(ideal + length / 2))
            scores = [costs[cut] + _IMBALANCE_COST * abs(cut - ideal) / length for cut in window]
            cuts.append(window[scores.index(min(scores))])
        parts = [items[start:stop] for start, stop in pairwise([*cuts, len(items)])]
        return [Block("segment", "", part) if len(part) > 1 else part[0] for part in parts if part]

    def _compute_cut_costs(self, items: list[Item]) -> list[float]:
        """Return the cost of a cut before each of `items`, and of one after the last."""
        dataflow = self._dataflow
        first_uses: dict[Tensor, int] = {}
        last_uses: dict[Tensor, int] = {}
        members = [item.ops if isinstance(item, Block) else [item] for item in items]
        for position, ops in enumerate(members):
            for op in ops:
                for tensor in (*dataflow.operands[op], *dataflow.graph.ops[op].outputs):
                    first_uses.setdefault(tensor, position)
                    last_uses[tensor] = position
        changes = [0.0] * (len(items) + 1)
        for tensor, first in first_uses.items():
            changes[first + 1] += 1
            changes[last_uses[tensor] + 1] -= 1
        costs = list(accumulate(changes))
        for position, (before, after) in enumerate(pairwise(members), 1):
            if len(before) == len(after) == 1:
                costs[position] += _COST_AFTER.get(self._families[before[0]], 0)
                costs[position] += _COST_BEFORE.get(self._families[after[0]], 0)
        return costs
