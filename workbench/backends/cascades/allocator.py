"""Tensor allocation for the buffers of a list of segments.

An output that overwrites consumed input rows in place must lie just below its input if the rows
are computed top-down, and just above it if they are computed bottom-up. Choosing the direction
together with the offsets keeps a chain of such layers from drifting through memory.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from workbench.backends.cascades.graph import ALIGNMENT, FeatureMap, StepGraph
from workbench.backends.cascades.search import Segment
from workbench.backends.cascades.stripes import StripeSchedule
from workbench.memory.tensor_allocation import Buffer, allocate_buffers
from workbench.utils.int_math import round_up

_MAX_BACKTRACKS = 400  # plus two per segment, before the search gives up on a capacity
_MAX_BRANCHES = 16  # offsets tried for one buffer

# A feature map, or a backend's own buffer, by the index of a time step that uses it.
BufferKey = FeatureMap | int
Offsets = dict[BufferKey, int]
Gaps = tuple[tuple[int, int], ...]  # (start, end) of each free range, in order


class SegmentConfig(NamedTuple):
    """A segment's stripe schedule, and the buffers that follow from it."""

    stripes: StripeSchedule | None
    local_buffers: dict[BufferKey, int]  # sizes of its rolling and backend buffers, largest first
    # (output, input, low, high): `output_offset - input_offset` must not be in (low, high).
    overlap: tuple[FeatureMap, FeatureMap, int, int] | None = None
    # (output, input) of an unstriped step that allows them the same offset.
    in_place: tuple[FeatureMap, FeatureMap] | None = None


class SegmentModel(Protocol):
    """The memory that a backend's segments use, besides feature maps."""

    def list_buffers(self, segment: Segment, stripes: StripeSchedule | None) -> dict[int, int]:
        """Return the sizes of the buffers that are live only in `segment`, by one of its steps."""

    def find_in_place_source(self, segment: Segment) -> FeatureMap | None:
        """Return the input that the output of an unstriped `segment` may replace, if any."""


class _AllocationMove(NamedTuple):
    config: SegmentConfig
    offsets: Offsets
    free: Gaps  # after the segment


class SegmentAllocation(NamedTuple):
    segments: Sequence[Segment]
    configs: list[SegmentConfig]  # one per segment
    offsets: Offsets
    size: int

    @property
    def cost(self) -> float:
        return sum(segment.cost for segment in self.segments)


