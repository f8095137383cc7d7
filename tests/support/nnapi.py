"""The single-op vectors in ../shared: Android's NNAPI cases, and tflite-micro's int16 ones."""

import csv
import io
import zipfile
from functools import cache
from typing import NamedTuple

import pytest

import workbench as wb
from tests.support.shared import SHARED, load_examples, select_quick_cases


class ConformanceVector(NamedTuple):
    archive: zipfile.ZipFile
    row: dict  # the vector's row of cases.csv

    def __str__(self):
        return self.row["name"]

    def read_model_file(self):
        return self.archive.read(f"{self}/model.tflite")

    def read_examples(self):
        """Return the (inputs, expected outputs) of each run, starting from a reset state."""
        return load_examples(io.BytesIO(self.archive.read(f"{self}/examples.npz")))

    def compare(self, actual, expected):
        """Compare within the vector's tolerances, or exactly if it states none."""
        atol, rtol, max_lsb_error = (
            self.row.get(name) or 0 for name in ("atol", "rtol", "quant_steps")
        )
        return wb.compare(
            actual, expected, atol=float(atol), rtol=float(rtol), steps=int(max_lsb_error)
        )

    def check(self, backend, **options):
        with wb.load(self.read_model_file()).compile(backend, **options) as program:
            for inputs, expected in self.read_examples():
                verdict = self.compare(program.run(inputs), expected)
                assert verdict, f"{self} on {backend}: {verdict.summary()}"


@cache
def load_vectors(suite="nnapi"):
    """Return every vector of the suite "nnapi" or "int16", or none if the archive is absent."""
    path = SHARED / f"vectors/{suite}-vectors.zip"
    if not path.exists():
        return []
    archive = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
    rows = csv.DictReader(archive.read("cases.csv").decode().splitlines())
    return [ConformanceVector(archive, row) for row in rows]


def parametrize_vectors(quick_count, suite="nnapi"):
    """Parametrize `vector` with a seeded sample of `quick_count` vectors, or all with --whole."""
    skip_mark = pytest.mark.skip(f"../shared/vectors/{suite}-vectors.zip is absent")
    cases = select_quick_cases(load_vectors(suite), quick_count) or [
        pytest.param(None, marks=skip_mark)
    ]
    return pytest.mark.parametrize("vector", cases, ids=str)
