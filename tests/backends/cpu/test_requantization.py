"""The cheaper forms of requantization, on the inputs where they could differ from the core's."""

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_cases import pick
from tests.support.cpu_checks import check_against_reference, get_runnable_targets, plan_kernels
from tests.support.shared import select_quick_cases
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.codegen.targets import TARGETS, get_host_instruction_sets
from workbench.core import ops
from workbench.core.fixed_point import quantize_multiplier

HOST = TARGETS[get_host_instruction_sets()[0]]
needs_avx512 = pytest.mark.skipif(not HOST.is_avx512, reason="only AVX-512 rescales in floats")


def collect_opcodes(arrays, stage, target=HOST):
    kernels = plan_kernels(arrays, stage, target)
    return {node.opcode for kernel in kernels for node in kernel.expression.nodes}


def make_boundary_sums(multiplier, shift):
    """Return [n, channels] sums: those around each rounding boundary of a byte, and extremes."""
    boundaries = (np.arange(-260, 260)[:, None] + 0.5) / np.ldexp(multiplier, -shift)
    near = [np.rint(boundaries) + offset for offset in range(-3, 4)]
    far = np.outer([-(2**31), -(2**24) - 1, 0, 2**23, 2**24 + 1, 2**31 - 1], np.ones(len(shift)))
    return np.concatenate([*near, far]).clip(-(2**31), 2**31 - 1).astype(np.int32)


@needs_avx512
@pytest.mark.parametrize("seed", select_quick_cases(range(100), 6))
def test_float_requantization_is_exact_at_every_boundary(seed):
    rng = np.random.default_rng(seed)
    dtype, channels = pick(rng, "int8", "uint8"), pick(rng, 5, 16, 24, 48, 64, 100)
    multiplier, shift = rng.integers(2**30, 2**31, channels) | 1, rng.integers(32, 46, channels)
    x = make_boundary_sums(multiplier, shift)
    zero, rounding = cases.pick_zero_point(rng, dtype), pick(rng, "double", "single")
    low, high = cases.get_dtype_range(np.dtype(dtype))
    clamp_min = pick(rng, low, zero, int(rng.integers(low, high)))

    def stage(x):
        attributes = {"multiplier": multiplier, "shift": shift, "rounding": rounding}
        y = ops.rescale(x, dtype=dtype, output_zp=zero, **attributes)
        return ops.clamp(y, min_val=clamp_min, max_val=high)

    assert Opcode.SCALE_FLOATS in collect_opcodes([x], stage)
    check_against_reference([x], stage)


@pytest.mark.parametrize("rounding", ["single", "double"])
@pytest.mark.parametrize("trailing_zeros", [0, 12, 20, 24, 28, 30])
def test_requantization_rounds_ties_as_core(trailing_zeros, rounding):
    rng = np.random.default_rng(trailing_zeros)
    multiplier = (rng.integers(2**30, 2**31, 32) >> trailing_zeros | 1) << trailing_zeros
    shift = rng.integers(31, 41, 32)
    attributes = {"multiplier": multiplier, "shift": shift, "rounding": rounding}
    check_against_reference(
        [make_boundary_sums(multiplier, shift)],
        lambda x: ops.rescale(x, dtype="int8", **attributes),
    )


@pytest.mark.parametrize("zero", [-128, 9])
@pytest.mark.parametrize("crosses", [False, True])
def test_requantization_is_exact_on_pruned_channels(zero, crosses):
    """Their results are constant, unless the range of their sums `crosses` a rounding boundary."""
    rng = np.random.default_rng(0)
    x, weight = (cases.make_array(rng, s, "int8", True) for s in ((1, 20, 20, 4), (32, 1, 1, 4)))
    scale = np.where(np.arange(32) % 2, 1.1e-8, rng.uniform(0.002, 0.01, 32))
    bias = (rng.integers(-20, 20, 32) + 0.5 * crosses) / scale
    multiplier, shift = quantize_multiplier(scale)

    def stage(x):
        sums = ops.conv2d(x, weight, bias.astype(np.int32), input_zp=5)
        attributes = {"multiplier": multiplier, "shift": shift, "rounding": "double"}
        return ops.rescale(sums, dtype="int8", output_zp=zero, **attributes)

    assert (Opcode.SCALE_FLOATS in collect_opcodes([x], stage)) == (HOST.is_avx512 and not crosses)
    check_against_reference([x], stage)


def test_quantized_add_is_exact_and_usually_strength_reduced():
    reduced_count = 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        (a, _), stage = cases.make_quantized_add_case(rng, real_scales=True)
        byte_values = np.arange(256, dtype=np.uint8).view(a.dtype)
        pairs = [np.repeat(byte_values, 256), np.tile(byte_values, 256)]
        check_against_reference(pairs, stage)
        reduced_count += not collect_opcodes(pairs, stage) & {Opcode.SCALE, Opcode.SCALE_FLOATS}
    assert reduced_count >= 6


@pytest.mark.parametrize("target", get_runnable_targets(), ids=lambda target: target.name)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_function_of_one_byte_becomes_table(dtype, target):
    x = np.arange(3 * 259).astype(dtype).reshape(3, -1)

    def stage(x):
        real = ops.tanh(ops.dequantize(x, scale=0.02, zero_point=100))
        return ops.quantize(real, scale=0.008, zero_point=3, dtype="int8")

    assert Opcode.TANH not in collect_opcodes([x], stage, target)
    check_against_reference([x], stage, target=target)
