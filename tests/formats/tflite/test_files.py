"""Reading and writing: round trips, tensor encodings and malformed files."""

import io
import zipfile

import numpy as np
import pytest
from flatbuffers import flexbuffers

import workbench as wb
from tests.support import external_runtimes
from tests.support.models import (
    make_accumulator_model,
    make_chain_model,
    make_doubling_loop_model,
    make_floats,
    make_model_with_custom_op,
)
from tests.support.random_graphs import RandomGraphBuilder, make_random_inputs
from tests.support.tflite_makers import add_lstm_operands

BACKENDS = ["reference", "cpu", "onnxruntime"]


def edit_file(model, edit):
    """Return the model's file after `edit(file, first_graph)`."""
    file = external_runtimes.unpack_model(model)
    edit(file, file.subgraphs[0])
    return external_runtimes.pack_model(file)


def make_conv_model():
    """Tensors 0 to 4: input, weights, bias, the convolution's result and the pool's."""
    gen = RandomGraphBuilder(0)
    return wb.Model(gen.b.network(gen.add_pool(gen.add_conv(gen.input(1, 8, 8, 3), 4, (3, 3)))))


def test_converted_model_round_trips(tmp_path):
    model = wb.load("mobilenet.tflite")
    saved = model.save(tmp_path / "copy.tflite")
    assert external_runtimes.read_normalized_content(
        saved.read_bytes()
    ) == external_runtimes.read_normalized_content(model.source.data)
    reloaded = wb.load(saved)
    assert reloaded.labels == model.labels and len(reloaded.labels) >= 10
    assert "TFLITE_METADATA" in reloaded.network.metadata
    assert reloaded.to_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    "make", [make_accumulator_model, make_doubling_loop_model, make_conv_model]
)
def test_file_from_litert_writer_round_trips(make):
    def set_names_and_version(file, graph):
        file.description, graph.name, graph.tensors[0].name = "für dich", "g", "entrée"
        file.operatorCodes[0].version = 9

    data = edit_file(make(), set_names_and_version)
    assert external_runtimes.read_normalized_content(
        wb.load(data).to_bytes()
    ) == external_runtimes.read_normalized_content(data)


def test_copied_graph_saves_each_intermediate_once():
    def add_intermediate(file, graph):
        graph.operators[0].intermediates = [2]

    data = edit_file(make_conv_model(), add_intermediate)
    saved = wb.Model(wb.load(data).network.copy()).to_bytes()
    assert external_runtimes.read_normalized_content(
        saved
    ) == external_runtimes.read_normalized_content(data)


def test_metadata_custom_options_and_attachments_round_trip():
    network = make_model_with_custom_op(
        "Mine", options={"gain": 2.5, "mode": "soft"}
    ).network.copy()
    network.metadata["note"] = b"\0\1\2"
    file = io.BytesIO(wb.Model(network).to_bytes())
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", "a\nb\nc\nd\n")
        archive.writestr("vocabulary.bin", b"\xff" * 999)
    saved = wb.load(file.getvalue()).to_bytes()
    model = wb.load(saved)
    assert model.labels == list("abcd")
    assert model.network.metadata["note"] == b"\0\1\2"
    assert zipfile.ZipFile(io.BytesIO(saved)).read("vocabulary.bin") == b"\xff" * 999
    options = external_runtimes.unpack_model(saved).subgraphs[0].operators[1].customOptions
    assert flexbuffers.Loads(options.tobytes()) == {"gain": 2.5, "mode": "soft"}


def test_load_reads_weights_after_flatbuffer():
    model, start = make_conv_model(), 1 << 14
    weights = model.network.main.tensors[1].data.tobytes()

    def move_buffer_after_flatbuffer(file, graph):
        buffer = file.buffers[graph.tensors[1].buffer]
        buffer.data, buffer.offset, buffer.size = None, start, len(weights)

    data = edit_file(model, move_buffer_after_flatbuffer).ljust(start, b"\0") + weights
    assert wb.compare(
        wb.load(data).run(backend="reference"), model.run(backend="reference"), steps=0
    )
    with pytest.raises(wb.ModelFileError, match="truncated"):
        wb.load(data[:-1])


def make_two_signature_model():
    b = wb.Builder(signature="scale")
    b.output(doubled=b.mul(b.input((2,), name="x"), 2.0))
    other = b.subgraph(signature="subtract")
    other.output(gap=other.sub(other.input((2,), name="high"), other.input((2,), name="low")))
    return b.build()


