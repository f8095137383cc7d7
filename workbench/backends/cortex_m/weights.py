"""What the constants of a weighted layer prove about its sums, for both instruction sets."""

from dataclasses import replace

import numpy as np

from workbench.backends.cortex_m.layers import WeightedLayer
from workbench.core.dtypes import INT8, INT32, INT64, get_dtype_range

_CONSTANT_SHIFT = 8  # the scale of a constant channel is 2**-8, which every fast form covers


def fold_zero_point(layer: WeightedLayer, input_offset: int = 0) -> np.ndarray:
    """Return the int32 bias for sums of `(input + input_offset) × weights`. It may wrap around."""
    totals = layer.weights.reshape(len(layer.weights), -1).sum(axis=1, dtype=INT64)
    return np.asarray(layer.bias - (layer.input_zero_point + input_offset) * totals).astype(INT32)


def compute_sum_bounds(layer: WeightedLayer) -> np.ndarray:
    """Return the least and the greatest sum of each output channel, as int64 of shape (2, n).

    A sum that can wrap around has the bounds of int32.
    """
    matrix = layer.weights.reshape(len(layer.weights), -1)
    signs = [part(matrix, 0).sum(axis=1, dtype=INT64) for part in (np.maximum, np.minimum)]
    low, high = (bound - layer.input_zero_point for bound in get_dtype_range(INT8))
    bounds = np.array([[low, high], [high, low]]) @ signs + layer.bias
    can_wrap = (bounds != bounds.astype(INT32)).any(axis=0)
    return np.where(can_wrap, np.array(get_dtype_range(INT32))[:, None], bounds)


def normalize_constant_channels[LayerType: WeightedLayer](layer: LayerType) -> LayerType:
    """Return an equivalent layer, whose channels of constant output have ordinary constants.

    Training leaves such channels with huge biases and tiny scales, which would rule out the fast
    forms of requantization for the whole layer. Their weights become zero, and still run.
    """
    requantization = layer.requantization
    first, last = requantization.apply(compute_sum_bounds(layer))
    is_constant = first == last
    if not is_constant.any():
        return layer
    constant_bias = (first - requantization.zero_point) << _CONSTANT_SHIFT
    return replace(
        layer,
        weights=np.where(is_constant[:, None, None, None], 0, layer.weights),
        bias=np.where(is_constant, constant_bias, layer.bias).astype(INT32),
        requantization=replace(
            requantization,
            multiplier=np.where(is_constant, 1 << 30, requantization.multiplier),
            shift=np.where(is_constant, 30 + _CONSTANT_SHIFT, requantization.shift),
        ),
    )
