import shutil
import subprocess
from functools import cache

import numpy as np
import pytest

import workbench as wb
from tests.support.drawn import HELD_OUT, generate_test_set, generate_training_set
from tests.support.random_graphs import make_random_network
from tests.support.shared import (
    get_shared_model_path,
    get_shared_path,
    load_examples,
    select_quick_cases,
)
from tests.support.tflm_arena import run_in_arena, serialize_network
from tests.support.tflm_cases import CASES, UncheckedGraphBuilder, make_tflm_case
from workbench.analysis.diff.metrics import compute_metrics
from workbench.errors import InputError
from workbench.graph import Quantization
from workbench.runtime.external_runtimes import capture_litert_tensors, capture_tflm_tensors
from workbench.runtime.interpreter import Interpreter
from workbench.transforms.quantize.clipping import Histogram
from workbench.transforms.quantize.op_constraints import compute_qparams, select_rule

INT8, INT16 = np.dtype("int8"), np.dtype("int16")
SINGLE_OPS = [
    f"{name}-{dtype}"
    for name in CASES
    for dtype in (INT8, INT16)
    if "/" not in name and select_rule(make_tflm_case(name, "float32").main.ops[0], dtype)
    if make_tflm_case(name, "float32").main.ops[0].type == name
]


def quantize(network, samples, **options):
    return wb.Model(network).quantize(samples, **options).network


@cache
def quantize_sample_model(count=8, **options):
    return wb.load("mobilenet_float.tflite").quantize(generate_training_set(count), **options)


def make_random_samples(network, count=4, low=-2.0, seed=0):
    rng = np.random.default_rng(seed)
    return [
        [rng.uniform(low, 3, tensor.shape).astype(np.float32) for tensor in network.main.inputs]
        for _ in range(count)
    ]


def measure_snr_db(network, quantized, arrays):
    """Return the SNR in dB of the worst output of `quantized`, after saving and reloading it."""
    model = wb.load(serialize_network(quantized))
    actual_outputs = model.run(arrays, backend="reference").arrays
    expected = Interpreter(network, "reference").run(arrays)
    pairs = zip(model.outputs, actual_outputs, expected, strict=True)
    return min(
        compute_metrics(tensor, tensor.dequantize(actual), reference).snr_db
        for tensor, actual, reference in pairs
    )


def list_op_types(network):
    return [op.type for op in network.main.ops]


@pytest.mark.parametrize("case", select_quick_cases(SINGLE_OPS, 30))
def test_quantized_op_matches_float_and_tflm(case):
    name, activations = case.split("-")
    network = make_tflm_case(name, "float32")
    rng = np.random.default_rng(1)
    for tensor in network.main.tensors:
        if tensor.is_constant and tensor.dtype == np.float32:
            tensor.data = np.array(rng.normal(size=tensor.shape), np.float32)
    samples = make_random_samples(network, low=0.5 if name == "RSQRT" else -2)
    quantized = quantize(network, samples, activations=activations)
    assert all(tensor.dtype != np.float32 for tensor in quantized.main.tensors)
    if not name.startswith("ARG"):  # a near tie may go either way
        assert measure_snr_db(network, quantized, samples[0]) > 30
    model = wb.Model(quantized)
    arrays = model.prepare(samples[0]).arrays
    tflm_result = run_in_arena(serialize_network(quantized), arrays, 100_000).outputs
    for actual, expected in zip(
        model.run(arrays, backend="reference").arrays, tflm_result, strict=True
    ):
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize("seed", select_quick_cases(range(36), 3))
def test_quantized_random_network_matches_float_and_tflm(seed):
    network = make_random_network(seed, dtype="float32")
    samples = make_random_samples(network)
    quantized = quantize(network, samples, activations=("int8", "int16")[seed % 2])
    assert measure_snr_db(network, quantized, samples[0]) > 15
    model = wb.Model(quantized)
    arrays = model.prepare(samples[0]).arrays
    tflm_result = run_in_arena(serialize_network(quantized), arrays, 1 << 20).outputs
    for actual, expected in zip(
        model.run(arrays, backend="reference").arrays, tflm_result, strict=True
    ):
        assert np.array_equal(actual, expected)