@pytest.mark.parametrize("backend", BACKENDS)
def test_signature_runs_with_its_tensor_names(backend):
    model = wb.load(make_two_signature_model().to_bytes())
    assert model.signatures == ["scale", "subtract"]
    program, inputs = model.compile(backend), {"low": make_floats(1, 2), "high": make_floats(5, 9)}
    assert program.run({"x": make_floats(1, 2)}).outputs["doubled"].tolist() == [2, 4]
    assert program.run(inputs, signature="subtract").outputs["gap"].tolist() == [4, 7]
    assert model.run(inputs, backend, signature="subtract").outputs["gap"].tolist() == [4, 7]


def test_saved_signatures_run_on_litert():
    module = pytest.importorskip("ai_edge_litert.interpreter")
    interpreter = module.Interpreter(model_content=make_two_signature_model().to_bytes())
    run = interpreter.get_signature_runner("subtract")
    assert run(low=make_floats(1, 2), high=make_floats(5, 9))["gap"].tolist() == [4, 7]


def make_dynamic_model():
    """Flatten all but the batch axis by a computed shape, as converters write it."""
    gen = RandomGraphBuilder(0, "float32")
    b = gen.b
    x = gen.add_conv(b.input((None, None, 4, 3), name="x"), 2, (3, 3))
    batch = b.strided_slice(b.shape(x), [0], [1], [1], shrink_axis_mask=1)
    return wb.Model(b.network(b.reshape(x, b.pack(batch, -1))))


@pytest.mark.parametrize("backend", BACKENDS)
def test_dynamic_dimensions_match_input_shapes(backend):
    data = make_dynamic_model().to_bytes()
    program = wb.load(data).compile(backend)
    for shape in [(2, 5, 4, 3), (1, 1, 4, 3), (3, 2, 4, 3)]:
        x = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
        expected = external_runtimes.capture_on_litert(data, [x])[program.model.outputs[0].index]
        assert wb.compare(program.run(x), expected)
    with pytest.raises(wb.InputError, match="1×1×5×3"):
        program.run(np.zeros((1, 1, 5, 3), np.float32))


def test_load_with_shapes_resizes_every_tensor():
    model = wb.load(make_dynamic_model().to_bytes(), shapes={"x": (3, 7, 4, 3)})
    assert (model.outputs[0].shape, model.outputs[0].signature) == ((3, 56), (-1, -1))
    assert wb.load(model.to_bytes()).outputs[0].shape == (3, 56)
    assert model.plan().size >= 3 * 7 * 4 * (3 + 2) * 4


@pytest.mark.parametrize("backend", BACKENDS)
def test_scalar_and_empty_tensors_run(backend):
    b = wb.Builder()
    empty, scalar = b.input((0, 3)), b.input(())
    rows = b.fully_connected(b.add(empty, scalar), np.ones((2, 3), np.float32), None)
    model = wb.load(b.build(b.softmax(rows), b.sum(rows, [0]), b.neg(scalar)).to_bytes())
    result = model.run([np.zeros((0, 3), np.float32), np.float32(3)], backend)
    assert wb.compare(result, [np.zeros((0, 2), np.float32), make_floats(0, 0), np.float32(-3)])


def test_int4_is_packed_low_nibble_first():
    b = wb.Builder()
    values = b.constant([-8, 7, -1, 2, 3], "int4", scale=0.5)
    model = wb.load(b.build(b.dequantize(values)).to_bytes())
    file = external_runtimes.unpack_model(model)
    assert file.buffers[file.subgraphs[0].tensors[0].buffer].data.tolist() == [0x78, 0x2F, 0x03]
    assert model.run(backend="reference").outputs[0].tolist() == [-4, 3.5, -0.5, 1, 1.5]


def make_block_sparse_file(columns=(1, 0)):
    """Return a file whose output is a 4×4 matrix with two 2×2 blocks, in block `columns`."""
    b = wb.Builder()
    model = b.build(b.densify(b.constant(np.eye(4, dtype=np.float32), sparse=True)))

    def store_blocks(file, graph):
        sparsity = graph.tensors[0].sparsity
        dense, compressed = sparsity.dimMetadata
        dense.denseSize = 2
        compressed.arraySegments.values, compressed.arrayIndices.values = [0, 1, 2], list(columns)
        sparsity.dimMetadata = [dense, compressed, dense, dense]
        sparsity.traversalOrder, sparsity.blockMap = [0, 1, 2, 3], [0, 1]
        file.buffers[graph.tensors[0].buffer].data = make_floats(*range(1, 9)).view(np.uint8)

    return edit_file(model, store_blocks)


