"""One-op TOSA graphs with their expected results, and graphs that fail a REQUIRE."""

import math

import ml_dtypes
import numpy as np

from tests.support.tosa_files import (
    TOSA_TYPE_NAMES,
    TosaConstant,
    make_rescale_operands,
    make_scalar,
    make_single_op_file,
)

NAN, INF = np.nan, np.inf
INT32_MAX, INT32_MIN = 2**31 - 1, -(2**31)


def _make_array_factory(dtype):
    return lambda *values, shape=None: np.array(values, dtype).reshape(shape or np.shape(values))


b1, i1, i2, i4, i8, f2, f4 = map(_make_array_factory, ["?", "i1", "i2", "i4", "i8", "f2", "f4"])
bf = _make_array_factory(ml_dtypes.bfloat16)

VALID = {}  # name → (file, inputs, outputs)
UNPREDICTABLE = {}  # name → (file, inputs, message pattern)


def add_valid_case(name, operands, *outputs, **attributes):
    specs = [(TOSA_TYPE_NAMES[out.dtype.name], out.shape) for out in outputs]
    VALID[name] = (
        *make_single_op_file(name.split()[0], operands, *specs, **attributes),
        list(outputs),
    )


def add_unpredictable_case(name, operands, output, message_pattern, **attributes):
    UNPREDICTABLE[name] = (
        *make_single_op_file(name.split()[0], operands, output, **attributes),
        message_pattern,
    )


X = f4(0.25, 1.5, 3.0)
for name, function in {
    "ABS": abs,
    "CEIL": math.ceil,
    "COS": math.cos,
    "ERF": math.erf,
    "EXP": math.exp,
    "FLOOR": math.floor,
    "LOG": math.log,
    "RECIPROCAL": lambda x: 1 / x,
    "RSQRT": lambda x: x**-0.5,
    "SIGMOID": lambda x: 1 / (1 + math.exp(-x)),
    "SIN": math.sin,
    "TANH": math.tanh,
}.items():
    add_valid_case(name, [X], f4(*map(function, X.tolist())))

A, B = i4([-7, 12]), i4([2], [5])
for name, result in {
    "ADD": A + B,
    "SUB": A - B,
    "INTDIV": i4([-3, 6], [-1, 2]),
    "BITWISE_AND": A & B,
    "BITWISE_OR": A | B,
    "BITWISE_XOR": A ^ B,
    "LOGICAL_LEFT_SHIFT": A << B,
    "LOGICAL_RIGHT_SHIFT": i4([2**30 - 2, 3], [2**27 - 1, 0]),
    "EQUAL": A == B,
    "GREATER": A > B,
    "GREATER_EQUAL": A >= B,
}.items():
    add_valid_case(name, [A, B], result)
add_valid_case("ARITHMETIC_RIGHT_SHIFT", [i1(-7, 6, 5), i1(1, 2, 0)], i1(-3, 2, 5), round=True)
add_valid_case("ADD bf16", [bf(1, 256), bf(0.5, 1)], bf(1.5, 256))
add_valid_case("POW", [f4(4, 0), f4(0.5, 3)], f4(2, 0))
add_valid_case("BITWISE_NOT", [i2(0, -5)], i2(-1, 4))
add_valid_case("CLZ", [i4(0, 1, -1, 2**16)], i4(32, 31, 0, 15))
add_valid_case("MUL int8", [i1(-128, 7), i1(-128, -3), make_scalar(0, "i1")], i4(16384, -21))
add_valid_case("MUL shifted", [i4(2**30, -3), i4(6, 2), make_scalar(2, "i1")], i4(3 * 2**29, -1))
add_valid_case("MUL wraps", [i4(2**30), i4(6), make_scalar(0, "i1")], i4(INT32_MIN))
add_valid_case(
    "NEGATE",
    [i1(-128, 5), make_scalar(3, "i1"), make_scalar(-1, "i1")],
    i1(127, -3),
)

P, Q = b1(0, 0, 1, 1), b1(0, 1, 0, 1)
add_valid_case("LOGICAL_AND", [P, Q], P & Q)
add_valid_case("LOGICAL_OR", [P, Q], P | Q)
add_valid_case("LOGICAL_XOR", [P, Q], P ^ Q)
add_valid_case("LOGICAL_NOT", [P], ~P)
add_valid_case("SELECT", [P, i2(1, 2, 3, 4), i2(9)], i2(9, 9, 3, 4))
add_valid_case("REDUCE_ALL", [P], b1(0), axis=0)
add_valid_case("REDUCE_ANY", [P], b1(1), axis=0)
add_valid_case("REDUCE_SUM", [A], i4([5]), axis=1)
add_valid_case("REDUCE_PRODUCT", [X], f4(1.125), axis=0)

