"""The traits of every op of TOSA 1.0 and the 1.1 draft."""

from workbench.graph import Op
from workbench.graph.op_traits import (
    CUSTOM_OP_TRAITS,
    DEFAULT_TRAITS,
    IndexLayout,
    OpFamily,
    OpKind,
    OpTraits,
    PoolLayout,
    build_trait_table,
)

_POOL = PoolLayout(slice(1, 3), ("kernel",), ("stride",), pads="pad")

OP_TRAITS = build_trait_table(
    (OpTraits(OpFamily.DEPTHWISE, OpKind.CONVOLUTION), "DEPTHWISE_CONV2D"),
    (OpTraits(OpFamily.CONVOLUTION, OpKind.CONVOLUTION), "CONV2D CONV3D"),
    (OpTraits(OpFamily.CONVOLUTION), "CONV2D_BLOCK_SCALED TRANSPOSE_CONV2D"),
    (OpTraits(OpFamily.DENSE), "MATMUL MATMUL_T MATMUL_T_BLOCK_SCALED"),
    (OpTraits(OpFamily.POOL, OpKind.MEAN, pool_layout=_POOL), "AVG_POOL2D"),
    (OpTraits(OpFamily.POOL, pool_layout=_POOL), "MAX_POOL2D"),
    (OpTraits(OpFamily.POOL, OpKind.SUM), "REDUCE_SUM"),
    (OpTraits(OpFamily.POOL, is_saturating=True), "ARGMAX"),
    (
        OpTraits(OpFamily.POOL),
        """
        ARGMIN AVG_POOL2D_ADAPTIVE MAX_POOL2D_ADAPTIVE REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN
        REDUCE_PRODUCT
        """,
    ),
    (OpTraits(OpFamily.ACTIVATION, OpKind.SIGMOID, is_saturating=True), "SIGMOID"),
    (OpTraits(OpFamily.ACTIVATION), "CLAMP ERF TABLE TANH"),
    (OpTraits(OpFamily.CONVERSION, OpKind.CAST, forwards_values=True), "CAST"),
    (OpTraits(OpFamily.CONVERSION, rounds_result=True), "RESCALE"),
    (OpTraits(OpFamily.CONVERSION), "CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED"),
    (OpTraits(OpFamily.CONTROL_FLOW), "COND_IF VARIABLE VARIABLE_READ VARIABLE_WRITE WHILE_LOOP"),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.CONCATENATE), "CONCAT"),
    (
        OpTraits(OpFamily.DATA_MOVEMENT, OpKind.RESHAPE, forwards_values=True, inherits_name=True),
        "RESHAPE",
    ),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.SLICE, forwards_values=True), "SLICE"),
    (OpTraits(OpFamily.DATA_MOVEMENT, forwards_values=True), "IDENTITY TILE TRANSPOSE"),
    (OpTraits(OpFamily.DATA_MOVEMENT, index_layout=IndexLayout(axis=1)), "GATHER SCATTER"),
    (
        OpTraits(OpFamily.DATA_MOVEMENT),
        """
        ADD_SHAPE ASSERT_EQUAL_SHAPE CONCAT_SHAPE CONST CONST_SHAPE DIV_CEIL_SHAPE DIV_FLOOR_SHAPE
        EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE MOD_SHAPE MUL_SHAPE PAD
        RESHAPE_BLOCK_SCALED RESIZE REVERSE ROW_GATHER ROW_GATHER_BLOCK_SCALED SLICE_SHAPE SUB_SHAPE
        """,
    ),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.ADD), "ADD"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.SUBTRACT), "SUB"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.DIVIDE), "INTDIV"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.MAXIMUM), "MAXIMUM"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.MINIMUM), "MINIMUM"),
    (OpTraits(OpFamily.ELEMENTWISE, rounds_result=True), "MUL"),
    (OpTraits(OpFamily.ELEMENTWISE, has_pole=True), "LOG POW RECIPROCAL RSQRT"),
    (
        OpTraits(OpFamily.ELEMENTWISE),
        """
        ABS ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR CEIL CLZ COS DIM
        EQUAL EXP FFT2D FLOOR GREATER GREATER_EQUAL LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_NOT
        LOGICAL_OR LOGICAL_RIGHT_SHIFT LOGICAL_XOR NEGATE RFFT2D SELECT SIN UNKNOWN
        """,
    ),
    (OpTraits(OpFamily.CUSTOM), "CUSTOM"),
)


def get_op_traits(op: Op) -> OpTraits:
    return CUSTOM_OP_TRAITS if op.is_custom else OP_TRAITS.get(op.type, DEFAULT_TRAITS)
