"""The TOSA flatbuffer schema of version 1.0 and the 1.1 draft, as tables of fields."""

from typing import Any

from flatbuffers.number_types import (
    BoolFlags,
    Int32Flags,
    Uint8Flags,
    Uint32Flags,
    Uint64Flags,
)

from workbench.formats.flatbuffer import Field, Table

IDENTIFIER = b"TOSA"

# Indexed by opcode, which is also the tag of the op's table in the attribute union.
OPS = """
    UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D
    TRANSPOSE_CONV2D CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR
    BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR
    MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE
    RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX
    REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER
    SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE
    VARIABLE_READ CONST_SHAPE MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM
    CONCAT_SHAPE ADD_SHAPE SUB_SHAPE MUL_SHAPE SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE
    LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE MOD_SHAPE DIV_CEIL_SHAPE DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE
    CONV2D_BLOCK_SCALED MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE RESHAPE_BLOCK_SCALED
    ROW_GATHER_BLOCK_SCALED ROW_GATHER MATMUL_T ARGMIN
""".split()  # noqa: SIM905

TYPES = """
    UNKNOWN BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16 BF16 SHAPE FP8E4M3 FP8E5M2 FP6E2M3 FP6E3M2
    FP4E2M1 FP8UE8M0 INT64 MXINT8
""".split()  # noqa: SIM905

ENUMERATIONS = {
    "acc_type": TYPES,
    "mode": ["UNKNOWN", "NEAREST", "BILINEAR"],
    "nan_mode": ["UNKNOWN", "PROPAGATE", "IGNORE"],
    "rounding_mode": ["UNKNOWN", "SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"],
}

_BOOL = ("scalar", BoolFlags, False)
_INT = ("scalar", Int32Flags, 0)
_UINT = ("scalar", Uint32Flags, 0)
_ULONG = ("scalar", Uint64Flags, 0)
_INTS = ("vector", Int32Flags)
_BYTES = ("vector", Uint8Flags)
_STRING = ("string", None, "")
_NAMES = ("strings", None, ())


def _define_table(title: str, /, **fields: tuple[Any, ...]) -> Table:
    return Table(
        title, [Field(name, slot, *kind) for slot, (name, kind) in enumerate(fields.items())]
    )


def _define_table_field(table: Table) -> tuple[Any, ...]:
    return ("table", None, None, table)


def _define_vector_field(table: Table) -> tuple[Any, ...]:
    return ("tables", None, (), table)


_WINDOW = {"kernel": _INTS, "stride": _INTS, "pad": _INTS}
_ACCUMULATOR = {"local_bound": _BOOL, "acc_type": _UINT}
_CONVOLUTION = {"pad": _INTS, "stride": _INTS, "dilation": _INTS, **_ACCUMULATOR}
_AXIS = {"axis": _INT}
_NAN = {"nan_mode": _UINT}
_AXIS_AND_NAN = _AXIS | _NAN
_ATTRIBUTE_FIELDS: dict[str, dict[str, tuple[Any, ...]]] = {
    **dict.fromkeys(["ARGMAX", "ARGMIN", "REDUCE_MAX", "REDUCE_MIN"], _AXIS_AND_NAN),
    **dict.fromkeys(["CONV2D", "CONV3D", "DEPTHWISE_CONV2D"], _CONVOLUTION),
    **dict.fromkeys(["MAXIMUM", "MINIMUM"], _NAN),
    **dict.fromkeys(["REDUCE_ALL", "REDUCE_ANY", "REDUCE_PRODUCT", "REDUCE_SUM"], _AXIS),
    **dict.fromkeys(["CONCAT", "REVERSE", "DIM"], _AXIS),
    "AVG_POOL2D": {**_WINDOW, "acc_type": _UINT},
    "MAX_POOL2D": {**_WINDOW, **_NAN},
    "FFT2D": {"inverse": _BOOL, "local_bound": _BOOL},
    "RFFT2D": {"local_bound": _BOOL},
    "TRANSPOSE_CONV2D": {"out_pad": _INTS, "stride": _INTS, **_ACCUMULATOR},
    "CLAMP": {"min_val": _BYTES, "max_val": _BYTES, **_NAN},
    "ARITHMETIC_RIGHT_SHIFT": {"round": _BOOL},
    "TRANSPOSE": {"perms": _INTS},
    "RESIZE": {"mode": _UINT},
    "CAST": {"input_unsigned": _BOOL},
    "RESCALE": {
        "scale32": _BOOL,
        "rounding_mode": _UINT,
        "per_channel": _BOOL,
        "input_unsigned": _BOOL,
        "output_unsigned": _BOOL,
    },
    "CUSTOM": {"operator_name": _STRING, "domain_name": _STRING, "implementation_attrs": _BYTES},
    "COND_IF": {"then_graph": _STRING, "else_graph": _STRING},
    "WHILE_LOOP": {"cond_graph": _STRING, "body_graph": _STRING},
}
ATTRIBUTES = {
    code: _define_table(name, **_ATTRIBUTE_FIELDS.get(name, {}))
    for code, name in enumerate(OPS)
    if code
}

_VERSION_PART = ("scalar", Int32Flags, -1)
_VERSION = _define_table(
    "Version",
    major=_VERSION_PART,
    minor=_VERSION_PART,
    patch=_VERSION_PART,
    draft=("scalar", BoolFlags, True),
)
_TENSOR = _define_table(
    "TosaTensor",
    name=_STRING,
    shape=_INTS,
    type=_UINT,
    data=_BYTES,
    variable=_BOOL,
    is_unranked=_BOOL,
    variable_name=_STRING,
    offset=_ULONG,
    size=_ULONG,
    scale_type=_UINT,
)
_SHAPE = _define_table("TosaShape", name=_STRING, rank=_UINT, data=_BYTES)
_OPERATOR = _define_table(
    "TosaOperator",
    op=_UINT,
    attribute_type=("scalar", Uint8Flags, 0),
    attribute=("union", None, None, None, ATTRIBUTES.get),
    inputs=_NAMES,
    outputs=_NAMES,
)
_BLOCK = _define_table(
    "TosaBasicBlock",
    name=_STRING,
    operators=_define_vector_field(_OPERATOR),
    tensors=_define_vector_field(_TENSOR),
    inputs=_NAMES,
    outputs=_NAMES,
    shapes=_define_vector_field(_SHAPE),
)
_REGION = _define_table("TosaRegion", name=_STRING, blocks=_define_vector_field(_BLOCK))

# Only the version field, which has the same slot in every release.
HEADER = _define_table("TosaGraph", version=_define_table_field(_VERSION))
GRAPH = _define_table(
    "TosaGraph", version=_define_table_field(_VERSION), regions=_define_vector_field(_REGION)
)


def get_enum_name(names: list[str], code: int) -> str:
    return names[code] if code < len(names) else f"UNKNOWN_{code}"
