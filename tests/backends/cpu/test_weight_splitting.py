"""Split and paired weights let 8-bit dot products give exact sums for every input."""

from itertools import product

import numpy as np
import pytest

from tests.support.cpu_checks import (
    check_against_reference,
    get_runnable_targets,
    plan_calls,
    plan_kernels,
)
from tests.support.shared import select_quick_cases
from workbench.backends.cpu.lowering.weight_pairing import MAX_WEIGHT_SUM, pair_weights
from workbench.core import ops

TARGETS = [target for target in get_runnable_targets() if any(dot.shuffle for dot in target.dots)]
SPLITTING_TARGETS = [target for target in get_runnable_targets() if target.architecture == "x86_64"]


def make_full_range_weights(rng, shape):
    """Return int8 weights as per-channel quantization gives them: each channel reaches ±127."""
    weights = rng.normal(size=shape)
    limits = np.abs(weights).max(axis=tuple(range(1, len(shape))), keepdims=True)
    return np.rint(127 * weights / limits).astype(np.int8)


@pytest.mark.parametrize("length", [96, 88])
def test_pairing_permutes_each_group_and_leaves_few_unsafe_pairs(length):
    weights = np.zeros((2, 4, 16, 3, 96), np.int16)
    values = make_full_range_weights(np.random.default_rng(0), (128, 3, length))
    weights[..., :length] = values.reshape(2, 4, 16, 3, length)
    paired, indices = pair_weights(weights, length)
    sources = indices + np.arange(96) // 16 * 16
    assert (np.sort(sources[..., :length]) == np.arange(length)).all()
    np.testing.assert_array_equal(paired, np.take_along_axis(weights, sources, axis=4))
    pair_sums = (w[..., ::2] + w[..., 1::2] for w in (weights, paired))
    before, after = ((np.abs(sums) > MAX_WEIGHT_SUM).sum() for sums in pair_sums)
    assert before > 300
    assert after <= before // 100


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("dtype", "weight_shape", "stride"),
    [("int8", (96, 1, 1, 200), 1), ("uint8", (24, 1, 1, 150), 1), ("int8", (64, 2, 2, 75), 2)],
)
def test_shuffled_dot_product_is_exact_on_the_worst_inputs(dtype, weight_shape, stride, target):
    """For each channel, one window has the maximum input at each positive, or negative, weight."""
    weight = make_full_range_weights(np.random.default_rng(0), weight_shape)
    weight[3, 0, 0, :16], weight[-1, -1, -1, -7:] = 127, -128  # no order makes these safe
    info, side = np.iinfo(dtype), weight_shape[1]
    windows = np.where([weight > 0, weight < 0], info.max, info.min).astype(dtype)
    padded = np.pad(windows, [(0, 0)] * 3 + [(0, -side % stride), (0, 0)])
    x = padded.transpose(0, 2, 1, 3, 4).reshape(2, side, -1, weight_shape[3])

    def stage(x):
        return ops.conv2d(x, weight, stride=(stride, stride), input_zp=3)

    (kernel,) = plan_kernels([x], stage, target)
    assert kernel.loop_nest.tile.dot.shuffle
    check_against_reference([x], stage, target=target)


@pytest.mark.parametrize("target", SPLITTING_TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("deviation", [8, 24, 45])
def test_k_steps_of_zero_weights_are_left_out(deviation, target):
    """Some input channels are pruned, and so are enough output channels to empty a whole block."""
    rng = np.random.default_rng(deviation)
    weight = (100 + rng.normal(0, deviation, (256, 3, 1, 112))).clip(0, 255).astype(np.uint8)
    weight[0, 0, 0, 0], weight[..., 32:96], weight[128:] = 255, 100, 100
    x = rng.choice([0, 255], (1, 5, 6, 112)).astype(np.uint8)

    def stage(x):
        return ops.conv2d(x, weight, pad=(2, 2, 0, 0), dilation=(2, 1), weight_zp=100)

    (call,) = plan_calls([x], stage, target=target)
    loop_nest, starts = call.kernel.loop_nest, call.operands[-2].base
    assert loop_nest.has_split_weights and loop_nest.skips_padding
    assert starts[-2] == starts[-1]
    assert call.operands[-3].base.size < 0.6 * weight.size
    check_against_reference([x], stage, target=target)


EXTREME_WEIGHTS = {
    "minimum": lambda indices: np.full_like(indices, -128),
    "maximum": lambda indices: np.full_like(indices, 127),
    "alternating": lambda indices: np.where(indices % 2, 127, -128),
    "sparse": lambda indices: np.where(indices % 97 < 2, -128, 0),
    "zero": np.zeros_like,
}


@pytest.mark.parametrize(
    "case",
    select_quick_cases([*product(EXTREME_WEIGHTS, (0, 1, 129, 255), SPLITTING_TARGETS)], 10),
    ids=lambda case: f"{case[0]}-{case[1]}-{case[2].name}",
)
def test_extreme_weights_are_exact_on_the_worst_inputs(case):
    pattern, zero_point, target = case
    weight = EXTREME_WEIGHTS[pattern](np.arange(40 * 75).reshape(40, 1, 1, 75))
    weight = (weight + zero_point).clip(0, 255).astype("u1") if zero_point else weight.astype("i1")
    x = np.where([weight > zero_point, weight < zero_point], 255, 0).astype(np.uint8)[:, :, 0]
    check_against_reference(
        [x], lambda x: ops.conv2d(x, weight, input_zp=9, weight_zp=zero_point), target=target
    )
