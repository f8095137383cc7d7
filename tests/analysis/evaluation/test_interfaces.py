"""`evaluate` on sounds, from the command line, in a magic and on a Dask cluster."""

import json
import shutil

import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from PIL import Image
from traitlets.config import Config

import workbench as wb
from tests.support.audio_models import make_streaming_model, make_tone
from tests.support.html_pages import Page
from tests.support.shared import get_shared_model_path, get_shared_path
from tests.support.task_models import make_argmax_segmenter, paint_classes
from workbench.cli import main
from workbench.errors import RemoteError

MASK = np.eye(4, dtype=np.uint8)
ARGUMENTS = "photos --annotations truth --task segmentation --labels names.txt -b reference"
# Of 16 pixels, 4 of class 1 are predicted, and 10 are true.
METRICS = {"miou": (6 / 12 + 4 / 10) / 2, "pixel_accuracy": 10 / 16}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.tflite").write_bytes(make_argmax_segmenter().to_bytes())
    (tmp_path / "names.txt").write_text("sky\n<b>cat\ndog")
    truth = Image.fromarray(np.tri(4, dtype=np.uint8))
    for name, image in (("photos", paint_classes(MASK)), ("truth", truth)):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "a.png")


def run_command(capsys, arguments=""):
    assert main(f"evaluate model.tflite {ARGUMENTS} --json {arguments}".split()) == 0
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_command_prints_metrics_and_worst_samples(working_directory, capsys):
    reply = run_command(capsys)
    assert reply["metrics"] == pytest.approx(METRICS)
    assert [row["label"] for row in reply["per_class"]] == ["sky", "<b>cat"]
    assert [row["sample"] for row in reply["worst"]] == ["a.png"]


def test_magic_takes_labels_task_and_metric(working_directory):
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    try:
        shell.user_ns["count"] = lambda result, truth: truth.mask.sum()
        shell.run_line_magic("load_ext", "workbench")
        shell.run_line_magic("load_model", "model.tflite")
        result = shell.run_line_magic("evaluate", f"{ARGUMENTS} --metric $count")
    finally:
        InteractiveShell.clear_instance()
    assert result.metrics == pytest.approx({**METRICS, "metric": 10})
    text = Page(result._repr_html_()).text
    assert all(part in text for part in ("a.png", "37.5% of pixels differ", "<b>cat", "45.00%"))


@pytest.mark.whole
def test_scheduler_runs_samples_on_a_dask_cluster(working_directory, capsys, monkeypatch):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        address = cluster.scheduler_address
        assert run_command(capsys, f"--scheduler {address}") == run_command(capsys)
        model = wb.load("model.tflite", task="segmentation")
        result = model.evaluate(
            "photos",
            metric=lambda *_: {"on_worker": distributed.get_worker() is not None},
            backend="reference",
            scheduler=address,
        )
        assert result.metrics == {"on_worker": 1}
        cluster.scale(0)
        cluster.sync(cluster._correct_state)
        monkeypatch.setattr("workbench.analysis.evaluation.workers._CONNECT_TIMEOUT_SECONDS", 3)
        with pytest.raises(RemoteError, match="has no workers"):
            model.evaluate("photos", scheduler=address)


@pytest.mark.whole
def test_sounds_are_evaluated_through_a_front_end(tmp_path):
    for name, label in (("yes", "yes"), ("silence", "silence"), ("noise", "no")):
        (tmp_path / label).mkdir()
        shutil.copy(get_shared_path(f"audio/{name}_1000ms.wav"), tmp_path / label)
    result = wb.load(get_shared_model_path("micro_speech_quantized")).evaluate(
        tmp_path,
        labels=["silence", "unknown", "yes", "no"],
        frontend=get_shared_model_path("audio_preprocessor_int8"),
        backend="reference",
    )
    assert (result.top_1, list(result.worst["sample"])) == (2 / 3, ["no/noise_1000ms.wav"])
    assert "<audio" in result._repr_html_()


def test_streaming_model_is_scored_over_the_whole_clip():
    low_tone = wb.Audio(np.concatenate([make_tone(400, 0.2), np.zeros(1600)]), 16000)
    whistle = wb.Audio(np.concatenate([make_tone(4000, 0.2), np.zeros(4800)]), 16000)
    result = make_streaming_model().evaluate(
        [(low_tone, 0), (whistle, 1), (low_tone, 0)], frontend="micro", backend="reference"
    )
    assert result.confusion.to_numpy().tolist() == [[2, 0], [0, 1]]
    assert result.summary().count("is streamed") == 1
