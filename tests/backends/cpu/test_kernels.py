"""Generated code against the reference backend: integers bit for bit."""

import math
import re

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_checks import (
    assert_same,
    check_against_reference,
    get_runnable_targets,
    plan_kernels,
    run_reference,
)
from tests.support.shared import select_quick_cases
from workbench.backends.cpu.codegen.targets import TARGETS
from workbench.backends.cpu.kernels.matmul import MatMulKernel
from workbench.backends.cpu.kernels.winograd import WinogradKernel
from workbench.backends.cpu.runtime.jit import compile_to_object_code
from workbench.core import ops

RUNNABLE = {target.name: target for target in get_runnable_targets()}
every_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)


@every_target
@pytest.mark.parametrize("make_case", cases.CASE_GENERATORS)
@pytest.mark.parametrize("seed", select_quick_cases(range(14), 1))
def test_random_case_matches_reference(seed, make_case, target):
    check_against_reference(
        *make_case(np.random.default_rng([seed, *target.name.encode()])), target=target
    )


@pytest.mark.parametrize("op_case", select_quick_cases(cases.ELEMENTWISE, 40), ids=str)
def test_elementwise_op_matches_reference(op_case):
    check_against_reference(*cases.make_elementwise_case(np.random.default_rng(1), op_case))


@pytest.mark.whole
@pytest.mark.parametrize(
    ("name", "exact", "low", "high", "ulps"),
    [
        ("exp", math.exp, -103, 88.7, 2),
        ("tanh", math.tanh, -10, 10, 3),
        ("sigmoid", lambda x: 1 / (1 + math.exp(-x)), -120, 20, 4),
        ("erf", math.erf, -5, 5, 8),
        ("erf", math.erf, 2, 5, 2),
        ("log", math.log, 0.3, 3, 3),
        ("log", math.log, 1e-44, 1e-37, 2),
        ("log", math.log, 3, 3e38, 2),
        ("sin", math.sin, -30, 30, 1),
        ("cos", math.cos, -30, 30, 1),
        ("sin", math.sin, 1e5, 3e6, 1),
        ("cos", math.cos, -1e6, 1e6, 1),
        ("cos", math.cos, 1e6, 1e30, 1),
    ],
)
@every_target
def test_transcendentals_meet_ulp_bounds(name, exact, low, high, ulps, target):
    near_zero = np.geomspace(1e-30, 1, 1000) if low < 0 else []
    x = np.concatenate([np.linspace(low, high, 20_000), near_zero]).astype(np.float32)
    (actual,) = check_against_reference([x], getattr(ops, name), target=target).run([x])
    expected = np.array([exact(value) for value in x.tolist()])
    assert (
        np.abs(actual - expected) / np.spacing(np.abs(expected).astype(np.float32))
    ).max() <= ulps


@every_target
def test_pow_and_log_match_libm_on_special_values(target):
    sizes = [0, 1e-42, 1e-3, 0.5, 1, 1.0001, 2, 2.5, 3, 7, 10, 127, 2**24 - 1, 3e38, np.inf]
    numbers = np.float32([*sizes, *np.negative(sizes), np.nan])
    x, y = (np.ascontiguousarray(each) for each in np.meshgrid(numbers, numbers))
    runner = check_against_reference(
        [x, y], lambda x, y: (ops.pow(x, y), ops.log(x)), target=target
    )
    actual, _ = runner.run([x, y])
    with np.errstate(all="ignore"):
        expected = np.power(x, y, dtype=np.float64).astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=2**-23)
    is_number, is_integral = ~np.isnan(expected), np.isin(np.abs(expected), range(2**16))
    assert (np.signbit(actual) == np.signbit(expected))[is_number].all()
    assert (actual == expected)[is_integral].all()


@every_target
@pytest.mark.parametrize("zero_point", [0, 128, 255])
def test_byte_dot_product_never_saturates(target, zero_point):
    """A few adjacent weights have extreme values, and are multiplied by the maximum input."""
    rng = np.random.default_rng(0)
    weight = (zero_point + rng.normal(0, 6, (32, 1, 1, 400))).clip(0, 255).astype(np.uint8)
    weight[3, ..., 8:16], weight[20, ..., 100:104] = 255, 0
    x = np.stack([np.full(400, 255), *rng.choice([0, 255], (8, 400))]).astype(np.uint8)[None, None]

    def stage(x):
        return ops.conv2d(x, weight, input_zp=7, weight_zp=zero_point)

    (kernel,) = plan_kernels([x], stage, target)
    takes_bytes = any(dot.weight == np.int8 for dot in target.dots)
    assert isinstance(kernel.loop_nest, MatMulKernel)
    assert (kernel.loop_nest.tile.dot.weight == np.int8) == takes_bytes
    check_against_reference([x], stage, target=target)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("is_integral", [True, False])
