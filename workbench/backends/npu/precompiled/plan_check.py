"""Checks that nothing overwrites a live tensor when a graph runs in its offline plan's arena.

Workbench runs the CPU ops in memory of its own, where a wrong plan would do no harm. So the plan is
replayed here, with the bytes that each command stream really writes.
"""

from collections.abc import Mapping

import numpy as np

from workbench import limits
from workbench.backends.npu.hardware import SRAM_ALIGNMENT
from workbench.backends.npu.precompiled.call import EthosUCall
from workbench.backends.npu.stream.footprint import (
    Footprint,
    compute_footprint,
    compute_range_footprint,
    compute_transfer_footprints,
)
from workbench.backends.npu.stream.operation import DmaTransfer, KernelOperation, Operation, Region
from workbench.errors import InvalidModelError
from workbench.graph import Graph, Op, Tensor

_RESHAPE_OPS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_CONSEQUENCE = "A device would compute wrong values. Compile the original model again."


def check_offline_plan(
    graph: Graph, offsets: Mapping[Tensor, int], calls: Mapping[Op, EthosUCall]
) -> None:
    """Raise InvalidModelError if a tensor of `graph` is overwritten before its last use."""
    accessed = (t for op in graph.ops if op not in calls for t in (*op.operands, *op.outputs))
    work = sum(tensor.nbytes for tensor in (*graph.tensors, *accessed) if tensor in offsets)
    limits.check("npu_work", work, "The work of checking the offline plan")
    arena = _ArenaHistory({t: offsets[t] for t in graph.tensors if t in offsets})
    for tensor in graph.inputs:
        arena.write_tensor(tensor, f"input tensor {tensor.index}")
    for op in graph.ops:
        call = calls.get(op)
        operands = call.inputs if call else op.operands
        if call is None:  # a CPU kernel may write any output byte before it reads an input's
            for tensor in op.outputs:
                is_alias = op.type in _RESHAPE_OPS and offsets.get(tensor) in [
                    offsets.get(source) for source in operands[:1]
                ]
                arena.write_tensor(tensor, None if is_alias or tensor.is_variable else str(op))
        for tensor in operands:
            arena.check_tensor(tensor, f"{op} reads it")
        if call is not None:
            arena.run_stream(call)
            for tensor in call.addresses:
                if tensor.is_variable or tensor not in call.inputs:
                    arena.write_tensor(tensor, None)
    for tensor in graph.outputs:
        arena.check_tensor(tensor, "it is returned")
    for tensor in graph.tensors:
        if tensor.is_variable:
            arena.check_tensor(tensor, "the next run reads it")


def _list_data_accesses(operation: Operation) -> tuple[list[Footprint], list[Footprint]]:
    """Return the reads and the writes of tensors. A transfer's source may end in padding."""
    if isinstance(operation, KernelOperation):
        reads = list(map(compute_footprint, operation.input_feature_maps))
        return reads, [compute_footprint(operation.ofm)]
    if not (isinstance(operation, DmaTransfer) and operation.source.length):
        return [], []
    length = max(operation.source.length - (SRAM_ALIGNMENT - 1), 1)
    source = compute_range_footprint(operation.source._replace(length=length))
    return [source], [compute_transfer_footprints(operation)[1]]


class _ArenaHistory:
    """The time of the last write to each byte of the arena. Time advances with each writer."""

    def __init__(self, offsets: Mapping[Tensor, int]) -> None:
        size = max((offset + tensor.nbytes for tensor, offset in offsets.items()), default=0)
        limits.check("tensor_bytes", 5 * size, "The memory for checking the offline plan")
        self._offsets = offsets
        self._write_times = np.zeros(size, np.int32)
        # For each byte, whether the last write was a CPU op's that no stream has been given.
        self._is_private = np.zeros(size, bool)
        self._writers = [""]
        self._definition_times: dict[Tensor | int, int] = {}

    def write_tensor(self, tensor: Tensor, writer: str | None) -> None:
        """Define `tensor`. With no `writer`, it takes the bytes that are at its offset."""
        if tensor in self._offsets:
            if writer is not None:
                self._get_write_times(tensor)[...] = len(self._writers)
                self._is_private[self._offsets[tensor] :][: tensor.nbytes] = True
                self._writers.append(writer)
            self._definition_times[self._get_key(tensor)] = len(self._writers) - 1

    def run_stream(self, call: EthosUCall) -> None:
        """Record the stream's writes, and check its reads of bytes that earlier streams left."""
        regions = [Region.SCRATCH] + [Region.FAST_SCRATCH] * (not call.has_separate_fast_scratch)
        times, is_private = (
            a[call.scratch_offset :] for a in (self._write_times, self._is_private)
        )
        for tensor in call.inputs:
            is_private[call.addresses[tensor].address : call.addresses[tensor].end] = False
        for operation in call.operations:
            reads, writes = (
                [s for item in items if item.region in regions for s in item.segments]
                for items in _list_data_accesses(operation)
            )
            for segment in reads:
                if (view := segment.create_shadow_view(is_private)).any():
                    address = segment.get_byte_address(np.unravel_index(view.argmax(), view.shape))
                    writer = self._writers[int(times[address])]
                    raise InvalidModelError(
                        f"in the file's offline plan, {writer} overwrites "
                        f"offset {call.scratch_offset + address:,} before {call.op} reads it. "
                        f"{_CONSEQUENCE}"
                    )
            for segment in writes:
                segment.create_shadow_view(times)[...] = len(self._writers)
                segment.create_shadow_view(is_private)[...] = False
        self._writers.append(str(call.op))

    def check_tensor(self, tensor: Tensor, use: str) -> None:
        if tensor not in self._offsets or tensor.is_constant or not tensor.size:
            return
        times = self._get_write_times(tensor)
        index = int(times.argmax())
        if times[index] > self._definition_times.get(self._get_key(tensor), 0):
            raise InvalidModelError(
                f"in the file's offline plan, {self._writers[times[index]]} overwrites tensor "
                f"{tensor.index} ({tensor.name}) at offset {self._offsets[tensor] + index:,} "
                f"before {use}. {_CONSEQUENCE}"
            )

    def _get_key(self, tensor: Tensor) -> Tensor | int:
        """Vela gives each version of a variable its own tensor, all at one offset."""
        return self._offsets[tensor] if tensor.is_variable else tensor

    def _get_write_times(self, tensor: Tensor) -> np.ndarray:
        return self._write_times[self._offsets[tensor] :][: tensor.nbytes]
