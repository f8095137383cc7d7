"""Every core op gives the same result on onnxruntime as its NumPy kernel."""

import ml_dtypes
import numpy as np
import pytest

from workbench.backends.onnxruntime import BACKEND
from workbench.core import ops
from workbench.core.graph import CoreGraph, Group, Value
from workbench.core.op_definition import CORE_OPS
from workbench.errors import UnpredictableError, UnsupportedError
from workbench.formats.onnx.exporter.emitter import EMIT_FUNCTIONS
from workbench.graph import Op

FLOATS = ["f4", "f2", "f8", ml_dtypes.bfloat16]
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]
NUMBERS = FLOATS + INTEGERS
ALL_DTYPES = [*NUMBERS, "?", ml_dtypes.float8_e4m3fn]
RNG = np.random.default_rng(0)


def generate_array(dtype, *shape, special_values=False):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = RNG.normal(0, 3, shape)
    if special_values:
        special = RNG.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 2.5, 1e30], shape)
        values = np.where(RNG.random(shape) < 0.4, special, values)
    with np.errstate(all="ignore"):
        return values > 0 if dtype.kind == "b" else values.astype(dtype)


def generate_cases():
    for dtype in FLOATS:
        a, b = (
            generate_array(dtype, 4, 9, special_values=True),
            generate_array(dtype, 1, 9, special_values=True),
        )
        for name in "ceil floor round exp log sqrt rsqrt reciprocal sigmoid tanh erf".split():  # noqa: SIM905
            yield name, [a], {}
        for name in ("cos", "sin"):
            yield name, [generate_array(dtype, 9)], {}
        for name in ("div", "pow", "atan2", "fmod"):
            yield name, [a, b], {}
        for nan_mode in ("propagate", "ignore"):
            mode = {"nan_mode": nan_mode}
            yield from (("maximum", [a, b], mode), ("minimum", [a, b], mode))
            yield "clamp", [a], {"min_val": -1, "max_val": 2, **mode}
            for name in ("reduce_max", "reduce_min", "argmax"):
                yield name, [generate_array(dtype, 30, 2, special_values=True)], {"axis": 1, **mode}
            window = {"kernel": (2, 2), "pad": (1, 0, 0, 1), **mode}
            yield "max_pool2d", [generate_array(dtype, 1, 5, 6, 4, special_values=True)], window
        for target in ("i1", "u2", "i4", "i8", "u8", "f2", "f8", "?"):
            yield "cast", [a], {"dtype": target}
    for dtype in INTEGERS:
        a, b = generate_array(dtype, 4, 9), generate_array(dtype, 1, 9)
        b[0, 0], a[0, 0] = np.array(-1).astype(dtype), np.iinfo(dtype).min
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "intdiv", "fmod"):
            yield name, [a, b | 1], {}
        yield "bitwise_not", [a], {}
        yield "pow", [a, b & 7], {}
        for name in ("logical_left_shift", "logical_right_shift", "arithmetic_right_shift"):
            yield name, [a, b % 70], {}
        yield "arithmetic_right_shift", [a, b & 7], {"round": True}
        yield from (("cast", [a], {"dtype": target}) for target in ("i1", "u2", "f4", "?"))
        yield from (("maximum", [a, b], {}), ("minimum", [a, b], {}))
        yield "clamp", [a], {"min_val": 3, "max_val": 100}
        yield from ((name, [a], {"axis": 1}) for name in ("reduce_max", "reduce_min", "argmax"))
    for dtype in NUMBERS:
        a, b = generate_array(dtype, 4, 5), generate_array(dtype, 1, 5)
        for name in ("add", "sub", "mul", "equal", "greater", "greater_equal"):
            yield name, [a, b], {}
        yield from (("abs", [a], {}), ("negate", [a], {}))
        yield from ((name, [a], {"axis": 1}) for name in ("reduce_sum", "reduce_product", "cumsum"))
        yield "reduce_sum", [a[:0]], {"axis": 0}
        for descending in (False, True):
            order = {"axis": 1, "descending": descending}
            yield "argsort", [generate_array(dtype, 3, 40, special_values=True)], order
            yield (
                "argsort",
                [generate_array(dtype, 3, 40, special_values=True)],
                {**order, "count": 7},
            )
    for dtype in ALL_DTYPES:
        a = generate_array(dtype, 2, 4, 3)
        indices = RNG.integers(0, 4, (2, 5), np.int32)
        yield "select", [generate_array("?", 2, 1, 3), a, a[::-1]], {}
        yield "concat", [a, a[:, :0], a[:, :2]], {"axis": 1}
        yield "pad", [a], {"padding": [(0, 1), (2, 0), (1, 1)], "value": 1}
        yield "reshape", [a], {"shape": (6, 4)}
        yield "reverse", [a], {"axis": 1}
        yield "slice", [a], {"start": (1, 3, 0), "size": (1, 2, 2), "step": (1, -3, 2)}
        yield "tile", [a], {"multiples": (1, 2, 3)}
        yield "transpose", [a], {"perms": (2, 0, 1)}
        yield from (("gather", [a, indices], {}), ("gather", [a[:1], indices[:1]], {}))
        yield "scatter", [a, indices, generate_array(dtype, 2, 5, 3)], {}
    flags = generate_array("?", 5, 2)
    yield from (
        (name, [flags, flags[:1]], {}) for name in ("logical_and", "logical_or", "logical_xor")
    )
    yield from ((name, [flags], {"axis": 1}) for name in ("reduce_all", "reduce_any"))
    yield "logical_not", [flags], {}
    yield "clz", [generate_array("i4", 32) >> np.arange(32, dtype="i4")], {}
    yield "mul", [generate_array("i4", 9), generate_array("i4", 9)], {"shift": 33}
    yield "bitcast", [generate_array("f4", 9)], {"dtype": "i4"}
    yield "bitcast", [generate_array("u2", 9)], {"dtype": "i2"}
    yield from (
        ("table", [generate_array(t, 50), generate_array("i1", 256)], {}) for t in ("i1", "u1")
    )
    yield "table", [generate_array("i2", 50), generate_array("i2", 513)], {}
    yield "fft2d", [generate_array("f4", 2, 4, 8), generate_array("f4", 2, 4, 8)], {"inverse": True}
    yield "fft2d", [generate_array("f4", 2, 3, 1), generate_array("f4", 2, 3, 1)], {}
    yield "rfft2d", [generate_array("f4", 2, 4, 8)], {}
    yield from generate_quantization_cases()
    yield from generate_window_cases()


