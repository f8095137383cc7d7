"""Each reader of zip archives, with each compression method."""

import io
import zipfile

import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_chain_model

COMPRESSION_METHODS = ["ZIP_DEFLATED", "ZIP_BZIP2", "ZIP_LZMA", "ZIP_ZSTANDARD"]
ONES = np.ones(4, np.float32)


def recompress_archive(data, method, is_damaged):
    """Recompress the zip members of `data` with `method`; corrupt the first if `is_damaged`."""
    with zipfile.ZipFile(io.BytesIO(data)) as old:
        file = io.BytesIO(data[: old.filelist[0].header_offset])
        with zipfile.ZipFile(file, "a", getattr(zipfile, method)) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
    if is_damaged:
        first = new.filelist[0]
        start = first.header_offset + len(first.FileHeader()) + 4
        file.getbuffer()[start : start + 5] = b"\xff" * 5
    return file.getvalue()


def write_input_archive(path):
    np.savez(path := path.with_suffix(".npz"), x=ONES)
    return path, lambda: make_chain_model().run(path).arrays


def write_package(path):
    make_chain_model().compile("reference").save(path)
    return path, lambda: wb.load_program(path).run(ONES).arrays


def write_labelled_model(path):
    path.write_bytes(wb.load("mobilenet.tflite").to_bytes())
    return path, lambda: wb.load(path).labels


@pytest.mark.parametrize("method", COMPRESSION_METHODS)
@pytest.mark.parametrize("write", [write_input_archive, write_package, write_labelled_model])
def test_archive_reader_accepts_intact_and_reports_damaged(write, method, tmp_path):
    path, read = write(tmp_path / "mine")
    data, expected = path.read_bytes(), read()
    path.write_bytes(recompress_archive(data, method, is_damaged=False))
    np.testing.assert_equal(read(), expected)
    path.write_bytes(recompress_archive(data, method, is_damaged=True))
    if write is write_labelled_model:  # a damaged attachment only warns
        with pytest.warns(UserWarning, match="damaged"):
            assert read() is None
    else:
        with pytest.raises(wb.WorkbenchError, match=r"mine.*damaged"):
            read()
