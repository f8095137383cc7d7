"""The layers other than convolutions equal the reference, whole, in stripes and in place."""

import numpy as np
import pytest

import workbench as wb
from tests.support import tosa_cases
from tests.support.cortex_m import CORES
from tests.support.cortex_m_ops import CASE_GENERATORS, check_graphs, make_cases
from tests.support.cpu_cases import make_array, make_quantized_add_case
from tests.support.cpu_checks import make_graph
from tests.support.onnx_models import generate_inputs, make_network
from tests.support.random_graphs import make_random_inputs
from tests.support.shared import get_shared_path
from tests.support.tflite_cases import TfliteOpCase
from workbench.backends.cortex_m.layers import Stripe
from workbench.backends.cortex_m.lowering import lower_graph
from workbench.backends.cortex_m.ops.formulas import Affine, Lookup
from workbench.core import ops
from workbench.core.fixed_point import quantize_multiplier
from workbench.errors import UnsupportedError
from workbench.lowering.lowerer import lower

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
on_both_cores = pytest.mark.parametrize("cpu", CORES)

TFLITE_OPS = [
    *("SOFTMAX", "SOFTMAX:wider", "MEAN", "RESIZE_BILINEAR", "MUL", "PRELU", "SPLIT", "PADV2"),
    *("ADD", "SUB", "SQUARED_DIFFERENCE", "MAXIMUM", "HARD_SWISH", "LEAKY_RELU", "RELU", "TANH"),
    *("AVERAGE_POOL_2D", "MAX_POOL_2D", "SUM", "REDUCE_MAX", "QUANTIZE"),
    *("CONCATENATION", "STRIDED_SLICE", "TRANSPOSE", "MIRROR_PAD", "PACK", "GATHER", "TILE"),
    *("RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE", "SPACE_TO_BATCH_ND", "DEQUANTIZE"),
]
ONNX_OPS = [
    "Add(a, b)",
    "Mul(a, b)",
    "Sigmoid(a)",
    "GlobalAveragePool(a)",
    "AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(a)",
    "AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(a)",
    "MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(a)",
    "Concat<axis=1>(a, b)",
    'Resize<mode="linear">(a, , factors)',
]


def make_qdq_network(op, input_scale=0.05, output_scale=0.1):
    text = f"""g (int8[1, 5, 6, 4] x, int8[1, 5, 6, 4] y) => (int8[N, C, H, W] z) {{
        a = DequantizeLinear(x, input_scale, zero)
        b = DequantizeLinear(y, output_scale, zero)
        c = {op}
        z = QuantizeLinear(c, output_scale, zero)
    }}"""
    scales = {"input_scale": np.float32(input_scale), "output_scale": np.float32(output_scale)}
    return make_network(text, zero=np.int8(-3), factors=np.float32([1, 1, 2, 2]), **scales)


def lower_layers(arrays, *stages):
    return lower_graph(make_graph(arrays, *stages)).layers


@on_both_cores
@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 14), marks=pytest.mark.whole)], ids=["quick", "more"]
)
def test_random_layers_are_exact(cpu, seeds):
    check_graphs([case for item in CASE_GENERATORS for case in make_cases(item, seeds)], cpu)


@on_both_cores
@pytest.mark.parametrize(
    ("names", "rounding"),
    [
        (TFLITE_OPS[:5], "double"),
        pytest.param(TFLITE_OPS[5:], "double", marks=pytest.mark.whole),
        pytest.param(TFLITE_OPS, "single", marks=pytest.mark.whole),
    ],
    ids=["quick", "double", "single"],
)
def test_tflite_ops_are_exact(cpu, names, rounding):
    networks = [TfliteOpCase(name, "int8", "").make_network() for name in names]
    check_graphs([(lower(n, rounding=rounding), make_random_inputs(n)) for n in networks], cpu)


@on_both_cores
@pytest.mark.parametrize("input_scale", [0.05, pytest.param(0.0731, marks=pytest.mark.whole)])
def test_onnx_qdq_ops_are_exact(cpu, input_scale):
    networks = [make_qdq_network(op, input_scale) for op in ONNX_OPS]
    check_graphs([(lower(network), generate_inputs(network)) for network in networks], cpu)


@on_both_cores
@pytest.mark.whole
def test_tosa_ops_are_exact(cpu):
    names = "AVG_POOL2D", "RESIZE bilinear", "TABLE int8", "RESCALE double", "MUL shifted", "PAD"
    cases = (tosa_cases.VALID[name] for name in names)
    check_graphs([(lower(wb.load(file).network), inputs) for file, inputs, _ in cases], cpu)


@on_both_cores
def test_add_is_one_multiplication_per_input_and_exact_on_every_pair(cpu):
    _, stage = make_quantized_add_case(np.random.default_rng(1), real_scales=True)
    dtype = make_quantized_add_case(np.random.default_rng(1))[0][0].dtype
    arrays = list(np.indices((256, 256)).astype(dtype))
    (kernel,), _, _ = check_graphs([(make_graph(arrays, stage), arrays)], cpu, [None])
    assert isinstance(kernel.layer.formula, Affine)


