import io

import numpy as np
import pytest
import soundfile

import workbench as wb
from tests.support.audio_models import make_identity_model, make_tone
from workbench.data.input_files import parse_input


def encode_audio(samples, sample_rate, format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, sample_rate, subtype, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    ("format", "subtype", "sample_rate", "channel_count", "tolerance"),
    [
        ("WAV", "PCM_16", 44100, 2, 1e-4),
        ("WAV", "PCM_U8", 8000, 1, 2e-2),
        ("WAVEX", "PCM_24", 48000, 6, 1e-5),
        ("WAV", "FLOAT", 22050, 1, 1e-5),
        ("WAV", "ULAW", 8000, 1, 2e-2),
        ("FLAC", "PCM_24", 96000, 2, 1e-5),
        ("AIFF", "PCM_32", 32000, 3, 1e-5),
        ("OGG", "VORBIS", 44100, 2, 3e-2),
        ("MP3", None, 44100, 1, 3e-2),
    ],
)
def test_file_gives_the_same_signal_in_any_format(
    format, subtype, sample_rate, channel_count, tolerance
):
    times = np.arange(sample_rate // 2) / sample_rate
    tone = 0.4 * np.sin(2 * np.pi * 440 * times) * np.sin(2 * np.pi * times) ** 2
    gains = np.arange(1, channel_count + 1) / (channel_count + 1) * 2  # whose mean is 1
    audio = parse_input(encode_audio(np.outer(tone, gains), sample_rate, format, subtype), "x.png")
    assert (audio.sample_rate, audio.channel_count) == (sample_rate, channel_count)
    times = np.arange(8000) / 16000
    expected = 0.4 * np.sin(2 * np.pi * 440 * times) * np.sin(2 * np.pi * times) ** 2
    np.testing.assert_allclose(audio.resample(16000), expected, atol=tolerance)


def test_int16_input_gets_the_samples_of_a_16_bit_file_unchanged(tmp_path):
    pcm = np.arange(-32768, 32768).astype(np.int16)
    soundfile.write(tmp_path / "all.wav", np.stack([pcm] * 3, 1), 16000)
    model = make_identity_model((1, 65536), "int16")
    assert np.array_equal(
        model.prepare(tmp_path / "all.wav", frontend="waveform").arrays[0][0], pcm
    )


def test_wav_from_a_pipe_is_read_despite_its_unknown_length():
    data = bytearray(encode_audio(make_tone(440), 16000))
    data[4:8] = data[40:44] = b"\xff" * 4
    assert parse_input(bytes(data), "piped.wav").seconds == 0.5


@pytest.mark.parametrize(
    ("stated_size", "file_size", "trailer", "seconds", "note"),
    [
        (0, None, b"", 0.5, "states 0 of 16,000 bytes"),
        (4000, None, b"", 0.5, "states 4,000 of 16,000 bytes"),
        (16000, 8044, b"", 0.25, "truncated file with 8,000 of 16,000 bytes"),
        (16000, None, b"LIST\4\0\0\0INFO", 0.5, None),
        (16000, None, b"TAG" + b"x" * 125, 0.5, None),
    ],
    ids=["zero", "stale", "truncated", "chunk", "tag"],
)
def test_wav_length_is_checked_against_its_header(stated_size, file_size, trailer, seconds, note):
    data = bytearray(encode_audio(make_tone(440), 16000))
    data[4:8], data[40:44] = ((stated_size + n).to_bytes(4, "little") for n in (36, 0))
    audio = parse_input(bytes(data[:file_size]) + trailer, "clip.wav")
    assert audio.seconds == seconds
    assert note in audio.notes[0] if note else not audio.notes


@pytest.mark.parametrize(
    ("gains", "note"),
    [
        ([1, -1], "only channel 1 of 2"),
        ([-0.9, 1], "only channel 2 of 2"),
        ([1e-3, 1], "1 silent channel ignored"),
        ([0, 0, 1, 0, 0, 0], "5 silent channels ignored"),
    ],
)
def test_silent_or_inverted_channels_do_not_weaken_the_sound(gains, note):
    tone = make_tone(440)
    inputs = make_identity_model((8000,)).prepare(
        wb.Audio(np.outer(tone, gains), 16000), frontend="waveform"
    )
    assert np.array_equal(inputs.arrays[0], tone.astype(np.float32)) and note in inputs.notes[0]


def test_unrelated_channels_are_averaged():
    noise = np.random.default_rng(0).normal(0, 0.1, (4000, 6))
    np.testing.assert_allclose(wb.Audio(noise, 8000).samples, noise.mean(1), atol=1e-7)


def make_flac_without_length():
    data = encode_audio(make_tone(440), 16000, "FLAC")
    return data[:22] + bytes(4) + data[26:]


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        (np.uint8([0, 128, 192]), [-1, 0, 0.5]),
        (np.int32([[-(2**31), -(2**30)]]), [-0.75]),
        ([0.25], [0.25]),
    ],
)
def test_arrays_are_scaled_by_their_dtype(samples, expected):
    assert wb.Audio(samples, 8000).samples.tolist() == expected


@pytest.mark.parametrize(
    ("samples", "sample_rate", "message"),
    [
        (np.zeros((2, 16000)), 16000, r"\[samples, channels\], got \(2, 16000\)"),
        (np.zeros(9, np.int64), 16000, "got int64"),
        ([np.nan], 16000, "NaN"),
        ([0.0], 0, "sample_rate"),
    ],
)
def test_invalid_array_is_rejected(samples, sample_rate, message):
    with pytest.raises(wb.InputError, match=message):
        wb.Audio(samples, sample_rate)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_audio(np.zeros(0), 16000), "has no samples"),
        (encode_audio(np.zeros(99), 16000)[:30], "the audio is damaged"),
        (encode_audio(make_tone(440), 16000, "FLAC")[:-900], "the audio is damaged"),
        (encode_audio(np.float32([np.inf]), 16000, subtype="FLOAT"), "NaN or infinity"),
        (b"\0\0\0\x20ftypM4A " + bytes(99), "audio that libsndfile reads"),
        (make_flac_without_length(), "has no length, as in a file that was written to a pipe"),
    ],
    ids=["empty", "header", "truncated", "infinite", "aac", "piped"],
)
def test_unusable_file_names_the_cause(data, message):
    with pytest.raises(wb.InputError, match=f"Cannot read clip.*{message}"):
        parse_input(data, "clip")


def test_length_is_limited():
    assert parse_input(encode_audio(np.zeros(6000), 10), "clip").seconds == 600
    with pytest.raises(wb.LimitError, match=r"601, past the limit of 600.*audio_seconds"):
        parse_input(encode_audio(np.zeros(6001), 10), "clip")
