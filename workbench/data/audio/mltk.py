"""The variant of the micro front end that Silicon Labs' MLTK describes in a model's metadata."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from workbench.data.audio.clips import to_pcm16
from workbench.data.audio.frontend import Framing, define_setting
from workbench.data.audio.micro import LOG_SCALE, MicroFrontend, scale_to_int8
from workbench.errors import InputError
from workbench.formats.tflite.mltk_parameters import read_mltk_parameters
from workbench.graph import Network, Tensor

# Each setting, its parameter, and the parameter that enables that one.
_PARAMETERS = (
    ("sample_rate", "sample_rate_hz", None),
    ("window_ms", "window_size_ms", None),
    ("step_ms", "window_step_ms", None),
    ("channels", "filterbank_n_channels", None),
    ("min_hz", "filterbank_lower_band_limit", None),
    ("max_hz", "filterbank_upper_band_limit", None),
    ("pcan", "pcan_enable", None),
    ("min_signal_remaining", "noise_reduction_min_signal_remaining", "noise_reduction_enable"),
    ("dc_notch", "dc_notch_filter_coefficient", "dc_notch_filter_enable"),
    ("range_db", "quantize_dynamic_scale_range_db", "quantize_dynamic_scale_enable"),
)
# The values that are implemented, by the parameter that enables them.
_REQUIRED_VALUES: dict[str, dict[str, float]] = {
    "sample_rate_hz": {"log_scale_enable": 1, "log_scale_shift": 6},
    "noise_reduction_enable": {
        "noise_reduction_smoothing_bits": 10,
        "noise_reduction_even_smoothing": 0.025,
        "noise_reduction_odd_smoothing": 0.06,
    },
    "pcan_enable": {
        "noise_reduction_enable": 1,
        "pcan_strength": 0.95,
        "pcan_offset": 80,
        "pcan_gain_bits": 21,
    },
}


def read_mltk_settings(network: Network) -> dict[str, Any]:
    """Return the settings of `MltkFrontend` that the model states, or {} if it states none.

    Raises:
        InputError: A parameter has a value that is not implemented.
    """
    parameters = {
        name.removeprefix("fe."): value
        for name, value in read_mltk_parameters(network).items()
        if isinstance(value, int | float)
    }
    for switch, required in _REQUIRED_VALUES.items():
        for name, expected in required.items() if parameters.get(switch) else ():
            if not math.isclose(parameters.get(name, expected), expected, rel_tol=1e-6):
                raise InputError(
                    f"the model's MLTK front end has {name}={parameters[name]:g}, and only "
                    f"{expected:g} is supported. Pass its features as an array."
                )
    return {
        setting: parameters[name]
        for setting, name, switch in _PARAMETERS
        if name in parameters and (switch is None or parameters.get(switch))
    }


@dataclass(frozen=True, kw_only=True)
class MltkFrontend(MicroFrontend):
    """Each default disables its stage.

    Attributes:
        dc_notch: The pole of a high-pass filter on the samples.
        range_db: The range below each window's peak that is mapped to int8.
    """

    name = "mltk"
    min_signal_remaining: float = define_setting(1.0, 0, 1)
    dc_notch: float | None = define_setting(None, 0, 0.9999)
    range_db: float | None = define_setting(None, 0.2, 1000)

    @property
    def scales_each_window(self) -> bool:
        return True

    def compute_features(self, samples: np.ndarray, framing: Framing, tensor: Tensor) -> np.ndarray:
        if tensor.dtype != np.int8:
            raise InputError(
                f"the mltk front end gives int8, and the input is {tensor.dtype}. Pass the "
                "features as an array."
            )
        pcm = to_pcm16(samples)
        if self.dc_notch is not None:
            pcm = _remove_dc(pcm, int(np.float32(self.dc_notch) * 32768))
        return self.compute_raw_features(pcm, framing)

    def scale_window(self, window: np.ndarray) -> np.ndarray:
        if self.range_db is None:
            return scale_to_int8(window)
        values, high = window.astype(np.int32), int(window.max())
        low = max(high - int(self.range_db * LOG_SCALE * math.log(10) / 20), 0)
        return ((values - low).clip(min=0) * 255 // max(high - low, 1) - 128).astype(np.int8)

    def _to_mels(self, hz: np.ndarray) -> np.ndarray:
        """MLTK takes this logarithm in double precision."""
        return (1127 * np.log1p(hz.astype(np.float64) / 700)).astype(np.float32)


def _remove_dc(pcm: np.ndarray, pole: int) -> np.ndarray:
    """Return y[n] = x[n] - x[n - 1] + `pole` × y[n - 1], with `pole` in Q15 and int16 overflow."""

    def filter_sample(previous: int, difference: int) -> int:
        return (difference + (pole * previous + 16384 >> 15) + 32768 & 0xFFFF) - 32768

    differences = memoryview(np.diff(pcm, prepend=np.int16(0)))
    filtered = accumulate(differences, filter_sample)
    return np.fromiter(filtered, np.int16, len(pcm))
