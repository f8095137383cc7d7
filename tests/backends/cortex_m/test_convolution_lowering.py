"""Convolutions beyond the plain int8 one, from a core graph or a model to the emulators."""

import numpy as np
import pytest

import workbench as wb
from tests.support.cortex_m import CORES, require_emulator
from tests.support.cpu_cases import make_array, pick, pick_sizes, pick_zero_point
from tests.support.cpu_checks import make_graph
from tests.support.onnx_models import generate_integers, make_network
from tests.support.random_graphs import RandomGraphBuilder, make_random_inputs
from tests.support.tflite_cases import TfliteOpCase
from tests.support.tosa_files import make_conv_layer_file
from workbench.backends.cortex_m.compiler import compile_graph
from workbench.backends.cortex_m.layers import WeightedLayer
from workbench.backends.cortex_m.lowering import lower_graph
from workbench.backends.cortex_m.runner import CortexMRunner
from workbench.core import ops
from workbench.core.fixed_point import quantize_multiplier
from workbench.formats.loading import read_network
from workbench.lowering.lowerer import lower
from workbench.targets.target import CPUS

on_both_cores = pytest.mark.parametrize("cpu", CORES)


def assert_stage_is_exact(stage, x, cpu):
    require_emulator(cpu)
    (output,) = CortexMRunner(compile_graph(make_graph([x], stage), CPUS[cpu])).run([x])
    np.testing.assert_array_equal(output, stage(x), strict=True)


def assert_model_is_exact(model, cpu="cortex-m4", **options):
    require_emulator(cpu)
    inputs = make_random_inputs(model.network)
    actual = model.compile("cortex-m", cpu=cpu, **options).run(inputs).outputs[0]
    expected = model.compile("reference").run(inputs).outputs[0]
    assert len(np.unique(expected)) > 4
    np.testing.assert_array_equal(actual, expected, strict=True)


def make_transposed_case(rng):
    dtype, channel_count = pick(rng, "int8", "int8", "uint8"), pick(rng, 1, 3, 8)
    x = make_array(rng, (pick(rng, 1, 2), *pick_sizes(rng, 2, 5), pick(rng, 1, 3, 8)), dtype)
    kernel, stride = pick_sizes(rng, 2, 5), pick_sizes(rng, 2, 4)
    weights = make_array(rng, (channel_count, *kernel, x.shape[3]), "int8")
    bias = rng.integers(-9999, 9999, channel_count).astype(np.int32)
    extents = np.subtract(x.shape[1:3], 1) * stride + kernel
    out_pad = [int(rng.integers(-((n - 1) // 2), 3)) for n in extents for _ in range(2)]
    attributes = {"stride": stride, "out_pad": out_pad, "input_zp": pick_zero_point(rng, dtype)}
    multiplier, shift = quantize_multiplier(rng.uniform(0.001, 0.003, channel_count))
    rescale = {"multiplier": multiplier, "shift": shift, "dtype": dtype, "output_zp": 20}

    def stage(x):
        sums = ops.transpose_conv2d(x, weights, bias, **attributes)
        return ops.clamp(ops.rescale(sums, **rescale), min_val=2, max_val=120)

    return stage, x


@on_both_cores
@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 30), marks=pytest.mark.whole)], ids=["quick", "more"]
)
def test_transposed_convolution_is_exact(cpu, seeds):
    for seed in seeds:
        assert_stage_is_exact(*make_transposed_case(np.random.default_rng(seed)), cpu)


@pytest.mark.parametrize(("kernel", "stride", "layer_count"), [(2, 2, 1), (3, 2, 4), (16, 8, 4)])
def test_transposed_convolution_stores_each_weight_once(kernel, stride, layer_count):
    generator = RandomGraphBuilder(0)
    x, weights = generator.input(1, 3, 3, 4), generator.add_weights((5, kernel, kernel, 4))
    operands = [1, 3 * stride, 3 * stride, 5], weights, x, generator.add_bias(x, weights, 5)
    y = generator.b.op("TRANSPOSE_CONV", *operands, stride=stride, padding="SAME", scale=0.02)
    model = wb.Model(generator.b.network(y))
    layers = [x for x in lower_graph(lower(model.network)).layers if isinstance(x, WeightedLayer)]
    assert (len(layers), sum(x.weights.size for x in layers)) == (layer_count, weights.size)
    assert_model_is_exact(model)


