import base64
import io
import re

import numpy as np
import pytest
import soundfile
from PIL import Image

import workbench as wb
from tests.support.audio_models import (
    make_identity_model,
    make_melody,
    make_pitch_model,
    make_streaming_model,
    make_tone,
)
from tests.support.browser import launch_chromium, open_monitored_page
from workbench.views.sections.audio import render_audio


def render_run(model, clip, frontend):
    result = model.run(clip, "reference", frontend=frontend)
    html = str(render_audio(result.audio, result.timeline))
    charts = decode_media(html, r"image/svg\+xml")
    return html + "".join(chart.getvalue().decode() for chart in charts)


def decode_media(html, media_type):
    return [
        io.BytesIO(base64.b64decode(text))
        for text in re.findall(rf'data:{media_type};base64,([^"]+)', html)
    ]


def test_player_has_the_clip_and_spectrogram_has_its_frequency():
    clip = wb.Audio(make_tone(6000, 1), 16000)
    html = render_run(make_pitch_model(), clip, "micro")
    (sound,) = decode_media(html, "audio/flac")
    np.testing.assert_allclose(soundfile.read(sound)[0], clip.samples, atol=2**-16)
    levels = np.asarray(Image.open(decode_media(html, "image/png")[0]))
    assert 8000 * (1 - levels.sum(1).argmax() / (len(levels) - 1)) == 6000


def test_player_of_a_long_clip_has_the_part_that_the_outputs_are_for():
    samples = np.zeros(200 * 100)
    samples[150 * 100] = 1
    html = render_run(
        make_identity_model((4000,)), wb.Audio(samples, 100), "waveform:sample_rate=100"
    )
    assert re.search(r"The player has 1\d\d–1\d\d s of 200 s", html)
    assert soundfile.info(decode_media(html, "audio/flac")[0]).duration == 30


@pytest.mark.parametrize("samples", [[0.0], np.zeros(500), np.full(500, 9.0)], ids=len)
@pytest.mark.parametrize("frontend", ["waveform", "mfcc:convention=librosa,normalize_peak=true"])
def test_degenerate_clip_is_drawn(samples, frontend):
    html = render_run(make_identity_model((10,)), wb.Audio(samples, 96000), frontend)
    assert "Waveform" in html and not re.search(r"[ ML\"](nan|inf)\b", html)


def test_labels_stay_text():
    model = make_pitch_model().reconfigure(labels=["<script>", "start_seconds", "<script>"])
    result = model.run(make_melody(), "reference", frontend="micro")
    assert list(result.timeline.table)[2:] == ["<script>", "start_seconds (1)", "<script> (2)"]
    assert "<script" not in render_audio(result.audio, result.timeline)


@pytest.mark.whole
def test_report_plays_the_clip_and_shows_the_whole_stream(tmp_path):
    path = tmp_path / "report.html"
    make_streaming_model().report(path, make_melody(), backends=["reference"], frontend="micro")
    with launch_chromium() as browser, open_monitored_page(browser, 390) as page:
        page.goto(path.as_uri())
        page.locator("[data-ready]").wait_for(state="attached")
        expect = pytest.importorskip("playwright.sync_api").expect
        expect(page.locator("audio")).to_have_js_property("duration", 4)
        assert "Highest in 133 runs" in page.locator("#outputs").inner_text()
        assert page.errors == page.outside == []