def generate_quantization_cases():
    for rounding in ("single", "double", "half_even"):
        scales = {
            "multiplier": generate_array("u2", 5).astype("i8") << 15,
            "shift": [20, 31, 32, 38, 40],
        }
        zero_points = {"input_zp": 3, "output_zp": -5, "rounding": rounding}
        yield "rescale", [generate_array("i2", 200, 5)], {"dtype": "i2", **scales, **zero_points}
        yield (
            "rescale",
            [generate_array("i1", 50)],
            {"dtype": "i1", "multiplier": 1, "shift": 1, **zero_points},
        )
    for dtype in ("i1", "u1", "i2", "i4"):
        for scaling in (
            {"scale": 0.5},
            {"scale": [0.1, 0.5, 2], "zero_point": [1, 2, 3], "axis": 1},
        ):
            yield "dequantize", [generate_array(dtype, 2, 3, 4)], scaling
            # Narrower types go through QuantizeLinear, which knows only one rounding.
            for rounding in ("half_even", "half_away") if dtype == "i4" else ("half_even",):
                halves = np.round(generate_array("f4", 2, 3, 9) * 40) / 4
                yield "quantize", [halves], {"dtype": dtype, "rounding": rounding, **scaling}


def generate_window_cases():
    window = {"pad": (1, 0, 2, 1), "stride": (2, 1)}
    for x, w, total in [(t, t, t) for t in ("f4", "f2", "f8")] + [
        ("i1", "i1", "i4"),
        ("u1", "i1", "i4"),
        ("i2", "i1", "i8"),
    ]:
        zp = {"input_zp": 7, "weight_zp": -2} if total[0] == "i" else {}
        image, bias = generate_array(x, 2, 7, 6, 4), (generate_array(total, 8) // 4)
        dilated = {**window, "dilation": (1, 2), **zp}
        yield "conv2d", [image, generate_array(w, 8, 3, 2, 4), bias], dilated
        yield "conv2d", [image, generate_array(w, 8, 3, 2, 2), bias[:1]], {**dilated, "groups": 2}
        yield "conv2d", [image[:, :1, :1], generate_array(w, 8, 1, 1, 4), bias], zp
        yield (
            "conv3d",
            [image[None], generate_array(w, 8, 2, 3, 2, 4)],
            {"pad": (1, 0, 0, 1, 2, 0), **zp},
        )
        yield "depthwise_conv2d", [image, generate_array(w, 3, 2, 4, 2), bias], dilated
        for out_pad in ((-1, 0, -2, -1), (1, -3, 0, 2)):
            attributes = {"out_pad": out_pad, "stride": (2, 3), **zp}
            yield "transpose_conv2d", [image, generate_array(w, 8, 3, 2, 4), bias], attributes
        yield (
            "matmul",
            [image, generate_array(w, 1, 7, 4, 3)],
            {"a_zp": 7, "b_zp": -2} if zp else {},
        )
        yield "max_pool2d", [image], {"kernel": (2, 3), **window}
        for rounding in ("reciprocal", "half_away"):
            pooling = {"kernel": (2, 3), "rounding": rounding, **window}
            yield (
                "avg_pool2d",
                [image],
                {**pooling, **({"input_zp": 7, "output_zp": 1} if zp else {})},
            )
        for mode in ("nearest", "bilinear"):
            sampling = {"scale": (4, 2, 3, 2), "offset": (-1, 0), "border": (1, 1), "mode": mode}
            yield "resize", [image], sampling


CASES = list(generate_cases())


def make_graph(*calls):
    """Return a graph with one group for each (op, arrays, attributes), and its inputs."""
    inputs, arrays, groups = [], [], []
    for index, (op, operands, attributes) in enumerate(calls):
        trace = []
        values = [Value(array.shape, array.dtype, trace) for array in operands]
        op(*values, **attributes)
        inputs, arrays = inputs + values, arrays + [np.array(a, order="C") for a in operands]
        groups.append(Group(Op(index, op.name, [], []), (), trace, {}, list(trace[0].outputs)))
    return CoreGraph(inputs, [v for group in groups for v in group.outputs], groups), arrays


def make_runner(graph):
    return BACKEND.compile(graph).bind(np.empty(0, np.uint8))


@pytest.mark.parametrize("name", sorted({name for name, _, _ in CASES}))
def test_core_op_matches_numpy_kernel(name):
    op = CORE_OPS[name]
    for _, arrays, attributes in (case for case in CASES if case[0] == name):
        graph, inputs = make_graph((op, arrays, attributes))
        expected = op(*arrays, **attributes)
        expected = expected if isinstance(expected, list) else [expected]
        message = f"{[array.dtype.name for array in arrays]} {attributes}"
        for actual, expected_array in zip(make_runner(graph).run(inputs), expected, strict=True):
            assert (actual.shape, actual.dtype) == (expected_array.shape, expected_array.dtype), (
                message
            )
            if expected_array.dtype.kind in "iub":
                np.testing.assert_array_equal(actual, expected_array, message)
            else:
                rtol = max(float(ml_dtypes.finfo(expected_array.dtype).eps), 2e-5)
                pair = (array.astype(np.float64) for array in (actual, expected_array))
                np.testing.assert_allclose(*pair, rtol=rtol, atol=2e-5, err_msg=message)


def test_exporter_and_cases_cover_every_expressible_core_op():
    assert CORE_OPS.keys() - EMIT_FUNCTIONS.keys() == {"custom_call", "random_uniform"}
    assert {name for name, _, _ in CASES} == EMIT_FUNCTIONS.keys()


def test_compile_names_every_unsupported_op():
    x = np.zeros(1, np.int32)
    graph, _ = make_graph(
        (ops.custom_call, [x], {"function": abs, "results": [((1,), x.dtype)]}),
        (ops.abs, [x], {}),
        (ops.random_uniform, [x], {"shape": (2,), "seed": 0}),
    )
    with pytest.raises(UnsupportedError, match=r"(?s)2 ops.*op 0 custom_call.*op 2 random_uniform"):
        BACKEND.compile(graph)


@pytest.mark.parametrize(
    ("name", "second"), [("gather", -1), ("gather", 3), ("intdiv", 0), ("fmod", 0), ("pow", -1)]
)
def test_undefined_result_raises_without_logging(name, second, capfd):
    first = np.ones((1, 3, 1) if name == "gather" else (1, 1), np.int32)
    graph, inputs = make_graph((CORE_OPS[name], [first, np.array([[second]], np.int32)], {}))
    with pytest.raises(UnpredictableError):
        make_runner(graph).run(inputs)
    assert capfd.readouterr() == ("", "")


def test_runner_steps_and_times_each_group():
    x = generate_array("f4", 300, 300)
    graph, inputs = make_graph((ops.matmul, [x, x], {}), (ops.negate, [x], {}))
    runner = make_runner(graph)
    captured = [array for step in runner.steps(inputs) for array in step.values()]
    for actual, expected_array in zip(captured, runner.run(inputs), strict=True):
        np.testing.assert_array_equal(actual, expected_array)
    timings = runner.time(inputs)
    assert timings.groups == [(group,) for group in graph.groups]
    assert [seconds > 0 for seconds in timings.seconds] == [True] * len(timings.groups)
