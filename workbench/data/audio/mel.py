"""Log-mel spectrograms and MFCCs in float, by the conventions of `tf.signal` or of librosa."""

from dataclasses import dataclass

import numpy as np

from workbench.data.audio.frontend import (
    Framing,
    Frontend,
    define_choice,
    define_setting,
    iterate_frame_blocks,
)
from workbench.errors import InputError
from workbench.graph import Tensor

_MIN_POWER, _DYNAMIC_RANGE_DB = 1e-10, 80  # the defaults of librosa.power_to_db
_SLANEY_LOG_STEP = np.log(6.4) / 27  # per mel, above 1 kHz, which is 15 mels


@dataclass(frozen=True, kw_only=True)
class LogMel(Frontend):
    """A setting of None takes the default of `convention`."""

    name = "logmel"
    convention: str = define_choice("tensorflow", "librosa")
    window_ms: float = define_setting(30.0, 0.01, 1000)
    step_ms: float = define_setting(20.0, 0.01, 1000)
    fft_length: int | None = define_setting(None, 2, 1 << 16, int)
    channels: int = define_setting(40, 1, 512, int)
    min_hz: float | None = define_setting(None, 0, 192_000)
    max_hz: float | None = define_setting(None, 1, 192_000)
    power: float | None = define_setting(None, 0.1, 4)
    log_offset: float | None = define_setting(None, 1e-30, 1e6)
    normalize_peak: bool = define_choice(False, True)

    @property
    def puts_features_first(self) -> bool:
        return self._is_librosa

    @property
    def _is_librosa(self) -> bool:
        return self.convention == "librosa"

    @property
    def _window_length(self) -> int:
        return self.count_samples("window_ms", self.window_ms, minimum=2)

    def get_framing(self, is_streaming: bool) -> Framing:
        self.check_band(*self._get_band())
        if self._get_fft_length() < self._window_length:
            raise InputError(
                f"fft_length must be at least the window's {self._window_length} samples, "
                f"got {self.fft_length}."
            )
        # librosa centres a frame on its step, and pads the clip as far as that needs.
        length = self._get_fft_length() % 2 if self._is_librosa else self._window_length
        return Framing(length, self.count_samples("step_ms", self.step_ms), self.channels)

    def describe(self, framing: Framing) -> str:
        return f"{self.convention} {super().describe(framing._replace(length=self._window_length))}"

    def compute_features(self, samples: np.ndarray, framing: Framing, tensor: Tensor) -> np.ndarray:
        fft_length, window = self._get_fft_length(), np.hanning(self._window_length + 1)[:-1]
        if self.normalize_peak and samples.max() > 0:
            samples = samples / samples.max()
        if self._is_librosa:
            samples, margin = np.pad(samples, fft_length // 2), fft_length - len(window)
            window = np.pad(window, (margin // 2, margin - margin // 2))
        elif len(window) % 2:  # tf.signal's window of odd length is symmetric
            window = np.hanning(len(window))
        power, weights = (
            self.power or (2 if self._is_librosa else 1),
            self._make_weights(fft_length),
        )
        mels = np.concatenate(
            [
                np.abs(np.fft.rfft(frames * window, fft_length)) ** power @ weights
                for frames in iterate_frame_blocks(samples, len(window), framing.step)
            ]
        )
        if self.log_offset or not self._is_librosa:
            return np.log(mels + (self.log_offset or 1e-6))
        decibels = 10 * np.log10(mels.clip(min=_MIN_POWER))
        return decibels.clip(min=decibels.max() - _DYNAMIC_RANGE_DB)

    def _get_fft_length(self) -> int:
        length = self._window_length
        return self.fft_length or (length if self._is_librosa else 1 << (length - 1).bit_length())

    def _get_band(self) -> tuple[float, float]:
        low, high = (0, self.sample_rate / 2) if self._is_librosa else (20, 4000)
        return low if self.min_hz is None else self.min_hz, self.max_hz or high

    def _make_weights(self, fft_length: int) -> np.ndarray:
        """Return triangles [bins, channels]: of unit height in mels, or of unit area in hertz."""
        bins, band = np.fft.rfftfreq(fft_length, 1 / self.sample_rate), np.array(self._get_band())
        if self._is_librosa:
            low, high = _to_slaney_mels(band)
            edges = _from_slaney_mels(np.linspace(low, high, self.channels + 2))
        else:
            bins, (low, high) = np.log1p(bins / 700), np.log1p(band / 700)
            edges = np.linspace(low, high, self.channels + 2)
        triangles = [np.interp(bins, edges[i : i + 3], [0, 1, 0]) for i in range(self.channels)]
        weights, widths = np.transpose(triangles), edges[2:] - edges[:-2]
        if self._is_librosa:
            weights *= 2 / widths
        return weights


@dataclass(frozen=True, kw_only=True)
class Mfcc(LogMel):
    name = "mfcc"
    coefficients: int = define_setting(10, 1, 512, int)

    def get_framing(self, is_streaming: bool) -> Framing:
        if self.coefficients > self.channels:
            raise InputError(
                f"coefficients must be at most channels ({self.channels}), got {self.coefficients}."
            )
        return super().get_framing(is_streaming)._replace(feature_count=self.coefficients)

    def compute_features(self, samples: np.ndarray, framing: Framing, tensor: Tensor) -> np.ndarray:
        phases = np.outer(np.arange(self.channels) + 0.5, np.arange(self.coefficients))
        dct = np.sqrt(2 / self.channels) * np.cos(np.pi / self.channels * phases)
        if self._is_librosa:  # whose DCT is orthonormal
            dct[:, 0] /= np.sqrt(2)
        return super().compute_features(samples, framing, tensor) @ dct


def _to_slaney_mels(hz: np.ndarray) -> np.ndarray:
    return hz.clip(max=1000) * 0.015 + np.log(hz.clip(min=1000) / 1000) / _SLANEY_LOG_STEP


def _from_slaney_mels(mels: np.ndarray) -> np.ndarray:
    return mels.clip(max=15) / 0.015 * np.exp((mels.clip(min=15) - 15) * _SLANEY_LOG_STEP)
