"""Insertion of the waits and BLOCKDEP values that make a stream behave as if it ran in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from workbench.backends.npu.hardware import MAX_PENDING_KERNEL_COUNT, Accelerator
from workbench.backends.npu.stream.accesses import (
    Accesses,
    OverlapFinder,
    count_blocks,
    get_block,
    list_accesses,
    list_block_reads,
    list_job_reads,
)
from workbench.backends.npu.stream.footprint import Footprint, compute_footprint
from workbench.backends.npu.stream.operation import (
    DmaTransfer,
    DmaWait,
    KernelOperation,
    KernelWait,
    Operation,
)

MAX_BLOCK_DEPENDENCY = 3

type _FootprintsByIndex = Callable[[int], Sequence[Footprint]]


class _Pending[T](NamedTuple):
    operation: T
    accesses: Accesses


def insert_waits(operations: Iterable[Operation], accelerator: Accelerator) -> list[Operation]:
    """Return `operations` in the same order, with their own waits and BLOCKDEP replaced.

    Regions are taken to be separate memories. Where one of an operation's first blocks overwrites
    what one of the previous operation's last blocks accesses, it gets a KERNEL_WAIT: nothing
    published says that BLOCKDEP orders those.
    """
    pending = [
        _Pending(operation, list_accesses(operation, accelerator))
        for operation in operations
        if isinstance(operation, KernelOperation | DmaTransfer)
    ]
    region_sizes: dict[int, int] = {}
    for _, (reads, writes) in pending:
        for region, _, end, _ in (*reads, *writes):
            region_sizes[region] = max(region_sizes.get(region, 0), end)
    synchronizer = _Synchronizer(accelerator, OverlapFinder(region_sizes))
    return [operation for item in pending for operation in synchronizer.issue(*item)]


class _Synchronizer:
    """The operations that may be unfinished. A full queue holds back the next operation."""

    def __init__(self, accelerator: Accelerator, finder: OverlapFinder) -> None:
        self._overlaps = finder.find_overlap
        self._kernels: deque[_Pending[KernelOperation]] = deque(maxlen=MAX_PENDING_KERNEL_COUNT)
        self._transfers: deque[_Pending[DmaTransfer]] = deque(
            maxlen=accelerator.max_pending_dma_count
        )

    def issue(
        self, operation: KernelOperation | DmaTransfer, accesses: Accesses
    ) -> Iterator[Operation]:
        if (count := self._retire_conflicts(self._transfers, accesses)) is not None:
            yield DmaWait(count)
        if isinstance(operation, DmaTransfer):
            if (count := self._retire_conflicts(self._kernels, accesses)) is not None:
                yield KernelWait(count)
            self._transfers.append(_Pending(operation, accesses))
            yield operation
            return
        current = _Pending(operation, accesses)
        if self._kernels and self._overwrites_early(current, self._kernels[-1]):
            self._kernels.clear()
            yield KernelWait(0)
        dependency = self._find_dependency(current, self._kernels[-1]) if self._kernels else 0
        if len(self._kernels) > 1 and self._conflicts(accesses, self._kernels[-2].accesses):
            # No job may pass all of the previous operation, to run beside the one before it.
            dependency = min(dependency, count_blocks(self._kernels[-1].operation))
        self._kernels.append(current)
        yield replace(operation, block_dependency=dependency)

    def _conflicts(self, first: Accesses, second: Accesses) -> bool:
        return bool(
            self._overlaps(first.reads, second.writes)
            or self._overlaps(first.writes, (*second.reads, *second.writes))
        )

    def _retire_conflicts[T](self, queue: deque[_Pending[T]], accesses: Accesses) -> int | None:
        """Drop all of `queue` up to its last conflict with `accesses`. Return how many are left."""
        for count, (_, other) in enumerate(reversed(queue)):
            if self._conflicts(accesses, other):
                while len(queue) > count:
                    queue.popleft()
                return count
        return None

    def _find_dependency(
        self, current: _Pending[KernelOperation], previous: _Pending[KernelOperation]
    ) -> int:
        """Return how many jobs can start early without reading what is not yet written."""
        reads, output = current.accesses.reads, previous.accesses.writes[:1]
        input_count = len(current.operation.input_feature_maps)
        if self._overlaps(reads[input_count:], previous.accesses.writes):
            return 0
        if not _may_overlap(reads[:input_count], output):
            return MAX_BLOCK_DEPENDENCY
        block_count = count_blocks(previous.operation)
        return self._find_distance(
            lambda index: list_job_reads(current.operation, index),
            lambda index: _list_block_writes(previous.operation, block_count - 1 - index),
            min(block_count, MAX_BLOCK_DEPENDENCY),
        )

    def _overwrites_early(
        self, current: _Pending[KernelOperation], previous: _Pending[KernelOperation]
    ) -> bool:
        (reads, writes), operation = previous.accesses, previous.operation
        input_count = len(operation.input_feature_maps)
        if self._overlaps(current.accesses.writes, reads[input_count:]):
            return True
        if not _may_overlap(current.accesses.writes[:1], (*reads[:input_count], writes[0])):
            return False

        def list_last_accesses(distance: int) -> list[Footprint]:
            if (index := count_blocks(operation) - 1 - distance) < 0:
                return []
            return [*list_block_reads(operation, index), *_list_block_writes(operation, index)]

        distance = self._find_distance(
            lambda index: _list_block_writes(current.operation, index),
            list_last_accesses,
            MAX_BLOCK_DEPENDENCY,
        )
        return distance < MAX_BLOCK_DEPENDENCY

    def _find_distance(
        self, list_first: _FootprintsByIndex, list_last: _FootprintsByIndex, limit: int
    ) -> int:
        """Return the least `i + j` at which `list_first(i)` meets `list_last(j)`, or `limit`."""
        list_first, list_last = cache(list_first), cache(list_last)
        for distance in range(limit):
            for index in range(distance + 1):
                if self._overlaps(list_first(index), list_last(distance - index)):
                    return distance
        return limit


def _list_block_writes(operation: KernelOperation, index: int) -> list[Footprint]:
    if index >= count_blocks(operation):
        return []
    return [compute_footprint(operation.ofm, get_block(operation, index))]


def _may_overlap(firsts: Sequence[Footprint], seconds: Sequence[Footprint]) -> bool:
    return any(
        first.region == second.region and first.start < second.end and second.start < first.end
        for first in firsts
        for second in seconds
    )
