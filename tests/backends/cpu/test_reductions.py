"""Reductions along rows: the order of float sums, NaN, and the limits of packed argmax keys."""

from functools import partial

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_checks import assert_same, check_against_reference, plan_kernels
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.codegen.targets import get_host_target
from workbench.core import ops

WEIGHTS = cases.make_array(np.random.default_rng(1), (1, 1, 70), "float32")
PRODUCERS = {
    "long_expression": lambda x: ops.add(ops.mul(ops.sub(x, 0.3), ops.add(x, 0.7)), 1.5),
    "broadcast_within_row": lambda x: ops.mul(x, WEIGHTS),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_fused_producer_keeps_order_of_float_sum(name):
    x = cases.make_array(np.random.default_rng(0), (50, 6, 70), "float32")

    def sum_rows(_, terms):
        return ops.reduce_sum(ops.reshape(terms, shape=(50, 420)), axis=1)

    runner = check_against_reference([x], PRODUCERS[name], sum_rows)
    *_, unfused = runner.steps([x])
    assert_same(runner.run([x]), list(unfused.values()), 0)


@pytest.mark.parametrize("length", [1, 21, 83])
def test_extremum_propagates_nan_from_every_lane(length):
    x = cases.make_array(np.random.default_rng(0), (length + 1, length), "float32")
    np.fill_diagonal(x, np.nan)
    check_against_reference(
        [x], lambda x: [op(x, axis=1) for op in (ops.reduce_max, ops.reduce_min)], tolerance=0
    )


@pytest.mark.parametrize(
    ("dtype", "length"), [("uint8", 128), ("int8", 129), ("uint16", 1 << 15), ("int16", 32769)]
)
def test_argmax_at_limits_of_packed_keys(dtype, length):
    x = np.full((3, length), np.iinfo(dtype).min, dtype)
    x[1, -1] = x[2, 0] = x[2, -1] = np.iinfo(dtype).max
    check_against_reference([x], partial(ops.argmax, axis=1))


def test_repeated_statistic_is_loaded_once():
    x = np.zeros((4, 100), np.float32)

    def subtract_twice(x):
        maximum = ops.reduce_max(x, axis=1)
        return ops.mul(ops.sub(x, maximum), ops.sub(x, maximum))

    *_, kernel = plan_kernels([x], subtract_twice, get_host_target(None))
    assert [node.opcode for node in kernel.expression.nodes].count(Opcode.LOAD) == 2
