"""Layout changes for vectorization: each is applied where expected, and preserves results."""

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_checks import (
    check_against_reference,
    get_runnable_targets,
    plan_calls,
    plan_kernels,
)
from workbench.backends.cpu.codegen.targets import TARGETS
from workbench.backends.cpu.kernels.elements import ColumnReduceKernel, MapKernel, RowReduceKernel
from workbench.backends.cpu.kernels.matmul import MatMulKernel
from workbench.core import compose, ops

every_target = pytest.mark.parametrize("target", get_runnable_targets(), ids=lambda t: t.name)


def plan_loop_nests(arrays, stage, target):
    return [kernel.loop_nest for kernel in plan_kernels(arrays, stage, target)]


@every_target
@pytest.mark.parametrize(
    ("op", "dtype", "length"),
    [(ops.argmax, "float32", 2), (ops.reduce_max, "int8", 3), (ops.reduce_sum, "int32", 11)],
)
def test_short_rows_are_reduced_as_columns(op, dtype, length, target):
    x = cases.make_array(np.random.default_rng(0), (7, 19, length), dtype, edges=True)

    def stage(x):
        return op(x, axis=2)

    kinds = set(map(type, plan_loop_nests([x], stage, target)))
    assert ColumnReduceKernel in kinds
    assert RowReduceKernel not in kinds
    check_against_reference([x], stage, target=target)


@every_target
@pytest.mark.parametrize(("op", "dtype"), [(ops.reduce_sum, "int32"), (ops.reduce_min, "float32")])
def test_long_narrow_columns_are_reduced_in_two_passes(op, dtype, target):
    x = cases.make_array(np.random.default_rng(0), (2, 960, 3), dtype)
    x[1, 500, 2] = np.nan if dtype == "float32" else 2**31 - 1

    def stage(x):
        return op(x, axis=1)

    first, second = plan_loop_nests([x], stage, target)
    assert first.length * second.length == 960
    check_against_reference([x], stage, target=target)


