"""Winograd's method along the height alone, for any filter, stride and number of groups."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from workbench.backends.cpu.codegen.expression import ExprEmitter, VectorFragment
from workbench.backends.cpu.codegen.kernel import fit_lanes
from workbench.backends.cpu.kernels.conv import ConvKernel
from workbench.backends.cpu.kernels.weight_panels import (
    BIAS_OPERAND,
    WEIGHTS_OPERAND,
    compute_block_column,
)
from workbench.backends.cpu.kernels.winograd import WinogradKernel, load_strided
from workbench.backends.cpu.kernels.winograd_scheme import (
    emit_exact_division,
    emit_output_transform,
)
from workbench.backends.llvm.builder import (
    INDEX,
    FunctionBuilder,
    Index,
    Register,
)


@dataclass(frozen=True)
class ColumnWinogradKernel(WinogradKernel):
    """A patch is a column of outputs. Along the width, the transformed rows are convolved directly.

    Scratch memory holds the planes of each row of patches, the sums of each point, and the outputs.
    """

    kernel_width: int
    column_stride: int
    column_dilation: int
    wraps: bool

    @cached_property
    def _plane_conv(self) -> ConvKernel:
        """The convolution over the planes of one stripe, whose window rows are the terms."""
        term_count = self.scheme.term_count
        return ConvKernel(
            self.tile,
            self.packed_input,
            (1, self.stripe_rows, *self.output_shape[2:]),
            (term_count, self.kernel_width),
            (term_count, self.column_stride),
            (1, self.column_dilation),
            stripe_count=1,
            row_alignment=1,
            groups=self.groups,
            wraps=self.wraps,
        )

    @property
    def patch_count(self) -> int:
        return self.stripe_rows * self.output_shape[2]

    @property
    def k_steps(self) -> int:
        return self._plane_conv.k_steps

    @property
    def _region_sizes(self) -> Sequence[int]:
        return (
            self.stripe_rows * self.scheme.term_count * self.packed_input.plane_bytes,
            self.scheme.point_count * self._point_sum_bytes,
            self.scheme.output_count * self._point_sum_bytes,
        )

    def _transform_inputs(self, emitter: ExprEmitter, image: Index, top: Index) -> None:
        for y in emitter.code.loop(0, self.stripe_rows):
            planes = emitter.scratch + y * (self.scheme.term_count * self.packed_input.plane_bytes)
            self._transform_rows(emitter, image, top + y * self.scheme.output_count, planes)

    def _loop_over_terms(
        self, code: FunctionBuilder, point: Index, accumulators: list[Register]
    ) -> Iterator[Index]:
        starts = self.scheme.term_starts
        if starts == tuple(range(len(starts))):
            return iter([point])
        first, stop = (code.to_register(INDEX, start) for start in starts[:2])
        for index in range(1, len(starts) - 1):
            is_point = code.compare("eq", code.to_register(INDEX, point), index)
            first = code.select(is_point, starts[index], first)
            stop = code.select(is_point, starts[index + 1], stop)
        return code.loop_or_skip(first, stop, accumulators)

    def _multiply(self, emitter: ExprEmitter, block: Index) -> None:
        code, tile, conv = emitter.code, self.tile, self._plane_conv
        group = block // (self.block_count // self.groups)
        data = emitter.scratch + group * (self.packed_input.pitch // self.groups)
        weights = emitter.load_operand_address(WEIGHTS_OPERAND) + block * (
            self.k_steps * tile.step_bytes
        )
        for point in code.loop(0, self.scheme.point_count):
            sums = self._get_region(emitter, 1) + point * self._point_sum_bytes
            for patch, origin, row_offsets, _ in conv.loop_over_tiles(code, self.stripe_rows):
                accumulators = self._make_zero_sums(code)
                for term in self._loop_over_terms(code, point, accumulators):
                    conv.accumulate_row(
                        code, accumulators, data + origin, row_offsets, weights, term, patch
                    )
                self._store_sums(code, accumulators, sums + patch * tile.bias_bytes)

    def _transform_sums(self, emitter: ExprEmitter) -> None:
        """Write the stripe's outputs as [positions, the tile's columns]."""
        code, scheme, accumulator = emitter.code, self.scheme, self.tile.dot.accumulator
        row_length = self.output_shape[2] * self.tile.columns
        row_bytes = row_length * accumulator.itemsize
        type = self._make_sum_type(fit_lanes(emitter.target.count_lanes(accumulator), row_length))
        for y in code.loop(0, self.stripe_rows):
            for index in code.loop_over_chunks(row_length, type.lanes):
                offset = index * accumulator.itemsize
                source = self._get_region(emitter, 1) + y * row_bytes + offset
                sums = load_strided(code, type, source, self._point_sum_bytes, scheme.point_count)
                outputs = self._get_region(emitter, 2) + y * (scheme.output_count * row_bytes)
                for row, total in enumerate(emit_output_transform(scheme, sums)):
                    output = emit_exact_division(total, scheme.multiple)
                    code.store(output, outputs + offset + row * row_bytes)

    def _store_outputs(
        self, emitter: ExprEmitter, block: Index, first_position: Index, row_count: Index
    ) -> None:
        self._transform_sums(emitter)
        code, tile, (_, height, width, _) = emitter.code, self.tile, self.output_shape
        channels, blocks_per_group = self.width // self.groups, self.block_count // self.groups
        column = block // blocks_per_group * channels
        column += compute_block_column(emitter, tile, block % blocks_per_group, channels)
        count, item_bytes = min(tile.columns, channels), tile.dot.accumulator.itemsize
        lanes, vector_lanes = (
            tile.choose_piece_lanes(count),
            emitter.expression.choose_lanes(emitter.target),
        )
        last_stripe_size = ((height - 1) % self._stripe_height + 1) * width
        size = fit_lanes(vector_lanes // math.gcd(vector_lanes, count), min(last_stripe_size, 4))
        vectors = emitter.plan_vectors(size, count, lanes, column)
        type, bias = self._make_sum_type(lanes), emitter.load_operand_address(BIAS_OPERAND)
        biases = {
            start: code.load(type, bias + block * tile.bias_bytes + start * item_bytes)
            for start in sorted({start for pieces, _ in vectors for _, start in pieces})
        }
        position_count = row_count * width
        with self._check_finite(emitter, lanes) as checksum:
            for unclamped_position in code.loop(0, position_count, size, checksum):
                position = code.emit_min(unclamped_position, position_count - size)
                outputs = self._get_region(emitter, 2) + position * tile.bias_bytes
                for pieces, hoisted in vectors:
                    sums = [
                        code.load(type, outputs + (row * tile.bias_bytes + start * item_bytes))
                        + biases[start]
                        for row, start in pieces
                    ]
                    fragment = VectorFragment(first_position + position, column, lanes, pieces)
                    emitter.store(fragment, hoisted, code.join(sums))
                    checksum[:] = [total + sum(sums[1:], sums[0]) for total in checksum]
