"""The graph's blocks, search, side panel and export, in Chromium."""

from xml.etree import ElementTree

import pytest

import workbench as wb
from tests.support.block_graphs import make_random_scoped_network, make_transformer_network
from tests.support.browser import (
    find_layout_problems,
    open_monitored_page,
    resize_page,
    show_outputs,
)
from tests.support.html_pages import MARKUP_NAMES, make_residual_network
from workbench.views.export import to_svg
from workbench.views.graph import GraphView

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.whole


@pytest.fixture
def page(browser):
    with open_monitored_page(browser, permissions=["clipboard-read", "clipboard-write"]) as page:
        yield page
        assert (page.errors, page.outside) == ([], [])


@pytest.fixture(scope="module")
def transformer_html():
    return GraphView(make_transformer_network())._repr_html_()


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    """A report on a model of 120 ops, against a dump in which op 70 differs."""
    builder = wb.Builder()
    quantization = {"scale": 0.1, "zero_point": -3}
    x = builder.input((1, 4, 4, 2), "int8", **quantization)
    for _ in range(60):
        x = builder.add(builder.mul(x, x, **quantization), x, **quantization)
    model = builder.build(x)
    dump = dict(model.run(backend="reference", capture=True).tensors)
    name = model.network.main.ops[70].outputs[0].name
    dump[name] = dump[name] ^ 64
    path = tmp_path_factory.mktemp("report") / "report.html"
    return model.report(path, backend="reference", against=dump).path.as_uri()


def open_report(page, url):
    page.goto(url)
    page.locator("[data-ready]").wait_for()


def locate_block(page, name):
    return page.locator("g[data-block]").filter(has=page.get_by_text(name, exact=True))


def search(page, query):
    page.get_by_role("searchbox").fill(query)
    return page.get_by_role("status").text_content().partition(" ")[0]


def test_blocks_open_and_close_by_pointer_and_keys(page, transformer_html):
    show_outputs(page, transformer_html)
    frames, title = page.locator(".expanded"), page.locator(".inspector h2")
    expect(page.locator(".node")).to_have_count(12)
    locate_block(page, "layer.1").locator(".toggle").click()
    expect(frames).to_have_count(1)
    locate_block(page, "attention").dblclick()
    expect(frames).to_have_count(2)
    expect(page.locator(".inspector .types")).to_contain_text("5 BATCH_MATMUL")
    page.locator('.node[data-op="22"]').click()
    expect(page.locator(".inspector .path button")).to_have_text(["layer.1", "attention"])
    page.keyboard.press("Backspace")
    expect(frames).to_have_count(1)
    expect(title).to_have_text("attention")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(locate_block(page, "norm")).to_contain_class("expanded")
    page.get_by_label("Close all blocks").click()
    expect(page.locator(".node")).to_have_count(12)
    expect(title).to_have_text("layer.1")


def test_search_takes_the_products_wording(page, transformer_html):
    show_outputs(page, transformer_html)
    expected_counts = {
        **dict.fromkeys(("90", "op 90", "Op 90 FULLY_CONNECTED", "#90", "tensor 91", "t91"), "1"),
        **dict.fromkeys(("softmax", "attention softmax"), "8"),
        **dict.fromkeys(("layer 3", "encoder/layer.3"), "15"),
        **dict.fromkeys(("op 9999", "no such op", "(", "tensor 9999"), "Nothing"),
        "fully connected": "16",
        **dict.fromkeys(("ops 3–9", "ops 3 to 9", "ops 0 to 3, 7, 20 ADD; op 9 SOFTMAX"), "7"),
        **dict.fromkeys(("op 3, 10%", "op 3.", "op 3 ADD (a;b), 10%"), "1"),
        "op 0 ADD, 10%, or op 3 ADD, 10%": "2",
        "pool, reduce": "8",
        "1x8": "124",
    }
    assert {query: search(page, query) for query in expected_counts} == expected_counts
    search(page, "op 90")
    expect(page.locator(".collapsed.found .type")).to_have_text("layer.5")
    page.keyboard.press("Enter")
    expect(page.locator('.node.selected[data-op="90"]')).to_be_in_viewport()


