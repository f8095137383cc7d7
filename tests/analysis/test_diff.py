from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_accumulator_model, make_chain_model, make_floats
from tests.support.shared import get_shared_model_path, select_quick_cases
from workbench.api import diff
from workbench.graph import Quantization
from workbench.runtime.interpreter import Interpreter


@pytest.fixture(scope="module")
def sample():
    return wb.load("mobilenet.tflite")


def inject_error(model, seed):
    """Change one random layer's scale, zero point or weights; return the model and its index."""
    rng, network = np.random.default_rng(seed), model.network.copy()
    layers = [op for op in network.main.ops if "CONV" in op.type]
    op = layers[rng.integers(len(layers))]
    weights, quantization = op.inputs[1], op.outputs[0].quantization
    if seed % 3 == 0:
        op.outputs[0].quantization = replace(
            quantization, scales=quantization.scales * np.float32(1.1)
        )
    elif seed % 3 == 1:
        op.outputs[0].quantization = Quantization.create(
            quantization.scale, quantization.zero_point + 3
        )
    else:
        weights.data = weights.data.copy()
        weights.data.flat[rng.integers(weights.size)] ^= 0x40
    return wb.Model(network), op.index


@pytest.mark.parametrize("seed", select_quick_cases(range(50), 2))
def test_diff_locates_injected_error(sample, seed):
    corrupted, layer = inject_error(sample, seed)
    x = sample.prepare(wb.sample_pictures()[0]).arrays
    assert corrupted.diff(x, "reference", against=sample).first_fault.op.index == layer
    clean, wrong = (dict(m.run(x, "reference", capture=True).tensors) for m in (sample, corrupted))
    name = sample.network.main.ops[layer].outputs[0].name
    mismatch = corrupted.diff(x, "reference", against=clean).first_fault
    assert mismatch.op.index == layer
    assert mismatch.element == tuple(np.argwhere(clean[name] != wrong[name])[0])


@pytest.mark.whole
def test_diff_of_unchanged_model_has_no_error(sample, tmp_path):
    dump = sample.run(capture=True).save(tmp_path / "dump.npz")
    for against in (wb.load("mobilenet.tflite"), dump, "reference"):
        table = sample.diff(backends=["cpu", "npu"], against=against).table
        assert set(table["verdict"]) == {"agrees"}
        assert not table[["own_steps", "inherited_steps", "total_steps"]].to_numpy().any()


def test_own_error_stays_within_a_step_while_inherited_error_grows(sample):
    diff = sample.diff()
    assert diff.agrees
    assert diff.table["own_steps"].max() == 1
    assert diff.table["inherited_steps"].iloc[0] == 0
    assert diff.table["inherited_steps"].max() > 1
    assert not sample.diff(tolerance=0).agrees


QUANTIZED = [
    *("mobilenet_v1_0.25_128_quant", "mobilenet_v2_1.0_224_quant", "tf2_mobilenet_v2_1.0_224_ptq"),
    *("vww_96_int8", "pretrainedResnet_quant", "kws_ref_model", "ad01_int8", "person_detect"),
]


@pytest.mark.parametrize(
    "name",
    select_quick_cases(
        [*QUANTIZED, "vww_96_float", "pretrainedResnet", "kws_ref_model_float32"], 2
    ),
)
def test_public_models_agree_with_onnxruntime_op_by_op(name):
    table = wb.load(get_shared_model_path(name)).diff(backends=["reference", "cpu"]).table
    assert set(table["verdict"]) == {"agrees"}
    assert not (table["own_steps"] > 1).any()


def test_dump_with_one_wrong_tensor_differs_at_one_op():
    model = make_chain_model()
    tensors = [model.inputs[0], *(op.outputs[0] for op in model.network.main.ops)]
    values = [
        make_floats(1, 2, 3, 4),
        make_floats(2, 4, 6, 8),
        make_floats(3, 5, 0, 9),
        make_floats(3, 5, 0, 9),
    ]
    diff = model.diff(
        against={t.index: v for t, v in zip(tensors, values, strict=True)} | {"stray": 1}
    )
    assert diff.table["verdict"].tolist() == ["agrees", "differs", "agrees"]
    assert diff.first_fault[4:] == ((2,), 7, 0, (), "7.0 on cpu; 0.0 on the dump")
    assert diff.table["inherited_differing"].tolist() == [0, 0, 0.25]
    assert diff.unmatched == ["the dump: stray"]


