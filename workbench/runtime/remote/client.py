"""The client of `workbench serve`: an interpreter that runs, and is timed, on a server."""

import os
import secrets
import ssl
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import httpx2
import numpy as np

from workbench import errors
from workbench.backends import BACKENDS
from workbench.backends.base import Placement
from workbench.core.fixed_point import Rounding
from workbench.errors import InputError, LimitError, RemoteError, UnknownNameError, WorkbenchError
from workbench.graph import Graph, Network, Op, Tensor
from workbench.runtime.arena import Arena
from workbench.runtime.executors.base import Arrays, OpTimings, Tensors
from workbench.runtime.interpreter import Interpreter
from workbench.runtime.package import Package, PortableModel, find_unportable_options
from workbench.runtime.remote import HEARTBEAT, PROTOCOL, TOKEN_VARIABLE
from workbench.runtime.remote.worker import decode_tensor_keys, encode_tensor_keys
from workbench.runtime.serialization import deserialize, serialize
from workbench.utils.filesystem import expand_user_path
from workbench.utils.messages import format_option

_HTTP_TIMEOUT = httpx2.Timeout(10.0, connect=3.0, write=30.0)  # per read or write, not per call


def _describe_status(status_code: int) -> str:
    token = f"{format_option('token')} or ${TOKEN_VARIABLE}"
    return {
        401: f"refused the token. Give the one that it printed, as {token}.",
        413: "refused a request that exceeds its --max-bytes.",
    }.get(status_code, f"answered {status_code}.")


class _ProgramEvictedError(RemoteError):
    """The server no longer holds the program."""


class Connection:
    def __init__(self, url: str, token: str | None, certificate: str | None) -> None:
        token = token or os.environ.get(TOKEN_VARIABLE)
        if not (isinstance(token, str) and token.isascii() and token.isprintable()):
            raise InputError(
                f"A server needs its token: give {format_option('token')}, "
                f"or set ${TOKEN_VARIABLE}."
            )
        if not str(url).startswith(("http://", "https://")) or set(url) & set("@?#"):
            raise InputError(
                f"{format_option('remote')} takes a plain address, such as http://board:8470."
            )
        try:
            ssl_context = ssl.create_default_context(
                cafile=certificate and expand_user_path(certificate)
            )
            # A proxy named in the environment must not see the token or the model.
            self._http = httpx2.Client(
                base_url=url,
                headers={"Authorization": f"Bearer {token.strip()}"},
                timeout=_HTTP_TIMEOUT,
                verify=ssl_context,
                trust_env=False,
            )
        except (OSError, httpx2.InvalidURL) as error:
            raise InputError(f"Cannot use {certificate or url}: {error}.") from error
        self.url = url
        self.has_state = False  # whether the program had variables at the latest reply
        self._program_path = f"/v{PROTOCOL}/programs/{secrets.token_hex(16)}"
        self._max_bytes = self._handshake()

    def _handshake(self) -> int:
        server_info = self._request("GET", "/", timeout=3.0).json()
        if server_info["protocol"] != PROTOCOL:
            raise RemoteError(
                f"The server at {self.url} is Workbench {server_info['version']}, which speaks "
                "another protocol. Install the same version on both machines."
            )
        return int(server_info["max_bytes"])

    def _request(self, method: str, path: str, **request_options: Any) -> httpx2.Response:
        try:
            response = self._http.request(method, path, **request_options)
        except httpx2.HTTPError as error:
            raise RemoteError(
                f"No answer from {self.url} ({error or type(error).__name__}). "
                "Check that `workbench serve` runs there."
            ) from error
        if not response.headers.get("Server", "").startswith("workbench/"):
            raise RemoteError(f"{self.url} is not a Workbench server. Check the address and port.")
        if response.status_code == 410:
            raise _ProgramEvictedError(f"The server at {self.url} no longer holds this program.")
        if not response.is_success:
            cause = _describe_status(response.status_code)
            raise RemoteError(f"The server at {self.url} {cause}")
        return response

    def call(self, name: str, **arguments: Any) -> Any:
        body = serialize(arguments)
        if len(body) > self._max_bytes:
            raise LimitError(
                f"The request is {len(body):,} bytes and the server at {self.url} takes "
                f"{self._max_bytes:,}. Start it with a larger --max-bytes."
            )
        response = self._request("POST", f"{self._program_path}/{name}", content=body)
        reply = deserialize(response.content.lstrip(HEARTBEAT))
        if "error" not in reply:
            self.has_state = reply["has_state"]
            return reply["result"]
        error_class = getattr(errors, reply["error"], None)
        is_workbench_error = isinstance(error_class, type) and issubclass(
            error_class, WorkbenchError
        )
        error = (error_class if error_class and is_workbench_error else WorkbenchError)(
            reply["message"]
        )
        vars(error).update(needed=reply["needed"])
        raise error

    def close(self) -> None:
        with suppress(RemoteError):
            self._request("DELETE", self._program_path, timeout=1.0)
        self._http.close()


@dataclass
class _RemoteExecutorInfo:
    name: str
    arena: Arena
    schedule: Any
    tensor_offsets: Mapping[Tensor, int]

    def get_offsets(self) -> Mapping[Tensor, int]:
        return self.tensor_offsets


