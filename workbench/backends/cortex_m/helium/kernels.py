"""The kernels: loops over rows and groups around a packing and a tile."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from workbench.backends.cortex_m.assembler.mve import VECTOR_BYTES
from workbench.backends.cortex_m.assembler.thumb_operands import R0, R1, R2, SP
from workbench.backends.cortex_m.helium.dense_tile import DenseTile
from workbench.backends.cortex_m.helium.frame import WEIGHTS, KernelAssembler, Slot
from workbench.backends.cortex_m.helium.packing import Packing, compute_padding
from workbench.backends.cortex_m.helium.tile import INPUT, OUTPUT, Tile
from workbench.backends.cortex_m.kernel import Call, Constant, Kernel, MachineFunction, Pointer
from workbench.backends.cortex_m.layers import DepthwiseConvolution, Stripe, WeightedLayer
from workbench.backends.cortex_m.ops.copy import create_copy_calls, estimate_copy_instructions
from workbench.core import window
from workbench.utils.int_math import ceil_div, round_up

_CALL_INSTRUCTIONS = 20
_ROW_LOOP_INSTRUCTIONS = 16


class TileKernel(Kernel[WeightedLayer]):
    """One function and one constant serve every stripe."""

    def __init__(self, tile: Tile) -> None:
        super().__init__(tile.layer)
        self.tile = tile

    @abstractmethod
    def _arrange_weights(self) -> np.ndarray: ...

    @abstractmethod
    def _emit_body(self, assembler: KernelAssembler) -> None: ...

    @cached_property
    def _constants(self) -> Constant:
        return Constant(self.tile.pack_constants(self._arrange_weights()))

    @cached_property
    def _function(self) -> MachineFunction:
        assembler = KernelAssembler()
        assembler.emit_prologue()
        self._emit_body(assembler)
        assembler.emit_epilogue()
        is_depthwise = isinstance(self.layer, DepthwiseConvolution)
        return assembler.finish("depthwise" if is_depthwise else "convolution")

    def _create_call(self, source: Pointer, output: Pointer, *arguments: Pointer | int) -> Call:
        return Call(self._function, (source, output, Pointer(self._constants), *arguments))

    def _emit_tile(self, assembler: KernelAssembler, input_slot: Slot) -> None:
        assembler.load_slot(INPUT, input_slot)
        assembler.load_slot(OUTPUT, Slot.OUTPUT)
        self.tile.emit(assembler)

    @contextmanager
    def _loop_over_groups(self, assembler: KernelAssembler) -> Iterator[None]:
        assembler.load_slot(WEIGHTS, Slot.CONSTANTS, self.tile.first_block_offset)
        group_count = self.tile.group_count
        if group_count == 1:
            yield
            return
        with assembler.slot_loop(Slot.GROUP_COUNT, group_count):
            yield
            assembler.add_to_slot(Slot.INPUT, self.layer.input_shape.channels // group_count)
            assembler.add_to_slot(Slot.OUTPUT, self.tile.channel_count)

    @contextmanager
    def _loop_over_rows(self, assembler: KernelAssembler) -> Iterator[None]:
        layer = self.layer
        if layer.output_shape.height == 1 or self.tile.spans_rows:
            yield
            return
        input_step, output_step = (
            layer.rows.stride * layer.inputs[0].row_bytes,
            layer.output_row_bytes,
        )
        if self.tile.group_count > 1:  # the loop over groups has moved on by one pixel
            input_step -= layer.input_shape.channels
            output_step -= layer.output_shape.channels
        with assembler.slot_loop(Slot.COUNT):
            yield
            assembler.add_to_slot(Slot.INPUT, input_step)
            assembler.add_to_slot(Slot.OUTPUT, output_step)


class DirectKernel(TileKernel):
    """Reads windows that are contiguous in the input and have no padding. It needs no scratch."""

    @staticmethod
    def has_contiguous_windows(layer: WeightedLayer) -> bool:
        """Return whether each window that is within the image's height is consecutive bytes."""
        rows, columns, padding = layer.rows, layer.columns, compute_padding(layer)[1]
        is_dense = columns.extent == columns.size and layer.group_count == 1
        covers_rows = is_dense and columns.size == layer.input_shape.width and rows.dilation == 1
        is_contiguous = (columns.size == 1 or is_dense) and (rows.size == 1 or covers_rows)
        return is_contiguous and not (padding.before or padding.after)

    def __init__(self, layer: WeightedLayer) -> None:
        height, width, _ = layer.output_shape
        row_step = layer.rows.stride * layer.inputs[0].row_bytes
        pixel_bytes = row_step if width == 1 else layer.columns.stride * layer.input_shape.channels
        tile = DenseTile(
            layer=layer,
            group_count=layer.group_count,
            chunk_count=ceil_div(layer.weights[0].size, VECTOR_BYTES),
            pixel_count=width,
            spans_rows=height > 1 and row_step == width * pixel_bytes,
            pixel_bytes=pixel_bytes,
            is_aligned=layer.weights.shape[3] % 4 == 0,
        )
        super().__init__(tile)

    def estimate_instructions(self, row_count: int) -> float:
        tile = self.tile
        if tile.spans_rows:
            per_group = tile.estimate_instructions(row_count * tile.pixel_count)
        else:
            per_group = row_count * (
                tile.estimate_instructions(tile.pixel_count) + _ROW_LOOP_INSTRUCTIONS
            )
        return _CALL_INSTRUCTIONS + tile.group_count * per_group

    def create_calls(self, stripe: Stripe) -> list[Call]:
        return [self._create_rows_call(Pointer(0), Pointer("output"), stripe.row_count)]

    def _create_rows_call(self, source: Pointer, output: Pointer, row_count: int) -> Call:
        factor = self.tile.pixel_count if self.tile.spans_rows else 1
        return self._create_call(source, output, row_count * factor)

    def _arrange_weights(self) -> np.ndarray:
        return self.layer.weights.reshape(len(self.layer.weights), -1)

    def _emit_body(self, assembler: KernelAssembler) -> None:
        with self._loop_over_rows(assembler), self._loop_over_groups(assembler):
            self._emit_tile(assembler, Slot.INPUT)


