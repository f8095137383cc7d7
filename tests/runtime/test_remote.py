import asyncio
import http.server
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import numpy as np
import pytest

import workbench as wb
from tests.support.models import (
    make_accumulator_model,
    make_chain_model,
    make_floats,
    make_model_with_custom_op,
)
from tests.support.shared import get_shared_model_path, get_shared_path
from workbench.runtime.package import Package
from workbench.runtime.remote import PROTOCOL, worker
from workbench.runtime.remote.server import ServerState
from workbench.runtime.serialization import deserialize, serialize

X = make_floats(1, 2, 3, -4)


@contextmanager
def start_server(*arguments):
    command = [sys.executable, "-m", "workbench", "serve", "--port", "0", "--json", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            banner = json.loads(process.stdout.readline())
            remote_options = {"remote": banner["url"], "token": banner["token"]}
            yield SimpleNamespace(process=process, remote_options=remote_options, **banner)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server():
    with start_server("--max-bytes", "1MB", "--max-programs", "2") as server_info:
        yield server_info


def test_server_defaults_to_loopback_and_generated_token(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert len(server.token) >= 32


def test_remote_program_matches_local_program(server):
    model = wb.load("mobilenet.tflite")
    local, remote = model.compile("npu"), model.compile("npu", **server.remote_options)
    np.testing.assert_equal(remote.run().arrays, local.run().arrays)
    np.testing.assert_equal(
        dict(remote.run(capture=True).tensors), dict(local.run(capture=True).tensors)
    )
    assert remote.profile(runs=1).table["time (ms)"].sum() > 0
    assert len(remote.benchmark(repeat=3, number=2).times) == 3
    assert (remote.schedule.sram, remote.arena.used) == (local.schedule.sram, local.arena.used)
    assert remote.table.equals(local.table)
    assert make_chain_model().diff(X, **server.remote_options).agrees


def test_remote_program_takes_single_rounding(server):
    b = wb.Builder()
    x = b.input((3,), "int8", scale=1.0, zero_point=0)
    model = b.build(b.op("QUANTIZE", x, dtype="int8", scale=4.0, zero_point=0))
    result = model.run(np.array([-6, 1, 5], np.int8), rounding="single", **server.remote_options)
    assert result.arrays[0].tolist() == [-1, 0, 1]  # double rounding gives [-2, 1, 2]


def test_remote_mobilenet_classifies_cat(server):
    result = wb.load(get_shared_model_path("mobilenet_v1_0.25_128_quant")).run(
        get_shared_path("images/cat.bmp"), **server.remote_options
    )
    assert 283 in result.top_k(5).table["id"].values


@pytest.mark.whole
def test_token_is_in_no_report_or_package(server, tmp_path):
    make_chain_model().report(tmp_path / "report.html", X, **server.remote_options)
    make_chain_model().compile(**server.remote_options).save(tmp_path / "program.wbp")
    assert all(server.token.encode() not in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.whole
def test_remote_state_persists_and_its_eviction_raises(server):
    stateless = make_chain_model().compile("reference", **server.remote_options)
    program = make_accumulator_model().compile("reference", **server.remote_options)
    program.state[next(iter(program.state))] = make_floats(5, 5)
    assert program.run(make_floats(1, 2)).arrays[0].tolist() == [6, 7]
    others = [make_chain_model().compile("reference", **server.remote_options) for _ in range(2)]
    with pytest.raises(wb.RemoteError, match="state is lost"):
        program.run(make_floats(1, 2))
    program.reset()
    assert program.run(make_floats(1, 2)).arrays[0].tolist() == [1, 2]
    assert stateless.run(X).arrays[0].tolist() == others[1].run(X).arrays[0].tolist()


def test_remote_error_keeps_its_class(server):
    with pytest.raises(wb.UnsupportedError, match="op 1 Mystery"):
        make_model_with_custom_op("Mystery").compile(**server.remote_options)


def test_wrong_or_missing_token_is_rejected(server, monkeypatch):
    with pytest.raises(wb.RemoteError, match="refused the token"):
        make_chain_model().compile(remote=server.url, token="wrong")
    monkeypatch.delenv("WORKBENCH_TOKEN", raising=False)
    with pytest.raises(wb.InputError, match="WORKBENCH_TOKEN"):
        make_chain_model().compile(remote=server.url)


@pytest.mark.whole
def test_server_survives_malformed_requests(server, monkeypatch):
    url = f"{server.url}/v{PROTOCOL}/programs/{'0' * 32}"
    with httpx2.Client(
        headers={"Authorization": f"Bearer {server.token}"}, trust_env=False
    ) as client:
        assert client.post(f"{url}/compile", headers={"Authorization": ""}).status_code == 401
        assert client.post(f"{url}/run").status_code == 410
        assert client.post(f"{url}/close").status_code == 404
        with_path = Package(
            make_chain_model().to_portable(), "cpu", {"cache_dir": "anywhere"}
        ).to_bytes()
        for body in (b"junk", serialize([1]), serialize({"package": with_path, "graph": 0})):
            assert "error" in deserialize(
                client.post(f"{url}/compile", content=body).content.lstrip()
            )
    with socket.create_connection(("127.0.0.1", httpx2.URL(url).port)) as raw:
        head = f"POST {httpx2.URL(url).path}/compile HTTP/1.1\r\nHost: x\r\nContent-Length: {2**31}"
        raw.sendall(f"{head}\r\nAuthorization: Bearer {server.token}\r\n\r\n".encode())
        assert b" 413 " in raw.recv(100)
    monkeypatch.setenv("WORKBENCH_TOKEN", server.token)
    program = make_chain_model((None,)).compile("reference", remote=server.url)
    with pytest.raises(wb.LimitError, match="--max-bytes"):
        program.run(np.zeros(1 << 19, np.float32))
    assert program.run(X).arrays[0].tolist() == [3, 5, 7, 0]


def test_remote_compile_rejects_unportable_options(server):
    with pytest.raises(wb.InputError, match="no code or paths"):
        make_chain_model().compile(custom_ops={}, **server.remote_options)


@pytest.mark.whole
def test_request_is_stopped_at_max_seconds():
    with start_server("--max-seconds", "15") as server_info:
        program = make_chain_model().compile("reference", **server_info.remote_options)
        with pytest.raises(wb.LimitError, match="--max-seconds"):
            program.benchmark(X, repeat=10**6, number=10**6)
        assert program.run(X).arrays[0][0] == 3


def test_server_with_sigint_ignored_exits_on_sigterm():
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as a shell leaves it for `command &`
    try:
        with start_server() as server_info:
            server_info.process.terminate()
            try:
                assert server_info.process.wait(60) == 0
            finally:
                server_info.process.kill()
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.whole
def test_disconnected_client_frees_its_slot():
    with start_server("--max-programs", "1") as server_info:
        url = f"{server_info.url}/v{PROTOCOL}/programs/{'1' * 32}"
        headers = {"Authorization": f"Bearer {server_info.token}"}
        package = Package(make_chain_model().to_portable(), "reference", {}).to_bytes()
        long_request = serialize({"arrays": [X], "repeat": 10**6, "number": 10**6})
        with httpx2.Client(headers=headers, trust_env=False, timeout=30) as client:
            client.post(f"{url}/compile", content=serialize({"package": package, "graph": 0}))
            with ThreadPoolExecutor() as pool:
                with client.stream("POST", f"{url}/benchmark", content=long_request):
                    waiting = pool.submit(
                        make_chain_model().run, X, "reference", **server_info.remote_options
                    )
                    assert not wait([waiting], timeout=5).done
                assert waiting.result(timeout=120).arrays[0][0] == 3


@pytest.mark.whole
def test_more_clients_than_programs_all_succeed(server):
    def run_client(value):
        with make_accumulator_model().compile("reference", **server.remote_options) as program:
            return [program.run(make_floats(value, 0)).arrays[0][0] for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run_client, range(4)))
    assert results == [[value, 2 * value, 3 * value] for value in range(4)]


def test_full_server_bounds_waiting_and_keeps_busy_worker():
    async def open_second_program():
        server_state = ServerState("token", max_bytes=1 << 20, max_seconds=120, max_programs=1)
        first = await server_state.open("first")
        try:
            server_state.max_seconds = 0.2
            with pytest.raises(wb.RemoteError, match=r"server is full.*--max-programs=1"):
                await server_state.open("second")
            assert first.is_alive
        finally:
            for program in list(server_state.workers):
                await server_state.close(program)

    asyncio.run(open_second_program())


@pytest.mark.whole
def test_eviction_is_reported_only_for_modified_state():
    with start_server("--max-programs", "1") as server_info:
        unused = make_accumulator_model().compile("reference", **server_info.remote_options)
        lazy = make_accumulator_model().compile(
            "reference", executor="vm", **server_info.remote_options
        )
        lazy.run(make_floats(1, 2))
        assert unused.run(make_floats(1, 2)).arrays[0].tolist() == [1, 2]
        with pytest.raises(wb.RemoteError, match="state is lost"):
            lazy.run(make_floats(1, 2))


def test_worker_exits_during_call_when_its_pipe_closes():
    def send_request(call, **arguments):
        body = serialize(arguments)
        process.stdin.write(f"{call}\n".encode() + worker.LENGTH_PREFIX.pack(len(body)) + body)
        process.stdin.flush()

    command, pipe = [sys.executable, "-m", worker.__name__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        try:
            package = Package(make_chain_model().to_portable(), "reference", {}).to_bytes()
            send_request("compile", package=package, graph=0)
            assert process.stdout.read(worker.LENGTH_PREFIX.size)
            send_request("benchmark", arrays=[X], repeat=10**6, number=10**6)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.stdin.close()  # the parent's process ID stays the same, as on Windows
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_server_killed_during_call_raises_remote_error():
    with start_server() as server_info, ThreadPoolExecutor() as pool:
        program = make_chain_model().compile("reference", **server_info.remote_options)
        future = pool.submit(program.benchmark, X, 10**6, 10**6)
        time.sleep(0.3)
        server_info.process.kill()
        with pytest.raises(wb.RemoteError, match="No answer"):
            future.result(timeout=30)
    with pytest.raises(wb.RemoteError, match="workbench serve"):
        make_chain_model().compile(**server_info.remote_options)


@pytest.mark.parametrize(
    ("name", "pattern"), [("nginx", "not a Workbench server"), ("workbench/9", "same version")]
)
def test_incompatible_server_is_identified(name, pattern):
    class Other(http.server.BaseHTTPRequestHandler):
        def version_string(self):
            return name

        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"protocol": 99, "version": "9"}')

    with http.server.HTTPServer(("127.0.0.1", 0), Other) as other:
        threading.Thread(target=other.handle_request).start()
        with pytest.raises(wb.RemoteError, match=pattern):
            make_chain_model().compile(remote=f"http://127.0.0.1:{other.server_port}", token="t")


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_tls_needs_a_trusted_certificate(tmp_path):
    certificate, key = str(tmp_path / "board.pem"), str(tmp_path / "board.key")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=board"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    with start_server("--certificate", certificate, "--key", key) as server_info:
        with pytest.raises(wb.RemoteError, match="CERTIFICATE_VERIFY_FAILED"):
            make_chain_model().compile(**server_info.remote_options)
        assert (
            make_chain_model()
            .run(X, "reference", certificate=certificate, **server_info.remote_options)
            .arrays[0][0]
            == 3
        )
