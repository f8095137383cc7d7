"""The cycle model of a whole command stream, whichever compiler wrote it.

The command processor fetches commands in order, and starts each kernel operation or DMA transfer
when its queue has room. The two queues run in parallel, as far as the waits allow. A transfer gets
the bandwidth that the kernel operations leave.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from workbench.backends.npu.hardware import MAX_PENDING_KERNEL_COUNT, MemoryName
from workbench.backends.npu.stream.cost import (
    TYPICAL_COMMAND_BYTES,
    CycleCost,
    Machine,
    describe_workload,
    get_timing,
)
from workbench.backends.npu.stream.operation import (
    DmaTransfer,
    DmaWait,
    KernelOperation,
    Operation,
    Region,
)

_TYPICAL_DMA_COMMAND_BYTES = 28


class _Interval(NamedTuple):
    """The time in which a kernel operation runs, and the share of each port that it takes."""

    start: float
    end: float
    sram: float
    flash: float


def estimate_stream(operations: Sequence[Operation], machine: Machine) -> list[CycleCost]:
    """Estimate each of `operations`, which include their waits.

    The `cycles` of the results add up to the stream's. Those of a transfer are the part that no
    kernel operation hides, and a wait has none.
    """
    timeline = _Timeline(machine, len(operations))
    fetched_offset = command_bytes = 0
    for index, operation in enumerate(operations):
        if operation.stream_offset is None:
            typical_bytes = {
                KernelOperation: TYPICAL_COMMAND_BYTES,
                DmaTransfer: _TYPICAL_DMA_COMMAND_BYTES,
            }
            byte_count = typical_bytes.get(type(operation), 4)
        else:
            byte_count = operation.stream_offset + 4 - fetched_offset
        fetched_offset, command_bytes = fetched_offset + byte_count, command_bytes + byte_count
        timeline.fetch_commands(byte_count)
        if isinstance(operation, KernelOperation):
            timeline.start_kernel(index, operation, command_bytes)
            command_bytes = 0
        elif isinstance(operation, DmaTransfer):
            timeline.start_transfer(index, operation)
        elif isinstance(operation, DmaWait):
            timeline.wait_for_transfers(operation.outstanding_count)
        else:
            timeline.wait_for_kernels(operation.outstanding_count)
    timeline.wait_for_transfers(0)
    return timeline.costs


def estimate_transfer(transfer: DmaTransfer, machine: Machine) -> CycleCost:
    """Estimate `transfer` on its own."""
    memories: list[MemoryName] = [
        machine.get_memory(item.region)
        for item in (transfer.source, transfer.destination)
        if item.region != Region.SHRAM
    ]
    busy = {
        memory: memories.count(memory)
        * transfer.source.length
        / machine.get_bytes_per_cycle(memory)
        for memory in memories
    }
    latency = max(map(machine.get_latency, memories), default=0)
    cycles = max(busy.values(), default=0) + latency
    return CycleCost(cycles, sram=busy.get("sram", 0), flash=busy.get("flash", 0))


class _Timeline:
    def __init__(self, machine: Machine, operation_count: int) -> None:
        self.costs = [CycleCost()] * operation_count
        self._machine = machine
        self._now = 0.0  # of the command processor
        self._accounted_end = 0.0  # the cycles that `costs` hold so far
        self._kernel_ends: list[float] = []
        self._intervals: deque[_Interval] = deque()  # those that a transfer may still overlap
        self._transfers: deque[tuple[int, float]] = deque()  # the index and start of pending ones
        self._transfer_end = 0.0

    def fetch_commands(self, byte_count: int) -> None:
        machine = self._machine
        self._now += byte_count / machine.get_bytes_per_cycle(machine.memory_mode.constants)

    def start_kernel(self, index: int, operation: KernelOperation, command_bytes: int) -> None:
        self.wait_for_kernels(MAX_PENDING_KERNEL_COUNT - 1)
        machine = self._machine
        timing = get_timing(describe_workload(operation, machine), operation.block, machine)
        timing = timing.add_commands(command_bytes, machine)
        steady_cycles = float(timing.steady_cycles)
        previous_end = self._kernel_ends[-1] if self._kernel_ends else 0.0
        # BLOCKDEP lets the first jobs fill the pipeline while the previous operation drains it.
        early_cycles = operation.block_dependency * steady_cycles / timing.job_count
        start = max(self._now, previous_end - min(early_cycles, timing.latency))
        end = start + timing.latency + steady_cycles
        start = max(start, previous_end)
        shares = (cycles / (end - start) for cycles in (timing.sram, timing.flash))
        self._intervals.append(_Interval(start, end, *shares))
        self._kernel_ends.append(end)
        self.costs[index] = CycleCost(self._account_until(end), *timing[:4])

    def start_transfer(self, index: int, transfer: DmaTransfer) -> None:
        self.wait_for_transfers(self._machine.accelerator.max_pending_dma_count - 1)
        self.costs[index] = estimate_transfer(transfer, self._machine)
        self._transfers.append((index, self._now))

    def wait_for_kernels(self, outstanding_count: int) -> None:
        if len(self._kernel_ends) > outstanding_count:
            self._now = max(self._now, self._kernel_ends[-1 - outstanding_count])

    def wait_for_transfers(self, outstanding_count: int) -> None:
        """Finish the oldest transfers. Every kernel operation that overlaps them is known now."""
        while len(self._transfers) > outstanding_count:
            index, start = self._transfers.popleft()
            cost = self.costs[index]
            self._transfer_end = self._find_transfer_end(max(start, self._transfer_end), cost)
            self._now = max(self._now, self._transfer_end)
            self.costs[index] = cost._replace(cycles=self._account_until(self._transfer_end))

    def _find_transfer_end(self, time: float, cost: CycleCost) -> float:
        remaining_cycles = cost.cycles  # at full speed
        while self._intervals:
            start, end, sram_share, flash_share = self._intervals[0]
            if start - time >= remaining_cycles:
                break
            if end > time:
                remaining_cycles -= max(start - time, 0)
                time = max(time, start)
                ports = (cost.sram, sram_share), (cost.flash, flash_share)
                speed = min(
                    [1, *((1 - share) * cost.cycles / busy for busy, share in ports if busy)]
                )
                if speed * (end - time) >= remaining_cycles > 0:
                    return time + remaining_cycles / speed
                remaining_cycles -= speed * (end - time)
                time = end
            self._intervals.popleft()
        return time + remaining_cycles

    def _account_until(self, time: float) -> float:
        """Return the cycles by which an operation that ends at `time` lengthens the stream."""
        cycles = max(time - self._accounted_end, 0)
        self._accounted_end += cycles
        return cycles
