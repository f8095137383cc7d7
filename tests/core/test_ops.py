"""Core ops beyond TOSA's, and invariants of all ops. tests/formats/tosa covers TOSA's ops."""

import contextlib

import numpy as np
import pytest

from workbench import InputError, InvalidModelError, LimitError, UnpredictableError, WorkbenchError
from workbench.core import ops
from workbench.core.dtypes import resolve_dtype
from workbench.core.graph import Spec, Value
from workbench.core.op_definition import CORE_OPS

NAN, INF = np.nan, np.inf


def make_ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def assert_array_equal(actual, values, dtype):
    np.testing.assert_array_equal(actual, np.array(values, dtype), strict=True)


def test_ops_module_exports_every_core_op():
    assert sorted(CORE_OPS) == ops.__all__


def test_traced_node_has_normalized_attributes_and_defaults():
    x = Value((1, 5, 5, 2), np.dtype("i1"), [])
    y = ops.conv2d(
        x, make_ones(3, 3, 3, 2, dtype="i1"), stride=np.array([2, 2]), input_zp=np.int8(1)
    )
    ops.reduce_sum(y, axis=-1)
    convolution, reduction = x.trace
    assert (y.shape, y.dtype, convolution.macs) == ((1, 2, 2, 3), "i4", 12 * 18)
    assert convolution.inputs[2] is None
    assert repr(sorted(convolution.attributes.values(), key=str)) == str(
        [(0, 0, 0, 0), (1, 1), (2, 2), 0, 1, 1]
    )
    assert reduction.attributes == {"axis": 3}


def test_cast_saturates_floats_and_wraps_integers():
    x = np.array([2.5, -3.5, 1e30, -INF, NAN], "f4")
    assert_array_equal(ops.cast(x, dtype="i8"), [2, -4, 2**63 - 1, -(2**63), 0], "i8")
    assert_array_equal(ops.cast(x, dtype="u8"), [2, 0, 2**64 - 1, 0, 0], "u8")
    assert_array_equal(ops.cast(np.array([-1, 256]), dtype="u1"), [255, 0], "u1")
    assert_array_equal(ops.bitcast(np.float32(1), dtype="i4"), 0x3F800000, "i4")


def test_quantize_and_dequantize_apply_scale_and_zero_point():
    x, scale = np.array([1, 3, -1, 999, NAN], "f4"), {"scale": 2, "zero_point": 10}
    assert_array_equal(ops.quantize(x, **scale, dtype="u1"), [10, 12, 10, 255, 10], "u1")
    assert_array_equal(
        ops.quantize(x, **scale, dtype="u1", rounding="half_away"), [11, 12, 9, 255, 10], "u1"
    )
    per_row = ops.dequantize(make_ones(2, 2, dtype="u1"), scale=[1, 0.5], zero_point=[0, 255])
    assert_array_equal(per_row, [[1, 1], [-127, -127]], "f4")


def test_integer_ops_handle_overflow_and_invalid_operands():
    a, b = np.array([-128, -7, 7], "i1"), np.array([-1, 2, -2], "i1")
    assert_array_equal(ops.intdiv(a, b), [-128, -3, -3], "i1")
    assert_array_equal(ops.fmod(a, b), [0, -1, 1], "i1")
    assert_array_equal(ops.add(a, -1), [127, -8, 6], "i1")
    assert_array_equal(ops.logical_left_shift(a, 8), [0, 0, 0], "i1")
    assert_array_equal(ops.logical_right_shift(a, -1), [0, 0, 0], "i1")
    assert_array_equal(ops.arithmetic_right_shift(a, 100), [-1, -1, 0], "i1")
    for op, operand in ((ops.intdiv, 0), (ops.fmod, 0), (ops.pow, -1)):
        with pytest.raises(UnpredictableError):
            op(a, operand)


def test_integer_avg_pool_supports_both_roundings():
    x = np.array([-1, 0, 1, 2], "i1").reshape(1, 1, 4, 1)
    assert_array_equal(
        ops.avg_pool2d(x, kernel=(1, 2), rounding="half_away").ravel(), [-1, 1, 2], "i1"
    )
    assert_array_equal(
        ops.avg_pool2d(x, kernel=(1, 3), pad=(0, 0, 0, 2)).ravel(), [0, 1, 2, 2], "i1"
    )


