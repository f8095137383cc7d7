"""The hardware's lossless compression of a sequence of 9-bit weights.

A stream is a series of slices. Each has a header with its Rice parameters, and may start a new
section: a palette, which maps the small indices to frequent weights, with or without zero runs.
Bits are packed from the least significant. `weight_kernels.py` codes the body of a slice.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from workbench.backends.npu.hardware import SRAM_ALIGNMENT
from workbench.backends.npu.stream.weight_kernels import (
    CHUNK_POSITIONS,
    STATE_COUNT,
    WORD_BYTES,
    load_function,
)
from workbench.errors import InvalidModelError
from workbench.utils.int_math import ceil_div, round_up

MAX_WEIGHT = 255

_CODE_COUNT = 512  # a weight's code is twice its magnitude, plus 1 if it is negative
_MAX_PALETTE_SIZE, _MAX_OFFSET = 32, 31
_MAX_SLICE_LENGTH = (1 << 15) - 1
_MAX_RUN_SHIFT, _NO_RUNS, _END_OF_STREAM = 3, 6, 7  # values of a header's run field
_MAX_WEIGHT_SHIFT, _FIXED_WIDTH = 5, 7  # values of a header's weight field
_MAX_QUOTIENT, _MAX_TRUNCATED_QUOTIENT = 31, 2
_HEADER_WIDTHS = (15, 3, 1, 1)  # after the run field: length, weight field, truncation, new section
_PALETTE_WIDTHS = (5, 5, 3)  # offset, size, entry width

# A state of the search is `16 * run shift + index into _WEIGHT_CODINGS`.
_WEIGHT_CODINGS = [
    *((shift, flag) for flag in (0, 1) for shift in range(_MAX_WEIGHT_SHIFT + 1)),
    (_FIXED_WIDTH, 0),
]
_STATES_PER_RUN_SHIFT = STATE_COUNT // (_MAX_RUN_SHIFT + 1)
_INVALID_COST = 1000  # bits; more than any valid coding and a new slice
_MAX_SEARCHED_RUN = 1023  # longer runs have the same best parameters


class _Palette(NamedTuple):
    """An index below `len(entries)` is looked up. The others count up from the code `offset`."""

    entries: tuple[int, ...]
    offset: int
    entry_bits: int

    @property
    def fixed_width(self) -> int:
        return (len(self.entries) - 1).bit_length() if self.entries else self.entry_bits

    def list_codes(self) -> np.ndarray:
        """Return the code of each index."""
        codes = np.arange(_CODE_COUNT) + (self.offset - len(self.entries))
        codes[: len(self.entries)] = self.entries
        return codes


class _BitStream:
    """A position in a buffer, from which slices are read or to which they are written."""

    def __init__(self, data: bytes | int) -> None:
        self.buffer = bytearray(data)
        self.byte_count = len(self.buffer)
        self.buffer += bytes(WORD_BYTES)
        self.address = np.frombuffer(self.buffer, np.uint8).ctypes.data
        self.bit = 0

    def read_fields(self, *widths: int) -> list[int]:
        start, end = self.bit, self.bit + sum(widths)
        bits = int.from_bytes(self.buffer[start >> 3 : (end >> 3) + 1], "little") >> (start & 7)
        self.bit, values = end, []
        for width in widths:
            values.append(bits & (1 << width) - 1)
            bits >>= width
        return values

    def write_fields(self, values: tuple[int, ...], widths: tuple[int, ...]) -> None:
        start = self.bit >> 3
        bits = self.buffer[start]
        for value, width in zip(values, widths, strict=True):
            bits |= value << (self.bit - 8 * start)
            self.bit += width
        length = ceil_div(self.bit, 8) - start
        self.buffer[start : start + length] = bits.to_bytes(length, "little")


class _Section:
    """The slices that share a palette. `runs[i]` zeros precede weight `i`; the last run ends it."""

    def __init__(
        self, palette: _Palette, has_runs: bool, indices: np.ndarray, runs: np.ndarray
    ) -> None:
        self.palette, self.has_runs, self.indices, self.runs = palette, has_runs, indices, runs
        self.length = 0  # the indices coded so far
        self._addresses = indices.ctypes.data, runs.ctypes.data

    def code_slice(
        self, function_name: str, stream: _BitStream, length: int, header: tuple[int, int, int]
    ) -> None:
        """Read or write the body of the next slice, which has `length` indices."""
        run_field, weight_field, is_truncated = header
        first_run = self.length + 1 if self.length else 0
        is_fixed_width = weight_field == _FIXED_WIDTH
        stream.bit = load_function(function_name)(
            stream.address,
            self._addresses[0] + WORD_BYTES * self.length,
            self._addresses[1] + WORD_BYTES * first_run,
            stream.byte_count,
            stream.bit,
            length,
            self.length + length + 1 - first_run if self.has_runs else 0,
            self.palette.fixed_width if is_fixed_width else weight_field,
            run_field,
            is_truncated,
            is_fixed_width,
            8 if run_field == _MAX_RUN_SHIFT else CHUNK_POSITIONS,
        )
        self.length += length

    def expand(self, max_count: int) -> np.ndarray:
        """Return the weights of the slices that have been read."""
        indices, runs = self.indices[: self.length], self.runs[: self.length + 1]
        count = self.length + (int(runs.sum()) if self.has_runs else 0)
        if count > max_count:
            raise _create_error("holds more weights than the operation takes")
        codes = self.palette.list_codes()
        if (largest := indices.max()) >= _CODE_COUNT or codes[largest] >= _CODE_COUNT:
            raise _create_error("holds a weight of more than 9 bits")
        values = np.where(codes & 1, -(codes >> 1), codes >> 1).astype(np.int16).take(indices)
        if not self.has_runs:
            return values
        weights = np.zeros(count + 1, np.int16)
        weights[np.cumsum(runs[:-1] + 1)] = values
        return weights[1:]


def _create_error(problem: str) -> InvalidModelError:
    return InvalidModelError(f"The weight stream {problem}. The file is damaged.")


def decompress_weights(data: bytes, count: int) -> np.ndarray:
    """Return the `count` int16 weights in `data`, in time and memory linear in its length.

    Raises:
        InvalidModelError: `data` is not a stream of exactly `count` weights.
    """
    stream = _BitStream(data)
    capacity = min(count, 8 * stream.byte_count)  # an index takes at least one bit
    indices, runs = np.empty((2, capacity + 1 + CHUNK_POSITIONS), np.int64)
    pieces, remaining_count, section = [np.empty(0, np.int16)], count, None
    while stream.bit < 8 * stream.byte_count or section:
        is_exhausted = stream.bit >= 8 * stream.byte_count
        [run_field] = [_END_OF_STREAM] if is_exhausted else stream.read_fields(3)
        length, weight_field, is_truncated, is_new = (
            (0, 0, 0, 1) if run_field == _END_OF_STREAM else stream.read_fields(*_HEADER_WIDTHS)
        )
        if section and is_new:
            pieces.append(section.expand(remaining_count))
            remaining_count, section = remaining_count - len(pieces[-1]), None
        if run_field == _END_OF_STREAM:
            stream.bit = round_up(stream.bit, 8)
            continue
        has_runs = run_field != _NO_RUNS
        if is_new:
            offset, size, entry_bits = stream.read_fields(*_PALETTE_WIDTHS)
            entries = stream.read_fields(*[entry_bits + 2] * (size and size + 1))
            palette = _Palette(tuple(entries), offset, entry_bits + 2)
            section = _Section(palette, has_runs, indices, runs)
        if (
            section is None
            or section.has_runs != has_runs
            or (has_runs and run_field > _MAX_RUN_SHIFT)
            or _MAX_WEIGHT_SHIFT < weight_field < _FIXED_WIDTH
        ):
            raise _create_error(f"has an invalid slice header before bit {stream.bit}")
        if section.length + length >= min(capacity, remaining_count):
            raise _create_error("holds more weights than the operation takes")
        section.code_slice(
            "read_slice", stream, length + 1, (run_field, weight_field, is_truncated)
        )
        if stream.bit > 8 * stream.byte_count:
            raise _create_error(f"ends inside a slice, after {stream.byte_count} bytes")
    if remaining_count:
        raise _create_error(f"holds {count - remaining_count} weights instead of {count}")
    return np.concatenate(pieces)


def compress_weights(weights: np.ndarray) -> bytes:
    """Return the stream of a non-empty 1-D array of `weights`, a multiple of 16 bytes long."""
    if not -MAX_WEIGHT <= weights.min() <= weights.max() <= MAX_WEIGHT:
        raise InvalidModelError(
            f"Weights less their zero point must be within ±{MAX_WEIGHT}, "
            f"got {weights.min()} to {weights.max()}."
        )
    weights = weights.astype(np.int16, copy=False)
    codes = np.abs(weights) << 1 | (weights < 0)
    stream = _BitStream(4 * len(codes) + 1024)  # the worst case is under 25 bits a weight
    _write_section(stream, _create_section(codes))
    # Ones are the end marker, and then the padding.
    padding = round_up(stream.bit + 3, 8 * SRAM_ALIGNMENT) - stream.bit
    stream.write_fields(((1 << padding) - 1,), (padding,))
    return bytes(stream.buffer[: stream.bit >> 3])


def _create_section(codes: np.ndarray) -> _Section:
    """Choose a palette and whether to use runs, and convert `codes` to indices and runs."""
    histogram = np.bincount(codes, minlength=_CODE_COUNT)
    bits, palette = _choose_palette(histogram)
    has_runs, runs = False, np.zeros(len(codes) + 1, np.int64)
    # Runs add a bit or more to each index, so they need many zeros. A slice needs one index.
    if len(codes) // 16 < histogram[0] < len(codes):
        histogram[0] = 0
        index_bits, nonzero_palette = _choose_palette(histogram)
        positions = np.flatnonzero(codes)
        zero_runs = np.diff(positions, prepend=-1, append=len(codes)) - 1
        run_bits = min(
            (zero_runs >> shift).sum() + len(zero_runs) * (1 + shift)
            for shift in range(_MAX_RUN_SHIFT + 1)
        )
        if index_bits + run_bits < bits:
            palette, has_runs, runs, codes = nonzero_palette, True, zero_runs, codes[positions]
    index_table = np.arange(_CODE_COUNT) + (len(palette.entries) - palette.offset)
    index_table[list(palette.entries)] = np.arange(len(palette.entries))
    spare = np.zeros(CHUNK_POSITIONS, np.int64)
    return _Section(
        palette, has_runs, np.append(index_table.take(codes), spare), np.append(runs, spare)
    )


def _choose_palette(histogram: np.ndarray) -> tuple[int, _Palette]:
    """Return the bits that the codes in `histogram` take with the best palette, and the palette."""
    used = np.flatnonzero(histogram)
    counts, largest = histogram[used], int(used[-1])
    offset = min(int(used[0]), _MAX_OFFSET)
    by_frequency = np.argsort(-counts, kind="stable")
    options = []
    for size in (0, min(len(used), _MAX_PALETTE_SIZE)):
        indices = used - offset + size
        indices[by_frequency[:size]] = np.arange(size)
        if indices.max() >= _CODE_COUNT:
            continue
        entries = tuple(used[by_frequency[:size]].tolist()) * (2 if size == 1 else 1)
        palette = _Palette(entries, offset, max(2, max(entries, default=largest).bit_length()))
        costs = _get_index_costs(palette.fixed_width if size in (0, len(used)) else 0)
        bits = int((counts @ costs[indices, : len(_WEIGHT_CODINGS)]).min())
        options.append((bits + len(entries) * palette.entry_bits, palette))
    return min(options)


@cache
def _get_index_costs(fixed_width: int) -> np.ndarray:
    """Return the bits of each index in each state. `fixed_width` is 0 where that is unavailable."""
    costs = np.full((_CODE_COUNT, _STATES_PER_RUN_SHIFT), _INVALID_COST, np.int16)
    for state, (shift, is_truncated) in enumerate(_WEIGHT_CODINGS[:-1]):
        limit = _MAX_TRUNCATED_QUOTIENT if is_truncated else _MAX_QUOTIENT
        quotients = np.arange(min(_CODE_COUNT, (limit + 1) << shift)) >> shift
        unary_bits = np.minimum(quotients + 1, 2) if is_truncated else quotients + 1
        costs[: len(quotients), state] = unary_bits + shift
    costs[:, len(_WEIGHT_CODINGS) - 1] = fixed_width or _INVALID_COST
    return np.tile(costs, _MAX_RUN_SHIFT + 1)


@cache
def _get_run_costs() -> np.ndarray:
    shifts = np.arange(STATE_COUNT) // _STATES_PER_RUN_SHIFT
    return ((np.arange(_MAX_SEARCHED_RUN + 1)[:, None] >> shifts) + 1 + shifts).astype(np.int16)


def _write_section(stream: _BitStream, section: _Section) -> None:
    palette, count = section.palette, len(section.indices) - CHUNK_POSITIONS
    is_complete = not palette.entries or section.indices.max() < len(palette.entries)
    states = np.empty(count, np.uint8)
    arrays = (
        section.indices,
        np.minimum(section.runs[1:], _MAX_SEARCHED_RUN),
        _get_index_costs(palette.fixed_width if is_complete else 0),
        _get_run_costs(),
        np.empty(count, np.int64),
        states,
    )
    load_function("search_states")(*(array.ctypes.data for array in arrays), count)
    boundaries = [0, *(np.flatnonzero(states[1:] != states[:-1]) + 1).tolist(), count]
    for first, end in pairwise(boundaries):
        run_shift, coding = divmod(int(states[first]), _STATES_PER_RUN_SHIFT)
        header = (run_shift if section.has_runs else _NO_RUNS, *_WEIGHT_CODINGS[coding])
        for start in range(first, end, _MAX_SLICE_LENGTH):
            length = min(end - start, _MAX_SLICE_LENGTH)
            stream.write_fields(
                (header[0], length - 1, *header[1:], start == 0), (3, *_HEADER_WIDTHS)
            )
            if start == 0:
                size = len(palette.entries)
                stream.write_fields(
                    (palette.offset, max(size - 1, 0), palette.entry_bits - 2, *palette.entries),
                    (*_PALETTE_WIDTHS, *[palette.entry_bits] * size),
                )
            section.code_slice("write_slice", stream, length, header)
