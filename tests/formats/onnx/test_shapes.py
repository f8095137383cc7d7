"""Shapes come from the ops, as in onnxruntime, not from onnx's inference or stale value_info."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import workbench as wb
from tests.support.onnx_models import assert_close, generate_normal, make_proto
from tests.support.shared import get_shared_path


def run_onnxruntime(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=True)))


def assert_matches_onnxruntime(proto, inputs, backend="reference"):
    model = wb.load(proto)
    model.validate()
    outputs = model.run(inputs, backend=backend).arrays
    for actual, expected in zip(outputs, run_onnxruntime(proto, inputs), strict=True):
        assert_close(actual, expected, message=onnx.printer.to_text(proto.graph)[:400])
    return model


CEIL_POOL = "MaxPool <kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>"


@pytest.mark.parametrize("has_saved_inference", [False, True])
@pytest.mark.parametrize(
    ("body", "size"),
    [
        (f"y = {CEIL_POOL} (x)", 6),
        (f"t = {CEIL_POOL} (x) y = Relu (t)", 6),
        ("y = Resize (x, , scales)", 7),
        ("t = Resize (x, , scales) y = Relu (t)", 7),
    ],
)
def test_wrongly_inferred_shape_is_replaced(body, size, has_saved_inference):
    input_size = 11 if "Pool" in body else 10
    text = f"g (float[1,1,{input_size},{input_size}] x) => (float[1,1,h,w] y) {{ {body} }}"
    proto = make_proto(text, 17, scales=np.float32([1, 1, 0.7, 0.7]))
    inferred = onnx.shape_inference.infer_shapes(proto)
    assert inferred.graph.output[0].type.tensor_type.shape.dim[2].dim_value != size
    x = generate_normal(1, 1, input_size, input_size)
    model = assert_matches_onnxruntime(inferred if has_saved_inference else proto, [x], "cpu")
    assert {op.outputs[0].shape for op in model.network.main.ops} == {(1, 1, size, size)}
    assert wb.load(model.to_bytes()).run(x, backend="reference").arrays[0].shape[2] == size


@pytest.mark.parametrize("batch", ["4", "batch"])
def test_shapes_left_stale_by_editing_the_input_are_replaced(batch):
    text = f"""g (float[{batch},3] x) => (float[1,3] y) <float[1,3] t, float[1,3] ones> {{
        t = Relu (x)
        shape = Shape (t)
        ones = Expand (one, shape)
        y = Add (t, ones)
    }}"""
    proto = make_proto(text, one=np.float32(1))
    assert_matches_onnxruntime(proto, [generate_normal(4, 3)])
    assert wb.load(proto, shapes=[(4, 3)]).outputs[0].shape == (4, 3)


def test_stale_shape_of_value_dependent_tensor_is_ignored():
    text = "g (float[4] x) => (y) <int64[1,2] t> { t = NonZero (x) y = Neg (t) }"
    assert_matches_onnxruntime(make_proto(text), [np.float32([1, 0, 2, 3])])


@pytest.mark.parametrize("flag", [False, True])
def test_wrongly_inferred_shape_in_subgraph_is_ignored(flag):
    text = f"""g (float[1,1,5,5] x, bool flag) => (y) {{
        y = If (flag) <
            then_branch = yes () => (b) {{ a = {CEIL_POOL} (x) b = ReduceMax (a) }},
            else_branch = no () => (c) {{ c = ReduceMin (x) }}
        >
    }}"""
    assert_matches_onnxruntime(make_proto(text, 17), [generate_normal(1, 1, 5, 5), np.array(flag)])


def test_shape_inferred_from_stale_shape_is_unknown():
    text = f"g (float[1,1,5,5] x) => (y) {{ t = {CEIL_POOL} (x) y = CumProd (t, axis) }}"
    proto = make_proto(text, 26, axis=np.int64(0))
    stale_type = onnx.helper.make_tensor_value_info("t", onnx.TensorProto.FLOAT, [1, 1, 4, 4])
    proto.graph.value_info.append(stale_type)
    assert not wb.load(proto).outputs[0].shape_known  # CumProd has no lowering to give its shape


def make_one_op_model(op_type, attributes, operands, x, rng, **weights):
    attribute_text = ", ".join(f"{name}={json.dumps(value)}" for name, value in attributes.items())
    node = f"y = {op_type} <{attribute_text}> ({operands})"
    text = f"g (float{list(x.shape)} x) => (y) {{ {node} }}"
    return make_proto(text, int(rng.choice([19, 22])), **weights), x


def make_resize_case(op_type, rng):
    transforms = ["asymmetric", "align_corners", "pytorch_half_pixel"]
    transforms += ["half_pixel", "half_pixel_symmetric"]
    attributes = {
        "mode": rng.choice(["nearest", "nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": rng.choice(transforms),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    }
    x = generate_normal(1, 2, *rng.choice([6, 7, 10, 20], 2))
    # No scale leaves a size unchanged: onnxruntime would then copy, against the specification.
    scales = np.float32([1, 1, *rng.choice([0.3, 0.5, 0.6, 0.7, 0.9, 1.2, 1.3, 1.5, 2], 2)])
    if rng.integers(2):
        return make_one_op_model(op_type, attributes, "x, , scales", x, rng, scales=scales)
    sizes = (scales * x.shape).astype(np.int64)
    return make_one_op_model(op_type, attributes, "x, , , sizes", x, rng, sizes=sizes)


def make_window_case(op_type, rng):
    rank = rng.integers(1, 3)
    x = generate_normal(1, 2, *rng.integers(7, 13, rank))
    kernel, strides = rng.integers(1, 5, (2, rank))
    auto_pad = rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    attributes = {"kernel_shape": kernel.tolist(), "auto_pad": auto_pad}
    if auto_pad == "NOTSET":
        attributes["pads"] = rng.integers(0, [*kernel, *kernel]).tolist()
    # With SAME, onnxruntime departs from the specification for a dilation, and for a stride
    # above the kernel, where it pads by a negative amount.
    if "SAME" not in auto_pad or op_type == "ConvTranspose":
        attributes["dilations"] = rng.choice([1, 1, 2], rank).tolist()
    else:
        strides = np.minimum(strides, kernel)
    attributes["strides"] = strides.tolist()
    if op_type.endswith("Pool"):
        attributes["ceil_mode"] = int(rng.integers(2))
        if op_type == "AveragePool" and 2 not in attributes.get("dilations", []):
            attributes["count_include_pad"] = int(rng.integers(2))
        return make_one_op_model(op_type, attributes, "x", x, rng)
    attributes["group"] = int(rng.integers(1, 3))
    if op_type == "ConvTranspose" and rng.integers(2):
        attributes["output_padding"] = rng.integers(0, strides).tolist()
    elif op_type == "ConvTranspose" and rng.integers(2):
        attributes["output_shape"] = (strides * x.shape[2:] - rng.integers(0, 2, rank)).tolist()
    weight = generate_normal(2, 2 // attributes["group"], *kernel)
    return make_one_op_model(op_type, attributes, "x, w", x, rng, w=weight)


@pytest.mark.parametrize("case_count", [60, pytest.param(500, marks=pytest.mark.whole)])
@pytest.mark.parametrize(
    "op_type", ["MaxPool", "AveragePool", "LpPool", "Conv", "ConvTranspose", "Resize"]
)
def test_random_geometry_matches_onnxruntime(op_type, case_count):
    make_case = make_resize_case if op_type == "Resize" else make_window_case
    for seed in range(case_count):
        proto, x = make_case(op_type, np.random.default_rng(seed))
        assert_matches_onnxruntime(proto, [x], "reference" if seed % 20 else "cpu")


@pytest.mark.parametrize(
    "name",
    [
        "dtln_model_1",
        "esp-dl_model",
        "gtcrn_gtcrn_simple",
        "lfd_yunet_s_320_320",
        "silero-vad_silero_vad_16k_op15",
        "ulfd_version-slim-320_simplified",
    ],
)
def test_field_model_matches_onnxruntime(name):
    proto = onnx.load(get_shared_path(f"field/{name}.onnx"))
    shapes = {"sequence": 576} if name.startswith("silero") else None
    inputs = [
        generate_normal(*tensor.shape)
        if tensor.dtype.kind == "f"
        else np.array(16000)  # the sample rate
        for tensor in wb.load(proto, shapes=shapes).inputs
    ]
    model = wb.load(proto, shapes=shapes)
    model.validate()
    outputs = model.run(inputs, backend="reference").arrays
    for actual, expected in zip(outputs, run_onnxruntime(proto, inputs), strict=True):
        # onnxruntime's Sigmoid has an absolute error of 1e-7, however small its result.
        atol = 1e-5 * np.abs(expected).max() + 3e-7
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)