ROWS, PAIR = f4([1, NAN, 3], [NAN, NAN, NAN], [NAN, -INF, -INF]), [f4(NAN, 1, NAN), f4(2, NAN, NAN)]
WINDOW = {"kernel": [1, 3], "stride": [1, 2], "pad": [0, 0, 1, 1]}
for mode, maxima, minima, index, pair, clamped, pooled in [
    ("PROPAGATE", [NAN] * 3, [NAN] * 3, [1, 0, 0], [NAN] * 3, NAN, [NAN] * 5 + [-INF]),
    ("IGNORE", [3, NAN, -INF], [1, NAN, -INF], [2, 0, 1], [2, 1, NAN], -1,
     [1, 3, NAN, NAN, -INF, -INF]),
]:  # fmt: skip
    add_valid_case(f"REDUCE_MAX {mode}", [ROWS], f4(*maxima, shape=(3, 1)), axis=1, nan_mode=mode)
    add_valid_case(f"REDUCE_MIN {mode}", [ROWS], f4(*minima, shape=(3, 1)), axis=1, nan_mode=mode)
    add_valid_case(f"ARGMAX {mode}", [ROWS], i4(*index), axis=1, nan_mode=mode)
    add_valid_case(f"MAXIMUM {mode}", PAIR, f4(*pair), nan_mode=mode)
    add_valid_case(f"MINIMUM {mode}", PAIR, f4(*pair), nan_mode=mode)
    limits = {"min_val": np.float16(-1), "max_val": np.float16(2)}
    add_valid_case(
        f"CLAMP {mode}", [f2(NAN, INF, 0.5)], f2(clamped, 2, 0.5), **limits, nan_mode=mode
    )
    image, result = ROWS.reshape(1, 3, 3, 1), f4(*pooled, shape=(1, 3, 2, 1))
    add_valid_case(f"MAX_POOL2D {mode}", [image], result, **WINDOW, nan_mode=mode)

ROW = (1, 1, -1, 1)
DEFAULT_CONV_ATTRIBUTES = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1]}
ZEROS = [make_scalar(0, "i1"), make_scalar(0, "i1")]
add_valid_case(
    "CONV2D int4",
    [i1(1, 2, 3, 4, shape=ROW), TosaConstant(i1(-7, 7, -1, shape=ROW), "INT4"),
     make_scalar(100, "i4"),
     make_scalar(1, "i1"), TosaConstant(i1(0), "INT4")],
    i4(105, 104, shape=ROW),
    **DEFAULT_CONV_ATTRIBUTES, acc_type="INT32",
)  # fmt: skip
add_valid_case(
    "DEPTHWISE_CONV2D int48",
    [i2(-32768, 5, shape=ROW), TosaConstant(i1(127, 2, shape=(1, 2, 1, 1))),
     make_scalar(-(2**46), "i8"),
     make_scalar(0, "i2"), make_scalar(1, "i1")],
    i8(-32768 * 126 + 5 - 2**46, shape=ROW),
    **DEFAULT_CONV_ATTRIBUTES, acc_type="INT48",
)  # fmt: skip
add_valid_case(
    "CONV3D",
    [f4(1, 2, shape=(1, 2, 1, 1, 1)), TosaConstant(f4(10, 1, shape=(1, 2, 1, 1, 1))),
     *[make_scalar(0, "f4")] * 3],
    f4(1, 12, shape=(1, 2, 1, 1, 1)),
    pad=[1, 0, 0, 0, 0, 0], stride=[1] * 3, dilation=[1] * 3, acc_type="FP32",
)  # fmt: skip
add_valid_case(
    "TRANSPOSE_CONV2D",
    [i1(1, 2, shape=ROW), TosaConstant(i1(1, 10, 100, shape=ROW)), make_scalar(1000, "i4"), *ZEROS],
    i4(1010, 1102, 1020, 1200, 1000, shape=ROW),
    out_pad=[0, 0, -1, 1], stride=[1, 2], acc_type="INT32",
)  # fmt: skip
add_valid_case(
    "MATMUL",
    [i1([[1, 2]]), i1([[3], [4]]), make_scalar(-1, "i1"), make_scalar(1, "i1")],
    i4([[13]]),
)
add_valid_case(
    "MATMUL fp32",
    [f2([[2048, 1]]), f2([[1], [1]]), *[make_scalar(0, "f2")] * 2],
    f4([[2049]]),
)
add_valid_case(
    "AVG_POOL2D",
    [i1(1, 2, 7, shape=ROW), make_scalar(1, "i1"), make_scalar(-10, "i1")],
    i1(-9, -6, shape=ROW),
    **WINDOW, acc_type="INT32",
)  # fmt: skip
SIGNAL, ZERO = f4([[1, 2, 3, 4]]), f4([[0, 0, 0, 0]])
add_valid_case("FFT2D", [SIGNAL, ZERO], f4([[10, -2, -2, -2]]), f4([[0, 2, 0, -2]]))
add_valid_case(
    "FFT2D inverse", [SIGNAL, ZERO], f4([[10, -2, -2, -2]]), f4([[0, -2, 0, 2]]), inverse=True
)
add_valid_case("RFFT2D", [SIGNAL], f4([[10, -2, -2]]), f4([[0, 2, 0]]))