class SegmentAllocator:
    def __init__(self, graph: StepGraph, model: SegmentModel) -> None:
        self._graph, self._model = graph, model
        self._get_config = lru_cache(maxsize=None)(self._build_config)

    def allocate_disjoint(
        self, segments: Sequence[Segment], prefetch: bool = False
    ) -> SegmentAllocation:
        """Allocate with no in-place reuse: no output overlaps an input.

        With `prefetch`, each of the backend's buffers is free during the previous segment too.
        """
        configs = [self._get_config(segment, False) for segment in segments]
        segment_indices = {
            step: index for index, s in enumerate(segments) for step in range(s.first, s.last + 1)
        }
        buffers: dict[BufferKey, Buffer] = {
            feature_map: Buffer(
                segment_indices.get(feature_map.first_step, 0),
                segment_indices.get(feature_map.last_step, len(configs)) + 1,
                feature_map.allocated_bytes,
            )
            for feature_map in self._graph.feature_maps.values()
            if not feature_map.is_spilled
        }
        for index, config in enumerate(configs):
            for key, size in config.local_buffers.items():
                is_early = prefetch and index > 0 and isinstance(key, int)
                buffers[key] = Buffer(index - is_early, index + 1, size)
        packed = allocate_buffers(list(buffers.values()), ALIGNMENT, effort=0)
        offsets = dict(zip(buffers, packed.offsets, strict=True))
        return SegmentAllocation(segments, configs, offsets, packed.size)

    def allocate_within(
        self, segments: Sequence[Segment], capacity: int
    ) -> SegmentAllocation | None:
        """Allocate within `capacity` bytes by a bounded depth-first search, or return None."""
        result = self.search_offsets(segments, capacity)
        return result if isinstance(result, SegmentAllocation) else None

    def search_offsets(self, segments: Sequence[Segment], capacity: int) -> SegmentAllocation | int:
        """Return an allocation within `capacity`, or the most segments that could be allocated."""
        stages = [Segment(0, 0, -1, -1), *segments]  # the first allocates the graph's inputs
        offsets: Offsets = {}  # backtracking leaves stale entries, which the next move replaces
        stack = [self._iterate_moves(stages, 0, ((0, capacity),), offsets)]
        path: list[_AllocationMove] = []
        visited, allocated_count = set(), 0
        backtracks_left = _MAX_BACKTRACKS + 2 * len(stages)
        while stack and backtracks_left:
            index = len(stack) - 1
            move = next(stack[index], None)
            if move is None:
                stack.pop()
                backtracks_left -= 1
                continue
            path[index:] = [move]
            offsets.update(move.offsets)
            if index == len(segments):
                return _build_allocation(segments, path)
            allocated_count = max(allocated_count, index)
            live_offsets = [
                offset
                for key, offset in move.offsets.items()
                if key not in move.config.local_buffers
            ]
            if (state := (index, move.free, *live_offsets)) not in visited:
                visited.add(state)
                stack.append(self._iterate_moves(stages, index + 1, move.free, offsets))
        return allocated_count

    def _iterate_moves(
        self, stages: Sequence[Segment], index: int, free: Gaps, offsets: Offsets
    ) -> Iterator[_AllocationMove]:
        """Yield allocations of a segment's new buffers, those that leave the largest gap first."""
        segment, graph = stages[index], self._graph
        steps = range(segment.first, segment.last + 1)
        configs = [self._get_config(segment, False)]
        if configs[0].overlap:
            configs.append(self._get_config(segment, True))
        next_configs = [self._get_config(stage, False) for stage in stages[index + 1 : index + 2]]
        released = [
            feature_map
            for step in steps
            for feature_map in graph.maps_by_last_step[step]
            if feature_map.first_step < steps.start
        ]
        released_ranges = [
            (offsets[feature_map], offsets[feature_map] + feature_map.allocated_bytes)
            for feature_map in released
        ]
        moves: list[tuple[int, int, _AllocationMove, Gaps]] = []
        for config in configs:
            margins = sorted(
                {0, *(sum(other.local_buffers.values()) for other in (config, *next_configs))}
            )
            new_maps = [
                feature_map
                for step in steps
                for feature_map in graph.maps_by_first_step[step]
                if feature_map not in config.local_buffers
            ]
            new_maps.sort(key=lambda feature_map: -feature_map.last_step)
            for new_offsets, free_during in _enumerate_offsets(
                new_maps, free, config, margins, offsets
            ):
                free_after = _merge_gaps([*free, *released_ranges])
                for feature_map in new_maps:
                    if feature_map.last_step > segment.last:
                        start = new_offsets[feature_map]
                        end = start + feature_map.allocated_bytes
                        free_after = subtract_range(free_after, start, end)
                largest_gap = max((end - start for start, end in free_after), default=0)
                move = _AllocationMove(config, new_offsets, free_after)
                moves.append((-largest_gap, len(moves), move, free_during))
        for _, _, move, free_during in sorted(moves):
            local_offsets = allocate_best_fit(move.config.local_buffers, free_during)
            if local_offsets is not None:
                yield move._replace(offsets=move.offsets | local_offsets)

    def _build_config(self, segment: Segment, is_bottom_up: bool) -> SegmentConfig:
        graph = self._graph
        sizes: dict[BufferKey, int] = {}
        stripes = overlap = in_place = None
        if segment.axis:
            stripes = StripeSchedule(
                graph, segment.last, segment.axis, segment.stripe, is_bottom_up
            )
            while stripes.first > segment.first:
                stripes.extend()
            sizes.update(
                {
                    feature_map: feature_map.get_allocated_bytes(segment.axis, rows)
                    for feature_map, rows in stripes.rolling_rows.items()
                }
            )
            if constraint := stripes.find_in_place_constraint():
                output = graph.get_output_map(segment.last)
                source = constraint.source
                low, high = -output.allocated_bytes, source.allocated_bytes
                if is_bottom_up:
                    size_delta = source.get_storage_bytes() - output.get_storage_bytes()
                    high = min(high, round_up(size_delta + constraint.offset_delta, ALIGNMENT))
                else:
                    low = max(low, -round_up(constraint.offset_delta, ALIGNMENT))
                overlap = (output, source, low, high)
        elif segment.last >= 0 and (replaced := self._model.find_in_place_source(segment)):
            in_place = graph.get_output_map(segment.last), replaced
        if segment.last >= 0:
            sizes.update(self._model.list_buffers(segment, stripes).items())
        largest_first = dict(sorted(sizes.items(), key=lambda item: -item[1]))
        return SegmentConfig(stripes, largest_first, overlap, in_place)


