"""Checks of converted models against their sources, on LiteRT and on tflite-micro."""

import csv
import io
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization

import workbench as wb
from tests.support.external_runtimes import capture_on_litert, make_litert_runner, make_tflm_runner
from tests.support.onnx_graphs import make_random_model
from tests.support.shared import load_examples
from workbench.runtime.interpreter import Interpreter
from workbench.targets.problems import find_problems
from workbench.transforms.convert import find_counterparts

LIGHT_MODELS_DIRECTORY = Path(onnx.__file__).parent / "backend/test/data/light"
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
SHAPES = {
    "silero-vad_silero_vad_16k_op15": {"input": (1, 576)},
    "model": {"batch_size": 1, "sequence_length": 128},
}
# The ops and the transposes in the float32 file of onnx2tf 2.6.9, with its default options.
ONNX2TF_COUNTS = {
    "dtln_model_1": (61, 3),
    "esp-dl_model": (53, 13),
    "gtcrn_gtcrn_simple": (7190, 81),
    "lfd_yunet_s_320_320": (80, 0),
    "silero-vad_silero_vad_16k_op15": (65, 3),
    "ulfd_version-slim-320_simplified": (59, 0),
    "light_bvlc_alexnet": (18, 1),
    "light_densenet121": (372, 0),
    "light_inception_v1": (86, 0),
    "light_inception_v2": (163, 0),
    "light_resnet50": (79, 0),
    "light_shufflenet": (103, 0),
    "light_squeezenet": (41, 1),
    "light_zfnet512": (18, 1),
    "model": (301, 24),  # MiniLM
}
MIN_MAGNITUDE = 1e-3  # a sigmoid or a log-softmax near 0 has an absolute error of 1e-7
FLOAT32_MAX = np.finfo(np.float32).max


def count_ops(model):
    return Counter(op.type for op in model.network.main.ops)


def is_accepted_by_tflm(model):
    return not find_problems(model.network, wb.Target("host"))


