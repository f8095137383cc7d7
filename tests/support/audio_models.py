"""Synthetic sounds, and small models that tell their pitch from micro front end features."""

import numpy as np

import workbench as wb

LABELS = ["silence", "low", "high"]
_BANDS = np.float32([np.zeros(40), np.arange(40) < 20, np.arange(40) >= 20])


def make_tone(hz, seconds=0.5, sample_rate=16000, level=0.4):
    times = np.arange(int(sample_rate * seconds)) / sample_rate
    return level * np.sin(2 * np.pi * hz * times) * np.hanning(len(times))


def make_melody():
    """Return four seconds: a low tone at 1–1.5 s, and a louder high one at 2.5–3 s."""
    pause = np.zeros(16000)
    return wb.Audio(
        np.concatenate([pause, make_tone(400), pause, make_tone(4000, level=0.8), pause]), 16000
    )


def make_pitch_model():
    b = wb.Builder("pitch")
    means = b.mean(b.input((1, 49, 40), name="audio_features"), [1])
    scores = b.softmax(b.fully_connected(means, _BANDS / 2, np.float32([3, 0, 0])))
    return b.build(scores, labels=LABELS)


def make_streaming_model():
    """Return a model whose one score follows the smoothed excess of the high bands."""
    b = wb.Builder("whistle")
    init = b.subgraph()
    init.assign_variable(init.var_handle(shared_name="level"), np.float32([[0]]))
    b.call_once(init=init)
    energy = b.fully_connected(b.mean(b.input((1, 3, 40)), [1]), (_BANDS[2:] - _BANDS[1]) / 20)
    handle = b.var_handle(shared_name="level")
    level = b.add(b.mul(b.read_variable(handle), 0.8), energy)
    b.assign_variable(handle, level)
    return b.build(b.logistic(b.sub(level, 5.0)))


def make_identity_model(shape, dtype="float32", **quantization):
    b = wb.Builder()
    return b.build(b.reshape(b.input(shape, dtype, **quantization), [-1]))
