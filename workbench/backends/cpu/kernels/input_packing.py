"""Input packing: copying a few rows into scratch memory, in the layout that a dot product reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.backends.cpu.codegen.expression import ExprEmitter
from workbench.backends.cpu.codegen.kernel import fit_lanes
from workbench.backends.llvm.builder import (
    Index,
    LLVMType,
    Register,
    get_element_type,
    interleave_rows,
)

OVERREAD_BYTES = 256  # after the packed rows; these bytes are read and multiplied by zero


def get_packing_offset(source: np.dtype, packed_dtype: np.dtype) -> int:
    """Return the offset that packing adds to convert bytes to the signedness of `packed_dtype`."""
    if source.kind == packed_dtype.kind or packed_dtype.itemsize > 1:
        return 0
    return 128 if packed_dtype.kind == "u" else -128


def is_stripe_start(emitter: ExprEmitter, item: Index, block: Index) -> Register:
    """Emit whether scratch memory does not yet hold the packed input of work item `item`."""
    code = emitter.code
    return code.compare("eq", emitter.begin, item) | code.compare(
        "eq", code.to_register(emitter.end.type, block), 0
    )


def pack_run(
    emitter: ExprEmitter,
    sources: Sequence[Register],
    destination: Register,
    count: int,
    dtypes: tuple[np.dtype, np.dtype],
) -> None:
    """Convert `count` elements of each source, and interleave the sources."""
    code, (source, packed_dtype), depth = emitter.code, dtypes, len(sources)
    lanes = fit_lanes(max(2 // depth, 1) * emitter.target.count_lanes(packed_dtype), count)
    for start in code.loop_over_chunks(count, lanes):
        loaded = LLVMType(get_element_type(source), lanes)
        rows = [code.load(loaded, address + start * source.itemsize) for address in sources]
        if get_packing_offset(source, packed_dtype):
            rows = [row ^ 128 for row in rows]
        rows = [
            code.resize(row, get_element_type(packed_dtype), source.kind == "i") for row in rows
        ]
        first = destination + start * (depth * packed_dtype.itemsize)
        for position, value in enumerate(interleave_rows(code, rows)):
            code.store(value, first + position * lanes * packed_dtype.itemsize)


@dataclass(frozen=True)
class PackedInput:
    """Padded rows of an image, as planes that each interleave `depth` rows and are `step` apart."""

    dtypes: tuple[np.dtype, np.dtype]  # of the image, and of the planes
    height: int
    width: int
    channels: int
    top: int
    left: int
    positions: int  # in a padded row
    pitch: int  # bytes between positions
    depth: int = 1
    step: int = 1
    slab_channels: int = 0  # if not 0, only this many channels are packed at a time

    @property
    def plane_bytes(self) -> int:
        return self.positions * self.pitch

    @property
    def row_bytes(self) -> int:
        return self.width * self.channels * self.dtypes[0].itemsize

    @property
    def padding_elements(self) -> int:
        return self.positions * self.channels

    def with_packed_dtype(self, dtype: np.dtype) -> PackedInput:
        return replace(self, dtypes=(self.dtypes[0], dtype), pitch=self.channels * dtype.itemsize)

    def emit_row_address(
        self, emitter: ExprEmitter, image: Index, padded_row: Index, channel: Index
    ) -> Register:
        """Emit the address of a row. Operand 0 is the images, and operand 1 a row of padding."""
        code, row = emitter.code, emitter.code.to_register(emitter.end.type, padded_row - self.top)
        source = emitter.load_operand_address(0) + image * (self.height * self.row_bytes)
        source += channel * self.dtypes[0].itemsize
        is_inside = code.compare("ult", row, self.height)
        return code.select(
            is_inside, source + row * self.row_bytes, emitter.load_operand_address(1)
        )

    def pack_planes(
        self,
        emitter: ExprEmitter,
        image: Index,
        first_row: Index,
        plane_count: Index,
        channel: Index = 0,
    ) -> None:
        code, padding = emitter.code, emitter.load_operand_address(1)
        left = min(self.left, self.positions)
        image_columns = min(self.width, self.positions - left)
        for plane in code.loop(0, plane_count):
            first = first_row + plane * self.step
            sources = [
                self.emit_row_address(emitter, image, first + row_offset, channel)
                for row_offset in range(self.depth)
            ]
            start, padding_sources = (
                emitter.scratch + plane * self.plane_bytes,
                [padding] * self.depth,
            )
            self._pack_positions(emitter, padding_sources, start, left)
            self._pack_positions(emitter, sources, start + left * self.pitch, image_columns)
            self._pack_positions(
                emitter,
                padding_sources,
                start + (left + image_columns) * self.pitch,
                self.positions - left - image_columns,
            )

    def _pack_positions(
        self, emitter: ExprEmitter, sources: list[Register], start: Register, count: int
    ) -> None:
        if (
            count
            and not self.slab_channels
            and self.pitch == self.channels * self.depth * self.dtypes[1].itemsize
        ):
            pack_run(emitter, sources, start, count * self.channels, self.dtypes)
            return
        for position in emitter.code.loop(0, count):
            offset = position * (self.channels * self.dtypes[0].itemsize)
            shifted = [source + offset for source in sources]
            destination = start + position * self.pitch
            pack_run(
                emitter, shifted, destination, self.slab_channels or self.channels, self.dtypes
            )