@pytest.mark.whole
def test_quantized_sample_follows_specification(tmp_path):
    source, standard = wb.load("mobilenet_float.tflite"), wb.load("mobilenet.tflite")
    quantize_sample_model(equalize=False).save(tmp_path / "ours.tflite")
    model = wb.load(tmp_path / "ours.tflite")
    assert list(model.ops["name"]) == list(source.ops["name"])
    assert model.labels == source.labels
    assert model.network.signatures[0].inputs.keys() == source.network.signatures[0].inputs.keys()
    for op, standard_op in zip(model.network.main.ops, standard.network.main.ops, strict=True):
        assert (op.type, op.outputs[0].dtype) == (standard_op.type, INT8)
        if op.type in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
            data, weights, bias = op.inputs
            scales = weights.quantization.scales
            assert np.allclose(scales, standard_op.inputs[1].quantization.scales, rtol=1e-6)
            assert np.abs(weights.data - standard_op.inputs[1].data.astype(int)).max() <= 1
            assert weights.data.min() >= -127 and not weights.quantization.zero_points.any()
            assert bias.dtype == np.int32
            assert np.allclose(bias.quantization.scales / scales, data.quantization.scale, atol=0)
    assert model.outputs[0].quantization == Quantization.create(1 / 256, -128)


@pytest.mark.whole
@pytest.mark.parametrize("activations", ["int8", pytest.param("int16", marks=pytest.mark.whole)])
@pytest.mark.parametrize(
    "backend", ["cpu", *(pytest.param(b, marks=pytest.mark.whole) for b in ("reference", "npu"))]
)
def test_quantized_sample_is_bit_exact_with_tflm(activations, backend):
    pytest.importorskip("tflite_micro")
    model = wb.load(serialize_network(quantize_sample_model(activations=activations).network))
    program = model.compile(backend)
    for index in range(2):
        arrays = model.prepare(generate_test_set(2)[0][index] / 127.5 - 1).arrays
        actual = program.run(arrays, capture=True).tensors
        tflm_result = capture_tflm_tensors(serialize_network(model.network), arrays, 4 << 20)
        assert len(tflm_result) == len(model.ops)
        assert all(np.array_equal(actual[index], array) for index, array in tflm_result.items())


@pytest.mark.whole
@pytest.mark.parametrize("options", [{}, {"activations": "int16"}, {"keep_float": 5}])
def test_quantized_sample_runs_on_litert(options):
    pytest.importorskip("ai_edge_litert")
    model = wb.load(serialize_network(quantize_sample_model(**options).network))
    tensors = capture_litert_tensors(
        serialize_network(model.network),
        model.prepare(wb.load("mobilenet.tflite").sample_image).arrays,
    )
    assert model.labels[tensors[model.outputs[0].index].argmax()] == "balloon"


@pytest.mark.whole
@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_quantized_sample_compiles_fully_with_vela(activations, tmp_path):
    if not (vela := shutil.which("vela")):
        pytest.skip("vela is not installed")
    quantize_sample_model(activations=activations).save(tmp_path / "m.tflite")
    subprocess.run([vela, "m.tflite", "--output-dir", "."], cwd=tmp_path, check=True)
    assert list(wb.load(tmp_path / "m_vela.tflite").ops["type"]) == ["ethos-u"]


@pytest.mark.whole
@pytest.mark.parametrize("options", [{}, {"calibration": "percentile"}, {"activations": "int16"}])
def test_quantized_sample_preserves_held_out_accuracy(options):
    baselines = [wb.load("mobilenet_float.tflite"), wb.load("mobilenet.tflite")]
    data = generate_test_set(len(HELD_OUT))
    result = quantize_sample_model(300, **options).evaluate(data, against=baselines)
    actual, in_float, standard = result.table["top_1"]
    assert 0.95 < in_float < 1
    assert actual >= in_float - 0.01
    # Allow two standard errors of the paired difference, to which only disagreements contribute.
    differing = (1 - result.table["agreement"][2]) * result.samples
    assert actual >= standard - 2 * np.sqrt(differing) / result.samples