def test_integral_floats_use_integer_dot_product(dtype, is_integral):
    rng, target = np.random.default_rng(0), RUNNABLE["neon-dot"]
    x, bias = cases.make_array(rng, (1, 5, 5, 40), dtype), cases.make_array(rng, 24, "float32")
    weight = cases.make_array(rng, (24, 1, 1, 40), "int8").astype(np.float32)
    weight[3, 0, 0, 7] = 1 if is_integral else 0.5

    def stage(x):
        return ops.conv2d(ops.cast(x, dtype="float32"), weight, bias)

    assert (plan_kernels([x], stage, target)[-1].loop_nest.tile.dot.weight == dtype) == is_integral
    check_against_reference([x], stage, target=target)


@every_target
def test_int16_sums_may_exceed_32_bits(target):
    rng = np.random.default_rng(0)
    x, weight = (
        cases.make_array(rng, (1, 4, 4, 300), "int16"),
        cases.make_array(rng, (20, 3, 3, 300), "int8"),
    )
    x[0, :3, :3], weight[0], bias = -32768, -128, rng.integers(-(2**40), 2**40, 20)
    runner = check_against_reference(
        [x], lambda x: ops.conv2d(x, weight, bias, pad=(1, 0, 0, 1)), target=target
    )
    assert runner.run([x])[0][0, 1, 0, 0] - bias[0] == 2700 * 2**22


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("inputs", [24, 200])
def test_integer_winograd_is_exact_at_the_extremes(dtype, inputs):
    """With 200 input channels, the sums are too large for F(4×4, 3×3)."""
    rng, (low, high) = np.random.default_rng(0), cases.get_dtype_range(np.dtype(dtype))
    x = rng.choice([low, high], (1, 18, 18, 1)).repeat(inputs, 3).astype(dtype)
    x[:, :8, :8] = low if low else high
    weight = rng.choice([-128, 127], (16, 3, 3, 1)).repeat(inputs, 3).astype(np.int8)
    weight[0] = -128

    def stage(x):
        return ops.conv2d(x, weight, pad=(1, 1, 1, 1), input_zp=high)

    target = RUNNABLE["avx2"]
    assert isinstance(plan_kernels([x], stage, target)[0].loop_nest, WinogradKernel)
    check_against_reference([x], stage, target=target)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_float_winograd_does_not_spread_non_finite_values(special):
    rng = np.random.default_rng(0)
    x, weight = (cases.make_array(rng, s, "float32") for s in ((1, 24, 24, 16), (16, 3, 3, 16)))

    def stage(x):
        return ops.conv2d(x, weight, pad=(1, 1, 1, 1))

    assert isinstance(plan_kernels([x], stage, RUNNABLE["portable"])[0].loop_nest, WinogradKernel)
    runner = check_against_reference([x], stage, target=RUNNABLE["portable"])
    perturbed = x.copy()
    perturbed[0, 9, 6, 2] = special
    for inputs in ([perturbed], [x]):
        actual = runner.run(inputs)
        assert_same(actual, run_reference(runner.graph, inputs))
        (stepped,) = runner.steps(inputs)
        assert_same(stepped.values(), actual, tolerance=0)
        assert len(runner.time(inputs).seconds) == 1


@pytest.mark.parametrize(
    ("dtype", "instruction"),
    [
        ("int8", b"\x50"),  # vpdpbusd
        ("int16", b"\x52"),  # vpdpwssd
    ],
)
def test_avx512_compiles_to_its_dot_product(dtype, instruction):
    """On a host without AVX-512, the other tests run only a simulation of it."""
    rng = np.random.default_rng(0)
    weight = cases.make_array(rng, (16, 1, 1, 8), "int8")
    x = cases.make_array(rng, (1, 1, 1, 8), dtype)
    target = TARGETS["avx512-vnni"]
    (kernel,) = plan_kernels([x], lambda x: ops.conv2d(x, weight), target)
    # The prefix of a 512-bit instruction of that family, with any registers.
    prefix = b"\x62[" + bytes(range(0x02, 0x100, 0x10)) + b"].[\x40\x48]"
    assert re.search(
        prefix + instruction, compile_to_object_code(kernel, "kernel", target), re.DOTALL
    )


@pytest.mark.parametrize("make_case", cases.CASE_GENERATORS)
@pytest.mark.parametrize("seed", select_quick_cases(range(8), 1))
def test_avx512_compiles_every_case_generator(seed, make_case):
    target = TARGETS["avx512-vnni"]
    for kernel in plan_kernels(*make_case(np.random.default_rng(seed)), target):
        assert b"kernel" in compile_to_object_code(kernel, "kernel", target)
