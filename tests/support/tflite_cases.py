"""One seeded random case per TFLite op, with the external runtime to compare each dtype with."""

from typing import NamedTuple

import numpy as np

from tests.support import signal_makers
from tests.support.random_graphs import RandomGraphBuilder, make_random_inputs
from tests.support.tflite_makers import (
    add_4d_input,
    add_basic_lstm,
    add_batch_matmul,
    add_bidirectional_lstm,
    add_binary_op,
    add_broadcast_inputs,
    add_composite,
    add_compressed_constant,
    add_conv_3d_transpose,
    add_conv_with_input_weights,
    add_detection,
    add_fft_and_complex_op,
    add_grouped_conv,
    add_hybrid_op,
    add_if,
    add_image_input,
    add_int4_op,
    add_lstm,
    add_lstm_variant,
    add_non_max_suppression,
    add_nonzero_constant,
    add_op_with_int32_bias,
    add_positive_input,
    add_quantize,
    add_reduction,
    add_rescaling_op,
    add_resize,
    add_resource_variable,
    add_rnn,
    add_same_scale_inputs,
    add_sparse_constant,
    add_strided_slice,
    add_svdf,
    add_transpose_conv,
    add_transpose_conv_bias,
    add_unary_op,
    add_while,
    add_wide_input,
    sample_indices,
)

DTYPES = {"f": "float32", "b": "int8", "u": "uint8", "h": "int16", "i": "int32", "l": "int64"}
DTYPES |= {"t": "bool", "e": "float16", "w": "uint16"}
_CASE_FACTORIES = {}


class TfliteOpCase(NamedTuple):
    name: str
    dtype: str
    runtime: str  # "micro", "litert", or "" if neither has a kernel to compare with

    def __str__(self):
        return f"{self.name}-{self.dtype}"

    @property
    def op(self):
        return self.name.split(":")[0]

    def make_network(self, seed=0):
        gen = RandomGraphBuilder(seed, self.dtype)
        results = _CASE_FACTORIES[self.name](gen, self.op)
        return gen.b.network(*(results if isinstance(results, list) else [results]))

    def make_run_inputs(self, network, seed=0):
        """Return the inputs of three runs, which exercises state."""
        return [make_random_inputs(network, 3 * seed + run) for run in range(3)]


CASES = []


def register_cases(names, make, micro="", litert="", no_runtime=""):
    """Register `make(gen, op_type)` for each op in `names`. The rest are keys of DTYPES."""
    for name in names.split():
        _CASE_FACTORIES[name] = make
        for runtime, letters in (("micro", micro), ("litert", litert), ("", no_runtime)):
            CASES.extend(TfliteOpCase(name, DTYPES[letter], runtime) for letter in letters)


register_cases("CONV_2D", lambda gen, _: gen.add_conv(add_image_input(gen)), "fbh", "u")
register_cases(
    "DEPTHWISE_CONV_2D", lambda gen, _: gen.add_depthwise(add_image_input(gen)), "fbh", "u"
)
register_cases("FULLY_CONNECTED", lambda gen, _: gen.add_dense(gen.input(30, 12), 40), "fbh", "u")
register_cases(
    "FULLY_CONNECTED:per_channel", lambda gen, _: gen.add_dense(gen.input(30, 12), 40, True), "bh"
)
register_cases(
    "CONV_2D:hybrid DEPTHWISE_CONV_2D:hybrid FULLY_CONNECTED:hybrid", add_hybrid_op, "", "f"
)
register_cases("CONV_2D:int4 DEPTHWISE_CONV_2D:int4 FULLY_CONNECTED:int4", add_int4_op, "b")
register_cases("CONV_2D:bias FULLY_CONNECTED:bias", add_op_with_int32_bias, "bh")
register_cases("CONV_2D:grouped", add_grouped_conv, "fbh", "u")
register_cases("CONV_2D:fed", add_conv_with_input_weights, "f")
register_cases(
    "CONV_3D",
    lambda gen, op_type: gen.b.op(
        op_type,
        gen.input(1, 4, 5, 6, 2),
        gen.constant(2, 3, 2, 2, 3),
        gen.constant(3),
        stride=(2, 1),
    ),
    "",
    "f",
)
register_cases("CONV_3D_TRANSPOSE", add_conv_3d_transpose, "", "f")
register_cases("TRANSPOSE_CONV", add_transpose_conv, "fbh", "u")
register_cases("BATCH_MATMUL", add_batch_matmul, "fbh")
register_cases(
    "BATCH_MATMUL:hybrid",
    lambda gen, op_type: gen.b.op(
        op_type, gen.input(2, 3, 8), gen.add_weights((8, 5), per_channel=False, dtype="int8")
    ),
    "",
    "f",
)
register_cases(
    "AVERAGE_POOL_2D MAX_POOL_2D",
    lambda gen, op_type: gen.add_pool(add_image_input(gen), op_type),
    "fbh",
    "u",
)
register_cases("L2_POOL_2D", lambda gen, op_type: gen.add_pool(add_image_input(gen), op_type), "f")
register_cases("RESIZE_BILINEAR", add_resize, "fb", "uh")
register_cases("RESIZE_NEAREST_NEIGHBOR", add_resize, "fbh", "u")