def test_keep_float_leaves_selected_ops_in_float():
    model = quantize_sample_model(keep_float=(0, "SOFTMAX", 4, 5), float_io=True)
    op_types = list_op_types(model.network)
    assert op_types[:2] == ["CONV_2D", "QUANTIZE"] and op_types[-2:] == ["DEQUANTIZE", "SOFTMAX"]
    assert (op_types.count("QUANTIZE"), op_types.count("DEQUANTIZE")) == (2, 2)
    assert model.inputs[0].dtype == model.outputs[0].dtype == np.float32
    assert model.run(backend="reference").top_k(1).table["label"][0] == "balloon"


@pytest.mark.parametrize("float_io", [False, True])
@pytest.mark.parametrize("keep_float", [(), 0])
def test_quantize_preserves_io_names(float_io, keep_float):
    network = make_tflm_case("ADD", "float32")
    network.metadata["OfflineMemoryAllocation"] = bytes(24)
    samples = make_random_samples(network)
    quantized = quantize(network, samples, float_io=float_io, keep_float=keep_float)
    io_tensors = [*quantized.main.inputs, *quantized.main.outputs]
    assert [tensor.name for tensor in io_tensors] == ["t0", "t1", "t2"]
    assert {tensor.dtype.name for tensor in io_tensors} == {"float32" if float_io else "int8"}
    assert len({tensor.name for tensor in quantized.main.tensors}) == len(quantized.main.tensors)
    assert measure_snr_db(network, quantized, samples[0]) > 35
    assert not quantized.metadata
    assert network.metadata and all(t.dtype == np.float32 for t in network.main.tensors)


def test_unsupported_op_stays_float_with_warning():
    builder = UncheckedGraphBuilder("float32")
    builder.op("TANH", [builder.op("SIN", [builder.op("ABS", [builder.input()])])])
    samples = make_random_samples(builder.network())
    with pytest.warns(UserWarning, match="Left in float.*: SIN"):
        quantized = quantize(builder.network(), samples)
    assert list_op_types(quantized) == ["ABS", "DEQUANTIZE", "SIN", "QUANTIZE", "TANH"]
    assert measure_snr_db(builder.network(), quantized, samples[0]) > 35


def test_concatenation_requantizes_only_shared_or_fixed_inputs():
    builder = UncheckedGraphBuilder("float32")
    x = builder.input()
    large, shared_small = (
        builder.op("MUL", [x, builder.constant([k], "float32")]) for k in (5, 0.5)
    )
    parts = [large, builder.op("ABS", [x]), builder.op("TANH", [x]), shared_small]
    joined = builder.op("CONCATENATION", parts, [builder.tensor((4, 4, 6, 8))], axis=0)
    builder.graph.outputs = [joined, builder.op("ABS", [shared_small])]
    samples = make_random_samples(builder.network())
    quantized = quantize(builder.network(), samples)
    assert list_op_types(quantized).count("QUANTIZE") == 2
    join = quantized.main.ops[-2]
    assert all(tensor.quantization == join.outputs[0].quantization for tensor in join.inputs)
    assert measure_snr_db(builder.network(), quantized, samples[0]) > 35


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_quantize_preserves_bias_of_dead_channels(activations):
    builder = UncheckedGraphBuilder("float32")
    weights = builder.constant(np.outer([1, 0, 1e-12, 0], np.ones(6)), "float32")
    operands = [builder.input((1, 6)), weights, builder.constant([0, 5, -4, 0], "float32")]
    builder.op("FULLY_CONNECTED", operands, [builder.tensor((1, 4))])
    samples = make_random_samples(builder.network())
    assert (
        measure_snr_db(
            builder.network(),
            quantize(builder.network(), samples, activations=activations),
            samples[0],
        )
        > 35
    )


