"""Fast paths: each is selected where expected, and matches the reference backend."""

from functools import partial

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_checks import (
    assert_same,
    check_against_reference,
    get_runnable_targets,
    plan_calls,
    plan_kernels,
)
from tests.support.shared import select_quick_cases
from workbench.backends.cpu.codegen.float16 import has_float16_conversions
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.kernels.conv import ConvKernel
from workbench.backends.cpu.kernels.depthwise import DepthwiseKernel, UnpackedDepthwiseKernel
from workbench.backends.cpu.kernels.elements import PoolKernel
from workbench.backends.cpu.kernels.input_packing import get_packing_offset
from workbench.backends.cpu.kernels.matmul import MatMulKernel
from workbench.backends.cpu.kernels.sliding_depthwise import SlidingDepthwiseKernel
from workbench.backends.cpu.kernels.winograd import WinogradKernel
from workbench.backends.cpu.runtime import dispatch_table
from workbench.core import ops
from workbench.core.fixed_point import quantize_multiplier

RUNNABLE = {target.name: target for target in get_runnable_targets()}
AVX512 = RUNNABLE["avx512-vnni"]
every_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)


def get_opcodes(kernel):
    return [node.opcode for node in kernel.expression.nodes]


def rescale(x, factor, zero_point=0, dtype="int8"):
    multiplier, shift = quantize_multiplier(factor)
    return ops.rescale(x, multiplier=multiplier, shift=shift, dtype=dtype, output_zp=zero_point)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize(
    ("kernel_type", "side", "stride", "channels", "parts"),
    [
        (MatMulKernel, 1, 1, 24, 2),
        (MatMulKernel, 1, 1, 3, 4),
        (ConvKernel, 3, 2, 24, 2),
        (ConvKernel, 3, 2, 4, 4),
        (WinogradKernel, 3, 1, 40, 2),
    ],
)
def test_few_channels_split_sums_across_lanes(kernel_type, side, stride, channels, parts, dtype):
    rng = np.random.default_rng(0)
    x, weight = (
        cases.make_array(rng, s, dtype) for s in ((1, 29, 31, 96), (channels, side, side, 96))
    )
    bias = cases.make_array(rng, channels, "int16").astype("int32" if dtype == "int8" else dtype)

    def stage(x):
        return ops.conv2d(x, weight, bias, stride=(stride, stride), pad=(0, 0, 0, 2 * (stride > 1)))

    (kernel,) = plan_kernels([x], stage, AVX512)
    assert isinstance(kernel.loop_nest, kernel_type)
    assert kernel.loop_nest.tile.dot.parts == parts
    serial, parallel = (
        check_against_reference([x], stage, target=AVX512, threads=count) for count in (1, 3)
    )
    assert_same(parallel.run([x]), serial.run([x]), tolerance=0)


@pytest.mark.parametrize("terms", [45, 46, 48])
def test_lane_split_keeps_infinity_in_its_row(terms):
    rng = np.random.default_rng(0)
    x, weight = (cases.make_array(rng, s, "float32") for s in ((40, terms), (terms, 4)))
    x[7, 0] = np.inf
    check_against_reference([x], lambda x: ops.matmul(x, weight), target=AVX512)


@pytest.mark.whole
@every_target
@pytest.mark.parametrize(
    "channels", select_quick_cases([24, 1, 3, 6, 12, 16, 20, 30, 36, 48, 72], 2)
)
def test_fused_add_reads_saturated_values(target, channels):
    """The epilogue's vectors span several rows, and nothing is narrowed before the addition."""
    rng = np.random.default_rng(channels)
    x = cases.make_array(rng, (1, 47, 47, channels), "int8")
    weight, factors = (
        cases.make_array(rng, (channels, 1, 1, channels), "int8"),
        rng.random(channels),
    )

    def convolve(x):
        return rescale(ops.conv2d(x, weight), (0.2 + factors) / 60, -9)

    def add(x, y):
        first, second = (ops.cast(each, dtype="int32") for each in (x, y))
        return rescale(ops.add(ops.mul(first, 3), second), 0.4137, 5)

    (call,) = plan_calls([x], convolve, add, target=target)
    assert (Opcode.CLIP in get_opcodes(call.kernel)) == target.is_avx512
    check_against_reference([x], convolve, add, target=target)


