"""The constraints that TFLite's quantization specification and kernels put on each op."""

from collections.abc import Set
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from workbench.graph import Graph, Op, Quantization, Tensor
from workbench.transforms.quantize.calibration import Range, Ranges


class QuantizationRule(Enum):
    WEIGHTED = "symmetric per-channel int8 weights, and an int32 or int64 bias"
    RESCALES = "inputs and outputs have independent scales"
    FIXED = "the specification sets the output's scale"
    KEEPS = "outputs take the scale of the single data input"
    JOINS = "inputs take the scale of the output"


class WeightedOpLayout(NamedTuple):
    """The positions of an op's data and bias, and the axis of its weights' output channels."""

    data: int
    bias: int
    axis: int


WEIGHTED_OPS = {
    "CONV_2D": WeightedOpLayout(data=0, bias=2, axis=0),
    "DEPTHWISE_CONV_2D": WeightedOpLayout(data=0, bias=2, axis=3),
    "FULLY_CONNECTED": WeightedOpLayout(data=0, bias=2, axis=0),
    "TRANSPOSE_CONV": WeightedOpLayout(data=2, bias=3, axis=0),
}
_OP_TYPES_BY_RULE = {
    QuantizationRule.WEIGHTED: " ".join(WEIGHTED_OPS),
    QuantizationRule.FIXED: "L2_NORMALIZATION LOGISTIC LOG_SOFTMAX SOFTMAX TANH",
    QuantizationRule.RESCALES: """ABS ADD BATCH_MATMUL ELU HARD_SWISH LEAKY_RELU MEAN MUL PRELU
        RSQRT SQUARED_DIFFERENCE SUB SUM""",
    QuantizationRule.KEEPS: """ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO
        DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND MAX_POOL_2D MIRROR_PAD PAD REDUCE_MAX REDUCE_MIN
        RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SHAPE SLICE SPACE_TO_BATCH_ND
        SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK""",
    # tflite-micro's RELU6 does not requantize, whatever its output's scale.
    QuantizationRule.JOINS: "CONCATENATION MAXIMUM MINIMUM PACK PADV2 RELU RELU6",
}
_RULES = {name: rule for rule, names in _OP_TYPES_BY_RULE.items() for name in names.split()}
# tflite-micro has no int16 kernel for these.
_INT8_ONLY_OPS = {
    "ARG_MAX", "ARG_MIN", "BATCH_TO_SPACE_ND", "DEPTH_TO_SPACE", "ELU", "GATHER", "GATHER_ND",
    "HARD_SWISH", "L2_NORMALIZATION", "LOG_SOFTMAX", "MIRROR_PAD", "PRELU", "REDUCE_MAX",
    "REDUCE_MIN", "RESIZE_BILINEAR", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH",
}  # fmt: skip
# `decompose_ops` replaces these, as a runtime lacks their kernel or computes it incorrectly.
DECOMPOSED_FORMS = {
    ("HARD_SWISH", "int16"), ("SQUARED_DIFFERENCE", "int16"), ("SPACE_TO_BATCH_ND", "int8"),
}  # fmt: skip
AVERAGING_OPS = {"AVERAGE_POOL_2D", "RESIZE_BILINEAR"}


def is_float(op: Op) -> bool:
    return any(tensor.dtype == np.float32 for tensor in (*op.operands, *op.outputs))


def get_rule(op: Op) -> QuantizationRule | None:
    """Return the rule for the type of `op`, whether or not this op can be quantized."""
    return _RULES.get(op.type)


def select_rule(op: Op, dtype: np.dtype) -> QuantizationRule | None:
    """Return how `op` is quantized to `dtype`, or None if it has no float data or no such form."""
    if op.is_custom or not is_float(op) or (dtype == np.int16 and op.type in _INT8_ONLY_OPS):
        return None
    if op.type in WEIGHTED_OPS:
        bias = op.inputs[WEIGHTED_OPS[op.type].bias :][:1]
        if not all(tensor.is_constant for tensor in (op.inputs[1], *bias) if tensor):
            return None
    return None if any(tensor.is_variable for tensor in op.operands) else _RULES.get(op.type)


def has_quantized_form(op: Op, dtype: np.dtype) -> bool:
    """Return whether `op` can be quantized to `dtype`, as it is or decomposed."""
    is_decomposed = (op.type, dtype.name) in DECOMPOSED_FORMS
    return select_rule(op, np.dtype(np.int8) if is_decomposed else dtype) is not None


def compute_qparams(bounds: Range, dtype: np.dtype) -> Quantization:
    """Return qparams for `bounds`: asymmetric with an exact zero for int8, symmetric for int16."""
    low, high = min(bounds[0], 0.0), max(bounds[1], 0.0)
    if high - low < 1e-30:  # only zero was observed, which any scale represents
        low, high = -1.0, 1.0
    scale = float(compute_scale((low, high), dtype))
    return Quantization.create(scale, 0 if dtype == np.int16 else round(-128 - low / scale))


def compute_scale(bounds: tuple[Any, Any], dtype: np.dtype) -> Any:
    """Return the size of one LSB, for `bounds` that include zero. They may be arrays."""
    low, high = bounds
    return np.maximum(-low, high) / 32767 if dtype == np.int16 else (high - low) / 255


def commutes_with_clipping(op: Op) -> bool:
    """Return whether clipping the inputs of `op` is equivalent to clipping its output."""
    moves_data = _RULES.get(op.type) in (QuantizationRule.KEEPS, QuantizationRule.JOINS)
    return moves_data and len(op.outputs) == 1 and op.type not in AVERAGING_OPS


def propagate_shared_ranges(graph: Graph, quantized_ops: Set[Op], ranges: Ranges) -> Ranges:
    """Propagate the output range of a JOINS op to its inputs, which avoids requantizing them.

    A tensor with other consumers keeps its own range, and so its precision.
    """
    consumers, shared, pinned = graph.get_consumers(), dict(ranges), set[Tensor]()
    io_tensors = {*graph.inputs, *graph.outputs}
    for op in reversed(graph.ops):
        if op not in quantized_ops or op.outputs[0] not in shared:
            continue
        rule, result = _RULES[op.type], op.outputs[0]
        if rule is QuantizationRule.JOINS or (commutes_with_clipping(op) and result in pinned):
            for tensor in op.operands:
                if tensor in shared and consumers[tensor] == [op] and tensor not in io_tensors:
                    shared[tensor] = shared[result]
                    pinned.add(tensor)
    return shared
