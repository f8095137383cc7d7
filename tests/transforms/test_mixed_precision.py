"""int16 for chosen ops, int4 weights, the search for a mix, and the card."""

import json
import re
from functools import cache

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import workbench as wb
from tests.support import external_runtimes
from tests.support.float_models import run_samples
from tests.support.random_graphs import make_random_network
from workbench.cli import main
from workbench.transforms.quantize.calibration import calibrate
from workbench.transforms.quantize.op_constraints import has_quantized_form

PLAIN = {"equalize": False, "correct_bias": False}
SAMPLES = np.random.default_rng(0).normal(size=(24, 16, 16, 8)).astype(np.float32)


@cache
def make_model():
    """Build 1×1 convolutions. Op 2 adds an offset that op 3 removes, so tensor 2 needs int16."""
    rng, b = np.random.default_rng(0), wb.Builder()
    x = b.input((1, 16, 16, 8))
    for index in range(5):
        weights = np.linalg.qr(rng.normal(size=(8, 8)))[0] if index != 3 else np.eye(8)
        bias = np.full(8, {2: 200, 3: -200}.get(index, 0), np.float32)
        x = b.conv_2d(x, weights.reshape(8, 1, 1, 8).astype(np.float32), bias)
    return b.build(x)


def measure_snr_db(source, model, samples):
    (expected,), (actual,) = (run_samples(side, samples) for side in (source, model))
    return 10 * np.log10(np.sum(expected**2) / np.sum((actual - expected) ** 2))


def assert_bit_exact_on_tflm(model, sample):
    model = wb.load(model.to_bytes())
    arrays = model.prepare(sample).arrays
    expected = external_runtimes.make_tflm_runner(model)(arrays)
    assert all(map(np.array_equal, model.run(arrays, "reference").arrays, expected, strict=True))


def list_conv_types(model, column="activations"):
    return list(model.table[model.table["type"] == "CONV_2D"][column])


def test_op_activations_selects_ops_by_index_name_and_type():
    model = make_model()
    mixed = model.quantize(
        SAMPLES, op_activations={2: "int16", model.ops["name"][3]: "int16"}, **PLAIN
    )
    assert list_conv_types(mixed) == ["int8", "int8", "int16", "int16", "int8"]
    assert list(mixed.table["source_op"].fillna(-1)) == [0, 1, -1, 2, 3, -1, 4]
    assert mixed.inputs[0].dtype == mixed.outputs[0].dtype == np.int8
    assert (
        mixed.transform_result.snr_db
        > model.quantize(SAMPLES, **PLAIN).transform_result.snr_db + 15
    )
    assert_bit_exact_on_tflm(mixed, SAMPLES[:1])
    wide = model.quantize(SAMPLES, op_activations={"CONV_2D": np.int16, 0: "int8"}, **PLAIN)
    assert list_conv_types(wide) == ["int8", *["int16"] * 4]
    assert (wide.inputs[0].dtype, wide.outputs[0].dtype) == (np.int8, np.int16)


def test_card_names_an_int16_op_between_int8_ops():
    summary = make_model().quantize(SAMPLES[:2], op_activations={2: "int16"}, **PLAIN).summary()
    assert re.search("no precision.*op 2 CONV_2D.*also to op 3 CONV_2D", summary)


@cache
def make_onnx_model():
    """Build five ops that become three builtins, so that no index means the same op in both."""
    weights = [numpy_helper.from_array(np.eye(8, dtype=np.float32), name) for name in "vw"]
    nodes = [
        helper.make_node("Identity", ["x"], ["a"]),
        helper.make_node("MatMul", ["a", "v"], ["b"], name="first"),
        helper.make_node("Relu", ["b"], ["c"]),
        helper.make_node("Softmax", ["c"], ["d"]),
        helper.make_node("MatMul", ["d", "w"], ["y"], name="second"),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 8)) for name in "xy")
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return wb.load(helper.make_model(graph).SerializeToString())


@pytest.mark.parametrize(
    "selectors", [(1, 3, 4), pytest.param(("first", "Softmax", "second"), marks=pytest.mark.whole)]
)
def test_selectors_and_the_card_refer_to_the_ops_of_an_onnx_source(selectors):
    first, softmax, second = selectors
    options = {"op_activations": {softmax: "int16"}, "op_weights": {second: "int4"}, **PLAIN}
    mixed = make_onnx_model().quantize(SAMPLES[:, 0, 0], keep_float=first, **options)
    table = mixed.table.dropna()
    assert list(table["source_op"]) == [1, 3, 4]
    assert list(table["activations"]) == ["float32", "int16", "int8"]
    assert list(table["weights"]) == ["float32", "", "int4"]
    assert "as requested: op 1 MatMul" in mixed.summary()
    assert f"against {make_onnx_model().name} is" in mixed.summary()
    assert "no precision" not in mixed.summary()
    for index in (0, 2):
        with pytest.raises(wb.InputError, match="folded or fused"):
            make_onnx_model().quantize(SAMPLES[:, 0, 0], keep_float=index)


