"""A diff agrees only with evidence, and attributes an error to the side that is wrong."""

import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_chain_model, make_floats
from workbench.core import ops
from workbench.formats.onnx.lowerings import registry
from workbench.graph import Quantization

X = make_floats(1, 2, 3, 4)
ROWS = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)


def load_onnx(text):
    return wb.load(f'<ir_version: 10, opset_import: ["" : 21]> {text}'.encode())


def get_verdicts(diff):
    return diff.table["verdict"].tolist()


def make_two_output_model():
    b = wb.Builder(signature="serve")
    x = b.input((4,))
    b.output(first=b.neg(x, name="negated"), second=b.abs(x, name="magnitude"))
    return b.build()


def make_int8_identity(scale=0.1, zero_point=0):
    b = wb.Builder()
    x = b.input((4,), "int8", scale=scale, zero_point=zero_point, name="x")
    return b.build(b.reshape(x, [2, 2], name="y"))


@pytest.mark.parametrize("key", ["outptu_0", 99])
def test_dump_with_an_unmatched_array_does_not_agree(key):
    dump = dict(make_chain_model().run(X, capture=True).tensors)
    assert make_chain_model().diff(against=dump).agrees
    diff = make_chain_model().diff(against=dump | {key: X})
    assert not diff.agrees
    assert "agrees" not in diff.summary()
    assert f"the dump: {key}" in diff.summary()


def test_dump_must_hold_every_output():
    model = make_two_output_model()
    assert model.diff(X, against={"first": -X, "second": X}).agrees
    diff = model.diff(X, against={"output_0": -X})
    assert not diff.agrees
    assert "output 1" in diff.summary()
    assert not make_chain_model().diff(X, against={"doubled": 2 * X}).agrees


def test_dump_with_conflicting_arrays_for_one_tensor_is_rejected():
    model = make_two_output_model()
    with pytest.raises(wb.InputError, match="'output_0' has other values"):
        model.diff(X, against={"output_0": 0 * X, "first": -X, "second": X})


@pytest.mark.parametrize(
    "dump",
    [
        {"output_1": X, "output_2": -X},
        {"output_0": X, "output_1": -X},
        {"output_0": X, "output_1": X, "output_2": -X, "x": X},
    ],
)
def test_dump_keys_prefer_names_unless_all_are_positions(dump):
    model = load_onnx("""g (float[4] x) => (float[4] output_1, float[4] output_2) {
        output_1 = Relu (x) output_2 = Neg (x) }""")
    assert model.diff(X, against=dump).agrees


@pytest.mark.parametrize("capture", [False, True])
def test_saved_result_reads_back_when_names_look_like_positions(tmp_path, capture):
    model = load_onnx("""g (float[4] x) => (float[4] output_1, float[4] output_2) {
        output_1 = Relu (x) output_2 = Neg (x) }""")
    result = model.run(X, capture=capture)
    assert model.diff(X, against=result).agrees
    assert model.diff(X, against=result.save(tmp_path / "dump.npz")).agrees


@pytest.mark.parametrize("indices", [[1, 0], [0], [1], [0, 1, 1]])
@pytest.mark.parametrize("keeps_names", [True, False])
def test_swapped_or_missing_outputs_do_not_agree(indices, keeps_names):
    model = make_two_output_model()
    network = model.network.copy()
    network.main.outputs = [network.main.outputs[index] for index in indices]
    network.signatures = []
    for tensor in () if keeps_names else network.main.tensors:
        tensor.name = ""
    assert not model.diff(X, "reference", against=wb.Model(network)).agrees
    assert not wb.Model(network).diff(X, "reference", against=model).agrees


def test_swapped_inputs_do_not_agree():
    first, second = (
        load_onnx(f"g ({inputs}) => (float[4] y) {{ y = Sub (a, b) }}")
        for inputs in ("float[4] a, float[4] b", "float[4] b, float[4] a")
    )
    diff = first.diff([X, -X], "reference", against=second)
    assert not diff.agrees
    assert "Input 0 (a) is input 1" in diff.summary()


def test_swapped_signature_names_do_not_agree():
    model, other = make_two_output_model(), make_two_output_model()
    outputs = other.network.signatures[0].outputs
    outputs["first"], outputs["second"] = outputs["second"], outputs["first"]
    assert not model.diff(X, "reference", against=other).agrees


def test_output_that_the_other_model_cannot_compute_does_not_agree():
    def build(is_custom):
        b = wb.Builder()
        x = b.abs(b.input((4,)))
        middle = b.custom("Unknown", x) if is_custom else b.relu(x)
        return b.build(b.dequantize(b.quantize(middle, dtype="int8", scale=0.1)))

    other = build(is_custom=True)
    assert not build(is_custom=False).diff(X, "reference", against=other).agrees


