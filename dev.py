"""Work from a checkout. Any Python that has pip can start this script.

    python3 dev.py lab      open JupyterLab on the tour, with the magics loaded
    python3 dev.py test     run the tests; other arguments go to pytest
    python3 dev.py lint     run ruff, mypy and import-linter
    python3 dev.py lock     update requirements.lock from pyproject.toml; --upgrade raises every pin

The first use installs uv in .uv, and the packages of requirements.lock in .venv. If the Python
version in .python-version is not installed, uv downloads it.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
LOCK_FILE = ROOT / "requirements.lock"
UV_DIRECTORY = ROOT / ".uv"
VENV_DIRECTORY = ROOT / ".venv"
SCRIPTS_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
PIP_TO_UV_SETTINGS = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE"}
COMMANDS = {
    "lab": [["workbench", "lab"]],
    "test": [["pytest", "--numprocesses", "auto", "--dist", "worksteal"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
}


def install_uv() -> str:
    """Install the locked version of uv with pip, unless it is present, and return its path."""
    version = re.search(r"^uv==(\S+)", LOCK_FILE.read_text(), re.MULTILINE)[1]
    if not (UV_DIRECTORY / f"uv-{version}.dist-info").exists():
        shutil.rmtree(UV_DIRECTORY, ignore_errors=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", UV_DIRECTORY]
        if subprocess.run([*command, f"uv=={version}"]).returncode:
            sys.exit(f"Cannot install uv {version} with the pip of {sys.executable}; see above.")
    return str(next(UV_DIRECTORY.glob("*/uv.exe" if os.name == "nt" else "bin/uv")))


def read_pip_settings() -> dict[str, str]:
    """Return pip's package index and CA bundle as environment variables for uv."""
    command = [sys.executable, "-m", "pip", "config", "list"]
    output = subprocess.run(command, capture_output=True, text=True).stdout
    settings = dict(re.findall(r"^(.+?)=(.*)", output, re.MULTILINE))
    return {
        variable: ast.literal_eval(settings[f"{section}.{option}"])
        for section in ("global", "install", ":env:")  # in increasing precedence
        for option, variable in PIP_TO_UV_SETTINGS.items()
        if f"{section}.{option}" in settings
    }


def run_uv(arguments: list, error_message: str) -> None:
    """Run uv with `arguments`, and exit with `error_message` if it fails."""
    environment = {**read_pip_settings(), **os.environ}
    if subprocess.run([install_uv(), "--quiet", *arguments], env=environment).returncode:
        sys.exit(error_message)


def update_lock_file(extra_arguments: list[str]) -> None:
    """Resolve pyproject.toml for all platforms. Existing pins that still satisfy it are kept."""
    arguments = ["pip", "compile", "pyproject.toml", "--group", "dev", "--universal"]
    arguments += ["--python-version", PYTHON_VERSION, "--output-file", LOCK_FILE.name]
    arguments += ["--annotation-style", "line", "--custom-compile-command", "python3 dev.py lock"]
    run_uv([*arguments, *extra_arguments], f"Cannot update {LOCK_FILE.name}; see above.")


def is_venv_usable() -> bool:
    """Return whether .venv has an interpreter of PYTHON_VERSION."""
    if not shutil.which("python", path=SCRIPTS_DIRECTORY):
        return False
    pattern = rf"^version(_info)? = {re.escape(PYTHON_VERSION)}\b"
    return bool(re.search(pattern, (VENV_DIRECTORY / "pyvenv.cfg").read_text(), re.MULTILINE))


def create_venv() -> None:
    """Create an empty .venv. uv downloads PYTHON_VERSION if it finds no such interpreter."""
    run_uv(
        ["venv", "--clear", "--python", PYTHON_VERSION, VENV_DIRECTORY],
        f"Workbench needs Python {PYTHON_VERSION}, the newest that onnxruntime is built for, and "
        "uv could not create .venv with it; see above. Install that version, and run this again.",
    )


def sync_venv() -> None:
    """Create .venv if necessary, and install the lock file's packages if they have changed."""
    if not is_venv_usable():
        create_venv()
    stamp_file = VENV_DIRECTORY / "installed-from"
    stamp = bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes() + LOCK_FILE.read_bytes()
    if stamp_file.exists() and stamp_file.read_bytes() == stamp:
        return
    print(f"Installing {LOCK_FILE.name} into .venv.", flush=True)
    arguments = ["pip", "install", "--python", VENV_DIRECTORY, "--exact", "--compile-bytecode"]
    run_uv(
        [*arguments, "--requirements", LOCK_FILE.name, "--editable", "."],
        "The installation failed; see above. If pyproject.toml changed, run: python3 dev.py lock",
    )
    stamp_file.write_bytes(stamp)


def run_commands(commands: list[list[str]], extra_arguments: list[str]) -> int:
    """Run all `commands` in .venv, the last with `extra_arguments`. Return 0 if all succeed."""
    os.environ["PATH"] = f"{SCRIPTS_DIRECTORY}{os.pathsep}{os.environ.get('PATH', '')}"
    # uv does not compile an editable package, so each subprocess would otherwise compile it again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    commands = [[str(SCRIPTS_DIRECTORY / program), *arguments] for program, *arguments in commands]
    commands[-1] += extra_arguments
    if len(commands) == 1 and os.name != "nt":
        os.execv(commands[0][0], commands[0])  # so that signals reach the program itself
    exit_codes = [subprocess.run(command).returncode for command in commands]
    return next(filter(None, exit_codes), 0)


def main() -> int:
    if len(sys.argv) < 2 or sys.argv[1] not in (*COMMANDS, "lock"):
        sys.exit(__doc__)
    os.chdir(ROOT)
    if sys.argv[1] == "lock":
        update_lock_file(sys.argv[2:])
        return 0
    sync_venv()
    return run_commands(COMMANDS[sys.argv[1]], sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
