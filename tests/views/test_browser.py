"""The script, in Chromium."""

import json

import pytest

import workbench as wb
from tests.support.browser import open_monitored_page, show_outputs
from tests.support.html_pages import (
    MARKUP_NAMES,
    make_custom_op_model,
    make_markup_named_model,
    make_onnx_if_model,
    make_residual_network,
)
from workbench.views.graph import GraphView

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture
def page(browser):
    with open_monitored_page(browser) as page:
        page.on("dialog", lambda dialog: (page.errors.append("dialog"), dialog.dismiss()))
        yield page
        assert (page.errors, page.outside) == ([], [])


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return (
        make_markup_named_model()
        .report(tmp_path_factory.mktemp("report") / "report.html")
        .path.as_uri()
    )


def open_page(page, address):
    page.goto(address)
    page.locator("[data-ready]").wait_for()


def locate_node(scope, op):
    return scope.locator(f'.node[data-op="{op}"]')


def test_report_views_share_selection(page, report):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    open_page(page, report)
    locate_node(page, 2).click()
    expect(page.locator(".inspector h2")).to_have_text("2 CONV_2D")
    expect(page.locator(".inspector .long").first).to_have_text(MARKUP_NAMES[2])
    expect(page.locator(".inspector .map").first).to_be_visible()
    for section in ("arena", "profile", "diff"):
        expect(page.locator(f"#{section} .readout")).to_contain_text("op 2 CONV_2D")
    expect(page.locator("#arena .block.selected")).to_have_count(1)

    page.locator('#arena .block[data-op="4"]').click(position={"x": 4, "y": 4})
    expect(page.locator(".node.selected")).to_have_attribute("data-op", "4")
    track = page.locator("#profile .track")
    track.click(position={"x": track.bounding_box()["width"] - 2, "y": 5})
    expect(page.locator(".inspector h2")).to_contain_text("SOFTMAX")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#diff .readout")).to_contain_text("FULLY_CONNECTED")

    with page.expect_download() as download:
        page.get_by_label("Download profile.trace.json").click()
    assert (
        json.loads(download.value.path().read_text())["traceEvents"][1]["args"]["name"]
        == MARKUP_NAMES[0]
    )
    expect(page.locator("h1").last).to_have_text(MARKUP_NAMES[1])
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [report]


@pytest.mark.whole
def test_lanes_and_findings_share_selection(page, report):
    open_page(page, report)
    page.locator(".guide button").first.click()
    expect(page.locator(".inspector h2")).to_contain_text(
        f"{make_markup_named_model().plan().peak_op} "
    )
    tracks = page.locator(".lanes .track")
    expect(tracks).to_have_count(3)
    # At the foot of the first column, the click lands on a bar.
    tracks.first.click(position={"x": 10, "y": tracks.first.bounding_box()["height"] - 1})
    expect(page.locator(".node.selected")).to_have_attribute("data-op", "0")
    for track, cursor in zip(tracks.all(), page.locator(".lanes .cursor").all(), strict=True):
        assert float(cursor.get_attribute("x")) == float(track.get_attribute("x"))
    page.get_by_label("Close the side panel").click()
    expect(page.locator(".guide")).to_be_visible()


@pytest.mark.whole
def test_overview_repaints_after_theme_change_while_hidden(page):
    show_outputs(page, GraphView(make_residual_network(200), blocks=False)._repr_html_())
    overview = page.locator(".overview")
    expect(overview).to_be_visible()
    light = overview.evaluate("(canvas) => canvas.toDataURL()")
    page.evaluate("document.body.hidden = true; document.body.dataset.jpThemeLight = false")
    assert overview.evaluate("(canvas) => canvas.toDataURL()") != light


@pytest.mark.whole
def test_report_shows_figures_without_script_and_in_print(browser, page, report):
    with open_monitored_page(browser, java_script_enabled=False) as plain:
        plain.goto(report)
        for section in ("graph", "arena", "profile", "diff"):
            assert plain.locator(f"#{section} img").first.bounding_box()["height"] > 100
    open_page(page, report)
    still = page.locator("[data-ready]").locator(".frame ~ .pages img").first
    expect(still).to_be_hidden()
    page.emulate_media(media="print", color_scheme="dark")
    expect(still).to_be_visible()
    expect(page.locator(".frame")).to_be_hidden()
    expect(page.locator("svg.fluid").first).to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.whole
