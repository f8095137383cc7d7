"""Audio clips: decoding, mixing down and resampling."""

import io
from typing import Any

import numpy as np

from workbench import limits
from workbench.data.audio.wav_header import repair_wav_length
from workbench.errors import InputError
from workbench.utils.formatting import format_count
from workbench.utils.validation import require_count

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
_SILENT_POWER_RATIO = 1e-3  # of the loudest channel: 30 dB below it
_CANCELLED_POWER_RATIO = 0.25
_MAX_CHANNELS = 1024  # libsndfile's limit
_UNRECOGNIZED_FORMAT = 1  # libsndfile's error code
_UNKNOWN_FRAME_COUNT = 2**63 - 1


class Audio:
    """A sound as a model's input, for samples that are not in a file.

    Args:
        samples: An array [samples] or [samples, channels]: floats with full scale at 1, or PCM of
            8, 16 or 32 bits. Channels are averaged, except for silent ones. Where they cancel
            each other, the loudest is used.
        sample_rate: Samples per second.

    Attributes:
        samples: The mono signal, as float32.
        channel_count: The number of channels that were given.
        notes: How the channels were mixed, and any fault of the file.

    Raises:
        InputError: `samples` is empty, not finite, or of another shape or dtype.
        LimitError: The sound is longer than `workbench.limits.audio_seconds`.
    """

    def __init__(self, samples: Any, sample_rate: int) -> None:
        require_count("sample_rate", sample_rate)
        array = np.asarray(samples)
        channel_count = array.shape[1] if array.ndim == 2 else 1
        if array.ndim not in (1, 2) or channel_count > _MAX_CHANNELS:
            raise InputError(
                f"samples must have the shape [samples] or [samples, channels], got {array.shape}."
            )
        if not array.size:
            raise InputError("the audio has no samples: it is empty or truncated. Save it again.")
        _check_duration(len(array), sample_rate)
        self.samples, self.notes = _mix_down(_to_floats(array).reshape(-1, channel_count))
        self.sample_rate, self.channel_count = int(sample_rate), channel_count

    def __repr__(self) -> str:
        return f"Audio({self.seconds:.3g} s at {self.sample_rate:,} Hz)"

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def resample(self, sample_rate: int) -> np.ndarray:
        """Return the samples at `sample_rate`."""
        if sample_rate == self.sample_rate:
            return self.samples
        import soxr

        return soxr.resample(self.samples, self.sample_rate, sample_rate)


def _check_duration(sample_count: int, sample_rate: int) -> None:
    limits.check("audio_seconds", -(-sample_count // sample_rate), "the audio's length in seconds")


def _to_floats(samples: np.ndarray) -> np.ndarray:
    dtype = samples.dtype
    if dtype.kind != "f" and dtype.name not in ("uint8", "int8", "int16", "int32"):
        raise InputError(f"samples must be floats, uint8, int8, int16 or int32, got {dtype}.")
    with np.errstate(all="ignore"):
        floats = samples.astype(np.float32, copy=False)
    if dtype.kind != "f":
        floats = floats / 2 ** (8 * dtype.itemsize - 1) - (dtype.kind == "u")
    if not np.isfinite(floats).all():
        raise InputError("the audio holds NaN or infinity. Record or export it again.")
    return floats


def _mix_down(samples: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the mono signal of `samples` [samples, channels], and a note on how it was made."""
    channel_count = samples.shape[1]
    if channel_count == 1:
        return samples[:, 0].copy(), []
    powers = np.array([channel.var(dtype=np.float64) for channel in samples.T])
    is_active = powers >= _SILENT_POWER_RATIO * powers.max()
    active_count = int(is_active.sum())
    mono = np.einsum("sc,c->s", samples, is_active.astype(np.float64)) / active_count
    # The mean of unrelated channels has 1 / active_count of their mean power.
    if mono.var() < _CANCELLED_POWER_RATIO * powers[is_active].mean() / active_count:
        index = powers.argmax()
        note = f"only channel {index + 1} of {channel_count}, as the channels cancel each other"
        return samples[:, index].copy(), [note]
    notes = [f"{active_count} channels averaged"] * (active_count > 1)
    if silent_count := channel_count - active_count:
        notes.append(f"{format_count(silent_count, 'silent channel')} ignored")
    return mono.astype(np.float32), notes


def decode_audio(data: bytes) -> Audio | None:
    """Return the sound of a file, or None if libsndfile does not recognize its format."""
    import soundfile

    data, notes = repair_wav_length(data)
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if file.frames == _UNKNOWN_FRAME_COUNT:
                raise InputError(
                    "the audio's header has no length, as in a file that was written to a pipe. "
                    "Save it again, directly to a file."
                )
            _check_duration(file.frames, file.samplerate)
            limits.check(
                "tensor_bytes", 4 * file.frames * file.channels, "the audio's size in bytes"
            )
            audio = Audio(file.read(file.frames, "float32"), file.samplerate)
    except soundfile.LibsndfileError as error:
        if error.code == _UNRECOGNIZED_FORMAT:
            return None
        cause = error.error_string.removesuffix(".")
        raise InputError(f"the audio is damaged ({cause}). Save or copy it again.") from error
    audio.notes[:0] = notes
    return audio


def to_pcm16(samples: np.ndarray) -> np.ndarray:
    """Round and saturate to int16. The samples of a 16-bit file come back unchanged."""
    return np.rint(samples * 32768.0).clip(-32768, 32767).astype(np.int16)
