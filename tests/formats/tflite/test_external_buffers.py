"""Constants stored in a file beside the model."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)
X = np.float32([[1, -2, 3, 0.5]])
OFFSET, BUFFER_ID = 64, 1 << 31


def write_model(directory, location="weights.bin", **fields):
    """Write a model as LiteRT's converter does. `fields` override those of its ExternalBuffer."""
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    b = wb.Builder()
    weights = b.constant(WEIGHTS)
    file = external_runtimes.unpack_model(
        b.build(b.fully_connected(b.input((1, 4)), weights, None))
    )
    tensor = file.subgraphs[0].tensors[weights.index]
    file.buffers[tensor.buffer].data = None
    tensor.buffer, tensor.externalBuffer = 0, BUFFER_ID
    file.externalBufferGroups = [schema.ExternalBufferGroupT(name) for name in ("", location)]
    buffer = schema.ExternalBufferT(BUFFER_ID, 1, OFFSET, WEIGHTS.nbytes, "unpacked")
    vars(buffer).update(fields)
    file.externalBuffers = [buffer]
    directory.mkdir(exist_ok=True)
    (directory / "weights.bin").write_bytes(bytes(OFFSET) + WEIGHTS.tobytes())
    path = directory / "model.tflite"
    path.write_bytes(external_runtimes.pack_model(file))
    return path


def test_external_weights_are_counted_and_run(tmp_path):
    model = wb.load(write_model(tmp_path))
    assert model.model_summary.weight_bytes == model.ops["weight_bytes"][0] == WEIGHTS.nbytes
    assert wb.compare(model.run(X, "reference"), X @ WEIGHTS.T)


def test_external_weights_match_litert(tmp_path):
    litert = pytest.importorskip("ai_edge_litert.compiled_model")
    path = write_model(tmp_path)
    compiled = litert.CompiledModel.from_file(str(path))
    inputs, outputs = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    inputs[0].write(X)
    compiled.run_by_index(0, inputs, outputs)
    expected = np.reshape(outputs[0].read(3, np.float32), (1, 3))
    assert wb.compare(wb.load(path).run(X, "reference"), expected)


def test_saved_files_embed_external_weights(tmp_path):
    model = wb.load(write_model(tmp_path))
    (tmp_path / "weights.bin").unlink()
    assert wb.compare(external_runtimes.make_litert_runner(model.to_bytes())([X]), X @ WEIGHTS.T)
    model.compile("reference").save(tmp_path / "program.wbp")
    assert wb.compare(wb.load_program(tmp_path / "program.wbp").run(X), X @ WEIGHTS.T)


@pytest.mark.parametrize("kind", ["relative", "absolute", "symlink"])
def test_load_rejects_file_outside_model_directory(kind, tmp_path):
    outside = tmp_path / "outside.bin"
    outside.write_bytes(bytes(1024))
    location = {"relative": "../outside.bin", "absolute": str(outside), "symlink": "link.bin"}[kind]
    path = write_model(tmp_path / "model", location)
    (path.parent / "link.bin").symlink_to(outside)
    with pytest.raises(wb.ModelFileError, match="outside the model's"):
        wb.load(path)


def test_load_from_bytes_rejects_external_buffers(tmp_path):
    with pytest.raises(wb.ModelFileError, match=r"weights\.bin.*by its path"):
        wb.load(write_model(tmp_path).read_bytes())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"location": "missing.bin"}, "missing.bin.*beside the model"),
        ({"id": 5}, "external buffer 2147483648 is not defined"),
        ({"group": 2}, "group 2 is out of range"),
        ({"offset": OFFSET + 1}, "truncated"),
        ({"offset": 2**64 - 1}, "cannot be read"),
        ({"length": 0}, "length=0"),
        ({"length": 47}, "needs 48 bytes"),
        ({"length": 2**40}, "limits.file_bytes"),
        ({"packing": "tiled"}, "packing='tiled'"),
    ],
)
def test_load_rejects_invalid_external_buffer(fields, cause, tmp_path):
    with pytest.raises(wb.WorkbenchError, match=f"tensor 0 .*{cause}"):
        wb.load(write_model(tmp_path, **fields))