M = i2([1, 2, 3], [4, 5, 6])
add_valid_case("CONCAT", [M, M[:1]], np.concatenate([M, M[:1]]), axis=0)
add_valid_case(
    "PAD",
    [M, [1, 0, 0, 2], make_scalar(-4, "i2")],
    np.pad(M, [(1, 0), (0, 2)], constant_values=-4),
)
add_valid_case("RESHAPE", [M, [3, 2]], M.reshape(3, 2))
add_valid_case("REVERSE", [M], M[:, ::-1], axis=1)
add_valid_case("SLICE", [M, [1, 1], [1, 2]], M[1:, 1:])
add_valid_case("TILE", [M, [2, 1]], np.tile(M, (2, 1)))
add_valid_case("TRANSPOSE", [M], M.T, perms=[1, 0])
add_valid_case("IDENTITY", [M], M)
add_valid_case("GATHER", [M[None], i4([1, 1, 0])], M[None, [1, 1, 0]])
add_valid_case("SCATTER", [M[None], i4([1]), i2([[7, 8, 9]])], i2([[1, 2, 3], [7, 8, 9]]))
UPSAMPLE_OPERANDS = [i1(10, 20, shape=ROW), [1, 1, 2, 1], [0, 0], [0, 0]]
add_valid_case("RESIZE nearest", UPSAMPLE_OPERANDS, i1(10, 20, 20, shape=ROW), mode="NEAREST")
add_valid_case("RESIZE bilinear", UPSAMPLE_OPERANDS, i4(20, 30, 40, shape=ROW), mode="BILINEAR")
add_valid_case(
    "TABLE int8", [i1(-128, 1), TosaConstant(np.arange(127, -129, -1, "i1"))], i1(127, -2)
)
add_valid_case(
    "TABLE int16", [i2(-32768, 64), TosaConstant(np.arange(0, 1026, 2, "i2"))], i4(0, 513 * 128)
)
add_valid_case("CAST", [f4(0.5, 1.5, -300, INF)], i1(0, 2, -128, 127))
add_valid_case("CAST wraps", [i4(257, -129)], i1(1, 127))

SINGLE = {"scale32": True, "rounding_mode": "SINGLE_ROUND"}
DOUBLE = {"scale32": True, "rounding_mode": "DOUBLE_ROUND"}
QUARTER = [i4(1, -2, 5, 4000), *make_rescale_operands(2**30, 32, "i4", "i1")]
add_valid_case("RESCALE single", QUARTER, i1(0, 0, 1, 127), **SINGLE)
add_valid_case("RESCALE double", QUARTER, i1(1, -1, 2, 127), **DOUBLE)
UNIT_SCALE = make_rescale_operands(2**30, 30, "i1", "i1", input_zp=-128)
add_valid_case(
    "RESCALE unsigned", [i1(-1, 0), *UNIT_SCALE], i1(127, -128), **SINGLE, input_unsigned=True
)
WIDE = [i8(2**40, -(2**40)), *make_rescale_operands([3, 5], [30, 32], "i8", "i2", scale32=False)]
add_valid_case(
    "RESCALE int48", WIDE, i2(3072, -1280), rounding_mode="SINGLE_ROUND", per_channel=True
)

