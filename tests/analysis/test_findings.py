import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_accumulator_model, make_chain_model, make_model_with_custom_op
from workbench.api.report_data import ReportOptions, collect_report_data
from workbench.graph import Op
from workbench.graph.op_lists import format_op_list
from workbench.views.sections.runs import has_classes


def summarize_profile(means, noise, seed=0, runs=None):
    """Profile three ops whose times are `means`, each with log-normal `noise`."""
    program, rng = make_chain_model().compile("reference"), np.random.default_rng(seed)
    ops = program.interpreter.graph.ops
    program.interpreter.time = lambda _: [
        ((op,), mean * rng.lognormal(0, noise)) for op, mean in zip(ops, means, strict=True)
    ]
    return program.profile(runs=runs)


@pytest.mark.parametrize("seed", range(10))
def test_equally_slow_ops_are_named_together_in_every_profile(seed):
    profile = summarize_profile([1e-3, 1e-4, 1e-3], 0.3, seed)
    assert [span.ops[0].index for span in profile.contenders] == [0, 2]
    assert "too close for a stable order" in profile.summary()


def test_profile_adds_runs_only_while_the_ranking_is_open():
    quiet, noisy = (summarize_profile([1e-3, 1.5e-3, 1e-4], noise) for noise in (0.01, 0.8))
    assert quiet.runs == 30 < noisy.runs
    for profile in (quiet, noisy):
        assert [span.ops[0].index for span in profile.contenders] == [1]
        assert "stable" not in profile.summary()


def test_profile_of_four_runs_says_that_they_are_too_few():
    assert "too few runs" in summarize_profile([1, 5, 1], 0.01, runs=4).summary()


def collect_answers(model, backend="reference", **options):
    findings = collect_report_data(model, None, [backend], ReportOptions(**options)).findings()
    return {finding.question: finding.answer for finding in findings}


def test_findings_mention_state_only_if_there_is_some():
    assert "in 1 variable" in collect_answers(make_accumulator_model())["Does it keep state?"]
    assert "Does it keep state?" not in collect_answers(make_chain_model())


def test_findings_state_the_assumed_size_of_dynamic_dimensions_once():
    source = b"""
        <ir_version: 10, opset_import: ["" : 21]>
        tokens (float[1, length, 8] a, float[1, length, 8] b) => (float[1, length, 8] y) {
            y = Add(a, b)
        }"""
    model, question = wb.load(source), "For which input size?"
    assert collect_answers(model)[question] == (
        "a, b have free dimensions, counted as 1×1×8. Set them with shapes=."
    )
    assert not has_classes(model.run(backend="reference"))
    inputs = [np.ones((1, 5, 8), np.float32)] * 2
    finding = collect_report_data(model, inputs, ["reference"], ReportOptions()).findings()[-1]
    assert finding.answer.endswith("Runs have their input's sizes.")
    assert question not in collect_answers(wb.load(source, shapes=dict.fromkeys("ab", (1, 5, 8))))
    assert has_classes(wb.load(source.replace(b"length", b"1")).run(backend="reference"))


def test_npu_estimate_names_what_it_leaves_out_and_each_cause_once():
    b = wb.Builder()
    x = b.input((1, 8), "int8", scale=0.1)
    answers = collect_answers(b.build(b.sin(b.cos(b.dequantize(b.add(x, x, scale=0.2))))), "npu")
    assert "leaves out the 3 ops on the CPU, the driver's time" in answers["What is slowest?"]
    assert "Op 2 COS; op 3 SIN: " in answers["What fell back?"]


def test_diff_against_float_names_the_op_that_loses_most():
    b, rng = wb.Builder(), np.random.default_rng(0)
    weights = rng.normal(size=(2, 8, 8))
    x = b.fully_connected(b.input((1, 8)), weights[0])
    source = b.build(b.fully_connected(x, weights[1]))
    samples = rng.normal(size=(32, 8)).astype(np.float32)
    model = source.quantize(samples)
    data = collect_report_data(model, samples[0], ["reference"], ReportOptions(against=source))
    diff = data.diff
    worst = diff.table.loc[diff.table.own_snr_db.idxmin()]
    assert diff.agrees
    assert data.findings()[2].op == worst.op
    assert f"op {worst.op} FULLY_CONNECTED loses most" in diff.summary()
    assert f"is {worst.own_snr_db:.1f} dB" in diff.summary()
    assert "loses most" not in source.diff(backends="reference").summary()


def test_first_difference_has_stored_and_real_values_by_side():
    b = wb.Builder()
    x = b.input((1, 2), "int8", scale=0.5, zero_point=-3)
    model, values = b.build(b.add(x, x, scale=0.5, zero_point=-3)), np.int8([[-3, 1]])
    dump = {model.network.main.outputs[0].name: np.int8([[-3, 20]])}
    assert (
        "First at [0, 1]: stored 5, real 4 on reference; stored 20, real 11.5 on the dump."
        in model.diff(values, "reference", against=dump).summary()
    )


def test_ops_with_one_cause_share_one_line():
    model = make_model_with_custom_op("Foo", "Foo", "Bar")
    assert model.summary().count("has no implementation") == 1
    with pytest.raises(wb.UnsupportedError, match=r"ops \d to \d Foo; op \d Bar: this custom op"):
        model.compile("reference")


def test_op_list_is_bounded_and_counts_the_rest():
    ops = [Op(index, "ADD", [], []) for index in range(0, 2000, 2)]
    assert format_op_list(ops) == "ops 0, 2, 4, 6, 8, 10, 12, 14 and 992 more ADD"