class RemoteInterpreter:
    """The remote implementation of `InterpreterProtocol`, which documents its methods."""

    def __init__(
        self,
        connection: Connection,
        network: Network,
        model: PortableModel,
        backend: str,
        graph: Graph,
        options: Mapping[str, Any],
    ) -> None:
        self.network, self.backend, self.graph = network, backend, graph
        self.rounding: Rounding = options.get("rounding", "double")
        self.state = _RemoteState(self._sync_state)
        self._connection, self._options = connection, options
        self._finalizer = weakref.finalize(self, connection.close)
        self._lock = threading.Lock()
        for name in find_unportable_options(backend, options):
            raise InputError(f"{name} cannot go to a server, which takes no code or paths.")
        self._package = Package(model, backend, options).to_bytes()
        self._compile()
        self.is_concurrent = False
        self._is_state_modified = False  # since the latest compile or reset

    def _compile(self) -> None:
        graph = self.network.graphs.index(self.graph)
        self._connection.call("compile", package=self._package, graph=graph)

    def _call(self, name: str, **arguments: Any) -> Any:
        with self._lock:
            if not self._finalizer.alive:
                raise InputError("This program is closed. Compile the model again.")
            try:
                result = self._connection.call(name, **arguments)
            except _ProgramEvictedError as error:
                if self._is_state_modified and name != "reset":
                    raise RemoteError(f"{error} Its state is lost. Call reset() first.") from None
                self._compile()
                result = self._connection.call(name, **arguments)
            if name == "reset":
                self._is_state_modified = False
            elif name in ("run", "capture") or arguments.get("changes"):
                self._is_state_modified = self._connection.has_state
            return result

    def _sync_state(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._call("state", changes=changes))

    def try_run(self, values: tuple[Any, ...], graph: Graph) -> None:
        return None

    def _get_graph_index(self, graph: Graph | None) -> int:
        return self.network.graphs.index(graph or self.graph)

    def run(self, arrays: Arrays, graph: Graph | None = None) -> list[np.ndarray]:
        return list(self._call("run", arrays=arrays, graph=self._get_graph_index(graph)))

    def run_capturing(
        self, arrays: Arrays, graph: Graph | None = None
    ) -> tuple[list[np.ndarray], Tensors]:
        outputs, tensors = self._call("capture", arrays=arrays, graph=self._get_graph_index(graph))
        return outputs, decode_tensor_keys(graph or self.graph, tensors)

    def capture(self, arrays: Arrays) -> Tensors:
        return self.run_capturing(arrays)[1]

    def replay(
        self, tensors: Mapping[Tensor, np.ndarray], fallback_tensors: Tensors | None = None
    ) -> Tensors:
        results = self._call(
            "replay",
            given=encode_tensor_keys(tensors),
            spare=encode_tensor_keys(fallback_tensors or {}),
        )
        return decode_tensor_keys(self.graph, results)

    def time(self, arrays: Arrays) -> OpTimings:
        timings = self._call("time", arrays=arrays)
        return [(tuple(self.graph.ops[i] for i in ops), seconds) for ops, seconds in timings]

    def benchmark(self, arrays: Arrays, repeat: int, number: int) -> list[float]:
        return list(self._call("benchmark", arrays=arrays, repeat=repeat, number=number))

    def allocate(self) -> None:
        self._call("allocate")

    def reset(self) -> None:
        self._call("reset")

    def close(self) -> None:
        self._finalizer()

    @property
    def placements(self) -> dict[Op, Placement]:
        placements = zip(self.graph.ops, self._sync_state({})["placements"], strict=True)
        return {op: Placement(*placement) for op, placement in placements if placement}

    @property
    def executor(self) -> _RemoteExecutorInfo:
        description = self._sync_state({})
        arena = Arena(0, 0)
        vars(arena).update(description["arena"])
        is_simulator = BACKENDS[self.backend].is_simulator
        schedule = self._local_interpreter.executor.schedule if is_simulator else None
        offsets = decode_tensor_keys(self.graph, description["offsets"])
        return _RemoteExecutorInfo(description["executor"], arena, schedule, offsets)

    def get_library(self, arrays: Arrays | None = None) -> Any:
        return self._local_interpreter.get_library(arrays)

    @cached_property
    def _local_interpreter(self) -> Interpreter:
        """A device's code depends only on the model and the options, so it equals the server's."""
        return Interpreter(self.network, self.backend, graph=self.graph, **self._options)


class _RemoteState(MutableMapping[str, np.ndarray]):
    def __init__(self, sync_state: Callable[[Mapping[str, Any]], dict[str, Any]]) -> None:
        self._sync_state = sync_state

    def _fetch_variables(self) -> dict[str, np.ndarray]:
        return dict(self._sync_state({})["variables"])

    def __getitem__(self, name: str) -> np.ndarray:
        variables = self._fetch_variables()
        if name not in variables:
            raise UnknownNameError(f"There is no variable {name!r}. There are: {list(variables)}.")
        return variables[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._sync_state({name: np.asarray(value)})

    def __delitem__(self, name: str) -> None:
        raise InputError(
            f"Variable {name!r} cannot be removed. reset() restores its initial value."
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._fetch_variables())

    def __len__(self) -> int:
        return len(self._fetch_variables())
