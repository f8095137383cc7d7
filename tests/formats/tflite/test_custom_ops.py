"""MediaPipe's transposed convolution, and the output of tflite-micro's compressor."""

import struct
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.external_runtimes import make_tflm_runner
from tests.support.tflm_arena import find_min_arena_size
from workbench.errors import InvalidModelError, ModelFileError, UnsupportedError

SAME, VALID = 1, 2


def build_transpose_conv_bias(size, kernel, stride, padding, output_size, options=None):
    rng, b = np.random.default_rng(0), wb.Builder()
    return b.build(
        b.custom(
            "Convolution2DTransposeBias",
            b.input((1, *size, 3)),
            rng.normal(size=(4, *kernel, 3)).astype(np.float32),
            rng.normal(size=4).astype(np.float32),
            outputs=[b.tensor((1, *output_size, 4))],
            options=struct.pack("<3i", padding, *stride[::-1]) if options is None else options,
        )
    )


@pytest.mark.parametrize(
    "geometry",
    [
        ((4, 6), (2, 2), (2, 2), SAME, (8, 12)),
        ((4, 6), (4, 3), (2, 1), SAME, (8, 6)),
        ((5, 3), (3, 3), (2, 2), SAME, (9, 5)),
        ((5, 3), (3, 3), (2, 2), SAME, (10, 6)),
        ((3, 4), (3, 2), (1, 2), VALID, (5, 8)),
    ],
)
def test_transpose_conv_bias_matches_xnnpack(geometry):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    model = build_transpose_conv_bias(*geometry)
    (x,) = model.prepare().arrays
    interpreter = litert.Interpreter(model_content=model.to_bytes())
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    expected = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.testing.assert_allclose(model.run(x, "reference").arrays[0], expected, atol=1e-5)


def test_transpose_conv_bias_agrees_with_onnxruntime_on_cpu():
    assert build_transpose_conv_bias((4, 6), (4, 3), (2, 1), SAME, (8, 6)).diff().agrees


@pytest.mark.parametrize("options", [b"", struct.pack("<3i", 0, 2, 2), struct.pack("<3i", 1, 0, 2)])
def test_transpose_conv_bias_rejects_invalid_options(options):
    with pytest.raises(InvalidModelError, match="options"):
        build_transpose_conv_bias((4, 4), (2, 2), (2, 2), SAME, (8, 8), options)


def compress_weights(index_bits, is_quantized=True):
    """Return a model whose weights have 2**index_bits values, and the compressor's output."""
    package = "tflite_micro.tensorflow.lite.micro.compression"
    compress, spec = (pytest.importorskip(f"{package}.{name}") for name in ("compress", "spec"))
    rng, b = np.random.default_rng(index_bits), wb.Builder()
    x = b.conv_2d(b.input((1, 6, 6, 5)), rng.normal(size=(7, 3, 3, 5)), rng.normal(size=7))
    x = b.depthwise_conv_2d(x, rng.normal(size=(1, 3, 3, 7)), rng.normal(size=7))
    model = b.build(b.fully_connected(x, rng.normal(size=(3, x.size)), rng.normal(size=3)))
    if is_quantized:
        model = model.quantize(rng.normal(size=(8, 6, 6, 5)).astype(np.float32))
    network, specs = model.network.copy(), []
    for op in network.main.ops:
        weights = op.inputs[1]
        levels = rng.choice(np.arange(-127, 128), 2**index_bits, replace=False)
        weights.data = rng.choice(levels, weights.shape).astype(weights.dtype)
        is_per_channel = weights.quantization and weights.quantization.per_channel
        mode = spec.PerChannel(weights.quantization.axis) if is_per_channel else spec.PerTensor()
        method = spec.LookUpTableCompression(index_bits, mode)
        specs.append(spec.Tensor(subgraph=0, tensor=weights.index, compression=[method]))
    model = wb.Model(network)
    return model, wb.load(bytes(compress.compress(model.to_bytes(), specs)))


pytestmark = pytest.mark.filterwarnings("ignore:Compression of tensor")


@pytest.mark.parametrize("index_bits", range(1, 8))
@pytest.mark.parametrize("is_quantized", [True, False])
def test_compressed_model_equals_the_original(index_bits, is_quantized):
    original, compressed = compress_weights(index_bits, is_quantized)
    assert compressed.model_summary.op_counts["TFLM_DECODE"] == 3
    arrays = original.prepare().arrays
    expected, actual = (m.run(arrays, "reference", capture=True) for m in (original, compressed))
    for op in original.network.main.ops:
        decoded = actual.tensors[f"{op.inputs[1].name}_decoded"]
        np.testing.assert_array_equal(decoded, op.inputs[1].data)
    np.testing.assert_array_equal(actual.arrays[0], expected.arrays[0])


def test_compressed_float_model_quantizes_as_its_original():
    samples = np.random.default_rng(1).normal(size=(1, 6, 6, 5)).astype(np.float32)
    expected, actual = (model.quantize(samples) for model in compress_weights(3, False))
    assert list(actual.ops["type"]) == list(expected.ops["type"])
    assert actual.transform_result.snr_db == expected.transform_result.snr_db


def test_compressed_model_matches_tflm_in_values_and_arena():
    _, model = compress_weights(3)
    arrays = model.prepare().arrays
    for backend in ("cpu", "npu"):
        np.testing.assert_array_equal(
            model.run(arrays, backend).arrays[0], make_tflm_runner(model)(arrays)[0]
        )
    assert model.diff().agrees
    assert model.check_fit(wb.Target("cortex-m4", ram="64KB")).fits
    assert model.plan(target="host").total == find_min_arena_size(model.to_bytes(), arrays, 1 << 16)


@pytest.mark.parametrize(
    ("offset", "value", "error", "message"),
    [
        (0, 1, UnsupportedError, "Huffman"),
        (4, 2, UnsupportedError, "versions 1 and 2"),
        (5, 7, InvalidModelError, "do not hold"),
        (6, 255, InvalidModelError, "outside its lookup table"),
    ],
)
def test_decode_rejects_an_unknown_or_damaged_header(offset, value, error, message):
    network = compress_weights(2)[1].network.copy()
    header = network.main.ops[0].inputs[1]
    header.data = header.data.copy()
    header.data[offset] = value
    with pytest.raises(error, match=message):
        wb.Model(network).compile("reference")


def test_load_names_the_obsolete_form_of_compression():
    b = wb.Builder()
    network = replace(
        b.build(b.relu(b.input((4,)))).network, metadata={"COMPRESSION_METADATA": b"0"}
    )
    with pytest.raises(ModelFileError, match="current compressor"):
        wb.load(wb.Model(network).to_bytes())
