import base64
import csv
import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.drawn import generate_test_set
from tests.support.html_pages import (
    MARKUP_NAMES,
    Page,
    find_svg_marks,
    get_bar_heights,
    get_svg_texts,
    make_markup_named_model,
)
from workbench.analysis.benchmark import Benchmark
from workbench.analysis.top_k import TopK
from workbench.api.report_data import ReportOptions, collect_report_data
from workbench.graph import Op, Quantization, Tensor
from workbench.views.elements import MAX_ROWS
from workbench.views.outputs import describe_output


def render_page(result):
    return Page(result._repr_html_())


@pytest.fixture(scope="module")
def model():
    return wb.load("mobilenet.tflite")


@pytest.fixture(scope="module")
def failing_diff(model):
    dump = dict(model.run(backend="reference", capture=True).tensors)
    name = model.network.main.ops[5].outputs[0].name
    dump[name] = dump[name].copy()
    dump[name][0, 3, 2, 1] ^= 64
    return model.diff(backends="reference", against=dump)


def test_arena_map_is_to_scale_and_marks_peak_and_budget(model):
    plan = model.plan(model.plan().total - 1000)
    page = render_page(plan)
    figure = page.find_figure("Activations by address")
    heights = [float(block.get("height")) for block in find_svg_marks(figure, "block")]
    scale = max(heights) / plan.table["bytes"].max()
    np.testing.assert_allclose(heights, np.maximum(plan.table["bytes"] * scale, 1), atol=0.02)
    said = " ".join(get_svg_texts(figure))
    assert f"at op {plan.peak_op}" in said
    assert "lower bound" in said
    assert "budget" in said
    assert "1,000 over the budget" in page.text
    item_count = np.count_nonzero(plan.breakdown.set_index("item").drop("total"))
    assert len(find_svg_marks(page.find_figure("itemised"), "block")) == item_count
    assert f"{plan.total:,}" in page.text


def test_profile_bars_are_to_scale(model):
    profile = model.compile("reference").profile(runs=1)
    page = render_page(profile)
    paths = page.find_figure("Measured time").findall(".//{*}path[@class='toned']")
    heights = sorted(height for path in paths for height in get_bar_heights(path))
    times = np.sort(profile.table["time (ms)"])
    np.testing.assert_allclose(heights, np.maximum(times * heights[-1] / times[-1], 1), atol=0.2)
    assert {"profile.csv", "profile.trace.json", "slowest_ops.svg"} <= set(page.downloads)


def test_diff_marks_first_mismatch_in_chart_and_graph(model, failing_diff):
    assert "first at fault: op 5" in get_svg_texts(
        render_page(failing_diff).find_figure("largest error")
    )
    graph = render_page(model.graph(diff=failing_diff))
    flagged = [
        node.get("data-op") for each in graph.figures for node in find_svg_marks(each, "flagged")
    ]
    assert flagged[0] == "5"


def test_diff_against_float_model_adds_snr_chart(model, failing_diff):
    float_model = wb.load("mobilenet_float.tflite")
    page = render_page(model.diff(model.sample_image, backends="reference", against=float_model))
    assert page.find_figure("signal to noise") is not None
    assert len(render_page(failing_diff).figures) == 1


def decode_pixels(feature_map):
    return np.array(Image.open(io.BytesIO(base64.b64decode(feature_map["src"].split(",")[1]))))


def test_op_output_has_difference_map(model, failing_diff):
    op = model.network.main.ops[5]
    output = describe_output(
        op, failing_diff.captured["reference"], False, failing_diff, "reference"
    )
    difference = output["difference"]
    assert difference["against"] == "the dump"
    assert difference["facts"]["differing"].startswith("1 of ")
    assert difference["facts"]["first at"] == "[0, 3, 2, 1]"
    stored = int(failing_diff.captured["reference"][op.outputs[0]][0, 3, 2, 1])
    quantization = op.outputs[0].quantization
    expected_sides = ("reference", stored), ("the dump", stored ^ 64)
    for side, (name, integer) in zip(difference["sides"], expected_sides, strict=True):
        assert (side["name"], side["stored"]) == (name, str(integer))
        real = quantization.scale * (integer - quantization.zero_point)
        assert float(side["real"]) == pytest.approx(real, rel=1e-5)
    assert np.argwhere(decode_pixels(difference["map"])).tolist() == [[3, 2]]


@pytest.mark.parametrize(
    ("dtype", "quantization", "values", "expected_sides"),
    [
        ("int8", ([0.5, 0.25], [0, 3]), (1.0, 1.1), [("7", "1"), ("≈ 7.40", "1.1")]),
        ("int8", ([0.5], [0]), (1.0, np.nan), [("2", "1"), (None, "nan")]),
        ("float32", None, (1.0, 1.0000001), [(None, "1.0"), (None, "1.0000001")]),
    ],
)
def test_difference_claims_only_integers_that_are_stored(
    dtype, quantization, values, expected_sides
):
    quantization = quantization and Quantization.create(*quantization)
    tensor = Tensor(0, "t", (2,), np.dtype(dtype), quantization)
    diff = SimpleNamespace(
        against="float", values=lambda *_: [np.float32([0, value]) for value in values]
    )
    captured = {tensor: np.zeros(2, dtype)}
    sides = describe_output(Op(0, "X", [], [tensor]), captured, False, diff, "cpu")["difference"][
        "sides"
    ]
    assert [(side.get("stored"), side["real"]) for side in sides] == expected_sides


