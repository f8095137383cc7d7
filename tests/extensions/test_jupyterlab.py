"""Real JupyterLab, driven in Chromium. The tests share one server, page and notebook."""

import re
from pathlib import Path

import nbformat
import pytest
from nbconvert import HTMLExporter
from PIL import Image

import workbench as wb
from tests.support.browser import (
    find_layout_problems,
    launch_chromium,
    open_monitored_page,
    resize_page,
)
from tests.support.html_pages import MARKUP_NAMES, Page, find_svg_marks, make_markup_named_model
from tests.support.jupyter import (
    open_notebook,
    replace_cells,
    run_all_cells,
    run_cell,
    run_lab_command,
    serve_jupyterlab,
    write_notebook,
)

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.whole

NOTEBOOK = "session.ipynb"
LOAD_SMALL_MODEL = "%load_ext workbench\n%load_model odd.tflite;\n"
INACTIVE_TEXT = "The controls are inactive"
WINDOW_SIZE = (1366, 768)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    make_markup_named_model().save(directory / "odd.tflite")
    write_notebook(directory / NOTEBOOK, "")
    return directory


@pytest.fixture(scope="module")
def shared_page(directory):
    with (
        serve_jupyterlab(directory) as get_url,
        launch_chromium() as browser,
        open_monitored_page(browser, *WINDOW_SIZE) as page,
    ):
        open_notebook(page, get_url(NOTEBOOK))
        run_lab_command(page, "application:toggle-left-area")
        yield page


@pytest.fixture
def page(shared_page):
    shared_page.errors.clear()
    resize_page(shared_page, *WINDOW_SIZE)
    yield shared_page
    # JupyterLab's debugger logs an error of its own if a restart cancels its request.
    errors = [error for error in shared_page.errors if "debugger state" not in error]
    assert (errors, shared_page.outside) == ([], [])


def run_cells(page, *sources):
    cells = replace_cells(page, *sources)
    run_all_cells(page)
    return cells


def get_live_views(cell):
    """Return the views of the panel in `cell`, once the kernel controls it."""
    views = cell.locator("[data-live]")
    views.locator("> [data-ready]:last-child").wait_for()
    return views


def save_notebook(page, directory):
    run_lab_command(page, "docmanager:save")
    return nbformat.read(directory / NOTEBOOK, 4)


def wait_for_kernel(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
    )


def test_readme_example_in_one_cell_is_readable_and_usable_at_every_width(page):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    example = re.search(r"```python\n(%load_ext.*?)\n```", readme, re.DOTALL)[1]
    cell, benchmark = run_cells(page, example, "%benchmark -r 3 -n 2")
    views = get_live_views(cell)
    expect(cell.locator(".figures dt:visible", has_text="MACs")).to_have_count(1)
    expect(cell.locator(".viewport:visible")).to_have_count(1)
    expect(cell.get_by_text("Wrote report.html")).to_have_count(1)
    expect(cell.locator("[data-mime-type$=stderr]")).to_have_count(0)

    peak_op = wb.load("mobilenet.tflite").plan().peak_op
    for index, width in enumerate((390, 800, 1366)):
        resize_page(page, width, WINDOW_SIZE[1])
        cell.get_by_label("Top classes").fill(str(index + 2))
        expect(views.locator("> :first-child .toned:visible")).to_have_count(index + 2)
        benchmark.get_by_label("repeat", exact=True).fill(str(index + 4))
        expect(benchmark.locator(".sample:visible")).to_have_count(index + 4)
        assert find_layout_problems(page, ".jp-Notebook .jp-OutputArea") == []

        peak = views.locator(".lanes .peak")
        peak.evaluate("(mark) => mark.scrollIntoView({ block: 'center' })")
        box = peak.bounding_box()
        page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(views.locator(".inspector h2")).to_contain_text(re.compile(f"^{peak_op} "))
        assert find_layout_problems(page, ".jp-Notebook .jp-OutputArea") == []
        views.get_by_role("button", name="Close the side panel").click()


def test_explorer_keeps_zoom_search_and_open_blocks(page, directory):
    b = wb.Builder("deep")
    x = b.input((1, 8))
    for _ in range(35):
        x = b.add(x, b.tanh(b.abs(x)))
    b.build(b.softmax(x)).save(directory / "deep.tflite")
    (cell,) = run_cells(
        page,
        "%load_ext workbench\n%load_model deep.tflite;\n%explore -b reference --against reference",
    )
    views = get_live_views(cell)
    views.get_by_role("searchbox").fill("op 4")
    page.keyboard.press("Enter")  # the selection opens its block
    views.get_by_role("button", name="Zoom in").click()
    views.get_by_role("button", name="Close the side panel").click()
    layer = views.locator(".viewport > g").first
    transform = layer.get_attribute("transform")

    def expect_unchanged_graph():
        expect(views.locator('.node[data-op="4"]')).to_be_attached()
        expect(views.get_by_role("searchbox")).to_have_value("op 4")
        expect(layer).to_have_attribute("transform", transform)

    cell.get_by_label("Top classes").fill("2")
    expect(views.locator("> :first-child .toned:visible")).to_have_count(2)
    expect_unchanged_graph()
    cell.get_by_label("Input", exact=True).select_option("fill: ones")
    expect(views).to_contain_text("filled with ones")
    expect_unchanged_graph()