@pytest.mark.whole
def test_sensitivity_ranks_the_ops_of_the_model_that_it_is_called_on():
    source = make_onnx_model()
    for model, indices in ((source, [1, 3, 4]), (source.convert_to_tflite(), [0, 1, 2])):
        ranking = model.sensitivity(SAMPLES[:, 0, 0], **PLAIN)
        assert sorted(ranking.worst(3)) == indices
        assert list(ranking.table["type"]) == list(model.ops["type"][ranking.worst(3)])
        mixed = model.quantize(SAMPLES[:, 0, 0], keep_float=ranking.worst(), **PLAIN)
        table = mixed.table.dropna()
        assert list(table["source_op"][table["activations"] == "float32"]) == ranking.worst()


def test_snr_and_the_search_include_the_clipping_of_held_out_samples():
    b, samples = wb.Builder(), SAMPLES.reshape(-1, 8)[:30].copy()
    model = b.build(b.abs(b.input((1, 8))))
    numbered = [[np.full((1, 8), index, np.float32)] for index in range(30)]
    (held_out,) = calibrate(model.network, numbered).held_out_samples[0]
    samples[int(held_out[0, 0])] *= 10
    wide = model.quantize(samples, activations="int16")
    assert wide.transform_result.snr_db < 10 < 70 < measure_snr_db(model, wide, samples[:, None])
    assert "on 8 held-out samples" in wide.summary()
    with pytest.raises(wb.BudgetError, match="held-out ones exceed the ranges"):
        model.quantize(samples, min_snr_db=20)
    few = model.quantize(samples[:29], activations="int16")
    assert few.transform_result.snr_db > 70 and "takes 30 samples or more" in few.summary()


def test_op_without_int16_form_is_refused():
    b = wb.Builder()
    with pytest.raises(wb.InputError, match=r"op 0 ELU.*no int16 form"):
        b.build(b.elu(b.input((1, 16, 16, 8)))).quantize(SAMPLES, op_activations={0: "int16"})


@pytest.mark.whole
@pytest.mark.parametrize("seed", range(6))
def test_random_mix_is_bit_exact_on_tflm(seed):
    model, rng = wb.Model(make_random_network(seed, dtype="float32")), np.random.default_rng(seed)
    samples = [
        [rng.normal(size=t.shape).astype(np.float32) for t in model.inputs] for _ in range(2)
    ]
    ops = [op for op in model.network.main.ops if has_quantized_form(op, np.dtype(np.int16))]
    op_activations = {op.index: "int16" for op in ops if rng.random() < 0.4}
    mixed = model.quantize(samples, weights="int4", op_activations=op_activations, **PLAIN)
    assert mixed.transform_result.snr_db > 10
    assert_bit_exact_on_tflm(mixed, samples[0])


def test_int4_weights_are_used_where_a_kernel_exists():
    rng, b = np.random.default_rng(0), wb.Builder()

    def make_weights(*shape):
        return rng.normal(size=shape).astype(np.float32)

    x = b.depthwise_conv_2d(b.input((1, 16, 16, 8)), make_weights(1, 3, 3, 8), stride=4)
    x = b.conv_2d(b.conv_2d(x, make_weights(4, 1, 1, 4)), make_weights(3, 3, 3, 4))
    x = b.transpose_conv(np.int32([1, 8, 8, 1]), make_weights(1, 2, 2, 3), x, stride=2)
    model = b.build(b.fully_connected(x, make_weights(5, 64)))
    int4 = model.quantize(SAMPLES, weights="int4", **PLAIN)
    assert list(int4.table["weights"]) == ["int4", "int8", "int4", "int8", "int4"]
    assert "no working int4 kernel: op 1 CONV_2D, op 3 TRANSPOSE_CONV" in int4.summary()
    assert not int4.check_fit("cortex-m55").problems
    assert int4.transform_result.snr_db > 12
    assert_bit_exact_on_tflm(int4, SAMPLES[:1])
    arrays = int4.prepare(SAMPLES[:1]).arrays
    (on_litert,) = external_runtimes.make_litert_runner(int4)(arrays)
    assert np.abs(on_litert - int4.run(arrays).arrays[0].astype(int)).max() <= 1


def test_npu_target_keeps_int8_weights():
    target = wb.Target("cortex-m55", npu="ethos-u55-128")
    int8 = make_model().quantize(SAMPLES[:2], weights="int4", target=target, **PLAIN)
    assert set(int8.table["weights"]) == {"int8"} and "keep int8 weights" in int8.summary()


def test_search_widens_only_the_ops_that_need_it():
    model, target = make_model(), wb.Target("cortex-m4", clock_hz=80e6)
    mixed = model.quantize(iter(SAMPLES), min_snr_db=28, target=target, **PLAIN)
    assert list_conv_types(mixed)[:4] == ["int8", "int8", "int16", "int16"]
    result, fit = mixed.transform_result, mixed.check_fit(target)
    assert result.snr_db == pytest.approx(measure_snr_db(model, mixed, list(SAMPLES[:, None])))
    (chosen,) = result.tradeoff[result.tradeoff["verdict"] == "chosen"].to_dict("records")
    assert chosen["snr_db"] == result.snr_db >= 28
    assert chosen["ram_bytes"] == fit.ram_bytes
    assert chosen["time (ms, estimated)"] == pytest.approx(1e3 * fit.latency_seconds)
    minimal = model.quantize(SAMPLES, op_activations={2: "int16", 3: "int16"}, **PLAIN)
    assert fit.ram_bytes <= minimal.check_fit(target).ram_bytes
    assert fit.latency_seconds <= minimal.check_fit(target).latency_seconds
    assert list(result.tradeoff["verdict"].iloc[[0, -1]]) == ["too noisy", "costs more"]
    html = mixed._repr_html_()
    assert (
        "against RAM" in html and "estimated latency" in html and "24 calibration samples" in html
    )