def test_block_sparse_constant_round_trips():
    data = make_block_sparse_file()
    expected = np.float32([[0, 0, 1, 2], [0, 0, 3, 4], [5, 6, 0, 0], [7, 8, 0, 0]])
    assert wb.compare(external_runtimes.make_litert_runner(data)([]), expected)
    assert wb.compare(wb.load(data).run(), expected)
    assert external_runtimes.read_normalized_content(
        wb.load(data).to_bytes()
    ) == external_runtimes.read_normalized_content(data)
    with pytest.raises(wb.InvalidModelError, match="sparse indices are out of range"):
        wb.load(make_block_sparse_file(columns=(1, 2)))


def test_load_accepts_bias_with_weights_axis():
    model = make_conv_model()
    data = edit_file(
        model, lambda _, g: setattr(g.tensors[2].quantization, "quantizedDimension", 3)
    )
    inputs = make_random_inputs(model.network)
    assert wb.compare(
        wb.load(data).run(inputs), external_runtimes.make_tflm_runner(data)(inputs), steps=0
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_load_accepts_zero_scale_on_zeros(backend):
    """Converters write the initial state of an unrolled int16 GRU this way."""
    b = wb.Builder()
    x, zeros = b.input((2,), "int16", scale=0.5), b.fill([2], b.constant(0, "int16", scale=1))
    product = b.mul(x, zeros, scale=0.5)

    def zero_scales(file, graph):
        for tensor in graph.tensors[1 : zeros.index + 1]:
            if tensor.quantization:
                tensor.quantization.scale = [0.0]

    data, inputs = (
        edit_file(b.build(b.add(x, product, scale=0.25)), zero_scales),
        [np.int16([3, -4])],
    )
    assert wb.compare(
        wb.load(data).run(inputs, backend),
        external_runtimes.make_litert_runner(data)(inputs),
        steps=0,
    )


@pytest.mark.parametrize("executor", ["graph", "vm"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_state_dequantized_from_float16_persists(backend, executor):
    gen = RandomGraphBuilder(0, "float32")
    b, x = gen.b, gen.input(1, 3, 5)
    state = [b.dequantize(b.constant(np.full((1, 4), first), "float16")) for first in (0.5, -1)]
    weights = add_lstm_operands(gen, x, 4, [])[0]
    network = b.network(b.unidirectional_sequence_lstm(x, *weights, *state, activation="TANH"))
    for tensor in state:
        network.main.tensors[tensor.index].is_variable = True
    data, inputs = wb.Model(network).to_bytes(), make_random_inputs(network)
    program, litert = (
        wb.load(data).compile(backend, executor=executor),
        external_runtimes.make_litert_runner(data),
    )
    expected = [litert(inputs)[0] for _ in range(2)]
    assert not wb.compare(*expected)
    assert wb.compare([program.run(inputs).outputs[0] for _ in range(2)], expected)
    program.reset()
    assert wb.compare(program.run(inputs), expected[0])


def test_compile_lists_all_unsupported_ops():
    def set_unsupported_codes(file, graph):
        file.operatorCodes[0].builtinCode, file.operatorCodes[2].builtinCode = 33, 999

    model = wb.load(edit_file(make_chain_model(), set_unsupported_codes))
    assert model.plan().size
    with pytest.raises(
        wb.UnsupportedError, match=r"(?s)op 0 EMBEDDING_LOOKUP_SPARSE.*op 2 BUILTIN_999"
    ):
        model.compile()


@pytest.mark.parametrize("backend", BACKENDS)
def test_tensor_written_twice_holds_latest_values(backend):
    b = wb.Builder()
    first = b.neg(x := b.input((2,)))
    incremented, second = b.add(first, 1.0), b.square(x)

    def reuse_tensor(file, graph):
        graph.operators[2].outputs = [first.index]
        graph.operators[3].inputs = [incremented.index, first.index]

    model = wb.load(edit_file(b.build(b.mul(incremented, second)), reuse_tensor))
    assert model.run(make_floats(2, 3), backend).outputs[0].tolist() == [-4, -18]


def make_field_setter(path, value):
    """Return an edit that sets a field, such as "tensors.0.shape", of the graph or the file."""

    def set_field(file, graph):
        *parents, field_name = path.split(".")
        item = graph if hasattr(graph, path.split(".")[0]) else file
        for key in parents:
            item = item[int(key)] if key.isdigit() else getattr(item, key)
        setattr(item, field_name, value)

    return set_field


MALFORMED_FIELDS = [
    ("version", 4, "schema version is 4"),
    ("inputs", [5], "tensor 5 is out of range"),
    ("outputs", [-1], "tensor -1 is out of range"),
    ("operators.0.inputs", [0, 99, 2], "op 0: tensor 99 is out of range"),
    ("operators.0.inputs", [0, -2, 2], "op 0: tensor -2 is out of range"),
    ("operators.0.opcodeIndex", 7, "operator code 7 is out of range"),
    ("tensors.1.buffer", 99, "buffer 99 is out of range"),
    ("tensors.1.type", 99, "type 99 is out of range"),
    ("operators.0.inputs", [4, 1, 2], "cycle"),
    ("operators.1.inputs", [4], "cycle"),
    ("operators.0.inputs", [0], "input 1 is missing"),
    ("operators.0.inputs", [0, -1, 2], "input 1 is missing"),
    ("operators.1.outputs", [], "no output|never written"),
    ("tensors.1.buffer", 0, "never written"),
    ("tensors.1.shape", [4, 3, 3, 4], "needs 144 bytes; the buffer has 108"),
    ("tensors.0.shape", [1, -8, 8, 3], "negative dimension"),
    ("tensors.1.shape", [2**30, 2**30, 2**30, 0], "impossibly large"),
    ("tensors.1.quantization.scale", [1, 0, 1, 1], "scale of 0"),
    ("tensors.0.shape", [1, 8, 8], "rank|dimensions"),
    ("tensors.0.shape", [1, 8, 8, 5], "channels"),
    ("tensors.3.shape", [1, 9, 8, 4], "gives int8 1×8×8×4, but its output says int8 1×9×8×4"),
    ("tensors.4.type", 0, "its output says float32"),
    ("operators.0.builtinOptions.strideH", 0, "stride"),
    ("operators.1.builtinOptions.strideW", -1, "stride"),
    ("operators.0.builtinOptions.dilationWFactor", 0, "dilation"),
    ("operators.1.builtinOptions.filterWidth", 0, "kernel"),
    ("operators.0.builtinOptions.padding", 7, "padding"),
    ("tensors.3.quantization.scale", [0.0], "scale of 0"),
    ("tensors.3.quantization.scale", [-1.0], "scale of -1"),
    ("tensors.3.quantization.scale", [np.nan], "scale of nan"),
    ("tensors.1.quantization.scale", [1, 1, np.inf, 1], "scale of inf"),
    ("tensors.1.quantization.quantizedDimension", 1, "4 scales do not match axis 1"),
    ("tensors.1.quantization.zeroPoint", [0, 0], "4 scales but 2 zero points"),
    ("tensors.3.quantization.zeroPoint", [300], "zero point"),
    ("tensors.3.quantization", None, "has no scale"),
]


@pytest.mark.parametrize(
    ("path", "value", "cause"), MALFORMED_FIELDS, ids=lambda item: str(item)[:40]
)
def test_malformed_file_raises_before_running(path, value, cause, tmp_path):
    file = tmp_path / "malformed.tflite"
    file.write_bytes(edit_file(make_conv_model(), make_field_setter(path, value)))
    for method_name in ("validate", "plan", "compile"):
        with pytest.raises(wb.WorkbenchError, match=rf"malformed\.tflite.*({cause})"):
            getattr(wb.load(file), method_name)()


@pytest.mark.parametrize(
    ("make", "path", "cause"),
    [
        (make_doubling_loop_model, "operators.0.builtinOptions.bodySubgraphIndex", "subgraph 9"),
        (make_two_signature_model, "signatureDefs.1.subgraphIndex", "subgraph 9"),
        (make_two_signature_model, "signatureDefs.0.outputs.0.tensorIndex", "tensor 9"),
    ],
)
def test_load_rejects_out_of_range_subgraph_and_signature_indices(make, path, cause):
    with pytest.raises(wb.InvalidModelError, match=f"{cause} is out of range"):
        wb.load(edit_file(make(), make_field_setter(path, 9)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("index", [4, -5, 2**31 - 1])
def test_gather_raises_on_out_of_range_index(backend, index):
    b = wb.Builder()
    model = b.build(b.gather(b.constant(make_floats(1, 2, 3, 4)), b.input((1,), "int32")))
    with pytest.raises(wb.UnpredictableError, match=r"(?i)gather"):
        model.run(np.int32([index]), backend)
