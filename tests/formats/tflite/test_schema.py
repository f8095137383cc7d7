"""schema.json against LiteRT's generated module, and the newest types and fields."""

import inspect
import json
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.models import make_chain_model
from tests.support.tflite_schema import GENERATED_MODULE, extract_schema
from workbench.formats.tflite import schema
from workbench.formats.tflite.storage import ELEMENT_TYPES

BACKENDS = ["reference", "cpu", "onnxruntime"]


@pytest.fixture
def generated():
    return pytest.importorskip(GENERATED_MODULE)


@pytest.mark.whole
def test_schema_equals_installed_litert(generated):
    expected = extract_schema(inspect.getsource(generated))
    actual = json.loads(schema.SCHEMA_PATH.read_text())
    assert actual == expected, "Run `python -m tests.support.tflite_schema`."


def test_every_tensor_type_has_a_storage_type():
    assert [element.name for element in ELEMENT_TYPES] == list(schema.get_enum_codes("TensorType"))


def test_load_and_save_import_no_generated_schema():
    program = (
        "import sys; sys.modules.update(tflite=None, ai_edge_litert=None)\n"
        "import workbench as wb; wb.load(wb.load('mobilenet.tflite').to_bytes())"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_option_field_round_trips(generated):
    """Cover each options table, with every field set to a value other than its default."""
    file = external_runtimes.unpack_model(make_chain_model())
    template = file.subgraphs[0].operators[0]
    file.subgraphs.append(generated.SubGraphT(tensors=[]))
    for union_field, union in [
        ("builtinOptions", "BuiltinOptions"),
        ("builtinOptions2", "BuiltinOptions2"),
    ]:
        for name, tag in list(schema.get_enum_codes(union).items())[1:]:
            options = getattr(generated, f"{name}T")()
            for attribute, field in zip(vars(options), schema.get_table(name).fields, strict=True):
                values = {"string": "text", "vector": [1, 0], "scalar": int(not field.default)}
                setattr(options, attribute, values[field.kind])
            op = generated.OperatorT(inputs=template.inputs, outputs=template.outputs)
            vars(op).update({union_field: options, f"{union_field}Type": tag})
            file.subgraphs[0].operators.append(op)
    data = external_runtimes.pack_model(file)
    assert external_runtimes.read_normalized_content(
        wb.load(data).to_bytes()
    ) == external_runtimes.read_normalized_content(data)


def test_load_names_newest_builtin(generated):
    file = external_runtimes.unpack_model(make_chain_model())
    file.operatorCodes[0].builtinCode = generated.BuiltinOperator.STABLEHLO_CASE
    assert wb.load(external_runtimes.pack_model(file)).ops["type"][0] == "STABLEHLO_CASE"


def test_compile_rejects_quant_spec(generated):
    b = wb.Builder()
    file = external_runtimes.unpack_model(
        b.build(b.fully_connected(b.input((1, 2)), np.eye(2), None))
    )
    file.subgraphs[0].operators[0].builtinOptions.quantSpec = [1, 2, 3]
    with pytest.raises(wb.UnsupportedError, match="quant_spec"):
        wb.load(external_runtimes.pack_model(file)).compile("reference")


@pytest.mark.parametrize(
    ("dtype", "values", "byte_count"),
    [
        ("int2", [-2, 1, 0, -1, 1], 2),
        ("uint4", [15, 1, 0, 8, 7], 3),
        ("bfloat16", [1.5, -2, 0, 64, 3], 10),
        ("float8_e4m3fn", [1.5, -2, 0, 64, 3], 5),
        ("float8_e5m2", [1.5, -2, 0, 64, 3], 5),
    ],
)
def test_constants_of_new_types_round_trip(generated, dtype, values, byte_count):
    b = wb.Builder()
    data = b.build(b.cast(b.constant(values, dtype), dtype="float32")).to_bytes()
    stored_type = external_runtimes.unpack_model(data).subgraphs[0].tensors[0].type
    assert stored_type == getattr(generated.TensorType, dtype.upper())
    model = wb.load(data)
    assert model.model_summary.weight_bytes == byte_count
    assert model.run(backend="reference").outputs[0].tolist() == values
    assert model.to_bytes() == data


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [
        ("QUANTIZE", "int4"),
        ("QUANTIZE", "uint4"),
        ("CAST", "int4"),
        ("CAST", "uint4"),
        ("CAST", "int2"),
    ],
)
def test_packed_result_saturates_like_litert(generated, op_type, dtype, backend):
    b = wb.Builder()
    x, container = b.input((8,)), "uint8" if dtype == "uint4" else "int8"
    if op_type == "QUANTIZE":
        result = b.dequantize(b.quantize(x, dtype=container, scale=1, zero_point=1))
    else:
        result = b.cast(b.cast(x, dtype=container), dtype="float32")
    file = external_runtimes.unpack_model(b.build(result))
    file.subgraphs[0].tensors[1].type = getattr(generated.TensorType, dtype.upper())
    data, inputs = (
        external_runtimes.pack_model(file),
        [np.float32([-100, -9.6, -2.6, 0, 1.2, 6.7, 16, 100])],
    )
    assert wb.compare(
        wb.load(data).run(inputs, backend), external_runtimes.make_litert_runner(data)(inputs)
    )


def test_hybrid_op_rejects_uint4_weights():
    b = wb.Builder()
    weights = b.constant([[0, 15]], "uint4", scale=0.5, zero_point=8)
    with pytest.raises(wb.UnsupportedError, match="uint4"):
        b.build(b.fully_connected(b.input((1, 2)), weights, None)).compile("reference")


def test_float8_scale_round_trips_and_compile_rejects_it(generated):
    b = wb.Builder()
    file = external_runtimes.unpack_model(
        b.build(b.dequantize(b.constant([1, 2], "float8_e4m3fn")))
    )
    file.subgraphs[0].tensors[0].quantization = generated.QuantizationParametersT(scale=[0.5])
    data = external_runtimes.pack_model(file)
    assert external_runtimes.read_normalized_content(
        wb.load(data).to_bytes()
    ) == external_runtimes.read_normalized_content(data)
    with pytest.raises(wb.UnsupportedError, match="float8_e4m3fn with a scale"):
        wb.load(data).compile("reference")


@pytest.mark.parametrize(("dtype", "version"), [("int4", 6), ("int2", 7), ("uint4", 8)])
def test_packed_type_raises_op_version(dtype, version):
    b = wb.Builder()
    data = b.build(b.dequantize(b.constant([0, 1], dtype, scale=0.5))).to_bytes()
    assert external_runtimes.unpack_model(data).operatorCodes[0].version == version
    assert external_runtimes.make_litert_runner(data)([])[0].tolist() == [0, 0.5]
