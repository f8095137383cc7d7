"""`shapes=` on models that were exported for one input size."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.onnx_models import generate_normal, make_proto
from tests.support.shared import get_shared_model_path
from tests.support.tosa_files import TosaBlockBuilder, make_scalar, make_tosa_file

REDUCTIONS = {"average": np.mean, "max": np.max}


def build_tflite(add_ops, shape=(1, 4, 4, 2), **input_options):
    b = wb.Builder()
    return b.build(add_ops(b, b.input(shape, **input_options))).to_bytes()


def build_tflite_classifier(reduction, **input_options):
    def add_ops(b, x):
        pooled = b.op(f"{reduction}_pool_2d", x, filter=4, stride=4, padding="valid")
        return b.reshape(pooled, [-1, 2])

    return build_tflite(add_ops, **input_options)


def build_onnx_classifier(reduction):
    text = f"""g (float[1,4,4,2] x) => (float[1,2] y) {{
        planes = Transpose <perm=[0,3,1,2]> (x)
        pooled = {reduction.title()}Pool <kernel_shape=[4,4]> (planes)
        y = Reshape (pooled, target)
    }}"""
    return make_proto(text, target=np.array([-1, 2]))


def build_tosa_classifier(reduction):
    block, window = TosaBlockBuilder(), {"kernel": [4, 4], "stride": [4, 4], "pad": [0] * 4}
    x, result = block.input("FP32", (1, 4, 4, 2)), ("FP32", (1, 1, 1, 2))
    if reduction == "max":
        x = block.op("MAX_POOL2D", [x], result, nan_mode="PROPAGATE", **window)
    else:
        x = block.op(
            "AVG_POOL2D",
            [x, make_scalar(0, "f4"), make_scalar(0, "f4")],
            result,
            acc_type="FP32",
            **window,
        )
    return make_tosa_file(block.set_outputs(block.op("RESHAPE", [x, [-1, 2]], ("FP32", (1, 2)))))


@pytest.mark.parametrize("size", [(2, 3), (5, 6), (8, 8)])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    "build", [build_tflite_classifier, build_onnx_classifier, build_tosa_classifier]
)
def test_global_pool_stays_global(build, reduction, size, tmp_path):
    x = generate_normal(1, *size, 2)
    program = wb.load(build(reduction), shapes=[x.shape]).compile("reference")
    reloaded = wb.load_program(program.save(tmp_path / "resized.wbp"))
    for result in (program.run(x), reloaded.run(x)):
        np.testing.assert_allclose(result.arrays[0], REDUCTIONS[reduction](x, (1, 2)), atol=1e-6)


def test_global_pool_in_qdq_group_stays_global():
    text = """g (int8[1,2,4,4] x) => (int8[1,2,1,1] y) {
        real = DequantizeLinear (x, scale, zero)
        pooled = MaxPool <kernel_shape=[4,4]> (real)
        y = QuantizeLinear (pooled, scale, zero)
    }"""
    x = np.arange(72, dtype=np.int8).reshape(1, 2, 6, 6)
    model = wb.load(make_proto(text, scale=np.float32(0.1), zero=np.int8(0)), shapes=[x.shape])
    assert model.run(x, "onnxruntime").arrays[0].ravel().tolist() == [35, 71]


def test_consecutive_global_pools_are_resized_and_local_pools_are_not():
    def add_ops(b, x):
        for _ in range(2):
            x = b.mul(x, b.average_pool_2d(x, filter=x.shape[1:3], padding="valid"))
            x = b.max_pool_2d(x, filter=2, stride=2)
        return x

    x = generate_normal(1, 16, 12, 2)
    resized = wb.load(build_tflite(add_ops, (1, 8, 8, 2)), shapes=[x.shape])
    (expected,) = external_runtimes.make_litert_runner(build_tflite(add_ops, x.shape))([x])
    np.testing.assert_array_equal(external_runtimes.make_litert_runner(resized)([x])[0], expected)


def test_pool_over_one_whole_axis_is_resized_on_that_axis():
    data = build_tflite(lambda b, x: b.max_pool_2d(x, filter=(4, 1), padding="valid"))
    assert wb.load(data, shapes=[(1, 9, 5, 2)]).outputs[0].shape == (1, 1, 5, 2)


def test_resized_dimensions_do_not_become_dynamic():
    model = wb.load(build_tflite_classifier("max", dynamic=[0]), shapes=[(1, 6, 6, 2)])
    for resized in (model, wb.load(model.to_bytes())):
        assert resized.run(generate_normal(3, 6, 6, 2), "reference").arrays[0].shape == (3, 2)
        with pytest.raises(wb.InputError, match="any×6×6×2"):
            resized.run(generate_normal(1, 12, 12, 2), "reference")


@pytest.mark.parametrize(
    ("op_type", "add_ops", "shape"),
    [
        ("RESHAPE", lambda b, x: b.reshape(x, [-1, 32]), (1, 8, 8, 2)),
        ("RESHAPE", lambda b, x: b.reshape(x, [1, -1]), (3, 4, 4, 2)),
        ("RESHAPE", lambda b, x: b.reshape(x, [1, -1, 8]), (1, 8, 8, 2)),
        ("RESHAPE", lambda b, x: b.reshape(x, [1, 4, 8]), (1, 2, 8, 2)),
        (
            "FULLY_CONNECTED",
            lambda b, x: b.fully_connected(x, generate_normal(3, 32), None),
            (1, 8, 8, 2),
        ),
        ("RESIZE_BILINEAR", lambda b, x: b.resize_bilinear(x, [8, 8]), (1, 6, 6, 2)),
        ("SLICE", lambda b, x: b.slice(x, [0, 0, 0, 0], [1, 4, 4, 1]), (1, 6, 6, 2)),
        ("SLICE", lambda b, x: b.slice(x, [0, 2, 0, 0], [-1] * 4), (1, 2, 4, 2)),
        (
            "TRANSPOSE_CONV",
            lambda b, x: b.transpose_conv([1, 8, 8, 2], generate_normal(2, 2, 2, 2), x, stride=2),
            (1, 6, 6, 2),
        ),
        ("MAX_POOL_2D", lambda b, x: b.max_pool_2d(x, filter=3, padding="valid"), (1, 2, 2, 2)),
    ],
)
def test_op_with_fixed_size_is_rejected(op_type, add_ops, shape):
    with pytest.raises(wb.InputError, match=f"cannot take inputs of .*op 0 {op_type}"):
        wb.load(build_tflite(add_ops), shapes=[shape])


@pytest.mark.parametrize(
    ("node", "constant"), [("Reshape (x, c)", [-1, 32]), ("Resize (x, , , c)", [1, 2, 8, 8])]
)
def test_onnx_op_with_fixed_size_is_rejected(node, constant):
    result = "float[1,32]" if len(constant) == 2 else "float[1,2,8,8]"
    proto = make_proto(
        f"g (float[1,2,4,4] x) => ({result} y) {{ y = {node} }}", c=np.array(constant)
    )
    with pytest.raises(wb.InputError, match=f"op 0 {node.split()[0]}.*original size"):
        wb.load(proto, shapes=[(1, 2, 8, 8)])


@pytest.mark.parametrize(
    ("target", "shape", "expected"),
    [
        ([1, -1, 2], (1, 6, 8, 2), (1, 48, 2)),
        ([-1, 32], (5, 4, 4, 2), (5, 32)),
        ([-1, 2], (1, 6, 8, 2), (48, 2)),
        ([1, -1, 32], (5, 4, 4, 2), (1, 5, 32)),
    ],
)
def test_size_independent_reshape_is_resized(target, shape, expected):
    model = wb.load(build_tflite(lambda b, x: b.reshape(x, target)), shapes=[shape])
    assert model.outputs[0].shape == expected


def test_flattened_global_convolution_is_rejected():
    def add_ops(b, x):
        return b.reshape(b.conv_2d(x, generate_normal(3, 4, 4, 2), None, padding="valid"), [1, -1])

    with pytest.raises(wb.InputError, match=r"op 1 RESHAPE.*1×3×3×3 into 1×27"):
        wb.load(build_tflite(add_ops), shapes=[(1, 6, 6, 2)])


def test_dynamic_size_below_window_is_rejected():
    data = build_tflite(lambda b, x: b.max_pool_2d(x, filter=3, padding="valid"), dynamic=[1, 2])
    with pytest.raises(wb.InputError, match=r"op 0 MAX_POOL_2D.*empty"):
        wb.load(data, shapes=[(1, 2, 2, 2)])


@pytest.mark.parametrize("size", [64, 128, 192])
def test_resized_person_detector_matches_tflite_micro(size):
    model = wb.load(get_shared_model_path("vww_96_int8"), shapes=[(1, size, size, 3)])
    pool = model.network.main.ops[27]
    assert (pool.attributes["filter_height"], model.outputs[0].shape) == (size // 32, (1, 2))
    x = np.random.default_rng(0).integers(-128, 128, (1, size, size, 3), np.int8)
    np.testing.assert_array_equal(
        model.run(x, "reference").arrays, external_runtimes.make_tflm_runner(model)([x])
    )
