from functools import cache
from itertools import product

import numpy as np
import pytest

import workbench as wb
from tests.support.external_runtimes import make_litert_runner, make_tflm_runner
from tests.support.shared import get_shared_model_path, get_shared_path
from tests.support.tosa_files import make_conv_layer_file
from workbench.cli import main
from workbench.errors import InputError

TYPES = ("float32", "int8", "uint8", "int16")
SAMPLES = np.random.default_rng(0).normal(size=(16, 6)).astype(np.float32)


def build_float_model():
    b = wb.Builder()
    weights = np.random.default_rng(1).normal(size=(3, 6))
    return b.build(b.fully_connected(b.input((1, 6), name="x"), weights, name="y"))


@cache
def build_int8_model():
    return build_float_model().quantize(SAMPLES)


@pytest.mark.parametrize(("first", "second"), list(product(TYPES, TYPES)))
@pytest.mark.parametrize("make_runner", [make_litert_runner, make_tflm_runner])
def test_cast_io_keeps_real_values_through_any_two_casts(first, second, make_runner):
    source = build_int8_model()
    model = source.cast_io(first, first).cast_io(second, second)
    (x,), (y,) = model.inputs, model.outputs
    assert [(t.name, t.type_name) for t in (x, y)] == [("x", second), ("y", second)]
    assert len(model.ops) == (1 if second == "int8" else 3)
    expected = source.run(SAMPLES[0], "reference")
    real_input = source.inputs[0].dequantize(expected.inputs.arrays[0])
    (actual,) = make_runner(model)(model.prepare(real_input).arrays)
    np.testing.assert_array_equal(
        y.dequantize(actual), source.outputs[0].dequantize(expected.arrays[0])
    )


def test_one_type_for_all_leaves_indices_alone():
    b = wb.Builder()
    x = b.input((1, 4), "int8", scale=0.5, name="x")
    model = b.build(b.relu(x, name="scores"), b.arg_max(x, 1, name="index"))
    index_type = model.outputs[1].type_name
    assert [t.type_name for t in model.cast_io(outputs=np.float32).outputs] == [
        "float32",
        index_type,
    ]
    cast_model = model.cast_io(outputs={"index": "float32", 0: "uint8"})
    scores, index = cast_model.run(np.int8([[0, 9, 3, -1]]), "reference").arrays
    assert (scores.dtype, index.dtype, index.tolist()) == (np.uint8, np.float32, [1.0])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "Give a type"),
        ({"inputs": "int8"}, "no range for int8. Quantize the model first"),
        ({"outputs": "float"}, "takes the types"),
        ({"outputs": {"z": "int8"}}, "the model's outputs are 'y'"),
    ],
)
def test_cast_io_rejects_what_it_cannot_convert(keywords, message):
    with pytest.raises(InputError, match=message):
        build_float_model().cast_io(**keywords)


def test_cast_io_keeps_the_signature_and_takes_images_as_before():
    model = wb.load(get_shared_model_path("tf2_mobilenet_v2_1.0_224_ptq"))
    cast_model = wb.load(model.cast_io("int8", "int8").to_bytes())
    assert "QUANTIZE" not in set(cast_model.ops.type)
    assert cast_model.signatures == model.signatures
    image = get_shared_path("images/cat.bmp")
    expected = model.prepare(image).arrays[0].astype(int) - 128
    np.testing.assert_array_equal(cast_model.prepare(image).arrays[0], expected)


def test_command_takes_a_type_for_each_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_int8_model().save("net.tflite")
    assert main(["cast-io", "net.tflite", "--inputs", "uint8", "--outputs", "y=float32"]) == 0
    model = wb.load("net_cast.tflite")
    assert (model.inputs[0].dtype, model.outputs[0].dtype) == (np.uint8, np.float32)


@pytest.mark.parametrize("make_runner", [make_litert_runner, make_tflm_runner])
def test_int16_model_takes_and_gives_uint8(make_runner):
    b = wb.Builder()
    model = b.build(b.reshape(b.input((1, 3), "int16", scale=1 / 256), [3])).cast_io(
        "uint8", "uint8"
    )
    assert make_runner(model)([np.uint8([[0, 128, 255]])])[0].tolist() == [0, 128, 255]


def test_input_that_is_an_output_keeps_its_name_and_a_repeated_output_has_one_type():
    b = wb.Builder()
    network = b.network(b.relu(b.input((1, 4), "int8", scale=0.5, name="x"), name="y"))
    network.main.outputs = [*network.main.inputs, *network.main.outputs * 2]
    for types in (("uint8", None), (None, "uint8"), ("float32", "float32")):
        model = wb.Model(network).cast_io(*types)
        assert [tensor.name for tensor in model.inputs + model.outputs] == ["x", "x", "y", "y"]
    with pytest.raises(InputError, match="both float32 and uint8 to 'y'"):
        wb.Model(network).cast_io(outputs={1: "float32", 2: "uint8"})


def test_tosa_model_takes_integer_types_but_has_no_scale_for_float32():
    source = wb.load(make_conv_layer_file())
    expected, model = source.run(backend="reference"), source.cast_io("uint8", "uint8")
    (actual,) = make_litert_runner(model)([expected.inputs.arrays[0].view(np.uint8) ^ 128])
    assert np.array_equal(actual, expected.arrays[0].view(np.uint8) ^ 128)
    with pytest.raises(InputError, match="holds no scale"):
        source.cast_io("float32")
