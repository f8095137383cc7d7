"""Loop nests for depthwise convolutions. Their operands are those of `conv_matmul`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from workbench.backends.cpu.codegen.expression import ExprEmitter
from workbench.backends.cpu.kernels.conv import WindowedKernel
from workbench.backends.cpu.kernels.input_packing import OVERREAD_BYTES
from workbench.backends.cpu.kernels.weight_panels import (
    BIAS_OPERAND,
    WEIGHTS_OPERAND,
    compute_block_column,
)
from workbench.backends.llvm.builder import (
    FunctionBuilder,
    Index,
    LLVMType,
    Register,
    get_element_type,
)
from workbench.utils.int_math import ceil_div

MAX_UNROLLED_TAPS = 7  # a window row of up to this many taps is fully unrolled
AddressEmitter = Callable[
    [int], Register
]  # gives the address of a position, relative to a tile's first


@dataclass(frozen=True)
class DepthwiseKernel(WindowedKernel):
    """A work item is one stripe. Each lane holds one channel of several rows, which a dot sums.

    Planes start at every other row, so a window begins at the first or at the second row of a
    plane. Each of these phases has its own weights, with zeros for the rows outside the window.
    """

    @property
    def phases(self) -> int:
        return self.packed_input.step if self.stride[0] % self.packed_input.step else 1

    @property
    def chunks(self) -> list[int]:
        """The indices of the chunks of `depth` rows that a window reads, from its first plane."""
        rows = range(0, self.kernel[0] * self.dilation[0], self.dilation[0])
        depth = self.packed_input.depth
        return sorted({(row + phase) // depth for row in rows for phase in range(self.phases)})

    @property
    def scratch_bytes(self) -> int:
        plane_count = self._count_planes(self.stripe_rows)
        assert isinstance(plane_count, int)
        return plane_count * self.packed_input.plane_bytes + OVERREAD_BYTES

    @property
    def cycles(self) -> float:
        return (
            math.prod(self.output_shape) / self.tile.lanes * len(self.chunks) * self.kernel[1] * 0.7
        )

    def _get_chunk_plane(self, chunk: int) -> int:
        return chunk * self.packed_input.depth // self.packed_input.step

    def _count_planes(self, rows: Index) -> Index:
        return (
            (rows - 1) * self.stride[0] // self.packed_input.step
            + self._get_chunk_plane(self.chunks[-1])
            + 1
        )

    def emit(self, emitter: ExprEmitter) -> None:
        code, tile, packed_input = emitter.code, self.tile, self.packed_input
        blocks, slab_channels = (
            ceil_div(self.width, tile.columns),
            packed_input.slab_channels or self.width,
        )
        blocks_per_slab = ceil_div(slab_channels, tile.columns)
        for item in code.loop(emitter.begin, emitter.end):
            image, first, rows = stripe = self.locate_stripe(emitter, item)
            for start in code.loop(0, blocks, blocks_per_slab):
                first_channel = code.emit_min(start * tile.columns, self.width - slab_channels)
                packed_input.pack_planes(
                    emitter, image, first * self.stride[0], self._count_planes(rows), first_channel
                )
                for block in code.loop(start, code.emit_min(start + blocks_per_slab, blocks)):
                    self._emit_block(emitter, block, first_channel, *stripe)

    def _emit_block(
        self,
        emitter: ExprEmitter,
        block: Index,
        first_channel: Index,
        image: Index,
        first: Index,
        rows: Index,
    ) -> None:
        """Emit one block of channels. The packed input starts at channel `first_channel`."""
        code, tile, packed_input = emitter.code, self.tile, self.packed_input
        phase_bytes = len(self.chunks) * self.kernel[1] * tile.step_bytes
        column = compute_block_column(emitter, tile, block, self.width)
        data = emitter.scratch + (column - first_channel) * (
            packed_input.depth * tile.dot.data.itemsize
        )
        bias = emitter.load_operand_address(BIAS_OPERAND) + block * tile.bias_bytes
        epilogue = tile.prepare_epilogue(emitter, column, self.width)
        for y in code.loop(0, rows):
            top = y * self.stride[0]
            weights = (
                emitter.load_operand_address(WEIGHTS_OPERAND)
                + (block * self.phases + top % packed_input.step) * phase_bytes
            )
            row = data + top // packed_input.step * packed_input.plane_bytes
            for x in code.loop_over_chunks(self.output_shape[2], tile.rows):
                accumulators = tile.init_accumulators(code, bias)
                self._accumulate_window(
                    emitter, accumulators, row + x * (self.stride[1] * packed_input.pitch), weights
                )
                tile.emit_epilogue(
                    emitter,
                    accumulators,
                    self.compute_position(image, first + y, x),
                    column,
                    epilogue,
                )

    def _accumulate_window(
        self,
        emitter: ExprEmitter,
        accumulators: list[Register],
        origin: Register,
        weights: Register,
    ) -> None:
        code, chunks, size = emitter.code, self.chunks, self.tile.step_bytes
        height, width = len(chunks), self.kernel[1]

        def make_locator(data: Register) -> AddressEmitter:
            return lambda position: data + position * self.packed_input.pitch

        if height * width <= 9:
            for row, chunk in enumerate(chunks):
                data = origin + self._get_chunk_plane(chunk) * self.packed_input.plane_bytes
                self._accumulate_taps(
                    code, accumulators, make_locator(data), weights + row * width * size, width
                )
            return
        # A large window is not unrolled: loop over evenly spaced chunks, or take each alone.
        chunk_stride = chunks[1] - chunks[0] if height > 1 else 1
        is_evenly_spaced = chunks == list(range(0, height * chunk_stride, chunk_stride))
        taps = width if width <= MAX_UNROLLED_TAPS else 1
        for first, count in [(0, height)] if is_evenly_spaced else [(i, 1) for i in range(height)]:
            for index in code.loop(first, first + count, carried=accumulators):
                plane = self._get_chunk_plane(chunks[first]) + (
                    index - first
                ) * self._get_chunk_plane(chunk_stride)
                for x in code.loop(0, width, taps, accumulators):
                    data = origin + plane * self.packed_input.plane_bytes
                    data += x * (self.dilation[1] * self.packed_input.pitch)
                    first_tap = weights + (index * width + x) * size
                    self._accumulate_taps(code, accumulators, make_locator(data), first_tap, taps)

    def _accumulate_taps(
        self,
        code: FunctionBuilder,
        accumulators: list[Register],
        locate: AddressEmitter,
        weights: Register,
        taps: int,
    ) -> None:
        """Accumulate one row of taps. Each position is loaded once for all windows that read it."""
        tile, dot = self.tile, self.tile.dot
        type = LLVMType(get_element_type(dot.data), tile.lanes * dot.depth)
        uses: dict[int, list[tuple[int, int]]] = {}
        for row, tap in np.ndindex(tile.rows, taps):
            uses.setdefault(row * self.stride[1] + tap * self.dilation[1], []).append((row, tap))
        for vector in range(tile.vectors):
            factors = [
                tile.load_weights(code, weights + i * tile.step_bytes, vector) for i in range(taps)
            ]
            for position, pairs in sorted(uses.items()):
                value = code.load(type, locate(position) + vector * type.lanes * dot.data.itemsize)
                for row, tap in pairs:
                    index = row * tile.vectors + vector
                    accumulators[index] = dot.accumulate(
                        code, accumulators[index], (value, factors[tap])
                    )


@dataclass(frozen=True)
class UnpackedDepthwiseKernel(DepthwiseKernel):
    """For a dot of depth 1 on the input's own dtype, where packing would only copy the input."""

    scratch_bytes = 0

    def emit(self, emitter: ExprEmitter) -> None:
        code, tile, (height, taps) = emitter.code, self.tile, self.kernel
        row_bytes = taps * tile.step_bytes
        for item in code.loop(emitter.begin, emitter.end):
            image, first, rows = self.locate_stripe(emitter, item)
            for block in code.loop(0, ceil_div(self.width, tile.columns)):
                column = compute_block_column(emitter, tile, block, self.width)
                epilogue = tile.prepare_epilogue(emitter, column, self.width)
                weights = emitter.load_operand_address(WEIGHTS_OPERAND) + block * (
                    height * row_bytes
                )
                for y in code.loop(first, first + rows):
                    for x in code.loop_over_chunks(self.output_shape[2], tile.rows):
                        accumulators = tile.init_accumulators(
                            code,
                            emitter.load_operand_address(BIAS_OPERAND) + block * tile.bias_bytes,
                        )
                        is_small = height * taps <= 9
                        for i in (
                            range(height) if is_small else code.loop(0, height, 1, accumulators)
                        ):
                            input_row = y * self.stride[0] + i * self.dilation[0]
                            row = self.packed_input.emit_row_address(
                                emitter, image, input_row, column
                            )
                            locate = partial(self._emit_address, emitter, row, x * self.stride[1])
                            self._accumulate_taps(
                                code, accumulators, locate, weights + i * row_bytes, taps
                            )
                        tile.emit_epilogue(
                            emitter,
                            accumulators,
                            self.compute_position(image, y, x),
                            column,
                            epilogue,
                        )

    def _emit_address(
        self, emitter: ExprEmitter, row: Register, start: Index, position: int
    ) -> Register:
        """Return a position's address. Only one that may be padding gets a bounds check."""
        code, packed_input, column = (
            emitter.code,
            self.packed_input,
            position - self.packed_input.left,
        )
        address = row + start * packed_input.pitch + column * packed_input.pitch
        last_start = (self.output_shape[2] - self.tile.rows) * self.stride[1]
        if 0 <= column < packed_input.width - last_start:
            return address
        is_inside = code.compare(
            "ult", code.to_register(emitter.end.type, start + column), packed_input.width
        )
        return code.select(is_inside, address, emitter.load_operand_address(1))