def apply_gate_table(x):
    return ops.table(x, (127 * np.tanh(np.arange(-128, 128) / 30)).astype(np.int8))


def multiply_by_gate(x, gate):
    return rescale(ops.mul(ops.cast(x, dtype="int32"), ops.cast(gate, dtype="int32")), 0.007, 3)


FLOAT_ISLAND = (
    lambda x: ops.dequantize(x, scale=0.03, zero_point=4),
    lambda _, real: ops.mul(real, ops.erf(real)),
    lambda *seen: ops.quantize(seen[-1], scale=0.02, zero_point=100, dtype="uint8"),
)


@every_target
@pytest.mark.parametrize(
    "stages", [(apply_gate_table, multiply_by_gate), FLOAT_ISLAND], ids=["gate", "floats"]
)
def test_lut_fusion_merges_chain(target, stages):
    x = np.arange(777).astype(np.int8)
    (call,) = plan_calls([x], *stages, target=target)
    lookup_opcodes = {Opcode.LOAD, Opcode.CAST, Opcode.ADDRESS, Opcode.LOOKUP, Opcode.BYTE_LOOKUP}
    assert set(get_opcodes(call.kernel)) <= lookup_opcodes
    assert len(set(call.groups)) == len(stages)  # the profile shows them as fused
    runner = check_against_reference([x], *stages, target=target)
    steps = list(runner.steps([x]))
    assert [len(step) for step in steps] == [1] * len(stages)
    assert_same(steps[-1].values(), runner.run([x]))


def test_lut_fusion_stops_at_shared_tensor():
    x = np.arange(777).astype(np.int8)
    stages = (
        apply_gate_table,
        multiply_by_gate,
        lambda _, gate, gated: [ops.maximum(gate, gated), ops.negate(gate)],
    )
    calls = plan_calls([x], *stages, target=AVX512)
    assert sum(get_opcodes(call.kernel).count(Opcode.BYTE_LOOKUP) for call in calls) == 1
    check_against_reference([x], *stages, target=AVX512)


@every_target
@pytest.mark.parametrize("count", select_quick_cases([600, 1, 3, 16, 40], 5))
def test_constant_int32_table_uses_shuffles_on_avx512(target, count):
    rng = np.random.default_rng(0)
    x, table = (7 * np.arange(count)).astype(np.int8), cases.make_array(rng, 256, "int32")
    (kernel,) = plan_kernels([x], lambda x: ops.table(x, table), target)
    assert (Opcode.BYTE_LOOKUP in get_opcodes(kernel)) == target.is_avx512
    check_against_reference([x], lambda x: ops.table(x, table), target=target)


@pytest.mark.parametrize("is_depthwise", [False, True])
@pytest.mark.parametrize(
    ("value", "channels", "calls"), [(-7, (0, 0), 1), (0, (0, 0), 3), (-7, (1, 0), 3)]
)
def test_conv_absorbs_zero_point_pad(value, channels, calls, is_depthwise):
    rng, depth = np.random.default_rng(0), 16 + sum(channels)
    x = cases.make_array(rng, (2, 9, 11, 16), "int8")
    weight = cases.make_array(rng, (3, 3, depth, 1) if is_depthwise else (32, 3, 3, depth), "int8")
    op = ops.depthwise_conv2d if is_depthwise else ops.conv2d
    stages = (
        lambda x: ops.pad(x, padding=[(0, 0), (1, 4), (2, 0), channels], value=value),
        lambda _, padded: op(padded, weight, pad=(1, 0, 0, 2), stride=(2, 2), input_zp=-7),
    )
    assert len(plan_calls([x], *stages, target=AVX512)) == calls
    runner = check_against_reference([x], *stages, target=AVX512)
    assert len(list(runner.steps([x]))) == 2


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("count", [2, 6, 9, 62, 64])
def test_average_pools_round_halves_away(dtype, count):
    """Covers every remainder of the division, at both ends of the range and around zero."""
    low, high = cases.get_dtype_range(np.dtype(dtype))
    ones = np.arange(count)[:, None] < np.arange(count)
    x = np.stack([base + ones for base in (low, -1, 0, high - 1)]).astype(dtype)[None]
    check_against_reference(
        [x], lambda x: ops.avg_pool2d(x, kernel=(1, count), rounding="half_away")
    )


