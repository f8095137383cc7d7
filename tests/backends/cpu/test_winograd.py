"""Winograd's schemes are exact identities, and every kernel that lowering can choose is right."""

import numpy as np
import pytest

from tests.support.cpu_cases import make_array, pick, pick_sizes, pick_zero_point
from tests.support.cpu_checks import check_against_reference, get_runnable_targets, plan_kernels
from tests.support.shared import select_quick_cases
from workbench.backends.cpu.kernels.winograd import WinogradKernel
from workbench.backends.cpu.kernels.winograd_column import ColumnWinogradKernel
from workbench.backends.cpu.kernels.winograd_scheme import make_scheme
from workbench.backends.cpu.lowering import winograd
from workbench.core import ops

TARGETS = get_runnable_targets()
GEOMETRIES = [(taps, stride) for taps in range(2, 17) for stride in range(1, min(taps, 5))]


def compute_products(scheme):
    """Return [outputs, terms, taps, window]: each term's factor for each tap times each input."""
    points = np.repeat(range(scheme.point_count), np.diff(scheme.term_starts))
    results = np.array(scheme.results)[:, points]
    return np.einsum("ot,tk,tw->otkw", results, scheme.weights, scheme.inputs)


@pytest.mark.parametrize("sizes", [(2, 3), (4, 3), (4, 5)])
def test_integer_scheme_gives_a_multiple_of_the_convolution(sizes):
    for taps, stride in GEOMETRIES:
        scheme = make_scheme(*sizes, taps, stride, True)
        products = compute_products(scheme).sum(axis=1)
        expected = [np.eye(*products.shape[1:], stride * output) for output in range(sizes[0])]
        np.testing.assert_array_equal(products, scheme.multiple * np.array(expected))
        assert not np.any(np.mod(scheme.weights, 1))
        assert np.abs(scheme.inputs).sum(axis=1).max() * 255 < 2**15


def test_float_scheme_reads_only_the_window_of_each_output():
    for taps, stride in GEOMETRIES:
        first, second = compute_products(make_scheme(2, 3, taps, stride, False))
        assert not first[..., taps:].any()
        assert not second[..., :stride].any()


@pytest.mark.parametrize("seed", select_quick_cases(range(80), 8))
def test_any_candidate_kernel_matches_reference(seed, monkeypatch):
    """The cost model is bypassed, so that small layers cover every scheme and stripe size."""
    rng = np.random.default_rng(seed)
    dtype, groups = pick(rng, "int8", "uint8", "float32"), pick(rng, 1, 1, 3)
    kernel = pick(rng, (3, 3), (5, 5), (1, 9), (7, 1), pick_sizes(rng, 2, 6, 3))
    stride = pick(rng, (1, 1), (1, 1), (2, 2), (1, 2))
    inputs, outputs = pick_sizes(rng, 2, 40, 2)
    image = [1 if taps == 1 else taps + int(rng.integers(20)) for taps in kernel]
    pad = [int(rng.integers(taps // 2 + 1)) for taps in kernel for _ in range(2)]
    x = make_array(rng, (2, *image, groups * inputs), dtype)
    weight = make_array(rng, (groups * outputs, *kernel, inputs), dtype.lstrip("u"))
    weight = weight if dtype == "float32" else weight // 4
    bias = make_array(rng, len(weight), "int8").astype(dtype if dtype == "float32" else "int32")
    attributes = {"stride": stride, "pad": pad, "groups": groups}
    attributes["input_zp"] = pick_zero_point(rng, dtype)

    def stage(x):
        return ops.conv2d(x, weight, bias, **attributes)

    monkeypatch.setattr(winograd, "_MIN_DIRECT_CYCLES", 0)
    monkeypatch.setattr(winograd, "_rank_kernels", winograd._rank_kernels.__wrapped__)
    monkeypatch.setattr(winograd, "_estimate_cycles", lambda *_: rng.random())
    target = TARGETS[seed % len(TARGETS)]
    assert isinstance(plan_kernels([x], stage, target)[0].loop_nest, WinogradKernel)
    check_against_reference([x], stage, target=target, threads=pick(rng, 1, 3))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_five_tap_scheme_is_exact_at_the_extremes(dtype):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    x = rng.choice([info.min, info.max], (1, 40, 24, 1)).repeat(32, 3).astype(dtype)
    weight = rng.choice([-128, 127], (32, 5, 5, 1)).repeat(32, 3).astype(np.int8)

    def stage(x):
        return ops.conv2d(x, weight, pad=(2, 2, 2, 2), input_zp=info.max)

    target = next(target for target in TARGETS if target.name == "avx2")
    loop_nest = plan_kernels([x], stage, target)[0].loop_nest
    assert isinstance(loop_nest, ColumnWinogradKernel)
    assert loop_nest.scheme.point_count == 8
    check_against_reference([x], stage, target=target)


@pytest.mark.parametrize(("channel_count", "is_square"), [(114, True), (115, False)])
def test_square_scheme_is_used_up_to_the_limit_of_its_sums(channel_count, is_square):
    """It gives 64 times each sum before its shift, and 9 × 115 × 128 × 255 × 64 exceeds 2**31."""
    x = np.full((1, 12, 12, channel_count), 255, np.uint8)
    weight = np.full((16, 3, 3, channel_count), -128, np.int8)

    def stage(x):
        return ops.conv2d(x, weight, pad=(1, 1, 1, 1), input_zp=7)

    target = next(target for target in TARGETS if target.name == "avx512")
    loop_nest = plan_kernels([x], stage, target)[0].loop_nest
    assert (loop_nest.point_count == 36) == is_square
    check_against_reference([x], stage, target=target)