def test_quantize_folds_float16_weights():
    builder = UncheckedGraphBuilder("float32")
    half = builder.constant(np.linspace(-1, 1, 24).reshape(4, 6), "float16")
    weights = builder.op("DEQUANTIZE", [half], [builder.tensor((4, 6))])
    builder.op("FULLY_CONNECTED", [builder.input((1, 6)), weights, None], [builder.tensor((1, 4))])
    samples = make_random_samples(builder.network())
    quantized = quantize(builder.network(), samples)
    assert list_op_types(quantized) == ["FULLY_CONNECTED"]
    assert measure_snr_db(builder.network(), quantized, samples[0]) > 35


@pytest.mark.parametrize(
    ("op_type", "size", "activations", "min_snr_db"),
    [("HARD_SWISH", 2, "int16", 70), ("SOFTMAX", 1e-10, "int8", 40)],
)
def test_quantize_rewrites_ops_that_tflm_rejects(op_type, size, activations, min_snr_db):
    network = make_tflm_case(op_type, "float32")
    samples = [[x * np.float32(size)] for (x,) in make_random_samples(network)]
    model = wb.Model(quantize(network, samples, activations=activations))
    assert set(model.ops["dtype"]) == {activations}
    assert measure_snr_db(network, model.network, samples[0]) > min_snr_db
    arrays = model.prepare(samples[0]).arrays
    (tflm_result,) = run_in_arena(serialize_network(model.network), arrays, 100_000).outputs
    assert np.array_equal(model.run(arrays).arrays[0], tflm_result)


def test_quantize_dequantizes_hybrid_embedding():
    b = wb.Builder()
    table = b.constant(np.arange(-60, 60, dtype=np.int8).reshape(10, 12), scale=0.5)
    network = b.build(b.abs(b.dequantize(b.gather(table, b.input((1, 3), "int32"))))).network
    ids = [np.int32([[0, 4, 9]])]
    quantized = quantize(network, [ids])
    assert list_op_types(quantized) == ["GATHER", "ABS"]
    assert measure_snr_db(network, quantized, ids) > 35


def make_flatten_network(dynamic_rank):
    """Mimic converted Keras layers: computed shapes, and 1 for each dynamic dimension."""
    b = wb.Builder()
    x = b.input((1, 8, 3))
    phases = b.space_to_batch_nd(x, np.int32([4]), np.int32([[0, 0]]))
    whole = b.batch_to_space_nd(b.abs(phases), np.int32([4]), np.int32([[0, 0]]))
    batch = b.reduce_prod(b.slice(b.shape(whole), [0], [1]), np.int32([0]))
    network = b.build(b.reshape(whole, b.pack(batch, b.constant(np.int32(-1))))).network
    for tensor in network.main.tensors:
        if tensor.dtype == np.float32:
            tensor.shape = (1, *tensor.shape[1:])
            tensor.signature = (-1,) * dynamic_rank + tensor.shape[dynamic_rank:]
    return network


def test_dynamic_batch_becomes_static_and_runs_on_tflm():
    network = make_flatten_network(dynamic_rank=1)
    samples = make_random_samples(network)
    model = wb.load(serialize_network(quantize(network, samples)))
    assert list_op_types(model.network) == [
        "SPACE_TO_BATCH_ND",
        "ABS",
        "BATCH_TO_SPACE_ND",
        "RESHAPE",
    ]
    assert measure_snr_db(network, model.network, samples[0]) > 35
    assert set(model.diff(samples[0], against=wb.Model(network)).table["verdict"]) == {"agrees"}
    arrays = model.prepare(samples[0]).arrays
    (tflm_result,) = run_in_arena(serialize_network(model.network), arrays, 100_000).outputs
    assert np.array_equal(model.run(arrays).arrays[0], tflm_result)


