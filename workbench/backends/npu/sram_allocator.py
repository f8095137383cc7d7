"""The NPU's part of allocation in SRAM: the buffers that weights are copied to by DMA."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workbench.backends.cascades.allocator import (
    BufferKey,
    Gaps,
    Offsets,
    SegmentAllocation,
    SegmentConfig,
    allocate_best_fit,
    subtract_range,
)
from workbench.backends.cascades.search import Segment
from workbench.backends.cascades.stripes import StripeSchedule
from workbench.backends.npu.estimator import CycleEstimator


@dataclass(eq=False)
class SramAllocation:
    """A segment's `variant` lists the steps whose weights are buffered; its `cost` is cycles."""

    estimator: CycleEstimator
    segments: Sequence[Segment]
    configs: list[SegmentConfig]  # one per segment
    offsets: Offsets
    sram: int
    code: Any = None  # the cache of `codegen.generate_code`


class WeightBufferModel:
    """The NPU's `SegmentModel`."""

    def __init__(self, estimator: CycleEstimator) -> None:
        self._estimator = estimator

    def list_buffers(self, segment: Segment, stripes: StripeSchedule | None) -> dict[int, int]:
        sizes = {}
        for step in segment.variant:
            rows = max(stripes.get_stripe_heights(step)) if stripes else 0
            sizes[step] = self._estimator.plan_weights(step, segment.axis, rows, True).buffer_bytes
        return sizes

    def find_in_place_source(self, segment: Segment) -> None:
        return None


def relocate_weights(
    estimator: CycleEstimator, allocation: SegmentAllocation, capacity: int
) -> SramAllocation:
    """Move weight buffers, within `capacity`, to where the previous segment leaves them free.

    The transfer into such a buffer runs during that segment, instead of waiting for its end. A
    buffer that cannot be moved is dropped if it saves no cycles without that overlap.
    """
    graph, offsets, sram = estimator.graph, dict(allocation.offsets), 0
    live: dict[BufferKey, int] = {
        item: item.allocated_bytes for item in graph.maps_by_first_step[-1]
    }
    previous: dict[BufferKey, int] = {}
    segments, configs = [], []
    for segment, config in zip(allocation.segments, allocation.configs, strict=True):
        steps = range(segment.first, segment.last + 1)
        live.update({m: m.allocated_bytes for s in steps for m in graph.maps_by_first_step[s]})
        current = live | config.local_buffers
        for step in sorted(segment.variant):
            gaps: Gaps = ((0, capacity),)
            for key, size in (*previous.items(), *current.items()):
                if key != step:
                    gaps = subtract_range(gaps, offsets[key], offsets[key] + size)
            if moved := allocate_best_fit({step: current[step]}, gaps):
                offsets.update(moved)
            elif not segment.axis:
                estimate = estimator.estimate(step)
                lost_cycles = min(estimate.prefetch_cycles, estimate.saved_cycles)
                segment = segment._replace(cost=segment.cost + lost_cycles)
                if lost_cycles == estimate.saved_cycles:
                    segment = segment._replace(variant=())
                    config, current = config._replace(local_buffers={}), dict(live)
        segments.append(segment)
        configs.append(config)
        previous = current
        sram = max([sram, *(offsets[key] + size for key, size in current.items())])
        for item in (item for step in steps for item in graph.maps_by_last_step[step]):
            del live[item]
    return SramAllocation(estimator, segments, configs, offsets, sram or allocation.size)
