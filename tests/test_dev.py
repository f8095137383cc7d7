"""dev.py with the real uv, in a temporary checkout, with no network access."""

import json
import platform
import runpy
import shutil
import subprocess
import sys
import tarfile
from importlib.metadata import version

import pytest

from tests.support.shared import ROOT

PYTHON_VERSION = "{}.{}".format(*sys.version_info)


@pytest.fixture
def checkout(tmp_path):
    """A checkout in which uv is already bootstrapped."""
    uv_path = pytest.importorskip("uv").find_uv_bin()
    shutil.copy(ROOT / "dev.py", tmp_path)
    (tmp_path / ".python-version").write_text(PYTHON_VERSION)
    (tmp_path / "requirements.lock").write_text(f"uv=={version('uv')}\n")
    (tmp_path / ".uv" / f"uv-{version('uv')}.dist-info").mkdir(parents=True)
    (tmp_path / ".uv" / "bin").mkdir()
    (tmp_path / ".uv" / "bin" / "uv").symlink_to(uv_path)
    return tmp_path


def run_python(checkout, *arguments, downloads=None):
    """Run Python where uv finds no interpreter, and can download only those in `downloads`."""
    downloads_file = checkout / "downloads.json"
    downloads_file.write_text(json.dumps(downloads or {}))
    environment = {
        "HOME": str(checkout),
        "PATH": str(checkout / "empty"),
        "UV_PYTHON_DOWNLOADS_JSON_URL": str(downloads_file),
    }
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)


def create_python_download(directory):
    """Return uv's metadata for a local archive whose interpreter forwards to the running one."""
    interpreter = directory / "python" / "bin" / f"python{PYTHON_VERSION}"
    interpreter.parent.mkdir(parents=True)
    interpreter.write_text(f'#!/bin/sh\nexec "{sys._base_executable}" "$@"\n')
    interpreter.chmod(0o755)
    library_directory = directory / "python" / "lib" / f"python{PYTHON_VERSION}"
    library_directory.mkdir(parents=True)
    (library_directory / "_sysconfigdata__linux_.py").write_text(
        "# system configuration generated and used by the sysconfig module\nbuild_time_vars = {}\n"
    )
    archive_path = directory / "python.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        archive.add(directory / "python", "python")
    return {
        "name": "cpython",
        "arch": {"family": platform.machine(), "variant": None},
        "os": "linux",
        "libc": "gnu",
        **dict(zip(("major", "minor", "patch"), sys.version_info, strict=False)),
        "url": archive_path.as_uri(),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in archive is for Linux")
def test_missing_python_is_downloaded(checkout):
    code = "import dev; assert not dev.is_venv_usable(); dev.create_venv(); "
    code += "assert dev.is_venv_usable()"
    downloads = {"stand-in": create_python_download(checkout / "server")}
    process = run_python(checkout, "-c", code, downloads=downloads)
    assert process.returncode == 0, process.stderr
    assert list(checkout.glob(f".local/share/uv/python/cpython-{PYTHON_VERSION}.*"))


def test_unavailable_python_is_named(checkout):
    (checkout / ".python-version").write_text("3.99\n")
    process = run_python(checkout, "dev.py", "test")
    assert process.returncode == 1
    assert "needs Python 3.99" in process.stderr
    assert "Traceback" not in process.stderr


def test_pip_settings_are_translated_for_uv(tmp_path, monkeypatch):
    config_file = tmp_path / "pip.conf"
    config_file.write_text("[install]\nindex-url = file:///mirror\ncert = overridden.pem\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config_file))
    monkeypatch.setenv("PIP_CERT", "company.pem")
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    settings = runpy.run_path(str(ROOT / "dev.py"))["read_pip_settings"]()
    assert settings == {"UV_DEFAULT_INDEX": "file:///mirror", "SSL_CERT_FILE": "company.pem"}