INT, FLOAT = ("INT32", (1,)), ("FP32", (1,))
add_unpredictable_case("ADD", [i4(INT32_MAX), i4(1)], INT, "overflows int32")
add_unpredictable_case("SUB", [i4(INT32_MIN), i4(1)], INT, "overflows int32")
add_unpredictable_case("ABS", [i4(INT32_MIN)], INT, "overflows int32")
add_unpredictable_case(
    "NEGATE",
    [i4(INT32_MIN), make_scalar(0, "i4"), make_scalar(0, "i4")],
    INT,
    "overflows int32",
)
add_unpredictable_case("MUL", [i4(INT32_MAX), i4(8), make_scalar(1, "i1")], INT, "overflows int32")
add_unpredictable_case("MUL int8", [i1(1), i1(8), make_scalar(1, "i1")], INT, "is shifted")
add_unpredictable_case("REDUCE_SUM", [i4(INT32_MAX, 1, -1)], INT, "overflows int32", axis=0)
add_unpredictable_case("INTDIV zero", [i4(1), i4(0)], INT, "divided by zero")
add_unpredictable_case("INTDIV", [i4(INT32_MIN), i4(-1)], INT, "overflows int32")
add_unpredictable_case("LOGICAL_LEFT_SHIFT", [i4(1), i4(32)], INT, "0 to 31")
add_unpredictable_case("LOGICAL_RIGHT_SHIFT", [i4(1), i4(-1)], INT, "0 to 31")
add_unpredictable_case("ARITHMETIC_RIGHT_SHIFT", [i1(1), i1(8)], ("INT8", (1,)), "0 to 7")
add_unpredictable_case("POW", [f4(-2), f4(2)], FLOAT, "base is negative")
add_unpredictable_case("POW zero", [f4(0), f4(0)], FLOAT, "zero is raised")
add_unpredictable_case("POW nan", [f4(2), f4(NAN)], FLOAT, "not finite")
add_unpredictable_case("CAST nan", [f4(NAN)], INT, "a NaN is cast")
add_unpredictable_case("GATHER", [M[None], i4([2])], ("INT16", (1, 1, 3)), "is out of range")
add_unpredictable_case(
    "SCATTER", [M[None], i4([1, 1]), M[None]], ("INT16", (1, 2, 3)), "written twice"
)
STEEP_TABLE = TosaConstant(np.resize(i2(-32768, 32767), 513))
add_unpredictable_case("TABLE", [i2(0), STEEP_TABLE], INT, "overflows int16")
add_unpredictable_case(
    "RESCALE", [i4(512), *make_rescale_operands(1, 10, "i4", "i4")], INT, "outside", **SINGLE
)
add_unpredictable_case(
    "RESCALE shift", [i4(0), *make_rescale_operands(1, 1, "i4", "i4")], INT, "2 to", **SINGLE
)
add_unpredictable_case(
    "CONV2D",
    [i1(2, shape=ROW), TosaConstant(i1(2, shape=ROW)), make_scalar(INT32_MAX - 3, "i4"), *ZEROS],
    ("INT32", (1, 1, 1, 1)), "overflows int32", **DEFAULT_CONV_ATTRIBUTES, acc_type="INT32",
)  # fmt: skip
add_unpredictable_case(
    "CONV2D int48",
    [i2(2, shape=ROW), TosaConstant(i1(2, shape=ROW)), make_scalar(2**47 - 4, "i8"),
     make_scalar(0, "i2"),
     make_scalar(0, "i1")],
    ("INT48", (1, 1, 1, 1)), "overflows int48", **DEFAULT_CONV_ATTRIBUTES, acc_type="INT48",
)  # fmt: skip
add_unpredictable_case(
    "MATMUL",
    [np.full((1, 1, 2**17), -128, "i1"), np.full((1, 2**17, 1), -128, "i1"), *ZEROS],
    ("INT32", (1, 1, 1)), "overflows int32",
)  # fmt: skip
add_unpredictable_case(
    "RESCALE scale16",
    [i4(2**30), make_scalar(8, "i2"), make_scalar(2, "i1"), make_scalar(0, "i4"),
     make_scalar(0, "i4")],
    INT, "a rescaled value overflows", **{**SINGLE, "scale32": False},
)  # fmt: skip
