"""The eager ops."""

import numpy as np
import pytest

import workbench as wb
from tests.support.tosa_cases import VALID
from workbench.formats.tosa.operators import OPERATORS

IMAGE = np.arange(16, dtype=np.float32).reshape(1, 4, 4, 1)
OPS = {name: wb.load(file).network.main.ops[0] for name, (file, *_) in VALID.items()}
CASES_WITHOUT_ATTRIBUTES = [
    n for n, op in OPS.items() if not op.attributes and len(op.inputs) == len(VALID[n][1])
]


def test_every_tosa_operator_has_documented_eager_op():
    assert all(getattr(wb.ops, name).__doc__ for name in OPERATORS)


@pytest.mark.parametrize("name", CASES_WITHOUT_ATTRIBUTES)
def test_eager_op_matches_graph_result(name):
    _, inputs, outputs = VALID[name]
    actual = getattr(wb.ops, name.split()[0].lower())(*inputs)
    np.testing.assert_allclose(actual.astype("f8"), outputs[0].astype("f8"), rtol=1e-6)


def test_window_and_pad_ops_return_expected_values():
    window = {"kernel": (2, 2), "stride": (2, 2)}
    assert wb.ops.max_pool2d(IMAGE, **window).ravel().tolist() == [5, 7, 13, 15]
    assert wb.ops.avg_pool2d(IMAGE, **window).ravel().tolist() == [2.5, 4.5, 10.5, 12.5]
    sums = wb.ops.conv2d(IMAGE, np.ones((1, 2, 2, 1), "f4"), stride=(2, 2))
    assert sums.ravel().tolist() == [10, 18, 42, 50]
    assert wb.ops.pad(IMAGE[0, 0, :, 0], padding=[(1, 0)], value=9).tolist() == [9, 0, 1, 2, 3]


def test_add_broadcasts_python_number_but_requires_equal_array_ranks():
    assert np.array_equal(wb.ops.add(IMAGE, 1), IMAGE + 1)
    with pytest.raises(wb.InvalidModelError, match="RankMismatch"):
        wb.ops.add(IMAGE, np.ones(1, "f4"))


def test_eager_op_accepts_any_memory_layout_and_byte_order():
    for array in (
        np.asfortranarray(IMAGE),
        IMAGE.astype(">f4"),
        IMAGE.repeat(2, 2)[:, :, ::2],
    ):
        pooled = wb.ops.max_pool2d(array, kernel=(2, 2), stride=(2, 2))
        assert pooled.ravel().tolist() == [5, 7, 13, 15]


def test_mul_widens_int8_and_rescale_accepts_uint8():
    product = wb.ops.mul(np.int8([100]), np.int8([100]))
    assert (product.dtype, product.item()) == (np.int32, 10_000)
    signed = wb.ops.rescale(np.uint8([255]), multiplier=2**30, shift=30, input_zp=128, dtype="i1")
    assert signed.tolist() == [127]


@pytest.mark.parametrize(
    ("call", "error", "message_pattern"),
    [
        (
            lambda: wb.ops.add(np.ones(2), np.ones(2)),
            wb.InvalidModelError,
            "^add: the input is float64",
        ),
        (lambda: wb.ops.reverse(IMAGE, axis=-1), wb.InvalidModelError, "AxisSmallerZero"),
        (
            lambda: wb.ops.max_pool2d(IMAGE, kernel=(3, 3), stride=(2, 2)),
            wb.InvalidModelError,
            "PoolingOutputShapeNonInteger",
        ),
        (lambda: wb.ops.add(np.int32([2**31 - 1]), 1), wb.UnpredictableError, "overflows"),
        (lambda: wb.ops.max_pool2d(IMAGE), wb.InputError, "kernel"),
        (lambda: wb.ops.add(IMAGE, "1"), wb.InvalidModelError, "differ in rank"),
    ],
)
def test_eager_op_applies_tosa_checks(call, error, message_pattern):
    with pytest.raises(error, match=message_pattern):
        call()
