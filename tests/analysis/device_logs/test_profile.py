"""`Model.load_profile`, on the tracer's and MicroProfiler's output."""

import math
import re
from base64 import b64decode

import pytest

import workbench as wb
from tests.support.device_logs import (
    LOG_DIRECTORY,
    SAVED_FORMS,
    make_traced_model,
    read_log_lines,
    write_log,
)
from tests.support.models import make_chain_model, make_doubling_loop_model
from workbench.analysis.report_data import ReportData
from workbench.errors import InputError
from workbench.views.sections.timing import render_profile, render_time_chart

_PROFILER_LINES = read_log_lines("m4_profiler.log")
LOG_LINES, CSV_LINES, TAG_LINES = _PROFILER_LINES[:7], _PROFILER_LINES[7:15], _PROFILER_LINES[15:]
PROFILER_TICKS = [182509, 124637, 70291, 102825, 16102, 3296, 9363]


def load_lines(directory, lines, model=None, **keywords):
    return (model or make_traced_model()).load_profile(write_log(directory, lines), **keywords)


def print_events(tags, ticks, rate=1):
    pairs = zip(tags.split(), ticks, strict=True)
    return [f"{tag} took {count} ticks ({1000 * count // rate} ms)." for tag, count in pairs]


def test_trace_gives_seconds_without_the_printing():
    profile = make_traced_model().load_profile(LOG_DIRECTORY / "m4_tensors.log")
    # MicroProfiler timed the same firmware with the printing off.
    assert profile.table["ticks"].tolist() == pytest.approx(PROFILER_TICKS, abs=400)
    assert profile.seconds == pytest.approx(profile.table["ticks"].sum() / 25e6)
    assert profile.summary().startswith("20.3 ms measured on the device")


@pytest.mark.parametrize("lines", [LOG_LINES, CSV_LINES], ids=["Log", "LogCsv"])
@pytest.mark.parametrize("form", SAVED_FORMS)
def test_profiler_output_in_any_saved_form(tmp_path, form, lines):
    profile = make_traced_model().load_profile(write_log(tmp_path, **SAVED_FORMS[form](lines)))
    assert profile.table["ticks"].tolist() == PROFILER_TICKS
    assert math.isnan(profile.seconds) and "time (ms)" not in profile.table


def test_given_rate_converts_ticks(tmp_path):
    for keywords, rate in (({"clock_hz": "80MHz"}, 80e6), ({"ticks_per_second": 1000}, 1e3)):
        profile = load_lines(tmp_path, CSV_LINES, **keywords)
        assert profile.seconds == pytest.approx(sum(PROFILER_TICKS) / rate)
    for keywords in ({"clock_hz": 1e6, "ticks_per_second": 1}, {"ticks_per_second": 0}):
        with pytest.raises(InputError, match="ticks_per_second"):
            load_lines(tmp_path, CSV_LINES, **keywords)


@pytest.mark.parametrize("rate, expected", [(64_000_000, 64e6), (1, None), (10**9, None)])
def test_rate_is_inferred_only_where_milliseconds_determine_it(tmp_path, rate, expected):
    lines = print_events("MUL ADD RELU", [2_000_000, 1_535_000, 1_921_000], rate)
    assert load_lines(tmp_path, lines, make_chain_model()).ticks_per_second == expected


def test_median_of_complete_runs_and_own_events_are_ignored(tmp_path):
    tags = "RELU" + " preprocess MUL ADD RELU" * 3 + " MUL"
    lines = print_events(tags, [7, 99, 1, 20, 3, 99, 2, 10, 3, 99, 9, 30, 3, 7])
    profile = load_lines(tmp_path, lines, make_chain_model())
    assert (profile.ticks, profile.runs) == ([2, 20, 3], 3)
    assert "Skipped at line 1 of uart.log (and 1 more)" in profile.summary()


def test_subgraph_events_belong_to_their_op(tmp_path):
    lines = print_events("WHILE LESS MUL LESS MUL LESS", [100, 1, 2, 1, 2, 1])
    assert load_lines(tmp_path, lines, make_doubling_loop_model()).ticks == [100]


def test_totals_per_tag_suit_only_a_model_without_repeated_types(tmp_path):
    with pytest.raises(InputError, match=r"line 1: LogTicksPerTagCsv.* repeats a type"):
        load_lines(tmp_path, TAG_LINES)
    lines = [TAG_LINES[0], "MUL, 5", "ADD, 6", "RELU, 7", '"total number of ticks", 18']
    profile = load_lines(tmp_path, lines, make_chain_model())
    assert profile.ticks == [5, 6, 7] and "adds up every Invoke()" in profile.summary()


@pytest.mark.parametrize(
    "lines, message",
    [
        (LOG_LINES[:4], "line 4: the events end before op 4 MAX_POOL_2D"),
        (LOG_LINES[:3] + LOG_LINES[4:], "line 4: got MAX_POOL_2D where net has op 3 ADD"),
        (CSV_LINES[:3] + CSV_LINES[4:], "line 4: event 3 follows event 1"),
        (print_events("MUL ADD RELU", [1, 2, 3]), "line 1: got MUL .* another model"),
        ([*CSV_LINES[:-1], "6,SOFTMAX,-1"], "line 8: op 6 SOFTMAX .* ends before it starts"),
        ([f"{line.split()[0]} took 0 ticks (0 ms)." for line in LOG_LINES], "took 0 ticks"),
        (["Hello"], "holds no op times"),
    ],
)
def test_bad_log_names_the_line(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        load_lines(tmp_path, lines)


def test_longer_stack_of_one_type_is_another_model(tmp_path):
    b = wb.Builder()
    model = b.build(b.neg(b.neg(b.input((1,)))))
    with pytest.raises(InputError, match=r"line 3: .* of another model"):
        load_lines(tmp_path, print_events("NEG NEG NEG", [1, 2, 3]), model)


@pytest.mark.parametrize("clock_hz, slowest", [(None, "182,509 ticks"), (25e6, "7.3 ms")])
def test_views_show_device_times(tmp_path, clock_hz, slowest):
    model, profile = make_traced_model(), load_lines(tmp_path, CSV_LINES, clock_hz=clock_hz)
    report_data = ReportData(model.model_summary, model.plan(), ["cpu"], profiles=[profile])
    graph_view = model.graph("time", profile=profile)
    assert graph_view.overlays["time"].labels[0] == slowest
    html = str(render_profile(profile))
    assert slowest in html and "measured on the device" in html and "nan " not in html
    lane = b64decode(re.search('base64,([^"]*)', render_time_chart(profile, is_lane=True))[1])
    assert b"Measured time: the device" in lane
    assert ("Chrome trace" in profile._repr_html_()) == bool(clock_hz)
    assert report_data._summarize_timing().op == 0
