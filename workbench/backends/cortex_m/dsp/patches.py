"""Gathers the window of each output pixel of a convolution into a patch of consecutive bytes."""

import numpy as np

from workbench.backends.cortex_m.assembler.thumb import Label
from workbench.backends.cortex_m.assembler.thumb_operands import R0, Condition, Indexing
from workbench.backends.cortex_m.dsp.macros import REGISTERS, Cursor, MacroAssembler, RunCopy
from workbench.backends.cortex_m.layers import WeightedLayer, Window
from workbench.utils.int_math import round_up

# _COLUMN and _ROW are the byte offsets of the window's corner, and negative in the padding.
_DATA = REGISTERS[:4]
_SOURCE, _TARGET, _COLUMN, _ROW, _INPUT, _INPUT_BYTES, PIXEL_COUNT = REGISTERS[4:11]
_COUNTERS = REGISTERS[11:]


def _count_interior_outputs(window: Window, output_size: int, input_size: int) -> int:
    """Return how many outputs along an axis read no padding."""
    starts = np.arange(output_size) * window.stride - window.pad_before
    return int(np.count_nonzero((starts >= 0) & (starts + window.extent <= input_size)))


class PatchGatherer:
    """Copies windows to the start of scratch memory, with the zero point for padding.

    A row of the window is one segment of consecutive input bytes or, with dilation or groups, one
    for each column. A patch is ordered by segment, then by row.

    It uses the slots `VARIABLES`, and "input", "scratch", "padding", "first_row" and "input_bytes".
    """

    VARIABLES = ("column", "row")

    def __init__(self, layer: WeightedLayer) -> None:
        self.layer = layer
        _, height, width, depth = layer.weights.shape
        input_shape, output_shape = layer.input_shape, layer.output_shape
        self.row_bytes = layer.inputs[0].row_bytes
        is_contiguous = layer.columns.dilation == 1 and layer.group_count == 1
        self.segment_count = 1 if is_contiguous else width
        self.segment_stride = layer.columns.dilation * input_shape.channels
        segment_bytes = width * depth // self.segment_count
        row_stride = layer.rows.dilation * self.row_bytes
        self.copy = RunCopy(height, segment_bytes, row_stride, is_aligned=depth % 4 == 0)
        self.patch_bytes = round_up(height * width * depth, 4)
        self.interior_rows = _count_interior_outputs(
            layer.rows, output_shape.height, input_shape.height
        )
        self.interior_columns = _count_interior_outputs(
            layer.columns, output_shape.width, input_shape.width
        )
        self.pads_rows = self.interior_rows < output_shape.height
        self.pads_columns = self.interior_columns < output_shape.width

    @property
    def is_needed(self) -> bool:
        """Whether the input's pixels are not already the patches."""
        layer = self.layer
        is_pointwise = layer.rows == layer.columns == Window() and not self.pads_rows
        return not is_pointwise or layer.output_shape.width != layer.input_shape.width

    def get_scratch_bytes(self, pixel_count: int) -> int:
        return pixel_count * self.patch_bytes + 4  # a copy writes past the end of its run

    def order_weights(self) -> np.ndarray:
        """Return a row of weights for each output channel, in the order of a patch."""
        weights = self.layer.weights
        segments = weights.reshape(*weights.shape[:2], self.segment_count, -1)
        return segments.transpose(0, 2, 1, 3).reshape(len(weights), -1)

    def estimate_instructions(self) -> float:
        """Return an estimate of the mean for one pixel."""
        height, width, _ = self.layer.output_shape
        interior_share = self.interior_rows * self.interior_columns / (height * width)
        interior = self.segment_count * (self.copy.estimate_instructions() + 2)
        rows = self.copy.run_count * (10 + 4 * self.copy.word_count)
        edge = 10 + self.patch_bytes / 12 + self.segment_count * (12 + 0.8 * rows)
        checks = 5 * self.pads_rows + 3 * self.pads_columns
        return 9 + checks + interior_share * interior + (1 - interior_share) * edge

    def emit_start(self, a: MacroAssembler) -> None:
        """Start at the first pixel of the stripe."""
        a.assign("row", "first_row")
        a.mov(R0, self._first_column)
        a.store(R0, "column")

    @property
    def _first_column(self) -> int:
        return -self.layer.columns.pad_before * self.layer.input_shape.channels

    def emit(self, a: MacroAssembler) -> None:
        """Gather the next `PIXEL_COUNT` patches."""
        layer = self.layer
        a.ldrd(_COLUMN, _ROW, *a.get_slot("column"))
        a.load(_TARGET, "scratch")
        a.load(_INPUT, "input")
        if self.pads_rows or self.pads_columns:
            a.load(_INPUT_BYTES, "input_bytes")
        with a.loop(PIXEL_COUNT):
            if not (self.pads_rows or self.pads_columns):
                self._emit_interior_patch(a)
            elif not (self.interior_rows and self.interior_columns):
                self._emit_edge_patch(a)
            else:
                at_edge, is_gathered = Label(), Label()
                self._emit_padding_checks(a, at_edge)
                self._emit_interior_patch(a)
                a.b(is_gathered)
                a.bind(at_edge)
                self._emit_edge_patch(a)
                a.bind(is_gathered)
            width = layer.output_shape.width
            if width > 1:
                column_step = layer.columns.stride * layer.input_shape.channels
                in_same_row = Label()
                a.add(_COLUMN, _COLUMN, column_step)
                a.compare(_COLUMN, self._first_column + width * column_step, R0)
                a.b(in_same_row, Condition.NE)
                a.mov(_COLUMN, self._first_column)
            if layer.output_shape.height > 1:
                a.add(_ROW, _ROW, layer.rows.stride * self.row_bytes)
            if width > 1:
                a.bind(in_same_row)
        a.strd(_COLUMN, _ROW, *a.get_slot("column"))

    def _emit_padding_checks(self, a: MacroAssembler, at_edge: Label) -> None:
        """Branch to `at_edge` if the window has padding. Unsigned, a negative offset is large."""
        layer = self.layer
        if self.pads_columns:
            last_column = layer.input_shape.width - layer.columns.extent
            a.compare(_COLUMN, last_column * layer.input_shape.channels, R0)
            a.b(at_edge, Condition.HI)
        if self.pads_rows:
            a.cmp(_ROW, _INPUT_BYTES)
            a.b(at_edge, Condition.HS)
            a.add(R0, _ROW, (layer.rows.extent - 1) * self.row_bytes)
            a.cmp(R0, _INPUT_BYTES)
            a.b(at_edge, Condition.HS)

    def _emit_interior_patch(self, a: MacroAssembler) -> None:
        a.add(_SOURCE, _INPUT, _ROW)
        a.add(_SOURCE, _SOURCE, _COLUMN)
        source, target = cursors = Cursor(a, _SOURCE), Cursor(a, _TARGET)
        for _ in a.repeat(self.segment_count, 1, _COUNTERS[0], cursors):
            self.copy.emit(a, source, target, (*_DATA, *_COUNTERS[1:]))
            source.offset += self.segment_stride - self.copy.run_count * self.copy.stride
        target.offset += self.patch_bytes - self.layer.weights[0].size
        target.flush()

    def _emit_edge_patch(self, a: MacroAssembler) -> None:
        """Fill the patch, then copy the part of each segment that is within the input."""
        a.push([_TARGET, _COLUMN, _ROW, _INPUT, PIXEL_COUNT])
        a.load_padding(_DATA)
        a.mov(_SOURCE, _TARGET)
        a.fill(_SOURCE, self.patch_bytes // 4, _DATA, _COUNTERS[0])
        start, byte_count, skipped = _DATA[1:]
        with a.loop(_COUNTERS[0], self.segment_count):
            is_outside = Label()
            a.bic(start, _COLUMN, _COLUMN.asr(31))
            a.add(byte_count, _COLUMN, self.copy.run_bytes)
            a.mov(skipped, self.row_bytes)
            a.cmp(byte_count, skipped)
            a.it(Condition.GT)
            a.mov(byte_count, skipped)
            a.subs(byte_count, byte_count, start)
            a.b(is_outside, Condition.LE)
            a.push([_TARGET, _COLUMN, _ROW, _INPUT])
            a.sub(skipped, start, _COLUMN)
            a.add(_TARGET, _TARGET, skipped)
            a.add(_INPUT, _INPUT, start)
            self._emit_clipped_rows(a)
            a.pop([_TARGET, _COLUMN, _ROW, _INPUT])
            a.bind(is_outside)
            if self.segment_count > 1:
                a.add(_TARGET, _TARGET, self.copy.run_count * self.copy.run_bytes)
                a.add(_COLUMN, _COLUMN, self.segment_stride)
        a.pop([_TARGET, _COLUMN, _ROW, _INPUT, PIXEL_COUNT])
        a.add(_TARGET, _TARGET, self.patch_bytes)

    def _emit_clipped_rows(self, a: MacroAssembler) -> None:
        """Copy `_DATA[2]` bytes of each row that is not padding. `_DATA[0]` holds zero points."""
        padding, word, byte_count, remaining = _DATA
        target = _COLUMN
        with a.loop(_COUNTERS[1], self.copy.run_count):
            is_padding = Label()
            a.cmp(_ROW, _INPUT_BYTES)
            a.b(is_padding, Condition.HS)
            a.add(_SOURCE, _INPUT, _ROW)
            a.mov(target, _TARGET)
            a.mov(remaining, byte_count)
            next_word = a.bind()
            a.ldr(word, _SOURCE, 4, Indexing.POST)
            a.str(word, target, 4, Indexing.POST)
            a.subs(remaining, remaining, 4)
            a.b(next_word, Condition.GT)
            a.str(padding, target, remaining)  # over the bytes that the last word had in excess
            a.bind(is_padding)
            a.add(_TARGET, _TARGET, self.copy.run_bytes)
            a.add(_ROW, _ROW, self.copy.stride)
