"""Whole models at several RAM budgets, on the emulators, which also check the guard bytes."""

import numpy as np
import pytest

import workbench as wb
from tests.support.cortex_m import CORES, require_emulator
from tests.support.random_graphs import RandomGraphBuilder, make_random_inputs
from tests.support.shared import select_quick_cases
from workbench.errors import BudgetError


def make_stateful_network(seed):
    """Return a network with residuals, branches, strides and one or more variables."""
    gen = RandomGraphBuilder(seed)
    b, init, outputs = gen.b, gen.b.subgraph(), []
    b.call_once(init=init)

    def add_history(x):
        """Prepend the last rows of the previous run to `x`."""
        qparams = {"scale": x.quantization.scale, "zero_point": x.quantization.zero_point}
        name, shape = f"history_{x.index}", (1, gen.sample_int(1, 3), *x.shape[2:])
        initial = init.constant(gen.rng.integers(-128, 128, shape, np.int8), **qparams)
        init.assign_variable(init.var_handle(shared_name=name), initial)
        handle = b.var_handle(shared_name=name)
        old = b.read_variable(handle, **qparams)
        joined = b.concatenation(old, x, axis=1)
        b.assign_variable(handle, b.slice(joined, [0, x.shape[1], 0, 0], shape))
        outputs.extend([old] * gen.sample_int(0, 1))
        return joined

    factories = [gen.add_conv, gen.add_depthwise, gen.add_pool, gen.pad, gen.add_branches]
    factories += [gen.add_residual_block, gen.add_squeeze_excitation, add_history]
    layers = [add_history, gen.add_residual_block, *(gen.pick(factories) for _ in range(4))]
    x = gen.input(1, gen.sample_int(12, 30), gen.sample_int(3, 12), gen.pick([1, 3, 8]))
    for index in gen.rng.permutation(len(layers)):
        x = layers[index](x)
    return b.network(x, *outputs)


@pytest.mark.parametrize("seed", select_quick_cases(range(6), 1))
def test_stateful_network_is_exact_at_every_budget(seed):
    require_emulator(cpu := CORES[seed % 2])
    model = wb.Model(make_stateful_network(seed))
    with pytest.raises(BudgetError) as caught:
        model.compile("cortex-m", cpu=cpu, ram=1)
    fastest = model.compile("cortex-m", cpu=cpu, ram="16MB")
    budgets = caught.value.needed, (caught.value.needed + fastest.library.arena_bytes) // 2
    programs = [model.compile("cortex-m", cpu=cpu, ram=ram) for ram in budgets]
    assert all(p.library.arena_bytes <= ram for p, ram in zip(programs, budgets, strict=True))
    reference = model.compile("reference")
    for run_index in range(3):
        inputs = make_random_inputs(model.network, run_index)
        expected = reference.run(inputs).outputs
        for program in (fastest, *programs):
            for actual, array in zip(program.run(inputs).outputs, expected, strict=True):
                np.testing.assert_array_equal(actual, array)
