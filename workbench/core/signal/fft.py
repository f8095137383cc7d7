"""Real FFTs that round as KISS FFT does, in int16, int32 and float32.

A complex array holds its real and imaginary parts along axis 0. Integers are fractions of full
scale: each radix-p stage divides by p, products are rounded half up, and sums wrap. Float sums are
in the library's order, so they too are bit-exact where it is built without fused multiply-add.
"""

from functools import lru_cache

import numpy as np

_RADICES = (4, 2, 3, 5)  # in order of preference


def is_supported_length(fft_length: int) -> bool:
    """Return whether `fft_length` is even, at least 4, and has no prime factor above 5."""
    if fft_length < 4 or fft_length % 2:
        return False
    for radix in _RADICES:
        while fft_length % radix == 0:
            fft_length //= radix
    return fft_length == 1


def compute_rfft(signal: np.ndarray, fft_length: int) -> np.ndarray:
    """Transform the last axis, zero-padded, to `fft_length + 2` interleaved real and imaginary."""
    rows, half = signal.reshape(-1, signal.shape[-1]), fft_length // 2
    padded = np.zeros((len(rows), fft_length), signal.dtype)
    padded[:, : rows.shape[1]] = rows
    packed = _transform(_deinterleave(padded), half, is_inverse=False)
    spectrum = np.zeros((2, len(rows), half + 1), signal.dtype)
    even_sum, odd_sum = _divide(packed[..., 0], 2)
    spectrum[0, :, 0], spectrum[0, :, half] = even_sum + odd_sum, even_sum - odd_sum
    even, odd = _split_mirrored_bins(packed, half, is_inverse=False)
    if signal.dtype == np.int16:  # C promotes these sums to 32 bits
        even, odd = even.astype(np.int32), odd.astype(np.int32)
    spectrum[..., 1 : half // 2 + 1] = _halve(even + odd)
    mirrored = spectrum[..., half - 1 : half - half // 2 - 1 : -1]
    mirrored[0], mirrored[1] = _halve(even[0] - odd[0]), _halve(odd[1] - even[1])
    return _interleave(spectrum).reshape(*signal.shape[:-1], fft_length + 2)


def compute_irfft(spectrum: np.ndarray, fft_length: int) -> np.ndarray:
    """Invert `compute_rfft`. The result is divided by `fft_length`, in every dtype."""
    bins, half = _deinterleave(spectrum.reshape(-1, fft_length + 2)), fft_length // 2
    packed = np.empty((2, bins.shape[1], half), spectrum.dtype)
    first, last = bins[0, :, 0], bins[0, :, half]
    packed[..., 0] = _divide(np.stack([first + last, first - last]), 2)
    even, odd = _split_mirrored_bins(bins, half, is_inverse=True)
    packed[..., 1 : half // 2 + 1] = even + odd
    packed[..., half - 1 : half - half // 2 - 1 : -1] = _conjugate(even - odd)
    signal = _interleave(_transform(packed, half, is_inverse=True))
    if signal.dtype.kind == "f":
        signal = signal / np.float32(fft_length)
    return signal.reshape(*spectrum.shape[:-1], fft_length)


def _split_mirrored_bins(
    bins: np.ndarray, half: int, is_inverse: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum, and the rotated difference, of bin k and the conjugate of bin `half` - k."""
    lower = _divide(bins[..., 1 : half // 2 + 1], 2)
    upper = _divide(_conjugate(bins[..., half - 1 : half - half // 2 - 1 : -1]), 2)
    twiddles = _get_split_twiddles(half, bins.dtype, is_inverse)
    return lower + upper, _multiply_complex(lower - upper, twiddles)


def _transform(x: np.ndarray, total_length: int, is_inverse: bool) -> np.ndarray:
    """Return the FFT of each row of `x` [2, rows, length], by decimation in time."""
    length = x.shape[-1]
    if length == 1:
        return x
    radix = next(radix for radix in _RADICES if length % radix == 0)
    size = length // radix
    decimated = x.reshape(2, -1, size, radix).swapaxes(2, 3).reshape(2, -1, size)
    parts = _divide(_transform(decimated, total_length, is_inverse), radix)
    parts = parts.reshape(2, -1, radix, size)
    twiddles = _get_twiddles(total_length, x.dtype, is_inverse)
    exponents = np.outer(np.arange(1, radix), np.arange(size)) * (total_length // length)
    rotated = _multiply_complex(parts[:, :, 1:], twiddles[:, exponents])
    terms = [parts[:, :, 0], *rotated.transpose(2, 0, 1, 3)]
    roots = twiddles[:, :: total_length // radix]
    if radix == 2:
        results = [terms[0] + terms[1], terms[0] - terms[1]]
    elif radix == 4:
        results = _combine_radix_4(terms, is_inverse)
    else:
        results = (_combine_radix_3 if radix == 3 else _combine_radix_5)(terms, roots)
    return np.concatenate(results, axis=-1)


def _combine_radix_3(terms: list[np.ndarray], roots: np.ndarray) -> list[np.ndarray]:
    a, b, c = terms
    total = b + c
    center, offset = a - _halve(total), _multiply_by_i(_scale(b - c, roots[1, 1]))
    return [a + total, center + offset, center - offset]


def _combine_radix_4(terms: list[np.ndarray], is_inverse: bool) -> list[np.ndarray]:
    a, b, c, d = terms
    even_sum, odd_sum, center, offset = a + c, b + d, a - c, _multiply_by_i(b - d)
    offset = offset if is_inverse else -offset
    return [even_sum + odd_sum, center + offset, even_sum - odd_sum, center - offset]


def _combine_radix_5(terms: list[np.ndarray], roots: np.ndarray) -> list[np.ndarray]:
    a, b, c, d, e = terms
    (cos_1, cos_2), (sin_1, sin_2) = roots[:, 1:3]
    outer_sum, inner_sum, outer_difference, inner_difference = b + e, c + d, b - e, c - d
    center_1 = a + _scale(outer_sum, cos_1) + _scale(inner_sum, cos_2)
    center_2 = a + _scale(outer_sum, cos_2) + _scale(inner_sum, cos_1)
    offset_1 = _multiply_by_i(_scale(outer_difference, sin_1) + _scale(inner_difference, sin_2))
    offset_2 = _multiply_by_i(_scale(outer_difference, sin_2) - _scale(inner_difference, sin_1))
    total = a + (outer_sum + inner_sum)
    return [
        total,
        center_1 + offset_1,
        center_2 + offset_2,
        center_2 - offset_2,
        center_1 - offset_1,
    ]


@lru_cache(32)
def _get_twiddles(length: int, dtype: np.dtype, is_inverse: bool) -> np.ndarray:
    return _make_phasors(-2 * np.pi * np.arange(length) / length, dtype, is_inverse)


@lru_cache(32)
def _get_split_twiddles(half: int, dtype: np.dtype, is_inverse: bool) -> np.ndarray:
    return _make_phasors(-np.pi * (np.arange(1, half // 2 + 1) / half + 0.5), dtype, is_inverse)


def _make_phasors(phases: np.ndarray, dtype: np.dtype, is_inverse: bool) -> np.ndarray:
    """Return unit phasors, in the dtype that holds their products with values of `dtype`."""
    phases = -phases if is_inverse else phases
    phasors = np.stack([np.cos(phases), np.sin(phases)])
    if dtype.kind == "f":
        return phasors.astype(dtype)
    return np.floor(0.5 + np.iinfo(dtype).max * phasors).astype(np.int64)


def _round_product(product: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return product
    fraction_bits = 8 * dtype.itemsize - 1
    return ((product + (1 << fraction_bits - 1)) >> fraction_bits).astype(dtype)


def _scale(x: np.ndarray, factor: np.generic) -> np.ndarray:
    return _round_product(x * factor, x.dtype)


def _divide(x: np.ndarray, divisor: int) -> np.ndarray:
    """Scale fixed-point values down, so that a sum of `divisor` of them fits. Floats are kept."""
    if x.dtype.kind == "f":
        return x
    return _scale(x, np.int64(((1 << 8 * x.itemsize - 1) - 1) // divisor))


def _halve(x: np.ndarray) -> np.ndarray:
    return x * np.float32(0.5) if x.dtype.kind == "f" else x >> 1


def _multiply_complex(x: np.ndarray, phasors: np.ndarray) -> np.ndarray:
    return _round_product(x * phasors[0] + _multiply_by_i(x * phasors[1]), x.dtype)


def _multiply_by_i(x: np.ndarray) -> np.ndarray:
    return np.array([-x[1], x[0]])


def _conjugate(x: np.ndarray) -> np.ndarray:
    return np.array([x[0], -x[1]])


def _deinterleave(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1, 2).transpose(2, 0, 1)


def _interleave(x: np.ndarray) -> np.ndarray:
    return x.transpose(1, 2, 0).reshape(x.shape[1], -1)