register_cases(
    "ADD SUB MUL",
    lambda gen, op_type: gen.b.op(
        op_type, *add_broadcast_inputs(gen), **gen.sample_output_options(8)
    ),
    "fbh",
    "u",
)
register_cases("ADD:plain SUB:plain MUL:plain", add_binary_op, "", "il", "e")
register_cases(
    "ADD_N",
    lambda gen, op_type: gen.b.op(
        op_type, *add_same_scale_inputs(gen, *[(9, 40)] * 3), **gen.sample_qparams(7)
    ),
    "fb",
)
register_cases(
    "DIV",
    lambda gen, op_type: gen.b.op(
        op_type, add_wide_input(gen), add_nonzero_constant(gen, 256), **gen.sample_qparams(5)
    ),
    "fi",
)
register_cases(
    "DIV:quantized",
    lambda gen, op_type: gen.b.op(
        op_type, gen.input(4, 256), add_nonzero_constant(gen, 256), **gen.sample_qparams(0.4)
    ),
    "b",
    "u",
)
register_cases(
    "FLOOR_DIV FLOOR_MOD",
    lambda gen, op_type: gen.b.op(op_type, add_wide_input(gen), add_nonzero_constant(gen, 256)),
    "f",
    "i",
)
register_cases(
    "SQUARED_DIFFERENCE",
    lambda gen, op_type: gen.b.op(op_type, *add_broadcast_inputs(gen), **gen.sample_qparams(50)),
    "fbhi",
)
register_cases(
    "MAXIMUM MINIMUM",
    lambda gen, op_type: gen.b.op(op_type, *add_same_scale_inputs(gen, (3, 8), (8,))),
    "fbhil",
    "u",
)
register_cases(
    "PRELU",
    lambda gen, op_type: gen.b.op(
        op_type, gen.input(1, 8, 8, 9), gen.constant(1, 1, 9), **gen.sample_qparams()
    ),
    "fb",
    "u",
)
register_cases(
    "PRELU:int8_slopes",
    lambda gen, op_type: gen.b.op(
        op_type,
        gen.input(1, 8, 8, 9),
        gen.add_weights((1, 1, 9), per_channel=False),
        **gen.sample_qparams(),
    ),
    "h",
)
register_cases(
    "POW", lambda gen, op_type: gen.b.op(op_type, add_positive_input(gen), gen.input(256)), "", "f"
)
register_cases(
    "ATAN2",
    lambda gen, op_type: gen.b.op(op_type, add_wide_input(gen), add_wide_input(gen)),
    "",
    "f",
)
register_cases("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", add_binary_op, "fbil", "uh")
register_cases("LOGICAL_AND LOGICAL_OR", add_binary_op, "t")
register_cases("LOGICAL_NOT", add_unary_op, "t")
register_cases("BITWISE_XOR RIGHT_SHIFT", add_binary_op, "", "i")
register_cases(
    "SELECT",
    lambda gen, op_type: gen.b.op(
        op_type, gen.b.input([3], bool), *add_same_scale_inputs(gen, (3, 4), (3, 4))
    ),
    "",
    "fbuhi",
)
register_cases(
    "SELECT_V2",
    lambda gen, op_type: gen.b.op(
        op_type, gen.b.input([4], bool), *add_same_scale_inputs(gen, (3, 4), (3, 1))
    ),
    "fbh",
    "ui",
)