@pytest.mark.parametrize(
    ("dumped", "message"),
    [
        (make_floats(2, np.nan, 6, 8), "NaN"),
        (make_floats(2, np.inf, 6, 8), "infinity"),
        (make_floats(2, 4), "shape"),
    ],
)
def test_diff_reports_nan_infinity_and_wrong_shape(dumped, message):
    diff = make_chain_model().diff(
        make_floats(1, 2, 3, 4), against={"doubled": dumped}, tolerance=1e9
    )
    assert diff.table["verdict"].tolist() == ["differs", "unchecked", "unchecked"]
    assert message in str(diff.first_fault)


def test_nan_on_both_sides_does_not_agree():
    diff = make_chain_model().diff(make_floats(1, np.nan, 3, 4))
    assert not diff.agrees
    assert diff.first_fault.element == (1,)


def test_infinity_from_mask_is_unchecked():
    b = wb.Builder()
    masked = b.add(b.input((3,)), make_floats(0, -np.inf, 0), name="masked")
    model, x = b.build(b.softmax(b.mul(masked, 2.0))), make_floats(1, 2, 3)
    assert model.diff(x).table["verdict"].tolist() == ["unchecked", "unchecked", "agrees"]
    assert not model.diff(x, against={"masked": make_floats(1, np.finfo("f4").min, 3)}).first_fault
    for dumped, index in (([1, -np.inf, 4], 2), ([1, np.inf, 3], 1), ([-np.inf, -np.inf, 3], 0)):
        assert model.diff(x, against={"masked": make_floats(*dumped)}).first_fault.element == (
            index,
        )


@pytest.mark.parametrize("value", [3e38, np.inf])
def test_overflow_or_infinite_input_differs(value):
    mismatch = make_chain_model().diff(make_floats(1, value, 3, 4)).first_fault
    assert mismatch.op.index == 0
    assert str(mismatch).endswith("infinity on both sides. First at [1]: inf.")


def test_diff_accepts_result_as_dump():
    model, x = make_chain_model(), make_floats(1, 2, 3, 4)
    assert model.diff(against=model.run(x, capture=True)).count("agrees") == 3
    assert model.diff(x, against=model.run(x + 1)).first_fault.op.index == 2


def test_diff_resets_compiled_interpreters_and_leaves_them_open():
    model, x = make_accumulator_model(), make_floats(1, 2)
    interpreter = Interpreter(model.network)
    interpreter.run([x])
    assert diff.diff(model, x, "cpu", "reference", None, None, {"cpu": interpreter}).agrees
    assert interpreter.run([x])[0].tolist() == [1, 2]


def test_metrics_match_their_definitions():
    actual, expected = make_floats(2, 4, 6, 8), make_floats(2, 4, 6, 10)
    row = make_chain_model().diff(actual / 2, against={"doubled": expected}).table.iloc[0]
    assert (row["own_error"], row["own_differing"]) == (0.2, 0.25)
    assert row["own_snr_db"] == pytest.approx(10 * np.log10(156 / 4))
    assert row["own_cosine"] == pytest.approx(136 / np.sqrt(120 * 156))


def test_float_reference_matches_by_structure_and_shows_clipping(sample):
    reference = wb.load("mobilenet_float.tflite")
    for tensor in reference.network.main.tensors:
        tensor.name = ""
    diff = sample.diff(wb.sample_pictures()[0], against=reference)
    assert diff.agrees
    assert not diff.unmatched
    clipped = sample.network.copy()
    output = clipped.main.ops[5].outputs[0]
    output.quantization = Quantization.create(output.quantization.scale / 8, 0)
    diff = wb.Model(clipped).diff(wb.sample_pictures()[0], against=reference)
    assert diff.first_fault.op.index == 5
    assert diff.table["saturated"].idxmax() == 5


@pytest.mark.parametrize(
    ("quantized", "reference"),
    [("vww_96_int8", "vww_96_float"), ("pretrainedResnet_quant", "pretrainedResnet")],
)
def test_public_float_and_int8_models_match_at_every_convolution(quantized, reference):
    models = [wb.load(get_shared_model_path(name)) for name in (quantized, reference)]
    for model, other in (models, models[::-1]):
        table = model.diff(backends="reference", against=other).table
        convolutions = table[table["type"].str.contains("CONV")]
        assert (convolutions["own_cosine"] > 0.9).all()


@pytest.mark.parametrize(
    ("runtime", "module"), [("litert", "ai_edge_litert"), ("tflite-micro", "tflite_micro")]
)
def test_sample_agrees_with_external_runtime(sample, runtime, module):
    pytest.importorskip(module)
    assert set(sample.diff(against=runtime).table["verdict"]) == {"agrees"}


@pytest.mark.parametrize(
    ("against", "message"),
    [
        ("tvm", "Give cpu"),
        ({"nope": make_floats(1)}, "no op's result"),
        ("mobilenet.tflite", "same shapes"),
    ],
)
def test_diff_rejects_unusable_baseline(against, message):
    with pytest.raises(wb.InputError, match=message):
        make_chain_model().diff(against=against)


