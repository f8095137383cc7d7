# ruff: noqa: E501 - one model to a line
"""Compares with onnxruntime what node tests omit: constant weights, old opsets and layouts."""

import numpy as np
import pytest

import workbench as wb
from tests.support.onnx_models import (
    assert_outputs_match_onnxruntime,
    generate_integers,
    generate_normal,
    list_core_ops,
    make_network,
)
from workbench.errors import InvalidModelError, LimitError, UnpredictableError, UnsupportedError
from workbench.runtime.interpreter import Interpreter


def as_int64(*values):
    return np.array(values, np.int64)


def as_float32(*values):
    return np.array(values, np.float32)


def make_case(x, body, opset=21, outputs="y", **weights):
    results = ", ".join(outputs.split())
    return pytest.param(
        f"g (float{list(x)} x) => ({results}) {{ {body} }}", opset, weights, id=body[:70]
    )


BATCH_NORM = {
    "s": generate_normal(6),
    "o": generate_normal(6, seed=1),
    "m": generate_normal(6, seed=2),
    "v": generate_normal(6) ** 2,
}
CASES = [
    make_case((2, 4, 9), "y = Conv <strides=[2], pads=[2,1], dilations=[2]> (x, w, b)", w=generate_normal(6, 4, 3), b=generate_normal(6)),
    make_case((1, 4, 7, 8), 'y = Conv <group=2, auto_pad="SAME_LOWER", strides=[2,3]> (x, w)', w=generate_normal(6, 2, 2, 3)),
    make_case((1, 3, 7, 8), "y = Conv <group=3> (x, w, b)", w=generate_normal(6, 1, 2, 3), b=generate_normal(6)),
    make_case((1, 2, 4, 5, 6), "y = Conv <pads=[1,0,1,0,1,2]> (x, w)", w=generate_normal(3, 2, 2, 3, 2)),
    make_case((2, 4, 5, 4, 6), "y = Conv <group=4, pads=[2,0,1,1,1,2], strides=[2,1,2]> (x, w, b)", w=generate_normal(4, 1, 3, 3, 2), b=generate_normal(4)),
    make_case((1, 4, 6, 4, 5), "y = Conv <group=2, dilations=[2,1,1]> (x, w)", w=generate_normal(6, 2, 2, 3, 2)),
    make_case((1, 4, 5), "y = ConvTranspose <strides=[3], pads=[1,2]> (x, w, b)", w=generate_normal(4, 6, 4), b=generate_normal(6)),
    make_case((1, 4, 3, 4), "y = ConvTranspose <group=4, strides=[2,2], pads=[3,0,1,1]> (x, w)", w=generate_normal(4, 1, 3, 4)),
    make_case((1, 4, 3, 4), "y = ConvTranspose <group=2, strides=[2,3], dilations=[2,1], output_padding=[1,2]> (x, w)", w=generate_normal(4, 3, 2, 2)),
    make_case((1, 2, 3, 4), 'y = ConvTranspose <strides=[2,2], auto_pad="SAME_LOWER"> (x, w)', w=generate_normal(2, 3, 3, 3)),
    make_case((1, 2, 3, 4), "y = ConvTranspose <strides=[2,2], output_shape=[6,7]> (x, w)", w=generate_normal(2, 3, 3, 3)),
    make_case((2, 3, 4), "y = MatMul (x, w)", w=generate_normal(4)),
    make_case((4,), "y = MatMul (x, w)", w=generate_normal(4, 5)),
    make_case((3, 4), "y = MatMul (w, x)", w=generate_normal(2, 5, 3)),
    make_case((4, 3), "y = Gemm <transA=1, transB=1> (x, w, b)", w=generate_normal(5, 4), b=generate_normal(3, 1)),
    make_case((1, 2, 8, 9), "y = AveragePool <kernel_shape=[3,3], strides=[2,3], pads=[1,1,1,0], ceil_mode=1, count_include_pad=1> (x)"),
    make_case((1, 2, 8, 9), "y = AveragePool <kernel_shape=[3,2], strides=[2,2], ceil_mode=1> (x)"),
    make_case((2, 3, 6, 7), "y, i = MaxPool <kernel_shape=[2,3], pads=[1,1,0,2], dilations=[2,1]> (x)", outputs="y i"),
    make_case((2, 3, 4), "y = Softmax (x)", 11),
    make_case((2, 3, 4), "y = LogSoftmax <axis=1> (x)", 11),
    make_case((2, 3, 4), "y = Clip <min=-0.5, max=0.25> (x)", 9),
    make_case((2, 3, 4), "y = Pad <pads=[0,1,-1,1,0,2], value=1.5> (x)", 9),
    make_case((2, 3, 4), 'y = Pad <mode="reflect"> (x, p)', p=as_int64(0, 1, -1, 1, 0, 2)),
    make_case((2, 3, 4), "y = Slice <starts=[1,-3], ends=[9,-1], axes=[0,2]> (x)", 9),
    make_case((2, 3, 4), "y = Slice (x, a, b, c, d)", a=as_int64(-9), b=as_int64(-99), c=as_int64(2), d=as_int64(-1)),
    make_case((2, 3, 4), "a, y = Split <axis=2, split=[1,3]> (x)", 11),
    make_case((2, 1, 4), "a = Squeeze <axes=[1]> (x) y = Unsqueeze <axes=[-1,0]> (a)", 11),
    make_case((2, 3, 4), "y = ReduceSum <axes=[0,2], keepdims=0> (x)", 11),
    make_case((2, 3, 4), "y, i = TopK <k=2> (x)", 9, "y i"),
    make_case((1, 2, 3, 4), 'y = Upsample <mode="linear"> (x, s)', 9, s=as_float32(1, 1, 2, 1.5)),
    make_case((1, 2, 7, 9), "y = Resize (x, s)", 10, s=as_float32(1, 1, 0.6, 1.7)),
    make_case((1, 2, 7, 9), 'y = Resize <mode="linear", coordinate_transformation_mode="pytorch_half_pixel"> (x, r, r, n)', 11, r=as_float32(), n=as_int64(1, 2, 1, 20)),
    make_case((1, 2, 7, 9), 'y = Resize <nearest_mode="floor", coordinate_transformation_mode="asymmetric"> (x, "", "", n)', n=as_int64(1, 2, 21, 27)),
    make_case((2, 6, 3), "y = GroupNormalization <num_groups=2> (x, s, b)", 21, s=generate_normal(6), b=generate_normal(6, seed=1)),
    make_case((2, 3, 4), 'y = Einsum <equation="b i j, k j, ...k -> i ... b"> (x, w, v)', w=generate_normal(5, 4), v=generate_normal(6, 5)),
    make_case((2, 3), "y = com.microsoft.Gelu (x)"),
    # Fused chains
    make_case((1, 4, 5, 5), "a = Conv (x, w) b = BatchNormalization (a, s, o, m, v) c = Mul (k, b) d = Add (c, k) y = Relu (d)", w=generate_normal(6, 4, 3, 3), k=generate_normal(6, 1, 1), **BATCH_NORM),
    make_case((1, 4, 8, 8), "a = Conv (x, w) b = Mul (a, k) y = LeakyRelu (b)", w=generate_normal(6, 4, 3, 3), k=generate_normal(6)),
    make_case((1, 4, 5, 5), "a = ConvTranspose (x, w, o) y = BatchNormalization (a, s, o, m, v)", w=generate_normal(4, 6, 2, 2), **BATCH_NORM),
    make_case((3, 4), "a = Gemm <transB=1> (x, w, o) b = BatchNormalization (a, s, o, m, v) y = Tanh (b)", w=generate_normal(6, 4), **BATCH_NORM),
    make_case((2, 6, 4), "a = MatMul (x, w) y = BatchNormalization (a, s, o, m, v)", w=generate_normal(4, 6), **BATCH_NORM),
    make_case((6, 4), "a = MatMul (x, w) y = BatchNormalization (a, s, o, m, v)", w=generate_normal(2, 4, 6), **BATCH_NORM),
    make_case((6, 4), "a = MatMul (x, w) y = Add (a, b)", w=generate_normal(4, 6), b=generate_normal(6, 1)),
    make_case((6, 4), "a = MatMul (x, w) y = Add (a, b)", w=generate_normal(4, 6), b=generate_normal(1, 1, 6)),
    make_case((6, 4), "a = MatMul (x, w) b = Add (a, k) y = Clip (b, lo)", w=generate_normal(4, 6), k=np.float32(2), lo=np.float32(1)),
    make_case((3, 3), "a = ReduceMax <axes=[0]> (x) d = Sub (x, a) e = Exp (d) s = ReduceSum <axes=[1]> (e) l = Log (s) y = Sub (d, l)", 11),
    # Recurrent ops
    make_case((5, 3, 4), 'y, h, c = LSTM <hidden_size=2, direction="bidirectional", clip=0.9> (x, w, r, b, n, h0, h0, p)', outputs="y h c", w=generate_normal(2, 8, 4), r=generate_normal(2, 8, 2), b=generate_normal(2, 16), n=np.int32([5, 2, 3]), h0=generate_normal(2, 3, 2), p=generate_normal(2, 6)),
    make_case((5, 3, 4), '"", y = LSTM <hidden_size=2, input_forget=1> (x, w, r)', w=generate_normal(1, 8, 4), r=generate_normal(1, 8, 2)),
    make_case((5, 3, 4), 'y, h = GRU <hidden_size=2, direction="reverse", linear_before_reset=1> (x, w, r, b, n)', outputs="y h", w=generate_normal(1, 6, 4), r=generate_normal(1, 6, 2), b=generate_normal(1, 12), n=np.int32([1, 5, 0])),
    make_case((4, 2, 3), 'y = GRU <hidden_size=2, activations=["HardSigmoid","LeakyRelu"], activation_alpha=[0.3,0.2], activation_beta=[0.4]> (x, w, r)', w=generate_normal(1, 6, 3), r=generate_normal(1, 6, 2)),
    make_case((4, 2, 3), 'y = RNN <hidden_size=2, direction="bidirectional", activations=["Relu","Tanh"]> (x, w, r)', w=generate_normal(2, 2, 3), r=generate_normal(2, 2, 2)),
]  # fmt: skip