class PaddedDirectKernel(DirectKernel):
    """Reads the input directly too, but from a padded copy for the rows at the top and the bottom.

    This lets a convolution over one dimension, whose rows have one pixel, compute pairs of rows.
    """

    @cached_property
    def _segments(self) -> list[Stripe]:
        """The output rows whose windows start above the image, those inside it, and the rest."""
        rows, height = self.layer.rows, self.layer.output_shape.height
        start = min(ceil_div(rows.pad_before, rows.stride), height)
        last_top_row = self.layer.input_shape.height + rows.pad_before - rows.extent
        stop = min(max(last_top_row // rows.stride + 1, start), height)
        return [Stripe(0, start), Stripe(start, stop), Stripe(stop, height)]

    def _compute_copy_bytes(self, row_count: int) -> int:
        rows = self.layer.rows
        extent = (
            window.compute_input_extent(row_count, rows.stride, rows.extent) if row_count else 0
        )
        return extent * self.layer.inputs[0].row_bytes

    def get_scratch_bytes(self, row_count: int) -> int:
        edge_row_count = max(edge.row_count for edge in self._segments[::2])
        return self._compute_copy_bytes(min(row_count, edge_row_count))

    @cached_property
    def _edge_instructions(self) -> float:
        """What the copies and their separate calls add, for each row of the image."""
        estimate = self.tile.estimate_instructions
        per_paired_row = (estimate(2) - estimate(0)) / 2
        total = sum(
            estimate_copy_instructions(self._compute_copy_bytes(edge.row_count), "mve", 1)
            + 2 * _CALL_INSTRUCTIONS
            + estimate(edge.row_count)
            - edge.row_count * per_paired_row
            for edge in self._segments[::2]
            if edge.row_count
        )
        return total / self.layer.output_shape.height

    def estimate_instructions(self, row_count: int) -> float:
        return super().estimate_instructions(row_count) + row_count * self._edge_instructions

    def create_calls(self, stripe: Stripe) -> list[Call]:
        layer, item, calls = self.layer, self.layer.inputs[0], []
        for segment in self._segments:
            part = Stripe(max(segment.start, stripe.start), min(segment.stop, stripe.stop))
            if part.row_count <= 0:
                continue
            rows = item.compute_rows(part)
            source = Pointer(0, (rows.start - item.compute_rows(stripe).start) * item.row_bytes)
            if rows.before or rows.after:
                calls += self._create_padding_calls(source, rows)
                source = Pointer("scratch")
            output = Pointer("output", (part.start - stripe.start) * layer.output_row_bytes)
            calls.append(self._create_rows_call(source, output, part.row_count))
        return calls

    def _create_padding_calls(self, source: Pointer, rows: window.Stripe) -> list[Call]:
        calls, offset = [], 0
        for index, row_count in enumerate((rows.before, rows.stop - rows.start, rows.after)):
            byte_count = row_count * self.layer.inputs[0].row_bytes
            origin = source if index == 1 else Pointer(self._padding)
            calls += create_copy_calls(Pointer("scratch", offset), origin, byte_count, "mve", 1)
            offset += byte_count
        return calls

    @cached_property
    def _padding(self) -> Constant:
        rows = compute_padding(self.layer)[0]
        byte_count = max(rows.before, rows.after) * self.layer.inputs[0].row_bytes
        padding = np.full(round_up(byte_count, VECTOR_BYTES), self.layer.input_zero_point, np.int8)
        return Constant(padding.tobytes())


class PackedKernel(TileKernel):
    """Packs the input of each output row, and of each group, into scratch memory."""

    def __init__(self, packing: Packing, tile: Tile) -> None:
        super().__init__(tile)
        self.packing = packing

    def get_scratch_bytes(self, row_count: int) -> int:
        return self.packing.scratch_bytes + self.tile.overread_bytes

    @cached_property
    def _instructions(self) -> tuple[float, float]:
        """For each stripe, and for each row."""
        tile, packing = self.tile, self.packing
        per_group = packing.estimate_row() + tile.estimate_instructions(tile.pixel_count)
        per_row = tile.group_count * (per_group + _ROW_LOOP_INSTRUCTIONS)
        return _CALL_INSTRUCTIONS + 10 + packing.estimate_setup(), per_row

    def estimate_instructions(self, row_count: int) -> float:
        per_stripe, per_row = self._instructions
        return per_stripe + row_count * per_row

    def create_calls(self, stripe: Stripe) -> list[Call]:
        rows = self.layer.inputs[0].compute_rows(stripe)
        arguments = Pointer("scratch"), -rows.before, rows.stop - rows.start
        return [self._create_call(Pointer(0), Pointer("output"), stripe.row_count, *arguments)]

    def _arrange_weights(self) -> np.ndarray:
        return self.packing.arrange_weights()

    def _emit_body(self, assembler: KernelAssembler) -> None:
        padding = compute_padding(self.layer)[0]
        if padding.before:  # point to the top row, although it may not exist
            assembler.load_slot(R1, Slot.TOP_ROW)
            assembler.mov(R2, self.layer.inputs[0].row_bytes)
            assembler.mla(R0, R1, R2, R0)
            assembler.str(R0, SP, Slot.INPUT)
        self.packing.emit_setup(assembler)
        with self._loop_over_rows(assembler):
            with self._loop_over_groups(assembler):
                self.packing.emit_row(assembler)
                self._emit_tile(assembler, Slot.SCRATCH)
            if padding.before or padding.after:
                assembler.add_to_slot(Slot.TOP_ROW, self.layer.rows.stride)
