"""Every view, as Chromium renders it at each window width, without scripts and in print."""

import io
import random
import re

import numpy as np
import pytest
from PIL import Image

from tests.support.browser import (
    find_layout_problems,
    open_monitored_page,
    resize_page,
    show_outputs,
)
from tests.support.html_pages import make_residual_network
from tests.support.view_samples import BOARD, VIEW_SAMPLES, load_model, make_failing_diff
from workbench import Model
from workbench.utils.display import format_table
from workbench.views.assets import append_script, render_view
from workbench.views.breakpoints import LAYOUT_WIDTHS
from workbench.views.export import to_svg
from workbench.views.naming import FAMILY_TITLES, get_op_families
from workbench.views.plot import Axis, Bar, Plot, create_op_plot, make_linear_axis, render_bar_chart
from workbench.views.registry import render_result
from workbench.views.sections.npu import render_tradeoff

WINDOW_WIDTHS = (390, 800, 960, 1366)
PAGE_MARGINS = 20  # of the blank page and of a view, on both sides
A4_CONTENT_WIDTH = 688


@pytest.fixture
def page(browser):
    with open_monitored_page(browser) as page:
        yield page
        assert (page.errors, page.outside) == ([], [])


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    return {name: create_sample(directory) for name, create_sample in VIEW_SAMPLES.items()}


def show_markup(page, *markup):
    show_outputs(page, append_script(render_view(*markup)))


def collect_layout_problems(page, widths):
    problems = []
    for width in widths:
        resize_page(page, width)
        found = find_layout_problems(page)
        problems += [f"at {width} px: {problem}" for problem in found]
    return problems


def expand_tables(page):
    page.locator("details").evaluate_all("(all) => all.forEach((each) => (each.open = true))")


def open_report(page, report):
    page.goto(report.path.as_uri())
    page.locator("[data-ready]").wait_for()


@pytest.mark.whole
@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ('<svg viewBox="0 0 200 40" width="100"><text y="20" font-size="12">a</text>', "6.0 px"),
        ('<div style="scale:1;transform:scale(.5)"><p style="font-size:16px">a', "8.0 px"),
        ('<svg><text y="20">first</text><text x="9" y="22">second</text>', "overlaps"),
        ('<svg width="30"><text y="20">too long to fit</text>', "clipped"),
        ('<p style="width:30px;overflow-wrap:anywhere">1,505,280', "is broken"),
        ('<p style="width:30px;overflow:hidden">1,505,280', "overflows"),
        ('<p style="width:2000px">a', "the page is"),
        ("<p hidden>a", "no text"),
    ],
)
def test_layout_check_detects_fault(page, markup, expected):
    page.set_content(markup)
    [problem] = find_layout_problems(page)
    assert expected in problem


@pytest.mark.whole
def test_every_registered_view_has_sample(samples):
    covered = {render_result.dispatch(type(result)) for result in samples.values()}
    views = render_result.registry.items()
    assert [kind for kind, view in views if view not in covered and kind is not object] == []


@pytest.mark.whole
def test_views_are_legible_at_every_width(page, samples):
    show_outputs(page, *(result._repr_html_() for result in samples.values()))
    expand_tables(page)
    assert collect_layout_problems(page, WINDOW_WIDTHS) == []


@pytest.mark.whole
def test_report_is_legible_at_every_width(page, samples):
    open_report(page, samples["report"])
    expand_tables(page)
    assert collect_layout_problems(page, WINDOW_WIDTHS) == []


def make_random_charts(generator):
    words = ["W" * 9, "il", "DEPTHWISE_CONV_2D", "1,505,280", "畳み込み", "größer", "m" * 70, "→"]

    def make_text(max_word_count):
        return " ".join(generator.choices(words, k=generator.randint(1, max_word_count)))

    rows = [(index + 0.5, make_text(3)) for index in range(generator.randint(1, 5))]
    x = make_linear_axis(10 ** generator.uniform(0, 9), "{:,.0f} bytes".format)
    plot = Plot(make_text(6), x, Axis(0, len(rows), rows), 50 + 22 * len(rows))
    for _ in range(8):
        position = generator.uniform(0, x.high), generator.uniform(0, len(rows))
        plot.annotate_point(*position, make_text(2))
    plot.draw_legend([("good", f"■ {make_text(3)}") for _ in range(generator.randint(0, 4))])
    bars = [Bar(make_text(4), generator.uniform(-1, 3), "12.3 ms · 45%", "good") for _ in rows]
    return [plot.render(), render_bar_chart(make_text(6), bars)]


@pytest.mark.whole
def test_random_charts_are_legible_at_both_ends_of_each_layout(page):
    show_markup(page, [make_random_charts(random.Random(seed)) for seed in range(12)])
    widths = [width + PAGE_MARGINS + offset for width in LAYOUT_WIDTHS for offset in (-1, 0)]
    assert collect_layout_problems(page, widths[1:]) == []


def capture_pixels(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("L"), float)


@pytest.mark.whole
@pytest.mark.parametrize("width", [360, 770])
def test_chart_without_scripts_or_styles_matches_live_chart(browser, page, width):
    output = load_model().plan()._repr_html_()
    resize_page(page, width + PAGE_MARGINS)
    show_outputs(page, output)
    page.locator(".chart > button").first.evaluate("(button) => button.remove()")
    live = capture_pixels(page.locator("svg.fluid").first)
    with open_monitored_page(browser, width + 16, java_script_enabled=False) as plain:
        plain.set_content(f"<!doctype html><meta charset=utf-8>{output}")
        image = capture_pixels(plain.locator("img").first)
    assert image.shape[1] == live.shape[1] == width
    # The two may start at different fractions of a pixel, so only each column's ink is compared.
    live_ink, image_ink = ((255 - pixels).sum(0) for pixels in (live, image))
    assert np.abs(live_ink - image_ink).sum() < 0.05 * live_ink.sum()


