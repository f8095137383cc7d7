"""The layout of a layer's constants in flash, and the vector registers that hold some of them.

After the header come the shared operands, the tile's address table, and each block of channels. A
block has its resident vectors, its biases, and then its other vectors in the order of their use.
"""

from collections.abc import Mapping

import numpy as np

from workbench.backends.cortex_m.assembler.mve import S32, VECTOR_BYTES, VectorRegister
from workbench.backends.cortex_m.assembler.thumb_operands import R0
from workbench.backends.cortex_m.helium.frame import (
    HEADER_BYTES,
    Cursor,
    KernelAssembler,
    Slot,
    pack_header,
)
from workbench.backends.cortex_m.helium.rescaling import Stage
from workbench.backends.cortex_m.layers import WeightedLayer
from workbench.backends.cortex_m.weights import fold_zero_point

BLOCK_CHANNELS = 4
# One of a block's vectors: a stage's operand, or `chunk * BLOCK_CHANNELS + channel` for the weights
# of one channel and one chunk of 16 terms.
type VectorKey = Stage | int


class ConstantLayout:
    """Assigns the registers from `first_register` on, for tiles of `pixel_count` pixels.

    A block has weights for its first `channel_count` channels.

    Attributes:
        shared: The registers of operands that are the same for every channel of the layer.
        resident: The registers of vectors that are loaded once for each block.
        unused_registers: The registers that remain.
        offsets: Of each vector that is not shared, in its block.
        bias_count: The copies of a block's biases.
        streamed_count: The vectors that each tile loads.
    """

    def __init__(
        self,
        operands: Mapping[Stage, np.ndarray],
        chunk_count: int,
        channel_count: int,
        pixel_count: int,
        first_register: int,
    ) -> None:
        self._operands = operands
        free = list(VectorRegister)[first_register:]
        uniform = [stage for stage, values in operands.items() if np.ptp(values) == 0]
        self.shared = dict(zip(uniform, free, strict=False))
        del free[: len(self.shared)]
        stages = [stage for stage in operands if stage not in self.shared]
        # A copy for the second pixel saves a load. A file with one scale has no room for it.
        self.bias_count = pixel_count if len(uniform) < len(operands) else 1
        weights = [
            key
            for key in range(chunk_count * BLOCK_CHANNELS)
            if key % BLOCK_CHANNELS < channel_count
        ]
        reused: list[VectorKey] = [*stages, *weights] if pixel_count > 1 else []
        self.resident = dict(zip(reused, free, strict=False))
        self.unused_registers = free[len(self.resident) :]

        order: dict[VectorKey, None] = dict.fromkeys([*self.resident, *weights, *stages])
        self.offsets = {
            key: (index + (key not in self.resident) * self.bias_count) * VECTOR_BYTES
            for index, key in enumerate(order)
        }
        self.streamed_count = len(order) - len(self.resident)
        self.bias_offset = len(self.resident) * VECTOR_BYTES
        self.block_bytes = (len(order) + self.bias_count) * VECTOR_BYTES
        self.address_table_offset = HEADER_BYTES + len(self.shared) * VECTOR_BYTES

    def pack(
        self, layer: WeightedLayer, group_count: int, weights: np.ndarray, address_table: np.ndarray
    ) -> bytes:
        """Return the constants, for `weights` of shape (channels, terms by chunk and lane)."""

        def split_blocks(values: np.ndarray) -> np.ndarray:
            """Return the bytes of each channel, of shape (blocks, BLOCK_CHANNELS, bytes)."""
            groups = values.reshape(group_count, len(values) // group_count, -1)
            groups = np.pad(groups, [(0, 0), (0, -groups.shape[1] % BLOCK_CHANNELS), (0, 0)])
            return groups.reshape(-1, BLOCK_CHANNELS, groups.shape[2])

        def pack_words(values: np.ndarray) -> np.ndarray:
            return split_blocks(values.astype("<i4")).reshape(-1, BLOCK_CHANNELS).view(np.int8)

        blocks = split_blocks(weights)
        blocks = blocks.reshape(len(blocks), BLOCK_CHANNELS, -1, VECTOR_BYTES)
        vectors = [
            pack_words(self._operands[key])
            if isinstance(key, Stage)
            else blocks[:, key % BLOCK_CHANNELS, key // BLOCK_CHANNELS]
            for key in self.offsets
        ]
        biases = [pack_words(fold_zero_point(layer))] * self.bias_count
        vectors[len(self.resident) : len(self.resident)] = biases
        shared = np.array([self._operands[stage][0] for stage in self.shared], "<i4")
        parts = (shared.repeat(BLOCK_CHANNELS), address_table, np.stack(vectors, axis=1))
        return pack_header(layer) + b"".join(part.tobytes() for part in parts)

    def load_shared_vectors(self, assembler: KernelAssembler) -> None:
        if self.shared:
            assembler.load_slot(R0, Slot.CONSTANTS)
        for index, register in enumerate(self.shared.values()):
            assembler.vldrw(S32, register, R0, HEADER_BYTES + index * VECTOR_BYTES)

    def load_resident_vectors(self, block: Cursor) -> None:
        for key, register in self.resident.items():
            block.load(register, self.offsets[key])

    def load_vector(
        self, block: Cursor, key: VectorKey, temporary: VectorRegister
    ) -> VectorRegister:
        """Return the register that holds a vector, which is `temporary` if it had to be loaded."""
        if isinstance(key, Stage) and key in self.shared:
            return self.shared[key]
        if key in self.resident:
            return self.resident[key]
        block.load(temporary, self.offsets[key])
        return temporary