@on_both_cores
@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("op", [ops.conv2d, ops.depthwise_conv2d], ids=lambda op: op.name)
def test_sums_wrap_around_as_in_the_reference(op, rounding, cpu):
    rng = np.random.default_rng(0)
    x = make_array(rng, (1, 5, 5, 4), "int8")
    weights = make_array(rng, (4, 3, 3, 4) if op is ops.conv2d else (3, 3, 4, 1), "int8")
    bias = np.array([5, 2**31 - 1, -(2**31), 2**31 - 9], np.int32)
    multiplier, shift = quantize_multiplier(np.array([1e-3, 5e-8, 1e-3, 1e-9]))
    rescale = {"multiplier": multiplier, "shift": shift, "dtype": "int8", "rounding": rounding}
    assert_stage_is_exact(lambda x: ops.rescale(op(x, weights, bias), **rescale), x, cpu)


@pytest.mark.parametrize(("cpu", "channel_bytes"), [("cortex-m4", 16), ("cortex-m55", 20)])
def test_per_tensor_depthwise_layer_stores_one_scale(cpu, channel_bytes):
    generator = RandomGraphBuilder(0)
    y = generator.add_depthwise(generator.input(1, 4, 4, 256), (3, 3), per_channel=False)
    model = wb.Model(generator.b.network(y))
    constants = model.compile("cortex-m", cpu=cpu).library.linker.constants
    assert len(constants) // 256 == channel_bytes
    assert_model_is_exact(model, cpu)


def make_qlinear_model(scale=0.0213, channel_factors=1):
    """Return two convolutions of uint8 activations, as onnxruntime's quantizer writes them."""
    text = """g (uint8[1, 4, 9, 7] x) => (uint8[1, 4, 9, 7] z) {
        y = QLinearConv<pads = [1, 1, 1, 1]>(x, s, x_zero, w, w_scale, w_zero, s, y_zero)
        z = QLinearConv<pads = [1, 1, 1, 1]>(y, s, y_zero, w, w_scale, w_zero, s, x_zero)
    }"""
    network = make_network(
        text,
        s=np.float32(scale),
        x_zero=np.uint8(140),
        y_zero=np.uint8(3),
        w=generate_integers("int8", 4, 4, 3, 3),
        w_scale=np.float32(channel_factors) * np.float32(scale / 16),
        w_zero=np.int8(0),
    )
    return wb.Model(network)


@on_both_cores
@pytest.mark.parametrize("ram", [None, "min"])
def test_uint8_activations_are_exact(cpu, ram):
    assert_model_is_exact(make_qlinear_model(), cpu, ram=ram)


def test_channel_with_a_vanishing_scale_has_no_ties():
    assert_model_is_exact(make_qlinear_model(channel_factors=[1, 1e-20, 1, 1]))


def test_tosa_convolution_is_exact():
    assert_model_is_exact(wb.Model(read_network(make_conv_layer_file(batch=2), "model.tosa")))


def test_uint8_is_not_converted_between_convolutions():
    names = [type(x).__name__ for x in lower_graph(lower(make_qlinear_model().network)).layers]
    assert names[names.index("Convolution") + 1] == "Convolution"


def make_op_model(name, dtype):
    return wb.Model(TfliteOpCase(name, dtype, "").make_network())


def quantize_with_samples(model):
    return model.quantize([make_random_inputs(model.network, seed) for seed in range(4)])


@pytest.mark.parametrize(
    ("make_model", "message", "apply_remedy"),
    [
        (
            lambda: make_qlinear_model(scale=2**-6),
            r"rounds to even.*model\.convert_to_tflite\(\)",
            wb.Model.convert_to_tflite,
        ),
        (
            lambda: make_op_model("CONV_2D", "uint8"),
            r"not symmetric int8; model\.quantize\(\)",
            wb.Model.quantize,
        ),
        (
            lambda: make_op_model("CONV_2D", "float32"),
            r"in float32.*model\.quantize\(samples\)",
            quantize_with_samples,
        ),
    ],
    ids=["ties", "uint8", "float"],
)
def test_refusal_names_a_remedy_that_works(make_model, message, apply_remedy):
    model = make_model()
    with pytest.raises(wb.UnsupportedError, match=message):
        model.compile("cortex-m")
    assert_model_is_exact(apply_remedy(model))


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("SVDF", "int8", "SVDF.*sums that are not requantized to 8 bits; .* tflite-micro"),
        ("CONV_2D", "int16", 'int16 activations; quantize the float model with activations="int8"'),
        ("MAX_POOL_2D", "float32", r"in float32.*model\.quantize\(samples\)"),
        ("BATCH_MATMUL", "int8", "weights or a bias that are computed at run time"),
    ],
)
def test_refusal_names_the_cause(name, dtype, message):
    with pytest.raises(wb.UnsupportedError, match=message):
        make_op_model(name, dtype).compile("cortex-m")