@pytest.mark.parametrize("channels_first", [False, True])
def test_feature_maps_tile_the_channels(channels_first):
    values = np.zeros((1, 20, 20, 6), np.float32)
    values[0, 4, 7, 5] = 1
    values = values.transpose(0, 3, 1, 2) if channels_first else values
    tensor = Tensor(0, "t", values.shape, values.dtype)
    output = describe_output(
        Op(0, "X", [], [tensor]), {tensor: values}, channels_first, None, "cpu"
    )
    assert np.argwhere(decode_pixels(output["maps"][0]) == 30).tolist() == [[21 + 4, 21 + 7]]


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (1, 1, 1, 1001), (3, 500), (2, 3, 4, 5, 6)])
def test_op_output_handles_any_shape_with_nan_and_infinity(shape, recwarn):
    values = np.resize(np.float32([1, np.nan, -np.inf, np.inf, 3]), shape)
    tensor = Tensor(0, "t", shape, values.dtype)
    output = describe_output(Op(0, "X", [], [tensor]), {tensor: values}, False, None, "cpu")
    assert len(output["maps"]) == (values.size > 1)
    assert not recwarn


def test_top_k_shows_image_and_labelled_bars(model):
    top = model.run(model.sample_image, backend="reference").top_k(3)
    page = render_page(top)
    assert any(source.startswith("data:image/jpeg") for source in page.values("src"))
    assert get_svg_texts(page.figures[0])[::2] == list(top.table["label"])


def make_passthrough_model(shape):
    builder = wb.Builder()
    return builder.build(builder.relu(builder.input(shape, "float32")))


@pytest.mark.parametrize(
    ("shape", "is_ranked"),
    [
        *((shape, True) for shape in [(9,), (1, 9), (3, 9), (1, 1, 1, 9), (2, 9, 1, 1)]),
        *((shape, False) for shape in [(1, 1), (3, 1), (1, 40, 4), (1, 9, 9), (1, 9, 9, 1)]),
    ],
)
def test_explorer_ranks_scores_but_not_masks_or_boxes(shape, is_ranked):
    explorer = make_passthrough_model(shape).explore(backend="reference", against="reference")
    assert ("Top class" in Page(explorer._repr_html_()).text) == is_ranked


def test_image_output_is_shown_beside_input():
    figure = Image.new("L", (24, 20))
    figure.putpixel((7, 4), 255)
    result = make_passthrough_model((1, 20, 24, 1)).run(
        figure, normalize="0..1", backend="reference"
    )
    _, output = render_page(result).values("src")
    assert np.argwhere(decode_pixels({"src": output})).tolist() == [[4, 7]]


@pytest.mark.whole
def test_finding_suggests_schedule_within_budget(model):
    minimum, second, *_ = model.compile("npu").schedule.tradeoff().points
    feature_map = collect_report_data(
        model, None, ["npu"], ReportOptions(budget=second.sram - 1, against="reference")
    )
    fits = (
        f"A schedule that fits, sram={minimum.sram}, takes an estimated {minimum.cycles:,} cycles."
    )
    assert feature_map.findings()[0].answer.endswith(fits)
    feature_map.plan = model.plan(minimum.sram - 1)
    assert feature_map.findings()[0].answer.endswith(f"takes less than {minimum.sram:,}.")


def test_top_k_renders_negative_and_nan_scores():
    figure = render_page(TopK(np.array([-1.0, np.nan, 3.0]), 3)).figures[0]
    widths = [bar.get("width").removesuffix("%") for bar in find_svg_marks(figure, "toned")]
    best, negative, missing = map(float, widths)
    assert best / negative == pytest.approx(3, 0.01)
    assert missing == pytest.approx(100 / 440, abs=0.01)  # one pixel


def test_long_table_is_truncated_but_csv_is_complete():
    page = render_page(TopK(np.zeros((MAX_ROWS, 4)), 2))
    assert f"The first {MAX_ROWS} of {2 * MAX_ROWS} rows" in page.text
    assert page.downloads["top_classes.csv"].count("\n") == 2 * MAX_ROWS + 1


@pytest.mark.parametrize("times", [[1e-3], [1e-3, 2e-3, 9e-3], [1e-6, 1.0], [0.0, 0.0]])
def test_benchmark_has_one_dot_per_repeat(times):
    page = render_page(Benchmark("cpu", times, 10))
    assert len(find_svg_marks(page.figures[0], "sample")) == len(times)
    assert "std (ms)" in page.text


