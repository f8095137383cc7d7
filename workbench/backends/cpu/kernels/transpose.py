"""Transposition, one block at a time in registers."""

import math
from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu.codegen.expression import ExprEmitter
from workbench.backends.cpu.codegen.kernel import Footprint, fit_lanes
from workbench.backends.cpu.strided_view import Dims, StridedView
from workbench.backends.llvm.builder import (
    FunctionBuilder,
    LLVMType,
    Register,
    get_element_type,
)
from workbench.backends.strides import compute_row_major_strides
from workbench.utils.int_math import ceil_div


def is_transposed(view: StridedView) -> bool:
    """Return whether the innermost dimension is strided while an outer one is contiguous."""
    if len(view.dims) < 2 or view.dims[-1][1] in (0, 1):
        return False
    return any(stride == 1 and size >= 4 for size, stride in view.dims)


@dataclass(frozen=True)
class TransposeKernel:
    """Copies a transposed view densely. A work item is part of its unit-stride dimension."""

    dims: Dims
    dtype: np.dtype
    block_size: int  # the maximum height and width of a block
    width = 1
    scratch_bytes = 0

    @property
    def _unit_stride_dim(self) -> int:
        return max((size, i) for i, (size, stride) in enumerate(self.dims) if stride == 1)[1]

    @property
    def _lanes(self) -> int:
        return fit_lanes(self.block_size, self.dims[self._unit_stride_dim][0])

    @property
    def _counts(self) -> list[int]:
        """The number of work items along each dimension but the last."""
        counts = [size for size, _ in self.dims[:-1]]
        counts[self._unit_stride_dim] = ceil_div(counts[self._unit_stride_dim], self._lanes)
        return counts

    @property
    def work_item_count(self) -> int:
        return math.prod(self._counts)

    @property
    def cycles(self) -> float:
        return self.work_item_count * (8 + 4 * self.dims[-1][0])

    def get_footprint(self, item: int) -> Footprint:
        (size, _), *inner = self.dims
        count = self._lanes if self._unit_stride_dim == 0 else 1
        first = min(item // math.prod(self._counts[1:]) * count, size - count)
        pitch = math.prod(length for length, _ in inner)
        return Footprint(None, range(first * pitch, (first + count) * pitch))

    def emit(self, emitter: ExprEmitter) -> None:
        code, lanes, size, counts = emitter.code, self._lanes, self.dtype.itemsize, self._counts
        output_strides = compute_row_major_strides(tuple(length for length, _ in self.dims))
        (length, input_stride), pitch = self.dims[-1], output_strides[self._unit_stride_dim]
        # A few planes, such as those of an RGB image, are interleaved in one step.
        height = length if pitch == length <= 6 else fit_lanes(self.block_size, length)
        type = LLVMType(get_element_type(self.dtype), lanes)
        for item in code.loop(emitter.begin, emitter.end):
            source, result = emitter.load_operand_address(0), emitter.result_address
            for depth, count in enumerate(counts):
                index = item // math.prod(counts[depth + 1 :]) % count
                if depth == self._unit_stride_dim:
                    index = code.emit_min(index * lanes, self.dims[depth][0] - lanes)
                source += index * (self.dims[depth][1] * size)
                result += index * (output_strides[depth] * size)
            for first in code.loop_over_chunks(length, height):
                origin, destination = source + first * (input_stride * size), result + first * size
                rows = [code.load(type, origin + i * input_stride * size) for i in range(height)]
                transposed = _emit_interleave(code, rows)
                # If the output rows are contiguous, several are stored at once.
                parts = transposed if pitch == height else _regroup_lanes(code, transposed, height)
                for i, part in enumerate(parts):
                    code.store(part, destination + i * (lanes if pitch == height else pitch) * size)


def _emit_interleave(code: FunctionBuilder, rows: list[Register]) -> list[Register]:
    """Return the first lanes of all `rows`, then their second lanes, etc., in as many vectors."""
    lanes, half = rows[0].type.lanes, len(rows) // 2
    if len(rows).bit_count() > 1:
        order = [i % len(rows) * lanes + i // len(rows) for i in range(len(rows) * lanes)]
        joined = code.join(rows)
        return [code.shuffle(order[i : i + lanes], joined) for i in range(0, len(order), lanes)]
    low = [i // 2 + i % 2 * lanes for i in range(lanes)]
    for _ in range(half.bit_length()):
        rows = [
            code.shuffle([lane + start for lane in low], first, second)
            for first, second in zip(rows[:half], rows[half:], strict=True)
            for start in (0, lanes // 2)
        ]
    return rows


def _regroup_lanes(code: FunctionBuilder, vectors: list[Register], lanes: int) -> list[Register]:
    group_size = ceil_div(lanes, vectors[0].type.lanes)
    runs = (vectors[first : first + group_size] for first in range(0, len(vectors), group_size))
    return [part for run in runs for part in code.split(code.join(run), lanes)]
