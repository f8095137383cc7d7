import csv
import io
import json
import re
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support.html_pages import MARKUP_NAMES, get_svg_texts
from workbench.analysis.top_k import TopK
from workbench.errors import InputError
from workbench.views.export import chrome_trace, to_csv, to_svg


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_csv_escapes_formulas_but_not_numbers(dtype):
    names = ["=1+1", "+a", "-b", "@c", "\t=d", " =e", 'say "x",\ny', None]
    table = pd.DataFrame({"=name": pd.Series(names, dtype=dtype), "value": -1.5})
    before = table.copy()
    header, *rows = csv.reader(io.StringIO(to_csv(table)))
    assert header == ["'=name", "value"]
    assert [row[0] for row in rows] == [*(f"'{name}" for name in names[:6]), names[6], ""]
    assert {row[1] for row in rows} == {"-1.5"}
    pd.testing.assert_frame_equal(table, before)


def test_chrome_trace_lists_ops_sequentially_in_microseconds():
    profile = wb.load("mobilenet.tflite").compile("reference").profile(runs=1)
    events = [e for e in json.loads(chrome_trace(profile))["traceEvents"] if e["ph"] == "X"]
    assert [event["dur"] for event in events] == pytest.approx(
        list(profile.table["time (ms)"] * 1e3)
    )
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(profile.seconds * 1e6)
    assert events[0]["name"] == f"0 {profile.table['type'][0]}"


def test_to_svg_returns_standalone_file_per_chart():
    plan = wb.load("mobilenet.tflite").plan()
    files = to_svg(plan)
    assert list(files) == ["activations_by_address.svg", "the_whole_arena_itemised.svg"]
    root = ElementTree.fromstring(files["activations_by_address.svg"])
    assert root.get("viewBox") == f"0 0 960 {root.get('height')}"
    texts = get_svg_texts(root)
    assert texts.count("Activations by address") == 1
    assert any(f"peak at op {plan.peak_op}" in text for text in texts)
    # Editors and converters read no further than this, and know none of these functions.
    portable_css = root.find("{*}style").text.partition("@supports")[0]
    assert not re.search(r"var\(|light-dark\(|color-mix\(", portable_css)
    assert ".block { fill: currentColor; fill-opacity: 0.42;" in portable_css


def test_to_svg_keeps_labels_as_text():
    labels = [*MARKUP_NAMES, "${width}"]
    [file] = to_svg(TopK(np.arange(5.0), 5, labels)).values()
    assert set(labels) <= set(get_svg_texts(ElementTree.fromstring(file)))


def test_to_svg_numbers_charts_with_equal_titles():
    profile = wb.load("mobilenet.tflite").compile("reference").profile(runs=1)
    doubled = SimpleNamespace(_repr_html_=lambda: 2 * profile._repr_html_())
    assert {"by_type.svg", "by_type-2.svg"} <= set(to_svg(doubled))


def test_to_svg_rejects_value_without_view():
    with pytest.raises(InputError, match="got int"):
        to_svg(3)
