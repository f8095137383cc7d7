"""Zero-copy I/O: kernels access large inputs and outputs in the caller's arrays, not the arena."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.base import ARENA_ALIGNMENT
from workbench.backends.cpu.planning.execution_plan import ExecutionPlan, HostCallback
from workbench.backends.cpu.strided_view import ArenaBlock, StridedView
from workbench.core.graph import Operand

# Costs of zero-copy binding, as the number of bytes that memcpy moves in the same time.
_BINDING_COST_BYTES = 128 << 10  # per buffer
_RELOCATION_COST_BYTES = 4 << 10  # per patched pointer
_view_first_byte: Callable[[Any], Any] = ctypes.c_char.from_buffer


class Relocation(NamedTuple):
    """An entry of an operand pointer table, which points `offset` bytes into a block."""

    table: memoryview
    pointer_index: int
    offset: int


def _get_address(array: np.ndarray) -> int:
    try:
        return ctypes.addressof(_view_first_byte(array))
    except TypeError:  # `array` is read-only; this path takes four times as long
        return array.ctypes.data


class IOBinding:
    """Redirects the pointers into the block of one input or output to an array."""

    def __init__(self, operand: Operand, relocations: list[Relocation]) -> None:
        self._shape, self._dtype, self._relocations = operand.shape, operand.dtype, relocations
        self._size_bytes = operand.size * operand.dtype.itemsize

    def bind_input(self, data: np.ndarray) -> np.ndarray:
        """Bind `data`, and return the array that kernels read. Keep it alive until the run ends."""
        array = np.ascontiguousarray(data, self._dtype)
        assert array.nbytes == self._size_bytes
        self._relocate(_get_address(array))
        return array

    def allocate_output(self) -> np.ndarray:
        memory = np.empty(self._size_bytes + ARENA_ALIGNMENT, np.uint8)
        address = _get_address(memory)
        padding_bytes = -address % ARENA_ALIGNMENT
        self._relocate(address + padding_bytes)
        return np.ndarray(self._shape, self._dtype, memory, padding_bytes)

    def _relocate(self, address: int) -> None:
        for table, index, offset in self._relocations:
            table[index] = address + offset


def find_zero_copy_blocks(plan: ExecutionPlan) -> dict[ArenaBlock, list[Relocation]]:
    """Return the blocks that are one whole input or output and that only kernels use.

    Each has an empty list, to which the dispatch tables add their relocations.
    """
    views = [*plan.inputs, *plan.outputs]
    for entry in plan.entries:
        if isinstance(entry, HostCallback):
            views += [*entry.inputs.values(), *entry.outputs.values()]
    is_bindable: dict[ArenaBlock, bool] = {}
    for view in views:
        if isinstance(view.base, ArenaBlock):
            is_bindable[view.base] = view.base not in is_bindable and _covers_block(view, view.base)
    return {block: [] for block, can_bind in is_bindable.items() if can_bind}


def _covers_block(view: StridedView, block: ArenaBlock) -> bool:
    return view.dims == ((block.size // view.dtype.itemsize, 1),)


def create_io_bindings(
    views: Iterable[StridedView],
    values: Iterable[Operand],
    relocations: dict[ArenaBlock, list[Relocation]],
) -> list[IOBinding | None]:
    """Return a zero-copy binding per view, or None where it must be copied or a copy is faster."""

    def create_binding(block: ArenaBlock | np.ndarray, value: Operand) -> IOBinding | None:
        if not isinstance(block, ArenaBlock) or block not in relocations:
            return None
        is_faster = block.size >= _BINDING_COST_BYTES + _RELOCATION_COST_BYTES * len(
            relocations[block]
        )
        return IOBinding(value, relocations[block]) if is_faster else None

    return [create_binding(view.base, value) for view, value in zip(views, values, strict=True)]