register_cases("CEIL FLOOR ROUND SIN COS SQUARE EXP", add_unary_op, "f")
register_cases("NEG", add_unary_op, "f", "bhi")
register_cases("SIGN", add_unary_op, "", "fi")
register_cases("LOG SQRT", lambda gen, op_type: gen.b.op(op_type, add_positive_input(gen)), "f")
register_cases(
    "RSQRT",
    lambda gen, op_type: gen.b.op(op_type, add_positive_input(gen), **gen.sample_qparams(4)),
    "fbh",
)
register_cases("EXP:quantized", add_rescaling_op, "", "bh")
register_cases(
    "LOG:quantized SQRT:quantized",
    lambda gen, op_type: gen.b.op(op_type, add_positive_input(gen), **gen.sample_qparams(4)),
    "",
    "bh",
)
register_cases(
    "GELU",
    lambda gen, op_type: gen.b.op(
        op_type, add_wide_input(gen), approximate=gen.pick([False, True]), **gen.sample_qparams()
    ),
    "",
    "fbu",
    "h",
)
register_cases("RELU", add_rescaling_op, "fbh", "u")
register_cases("RELU6", add_unary_op, "fbh", "u")
register_cases("RELU_N1_TO_1 RELU_0_TO_1", add_rescaling_op, "", "fbu")
register_cases("ABS", add_rescaling_op, "fbh")
register_cases("ELU", add_rescaling_op, "fb")
register_cases("HARD_SWISH", add_rescaling_op, "fb", "u")
register_cases(
    "LEAKY_RELU:negative_ties",
    lambda gen, op_type: gen.b.op(op_type, add_wide_input(gen), alpha=gen.pick([-0.5, -0.75])),
    "bh",
)
register_cases(
    "LEAKY_RELU",
    lambda gen, op_type: gen.b.op(
        op_type, add_wide_input(gen), alpha=gen.rng.uniform(0.01, 1.5), **gen.sample_qparams(5)
    ),
    "fbh",
    "u",
)
register_cases("LOGISTIC TANH", add_unary_op, "fbh", "u")
register_cases(
    "LOGISTIC:power TANH:power",
    lambda gen, op_type: gen.b.op(
        op_type, gen.b.input([999], gen.dtype, scale=2.0 ** gen.sample_int(-14, -10))
    ),
    "h",
)
register_cases(
    "SOFTMAX",
    lambda gen, op_type: gen.b.op(
        op_type,
        gen.input(40, gen.sample_int(1, 30), max_abs=gen.pick([2, 9, 40])),
        beta=gen.pick([1, 0.3]),
    ),
    "fbh",
    "u",
)
register_cases(
    "SOFTMAX:wider", lambda gen, op_type: gen.b.op(op_type, gen.input(40, 9), dtype="int16"), "b"
)
register_cases(
    "LOG_SOFTMAX",
    lambda gen, op_type: gen.b.op(
        op_type, gen.input(40, gen.sample_int(1, 30), max_abs=gen.pick([2, 9, 40]))
    ),
    "fb",
    "u",
)
register_cases(
    "L2_NORMALIZATION",
    lambda gen, op_type: gen.b.op(op_type, gen.input(40, gen.sample_int(1, 30))),
    "fb",
    "u",
)
register_cases(
    "LOCAL_RESPONSE_NORMALIZATION",
    lambda gen, op_type: gen.b.op(
        op_type, add_image_input(gen), radius=9, bias=2, alpha=0.3, beta=0.6
    ),
    "",
    "f",
)

register_cases("QUANTIZE", add_quantize, "fbhu")
register_cases("DEQUANTIZE", add_unary_op, "bhu", "e")
register_cases(
    "CAST",
    lambda gen, op_type: gen.b.op(
        op_type, add_4d_input(gen), dtype=gen.pick(["int32", "float32", "bool", "int64"])
    ),
    "",
    "fiulthew",
)
register_cases(
    "BITCAST",
    lambda gen, op_type: gen.b.op(
        op_type, gen.b.op(op_type, add_4d_input(gen), dtype="uint8"), dtype="uint32"
    ),
    "",
    "i",
)
register_cases(
    "FAKE_QUANT",
    lambda gen, op_type: gen.b.op(op_type, add_wide_input(gen), min=-1.3, max=2.1, num_bits=5),
    "",
    "f",
)
register_cases("DENSIFY", add_sparse_constant, "", "f")

