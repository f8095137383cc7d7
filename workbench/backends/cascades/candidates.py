"""Cascade building: the candidate segments for the search, before a backend adds its buffers."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from workbench.backends.cascades.graph import FeatureMap, StepGraph, StripedLayer
from workbench.backends.cascades.stripes import StripePattern, StripeSchedule

MAX_CASCADE_LAYERS = 20  # applies to automatic cascades only


class CascadeLimits(NamedTuple):
    """Which cascades are candidates."""

    stripe_heights: Sequence[int]
    mid_op_steps: Collection[int] = ()  # no cascade starts at one of these, or ends just before
    max_stripe_count: float = float("inf")  # of each layer
    includes_single_layers: bool = False  # even where striping one saves no feature map's bytes


class SegmentCandidate(NamedTuple):
    """Consecutive time steps that run unstriped (`axis` 0) or as a cascade."""

    extra_bytes: int  # in use besides the feature maps that are live after the last step
    patterns: tuple[StripePattern, ...] = (StripePattern(),)  # for each step
    axis: int = 0
    stripe: int = 0


class CascadeBuilder:
    """Enumerates the cascades that can end at each time step, with their memory usage."""

    def __init__(self, graph: StepGraph, limits: CascadeLimits) -> None:
        self._graph, self._limits = graph, limits
        self._maps_by_last_step = graph.maps_by_last_step
        changes = [0] * (len(graph.striped_layers) + 1)
        for feature_map in graph.feature_maps.values():
            changes[max(feature_map.first_step, 0)] += feature_map.allocated_bytes
            changes[feature_map.last_step] -= feature_map.allocated_bytes
        self.live_after_bytes = list(accumulate(changes))  # for each step
        self._cache: dict[tuple[int, ...], list[SegmentCandidate]] = {}

    def get_unstriped(self, step: int) -> SegmentCandidate:
        return SegmentCandidate(
            sum(feature_map.allocated_bytes for feature_map in self._maps_by_last_step[step])
        )

    def find_cascades(self, last: int) -> list[SegmentCandidate]:
        """Return the cascades ending at step `last` that need less memory than unstriped layers."""
        if last + 1 in self._limits.mid_op_steps:
            return []
        signature = tuple(self._signatures[max(last + 1 - MAX_CASCADE_LAYERS, 0) : last + 1])
        if signature not in self._cache:  # deep networks repeat their blocks
            self._cache[signature] = list(self._enumerate_cascades(last))
        return self._cache[signature]

    def _enumerate_cascades(self, last: int) -> Iterator[SegmentCandidate]:
        layer = self._graph.striped_layers[last]
        if layer is None:
            return
        shape = self._graph.feature_maps[layer.output].shape
        for axis in layer.receptive_fields:
            if axis == 2 and shape[2] <= shape[1]:
                continue  # a column is then no smaller than a row, and cannot be reused in place
            for stripe in (
                stripe for stripe in self._limits.stripe_heights if stripe < shape[axis]
            ):
                yield from self._extend_cascade(StripeSchedule(self._graph, last, axis, stripe))

    def _extend_cascade(self, stripes: StripeSchedule) -> Iterator[SegmentCandidate]:
        unstriped_bytes = 0
        while (
            stripes.first > max(stripes.last + 1 - MAX_CASCADE_LAYERS, 0)
            and not stripes.get_blocking_reason()
        ):
            stripes.extend()
            if len(stripes.patterns[0].heights) > self._limits.max_stripe_count:
                return
            live_delta = self.live_after_bytes[stripes.first] - self.live_after_bytes[stripes.last]
            unstriped_bytes = max(
                unstriped_bytes, self.get_unstriped(stripes.first).extra_bytes + live_delta
            )
            candidate = self.create_candidate(stripes)
            is_useful = candidate.extra_bytes < unstriped_bytes or (
                self._limits.includes_single_layers and stripes.first == stripes.last
            )
            if is_useful and stripes.first not in self._limits.mid_op_steps:
                yield candidate
            if stripes.rolling_bytes >= unstriped_bytes:
                return

    def create_candidate(self, stripes: StripeSchedule) -> SegmentCandidate:
        extra_bytes = stripes.rolling_bytes + sum(
            feature_map.allocated_bytes
            for step in range(stripes.first, stripes.last + 1)
            for feature_map in self._maps_by_last_step[step]
            if feature_map not in stripes.rolling_rows
        )
        if in_place := stripes.find_in_place_constraint():
            extra_bytes -= in_place.compute_shared_bytes(self._graph.get_output_map(stripes.last))
        return SegmentCandidate(extra_bytes, tuple(stripes.patterns), stripes.axis, stripes.stripe)

    @cached_property
    def _signatures(self) -> list[int]:
        """An ID for each step, equal for steps with the same shapes and local connectivity."""
        graph = self._graph
        signature_ids: dict[Hashable, int] = {}
        last_access: dict[FeatureMap, tuple[int, int]] = {}  # (step, operand position)

        def describe_access(
            feature_map: FeatureMap, step: int, operand: int, depth: int
        ) -> Hashable:
            previous_step, previous_operand = last_access.get(
                feature_map, (-MAX_CASCADE_LAYERS - 1, 0)
            )
            last_access[feature_map] = step, operand
            return (
                (step - previous_step, previous_operand)
                if step - previous_step < MAX_CASCADE_LAYERS
                else None,
                (feature_map.consumer_count > 1, depth - feature_map.depth)
                if step - feature_map.first_step < MAX_CASCADE_LAYERS
                else None,
                min(feature_map.last_step - step, MAX_CASCADE_LAYERS),
                feature_map.allocated_bytes,
            )

        def compute_signature(step: int, layer: StripedLayer) -> Hashable:
            inputs = next(iter(layer.receptive_fields.values()), ())
            maps = [graph.feature_maps[value] for value in (layer.output, *inputs)]
            return (
                step in self._limits.mid_op_steps,
                *(describe_access(m, step, index, maps[0].depth) for index, m in enumerate(maps)),
                *((m.shape, m.whole_bytes) for m in maps),
                *((axis, *fields.values()) for axis, fields in layer.receptive_fields.items()),
            )

        return [
            signature_ids.setdefault(
                compute_signature(index, layer) if layer else None, len(signature_ids)
            )
            for index, layer in enumerate(graph.striped_layers)
        ]
