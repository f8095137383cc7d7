"""Convolution kernels for the DSP extension of the Cortex-M4, M7 and M33."""

from workbench.backends.cortex_m.dsp.convolution import list_convolution_kernels
from workbench.backends.cortex_m.dsp.depthwise import list_depthwise_kernels
from workbench.backends.cortex_m.kernel import Kernel
from workbench.backends.cortex_m.layers import DepthwiseConvolution, WeightedLayer
from workbench.backends.cortex_m.weights import compute_sum_bounds, normalize_constant_channels


def list_kernels(layer: WeightedLayer) -> list[Kernel]:
    """Return the kernels that can compute `layer`, which differ in speed and in scratch memory."""
    if not layer.requantization.is_per_tensor:  # that scale is stored once, so it must stay one
        layer = normalize_constant_channels(layer)
    sum_bounds = compute_sum_bounds(layer)
    if isinstance(layer, DepthwiseConvolution):
        return list_depthwise_kernels(layer, sum_bounds)
    return list_convolution_kernels(layer, sum_bounds)