def test_graph_controls_are_independent_between_views(page):
    sample = wb.load("mobilenet.tflite")
    show_outputs(page, sample.graph()._repr_html_(), make_onnx_if_model().graph()._repr_html_())
    first, second = page.locator("[data-ready]").all()
    title = first.locator(".inspector h2")
    mean = sample.ops.query("type == 'MEAN'").iloc[0]
    for query in ("mean", str(mean["op"]), f"t{mean['outputs'][0]}", "pool/Mean"):
        first.get_by_role("searchbox").fill(query)
        expect(first.locator(".node.found")).to_have_count(1)
        page.keyboard.press("Enter")
        expect(title).to_have_text(f"{mean['op']} MEAN")
    first.locator(".viewport").focus()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowDown")
    expect(title).to_have_text("1 DEPTHWISE_CONV_2D")
    expect(first.locator(".inspector .histogram").first).to_be_visible()
    first.get_by_label("Colour by").select_option("macs")
    expect(locate_node(first, 0).locator(".value")).to_contain_text("MACs")
    expect(second.locator(".inspector")).to_be_hidden()

    locate_node(second, 1).click()
    second.get_by_label("Open the then_branch subgraph").click()
    locate_node(second, 1).click()
    expect(second.locator(".inspector h2")).to_have_text("1 Exp")
    page.keyboard.press("Backspace")
    expect(second.locator(".inspector h2")).to_have_text("1 If")
    expect(title).to_have_text("1 DEPTHWISE_CONV_2D")


def test_double_click_opens_subgraph_after_layout_shift(page):
    page.set_viewport_size({"width": 760, "height": 900})
    show_outputs(page, make_onnx_if_model().graph()._repr_html_())
    before = locate_node(page, 1).bounding_box()
    page.mouse.move(before["x"] + before["width"] - 9, before["y"] + 9)
    page.mouse.down()
    page.mouse.up()
    after = locate_node(page, 1).bounding_box()
    assert after["x"] < before["x"] - 9
    assert after["width"] == pytest.approx(before["width"], abs=3)  # its outline is thicker
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.get_by_label("Back to the calling graph")).to_be_visible()


def test_selection_keeps_viewport_position_and_focus(page):
    show_outputs(page, GraphView(make_residual_network(3))._repr_html_())
    before = locate_node(page, 2).bounding_box()
    locate_node(page, 0).click()
    page.get_by_label("Select op 1").press("Enter")
    expect(page.locator(".viewport")).to_be_focused()
    assert locate_node(page, 2).bounding_box() == pytest.approx(before, abs=0.5)
    page.keyboard.press("Escape")
    expect(page.locator(".inspector")).to_be_hidden()
    expect(page.locator(".overview")).to_be_hidden()


@pytest.mark.whole
def test_large_graph_renders_only_visible_tiles(page):
    show_outputs(page, GraphView(make_residual_network(10_000), blocks=False)._repr_html_())
    assert 40 < page.locator(".node").count() < 400
    before = locate_node(page, 20).bounding_box()
    page.mouse.move(before["x"] + 20, before["y"] + 10)
    page.mouse.down()
    page.mouse.move(before["x"] - 80, before["y"] + 10, steps=2)
    page.mouse.up()
    assert locate_node(page, 20).bounding_box()["x"] == pytest.approx(before["x"] - 100, abs=1)
    expect(page.locator(".inspector")).to_be_hidden()
    page.get_by_label("Zoom out").click()
    assert locate_node(page, 20).bounding_box()["width"] == pytest.approx(
        0.8 * before["width"], abs=1
    )
    page.locator(".overview").click()
    assert 4500 < int(page.locator(".node[data-op]").first.get_attribute("data-op")) < 5500
    page.locator(".viewport").press("End")
    expect(locate_node(page, 9999)).to_be_in_viewport()


@pytest.mark.whole
def test_op_type_is_escaped_and_theme_follows_host(page):
    show_outputs(page, make_custom_op_model(MARKUP_NAMES[0]).graph()._repr_html_())
    locate_node(page, 1).click()
    expect(locate_node(page, 1).locator(".type")).to_have_text(f"1 {MARKUP_NAMES[0]}")
    expect(page.locator(".inspector h2")).to_have_text(f"1 {MARKUP_NAMES[0]}")
    expect(page.locator(".viewport")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.evaluate("document.body.dataset.jpThemeLight = false")
    expect(page.locator(".viewport")).to_have_css("background-color", "rgb(21, 24, 29)")


@pytest.mark.whole
def test_budget_slider_names_fitting_schedule(page):
    tradeoff = wb.load("mobilenet.tflite").compile("npu").schedule.tradeoff()
    show_outputs(page, tradeoff._repr_html_())
    slider, readout = page.get_by_role("slider"), page.locator("output")
    minimum, second = tradeoff.points[:2]
    slider.fill(str(second.sram - 1))
    expect(readout).to_contain_text(f"{minimum.cycles:,} cycles")
    slider.press("ArrowRight")
    expect(readout).to_contain_text(f"{second.cycles:,} cycles")
    slider.fill(str(minimum.sram - 1))
    expect(readout).to_contain_text("Nothing fits")