def _build_allocation(
    segments: Sequence[Segment], moves: list[_AllocationMove]
) -> SegmentAllocation:
    offsets, end = {}, 0
    for config, new_offsets, _ in moves:
        offsets.update(new_offsets)
        map_sizes = {key: key.allocated_bytes for key in new_offsets if isinstance(key, FeatureMap)}
        for key, size in (map_sizes | config.local_buffers).items():
            end = max(end, new_offsets[key] + size)
    return SegmentAllocation(segments, [move.config for move in moves[1:]], offsets, end)


def _enumerate_offsets(
    new_maps: list[FeatureMap],
    free: Gaps,
    config: SegmentConfig,
    margins: list[int],
    offsets: Offsets,
) -> list[tuple[Offsets, Gaps]]:
    """Return offsets for `new_maps`, at or a margin from a gap's end, with the remaining gaps."""
    partials: list[tuple[Offsets, Gaps]] = [({}, free)]
    for feature_map in new_maps:
        size = feature_map.allocated_bytes
        extended = []
        for new_offsets, gaps in partials[:_MAX_BRANCHES]:
            usable = gaps
            if config.overlap and config.overlap[0] is feature_map:
                _, source, low, high = config.overlap
                start = offsets[source]
                merged = _merge_gaps([*gaps, (start, start + source.allocated_bytes)])
                # The output either ends at the lower bound or starts at the upper bound.
                usable = (
                    *((a, min(b, start + low + size)) for a, b in merged),
                    *((max(a, start + high), b) for a, b in merged),
                )
            elif config.in_place and config.in_place[0] is feature_map:
                source = config.in_place[1]
                start = offsets[source]
                merged = _merge_gaps([*gaps, (start, start + source.allocated_bytes)])
                usable = (
                    *((start, start + size) for a, b in merged if a <= start <= b - size),
                    *gaps,
                )
            starts = dict.fromkeys(
                offset
                for margin in margins
                for start, end in usable
                for offset in (start + margin, end - margin - size)
                if start <= offset <= end - size
            )
            for offset in list(starts)[:_MAX_BRANCHES]:
                extended.append(
                    (
                        new_offsets | {feature_map: offset},
                        subtract_range(gaps, offset, offset + size),
                    )
                )
        partials = extended
    return partials


def _merge_gaps(gaps: list[tuple[int, int]]) -> Gaps:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(gaps):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return tuple(merged)


def subtract_range(gaps: Gaps, start: int, end: int) -> Gaps:
    pieces = (piece for a, b in gaps for piece in ((a, min(b, start)), (max(a, end), b)))
    return tuple((a, b) for a, b in pieces if a < b)


def allocate_best_fit(sizes: dict[BufferKey, int], gaps: Gaps) -> Offsets | None:
    """Allocate each buffer in the smallest gap that holds it, or return None."""
    offsets: Offsets = {}
    free = [[end - start, start] for start, end in gaps]
    for key, size in sizes.items():
        gap = min((gap for gap in free if gap[0] >= size), default=None)
        if gap is None:
            return None
        offsets[key] = gap[1]
        gap[:] = gap[0] - size, gap[1] + size
    return offsets