@pytest.mark.parametrize("backend", ["reference", pytest.param("cpu", marks=pytest.mark.whole)])
@pytest.mark.parametrize(("text", "opset", "weights"), CASES)
def test_lowering_matches_onnxruntime(text, opset, weights, backend):
    assert_outputs_match_onnxruntime(make_network(text, opset, **weights), backend=backend)


# Each reads `t`, which is 2×4×4×6 and has a pending transpose.
TRANSPOSE_CONSUMERS = [
    "y = Add (t, row)",
    "y = Mul (t, plain)",
    "y = Concat <axis=2> (plain, t)",
    "a, y = Split <axis=1, num_outputs=2> (t)",
    "y = ReduceMean <keepdims=0> (t, axes)",
    "y = ArgMin <axis=1, keepdims=0, select_last_index=1> (t)",
    "y = Softmax <axis=1> (t)",
    "y = LRN <size=3> (t)",
    "y = Slice (t, axes, pads2, axes)",
    'y = Pad (t, pads, "", axes)',
    "y = Flatten <axis=2> (t)",
    "y = Reshape (t, shape)",
    "y = Unsqueeze (t, axes)",
    'y = Resize <mode="linear"> (t, "", scales)',
    "y = InstanceNormalization (t, four, four)",
    'y = DepthToSpace <blocksize=2, mode="CRD"> (t)',
    "y = Gather <axis=1> (t, axes)",
]


