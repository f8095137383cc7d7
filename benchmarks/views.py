"""Time until a graph is painted and until a block is open, and the time and size of a report.

    python -m benchmarks.views

Needs Playwright, `chromium` on PATH, the models in ../shared, and MiniLM from the Hugging Face hub.
`--blocks` measures only the blocks.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter, process_time

import numpy as np

import workbench as wb
from tests.support.browser import launch_chromium, open_monitored_page, show_outputs
from tests.support.html_pages import make_residual_network
from tests.support.jupyter import open_notebook, run_lab_command, serve_jupyterlab, write_notebook
from tests.support.shared import ROOT, SHARED
from workbench.views.export import to_svg

MOBILENET = SHARED / "models/tf2_mobilenet_v2_1.0_224_ptq.tflite"
PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
RUN_CELL = f"""async (cellIndex) => {{
  const notebook = jupyterapp.shell.currentWidget.content;
  notebook.activeCellIndex = cellIndex;
  await jupyterapp.commands.execute("notebook:clear-all-cell-outputs");
  await {PAINTED};
  const start = performance.now();
  await jupyterapp.commands.execute("notebook:run-cell");
  while (!notebook.node.querySelector("[data-ready]")) await new Promise(requestAnimationFrame);
  await {PAINTED};
  return (performance.now() - start) / 1000;
}}"""


# Click the arrow of the closed block with the most ops in view.
TOGGLE_BLOCK = f"""async (view) => {{
  const countOps = (block) => parseInt(block.querySelector(".name").textContent.replace(",", ""));
  const blocks = [...view.shadowRoot.querySelectorAll(".collapsed")];
  const [block] = blocks.sort((a, b) => countOps(b) - countOps(a));
  const start = performance.now();
  block.querySelector(".toggle").dispatchEvent(new MouseEvent("click", {{ bubbles: true }}));
  await {PAINTED};
  return (performance.now() - start) / 1000;
}}"""
OPENED_BLOCK_COUNT = 6


def make_conv_network(count: int):
    """Give each convolution its own weights, so that the side panel holds `count` histograms."""
    rng, builder = np.random.default_rng(0), wb.Builder()
    x = builder.input((1, 8, 8, 8), "int8", scale=0.1, zero_point=0)
    for _ in range(count):
        values = rng.integers(-99, 99, (8, 3, 3, 8), dtype="int8")
        weights = builder.constant(values, scale=rng.uniform(0.001, 0.01, 8))
        x = builder.conv_2d(x, weights, np.zeros(8, "int32"), scale=0.1, zero_point=0)
    return builder.build(x).network


NETWORKS = {
    "MobileNetV2": lambda: wb.load(MOBILENET).network,
    "1,000 additions": lambda: make_residual_network(1_000),
    "10,000 additions": lambda: make_residual_network(10_000),
    "10,000 int8 convolutions": lambda: make_conv_network(10_000),
}


BLOCK_NETWORKS = {
    "YOLOX": lambda: wb.load(SHARED / "field/openmv_yolox_nano_coco_256.tflite").network,
    "MiniLM": lambda: wb.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").network,
    "2,500 additions": lambda: make_residual_network(2_500),
    "10,000 additions": lambda: make_residual_network(10_000),
}


def get_cpu_seconds(browser) -> float:
    """Return the CPU time of this process and the browser, which load affects little."""
    processes = browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    return process_time() + sum(process["cpuTime"] for process in processes)


def time_until_painted(page, network) -> tuple[float, float, float]:
    """Return the seconds in the kernel, in the browser until the graph is painted, and of CPU."""
    page.goto("about:blank")
    used, start = get_cpu_seconds(page.context.browser), perf_counter()
    output = wb.Model(network).graph()._repr_html_()
    made = perf_counter()
    show_outputs(page, output)
    page.evaluate(PAINTED)
    return made - start, perf_counter() - made, get_cpu_seconds(page.context.browser) - used


def time_block_clicks(page) -> list[tuple[float, float]]:
    """Open blocks one after another. Return each click's seconds until painted, and of CPU."""
    page.get_by_label("Close all blocks").click()
    view, times = page.locator("[data-ready]"), []
    for _ in range(OPENED_BLOCK_COUNT):
        page.get_by_label("Fit the whole graph").click()
        page.evaluate(PAINTED)
        used = get_cpu_seconds(page.context.browser)
        times.append((view.evaluate(TOGGLE_BLOCK), get_cpu_seconds(page.context.browser) - used))
    return times


