"""Block-wise quantized weights, against LiteRT."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.tflite_blockwise import make_blockwise_file

BLOCK_SHAPE = {"blockShape": [1, 32], "blockSize": 0}
MULTI_AXIS = {"quantizedDimensions": [0, 1]}


def make_input(model):
    (tensor,) = model.inputs
    if tensor.dtype == np.int32:
        return np.int32([7, 0, 3])
    return np.random.default_rng(1).normal(size=tensor.shape).astype(np.float32)


def run_litert(data, x):
    """Use the builtin kernels: the reference resolver lacks block-wise FULLY_CONNECTED."""
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    resolver = litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = litert.Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize("backend", ["reference", "cpu", "onnxruntime"])
@pytest.mark.parametrize(
    ("op_type", "dtype", "details", "attributes"),
    [
        ("FULLY_CONNECTED", "int4", None, {}),
        ("FULLY_CONNECTED", "int4", None, {"activation": "RELU"}),
        ("FULLY_CONNECTED", "int2", BLOCK_SHAPE, {}),
        ("FULLY_CONNECTED", "int4", BLOCK_SHAPE, {"asymmetric_quantize_inputs": True}),
        ("EMBEDDING_LOOKUP", "int4", None, {}),
        ("EMBEDDING_LOOKUP", "int2", None, {}),
        ("DEQUANTIZE", "int8", BLOCK_SHAPE, {}),
    ],
)
def test_blockwise_results_equal_litert(op_type, dtype, details, attributes, backend):
    data = make_blockwise_file(op_type, dtype, details, **attributes)
    model = wb.load(data)
    x = make_input(model)
    assert wb.compare(model.run(x, backend), run_litert(data, x))


def test_model_summary_counts_weights_scales_and_macs():
    summary = wb.load(make_blockwise_file("FULLY_CONNECTED")).model_summary
    unused, scales, weights, bias = 2 * 4, 16 * 2, 8 * 64 // 2, 8 * 4
    assert summary.weight_bytes == unused + scales + weights + bias
    assert (summary.macs, summary.problems) == (3 * 8 * 64, [])


def test_op_table_counts_scales():
    scales, weights, bias = 16 * 2, 8 * 64 // 2, 8 * 4
    table = wb.load(make_blockwise_file("FULLY_CONNECTED")).ops
    assert table["weight_bytes"].tolist() == [scales + weights + bias]


def test_weight_bytes_counts_shared_buffers_once():
    data = make_blockwise_file("FULLY_CONNECTED")
    file = external_runtimes.unpack_model(data)
    file.subgraphs *= 2
    assert (
        wb.load(external_runtimes.pack_model(file)).model_summary.weight_bytes
        == wb.load(data).model_summary.weight_bytes
    )


@pytest.mark.parametrize("details", [None, BLOCK_SHAPE, MULTI_AXIS, {"zeroPoints": 0}])
def test_saved_file_equals_source(details):
    data = make_blockwise_file("FULLY_CONNECTED", details=details)
    network = wb.load(data).network
    for model in (wb.Model(network), wb.Model(network.copy())):
        assert external_runtimes.read_normalized_content(
            model.to_bytes()
        ) == external_runtimes.read_normalized_content(data)


@pytest.mark.parametrize("removed_count", [1, 2], ids=["scales move", "scales are removed"])
def test_saved_scales_survive_removing_unused_tensors(removed_count):
    data = make_blockwise_file("FULLY_CONNECTED")
    network = wb.load(data).network.copy()
    del network.main.tensors[:removed_count]
    network.main.renumber()
    network.signatures.clear()
    model = wb.Model(network)
    x = make_input(model)
    assert np.array_equal(run_litert(model.to_bytes(), x), run_litert(data, x))


def test_shrink_preserves_scales():
    data = make_blockwise_file("FULLY_CONNECTED")
    saved = wb.load(data).shrink().to_bytes()
    x = make_input(wb.load(saved))
    assert np.array_equal(run_litert(saved, x), run_litert(data, x))
    wb.load(saved).plan()


def test_quantize_uses_dequantized_weights():
    data = make_blockwise_file("FULLY_CONNECTED")
    model = wb.load(data)
    x = make_input(model)
    quantized = wb.load(model.quantize([x]).to_bytes())
    actual = quantized.outputs[0].dequantize(quantized.run(x, "reference").outputs[0])
    expected = run_litert(data, x)
    assert np.abs(actual - expected).max() < 0.03 * np.abs(expected).max()


@pytest.mark.parametrize(
    ("op_type", "details", "cause"),
    [
        ("BATCH_MATMUL", None, "block-wise quantization, which is supported only for"),
        ("FULLY_CONNECTED", MULTI_AXIS, "multi-axis quantization"),
        ("FULLY_CONNECTED", {"zeroPoints": 0}, "with zero points"),
        ("FULLY_CONNECTED", {"blockShape": [4, 8]}, "16 scales for blocks of 4×8 in 8×64"),
        ("FULLY_CONNECTED", {"blockSize": 16}, "16 scales for blocks of 16 in 8×64"),
    ],
)
def test_compile_rejects_unsupported_quantization_details(op_type, details, cause):
    model = wb.load(make_blockwise_file(op_type, details=details))
    with pytest.raises(wb.UnsupportedError, match=f"{op_type}.*{cause}"):
        model.compile("reference")


@pytest.mark.parametrize(
    ("details", "cause"),
    [
        ({"scales": 99}, "tensor 99 is out of range"),
        ({"scales": -1}, "no scales tensor"),
        ({"blockSize": 0}, "block size is 0"),
    ],
)
def test_load_rejects_invalid_quantization_details(details, cause):
    with pytest.raises(wb.InvalidModelError, match=f"tensor 2 .*{cause}"):
        wb.load(make_blockwise_file("FULLY_CONNECTED", details=details))
