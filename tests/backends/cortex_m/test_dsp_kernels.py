"""The DSP kernels equal the reference on random layers, whole and in stripes."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.cortex_m import (
    KernelRun,
    check_weighted_kernel,
    compute_weighted_layer,
    make_weighted_layer,
    run_kernel,
    run_kernels,
)
from tests.support.shared import select_quick_cases
from workbench.backends.cortex_m.dsp import list_kernels
from workbench.backends.cortex_m.layers import Requantization, Stripe, Window

CPU = "cortex-m4"


def assert_kernels_are_exact(layer, image, row_count=None):
    expected = compute_weighted_layer(layer, image)
    for index, kernel in enumerate(list_kernels(layer)):
        output, _, _ = run_kernel(kernel, CPU, [image], row_count)
        np.testing.assert_array_equal(output, expected, f"kernel {index}")


def make_random_layer(rng, is_depthwise):
    def choose(*values):
        return values[rng.integers(len(values))]

    size = choose((1, 1), (3, 3), (3, 3), (9, 1), tuple(rng.integers(1, 11, 2).tolist()))
    stride = choose((1, 1), (1, 1), (2, 2), tuple(rng.integers(1, 5, 2).tolist()))
    dilation = choose((1, 1), (1, 1), (1, 1), tuple(rng.integers(1, 4, 2).tolist()))
    extents = [Window(count, 1, step).extent for count, step in zip(size, dilation, strict=True)]
    same = tuple(side for extent in extents for side in ((extent - 1) // 2, extent // 2))
    pad = choose((0, 0, 0, 0), same, same, tuple(rng.integers(0, 6, 4).tolist()))
    height, width = (
        max(1, extent - before - after) + int(rng.integers(choose(1, 6, limit)))
        for extent, before, after, limit in zip(extents, pad[::2], pad[1::2], (8, 50), strict=True)
    )
    if is_depthwise:
        group_count, depth, multiplier = choose(2, 3, 8, 13, 20, 36), 1, choose(1, 1, 1, 3)
    else:
        group_count, multiplier = choose(1, 1, 1, 3), int(rng.integers(1, 10))
        depth = choose(1, 2, 3, 4, 16, int(rng.integers(5, 300 // max(size))))
    layer = make_weighted_layer(
        rng,
        (height, width, group_count * depth),
        group_count * multiplier,
        *(size, stride, dilation, pad, group_count),
        rounding=choose("double", "single"),
    )
    if choose(False, False, True):
        layer.weights.ravel()[:: choose(1, 3)] = -128
    low, high = choose(-128, -128, layer.requantization.zero_point, -50), choose(127, 127, 90)
    requantization = replace(layer.requantization, low=min(low, high), high=high)
    if choose(False, False, True):  # one scale for all channels
        requantization.multiplier[:] = requantization.multiplier[0]
        requantization.shift[:] = requantization.shift[0]
    return replace(layer, requantization=requantization)


@pytest.mark.parametrize("is_depthwise", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_random_layer_is_exact(seed, is_depthwise):
    rng = np.random.default_rng([seed, is_depthwise])
    layer = make_random_layer(rng, is_depthwise)
    image = rng.integers(-128, 128, layer.input_shape, np.int8)
    assert_kernels_are_exact(layer, image, [None, 1, 2, 3][seed % 4])


@pytest.mark.parametrize("seed", select_quick_cases(range(4), 1))
def test_multiple_transfers_are_aligned(seed):
    """QEMU's Cortex-M55 runs them too, and faults on an unaligned ldm or ldrd. Unicorn does not."""
    rng, runs = np.random.default_rng(seed), []
    for index in range(16):
        layer = make_random_layer(rng, is_depthwise=index % 2)
        image = rng.integers(-128, 128, layer.input_shape, np.int8)
        runs += [KernelRun(kernel, [image], 1 + index % 3) for kernel in list_kernels(layer)]
    for run, output in zip(runs, run_kernels(runs, "cortex-m55")[0], strict=True):
        np.testing.assert_array_equal(output, compute_weighted_layer(run.kernel.layer, *run.images))


def make_threshold_layer(rng, kind, shifts, rounding, clamp, min_multiplier=1 << 30):
    """Return a layer and an image whose sums pass, one by one, a step of each channel's output."""
    channel_count = 24
    zero_point, low, high = clamp
    multiplier = rng.integers(min_multiplier, 1 << 31, channel_count)
    multiplier[:4] = min_multiplier, 1 << 30, (1 << 31) - 1, 3 << 29  # these have many exact ties
    shift = rng.permutation(np.linspace(*shifts, channel_count).round().astype(np.int64))
    levels = rng.integers(low - 1, high + 1, channel_count) - zero_point + 0.5
    thresholds = np.ldexp(levels, shift) / np.maximum(multiplier, 1)
    if kind == "depthwise":
        layer = make_weighted_layer(rng, (1, 18, channel_count), channel_count, group_count=24)
    else:
        layer = make_weighted_layer(rng, (1, 18, {"short": 1, "long": 17}[kind]), channel_count)
    layer.weights[:] = 0
    layer.weights[..., 0] = 1
    layer = replace(
        layer,
        bias=thresholds.clip(129 - 2**31, 2**31 - 129).astype(np.int32),
        input_zero_point=0,
        requantization=Requantization(multiplier, shift, rounding, zero_point, low, high),
    )
    ramp = np.arange(-9, 9, dtype=np.int8)[None, :, None]
    return layer, np.broadcast_to(ramp, layer.input_shape).copy()


