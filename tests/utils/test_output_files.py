"""An output replaces only an earlier output of the same kind, and never a file that it reads."""

import itertools
import shutil
import zipfile

import numpy as np
import onnx
import pytest
from PIL import Image

import workbench as wb
from tests.support.models import make_chain_model, make_floats
from tests.support.shared import ROOT, get_shared_path
from workbench.utils.output_files import OutputKind, write_output


def load_onnx_model():
    header = b'<ir_version: 10, opset_import: ["": 21], producer_name: "other">'
    return wb.load(header + b"g (float[4] x) => (float[4] y) { y = Neg(x) }")


# By file name: a function that writes that kind of output.
WRITERS = {
    "out.html": lambda path, **options: make_chain_model().report(
        path, backend="reference", **options
    ),
    "out.tflite": lambda path, **options: make_chain_model().save(path, **options),
    "out.onnx": lambda path, **options: make_chain_model().save(path, **options),
    "native.onnx": lambda path, **options: load_onnx_model().save(path, **options),
    "out.npz": lambda path, **options: (
        make_chain_model().run(backend="reference").save(path, **options)
    ),
    "out.npy": lambda path, **options: (
        make_chain_model().run(backend="reference").save(path, **options)
    ),
    "out.wbp": lambda path, **options: (
        make_chain_model().compile("reference").save(path, **options)
    ),
    "out.c": lambda path, **options: make_chain_model().export_c(path, **options),
    "out.h": lambda path, **options: make_chain_model().export_c(path, **options),
}


def write_user_file(path):
    """Write a file of the type that the suffix names, as another tool would."""
    match path.suffix:
        case ".tflite":
            shutil.copy(ROOT / "sample_models/mobilenet.tflite", path)
        case ".onnx":
            onnx.save(onnx.load_from_string(load_onnx_model().to_bytes()), path)
        case ".npz":
            np.savez(path, output_0=make_floats(1, 2, 3, 4))
        case ".npy":
            np.save(path, make_floats(1, 2, 3, 4))
        case ".wbp":
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("0.bin", b"data")
        case _:
            path.write_text("<!doctype html>\n/* Written by hand. */")


@pytest.mark.parametrize("name", WRITERS)
def test_output_replaces_a_user_file_only_with_overwrite(tmp_path, name):
    path = tmp_path / name
    write_user_file(path)
    before = path.read_bytes()
    with pytest.raises(wb.InputError, match=rf"{name}: that file exists.*overwrite=True"):
        WRITERS[name](path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]  # not even the other half of a C export
    WRITERS[name](path, overwrite=True)
    assert path.read_bytes() != before


@pytest.mark.parametrize("name", WRITERS)
def test_output_replaces_an_empty_file_and_an_earlier_output(tmp_path, name):
    path = tmp_path / name
    path.touch()
    WRITERS[name](path)
    earlier = path.stat().st_ino
    WRITERS[name](path)
    assert path.stat().st_ino != earlier


def test_output_keeps_an_earlier_output_of_another_kind(tmp_path):
    names = ["out.html", "out.tflite", "out.npz", "out.wbp", "out.c"]
    for name in names:
        WRITERS[name](tmp_path / name)
    (tmp_path / "copies").mkdir()
    for earlier, name in itertools.permutations(names, 2):
        path = shutil.copy(tmp_path / earlier, tmp_path / "copies" / name)
        with pytest.raises(wb.InputError, match="that file exists"):
            WRITERS[name](path)


def test_report_keeps_an_image(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "cat.png")
    with pytest.raises(wb.InputError, match="not a report"):
        make_chain_model().report(tmp_path / "cat.png")
    assert Image.open(tmp_path / "cat.png").size == (4, 4)


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_derived_model_keeps_its_source(tmp_path, monkeypatch, link):
    monkeypatch.chdir(tmp_path)
    path = make_chain_model().save(tmp_path / "model.tflite")
    quantized = wb.load("model.tflite").quantize([make_floats(1, 2, 3, 4)]).shrink()
    monkeypatch.chdir(ROOT)
    if link:
        getattr(path := tmp_path / "link.tflite", link)(tmp_path / "model.tflite")
    with pytest.raises(wb.InputError, match="made from that file"):
        quantized.save(path)
    assert wb.load(path).inputs[0].dtype == np.float32


@pytest.mark.parametrize("wrap", [lambda path: path, lambda path: [path], lambda path: {"x": path}])
def test_result_keeps_its_input_file(tmp_path, wrap):
    path = make_chain_model().run(backend="reference").save(tmp_path / "x.npy")
    with pytest.raises(wb.InputError, match="made from that file"):
        make_chain_model().run(wrap(path), backend="reference").save(path)


def test_program_keeps_the_package_that_it_was_loaded_from(tmp_path):
    path = make_chain_model().compile("reference").save(tmp_path / "model.wbp")
    with pytest.raises(wb.InputError, match="made from that file"):
        wb.load_program(path).save(path)


def test_package_from_release_0_1_counts_as_an_earlier_output(tmp_path):
    path = shutil.copyfile(get_shared_path("released/0.1.0/cpu.wbp"), tmp_path / "model.wbp")
    assert (
        wb.load_program(make_chain_model().compile("reference").save(path)).backend == "reference"
    )


def test_onnx_marker_leaves_the_header_as_it_was():
    header = onnx.load_from_string(load_onnx_model().to_bytes())
    assert header.producer_name == "other"
    assert header.ir_version > 1


def test_output_without_a_marker_can_be_written_again_unchanged(tmp_path):
    kind, path = OutputKind("a model", None), tmp_path / "model.tosa"
    for _ in range(2):
        write_output(path, b"first", kind, [], overwrite=False)
    with pytest.raises(wb.InputError, match="that file exists"):
        write_output(path, b"other", kind, [], overwrite=False)
    assert path.read_bytes() == b"first"
