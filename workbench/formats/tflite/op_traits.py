"""The traits of every builtin TFLite op."""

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

_POOL = PoolLayout(
    slice(1, 3), ("filter_height", "filter_width"), ("stride_h", "stride_w"), padding_mode="padding"
)
_ALONG_AXIS = IndexLayout(axis="axis")
_BY_COORDINATES = IndexLayout(has_coordinates=True)
_INTO_OUTPUT = IndexLayout(indices_operand=0, data_operand=None, has_coordinates=True)
_INTO_TABLE = IndexLayout(indices_operand=0, data_operand=1)

OP_TRAITS = build_trait_table(
    (OpTraits(OpFamily.DEPTHWISE, OpKind.CONVOLUTION), "DEPTHWISE_CONV_2D"),
    (OpTraits(OpFamily.CONVOLUTION, OpKind.CONVOLUTION), "CONV_2D CONV_3D"),
    (
        OpTraits(OpFamily.CONVOLUTION, data_input=2, output_size=0),
        "CONV_3D_TRANSPOSE TRANSPOSE_CONV",
    ),
    (OpTraits(OpFamily.CONVOLUTION), "STABLEHLO_CONVOLUTION"),
    (OpTraits(OpFamily.DENSE, OpKind.FULLY_CONNECTED), "FULLY_CONNECTED"),
    (OpTraits(OpFamily.DENSE, is_approximate_in_int16=True), "UNIDIRECTIONAL_SEQUENCE_LSTM"),
    (
        OpTraits(OpFamily.DENSE),
        """
        BATCH_MATMUL BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM RNN
        STABLEHLO_DOT_GENERAL SVDF UNIDIRECTIONAL_SEQUENCE_RNN
        """,
    ),
    (OpTraits(OpFamily.POOL, OpKind.MEAN, pool_layout=_POOL), "AVERAGE_POOL_2D"),
    (OpTraits(OpFamily.POOL, pool_layout=_POOL), "L2_POOL_2D MAX_POOL_2D"),
    (OpTraits(OpFamily.POOL, OpKind.MEAN), "MEAN"),
    (OpTraits(OpFamily.POOL, OpKind.SUM), "CUMSUM SUM"),
    (OpTraits(OpFamily.POOL, is_saturating=True), "ARG_MAX"),
    (
        OpTraits(OpFamily.POOL),
        """
        ARG_MIN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_WINDOW
        STABLEHLO_REDUCE STABLEHLO_REDUCE_WINDOW TOPK_V2
        """,
    ),
    (OpTraits(OpFamily.ACTIVATION, OpKind.RELU), "RELU"),
    (OpTraits(OpFamily.ACTIVATION, OpKind.RELU6), "RELU6"),
    (OpTraits(OpFamily.ACTIVATION, OpKind.SIGMOID, is_saturating=True), "LOGISTIC"),
    (OpTraits(OpFamily.ACTIVATION, is_saturating=True, is_approximate_in_int16=True), "SOFTMAX"),
    (OpTraits(OpFamily.ACTIVATION, is_approximate_in_int16=True), "GELU TANH"),
    (
        OpTraits(OpFamily.ACTIVATION),
        """
        ELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOCAL_RESPONSE_NORMALIZATION LOG_SOFTMAX PRELU
        RELU_0_TO_1 RELU_N1_TO_1 STABLEHLO_CLAMP STABLEHLO_LOGISTIC STABLEHLO_TANH
        """,
    ),
    (OpTraits(OpFamily.CONVERSION, OpKind.QUANTIZE, inherits_name=True), "QUANTIZE"),
    (OpTraits(OpFamily.CONVERSION, OpKind.DEQUANTIZE, inherits_name=True), "DEQUANTIZE"),
    (OpTraits(OpFamily.CONVERSION, OpKind.CAST, forwards_values=True), "CAST"),
    (OpTraits(OpFamily.CONVERSION), "FAKE_QUANT STABLEHLO_CONVERT"),
    (
        OpTraits(OpFamily.CONTROL_FLOW),
        """
        ASSIGN_VARIABLE CALL CALL_ONCE IF READ_VARIABLE STABLEHLO_CASE STABLEHLO_WHILE VAR_HANDLE
        WHILE
        """,
    ),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.CONCATENATE, inherits_name=True), "CONCATENATION"),
    (
        OpTraits(OpFamily.DATA_MOVEMENT, OpKind.RESHAPE, forwards_values=True, inherits_name=True),
        "RESHAPE",
    ),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.SLICE, forwards_values=True), "SLICE STRIDED_SLICE"),
    (OpTraits(OpFamily.DATA_MOVEMENT, forwards_values=True), "EXPAND_DIMS SQUEEZE TILE TRANSPOSE"),
    (OpTraits(OpFamily.DATA_MOVEMENT, index_layout=_ALONG_AXIS), "GATHER"),
    (OpTraits(OpFamily.DATA_MOVEMENT, index_layout=_BY_COORDINATES), "GATHER_ND"),
    (OpTraits(OpFamily.DATA_MOVEMENT, index_layout=_INTO_OUTPUT), "SCATTER_ND"),
    (OpTraits(OpFamily.DATA_MOVEMENT, index_layout=_INTO_TABLE), "EMBEDDING_LOOKUP"),
    (
        OpTraits(OpFamily.DATA_MOVEMENT, output_size=1, is_approximate_in_int16=True),
        "RESIZE_BILINEAR",
    ),
    (OpTraits(OpFamily.DATA_MOVEMENT, output_size=1), "RESIZE_NEAREST_NEIGHBOR"),
    (
        OpTraits(OpFamily.DATA_MOVEMENT),
        """
        BATCH_TO_SPACE_ND BROADCAST_TO CONCAT_EMBEDDINGS DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE
        EMBEDDING_LOOKUP_SPARSE FILL MIRROR_PAD PACK PAD PADV2 REVERSE_SEQUENCE REVERSE_V2 SHAPE
        SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V STABLEHLO_BROADCAST_IN_DIM
        STABLEHLO_CONCATENATE STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE
        STABLEHLO_GATHER STABLEHLO_PAD STABLEHLO_RESHAPE STABLEHLO_SCATTER STABLEHLO_SLICE
        STABLEHLO_TRANSPOSE UNPACK
        """,
    ),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.ADD), "ADD"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.SUBTRACT), "SUB"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.DIVIDE, has_pole=True), "DIV"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.DIVIDE), "FLOOR_DIV FLOOR_MOD"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.MAXIMUM), "MAXIMUM"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.MINIMUM), "MINIMUM"),
    (
        OpTraits(OpFamily.ELEMENTWISE, OpKind.RANDOM),
        "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
    ),
    (OpTraits(OpFamily.ELEMENTWISE, has_pole=True), "POW"),
    (OpTraits(OpFamily.ELEMENTWISE, has_pole=True, is_approximate_in_int16=True), "LOG RSQRT"),
    (OpTraits(OpFamily.ELEMENTWISE, is_approximate_in_int16=True), "EXP SQUARED_DIFFERENCE"),
    (
        OpTraits(OpFamily.ELEMENTWISE),
        """
        ABS ADD_N ATAN2 BITCAST BITWISE_XOR BROADCAST_ARGS BUCKETIZE CEIL COMPLEX_ABS COS CUSTOM
        DELEGATE DENSIFY DILATE EQUAL FLOOR GREATER GREATER_EQUAL HASHTABLE HASHTABLE_FIND
        HASHTABLE_IMPORT HASHTABLE_LOOKUP HASHTABLE_SIZE IMAG LESS LESS_EQUAL LOGICAL_AND
        LOGICAL_NOT LOGICAL_OR LSH_PROJECTION MATRIX_DIAG MATRIX_SET_DIAG MUL NEG
        NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 NOT_EQUAL ONE_HOT
        PLACEHOLDER_FOR_GREATER_OP_CODES RANGE RANK REAL RFFT2D RIGHT_SHIFT ROUND SEGMENT_SUM SELECT
        SELECT_V2 SIGN SIN SKIP_GRAM SPARSE_TO_DENSE SQRT SQUARE STABLEHLO_ABS STABLEHLO_ADD
        STABLEHLO_AND STABLEHLO_CBRT STABLEHLO_COMPARE STABLEHLO_COMPOSITE STABLEHLO_COSINE
        STABLEHLO_CUSTOM_CALL STABLEHLO_DIVIDE STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_IOTA
        STABLEHLO_LOG STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY STABLEHLO_NEGATE
        STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RNG_BIT_GENERATOR STABLEHLO_RSQRT
        STABLEHLO_SELECT STABLEHLO_SHIFT_LEFT STABLEHLO_SORT STABLEHLO_SUBTRACT UNIQUE
        UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM WHERE
        ZEROS_LIKE
        """,
    ),
)
CUSTOM_TRAITS_BY_TYPE = build_trait_table(
    (OpTraits(OpFamily.CUSTOM), "TFLite_Detection_PostProcess"),
    (
        OpTraits(OpFamily.CUSTOM),
        """
        SignalDelay SignalEnergy SignalFftAutoScale SignalFilterBank SignalFilterBankLog
        SignalFilterBankSpectralSubtraction SignalFilterBankSquareRoot SignalFramer SignalIrfft
        SignalOverlapAdd SignalPCAN SignalRfft SignalStacker SignalWindow
        """,
    ),
    (OpTraits(OpFamily.CUSTOM, inherits_name=True), "ethos-u"),
    (OpTraits(OpFamily.CONVOLUTION), "Convolution2DTransposeBias"),
    (OpTraits(OpFamily.CONVERSION), "TFLM_DECODE"),
    (
        OpTraits(OpFamily.CUSTOM, OpKind.RANDOM),
        """
        FlexMultinomial FlexRandomStandardNormal FlexRandomUniform FlexRandomUniformInt Multinomial
        RandomStandardNormal RandomUniform RandomUniformInt
        """,
    ),
)


def get_op_traits(op: Op) -> OpTraits:
    if op.is_custom:
        return CUSTOM_TRAITS_BY_TYPE.get(op.type, CUSTOM_OP_TRAITS)
    return OP_TRAITS.get(op.type, DEFAULT_TRAITS)