def test_argsort_is_stable_in_both_directions():
    x = np.array([2, NAN, 1, 2], "f4")
    assert_array_equal(ops.argsort(x, axis=0), [2, 0, 3, 1], "i4")
    assert_array_equal(ops.argsort(x, axis=0, descending=True), [1, 0, 3, 2], "i4")


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("count", [None, 0, 1, 37, 300])
def test_partial_argsort_matches_stable_sort_prefix(dtype, count):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 256, 40 * np.dtype(dtype).itemsize, "u1").view(dtype)
    if dtype == "?":
        values = np.array([False, True])
    elif dtype[0] == "f":
        values = np.append(values, np.array([0, -0.0, INF, -INF, NAN, -NAN], dtype))
    else:
        values = np.append(values, np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype))
    x = rng.choice(values, (2, 300, 3))
    ascending = x.argsort(1, kind="stable")
    descending = 299 - x[:, ::-1].argsort(1, kind="stable")[:, ::-1]
    assert_array_equal(ops.argsort(x, axis=1, count=count), ascending[:, :count], "i4")
    assert_array_equal(
        ops.argsort(x, axis=1, descending=True, count=count), descending[:, :count], "i4"
    )


def test_sigmoid_preserves_subnormal_results():
    np.testing.assert_allclose(ops.sigmoid(np.array([-95, INF], "f4")), [np.exp(-95.0), 1], 1e-3)


def test_random_uniform_depends_on_seed_and_counter():
    def draw_samples(counter, seed):
        return ops.random_uniform(np.int64(counter), shape=(999,), seed=seed)

    assert np.array_equal(draw_samples(0, -1), draw_samples(0, -1))
    assert len({draw_samples(*pair).tobytes() for pair in [(0, 1), (1, 0), (1, 1)]}) == 3
    assert 0 <= draw_samples(0, 0).min() < 0.01 < 0.99 < draw_samples(0, 0).max() < 1


def test_custom_call_checks_declared_results():
    results = [Spec((2,), np.dtype("f4"))]
    assert_array_equal(
        ops.custom_call(make_ones(2), function=np.negative, results=results)[0], [-1, -1], "f4"
    )
    with pytest.raises(InputError, match="returned float32 3"):
        ops.custom_call(make_ones(3), function=np.negative, results=results)


IMAGE, KERNEL, INTS = make_ones(1, 4, 4, 2), make_ones(2, 3, 3, 2), make_ones(2, dtype="i4")
INVALID_CALLS = [
    (ops.conv2d, [IMAGE, KERNEL], {"stride": (0, 1)}, "stride"),
    (ops.conv2d, [IMAGE, KERNEL], {"stride": (1,)}, "2 integers"),
    (ops.conv2d, [IMAGE, KERNEL], {"pad": (-1, 0, 0, 0)}, "pad"),
    (ops.conv2d, [IMAGE, KERNEL], {"dilation": (9, 1)}, "larger than"),
    (ops.conv2d, [IMAGE, KERNEL], {"groups": 2}, "channels"),
    (ops.conv2d, [IMAGE, KERNEL], {"input_zp": 1}, "zero point"),
    (ops.conv2d, [IMAGE, KERNEL, make_ones(3)], {}, "bias"),
    (ops.conv2d, [IMAGE, KERNEL, INTS], {}, "bias"),
    (ops.conv2d, [IMAGE, None], {}, "missing"),
    (ops.max_pool2d, [IMAGE], {"kernel": (2, 2), "pad": (2, 0, 0, 0)}, "smaller than"),
    (ops.matmul, [make_ones(2, 3), make_ones(2, 3)], {}, "inner"),
    (ops.add, [make_ones(2), make_ones(3)], {}, "broadcast"),
    (ops.add, [make_ones(2), make_ones(1, 2)], {}, "ranks differ"),
    (ops.add, [make_ones(2), INTS], {}, "mix"),
    (ops.add, [INTS, 0.5], {}, "not a value"),
    (ops.clamp, [IMAGE], {"min_val": NAN, "max_val": 1}, "not a range"),
    (ops.rescale, [INTS], {"multiplier": 1, "shift": 63, "dtype": "i1"}, "shift"),
    (ops.rescale, [INTS], {"multiplier": [1, 2, 3], "shift": 3, "dtype": "i1"}, "3 values"),
    (ops.quantize, [IMAGE], {"scale": 0, "dtype": "i1"}, "zero"),
    (ops.dequantize, [INTS], {"scale": NAN}, "not finite"),
    (ops.reshape, [INTS], {"shape": (-1, -2)}, "at least 0"),
    (ops.slice, [INTS], {"start": (0,), "size": (2,), "step": (-1,)}, "outside"),
    (ops.transpose, [make_ones(2, 2)], {"perms": (0, 0)}, "permutation"),
    (ops.reverse, [INTS], {"axis": -2}, "axis"),
]