@every_target
@pytest.mark.parametrize(
    ("dtype", "channels", "side", "stride"),
    [
        ("int8", 200, 5, 1),
        ("float32", 256, 5, 1),
        pytest.param("int8", 135, 3, 2, marks=pytest.mark.whole),
        pytest.param("float32", 135, 9, 2, marks=pytest.mark.whole),
    ],
)
def test_wide_depthwise_packs_channel_slabs(target, channels, side, stride, dtype):
    rng = np.random.default_rng(0)
    x, weight = (
        cases.make_array(rng, s, dtype) for s in ((2, 13, 11, channels), (side, side, channels, 1))
    )
    attributes = {
        "stride": (stride, stride),
        "pad": (1, 2, 2, 0),
        "input_zp": 5 * (dtype == "int8"),
    }

    def stage(x):
        return ops.depthwise_conv2d(x, weight, **attributes)

    loop_nest = plan_kernels([x], stage, target)[0].loop_nest
    assert isinstance(loop_nest, SlidingDepthwiseKernel) or loop_nest.packed_input.slab_channels
    check_against_reference([x], stage, target=target)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("pool", [ops.max_pool2d, ops.avg_pool2d])
@pytest.mark.parametrize(("side", "channels", "passes"), [(5, 64, 2), (2, 6, 2), (2, 64, 1)])
def test_pool_is_separated_by_axis(side, channels, passes, pool, dtype):
    x = cases.make_array(np.random.default_rng(0), (2, 11, 14, channels), dtype)

    def stage(x):
        return pool(x, kernel=(side, side), stride=(1, 2), pad=(1, 0, side - 1, 1))

    kernels = plan_kernels([x], stage, AVX512)
    assert sum(isinstance(kernel.loop_nest, PoolKernel) for kernel in kernels) == passes
    check_against_reference([x], stage, target=AVX512)


def test_integer_factor_resize_is_a_view():
    rng = np.random.default_rng(0)
    x, other = (cases.make_array(rng, shape, "float32") for shape in ((2, 4, 5, 8), (2, 8, 15, 8)))

    def stage(x, other):
        larger = ops.resize(x, scale=(4, 2, 6, 2), offset=(-1, -2), border=(1, 2), mode="nearest")
        return ops.add(larger, other)

    (kernel,) = plan_kernels([x, other], stage, AVX512)
    assert get_opcodes(kernel) == [Opcode.LOAD, Opcode.LOAD, Opcode.ADD]
    check_against_reference([x, other], stage, target=AVX512)


@pytest.mark.parametrize("shows_sums", [False, True])
def test_transpose_conv_stores_sums_only_if_output(shows_sums):
    rng = np.random.default_rng(0)
    x, weight = (cases.make_array(rng, shape, "int8") for shape in ((1, 5, 6, 8), (16, 4, 4, 8)))

    def stage(x):
        sums = ops.transpose_conv2d(x, weight, stride=(2, 2))
        result = ops.clamp(rescale(sums, rng.uniform(1e-3, 2e-3, 16)), min_val=-5, max_val=99)
        return [result, sums] if shows_sums else result

    stored = {kernel.expression.dtype.name for kernel in plan_kernels([x], stage, AVX512)}
    assert stored == ({"int8", "int32"} if shows_sums else {"int8"})
    check_against_reference([x], stage, target=AVX512)


