import io
import zipfile

import numpy as np
import pytest

from tests.support.bare_inputs import make_network, make_tensor, prepare_for_tensor
from workbench import limits
from workbench.errors import InputError, LimitError
from workbench.graph import Op, Signature

CANONICAL_ARRAY = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)
FLOAT_TENSOR = make_tensor((1, 2, 3, 4))


def make_read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def make_misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize("through_file", [False, True])
@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(CANONICAL_ARRAY),
        CANONICAL_ARRAY.astype(">f4"),
        make_read_only(CANONICAL_ARRAY),
        make_misaligned(CANONICAL_ARRAY),
        np.repeat(CANONICAL_ARRAY, 2, axis=-1)[..., ::2],
        CANONICAL_ARRAY[..., ::-1].copy()[..., ::-1],
        CANONICAL_ARRAY[0],
    ],
)
def test_prepare_inputs_canonicalizes_array_layouts(array, through_file, tmp_path, monkeypatch):
    if through_file:
        monkeypatch.setenv("HOME", str(tmp_path))
        with (tmp_path / "mon entrée.NPY").open("wb") as file:
            np.save(file, array)
    (actual,) = prepare_for_tensor(
        FLOAT_TENSOR, "~/mon entrée.NPY" if through_file else array
    ).arrays
    assert actual.tobytes("A") == CANONICAL_ARRAY.tobytes()
    assert (actual.shape, actual.dtype) == (CANONICAL_ARRAY.shape, CANONICAL_ARRAY.dtype)
    assert actual.flags.c_contiguous and actual.flags.aligned


def test_prepare_inputs_quantizes_floats_and_reports_clipping():
    inputs = prepare_for_tensor(
        make_tensor((4,), "int8", 0.5, 10), np.array([0, 0.25, -1.0, 1e300])
    )
    assert inputs.arrays[0].tolist() == [10, 11, 8, 127]
    assert "1 of 4 values clipped to [-69, 58.5]" in inputs.notes[0]


@pytest.mark.parametrize(
    ("target", "values", "advice"),
    [
        (
            FLOAT_TENSOR,
            CANONICAL_ARRAY.astype(np.float64),
            r"float32, not float64.*astype\(np.float32\)",
        ),
        (
            FLOAT_TENSOR,
            CANONICAL_ARRAY.transpose(0, 3, 1, 2),
            r"1×2×3×4, not 1×4×2×3.*transpose\(0, 2, 3, 1\)",
        ),
        (FLOAT_TENSOR, CANONICAL_ARRAY.ravel(), "reshape"),
        (FLOAT_TENSOR, np.vstack([CANONICAL_ARRAY, CANONICAL_ARRAY]), "burst"),
        (FLOAT_TENSOR, object(), "Pass an array"),
        (FLOAT_TENSOR, [CANONICAL_ARRAY, CANONICAL_ARRAY], "takes 1 input"),
        (FLOAT_TENSOR, {"y": CANONICAL_ARRAY}, "no input 'y'"),
        (FLOAT_TENSOR, "absent.npy", "absent.npy"),
        (
            make_tensor((1, 2, 3, 4), "int8", 0.1),
            CANONICAL_ARRAY.astype(np.uint8),
            "Image.fromarray",
        ),
        (make_tensor((1,), "int8", 0.1), np.array([np.nan]), "NaN"),
        (make_tensor((1,), "int32"), np.array([1.0]), "int32, not float64"),
        (make_tensor((1,), "int8"), [300], "int8"),
        (make_tensor((1,), "int8", bits=4), np.array([8], np.int8), r"\[-8, 7\]"),
    ],
)
def test_input_mismatch_error_gives_remedy(target, values, advice):
    with pytest.raises(InputError, match=advice):
        prepare_for_tensor(target, values)


@pytest.mark.parametrize("values", [[1, 2], [[1, 2]], [[[1.0, 2.0]]], {"x": (1, 2)}])
def test_python_numbers_take_input_dtype(values):
    (array,) = prepare_for_tensor(make_tensor((1, 2)), values).arrays
    assert (array.tolist(), array.dtype) == ([[1, 2]], np.float32)