# Ranges of shifts on both sides of each limit of a fast form.
SHIFT_RANGES = [(1, 62), (25, 31), (24, 31), (31, 37), (31, 38), (32, 41), (32, 42), (33, 43)]
SHIFT_RANGES += [(43, 43), (44, 45), (32, 52), (33, 62), (54, 56), (31, 61), (36, 36)]
CLAMPS = [(-128, -128, 127), (127, -128, 127), (5, -128, 127), (-20, -20, 70), (9, -128, 100)]


@pytest.mark.whole
@pytest.mark.parametrize("rounding", ["double", "single"])
@pytest.mark.parametrize("kind", ["short", "long", "depthwise"])
def test_requantization_is_exact_at_thresholds(kind, rounding):
    rng = np.random.default_rng(0)
    cases = [(shifts, clamp, 1 << 30) for shifts in SHIFT_RANGES for clamp in CLAMPS[:2]]
    cases += [(shifts, clamp, 0) for shifts in [(1, 62), (34, 38)] for clamp in CLAMPS[2:]]
    cases += [((34, 38), clamp, 1 << 30) for clamp in CLAMPS[2:]]
    for shifts, clamp, min_multiplier in cases:
        layer, image = make_threshold_layer(rng, kind, shifts, rounding, clamp, min_multiplier)
        output, _, _ = run_kernel(list_kernels(layer)[0], CPU, [image])
        expected = layer.requantization.apply(image[..., :1] + layer.bias.astype(np.int64))
        np.testing.assert_array_equal(output, expected, f"{shifts=} {clamp=}")


@pytest.mark.parametrize("tap_count", [259, 260, 600])
@pytest.mark.parametrize("value", [-128, 127])
def test_extreme_sums_are_exact(tap_count, value):
    """Two channels share a word only while their sums are below 2**23, as for 259 such taps."""
    layer = make_weighted_layer(np.random.default_rng(0), (3, 1, tap_count), 4)
    layer.weights[:] = np.array([127, -127, -127, 127])[:, None, None, None]
    layer.bias[:] = 0
    requantization = Requantization(np.full(4, 1 << 30), np.full(4, 48), "double", 0)
    layer = replace(layer, input_zero_point=-1 - value, requantization=requantization)
    assert_kernels_are_exact(layer, np.full(layer.input_shape, value, np.int8))


@pytest.mark.parametrize("shift_spread", [6, 7])
@pytest.mark.parametrize("group_count", [1, 2])
def test_shifted_weights_fit_int16(group_count, shift_spread):
    """Weights are shifted left by 2 more than the spread of the shifts, while that is at most 8."""
    rng = np.random.default_rng(0)
    layer = make_weighted_layer(rng, (4, 8, 2), 2, (2, 2), group_count=group_count)
    layer.weights[:, 0, :, 0] = -128, 127
    shift = np.array([38, 38 + shift_spread])
    requantization = Requantization(layer.requantization.multiplier, shift, "single", 0)
    layer = replace(layer, input_zero_point=0, requantization=requantization)
    assert_kernels_are_exact(layer, rng.integers(-128, 128, layer.input_shape, np.int8))


LAYER_ARGUMENTS = {
    "first": ((20, 20, 3), 8, (3, 3), (2, 2), (1, 1), (0, 1, 0, 1)),
    "3x3": ((8, 8, 16), 16, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
    "pointwise": ((5, 5, 64), 32),
    "dense": ((1, 1, 300), 30),
    "many inputs": ((4, 1, 2100), 3),
    "many outputs": ((3, 1, 4), 2050),
    "depthwise 3x3": ((9, 20, 24), 24, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1), 24),
    "depthwise 5x5": ((9, 14, 8), 8, (5, 5), (1, 1), (1, 1), (2, 2, 2, 2), 8),
    "depthwise, many channels": ((3, 16, 300), 300, (3, 3), (2, 2), (1, 1), (0, 0, 0, 0), 300),
    "depthwise, long rows": ((3, 600, 4), 4, (3, 3), (1, 1), (1, 1), (0, 0, 1, 1), 4),
}


@pytest.mark.parametrize("name", LAYER_ARGUMENTS)
def test_estimate_is_close_to_instruction_count(name):
    layer = make_weighted_layer(np.random.default_rng(0), *LAYER_ARGUMENTS[name])
    height = layer.output_shape.height
    for kernel, row_count in zip(list_kernels(layer), [height, 1, height, 1], strict=False):
        cost, _ = check_weighted_kernel(kernel, CPU, row_count, measures=True)
        estimate = kernel.estimate_instructions(row_count) * height / row_count
        assert estimate == pytest.approx(cost.instructions, rel=0.1)


@pytest.mark.parametrize("name", ["3x3", "depthwise 3x3"])
def test_stripes_share_code_and_constants(name):
    kernel = list_kernels(make_weighted_layer(np.random.default_rng(0), *LAYER_ARGUMENTS[name]))[0]
    stripes = Stripe(0, 1), Stripe(1, 5), Stripe(5, 8)
    calls = [call for stripe in stripes for call in kernel.create_calls(stripe)]
    assert len({(call.function, call.arguments[2]) for call in calls}) == 1


@pytest.mark.parametrize("name", ["3x3", "depthwise 3x3"])
def test_layers_that_differ_in_their_input_zero_point_share_code(name):
    layer = make_weighted_layer(np.random.default_rng(0), *LAYER_ARGUMENTS[name])
    kernels = [list_kernels(replace(layer, input_zero_point=value))[0] for value in (-5, 17)]
    assert len({kernel.create_calls(Stripe(0, 1))[0].function for kernel in kernels}) == 1