@on_both_cores
def test_averages_round_every_sum_as_a_division_does(cpu):
    """Row i has ones in its first i pixels, so each window's sum is one more than the last."""
    ones = np.arange(6)[:, None] < np.arange(7)
    x = (np.arange(-128, 127) + ones.T[:, :, None]).astype(np.int8).reshape(1, 7, 6, 255)
    stages = [
        lambda x, pad=pad: ops.avg_pool2d(x, kernel=(1, 6), pad=pad, rounding="half_away")
        for pad in [(0, 0, 0, 0), (0, 0, 5, 5)]
    ]
    check_graphs([(make_graph([x], stage), [x]) for stage in stages], cpu, [None])


def test_chain_of_ops_on_one_byte_is_one_table():
    multiplier, shift = quantize_multiplier(1 / 200)
    stages = (
        lambda x: ops.dequantize(x, scale=0.1),
        lambda x, real: ops.sigmoid(real),
        lambda x, _, gate: ops.quantize(gate, scale=1 / 127, dtype="int8"),
        lambda x, *earlier: ops.rescale(
            ops.mul(ops.cast(x, dtype="int32"), ops.cast(earlier[-1], dtype="int32")),
            multiplier=multiplier,
            shift=shift,
            dtype="int8",
        ),
    )
    arrays = [np.arange(-128, 128, dtype=np.int8)]
    (kernel,), _, _ = check_graphs([(make_graph(arrays, *stages), arrays)], CORES[0], [None])
    assert isinstance(kernel.layer.formula, Lookup)


@pytest.mark.parametrize("instruction_set", ["dsp", "mve"])
def test_stripes_and_equal_formulas_share_one_function(instruction_set):
    rng = np.random.default_rng(0)
    layers = [
        *lower_layers([np.zeros((1, 9, 5, 16), np.int8)], lambda x: ops.negate(x)),
        *lower_layers(
            [np.zeros((80, 48), np.uint8)], lambda x: ops.table(x, make_array(rng, 256, "int8"))
        ),
    ]
    functions = {
        call.function
        for layer in layers
        for stripe in (Stripe(0, 1), Stripe(1, 9))
        for call in layer.create_kernel(instruction_set).create_calls(stripe)
    }
    assert len(functions) == 1


@pytest.mark.parametrize(
    ("dtype", "stage", "message"),
    [
        ("int8", lambda x: ops.argmax(x, axis=3), "has no kernel for argmax"),
        ("float32", lambda x: ops.add(x, x), "in float32.*quantize the float model"),
        ("int16", lambda x: ops.max_pool2d(x, kernel=(2, 2)), "max_pool2d of int16"),
        ("int16", lambda x: ops.dequantize(x, scale=0.5), "dequantize of int16"),
        ("int64", lambda x: ops.reverse(x, axis=1), "reverse of int64"),
        ("int8", lambda x: ops.intdiv(np.int8(7), x), "an integer is divided by zero"),
        ("int8", lambda x: ops.dequantize(x, scale=[1, 2], axis=3), "a scale for each channel"),
        ("float32", lambda x: ops.quantize(x, scale=1e-35, dtype="int8"), "its scale is 1"),
        ("float32", lambda x: ops.quantize(x, scale=1, dtype="int16"), "float32 to int16"),
        (
            "int8",
            lambda x: ops.avg_pool2d(x, kernel=(50, 50), pad=(1, 1, 1, 1)),
            "2,500 elements, past the limit of 2,047 with padding",
        ),
    ],
)
def test_uncovered_op_is_refused_with_its_cause(dtype, stage, message):
    with pytest.raises(UnsupportedError, match=f"STAGE_0.*{message}"):
        lower_layers([np.zeros((1, 50, 50, 2), dtype)], stage)


def test_onnx_softmax_is_refused_with_a_remedy_that_works():
    network = make_qdq_network("Softmax(a)", output_scale=1 / 256)
    with pytest.raises(UnsupportedError, match="convert_to_tflite"):
        lower_graph(lower(network))
    assert lower_graph(lower(wb.Model(network).convert_to_tflite().network)).layers


def test_custom_op_is_refused():
    network = TfliteOpCase("TFLite_Detection_PostProcess", "uint8", "").make_network()
    with pytest.raises(UnsupportedError, match="no kernel for custom ops"):
        lower_graph(lower(network))


@pytest.mark.whole
@pytest.mark.parametrize(
    ("cpu", "add", "quantize"), [("cortex-m4", 6.3, 21), ("cortex-m55", 1.9, 5.6)]
)
def test_instructions_per_element(cpu, add, quantize):
    graph = lower(wb.load(get_shared_path("field/tinyengine_vww.tflite")).network)
    arrays = [make_array(np.random.default_rng(0), x.shape, x.dtype) for x in graph.inputs]
    kernels, costs, _ = check_graphs([(graph, arrays)], cpu, [None], measures=True)
    for op_type, limit in (("ADD", add), ("QUANTIZE", quantize)):
        counts = [
            cost.instructions / kernel.layer.output.size
            for kernel, cost in zip(kernels, costs, strict=True)
            if kernel.layer.group.op.type == op_type
        ]
        assert max(counts) <= limit
