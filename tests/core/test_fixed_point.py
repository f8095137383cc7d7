from fractions import Fraction

import numpy as np
import pytest

from workbench import InvalidModelError
from workbench.core import ops, window
from workbench.core.fixed_point import quantize_multiplier


def apply_gemmlowp_scale(value, multiplier, shift):
    """Apply a doubling high multiply, then a rounding divide by a power of two."""
    product = (value << max(31 - shift, 0)) * multiplier
    high = int(Fraction(product + (2**30 if product >= 0 else 1 - 2**30), 2**31))
    divisor = 2 ** max(shift - 31, 0)
    return (1 if high >= 0 else -1) * ((abs(high) + divisor // 2) // divisor)


REFERENCE_ROUNDINGS = {
    "single": lambda v, m, s: (2 * v * m + 2**s) // 2 ** (s + 1),
    "double": apply_gemmlowp_scale,
    "half_even": lambda v, m, s: round(Fraction(v * m, 2**s)),
}


@pytest.mark.parametrize("rounding", REFERENCE_ROUNDINGS)
def test_rescale_matches_exact_arithmetic(rounding):
    rng = np.random.default_rng(0)
    multipliers = [2**30] * 4 + rng.integers(2**30, 2**31, 8).tolist()
    shifts = [31, 32, 33, 35, 28, 30, 31, 32, 38, 45, 55, 62]
    values = np.concatenate([np.arange(-40, 40), rng.integers(-(2**26), 2**26, 80)])
    x = np.repeat(values[:, None], 12, axis=1).astype(np.int32)
    scale = {"multiplier": multipliers, "shift": shifts, "rounding": rounding}
    actual = ops.rescale(x, **scale, dtype="int32", input_zp=2, output_zp=-3)
    pairs = list(zip(multipliers, shifts, strict=True))
    assert actual.tolist() == [
        [REFERENCE_ROUNDINGS[rounding](v - 2, *p) - 3 for p in pairs] for v in values.tolist()
    ]


@pytest.mark.parametrize(
    ("real", "expected"),
    [
        (0.5, (2**30, 31)),
        (3.0, (3 * 2**29, 29)),
        (1 - 2**-40, (2**30, 30)),
        (0.0, (0, 31)),
        (2.0**-32, (2**30, 62)),
        (2.0**-33, (0, 31)),
        (1e30, (2**31 - 1, 1)),
    ],
)
def test_quantize_multiplier_returns_multiplier_and_shift(real, expected):
    assert quantize_multiplier(real) == expected
    assert [stripe_output.tolist() for stripe_output in quantize_multiplier([real])] == [
        [n] for n in expected
    ]


@pytest.mark.parametrize("real", [-1.0, np.nan, np.inf])
def test_quantize_multiplier_rejects_negative_or_non_finite(real):
    with pytest.raises(InvalidModelError, match="multiplier"):
        quantize_multiplier(real)


def test_same_padding_puts_extra_row_after():
    assert window.compute_padding("SAME", (224, 5), (3, 3), (2, 1), (1, 2)) == (0, 1, 2, 2)
    assert window.compute_padding("VALID", (224, 5), (3, 3), (2, 1)) == (0, 0, 0, 0)


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (0, 3), (2, 5), (6, 8), (7, 8), (0, 8)])
def test_stripe_convolution_matches_full_output_rows(start, stop):
    x, w = np.arange(1, 8, dtype="f4").reshape(1, 7, 1, 1), np.ones((1, 2, 1, 1), "f4")
    geometry = {"stride": (2, 1), "dilation": (2, 1)}
    full_output = ops.conv2d(x, w, pad=(4, 6, 0, 0), **geometry)
    rows = window.compute_input_rows(start, stop, 7, kernel=2, stride=2, dilation=2, before=4)
    stripe_output = ops.conv2d(
        x[:, rows.start : rows.stop], w, pad=(rows.before, rows.after, 0, 0), **geometry
    )
    assert np.array_equal(stripe_output, full_output[:, start:stop])


@pytest.mark.parametrize(("output_size", "stride"), [(1, 3), (4, 1), (5, 2)])
def test_input_extent_is_minimum_size_for_output(output_size, stride):
    size = window.compute_input_extent(output_size, stride, kernel_extent=3)
    assert window.compute_output_size(size, 3, stride) == output_size
    assert window.compute_output_size(size - 1, 3, stride) == output_size - 1
