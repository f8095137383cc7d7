"""Views of a sound: its player, waveform, spectrogram and features, and the scores over time."""

import io
import math

import numpy as np
from markupsafe import Markup

from workbench.analysis.audio_timeline import Timeline
from workbench.data.audio.clips import Audio, to_pcm16
from workbench.data.audio.frontend import iterate_frame_blocks
from workbench.data.audio.windows import AudioWindows
from workbench.utils.formatting import shorten_text
from workbench.views.elements import render_note, render_summary, render_table_section
from workbench.views.markup import join, make_data_url, tag
from workbench.views.plot import Axis, Plot, make_linear_axis
from workbench.views.registry import render_result

MAX_PLAYER_SECONDS = 30
_COLUMN_COUNT = 880  # about one for each pixel of a plot
_LEFT = 44
_FFT_LENGTH, _DYNAMIC_RANGE_DB = 256, 70
_MAX_LABEL_LENGTH = 24
_TONES = ("conv", "bad", "depthwise", "dense", "math", "activation")
# From dark to light, so that it reads the same in both themes and without colour vision.
_PALETTE_STOPS = ((12, 10, 40), (70, 30, 120), (175, 55, 115), (245, 135, 70), (252, 245, 180))


def render_audio(audio: AudioWindows | None, timeline: Timeline | None) -> Markup | None:
    """Render a run's clip, and under it the run's timeline, on one time axis."""
    if audio is None:
        return None
    axis = _make_time_axis(max(audio.clip.seconds, audio.seconds[-1, 1]))
    waveform = _create_waveform_plot(audio.clip, axis._replace(ticks=()))
    start, end = audio.seconds[timeline.selected_index if timeline else 0]
    if timeline and not audio.is_streaming:
        y = waveform.axes[1]
        waveform.draw_box((start, end), (y.low, y.high), class_="band", data_tone="bad")
        waveform.draw_legend([("bad", "■ the window of the outputs")])
    plots = [waveform, _create_spectrogram_plot(audio, axis)]
    plots += [_create_features_plot(audio, axis)] if audio.features.shape[1] > 1 else []
    plots += [_create_timeline_plot(timeline, axis)] if timeline else []
    return join(
        [
            _render_player(audio.clip, (start + end) / 2),
            [plot.render() for plot in plots],
            timeline and _render_timeline_table(timeline),
        ]
    )


def render_clip_thumbnail(clip: Audio) -> Markup:
    """Render a small player, for one sample among many."""
    return _render_player(clip, float(np.abs(clip.samples).argmax()) / clip.sample_rate, 5)


@render_result.register(Timeline)
def _render_timeline(timeline: Timeline) -> Markup:
    plot = _create_timeline_plot(timeline, _make_time_axis(timeline.seconds[-1, 1]))
    return join(
        [render_summary(timeline.summary()), plot.render(), _render_timeline_table(timeline)]
    )


def _render_timeline_table(timeline: Timeline) -> Markup:
    """Only the drawn columns are embedded, in the table and in its download."""
    columns = [0, 1, *(2 + column for column in sorted(timeline.list_top_columns()))]
    title = (
        "Scores over time" if len(columns) - 2 == len(timeline.names) else "Top scores over time"
    )
    return render_table_section(timeline.table.iloc[:, columns], title)


def _render_player(clip: Audio, center: float, max_seconds: int = MAX_PLAYER_SECONDS) -> Markup:
    """Embed the clip or, of a long one, the `max_seconds` around the time `center`."""
    import soundfile

    start = max(min(center - max_seconds / 2, clip.seconds - max_seconds), 0)
    samples = clip.samples[int(start * clip.sample_rate) :][: max_seconds * clip.sample_rate]
    rate, file = min(max(clip.sample_rate, 8000), 24000), io.BytesIO()
    pcm = to_pcm16(Audio(samples, clip.sample_rate).resample(rate))
    soundfile.write(file, pcm, rate, format="FLAC")
    source = make_data_url("audio/flac", file.getvalue())
    player = tag("audio", src=source, controls=True, aria_label="The input sound", class_="player")
    excerpt = f"The player has {start:.0f}–{start + max_seconds:.0f} s of {clip.seconds:.0f} s."
    return join([player, render_note(excerpt * (clip.seconds > max_seconds))])


def _make_time_axis(seconds: float) -> Axis:
    ticks = make_linear_axis(seconds / 2, str).ticks
    step = ticks[1][0]
    values = [step * index for index in range(int(seconds / step + 1e-9) + 1)]
    return Axis(0, seconds, [(value, f"{value:g} s" if value else "0") for value in values])