def test_schedule_shows_cascades_rolling_buffers_and_estimate_label(model):
    schedule = model.compile("npu", sram="min").schedule
    page = render_page(schedule)
    figure = page.find_figure("NPU SRAM")
    rolling = [
        block for block in find_svg_marks(figure, "block") if "rolling" in "".join(block.itertext())
    ]
    assert len(rolling) == (schedule.buffers["kind"] == "rolling").sum() > 0
    assert len(find_svg_marks(figure, "band")) == len(schedule.cascades) + 1  # and the peak's
    assert page.find_figure("Estimated cycles") is not None
    tradeoff = schedule.tradeoff()
    assert len(find_svg_marks(render_page(tradeoff).figures[0], "choice")) == len(tradeoff.table)


def test_graph_marks_fallbacks():
    model = wb.load("mobilenet_float.tflite")
    schedule = model.compile("npu").schedule
    figures = render_page(model.graph("placement", schedule=schedule)).figures
    flagged = {
        int(node.get("data-op")) for each in figures for node in find_svg_marks(each, "flagged")
    }
    assert flagged == set(schedule.fallbacks["op"]) != set()
    assert len(render_page(schedule).figures) == 1  # the SRAM map; there are no cycles to chart
    assert render_page(schedule.tradeoff()).figures == []


def test_confusion_matrix_rows_are_true_classes(model):
    figures, classes = generate_test_set(6)
    data = [(Image.fromarray(p), (int(c) + 1) % 12) for p, c in zip(figures, classes, strict=True)]
    evaluation = model.evaluate(data, backend="reference")
    tips = [
        tip.text for tip in render_page(evaluation).find_figure("Confusion").findall(".//{*}title")
    ]
    for (truth, predicted), count in evaluation.confusion.stack().items():
        assert (
            f"{count} of {evaluation.confusion.loc[truth].sum()} {truth} taken for {predicted}"
            in tips
        )


@pytest.mark.whole
def test_sensitivity_ranks_worst_op_first():
    sensitivity = wb.load("mobilenet_float.tflite").sensitivity(wb.sample_pictures(), trials=2)
    assert render_page(sensitivity).figures[0].find(".//{*}g[@data-op]").get("data-op") == str(
        *sensitivity.worst()
    )


@pytest.mark.whole
def test_shrink_result_draws_both_plans_on_one_scale(model):
    small = model.shrink()
    page = render_page(small)
    scales = []
    for title, plan in (("Before", small.shrinking.before), ("After", small.shrinking.after)):
        tallest = max(
            float(block.get("height")) for block in find_svg_marks(page.find_figure(title), "block")
        )
        scales.append(tallest / plan.table["bytes"].max())
    assert scales[0] == pytest.approx(scales[1], rel=0.01)


def test_unregistered_result_shows_summary_and_table(model):
    program = model.compile("reference")
    page = render_page(program)
    assert program.summary().split("\n")[0] in page.text
    assert page.values("data-op") == [str(op) for op in model.ops["op"]]


def assert_escaped(result):
    page = render_page(result)
    assert [name for name, _ in page.elements].count("script") == 1
    assert not page.values("onerror")
    for figure in page.figures:  # each parses as XML
        assert not figure.findall(".//{*}script") + figure.findall(".//{*}img")
    for file, content in page.downloads.items():
        cells = [cell for row in csv.reader(io.StringIO(content)) for cell in row]
        assert not file.endswith(".csv") or not any(cell.startswith("=") for cell in cells)


@pytest.mark.whole
def test_names_are_escaped_in_slow_views(tmp_path):
    model = make_markup_named_model()
    assert_escaped(model.shrink())
    assert_escaped(model.report(tmp_path / "r.html", backend="npu"))
    assert_escaped(
        make_markup_named_model("mobilenet_float.tflite").sensitivity(wb.sample_pictures()[:2])
    )


def test_names_are_escaped_in_views_charts_and_csv():
    model = make_markup_named_model()
    program = model.compile("reference")
    top = program.run().top_k(12)
    results = [model, model.graph(), model.plan(), program, program.run(), top]
    results += [program.profile(runs=1), model.diff(backends="reference", against="reference")]
    results += [
        model.compile("npu").schedule,
        model.evaluate([(model.sample_image, 1)], backend="reference"),
    ]
    for result in results:
        assert_escaped(result)
    assert set(MARKUP_NAMES) <= set(get_svg_texts(render_page(top).figures[0]))
    assert all(name in render_page(model.plan()).text for name in MARKUP_NAMES)
    rows = csv.DictReader(io.StringIO(render_page(top).downloads["top_classes.csv"]))
    assert {row["label"] for row in rows} == {
        *MARKUP_NAMES[:2],
        f"'{MARKUP_NAMES[2]}",
        MARKUP_NAMES[3],
    }


def test_control_characters_keep_svg_valid():
    figure = render_page(TopK(np.array([1.0, 2.0]), 2, ["a\x00b", "c\x1b\udc80"])).figures[0]
    assert "a\ufffdb" in get_svg_texts(figure)