def run_on_onnxruntime(data, arrays):
    """Run a serialized model with no help from Workbench, and with no graph optimization."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(data, options)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


def load_light_model(name):
    """Return a light CNN as bytes, with seeded weights for its constant ones, and no softmax."""
    proto = onnx.load(LIGHT_MODELS_DIRECTORY / f"{name}.onnx")
    graph, rng = proto.graph, np.random.default_rng(0)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = onnx.numpy_helper.to_array(constants[node.input[0]])
        values = rng.random(shape, np.float32) - 0.5
        # A vector may be a variance, so it is positive.
        values = values * float(24 / shape[1:].prod()) ** 0.5 if len(shape) > 1 else values + 1
        graph.initializer.append(onnx.numpy_helper.from_array(values, node.output[0]))
        graph.node.remove(node)
    for value in [value for value in graph.input if value.name in constants]:
        graph.input.remove(value)
    if graph.node[-1].op_type == "Softmax":  # saturated, it would hide any error
        graph.node[-1].op_type = "Identity"
    proto.ir_version = 4  # from which an initializer need not be an input
    return proto.SerializeToString()


def to_converted_layout(arrays, tensors):
    """Transpose each array to NHWC if its converted tensor has that shape."""
    return [
        np.asarray(array if array.shape == t.shape else array.transpose(0, 2, 3, 1), t.dtype, "C")
        for array, t in zip(arrays, tensors, strict=True)
    ]


def measure_error(actual, expected):
    """Return the largest difference: in steps, or for floats as a fraction of the largest value."""
    assert actual.shape == expected.shape
    # TFLite's arithmetic clamps infinity to the largest float.
    a, b = (np.clip(x.astype(np.float64), -FLOAT32_MAX, FLOAT32_MAX) for x in (actual, expected))
    error = np.where(np.isnan(a) & np.isnan(b), 0, np.abs(a - b)).max()
    largest = np.abs(b[np.abs(b) < FLOAT32_MAX]).max(initial=MIN_MAGNITUDE)
    return float(error if expected.dtype.kind in "iub" else error / largest)


def measure_output_error(converted, inputs, expected, make_runner=make_litert_runner):
    outputs = make_runner(converted)(to_converted_layout(inputs, converted.inputs))
    pairs = zip(outputs, to_converted_layout(expected, converted.outputs), strict=True)
    return float(np.max([measure_error(*pair) for pair in pairs]))


def measure_own_steps(source, converted, inputs, capture=capture_on_litert):
    """Return the most steps by which an integer op of a runtime is off, given the same operands."""
    inputs = to_converted_layout(inputs, converted.inputs)
    arrays = capture(converted, inputs)
    arrays |= {tensor.index: array for tensor, array in zip(converted.inputs, inputs, strict=True)}
    actual = {}
    for tensor, (original, layout) in find_counterparts(converted.network, source.network).items():
        array = layout.load(arrays[tensor.index])
        is_shifted = (array.dtype, original.dtype) == (np.int8, np.uint8)
        actual[original] = array.view(np.uint8) ^ 128 if is_shifted else array
    expected = Interpreter(source.network, "reference").replay(actual)
    errors = [measure_error(actual[t], expected[t]) for t in actual.keys() & expected.keys()]
    assert errors
    return max(errors)


def quantize_with_onnxruntime(proto, samples, **options):
    class Reader:
        def __init__(self):
            self.get_next = lambda items=iter(samples): next(items, None)  # noqa: B008

    onnxruntime.set_default_logger_severity(3)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "quantized.onnx"
        quantization.quantize_static(proto, path, Reader(), **options)
        return path.read_bytes()


def check_random_graph(seed, is_quantized=False):
    """Assert that a random graph matches its source, and return False if onnxruntime refuses it."""
    proto = make_random_model(seed)
    shape = [dim.dim_value for dim in proto.graph.input[0].type.tensor_type.shape.dim]
    x, data = np.random.default_rng(seed).normal(size=shape).astype("f4"), proto.SerializeToString()
    try:
        expected = run_on_onnxruntime(data, [x])
        if is_quantized:
            data = quantize_with_onnxruntime(
                proto,
                [{"x": x}, {"x": -1.2 * x}],
                per_channel=seed % 2 == 0,
                activation_type=quantization.QuantType(int(seed % 3 == 0)),
                quant_format=quantization.QuantFormat(int(seed % 6 != 3)),
            )
    except Exception:  # its errors share no base class
        return False
    source = wb.load(data)
    # The shapes do not show which tensors became NHWC if their sizes are equal.
    is_ambiguous = any(len(set(t.shape[1:])) == 1 for t in (*source.inputs, *source.outputs))
    converted = source.convert_to_tflite("keep" if is_ambiguous or seed % 4 == 0 else "nhwc")
    if is_quantized:
        assert measure_own_steps(source, converted, [x]) <= 1, seed
        return True
    for make_runner in [make_litert_runner, make_tflm_runner][: 1 + is_accepted_by_tflm(converted)]:
        assert measure_output_error(converted, [x], expected, make_runner) <= 1e-4, seed
    return True


def check_example(source, inputs, expected):
    """Assert that `source` matches on LiteRT or is refused by name. Return whether it converts."""
    try:
        converted = source.convert_to_tflite("keep")
    except wb.UnsupportedError as error:
        graph = source.network.main
        names = [op.type for op in graph.ops] + [t.name for t in (*graph.inputs, *graph.outputs)]
        assert any(name in str(error).partition("because of")[2] for name in names), error
        return False
    outputs = make_litert_runner(converted)(to_converted_layout(inputs, converted.inputs))
    has_half = any("float16" in tensor.dtype.name for tensor in source.network.main.tensors)
    is_rounded = any(op.type in ("ROUND", "QUANTIZE") for op in converted.network.main.ops)
    for actual, array, tensor in zip(outputs, expected, converted.outputs, strict=True):
        tolerance = int(is_rounded or tensor.quantization is not None)
        if tensor.dtype.kind == "f":
            tolerance = 2**-6 if has_half else 1e-4  # the expected values are rounded to 16 bits
        assert measure_error(actual, array) <= tolerance, source.name
    return True


def check_node_test(case):
    """Check an ONNX node test, with every input but the first as a constant unless it is data."""
    proto, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    proto.CopyFrom(case.model)
    inputs, outputs = (
        [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in side]
        for side in (inputs, outputs)
    )
    inputs = list(map(np.asarray, inputs))
    for index in reversed(range(1, len(inputs))):
        if inputs[index].dtype == np.int64 or inputs[index].size <= 4:
            name = proto.graph.input.pop(index).name
            proto.graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(index), name))
    source = wb.load(proto.SerializeToString())
    outputs = [np.asarray(a).astype(t.dtype) for a, t in zip(outputs, source.outputs, strict=True)]
    return check_example(source, inputs, outputs)


def list_tosa_cases(archive):
    rows = csv.DictReader(io.TextIOWrapper(archive.open("cases.csv")))
    return [row["name"] for row in rows if row["expect"] == "pass"]


def load_tosa_case(archive, name):
    """Return the model, and the inputs and outputs of its first example."""
    examples = load_examples(io.BytesIO(archive.read(f"{name}/examples.npz")))
    return wb.load(archive.read(f"{name}/model.tosa")), *examples[0]