@pytest.mark.parametrize("body", TRANSPOSE_CONSUMERS)
@pytest.mark.parametrize("perm", [[0, 3, 1, 2], [2, 0, 3, 1]])
def test_lowering_accepts_transposed_input(body, perm):
    shape = np.array([2, 4, 4, 6])[np.argsort(perm)].tolist()
    network = make_network(
        f"g (float{shape} x, float[2,4,4,6] plain) => (y) {{ t = Transpose <perm={perm}> (x) {body} }}",
        row=generate_normal(6),
        four=generate_normal(4),
        axes=as_int64(1, 3),
        pads=as_int64(1, 0, 2, 1),
        pads2=as_int64(3, 5),
        shape=as_int64(4, 2, 1, 8, 3),
        scales=as_float32(1, 1, 2, 0.5),
    )
    assert_outputs_match_onnxruntime(network)


def test_reshape_of_transposed_input_preserves_element_order():
    rng = np.random.default_rng(0)
    for _ in range(60):
        factors = rng.choice([1, 2, 3], 6)
        shape, sizes = (
            [int(part.prod()) for part in np.split(order, np.sort(rng.integers(0, 7, 3)))]
            for order in (factors, rng.permutation(factors) if rng.random() < 0.3 else factors)
        )
        perm = rng.permutation(4).tolist()
        x = generate_normal(*np.array(shape)[np.argsort(perm)])
        text = f"g (float{list(x.shape)} x) => (y) {{ t = Transpose <perm={perm}> (x) y = Reshape (t, s) }}"
        (actual,) = Interpreter(make_network(text, s=as_int64(*sizes)), "reference").run([x])
        np.testing.assert_array_equal(actual, x.transpose(perm).reshape(sizes))


