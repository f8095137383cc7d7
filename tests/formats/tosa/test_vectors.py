"""The public TOSA vectors, whose expected outputs and errors come from TOSA's reference model."""

import csv
import io
import zipfile
from functools import cache

import numpy as np
import pytest

import workbench as wb
from tests.support.shared import SHARED, get_shared_path, load_examples, select_quick_cases

ARCHIVE = "vectors/tosa-vectors.zip"


@cache
def open_archive():
    return zipfile.ZipFile(get_shared_path(ARCHIVE))


CASES = {}
if (SHARED / ARCHIVE).exists():
    CASES = {
        row["name"]: row
        for row in csv.DictReader(io.TextIOWrapper(open_archive().open("cases.csv")))
    }
MODELS = [name for name, row in CASES.items() if row["op"] == "MODEL"]
VALID = [name for name, row in CASES.items() if row["expect"] == "pass" and name not in MODELS]
INVALID = [name for name, row in CASES.items() if row["expect"] == "invalid"]
pytestmark = pytest.mark.skipif(not CASES, reason=f"../shared/{ARCHIVE} is absent")


def load_case(name):
    return wb.load(open_archive().read(f"{name}/model.tosa"))


def check_case(name, backend):
    program = load_case(name).compile(backend)
    tolerance = {key: float(CASES[name][key]) for key in ("atol", "rtol")}
    for inputs, outputs in load_examples(io.BytesIO(open_archive().read(f"{name}/examples.npz"))):
        for actual, expected in zip(program.run(inputs).outputs.values(), outputs, strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), **tolerance)


def test_archive_has_expected_case_counts():
    assert (len(VALID), len(INVALID), len(MODELS)) == (1698, 364, 4)


@pytest.mark.parametrize("name", select_quick_cases(VALID, 250))
def test_valid_graph_passes_on_reference(name):
    check_case(name, "reference")


@pytest.mark.parametrize("name", select_quick_cases(VALID, 20))
def test_valid_graph_passes_on_cpu(name):
    check_case(name, "cpu")


@pytest.mark.parametrize("name", INVALID)
def test_invalid_graph_error_names_rule(name):
    model, row = load_case(name), CASES[name]
    with pytest.raises(
        wb.InvalidModelError, match=rf"{row['op']}.*rule {row['rule'].split(':')[0]}\)"
    ):
        model.validate()


@pytest.mark.parametrize("backend", ["reference", "cpu", "npu"])
@pytest.mark.parametrize("name", select_quick_cases(MODELS, 1))
def test_full_model_is_bit_exact(name, backend):
    assert float(CASES[name]["atol"]) == float(CASES[name]["rtol"]) == 0
    check_case(name, backend)
