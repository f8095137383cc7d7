"""Folds a preceding pad op into a convolution, and drops taps that read only padding."""

from typing import Any

import numpy as np

from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder
from workbench.backends.cpu.lowering.weight_packing import is_finite
from workbench.core import ops, window
from workbench.core.graph import Node, Operand, Value
from workbench.utils.int_math import ceil_div


def with_pad_folding(rule: LoweringRule) -> LoweringRule:
    """Wrap `rule` to read the input of a preceding pad op, and to drop padding-only taps."""

    def lower_unpadded(
        builder: LowLevelBuilder, node: Node, x: Any, weight: Any, bias: Any
    ) -> Operand:
        if isinstance(x, Value) and x in builder.pad_sources:
            source, attributes, group = builder.pad_sources[x]
            images, rows, columns, channels = attributes["padding"]
            if attributes["value"] == node.attributes["input_zp"] and not any((*images, *channels)):
                builder.absorbed_groups.setdefault(builder.group, []).append(group)
                pad = np.add(node.attributes["pad"], (*rows, *columns)).tolist()
                return node.op(source, weight, bias, **node.attributes | {"pad": pad})
        return _try_crop_filter(node, x, weight, bias) or rule(builder, node, x, weight, bias)

    return lower_unpadded


def _try_crop_filter(node: Node, x: Any, weight: Any, bias: Any) -> Any:
    """Crop the filter to the taps that can reach the image. Return None if every tap is needed."""
    attributes, pad = node.attributes, list(node.attributes["pad"])
    start, size = [0] * 4, list(weight.shape)
    for axis, weight_axis in enumerate((1, 2) if node.op.name == "conv2d" else (0, 1)):
        dilation, (before, after) = attributes["dilation"][axis], pad[2 * axis : 2 * axis + 2]
        # How far the last window starts before the image, and the first ends after it.
        leading_gap = before - (node.output.shape[1 + axis] - 1) * attributes["stride"][axis]
        trailing_gap = (
            window.compute_kernel_extent(size[weight_axis], dilation) - before - x.shape[1 + axis]
        )
        first, last = (
            min(ceil_div(max(outside, 0), dilation), edge // dilation)
            for outside, edge in ((leading_gap, before), (trailing_gap, after))
        )
        start[weight_axis], size[weight_axis] = first, size[weight_axis] - first - last
        pad[2 * axis : 2 * axis + 2] = before - first * dilation, after - last * dilation
    if tuple(size) == weight.shape or min(size) < 1 or not isinstance(x, Value):
        return None
    if not is_finite(weight):
        return None
    return node.op(x, ops.slice(weight, start=start, size=size), bias, **attributes | {"pad": pad})