def test_cnn_has_one_transpose_and_folded_batch_norm():
    text = """g (float[1,6,8,8] x) => (float[1,5] y) {
        a = Conv <pads=[1,1,1,1]> (x, w)
        b = BatchNormalization (a, s, o, m, v)
        c = Relu (b)
        d = Conv (c, point)
        e = Add (c, d)
        f = MaxPool <kernel_shape=[2,2]> (e)
        g = Concat <axis=1> (f, f)
        h = GlobalAveragePool (g)
        i = Flatten (h)
        y = Gemm (i, dense)
    }"""
    weights = {
        "w": generate_normal(6, 6, 3, 3),
        "point": generate_normal(6, 6, 1, 1),
        "dense": generate_normal(12, 5),
    }
    network = make_network(text, **weights, **BATCH_NORM)
    first, *others = list_core_ops(network)
    assert first == ["transpose", "conv2d", "clamp"]
    assert not any("transpose" in names for names in others)
    assert_outputs_match_onnxruntime(network, backend="cpu")


def test_fusion_stops_at_tensor_with_external_use():
    text = "g (float[2,4] x) => (y, a) { a = MatMul (x, w) b = Add (a, k) y = Relu (b) }"
    network = make_network(text, w=generate_normal(4, 3), k=generate_normal(3))
    assert list_core_ops(network) == [["reshape", "conv2d", "reshape"], ["add", "clamp"]]
    assert_outputs_match_onnxruntime(network)


def test_random_ops_follow_distributions_and_restart_on_reset():
    text = """g (double[4000] x) => (a, b, c, d) {
        a = RandomUniform <shape=[4000], low=2.0, high=4.0> ()
        b = RandomUniformLike (x)
        c = RandomNormal <shape=[4000], mean=3.0, scale=2.0> ()
        d = RandomNormalLike <dtype=1> (x)
    }"""
    program, inputs = Interpreter(make_network(text), "reference"), [np.zeros(4000)]
    samples = program.run(inputs)
    np.testing.assert_allclose(np.mean(samples, 1), [3, 0.5, 3, 0], atol=0.1)
    np.testing.assert_allclose(np.std(samples, 1), [2 / 12**0.5, 1 / 12**0.5, 2, 1], rtol=0.05)
    assert np.abs(np.corrcoef(samples) - np.eye(4)).max() < 0.1
    assert not np.array_equal(program.run(inputs), samples)
    program.reset()
    np.testing.assert_array_equal(program.run(inputs), samples)


CONVOLUTION = """
<ir_version: 8, opset_import: ["" : 17]>
convolve (uint8[1,3,64,64] image, int8[3,3,5,5] weight) => (int32[1,3,60,60] sums) {
    sums = ConvInteger (image, weight)
}"""


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_text_model_runs_and_benchmarks_under_both_executors(executor):
    image, weight = generate_integers("u1", 1, 3, 64, 64), generate_integers("i1", 3, 3, 5, 5)
    program = wb.load(CONVOLUTION.encode()).compile("cpu", executor=executor)
    windows = np.lib.stride_tricks.sliding_window_view(image.astype("i4"), (5, 5), (2, 3))
    expected = np.einsum("ncyxij,ocij->noyx", windows, weight.astype("i4"))
    np.testing.assert_array_equal(program.run([image, weight]).outputs["sums"], expected)
    assert len(program.benchmark([image, weight], repeat=2, number=2).times) == 2


IF = """g (float[3] x, bool flag) => (y) {
    doubled = Add (x, x)
    y = If (flag) <
        then_branch = yes () => (float[3] a) { a = Mul (doubled, k) },
        else_branch = no () => (float[?] d) { b = NonZero (x) c = Squeeze (b, first) d = Gather (x, c) }
    >
}"""
LOOP = """g (float[2] x, int64 trips) => (total, history) {
    total, history = Loop (TRIPS, CONDITION, x) <
        body = step (int64 i, bool going, float[2] sum) => (bool more, float[2] next, float[2] seen) {
            next = Add (sum, k)
            seen = Mul (next, x)
            largest = ReduceMax <keepdims=0> (next)
            more = MORE
        }
    >
}"""


