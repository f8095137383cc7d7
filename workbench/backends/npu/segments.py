"""The segments that the NPU's search chooses from: cascades, and which weights are buffered."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate

from workbench.backends.cascades.candidates import CascadeBuilder, CascadeLimits, SegmentCandidate
from workbench.backends.cascades.search import Segment, SegmentSearch
from workbench.backends.cascades.stripes import StripeSchedule
from workbench.backends.npu.cascade import AXES, Cascade
from workbench.backends.npu.estimator import CycleEstimator
from workbench.backends.npu.layers import Layer
from workbench.errors import InputError

_STRIPE_HEIGHTS = (1, 2, 4, 8, 16, 32)


def create_search(estimator: CycleEstimator, cascades: Sequence[Cascade] | None) -> SegmentSearch:
    """Return a search that uses exactly `cascades`, or any cascades if that is None."""
    return SegmentSearch(_SegmentEnumerator(estimator).iterate_segments(cascades))


class _SegmentEnumerator:
    def __init__(self, estimator: CycleEstimator) -> None:
        self._estimator, self._graph = estimator, estimator.graph
        limits = CascadeLimits(_STRIPE_HEIGHTS, self._mid_op_steps)
        self._builder = CascadeBuilder(self._graph, limits)

    def iterate_segments(self, cascades: Sequence[Cascade] | None) -> Iterator[list[Segment]]:
        """Yield, for each time step, the segments that can end at it."""
        manual = self._build_manual_cascades(cascades or [])
        manual_steps = {
            last - distance
            for last, candidate in manual.items()
            for distance in range(len(candidate.patterns))
        }
        for last in range(len(self._graph.steps)):
            options = [] if last in manual_steps else [self._builder.get_unstriped(last)]
            options += [manual[last]] if last in manual else []
            options += self._builder.find_cascades(last) if cascades is None else []
            yield [segment for item in options for segment in self._buffer_weights(last, item)]

    def _buffer_weights(self, last: int, candidate: SegmentCandidate) -> Iterator[Segment]:
        """Yield the segment with ever more weights buffered, by falling cycles saved per byte."""
        extra_bytes, patterns, axis, stripe = candidate
        first = last + 1 - len(patterns)
        cycles, savings = 0.0, []
        for step, (heights, _) in enumerate(patterns, first):
            if isinstance(self._estimator.graph.steps[step], Layer):
                unbuffered_cycles, saved_cycles, size, _ = self._estimator.estimate(
                    step, axis, heights
                )
                cycles += unbuffered_cycles
                if saved_cycles > 0:
                    savings.append((-saved_cycles / size, saved_cycles, size, step))
        segment = Segment(
            self._builder.live_after_bytes[last] + extra_bytes, cycles, first, last, axis, stripe
        )
        yield segment
        for _, saved_cycles, size, step in sorted(savings):
            footprint, cycles = segment.footprint + size, segment.cost - saved_cycles
            segment = Segment(footprint, cycles, *segment[2:6], (*segment.variant, step))
            yield segment

    def _build_manual_cascades(self, cascades: Sequence[Cascade]) -> dict[int, SegmentCandidate]:
        """Validate the user's `cascades`, and return their candidates by last step."""
        graph = self._graph
        steps_by_op = {
            op.index: set[int]() for group in graph.core_graph.groups for op in group.members
        }
        for index, step in enumerate(graph.steps):
            for op in (op for group in set(step.groups) for op in group.members):
                steps_by_op[op.index].add(index)
        candidates, used_steps = {}, set[int]()
        for cascade in cascades:
            if missing := [index for index in cascade.ops if index not in steps_by_op]:
                raise InputError(f"{cascade}: the graph that is compiled has no op {missing[0]}.")
            steps = {step for index in cascade.ops for step in steps_by_op[index]}
            steps -= self._unstriped_parts
            if not steps:
                raise InputError(f"{cascade}: these ops compute nothing; name others.")
            if steps & used_steps:
                shared = graph.steps[min(steps & used_steps)].groups[0]
                raise InputError(f"{cascade}: {shared} is in another cascade already.")
            used_steps |= steps
            candidates[max(steps)] = self._builder.create_candidate(
                self._schedule_stripes(cascade, steps)
            )
        return candidates

    def _schedule_stripes(self, cascade: Cascade, steps: set[int]) -> StripeSchedule:
        stripes = StripeSchedule(self._graph, max(steps), AXES[cascade.axis], cascade.stripe)
        for step in range(max(steps), min(steps) - 1, -1):
            group = self._graph.steps[step].groups[0]
            is_on_npu = isinstance(self._graph.steps[step], Layer)
            if reason := stripes.get_blocking_reason() if is_on_npu else "does not run on the NPU":
                raise InputError(f"{cascade}: {group} {reason}, so no cascade can span it.")
            if step not in steps:
                raise InputError(f"{cascade}: {group} runs between these ops; add it.")
            stripes.extend()
        return stripes

    @cached_property
    def _mid_op_steps(self) -> set[int]:
        """Steps that continue an op. A `Cascade` names whole ops, so none starts at these."""
        groups = [
            [] if index in self._unstriped_parts else step.groups
            for index, step in enumerate(self._graph.steps)
        ]
        last = {group: index for index, items in enumerate(groups) for group in items}
        ends = accumulate((max((last[g] for g in items), default=0) for items in groups), max)
        return {index + 1 for index, end in enumerate(ends) if end > index}

    @cached_property
    def _unstriped_parts(self) -> set[int]:
        """Steps that a cascade of their op leaves out, such as the transpose of an NCHW input."""
        steps = self._graph.steps
        striped = {
            index
            for index, step in enumerate(steps)
            if isinstance(step, Layer) and step.receptive_fields
        }
        groups = {group for index in striped for group in steps[index].groups}
        return {i for i, step in enumerate(steps) if groups.issuperset(step.groups)} - striped