def test_explorer_follows_controls_and_shares_keys_with_the_notebook(page, directory):
    cell, query_cell = run_cells(
        page,
        f"{LOAD_SMALL_MODEL}explorer = %explore\nexplorer",
        "print('selected', explorer.selected)\nexplorer.selected = 9",
    )
    views = get_live_views(cell)
    expect(views.locator(".node.selected")).to_have_attribute("data-op", "9")
    views.locator('.node[data-op="8"]').click()
    for _ in range(5):
        page.keyboard.press("ArrowUp")  # the notebook must not take the key for itself
    for section in ("arena", "profile", "diff"):
        expect(views.locator(f"#{section} .readout")).to_contain_text("op 3 ")
    expect(views.locator(".inspector .map").first).to_be_visible()
    expect(views.locator(".inspector .long").first).to_have_text(MARKUP_NAMES[3])
    views.locator("#profile > summary").click()
    cell.get_by_label("Backend").select_option("reference")
    expect(views.locator("#profile")).to_contain_text("Measured time: reference")
    expect(views.locator(".node.selected")).to_have_attribute("data-op", "3")
    expect(views.locator("#profile .readout")).to_be_visible()  # it stayed unfolded
    run_cell(page, 1)
    expect(query_cell.locator(".jp-OutputArea")).to_have_text("selected 3")

    views.locator('.node[data-op="9"]').click()
    with page.expect_response(lambda r: r.request.method == "PUT" and NOTEBOOK in r.url):
        page.keyboard.press("Control+s")
    assert "explorer = %explore" in (directory / NOTEBOOK).read_text(encoding="utf-8")
    key = views.get_attribute("data-live")
    page.keyboard.press("Shift+Enter")
    expect(views).not_to_have_attribute("data-live", key)  # the cell ran again
    wait_for_kernel(page)


def test_explorer_keeps_fill_and_never_renames_old_results(page, directory):
    (images := directory / "images").mkdir()
    b = wb.Builder("stateful")
    image, state = b.input((1, 8, 8, 3)), b.input((1, 3))
    b.build(b.add(b.mean(image, [1, 2]), state)).save(directory / "stateful.tflite")
    for name in ("a.png", "b.png"):
        Image.new("RGB", (8, 8)).save(images / name)
    (images / "damaged.png").write_text("not an image")
    (cell,) = run_cells(
        page,
        "%load_ext workbench\n%load_model stateful.tflite;\n"
        "%explore images/a.png --fill ones --normalize [0,1] --backend reference",
    )
    views, control = get_live_views(cell), cell.get_by_label("Input", exact=True)
    control.select_option("b.png")
    expect(views).to_contain_text(re.compile(r"b\.png: .*filled with ones"))
    control.select_option("damaged.png")
    expect(cell.locator(".controls .problem")).to_contain_text("Input is still b.png.")
    expect(control).to_have_value("b.png")


def test_budget_slider_reschedules_the_npu(page):
    min_sram_point = wb.load("mobilenet.tflite").compile("npu").schedule.tradeoff().points[0]
    (cell,) = run_cells(page, "%load_ext workbench\n%load_model mobilenet.tflite;\n%explore -b npu")
    views = get_live_views(cell)
    expect(views.locator("#npu")).to_contain_text(" 0 cascades")
    views.get_by_role("slider").fill(str(min_sram_point.sram))
    expect(views.locator("#npu")).to_contain_text(f"{min_sram_point.sram:,} bytes of SRAM")
    expect(views.locator(".lanes")).to_contain_text("cascade 0")
    expect(views.get_by_role("slider")).to_be_focused()


def test_benchmark_ends_on_stop_interrupt_rerun_and_removal(page):
    cell, query_cell = run_cells(
        page,
        f"{LOAD_SMALL_MODEL}timed = %benchmark -b reference -r 3 -n 2\n"
        "timed.number.settings['max'] = 10**9\ntimed._send_controls()\ntimed",
        "import threading\n"
        "print(sum(thread.name == 'workbench-timing' for thread in threading.enumerate()))",
    )
    samples = get_live_views(cell).locator(".sample:visible")
    expect(samples).to_have_count(3)
    cell.get_by_label("repeat", exact=True).fill("7")
    expect(samples).to_have_count(7)
    status = cell.locator(".controls [role=status]")

    def start_endless_measurement():
        cell.get_by_label("number").fill(str(10**9 - next(decrements)))
        expect(status).to_contain_text("Timing reference: repeat 1 ")

    def expect_thread_count(count):
        run_cell(page, 1)
        expect(query_cell.locator(".jp-OutputArea")).to_have_text(str(count))

    decrements = iter(range(4))
    start_endless_measurement()
    expect_thread_count(1)
    cell.get_by_role("button", name="Stop").click()
    expect(status).to_contain_text("Stopped")
    start_endless_measurement()
    run_lab_command(page, "notebook:interrupt-kernel")
    expect(status).to_contain_text("Stopped")
    expect(samples).to_have_count(7)
    start_endless_measurement()
    run_cell(page, 0)
    expect(samples).to_have_count(3)
    expect_thread_count(0)
    start_endless_measurement()
    run_lab_command(page, "notebook:clear-all-cell-outputs")
    page.wait_for_function(
        "[...workbenchPanelSessions.values()].at(-1).model.get('status').startsWith('Stopped')"
    )
    expect_thread_count(0)


