"""Converts the uint8 operands of weighted layers to int8, for which the kernels are written."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from workbench.backends.cortex_m.layers import Layer, WeightedLayer
from workbench.backends.cortex_m.ops.elementwise import create_elementwise
from workbench.backends.cortex_m.ops.formulas import Lookup
from workbench.core.dtypes import INT8, UINT8
from workbench.core.graph import Value

_OFFSET = 128  # from an int8 value to the uint8 one that it stands for
_FLIP_SIGN = Lookup(
    input_dtypes=(UINT8,), output_dtype=UINT8, data=(np.arange(256, dtype=UINT8) ^ 0x80).tobytes()
)


def convert_to_signed(layers: Iterable[Layer]) -> Iterator[Layer]:
    """Yield `layers` and the conversions. Those between two weighted layers are dead code."""
    signed: dict[Value, Value] = {}
    for layer in layers:
        if not isinstance(layer, WeightedLayer):
            yield layer
            continue
        (item,), output = layer.inputs, layer.output
        if (source := item.value).dtype == UINT8:
            if source not in signed:
                signed[source] = Value(source.shape, INT8, [])
                yield create_elementwise(layer.group, _FLIP_SIGN, [source], signed[source])
            inputs = (item._replace(value=signed[source]),)
            layer = replace(layer, inputs=inputs, input_zero_point=layer.input_zero_point - _OFFSET)
        if output.dtype == UINT8:
            signed[output], unsigned = Value(output.shape, INT8, []), layer.requantization
            requantization = replace(
                unsigned,
                zero_point=unsigned.zero_point - _OFFSET,
                low=unsigned.low - _OFFSET,
                high=unsigned.high - _OFFSET,
            )
            yield replace(layer, output=signed[output], requantization=requantization)
            yield create_elementwise(layer.group, _FLIP_SIGN, [signed[output]], output)
        else:
            yield layer
