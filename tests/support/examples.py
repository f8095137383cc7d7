"""Extracts and runs the code examples of the manual."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.shared import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_CELLS = """
import sys
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
sys.exit(not all(shell.run_cell(cell).success for cell in sys.argv[1:]))
"""


@dataclass(frozen=True)
class Examples:
    """The code blocks of one page in one language. They run in order, in one process."""

    page_name: str
    language: str
    blocks: tuple[str, ...]

    def __str__(self):
        return f"{self.page_name}-{self.language}"


def extract_examples(page_name, markdown):
    """Yield the Python examples and the shell examples in `markdown`, where it has any."""
    for language in ("python", "sh"):
        if blocks := re.findall(rf"^```{language}\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE):
            yield Examples(page_name, language, tuple(blocks))


def run_examples(examples, working_directory):
    """Run `examples` in a subprocess, and assert that every block succeeds."""
    if examples.language == "python":
        command = [sys.executable, "-c", RUN_CELLS, *examples.blocks]
    else:
        command = ["sh", "-ec", "".join(examples.blocks)]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": search_path}
    process = subprocess.run(
        command, cwd=working_directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
