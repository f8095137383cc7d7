"""Tensor allocation in a host arena, for the values that pass between groups."""

import numpy as np

from workbench.backends.base import ARENA_ALIGNMENT
from workbench.core.graph import CoreGraph, Value
from workbench.memory.tensor_allocation import Buffer, allocate_buffers


def allocate_values(graph: CoreGraph) -> tuple[dict[Value, int], int]:
    """Return an offset for each input and each group's outputs, and the total size in bytes."""
    first_use = dict.fromkeys(graph.inputs, 0)
    last_use = dict(first_use)
    for step, group in enumerate(graph.groups):
        first_use.update(dict.fromkeys(group.outputs, step))
        last_use.update(dict.fromkeys([*group.inputs, *group.outputs], step))
    last_use.update({out: len(graph.groups) for out in graph.outputs if isinstance(out, Value)})
    buffers = [Buffer(first_use[value], last_use[value] + 1, value.nbytes) for value in first_use]
    allocation = allocate_buffers(buffers, alignment=ARENA_ALIGNMENT, effort=0)
    return dict(zip(first_use, allocation.offsets, strict=True)), allocation.size


def make_arena_view(memory: np.ndarray, offset: int, value: Value) -> np.ndarray:
    return memory[offset : offset + value.nbytes].view(value.dtype).reshape(value.shape)
