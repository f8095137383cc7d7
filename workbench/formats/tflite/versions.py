"""The version that an op must declare, so that a runtime that is too old rejects the file."""

from workbench.graph import Op

# The version in which each op gained int8, and int16.
_VERSIONS_BY_DTYPE = {
    "ABS": (2, 3),
    "ADD": (2, 3),
    "ARG_MAX": (2, 2),
    "ARG_MIN": (2, 2),
    "AVERAGE_POOL_2D": (2, 3),
    "BATCH_MATMUL": (2, 3),
    "BATCH_TO_SPACE_ND": (2, 4),
    "BROADCAST_TO": (3, 3),
    "CONCATENATION": (2, 3),
    "CONV_2D": (3, 4),
    "DEPTHWISE_CONV_2D": (3, 5),
    "DEPTH_TO_SPACE": (2, 2),
    "DEQUANTIZE": (2, 3),
    "EQUAL": (2, 2),
    "EXP": (2, 2),
    "FILL": (3, 3),
    "FULLY_CONNECTED": (4, 7),
    "GATHER": (2, 4),
    "GATHER_ND": (1, 3),
    "GELU": (2, 2),
    "GREATER": (2, 2),
    "GREATER_EQUAL": (2, 3),
    "L2_NORMALIZATION": (2, 2),
    "LEAKY_RELU": (2, 2),
    "LESS": (2, 3),
    "LESS_EQUAL": (2, 2),
    "LOG": (2, 2),
    "LOGISTIC": (2, 3),
    "LOG_SOFTMAX": (2, 2),
    "MAXIMUM": (2, 4),
    "MAX_POOL_2D": (2, 3),
    "MEAN": (2, 3),
    "MINIMUM": (2, 4),
    "MIRROR_PAD": (2, 3),
    "MUL": (2, 4),
    "NOT_EQUAL": (2, 2),
    "PACK": (2, 3),
    "PAD": (2, 3),
    "PADV2": (2, 3),
    "REDUCE_MAX": (2, 3),
    "REDUCE_MIN": (2, 3),
    "REDUCE_PROD": (2, 2),
    "RELU": (2, 3),
    "RELU6": (2, 3),
    "RESIZE_BILINEAR": (2, 4),
    "RESIZE_NEAREST_NEIGHBOR": (2, 4),
    "REVERSE_V2": (3, 1),
    "RSQRT": (2, 3),
    "SELECT": (2, 2),
    "SLICE": (2, 4),
    "SOFTMAX": (2, 3),
    "SPACE_TO_BATCH_ND": (2, 4),
    "SPACE_TO_DEPTH": (2, 2),
    "SPLIT": (2, 4),
    "SPLIT_V": (2, 1),
    "SQUARED_DIFFERENCE": (2, 2),
    "STRIDED_SLICE": (2, 5),
    "SUB": (2, 5),
    "SUM": (2, 2),
    "SVDF": (3, 3),
    "TANH": (2, 3),
    "TOPK_V2": (2, 3),
    "TRANSPOSE": (2, 5),
    "TRANSPOSE_CONV": (2, 3),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (1, 5),
    "UNPACK": (2, 4),
}
# The version in which each op gained an attribute, by the value that older versions assume.
_VERSIONS_BY_ATTRIBUTE: dict[str, list[tuple[str, object, int]]] = {
    "BATCH_MATMUL": [("asymmetric_quantize_inputs", False, 4)],
    "DEPTHWISE_CONV_2D": [("dilation_h_factor", 1, 2), ("dilation_w_factor", 1, 2)],
    "FULLY_CONNECTED": [("keep_num_dims", False, 5), ("asymmetric_quantize_inputs", False, 9)],
    "GATHER": [("batch_dims", 0, 5)],
    "LSTM": [("kernel_type", "FULL", 2)],
    "RESIZE_BILINEAR": [("half_pixel_centers", False, 3)],
    "RESIZE_NEAREST_NEIGHBOR": [("half_pixel_centers", False, 3), ("align_corners", False, 3)],
    "STRIDED_SLICE": [("ellipsis_mask", 0, 6), ("new_axis_mask", 0, 6), ("offset", False, 8)],
    "TRANSPOSE_CONV": [("fused_activation_function", "NONE", 4)],
}
# The version in which each op gained hybrid (float input, integer weights) and int4 weights.
_VERSIONS_BY_WEIGHTS = {"CONV_2D": (5, 7), "DEPTHWISE_CONV_2D": (6, 7), "FULLY_CONNECTED": (3, 10)}
# The version in which each op gained a packed type, for any of its tensors.
_VERSIONS_BY_PACKED_TYPE = {
    "int4": {
        "BATCH_MATMUL": 5, "CONCATENATION": 5, "DEQUANTIZE": 6, "EMBEDDING_LOOKUP": 4, "GATHER": 7,
        "QUANTIZE": 4, "SLICE": 7, "TRANSPOSE": 7,
    },
    "uint4": {"BATCH_MATMUL": 5, "DEQUANTIZE": 8, "QUANTIZE": 5},
    "int2": {"BATCH_MATMUL": 5, "DEQUANTIZE": 7, "EMBEDDING_LOOKUP": 5, "FULLY_CONNECTED": 14},
}  # fmt: skip
_DATA_INPUT_INDICES = {"SPLIT": 1, "TRANSPOSE_CONV": 2, "SELECT": 1, "FILL": 1}


def compute_op_version(op: Op) -> int:
    if op.is_custom or not op.operands:
        return 1
    inputs = [*op.inputs, None, None, None, None]
    data, weights = inputs[_DATA_INPUT_INDICES.get(op.type, 0)] or op.operands[0], inputs[1]
    versions = [2 if op.type == "BROADCAST_TO" else 1]  # its version 1 was withdrawn
    if data.dtype in ("int8", "int16"):
        versions.append(_VERSIONS_BY_DTYPE.get(op.type, (1, 1))[data.dtype == "int16"])
    for name, default, version in _VERSIONS_BY_ATTRIBUTE.get(op.type, []):
        versions.append(version if op.attributes.get(name, default) != default else 1)
    if op.type in _VERSIONS_BY_WEIGHTS and weights:
        hybrid_version, int4_version = _VERSIONS_BY_WEIGHTS[op.type]
        versions.append(hybrid_version if data.dtype.kind == "f" and weights.quantization else 1)
        versions.append(int4_version if weights.bits else 1)
    for tensor in (*op.operands, *op.outputs):
        if tensor.bits:
            versions.append(_VERSIONS_BY_PACKED_TYPE.get(tensor.type_name, {}).get(op.type, 1))
    if op.type == "CONV_2D" and weights and data.shape[3:] != weights.shape[3:]:  # in groups
        versions.append(6)
    if op.type == "FULLY_CONNECTED" and not inputs[2]:
        versions.append(6)
    if op.type == "TRANSPOSE_CONV" and inputs[3]:
        versions.append(3)
    if op.type == "DEQUANTIZE" and data.dtype == "float16":
        versions.append(3)
    return max(versions)