def make_loop_network(trips, condition, more):
    text = LOOP.replace("TRIPS", trips).replace("CONDITION", condition).replace("MORE", more)
    return make_network(text, k=as_float32(1, 2), five=np.int64(5), yes=np.True_, end=np.float32(9))


@pytest.mark.parametrize("flag", [True, False])
def test_if_branch_captures_outer_values(flag):
    network = make_network(IF, k=generate_normal(3), first=as_int64(0))
    assert [t.name for t in network.main.ops[1].operands] == ["flag", "doubled", "k", "x", "first"]
    assert_outputs_match_onnxruntime(network, [as_float32(1, 0, 2), np.array(flag)], "cpu")


@pytest.mark.parametrize(
    ("trips", "condition", "more", "executor"),
    [
        ("five", "yes", "Identity (going)", "graph"),
        ("trips", '""', "Identity (going)", "vm"),
        ('""', "yes", "Less (largest, end)", "vm"),
    ],
)
def test_loop_unrolls_only_with_static_trip_count(trips, condition, more, executor):
    network = make_loop_network(trips, condition, more)
    assert Interpreter(network, "reference").executor.name == executor
    for count in (3, 0):
        assert_outputs_match_onnxruntime(network, [generate_normal(2), np.array(count)])


def test_infinite_loop_raises_limit_error(monkeypatch):
    monkeypatch.setattr(wb.limits, "loop_iterations", 50)
    with pytest.raises(LimitError, match="loop_iterations"):
        Interpreter(make_loop_network('""', "yes", "Identity (going)"), "reference").run(
            [generate_normal(2), np.array(1)]
        )


def test_scan_supports_directions_and_axes():
    text = """g (float[2] start, float[2,4] x) => (last, y) {
        last, y = Scan (start, x) <
            num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
            body = step (float[2] a, float[2] b) => (float[2] c, float[2] d) { c = Sub (a, b) d = Mul (c, start) }
        >
    }"""
    assert_outputs_match_onnxruntime(make_network(text))


@pytest.mark.parametrize(
    ("body", "error", "pattern"),
    [
        ("a = Det (x) y = my.Thing (a)", UnsupportedError, r"(?s)2 ops.*Det.*my\.Thing"),
        ("y = Relu <fast=1> (x)", UnsupportedError, "attribute fast"),
        (
            "a = MatMul (x, w) y = Relu <fast=1> (a)",
            UnsupportedError,
            "attribute fast of op 1 Relu",
        ),
        ("s = SequenceConstruct (x) y = Identity (s)", UnsupportedError, "Identity.*sequence"),
        ("y = Reshape (x, five)", InvalidModelError, "number of elements"),
        ("y = MaxPool <kernel_shape=[1], strides=[0]> (cube)", InvalidModelError, "strides"),
        ("y = ConstantOfShape (huge)", LimitError, "tensor_bytes"),
        ("y = Gather (x, five)", UnpredictableError, "out of range"),
    ],
)
def test_lowering_error_names_cause(body, error, pattern):
    weights = {
        "w": generate_normal(2, 2),
        "cube": generate_normal(1, 1, 2),
        "five": as_int64(5),
        "huge": as_int64(1 << 40),
    }
    with pytest.raises(error, match=pattern):
        Interpreter(make_network(f"g (float[2,2] x) => (y) {{ {body} }}", **weights)).run(
            [generate_normal(2, 2)]
        )


def test_empty_slice_causes_no_backend_fallback():
    text = "g (float[2,3] x) => (y) { none = Slice (x, index, index) y = Concat <axis=0> (x, none, x) }"
    network = make_network(text, index=as_int64(1))
    assert_outputs_match_onnxruntime(network)
    assert set(wb.Model(network).compile("cpu").table["backend"]) == {"cpu"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [3e38, np.inf])
def test_resize_rejects_huge_scale_without_warning(scale):
    network = make_network('g (float[4] x) => (y) { y = Resize (x, "", by) }', by=as_float32(scale))
    with pytest.raises(InvalidModelError, match="a scale is too large"):
        wb.Model(network).validate()
