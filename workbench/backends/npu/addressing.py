"""From operations on views to operations on addresses: NHWC, NHCWB16 and rolling buffers."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from workbench.backends.npu.layers import MAX_STRIDE, TensorOperation
from workbench.backends.npu.lowering.builder import MAX_AXIS_SIZE, compute_part_shape
from workbench.backends.npu.stream.operation import (
    BRICK_DEPTH,
    Activation,
    ActivationFunction,
    ClipRange,
    FeatureMap,
    KernelOperation,
    Layout,
    Scalar,
    Shape,
    Strides,
    Tiles,
)
from workbench.backends.npu.tensor_view import TensorView, get_nhwc_shape
from workbench.core.dtypes import INT8, INT16, INT32, get_dtype_range
from workbench.utils.int_math import ceil_div


class Buffer(NamedTuple):
    """A tensor's storage. A rolling buffer holds row `r` along `axis` in slot `r % rows`."""

    region: int
    address: int
    uses_bricks: bool = False
    axis: int = 0
    rows: int = 0


def split_operation(operation: TensorOperation, is_striped: bool) -> Iterator[TensorOperation]:
    """Yield operations within the hardware's limits: one batch item, small strides and sizes."""
    if not is_striped and operation.is_batch_of_pixels:
        views = operation.output, *operation.inputs
        output, *inputs = (view.transpose((2, 1, 0, 3)) for view in views)
        kernel = operation.kernel._replace(stride_x=1)
        operation = operation._replace(output=output, inputs=tuple(inputs), kernel=kernel)
    kernel, shape = operation.kernel, operation.output.shape
    if (
        max(kernel.stride_y, kernel.stride_x) <= MAX_STRIDE
        and shape[0] == 1
        and max(*shape, *operation.inputs[0].shape) <= MAX_AXIS_SIZE
    ):
        yield operation
        return
    parts = [operation]
    for axis, step in enumerate(compute_part_shape(operation)):
        parts = [
            part.crop(axis, start, min(start + step, shape[axis]))
            for part in parts
            for start in range(0, shape[axis], step)
        ]
    stride_y, stride_x = (1 if stride > MAX_STRIDE else stride for stride in kernel[2:4])
    kernel = kernel._replace(stride_y=stride_y, stride_x=stride_x)
    yield from (part._replace(kernel=kernel) for part in parts)


def get_second_input(operation: TensorOperation) -> TensorView | Scalar | None:
    """Return it with a size of 1 along each axis that is broadcast."""
    if len(operation.inputs) < 2:
        return None
    view = operation.inputs[1]
    shape = (size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True))
    if isinstance(view.source, np.ndarray) and view.source.size == 1 and view.dtype != INT32:
        return Scalar(view.source.item(), view.dtype, view.zero_point)
    return view._replace(shape=tuple(shape))


def create_kernel_operation(
    operation: TensorOperation, get_buffer: Callable[[TensorView], Buffer], lut_index: int = 0
) -> KernelOperation:
    """Return one of `split_operation`'s results with addresses, but with no weights or block."""
    output, second = operation.output, get_second_input(operation)
    is_wide = output.dtype == INT32
    has_wide_table = is_wide and operation.function is ActivationFunction.LUT
    clip_dtype = INT8 if has_wide_table else INT16 if is_wide else output.dtype
    low, high = operation.clamp or map(int, get_dtype_range(clip_dtype))
    clip_range = ClipRange.INT8 if has_wide_table else ClipRange.OFM
    ofm = create_feature_map(output, get_buffer(output))
    return KernelOperation(
        operator=operation.operator,
        ifm=create_feature_map(operation.inputs[0], get_buffer(operation.inputs[0])),
        ifm2=create_feature_map(second, get_buffer(second))
        if isinstance(second, TensorView)
        else second,
        ofm=ofm,
        activation=Activation(low, high, operation.function, lut_index, clip_range),
        block=ofm.shape,
        are_operands_reversed=operation.are_operands_reversed,
        kernel=operation.kernel,
        padding=operation.padding,
        output_scale=operation.scale,
        operand_scaling=operation.operand_scaling,
        rounding=operation.rounding,
    )


def create_feature_map(view: TensorView, buffer: Buffer) -> FeatureMap:
    """Return the hardware's description of `view`, which has one batch item."""
    shape, itemsize = Shape(*view.shape[1:]), view.dtype.itemsize
    layout = Layout.NHCWB16 if buffer.uses_bricks else Layout.NHWC
    if not (buffer.uses_bricks or buffer.axis):
        tiles = Tiles.create_single(buffer.address + view.offset, shape)
        # The stride of an axis of size 1 is unused. Its dense value tells that rows are adjacent.
        stride_x = view.strides[2] if shape.width > 1 else shape.depth * itemsize
        stride_y = view.strides[1] if shape.height > 1 else shape.width * stride_x
        strides = Strides(stride_y, stride_x, itemsize)
        return FeatureMap(buffer.region, shape, view.dtype, tiles, strides, layout, view.zero_point)
    box, sizes = view.find_box(), list(get_nhwc_shape(view.source.shape))
    assert box
    origin, axis = list(box.origin), buffer.axis
    if axis:
        sizes[axis], origin[axis] = buffer.rows, origin[axis] % buffer.rows
    dense = Strides.compute_dense(Shape(*sizes[1:]), itemsize, layout)
    channel = origin[3] // BRICK_DEPTH if buffer.uses_bricks else origin[3]
    address = buffer.address + (origin[0] * sizes[1] + origin[1]) * dense.y
    address += origin[2] * dense.x + channel * dense.c
    tiles = Tiles.create_single(address, shape)
    if axis and (step := box.steps[axis]):
        count = ceil_div(buffer.rows - origin[axis], step)  # before the buffer wraps
        wrapped = address + (count * step - buffer.rows) * dense[axis - 1]
        if count < view.shape[axis]:
            tiles = (
                Tiles((address, 0, wrapped, 0), count, count, shape.width)
                if axis == 1
                else Tiles((address, wrapped, 0, 0), shape.height, shape.height, count)
            )
    strides = Strides(dense.y * box.steps[1], dense.x * box.steps[2], dense.c)
    return FeatureMap(buffer.region, shape, view.dtype, tiles, strides, layout, view.zero_point)
