"""The buffers that tflite-micro's CMSIS-NN kernels request, on each of the library's code paths.

The sizes are those of the `arm_*_get_buffer_size` functions in tflite-micro's default build:
GCC or clang, `KERNELS_OPTIMIZED_FOR_SPEED`, and no float kernels from CMSIS-NN.
"""

from workbench.formats.tflite.op_geometry import Window, get_op_windows
from workbench.graph import Op
from workbench.memory.tflm.operands import get_dimension, get_input, get_output, is_quantized
from workbench.memory.tflm.reference_requests import (
    REFERENCE_REQUESTS,
    ArenaRequests,
    RequestFunction,
)
from workbench.targets.target import Cpu
from workbench.utils.int_math import ceil_div, round_up

_MVE_DEPTHWISE_BLOCK_CHANNELS = 124
_MAX_DIRECT_TRANSPOSE_CONV_DEPTH = 16
_FILTER_COPY_PADDING_BYTES = 16


def _request_reference(op: Op, cpu: Cpu) -> ArenaRequests:
    return REFERENCE_REQUESTS[op.type](op, cpu)


def _list_nonzero(*sizes: int) -> list[int]:
    return [size for size in sizes if size]


def _has_dilation(op: Op) -> bool:
    return any(op.attributes.get(f"dilation_{axis}_factor", 1) != 1 for axis in "hw")


def _count_im2col_bytes(column_size: int, cpu: Cpu) -> int:
    """Helium holds four int8 columns; the other paths hold two, widened to int16."""
    return 4 * round_up(column_size, 16 if cpu.kernels == "mve" else 4)


def _count_row_conv_bytes(op: Op, columns: Window, depth: int) -> int | None:
    """Helium's 1×N kernel copies only the padded windows at the two ends of the row.

    Return None if that kernel does not apply.
    """
    width, output_width = get_input(op, 0).shape[2], get_output(op).shape[2]
    left_count = ceil_div(columns.before, columns.stride)
    right_count = ceil_div(columns.after, columns.stride)
    is_dilated = op.attributes.get("dilation_w_factor", 1) != 1
    if is_dilated or columns.stride * depth % 4 or left_count + right_count > output_width:
        return None
    right_start = columns.stride * (output_width - right_count) - columns.before
    left_width = min(columns.span, width) + columns.before
    return depth * max(left_width, max(width - right_start, 0) + columns.after)


def _count_int8_conv_bytes(op: Op, filter_depth: int, cpu: Cpu) -> int:
    """Return the scratch bytes of `arm_convolve_wrapper_s8`."""
    _, height, _, depth = get_input(op, 0).shape
    _, kernel_height, kernel_width, _ = get_input(op, 1).shape
    if filter_depth == depth and kernel_height == 1:
        if kernel_width == 1 and not _has_dilation(op):
            return 0
        windows = get_op_windows(op) if cpu.kernels == "mve" and height == 1 else None
        if windows and (row_bytes := _count_row_conv_bytes(op, windows[1], depth)) is not None:
            return row_bytes
    return _count_im2col_bytes(depth * kernel_height * kernel_width, cpu)


def _is_quantized_convolution(op: Op) -> bool:
    source = get_input(op, 0)
    return is_quantized(source) and len(source.shape) == len(get_input(op, 1).shape) == 4


def _request_conv(op: Op, cpu: Cpu) -> ArenaRequests:
    if not _is_quantized_convolution(op):
        return ArenaRequests()
    source, weights = get_input(op, 0), get_input(op, 1)
    if source.type_name == "int8":  # int4 weights get the same buffer
        scratch_bytes = _count_int8_conv_bytes(op, weights.shape[3], cpu)
    else:
        column_size = source.shape[3] * weights.shape[1] * weights.shape[2]
        scratch_bytes = 8 * round_up(column_size, 8) if cpu.kernels == "mve" else 4 * column_size
    return ArenaRequests(_list_nonzero(scratch_bytes), _request_reference(op, cpu).persistent)


def _count_depthwise_bytes(op: Op, cpu: Cpu) -> int:
    """Return the scratch bytes of `arm_depthwise_conv_wrapper_s8`, or of `_s4`."""
    (batch_size, _, _, depth), weights = get_input(op, 0).shape, get_input(op, 1)
    _, kernel_height, kernel_width, output_depth = weights.shape
    if cpu.kernels == "mve" and not weights.bits and depth == 1 < output_depth:
        # This runs as an ordinary convolution, on a transposed copy of the weights.
        conv_bytes = _count_int8_conv_bytes(op, 1, cpu)
        return conv_bytes + weights.size + _FILTER_COPY_PADDING_BYTES
    if depth != output_depth or batch_size != 1 or _has_dilation(op):
        return 0
    if cpu.kernels == "mve":
        return 4 * _MVE_DEPTHWISE_BLOCK_CHANNELS * kernel_height * kernel_width
    is_direct = cpu.kernels == "scalar" or kernel_height == kernel_width == 3
    return 0 if is_direct and not weights.bits else 2 * weights.size