def test_other_dynamic_dimensions_stay_dynamic():
    network = make_flatten_network(dynamic_rank=2)
    quantized = quantize(network, make_random_samples(network))
    assert measure_snr_db(network, quantized, [np.full((2, 12, 3), -1.5, np.float32)]) > 35


def test_calibration_skips_unreadable_files_in_directory(tmp_path):
    network = make_tflm_case("ABS", "float32")
    np.save(tmp_path / "a.npy", np.full((1, 4, 6, 8), 25.5, np.float32))
    (tmp_path / "LICENSE.txt").write_text("Public domain")
    with pytest.warns(UserWarning, match="1 file.*LICENSE.txt"):
        assert quantize(network, tmp_path).main.inputs[0].quantization.scale == pytest.approx(0.1)
    (tmp_path / "a.npy").unlink()
    with pytest.raises(InputError, match=r"no samples.*LICENSE"):
        quantize(network, tmp_path)


@pytest.mark.whole
@pytest.mark.parametrize(
    ("name", "published_name", "normalize"),
    [
        ("vww_96_float", "vww_96_int8", "[0,1]"),
        ("pretrainedResnet", "pretrainedResnet_quant", "[0,255]"),
    ],
)
def test_quantized_public_model_matches_published_int8_agreement(name, published_name, normalize):
    source = wb.load(get_shared_model_path(name))
    baselines = [
        source.quantize(generate_training_set(100), normalize=normalize),
        wb.load(get_shared_model_path(published_name)),
    ]
    result = source.evaluate(generate_test_set(300)[0], against=baselines, normalize=normalize)
    _, actual, published = result.table["agreement"]
    assert actual >= published - 2 * np.sqrt(result.changed_count) / result.samples


@pytest.mark.whole
def test_hybrid_model_becomes_fully_integer():
    source = wb.load(get_shared_model_path("kws_ref_model_float32"))
    samples = [
        i for i, _ in load_examples(get_shared_path("models/kws_ref_model_float32.examples.npz"))
    ]
    model = source.quantize(samples)
    assert set(model.ops["dtype"]) == {"int8"}
    assert model.evaluate(samples, against=source).agreement == 1
    arrays = model.prepare(samples[0]).arrays
    (tflm_result,) = run_in_arena(serialize_network(model.network), arrays, 1 << 20).outputs
    assert np.array_equal(model.run(arrays).arrays[0], tflm_result)


@pytest.mark.parametrize("seed", range(5))
def test_histogram_matches_exact_percentiles_within_one_bin(seed):
    rng = np.random.default_rng(seed)
    values = (rng.standard_cauchy((20, 1000)) * 10.0 ** rng.integers(-9, 9)).astype(np.float32)
    histogram = Histogram()
    for row in values:
        histogram.add(row)
    ordered = np.sort(values, axis=None)
    ratios = np.array(histogram.compute_percentile_range(99)) / ordered[[200, -201]]
    assert ((ratios >= 1) & (ratios < 1.008)).all()


def test_percentile_calibration_clips_outlier():
    builder = UncheckedGraphBuilder("float32", (1, 5000))
    x = builder.input()
    builder.op("ABS", [builder.op("MUL", [x, x])])
    samples = make_random_samples(builder.network())
    samples[0][0][0, 0] = 30
    maxima = [
        255
        * quantize(builder.network(), samples, calibration=name)
        .main.ops[0]
        .outputs[0]
        .quantization.scale
        for name in ("minmax", "percentile")
    ]
    assert maxima == pytest.approx([900, 9], rel=0.01)


@pytest.mark.parametrize("dtype", [INT8, INT16])
def test_mse_range_is_near_the_best_of_an_exhaustive_search(dtype):
    values = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)
    histogram, bounds = Histogram(), np.array([values.min(), values.max()], float)
    histogram.add(values)

    def measure_error(low, high):
        quantization = compute_qparams((low, high), dtype)
        return np.mean(
            (quantization.dequantize(quantization.quantize(values, dtype)) - values) ** 2
        )

    errors = [measure_error(*bounds * fraction) for fraction in np.linspace(1, 0.5, 11)]
    assert measure_error(*histogram.compute_mse_range(tuple(bounds), dtype)) < 1.02 * min(errors)
    assert (np.argmin(errors) > 0) == (dtype == INT8)


