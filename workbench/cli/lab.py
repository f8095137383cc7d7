"""Start JupyterLab with the magics loaded."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from workbench.sources.loader import SHIPPED_FILES_DIRECTORY
from workbench.utils.filesystem import write_atomically

_POLL_SECONDS = 0.2
_LOAD_MAGICS = "__import__('workbench').load_ipython_extension(get_ipython())"


def start_jupyterlab(arguments: Sequence[str]) -> int:
    """Open the notebook among `arguments`, else the tour. The rest go to JupyterLab."""
    has_target = any(
        not argument.startswith("-") and Path(argument).exists() for argument in arguments
    )
    command = [sys.executable, "-m", "jupyterlab", *([] if has_target else [str(_install_tour())])]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")  # as in most containers
    with TemporaryDirectory() as directory:
        _write_kernel_spec(Path(directory, "kernels", "python3"))
        search_path = os.pathsep.join(filter(None, [directory, os.environ.get("JUPYTER_PATH")]))
        # The handler is installed first and only records, so no SIGTERM is lost during startup.
        pending_signals: list[int] = []
        signal.signal(signal.SIGTERM, lambda number, _: pending_signals.append(number))
        server = subprocess.Popen(
            [*command, *arguments], env={**os.environ, "JUPYTER_PATH": search_path}
        )
        while server.returncode is None:
            # JupyterLab gets Ctrl-C too, and asks for confirmation before it stops.
            with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
                if pending_signals:
                    pending_signals.clear()
                    server.terminate()
                server.wait(_POLL_SECONDS)
        return server.returncode


def _install_tour() -> Path:
    """Return the tour's path, copying missing notebooks under the working directory."""
    directory = Path("notebooks")
    if not (directory / "tour.ipynb").exists():
        directory = Path("workbench-notebooks")
        directory.mkdir(exist_ok=True)
        for notebook in (SHIPPED_FILES_DIRECTORY / "notebooks").glob("*.ipynb"):
            if not (directory / notebook.name).exists():
                write_atomically(directory / notebook.name, notebook.read_bytes())
    return directory / "tour.ipynb"


def _write_kernel_spec(directory: Path) -> None:
    launcher = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel = {
        "argv": [*launcher, f"--IPKernelApp.exec_lines={_LOAD_MAGICS}"],
        "display_name": "Python 3 (Workbench)",
        "language": "python",
    }
    directory.mkdir(parents=True)
    (directory / "kernel.json").write_text(json.dumps(kernel))
