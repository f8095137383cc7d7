"""An 8-bit depthwise convolution in float32, which slides a tile along the unpacked input rows.

Its operands are as in `weight_panels`. Each input column is loaded once, and added to the sums of
all windows that contain it. The unfinished sums stay in registers from one position to the next.
"""

from dataclasses import dataclass

import numpy as np

from workbench.backends.cpu.codegen.expression import ExprEmitter, VectorFragment
from workbench.backends.cpu.codegen.kernel import Footprint, compute_row_footprint
from workbench.backends.cpu.kernels.tile import RegisterTile
from workbench.backends.cpu.kernels.weight_panels import (
    BIAS_OPERAND,
    WEIGHTS_OPERAND,
    compute_block_column,
)
from workbench.backends.llvm.builder import Index, LLVMType, Register
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div


@dataclass(frozen=True)
class SlidingDepthwiseKernel:
    """A tile is one position of several output rows. A work item is the rows of its tiles.

    With a dilation, a tile's rows and its successive positions are that far apart, so that their
    windows overlap. The weights are [blocks, window columns, window rows, tile columns].
    """

    tile: RegisterTile
    input_dtype: np.dtype
    input_shape: Shape
    output_shape: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    pad_before: Shape
    scratch_bytes = 0

    @property
    def width(self) -> int:
        return self.output_shape[3]

    @property
    def work_item_count(self) -> int:
        return self.output_shape[0] * self._items_per_image

    @property
    def register_count(self) -> int:
        """The number of vectors that are live at once, without the epilogue's."""
        sum_count = (self._pending_count + 1) * self.tile.rows * self.tile.vectors
        return sum_count + len(self._input_rows) + 1

    @property
    def cycles(self) -> float:
        tile = self.tile
        sum_count, tap_count = tile.rows * tile.vectors, self.kernel[0] * self.kernel[1]
        load_count = len(self._input_rows) * self._new_tap_count * tile.vectors
        # Requantization takes as long for a few vectors as for four.
        epilogue = 5 * (sum_count + -sum_count % 4)
        arithmetic = sum_count * tap_count + 2 * load_count + epilogue
        step_cycles = arithmetic / 2 + 3
        steps = self.output_shape[2] + self._spacing[1] * (self._pending_count / 2 + 0.5)
        tile_count = self.work_item_count * self._spacing[0] * ceil_div(self.width, tile.columns)
        return tile_count * steps * step_cycles

    @property
    def item_rows(self) -> int:
        return self.tile.rows * self._spacing[0]

    @property
    def _items_per_image(self) -> int:
        return ceil_div(self.output_shape[1], self.item_rows)

    @property
    def _spacing(self) -> list[int]:
        """The distance between a tile's output rows, and between its successive positions."""
        axes = zip(self.stride, self.dilation, self.output_shape[1:3], strict=True)
        return [
            dilation if stride == 1 and dilation < size else 1 for stride, dilation, size in axes
        ]

    @property
    def _new_tap_count(self) -> int:
        """The number of a window's columns that the window before it does not have."""
        tap_step, remainder = divmod(self._spacing[1] * self.stride[1], self.dilation[1])
        return self.kernel[1] if remainder else min(tap_step, self.kernel[1])

    @property
    def _pending_count(self) -> int:
        """The number of later windows that share columns with a window."""
        return (self.kernel[1] - 1) // self._new_tap_count

    def _get_input_row(self, tile_row: int, window_row: int) -> int:
        return tile_row * self._spacing[0] * self.stride[0] + window_row * self.dilation[0]

    @property
    def _input_rows(self) -> list[int]:
        """The rows that a tile reads, relative to its first."""
        pairs = np.ndindex(self.tile.rows, self.kernel[0])
        return sorted({self._get_input_row(*pair) for pair in pairs})

    def get_footprint(self, item: int) -> Footprint:
        image, index = divmod(item, self._items_per_image)
        first = min(index * self.item_rows, self.output_shape[1] - self.item_rows)
        extent = (self.kernel[0] - 1) * self.dilation[0] + 1
        return compute_row_footprint(
            self.input_shape, self.output_shape, image, range(first, first + self.item_rows),
            self.stride[0], extent, self.pad_before[0],
        )  # fmt: skip

    def emit(self, emitter: ExprEmitter) -> None:
        code, (_, height, width, channels) = emitter.code, self.input_shape
        last_top = (self.output_shape[1] - self.item_rows + self._spacing[0] - 1) * self.stride[0]
        row_bytes = width * channels * self.input_dtype.itemsize
        for item in code.loop(emitter.begin, emitter.end):
            image = item // self._items_per_image
            first = code.emit_min(
                item % self._items_per_image * self.item_rows, self.output_shape[1] - self.item_rows
            )
            for phase in code.loop(0, self._spacing[0]):
                top = (first + phase) * self.stride[0] - self.pad_before[0]
                origin = emitter.load_operand_address(0) + (image * height + top) * row_bytes
                rows = {
                    row: _select_padding(
                        emitter, origin + row * row_bytes, top + row, height,
                        (row - self.pad_before[0], last_top + row - self.pad_before[0]),
                    )
                    for row in self._input_rows
                }  # fmt: skip
                position = (image * self.output_shape[1] + first + phase) * self.output_shape[2]
                for block in code.loop(0, ceil_div(channels, self.tile.columns)):
                    self._emit_block(emitter, rows, position, block)

    def _emit_block(
        self, emitter: ExprEmitter, rows: dict[int, Register], position: Index, block: Index
    ) -> None:
        """Emit one block of channels for the input `rows`, whose outputs start at `position`."""
        code, tile, (row_spacing, spacing) = emitter.code, self.tile, self._spacing
        column = compute_block_column(emitter, tile, block, self.width)
        rows = {row: address + column * self.input_dtype.itemsize for row, address in rows.items()}
        block_bytes = self.kernel[0] * self.kernel[1] * tile.step_bytes
        weights = emitter.load_operand_address(WEIGHTS_OPERAND) + block * block_bytes
        bias = tile.init_accumulators(
            code, emitter.load_operand_address(BIAS_OPERAND) + block * tile.bias_bytes
        )
        epilogue = emitter.plan_vectors(tile.rows, tile.columns, tile.lanes, column)
        shared_taps = self.kernel[1] - self._new_tap_count
        for phase in code.loop(0, spacing):
            pending = bias * self._pending_count
            for tap in range(shared_taps):
                self._accumulate_column(emitter, pending, rows, weights, phase, tap)
            for x in code.loop(phase, self.output_shape[2], spacing, pending):
                sums = pending + bias
                for tap in range(shared_taps, self.kernel[1]):
                    self._accumulate_column(emitter, sums, rows, weights, x, tap)
                pending[:] = sums[len(bias) :]
                for pieces, hoisted in epilogue:
                    parts = [
                        sums[row * tile.vectors + start // tile.lanes] for row, start in pieces
                    ]
                    row_step = row_spacing * self.output_shape[2]
                    offsets = tuple((row * row_step, start) for row, start in pieces)
                    fragment = VectorFragment(position + x, column, tile.lanes, offsets)
                    emitter.store(fragment, hoisted, code.join(parts))

    def _accumulate_column(
        self,
        emitter: ExprEmitter,
        sums: list[Register],
        rows: dict[int, Register],
        weights: Register,
        x: Index,
        tap: int,
    ) -> None:
        """Add column `tap` of the window at `x` to `sums`, the tiles from `x` on."""
        code, tile, item_bytes = emitter.code, self.tile, self.input_dtype.itemsize
        first = tap * self.dilation[1] - self.pad_before[1]
        index, last = (
            x * self.stride[1] + first,
            (self.output_shape[2] - 1) * self.stride[1] + first,
        )
        shift, width = index * (self.width * item_bytes), self.input_shape[2]
        addresses = {
            row: _select_padding(emitter, start + shift, index, width, (first, last))
            for row, start in rows.items()
        }
        for vector in range(tile.vectors):
            inputs = {
                row: self._load_input(emitter, address + vector * tile.lanes * item_bytes)
                for row, address in addresses.items()
            }
            for window, own_tap in enumerate(range(tap, -1, -self._new_tap_count)):
                for window_row in range(self.kernel[0]):
                    offset = (own_tap * self.kernel[0] + window_row) * tile.step_bytes
                    weight = tile.load_weights(code, weights + offset, vector)
                    for row in range(tile.rows):
                        pair = inputs[self._get_input_row(row, window_row)], weight
                        i = (window * tile.rows + row) * tile.vectors + vector
                        sums[i] = tile.dot.accumulate(code, sums[i], pair)

    def _load_input(self, emitter: ExprEmitter, address: Register) -> Register:
        code, dtype = emitter.code, self.input_dtype
        value = code.load(LLVMType("i8", self.tile.lanes), address)
        return code.convert("sitofp", code.resize(value, "i32", dtype.kind == "i"), "float")


def _select_padding(
    emitter: ExprEmitter, address: Register, index: Index, size: int, bounds: tuple[int, int]
) -> Register:
    """Return `address`, or the padding's unless 0 <= `index` < `size`. `bounds` limit `index`."""
    if isinstance(index, int):
        return address if 0 <= index < size else emitter.load_operand_address(1)
    if bounds[0] >= 0 and bounds[1] < size:
        return address
    is_inside = emitter.code.compare("ult", index, size)
    return emitter.code.select(is_inside, address, emitter.load_operand_address(1))
