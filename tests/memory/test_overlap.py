"""Each overlap constraint, at its limit, on tflite-micro's own kernels."""

import pytest

from tests.support.random_graphs import RandomGraphBuilder, make_random_inputs
from tests.support.shared import select_quick_cases
from tests.support.tflm_arena import is_bit_identical, run_in_arena, serialize_network
from tests.support.tflm_cases import make_tflm_case
from workbench.formats.tflite.op_geometry import ELEMENTWISE
from workbench.memory.buffers import align_size
from workbench.memory.overlap_analysis import compute_overlap_constraint
from workbench.memory.plan import plan_memory
from workbench.memory.tflm.offline_plan import embed_offline_plan

BASE_OFFSET = 1 << 17


def is_overlap_safe(network, offset_delta):
    """Return whether the last op is correct with its input `offset_delta` above its output."""
    op, inputs = network.main.ops[-1], make_random_inputs(network)
    overlapped = embed_offline_plan(
        network, {op.inputs[0]: BASE_OFFSET + offset_delta, op.outputs[0]: BASE_OFFSET}
    )
    expected, actual = (
        run_in_arena(serialize_network(variant), inputs, 4 * BASE_OFFSET)
        for variant in (network, overlapped)
    )
    return is_bit_identical(expected.outputs, actual.outputs)


def make_window_network(seed):
    builder = RandomGraphBuilder(seed, ["int8", "float32", "int16"][seed % 3])
    x = builder.input(
        builder.pick([1, 1, 2]),
        builder.sample_int(4, 12),
        builder.sample_int(4, 12),
        builder.pick([3, 16]),
    )
    return builder.b.network(
        [builder.add_conv, builder.add_depthwise, builder.add_pool, builder.pad][seed % 4](x)
    )


@pytest.mark.parametrize("seed", select_quick_cases(range(120), 8))
def test_window_ops_are_correct_at_min_delta(seed):
    network = make_window_network(seed)
    (op,) = network.main.ops
    assert is_overlap_safe(
        network, align_size(compute_overlap_constraint(op, op.inputs[0]).min_delta, 4)
    )


@pytest.mark.parametrize(
    "name", select_quick_cases([*sorted(ELEMENTWISE), "RESHAPE", "SLICE", "CONCATENATION"], 3)
)
def test_other_ops_are_correct_at_min_and_identity_delta(name):
    networks = [make_tflm_case(name, dtype) for dtype in ("int8", "float32", "int16")]
    for network in (network for network in networks if plan_memory(network).is_exact):
        (op,) = network.main.ops
        constraint = compute_overlap_constraint(op, op.inputs[0])
        assert all(
            is_overlap_safe(network, offset_delta)
            for offset_delta in constraint
            if offset_delta is not None
        )


def test_delta_below_minimum_corrupts_output_and_is_reported():
    builder = RandomGraphBuilder(1)
    network = builder.b.network(builder.add_depthwise(builder.input(1, 8, 8, 16), (3, 3)))
    (op,) = network.main.ops
    min_delta = compute_overlap_constraint(op, op.inputs[0]).min_delta
    assert min_delta == 9 * 16
    assert not is_overlap_safe(network, min_delta - 16)
    assert plan_memory(
        embed_offline_plan(network, {op.inputs[0]: min_delta - 16, op.outputs[0]: 0})
    ).faults