@pytest.mark.parametrize("backend", ["cpu", "reference", "onnxruntime"])
def test_backend_compared_with_itself_is_unchecked(backend):
    diff = make_chain_model().diff(X, backend, against=backend)
    assert not diff.agrees
    assert get_verdicts(diff) == ["unchecked"] * 3
    assert f"both sides run it on {backend}" in diff.summary()


@pytest.mark.parametrize("against", ["onnxruntime", "cpu"])
def test_npu_does_not_agree_when_every_op_fell_back(against):
    diff = make_chain_model().diff(X, ["reference", "npu"], against=against)
    assert not diff.agrees
    assert get_verdicts(diff) == ["agrees"] * 3 + ["unchecked"] * 3
    assert "npu agrees" not in diff.summary()


def test_only_ops_that_ran_on_the_npu_count_for_it():
    b = wb.Builder()
    x = b.input((1, 32))
    model = b.build(b.neg(b.add(x, x))).quantize(ROWS, keep_float="NEG", float_io=True)
    for backend, against in (("npu", "onnxruntime"), ("npu", "cpu"), ("cpu", "npu")):
        diff = model.diff(ROWS[0], backend, against=against)
        assert diff.agrees
        assert diff.table.query("verdict == 'agrees'")["type"].tolist() == ["ADD"]


def test_large_integers_that_differ_in_their_low_bits_differ():
    model = load_onnx("g (int64[1] x) => (int64[1] y) { y = Neg (x) }")
    x = np.int64([2**60])
    assert model.diff(x, "reference", against={"y": 1 - x}).first_fault


def test_int8_op_that_loses_its_signal_within_one_step_differs():
    b = wb.Builder()
    full = b.build(b.abs(b.mul(b.input((1, 32)), 0.1)))
    int8 = full.quantize(ROWS)
    assert int8.diff(ROWS[0], "reference", against=full).agrees
    network = int8.network.copy()
    network.main.ops[0].outputs[0].quantization = Quantization.create(4.0)
    for model, other in ((wb.Model(network), full), (full, wb.Model(network))):
        assert model.diff(ROWS[0], "reference", against=other).first_fault.op.index == 0
        assert not model.diff(backends="reference", against=other).agrees


@pytest.mark.parametrize(("factor", "agrees"), [(1e-9, True), (0.1, False)])
def test_lost_addend_agrees_only_if_negligible(factor, agrees):
    b = wb.Builder()
    x = b.input((1, 32))
    full = b.build(b.sub(x, b.mul(x, factor)))
    network = full.quantize(ROWS).network.copy()
    network.main.ops[0].outputs[0].quantization = Quantization.create(20 * factor)
    assert wb.Model(network).diff(ROWS[0], "reference", against=full).agrees == agrees


def test_mean_of_values_centred_by_a_quantized_mean_agrees():
    b = wb.Builder()
    x, axis = b.input((8, 32)), np.int32([1])
    centred = b.sub(x, b.mean(x, axis, keep_dims=True))
    full = b.build(b.add(x, b.mean(centred, axis, keep_dims=True)))
    samples = 3 + ROWS / 4
    network = full.quantize([samples]).network.copy()
    network.main.ops[2].outputs[0].quantization = Quantization.create(1e-8)
    diff = wb.Model(network).diff(samples, "reference", against=full)
    assert diff.agrees, diff.summary()


def test_last_conversion_of_the_other_model_is_checked():
    def build(scale):
        b = wb.Builder()
        y = b.abs(b.input((1, 32)))
        return b.build(b.quantize(y, dtype="int8", scale=scale) if scale else y)

    assert build(None).diff(ROWS[0], "reference", against=build(0.03)).agrees
    assert not build(None).diff(ROWS[0], "reference", against=build(30)).agrees


def test_concatenation_that_loses_one_operand_differs():
    header = "g (float[1,32] boxes, float[1,32] scores) => (float[1,64] y)"
    full = load_onnx(f"{header} {{ y = Concat <axis = 1> (boxes, scores) }}")
    int8 = load_onnx(f"""{header} <float scale = {{2.5}}, uint8 zero = {{0}}> {{
        joined = Concat <axis = 1> (boxes, scores)
        q = QuantizeLinear (joined, scale, zero) y = DequantizeLinear (q, scale, zero) }}""")
    scores = np.linspace(0, 1, 32, dtype=np.float32)[None]
    assert int8.diff([600 * scores, 300 * scores], "reference", against=full).agrees
    assert not int8.diff([600 * scores, scores], "reference", against=full).agrees