register_cases("MEAN SUM", add_reduction, "fbh", "u")
register_cases("MEAN:plain SUM:plain", add_reduction, "", "il")
register_cases("REDUCE_MAX REDUCE_MIN", add_reduction, "fb", "uhi")
register_cases(
    "REDUCE_PROD", lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), [1]), "", "fi"
)
register_cases(
    "REDUCE_ANY REDUCE_ALL", lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), [0]), "", "t"
)
register_cases(
    "ARG_MAX ARG_MIN",
    lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), gen.sample_int(0, 3)),
    "fb",
    "ui",
)
register_cases("TOPK_V2", lambda gen, op_type: gen.b.op(op_type, gen.input(3, 50), 7), "", "fbui")
register_cases(
    "CUMSUM",
    lambda gen, op_type: gen.b.op(
        op_type,
        add_4d_input(gen),
        gen.sample_int(0, 3),
        exclusive=gen.pick([False, True]),
        reverse=gen.pick([False, True]),
        **gen.sample_qparams(9),
    ),
    "fb",
    "i",
)

register_cases(
    "RESHAPE", lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), [4, -1]), "fbhit", "u"
)
register_cases(
    "SQUEEZE",
    lambda gen, op_type: gen.b.op(op_type, gen.input(1, 3, 1), squeeze_dims=gen.pick([(), (-1,)])),
    "fbh",
)
register_cases(
    "EXPAND_DIMS",
    lambda gen, op_type: gen.b.op(op_type, gen.input(2, 3), [gen.sample_int(-3, 2)]),
    "fbh",
)
register_cases(
    "TRANSPOSE",
    lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), gen.rng.permutation(4).tolist()),
    "fbh",
    "u",
)
register_cases(
    "CONCATENATION",
    lambda gen, op_type: gen.b.op(
        op_type, *add_same_scale_inputs(gen, (2, 3, 4), (2, 1, 4)), axis=-2
    ),
    "fbhilt",
)
register_cases(
    "CONCATENATION:rescaled",
    lambda gen, op_type: gen.b.op(
        op_type, add_wide_input(gen), add_wide_input(gen), **gen.sample_qparams()
    ),
    "",
    "u",
)
register_cases(
    "CONCATENATION:empty",
    lambda gen, op_type: gen.b.op(op_type, *(gen.input(n, 3) for n in (1, 0, 2))),
    "",
    "f",
)
register_cases(
    "PACK",
    lambda gen, op_type: gen.b.op(
        op_type, *add_same_scale_inputs(gen, (2, 3), (2, 3)), axis=gen.sample_int(-3, 2)
    ),
    "fbhi",
)
register_cases(
    "UNPACK",
    lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), axis=gen.sample_int(-3, 2)),
    "fbhi",
)
register_cases(
    "SPLIT", lambda gen, op_type: gen.b.op(op_type, 2, add_4d_input(gen), num_splits=3), "fbhi", "u"
)
register_cases(
    "SPLIT_V", lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), [1, -1, 2], 2), "fbhi"
)
register_cases("PAD", lambda gen, _: gen.pad(add_image_input(gen)), "fbhi", "u")
register_cases(
    "PADV2", lambda gen, op_type: gen.b.op(op_type, gen.input(2, 3), [[1, 0], [2, 1]], [1]), "fbh"
)
register_cases(
    "PADV2:fed",
    lambda gen, op_type: gen.b.op(op_type, gen.input(2, 3), [[1, 0], [2, 1]], gen.input(1)),
    "f",
)
register_cases(
    "MIRROR_PAD",
    lambda gen, op_type: gen.b.op(
        op_type, gen.input(3, 4), [[2, 0], [1, 3]], mode=gen.pick(["REFLECT", "SYMMETRIC"])
    ),
    "fb",
    "h",
)
register_cases(
    "SLICE",
    lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), [1, 0, 2, 1], [1, -1, 3, 2]),
    "fbhi",
)
register_cases("STRIDED_SLICE", add_strided_slice, "fbhi")
register_cases(
    "STRIDED_SLICE:ellipsis",
    lambda gen, op_type: gen.b.op(
        op_type,
        add_4d_input(gen),
        [0, 0, 1],
        [0, 0, 3],
        [1, 1, 1],
        new_axis_mask=1,
        ellipsis_mask=2,
    ),
    "",
    "f",
)
register_cases(
    "STRIDED_SLICE:offset",
    lambda gen, op_type: gen.b.op(op_type, gen.input(9, 9), [1, 2], [3, 4], [1, 2], offset=True),
    "",
    "f",
)
register_cases(
    "REVERSE_V2", lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), [1, 2]), "fbh"
)
register_cases(
    "REVERSE_SEQUENCE",
    lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), [3, 6], seq_dim=2),
    "",
    "f",
)
register_cases("TILE", lambda gen, op_type: gen.b.op(op_type, gen.input(2, 3), [2, 3]), "", "fbi")
register_cases(
    "BROADCAST_TO", lambda gen, op_type: gen.b.op(op_type, gen.input(3, 1), [2, 3, 4]), "fbh"
)
register_cases(
    "SPACE_TO_DEPTH DEPTH_TO_SPACE",
    lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), block_size=2),
    "fb",
)
register_cases(
    "SPACE_TO_BATCH_ND",
    lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), [3, 2], [[1, 1], [0, 2]]),
    "f",
    "buh",
)
register_cases(
    "BATCH_TO_SPACE_ND",
    lambda gen, op_type: gen.b.op(op_type, gen.input(12, 2, 3, 2), [3, 2], [[1, 1], [0, 2]]),
    "fb",
    "uh",
)

