"""In-place analysis: how far an op's output may overlap an input whose last use is that op.

This depends on the loop order of tflite-micro's reference kernels, which write their output from
the first byte to the last. An overlap is safe if no byte is overwritten before its last read.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.formats.tflite.op_geometry import ELEMENTWISE, get_op_windows
from workbench.graph import Op, Tensor
from workbench.memory.liveness import LiveRange


class OverlapConstraint(NamedTuple):
    """Safe overlaps between an op's output and an input whose last use is that op.

    Both fields are values of `input_offset - output_offset`, in bytes.

    Attributes:
        min_delta: The smallest delta at which no input byte is overwritten before it is read.
        identity_delta: The delta at which the op copies every byte onto itself, or None.
    """

    min_delta: int
    identity_delta: int | None = None

    def is_satisfied(self, offset_delta: int) -> bool:
        return offset_delta >= self.min_delta or offset_delta == self.identity_delta


def find_overlap_constraints(
    live_ranges: Sequence[LiveRange],
) -> dict[tuple[int, int], OverlapConstraint]:
    """Return the pairs that may overlap, by the (input, output) indices in `live_ranges`."""
    indices = {live_range.tensor: index for index, live_range in enumerate(live_ranges)}
    constraints = {}
    for index, live_range in enumerate(live_ranges):
        if (
            live_range.tensor is None
            or live_range.producer is None
            or len(live_range.producer.outputs) > 1
        ):
            continue
        for tensor in live_range.producer.operands:
            source = live_ranges[indices[tensor]] if tensor in indices else None
            if source and source.end == live_range.start + 1 and source.kind != "output":
                constraint = compute_overlap_constraint(live_range.producer, tensor)
                if constraint:
                    constraints[indices[tensor], index] = constraint
    return constraints


def compute_overlap_constraint(op: Op, source: Tensor) -> OverlapConstraint | None:
    """Return how the output of `op` may overlap its input `source`, or None if it may not."""
    result = op.outputs[0]
    if op.is_custom or source.bits or result.bits or not source.size or not result.size:
        return None
    if op.type in ELEMENTWISE and source.shape == result.shape:
        return OverlapConstraint(max(result.nbytes - source.nbytes, 0))
    if op.type == "CONCATENATION":
        return _compute_concat_constraint(op, source)
    if source is not op.inputs[0] or op.inputs.count(source) > 1:
        return None
    if op.type == "RESHAPE":
        return OverlapConstraint(source.nbytes, 0)
    if op.type == "PAD":
        return OverlapConstraint(result.nbytes - source.nbytes)
    if op.type == "SLICE":
        return _compute_slice_constraint(op, source)
    return _compute_window_constraint(op, source)


# Slices and concatenations use memcpy, whose source and target must not partly overlap.


def _compute_slice_constraint(op: Op, source: Tensor) -> OverlapConstraint | None:
    result, begin = op.outputs[0], op.operands[1:2]
    if not begin or begin[0].data is None or not len(source.shape) == len(result.shape) > 0:
        return None
    start = 0
    for size, index in zip(source.shape, begin[0].data.flat, strict=False):
        start = start * size + int(index)
    start *= source.dtype.itemsize
    first_axis = next((axis for axis, size in enumerate(result.shape) if size > 1), 0)
    is_contiguous = result.shape[first_axis + 1 :] == source.shape[first_axis + 1 :]
    return OverlapConstraint(
        result.shape[-1] * result.dtype.itemsize - start, -start if is_contiguous else None
    )


def _compute_concat_constraint(op: Op, source: Tensor) -> OverlapConstraint | None:
    result, parts = op.outputs[0], op.operands
    if math.prod(result.shape[: op.attributes.get("axis", 0)]) != 1 or parts.count(source) > 1:
        return None
    start = sum(part.nbytes for part in parts[: parts.index(source)])
    return OverlapConstraint(start + source.nbytes, start)


def _compute_window_constraint(op: Op, source: Tensor) -> OverlapConstraint | None:
    windows = get_op_windows(op)
    if windows is None:
        return None
    result = op.outputs[0]
    (batches, height, width, depth), element_bytes = source.shape, source.dtype.itemsize
    rows, columns = (
        np.maximum(np.arange(count) * window.stride - window.before, 0)
        for count, window in zip(result.shape[1:3], windows, strict=True)
    )
    # The first input pixel that each output pixel reads, then the minimum over all later ones.
    reads = ((np.arange(batches)[:, None] * height + rows)[..., None] * width + columns).ravel()
    first_live_bytes = np.minimum.accumulate(reads[::-1])[::-1] * depth * element_bytes
    output_pixel_bytes = result.shape[3] * result.dtype.itemsize
    min_delta = (np.arange(reads.size) * output_pixel_bytes - first_live_bytes).max()
    # A convolution reads all input channels per output channel; the other ops are channelwise.
    is_channelwise = op.type != "CONV_2D" and output_pixel_bytes == depth * element_bytes
    return OverlapConstraint(int(min_delta) + (0 if is_channelwise else output_pixel_bytes))
