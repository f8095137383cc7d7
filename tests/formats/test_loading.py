import gc
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_chain_model, make_doubling_loop_model
from tests.support.shared import ROOT
from tests.support.tosa_files import make_conv_layer_file
from workbench.cli import main
from workbench.formats.tflite.writer import write_network


def make_zip_archive(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "{}")
    return file.getvalue()


def write_edited_model(edit):
    network = wb.load("mobilenet.tflite").network.copy()
    edit(network.main)
    return write_network(network)


def make_scale_edit(value):
    def set_scale(graph):
        tensor = graph.ops[2].outputs[0]
        tensor.quantization = replace(tensor.quantization, scales=np.float32([value]))

    return set_scale


def add_cycle(graph):
    graph.ops[1].inputs[0] = graph.ops[2].outputs[0]


def write_recursive_model():
    network = make_doubling_loop_model().network.copy()
    network.main.ops[0].subgraphs = {"cond": 0, "body": 0}
    return write_network(network)


INVALID_FILES = {
    "empty": lambda: b"",
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML": lambda: b"\n<!DOCTYPE html><html></html>",
    "zip": lambda: make_zip_archive("model.tflite"),
    "Keras archive": lambda: make_zip_archive("metadata.json"),
    "load_program": lambda: (ROOT / "tests/runtime/version_1.wbp").read_bytes(),
    "HDF5": lambda: b"\x89HDF\r\n\x1a\n" + bytes(99),
    "TFL9": lambda: make_chain_model().to_bytes().replace(b"TFL3", b"TFL9"),
    "not a TFLite": lambda: b"\x89PNG\r\n" + bytes(99),
    "truncated|cut short": lambda: wb.load("mobilenet.tflite").source.data[:50_000],
    "truncated|cut short|damaged": lambda: make_chain_model().to_bytes("onnx")[:-9],
    "damaged|truncated|cut short": lambda: make_conv_layer_file()[:200],
    "cycle": lambda: write_edited_model(add_cycle),
    "call itself": write_recursive_model,
    "stride": lambda: write_edited_model(lambda graph: graph.ops[0].attributes.update(stride_h=0)),
    "scale": lambda: write_edited_model(make_scale_edit(0)),
    "(?i)nan": lambda: write_edited_model(make_scale_edit(np.nan)),
    "output says": lambda: write_edited_model(
        lambda g: setattr(g.ops[0].outputs[0], "shape", (1, 9, 9, 9))
    ),
    "bytes": lambda: write_edited_model(
        lambda g: setattr(g.ops[0].inputs[1], "shape", (16, 9, 9, 3))
    ),
    "tensor_bytes": lambda: write_edited_model(
        lambda g: setattr(g.inputs[0], "shape", (1, 99999, 99999, 3))
    ),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_file_error_names_file_and_cause(cause, tmp_path, capsys):
    path = tmp_path / "bad.tflite"
    path.write_bytes(INVALID_FILES[cause]())
    for method_name in ("validate", "plan", "run"):
        with pytest.raises(wb.WorkbenchError, match=cause) as error_info:
            getattr(wb.load(path), method_name)()
        assert "bad.tflite" in str(error_info.value)
    assert main(["info", str(path)]) == 2
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("source", ["no/such.tflite", ".", 3, "hf://half", "a\0b"])
def test_load_rejects_non_file_source(source):
    with pytest.raises(wb.ModelFileError):
        wb.load(source)


def test_load_detects_format_by_content(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mon modèle.TFLITE").write_bytes(make_chain_model().to_bytes("onnx"))
    model = wb.load("~/mon modèle.TFLITE")
    assert model.format == "onnx"
    assert wb.load(model.save("~/copy.ONNX")).ops.equals(model.ops)


@pytest.mark.parametrize("limit", ["file_bytes", "ops", "tensor_bytes"])
def test_load_enforces_changed_limit(limit, monkeypatch):
    monkeypatch.setattr(wb.limits, limit, 10)
    with pytest.raises(wb.LimitError, match=f"limits.{limit}"):
        wb.load("mobilenet.tflite")


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    path = make_chain_model().save(tmp_path / "model.tflite")
    original_bytes = path.read_bytes()

    def write_to_full_disk(file, data):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(path), "write_bytes", write_to_full_disk)
    with pytest.raises(wb.InputError, match="No space"):
        make_doubling_loop_model().save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [original_bytes]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_save_writes_to_named_pipe_without_replacing_it(tmp_path):
    pipe = tmp_path / "model.tflite"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        saved = pool.submit(make_chain_model().save, pipe)
        assert pipe.read_bytes() == make_chain_model().to_bytes()
        assert saved.result().is_fifo()


@pytest.mark.parametrize("set_gc_state", [gc.disable, gc.enable])
def test_load_restores_gc_state(set_gc_state):
    set_gc_state()
    try:
        wb.load("mobilenet.tflite").run(backend="reference")
        with pytest.raises(wb.ModelFileError):
            wb.load(b"")
        assert gc.isenabled() == (set_gc_state is gc.enable)
    finally:
        gc.enable()
