"""Every Helium convolution kernel equals the reference, in stripes, and estimates its cost."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.cortex_m import (
    KernelRun,
    compute_weighted_layer,
    make_weighted_layer,
    run_kernels,
)
from workbench.backends.cortex_m.helium import list_kernels
from workbench.backends.cortex_m.layers import Requantization, Stripe

CPU = "cortex-m55"
SAME = (1, 1, 1, 1)
# The arguments of `make_weighted_layer`, and the most instructions for each product.
TYPICAL_LAYERS = {
    "first": (((16, 16, 3), 8, (3, 3), (2, 2), (1, 1), (0, 1, 0, 1)), 0.3),
    "grayscale": (((12, 34, 1), 16, (3, 3)), 0.45),
    "3x3": (((6, 8, 16), 16, (3, 3), (1, 1), (1, 1), SAME), 0.14),
    "deep 3x3": (((4, 5, 64), 16, (3, 3), (1, 1), (1, 1), SAME), 0.13),
    "pointwise": (((5, 5, 64), 64), 0.145),
    "one dimension": (((20, 1, 32), 16, (5, 1), (1, 1), (1, 1), (2, 2, 0, 0)), 0.14),
    "fully connected": (((1, 1, 640), 64), 0.155),
    "one output": (((1, 1, 2000), 1), 0.25),
    "global depthwise": (((49, 10, 16), 16, (49, 10), (1, 1), (1, 1), (0, 0, 0, 0), 16), 0.45),
    "depthwise": (((6, 12, 32), 32, (3, 3), (1, 1), (1, 1), SAME, 32), 0.63),
    "strided depthwise": (((8, 12, 128), 128, (3, 3), (2, 2), (1, 1), (0, 1, 0, 1), 128), 0.77),
    "5x5 depthwise": (((6, 6, 24), 24, (5, 5), (1, 1), (1, 1), (2, 2, 2, 2), 24), 0.55),
}


def make_random_layer(rng):
    def choose(*options):
        return int(rng.choice(options))

    size = [choose(1, 1, 2, 3, 3, 3, 4, 5, 9) for _ in "hw"]
    stride = [choose(1, 1, 1, 2, 2, 3) for _ in "hw"]
    dilation = [choose(1, 1, 1, 1, 2, 3) for _ in "hw"]
    pad = [choose(0, 1, 1, 2, 6) for _ in range(4)] if rng.random() < 0.7 else [0] * 4
    if rng.random() < 0.15:
        size, pad = [1, 1], [0] * 4
    extents = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    height, width = (
        max(1, extent - sum(pad[2 * axis :][:2])) + choose(0, 1, 2, 3, 4, 5, 11)
        for axis, extent in enumerate(extents)
    )
    if rng.random() < 0.2:  # one dimension
        width, size[1], pad[2:] = 1, 1, (0, 0)
    if rng.random() < 0.4:
        group_count, depth = choose(2, 3, 8, 16, 20, 34, 64, 132), 1
        per_group = choose(1, 1, 1, 1, 2, 3, 4)
    else:
        group_count, depth = choose(1, 1, 1, 2, 3), choose(1, 2, 3, 8, 16, 16, 21, 48, 150, 272)
        per_group = choose(1, 3, 4, 8, 10, 132 if depth < 20 else 5)
    shape, channel_count = (height, width, group_count * depth), group_count * per_group
    rounding = rng.choice(["double", "single"])
    layer = make_weighted_layer(
        rng, shape, channel_count, size, stride, dilation, pad, group_count, rounding
    )
    layer.weights.flat[::7] = -128
    requantization = layer.requantization
    multiplier, shift = requantization.multiplier, requantization.shift
    if rng.random() < 0.3:  # quantized per tensor
        multiplier[:], shift[:] = multiplier[0], shift[0]
    elif rng.random() < 0.3:
        shift[::3] = rng.integers(1, 63, shift[::3].shape)
    if rng.random() < 0.3:
        low, high = sorted(rng.integers(-128, 128, 2).tolist())
        layer.requantization = replace(requantization, low=low, high=high)
    return layer


def create_runs(rng, layer, row_count=None):
    image = rng.integers(-128, 128, layer.input_shape, np.int8)
    return [KernelRun(kernel, [image], row_count) for kernel in list_kernels(layer)]


def assert_exact(runs, measures=False):
    outputs, costs, _ = run_kernels(runs, CPU, measures)
    for index, (run, output) in enumerate(zip(runs, outputs, strict=True)):
        expected = compute_weighted_layer(run.kernel.layer, run.images[0])
        np.testing.assert_array_equal(output, expected, f"run {index}")
    return costs


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.whole) for seed in range(2, 16))]
)
def test_random_layers_are_exact(seed):
    rng, runs = np.random.default_rng(seed), []
    for _ in range(30):
        runs += create_runs(rng, make_random_layer(rng), int(rng.choice([1, 2, 3, 100])))
    assert_exact(runs)


def test_extreme_shapes_are_exact():
    rng, runs = np.random.default_rng(0), []
    for arguments in [
        ((3, 3, 5), 6, (3, 3), (2**30, 2**30), (1, 1), SAME),
        ((3, 3, 8), 8, (3, 3), (2**30, 2**30), (1, 1), SAME, 8),
        ((2, 2, 4), 4, (1, 1), (9, 9), (1, 1), (4, 4, 4, 4), 4),  # reads only padding
        ((2, 2, 4), 5, (1, 1), (9, 9), (1, 1), (4, 4, 4, 4)),
        ((3, 4, 6), 6, (3, 3), (1, 1), (300, 70), (300, 300, 70, 70), 6),
        ((32, 33, 3), 3, (32, 32), (1, 1), (1, 1), SAME, 3),  # the largest window of gathers
        ((32, 32, 8), 8, (32, 32), (1, 1), (1, 1), (0, 0, 0, 0), 8),
        ((16, 17, 130), 130, (16, 16), (1, 1), (1, 1), (0, 0, 0, 0), 130),
        ((32, 33, 3), 3, (33, 33), (1, 1), (1, 1), SAME, 3),
        *(((5, 1, depth), count) for depth in (150, 400) for count in (1, 2, 3)),
        *(((4, 5, 32), count, (3, 3), (1, 1), (1, 1), SAME) for count in (1, 2, 3)),
        ((2, 3, 5000), 5, (2, 2), (1, 1), (1, 1), SAME),
        ((2, 3, 2), 4099),
        ((2, 5, 1040), 1040, (2, 3), (1, 2), (1, 1), SAME, 1040),
    ]:
        runs += create_runs(rng, make_weighted_layer(rng, *arguments), 2)
    assert_exact(runs)


def make_threshold_layer(rng, rounding, zero_point, shifts):
    """Return a layer whose 256 pixels have consecutive sums, around a step of each output."""
    count = 96
    layer = make_weighted_layer(rng, (1, 256, 1), count)
    multiplier, shift = rng.integers(2**30, 2**31, count), np.resize(shifts, count)
    multiplier[:32] = rng.choice([0, 1, 12345, 2**30, 2**31 - 1], 32)
    levels = np.where(rng.random(count) < 0.5, rng.integers(-129, 128, count), [-128, 126] * 48)
    sums = (levels + 0.5 - zero_point) * 2.0**shift / np.maximum(multiplier, 1)
    sums[::11] = rng.choice([-1, 1], sums[::11].shape) * 2.0**31
    return replace(
        layer,
        weights=np.ones_like(layer.weights),
        bias=sums.clip(128 - 2**31, 2**31 - 128).astype(np.int32),
        input_zero_point=0,
        requantization=Requantization(multiplier, shift, rounding, zero_point),
    )


@pytest.mark.parametrize("rounding", ["double", "single"])
def test_rescaling_is_exact_at_output_steps(rounding):
    rng, image = np.random.default_rng(0), np.arange(-128, 128, dtype=np.int8)
    # From a shift of 43 on, double rounding needs a tie correction of its own.
    shift_ranges = [range(1, 43), range(1, 63), range(31, 34), [42], [43], [44]]
    layers = [
        make_threshold_layer(rng, rounding, zero_point, shifts)
        for zero_point in (-128, -100, 0, 127)
        for shifts in shift_ranges
    ]
    assert_exact([KernelRun(list_kernels(layer)[0], [image]) for layer in layers])


def test_typical_layers_meet_their_estimates_and_budgets():
    rng, names, runs = np.random.default_rng(0), [], []
    for name, (arguments, _) in TYPICAL_LAYERS.items():
        layer_runs = create_runs(rng, make_weighted_layer(rng, *arguments))
        names += [name] * len(layer_runs)
        runs += layer_runs
    rates = {name: [] for name in TYPICAL_LAYERS}
    for name, run, cost in zip(names, runs, assert_exact(runs, measures=True), strict=True):
        layer = run.kernel.layer
        estimate = run.kernel.estimate_instructions(layer.output_shape.height)
        assert estimate == pytest.approx(cost.instructions, rel=0.1), name
        rates[name].append(cost.instructions / layer.output.size / layer.weights[0].size)
    for name, (_, max_rate) in TYPICAL_LAYERS.items():
        assert min(rates[name]) <= max_rate, name


@pytest.mark.parametrize("name", ["3x3", "pointwise", "strided depthwise"])
def test_stripes_share_function_and_constants(name):
    layer = make_weighted_layer(np.random.default_rng(0), *TYPICAL_LAYERS[name][0])
    for kernel in list_kernels(layer):
        stripes = Stripe(0, 1), Stripe(1, 3), Stripe(3, layer.output_shape.height)
        calls = [call for stripe in stripes for call in kernel.create_calls(stripe)]
        assert len({(call.function, call.arguments[2]) for call in calls}) == 1