def test_search_finds_depthwise_convolutions_in_either_format(page, tmp_path):
    model = wb.load("mobilenet_float.tflite")
    model.save(tmp_path / "model.onnx")
    expected = str((model.ops["type"] == "DEPTHWISE_CONV_2D").sum())
    for each in (model, wb.load(tmp_path / "model.onnx")):
        page.goto("about:blank")
        show_outputs(page, each.graph(blocks=True)._repr_html_())
        assert search(page, "depthwise conv") == search(page, "Depthwise convolution") == expected


def test_selection_in_any_view_opens_its_block(page, report_url):
    open_report(page, report_url)
    selected = page.locator(".node.selected")
    track = page.locator("#profile .track").first
    selections = {
        119: lambda: track.click(position={"x": track.bounding_box()["width"] - 2, "y": 5}),
        70: page.locator('#diff tr[data-op="70"]').first.click,
        0: lambda: page.locator(".lanes .track").first.click(position={"x": 2, "y": 5}),
    }
    for op, select in selections.items():
        expect(page.locator(f'.node[data-op="{op}"]')).to_have_count(0)
        select()
        expect(selected).to_have_attribute("data-op", str(op))
        node, viewport = selected.bounding_box(), page.locator(".viewport").bounding_box()
        assert viewport["x"] <= node["x"] <= viewport["x"] + viewport["width"] - node["width"]
        assert viewport["y"] <= node["y"] <= viewport["y"] + viewport["height"] - node["height"]


def test_block_row_selects_its_block_and_charts_shade_its_ops(page, report_url):
    open_report(page, report_url)
    page.locator("summary", has_text="Blocks ·").click(position={"x": 5, "y": 5})
    row = page.locator("tr[data-block]", has_text="ops ").last
    name = row.locator("td", has_text="ops ").text_content()
    first, last = map(int, name.removeprefix("ops ").split("–"))
    row.click()
    expect(page.locator(".inspector h2")).to_have_text(name)
    expect(row).to_contain_class("selected")
    span, track = (page.locator(f".lanes {name}").first for name in (".span", ".track"))
    span_box, track_box = span.bounding_box(), track.bounding_box()
    column_width = track_box["width"] / 120
    assert span_box["x"] - track_box["x"] == pytest.approx(first * column_width, abs=1)
    assert span_box["width"] == pytest.approx((last + 1 - first) * column_width, abs=1)
    track.click()
    expect(span).to_have_attribute("d", "")


def test_markup_in_block_names_stays_text_in_the_page_and_its_export(page):
    network, name = make_transformer_network(), MARKUP_NAMES[0]
    for op in network.main.ops:
        op.name = op.name.replace("layer.0", name).replace("layer.1", "<1+2>${x}$&")
    show_outputs(page, GraphView(network)._repr_html_())
    search(page, "onerror")
    page.keyboard.press("Enter")
    page.locator(".inspector .path button").first.click()
    expect(page.locator(".inspector h2")).to_have_text(name)
    expect(page.locator("img[src=x]")).to_have_count(0)
    with page.expect_download() as download:
        page.locator(".toolbar").get_by_label("Download graph.svg").click()
    elements = list_svg_elements(download.value.path().read_text(encoding="utf-8"))
    assert "<1+2>${x}$&" in [text for _, _, text in elements]
    assert not any("onerror" in attributes for _, attributes, _ in elements)


def test_side_panel_leads_from_a_block_to_the_difference_and_the_cut(page, report_url):
    open_report(page, report_url)
    assert int(search(page, "differs")) >= 1
    page.get_by_label("Colour by").select_option("error")
    block = page.locator(".collapsed.flagged.found").first
    expect(block.locator(".value")).to_contain_text("differ")
    block.click()
    measures = page.locator(".inspector .measure")
    expect(measures.filter(has_text="live bytes")).to_contain_text("The maximum over its ops")
    expect(measures.filter(has_text="time on reference")).to_contain_text("The sum over its ops")
    page.locator("[data-ready]").evaluate("(view) => view.select(70)")
    expect(page.locator(".sides th")).to_have_text(["side", "stored", "real"])
    expect(page.locator(".sides td:first-child")).to_have_text(["reference", "the dump"])
    page.get_by_label("Copy the call").click()
    expect(page.get_by_label("Copy the call")).to_have_text("Copied")
    call = page.evaluate("navigator.clipboard.readText()")
    assert (
        call == page.locator(".call code").text_content() == "model.extract_subgraph(outputs=[70])"
    )