def test_mean_of_centred_values_has_tolerance_of_its_terms():
    b = wb.Builder()
    model = b.build(b.mean(b.input((8, 64)), np.int32([1])))
    x = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)
    x -= x.mean(axis=1, keepdims=True)
    actual = model.run(x).arrays[0]
    assert np.abs(actual).max() < 1e-6
    assert model.diff(x, against={"output_0": actual + np.float32(1e-7)}).agrees
    assert not model.diff(x, against={"output_0": actual + np.float32(1e-5)}).agrees


def test_random_op_is_unchecked_and_its_consumer_is_checked():
    model = wb.load(b"g (float[9] x) => (float[9] y) { r = RandomNormalLike (x) y = Relu (r) }")
    assert model.diff().table["verdict"].tolist() == ["unchecked", "agrees"]


def make_dense_model(weights_dtype="float32", seed=0):
    """Two dense layers with a float-only op between them. Float16 weights are dequantized."""
    b, rng = wb.Builder(), np.random.default_rng(seed)

    def add_layer(x, name):
        weights = b.constant(rng.normal(size=(32, 32)).astype(weights_dtype), name=f"{name}/w")
        weights = weights if weights_dtype == "float32" else b.dequantize(weights)
        return b.fully_connected(x, weights, name=name)

    return b.build(add_layer(b.neg(add_layer(b.input((1, 32)), "first"), name="neg"), "second"))


ROWS = np.random.default_rng(1).normal(size=(8, 32)).astype(np.float32)


def get_verdicts(model, reference, x):
    return model.diff(x, "reference", against=reference).table["verdict"].tolist()


def test_float16_weights_count_as_another_precision():
    full, half = make_dense_model(), make_dense_model("float16")
    assert get_verdicts(half, full, ROWS[0]) == ["agrees"] * 5
    assert get_verdicts(full, half, ROWS[0]) == ["agrees"] * 3
    assert not half.diff(ROWS[0], against=full).unmatched
    assert (
        make_dense_model("float16", seed=1).diff(ROWS[0], against=full).first_fault.op.name
        == "first"
    )


def test_qdq_op_does_not_inherit_verdict_of_its_producer():
    full = make_dense_model()
    mixed = full.quantize(ROWS, keep_float="NEG", float_io=True)
    assert get_verdicts(mixed, full, ROWS[0]) == ["agrees"] * 7
    assert get_verdicts(full, mixed, ROWS[0]) == ["agrees"] * 3
    clipped = mixed.network.copy()
    first = clipped.main.ops[1].outputs[0]
    first.quantization = Quantization.create(first.quantization.scale / 8)
    table = wb.Model(clipped).diff(ROWS[0], against=full).table
    assert table.query("verdict == 'differs'")["name"].tolist() == ["first"]
    assert "saturate" in table["finding"][1]
    assert get_verdicts(full, wb.Model(clipped), ROWS[0]) == ["differs", "agrees", "agrees"]


def test_float_model_differs_only_where_reference_clips():
    b = wb.Builder()
    full = b.build(b.abs(b.reshape(b.mul(b.input((1, 32)), 3.0), [32])))
    clipped = full.quantize(ROWS).network.copy()
    for op in clipped.main.ops:
        op.outputs[0].quantization = Quantization.create(0.01)
    assert get_verdicts(full, wb.Model(clipped), ROWS[0]) == ["differs", "agrees", "agrees"]


def test_unnamed_qdq_ops_match_by_structure():
    model = make_dense_model().quantize(ROWS, keep_float="NEG", float_io=True)
    for tensor in model.network.main.tensors:
        tensor.name = ""
    # So far out of range that a conversion which was judged against its input would differ.
    assert get_verdicts(model, wb.Model(model.network.copy()), 100 * ROWS[0]) == ["agrees"] * 7


def test_quantized_mean_of_centred_values_has_tolerance_of_input_scale():
    b = wb.Builder()
    full = b.build(b.mean(b.input((1, 32)), np.int32([1])))
    centred = ROWS - ROWS.mean(axis=1, keepdims=True)
    int8 = full.quantize(centred)
    assert get_verdicts(int8, full, centred[0]) == ["agrees"]
    assert get_verdicts(int8, full, centred[0] + np.float32(0.5)) == ["differs"]


def test_dumped_input_of_wrong_size_is_rejected():
    with pytest.raises(wb.InputError, match="not 3"):
        make_chain_model().diff(
            against={"x": make_floats(1, 2, 3), "doubled": make_floats(2, 4, 6, 8)}
        )