def test_small_depth_multiplier_uses_depthwise_kernel():
    rng = np.random.default_rng(0)
    x, weight = (cases.make_array(rng, shape, "int8") for shape in ((2, 9, 8, 20), (3, 3, 20, 3)))

    def stage(x):
        return ops.depthwise_conv2d(x, weight, np.arange(60, dtype=np.int32), input_zp=4)

    assert isinstance(plan_kernels([x], stage, AVX512)[-1].loop_nest, DepthwiseKernel)
    check_against_reference([x], stage, target=AVX512)


@pytest.mark.parametrize("seed", select_quick_cases(range(30), 4))
def test_constant_row_add_uses_one_multiply(seed):
    rng = np.random.default_rng(seed)
    (x, _), add = cases.make_quantized_add_case(rng, real_scales=True)
    x = np.arange(256).astype(x.dtype)[:, None].repeat(x.shape[1], 1)
    row = cases.make_array(rng, (1, x.shape[1]), x.dtype, edges=True)

    def stage(x):
        return add(x, row)

    check_against_reference([x], stage, target=AVX512)
    (kernel,) = plan_kernels([x], stage, AVX512)
    assert get_opcodes(kernel).count(Opcode.MUL) == 1
    assert Opcode.SCALE not in get_opcodes(kernel)


@every_target
@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 1, 1), (5, 2, 1), (3, 1, 4)])
def test_float_depthwise_skips_input_packing(kernel, stride, dilation, target):
    rng = np.random.default_rng(0)
    x, weight = (
        cases.make_array(rng, s, "float32") for s in ((2, 11, 19, 36), (kernel, kernel, 36, 1))
    )
    x[0, 3, -1], x[1, 0, 0] = np.inf, np.nan  # adjacent in memory to where padding is read
    attributes = {"stride": (stride, stride), "dilation": (dilation, dilation), "pad": (4, 1, 2, 3)}

    def stage(x):
        return ops.depthwise_conv2d(x, weight, **attributes)

    assert isinstance(plan_kernels([x], stage, target)[0].loop_nest, UnpackedDepthwiseKernel)
    check_against_reference([x], stage, target=target)


@pytest.mark.whole
@every_target
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_tile_wraps_rows_of_narrow_image(dtype, threads, target, monkeypatch):
    monkeypatch.setattr(dispatch_table, "_MIN_PARALLEL_TABLE_CYCLES", 0)
    rng = np.random.default_rng(0)
    x, weight = (cases.make_array(rng, s, dtype) for s in ((2, 12, 1, 64), (8, 3, 2, 64)))

    def stage(x):
        return ops.conv2d(x, weight, pad=(2, 2, 1, 1), dilation=(2, 1))

    assert plan_kernels([x], stage, target)[0].loop_nest.wraps
    check_against_reference([x], stage, target=target, threads=threads)


@pytest.mark.whole
@every_target
@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32"])
@pytest.mark.parametrize("is_harmless", [True, False])
def test_conv_skips_padding_rows_that_add_zero(is_harmless, dtype, target):
    rng = np.random.default_rng(0)
    x = cases.make_array(rng, (1, 7, 8, 12), dtype)
    weight = cases.make_array(rng, (16, 3, 2, 12), dtype.lstrip("u"))
    attributes = {"pad": (9, 3, 1, 1), "dilation": (3, 1), "stride": (2, 1)}

    def plan_loop_nest(zero):
        return plan_kernels([x], partial(stage, zero=zero), target)[0].loop_nest

    def stage(x, zero):
        return ops.conv2d(x, weight, input_zp=zero, **attributes)

    zero = 0
    if dtype != "float32":
        zero = -get_packing_offset(x.dtype, plan_loop_nest(0).tile.dot.data) if is_harmless else 5
    elif not is_harmless:
        weight[3, 0, 0, 0] = np.inf
    assert plan_loop_nest(zero).skips_padding == is_harmless
    check_against_reference([x], partial(stage, zero=zero), target=target)


def test_winograd_is_not_selected_if_memory_bound():
    def plan_loop_nest(side):
        x, weight = np.ones((1, side, side, 512), np.int8), np.ones((512, 3, 3, 512), np.int8)
        return plan_kernels([x], lambda x: ops.conv2d(x, weight, pad=(1, 1, 1, 1)), AVX512)[
            0
        ].loop_nest

    assert isinstance(plan_loop_nest(7), ConvKernel)
    assert isinstance(plan_loop_nest(28), WinogradKernel)