@pytest.mark.whole
def test_search_keeps_int8_where_that_is_enough():
    mixed = make_model().quantize(SAMPLES, min_snr_db=5, **PLAIN)
    assert set(mixed.table["activations"]) == set(mixed.table["weights"]) == {"int8"}


@pytest.mark.whole
def test_failed_search_reports_a_figure_that_is_reachable():
    with pytest.raises(wb.BudgetError, match="No mix reaches min_snr_db=120") as error:
        make_model().quantize(SAMPLES, min_snr_db=120, **PLAIN)
    best_snr_db = float(re.search(r"best that fits is ([\d.]+) dB", str(error.value))[1])
    result = make_model().quantize(SAMPLES, min_snr_db=best_snr_db, **PLAIN).transform_result
    assert 35 < best_snr_db <= result.snr_db < best_snr_db + 0.1


@pytest.mark.whole
def test_search_stays_within_the_ram_of_the_target():
    ram = make_model().quantize(SAMPLES, **PLAIN).check_fit("cortex-m4").ram_bytes + 100
    with pytest.raises(wb.BudgetError, match=r"with all int8.*dB takes.*bytes of RAM") as error:
        make_model().quantize(
            SAMPLES, min_snr_db=28, target=wb.Target("cortex-m4", ram=ram), **PLAIN
        )
    target = wb.Target("cortex-m4", ram=error.value.needed)
    assert (
        make_model().quantize(SAMPLES, min_snr_db=28, target=target, **PLAIN).check_fit(target).fits
    )


@pytest.mark.whole
def test_search_uses_int4_for_the_least_sensitive_weights_to_fit_the_flash():
    rng, b = np.random.default_rng(0), wb.Builder()
    x = b.input((1, 16, 16, 8))
    strong, weak = (
        b.fully_connected(x, np.float32(gain * rng.normal(size=(64, 2048)))) for gain in (1, 0.1)
    )
    model = b.build(b.add(strong, weak))
    flash = model.quantize(SAMPLES, **PLAIN).check_fit("cortex-m4").flash_bytes - 30_000
    target = wb.Target("cortex-m4", flash=flash)
    mixed = model.quantize(SAMPLES, min_snr_db=25, target=target, **PLAIN)
    assert list(mixed.table["weights"]) == ["int8", "int4", ""]
    assert mixed.check_fit(target).fits


def test_search_refuses_a_model_that_the_target_cannot_run():
    b = wb.Builder()
    with pytest.raises(wb.UnsupportedError, match=r"No mix of types runs on cortex-m7.*GELU"):
        b.build(b.gelu(b.input((1, 16, 16, 8)))).quantize(
            SAMPLES, min_snr_db=10, target="cortex-m7"
        )


@pytest.mark.whole
def test_card_names_the_samples_and_the_float_ops():
    b = wb.Builder()
    model = b.build(b.softmax(b.sin(b.abs(b.input((1, 4))))))
    with pytest.warns(UserWarning, match="Left in float"):
        mixed = model.quantize(SAMPLES.reshape(-1, 4)[:300], keep_float=0)
    for text in (mixed.summary(), mixed._repr_html_()):
        assert "before the final SOFTMAX), the lower of" in text
        assert "on 32 held-out samples" in text and "a random 256 of the 300 calibration" in text
        assert "with no int8 form: op 1 SIN" in text and "as requested: op 0 ABS" in text
    assert mixed.shrinking is None


@pytest.mark.whole
def test_command_passes_the_options_on(tmp_path, capsys):
    make_model().save(tmp_path / "float.tflite")
    np.save(tmp_path / "samples.npy", SAMPLES)
    options = (
        "--no-equalize --no-correct-bias --calibration mse --min-snr-db 10 --target cortex-m55"
    )
    options += " --ram 1MB --op-activations 2=int16,3=int16 --op-weights 0=int4 --json"
    paths = [str(tmp_path / name) for name in ("float.tflite", "samples.npy", "mixed.tflite")]
    assert main(["quantize", *paths[:2], "-o", paths[2], *options.split()]) == 0
    output = json.loads(capsys.readouterr().out)
    assert output["snr_db"] > 10 and output["tradeoff"][0]["mix"] == "2 ops in int16, 1 op in int4"
    assert (
        "cortex-m55" in output["info"]["summary"] and "correction" not in output["info"]["summary"]
    )
    assert wb.load(paths[2]).network.main.ops[0].inputs[1].type_name == "int4"
