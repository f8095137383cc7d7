"""8-bit depthwise convolutions that are summed in float32."""

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_checks import check_against_reference, get_runnable_targets, plan_kernels
from tests.support.shared import select_quick_cases
from workbench.backends.cpu.codegen.targets import TARGETS
from workbench.backends.cpu.kernels.sliding_depthwise import SlidingDepthwiseKernel
from workbench.core import ops

(TARGET,) = (target for target in get_runnable_targets() if target.name == "avx512")
GEOMETRIES = [  # the image, the kernel, the stride, the dilation and the padding
    ((14, 21), (3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
    ((23, 30), (3, 3), (2, 2), (1, 1), (0, 1, 0, 1)),
    ((17, 33), (3, 3), (1, 1), (2, 2), (2, 2, 2, 2)),
    ((7, 7), (3, 3), (1, 1), (1, 1), (1, 1, 1, 1)),
    ((16, 31), (5, 5), (2, 2), (1, 1), (2, 2, 1, 2)),
    ((1, 49), (1, 9), (1, 1), (1, 1), (0, 0, 8, 0)),
    ((16, 40), (3, 3), (2, 2), (3, 3), (4, 0, 5, 4)),
    ((24, 40), (3, 3), (3, 2), (1, 4), (0, 0, 0, 0)),
    ((24, 40), (2, 2), (3, 3), (1, 1), (3, 3, 3, 3)),
]


def check_sliding_kernel(x, weight, bias, **attributes):
    def stage(x):
        return ops.depthwise_conv2d(x, weight, bias, **attributes)

    (kernel,) = plan_kernels([x], stage, TARGETS["avx512"])
    assert isinstance(kernel.loop_nest, SlidingDepthwiseKernel)
    check_against_reference([x], stage, target=TARGET)


@pytest.mark.parametrize("geometry", select_quick_cases(GEOMETRIES, 3), ids=str)
@pytest.mark.parametrize(("dtype", "channels"), [("int8", 64), ("uint8", 125)])
def test_sliding_kernel_matches_reference(geometry, dtype, channels):
    rng, (image, kernel, stride, dilation, pad) = np.random.default_rng(0), geometry
    check_sliding_kernel(
        cases.make_array(rng, (2, *image, channels), dtype),
        cases.make_array(rng, (*kernel, channels, 1), dtype),
        rng.integers(-(2**20), 2**20, channels, np.int32),
        stride=stride, dilation=dilation, pad=pad, input_zp=100, weight_zp=3,
    )  # fmt: skip


@pytest.mark.parametrize("bias", [2**24 - 9 * 255 * 255, 2**24 - 1, -(2**30) - 1])
def test_sums_are_exact_beyond_float32_precision(bias):
    x = np.random.default_rng(0).integers(254, 256, (1, 12, 20, 16), np.uint8)
    weight = np.full((3, 3, 16, 1), 255, np.uint8)
    check_sliding_kernel(x, weight, np.full(16, bias, np.int32), pad=(1, 1, 1, 1))
