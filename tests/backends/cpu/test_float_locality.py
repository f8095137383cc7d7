"""A float output depends only on the inputs in its own window, and exact sums stay exact."""

from functools import partial

import numpy as np
import pytest

import workbench as wb
from tests.support.cpu_cases import make_array
from tests.support.cpu_checks import (
    assert_same,
    check_against_reference,
    get_runnable_targets,
    make_graph,
    plan_kernels,
    run_reference,
)
from tests.support.shared import get_shared_path, select_quick_cases
from workbench.backends.cpu.kernels.winograd import WinogradKernel
from workbench.core import ops

TARGETS = get_runnable_targets()
HOST = next(target for target in TARGETS if target.dots[0].intrinsic or target.name == "portable")
SAME = (1, 1, 1, 1)
IMAGE_SHAPE, FILTER_SHAPE = (2, 19, 21, 16), (16, 3, 3, 16)
PERTURBATIONS = (0.0, 12345.678, -1e30, 3e38, np.inf, -np.inf, np.nan)


def bind_weights(op, shape, **attributes):
    weights = make_array(np.random.default_rng(1), shape, "float32")
    return lambda x: op(x, weights, **attributes)


def convolve_twice(x):
    convolve = bind_weights(ops.conv2d, FILTER_SHAPE, pad=SAME)
    return convolve(ops.clamp(convolve(x), min_val=0, max_val=6))


def convolve_with_runtime_weights(x):
    weights = ops.slice(x, start=(0, 0, 0, 0), size=(1, 2, 2, 5))
    return ops.conv2d(x, weights)


# name: (input shape, stage)
CASES = {
    "winograd": (IMAGE_SHAPE, bind_weights(ops.conv2d, FILTER_SHAPE, pad=SAME)),
    "winograd_ragged": ((1, 20, 17, 45), bind_weights(ops.conv2d, (24, 3, 3, 45))),
    "winograd_twice": (IMAGE_SHAPE, convolve_twice),
    "winograd_5x5": (IMAGE_SHAPE, bind_weights(ops.conv2d, (32, 5, 5, 16), pad=(2, 2, 2, 2))),
    "winograd_row": ((2, 1, 101, 32), bind_weights(ops.conv2d, (64, 1, 8, 32))),
    "strided": ((2, 9, 11, 3), bind_weights(ops.conv2d, (4, 3, 3, 3), stride=(2, 2), pad=SAME)),
    "few_channels": ((1, 6, 24, 1), bind_weights(ops.conv2d, (2, 3, 3, 1), pad=SAME)),
    "masked_lanes": ((2, 9, 11, 3), bind_weights(ops.conv2d, (8, 5, 5, 3), stride=(5, 5))),
    "dilated": ((1, 9, 11, 5), bind_weights(ops.conv2d, (7, 2, 3, 5), dilation=(2, 3))),
    "grouped": ((1, 7, 7, 6), bind_weights(ops.conv2d, (8, 3, 3, 3), groups=2)),
    "pointwise": ((1, 7, 9, 45), bind_weights(ops.conv2d, (4, 1, 1, 45))),
    "runtime_weights": ((2, 9, 9, 5), convolve_with_runtime_weights),
    "depthwise": ((2, 9, 11, 36), bind_weights(ops.depthwise_conv2d, (3, 3, 36, 1), pad=SAME)),
    "depthwise_folded": ((1, 9, 16, 3), bind_weights(ops.depthwise_conv2d, (3, 3, 3, 1), pad=SAME)),
    "depthwise_multiplier": ((1, 8, 8, 3), bind_weights(ops.depthwise_conv2d, (2, 3, 3, 8))),
    "conv3d": ((1, 4, 14, 14, 8), bind_weights(ops.conv3d, (16, 2, 3, 3, 8))),
    "transposed": (
        (1, 14, 14, 16),
        bind_weights(ops.transpose_conv2d, (16, 5, 6, 16), stride=(2, 2)),
    ),
    "matmul": ((40, 46), bind_weights(ops.matmul, (46, 4))),
    "max_pool": ((1, 9, 11, 6), partial(ops.max_pool2d, kernel=(3, 3), pad=SAME)),
    "average_pool": ((1, 9, 11, 6), partial(ops.avg_pool2d, kernel=(3, 3), pad=SAME)),
    "resize": (
        (1, 9, 11, 3),
        partial(ops.resize, scale=(2, 1, 2, 1), offset=(0, 0), border=(0, 0), mode="bilinear"),
    ),
    "row_sum": ((40, 21), partial(ops.reduce_sum, axis=1)),
    "column_sum": ((21, 40), partial(ops.reduce_sum, axis=0)),
    "cumsum": ((9, 40), partial(ops.cumsum, axis=1)),
    **{
        name: ((300,), getattr(ops, name))
        for name in ("sin", "cos", "exp", "tanh", "sigmoid", "erf")
    },
    "log": ((300,), lambda x: ops.log(ops.abs(x))),
    "pow": ((300,), lambda x: ops.pow(ops.abs(x), np.float32([1.7]))),
}
OTHER_TARGET_CASES = [(name, target) for target in TARGETS if target is not HOST for name in CASES]


