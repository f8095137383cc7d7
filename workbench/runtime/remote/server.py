"""`workbench serve`: an HTTP server that forwards calls to one worker process per program."""

import asyncio
import json
import logging
import os
import secrets
import signal
import ssl
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tornado import httpserver, iostream, netutil, web

from workbench.errors import InputError, LimitError, RemoteError
from workbench.runtime.remote import (
    DEFAULT_PORT,
    HEARTBEAT,
    HEARTBEAT_SECONDS,
    PROTOCOL,
    TOKEN_VARIABLE,
    worker,
)
from workbench.utils.filesystem import expand_user_path
from workbench.utils.validation import require_count
from workbench.version import VERSION

# A client's calls come in quick succession (compile, then run), so a worker is not evicted at once.
_EVICTION_IDLE_SECONDS = 3.0
_POLL_SECONDS = 0.05


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._call_lock = asyncio.Lock()
        self.last_used = time.monotonic()

    @classmethod
    async def start(cls) -> WorkerProcess:
        environment = {name: text for name, text in os.environ.items() if name != TOKEN_VARIABLE}
        pipe = asyncio.subprocess.PIPE
        # -P: do not import a stray numpy.py from the server's working directory.
        command = (sys.executable, "-P", "-m", worker.__name__)
        return cls(
            await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, env=environment)
        )

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    @property
    def is_evictable(self) -> bool:
        idle_seconds = time.monotonic() - self.last_used
        return not self._call_lock.locked() and idle_seconds >= _EVICTION_IDLE_SECONDS

    async def send_call(self, call: str, body: bytes) -> bytes:
        """Send one call and return the reply. Cancellation during the call kills the worker."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        async with self._call_lock:
            try:
                stdin.write(f"{call}\n".encode() + worker.LENGTH_PREFIX.pack(len(body)) + body)
                await stdin.drain()
                (length,) = worker.LENGTH_PREFIX.unpack(
                    await stdout.readexactly(worker.LENGTH_PREFIX.size)
                )
                return await stdout.readexactly(length)
            except ConnectionError, asyncio.IncompleteReadError:
                await self.stop()
                return worker.serialize_error(
                    RemoteError("The server's process for this program ended.")
                )
            except asyncio.CancelledError:
                await self.stop()
                raise
            finally:
                self.last_used = time.monotonic()

    async def stop(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        await self._process.wait()


@dataclass
class ServerState:
    """The server's settings, and its workers by program ID, least recently used first."""

    token: str
    max_bytes: int
    max_seconds: float
    max_programs: int
    workers: dict[str, WorkerProcess] = field(default_factory=dict)
    start_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def open(self, program: str) -> WorkerProcess:
        """Start a worker. If the server is full, wait in arrival order, up to `max_seconds`."""
        await self.close(program)
        try:
            async with asyncio.timeout(self.max_seconds), self.start_lock:
                await self._wait_for_slot()
                await self.close(program)  # started meanwhile by a concurrent request
                worker_process = await WorkerProcess.start()
                self.workers[program] = worker_process
                return worker_process
        except TimeoutError:
            raise RemoteError(
                f"The server is full: all of its --max-programs={self.max_programs} stayed in use "
                f"for {self.max_seconds:g} s. Try again, or raise --max-programs."
            ) from None

    async def _wait_for_slot(self) -> None:
        while True:
            self.workers = {key: item for key, item in self.workers.items() if item.is_alive}
            if len(self.workers) < self.max_programs:
                return
            if evictable := [key for key, item in self.workers.items() if item.is_evictable]:
                await self.close(evictable[0])
            else:
                await asyncio.sleep(_POLL_SECONDS)

    def find(self, program: str) -> WorkerProcess | None:
        """Return the live worker of `program`, if any, and mark it as most recently used."""
        worker_process = self.workers.pop(program, None)
        if worker_process and worker_process.is_alive:
            self.workers[program] = worker_process
            return worker_process
        return None

    async def close(self, program: str) -> None:
        if program in self.workers:
            await self.workers.pop(program).stop()


@web.stream_request_body
class AuthenticatedHandler(web.RequestHandler):
    """Checks the token and the content length before it accepts any of the body."""

    def initialize(self, server_state: ServerState) -> None:
        self.server_state = server_state
        self.body = bytearray()

    def set_default_headers(self) -> None:
        self.set_header("Server", f"workbench/{VERSION}")
        self.set_header("Content-Type", "application/octet-stream")

    def prepare(self) -> None:
        authorization = self.request.headers.get("Authorization", "").encode()
        if not secrets.compare_digest(authorization, f"Bearer {self.server_state.token}".encode()):
            raise web.HTTPError(401)
        length = self.request.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > self.server_state.max_bytes:
            raise web.HTTPError(413)

    def data_received(self, chunk: bytes) -> None:
        self.body += chunk

    def write_error(self, status_code: int, **_: Any) -> None:
        self.set_header("Connection", "close")  # as it will be, if the body was not read
        self.finish({"error": self._reason})