def test_warning_from_the_api_is_a_note(page):
    (cell,) = run_cells(
        page,
        "from workbench.utils.messages import warn_user\n"
        "for _ in range(2):\n    warn_user('<b> costs $1 or $2')",
    )
    expect(cell.get_by_role("note")).to_have_text(["<b> costs $1 or $2"] * 2)
    expect(cell.locator("[data-mime-type$=stderr]")).to_have_count(0)


def test_progress_is_shown_and_then_removed(page, directory):
    _, cell = replace_cells(
        page,
        "import os, time\nfrom workbench.utils.progress import track_progress\n"
        "abandoned = iter(track_progress(range(9), 'Abandoned'))\nnext(abandoned)",
        "for step in track_progress(range(3), '<Counting>'):\n"
        "    while step == 2 and not os.path.exists('go on'):\n"
        "        time.sleep(0.05)\n"
        "print('finished')",
    )
    page.evaluate("() => void jupyterapp.commands.execute('notebook:run-all-cells')")
    outputs = cell.locator(".jp-OutputArea")
    expect(outputs).to_contain_text("<Counting>: 2 of 3")
    expect(outputs.locator("progress")).to_have_attribute("value", "2")
    expect(page.locator("progress")).to_have_count(1)
    (directory / "go on").touch()
    expect(outputs).to_have_text("finished")
    expect(outputs.locator("progress, [data-mime-type$=stderr]")).to_have_count(0)


def expect_inactive_views(cells):
    for cell in cells:
        expect(cell.get_by_text(INACTIVE_TEXT).locator("visible=true")).to_have_count(1)
        expect(cell.locator(".controls :is(select, input, button):enabled")).to_have_count(0)
        expect(cell).not_to_contain_text(re.compile("(displaying|Loading) widget"))
    expect(cells[0].locator(".sample:visible")).to_have_count(5)


def test_views_outlive_their_kernel_and_page(page, directory):
    cells = run_cells(page, f"{LOAD_SMALL_MODEL}%benchmark -r 3 -n 2", "%explore")
    benchmark, explorer = cells
    get_live_views(explorer)
    save_notebook(page, directory)

    # Reopened while its kernel lives, a notebook has working controls.
    run_lab_command(page, "application:close")
    run_lab_command(page, "docmanager:open", path=NOTEBOOK)
    get_live_views(benchmark)
    benchmark.get_by_label("repeat", exact=True).fill("4")
    expect(benchmark.locator(".sample:visible")).to_have_count(4)
    explorer.get_by_label("Input", exact=True).select_option("fill: ones")
    expect(get_live_views(explorer)).to_contain_text("filled with ones")

    run_cell(page, 0)
    benchmark.get_by_label("repeat", exact=True).fill("5")
    expect(benchmark.locator("[data-copy]")).to_contain_text("5 repeats")
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect_inactive_views(cells)
    expect(explorer.get_by_text("filled with ones")).to_be_visible()  # not the older copy
    saved = save_notebook(page, directory)
    assert "widget-view" not in nbformat.writes(saved)
    copy = Page(saved.cells[0].outputs[-1]["data"]["text/html"])
    assert len(find_svg_marks(copy.figures[0], "sample")) == 5
    page.reload()
    wait_for_kernel(page)
    expect_inactive_views(cells)
    explorer.locator('.node[data-op="2"]').click()
    expect(explorer.locator(".inspector .map").first).to_be_visible()

    saved.metadata["edited"] = True  # which voids the signature
    nbformat.write(saved, directory / "untrusted.ipynb")
    run_lab_command(page, "docmanager:open", path="untrusted.ipynb")
    expect(explorer.locator("[data-ready], mjx-container")).to_have_count(0)
    images = explorer.locator("img[src^='data:image/svg']:visible")
    images.nth(3).wait_for()
    images.evaluate_all("(images) => Promise.all(images.map((image) => image.decode()))")
    assert MARKUP_NAMES[3] in explorer.text_content()
    wait_for_kernel(page)  # ipywidgets throws if a notebook closes before its kernel has started
    run_lab_command(page, "application:close")

    exported = HTMLExporter(require_js_url="", mathjax_url="").from_notebook_node(saved)[0]
    assert "html-manager" not in exported
    (directory / "exported.html").write_text(exported, encoding="utf-8")
    with page.context.new_page() as exported_page:
        exported_page.goto((directory / "exported.html").as_uri())
        exported_page.locator('.node[data-op="4"]').click()
        expect(exported_page.locator("#profile .readout")).to_contain_text("op 4 ")
        expect(exported_page.locator(".sample:visible")).to_have_count(5)