def _request_depthwise_conv(op: Op, cpu: Cpu) -> ArenaRequests:
    if not _is_quantized_convolution(op):
        return ArenaRequests()
    scratch_bytes = _count_depthwise_bytes(op, cpu) if get_input(op, 0).type_name == "int8" else 0
    return ArenaRequests(_list_nonzero(scratch_bytes), _request_reference(op, cpu).persistent)


def _request_transpose_conv(op: Op, cpu: Cpu) -> ArenaRequests:
    source, weights, reference = get_input(op, 2), get_input(op, 1), _request_reference(op, cpu)
    if source.type_name != "int8":
        return reference
    kernel_height, kernel_width, depth = (get_dimension(weights, axis) for axis in (1, 2, 3))
    stride_height, stride_width = (op.attributes.get(f"stride_{axis}", 1) for axis in "hw")
    if max(stride_height, stride_width) <= 2 and depth > _MAX_DIRECT_TRANSPOSE_CONV_DEPTH:
        # This runs as an ordinary convolution, on a reversed copy of the weights.
        im2col_bytes = _count_im2col_bytes(depth * kernel_height * kernel_width, cpu)
        scratch = [im2col_bytes, weights.size + _FILTER_COPY_PADDING_BYTES]
    else:
        width = (get_dimension(source, 2) - 1) * stride_width + max(kernel_width, stride_width)
        scratch = [4 * width * get_dimension(weights, 0) * max(kernel_height, stride_height), 0]
    return ArenaRequests(scratch, reference.persistent)


def _request_fully_connected(op: Op, cpu: Cpu) -> ArenaRequests:
    weights, result = get_input(op, 1), get_output(op)
    per_channel = _request_reference(op, cpu).persistent
    if get_input(op, 0).type_name != "int8" or weights.bits:
        return ArenaRequests((), per_channel)
    vector_bytes = 4 * get_dimension(result, -1)
    if len(result.shape) > 2 and get_dimension(weights, -1) % 4 == 0:
        # This runs as a 1×1 convolution, which needs a multiplier and a shift for each channel.
        return ArenaRequests([] if per_channel else [2 * vector_bytes], per_channel)
    if cpu.kernels != "mve":
        return ArenaRequests((), per_channel)
    # Helium adds the sum of each row of weights, which is kept if it cannot change.
    if all(tensor.is_constant for tensor in op.operands[1:]):
        return ArenaRequests((), [*per_channel, vector_bytes])
    return ArenaRequests([vector_bytes], per_channel)


def _request_batch_matmul(op: Op, cpu: Cpu) -> ArenaRequests:
    has_row_sums = cpu.kernels == "mve" and get_input(op, 0).type_name == "int8"
    scratch = [4 * get_dimension(get_output(op), -1)] if has_row_sums else []
    return ArenaRequests(scratch, _request_reference(op, cpu).persistent)


def _request_average_pool(op: Op, cpu: Cpu) -> ArenaRequests:
    source = get_input(op, 0)
    has_sums = cpu.kernels == "dsp" and is_quantized(source)
    return ArenaRequests([4 * get_dimension(source, 3)] if has_sums else [])


def _request_svdf(op: Op, cpu: Cpu) -> ArenaRequests:
    has_row_sums = cpu.kernels == "mve" and is_quantized(get_input(op, 0))
    persistent = [4 * get_dimension(get_input(op, 1), 0)] if has_row_sums else []
    return ArenaRequests(_request_reference(op, cpu).scratch, persistent)


def _request_lstm(op: Op, cpu: Cpu) -> ArenaRequests:
    source, reference = get_input(op, 0), _request_reference(op, cpu)
    if not is_quantized(source):
        return reference
    # One vector of row sums for each of the eight weight matrices, in the type of the bias.
    vector_bytes = 4 * source.dtype.itemsize * get_dimension(get_input(op, 18), 1)
    return ArenaRequests(reference.scratch[:3], [vector_bytes] * 8)


CMSIS_NN_REQUESTS: dict[str, RequestFunction] = REFERENCE_REQUESTS | {
    "AVERAGE_POOL_2D": _request_average_pool,
    "BATCH_MATMUL": _request_batch_matmul,
    "CONV_2D": _request_conv,
    "DEPTHWISE_CONV_2D": _request_depthwise_conv,
    "FULLY_CONNECTED": _request_fully_connected,
    "SVDF": _request_svdf,
    "TRANSPOSE_CONV": _request_transpose_conv,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _request_lstm,
}