@pytest.mark.whole
@every_target
@pytest.mark.parametrize(("dtype", "zero"), [("int8", -128), ("uint8", 3)])
@pytest.mark.parametrize("shift", [2, 23, 31])
def test_shift_only_rescale_uses_no_multiply(shift, dtype, zero, target):
    halves = np.arange(-600, 600)[:, None] << (shift - 1)
    x = np.append(halves + np.arange(-1, 2), [-(2**31), 2**31]).clip(-(2**31), 2**31 - 1)

    def stage(x):
        return ops.rescale(x, multiplier=1, shift=shift, dtype=dtype, output_zp=zero)

    assert Opcode.MUL not in get_opcodes(plan_kernels([x.astype(np.int32)], stage, target)[0])
    check_against_reference([x.astype(np.int32)], stage, target=target)


@every_target
@pytest.mark.parametrize("is_constant", [True, False])
def test_table_returns_every_entry(is_constant, target):
    rng = np.random.default_rng(0)
    x, table = rng.permutation(np.arange(700) % 256).astype(np.int8), rng.permutation(256)
    table = table.astype(np.int8)
    check_against_reference(
        [x, table],
        lambda x, runtime_table: ops.table(x, table if is_constant else runtime_table),
        target=target,
    )


@every_target
def test_integer_factor_rescale_saturates_in_32_bits(target):
    factors = np.array([2, 3, 4, 5, 1000, 2**20])
    edges = np.multiply.outer([-1, 0, 1], 2**31 // factors)
    x = np.concatenate([edges + offset for offset in range(-2, 3)]).astype(np.int32)

    def stage(x):
        return ops.rescale(x, multiplier=factors << 10, shift=[10] * 6, dtype="int32")

    (kernel,) = plan_kernels([x], stage, target)
    assert all(node.dtype.itemsize <= 4 for node in kernel.expression.nodes)
    check_against_reference([x], stage, target=target)


@every_target
@pytest.mark.parametrize("shift", [1, 31, 32, 33])
def test_shifted_mul_rounds_in_every_lane(shift, target):
    rng = np.random.default_rng(shift)
    arrays = [cases.make_array(rng, 203, "int32", edges=True) for _ in range(2)]
    check_against_reference(arrays, lambda a, b: ops.mul(a, b, shift=shift), target=target)


@every_target
@pytest.mark.parametrize("outlier", [6e-8, 1 + 2**-11, 1e6])
def test_weights_are_stored_as_float16_only_if_exact(outlier, target):
    rng = np.random.default_rng(0)
    x, weight = (cases.make_array(rng, s, "float32") for s in ((2, 201), (201, 44)))
    weight = weight.astype(np.float16).astype(np.float32)
    weight[-1, -1] = np.float16(outlier) if outlier < 1 else outlier  # the first is subnormal

    def stage(x):
        return ops.matmul(x, weight)

    (kernel,) = plan_kernels([x], stage, target)
    is_narrowed = outlier < 1 and has_float16_conversions(target)
    assert kernel.loop_nest.tile.weight_dtype == ("float16" if is_narrowed else "float32")
    check_against_reference([x], stage, target=target)


@every_target
@pytest.mark.parametrize(("height", "bottom_padding"), [(8, 0), (9, 0), (7, 1)])
def test_conv_reads_an_unpadded_image_in_place(height, bottom_padding, target):
    rng = np.random.default_rng(0)
    x, weight = (cases.make_array(rng, s, "float32") for s in ((2, height, 12, 8), (24, 2, 2, 4)))

    def stage(x):
        return ops.conv2d(x, weight, stride=(2, 2), pad=(0, bottom_padding, 0, 0), groups=2)

    (kernel,) = plan_kernels([x], stage, target)
    assert (kernel.loop_nest.scratch_bytes > 0) == bool(bottom_padding)
    check_against_reference([x], stage, target=target)