class InfoHandler(AuthenticatedHandler):
    def get(self) -> None:
        self.write(
            {"protocol": PROTOCOL, "version": VERSION, "max_bytes": self.server_state.max_bytes}
        )


class CallHandler(AuthenticatedHandler):
    def data_received(self, chunk: bytes) -> None:
        super().data_received(chunk)
        if worker_process := self.server_state.find(
            self.path_args[0]
        ):  # a slow upload is not idle time
            worker_process.last_used = time.monotonic()

    async def post(self, program: str, call: str) -> None:
        call_task = asyncio.ensure_future(self._forward_call(program, call))
        try:
            while not (await asyncio.wait([call_task], timeout=HEARTBEAT_SECONDS))[0]:
                self.write(HEARTBEAT)
                await self.flush()
            self.write(call_task.result())
        except iostream.StreamClosedError:
            pass  # the client disconnected; its call is cancelled below
        finally:
            call_task.cancel()
            await asyncio.wait([call_task])

    async def _forward_call(self, program: str, call: str) -> bytes:
        """Forward `call`. Nothing suspends between finding and locking the worker: no eviction."""
        try:
            worker_process = (
                await self.server_state.open(program)
                if call == "compile"
                else self.server_state.find(program)
            )
            if worker_process is None:
                raise web.HTTPError(410)
            async with asyncio.timeout(self.server_state.max_seconds):
                return await worker_process.send_call(call, bytes(self.body))
        except RemoteError as error:
            return worker.serialize_error(error)
        except TimeoutError:
            seconds = self.server_state.max_seconds
            limit = f"The server stopped the request at its limit of {seconds:g} s"
            return worker.serialize_error(
                LimitError(f"{limit}. Request less work, or raise --max-seconds.")
            )


class CloseHandler(AuthenticatedHandler):
    async def delete(self, program: str) -> None:
        await self.server_state.close(program)


def serve(
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    token: str | None = None,
    certificate: str | None = None,
    key: str | None = None,
    max_bytes: int = 256 << 20,
    max_seconds: float = 300,
    max_programs: int = 8,
    as_json: bool = False,
) -> None:
    """Serve until SIGINT or SIGTERM. `workbench serve --help` describes the parameters."""
    require_count("--max-programs", max_programs)
    if not host or not max_seconds > 0 or (key and not certificate):
        raise InputError("Give a --host, a --max-seconds above 0, and a --certificate with --key.")
    user_token = token or os.environ.get(TOKEN_VARIABLE)
    server_state = ServerState(
        user_token or secrets.token_hex(16), max_bytes, max_seconds, max_programs
    )
    tls = _create_tls_context(certificate, key) if certificate else None
    try:
        sockets = netutil.bind_sockets(port, host)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}:{port}: {error}. Choose another.") from error
    url_host = f"[{host}]" if ":" in host else host
    url = f"http{'s' * bool(tls)}://{url_host}:{sockets[0].getsockname()[1]}"
    generated_fields = {} if user_token else {"token": server_state.token}
    text = f"Serving on {url}" + (
        "" if user_token else f"\nexport {TOKEN_VARIABLE}={server_state.token}"
    )
    logging.getLogger("tornado.access").disabled = True
    asyncio.run(
        _listen(
            server_state,
            sockets,
            tls,
            json.dumps({"url": url, **generated_fields}) if as_json else text,
        )
    )


def _create_tls_context(certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(
            expand_user_path(certificate), expand_user_path(key) if key else None
        )
    except OSError as error:
        raise InputError(f"Cannot use {certificate}: {error}. Give PEM files.") from error
    return context


async def _listen(
    server_state: ServerState, sockets: list[Any], tls: ssl.SSLContext | None, banner: str
) -> None:
    program, calls = f"/v{PROTOCOL}/programs/([0-9a-f]{{32}})", "|".join(worker.Service.CALLS)
    handlers = {"/": InfoHandler, program: CloseHandler, f"{program}/({calls})": CallHandler}
    routes = [(path, handler, {"server_state": server_state}) for path, handler in handlers.items()]
    application = web.Application(routes)
    server = httpserver.HTTPServer(
        application,
        ssl_options=tls,
        max_body_size=server_state.max_bytes,
        body_timeout=server_state.max_seconds,
    )
    server.add_sockets(sockets)
    loop, stopped = asyncio.get_running_loop(), asyncio.Event()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stopped.set))
    print(banner, flush=True)
    try:
        await stopped.wait()
    finally:
        for name in list(server_state.workers):
            await server_state.close(name)
