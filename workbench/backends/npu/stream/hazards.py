"""Hazards among the operations that the hardware runs at the same time.

DMA transfers run in order, and so do kernel operations, but the two queues are independent: only a
wait, or a full queue, orders one after the other. The first BLOCKDEP jobs of a kernel operation
may also run beside the last blocks of the previous one.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from workbench.backends.npu.hardware import MAX_PENDING_KERNEL_COUNT, Accelerator
from workbench.backends.npu.stream.accesses import (
    OverlapFinder,
    count_blocks,
    get_block,
    list_accesses,
    list_job_reads,
)
from workbench.backends.npu.stream.footprint import (
    Footprint,
    compute_footprint,
)
from workbench.backends.npu.stream.operation import (
    DmaTransfer,
    DmaWait,
    KernelOperation,
    KernelWait,
    Operation,
    Operator,
    Upscale,
)
from workbench.errors import InvalidModelError


class HazardError(InvalidModelError):
    """A command stream's result depends on timing, or on bytes that it should not read."""


class _PendingOperation(NamedTuple):
    name: str
    operation: KernelOperation | DmaTransfer
    reads: Sequence[Footprint]
    writes: Sequence[Footprint]


class Pipeline:
    """The operations that may be unfinished, against which `issue` checks each new one."""

    def __init__(self, accelerator: Accelerator, region_sizes: Mapping[int, int]) -> None:
        self._accelerator = accelerator
        self._find_overlap = OverlapFinder(region_sizes).find_overlap
        self._kernels: deque[_PendingOperation] = deque(maxlen=MAX_PENDING_KERNEL_COUNT)
        self._transfers: deque[_PendingOperation] = deque(maxlen=accelerator.max_pending_dma_count)

    def issue(self, operation: Operation, name: str) -> None:
        """Start `operation`, which later messages call `name`. Raise HazardError on a conflict."""
        if isinstance(operation, DmaWait | KernelWait):
            queue = self._transfers if isinstance(operation, DmaWait) else self._kernels
            while len(queue) > operation.outstanding_count:
                queue.popleft()
        elif isinstance(operation, DmaTransfer):
            pending = _PendingOperation(
                name, operation, *list_accesses(operation, self._accelerator)
            )
            self._check_queue(pending, self._kernels, "KERNEL_WAIT")
            self._transfers.append(pending)
        else:
            pending = _PendingOperation(
                name, operation, *list_accesses(operation, self._accelerator)
            )
            self._check_own_inputs(operation, pending)
            self._check_queue(pending, self._transfers, "DMA_WAIT")
            if self._kernels and operation.block_dependency:
                self._check_block_dependency(operation, pending, self._kernels[-1])
            self._kernels.append(pending)

    def _check_queue(
        self, current: _PendingOperation, queue: Iterable[_PendingOperation], wait_name: str
    ) -> None:
        for other in queue:
            for accesses, verb, other_accesses, other_verb in (
                (current.reads, "reads", other.writes, "writing"),
                (current.writes, "writes", other.reads, "reading"),
                (current.writes, "writes", other.writes, "writing"),
            ):
                if address := self._find_overlap(accesses, other_accesses):
                    raise HazardError(
                        f"it {verb} {address} while {other.name} may still be {other_verb} it. "
                        f"A {wait_name} is missing."
                    )

    def _check_own_inputs(self, operation: KernelOperation, accesses: _PendingOperation) -> None:
        """Allow the output over an input only if each element replaces the one that it is from."""
        reads = list(accesses.reads)
        is_pointwise = (
            operation.operator not in (Operator.CONVOLUTION, Operator.REDUCE_SUM)
            and operation.kernel[:4] == (1, 1, 1, 1)
            and operation.upscale is Upscale.NONE
            and not any(operation.padding)
        )
        if is_pointwise:
            input_count = len(operation.input_feature_maps)
            output = _get_addressing(accesses.writes[0])
            reads[:input_count] = [f for f in reads[:input_count] if _get_addressing(f) != output]
        if address := self._find_overlap(reads, accesses.writes):
            raise HazardError(
                f"it writes {address}, which it also reads, so the result depends on the order "
                "of its blocks."
            )

    def _check_block_dependency(
        self, operation: KernelOperation, current: _PendingOperation, previous: _PendingOperation
    ) -> None:
        """Check that no early job reads what one of the previous operation's last blocks writes."""
        assert isinstance(previous.operation, KernelOperation)
        job_count = operation.block_dependency
        if address := self._find_overlap(current.writes[1:], previous.reads):
            raise HazardError(
                f"with BLOCKDEP={job_count} its accumulators may overwrite the table at {address} "
                f"while {previous.name} reads it."
            )
        block_count = count_blocks(previous.operation)
        last_blocks = [
            compute_footprint(previous.operation.ofm, get_block(previous.operation, index))
            for index in reversed(range(max(block_count - job_count, 0), block_count))
        ]
        for job_index in range(job_count):
            unfinished_blocks = last_blocks[: job_count - job_index]
            if address := self._find_overlap(
                unfinished_blocks, list_job_reads(operation, job_index)
            ):
                raise HazardError(
                    f"with BLOCKDEP={job_count} its job {job_index} may read {address} before "
                    f"{previous.name} has written it."
                )


def _get_addressing(footprint: Footprint) -> list[object]:
    """Return a value that is equal for feature maps whose elements have the same addresses."""
    return [
        (
            footprint.region,
            segment.box,
            segment.address,
            segment.strides[-1],
            [step * (size > 1) for size, step in zip(segment.shape, segment.strides, strict=True)],
        )
        for segment in footprint.segments
    ]
