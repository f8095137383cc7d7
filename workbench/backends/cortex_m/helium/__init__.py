"""Convolution kernels for Helium, the vector extension of the Cortex-M55 and M85."""

from workbench.backends.cortex_m.assembler.mve import VECTOR_BYTES
from workbench.backends.cortex_m.helium.constants import BLOCK_CHANNELS
from workbench.backends.cortex_m.helium.dense_tile import DenseTile
from workbench.backends.cortex_m.helium.depthwise_tile import MAX_WINDOW_WORDS, DepthwiseTile
from workbench.backends.cortex_m.helium.kernels import (
    DirectKernel,
    PackedKernel,
    PaddedDirectKernel,
)
from workbench.backends.cortex_m.helium.packing import (
    ColumnPacking,
    Packing,
    WindowPacking,
    compute_padding,
)
from workbench.backends.cortex_m.helium.transposition import WORD_BYTES, TransposedPacking
from workbench.backends.cortex_m.kernel import Kernel
from workbench.backends.cortex_m.layers import DepthwiseConvolution, WeightedLayer
from workbench.utils.int_math import ceil_div

_MAX_PADDING_BYTES = 1024  # the flash that a constant of padding rows may take


def list_kernels(layer: WeightedLayer) -> list[Kernel]:
    """Return the kernels that can compute `layer`. There is at least one."""
    if isinstance(layer, DepthwiseConvolution):
        word_count = ceil_div(layer.rows.size, WORD_BYTES) * layer.columns.size
        if BLOCK_CHANNELS % layer.depth_multiplier == 0 and word_count <= MAX_WINDOW_WORDS:
            return _list_depthwise_kernels(layer)
    kernels: list[Kernel] = []
    if DirectKernel.has_contiguous_windows(layer):
        padding = compute_padding(layer)[0]
        if not (padding.before or padding.after):
            return [DirectKernel(layer)]
        padding_bytes = max(padding.before, padding.after) * layer.inputs[0].row_bytes
        height, width, _ = layer.output_shape
        if width == 1 < height and padding_bytes <= _MAX_PADDING_BYTES:
            kernels.append(PaddedDirectKernel(layer))
    packings: list[Packing] = [WindowPacking(layer, layer.group_count)]
    if layer.columns.extent == layer.columns.size:
        packings.append(ColumnPacking(layer, layer.group_count))
        is_shallow = layer.input_shape.channels < WORD_BYTES and layer.rows.size <= WORD_BYTES
        if is_shallow and layer.group_count == 1:
            packings.append(TransposedPacking(layer, 1))
    return kernels + [_create_dense_kernel(packing) for packing in packings]


def _create_dense_kernel(packing: Packing) -> Kernel:
    tile = DenseTile(
        layer=packing.layer,
        group_count=packing.group_count,
        chunk_count=ceil_div(packing.term_count, VECTOR_BYTES),
        pixel_count=packing.layer.output_shape.width,
        pixel_bytes=packing.pixel_bytes,
        is_aligned=packing.pixel_bytes % WORD_BYTES == 0,
    )
    return PackedKernel(packing, tile)


def _list_depthwise_kernels(layer: DepthwiseConvolution) -> list[Kernel]:
    """Return a kernel that packs all channels at once, and one that packs a vector of them."""
    channel_count = layer.input_shape.channels
    sizes = [size for size in range(1, VECTOR_BYTES + 1) if channel_count % size == 0]
    group_size = max(sizes, key=lambda size: (size % BLOCK_CHANNELS == 0, size))
    kernels: list[Kernel] = []
    for group_count in (1, channel_count // group_size)[: 1 + (channel_count > VECTOR_BYTES)]:
        packing = TransposedPacking(layer, group_count)
        tile = DepthwiseTile(
            layer=layer,
            group_count=group_count,
            chunk_count=ceil_div(packing.term_count, VECTOR_BYTES),
            pixel_count=layer.output_shape.width,
            packing=packing,
        )
        kernels.append(PackedKernel(packing, tile))
    return kernels
