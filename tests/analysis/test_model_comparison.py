import json
import random

import numpy as np
import pytest

import workbench as wb
from workbench.analysis.layer_changes import find_layer_changes
from workbench.cli import main


def make_model(seeds=(0, 1, 2), size=8, width=4, last_activation="relu"):
    """Return a chain of convolutions, each with the weights that its seed gives."""
    b = wb.Builder("net")
    x = b.input((1, size, size, 3))
    for seed in seeds:
        weights = np.random.default_rng(seed).normal(size=(width, 3, 3, x.shape[-1]))
        activation = last_activation if seed == seeds[-1] else "relu"
        x = b.conv_2d(x, weights.astype(np.float32), activation=activation)
    return b.build(b.mean(x, [1, 2]))


def list_changes(before, after):
    changes = wb.compare_models([before, after]).changes.astype(object)
    rows = changes.where(changes.notna(), None).itertuples()
    return [(row.change, row.op_before, row.op_after, row.difference) for row in rows]


def test_identical_models_have_no_changes():
    comparison = wb.compare_models([make_model(), make_model()])
    assert comparison.changes.empty
    assert comparison.table["model"].tolist() == ["net (1)", "net (2)"]
    assert "1.00× the RAM" in comparison.summary()
    assert "Ops: the same." in comparison._repr_html_()


def test_retrained_layer_and_changed_attribute_are_named():
    assert list_changes(make_model(), make_model((0, 9, 2), last_activation="relu6")) == [
        ("changed", 1, 1, "constant values"),
        ("changed", 2, 2, "fused_activation_function RELU → RELU6"),
    ]


def test_other_input_size_and_width_pair_every_layer():
    changes = list_changes(make_model(), make_model(size=16, width=8))
    assert [change[:3] for change in changes] == [("changed", index, index) for index in range(4)]
    assert changes[0][3] == "output 1×8×8×4 → 1×16×16×8; weights 4×3×3×3 → 8×3×3×3"


@pytest.mark.parametrize("seed", range(5))
def test_removed_layers_are_found_among_layers_of_one_shape(seed):
    removed = sorted(random.Random(seed).sample(range(1, 19), 4))
    full, reduced = make_model(range(20)), make_model([n for n in range(20) if n not in removed])
    changes = find_layer_changes(full.network.main, reduced.network.main)
    assert [(change.kind, change.before.index) for change in changes] == [
        ("removed", index) for index in removed
    ]
    changes = find_layer_changes(reduced.network.main, full.network.main)
    assert [(change.kind, change.after.index) for change in changes] == [
        ("added", index) for index in removed
    ]


def test_moved_skip_connection_is_a_change():
    def make_residual_model(skip_index):
        b = wb.Builder()
        values = [b.abs(b.input((4,)))]
        values += [b.neg(values[-1])]
        return b.build(b.add(b.exp(values[-1]), values[skip_index]))

    changes = list_changes(make_residual_model(0), make_residual_model(1))
    assert changes == [("changed", 3, 3, "reads another op")]


def test_figures_are_those_of_plan_and_check_fit():
    models = {"small": make_model(), "<b>large": make_model(size=64)}
    board = wb.Target("cortex-m33", ram="32KB", clock_hz=1e8)
    comparison, fits = (
        wb.compare_models(models, board),
        [m.check_fit(board) for m in models.values()],
    )
    assert comparison.table["ram_bytes"].tolist() == [fit.ram_bytes for fit in fits]
    assert comparison.table["fits"].tolist() == [True, False]
    expected = [1e3 * fit.latency_seconds for fit in fits]
    assert comparison.table["latency (ms, estimated)"].tolist() == pytest.approx(expected)
    assert "<b>large does not fit" in comparison.summary()
    assert "<b>large" not in comparison._repr_html_()
    totals = [model.plan().total for model in models.values()]
    assert wb.compare_models(models).table["ram_bytes"].tolist() == totals


def test_each_model_reads_all_of_an_iterator():
    def make_classifier(sign):
        b = wb.Builder()
        return b.build(b.mul(b.input((1, 3)), sign))

    samples = ((np.eye(3, dtype=np.float32)[[index]], index) for index in range(3))
    comparison = wb.compare_models([make_classifier(1.0), make_classifier(-1.0)], data=samples)
    assert comparison.table["top_1"].tolist() == [1.0, 0.0]


@pytest.mark.parametrize("models", ["mobilenet.tflite", ["mobilenet.tflite"], None])
def test_fewer_than_two_models_is_an_error(models):
    with pytest.raises(wb.InputError, match="at least two"):
        wb.compare_models(models)


def test_compare_command_takes_mixed_formats(capsys, tmp_path):
    paths = [str(make_model().save(tmp_path / name)) for name in ("a.tflite", "b.onnx")]
    assert main(["compare", *paths, "--target", "cortex-m7", "--ram", "1MB", "--json"]) == 0
    comparison = json.loads(capsys.readouterr().out)["comparison"]
    first, second = comparison["table"]
    assert first["macs"] == second["macs"]
    assert first["fits"] is second["fits"] is True
    assert second["cycles (estimated)"] > 0
