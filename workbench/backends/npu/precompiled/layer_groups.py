"""Groups the layers of int32 arithmetic, such as a softmax's, which views draw as one.

A group is consecutive in a topological order, so contracting it to one node creates no cycle. It
is named for what the stream shows, and not for the op that it may have come from.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from workbench.backends.npu.precompiled.layers import Layer
from workbench.backends.npu.stream.operation import KernelOperation, Operator

GROUP_TYPE = "int32 arithmetic"
_MIN_GROUP_LENGTH = 3


def group_layers(layers: Sequence[Layer]) -> list[range]:
    """Partition the indices of `layers` into groups and single indices."""
    groups: list[range] = []
    for is_int32, run in groupby(range(len(layers)), lambda i: _is_int32_arithmetic(layers[i])):
        indices = list(run)
        if is_int32 and len(indices) >= _MIN_GROUP_LENGTH:
            groups.append(range(indices[0], indices[-1] + 1))
        else:
            groups += [range(index, index + 1) for index in indices]
    return groups


def format_index_range(indices: range) -> str:
    return f"{indices[0]}–{indices[-1]}" if len(indices) > 1 else str(indices[0])


def _is_int32_arithmetic(layer: Layer) -> bool:
    """Return whether `layer` is elementwise or a sum, and reads or writes int32 values."""
    if not isinstance(operation := layer.first, KernelOperation):
        return False
    is_arithmetic = operation.operator.is_elementwise or operation.operator is Operator.REDUCE_SUM
    feature_maps = *operation.input_feature_maps, operation.ofm
    return is_arithmetic and any(item.dtype == np.int32 for item in feature_maps)
