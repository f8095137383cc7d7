"""Checks of an op's declared operand lists, operand types and output shapes."""

from collections.abc import Sequence

from workbench.core.graph import Operand
from workbench.errors import UnsupportedError
from workbench.formats.tosa.storage import SUPPORTED_TYPES, get_type_name
from workbench.formats.tosa.verifier import BROADCASTING_OPS, INPUT_TYPES, error_if
from workbench.graph import Op, Tensor
from workbench.graph.tensor import format_shape

CONVOLUTIONS = ("CONV2D", "CONV3D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")

# Operand signatures, with one letter per input and output: t is a tensor, s a shape, and 1 a tensor
# of one element. w is a weight and a an accumulator, which may be int4 and int48; W and A are their
# zero points. * is a tensor of any type.
_SIGNATURES = {
    **{name.upper(): "tt>t" if name in BROADCASTING_OPS else "t>t" for name in INPUT_TYPES},
    **dict.fromkeys(CONVOLUTIONS, "twa1W>a"),
    **dict.fromkeys(["AVG_POOL2D", "NEGATE"], "t11>t"),
    **dict.fromkeys(["GATHER", "TABLE"], "tt>t"),
    **dict.fromkeys(["SCATTER", "SELECT"], "ttt>t"),
    **dict.fromkeys(["RESHAPE", "TILE"], "ts>t"),
    **dict.fromkeys(["IDENTITY", "VARIABLE_READ"], "*>*"),
    "VARIABLE_WRITE": "**>",
    "FFT2D": "tt>tt",
    "RFFT2D": "t>tt",
    "MATMUL": "tt11>a",
    "MUL": "tt1>t",
    "PAD": "ts1>t",
    "RESCALE": "attA1>t",
    "RESIZE": "tsss>a",
    "SLICE": "tss>t",
    "DIM": "t>s",
    "SLICE_SHAPE": "s11>s",
}
_LETTERS_BY_SPECIAL_TYPE = {"INT4": "wW*", "INT48": "aA*", "SHAPE": "s"}

_OUTPUT_SHAPE_RULES = {
    **dict.fromkeys(CONVOLUTIONS, "ConvOutputShapeMismatch"),
    **dict.fromkeys(["AVG_POOL2D", "MAX_POOL2D"], "PoolingOutputShapeMismatch"),
    **dict.fromkeys(["FFT2D", "RFFT2D"], "FFTOutputShapeMismatch"),
    "ARGMAX": "ArgmaxOutputShapeMismatch",
    "CONCAT": "ConcatShapeSumMismatch",
    "PAD": "PadOutputShapeMismatch",
    "RESIZE": "ResizeOutputShapeMismatch",
    "SLICE": "SizeOutputShapeMismatch",
    "TILE": "TileMultiplesOutputShapeMismatch",
    "TRANSPOSE": "TransposePermsOutputShapeMismatch",
}


def _get_signature(op: Op) -> str:
    inputs, outputs = len(op.inputs), len(op.outputs)
    if op.type == "CONCAT":
        return "t" * inputs + ">t"
    if op.type in ("COND_IF", "WHILE_LOOP"):
        return "*" * max(inputs, op.type == "COND_IF") + ">" + "*" * outputs
    return _SIGNATURES.get(op.type) or "s" * (inputs if op.type == "CONCAT_SHAPE" else 2) + ">s"


def check_operands(op: Op) -> None:
    sides = list(
        zip(
            ("Input", "Output"),
            (op.operands, op.outputs),
            _get_signature(op).split(">"),
            strict=True,
        )
    )
    for side, tensors, letters in sides:
        cause = f"the op has {len(tensors)} {side.lower()}s, not {len(letters)}"
        error_if(len(tensors) != len(letters), f"Wrong{side}List", cause)
        for tensor in tensors:
            is_undeclared = get_type_name(tensor) == "UNDECLARED"
            error_if(is_undeclared, f"Wrong{side}List", f"{tensor.name} is not declared")
    for side, tensors, letters in sides:
        for tensor, letter in zip(tensors, letters, strict=True):
            _check_operand(tensor, letter, side)
    if any(tensor.is_variable for tensor in op.outputs):
        raise UnsupportedError("only VARIABLE_WRITE or IDENTITY may write to a variable.")


def _check_operand(tensor: Tensor, letter: str, side: str) -> None:
    type_name = get_type_name(tensor)
    cause = f"the {side.lower()} {tensor.name} cannot be of type {type_name}"
    error_if(type_name == "UNKNOWN", f"Wrong{side}Type", cause)
    if type_name not in SUPPORTED_TYPES:
        raise UnsupportedError(
            f"{tensor.name} is of type {type_name}, whose extension is not supported."
        )
    is_allowed = (
        letter in _LETTERS_BY_SPECIAL_TYPE[type_name]
        if type_name in _LETTERS_BY_SPECIAL_TYPE
        else letter != "s"
    )
    error_if(not is_allowed, f"Wrong{side}Type", cause)
    if letter in "1WA" and tensor.shape != (1,):
        cause = f"{tensor.name} is {format_shape(tensor.shape)}, not a vector of one element"
        error_if(True, "InputRank1WrongRank", cause)


def check_same_type(tensor: Tensor, other: Tensor, side: str = "Input") -> None:
    cause = f"{tensor.name} is {get_type_name(tensor)}, but {other.name} is {get_type_name(other)}"
    error_if(get_type_name(tensor) != get_type_name(other), f"Wrong{side}Type", cause)


def check_results(op: Op, results: Sequence[Operand], check_shapes: bool) -> None:
    """Check `results` against the declared outputs; their shapes only if `check_shapes`."""
    for tensor, result in zip(op.outputs, results, strict=True):
        if result.dtype != tensor.dtype:
            cause = f"the op gives {result.dtype}, but its output says {tensor.type_name}"
            error_if(True, "WrongOutputType", cause)
        if check_shapes and tensor.is_static and result.shape != tensor.shape:
            cause = f"the op gives {format_shape(result.shape)}, but its output says"
            error_if(
                True,
                _get_violated_shape_rule(op, result, tensor),
                f"{cause} {format_shape(tensor.shape)}",
            )


def _get_violated_shape_rule(op: Op, result: Operand, tensor: Tensor) -> str:
    if op.type == "RESHAPE" and result.size != tensor.size:
        return "TensorSizeInputOutputMismatch"
    if result.ndim != len(tensor.shape):
        return "ArgmaxOutputRankMismatch" if op.type == "ARGMAX" else "RankMismatch"
    if op.type.startswith("REDUCE_") and tensor.shape[op.attributes["axis"]] != 1:
        return "ShapeOfAxisNotOne"
    if op.type in ("RESIZE", "FFT2D", "RFFT2D") and result.shape[0] != tensor.shape[0]:
        return "BatchMismatch"
    if op.type == "RESIZE" and result.shape[3] != tensor.shape[3]:
        return "ChannelMismatch"
    return _OUTPUT_SHAPE_RULES.get(op.type, "DimensionMismatch")
