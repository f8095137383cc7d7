# /// script
# dependencies = ["librosa", "numpy", "pymicro-features", "tensorflow-cpu"]
# ///
"""Records what outside implementations make of a synthetic sound, for test_frontends.py.

    uv run tests/data/audio/record_features.py [OUTPUT [SECONDS]]

The .npz has "pcm", "versions", "minute_crc32" (of pymicro-features' output for a minute of the
sound repeated), and an array under each value of the option `frontend` that must give it.
"""

import sys
import zlib
from importlib.metadata import version
from pathlib import Path

import librosa
import numpy as np
import tensorflow as tf
from pymicro_features import MicroFrontend
from tensorflow.lite.experimental.microfrontend.python.ops import audio_microfrontend_op


def synthesize_pcm(seconds):
    """Return silence, then sweeps in noise whose levels go from a few steps to hard clipping."""
    rng, times = np.random.default_rng(0), np.arange(int(16000 * seconds)) / 16000
    levels = 10 ** rng.uniform(0, 5, len(times) // 800 + 1).repeat(800)[: len(times)]
    signal = np.sin(2 * np.pi * 9000 * (times % 0.4) ** 2) + rng.normal(0, 0.3, len(times))
    return (signal * levels * (times > 0.04)).clip(-32768, 32767).astype(np.int16)


def run_pymicro_features(pcm):
    frontend = MicroFrontend()
    chunks = (pcm[start : start + 160].tobytes() for start in range(0, len(pcm), 160))
    rows = [frontend.process_samples(chunk).features for chunk in chunks]
    return np.float32([row for row in rows if row])


def run_tensorflow_micro(pcm, **options):
    return audio_microfrontend_op.audio_microfrontend(tf.constant(pcm), **options).numpy() / 25.6


def compute_tensorflow_logmel(x, length=480, step=320, count=40, band=(20, 4000), offset=1e-6):
    spectrum = tf.abs(tf.signal.stft(x, length, step))
    weights = tf.signal.linear_to_mel_weight_matrix(
        count, spectrum.shape[-1], 16000, *band, dtype=tf.float64
    )
    return tf.math.log(spectrum @ weights + offset)


def record_features(pcm):
    x, to_mfcc = pcm / 32768, tf.signal.mfccs_from_log_mel_spectrograms
    framing = {"sr": 16000, "hop_length": 320, "n_mels": 40}
    mel = librosa.feature.melspectrogram
    return {
        "micro:step_ms=10": run_pymicro_features(pcm),
        "micro:window_ms=25,step_ms=20,channels=32,pcan=false": run_tensorflow_micro(
            pcm, window_step=20, enable_pcan=False
        ),
        "micro:window_ms=64,step_ms=16,channels=104,min_hz=60,max_hz=7000,"
        "min_signal_remaining=0.4": run_tensorflow_micro(
            pcm,
            window_size=64,
            window_step=16,
            num_channels=104,
            lower_band_limit=60,
            upper_band_limit=7000,
            min_signal_remaining=0.4,
            enable_pcan=True,
        ),
        "logmel": compute_tensorflow_logmel(x),
        "logmel:window_ms=25.0625,channels=64,min_hz=125,max_hz=7500,log_offset=0.001": (
            compute_tensorflow_logmel(x, 401, 320, 64, (125, 7500), 0.001)
        ),
        "mfcc:normalize_peak=true": to_mfcc(compute_tensorflow_logmel(x / x.max()))[:, :10],
        "logmel:convention=librosa": librosa.power_to_db(mel(y=x, n_fft=480, **framing)).T,
        "logmel:convention=librosa,window_ms=25,fft_length=511,power=1,log_offset=0.01": np.log(
            mel(y=x, n_fft=511, win_length=400, power=1, **framing).T + 0.01
        ),
        "mfcc:convention=librosa,coefficients=13,fft_length=512,max_hz=6000": librosa.feature.mfcc(
            y=x, n_mfcc=13, n_fft=512, win_length=480, fmax=6000, **framing
        ).T,
    }


if __name__ == "__main__":
    path = sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("features.npz")
    pcm = synthesize_pcm(float(sys.argv[2]) if sys.argv[2:] else 0.4)
    arrays = {key: np.float32(value) for key, value in record_features(pcm).items()}
    names = ("librosa", "pymicro-features", "tensorflow-cpu")
    versions = [f"{name} {version(name)}" for name in names]
    checksum = zlib.crc32(run_pymicro_features(np.resize(pcm[1:], 60 * 16000)))
    np.savez_compressed(path, pcm=pcm, versions=versions, minute_crc32=checksum, **arrays)
