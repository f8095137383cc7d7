"""Ops on float16 are computed in float32 and rounded, as on the reference backend."""

from functools import partial

import numpy as np
import pytest

from tests.support.cpu_checks import check_against_reference, get_runnable_targets
from workbench.backends.cpu.codegen.targets import TARGETS, get_host_target
from workbench.core import compose, ops

TARGET_CASES = [get_host_target(None), TARGETS["portable"]]
every_target = pytest.mark.parametrize("target", TARGET_CASES, ids=lambda target: target.name)
ALL_VALUES = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
SAME = (1, 1, 1, 1)


@every_target
def test_every_value_widens_exactly(target):
    def stage(x):
        return ops.cast(x, dtype="float32"), ops.cast(ops.reciprocal(x), dtype="int32")

    check_against_reference([ALL_VALUES], stage, target=target, tolerance=0)


@every_target
def test_rounding_is_exact_around_every_tie(target):
    values = np.sort(ALL_VALUES[np.isfinite(ALL_VALUES)].astype(np.float32))
    ties = np.concatenate([(values[1:] + values[:-1]) / 2, np.float32([65520, -65520])])
    special = np.float32([np.nan, np.inf, -np.inf, 1e30, 1e-40, -0.0])
    x = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), special])
    runner = check_against_reference(
        [x], partial(ops.cast, dtype="float16"), target=target, tolerance=0
    )
    assert np.signbit(runner.run([x])[0][-1])


def make_weights(*shape):
    return np.random.default_rng(1).integers(-4, 5, shape).astype(np.float16)


# The inputs are small integers, so no sum depends on its order.
STAGES = {
    "chain": lambda x: ops.add(ops.div(ops.mul(x, 0.1), 3), x),
    "select": lambda x: compose.leaky_relu(ops.clamp(x, min_val=-70.3, max_val=9), 0.3),
    "conv2d": lambda x: ops.conv2d(x, make_weights(7, 3, 3, 20), make_weights(7), pad=SAME),
    "depthwise": lambda x: ops.depthwise_conv2d(x, make_weights(3, 3, 20, 1), pad=SAME),
    "transpose_conv2d": lambda x: ops.transpose_conv2d(x, make_weights(3, 2, 2, 20), stride=(2, 2)),
    "matmul": lambda x: ops.matmul(x, ops.transpose(x, perms=(0, 1, 3, 2))),
    "pool": lambda x: ops.avg_pool2d(x, kernel=(3, 3), stride=(2, 2), pad=SAME),
    "reductions": lambda x: [op(x, axis=3) for op in (ops.reduce_sum, ops.cumsum, ops.argmax)],
    "movement": lambda x: ops.pad(ops.concat(x, x, axis=2), padding=[(0, 1)] * 4, value=0.1),
    "top_k": lambda x: compose.top_k(x, 3),
    "quantization": lambda x: ops.dequantize(
        ops.quantize(x, scale=0.7, zero_point=3, dtype="int8"), scale=0.3, dtype="float16"
    ),
}


@pytest.mark.parametrize("name", STAGES)
def test_op_matches_reference(name):
    x = np.random.default_rng(0).integers(-99, 99, (1, 5, 6, 20)).astype(np.float16)
    targets = get_runnable_targets()
    target = targets[list(STAGES).index(name) % len(targets)]
    check_against_reference([x], STAGES[name], target=target, tolerance=0)
