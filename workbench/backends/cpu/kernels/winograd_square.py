"""Winograd's method along both axes, which needs 2.25 or 4 times fewer multiplications."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from workbench.backends.cpu.codegen.expression import ExprEmitter, VectorFragment
from workbench.backends.cpu.codegen.kernel import fit_lanes
from workbench.backends.cpu.kernels.weight_panels import (
    BIAS_OPERAND,
    WEIGHTS_OPERAND,
    WeightPanels,
    compute_block_column,
)
from workbench.backends.cpu.kernels.winograd import WinogradKernel, load_strided, pad_to_odd_lines
from workbench.backends.cpu.kernels.winograd_scheme import (
    emit_exact_division,
    emit_input_transform,
    emit_output_transform,
)
from workbench.backends.llvm.builder import (
    Index,
    LLVMType,
    Register,
    get_element_type,
)
from workbench.utils.int_math import ceil_div


@dataclass(frozen=True)
class SquareWinogradKernel(WinogradKernel):
    """A 3×3 convolution with stride 1, in square patches. A point is a pair of the scheme's points.

    Scratch memory holds the planes of one row of patches, the transformed patches as one matrix for
    each point, and their products with one block.
    """

    @property
    def point_count(self) -> int:
        return self.scheme.point_count**2

    @property
    def patches_per_row(self) -> int:
        return ceil_div(self.output_shape[2], self.scheme.output_count)

    @property
    def patch_count(self) -> int:
        return self.stripe_rows * self.patches_per_row

    @property
    def k_steps(self) -> int:
        return self.point_count * self._point_k_steps

    @property
    def _point_k_steps(self) -> int:
        return ceil_div(self.packed_input.channels, self.tile.dot.depth)

    @property
    def _point_input_bytes(self) -> int:
        return pad_to_odd_lines(self.patch_count * self.packed_input.pitch)

    @property
    def _region_sizes(self) -> Sequence[int]:
        side = self.scheme.point_count
        return (
            side * self.packed_input.plane_bytes,
            side**2 * self._point_input_bytes,
            side**2 * self._point_sum_bytes,
        )

    def _compute_patch_column(self, emitter: ExprEmitter, patch: Index) -> Index:
        size = self.scheme.output_count
        return emitter.code.emit_min(patch * size, self.output_shape[2] - size)

    def _transform_inputs(self, emitter: ExprEmitter, image: Index, top: Index) -> None:
        code, packed, dtype = emitter.code, self.packed_input, self.tile.dot.data
        side, point_bytes = self.scheme.point_count, self._point_input_bytes
        lanes = fit_lanes(emitter.target.count_lanes(dtype), packed.channels)
        type = LLVMType(get_element_type(dtype), lanes)
        for y in code.loop(0, self.stripe_rows):
            self._transform_rows(
                emitter, image, top + y * self.scheme.output_count, emitter.scratch
            )
            for row in code.loop(0, side):
                plane = emitter.scratch + row * packed.plane_bytes
                points = self._get_region(emitter, 1) + row * (side * point_bytes)
                for x in code.loop(0, self.patches_per_row):
                    source = plane + self._compute_patch_column(emitter, x) * packed.pitch
                    destination = points + (y * self.patches_per_row + x) * packed.pitch
                    for channel in code.loop_over_chunks(packed.channels, lanes):
                        offset = channel * dtype.itemsize
                        window = load_strided(code, type, source + offset, packed.pitch, side)
                        for i, factors in enumerate(self.scheme.inputs):
                            term = emit_input_transform(factors, window)
                            code.store(term, destination + offset + i * point_bytes)

    def _multiply(self, emitter: ExprEmitter, block: Index) -> None:
        code, tile, pitch = emitter.code, self.tile, self.packed_input.pitch
        point_count, k_steps = self.point_count, self._point_k_steps
        tile_count = ceil_div(self.patch_count, tile.rows)
        row_offsets, term_count = tile.compute_row_offsets(pitch), self.packed_input.channels
        panels = WeightPanels(self.block_count * point_count, k_steps, tile, tile_count)

        def prefetch_next_tile(
            panel: Register, tile_index: Index, data: Register, step: Index, count: int
        ) -> None:
            panels.prefetch_if_large(code, panel, tile_index, step, count)
            tile.prefetch_rows(code, data + tile.rows * pitch, step, count)

        for point in code.loop(0, point_count):
            weights = emitter.load_operand_address(WEIGHTS_OPERAND)
            weights += (block * point_count + point) * (k_steps * tile.step_bytes)
            inputs = self._get_region(emitter, 1) + point * self._point_input_bytes
            sums = self._get_region(emitter, 2) + point * self._point_sum_bytes
            for tile_index in code.loop(0, tile_count):
                row = code.emit_min(tile_index * tile.rows, self.patch_count - tile.rows)
                accumulators = self._make_zero_sums(code)
                data = inputs + row * pitch
                prefetch = partial(prefetch_next_tile, weights, tile_index, data)
                tile.multiply(code, accumulators, data, row_offsets, weights, term_count, prefetch)
                self._store_sums(code, accumulators, sums + row * tile.bias_bytes)

    def _transform_sum_columns(self, emitter: ExprEmitter) -> None:
        """Apply the output transform along the height, in place."""
        code, side, accumulator = emitter.code, self.scheme.point_count, self.tile.dot.accumulator
        type = self._make_sum_type(emitter.target.count_lanes(accumulator))
        row_bytes = side * self._point_sum_bytes
        for point in code.loop(0, side):
            # The sums of each point fill whole cache lines.
            for first in code.loop(0, self.patch_count * self.tile.columns, type.lanes):
                source = self._get_region(emitter, 2) + point * self._point_sum_bytes
                source += first * accumulator.itemsize
                sums = load_strided(code, type, source, row_bytes, side)
                for i, value in enumerate(emit_output_transform(self.scheme, sums)):
                    code.store(value, source + i * row_bytes)

    def _store_outputs(
        self, emitter: ExprEmitter, block: Index, first_position: Index, row_count: Index
    ) -> None:
        self._transform_sum_columns(emitter)
        code, tile, scheme = emitter.code, self.tile, self.scheme
        size, side, point_bytes = scheme.output_count, scheme.point_count, self._point_sum_bytes
        count = min(tile.columns, self.width)
        lanes = fit_lanes(emitter.expression.choose_lanes(emitter.target), count)
        lanes = max(
            math.gcd(lanes, count), min(lanes, emitter.target.count_lanes(tile.dot.accumulator))
        )
        type = self._make_sum_type(lanes)
        for first in code.loop_over_chunks(count, lanes):
            column = compute_block_column(emitter, tile, block, self.width) + first
            offset = first * tile.dot.accumulator.itemsize
            vectors = emitter.plan_vectors(size, lanes, lanes, column)
            bias_address = emitter.load_operand_address(BIAS_OPERAND) + block * tile.bias_bytes
            bias = code.load(type, bias_address + offset)
            with self._check_finite(emitter, lanes) as checksum:
                for y in code.loop(0, row_count, 1, checksum):
                    row = self._get_region(emitter, 2) + y % size * (side * point_bytes) + offset
                    row += y // size * (self.patches_per_row * tile.bias_bytes)
                    row_position = first_position + y * self.output_shape[2]
                    for x in code.loop(0, self.patches_per_row, carried=checksum):
                        sums = load_strided(
                            code, type, row + x * tile.bias_bytes, point_bytes, side
                        )
                        outputs = [
                            emit_exact_division(total, scheme.multiple**2) + bias
                            for total in emit_output_transform(scheme, sums)
                        ]
                        position = row_position + self._compute_patch_column(emitter, x)
                        for pieces, hoisted in vectors:
                            fragment = VectorFragment(position, column, lanes, pieces)
                            emitter.store(
                                fragment, hoisted, code.join([outputs[i] for i, _ in pieces])
                            )
                        checksum[:] = [total + sum(outputs[1:], outputs[0]) for total in checksum]
