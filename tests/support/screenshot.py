"""Take the manual's screenshot of the explorer, in JupyterLab.

python -m tests.support.screenshot docs/explorer.png
"""

import io
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.support.browser import launch_chromium, open_monitored_page
from tests.support.jupyter import run_all_cells, run_lab_command, serve_jupyterlab, write_notebook

CELLS = ("%load_ext workbench\n%load_model mobilenet.tflite", "%explore --budget 128KB", "")
SELECTED_OP = 4


def capture_explorer(directory: Path) -> Image.Image:
    write_notebook(directory / "explore.ipynb", *CELLS)
    with (
        serve_jupyterlab(directory) as address,
        launch_chromium() as browser,
        open_monitored_page(browser, 1440, 2000) as page,
    ):
        run_all_cells(page, address("explore.ipynb"))
        run_lab_command(page, "application:toggle-left-area")
        cell = page.locator(".jp-CodeCell").nth(1)
        cell.locator(f'[data-live] .node[data-op="{SELECTED_OP}"]').click()
        cell.locator(".inspector .map").first.wait_for()
        page.mouse.move(0, 0)
        top = cell.locator(".jp-InputArea-editor").bounding_box()
        frame = cell.locator(".frame").bounding_box()
        height = frame["y"] + frame["height"] - top["y"]
        clip = {"x": top["x"] - 8, "y": top["y"] - 8, "width": top["width"] + 12}
        return Image.open(io.BytesIO(page.screenshot(clip=clip | {"height": height + 10})))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        screenshot = capture_explorer(Path(scratch))
    # Fewer intensity levels make a smaller file.
    screenshot.point(lambda level: 5 * round(level / 5)).save(sys.argv[1], optimize=True)
