"""Chains of layers other than convolutions are exact when they run through rolling buffers."""

import numpy as np
import pytest

from tests.support.cortex_m import CORES, require_emulator
from tests.support.cortex_m_ops import compute_values
from tests.support.cpu_cases import make_array, pick
from tests.support.cpu_checks import make_graph
from workbench.backends.cortex_m.emulation.device import EmulatedDevice
from workbench.backends.cortex_m.library import Library
from workbench.backends.cortex_m.lowering import lower_graph
from workbench.backends.cortex_m.ops import list_kernels
from workbench.backends.cortex_m.scheduling import create_plan
from workbench.core import ops
from workbench.targets.target import CPUS


def apply_random_op(rng, x):
    _, height, width, depth = x.shape
    first, step = pick(rng, 0, 1, 3), pick(rng, 1, 2)
    size = 1, len(range(first, height, step)), width, depth
    return pick(
        rng,
        lambda: ops.slice(x, start=(0, first, 0, 0), size=size, step=(1, step, 1, 1)),
        lambda: ops.pad(x, padding=[(0, 0), (first, 2), (1, 0), (0, step)], value=5),
        lambda: ops.concat(x, ops.bitwise_not(x), axis=pick(rng, 1, 2, 3)),
        lambda: ops.max_pool2d(x, kernel=(3, 2), pad=(1, 1, 0, 1)),
        lambda: ops.add(x, make_array(rng, (1, height, 1, depth), x.dtype)),
        lambda: ops.sub(x, ops.reduce_max(x, axis=pick(rng, 1, 2, 3))),
        lambda: ops.resize(x, scale=(2, 1, 1, 1), mode="nearest"),
    )()


def make_chain(rng):
    """Return a graph whose tensors are largest in the middle, so that stripes save memory."""
    arrays = [make_array(rng, (1, 64, 6, 3), "int8")]
    stages = [
        lambda x: ops.pad(x, padding=[(0, 0), (0, 0), (0, 0), (4, 30)], value=-7),
        *[lambda *values: apply_random_op(rng, values[-1])] * 3,
        lambda *values: ops.avg_pool2d(values[-1], kernel=(2, 6), stride=(2, 6)),
    ]
    return make_graph(arrays, *stages), arrays


@pytest.mark.parametrize("cpu", CORES)
@pytest.mark.parametrize(
    "seeds", [range(1), pytest.param(range(1, 10), marks=pytest.mark.whole)], ids=["quick", "more"]
)
def test_chain_is_exact_in_the_least_ram(cpu, seeds):
    require_emulator(cpu)
    instruction_set, extra_step_count = CPUS[cpu].kernels, 0
    for seed in seeds:
        graph, (array,) = make_chain(np.random.default_rng(seed))
        layer_graph = lower_graph(graph)
        plan = create_plan(
            layer_graph, lambda layer: list_kernels(layer, instruction_set), instruction_set, "min"
        )
        device = EmulatedDevice(Library(plan, CPUS[cpu]))
        device.arena[plan.input_offsets[0] :][: array.size] = array.ravel().view(np.uint8)
        device.invoke()
        expected = compute_values(graph, [array])[graph.outputs[0]].ravel()
        output = device.arena[plan.output_offsets[0] :][: expected.size].view(np.int8)
        np.testing.assert_array_equal(output, expected, f"seed {seed}")
        extra_step_count += len(plan.steps) - len(layer_graph.layers)
    assert extra_step_count > 0
