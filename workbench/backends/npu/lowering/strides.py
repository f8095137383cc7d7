"""Rewrites of operations whose strides the hardware lacks, or Vela's streams never have."""

import math
from itertools import product

from workbench.backends.npu.layers import MAX_STRIDE, Layer, TensorOperation
from workbench.backends.npu.lowering.builder import (
    MAX_OPERATION_COUNT,
    LayerBuilder,
    build_copy,
    count_operations,
    require_operation_count,
)
from workbench.backends.npu.stream.operation import Kernel, Operator
from workbench.backends.npu.tensor_view import TensorView

_MAX_UNROLL_COUNT = 256  # of the operations that replace one with a broadcast first input
_MAX_SPLIT_COUNT = 64  # a kernel stride past `MAX_STRIDE` may take this many operations as it is
# Rough figures, which only rank the forms of one operation.
_CYCLES_PER_OPERATION, _CONVOLUTION_MACS_PER_CYCLE, _POOL_MACS_PER_CYCLE = 200, 128, 16


def legalize_strides(
    builder: LayerBuilder, operations: list[TensorOperation]
) -> list[TensorOperation]:
    """Return equivalent operations. Any layers that they read are appended to `builder`."""
    operations = [part for item in operations for part in _reduce_kernel_stride(builder, item)]
    unrolled = [part for item in operations for part in _unroll_broadcast(item)]
    is_within_limit = sum(map(count_operations, unrolled)) <= MAX_OPERATION_COUNT
    return [
        _transpose_through_output(item) for item in (unrolled if is_within_limit else operations)
    ]


def _reduce_kernel_stride(
    builder: LayerBuilder, operation: TensorOperation
) -> list[TensorOperation]:
    """Compute the windows at a divisor of the stride, and copy every nth result, if cheaper."""
    output, kernel = operation.output, operation.kernel
    if count_operations(operation) <= _MAX_SPLIT_COUNT * output.shape[0]:
        return [operation]
    choices = (
        (stride, max(n for n in range(1, MAX_STRIDE + 1) if stride % n == 0))
        for stride in (kernel.stride_y, kernel.stride_x)
    )
    candidates = (_replace_kernel_stride(operation, *strides) for strides in product(*choices))
    dense = min(candidates, key=_rank_by_cost)
    if dense.kernel == kernel:
        return [operation]
    value = builder.create_temporary(dense.output.shape, output.dtype)
    results = TensorView.create_dense(value, value.dtype, value.shape)
    dense = dense._replace(output=results._replace(zero_point=output.zero_point))
    require_operation_count(count_operations(dense))
    builder.layers.append(Layer(value, [dense], [builder.group]))
    for axis in (1, 2):
        step = operation.get_window(axis)[1] // dense.get_window(axis)[1]
        results = results.slice(axis, 0, output.shape[axis], step)
    return build_copy(output._replace(zero_point=0), results)


def _replace_kernel_stride(
    operation: TensorOperation, stride_y: int, stride_x: int
) -> TensorOperation:
    """Return `operation` with the same first and last window. Only its output's shape is valid."""
    (batch_size, height, width, depth), kernel = operation.output.shape, operation.kernel
    height = (height - 1) * kernel.stride_y // stride_y + 1
    width = (width - 1) * kernel.stride_x // stride_x + 1
    return operation._replace(
        output=operation.output.reshape(batch_size, height, width, depth),
        kernel=kernel._replace(stride_y=stride_y, stride_x=stride_x),
    )


def _rank_by_cost(operation: TensorOperation) -> tuple[bool, float]:
    """Return whether `operation` exceeds the limit of operations, and an estimate of its cycles."""
    count = count_operations(operation)
    tap_count = operation.output.size * operation.kernel.height * operation.kernel.width
    if operation.operator is Operator.CONVOLUTION:
        cycles = tap_count * operation.inputs[0].shape[3] / _CONVOLUTION_MACS_PER_CYCLE
    else:
        cycles = tap_count / _POOL_MACS_PER_CYCLE
    return count > MAX_OPERATION_COUNT, cycles + count * _CYCLES_PER_OPERATION


def _unroll_broadcast(operation: TensorOperation) -> list[TensorOperation]:
    """Replace a zero stride of the first input by an operation for each index of that axis."""
    source, shape = operation.inputs[0], operation.output.shape
    axes = [
        axis
        for axis in ((0,) if operation.is_batch_of_pixels else (1, 2))
        if source.shape[axis] > 1 and not source.strides[axis]
    ]
    parts = [operation]
    if math.prod(shape[axis] for axis in axes) <= _MAX_UNROLL_COUNT:
        for axis in axes:
            parts = [part.crop(axis, i, i + 1) for part in parts for i in range(shape[axis])]
    return parts


def _transpose_through_output(operation: TensorOperation) -> TensorOperation:
    """Swap the height and the width of a copy if its input's row stride is the smaller one."""
    source = operation.inputs[0]
    is_transposed = min(source.shape[1:3]) > 1 and 0 < source.strides[1] < source.strides[2]
    if not is_transposed or len(operation.inputs) > 1 or operation.kernel != Kernel():
        return operation
    output, source = (view.transpose((0, 2, 1, 3)) for view in (operation.output, source))
    return operation._replace(output=output, inputs=(source,))
