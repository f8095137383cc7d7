"""The fixed-point stages from audio frames to log filter bank features.

Each works along the last axis, so it takes one frame or many. Overflows wrap as they do in C.
"""

from typing import NamedTuple

import numpy as np

GAIN_TABLE_SIZE = 125  # 2 values, then 3 coefficients and a gap for each octave of a uint32
PCAN_SNR_BITS = 12
_PCAN_OUTPUT_BITS = 6
_LN_2_Q16 = 45426
# The error of log2(1 + x) ≈ x in Q16, at 128 steps of x.
_LOG_STEPS = np.arange(129) / 128
_LOG_CORRECTIONS = np.rint(65536 * (np.log2(1 + _LOG_STEPS) - _LOG_STEPS)).astype(np.int64)
_UINT32_MAX = 0xFFFF_FFFF


class SpectralSubtraction(NamedTuple):
    """The options of noise subtraction. The `alternate_` weights are for odd channels."""

    smoothing: int
    one_minus_smoothing: int
    alternate_smoothing: int
    alternate_one_minus_smoothing: int
    min_signal_remaining: int
    smoothing_bits: int
    spectral_subtraction_bits: int
    clamping: int


def count_bits(values: np.ndarray) -> np.ndarray:
    """Return `int.bit_length` of each value, which must be below 2**53."""
    return np.frexp(values.astype(np.float64))[1].astype(np.int64)


def apply_window(frames: np.ndarray, weights: np.ndarray, shift: int) -> np.ndarray:
    """Multiply int16 frames by `weights`, which have `shift` fraction bits, and saturate."""
    return saturate_int16(frames.astype(np.int32) * weights >> shift)


def saturate_int16(values: np.ndarray) -> np.ndarray:
    return values.clip(-32768, 32767).astype(np.int16)


def count_headroom_bits(peaks: np.ndarray) -> np.ndarray:
    """Return how far each int16 peak can be shifted left, or 0 if it is not positive."""
    return np.where(peaks > 0, 15 - count_bits(peaks), 0).astype(np.int16)


def compute_energy(spectrum: np.ndarray) -> np.ndarray:
    """Return the squared magnitude of each interleaved int16 pair, as uint32."""
    squares = np.square(spectrum, dtype=np.int32).view(np.uint32)
    return squares[..., 0::2] + squares[..., 1::2]


def apply_filter_bank(energy: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the uint64 sum of each channel. `weights` is int64 [bins, channels]."""
    return (energy.astype(np.int64) @ weights).view(np.uint64)


def compute_square_root(sums: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return the rounded roots of uint64 `sums`, shifted right. That of a uint32 fits 16 bits."""
    roots = np.sqrt(sums.astype(np.float64)).astype(np.uint64).clip(max=_UINT32_MAX)
    roots -= roots * roots > sums  # a float64 root can be one too large
    roots += sums - roots * roots > roots
    max_roots = np.where(sums > _UINT32_MAX, np.uint64(_UINT32_MAX), np.uint64(0xFFFF))
    return np.minimum(roots, max_roots).astype(np.uint32) >> shift.astype(np.uint32)


def subtract_noise(
    frames: np.ndarray, noise: np.ndarray, options: SpectralSubtraction
) -> tuple[np.ndarray, np.ndarray]:
    """Track and subtract the noise of consecutive uint32 `frames` [count, channels].

    Args:
        frames: The filter bank's magnitudes.
        noise: The noise estimate before the first frame.
        options: The weights and their fraction bits.

    Returns:
        The frames without noise, and the noise estimate after each frame.
    """
    weights = np.empty((2, len(noise)), np.uint64)
    weights[:, 0::2] = [[options.smoothing], [options.one_minus_smoothing]]
    weights[:, 1::2] = [[options.alternate_smoothing], [options.alternate_one_minus_smoothing]]
    scaled, fraction_bits = frames << options.smoothing_bits, options.spectral_subtraction_bits
    estimates = np.empty_like(frames)
    for index, signal in enumerate(scaled):
        noise = (signal * weights[0] + noise * weights[1] >> fraction_bits).astype(np.uint32)
        estimates[index] = noise = np.minimum(noise, signal) if options.clamping else noise
    floors = (frames * np.uint64(options.min_signal_remaining) >> fraction_bits).astype(np.uint32)
    remainders = scaled - np.minimum(estimates, scaled) >> options.smoothing_bits
    return np.maximum(remainders, floors), estimates


def apply_pcan(
    signal: np.ndarray, noise: np.ndarray, gain_table: np.ndarray, snr_shift: int
) -> np.ndarray:
    """Per-channel amplitude normalization: scale uint32 `signal` by a gain that `noise` selects."""
    gains = _interpolate_gain(noise.astype(np.int64), gain_table.astype(np.int64))
    snr = (signal.astype(np.uint64) * gains.astype(np.uint32) >> snr_shift).astype(np.uint32)
    quadratic = snr * snr >> 2 + 2 * PCAN_SNR_BITS - _PCAN_OUTPUT_BITS
    linear = (snr >> PCAN_SNR_BITS - _PCAN_OUTPUT_BITS) - (1 << _PCAN_OUTPUT_BITS)
    return np.where(snr < 2 << PCAN_SNR_BITS, quadratic, linear)


def _interpolate_gain(noise: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Evaluate the quadratic of each value's octave, at its 10 bits after the leading one."""
    octaves = count_bits(noise).clip(min=2)
    constant, linear, quadratic = (table[4 * octaves - offset] for offset in (6, 5, 4))
    fractions = (noise << 11 >> octaves) & 0x3FF
    slopes = (quadratic * fractions >> 5) + (linear << 5)
    gains = constant + (slopes * fractions + (1 << 14) >> 15)
    return np.where(noise <= 2, table[noise.clip(max=2)], gains).astype(np.int16)


def compute_log(signal: np.ndarray, correction_bits: int, output_scale: int) -> np.ndarray:
    """Return `output_scale` × ln(`signal` << `correction_bits`) as int16. ln(0) counts as 0."""
    values = (signal << correction_bits).astype(np.int64).clip(min=1)
    exponents = count_bits(values) - 1
    fractions = (values << 16 >> exponents) & 0xFFFF
    left, right = _LOG_CORRECTIONS[fractions >> 9], _LOG_CORRECTIONS[(fractions >> 9) + 1]
    # The library shifts by 16 where a linear interpolation would shift by 9.
    log2 = (exponents << 16) + fractions + left + ((right - left) * (fractions & 0x1FF) >> 16)
    natural_log = _LN_2_Q16 * log2 + 0x8000 >> 16
    return saturate_int16((output_scale * natural_log + 0x8000 & _UINT32_MAX) >> 16)
