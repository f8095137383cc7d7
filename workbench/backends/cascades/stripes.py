"""Stripe scheduling: the execution order within a cascade, and the rolling buffers that it needs.

Scheduling is demand-driven: a stripe's input rows are computed just before it, and no others. So a
layer's stripes follow from those of its consumers, and a cascade can be extended backwards.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import add
from typing import NamedTuple

from workbench.backends.cascades.graph import ALIGNMENT, FeatureMap, ReceptiveField, StepGraph
from workbench.utils.int_math import round_up

# A path in the tree of demands. Lexicographic order is execution order.
_Time = tuple[float, ...]


_StripeWrite = tuple[_Time, int, int]  # when, start row, stop row
_StripeRead = tuple[_Time, _Time, int, int]  # when, when it is requested, start row, stop row


class StripePattern(NamedTuple):
    """The stripes of one layer, in execution order."""

    heights: tuple[int, ...] = ()
    # For each stripe, the earlier rows that are still live. Empty if the output is stored whole.
    retained_rows: tuple[int, ...] = ()

    @property
    def rolling_rows(self) -> int:
        """The rows that the rolling buffer must hold."""
        return max(map(add, self.heights, self.retained_rows, strict=True))


class InPlaceConstraint(NamedTuple):
    """An output may overwrite `source` if it starts `offset_delta` bytes earlier, in row order."""

    source: FeatureMap
    offset_delta: int

    def compute_shared_bytes(self, output: FeatureMap) -> int:
        """Return the maximum number of bytes that `output` and `source` can share."""
        source_bytes = self.source.allocated_bytes
        span = max(
            output.allocated_bytes,
            source_bytes + round_up(max(self.offset_delta, 0), ALIGNMENT),
        )
        return max(source_bytes + output.allocated_bytes - span, 0)


class StripeSchedule:
    """The stripes of steps `first` to `last`. If `is_bottom_up`, the last rows come first."""

    def __init__(
        self, graph: StepGraph, last: int, axis: int, stripe: int, is_bottom_up: bool = False
    ) -> None:
        self.first, self.last = last + 1, last
        self.axis, self.stripe, self.is_bottom_up = axis, stripe, is_bottom_up
        self.rolling_rows: dict[FeatureMap, int] = {}  # the rows that each buffer must hold
        self.rolling_bytes = 0  # of all those buffers
        self.patterns: list[StripePattern] = []  # for each step
        self._graph = graph
        self._writes: dict[int, list[_StripeWrite]] = {}
        self._reads: dict[FeatureMap, list[_StripeRead]] = defaultdict(list)  # of its inputs
        self._whole_inputs: set[FeatureMap] = set()  # read through a reshape or a transpose
        self._row_counts: dict[FeatureMap, set[int]] = defaultdict(set)  # 0 if not read by rows

    def get_blocking_reason(self) -> str:
        """Return why the step before `first` cannot join the cascade, or "" if it can."""
        layer = self._graph.striped_layers[self.first - 1]
        if layer is None or self.axis not in layer.receptive_fields:
            return "cannot run in stripes along that axis"
        if self._graph.feature_maps[layer.output] in self._whole_inputs:
            return "is reshaped or transposed before it is read"
        return ""

    def extend(self) -> None:
        """Add the step before `first` to the cascade."""
        self.first -= 1
        layer = self._graph.striped_layers[self.first]
        assert layer is not None
        output = self._graph.feature_maps[layer.output]
        reads = self._reads.pop(output, [])
        size = output.shape[self.axis]
        writes = self._writes[self.first] = list(self._schedule_writes(reads, size))
        pattern = StripePattern(tuple([stop - start for _, start, stop in writes]))
        if reads and output.last_step <= self.last:
            pairs = zip(writes, _find_first_live_rows(reads, writes, size), strict=True)
            retained_rows = [start - row if start > row else 0 for (_, start, _), row in pairs]
            pattern = StripePattern(pattern.heights, tuple(retained_rows))
            rows = self.rolling_rows[output] = pattern.rolling_rows
            self.rolling_bytes += output.get_allocated_bytes(self.axis, rows)
        self.patterns.insert(0, pattern)
        for value, receptive_field in layer.receptive_fields[self.axis].items():
            feature_map = self._graph.feature_maps[value]
            self._row_counts[feature_map].add(receptive_field.size if receptive_field else 0)
            if receptive_field is None or receptive_field.is_reshaped:
                self._whole_inputs.add(feature_map)
            if receptive_field is None:
                continue
            field = receptive_field.reverse(size) if self.is_bottom_up else receptive_field
            priority = (self._get_priority(feature_map),)
            input_rows = _list_input_rows(field, pattern.heights)
            self._reads[feature_map] += [
                (write[0], write[0][:-1] + priority, start, stop)
                for write, (start, stop) in zip(writes, input_rows, strict=True)
            ]

    def _schedule_writes(self, reads: list[_StripeRead], size: int) -> Iterator[_StripeWrite]:
        demands: list[tuple[_Time, int]] = sorted([(read[1], read[3]) for read in reads])
        if not reads:  # the cascade's outputs all advance at the same relative rate
            stops = (min(row + self.stripe, size) for row in range(0, size, self.stripe))
            demands = [((stop / size, self.first), stop) for stop in stops]
        demands.append(((2, -self.first), size))  # rows that no layer in the cascade reads
        computed_rows = 0
        for time, required_rows in demands:
            while computed_rows < required_rows:
                stop = min(computed_rows + self.stripe, required_rows)
                yield time + (computed_rows, math.inf), computed_rows, stop  # noqa: RUF005
                computed_rows = stop

    def _get_priority(self, feature_map: FeatureMap) -> int:
        """Return the sort key that orders the demands for a layer's inputs.

        Short paths go first, before a long one runs ahead on the input that they share. A shared
        input goes last: the other path has usually computed its rows by then.
        """
        radix = len(self._graph.striped_layers) + 1
        is_shared = feature_map.consumer_count > 1
        return (is_shared * radix + feature_map.depth) * radix + feature_map.first_step

    def get_stripe_heights(self, step: int) -> tuple[int, ...]:
        """Return the number of rows in each stripe of `step`."""
        return self.patterns[step - self.first].heights

    def iterate_stripes(self) -> Iterator[tuple[int, int, int]]:
        """Yield (step, start_row, stop_row) in execution order."""
        timed = sorted((write, step) for step, writes in self._writes.items() for write in writes)
        for (_, start, stop), step in timed:
            size = self._writes[step][-1][2]
            yield (step, size - stop, size - start) if self.is_bottom_up else (step, start, stop)

    def find_in_place_constraint(self) -> InPlaceConstraint | None:
        """Return how the output may overlap the largest input whose last use is in the cascade."""
        output = self._graph.get_output_map(self.last)
        last_use_inputs = [
            feature_map
            for feature_map in self._reads
            if feature_map.last_step <= self.last
            and feature_map.shape[0] == 1
            and len(self._row_counts[feature_map]) == 1
            and not feature_map.is_spilled
        ]
        # Only rows are contiguous, and only in a batch of one.
        if self.axis != 1 or output.shape[0] != 1 or output.is_spilled or not last_use_inputs:
            return None
        source = max(last_use_inputs, key=FeatureMap.get_storage_bytes)
        (height,) = self._row_counts[source]
        input_row_bytes = source.get_storage_bytes() // height
        output_row_bytes = output.get_storage_bytes(1, 1)
        writes = self._writes[self.last]
        first_live_rows = _find_first_live_rows(self._reads[source], writes, height)
        deltas = (
            stop * output_row_bytes - row * input_row_bytes
            for (_, _, stop), row in zip(writes, first_live_rows, strict=True)
            if row < height
        )
        return InPlaceConstraint(source, max(deltas, default=-source.get_storage_bytes()))


@lru_cache(maxsize=1 << 12)
def _list_input_rows(field: ReceptiveField, heights: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return the start and the stop of the input rows that each of consecutive stripes reads."""
    stripes = pairwise(accumulate(heights, initial=0))
    return [field.compute_input_rows(start, stop)[:2] for start, stop in stripes]


def _find_first_live_rows(
    reads: list[_StripeRead], writes: list[_StripeWrite], size: int
) -> list[int]:
    """Return, for each write, the first row that it or a later stripe reads; `size` if none."""
    pending, first_live_row, rows = sorted(reads), size, []
    for write in reversed(writes):
        while pending and pending[-1][0] >= write[0]:
            if (start := pending.pop()[2]) < first_live_row:
                first_live_row = start
        rows.append(first_live_row)
    return rows[::-1]
