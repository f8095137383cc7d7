"""A private JupyterLab on loopback."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import nbformat

SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false"},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}


def write_notebook(path, *sources):
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


@contextmanager
def serve_jupyterlab(directory):
    """Serves `directory`. Yields a function from a notebook's name to its address."""
    home, token = directory / ".jupyter", secrets.token_hex(16)
    for name, values in SETTINGS.items():
        file = home / "lab/user-settings" / f"{name.replace(':', '/')}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    path_variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = {**os.environ, **dict.fromkeys(path_variables, str(home)), "JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--port=0", "--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    command += [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (home / "log").open("w") as log:
        server = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
    try:
        while not (info_files := [f for f in home.glob("jpserver-*.json") if f.stat().st_size]):
            assert server.poll() is None, (home / "log").read_text()
            time.sleep(0.2)
        port = json.loads(info_files[0].read_text())["port"]
        yield lambda name: f"http://127.0.0.1:{port}/lab/tree/{name}?reset&token={token}"
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):  # its own shutdown sometimes never ends
            server.wait(20)
        server.kill()  # kernels end with their parent
        server.wait()


def run_lab_command(page, name, **arguments):
    page.evaluate("([n, a]) => jupyterapp.commands.execute(n, a).then(() => {})", [name, arguments])


def open_notebook(page, url):
    page.goto(url)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
    )


def replace_cells(page, *sources):
    """Replace the cells of the open notebook, and return their locators."""
    page.evaluate(
        """(sources) => {
            const notebook = jupyterapp.shell.currentWidget.model.sharedModel;
            const cell = { cell_type: "code", metadata: { trusted: true } };
            notebook.insertCells(0, sources.map((source) => ({ ...cell, source })));
            notebook.deleteCellRange(sources.length, notebook.cells.length);
        }""",
        sources,
    )
    return [page.locator(".jp-CodeCell:visible").nth(index) for index in range(len(sources))]


def run_cell(page, index):
    page.evaluate("(i) => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index)
    run_lab_command(page, "notebook:run-cell")


def run_all_cells(page, url=None):
    """Run the notebook at `url`, by default the open one."""
    if url:
        open_notebook(page, url)
    run_lab_command(page, "notebook:run-all-cells")
    # A cell that failed would otherwise show only as a long wait for its view.
    cells = page.evaluate("jupyterapp.shell.currentWidget.model.toJSON().cells")
    errors = [out for cell in cells for out in cell["outputs"] if out["output_type"] == "error"]
    assert not errors, errors
