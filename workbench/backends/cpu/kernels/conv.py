"""The loop nest of direct convolution. Its operands are as in `weight_panels`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from workbench.backends.cpu.codegen.expression import ExprEmitter
from workbench.backends.cpu.codegen.kernel import Footprint, compute_row_footprint
from workbench.backends.cpu.kernels.input_packing import (
    OVERREAD_BYTES,
    PackedInput,
    is_stripe_start,
)
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.backends.cpu.kernels.weight_panels import (
    BIAS_OPERAND,
    WEIGHTS_OPERAND,
    WeightPanels,
    compute_block_column,
)
from workbench.backends.llvm.builder import INDEX, FunctionBuilder, Index, Register
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div

MAX_WRAPPING_ROWS = 8  # a wrapping tile needs an address register for each row


@dataclass(frozen=True)
class WindowedKernel:
    """The geometry that direct and depthwise convolutions share: packed input and windows."""

    tile: RegisterTile
    packed_input: PackedInput
    output_shape: Shape  # NHWC
    kernel: Shape
    stride: Shape
    dilation: Shape
    stripe_count: int  # per image; the rows of one stripe are packed together
    row_alignment: int  # every stripe starts at a multiple of this many rows

    @property
    def width(self) -> int:
        return self.output_shape[3]

    @property
    def stripe_rows(self) -> int:
        """The maximum number of output rows in a stripe."""
        return (
            ceil_div(ceil_div(self.output_shape[1], self.row_alignment), self.stripe_count)
            * self.row_alignment
        )

    def locate_stripe(self, emitter: ExprEmitter, stripe: Index) -> tuple[Index, Index, Index]:
        """Return the image index, the first row and the row count of the stripe `stripe`."""
        aligned_count, stripe_index = (
            ceil_div(self.output_shape[1], self.row_alignment),
            stripe % self.stripe_count,
        )
        first, last = (
            i * aligned_count // self.stripe_count * self.row_alignment
            for i in (stripe_index, stripe_index + 1)
        )
        return (
            stripe // self.stripe_count,
            first,
            emitter.code.emit_min(last, self.output_shape[1]) - first,
        )

    @property
    def work_item_count(self) -> int:
        return self.output_shape[0] * self.stripe_count

    def get_footprint(self, item: int) -> Footprint:
        batch, height = self.output_shape[:2]
        image, stripe = divmod(
            item * batch * self.stripe_count // self.work_item_count, self.stripe_count
        )
        aligned_count, packed = ceil_div(height, self.row_alignment), self.packed_input
        first, last = (
            i * aligned_count // self.stripe_count * self.row_alignment
            for i in (stripe, stripe + 1)
        )
        # A plane of interleaved rows may end below the window.
        extent = (self.kernel[0] - 1) * self.dilation[0] + 2 * packed.depth - 1
        input_shape = batch, packed.height, packed.width, packed.channels
        return compute_row_footprint(
            input_shape, self.output_shape, image, range(first, min(last, height)),
            self.stride[0], extent, packed.top,
        )  # fmt: skip

    def compute_position(self, image: Index, y: Index, x: Index) -> Index:
        return (image * self.output_shape[1] + y) * self.output_shape[2] + x


@dataclass(frozen=True)
class ConvKernel(WindowedKernel):
    """A work item is one block of one stripe. A window is read as runs of contiguous elements."""

    groups: int
    has_split_weights: bool = False
    wraps: bool = False  # whether a tile continues from the end of one row into the next
    skips_padding: bool = False  # above and below the image

    @property
    def padding_fraction(self) -> float:
        """The fraction of all window rows that lie above or below the image."""
        tops, taps = np.ix_(range(self.output_shape[1]), range(self.kernel[0]))
        rows = tops * self.stride[0] + taps * self.dilation[0] - self.packed_input.top
        return float(np.mean((rows < 0) | (rows >= self.packed_input.height)))

    @property
    def runs(self) -> tuple[int, int]:
        """For one row of a window, the number of runs and the length of each."""
        channels = self.packed_input.channels // self.groups
        if self.groups == 1 and self.dilation[1] == 1:
            return 1, self.kernel[1] * channels
        return self.kernel[1], channels

    @property
    def run_offsets(self) -> list[int]:
        """The byte offset of each run from the start of its window."""
        row_stride, column_stride = (
            self.dilation[0] * self.packed_input.plane_bytes,
            self.dilation[1] * self.packed_input.pitch,
        )
        return [
            y * row_stride + x * column_stride for y, x in np.ndindex(self.kernel[0], self.runs[0])
        ]

    @property
    def _block_count(self) -> int:
        return self.groups * ceil_div(self.width // self.groups, self.tile.columns)

    @property
    def k_steps(self) -> int:
        """The k-steps of a whole window."""
        return self.kernel[0] * self.runs[0] * self._run_k_steps

    @property
    def segment_count(self) -> int:
        """The parts of a panel of split weights, each of which is run whole or not at all."""
        return self.kernel[0] if self.skips_padding else 1

    @property
    def _panels(self) -> WeightPanels:
        tile_count = ceil_div(self.stripe_rows * self.output_shape[2], self.tile.rows)
        return WeightPanels(self._block_count, self.k_steps, self.tile, tile_count)

    @property
    def _run_k_steps(self) -> int:
        return ceil_div(self.runs[1], self.tile.dot.depth)

    @property
    def work_item_count(self) -> int:
        return self.output_shape[0] * self.stripe_count * self._block_count

    @property
    def _packs_input(self) -> bool:
        """False if the image is as packing would leave it, and no load passes a window's end."""
        packed, dot = self.packed_input, self.tile.dot
        rows = self._count_planes(self.output_shape[1])
        assert isinstance(rows, int)
        pads_rows = packed.top != 0 or rows > packed.height
        changes_width = packed.left != 0 or packed.positions != packed.width
        reads_past_run = self.runs[1] % dot.read_term_count != 0
        return pads_rows or changes_width or reads_past_run or packed.dtypes[0] != dot.data

    @property
    def scratch_bytes(self) -> int:
        plane_count = self._count_planes(self.stripe_rows)
        assert isinstance(plane_count, int)
        return self._packs_input * (plane_count * self.packed_input.plane_bytes + OVERREAD_BYTES)

    @property
    def cycles(self) -> float:
        return (
            math.prod(self.output_shape[:3])
            * (1 - self.padding_fraction if self.skips_padding else 1)
            * self._block_count
            * self.k_steps
            * self.tile.row_step_cycles
        )

    def _count_planes(self, rows: Index) -> Index:
        return (rows - 1) * self.stride[0] + (self.kernel[0] - 1) * self.dilation[0] + 1

    def emit(self, emitter: ExprEmitter) -> None:
        code, tile, packed_input = emitter.code, self.tile, self.packed_input
        channels, blocks_per_group = self.width // self.groups, self._block_count // self.groups
        panel_bytes = self.k_steps * tile.step_bytes
        for item in code.loop(emitter.begin, emitter.end):
            block = item % self._block_count
            image, first, rows = self.locate_stripe(emitter, item // self._block_count)
            if self._packs_input:
                with code.emit_if(is_stripe_start(emitter, item, block)):
                    packed_input.pack_planes(
                        emitter, image, first * self.stride[0], self._count_planes(rows)
                    )
                data = emitter.scratch
            else:
                top = image * packed_input.height + first * self.stride[0]
                data = emitter.load_operand_address(0) + top * packed_input.row_bytes
            group = block // blocks_per_group
            data += group * (packed_input.pitch // self.groups)
            weights = emitter.load_operand_address(WEIGHTS_OPERAND) + block * panel_bytes
            bias = emitter.load_operand_address(BIAS_OPERAND) + block * tile.bias_bytes
            column = group * channels + compute_block_column(
                emitter, tile, block % blocks_per_group, channels
            )
            epilogue = tile.prepare_epilogue(emitter, column, channels)
            for position, origin, row_offsets, (top, bottom) in self.loop_over_tiles(code, rows):
                accumulators = tile.init_accumulators(code, bias)
                operands = accumulators, data + origin, row_offsets
                taps = self._find_window_rows(code, first + top, first + bottom)
                if self.has_split_weights:
                    first_segment = block * self.segment_count
                    start, stop = taps if self.skips_padding else (0, 1)
                    segments = first_segment + start, first_segment + stop
                    self._panels.accumulate_split_weights(
                        emitter, *operands, segments, position // tile.rows
                    )
                else:
                    loop: Callable[..., Iterator[Index]] = (
                        code.loop_or_skip if self.skips_padding else code.loop
                    )
                    for y in loop(*taps, carried=accumulators):
                        self.accumulate_row(code, *operands, weights, y, position)
                tile.emit_epilogue(
                    emitter,
                    accumulators,
                    self.compute_position(image, first, position),
                    column,
                    epilogue,
                )

    def loop_over_tiles(
        self, code: FunctionBuilder, rows: Index
    ) -> Iterator[tuple[Index, Index, Sequence[Index], tuple[Index, Index]]]:
        """Loop over a stripe's tiles. Yield (position, offset, row offsets, first and last row)."""
        width, size = self.output_shape[2], self.tile.rows
        row_stride, column_stride = (
            self.stride[0] * self.packed_input.plane_bytes,
            self.stride[1] * self.packed_input.pitch,
        )
        if self.wraps and width == 1:  # the tile lies along a column
            for unclamped_y in code.loop(0, rows, size):
                y = code.emit_min(unclamped_y, rows - size)
                row_offsets = self.tile.compute_row_offsets(row_stride)
                yield y, y * row_stride, row_offsets, (y, y + size - 1)
            return
        if not self.wraps:
            for y in code.loop(0, rows):
                for x in code.loop_over_chunks(width, size):
                    yield (
                        y * width + x,
                        y * row_stride + x * column_stride,
                        self.tile.compute_row_offsets(column_stride),
                        (y, y),
                    )
            return
        for unclamped_first in code.loop(0, rows * width, size):
            first = code.emit_min(unclamped_first, rows * width - size)
            ys = [(first + i) // width for i in range(size)]
            row_offsets = [
                (first + i) * column_stride + y * (row_stride - width * column_stride)
                for i, y in enumerate(ys)
            ]
            yield first, 0, row_offsets, (ys[0], ys[-1])

    def _find_window_rows(
        self, code: FunctionBuilder, top: Index, bottom: Index
    ) -> tuple[Any, Any]:
        """Return the range of window rows that the output rows from `top` through `bottom` need."""
        if not self.skips_padding:
            return 0, self.kernel[0]

        def count_taps_before(edge: int, y: Index) -> Register:
            gap, dilation = code.to_register(INDEX, edge - y * self.stride[0]), self.dilation[0]
            return code.clip(gap + (dilation - 1), 0, self.kernel[0] * dilation) // dilation

        pad_top, height = self.packed_input.top, self.packed_input.height
        return count_taps_before(pad_top, bottom), count_taps_before(pad_top + height, top)

    def accumulate_row(
        self,
        code: FunctionBuilder,
        accumulators: list[Register],
        origin: Register,
        row_offsets: Sequence[Index],
        panel: Register,
        y: Index,
        position: Index,
    ) -> None:
        """Add the products of window row `y`, for the tile at `position` in its stripe."""
        tile, packed_input, runs = self.tile, self.packed_input, self.runs[0]
        panels = self._panels

        def prefetch(first_step: Index, step: Index, count: int) -> None:
            panels.prefetch_if_large(code, panel, position // tile.rows, first_step + step, count)

        for x in code.loop(0, runs, carried=accumulators):
            data = origin + y * (self.dilation[0] * packed_input.plane_bytes)
            data += x * (self.dilation[1] * packed_input.pitch)
            first_step = (y * runs + x) * self._run_k_steps
            run = panel + first_step * tile.step_bytes
            terms = self.runs[1], partial(prefetch, first_step)
            tile.multiply(code, accumulators, data, row_offsets, run, *terms)
