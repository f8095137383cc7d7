"""Tensor allocation for a whole network: live ranges, offsets, and live bytes per time step."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from workbench.errors import InvalidModelError
from workbench.graph import Network, Op
from workbench.lowering.registry import FORMATS
from workbench.memory.buffers import BufferAllocation
from workbench.memory.liveness import LivenessAnalysis
from workbench.memory.tensor_allocation import allocate_buffers
from workbench.memory.tflm.allocator import plan_head
from workbench.memory.tflm.offline_plan import read_offsets
from workbench.memory.verifier import Overlap, find_overlaps


class NetworkAllocation:
    """Verified offsets for a network's activations and scratch buffers, computed on first use.

    They are those of the file's offline plan if it has one. Otherwise they are the better of
    tflite-micro's and of `allocate_buffers` at the given `effort`.

    Attributes:
        tflm_head: The result of tflite-micro's own planner. None if tflite-micro does not run the
            format, or if too many tensors are live at once to emulate its planner.
        is_offline: Whether `offsets` come from the offline plan.
        mismatch: Why the offline plan cannot be applied to the graph, or "".
    """

    def __init__(
        self, network: Network, scratch: Mapping[Op, Sequence[int]], effort: float
    ) -> None:
        self.network, self._effort = network, effort
        self.runs_on_tflm = FORMATS[network.format].runs_on_tflm
        try:
            offline_offsets, self.mismatch = read_offsets(network) if self.runs_on_tflm else {}, ""
        except InvalidModelError as error:
            offline_offsets, self.mismatch = {}, str(error)
        self.liveness = LivenessAnalysis(network, scratch, offline_offsets)
        live_ranges = self.liveness.live_ranges
        head = plan_head(network, live_ranges, offline_offsets) if self.runs_on_tflm else None
        self.tflm_head = head
        self.is_offline = bool(offline_offsets and head)

    @property
    def offsets(self) -> list[int]:
        """The offset of each of `liveness.live_ranges`, in bytes."""
        return self._buffer_allocation.offsets

    @property
    def size(self) -> int:
        """The bytes that `offsets` span."""
        return self._buffer_allocation.size

    @cached_property
    def overlaps(self) -> list[Overlap]:
        """The pairs of live ranges that share bytes, which only an offline plan has."""
        return find_overlaps(self.liveness.live_ranges, self.offsets) if self.is_offline else []

    @property
    def lower_bound(self) -> int:
        """The maximum number of bytes that are live at one time step."""
        return int(self._live_bytes_per_step.max())

    @cached_property
    def live_bytes_per_op(self) -> list[int]:
        """For each op of the main graph, the maximum number of live bytes while it runs."""
        live_bytes = [0] * len(self.network.main.ops)
        for ops, size in zip(self.liveness.steps, self._live_bytes_per_step.tolist(), strict=True):
            for op in ops:
                live_bytes[op.index] = max(live_bytes[op.index], size)
        return live_bytes

    @property
    def peak_op_index(self) -> int | None:
        """The first op with the maximum of `live_bytes_per_op`, or None if there are no ops."""
        return int(np.argmax(self.live_bytes_per_op)) if self.live_bytes_per_op else None

    @cached_property
    def _buffer_allocation(self) -> BufferAllocation:
        live_ranges = self.liveness.live_ranges
        buffers = [live_range.buffer for live_range in live_ranges]
        candidates = [] if self.is_offline else [allocate_buffers(buffers, effort=self._effort)]
        if self.tflm_head:
            candidates.append(BufferAllocation.from_offsets(buffers, self.tflm_head.offsets))
        best = min(candidates, key=lambda candidate: candidate.size)
        overlaps = [] if self.is_offline else find_overlaps(live_ranges, best.offsets)
        assert not overlaps, f"{overlaps[0]} overlap."
        return best

    @cached_property
    def _live_bytes_per_step(self) -> np.ndarray:
        deltas = np.zeros(len(self.liveness.steps) + 1, np.int64)
        for start, end, size in (live_range.buffer for live_range in self.liveness.live_ranges):
            deltas[max(start, 0)] += size
            deltas[end] -= size
        return deltas.cumsum()[:-1] - (self._count_shared_bytes() if self.is_offline else 0)

    def _count_shared_bytes(self) -> np.ndarray:
        """Return, per time step, the bytes that overlapping live ranges count more than once."""
        shared_bytes = np.zeros(len(self.liveness.steps), np.int64)
        high_water = np.zeros_like(shared_bytes)
        for offset, index in sorted((offset, index) for index, offset in enumerate(self.offsets)):
            start, end, size = self.liveness.live_ranges[index].buffer
            steps = slice(max(start, 0), end)
            shared_bytes[steps] += np.clip(high_water[steps] - offset, 0, size)
            high_water[steps] = np.maximum(high_water[steps], offset + size)
        return shared_bytes