def _reduce_to_columns(reduce: np.ufunc, values: np.ndarray) -> np.ndarray:
    """Merge neighbours along axis 0, so that at most `_COLUMN_COUNT` remain."""
    return reduce.reduceat(
        values, np.unique(np.arange(_COLUMN_COUNT) * len(values) // _COLUMN_COUNT)
    )


def _create_waveform_plot(clip: Audio, axis: Axis) -> Plot:
    lows, highs = (_reduce_to_columns(reduce, clip.samples) for reduce in (np.minimum, np.maximum))
    peak = float(max(-lows.min(), highs.max())) or 1.0
    ticks = [(value, f"{value:.2g}") for value in (-peak, 0, peak)]
    plot = Plot("Waveform", axis, Axis(-peak, peak, ticks), 96, left=_LEFT)
    times = np.linspace(0, clip.seconds, len(lows)).repeat(2)
    plot.draw_line(zip(times, np.stack([lows, highs], 1).ravel(), strict=True), "", "conv")
    return plot


def _create_spectrogram_plot(audio: AudioWindows, axis: Axis) -> Plot:
    samples = np.pad(audio.clip.resample(audio.sample_rate), _FFT_LENGTH // 2)
    step = min(max(len(samples) // _COLUMN_COUNT, _FFT_LENGTH // 4), _FFT_LENGTH // 2)
    window = np.hanning(_FFT_LENGTH).astype(np.float32)
    blocks = iterate_frame_blocks(samples, _FFT_LENGTH, step)
    magnitudes = np.concatenate([np.abs(np.fft.rfft(frames * window)) for frames in blocks])
    decibels = 20 * np.log10(_reduce_to_columns(np.maximum, magnitudes) + 1e-9)
    high = max(float(decibels.max()), -40.0)
    nyquist = audio.sample_rate / 2000
    y = Axis(0, nyquist, [(value, f"{value:g}") for value in (0, nyquist / 2, nyquist)])
    plot = Plot("Spectrogram, kHz", axis, y, 140, left=_LEFT)
    _draw_heat_map(plot, decibels, high - _DYNAMIC_RANGE_DB, high, audio.clip.seconds)
    return plot


def _create_features_plot(audio: AudioWindows, axis: Axis) -> Plot:
    count = audio.features.shape[1]
    y = Axis(0, count, [(0.5, "0"), (count - 0.5, f"{count - 1}")])
    plot = Plot("Features from the front end", axis, y, 124, left=_LEFT)
    features = _reduce_to_columns(np.maximum, audio.features)[:, :: math.ceil(count / 256)]
    values = np.nan_to_num(features.astype(np.float64), posinf=0, neginf=0)
    _draw_heat_map(plot, values, values.min(), values.max(), audio.seconds[-1, 1])
    return plot


def _draw_heat_map(plot: Plot, values: np.ndarray, low: float, high: float, seconds: float) -> None:
    """Draw `values` [times, rows] from 0 to `seconds`, with row 0 at the bottom."""
    from PIL import Image

    levels = ((values - low) / (high - low or 1)).clip(0, 1).T[::-1]
    image, file = Image.fromarray(np.rint(63 * levels).astype(np.uint8)), io.BytesIO()
    stops = np.linspace(0, 63, len(_PALETTE_STOPS))
    channels = [np.interp(np.arange(64), stops, values) for values in np.transpose(_PALETTE_STOPS)]
    image.putpalette(np.stack(channels, 1).astype(np.uint8).tobytes())
    image.save(file, "PNG")
    size = {"width": plot.to_pixel_x(seconds) - plot.left, "height": plot.bottom - plot.top}
    plot.marks.append(
        tag(
            "image",
            href=make_data_url("image/png", file.getvalue()),
            x=plot.left,
            y=plot.top,
            **size,
            preserveAspectRatio="none",
            image_rendering="pixelated" if len(values) < _COLUMN_COUNT / 4 else None,
        )
    )


def _create_timeline_plot(timeline: Timeline, axis: Axis) -> Plot:
    low, high = timeline.get_value_range()
    ticks = [(value, f"{value:.3g}") for value in (low, (low + high) / 2, high)]
    columns = timeline.list_top_columns()
    subject = "Score" if len(timeline.names) == 1 else "Scores"
    subject = subject if len(columns) == len(timeline.names) else f"Top {len(columns)} scores"
    y = Axis(low, high + (high - low) / 25, ticks)
    plot = Plot(f"{subject} over time", axis, y, 160, left=_LEFT)
    times = _reduce_to_columns(np.minimum, timeline.times)
    curves = _reduce_to_columns(np.maximum, timeline.finite_scores[:, columns]).T
    for curve, tone in reversed(list(zip(curves, _TONES, strict=False))):
        plot.draw_line(zip(times, curve, strict=True), "", tone)
    if len(columns) > 1:
        names = (shorten_text(timeline.names[column], _MAX_LABEL_LENGTH) for column in columns)
        plot.draw_legend([(tone, f"■ {name}") for tone, name in zip(_TONES, names, strict=False)])
    return plot