register_cases(
    "GATHER",
    lambda gen, op_type: gen.b.op(
        op_type,
        add_4d_input(gen),
        [sample_indices(gen, 3, 4), sample_indices(gen, 3, 4)],
        axis=gen.sample_int(1, 3),
        batch_dims=gen.sample_int(0, 1),
    ),
    "fb",
    "uhi",
)
register_cases(
    "GATHER_ND",
    lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), [[1, 3], [0, 2], [1, 0]]),
    "fb",
    "uhi",
)
register_cases(
    "EMBEDDING_LOOKUP",
    lambda gen, op_type: gen.b.op(op_type, sample_indices(gen, 5, 4), gen.input(4, 6)),
    "fb",
    "ui",
)
register_cases(
    "EMBEDDING_LOOKUP:hybrid",
    lambda gen, op_type: gen.b.add(
        gen.input(6),
        gen.b.op(
            op_type,
            sample_indices(gen, 5, 4),
            gen.add_weights((4, 6), per_channel=gen.pick([False, True]), dtype="int8"),
            dtype="float32",
        ),
    ),
    "",
    "f",
)
register_cases(
    "HASHTABLE_LOOKUP",
    lambda gen, op_type: gen.b.op(op_type, [7, 3, 11], [2, 7, 11], gen.input(3, 4)),
    "",
    "f",
)
register_cases(
    "ONE_HOT",
    lambda gen, op_type: gen.b.op(
        op_type, gen.input(5, 3), 40, 2.0, -1.0, axis=gen.sample_int(-1, 2)
    ),
    "",
    "il",
)
register_cases(
    "SPARSE_TO_DENSE",
    lambda gen, op_type: gen.b.op(op_type, [[0, 1], [2, 3]], [3, 4], gen.input(2), gen.input()),
    "",
    "fi",
)
register_cases(
    "SCATTER_ND",
    lambda gen, op_type: gen.b.op(
        op_type, [[n] for n in sample_indices(gen, 4, 5)], gen.input(4, 3), [5, 3]
    ),
    "",
    "fbui",
)
register_cases(
    "SEGMENT_SUM", lambda gen, op_type: gen.b.op(op_type, gen.input(4, 3), [0, 0, 1, 2]), "", "fi"
)
register_cases(
    " ".join(f"UNSORTED_SEGMENT_{kind}" for kind in ("SUM", "PROD", "MAX", "MIN")),
    lambda gen, op_type: gen.b.op(op_type, gen.input(4, 3), [2, 0, -1, 2], 4),
    "",
    "fi",
)
register_cases(
    "DYNAMIC_UPDATE_SLICE",
    lambda gen, op_type: gen.b.op(
        op_type, *add_same_scale_inputs(gen, (3, 60, 4), (2, 5, 4)), gen.b.input([3], "int32")
    ),
    "fbh",
)
register_cases("MATRIX_DIAG", lambda gen, op_type: gen.b.op(op_type, gen.input(2, 3)), "", "fbi")
register_cases(
    "MATRIX_SET_DIAG",
    lambda gen, op_type: gen.b.op(
        op_type, gen.input(2, *gen.pick([(3, 5), (5, 3)])), gen.input(2, 3)
    ),
    "",
    "fi",
)
register_cases(
    "BUCKETIZE",
    lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen), boundaries=[-2, 0, 0.5]),
    "",
    "fi",
)
register_cases(
    "WHERE", lambda gen, op_type: gen.b.op(op_type, gen.input(3, 4), shape=(None, 2)), "", "t"
)
register_cases(
    "UNIQUE", lambda gen, op_type: gen.b.op(op_type, gen.input(40), shape=[None]), "", "i"
)

