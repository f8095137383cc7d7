"""`find_problems` against the tflite-micro package, and against outcomes measured on firmware."""

import pytest

from tests.support.device_cases import make_device_case
from tests.support.device_outcomes import (
    classify_outputs,
    find_unconfirmed_causes,
    iterate_firmware_trials,
    iterate_host_trials,
    run_on_host,
)
from tests.support.kernel_variants import OP_TYPES, run_reference
from tests.support.shared import select_quick_cases
from tests.support.tflm_cases import CASES, make_tflm_case
from workbench.formats.tflite.writer import write_network
from workbench.memory.plan import plan_memory
from workbench.targets.problems import find_problems
from workbench.targets.support.kernels import KERNELS
from workbench.targets.target import Target

CMSIS_NN_OP_TYPES = [
    *("ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"),
    *("MAXIMUM", "MUL", "PAD", "SOFTMAX", "SVDF", "TRANSPOSE", "TRANSPOSE_CONV"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
]
OK, ABORTS, WRONG = "ok", "aborts", "wrong values"
# The outcomes on the package, and those measured on a Cortex-M4 and a Cortex-M55.
OUTCOMES = {
    "softmax_of_511_equal_logits": (OK, OK, OK),
    "softmax_of_512_equal_logits": (ABORTS, OK, OK),
    "softmax_of_8193_equal_logits": (WRONG, WRONG, WRONG),
    "log_softmax_of_8193_equal_logits": (WRONG, WRONG, WRONG),
    "product_with_tiny_output_scale": (WRONG, WRONG, WRONG),
    "svdf_with_initial_state": (WRONG, WRONG, WRONG),
    "int16_conv_without_bias": (OK, WRONG, WRONG),
    "int4_conv_of_one_channel_signal": (OK, OK, WRONG),
}


def run_case_on_host(name):
    network, runs = make_device_case(name)
    return classify_outputs(run_on_host(write_network(network), runs), run_reference(network, runs))


def test_variants_cover_every_kernel_that_computes():
    control_ops = {"CALL_ONCE", "IF", "WHILE", "VAR_HANDLE", "ASSIGN_VARIABLE", "READ_VARIABLE"}
    assert KERNELS.keys() - set(OP_TYPES) == {*control_ops, "BROADCAST_ARGS"}


@pytest.mark.parametrize("op_type", select_quick_cases(OP_TYPES, 5))
def test_variant_that_fails_on_host_has_a_problem(op_type):
    trials = list(iterate_host_trials(op_type, range(4)))
    assert trials
    assert [trial for trial in trials if trial.is_missed] == []


@pytest.mark.parametrize("op_type", select_quick_cases(CMSIS_NN_OP_TYPES, 1))
def test_problems_match_firmware_outcomes(op_type):
    trials = list(iterate_firmware_trials(op_type, range(150)))
    assert [trial for trial in trials if trial.is_missed] == []
    assert not find_unconfirmed_causes(trials)
    assert any(trial.outcome == "ok" and not trial.problems for trial in trials)


@pytest.mark.parametrize("name", OUTCOMES)
def test_case_has_a_problem_exactly_where_it_fails(name):
    for cpu, outcome in zip(("host", "cortex-m4", "cortex-m55"), OUTCOMES[name], strict=True):
        kinds = [p.kind for p in find_problems(make_device_case(name)[0], Target(cpu))]
        assert outcome in (kinds or [OK]), cpu
    assert run_case_on_host(name) == OUTCOMES[name][0]


def test_fault_that_later_sources_correct_names_the_date():
    (problem,) = find_problems(make_device_case("division_of_small_dividends")[0])
    assert "before 2026-12-16" in problem.cause
    assert run_case_on_host("division_of_small_dividends") == WRONG


@pytest.mark.parametrize(
    ("name", "condition", "applies_to_host"),
    [
        ("lstm_invoked_twice", "if it must keep its state", False),
        ("fully_connected_with_weight_zero_point", "unless it is built with NDEBUG", True),
        ("fully_connected_on_a_sequence", "unless it is built with NDEBUG", False),
    ],
)
def test_caveat_fits_and_is_in_the_verdict(name, condition, applies_to_host):
    plan = plan_memory(make_device_case(name)[0], 1 << 20)
    (problem,) = plan.problems
    assert problem.is_caveat
    assert "cortex-m4" in problem.cpus
    assert ("host" in problem.cpus) == applies_to_host
    assert plan.fits
    assert condition in plan.verdict


@pytest.mark.parametrize("name", select_quick_cases(CASES, 20))
def test_malformed_op_raises_nothing(name):
    """A file may give an op any operands. Each is in turn absent, a scalar, and without a scale."""
    for position in range(len(make_tflm_case(name, "int8").main.ops[-1].inputs)):
        for field, value in (("absent", None), ("shape", ()), ("quantization", None)):
            network = make_tflm_case(name, "int8")
            inputs = network.main.ops[-1].inputs
            if field == "absent":
                inputs[position] = None
            elif inputs[position]:
                setattr(inputs[position], field, value)
                inputs[position].data = None
            assert all(str(problem).endswith(".") for problem in find_problems(network))
