"""Convolutions and matmul against direct summation in integers."""

import numpy as np
import pytest

from workbench.core import conv, ops


def draw_array(rng, dtype, shape):
    if np.dtype(dtype).kind == "f":
        return rng.integers(-8, 8, shape).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def convolve_directly(x, w, pad, stride, dilation, groups=1):
    x = np.pad(x, [(0, 0), *np.reshape(pad, (-1, 2)), (0, 0)])
    kernel_extents = (np.array(w.shape[1:-1]) - 1) * dilation + 1
    sizes = (np.array(x.shape[1:-1]) - kernel_extents) // stride + 1
    result = np.zeros((len(x), *sizes, len(w)), np.int64)
    for n, *position, channel in np.ndindex(result.shape):
        first = channel // (len(w) // groups) * w.shape[-1]
        starts = np.array(position) * stride
        patch = x[
            n,
            *map(slice, starts, starts + kernel_extents, dilation, strict=True),
            first : first + w.shape[-1],
        ]
        result[n, *position, channel] = (patch * w[channel]).sum()
    return result


@pytest.mark.parametrize("seed", range(24))
def test_conv2d_and_depthwise_match_direct_sum(seed, monkeypatch):
    monkeypatch.setattr(conv, "_MAX_PATCH_ELEMENTS", 50 if seed % 3 else 10**6)
    rng = np.random.default_rng(seed)
    x_type, w_type, sum_type = ["i1 i1 i4", "u1 i1 i4", "i2 i1 i8", "f4 f4 f4"][seed % 4].split()
    x_zp, w_zp = (0, 0) if x_type == "f4" else rng.integers(0, 100, 2)
    groups, depth, (kh, kw) = rng.integers(1, 4), rng.integers(1, 3), rng.integers(1, 4, 2)
    x = draw_array(rng, x_type, (2, 6, 7, groups * depth))
    w, bias = (
        draw_array(rng, w_type, (groups * 2, kh, kw, depth)),
        np.arange(groups * 2, dtype=sum_type),
    )
    window = {k: rng.integers(1, 3, 2) for k in ("stride", "dilation")}
    window["pad"] = rng.integers(0, 4, 4)
    common = {"input_zp": x_zp, "weight_zp": w_zp, **window}
    x_minus_zp, w_minus_zp = x.astype(int) - x_zp, w.astype(int) - w_zp

    actual = ops.conv2d(x, w, bias, groups=groups, **common)
    assert actual.dtype == sum_type
    assert np.array_equal(
        actual, convolve_directly(x_minus_zp, w_minus_zp, groups=groups, **window) + bias
    )

    filters = w[..., 0].transpose(1, 2, 0).reshape(kh, kw, groups, 2)
    expected = convolve_directly(
        x_minus_zp[..., :groups], w_minus_zp[..., :1], groups=groups, **window
    )
    assert np.array_equal(ops.depthwise_conv2d(x[..., :groups], filters, **common), expected)


def test_conv3d_matches_direct_sum():
    rng = np.random.default_rng(0)
    x, w = draw_array(rng, "i1", (1, 4, 5, 3, 2)), draw_array(rng, "i1", (3, 2, 2, 3, 2))
    window = {"pad": (1, 0, 0, 2, 1, 1), "stride": (1, 2, 1), "dilation": (2, 1, 1)}
    assert np.array_equal(ops.conv3d(x, w, **window), convolve_directly(x.astype(int), w, **window))


@pytest.mark.parametrize("out_pad", [(0, 0, 0, 0), (-1, 2, 1, -2), (-9, 9, 0, 0)])
def test_transpose_conv2d_scatters_each_input(out_pad):
    rng = np.random.default_rng(1)
    x, w = draw_array(rng, "i1", (1, 3, 2, 2)), draw_array(rng, "i1", (3, 2, 3, 2))
    actual = ops.transpose_conv2d(x, w, out_pad=out_pad, stride=(3, 2), input_zp=4)
    expected = np.zeros((1, 8 + sum(out_pad[:2]), 5 + sum(out_pad[2:]), 3), int)
    for y, input_column, ky, kx in np.ndindex(3, 2, 2, 3):
        row, column = 3 * y + ky + out_pad[0], 2 * input_column + kx + out_pad[2]
        if 0 <= row < expected.shape[1] and 0 <= column < expected.shape[2]:
            expected[0, row, column] += w[:, ky, kx] @ (x[0, y, input_column].astype(int) - 4)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("term_count", [257, 258, 259, 261, 33_027, 40_001])
def test_matmul_extreme_sums_are_exact_and_wrap(term_count):
    """255 × 255 × term_count exceeds 2**24 at 259 and 2**31 at 33,026."""
    a = np.full((1, term_count), 127, np.int8)
    actual = ops.matmul(a, a.T, a_zp=-128, b_zp=-128)
    assert actual.item() == (255 * 255 * term_count + 2**31) % 2**32 - 2**31


def test_matmul_int64_is_exact():
    a = np.array([[2**31 + 1, 1]], np.int64)
    assert ops.matmul(a, a.T).item() == (2**31 + 1) ** 2 + 1


def test_matmul_float16_accumulates_in_float32_and_broadcasts():
    a, b = np.ones((2, 1, 1, 4096), np.float16), np.ones((1, 3, 4096, 1), np.float16)
    np.testing.assert_array_equal(ops.matmul(a, b), np.full((2, 3, 1, 1), 4096, "f2"), strict=True)