def print_block_times(page) -> None:
    """Print what each graph costs to draw, and its slowest click, each the minimum of three."""
    print("| Graph | Nodes | Page (kB) | Kernel CPU (s) | Open (s) | Open, CPU (s) |")
    print("|---" * 6 + "|")
    for name, make in BLOCK_NETWORKS.items():
        model, start = wb.Model(make()), process_time()
        output = model.graph()._repr_html_()
        kernel_seconds = process_time() - start
        page.goto("about:blank")
        show_outputs(page, output)
        node_count = to_svg(model.graph())["graph.svg"].count('class="node')
        rounds = np.array([time_block_clicks(page) for _ in range(3)])
        seconds, cpu_seconds = rounds.min(axis=0).max(axis=0)
        times = (f"{value:.2f} |" for value in (kernel_seconds, seconds, cpu_seconds))
        print(f"| {name} | {node_count} | {len(output) / 1000:,.0f} |", *times)


def time_in_jupyterlab(browser) -> list[float]:
    """Return each network's minimum seconds from running its cell until the graph is painted."""
    setup = f"import sys; sys.path.append({str(ROOT)!r})\nfrom benchmarks.views import *\n"
    cells = [f"wb.Model(graphs[{index}]).graph()" for index in range(len(NETWORKS))]
    with tempfile.TemporaryDirectory() as scratch, open_monitored_page(browser, 1440, 1000) as page:
        directory = Path(scratch)
        setup += "graphs = [make() for make in NETWORKS.values()]"
        write_notebook(directory / "graphs.ipynb", setup, *cells)
        with serve_jupyterlab(directory) as address:
            open_notebook(page, address("graphs.ipynb"))
            run_lab_command(page, "notebook:run-cell")
            indices = range(1, len(cells) + 1)
            return [min(page.evaluate(RUN_CELL, index) for _ in range(3)) for index in indices]


def time_cold_report() -> tuple[float, float, int]:
    """Return the seconds, CPU seconds and bytes of `workbench report` with an empty cache."""
    with tempfile.TemporaryDirectory() as directory:
        image = SHARED / "images/grace_hopper.bmp"
        argv = [sys.executable, "-m", "workbench", "report", MOBILENET, "--input", image]
        used, start = os.times(), perf_counter()
        environment = {**os.environ, "WORKBENCH_CACHE": directory}
        subprocess.run(argv, cwd=directory, env=environment, check=True, capture_output=True)
        cpu = sum(os.times()[2:4]) - sum(used[2:4])
        return perf_counter() - start, cpu, next(Path(directory).glob("*.html")).stat().st_size


def main() -> None:
    with launch_chromium() as browser, open_monitored_page(browser) as page:
        print_block_times(page)
        if "--blocks" in sys.argv:
            return
        print(
            "\n| Graph | Kernel (s) | Browser (s) | On screen (s) | CPU (s) | In JupyterLab (s) |"
        )
        print("|---" * 6 + "|")
        for (name, make), lab in zip(NETWORKS.items(), time_in_jupyterlab(browser), strict=True):
            network = make()
            kernel, drawing, cpu = min(
                (time_until_painted(page, network) for _ in range(3)), key=sum
            )
            times = (kernel, drawing, kernel + drawing, cpu, lab)
            print(f"| {name} |", *(f"{seconds:.2f} |" for seconds in times))
    seconds, cpu, size = time_cold_report()
    took = f"{seconds:.1f} s ({cpu:.1f} s of CPU)"
    print(f"\nMobileNetV2's report with an empty cache: {took}, {size:,} bytes.")


if __name__ == "__main__":
    main()