def test_saturation_on_a_random_fill_is_inconclusive():
    b = wb.Builder()
    full = b.build(b.fully_connected(b.input((1, 32)), np.ones((8, 32), np.float32)))
    samples = ROWS - ROWS.mean(axis=1, keepdims=True) + np.linspace(-0.02, 0.02, 8)[:, None]
    int8 = full.quantize(samples.astype(np.float32))
    for model, other in ((int8, full), (full, int8)):
        diff = model.diff(backends="reference", against=other)
        assert (diff.first_fault, diff.agrees) == (None, False)
        assert "give a real input" in diff.summary()


SIGMOID = "g (float[64] x) => (float[64] y) { y = Sigmoid (x) }"
TAIL = np.linspace(-15, -9, 64, dtype=np.float32)


def test_float64_attributes_the_error_of_a_small_sigmoid_to_onnxruntime():
    diff = load_onnx(SIGMOID).diff(TAIL)
    assert diff.agrees
    assert "the error is onnxruntime's" in diff.summary()
    reverse = load_onnx(SIGMOID).diff(TAIL, "onnxruntime", against="reference")
    assert "the error is onnxruntime's" in str(reverse.first_fault)


def test_float64_accepts_cancellation_in_any_op():
    model = load_onnx("g (float[1,32] a, float[32,1] b) => (float[1,1] y) { y = MatMul (a, b) }")
    inputs = [ROWS[:1] - ROWS[0].mean(), np.ones((32, 1), np.float32)]
    actual = model.run(inputs).arrays[0]
    assert model.diff(inputs, against={"y": actual + np.float32(5e-7)}).agrees
    assert not model.diff(inputs, against={"y": actual + np.float32(1e-4)}).agrees


@pytest.mark.parametrize(
    ("op_type", "lowering", "x"),
    [
        ("Sigmoid", lambda x: ops.sigmoid(ops.add(x, 0.05)), TAIL),
        ("Exp", lambda x: ops.mul(ops.exp(x), 1.001), 2 * TAIL),
        ("Round", lambda x: ops.floor(ops.add(x, 0.5)), np.arange(64, dtype=np.float32) / 2),
    ],
)
def test_float64_does_not_accept_a_wrong_lowering(monkeypatch, op_type, lowering, x):
    monkeypatch.setitem(registry.LOWERINGS, op_type, lambda ctx: lowering(ctx.input(0)))
    assert load_onnx(SIGMOID.replace("Sigmoid", op_type)).diff(x, "reference").first_fault


def test_discarded_log_of_zero_agrees():
    model = load_onnx("""g (float[4] x) => (int64[4] y) <float one = {1}, int64 zero = {0}> {
        log = Log (x) bucket = Cast <to = 7> (log)
        inverse = Reciprocal (x) other = Cast <to = 7> (inverse) both = Min (bucket, other)
        is_small = Less (x, one) y = Where (is_small, zero, both) }""")
    diff = model.diff(make_floats(0, 1, 8, 30))
    assert diff.agrees
    assert get_verdicts(diff)[0] == "unchecked"
    assert model.diff(make_floats(-1, 1, 8, 30)).first_fault.op.type == "Log"


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float64"])
@pytest.mark.parametrize("quantized_values", [[-100, -1, 0, 90], [-128, -120, -100, -90]])
def test_dump_of_unsigned_values_for_int8_names_the_cause(dtype, quantized_values):
    x = np.int8(quantized_values)
    for dumped in (x.view(np.uint8), x.astype(int) + 128):
        with pytest.raises(wb.InputError, match=r"read as unsigned|whole numbers from 0"):
            make_int8_identity().diff(x, "reference", against={"y": dumped.astype(dtype)})


@pytest.mark.parametrize(("scale", "zero_point"), [(0.1, 0), (1, -128), (3, 0)])
def test_dump_of_quantized_integers_as_floats_names_the_cause(scale, zero_point):
    model, x = make_int8_identity(scale, zero_point), np.int8([-100, -10, 0, 90])
    with pytest.raises(wb.InputError, match="whole numbers"):
        model.diff(x, "reference", against={"y": x.astype(float)})
    real_values = (x.astype(float) - zero_point) * scale
    assert model.diff(x, "reference", against={"y": real_values}).agrees


@pytest.mark.parametrize(
    "call",
    [
        lambda diff: diff.values(0, "npu"),
        lambda diff: diff.values(0, ["reference"]),
        lambda diff: diff.values(3),
        lambda diff: diff.values(-1),
        lambda diff: diff.values("doubled"),
        lambda diff: diff.count("agree"),
        lambda _: make_chain_model().diff(backends=5),
        lambda _: make_chain_model().diff(backends=[["cpu"]]),
        lambda _: make_chain_model().diff(against={"doubled": [[1], [2, 3]]}),
    ],
)
def test_wrong_argument_raises_input_error(call):
    with pytest.raises(wb.InputError):
        call(make_chain_model().diff(X, "reference"))