def test_reference_op_is_fed_the_tensor_variant_that_op_reads():
    b = wb.Builder()
    x = b.mul(b.input((1, 32)), 3.0)
    full = b.build(b.neg(x), b.relu(x), b.abs(x))
    mixed = full.quantize(ROWS, keep_float="NEG", float_io=True)
    assert set(get_verdicts(mixed, full, ROWS[0])) == {"agrees"}


def test_early_clipping_before_relu_agrees():
    b = wb.Builder()
    x = b.input((1, 32))
    full = b.build(b.relu(b.concatenation(b.mul(x, 3.0), b.add(x, 0.5), axis=1)))
    int8 = full.quantize(ROWS)
    assert int8.network.main.ops[0].outputs[0].quantization.zero_point == -128
    assert set(get_verdicts(int8, full, ROWS[0])) == {"agrees"}
    miscalibrated = int8.network.copy()
    miscalibrated.main.ops[0].outputs[0].quantization = Quantization.create(0.002, -128)
    assert get_verdicts(wb.Model(miscalibrated), full, ROWS[0])[0] == "differs"


def test_renumbered_tensor_names_match_by_structure():
    def build_model(first, second):
        b = wb.Builder()
        x = b.mul(b.mul(b.input((1, 32)), 2.0, name=first), 5.0, name=second)
        return b.build(b.abs(x))

    assert (
        get_verdicts(build_model("mul1", "mul2"), build_model("mul2", "mul3"), ROWS[0])
        == ["agrees"] * 3
    )


def test_loop_with_float16_weights_counts_as_another_precision():
    def build_loop(dtype):
        b = wb.Builder()
        cond, body = b.subgraph(), b.subgraph()
        cond.output(cond.less(cond.input((1,)), 2.0))
        cond.input((1, 32))
        weights = body.constant(ROWS.repeat(4, axis=0).astype(dtype))
        weights = weights if dtype == "float32" else body.dequantize(weights)
        iteration_count = body.add(body.input((1,)), 1.0)
        body.output(iteration_count, body.fully_connected(body.input((1, 32)), weights))
        return b.build(b.while_(make_floats(0), b.input((1, 32)), cond=cond, body=body)[1])

    assert get_verdicts(build_loop("float16"), build_loop("float32"), ROWS[0]) == ["agrees"]


def test_tflite_micro_dump_ignores_uninitialized_heap(monkeypatch):
    pytest.importorskip("tflite_micro")
    monkeypatch.setenv("MALLOC_PERTURB_", "165")  # glibc then fills allocations with nonzero bytes
    b = wb.Builder()
    padded = b.space_to_batch_nd(b.input((1, 2, 2, 3)), [2, 2], [[1, 1], [1, 1]])
    assert b.build(padded).diff(backends="reference", against="tflite-micro").agrees


def test_approximate_int16_kernel_suggests_tflite_micro():
    b = wb.Builder()
    model = b.build(b.tanh(b.input((8, 32)))).quantize([ROWS], activations="int16")
    row = model.diff(ROWS, "reference").table.iloc[0]
    assert (row["verdict"], row["own_steps"] > 1) == ("differs", True)
    assert "diff against tflite-micro" in row["finding"]
    wrong = model.run(ROWS, "reference").arrays[0] ^ 2
    assert model.diff(ROWS, "reference", against={"output_0": wrong}).first_fault


@pytest.mark.filterwarnings("error")
def test_complex_values_are_compared_in_both_parts():
    b = wb.Builder()
    model = b.build(b.rfft2d(b.input((8, 32)), np.int32([8, 32]), dtype="complex64"))
    spectrum = model.run(ROWS, "reference").arrays[0]
    assert model.diff(ROWS, "reference", against=model).agrees
    assert model.diff(ROWS, "reference", against={"output_0": spectrum.conj()}).first_fault


def test_op_that_onnxruntime_rejects_does_not_differ():
    # ONNX lets a mask broadcast over the queries, and onnxruntime does not.
    model = wb.load(b"""<ir_version: 10, opset_import: ["" : 23]>
        g (float[1,1,3,2] x, float[1,1,1,3] mask) => (float[1,1,3,2] y) {
            a = Attention (x, x, x, mask) y = Neg (a)
        }""")
    verdict = model.diff(backends="reference").table["verdict"].tolist()
    assert verdict[0] != "differs"
    assert verdict[1] == "agrees"


def test_wrong_constant_in_dump_differs_at_producer_only():
    model = make_dense_model("float16")
    dump = dict(model.run(ROWS[0], "reference", capture=True).tensors)
    weights, result = (op.outputs[0].name for op in model.network.main.ops[:2])
    dumped = {name: 2 * dump[name] for name in (weights, result)}
    assert get_verdicts(model, dumped, ROWS[0])[:2] == ["differs", "agrees"]
