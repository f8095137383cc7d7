"""What the converter writes for the patterns that exporters produce."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType

import workbench as wb
from tests.support import conversion
from tests.support.external_runtimes import make_tflm_runner
from tests.support.onnx_models import generate_normal, make_proto
from tests.support.tosa_files import (
    TosaBlockBuilder,
    TosaConstant,
    make_conv_layer_file,
    make_rescale_operands,
    make_running_total_file,
    make_tosa_file,
)
from workbench.api.report_data import ReportOptions, collect_report_data
from workbench.cli import main
from workbench.transforms.convert import common_subexpressions, layers

IMAGE = "float[1,4,6,10] x"
WEIGHTS = {
    "w": generate_normal(4, 4, 3, 3),
    "pointwise": generate_normal(8, 4, 1, 1),
    "grouped": generate_normal(4, 2, 1, 1),
    "dense": generate_normal(5, 240),
    "b": generate_normal(4),
    "variance": generate_normal(4, seed=1) ** 2 + np.float32(0.5),
    "slope": generate_normal(4, 1, 1),
}
CONV = "c = Conv <pads = [1, 1, 1, 1]> (x, w, b)"
CNN = f"""{CONV} n = BatchNormalization (c, b, b, b, variance) r = Relu (n) s = Add (r, x)
    f = Flatten (s) y = Gemm <transB = 1> (f, dense)"""


def make_source_proto(body, inputs=IMAGE, outputs="y", **constants):
    arrays = {
        k: np.asarray(v, "f4" if isinstance(v, float) else None) for k, v in constants.items()
    }
    used = {name: array for name, array in WEIGHTS.items() if f" {name}" in body}
    proto = make_proto(f"g ({inputs}) => ({outputs}) {{ {body} }}", **used, **arrays)
    return onnx.shape_inference.infer_shapes(proto)


def load_source(*arguments, **keywords):
    return wb.load(make_source_proto(*arguments, **keywords).SerializeToString())


def list_builtins(model):
    """Return the op types, each with its fused activation, as in "CONV_2D+RELU"."""
    ops = model.network.main.ops
    names = (f"{op.type}+{op.attributes.get('fused_activation_function', 'NONE')}" for op in ops)
    return " ".join(name.removesuffix("+NONE") for name in names)


PATTERNS = [
    (CNN, {}, "CONV_2D+RELU ADD FULLY_CONNECTED"),
    ("y = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)", {}, "PAD CONV_2D"),
    ("p = Pad (x, pads) y = Conv (p, w)", {"pads": [0, 0, 1, 1] * 2}, "PAD CONV_2D"),
    (f"{CONV} y = Clip (c, low, high)", {"low": 0.0, "high": 6.0}, "CONV_2D+RELU6"),
    ("n = BatchNormalization (x, b, b, b, variance) y = Conv (n, w)", {}, "CONV_2D"),
    (
        "n = BatchNormalization (x, b, b, b, variance) y = Conv <pads = [1, 1, 1, 1]> (n, w)",
        {},
        "MUL ADD CONV_2D",
    ),
    (f"{CONV} y = PRelu (c, slope)", {}, "CONV_2D PRELU"),
    (f"{CONV} y = LeakyRelu (c)", {}, "CONV_2D LEAKY_RELU"),
    (f"{CONV} y = HardSwish (c)", {}, "CONV_2D HARD_SWISH"),
    (
        f"{CONV} a = Add (c, three) r = Clip (a, zero, six) m = Mul (c, r) y = Div (m, six)",
        {"three": 3.0, "zero": 0.0, "six": 6.0},
        "CONV_2D HARD_SWISH",
    ),
    (
        f"{CONV} a = Add (c, three) r = Clip (a, zero, top) m = Mul (c, r) y = Div (m, six)",
        {"three": 3.0, "zero": 0.0, "six": 6.0, "top": 6.01},
        "CONV_2D ADD+RELU MINIMUM MUL MUL",
    ),
    (f"{CONV} y = Gelu (c)", {}, "CONV_2D GELU"),
    (f"{CONV} y = Softmax <axis = 1> (c)", {}, "CONV_2D SOFTMAX"),
    (f"{CONV} y = LogSoftmax <axis = 1> (c)", {}, "CONV_2D LOG_SOFTMAX"),
    (
        f"{CONV} m = GlobalAveragePool (c) g = Sigmoid (m) y = Mul (c, g)",
        {},
        "CONV_2D MEAN LOGISTIC MUL",
    ),
    (
        f"{CONV} a, z = Split <axis = 1, num_outputs = 2> (c) y = Concat <axis = 1> (z, a)",
        {},
        "CONV_2D SPLIT CONCATENATION",
    ),
    (
        'c = Conv (x, pointwise) y = DepthToSpace <blocksize = 2, mode = "CRD"> (c)',
        {},
        "CONV_2D DEPTH_TO_SPACE",
    ),
    *(
        (
            f"""{CONV} g = Reshape (c, split) t = Transpose <perm = [0, 2, 1, 3, 4]> (g)
            s = Reshape (t, merged) y = {consumer}""",
            {"split": [1, 2, 2, 6, 10], "merged": [1, 4, 6, 10]},
            expected,
        )
        for consumer, expected in (
            ("Conv (s, pointwise)", "CONV_2D CONV_2D"),
            ("Conv <group = 2> (s, grouped)", "CONV_2D CONV_2D"),
        )
    ),
    (
        """c = Conv <group = 2> (x, grouped) g = Reshape (c, split)
        t = Transpose <perm = [0, 2, 1, 3, 4]> (g) s = Reshape (t, merged)
        y = Conv <group = 2> (s, grouped)""",
        {"split": [1, 2, 2, 6, 10], "merged": [1, 4, 6, 10]},
        "CONV_2D GATHER CONV_2D",
    ),
    (
        f"""{CONV} r = Relu (c)
        y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (r)""",
        {},
        "CONV_2D+RELU PAD MAX_POOL_2D",
    ),
    ("y = ConvTranspose <strides = [2, 2]> (x, w, b)", {}, "TRANSPOSE_CONV"),
    (
        """c = Conv <pads = [0, 4, 0, 4], dilations = [1, 2]> (x, w)
        s = Slice (c, start, end, axis) y = Relu (s)""",
        {"start": [0], "end": [-4], "axis": [3]},
        "PAD CONV_2D+RELU",
    ),
    (
        "c = Conv <pads = [2, 2, 2, 2], strides = [2, 2]> (x, w) y = Slice (c, start, end, axes)",
        {"start": [1, 1], "end": [-1, -1], "axes": [2, 3]},
        "CONV_2D",
    ),
    (
        f"{CONV} y = Slice (c, start, end, axis)",
        {"start": [2], "end": [6], "axis": [2]},
        "CONV_2D SLICE",
    ),
]


@pytest.mark.parametrize(("body", "constants", "expected"), PATTERNS, ids=range(len(PATTERNS)))
def test_pattern_becomes_builtins_that_match_on_litert(body, constants, expected):
    source, x = load_source(body, **constants), generate_normal(1, 4, 6, 10)
    converted = source.convert_to_tflite()
    assert list_builtins(converted) == expected
    outputs = conversion.run_on_onnxruntime(source.to_bytes(), [x])
    assert conversion.measure_output_error(converted, [x], outputs) <= 1e-4


def test_local_response_normalization_matches_on_default_litert_kernels():
    """The reference kernel leaves out the last channel of each window."""
    source = load_source("y = LRN <size = 3, alpha = 0.5> (x)")
    converted, x = source.convert_to_tflite("keep"), generate_normal(1, 4, 6, 10)
    assert list_builtins(converted) == "TRANSPOSE LOCAL_RESPONSE_NORMALIZATION TRANSPOSE"
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    run = litert.Interpreter(model_content=converted.to_bytes()).get_signature_runner()
    (expected,) = conversion.run_on_onnxruntime(source.to_bytes(), [x])
    assert conversion.measure_error(run(x=x)["y"], expected) <= 1e-4


def test_table_attributes_an_unfused_activation_to_its_own_source_op():
    table = load_source(f"{CONV} y = Tanh (c)").convert_to_tflite().table
    assert table.values.tolist() == [["Conv", 1, "1 CONV_2D"], ["Tanh", 1, "1 TANH"]]


def test_only_feature_maps_become_nhwc():
    source = load_source(
        f"{CONV} y = Relu (c) next = Tanh (state)", f"{IMAGE}, float[1,2,3,5] state", "y, next"
    )
    for io_layout, image in (("nhwc", (1, 6, 10, 4)), ("keep", (1, 4, 6, 10))):
        converted = source.convert_to_tflite(io_layout)
        tensors = [(t.name, t.shape) for t in (*converted.inputs, *converted.outputs)]
        assert tensors == list(
            zip(("x", "state", "y", "next"), [image, (1, 2, 3, 5)] * 2, strict=True)
        )
    with pytest.raises(wb.InputError, match='io_layout must be "nhwc" or "keep"'):
        source.convert_to_tflite("nchw")


def test_card_names_an_image_whose_shape_is_the_same_in_both_layouts():
    source = load_source(f"{CONV} y = Relu (c)", "float[1,4,4,4] x")
    assert "NHWC: x is 1×4×4×4, y is 1×4×4×4" in source.convert_to_tflite().summary()
    assert "now NHWC" not in source.convert_to_tflite("keep").summary()


def test_unset_dynamic_sizes_are_refused_or_named_in_verdicts():
    source = load_source(f"{CONV} y = Relu (c)", "float[batch,4,height,width] x")
    with pytest.raises(wb.InputError, match=r"shapes=\{'height': SIZE, 'width': SIZE\}"):
        source.check_fit("cortex-m4")
    resized = source.reconfigure({"height": 6, "width": 10})
    assert resized.convert_to_tflite().inputs[0].shape == (1, 6, 10, 4)
    assert "dynamic size" not in resized.check_fit("cortex-m4").summary()
    sequence = load_source("y = Tanh (x)", "float[batch,steps,4] x")
    assert "x is 1×1×4, with a dynamic size of 1" in sequence.check_fit("cortex-m4").summary()


def test_embedding_of_int32_indices_runs_on_tflite_micro():
    table, indices = generate_normal(9, 4), np.array([[0, 8, -1, -9, 3]], np.int32)
    converted = load_source(
        "y = Gather (table, x)", "int32[1,5] x", table=table
    ).convert_to_tflite()
    assert conversion.is_accepted_by_tflm(converted)
    np.testing.assert_array_equal(make_tflm_runner(converted)([indices])[0], table[indices])


def test_sibling_layers_are_not_compared_in_pairs(monkeypatch):
    compare, calls = common_subexpressions._has_same_parameters, []
    monkeypatch.setattr(
        common_subexpressions, "_has_same_parameters", lambda *a: calls.append(a) or compare(*a)
    )
    kernels = {f"k{index}": generate_normal(2, 4, 1, 1, seed=index % 7) for index in range(8)}
    body = " ".join(f"c{name} = Conv (x, {name})" for name in kernels)
    operands = ", ".join(f"c{name}" for name in kernels)
    converted = load_source(f"{body} y = Sum ({operands})", **kernels).convert_to_tflite()
    assert conversion.count_ops(converted)["CONV_2D"] == 7
    assert sum(term.op == "conv2d" for term, _ in calls) == 1


def test_input_that_is_nhwc_already_is_kept():
    body = """t = Transpose <perm = [0, 3, 1, 2]> (x) c = Conv (t, w)
        y = Transpose <perm = [0, 2, 3, 1]> (c)"""
    converted = load_source(body, "float[1,6,7,4] x").convert_to_tflite()
    assert (list_builtins(converted), converted.inputs[0].shape) == ("CONV_2D", (1, 6, 7, 4))


def test_refusal_names_every_op_at_once():
    source = load_source(
        'a = NonZero (x) d = Det (x) s = BitShift <direction = "LEFT"> (n, n) y = Relu (x)',
        f"{IMAGE}, uint8[2] n",
        "a, d, s, y",
    )
    with pytest.raises(wb.UnsupportedError, match=r"(?s)0 NonZero.*1 Det.*2 BitShift"):
        source.convert_to_tflite()
    fit = source.check_fit("cortex-m4")
    assert fit.fits is False
    assert "2 BitShift" in fit.summary()
    with pytest.raises(wb.UnsupportedError, match="uses a variable"):
        wb.load(make_running_total_file()).convert_to_tflite()


def test_check_catches_a_wrong_conversion(monkeypatch):
    read_parameter = layers._read_parameter
    monkeypatch.setattr(layers, "_read_parameter", lambda e, term, _: read_parameter(e, term, {}))
    with pytest.raises(wb.UnsupportedError, match=r"op 5 Gemm.*as FULLY_CONNECTED.*differs"):
        load_source(CNN).convert_to_tflite()


def test_diff_matches_ops_across_layouts_after_saving(tmp_path):
    source = load_source(CNN)
    converted = wb.load(source.convert_to_tflite().save(tmp_path / "m.tflite"))
    assert list(converted.ops["name"]) == ["r", "s", "y"]
    diff = converted.diff(backends="reference", against=source)
    assert (diff.agrees, diff.count("agrees")) == (True, 3)
    assert source.diff(backends="reference", against=converted).agrees
    network = converted.network.copy()
    network.main.ops[1].type = "SUB"
    fault = wb.Model(network).diff(backends="reference", against=source).first_fault
    assert fault.op.index == 1


def test_transforms_take_an_onnx_model_and_say_so(tmp_path):
    source, samples = load_source(CNN), generate_normal(8, 1, 4, 6, 10)
    saved = wb.load(source.save(tmp_path / "m.tflite"))
    assert saved.inputs[0].shape == (1, 4, 6, 10)
    quantized = source.quantize(samples)
    assert quantized.diff(samples[0], "reference", source).agrees
    for result in (quantized, source.shrink(), source.check_fit("cortex-m4")):
        assert "converted from model" in result.summary()
        assert "start from model.convert_to_tflite()" in result.summary()
    assert "TRANSPOSE" not in source.convert_to_tflite().check_fit("cortex-m4").summary()
    assert source.check_fit("cortex-m4").ram_bytes == saved.check_fit("cortex-m4").ram_bytes
    assert "AddConv2D" in "".join(path.read_text() for path in source.export_c(tmp_path / "m.c"))


def test_plan_and_report_data_for_a_target_are_those_of_check_fit():
    source, board = load_source(CNN), wb.Target("cortex-m4", ram="64KB", flash="1MB")
    fit, plan = source.check_fit(board), source.plan(target=board)
    assert (fit.fits, plan.fits, plan.total) == (True, True, fit.ram_bytes)
    assert "CONV_2D" in source.graph(plan=plan)._repr_html_()
    data = collect_report_data(source, None, ["reference"], ReportOptions(target=board))
    assert (data.meets_limits, data.fit.ram_bytes, data.problems) == (True, fit.ram_bytes, {})
    assert "converted from model" in data.findings()[0].answer
    assert source.plan().network is source.network


@pytest.mark.whole
def test_explorer_shows_the_conversion_while_a_target_is_selected():
    explorer = load_source(CNN).explore(backend="reference")
    explorer.selected = 5
    explorer.target.value = "cortex-m4"
    assert explorer.selected is None
    explorer.selected = 1
    assert explorer.selected_op.type == "CONV_2D"
    assert "converted from model" in explorer.summary()


@pytest.mark.parametrize("activation_type", [QuantType.QInt8, QuantType.QUInt8])
def test_qdq_model_becomes_int8_builtins(activation_type, tmp_path):
    proto = make_source_proto(f"{CNN} z = Softmax (y)", outputs="z")
    x = generate_normal(1, 4, 6, 10)
    options = {"activation_type": activation_type, "per_channel": True}
    source = wb.load(conversion.quantize_with_onnxruntime(proto, [{"x": x}], **options))
    converted = source.convert_to_tflite()
    expected = "QUANTIZE CONV_2D DEPTHWISE_CONV_2D ADD FULLY_CONNECTED SOFTMAX QUANTIZE DEQUANTIZE"
    assert list_builtins(converted) == expected
    assert conversion.is_accepted_by_tflm(converted)
    assert conversion.measure_own_steps(source, converted, [x]) <= 1
    assert converted.diff(backends="reference", against=source).agrees
    exported = wb.load(source.compile("npu").export_tflite(tmp_path / "npu.tflite"))
    assert "ethos-u" in conversion.count_ops(exported)


def test_tosa_layer_becomes_one_convolution():
    source = wb.load(make_conv_layer_file())
    converted, inputs = source.convert_to_tflite(), source.prepare(fill="random").arrays
    assert list_builtins(converted).startswith("CONV_2D")
    expected = source.run(inputs, "reference").arrays
    assert conversion.measure_output_error(converted, inputs, expected, make_tflm_runner) <= 1
    assert converted.diff(backends="reference", against=source).agrees


@pytest.mark.parametrize(
    ("function", "zero_point", "expected"),
    [
        (lambda x: 256 / (1 + np.exp(-x)) - 128, -128, "LOGISTIC QUANTIZE"),
        (lambda x: 128 * np.tanh(x), 0, "TANH QUANTIZE"),
        (lambda x: 100 * np.sin(x), 0, "CAST SUB GATHER QUANTIZE"),
    ],
)
def test_tosa_table_becomes_its_activation(function, zero_point, expected):
    x, block = np.arange(-128, 128).astype(np.int8), TosaBlockBuilder()
    table = np.rint(function(0.043 * (x + 11.0))).clip(-128, 127).astype(np.int8)
    y = block.op("TABLE", [x, TosaConstant(table)], ("INT8", x.shape))
    scale = make_rescale_operands([1 << 30], [31], "i1", "i1", input_zp=zero_point)
    modes = {"scale32": True, "rounding_mode": "SINGLE_ROUND"}
    block.set_outputs(block.op("RESCALE", [y, *scale], ("INT8", x.shape), **modes))
    source = wb.load(make_tosa_file(block))
    converted = source.convert_to_tflite()
    assert list_builtins(converted) == expected
    assert conversion.measure_own_steps(source, converted, [x]) <= 1


def test_labels_and_exporter_metadata_carry_over(tmp_path):
    proto = make_source_proto(
        "y = Conv (x, first)", "float[1,3,8,8] x", first=generate_normal(2, 3, 8, 8)
    )
    onnx.helper.set_model_props(proto, {"names": "{0: 'cat', 1: 'dog'}", "task": "classify"})
    source = wb.load(proto.SerializeToString())
    converted = wb.load(source.convert_to_tflite().save(tmp_path / "m.tflite"))
    assert (converted.labels, converted.task) == (["cat", "dog"], "classification")
    scores = (
        model.run(wb.sample_pictures()[0], "reference").arrays[0] for model in (source, converted)
    )
    np.testing.assert_allclose(*map(np.ravel, scores), rtol=1e-4)


def test_sample_keeps_its_ops_labels_and_normalization_through_onnx():
    sample, image = wb.load("mobilenet.tflite"), wb.sample_pictures()[0]
    converted = wb.load(sample.to_bytes("onnx")).convert_to_tflite()
    assert conversion.count_ops(converted) == conversion.count_ops(sample)
    assert converted.labels == sample.labels
    np.testing.assert_array_equal(*(m.prepare(image).arrays[0] for m in (sample, converted)))


def test_convert_command_writes_the_file_and_the_card(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    load_source(CNN).save("cnn.onnx")
    assert main(["convert", "cnn.onnx"]) == 0
    assert "6 ops became 3, with 1 fused activation and no transpose" in capsys.readouterr().out
    assert wb.load("cnn.tflite").inputs[0].shape == (1, 6, 10, 4)
