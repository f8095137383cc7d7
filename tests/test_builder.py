import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.models import make_floats
from tests.support.random_graphs import make_random_inputs
from tests.support.tflite_cases import TfliteOpCase

BACKENDS = ["reference", "cpu", "onnxruntime"]
QPARAMS = {"scale": 0.05, "zero_point": 3}


def make_classifier(**metadata):
    rng, b = np.random.default_rng(0), wb.Builder("classifier")
    x = b.quantize(b.input((1, 8, 8, 3)), dtype="int8", scale=1 / 128)
    weights = b.constant(rng.uniform(-1, 1, (4, 3, 3, 3)), "int8", scale=[0.008, 0.01, 0.02, 0.03])
    x = b.conv_2d(x, weights, [10, -200, 30, 0], stride=2, activation="relu6", **QPARAMS)
    x = b.mean(b.add(x, 0.5, **QPARAMS), [1, 2])
    return b.build(b.dequantize(b.softmax(x)), **metadata)


@pytest.mark.parametrize(
    "make_runner", [external_runtimes.make_litert_runner, external_runtimes.make_tflm_runner]
)
def test_saved_model_runs_on_external_runtimes(make_runner, tmp_path):
    model = make_classifier(labels=list("abcd"), mean=127.5, std=127.5)
    x = np.random.default_rng(1).uniform(-1, 1, (1, 8, 8, 3)).astype(np.float32)
    expected = make_runner(model.save(tmp_path / "built.tflite").read_bytes())([x])
    assert len(set(expected[0].flat)) > 2
    assert wb.compare(model.run(x), expected, atol=0, rtol=0)


def test_build_embeds_labels_and_normalization():
    model = wb.load(make_classifier(labels=["a", "b, c", "d", "é"], mean=100, std=50).to_bytes())
    assert model.labels == ["a", "b, c", "d", "é"]
    image = pytest.importorskip("PIL.Image").new("RGB", (8, 8), (100, 150, 0))
    assert model.prepare(image).arrays[0][0, 0, 0].tolist() == pytest.approx([0, 1, -2])


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "int32", "int64", "bool", "uint8", "int8", "int16", "uint16"]
)
def test_each_dtype_round_trips_and_runs(dtype):
    b, values = wb.Builder(), np.array([[1, 0, 100]]).astype(dtype)
    joined = b.concatenation(b.input((1, 3), dtype), b.constant(values[:, ::-1], dtype))
    model = wb.load(b.build(b.transpose(joined, [1, 0])).to_bytes())
    for backend in BACKENDS:
        expected = np.vstack([values, values[:, ::-1]]).T
        assert wb.compare(model.run(values, backend), expected, steps=0)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int4"])
def test_constant_quantizes_floats_with_saturation(dtype):
    qmax = 7 if dtype == "int4" else np.iinfo(dtype).max
    b = wb.Builder()
    values = b.constant([-0.25, 0.74, 1e9], dtype, scale=0.5, zero_point=2)
    assert values.data.tolist() == [1, 3, qmax]
    model = wb.load(b.build(b.dequantize(values)).to_bytes())
    assert model.run().outputs[0].tolist() == [-0.5, 0.5, (qmax - 2) / 2]


