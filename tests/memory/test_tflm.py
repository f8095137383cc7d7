"""`Plan.total` against the smallest arena in which the tflite-micro package runs."""

import numpy as np
import pytest

import workbench as wb
from tests.support.arena_cases import make_arena_case
from tests.support.branching import make_branching_network
from tests.support.random_graphs import make_random_inputs, make_random_network
from tests.support.shared import SHARED, get_shared_model_path, select_quick_cases
from tests.support.tflm_arena import (
    find_min_arena_size,
    is_bit_identical,
    run_in_arena,
    serialize_network,
)
from tests.support.tflm_cases import CASES, DTYPES, make_tflm_case
from workbench.memory.plan import plan_memory
from workbench.targets.support.kernels import KERNELS
from workbench.targets.target import Target

HOST = Target("host")
MODELS = sorted(path.stem for path in SHARED.glob("models/*.tflite")) or ["ad01_int8"]


def assert_total_is_minimal(network, inputs, data=None):
    data, plan = data or serialize_network(network), plan_memory(network, target=HOST)
    oversized = run_in_arena(data, inputs, 2 * plan.total + 65536)
    assert plan.is_exact == (oversized is not None), plan.unknowns
    if oversized:
        exact = run_in_arena(data, inputs, plan.total)
        assert exact and is_bit_identical(exact.outputs, oversized.outputs)
        undersized = run_in_arena(data, inputs, plan.total - 80)
        assert undersized is None or not is_bit_identical(undersized.outputs, oversized.outputs)


def test_every_kernel_has_a_case():
    assert {name.split("/")[0] for name in CASES} == set(KERNELS)


@pytest.mark.parametrize("name", select_quick_cases(CASES, 6))
def test_total_is_minimal_for_each_op_and_dtype(name):
    # These two read any type as truth values, and leave most of their output unwritten.
    for dtype in ["bool"] if name in ("LOGICAL_AND", "LOGICAL_OR") else DTYPES:
        network = make_tflm_case(name, dtype)
        assert_total_is_minimal(network, [np.ones(t.shape, t.dtype) for t in network.main.inputs])


@pytest.mark.parametrize("seed", select_quick_cases(range(60), 4))
def test_total_is_minimal_for_generated_networks(seed):
    dtype = ["int8", "float32", "int16"][seed % 3]
    network = (
        make_branching_network(seed, dtype)
        if seed % 2
        else make_random_network(seed, 9, dtype, head=True)
    )
    assert_total_is_minimal(network, make_random_inputs(network))


def test_unused_tensors_are_allocated():
    network = make_tflm_case("RELU", "int8")
    unused = make_tflm_case("RELU", "int64").main.tensors
    network.main.tensors += unused
    network.main.renumber()
    assert plan_memory(network).items["activations"] == sum(tensor.nbytes for tensor in unused)
    assert_total_is_minimal(network, make_random_inputs(network))


@pytest.mark.parametrize("name", select_quick_cases(MODELS, 3))
def test_total_is_minimal_for_shared_models(name):
    path = get_shared_model_path(name)
    network = wb.load(path).network
    inputs = make_random_inputs(network)
    if any(op.is_custom for op in network.iterate_ops()):
        total = plan_memory(network, target=HOST).total
        assert find_min_arena_size(path.read_bytes(), inputs, 2 * total) in (None, total)
    else:
        assert_total_is_minimal(network, inputs, path.read_bytes())


def test_total_is_minimal_for_detection():
    network = make_arena_case("detection 0")
    data, inputs = serialize_network(network), make_random_inputs(network)
    total = plan_memory(network, target=HOST).total
    assert run_in_arena(data, inputs, total) and not run_in_arena(data, inputs, total - 16)
