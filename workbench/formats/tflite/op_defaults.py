"""Defaults for building an op: attributes, optional inputs, output types and quantization."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.dtypes import BOOL, FLOAT32, INT16, INT32, UINT8, get_dtype_range
from workbench.errors import InputError
from workbench.formats.tflite import schema
from workbench.formats.tflite.lowerings.operands import is_quantized
from workbench.formats.tflite.storage import ELEMENT_TYPES_BY_NAME, get_element_type
from workbench.graph import Op, Quantization, Tensor

_SHORTHAND_ATTRIBUTES = {
    "stride": ("stride_h", "stride_w"),
    "dilation": ("dilation_h_factor", "dilation_w_factor"),
    "filter": ("filter_height", "filter_width"),
}
# Attributes that default to 1, because the schema's default of 0 is unusable.
_DEFAULT_ONE_ATTRIBUTES = ("stride_d", "stride_h", "stride_w", "beta", "rank")
# The index of the input whose dtype the output has, where it is not 0.
_DATA_INPUT_INDICES = {
    **dict.fromkeys(["SPLIT", "SELECT", "SELECT_V2", "FILL", "EMBEDDING_LOOKUP", "SCATTER_ND"], 1),
    **dict.fromkeys(["TRANSPOSE_CONV", "ONE_HOT", "SPARSE_TO_DENSE", "HASHTABLE_LOOKUP"], 2),
    "CONV_3D_TRANSPOSE": 2,
}
_OUTPUT_DTYPES = {
    BOOL: "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL",
    INT32: "ARG_MAX ARG_MIN SHAPE RANK LSH_PROJECTION BUCKETIZE VAR_HANDLE MULTINOMIAL",
    FLOAT32: "DEQUANTIZE RANDOM_UNIFORM RANDOM_STANDARD_NORMAL",
    np.dtype("int64"): "WHERE",
}
SECOND_OUTPUT_DTYPES = {"TOPK_V2": INT32, "UNIQUE": INT32, "HASHTABLE_LOOKUP": UINT8}
# Ops whose quantized output has a new range, so that the caller must give its scale.
_EXPLICIT_SCALE_OPS = """ADD ADD_N SUB MUL DIV SQUARED_DIFFERENCE CONV_2D DEPTHWISE_CONV_2D
TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL SUM CUMSUM EXP LOG RSQRT SQRT SQUARE SVDF QUANTIZE"""
_ARITHMETIC_OPS = f"""ADD SUB MUL DIV POW FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM SQUARED_DIFFERENCE
PRELU {_OUTPUT_DTYPES[BOOL]}"""
# Ops whose kernels move or compare quantized values, and never requantize them.
_SCALE_PRESERVING_OPS = """AVERAGE_POOL_2D MAX_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
MAXIMUM MINIMUM CONCATENATION PACK UNPACK SPLIT SPLIT_V PAD PADV2 MIRROR_PAD SLICE STRIDED_SLICE
SELECT SELECT_V2 RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE TILE BROADCAST_TO REVERSE_V2 GATHER GATHER_ND
SPACE_TO_DEPTH DEPTH_TO_SPACE SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND DYNAMIC_UPDATE_SLICE"""
_WEIGHTED_OPS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
# The index of a bias that a runtime requires, and the channel axis of the weights.
_REQUIRED_BIASES = {"CONV_2D": (2, 0), "DEPTHWISE_CONV_2D": (2, 3), "SVDF": (3, 0)}
_INPUT_COUNTS = {
    "LSTM": 24,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 24,
    "BIDIRECTIONAL_SEQUENCE_LSTM": 48,
    "BIDIRECTIONAL_SEQUENCE_RNN": 12,
}
_NO_TRAILING_NONE = ("RESHAPE", "PAD", "PADV2", "LSH_PROJECTION")
# The input gate's two weights, and the forget and output gates' peephole weights.
_INPUT_PAIRS = {
    "LSTM": [(1, 5), (10, 11)],
    "UNIDIRECTIONAL_SEQUENCE_LSTM": [(1, 5), (10, 11)],
    "BIDIRECTIONAL_SEQUENCE_LSTM": [(1, 5), (10, 11), (18, 22), (27, 28)],
}


def get_data_input(op: Op) -> Tensor | None:
    index = _DATA_INPUT_INDICES.get(op.type, 0)
    return op.inputs[index] if index < len(op.inputs) else None


def add_literal(
    op: Op, index: int, values: Any, template: Tensor | None, add_constant: Callable[..., Tensor]
) -> Tensor:
    """Add `values`, the input at `index` of `op`, as a constant.

    Python numbers that are arithmetic operands take the dtype of `template`, and are quantized if
    it is. Other values, such as indices and NumPy arrays, keep their own dtype.
    """
    is_real = op.type in _ARITHMETIC_OPS.split() or (op.type, index) == ("PADV2", 2)
    if template is None or not is_real or isinstance(values, np.ndarray | np.generic):
        return add_constant(values)
    if template.quantization is None:
        return add_constant(values, template.dtype)
    scale, zero_point = template.quantization.scale, template.quantization.zero_point
    real_values = np.asarray(values, np.float64)
    if op.type not in ("PADV2", "MAXIMUM", "MINIMUM"):  # those require equal quantization
        zero_point = 128 * (template.dtype == UINT8)
        max_magnitude = get_dtype_range(template.dtype)[1] - zero_point
        scale = np.abs(real_values).max(initial=0) / max_magnitude or 1
    return add_constant(real_values, template.dtype, scale=scale, zero_point=zero_point)


def complete_attributes(op: Op, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `overrides` and the defaults of all other attributes, as the reader would."""
    table = schema.get_options_table(op.type)
    defaults = table.defaults if table else {}
    attributes = {
        name: 1 if name in _DEFAULT_ONE_ATTRIBUTES else schema.decode_option_value(name, value)
        for name, value in defaults.items()
        if value is not None and not name.endswith(schema.SUBGRAPH_SUFFIX)
    }
    implied = {"values_count": len(op.inputs), "pot_scale_int16": False}
    data, weights = [*op.inputs, None, None][:2]
    if op.type == "DEPTHWISE_CONV_2D" and data and weights and data.shape and weights.shape:
        implied["depth_multiplier"] = weights.shape[-1] // max(data.shape[-1], 1)
    if op.type == "SPLIT_V" and weights:
        implied["num_splits"] = weights.size
    axis = overrides.get("axis", 0)
    if op.type == "UNPACK" and data and axis in range(-len(data.shape), len(data.shape)):
        implied["num"] = data.shape[axis]
    attributes |= {name: value for name, value in implied.items() if name in attributes}
    for name, value in overrides.items():
        if name in _SHORTHAND_ATTRIBUTES and np.shape(value) in ((), (2,)):
            attributes.update(
                zip(_SHORTHAND_ATTRIBUTES[name], np.broadcast_to(value, 2).tolist(), strict=True)
            )
        else:
            name = "fused_activation_function" if name == "activation" else name
            is_enumeration = name in schema.OPTION_ENUMERATIONS and isinstance(value, str)
            attributes[name] = value.upper() if is_enumeration else value
    return attributes


