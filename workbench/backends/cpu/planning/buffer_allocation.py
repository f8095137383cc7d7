"""Liveness analysis and tensor allocation for the buffers of a plan."""

from collections.abc import Iterable

from workbench.backends.base import ARENA_ALIGNMENT
from workbench.backends.cpu.strided_view import ArenaBlock, StridedView
from workbench.memory.tensor_allocation import Buffer, allocate_buffers


def assign_offsets(time_steps: Iterable[Iterable[StridedView]]) -> tuple[set[ArenaBlock], int]:
    """Set the offset of each block that a time step uses. Return those, and the arena's bytes."""
    buffers: dict[ArenaBlock, Buffer] = {}
    for step, views in enumerate(time_steps):
        for block in (view.base for view in views if isinstance(view.base, ArenaBlock)):
            first_step = buffers[block].start if block in buffers else step
            buffers[block] = Buffer(first_step, step + 1, block.size)
    allocation = allocate_buffers(list(buffers.values()), alignment=ARENA_ALIGNMENT, effort=0)
    for block, offset in zip(buffers, allocation.offsets, strict=True):
        block.offset = offset
    return set(buffers), allocation.size + -allocation.size % ARENA_ALIGNMENT
