"""Convolution by Winograd's minimal filtering, along the height alone or along both axes.

Integers stay exact: the transforms have integer coefficients, and give a known multiple of the sum.
Floats use only two outputs to a patch along an axis, so each is computed from its own window alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from workbench.backends.cpu.codegen.expression import ExprEmitter
from workbench.backends.cpu.codegen.kernel import Footprint, compute_row_footprint, fit_lanes
from workbench.backends.cpu.kernels.input_packing import (
    OVERREAD_BYTES,
    PackedInput,
    is_stripe_start,
)
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.backends.cpu.kernels.winograd_scheme import (
    WinogradScheme,
    emit_input_transform,
)
from workbench.backends.llvm.builder import (
    FunctionBuilder,
    Index,
    LLVMType,
    Register,
    get_element_type,
)
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div


def pad_to_odd_lines(size: int) -> int:
    """Round `size` up to an odd number of cache lines, so that its multiples do not alias."""
    return 64 * (ceil_div(size, 64) | 1)


def load_strided(
    code: FunctionBuilder, type: LLVMType, source: Register, pitch: int, count: int
) -> list[Register]:
    return [code.load(type, source + i * pitch) for i in range(count)]


@dataclass(frozen=True)
class WinogradKernel:
    """What both kernels share. A work item is one block of channels for `stripe_rows` of patches.

    The float transforms can turn an infinity into NaN, or overflow where the sum does not. With
    `reports_non_finite`, the kernel returns an error status if any result is not finite.
    """

    tile: RegisterTile
    packed_input: PackedInput
    output_shape: Shape
    groups: int
    scheme: WinogradScheme
    stripe_rows: int
    reports_non_finite: bool

    @property
    def width(self) -> int:
        return self.output_shape[3]

    @property
    def point_count(self) -> int:
        return self.scheme.point_count

    @property
    def patch_count(self) -> int:
        """The patches of one stripe."""
        raise NotImplementedError

    @property
    def k_steps(self) -> int:
        """The k-steps of all points together."""
        raise NotImplementedError

    @property
    def _region_sizes(self) -> Sequence[int]:
        """The bytes of each region of scratch memory."""
        raise NotImplementedError

    @property
    def stripe_count(self) -> int:
        return ceil_div(self.output_shape[1], self._stripe_height)

    @property
    def block_count(self) -> int:
        return self.groups * ceil_div(self.width // self.groups, self.tile.columns)

    @property
    def work_item_count(self) -> int:
        return self.output_shape[0] * self.stripe_count * self.block_count

    @property
    def scratch_bytes(self) -> int:
        return self._region_offsets[-1]

    @property
    def weight_bytes(self) -> int:
        return self.block_count * self.k_steps * self.tile.step_bytes

    @property
    def cycles(self) -> float:
        product_cycles = self.patch_count * self.k_steps * self.tile.row_step_cycles
        return 1.4 * self.work_item_count * product_cycles  # with the transforms

    @property
    def _stripe_height(self) -> int:
        return self.stripe_rows * self.scheme.output_count

    @property
    def _point_sum_bytes(self) -> int:
        """The distance between the sums of two points, for one block and one stripe."""
        return pad_to_odd_lines(self.patch_count * self.tile.bias_bytes)

    @cached_property
    def _region_offsets(self) -> list[int]:
        sizes = (pad_to_odd_lines(size + OVERREAD_BYTES) for size in self._region_sizes)
        return [0, *accumulate(sizes)]

    def get_footprint(self, item: int) -> Footprint:
        image, stripe = divmod(item // self.block_count, self.stripe_count)
        packed, scheme, height = self.packed_input, self.scheme, self._stripe_height
        input_shape = self.output_shape[0], packed.height, packed.width, packed.channels
        rows, window = (
            range(stripe * height, (stripe + 1) * height),
            (scheme.stride, scheme.tap_count),
        )
        return compute_row_footprint(
            input_shape, self.output_shape, image, rows, *window, packed.top
        )

    def emit(self, emitter: ExprEmitter) -> None:
        code, (_, height, width, _) = emitter.code, self.output_shape
        for item in code.loop(emitter.begin, emitter.end):
            block, stripe = item % self.block_count, item // self.block_count
            image, top = (
                stripe // self.stripe_count,
                stripe % self.stripe_count * self._stripe_height,
            )
            with code.emit_if(is_stripe_start(emitter, item, block)):
                self._transform_inputs(emitter, image, top)
            self._multiply(emitter, block)
            row_count = code.emit_min(height - top, self._stripe_height)
            self._store_outputs(emitter, block, (image * height + top) * width, row_count)

    def _transform_inputs(self, emitter: ExprEmitter, image: Index, top: Index) -> None:
        raise NotImplementedError

    def _multiply(self, emitter: ExprEmitter, block: Index) -> None:
        raise NotImplementedError

    def _store_outputs(
        self, emitter: ExprEmitter, block: Index, first_position: Index, row_count: Index
    ) -> None:
        raise NotImplementedError

    def _get_region(self, emitter: ExprEmitter, index: int) -> Register:
        return emitter.scratch + self._region_offsets[index]

    def _transform_rows(
        self, emitter: ExprEmitter, image: Index, output_row: Index, planes: Register
    ) -> None:
        """Write one padded plane for each term of the row of patches at `output_row`."""
        code, packed, scheme = emitter.code, self.packed_input, self.scheme
        source_dtype, dtype = packed.dtypes
        left = min(packed.left, packed.positions)
        right = min(left + packed.width, packed.positions)
        rows = [
            packed.emit_row_address(emitter, image, output_row * scheme.stride + offset, 0)
            for offset in range(len(scheme.inputs[0]))
        ]

        def load_vector(row: Register, index: Index, lanes: int) -> Register:
            type = LLVMType(get_element_type(source_dtype), lanes)
            loaded = code.load(type, row + index * source_dtype.itemsize)
            return code.resize(loaded, get_element_type(dtype), source_dtype.kind == "i")

        for start, stop in ((0, left), (right, packed.positions), (left, right)):
            count = (stop - start) * packed.channels
            lanes = fit_lanes(emitter.target.count_lanes(dtype), max(count, 1))
            for index in code.loop_over_chunks(count, lanes):
                terms: Iterator[Register]
                if (start, stop) == (left, right):
                    window = [load_vector(row, index, lanes) for row in rows]
                    terms = (emit_input_transform(factors, window) for factors in scheme.inputs)
                else:
                    padding = load_vector(emitter.load_operand_address(1), 0, lanes)
                    terms = (padding * sum(factors) for factors in scheme.inputs)
                destination = planes + index * dtype.itemsize + start * packed.pitch
                for plane, term in enumerate(terms):
                    code.store(term, destination + plane * packed.plane_bytes)

    def _make_zero_sums(self, code: FunctionBuilder) -> list[Register]:
        tile = self.tile
        type = LLVMType(get_element_type(tile.dot.accumulator), tile.lanes * tile.dot.parts)
        return [code.to_register(type, 0)] * (tile.rows * tile.vectors)

    def _store_sums(
        self, code: FunctionBuilder, accumulators: list[Register], destination: Register
    ) -> None:
        tile = self.tile
        group_size = fit_lanes(tile.dot.parts, len(accumulators))
        for unclamped_first in range(0, len(accumulators), group_size):
            first = min(unclamped_first, len(accumulators) - group_size)
            sums = tile.add_partial_sums(code, accumulators[first : first + group_size])
            code.store(sums, destination + first * (tile.bias_bytes // tile.vectors))

    def _make_sum_type(self, lanes: int) -> LLVMType:
        return LLVMType(get_element_type(self.tile.dot.accumulator), lanes)

    @contextmanager
    def _check_finite(self, emitter: ExprEmitter, lanes: int) -> Iterator[list[Register]]:
        """Yield a list with a checksum, to which all results are added, or else an empty one."""
        code = emitter.code
        checksum = [code.to_register(self._make_sum_type(lanes), 0)] * self.reports_non_finite
        yield checksum
        for total in checksum:
            zero_or_nan = total - total
            is_nan = code.compare("uno", zero_or_nan, zero_or_nan)
            emitter.report_error(is_nan, len(emitter.expression.nodes))