def infer_output_dtypes(op: Op, dtype: Any) -> list[Any]:
    """Return a dtype or a type name, such as "int4", per output. `dtype` overrides the first."""
    if op.type in ("ASSIGN_VARIABLE", "CALL_ONCE"):
        return []
    data = get_data_input(op)
    if dtype is None and data and data.bits and op.type in _SCALE_PRESERVING_OPS.split():
        dtype = get_element_type(data).name
    if dtype is None:
        fixed_dtypes = (
            output_dtype
            for output_dtype, names in _OUTPUT_DTYPES.items()
            if op.type in names.split()
        )
        dtype = next(
            fixed_dtypes, data.dtype if data and op.type not in ("CAST", "QUANTIZE") else None
        )
    if dtype is None:
        raise InputError("the output type cannot be inferred. Pass dtype=.")
    if op.type in SECOND_OUTPUT_DTYPES:
        return [dtype, SECOND_OUTPUT_DTYPES[op.type]]
    if op.type.startswith("BIDIRECTIONAL"):
        return [dtype] * (1 if op.attributes["merge_outputs"] else 2)
    count = op.attributes.get("num_splits", op.attributes.get("num", 1))
    if not (isinstance(count, int) and 1 <= count <= 1 << 16):
        raise InputError(f"the output count must be an integer from 1 to 65,536, got {count}.")
    return [dtype] * count