def test_mse_calibration_narrows_a_heavy_tailed_range():
    b = wb.Builder()
    model = b.build(b.tanh(b.mul(b.input((1, 50_000)), 2.0)))
    samples = np.random.default_rng(0).laplace(size=(4, 50_000)).astype(np.float32)
    minmax, mse = (
        model.quantize(samples, calibration=name).network.main.ops[0].outputs[0].quantization.scale
        for name in ("minmax", "mse")
    )
    assert 0.6 * minmax < mse < 0.95 * minmax


def test_quantize_stores_normalization_in_metadata():
    network = wb.load("mobilenet_float.tflite").network.copy()
    network.metadata.clear()
    dark_images = generate_training_set(2) // 2
    with pytest.raises(InputError, match="normalize="):
        quantize(network, dark_images)
    model = wb.Model(network).quantize(dark_images, normalize="[0,1]")
    assert model.inputs[0].quantization == Quantization.create(1 / 255, -128)
    assert (
        "[0, 1] (from the model's metadata)"
        in model.prepare(wb.load("mobilenet.tflite").sample_image).notes[0]
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"samples": []}, "no samples"),
        ({"samples": [np.zeros(3, np.float32)]}, "sample 0.*1×4×6×8, not 3"),
        ({"samples": np.full((2, 4, 6, 8), np.nan, np.float32)}, "sample 0: it holds NaN"),
        ({"samples": np.full((2, 4, 6, 8), np.inf, np.float32)}, "NaN or infinity"),
        ({"keep_float": False}, "False, which is not an op"),
        ({"activations": "int4"}, "int16"),
        ({"calibration": "entropy"}, "percentile"),
        ({"percentile": 0.999}, "above 50"),
        ({"keep_float": [7]}, "7, which is not an op"),
        ({"weights": "int2"}, "int4"),
        ({"calibration": "mse", "percentile": 99}, "does not apply"),
        ({"op_activations": [0]}, "must map ops to types"),
        ({"op_activations": {0: "int4"}}, "op_activations takes"),
        ({"op_activations": {"TANH": "int16"}}, "'TANH', which is not an op"),
        ({"op_weights": {0: "int4"}}, "op 0 ABS.*has no weights"),
        ({"min_snr_db": "high"}, "finite number"),
        ({"min_snr_db": float("nan")}, "finite number"),
        ({"target": "z80"}, "cortex-m4"),
    ],
)
def test_quantize_rejects_invalid_arguments(options, cause):
    network = make_tflm_case("ABS", "float32")
    with pytest.raises(InputError, match=cause):
        quantize(network, **{"samples": make_random_samples(network), **options})


def test_quantize_requires_float_model_and_samples():
    with pytest.raises(InputError, match="already quantized"):
        wb.load("mobilenet.tflite").quantize(generate_training_set(1))
    with pytest.raises(InputError, match="needs samples"):
        wb.load("mobilenet_float.tflite").quantize()


@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf])
def test_attention_mask_preserves_scores(fill):
    b = wb.Builder()
    mask = np.triu(np.full((4, 4), fill, np.float32), 1)
    scores = b.reshape(b.add(b.mul(b.input((4, 4)), 3.0), mask), [1, 16])
    model = b.build(b.mul(b.softmax(b.reshape(scores, [4, 4])), 2.0))
    samples = list(np.random.default_rng(0).normal(size=(8, 4, 4)).astype(np.float32))
    with pytest.warns(UserWarning, match="attention mask is applied: ADD, RESHAPE, SOFTMAX"):
        int8 = model.quantize(samples)
    assert measure_snr_db(model.network, int8.network, [samples[0]]) > 30
    assert model.sensitivity(samples).table["type"].tolist() == ["MUL", "MUL"]
