"""The tile of a convolution: each output is the dot product of consecutive bytes with weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.backends.cortex_m.assembler.mve import Q0, Q1, Q2, S8, VECTOR_BYTES, VectorRegister
from workbench.backends.cortex_m.assembler.thumb_operands import R8, R11
from workbench.backends.cortex_m.helium.constants import BLOCK_CHANNELS
from workbench.backends.cortex_m.helium.frame import ZERO_POINT, Cursor, KernelAssembler, Slot
from workbench.backends.cortex_m.helium.tile import ACCUMULATORS, INPUT, Tile

_MAX_UNROLLED_CHUNKS = 9  # 56 bytes of code each for two pixels, and 36 for one
_SECOND_INPUT = R11  # the second pixel's input for the last chunk of a chain


@dataclass(eq=False, kw_only=True)
class DenseTile(Tile):
    """The last chunk may read past a pixel's terms. Those bytes meet weights of zero.

    Attributes:
        pixel_bytes: The distance between the inputs of adjacent pixels.
        is_aligned: Whether each pixel's input is aligned to a word.
    """

    pixel_bytes: int
    is_aligned: bool

    @property
    def reserved_register_count(self) -> int:
        has_resident_weights = self.chunk_count == 1 and self.has_short_rescaling
        return 2 if self.is_single_pixel or has_resident_weights else 3

    @cached_property
    def _resident_inputs(self) -> dict[int, VectorRegister]:
        """The registers that hold the first chunks of a single pixel, for every block."""
        registers = self.layout.unused_registers if self.is_single_pixel else ()
        return dict(zip(range(self.chunk_count), registers, strict=False))

    @cached_property
    def _chain_length(self) -> int:
        """The chunks in a chain, where each is the second pixel's input for the one before.

        Where the windows of two pixels overlap by whole vectors, that saves a load for each link.
        Chunk `i` of chain `j` has the terms from vector `i * _chain_count + j` of the window.
        """
        length, remainder = divmod(self.chunk_count * VECTOR_BYTES, self.pixel_bytes)
        overlaps = remainder == self.pixel_bytes % VECTOR_BYTES == 0 and not self.is_single_pixel
        return length if overlaps and length <= _MAX_UNROLLED_CHUNKS else 1

    @property
    def _chain_count(self) -> int:
        return self.chunk_count // self._chain_length

    @cached_property
    def _loop_shape(self) -> tuple[int, int]:
        """The chains in the body of the loop over terms, and its iterations.

        The chains before the loop include those that use resident vectors, and a streamed one.
        """
        if self.chunk_count <= _MAX_UNROLLED_CHUNKS:
            return 0, 0
        resident_count = sum(isinstance(key, int) for key in self.layout.resident)
        chain_vectors = self._chain_length * len(self.block_channels)
        min_peeled = max(resident_count // chain_vectors + 1, len(self._resident_inputs))
        max_size = _MAX_UNROLLED_CHUNKS // self._chain_length
        shapes = [
            (size, count)
            for size in range(1, max_size + 1)
            for count, remainder in [divmod(self._chain_count - min_peeled, size)]
            if size + remainder <= max_size
        ]
        return min(shapes, key=lambda shape: shape[1])

    def arrange_weights(self, weights: np.ndarray) -> np.ndarray:
        chunks = weights.reshape(len(weights), self._chain_length, -1, VECTOR_BYTES)
        return chunks.swapaxes(1, 2).reshape(len(weights), -1)

    def estimate_products(self, pixel_count: int) -> float:
        iteration_count = self._loop_shape[1]
        overhead = 2 * iteration_count + pixel_count + 3 if iteration_count else 0
        load_count = self.chunk_count + (pixel_count - 1) * self._chain_count
        return load_count - len(self._resident_inputs) + overhead

    def emit_input_setup(self, assembler: KernelAssembler) -> None:
        if not self.is_single_pixel:
            assembler.add(_SECOND_INPUT, INPUT, self._chain_length * self.pixel_bytes)
        source = Cursor(assembler, INPUT, self.is_aligned)
        for chunk, register in self._resident_inputs.items():
            source.load(register, chunk * VECTOR_BYTES)
        source.seek(len(self._resident_inputs) * VECTOR_BYTES)

    def emit_products(self, assembler: KernelAssembler, weights: Cursor, pixel_count: int) -> None:
        registers = (INPUT, _SECOND_INPUT)[:pixel_count]
        sources = [Cursor(assembler, register, self.is_aligned) for register in registers]
        sources[0].position = start = len(self._resident_inputs) * VECTOR_BYTES
        body_size, iteration_count = self._loop_shape
        peeled_count = self._chain_count - body_size * iteration_count
        chain_vectors = self._chain_length * len(self.block_channels)

        def seek_chain(chain: int) -> None:
            for source in sources:
                source.seek(chain * VECTOR_BYTES)
            last_chunk = chain * self._chain_length - 1
            last_key = last_chunk * BLOCK_CHANNELS + self.block_channels[-1]
            weights.seek(self.layout.offsets[last_key] + VECTOR_BYTES)

        self._emit_chains(assembler, sources, weights, range(peeled_count))
        if iteration_count:
            seek_chain(peeled_count)
            counter = R8 if pixel_count == 1 else ZERO_POINT  # two pixels leave no other register
            with assembler.loop(counter, iteration_count):
                body = range(peeled_count, peeled_count + body_size)
                self._emit_chains(assembler, sources, weights, body)
                seek_chain(body.stop)
            if counter == ZERO_POINT:
                assembler.load_slot(ZERO_POINT, Slot.ZERO_POINT)
            repeated_bytes = (iteration_count - 1) * body_size * VECTOR_BYTES
            weights.position += repeated_bytes * chain_vectors
            for source in sources:
                source.position += repeated_bytes
        if pixel_count == 2 or self.is_single_pixel:
            for source in sources:
                source.seek(start if self.is_single_pixel else 2 * self.pixel_bytes)

    def _emit_chains(
        self, assembler: KernelAssembler, sources: list[Cursor], weights: Cursor, chains: range
    ) -> None:
        chunks = range(chains.start * self._chain_length, chains.stop * self._chain_length)
        if len(sources) == 2:
            self._emit_pair(assembler, sources, weights, chunks)
            return
        for chunk in chunks:
            vector = self._resident_inputs.get(chunk, Q0)
            if vector == Q0:
                sources[0].load(Q0, self._locate_chunk(chunk))
            for channel in self.block_channels:
                factors = self.layout.load_vector(weights, chunk * BLOCK_CHANNELS + channel, Q1)
                assembler.vmladava(S8, ACCUMULATORS[0][channel], vector, factors)

    def _locate_chunk(self, chunk: int) -> int:
        chain, link = divmod(chunk, self._chain_length)
        return chain * VECTOR_BYTES + link * self.pixel_bytes

    def _emit_pair(
        self, assembler: KernelAssembler, sources: list[Cursor], weights: Cursor, chunks: range
    ) -> None:
        """Emit loads between multiplications where possible, since they use different pipes."""
        first, second = Q0, Q1
        sources[0].load(first, self._locate_chunk(chunks.start))
        for chunk in chunks:
            ends_chain = (chunk + 1) % self._chain_length == 0
            for channel in self.block_channels:
                factors = self.layout.load_vector(weights, chunk * BLOCK_CHANNELS + channel, Q2)
                assembler.vmladava(S8, ACCUMULATORS[0][channel], first, factors)
                if channel == 0 and ends_chain:
                    sources[1].load(second, chunk // self._chain_length * VECTOR_BYTES)
                elif channel == 0:
                    sources[0].load(second, self._locate_chunk(chunk + 1))
                if channel == self.block_channels[-1] and ends_chain and chunk + 1 in chunks:
                    sources[0].load(first, self._locate_chunk(chunk + 1))
                assembler.vmladava(S8, ACCUMULATORS[1][channel], second, factors)
            if not ends_chain:
                first, second = second, first