def test_constant_accepts_scales_on_last_axis():
    b = wb.Builder()
    values = b.constant([[1.0, 1.0], [2.0, 2.0]], "int8", scale=[0.5, 0.25], axis=-1)
    assert values.data.tolist() == [[2, 4], [4, 8]]
    assert wb.compare(
        external_runtimes.make_litert_runner(b.build(b.dequantize(values)))([]),
        np.float32([[1, 1], [2, 2]]),
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_relaxed_rounds_each_result_to_float16(backend):
    def run(relaxed):
        b = wb.Builder(relaxed=relaxed)
        model = wb.load(b.build(b.add(b.mul(b.input((3,)), 1.1), 0.3)).to_bytes())
        return model.run(x, backend).outputs[0]

    x = make_floats(0.1, 1.2345, 777.77)
    product = np.float16(x * np.float32(1.1)).astype(np.float32)
    assert run(True).tolist() == np.float16(product + np.float32(0.3)).tolist()
    assert wb.compare(run(True), run(False), relaxed=True)
    assert not wb.compare(run(True), run(False))


@pytest.mark.parametrize(
    "make_runner", [external_runtimes.make_litert_runner, external_runtimes.make_tflm_runner]
)
def test_relaxed_model_runs_on_external_runtimes(make_runner):
    b, x = wb.Builder(relaxed=True), make_floats(0.1, 1.2345, 3)
    model = b.build(b.tanh(b.input((3,))))
    assert wb.compare(model.run(x), make_runner(model)([x]), relaxed=True)


LOGITS = np.float32([[0, 1, 2, -np.inf], [500, 500, 499, 501]])


def make_multinomial_model(seed):
    b = wb.Builder()
    return b.build(b.multinomial(b.input(LOGITS.shape), 8000, seed=seed))


def test_multinomial_depends_on_logits_and_seed():
    program = wb.load(make_multinomial_model(7).to_bytes()).compile("cpu")
    first, second = (program.run(LOGITS).outputs[0] for _ in range(2))
    assert wb.compare([first, second], [LOGITS, LOGITS], multinomial=[0, 1])
    assert 3 not in first[0]
    assert not np.array_equal(first, second)
    program.reset()
    assert wb.compare(program.run(LOGITS), first)
    assert wb.compare(make_multinomial_model(7).run(LOGITS, "reference"), first)
    assert not wb.compare(make_multinomial_model(8).run(LOGITS, "reference"), first)


def test_multinomial_runs_on_litert():
    logits = np.float32([[0, 1, 2, -1], [5, 5, 4, 6]])
    assert wb.compare(
        external_runtimes.make_litert_runner(make_multinomial_model(7))([logits]),
        logits,
        multinomial=[0],
    )


def test_random_ops_match_expected_quantiles():
    b = wb.Builder()
    model = b.build(b.random_uniform([20000], seed=1), b.random_standard_normal([20000], seed=2))
    uniform, normal = model.run().outputs.values()
    quantiles = [0.025, 0.16, 0.5, 0.84, 0.975]
    assert np.quantile(uniform, quantiles) == pytest.approx(quantiles, abs=0.015)
    assert np.quantile(normal, quantiles) == pytest.approx([-1.96, -0.99, 0, 0.99, 1.96], abs=0.06)


def test_op_infers_shape_dtype_and_quantization():
    b = wb.Builder()
    x = b.input((None, 9, 8, 4), "int8", **QPARAMS)
    pooled = b.max_pool_2d(x, filter=3, stride=(2, 1), padding="valid")
    assert (pooled.shape, pooled.signature) == ((1, 4, 6, 4), (-1, 4, 6, 4))
    assert pooled.quantization == x.quantization
    assert b.softmax(x).quantization == wb.Quantization.create(1 / 256, -128)
    assert [part.shape[3] for part in b.split_v(x, [1, 3], 3)] == [1, 3]
    assert (b.less(x, 0.5).dtype, b.arg_max(x, 3).dtype) == (bool, np.int32)


def test_builder_is_usable_after_build():
    b = wb.Builder()
    doubled = b.mul(b.input((1,)), 2.0)
    first = b.build(doubled)
    second = b.build(b.add(doubled, 1.0))
    assert [m.run(make_floats(3), "reference").outputs[0].item() for m in (first, second)] == [6, 7]


INVALID_CALLS = {
    "Did you mean CONV_2D": lambda b, x, q: b.op("conv2d", x),
    "op 0 ADD.*broadcast": lambda b, x, q: b.add(x, np.zeros(5, np.float32)),
    "one type, not float32 and int8": lambda b, x, q: b.add(x, q),
    "no attribute strides": lambda b, x, q: b.max_pool_2d(x, filter=2, strides=2),
    "stride": lambda b, x, q: b.max_pool_2d(x, filter=2, stride=0),
    "stride_h cannot be 1.5": lambda b, x, q: b.max_pool_2d(x, filter=2, stride_h=1.5),
    "Choose from: SAME, VALID": lambda b, x, q: b.max_pool_2d(x, filter=2, padding="full"),
    "channels": lambda b, x, q: b.conv_2d(x, np.zeros((2, 1, 1, 2), np.float32), None),
    "input 1 is missing": lambda b, x, q: b.conv_2d(x),
    "scale= and zero_point=": lambda b, x, q: b.mul(q, q),
    "cannot rescale": lambda b, x, q: b.max_pool_2d(q, filter=2, scale=1),
    "quantize": lambda b, x, q: b.concatenation(q, b.constant(np.ones(q.shape), "int8", scale=1)),
    "dtype=": lambda b, x, q: b.cast(x),
    "output says float32 3": lambda b, x, q: b.neg(x, shape=(3,)),
    "give shape=": lambda b, x, q: b.where(x),
    "not a tensor of this graph": lambda b, x, q: b.neg(wb.Builder().input((1,))),
    "read before any op writes it": lambda b, x, q: b.neg(b.tensor((1,))),
    "has its values already": lambda b, x, q: b.neg(x, outputs=[x]),
    "'x' already": lambda b, x, q: b.input((1,), name="x"),
    "'float33' is not a TFLite type": lambda b, x, q: b.input((1,), "float33"),
    r"shape must have sizes.*\(1, -2\)": lambda b, x, q: b.input((1, -2)),
    "sequence of integers": lambda b, x, q: b.input(3),
    "scale must be finite and > 0": lambda b, x, q: b.input((1,), "int8", scale=0),
    "zero_point must.*got 300": lambda b, x, q: b.input((1,), "int8", scale=1, zero_point=300),
    r"len\(scale\)=3": lambda b, x, q: b.constant([1, 2], "int8", scale=[1, 2, 3]),
    "scale requires an integer dtype": lambda b, x, q: b.input((1,), scale=1),
    "from -8 to 7 for dtype=int4": lambda b, x, q: b.constant([8], "int4"),
    "array of numbers": lambda b, x, q: b.constant(["a"]),
    "no output": lambda b, x, q: b.build(),
    "subgraph": lambda b, x, q: b.while_(x, cond=wb.Builder(), body=wb.Builder()),
}


@pytest.mark.parametrize("cause", INVALID_CALLS)
def test_invalid_call_raises_and_leaves_builder_usable(cause):
    b = wb.Builder()
    x, q = b.input((1, 4, 4, 3), name="x"), b.input((1, 4, 4, 3), "int8", **QPARAMS)
    with pytest.raises(wb.WorkbenchError, match=cause):
        INVALID_CALLS[cause](b, x, q)
    model = wb.load(b.build(b.neg(x)).to_bytes())
    assert [op.type for op in model.network.main.ops] == ["NEG"]
    assert (model.run(fill="ones", backend="reference").outputs[0] == -1).all()


def test_unknown_method_suggests_closest_op():
    with pytest.raises(AttributeError, match="did you mean conv_2d"):
        wb.Builder().conv2d  # noqa: B018


def add_weights(b, x, *shape):
    values = np.random.default_rng(0).uniform(-1, 1, shape)
    return b.constant(values, "int8", scale=0.01) if x.quantization else b.constant(values)


# For each op with an optional last input: its other inputs, and its attributes.
REQUIRED_INPUTS = {
    "conv_2d": (lambda b, x: [x, add_weights(b, x, 3, 1, 1, 2)], {}),
    "depthwise_conv_2d": (lambda b, x: [x, add_weights(b, x, 1, 3, 3, 4)], {}),
    "fully_connected": (lambda b, x: [x, add_weights(b, x, 3, 2)], {}),
    "transpose_conv": (lambda b, x: [[1, 4, 4, 3], add_weights(b, x, 3, 1, 1, 2), x], {}),
    "padv2": (lambda b, x: [x, [[0, 0], [1, 1], [0, 1], [0, 0]]], {}),
    "reshape": (lambda b, x: [x], {"new_shape": [8, 4]}),
}


@pytest.mark.parametrize("omitted", [[], [None]], ids=["absent", "none"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
@pytest.mark.parametrize("op_type", REQUIRED_INPUTS)
def test_op_without_optional_input_runs_on_runtimes(op_type, dtype, omitted):
    b, (make_inputs, attributes) = wb.Builder(), REQUIRED_INPUTS[op_type]
    qparams = {} if dtype == "float32" else {"scale": 0.05}
    inputs = make_inputs(b, b.input((1, 4, 4, 2), dtype, **qparams))
    model = b.build(b.op(op_type, *inputs, *omitted, **attributes, **qparams))
    arrays = model.prepare(np.linspace(-2, 2, 32, dtype=np.float32).reshape(1, 4, 4, 2)).arrays
    for make_runner in (external_runtimes.make_litert_runner, external_runtimes.make_tflm_runner):
        assert wb.compare(model.run(arrays, "reference"), make_runner(model)(arrays))


def rebuild_with_inputs(op_type, edit_inputs):
    """Build the seeded float case of `op_type` again, with `edit_inputs` applied to its inputs."""
    op, b = TfliteOpCase(op_type, "float32", "").make_network().main.ops[-1], wb.Builder()

    def copy_tensor(tensor):
        if tensor.is_variable:
            return b.variable(tensor.shape)
        return b.constant(tensor.data) if tensor.is_constant else b.input(tensor.shape)

    inputs = [tensor and copy_tensor(tensor) for tensor in edit_inputs(op.inputs)]
    outputs = b.op(op_type, *inputs, **op.attributes)
    return b.build(*(outputs if isinstance(outputs, list) else [outputs]))


@pytest.mark.parametrize(
    ("op_type", "edit_inputs", "make_runner"),
    [
        ("LSTM", lambda inputs: inputs[:21], external_runtimes.make_litert_runner),
        (
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            lambda inputs: inputs[:22],
            external_runtimes.make_litert_runner,
        ),
        (
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            lambda inputs: inputs[:39],
            external_runtimes.make_litert_runner,
        ),
        (
            "BIDIRECTIONAL_SEQUENCE_RNN",
            lambda inputs: inputs[:9],
            external_runtimes.make_litert_runner,
        ),
        ("SVDF", lambda inputs: [*inputs[:3], None, inputs[4]], external_runtimes.make_tflm_runner),
    ],
)
def test_recurrent_op_without_optional_inputs_runs_on_runtime(op_type, edit_inputs, make_runner):
    model = rebuild_with_inputs(op_type, edit_inputs)
    arrays = make_random_inputs(model.network, 0)
    assert wb.compare(model.run(arrays, "reference"), make_runner(model)(arrays))


def test_lstm_rejects_incomplete_input_gate():
    with pytest.raises(wb.InputError, match="inputs 1 and 5"):
        rebuild_with_inputs("LSTM", lambda inputs: [inputs[0], None, *inputs[2:]])


def test_build_keeps_labels_numbered_from_one():
    b = wb.Builder()
    model = b.build(b.abs(b.input((1, 2))), labels={1: "a", 2: "b"})
    assert model.evaluate((np.eye(2, dtype=np.float32), [1, 2]), backend="reference").top_1 == 1