@pytest.mark.parametrize("width", [390, 800, 1366])
def test_graph_and_side_panel_are_legible(page, report_url, width):
    resize_page(page, width, 768)
    open_report(page, report_url)
    assert find_layout_problems(page) == []
    page.locator(".collapsed").first.click()
    assert find_layout_problems(page) == []
    page.locator("[data-ready]").evaluate("(view) => view.select(70)")
    assert find_layout_problems(page) == []
    board, panel, frame = (
        page.locator(name).bounding_box() for name in (".board", ".inspector", ".frame")
    )
    assert (panel["y"] >= board["y"] + board["height"] - 1) == (width == 390)
    assert width < 1366 or frame["height"] <= 640  # what JupyterLab leaves of 768 px


def list_svg_elements(text):
    return [
        (element.tag, element.attrib, element.text)
        for element in ElementTree.fromstring(text).iter()
    ]


def test_page_and_python_export_the_same_svg(page):
    graph = GraphView(make_random_scoped_network(3, 150))
    show_outputs(page, graph._repr_html_())
    toggled = page.locator(".collapsed").first
    block = int(toggled.get_attribute("data-block"))
    actions = [
        (lambda: toggled.locator(".toggle").dispatch_event("click"), graph.open_blocks(block)),
        (page.get_by_label("Open all blocks").click, graph.open_blocks()),
    ]
    for act, expected in actions:
        act()
        with page.expect_download() as download:
            page.locator(".toolbar").get_by_label("Download graph.svg").click()
        elements = list_svg_elements(download.value.path().read_text(encoding="utf-8"))
        del elements[3]  # the group that the page serializes
        assert elements == list_svg_elements(to_svg(expected)["graph.svg"])


def test_next_view_restores_zoom_search_and_open_blocks(page, transformer_html):
    show_outputs(page, transformer_html)
    search(page, "op 90")
    page.keyboard.press("Enter")
    page.get_by_label("Zoom in").click()
    page.locator(".overview").click(position={"x": 5, "y": 5})
    layer = page.locator(".viewport > g")
    before = layer.get_attribute("transform"), page.locator(".expanded").count()
    page.evaluate(
        """(html) => {
          const old = document.querySelector("[data-ready]");
          const template = Object.assign(document.createElement("template"), { innerHTML: html });
          const view = Object.assign(document.createElement(old.localName), { memory: old.memory });
          view.append(...template.content.firstElementChild.children);
          view.select(old.selection.op);
          old.replaceWith(view);
        }""",
        transformer_html,
    )
    page.locator("[data-ready]").wait_for()
    expect(layer).to_have_attribute("transform", before[0])
    expect(page.locator(".expanded")).to_have_count(before[1])
    expect(page.get_by_role("searchbox")).to_have_value("op 90")
    expect(page.locator(".inspector h2")).to_contain_text("90 ")


def test_graph_leaves_save_and_run_shortcuts_to_the_notebook(page, transformer_html):
    show_outputs(page, transformer_html)
    page.evaluate(
        """() => {
          window.received = [];
          document.addEventListener("keydown", ({ key, target, defaultPrevented }) => {
            const isTaken = defaultPrevented || target.hasAttribute("data-lm-suppress-shortcuts");
            if (!isTaken && !["Shift", "Control"].includes(key)) received.push(key);
          });
        }"""
    )
    locate_block(page, "layer.1").click()
    for key in ("d", "Control+s", "Shift+Enter", "ArrowDown"):
        page.keyboard.press(key)
    assert page.evaluate("received") == ["s", "Enter"]
    expect(page.locator(".expanded")).to_have_count(0)


def test_ten_thousand_ops_render_only_what_is_visible(page):
    show_outputs(page, GraphView(make_residual_network(10_000))._repr_html_())
    assert page.locator(".node").count() <= 30
    page.get_by_label("Open all blocks").click()
    page.locator(".viewport").press("End")
    expect(page.locator('.node[data-op="9999"]')).to_be_in_viewport()
    assert page.locator(".node").count() < 400