@pytest.mark.parametrize(("op", "operands", "attributes", "message_pattern"), INVALID_CALLS)
def test_invalid_call_error_names_op_and_cause(op, operands, attributes, message_pattern):
    with pytest.raises(InvalidModelError, match=f"^{op.name}: .*{message_pattern}"):
        op(*operands, **attributes)


def test_unknown_attribute_error_names_attribute():
    with pytest.raises(InputError, match="strides"):
        ops.conv2d(IMAGE, KERNEL, strides=(1, 1))


def test_size_limit_is_checked_before_allocation():
    with pytest.raises(LimitError):
        ops.tile(INTS, multiples=(2**40,))
    with pytest.raises(LimitError):
        ops.conv2d(IMAGE, KERNEL, pad=(2**20,) * 4, stride=(2**20,) * 2)


ATTRIBUTE_LENGTHS = {"kernel": 2, "offset": 2, "border": 2, "out_pad": 4}
ENUM_CHOICES = {"mode": ["nearest", "bilinear"], "nan_mode": ["propagate", "ignore"]}
DTYPES = ["?", "i1", "u1", "i2", "i4", "i8", "u8", "f2", "bfloat16", "f4", "f8", "float8_e4m3fn"]
RANKS = {
    "conv3d": [5, 5, 1],
    "matmul": [3, 3],
    "gather": [3, 2],
    "scatter": [3, 2, 3],
    "fft2d": [3, 3],
    "rfft2d": [3],
}


def generate_arguments(op, rng):
    """Return random, often valid, operands and attributes, including empty tensors and scalars."""

    def draw_sizes(count, low=0):
        return [int(rng.choice([1, 1, 2, 2, 2, 3, low])) for _ in range(count)]

    dtype, rank = resolve_dtype(rng.choice(DTYPES)), rng.integers(4)
    spatial = "2d" in op.name or op.name == "resize"
    ranks = RANKS.get(op.name, [4, 4, 1] if spatial else [rank] * 3)
    operands, attributes = [], {}
    for name, parameter in op.signature.parameters.items():
        if parameter.default is not parameter.empty and rng.random() < 0.5:
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            shape = [256] if name == "table" else draw_sizes(ranks[len(operands)])
            if (op, name) == (ops.scatter, "input"):
                shape[:2] = operands[1].shape
            operand_dtype = {"indices": "i4", "condition": "?"}.get(name, dtype)
            operands.append(rng.integers(0, 3, shape).astype(operand_dtype))
        elif name in ("shape", "start", "size", "step", "multiples", "perms"):
            attributes[name] = rng.permutation(rank) if name == "perms" else draw_sizes(rank, -1)
        elif name in ATTRIBUTE_LENGTHS or (name, spatial) == ("scale", True):
            attributes[name] = draw_sizes(ATTRIBUTE_LENGTHS.get(name, 4), -1)
        elif isinstance(parameter.default, tuple):
            attributes[name] = draw_sizes(len(parameter.default))
        elif name == "padding":
            attributes[name] = [draw_sizes(2) for _ in range(rank)]
        elif name != "rounding":
            attributes[name] = rng.choice({**ENUM_CHOICES, "dtype": DTYPES}.get(name, [0, 1, 2]))
    return operands, attributes


@pytest.mark.whole
@pytest.mark.parametrize("name", sorted(CORE_OPS.keys() - {"custom_call"}))
def test_kernel_results_match_inferred_specs(name):
    op, rng, accepted_count = CORE_OPS[name], np.random.default_rng(0), 0
    for _ in range(3000):
        operands, attributes = generate_arguments(op, rng)
        with contextlib.suppress(WorkbenchError):
            trace = []
            op(*(Value(x.shape, x.dtype, trace) for x in operands), **attributes)
            for operand in operands:
                operand.flags.writeable = False
            results = op(*operands, **attributes)
            results = results if isinstance(results, list) else [results]
            actual, inferred = (
                [(x.shape, x.dtype) for x in xs] for xs in (results, trace[0].outputs)
            )
            assert actual == inferred
            accepted_count += 1
        if accepted_count == 40:
            break
    assert accepted_count >= 10
