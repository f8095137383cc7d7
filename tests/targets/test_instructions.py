"""Instruction estimates, against counts from firmware that they were not fitted to."""

import itertools
import random

import numpy as np
import pytest

from benchmarks import estimates
from tests.support.shared import get_shared_path
from tests.support.tflite_cases import CASES, TfliteOpCase
from workbench.graph import Graph, Network, Op, Tensor
from workbench.targets.instructions import estimate_instructions, estimate_network_instructions
from workbench.targets.instructions.estimator import model_kernel_call
from workbench.targets.problems import find_problems
from workbench.targets.support.kernels import KERNELS
from workbench.targets.target import CPUS, Target

M4 = CPUS["cortex-m4"]


@pytest.fixture(scope="module")
def layers():
    return list(estimates.read_layers())


def make_tensor(shape, dtype="int8"):
    return Tensor(0, "", shape, np.dtype(dtype))


def make_pool(size, kernel, stride, output_size):
    attributes = {"filter_height": kernel, "filter_width": 1, "stride_h": stride, "stride_w": 1}
    source, output = make_tensor((1, size, 1, 1)), make_tensor((1, output_size, 1, 1))
    return Op(0, "AVERAGE_POOL_2D", [source], [output], attributes)


def test_models_match_shared_firmware_counts():
    get_shared_path("devices/cortex_m.csv")
    errors = estimates.compute_model_errors(estimates.read_shared_counts("cortex_m.csv"))
    assert np.median(errors) <= 0.01
    assert max(errors) <= 0.2


def test_ops_match_shared_firmware_counts():
    get_shared_path("devices/cortex_m_ops.csv")
    assert np.median(estimates.compute_op_errors()) <= 0.01
    assert max(estimates.compute_op_errors(min_count=10_000)) <= 0.2


@pytest.mark.parametrize("cpu_name", estimates.CPU_NAMES)
def test_models_match_firmware_counts_on_each_core(cpu_name):
    get_shared_path("field")
    rows = estimates.read_model_figures("model_instructions.csv")
    errors = estimates.compute_model_errors(row for row in rows if row[1] == cpu_name)
    assert np.median(errors) <= 0.01
    assert max(errors) <= 0.2


@pytest.mark.whole
def test_held_out_layers_match_firmware_counts(layers):
    errors = estimates.compute_layer_errors(layer for layer in layers if layer.is_held_out)
    assert set(KERNELS) - set(errors) == {"IF", "WHILE"}
    assert {name: np.median(v) for name, v in errors.items() if np.median(v) > 0.2} == {}
    all_errors = np.concatenate(list(errors.values()))
    assert np.isfinite(all_errors).all()
    assert np.median(all_errors) <= 0.01
    assert np.quantile(all_errors, 0.95) <= 0.1


def test_stored_costs_are_the_fit_of_the_training_layers(layers):
    ops = [x for x in layers if x.op.type in ("CONCATENATION", "SLICE") and not x.is_held_out]
    for kernel in ("CONCATENATION", "SLICE 1-byte"):
        calls = [(x, model_kernel_call(x.op, M4)) for x in ops]
        calls = [(x, call.trip_counts) for x, call in calls if call.kernel == kernel]
        costs = estimates.fit_kernel(
            [(counts, x.instruction_counts[M4.name]) for x, counts in calls]
        )
        fitted = [sum(cost * counts.get(k, 0) for k, cost in costs.items()) for _, counts in calls]
        assert [estimate_instructions(x.op, M4) for x, _ in calls] == pytest.approx(fitted, 0.003)


def test_solve_nonnegative_recovers_costs_and_clamps_negative_ones():
    matrix = np.random.default_rng(0).random((40, 5))
    costs = np.array([3, 0, 0.5, 0, 7])
    assert estimates.solve_nonnegative(matrix, matrix @ costs) == pytest.approx(costs, abs=1e-9)
    assert estimates.solve_nonnegative(np.eye(2), np.array([2.0, -1.0])).tolist() == [2, 0]


@pytest.mark.whole
def test_every_op_that_a_core_runs_has_an_estimate():
    missing = []
    for case in CASES:
        # The manual lists these two as having no estimate.
        if case.runtime == "micro" and case.op not in ("WHILE", "TFLM_DECODE"):
            network = case.make_network()
            for cpu_name in ("cortex-m0plus", "cortex-m4", "cortex-m55"):
                if None in estimate_network_instructions(network, CPUS[cpu_name]):
                    problems = find_problems(network, Target(cpu_name))
                    missing += [(str(case), cpu_name)] * (not problems)
    assert missing == []


def test_valid_taps_equal_an_enumeration():
    rng = random.Random(0)
    for _ in range(200):
        size, kernel, stride = rng.randint(1, 12), rng.randint(1, 9), rng.randint(1, 4)
        output_size = -(-size // stride)
        padding = max((output_size - 1) * stride + kernel - size, 0) // 2
        pairs = itertools.product(range(output_size), range(kernel))
        expected = sum(0 <= index * stride + tap - padding < size for index, tap in pairs)
        call = model_kernel_call(make_pool(size, kernel, stride, output_size), M4)
        assert call.trip_counts["taps"] == expected


def test_huge_window_is_sampled():
    size = 2**31 - 1
    call = model_kernel_call(make_pool(size, size, 1, size), M4)
    assert call.trip_counts["taps"] == pytest.approx(0.75 * size**2, rel=0.01)


@pytest.mark.parametrize(
    "op",
    [
        Op(0, "GELU", [make_tensor((4,))], [make_tensor((4,))]),
        Op(0, "ethos-u", [make_tensor((4,))], [make_tensor((4,))], is_custom=True),
        Op(0, "RELU", [make_tensor((4,))], [make_tensor((4,))], is_custom=True),
        Op(0, "RELU", [make_tensor((4,), "float16")], [make_tensor((4,), "float16")]),
        Op(0, "RELU", [None], [make_tensor((4,))]),
        Op(0, "CONV_2D", [make_tensor((4,)), make_tensor((4,))], [make_tensor((4,))]),
        make_pool(4, 2, 0, 4),
    ],
    ids=["no kernel", "npu", "custom", "no type", "no input", "wrong rank", "zero stride"],
)
def test_op_without_a_measurement_has_no_estimate(op):
    assert estimate_instructions(op, M4) is None


def test_host_and_other_formats_have_no_estimate():
    op = make_pool(4, 2, 2, 2)
    graph = Graph("", [], [op], [], [])
    assert estimate_network_instructions(Network("tflite", [graph]), M4)[0] > 0
    assert estimate_network_instructions(Network("tflite", [graph]), CPUS["host"]) == [None]
    assert estimate_network_instructions(Network("tosa", [graph]), M4) == [None]


def test_if_costs_its_more_expensive_branch_and_while_is_unknown():
    network = TfliteOpCase("IF", "float32", "micro").make_network()
    branches = [estimate_instructions(graph.ops[0], M4) for graph in network.graphs[1:]]
    assert estimate_network_instructions(network, M4) == [max(branches)]
    network.graphs[1].ops.append(network.main.ops[0])  # a branch that calls itself
    assert estimate_network_instructions(network, M4) == [None]
    network = TfliteOpCase("WHILE", "float32", "micro").make_network()
    assert estimate_network_instructions(network, M4) == [None]
