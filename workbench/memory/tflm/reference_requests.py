"""The buffers that tflite-micro's reference kernels request in their `Prepare` functions."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from workbench.graph import Op, Tensor
from workbench.memory.tflm.operands import get_dimension, get_input, get_output, is_quantized
from workbench.memory.tflm.struct_sizes import get_struct_sizes
from workbench.targets.target import Cpu


class ArenaRequests(NamedTuple):
    """The sizes in bytes of the buffers that an op requests, in the order of the requests."""

    scratch: Sequence[int] = ()
    persistent: Sequence[int] = ()
    initial: Sequence[int] = ()  # persistent buffers from a custom op's `Init` function


type RequestFunction = Callable[[Op, Cpu], ArenaRequests]


def _get_unpack_scratch(weights: Tensor) -> list[int]:
    return [weights.size] if weights.bits else []


def _count_shape_bytes(tensor: Tensor) -> int:
    return 4 + 4 * len(tensor.shape)


def _request_convolution(op: Op, cpu: Cpu) -> ArenaRequests:
    weights = get_input(op, 1)
    channel_count = get_dimension(weights, 3 if op.type == "DEPTHWISE_CONV_2D" else 0)
    return ArenaRequests(_get_unpack_scratch(weights), [4 * channel_count] * 2)


def _request_transpose_conv(op: Op, cpu: Cpu) -> ArenaRequests:
    source, bias = get_input(op, 2), get_input(op, 3)
    scratch = [4 * source.dtype.itemsize * get_output(op).size] if is_quantized(source) else []
    if bias.type_name == "int16":
        scratch.append(8 * bias.size)
    return ArenaRequests(scratch, _request_convolution(op, cpu).persistent)


def _request_fully_connected(op: Op, cpu: Cpu) -> ArenaRequests:
    weights = get_input(op, 1)
    scale_count = weights.quantization.scales.size if weights.quantization else 1
    persistent = [4 * scale_count] * 2 if scale_count > 1 else []
    return ArenaRequests(_get_unpack_scratch(weights), persistent)


def _request_batch_matmul(op: Op, cpu: Cpu) -> ArenaRequests:
    persistent = [28] if is_quantized(get_input(op, 0)) else []
    transposed = (op.attributes.get("adj_x"), not op.attributes.get("adj_y"))
    eval_tensor_bytes = get_struct_sizes(cpu).eval_tensor
    for operand, is_copied in zip(op.operands, transposed, strict=False):
        if is_copied:
            persistent += [eval_tensor_bytes, _count_shape_bytes(operand), operand.nbytes]
    return ArenaRequests((), [*persistent, _count_shape_bytes(get_output(op))])


def _request_reduction(op: Op, cpu: Cpu) -> ArenaRequests:
    source, axes = get_input(op, 0), get_input(op, 1)
    sums = [4 * get_output(op).size] if op.type in ("MEAN", "SUM") and is_quantized(source) else []
    return ArenaRequests([*sums, 4 * len(source.shape), 4 * axes.size])


def _request_svdf(op: Op, cpu: Cpu) -> ArenaRequests:
    source = get_input(op, 0)
    filters = 4 * get_dimension(source, 0) * get_dimension(get_input(op, 1), 0)
    return ArenaRequests([filters, 4 * get_output(op).size] if is_quantized(source) else [filters])


def _request_lstm(op: Op, cpu: Cpu) -> ArenaRequests:
    cell_state = get_input(op, 19)
    return ArenaRequests([cell_state.nbytes] * 4)


def _request_output_shape(op: Op, cpu: Cpu) -> ArenaRequests:
    return ArenaRequests((), [_count_shape_bytes(get_output(op))])


def _request_embedding_lookup(op: Op, cpu: Cpu) -> ArenaRequests:
    return ArenaRequests((), [_count_shape_bytes(get_input(op, 1)), 2 * cpu.pointer_bytes])


def _request_add_n(op: Op, cpu: Cpu) -> ArenaRequests:
    persistent = _request_if_type("int8", 40)(op, cpu).persistent
    return ArenaRequests([cpu.pointer_bytes * len(op.inputs)], persistent)


def _request_log_softmax(op: Op, cpu: Cpu) -> ArenaRequests:
    return _request_if_type("int8", 16 + 3 * cpu.pointer_bytes)(op, cpu)


def _request_mirror_pad(op: Op, cpu: Cpu) -> ArenaRequests:
    return ArenaRequests([4 * len(get_output(op).shape)] * 2)


def _request_if_type(name: str, *persistent: int) -> RequestFunction:
    return lambda op, _: ArenaRequests((), persistent if get_input(op, 0).type_name == name else ())


_FAMILIES: dict[str, RequestFunction] = {
    "ADD_N": _request_add_n,
    "BATCH_MATMUL": _request_batch_matmul,
    "CONV_2D DEPTHWISE_CONV_2D": _request_convolution,
    "CUMSUM": _request_if_type("int8", 36),
    "DEPTH_TO_SPACE GATHER GATHER_ND L2_POOL_2D SPACE_TO_DEPTH": _request_output_shape,
    "EMBEDDING_LOOKUP": _request_embedding_lookup,
    "FULLY_CONNECTED": _request_fully_connected,
    "LOG_SOFTMAX": _request_log_softmax,
    "MEAN REDUCE_ALL REDUCE_MAX REDUCE_MIN SUM": _request_reduction,
    "MIRROR_PAD": _request_mirror_pad,
    "SOFTMAX": _request_if_type("int16", 1026, 1026),
    "SVDF": _request_svdf,
    "TRANSPOSE_CONV": _request_transpose_conv,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _request_lstm,
}
REFERENCE_REQUESTS = {name: f for names, f in _FAMILIES.items() for name in names.split()}