def infer_output_quantization(op: Op, dtype: np.dtype) -> Quantization | None:
    """Return the output quantization that the op's kernels require, or else the input's."""
    data = get_data_input(op)
    is_quantized = data and data.quantization and dtype.kind in "iu" and dtype.itemsize <= 2
    if op.type != "QUANTIZE" and (not is_quantized or op.type in ("CAST", "BITCAST")):
        return None
    if op.type in _EXPLICIT_SCALE_OPS.split():
        raise InputError("the output quantization cannot be inferred. Pass scale= and zero_point=.")
    assert data
    low, high = get_dtype_range(dtype)
    if op.type == "NEG" and data.quantization and low:
        return Quantization.create(
            data.quantization.scale, min(-data.quantization.zero_point, high)
        )
    if op.type in ("SOFTMAX", "LOGISTIC", "TANH") and data.dtype == INT16:
        return Quantization.create(2**-15)
    return {
        "SOFTMAX": Quantization.create(1 / (high - low + 1), low),
        "LOGISTIC": Quantization.create(1 / (high - low + 1), low),
        "TANH": Quantization.create(1 / 128, low + 128),
        "L2_NORMALIZATION": Quantization.create(1 / 128, low + 128),
        "LOG_SOFTMAX": Quantization.create(1 / 16, high),
    }.get(op.type, data.quantization)


def check_equal_quantization(op: Op) -> None:
    """Reject differing scales that a runtime would reject, or silently treat as equal."""
    tensors = [tensor for tensor in (*op.operands, *op.outputs) if is_quantized(tensor)]
    if op.type not in _SCALE_PRESERVING_OPS.split() or not tensors:
        return
    first = tensors[0]
    other = next((t for t in tensors if t.quantization != first.quantization), None)
    if other and (op.type, first.dtype) != ("CONCATENATION", UINT8):
        raise InputError(
            f"the op cannot rescale, but {first.name} is {first.quantization} and {other.name} is "
            f"{other.quantization}. Change one with quantize() first."
        )


def set_type_attributes(op: Op, overrides: dict[str, Any]) -> None:
    """Set the attributes that repeat a tensor's type, except those in `overrides`."""
    tensors = {"output_type": op.outputs, "out_type": op.outputs, "out_data_type": op.outputs}
    for name, side in {**tensors, "in_data_type": op.operands}.items():
        if name in op.attributes and name not in overrides and side:
            op.attributes[name] = get_element_type(side[0]).name


def get_output_type_attribute(overrides: dict[str, Any]) -> str | None:
    """Return the output's type name, if an attribute in `overrides` gives it."""
    names = (
        str(overrides.get(name)).upper() for name in ("output_type", "out_type", "out_data_type")
    )
    return next((name for name in names if name in ELEMENT_TYPES_BY_NAME), None)


def complete_inputs(op: Op, add_constant: Callable[[np.ndarray], Tensor]) -> None:
    """Write the omitted inputs of `op` in the form that LiteRT and tflite-micro accept."""
    if (count := _INPUT_COUNTS.get(op.type)) and op.attributes.get("kernel_type") != "BASIC":
        op.inputs += [None] * (count - len(op.inputs))
    while op.type in _NO_TRAILING_NONE and op.inputs and op.inputs[-1] is None:
        op.inputs.pop()
    if op.type not in _REQUIRED_BIASES:
        return
    bias_index, channel_axis = _REQUIRED_BIASES[op.type]
    data, weights = [*op.inputs, None, None][:2]
    if (
        data
        and weights
        and len(weights.shape) > channel_axis
        and not any(op.inputs[bias_index:][:1])
    ):
        is_wide = data.dtype == INT16 and op.attributes.get("quantized_bias_type") != "INT32"
        dtype = data.dtype if data.dtype.kind == "f" else np.dtype(np.int64) if is_wide else INT32
        channel_count = weights.shape[channel_axis] // max(op.attributes.get("rank", 1), 1)
        op.inputs[bias_index : bias_index + 1] = [add_constant(np.zeros(channel_count, dtype))]


def check_input_groups(op: Op) -> None:
    """Reject an LSTM that has only one of a pair of optional inputs, as LiteRT does."""
    present = {index for index, tensor in enumerate(op.inputs) if tensor and tensor.size}
    is_full_kernel = op.attributes.get("kernel_type") != "BASIC"
    for first, second in _INPUT_PAIRS.get(op.type, ()) if is_full_kernel else ():
        if (first in present) != (second in present):
            raise InputError(f"inputs {first} and {second} must be both given or both omitted.")


def set_bias_quantization(op: Op) -> None:
    """Give an unquantized integer bias the accumulator's scale, which runtimes require."""
    index = 3 if op.type == "TRANSPOSE_CONV" else 2
    if op.type not in _WEIGHTED_OPS or len(op.inputs) <= index:
        return
    data, weights, bias = get_data_input(op), op.inputs[1], op.inputs[index]
    if data and data.quantization and weights and weights.quantization and bias:
        scales = data.quantization.scale * weights.quantization.scales.astype(np.float64)
        if bias.dtype.kind == "i" and scales.size in (1, bias.size):
            bias.quantization = bias.quantization or Quantization.create(scales)
