import numpy as np
import pytest

import workbench as wb
from tests.support.models import make_chain_model, make_floats


@pytest.mark.parametrize(
    ("dtype", "expected", "inside", "outside", "options"),
    [
        ("float32", 0, 0.9e-5, 1.1e-5, {}),
        ("float32", 2**20, 2**20 + 0.625, 2**20 + 0.75, {}),
        ("float32", 0, 0.0048, 0.0049, {"relaxed": True}),
        ("float32", 1024, 1029, 1029.01, {"relaxed": True}),
        ("float16", 1024, 1029, 1030, {}),
        ("float32", 10, 12, 12.1, {"atol": 1, "rtol": 0.1}),
        ("float32", 1, 1, 1.0000001, {"atol": 0, "rtol": 0}),
        ("float32", np.nan, np.nan, 0, {}),
        ("float32", 0, 0, np.nan, {}),
        ("float32", np.inf, np.inf, 3e38, {}),
        ("float32", np.inf, np.inf, -np.inf, {}),
        ("uint8", 0, 1, 255, {}),
        ("int8", -128, -127, -126, {}),
        ("int16", 5, 2, 1, {"steps": 3}),
        ("uint16", 5, 5, 6, {"steps": 0}),
        ("int32", 5, 5, 6, {}),
        ("int64", 2**62, 2**62, 2**62 + 1, {}),
        ("bool", True, True, False, {}),
        ("complex64", 1j, 1j + 1e-6, 1.1j, {}),
    ],
)
def test_compare_passes_up_to_each_tolerance(dtype, expected, inside, outside, options):
    expected, inside, outside = (np.array([value], dtype) for value in (expected, inside, outside))
    assert wb.compare(inside, expected, **options)
    assert not wb.compare(outside, expected, **options)


@pytest.mark.parametrize("other", [np.zeros((1, 2), np.float32), np.zeros(2, np.float64)])
def test_compare_requires_equal_shape_and_dtype(other):
    assert "not float32 2" in wb.compare(other, make_floats(0, 0)).summary()


def test_compare_reports_output_and_worst_element():
    expected = [make_floats(1), np.int8([[1, 2], [3, 4]])]
    comparison = wb.compare([make_floats(1), np.int8([[3, 2], [9, 5]])], expected)
    assert comparison.summary() == (
        "Output 1: 2 of 4 are not within 1 step; the worst, at [1, 0], is 9 for 3."
    )
    assert comparison.table[["passed", "max_error"]].values.tolist() == [[True, 0], [False, 6]]


def test_compare_pairs_outputs_by_name_and_skips_ignored():
    actual, expected = (
        {"a": make_floats(1), "b": make_floats(2)},
        {"b": make_floats(9), "a": make_floats(1)},
    )
    assert wb.compare(actual, expected, ignore=["b"])
    assert wb.compare(actual, expected, ignore=[1])
    assert not wb.compare(actual, expected, ignore=["a"])


def test_compare_checks_multinomial_frequencies_against_logits():
    logits = np.log(np.float32([[0.25, 0.75]]))

    def compare_draws(zeros, ones, other=1):
        return wb.compare(np.int32([[0] * zeros + [other] * ones]), logits, multinomial=[0])

    assert compare_draws(27, 73)
    assert not compare_draws(28, 72)
    assert not compare_draws(25, 75, other=2)
    assert not compare_draws(0, 0)


def test_result_equals_its_dump(tmp_path):
    result = make_chain_model().run(make_floats(1, 2, 3, -4), "reference")
    with np.load(result.save(tmp_path / "dump.npz")) as dump:
        assert wb.compare(result, dump, atol=0, rtol=0)
        assert not wb.compare(make_chain_model().run(make_floats(1, 2, 3, 4), "reference"), dump)


@pytest.mark.parametrize(
    ("expected", "options", "message"),
    [
        ([make_floats(1), make_floats(1)], {}, "were expected"),
        ({"b": make_floats(1)}, {}, "were expected"),
        ([], {}, "Give a run's result"),
        (make_floats(1), {"ignore": ["b"]}, "no output 'b'"),
        (make_floats(1), {"atol": -1}, "tolerance"),
        (make_floats(1), {"rtol": np.nan}, "tolerance"),
    ],
)
def test_compare_rejects_invalid_arguments(expected, options, message):
    with pytest.raises(wb.InputError, match=message):
        wb.compare({"a": make_floats(1)}, expected, **options)
