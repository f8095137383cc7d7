"""The hub's own client, against a mock hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import workbench as wb
from tests.support.models import make_chain_model

MODEL = make_chain_model().to_bytes()
URL_PATHS = {
    "hf://owner/name/m.tflite": "/owner/name/resolve/main/m.tflite",
    "hf://models/owner/name@v2/a/m.tflite": "/owner/name/resolve/v2/a/m.tflite",
    "hf://owner/name@refs/pr/1/m.tflite": "/owner/name/resolve/refs%2Fpr%2F1/m.tflite",
    "hf://owner/name@fix%2Fpads/m.tflite": "/owner/name/resolve/fix%2Fpads/m.tflite",
    "hf://datasets/owner/name/m.tflite": "/datasets/owner/name/resolve/main/m.tflite",
    "hf://spaces/owner/name@v2/m.tflite": "/spaces/owner/name/resolve/v2/m.tflite",
}
ERRORS = {
    "hf://owner/gated/m.tflite": "owner/gated is gated. Request access on its page, then log in",
    "hf://owner/private/m.tflite": "is private. Check the name, or log in",
    "hf://owner/name/missing.tflite": "Entry Not Found",
}
# huggingface_hub reads its endpoint on import, so the client runs in its own process.
CLIENT = """
import json, sys
import huggingface_hub.constants
import workbench as wb

def try_load(address):
    try:
        return len(wb.load(address).network.main.ops)
    except wb.ModelFileError as error:
        return str(error)

print(json.dumps({address: try_load(address) for address in sys.argv[1:]}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.request_paths.add(self.path)
        if self.path in URL_PATHS.values():
            self.send_response(200)
        elif self.path.startswith("/owner/name/"):
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_response(401)
            self.send_header(
                "X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound"
            )
        self.send_header("Content-Length", len(MODEL))
        self.send_header("ETag", "1" * 40)
        self.send_header("X-Repo-Commit", "2" * 40)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(MODEL)


@pytest.fixture(scope="module")
def hub_session(tmp_path_factory):
    """Return each address's op count or error message, and the URL paths that were requested."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.request_paths = set()
        threading.Thread(target=hub.serve_forever).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
            "HF_HUB_ETAG_TIMEOUT": str(10**9),  # years, which overflows unless it is capped
        }
        command = [sys.executable, "-c", CLIENT, *URL_PATHS, *ERRORS]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        hub.shutdown()
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), hub.request_paths


@pytest.mark.parametrize("address", URL_PATHS)
def test_uri_form_loads(hub_session, address):
    results, request_paths = hub_session
    assert results[address] == 3
    assert URL_PATHS[address] in request_paths


@pytest.mark.parametrize("address", ERRORS)
def test_hub_error_names_cause(hub_session, address):
    assert ERRORS[address] in hub_session[0][address]


def test_download_makes_no_telemetry_request(hub_session):
    assert [path for path in hub_session[1] if "/resolve/" not in path] == []


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://owner", "not of the form"),
        ("hf://owner/name@refs/pr/1", "names no file"),
        ("hf://buckets/owner/name/m.tflite", "in a bucket"),
    ],
)
def test_uri_without_repository_file_is_refused(address, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    with pytest.raises(wb.ModelFileError, match=message):
        wb.load(address)
