import zipfile
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support.models import (
    ALL_BACKENDS,
    make_chain_model,
    make_floats,
    make_model_with_custom_op,
)
from tests.support.shared import get_shared_model_path, get_shared_path
from tests.support.tosa_files import make_conv_layer_file
from workbench.runtime.package import Package
from workbench.runtime.serialization import deserialize, serialize


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.wbp"


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_loaded_package_matches_original_program(backend, path):
    program = wb.load("mobilenet.tflite", labels=list("abcdefghijkl")).compile(backend)
    program.save(path)
    loaded, image = wb.load_program(path), wb.sample_pictures()[0]
    assert loaded.backend == backend
    assert loaded.run(image).top_k().table.equals(program.run(image).top_k().table)


@pytest.mark.whole
@pytest.mark.parametrize("options", [{"sram": "min"}, {"cascades": [wb.Cascade([0, 1], stripe=4)]}])
def test_package_preserves_schedule(options, path):
    program = wb.load("mobilenet.tflite").compile("npu", accelerator="ethos-u55-64", **options)
    loaded = wb.load_program(program.save(path))
    assert loaded.schedule.table.equals(program.schedule.table)
    assert loaded.schedule.sram == program.schedule.sram


@pytest.mark.parametrize(
    "make_file",
    [lambda: make_conv_layer_file(-1), lambda: make_chain_model((None, 2)).to_bytes("onnx")],
)
def test_other_formats_keep_their_shapes(make_file, path):
    shape = (3, *wb.load(make_file()).inputs[0].shape[1:])
    program = wb.load(make_file(), shapes=[shape]).compile()
    loaded = wb.load_program(program.save(path))
    assert loaded.model.inputs[0].shape == shape
    np.testing.assert_equal(loaded.run().arrays, program.run().arrays)


def test_packaged_mobilenet_classifies_cat(path):
    wb.load(get_shared_model_path("mobilenet_v1_0.25_128_quant")).compile().save(path)
    assert (
        283
        in wb.load_program(path).run(get_shared_path("images/cat.bmp")).top_k(5).table["id"].values
    )


def test_package_contains_only_manifest_and_model(path, tmp_path):
    model = make_chain_model()
    model.compile(threads=2, cache_dir=tmp_path / "private").save(path)
    with zipfile.ZipFile(path) as archive:
        assert [archive.read(name) for name in archive.namelist()[:-1]] == [model.to_bytes()]
    assert deserialize(path.read_bytes())["options"] == {"threads": 2}


def test_version_1_package_loads():
    program = wb.load_program(Path(__file__).with_name("version_1.wbp"))
    assert (program.backend, program.options["accelerator"]) == ("npu", "ethos-u55-128")
    assert program.schedule.cascades == [wb.Cascade([0, 1], "height", 2)]
    top = program.run(np.arange(36, dtype=np.int8).reshape(1, 6, 6, 1)).top_k(1)
    assert top.table[["label", "score"]].values.tolist() == [["d", 35]]


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"version": 99}, "Upgrade"),
        ({"options": {"cache_dir": "anywhere"}}, "may not"),
        ({"kind": "other"}, "not a package"),
        ({"options": {"cascades": [{"nope": 1}]}}, "damaged"),
        ({"backend": "os"}, "no backend"),
    ],
)
def test_load_program_rejects_invalid_manifest(change, pattern, path):
    make_chain_model().compile().save(path)
    path.write_bytes(serialize(deserialize(path.read_bytes()) | change))
    with pytest.raises(wb.WorkbenchError, match=pattern):
        wb.load_program(path)


def test_corrupted_package_raises_workbench_error_or_runs_correctly(path):
    data = make_chain_model().compile("reference").save(path).read_bytes()
    for offset in range(0, len(data), 7):
        for damaged in (
            data[:offset],
            data[:offset] + bytes([data[offset] ^ 0x55]) + data[offset + 1 :],
        ):
            path.write_bytes(damaged)
            try:
                assert wb.load_program(path).run(make_floats(1, 1, 1, 1)).arrays[0][0] == 3
            except wb.WorkbenchError as error:
                assert path.name in str(error)


def test_custom_ops_cannot_be_saved(path):
    program = make_model_with_custom_op("Op").compile(custom_ops={"Op": wb.CustomOp})
    with pytest.raises(wb.InputError, match="no code"):
        program.save(path)
    assert not path.exists()


def test_package_opens_when_its_saved_budget_is_too_small(path):
    """0.1.0 did not count the tensors of fallbacks, so it saved budgets such as this."""
    path.write_bytes(
        Package(make_chain_model().to_portable(), "npu", {"sram": 1, "cascades": []}).to_bytes()
    )
    with pytest.warns(UserWarning, match="without its saved sram and cascades"):
        program = wb.load_program(path)
    assert program.run(make_floats(1, 2, 3, 4)).arrays[0].tolist() == [3, 5, 7, 9]
    with pytest.raises(wb.BudgetError):
        wb.load_program(path, sram=1)