@every_target
@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "int64"])
def test_small_stride_load_reaches_last_element(dtype, target):
    x = cases.make_array(np.random.default_rng(0), 601, dtype)

    def stage(x):
        return [
            ops.slice(x, start=(0,), size=(600 // stride + 1,), step=(stride,))
            for stride in (2, 3, 4)
        ]

    check_against_reference([x], stage, target=target)


@every_target
def test_single_row_matmul_does_not_pack_transposed_keys(target):
    rng = np.random.default_rng(0)
    arrays = [cases.make_array(rng, shape, "float32") for shape in ((2, 3, 1, 24), (2, 50, 3, 24))]

    def stage(query, keys):
        return ops.matmul(query, ops.transpose(keys, perms=(0, 2, 3, 1)))

    assert list(map(type, plan_loop_nests(arrays, stage, target))) == [RowReduceKernel]
    check_against_reference(arrays, stage, target=target)


@pytest.mark.whole
@every_target
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_padding_only_taps_are_dropped(dtype, target):
    rng = np.random.default_rng(0)
    x, weight = (cases.make_array(rng, shape, dtype) for shape in ((3, 2, 4, 20), (24, 3, 3, 20)))
    attributes = {"dilation": (2, 6), "pad": (2, 2, 6, 6), "input_zp": 9 * (dtype == "int8")}

    def stage(x):
        by_channel = weight[0, ..., None]
        return ops.conv2d(x, weight, **attributes), ops.depthwise_conv2d(
            x, by_channel, **attributes
        )

    dense, depthwise = plan_loop_nests([x], stage, target)
    assert (type(dense), depthwise.kernel) == (MatMulKernel, (1, 1))
    check_against_reference([x], stage, target=target)
    if dtype == "float32":
        weight[0, 0, 0, 0] = np.inf  # times padding, it makes NaN
        assert np.isnan(
            check_against_reference([x], stage, target=target).run([x])[0][..., 0]
        ).all()


@pytest.mark.whole
@every_target
@pytest.mark.parametrize(
    ("op", "shapes", "attributes"),
    [
        (ops.matmul, [(2, 5, 40), (2, 5, 1), (1, 40, 24)], {}),
        (ops.conv2d, [(2, 5, 6, 8), (2, 1, 1, 1), (24, 3, 2, 8)], {"pad": (1, 0, 2, 1)}),
        (ops.depthwise_conv2d, [(2, 5, 6, 8), (2, 1, 1, 1), (3, 3, 8, 2)], {"pad": (1, 1, 1, 1)}),
        (ops.matmul, [(2, 5, 40), (1, 1, 40), (1, 40, 24)], {}),
    ],
)
def test_dynamic_zero_point_uses_byte_dot_product(op, shapes, attributes, target):
    """Unless the zero point varies within one sum, as in the last case."""
    rng = np.random.default_rng(0)
    *arrays, weight = (cases.make_array(rng, shape, "int8", edges=True) for shape in shapes)

    def stage(*inputs):
        centered = ops.sub(*(ops.cast(x, dtype="int16") for x in inputs))
        return op(ops.cast(centered, dtype="float32"), weight.astype(np.float32), **attributes)

    calls = plan_calls(arrays, stage, target=target)
    (product,) = (call for call in calls if hasattr(call.kernel.loop_nest, "tile"))
    source = product.operands[product.kernel.expression.slot_count]
    assert (source.dtype == np.int8) == (shapes[1][-1] == 1)
    check_against_reference(arrays, stage, target=target, tolerance=0)


@every_target
def test_row_broadcast_over_folded_positions_is_copied_once(target):
    rng = np.random.default_rng(0)
    x, row = (
        cases.make_array(rng, (1, 9, 48, 3), "int8"),
        cases.make_array(rng, (1, 1, 1, 3), "int32"),
    )
    weight = cases.make_array(rng, (3, 3, 3, 1), "int8")

    def stage(x, row):
        return ops.add(ops.depthwise_conv2d(x, weight, pad=(1, 1, 1, 1)), row)

    copy, product = plan_loop_nests([x, row], stage, target)
    assert isinstance(copy, MapKernel)
    assert copy.rows * copy.width == product.width > 3
    check_against_reference([x, row], stage, target=target)


@every_target
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_downscale_gathers_rows_first(mode, target):
    x = cases.make_array(np.random.default_rng(0), (2, 41, 31, 3), "int8")

    def stage(x):
        return ops.resize(x, scale=(2, 5, 3, 5), offset=(0, 0), border=(0, 0), mode=mode)

    first = plan_loop_nests([x], stage, target)[0]
    assert first.rows * first.width == 2 * 17 * 31 * 3
    check_against_reference([x], stage, target=target)


@every_target
def test_large_pad_fills_only_edges(target):
    x = cases.make_array(np.random.default_rng(0), (2, 40, 50, 20), "float32")

    def stage(x):
        return ops.pad(x, padding=[(0, 1), (2, 0), (1, 3), (0, 0)], value=7)

    kernels = set(plan_kernels([x], stage, target))  # each band repeats them
    stored = sum(loop_nest.rows * loop_nest.width for loop_nest, _ in kernels)
    assert stored < 1.1 * 3 * 42 * 54 * 20
    check_against_reference([x], stage, target=target)


def test_standardize_stores_no_deviations():
    x = cases.make_array(np.random.default_rng(0), (9, 100), "float32")

    def stage(x):
        return compose.standardize(x, [1], 1e-5)[0]

    calls = plan_calls([x], stage, target=TARGETS["portable"])
    assert [call.operands[0].base.size for call in calls].count(x.nbytes) == 1
    check_against_reference([x], stage)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_padded_channels_are_masked_in_consumer(dtype):
    rng = np.random.default_rng(0)
    x = cases.make_array(rng, (1, 5, 7, 24), dtype, edges=True)
    weight = cases.make_array(rng, (28, 1, 1, 24), dtype)
    stages = [
        lambda x: ops.pad(x, padding=[(0, 0), (0, 0), (0, 0), (0, 4)], value=3),
        lambda x, padded: ops.maximum(ops.cast(ops.conv2d(x, weight), dtype=dtype), padded),
    ]
    assert len(plan_calls([x], *stages, target=TARGETS["portable"])) == 1
    check_against_reference([x], *stages)
    check_against_reference([x], stages[0], tolerance=0)


@pytest.mark.parametrize(
    ("indices", "width"),
    [
        ([4, 5, 6, 7, 0, 1, 2, 3], 4),
        ([2, 3, 4, 5, 8, 9, 10, 11], 2),
        ([1, 2, 3, 4, 8, 9, 10, 11], 1),
    ],
)
def test_scatter_merges_adjacent_rows(indices, width):
    rng = np.random.default_rng(0)
    arrays = [cases.make_array(rng, (1, count, 1), "int32") for count in (12, 8)]

    def stage(values, updates):
        return ops.scatter(values, np.int32([indices]), updates)

    assert plan_loop_nests(arrays, stage, TARGETS["portable"])[-1].width == width
    check_against_reference(arrays, stage)


@pytest.mark.parametrize(
    ("dtype", "length"),
    [("int8", 128), ("uint8", 21), ("uint8", 129), ("uint16", 300), ("int16", 5)],
)
def test_narrow_argmax_takes_first_maximum(dtype, length):
    x = cases.make_array(np.random.default_rng(0), (40, length), dtype, edges=True)
    check_against_reference([x], lambda x: [ops.argmax(x, axis=axis) for axis in (0, 1)])


@pytest.mark.parametrize(
    ("row", "call_count"),
    [([2, 1, *range(70), 68, 67], 3), ([1, 0, *range(70), 69], 3), ([*range(0, 70, 2)] * 2, 1)],
)
def test_gather_of_few_runs_copies_slices(row, call_count):
    x = cases.make_array(np.random.default_rng(0), (64, 70, 1), "int16")

    def stage(x):
        return ops.gather(x, np.int32([row] * 64))

    assert len(plan_calls([x], stage, target=TARGETS["portable"])) == call_count
    check_against_reference([x], stage)