@pytest.mark.parametrize(
    "case",
    [(name, HOST) for name in CASES] + select_quick_cases(OTHER_TARGET_CASES, 4),
    ids=lambda case: f"{case[0]}-{case[1].name}",
)
def test_inputs_outside_window_change_no_output_bit(case):
    name, target = case
    shape, stage = CASES[name]
    rng = np.random.default_rng(0)
    x = make_array(rng, shape, "float32")
    runner = check_against_reference([x], stage, target=target)
    (baseline,) = runner.run([x])
    for value in PERTURBATIONS:
        perturbed = x.copy()
        indices = rng.integers(x.size // 8, x.size, 4)
        # On the reference backend, NaN marks each output whose window holds one of `indices`.
        perturbed.flat[indices] = np.nan
        is_outside = ~np.isnan(run_reference(runner.graph, [perturbed])[0])
        assert is_outside.any() and not is_outside.all()
        perturbed.flat[indices] = value
        (actual,) = runner.run([perturbed])
        np.testing.assert_array_equal(
            actual.view(np.uint32)[is_outside], baseline.view(np.uint32)[is_outside], str(value)
        )


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("winograd")])
def test_dense_float_filters_use_winograd(name):
    shape, stage = CASES[name]
    kernels = plan_kernels([np.zeros(shape, np.float32)], stage, TARGETS[-1])
    assert isinstance(kernels[0].loop_nest, WinogradKernel)


def convolve_on_both_backends(x, weights):
    """Return the outputs of the cpu and the reference backend."""

    def stage(x):
        return ops.conv2d(x, weights.astype(np.float32), pad=SAME)

    runner = check_against_reference([np.zeros_like(x)], stage, target=HOST)
    return runner.run([x])[0], run_reference(make_graph([x], stage), [x])[0]


def make_sparse_mask(rng):
    return (rng.random(IMAGE_SHAPE) < 0.002).astype(np.float32)


@pytest.mark.parametrize("corner_scale", [0, 1e-12])
def test_negligible_weights_hide_large_inputs(corner_scale):
    rng = np.random.default_rng(0)
    weights = make_array(rng, FILTER_SHAPE, "float32")
    weights[:, ::2, ::2] *= corner_scale
    x = np.zeros(IMAGE_SHAPE, np.float32)
    x[:, 2::5, 2::5, 3] = 1e9 * rng.uniform(1, 2, (2, 4, 4))
    actual, expected = convolve_on_both_backends(x, weights)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_dense_filters_give_zero_on_an_empty_window():
    rng = np.random.default_rng(0)
    weights = make_array(rng, FILTER_SHAPE, "float32")
    actual, expected = convolve_on_both_backends(make_sparse_mask(rng), weights)
    np.testing.assert_array_equal(actual != 0, expected != 0)


@pytest.mark.parametrize("sign", [1, -1])
def test_single_sign_filters_keep_relative_accuracy(sign):
    rng = np.random.default_rng(0)
    weights = sign * 10 ** rng.uniform(-6, 0, FILTER_SHAPE)
    actual, expected = convolve_on_both_backends(make_sparse_mask(rng), weights)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_integer_filters_give_exact_sums():
    rng = np.random.default_rng(0)
    weights = rng.choice([-1, 1], FILTER_SHAPE)
    x = np.zeros(IMAGE_SHAPE, np.float32)
    x[..., 0] = rng.integers(2**20, 2**24 // 9, IMAGE_SHAPE[:3])
    actual, expected = convolve_on_both_backends(x, weights)
    assert_same([actual], [expected], tolerance=0)


def test_dilated_mask_matches_onnxruntime():
    model = wb.load(get_shared_path("failing/dilate_mask.onnx"))
    inputs = dict(np.load(get_shared_path("failing/dilate_mask.npz")))
    actual, expected = (
        model.compile(name).run(inputs).arrays[0] for name in ("cpu", "onnxruntime")
    )
    np.testing.assert_array_equal(actual, expected)
    assert np.count_nonzero(actual) == 2229


@pytest.mark.parametrize("op", [ops.sin, ops.cos])
def test_huge_angle_changes_no_adjacent_lane(op):
    x = make_array(np.random.default_rng(0), 20_000, "float32")
    runner = check_against_reference([x], op, target=HOST)
    perturbed = x.copy()
    perturbed[1::2] = 1e10
    np.testing.assert_array_equal(runner.run([perturbed])[0][::2], runner.run([x])[0][::2])