def test_scalars_and_dynamic_dimensions_keep_their_shapes():
    assert prepare_for_tensor(make_tensor(()), np.float32(3)).arrays[0].shape == ()
    dynamic = make_tensor((1, 3), signature=("batch", 3))
    assert prepare_for_tensor(dynamic, np.ones((5, 3), np.float32)).arrays[0].shape == (5, 3)
    with pytest.raises(InputError, match="batch×3, not 5×4"):
        prepare_for_tensor(dynamic, np.ones((5, 4), np.float32))


def test_inputs_match_by_order_name_signature_or_number(tmp_path):
    network = make_network(make_tensor((1,), name="input_1"), make_tensor((1,), name="input_2"))
    network.signatures = [Signature("serve", 0, {"left": 0, "right": 1}, {})]
    a, b = np.float32([1]), np.float32([2])
    np.savez(tmp_path / "plain.npz", a, b)
    np.savez_compressed(tmp_path / "dump.npz", input_2=b, input_1=a, output_0=a)
    np.save(tmp_path / "b.npy", b)
    for values in (
        [a, b],
        (a, tmp_path / "b.npy"),
        {"input_2": b, "input_1": a},
        {"input_1": b, "input_0": a},
        {"right": b, "left": a},
        tmp_path / "plain.npz",
        tmp_path / "dump.npz",
    ):
        assert prepare_for_tensor(network, values).arrays == [a, b]
    assert prepare_for_tensor(network, {"right": b}, fill="ones").arrays == [1, b]
    with pytest.raises(InputError, match=r"input_2.*not given"):
        prepare_for_tensor(network, a)
    with pytest.raises(InputError, match="same input"):
        prepare_for_tensor(network, {"left": a, "input_1": a})


def save_to_bytes(save, *arrays):
    file = io.BytesIO()
    save(file, *arrays)
    return file.getvalue()


def write_text_archive(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (save_to_bytes(np.save, CANONICAL_ARRAY)[:-5], "damaged"),
        (save_to_bytes(np.savez, CANONICAL_ARRAY)[:-30], "damaged"),
        (save_to_bytes(np.save, np.array([{}])), "no plain numbers"),
        (save_to_bytes(write_text_archive), "no arrays"),
    ],
)
def test_unreadable_file_error_names_file_and_cause(tmp_path, data, cause):
    (tmp_path / "bad.npy").write_bytes(data)
    with pytest.raises(InputError, match=rf"bad\.npy.*{cause}"):
        prepare_for_tensor(FLOAT_TENSOR, tmp_path / "bad.npy")


def test_archive_size_is_checked_before_unpacking(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "x.npz", np.zeros(100_000))
    monkeypatch.setattr(limits, "file_bytes", 10_000)
    with pytest.raises(LimitError, match="unpacked"):
        prepare_for_tensor(FLOAT_TENSOR, tmp_path / "x.npz")


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8", "int64", "bool"])
def test_fills_are_seeded(dtype):
    target = make_tensor((64,), dtype)
    default, same, other, zeros, ones = (
        prepare_for_tensor(target, None, **options).arrays[0]
        for options in ({}, {"fill": "random"}, {"seed": 1}, {"fill": "zeros"}, {"fill": "ones"})
    )
    assert default.dtype == zeros.dtype == dtype
    assert np.array_equal(default, same) and not np.array_equal(default, other)
    assert (zeros == 0).all() and (ones == 1).all()


def test_unknown_fill_is_rejected():
    with pytest.raises(InputError, match=r"fill must be .*, got 'zero'"):
        prepare_for_tensor(FLOAT_TENSOR, None, fill="zero")


@pytest.mark.parametrize(
    ("format", "op_type", "attributes", "valid"),
    [
        ("tflite", "GATHER", {"axis": -1}, range(3)),
        ("onnx", "Gather", {}, range(7)),
        ("onnx", "GatherND", {}, range(5)),
        ("tosa", "GATHER", {}, range(5)),
        ("tflite", "FLOOR_DIV", {}, range(1, 128)),
        ("tflite", "ADD", {}, range(2)),
    ],
)
def test_random_integers_are_valid_for_their_consumers(format, op_type, attributes, valid):
    source, cast = make_tensor((2000, 2), "int64"), make_tensor((2000, 2), "int32")
    ops = [
        Op(0, "Cast" if format == "onnx" else "CAST", [source], [cast]),
        Op(1, op_type, [make_tensor((7, 5, 3)), cast], [make_tensor(())], attributes),
    ]
    (array,) = prepare_for_tensor(make_network(source, ops=ops, format=format), None).arrays
    assert set(array.ravel()) == set(valid)
