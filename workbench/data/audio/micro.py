"""TensorFlow's fixed-point micro speech front end, with the settings that microWakeWord uses.

Its tables are computed in float32, as the C library computes them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workbench.core.signal import features, fft
from workbench.data.audio.clips import to_pcm16
from workbench.data.audio.frontend import (
    Framing,
    Frontend,
    define_choice,
    define_setting,
    iterate_frame_blocks,
)
from workbench.graph import Tensor

_WEIGHT_BITS = 12  # of the window and of the filter bank
_NOISE_BITS, _SMOOTHING_BITS, _GAIN_BITS = 14, 10, 21
_PCAN_STRENGTH, _PCAN_OFFSET = np.float32(0.95), np.float32(80)
LOG_SCALE = 64
_LN_2_HIGH, _LN_2_LOW = np.float32(0.69313812256), np.float32(9.0580006145e-06)
# 2 atanh(s) / s - 2, as a polynomial in s², from the highest power down.
_ATANH_COEFFICIENTS = np.array(
    [0.1479819864, 0.15313838422, 0.1818357259, 0.22222198546, 0.28571429849, 0.4, 2 / 3, 0],
    np.float32,
)
# Models are trained on features / 25.6, which span 0 to 26.
_FEATURE_SCALE, _INT8_SCALE = np.float32(1 / 25.6), 26 / 256


@dataclass(frozen=True, kw_only=True)
class MicroFrontend(Frontend):
    name = "micro"
    window_ms: int = define_setting(30, 1, 1000, int)
    step_ms: int | None = define_setting(None, 1, 1000, int)
    channels: int = define_setting(40, 1, 512, int)
    min_hz: float = define_setting(125.0, 0, 192_000)
    max_hz: float = define_setting(7500.0, 1, 192_000)
    min_signal_remaining: float = define_setting(0.05, 0, 1)
    pcan: bool = define_choice(True, False)

    def get_framing(self, is_streaming: bool) -> Framing:
        self.check_band(self.min_hz, self.max_hz)
        length = self.count_samples("window_ms", self.window_ms, minimum=64)
        return Framing(length, self.count_step_samples(self.step_ms, is_streaming), self.channels)

    def compute_features(self, samples: np.ndarray, framing: Framing, tensor: Tensor) -> np.ndarray:
        values = self.compute_raw_features(to_pcm16(samples), framing)
        return (
            scale_to_int8(values) if _has_standard_int8_range(tensor) else values * _FEATURE_SCALE
        )

    def compute_raw_features(self, pcm: np.ndarray, framing: Framing) -> np.ndarray:
        """Return the C library's output for int16 samples, as int16 [frames, channels]."""
        fft_bits = (framing.length - 1).bit_length()
        correction_bits = fft_bits - _WEIGHT_BITS // 2
        snr_shift = _GAIN_BITS - correction_bits - features.PCAN_SNR_BITS
        window, filter_bank = _make_window(framing.length), self._make_filter_bank(1 << fft_bits)
        gain_table = _make_gain_table(_SMOOTHING_BITS - correction_bits)
        subtraction = self._make_subtraction_options()
        noise, blocks = np.zeros((1, self.channels), np.uint32), []
        for frames in iterate_frame_blocks(pcm, framing.length, framing.step):
            frames = features.apply_window(frames, window, _WEIGHT_BITS)
            shifts = features.count_headroom_bits(np.abs(frames).max(1, keepdims=True))
            energy = features.compute_energy(fft.compute_rfft(frames << shifts, 1 << fft_bits))
            sums = features.apply_filter_bank(energy, filter_bank)
            signal = features.compute_square_root(sums, shifts)
            signal, noise = features.subtract_noise(signal, noise[-1], subtraction)
            if self.pcan:
                signal = features.apply_pcan(signal, noise, gain_table, snr_shift)
            blocks.append(features.compute_log(signal, correction_bits, LOG_SCALE))
        return np.concatenate(blocks)

    def _make_subtraction_options(self) -> features.SpectralSubtraction:
        one = 1 << _NOISE_BITS
        even, odd, floor = (
            int(np.float32(x) * one) for x in (0.025, 0.06, self.min_signal_remaining)
        )
        return features.SpectralSubtraction(
            even, one - even, odd, one - odd, floor, _SMOOTHING_BITS, _NOISE_BITS, clamping=False
        )

    def _to_mels(self, hz: np.ndarray) -> np.ndarray:
        return 1127 * _compute_log1p(hz / 700)

    def _make_filter_bank(self, fft_length: int) -> np.ndarray:
        """Return the weights [bins, channels] of triangles that are evenly spaced in mels."""
        bin_hz = np.float32(self.sample_rate / fft_length)
        band_hz = np.array([self.min_hz, self.max_hz], np.float32)
        low, high = self._to_mels(band_hz)
        spacing = (high - low) / np.float32(self.channels + 1)
        edges = low + spacing * np.arange(self.channels + 2, dtype=np.float32)
        bins = np.arange(int(1.5 + band_hz[0] / bin_hz), fft_length // 2 + 1)
        mels = self._to_mels(bins.astype(np.float32) * bin_hz)
        bins, mels = bins[mels <= edges[-1]], mels[mels <= edges[-1]]
        bands = np.searchsorted(edges[1:], mels)
        falling = (edges[bands + 1] - mels) / (edges[bands + 1] - edges[bands])
        weights = np.zeros((fft_length // 2 + 1, self.channels + 2), np.int64)
        weights[bins, bands], weights[bins, bands + 1] = _quantize(falling), _quantize(1 - falling)
        return weights[:, 1:-1].copy()


def scale_to_int8(values: np.ndarray) -> np.ndarray:
    """Apply the integer arithmetic of ESPHome and of micro_speech, in which 666 is 25.6 × 26."""
    return ((256 * values.astype(np.int32) + 333) // 666 - 128).clip(max=127).astype(np.int8)


def _has_standard_int8_range(tensor: Tensor) -> bool:
    """Return whether `tensor` is int8 for 0 to about 26, as calibration leaves such an input."""
    quantization = tensor.quantization
    if tensor.dtype != np.int8 or quantization is None:
        return tensor.dtype == np.int8
    return bool(
        (quantization.zero_points == -128).all()
        and np.allclose(quantization.scales, _INT8_SCALE, rtol=0.02)
    )


def _apply_rounded(
    function: Callable[..., np.ndarray], x: np.ndarray, *more: np.generic
) -> np.ndarray:
    """Return the nearest float32 to `function(x)`. NumPy's float32 kernels vary with the CPU."""
    return function(x.astype(np.float64), *more).astype(np.float32)


def _compute_log1p(x: np.ndarray) -> np.ndarray:
    """Return ln(1 + x) for float32 x >= 0, rounded as fdlibm's `log1pf` rounds it.

    newlib and glibc 2.36 have that function. Its last bit decides a few of the filters' weights.
    """
    total = 1 + x
    exponents = np.frexp(total * np.float32(np.sqrt(2)))[1] - 1
    is_reduced = exponents > 0
    f = np.where(is_reduced, np.ldexp(total, -exponents) - 1, x)
    lost = np.where(total >= 2, 1 - (total - x), x - (total - 1)) / total * is_reduced
    s, half_square, k = f / (2 + f), 0.5 * f * f, exponents.astype(np.float32)
    series = s * (half_square + np.polyval(_ATANH_COEFFICIENTS, s * s))
    return k * _LN_2_HIGH - (half_square - (series + (k * _LN_2_LOW + lost)) - f)


def _quantize(weights: np.ndarray) -> np.ndarray:
    return np.floor(weights * (1 << _WEIGHT_BITS) + 0.5).astype(np.int16)


def _make_window(length: int) -> np.ndarray:
    phases = np.float32(2 * np.pi) / length * (np.arange(length, dtype=np.float32) + 0.5)
    return _quantize(0.5 - 0.5 * _apply_rounded(np.cos, phases))


def _make_gain_table(fraction_bits: int) -> np.ndarray:
    """Fit a quadratic to (noise + offset) ** -strength in each octave of the noise estimate."""

    def compute_gain(noise: np.ndarray) -> np.ndarray:
        bases = noise.astype(np.float32) / 2.0**fraction_bits + _PCAN_OFFSET
        gains = (1 << _GAIN_BITS) * _apply_rounded(np.power, bases, -_PCAN_STRENGTH)
        return (gains.clip(max=32767) + 0.5).astype(np.int64)

    starts = 2.0 ** np.arange(1, 32)
    first, middle, last = (compute_gain(factor * starts) for factor in (1, 1.5, 2))
    linear = 4 * (middle - first) - (last - first)
    table = np.zeros(features.GAIN_TABLE_SIZE, np.int16)
    table[:2] = compute_gain(np.arange(2))
    table[2::4], table[3::4], table[4::4] = first, linear, last - first - linear
    return table