register_cases("SHAPE", lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen)), "f")
register_cases("RANK", lambda gen, op_type: gen.b.op(op_type, add_4d_input(gen)), "", "f")
register_cases("ZEROS_LIKE", add_unary_op, "fb", "il")
register_cases("FILL", lambda gen, op_type: gen.b.op(op_type, [2, 3], gen.input()), "fi")
register_cases(
    "RANGE",
    lambda gen, op_type: gen.b.add(
        gen.input(1), gen.b.op(op_type, *np.array([9, -2, -2.5], gen.dtype))
    ),
    "",
    "fi",
)
register_cases(
    "BROADCAST_ARGS",
    lambda gen, op_type: gen.b.op(op_type, gen.b.shape(gen.input(3, 1)), [2, 1, 4]),
    "f",
)
register_cases(
    "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL",
    lambda gen, op_type: gen.b.op(op_type, [3, 4], seed=7),
    no_runtime="f",
)
register_cases(
    "MULTINOMIAL",
    lambda gen, op_type: gen.b.op(op_type, gen.input(2, 4), 9, seed=7),
    no_runtime="f",
)
register_cases(
    "LSH_PROJECTION",
    lambda gen, op_type: gen.b.op(
        op_type,
        np.float32([[1, 2, 3], [4, 5, 6]]),
        gen.input(5, gen.sample_int(1, 7)),
        type=gen.pick(["SPARSE", "DENSE"]),
    ),
    "",
    "i",
)
register_cases("COMPLEX_ABS REAL IMAG", add_fft_and_complex_op, "", "f")
register_cases("TFLite_Detection_PostProcess", add_detection, "f", "u")
register_cases("Convolution2DTransposeBias", add_transpose_conv_bias, no_runtime="f")
register_cases("TFLM_DECODE", add_compressed_constant, "fbh")
for name, dtypes in signal_makers.DTYPES.items():
    _CASE_FACTORIES[name] = signal_makers.add_signal_op
    CASES.extend(TfliteOpCase(name, dtype, "micro") for dtype in dtypes)
register_cases("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", add_non_max_suppression, "", "f")

register_cases("UNIDIRECTIONAL_SEQUENCE_LSTM", add_lstm, "fbh")
register_cases("LSTM", add_lstm, "", "fb")
register_cases("LSTM:variant UNIDIRECTIONAL_SEQUENCE_LSTM:variant", add_lstm_variant, "", "fb")
register_cases(
    "LSTM:hybrid UNIDIRECTIONAL_SEQUENCE_LSTM:hybrid",
    lambda gen, op_type: add_lstm(gen, op_type, ["projection"], "int8"),
    "",
    "f",
)
register_cases(
    "LSTM:projection UNIDIRECTIONAL_SEQUENCE_LSTM:projection",
    lambda gen, op_type: add_lstm(gen, op_type, ["projection"]),
    "",
    "b",
)
register_cases("LSTM:basic", add_basic_lstm, "", "fu")
register_cases("BIDIRECTIONAL_SEQUENCE_LSTM", add_bidirectional_lstm, "", "f")
register_cases("RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN", add_rnn, "", "f")
register_cases("RNN:hybrid", lambda gen, op_type: add_rnn(gen, op_type, "int8"), "", "f")
register_cases("SVDF", add_svdf, "fb")
register_cases("SVDF:hybrid", lambda gen, op_type: add_svdf(gen, op_type, "int8"), "", "f")
register_cases("IF", add_if, "f")
register_cases("WHILE", add_while, "f")
register_cases("STABLEHLO_COMPOSITE", add_composite, no_runtime="f")
register_cases("CALL_ONCE", add_resource_variable, "f")