@pytest.mark.whole
def test_one_column_among_a_thousand_is_visible_on_a_phone(page):
    ops = list(range(1000))
    plot = create_op_plot("Time", ops, [""] * len(ops), make_linear_axis(1, str), False)
    plot.draw_columns([float(op == 500) for op in ops], ["conv"] * len(ops))
    resize_page(page, 390)
    show_markup(page, plot.render())
    pixels = capture_pixels(page.locator(".track"))[:, 5:-5]
    assert (255 - np.median(pixels, axis=0)).sum() > 70  # a full pixel of this tone gives 150


@pytest.mark.whole
def test_printed_report_has_every_column_of_folded_tables(page, samples):
    open_report(page, samples["report"])
    page.emulate_media(media="print")
    resize_page(page, A4_CONTENT_WIDTH)
    assert page.locator("#diff details:not([open]) th").count() > 10
    for header in page.locator("th:last-child").all():
        assert header.evaluate("(cell) => cell.checkVisibility()")
        box = header.bounding_box()
        assert box["x"] + box["width"] <= A4_CONTENT_WIDTH + 0.5


@pytest.mark.whole
def test_printed_prediction_keeps_its_image(page, samples):
    show_outputs(page, samples["detections"]._repr_html_())
    page.emulate_media(media="print")
    assert page.get_by_alt_text("The input image").is_visible()
    assert page.locator(".box:visible").count() == 2


def test_time_charts_have_a_legend_entry_for_every_family():
    model = load_model()
    families = set(get_op_families("tflite", model.network.main.ops).values())
    assert len(families) == 6
    for result in (model.compile("reference").profile(runs=1), model.check_fit(BOARD)):
        [chart] = [svg for name, svg in to_svg(result).items() if "_time_" in name]
        assert [family for family in families if FAMILY_TITLES[family] not in chart] == []


def test_terminal_diff_table_has_last_columns_and_no_padding():
    table = make_failing_diff().get_terminal_table()
    sentence = "a finding that is longer than any other column, by far"
    table = table.assign(finding=table["finding"].mask(table["op"] == 0, sentence))
    header, *lines = format_table(table).split("\n")
    assert header.split()[-3:] == ["inherited_steps", "inherited_error", "finding"]
    assert [line[header.index("finding") :] for line in lines] == table["finding"].tolist()


@pytest.mark.whole
def test_svg_button_downloads_same_file_as_python(page, samples):
    show_outputs(page, samples["plan"]._repr_html_())
    for name, expected in to_svg(samples["plan"]).items():
        with page.expect_download() as download:
            page.get_by_label(f"Download {name}").click()
        assert download.value.path().read_text(encoding="utf-8") == expected


def get_selected_op(page):
    return page.locator("[data-ready]").evaluate("(view) => view.mainOp")


@pytest.mark.whole
@pytest.mark.parametrize("width", [390, 1366])
@pytest.mark.parametrize("is_large", [False, True])
def test_click_in_peak_column_selects_peak(page, width, is_large):
    plan = (Model(make_residual_network(900)) if is_large else load_model()).plan()
    resize_page(page, width)
    show_outputs(page, plan._repr_html_())
    page.locator(".peak").scroll_into_view_if_needed()
    box = page.locator(".peak").bounding_box()
    for fraction in (0.05, 0.25, 0.5, 0.95):
        page.locator("[data-ready]").evaluate("(view) => view.select(null)")
        page.mouse.click(box["x"] + box["width"] / 2 + 1, box["y"] + fraction * box["height"])
        assert get_selected_op(page) == plan.peak_op


def measure_budget_line(page):
    """Return the line's position as a fraction of the axis, and of the slider's travel."""
    line, axis, slider = (
        page.locator(selector).evaluate("(each) => each.getBoundingClientRect().toJSON()")
        for selector in (".limit", ".extent", ".budget input")
    )
    on_slider = (line["x"] - slider["x"] - 8) / (slider["width"] - 16)
    return (line["x"] - axis["x"]) / axis["width"], on_slider


@pytest.mark.whole
def test_report_slider_and_line_start_at_budget(page, samples):
    open_report(page, samples["report"])
    slider = page.get_by_role("slider")
    assert slider.input_value() == "65536"
    assert "SRAM budget: 65,536 bytes" in page.locator("output").inner_text()
    expected = 65536 / int(slider.get_attribute("max"))
    for width in WINDOW_WIDTHS:
        resize_page(page, width)
        assert measure_budget_line(page) == pytest.approx((expected, expected), abs=0.005)


@pytest.mark.whole
@pytest.mark.parametrize("budget", [1000, 512 << 10, 64 << 20])
def test_slider_reads_budget_outside_range_of_schedules(page, samples, budget):
    show_markup(page, render_tradeoff(samples["tradeoff"], budget))
    assert re.match(f"SRAM budget: {budget:,} bytes", page.locator("output").inner_text())


@pytest.mark.whole
def test_only_notebook_shortcuts_leave_view(page, samples):
    show_outputs(page, samples["graph"]._repr_html_())
    # Lumino's rule for the keys that JupyterLab handles.
    page.evaluate(
        """document.addEventListener("keydown", ({ target, key }) => {
            window.isHandled = !target.closest("[data-lm-suppress-shortcuts]");
        })"""
    )
    cases = {
        ".viewport": {"Control+s": True, "d": False, "Shift+Enter": True, "ArrowDown": False},
        "input[type=search]": {"Control+s": True, "x": False, "Control+a": False},
    }
    for selector, keys in cases.items():
        for key, expected in keys.items():
            page.locator(selector).press(key)
            assert page.evaluate("isHandled") == expected, (selector, key)
