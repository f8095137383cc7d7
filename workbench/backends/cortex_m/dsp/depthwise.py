"""Depthwise convolutions: copy a block of channels with its padding, then compute each channel."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from workbench.backends.cortex_m.assembler.thumb import Label
from workbench.backends.cortex_m.assembler.thumb_operands import R0, R1, SP, Condition
from workbench.backends.cortex_m.dsp.depthwise_rows import (
    CONSTANTS,
    OUTPUT,
    SOURCE,
    TEMPORARY,
    RowGenerator,
)
from workbench.backends.cortex_m.dsp.macros import (
    CALL_INSTRUCTIONS,
    REGISTERS,
    Cursor,
    MacroAssembler,
    RunCopy,
    pack_header,
)
from workbench.backends.cortex_m.dsp.requantization import (
    ScaledSumRequantizer,
    create_requantizer,
)
from workbench.backends.cortex_m.dsp.sliding_rows import SlidingRowGenerator
from workbench.backends.cortex_m.dsp.tiled_rows import TiledRowGenerator
from workbench.backends.cortex_m.kernel import Call, Constant, Kernel, MachineFunction, Pointer
from workbench.backends.cortex_m.layers import DepthwiseConvolution, Stripe
from workbench.utils.int_math import ceil_div, round_up

# The channels of a block, and the scratch bytes that limit the rows of a call.
_BLOCK_OPTIONS = ((16, 8192), (8, 4096), (8, 1536), (4, 768))
_MAX_UNSIGNED_WIDTH = 24  # beyond it, flipping signs costs more than leaving out the padding saves
_VARIABLES = ("next_constants", "next_source", "next_output", "output_end", "block_end", "end")
_ARGUMENTS = ("input", "output", "constants", "scratch", "row_count", "rows_before", "input_rows")


class DepthwiseKernel(Kernel[DepthwiseConvolution]):
    """Computes a stripe in calls of a few rows, with one call for each of the depth multiplier.

    Scratch memory holds the padded input rows of a call, for one block of channels at a time. So
    no load depends on the input's borders or on its channel count.
    """

    def __init__(
        self, layer: DepthwiseConvolution, generator: RowGenerator, max_scratch_bytes: int
    ) -> None:
        super().__init__(layer)
        self._generator = generator
        spare_rows = max_scratch_bytes // generator.row_bytes - layer.rows.extent
        self._max_rows = max(spare_rows, 0) // layer.rows.stride + 1
        _, width, channel_count = layer.input_shape
        self._copy = RunCopy(
            run_count=max(0, min(width, generator.padded_width - layer.columns.pad_before)),
            run_bytes=generator.pixel_bytes,
            stride=channel_count,
            is_aligned=channel_count % 4 == 0,
            flips_sign=generator.is_unsigned,
        )

    def _count_padded_rows(self, row_count: int) -> int:
        return (row_count - 1) * self.layer.rows.stride + self.layer.rows.extent

    def get_scratch_bytes(self, row_count: int) -> int:
        return self._count_padded_rows(min(row_count, self._max_rows)) * self._generator.row_bytes

    @cached_property
    def _row_instructions(self) -> tuple[float, float]:
        """Estimates for copying a row of a block, and for computing a row of a channel."""
        return self._copy.estimate_instructions() + 4, self._generator.estimate_instructions() + 4

    def estimate_instructions(self, row_count: int) -> float:
        layer, (copy, compute) = self.layer, self._row_instructions
        call_count = ceil_div(row_count, self._max_rows)
        padded_rows = call_count * self._count_padded_rows(1)
        padded_rows += (row_count - call_count) * layer.rows.stride
        padding_rows = self._count_padded_rows(layer.output_shape.height) - layer.input_shape.height
        input_rows = padded_rows - max(padding_rows, 0) * row_count / layer.output_shape.height
        channel_count = layer.input_shape.channels
        block_count = ceil_div(channel_count, self._generator.pixel_bytes)
        per_channel = 8 + self._generator.channel_start_instructions
        return layer.depth_multiplier * (
            call_count * (CALL_INSTRUCTIONS + 25 + 20 * block_count + per_channel * channel_count)
            + padded_rows * self._generator.row_bytes / 12
            + input_rows * block_count * copy
            + row_count * channel_count * compute
        )

    def create_calls(self, stripe: Stripe) -> list[Call]:
        layer, source, calls = self.layer, self.layer.inputs[0], []
        first_input_row = source.compute_rows(stripe).start
        step = ceil_div(stripe.row_count, ceil_div(stripe.row_count, self._max_rows))
        for start in range(stripe.start, stripe.stop, step):
            part = Stripe(start, min(start + step, stripe.stop))
            rows = source.compute_rows(part)
            for index, constants in enumerate(self._constants):
                arguments = (
                    Pointer(0, (rows.start - first_input_row) * source.row_bytes),
                    Pointer("output", (start - stripe.start) * layer.output_row_bytes + index),
                    Pointer(constants),
                    Pointer("scratch"),
                    *(part.row_count, rows.before, rows.stop - rows.start),
                )
                calls.append(Call(self._function, arguments))
        return calls

    @cached_property
    def _header(self) -> bytes:
        padding_byte = self.layer.input_zero_point + 128 * self._generator.is_unsigned
        return pack_header(padding_byte, self._generator.shared_constants)

    @cached_property
    def _constants(self) -> list[Constant]:
        rows, step = self._generator.pack_constants(), self.layer.depth_multiplier
        return [Constant(self._header + rows[index::step].tobytes()) for index in range(step)]

    @cached_property
    def _function(self) -> MachineFunction:
        layer, block_size = self.layer, self._generator.pixel_bytes
        constant_bytes = len(self._constants[0].data) - len(self._header)
        a = MacroAssembler([*_VARIABLES, "padding", *RowGenerator.VARIABLES], _ARGUMENTS)
        a.load(R0, "constants")
        padding, *shared = header = REGISTERS[1 : 1 + len(self._header) // 4]
        a.ldm(R0, header, True)
        a.store(padding, "padding")
        if shared:
            a.strd(shared[0], shared[1], *a.get_slot("first"))
        a.store(R0, "next_constants")
        a.add(R0, R0, constant_bytes)
        a.store(R0, "end")
        a.assign("next_output", "output")
        self._emit_rows_offset(a, "row_count", layer.output_row_bytes)
        a.store(R0, "output_end")
        self._emit_padding(a)
        next_block = a.bind()
        if self._copy.run_count:
            self._emit_block_copy(a)
        a.assign("next_source", "scratch")
        a.load(R0, "next_constants")
        a.add(R0, R0, block_size * constant_bytes // layer.input_shape.channels)
        a.load(R1, "end")
        a.cmp(R0, R1)
        a.it(Condition.HI)
        a.mov(R0, R1)
        a.store(R0, "block_end")
        self._emit_channels(a)
        a.branch_if_below(CONSTANTS, "end", next_block, TEMPORARY)
        a.emit_return()
        return a.finish("depthwise_convolution")

    @staticmethod
    def _emit_rows_offset(a: MacroAssembler, slot: str, row_bytes: int) -> None:
        """Add `row_bytes` times the number in `slot` to `R0`."""
        a.load(R1, slot)
        a.mov(TEMPORARY, row_bytes)
        a.mla(R0, R1, TEMPORARY, R0)

    def _emit_padding(self, a: MacroAssembler) -> None:
        """Fill all rows with the padding, which no block's copy overwrites.

        The slot "rows_before" becomes the address of the first pixel that is not padding.
        """
        layer, generator = self.layer, self._generator
        a.load(R0, "scratch")
        a.add(R0, R0, layer.columns.pad_before * generator.pixel_bytes)
        self._emit_rows_offset(a, "rows_before", generator.row_bytes)
        a.store(R0, "rows_before")
        rows = layer.inputs[0].compute_rows(Stripe(0, layer.output_shape.height))
        if not (rows.before or rows.after or self._copy.run_count < generator.padded_width):
            return
        target, counter, word_counter, *data = REGISTERS[1:8]
        a.mov(R0, layer.rows.extent - layer.rows.stride)
        self._emit_rows_offset(a, "row_count", layer.rows.stride)
        a.mov(counter, R0)
        a.load(target, "scratch")
        a.load_padding(data)
        with a.loop(counter):
            a.fill(target, generator.row_bytes // 4, data, word_counter)

    def _emit_block_copy(self, a: MacroAssembler) -> None:
        copy, is_copied = self._copy, Label()
        source, target, counter = (Cursor(a, R0), Cursor(a, R1), REGISTERS[-1])
        a.load(counter, "input_rows")
        a.cmp(counter, 0)
        a.b(is_copied, Condition.EQ)
        a.load(R0, "input")
        a.add(R1, R0, copy.run_bytes)
        a.store(R1, "input")
        a.load(R1, "rows_before")
        with a.loop(counter):
            copy.emit(a, source, target, REGISTERS[2:8])
            source.offset += self.layer.inputs[0].row_bytes - copy.run_count * copy.stride
            target.offset += self._generator.row_bytes - copy.run_count * copy.run_bytes
            source.flush()
            target.flush()
        a.bind(is_copied)

    def _emit_channels(self, a: MacroAssembler) -> None:
        layer, generator = self.layer, self._generator
        next_channel = a.bind()
        a.ldm(SP, [CONSTANTS, SOURCE, OUTPUT])
        generator.emit_channel_start(a)
        next_source, next_output = TEMPORARY, REGISTERS[4]
        a.adds(next_source, SOURCE, 1)
        a.add(next_output, OUTPUT, layer.depth_multiplier)
        a.stm(SP, [CONSTANTS, next_source, next_output])
        next_row, source, output = a.bind(), Cursor(a, SOURCE), Cursor(a, OUTPUT)
        generator.emit_row(a, source, output)
        source.offset += layer.rows.stride * generator.row_bytes
        source.offset -= generator.width * layer.columns.stride * generator.pixel_bytes
        source.flush()
        a.branch_if_below(output.flush(), "output_end", next_row, TEMPORARY)
        a.load(CONSTANTS, "next_constants")
        a.branch_if_below(CONSTANTS, "block_end", next_channel, TEMPORARY)


def list_depthwise_kernels(layer: DepthwiseConvolution, sum_bounds: np.ndarray) -> list[Kernel]:
    """Return a kernel for each distinct size of block and of scratch memory."""
    width = layer.output_shape.width
    columns = layer.columns.compute_input_range(0, width, layer.input_shape.width)
    can_skip_padding = layer.input_zero_point == -128 and columns.before + columns.after > 0
    create_generator: Callable[..., RowGenerator]
    if SlidingRowGenerator.supports(layer) and (
        scaled := ScaledSumRequantizer.create(layer.requantization, sum_bounds)
    ):
        create_generator = partial(SlidingRowGenerator, requantizer=scaled)
        is_unsigned = can_skip_padding and width <= _MAX_UNSIGNED_WIDTH
    else:
        requantizer = create_requantizer(layer.requantization, sum_bounds)
        create_generator = partial(TiledRowGenerator, requantizer=requantizer)
        is_unsigned = can_skip_padding and width <= TiledRowGenerator.TILE_WIDTH
    max_block_size = round_up(layer.input_shape.channels, 4)
    return [
        DepthwiseKernel(
            layer, create_generator(layer, min(size, max_block_size), is_unsigned), limit
        )
        for size, limit in _BLOCK_OPTIONS
    ]
