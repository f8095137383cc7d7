"""The traits of every ONNX op, and of onnxruntime's common contrib ops."""

from dataclasses import replace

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

_POOL = PoolLayout(slice(2, None), ("kernel_shape",), ("strides",), "pads", "auto_pad")
_ALONG_AXIS = IndexLayout(axis="axis")
_BY_COORDINATES = IndexLayout(axis="batch_dims", has_coordinates=True)

_STANDARD_TRAITS = build_trait_table(
    (OpTraits(OpFamily.CONVOLUTION, OpKind.CONVOLUTION), "Conv ConvInteger QLinearConv"),
    (OpTraits(OpFamily.CONVOLUTION, output_size="output_shape"), "ConvTranspose"),
    (OpTraits(OpFamily.CONVOLUTION), "CausalConvWithState DeformConv"),
    (
        OpTraits(OpFamily.DENSE),
        """
        Attention Einsum GRU Gemm GroupedMatMul LSTM LinearAttention MatMul MatMulInteger
        QLinearMatMul RNN ai.onnx.preview.FlexAttention
        """,
    ),
    (OpTraits(OpFamily.POOL, OpKind.MEAN, pool_layout=_POOL), "AveragePool"),
    (OpTraits(OpFamily.POOL, pool_layout=_POOL), "LpPool MaxPool"),
    (OpTraits(OpFamily.POOL, OpKind.MEAN), "GlobalAveragePool Mean ReduceMean"),
    (OpTraits(OpFamily.POOL, OpKind.SUM), "CumSum ReduceSum Sum"),
    (OpTraits(OpFamily.POOL, has_pole=True), "ReduceLogSum"),
    (OpTraits(OpFamily.POOL, is_saturating=True), "ArgMax"),
    (
        OpTraits(OpFamily.POOL),
        """
        ArgMin CumProd GlobalLpPool GlobalMaxPool LogCumSumExp MaxRoiPool MaxUnpool ReduceL1
        ReduceL2 ReduceLogSumExp ReduceMax ReduceMin ReduceProd ReduceSumSquare TopK
        """,
    ),
    (OpTraits(OpFamily.ACTIVATION, OpKind.RELU), "Relu"),
    (OpTraits(OpFamily.ACTIVATION, OpKind.SIGMOID, is_saturating=True), "Sigmoid"),
    (OpTraits(OpFamily.ACTIVATION, is_saturating=True), "Softmax"),
    (
        OpTraits(OpFamily.ACTIVATION),
        """
        BatchNormalization Celu Clip Elu Erf GeGLU Gelu GroupNormalization HardSigmoid HardSwish
        InstanceNormalization LRN LayerNormalization LeakyRelu LogSoftmax LpNormalization
        MeanVarianceNormalization Mish PRelu RMSNormalization Selu Softplus Softsign SwiGLU Swish
        Tanh ThresholdedRelu
        """,
    ),
    (OpTraits(OpFamily.CONVERSION, OpKind.QUANTIZE, inherits_name=True), "QuantizeLinear"),
    (OpTraits(OpFamily.CONVERSION, OpKind.DEQUANTIZE, inherits_name=True), "DequantizeLinear"),
    (OpTraits(OpFamily.CONVERSION, OpKind.CAST, forwards_values=True), "Cast"),
    (OpTraits(OpFamily.CONVERSION), "CastLike DequantizePacked DynamicQuantizeLinear"),
    (OpTraits(OpFamily.CONTROL_FLOW, is_inlinable=True), "If"),
    (OpTraits(OpFamily.CONTROL_FLOW), "Loop Scan"),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.CONCATENATE), "Concat"),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.CONSTANT), "Constant ConstantOfShape"),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.RESHAPE, forwards_values=True), "Reshape"),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.SLICE, forwards_values=True), "Slice"),
    (
        OpTraits(OpFamily.DATA_MOVEMENT, forwards_values=True),
        "Expand Flatten Identity Squeeze Tile Unsqueeze",
    ),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.TRANSPOSE, forwards_values=True), "Transpose"),
    (
        OpTraits(OpFamily.DATA_MOVEMENT, index_layout=_ALONG_AXIS),
        "Gather GatherElements Scatter ScatterElements",
    ),
    (OpTraits(OpFamily.DATA_MOVEMENT, index_layout=_BY_COORDINATES), "GatherND ScatterND"),
    (OpTraits(OpFamily.DATA_MOVEMENT, output_size=3), "Resize"),
    (
        OpTraits(OpFamily.DATA_MOVEMENT),
        """
        CenterCropPad ConcatFromSequence DepthToSpace Pack Pad ReverseSequence Shape SpaceToDepth
        Split SplitToSequence TensorScatter Unpack Upsample
        """,
    ),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.ADD), "Add"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.SUBTRACT), "Sub"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.DIVIDE, has_pole=True), "Div"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.DIVIDE), "Mod"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.MAXIMUM), "Max"),
    (OpTraits(OpFamily.ELEMENTWISE, OpKind.MINIMUM), "Min"),
    (
        OpTraits(OpFamily.ELEMENTWISE, OpKind.RANDOM),
        "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    ),
    (OpTraits(OpFamily.ELEMENTWISE, has_pole=True), "Atanh Log Pow Reciprocal"),
    (
        OpTraits(OpFamily.ELEMENTWISE),
        """
        Abs Acos Acosh AffineGrid And Asin Asinh Atan BitCast BitShift BitwiseAnd BitwiseNot
        BitwiseOr BitwiseXor BlackmanWindow Ceil Col2Im Compress Cos Cosh DFT Det Dropout Equal Exp
        Expm1 EyeLike Floor Greater GreaterOrEqual GridSample HammingWindow HannWindow Hardmax
        ImageDecoder IsInf IsNaN Less LessOrEqual Log1p MelWeightMatrix Mul Neg
        NegativeLogLikelihoodLoss NonMaxSuppression NonZero Not OneHot Optional OptionalGetElement
        OptionalHasElement Or Range RegexFullMatch RoiAlign RotaryEmbedding Round STFT SequenceAt
        SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap
        Shrink Sign Sin Sinh Size SoftmaxCrossEntropyLoss Sqrt StringConcat StringNormalizer
        StringSplit Tan TfIdfVectorizer Trilu Unique Where Xor ai.onnx.preview.training.Adagrad
        ai.onnx.preview.training.Adam ai.onnx.preview.training.Gradient
        ai.onnx.preview.training.Momentum
        """,
    ),
)
_ML_TRAITS = build_trait_table(
    (
        OpTraits(OpFamily.ELEMENTWISE),
        """
        ArrayFeatureExtractor Binarizer CastMap CategoryMapper DictVectorizer FeatureVectorizer
        Imputer LabelEncoder LinearClassifier LinearRegressor Normalizer OneHotEncoder SVMClassifier
        SVMRegressor Scaler TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor ZipMap
        """,
    ),
    prefix="ai.onnx.ml.",
)
_CONTRIB_TRAITS = build_trait_table(
    (OpTraits(OpFamily.CONVOLUTION), "FusedConv NhwcConv NhwcFusedConv QLinearConv"),
    (OpTraits(OpFamily.DENSE, is_hybrid=True), "DynamicQuantizeLSTM"),
    (
        OpTraits(OpFamily.DENSE),
        """
        Attention AttnLSTM DynamicQuantizeMatMul FusedGemm FusedMatMul GroupQueryAttention
        MatMulBnb4 MatMulInteger16 MatMulIntegerToFloat MatMulNBits MultiHeadAttention QAttention
        QGemm TransposeMatMul
        """,
    ),
    (OpTraits(OpFamily.POOL, pool_layout=_POOL), "QLinearAveragePool"),
    (OpTraits(OpFamily.POOL), "NhwcMaxPool QLinearGlobalAveragePool QLinearReduceMean"),
    (
        OpTraits(OpFamily.ACTIVATION),
        """
        BiasGelu BiasSoftmax EmbedLayerNormalization FastGelu Gelu QLinearLeakyRelu QLinearSigmoid
        QLinearSoftmax QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization
        """,
    ),
    (OpTraits(OpFamily.CONVERSION, OpKind.QUANTIZE, inherits_name=True), "QuantizeLinear"),
    (OpTraits(OpFamily.CONVERSION, OpKind.DEQUANTIZE, inherits_name=True), "DequantizeLinear"),
    (OpTraits(OpFamily.DATA_MOVEMENT, OpKind.CONCATENATE), "QLinearConcat"),
    (OpTraits(OpFamily.ELEMENTWISE), "QLinearAdd QLinearMul QLinearWhere"),
    prefix="com.microsoft.",
)
OP_TRAITS = _STANDARD_TRAITS | _ML_TRAITS | _CONTRIB_TRAITS


def get_op_traits(op: Op) -> OpTraits:
    if op.is_custom:
        return CUSTOM_OP_TRAITS
    traits = OP_TRAITS.get(op.type, DEFAULT_TRAITS)
    if traits.family is OpFamily.CONVOLUTION and _is_depthwise(op):
        return replace(traits, family=OpFamily.DEPTHWISE)
    return traits


def _is_depthwise(convolution: Op) -> bool:
    """Return whether `convolution` has several groups, one for each output channel."""
    group_count = convolution.attributes.get("group", 1)
    shape = convolution.outputs[0].shape if convolution.outputs else ()
    return group_count != 1 and len(shape) > 2 and group_count == shape[1]
