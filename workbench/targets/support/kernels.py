"""tflite-micro's builtin kernels, and the types, ranks and operands that each accepts."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.formats.tflite.format_data import get_tensor_data
from workbench.graph import Op, Tensor
from workbench.graph.tensor import BlockQuantization
from workbench.targets.support.findings import (
    REPLACE_OP,
    REQUANTIZE,
    Finding,
    abort,
    get_activation,
    get_input,
    get_scale,
    is_narrow_integer,
    miscompute,
    refuse,
)

MAX_CONCATENATION_INPUTS = 10
_MAX_SHAPE_RANK = 6  # RuntimeShape::kMaxSmallSize
_UNLIMITED_RANK = 16


class KernelSpec(NamedTuple):
    """The constraints that many kernels have in the same form.

    Attributes:
        types: The element types of input `typed_input`, separated by spaces. "" allows any.
        input_count: The number of leading inputs that must be present.
        constant_inputs: The inputs that must be constants.
        int32_inputs: The inputs of sizes or indices, which must be int32.
        needs_scale: True if int8 and int16 activations must have one scale each.
    """

    types: str
    input_count: int = 1
    typed_input: int = 0
    min_rank: int = 0
    max_rank: int = _MAX_SHAPE_RANK
    constant_inputs: tuple[int, ...] = ()
    int32_inputs: tuple[int, ...] = ()
    needs_scale: bool = False


_F = "float32"
_F8 = f"{_F} int8"
_F16 = f"{_F8} int16"
_F32 = f"{_F16} int32"
_F64 = f"{_F32} int64"
_REDUCE = KernelSpec(_F8, 2, max_rank=_UNLIMITED_RANK, int32_inputs=(1,))
_RESIZE = KernelSpec(_F8, 2, min_rank=4, max_rank=4, constant_inputs=(1,), int32_inputs=(1,))

_FAMILIES = {
    "ABS": KernelSpec(_F16, max_rank=_UNLIMITED_RANK),
    "ADD MUL SQUARED_DIFFERENCE SUB": KernelSpec(_F32, 2, needs_scale=True),
    "ADD_N": KernelSpec(_F8, 2, needs_scale=True),
    "ARG_MAX ARG_MIN": KernelSpec(_F8, 2, min_rank=1, int32_inputs=(1,)),
    "ASSIGN_VARIABLE": KernelSpec("", 2, max_rank=_UNLIMITED_RANK),
    "AVERAGE_POOL_2D MAX_POOL_2D": KernelSpec(_F16, min_rank=4, max_rank=4),
    "BATCH_MATMUL": KernelSpec(_F16, 2, min_rank=2, max_rank=5, needs_scale=True),
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": KernelSpec(
        _F8, 3, min_rank=3, max_rank=4, int32_inputs=(1, 2)
    ),
    "BROADCAST_ARGS": KernelSpec("int32 int64", 2),
    "BROADCAST_TO": KernelSpec("", 2, max_rank=5, constant_inputs=(1,)),
    "CALL_ONCE VAR_HANDLE WHILE": KernelSpec("", 0, max_rank=_UNLIMITED_RANK),
    "CAST": KernelSpec(f"{_F32} uint32 bool"),
    "CEIL EXP FLOOR NEG ROUND": KernelSpec(_F),
    "CONCATENATION": KernelSpec(f"{_F64} bool"),
    "CONV_2D DEPTHWISE_CONV_2D": KernelSpec(_F16, 2, min_rank=4, max_rank=4, needs_scale=True),
    "COS LOG SIN SQRT SQUARE": KernelSpec(_F, max_rank=_UNLIMITED_RANK),
    "CUMSUM": KernelSpec(_F8, 2, min_rank=1, int32_inputs=(1,), needs_scale=True),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH": KernelSpec(_F8, min_rank=4, max_rank=4),
    "DEQUANTIZE": KernelSpec("int8 int16 uint8", needs_scale=True),
    "DIV": KernelSpec(f"{_F8} int32", 2, needs_scale=True),
    "DYNAMIC_UPDATE_SLICE": KernelSpec(_F32, 3, min_rank=1),
    "ELU HARD_SWISH": KernelSpec(_F8, needs_scale=True),
    "EMBEDDING_LOOKUP": KernelSpec(
        _F8, 2, typed_input=1, min_rank=2, max_rank=_UNLIMITED_RANK, int32_inputs=(0,)
    ),
    "EQUAL NOT_EQUAL": KernelSpec(f"{_F64} bool", 2),
    "EXPAND_DIMS": KernelSpec(_F16, 2, constant_inputs=(1,), int32_inputs=(1,)),
    "FILL": KernelSpec(f"{_F8} int32", 2, typed_input=1, constant_inputs=(0,)),
    "FLOOR_DIV FLOOR_MOD": KernelSpec(_F, 2),
    "FULLY_CONNECTED": KernelSpec(_F16, 2, needs_scale=True),
    "GATHER GATHER_ND": KernelSpec(_F8, 2, min_rank=1, max_rank=_UNLIMITED_RANK, int32_inputs=(1,)),
    "GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM MINIMUM": KernelSpec(_F64, 2),
    "IF": KernelSpec("bool", max_rank=_UNLIMITED_RANK),
    "L2_NORMALIZATION": KernelSpec(_F8, min_rank=1, max_rank=4, needs_scale=True),
    "L2_POOL_2D": KernelSpec(_F, min_rank=4, max_rank=4),
    "LEAKY_RELU LOGISTIC RELU RELU6 TANH": KernelSpec(_F16, needs_scale=True),
    "LOGICAL_AND LOGICAL_OR": KernelSpec("bool", 2),
    "LOGICAL_NOT": KernelSpec("bool", max_rank=_UNLIMITED_RANK),
    "LOG_SOFTMAX": KernelSpec(_F8, min_rank=1, needs_scale=True),
    "MEAN SUM": _REDUCE._replace(types=_F16, needs_scale=True),
    "MIRROR_PAD": KernelSpec(_F8, 2, max_rank=_UNLIMITED_RANK),
    "PACK": KernelSpec(_F64, max_rank=_UNLIMITED_RANK),
    "PAD PADV2": KernelSpec(_F32, 2, max_rank=5, constant_inputs=(1,)),
    "PRELU": KernelSpec(_F16, 2, needs_scale=True),
    "QUANTIZE": KernelSpec(f"{_F32} uint8", needs_scale=True),
    "READ_VARIABLE RESHAPE SHAPE": KernelSpec("", max_rank=_UNLIMITED_RANK),
    "REDUCE_ALL": _REDUCE._replace(types="bool"),
    "REDUCE_MAX REDUCE_MIN": _REDUCE,
    "RESIZE_BILINEAR": _RESIZE,
    "RESIZE_NEAREST_NEIGHBOR": _RESIZE._replace(types=_F16),
    "REVERSE_V2": KernelSpec(f"{_F64} uint8 bool", 2, int32_inputs=(1,)),
    "RSQRT": KernelSpec(_F16, max_rank=_UNLIMITED_RANK, needs_scale=True),
    "SELECT_V2": KernelSpec(_F16, 3, typed_input=1),
    "SLICE": KernelSpec(f"{_F32} bool", 3, max_rank=5),
    "SOFTMAX": KernelSpec(_F16, min_rank=1, needs_scale=True),
    "SPLIT": KernelSpec(_F32, 2, typed_input=1, max_rank=_UNLIMITED_RANK, constant_inputs=(0,)),
    "SPLIT_V": KernelSpec(_F32, 3, max_rank=_UNLIMITED_RANK, constant_inputs=(2,)),
    "SQUEEZE": KernelSpec("", max_rank=8),
    "STRIDED_SLICE": KernelSpec(
        f"{_F32} bool", 4, max_rank=4, constant_inputs=(1, 2, 3), int32_inputs=(1, 2, 3)
    ),
    "SVDF": KernelSpec(_F8, 3, min_rank=2, max_rank=2, needs_scale=True),
    "TRANSPOSE": KernelSpec(_F16, 2, max_rank=5, constant_inputs=(1,), int32_inputs=(1,)),
    "TRANSPOSE_CONV": KernelSpec(_F16, 3, typed_input=2, min_rank=4, max_rank=4, needs_scale=True),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": KernelSpec(_F16, min_rank=3, max_rank=3, needs_scale=True),
    "UNPACK": KernelSpec(_F32, max_rank=_UNLIMITED_RANK),
    "ZEROS_LIKE": KernelSpec(f"{_F8} int32 int64"),
}
KERNELS = {name: kernel for names, kernel in _FAMILIES.items() for name in names.split()}

# For the ops that convert: the output types that each input type allows. The rest keep the type.
_CONVERSIONS = {
    "QUANTIZE": {
        "float32": "int8 int16",
        "int8": "int8 uint8 int16 int32",
        "int16": "int8 int16 int32",
        "int32": "int8 int16",
        "uint8": "int8",
    },
    "DEQUANTIZE": dict.fromkeys(KERNELS["DEQUANTIZE"].types.split(), _F),
    "CAST": dict.fromkeys(KERNELS["CAST"].types.split(), KERNELS["CAST"].types),
    "ARG_MAX": dict.fromkeys(_F8.split(), "int32"),
    "ARG_MIN": dict.fromkeys(_F8.split(), "int32"),
    "SOFTMAX": {"int8": "int8 int16"},
    "EMBEDDING_LOOKUP": {"int8": _F8},
} | {
    name: dict.fromkeys(KERNELS[name].types.split(), "bool")
    for name in ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
}
# The fused activations that the kernels apply, and the largest finite limit of each.
_CLAMPING_ACTIVATIONS = {"NONE": 0, "RELU": 0, "RELU6": 6, "RELU_N1_TO_1": 1}
_PER_CHANNEL_OPS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_TYPE_REMEDIES = {
    "uint8": "quantize() turns it into int8, with no samples.",
    "float16": "Convert the model without float16 quantization.",
}


def find_unmet_requirement(op: Op) -> Finding | None:
    """Return the first reason why no build of tflite-micro has a kernel for the builtin `op`."""
    kernel = KERNELS.get(op.type)
    if kernel is None:
        return refuse("tflite-micro has no such op")
    has_outputs = op.outputs or op.type in ("ASSIGN_VARIABLE", "CALL_ONCE")
    if not (has_outputs and all((op.inputs + [None] * kernel.input_count)[: kernel.input_count])):
        return refuse("it lacks an input or an output that the kernel needs")
    return next(_check_operands(op, kernel), None) if kernel.input_count else None


def _check_operands(op: Op, kernel: KernelSpec) -> Iterator[Finding]:
    source, tensors = get_input(op, kernel.typed_input), (*op.operands, *op.outputs)
    if kernel.types and source.type_name not in kernel.types.split():
        remedy = _TYPE_REMEDIES.get(source.type_name, REPLACE_OP)
        yield refuse(f"tflite-micro has no kernel for {source.type_name}", remedy)
    if op.type == "SHAPE" or (kernel.types and op.type != "IF"):
        conversions = _CONVERSIONS.get(op.type, {}).get(source.type_name, source.type_name)
        if (result := op.outputs[0].type_name) not in (
            "int32" if op.type == "SHAPE" else conversions
        ).split():
            yield refuse(f"tflite-micro has no kernel from {source.type_name} to {result}")
    if len(source.shape) < kernel.min_rank:
        yield refuse(f"the kernel needs at least {kernel.min_rank} dimensions")
    if any(len(tensor.shape) > kernel.max_rank for tensor in tensors):
        make_finding = abort if kernel.max_rank == _MAX_SHAPE_RANK else refuse
        yield make_finding(f"the kernel takes at most {kernel.max_rank} dimensions")
    for position in kernel.constant_inputs:
        if not get_input(op, position).is_constant:
            remedy = "Export the model with fixed input shapes, so that the converter folds it."
            yield refuse(f"input {position} is not a constant", remedy)
    for position in kernel.int32_inputs:
        if (type_name := get_input(op, position).type_name) != "int32":
            yield refuse(f"input {position} is {type_name}", "Export the model with int32 there.")
    if any(map(_is_sparse, op.operands)):
        yield miscompute("the kernel reads a sparse constant as dense", "Export dense weights.")
    if any(isinstance(tensor.quantization, BlockQuantization) for tensor in op.operands):
        yield refuse("tflite-micro has no block-wise quantization", REQUANTIZE)
    if any(tensor.shape_known and not tensor.size for tensor in tensors if tensor.data is None):
        yield Finding("unknown", "it has an empty tensor, which gets no memory in the arena")
    if kernel.needs_scale:
        # Weights may have a scale per channel even if an op, such as TFLM_DECODE, writes them.
        weights = op.inputs[1] if op.type in _PER_CHANNEL_OPS else None
        activations = (
            t for t in tensors if not (t.is_constant or (t is weights and t.quantization))
        )
        yield from _check_scales([source, *activations])
    is_recurrent = op.type in ("SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM")
    if not is_recurrent and get_activation(op) not in _CLAMPING_ACTIVATIONS:
        cause = f"the kernel ignores the fused activation {get_activation(op)}"
        yield miscompute(cause, "Export the activation as an op of its own.")
    limit = _CLAMPING_ACTIVATIONS.get(get_activation(op), 0)
    if any(is_narrow_integer(t) and limit >= 2**31 * get_scale(t) for t in op.outputs):
        yield refuse("its activation's limit is more than 2**31 output steps", REQUANTIZE)


def _check_scales(tensors: list[Tensor]) -> Iterator[Finding]:
    for tensor in tensors:
        if is_narrow_integer(tensor) and not tensor.quantization:
            yield miscompute(f"an {tensor.type_name} tensor has no scale", REQUANTIZE)
        if tensor.dtype.itemsize <= 2 and tensor.quantization and tensor.quantization.per_channel:
            yield miscompute("the kernel applies the first channel's scale to all", REQUANTIZE)


def _is_sparse(tensor: Tensor) -> bool:
    encoding = get_tensor_data(tensor).encoded_constant
    return bool(encoding and encoding.sparsity)
