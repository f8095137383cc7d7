"""The worker process: it runs one program, can be killed, and isolates the server from crashes.

It reads length-prefixed requests from standard input and writes replies to standard output.
"""

import os
import struct
import threading
from collections.abc import Mapping
from queue import SimpleQueue
from typing import Any, BinaryIO

import numpy as np

from workbench.errors import InputError, WorkbenchError
from workbench.graph import Graph, Tensor
from workbench.runtime.interpreter import Interpreter
from workbench.runtime.package import Package
from workbench.runtime.serialization import deserialize, serialize
from workbench.utils.allocation import make_out_of_memory_error

LENGTH_PREFIX = struct.Struct("<Q")


class Service:
    """The calls that a client may make. Method and parameter names are part of the protocol."""

    CALLS = (
        "compile",
        "run",
        "capture",
        "replay",
        "time",
        "benchmark",
        "allocate",
        "reset",
        "state",
    )

    def __init__(self) -> None:
        self._interpreter: Interpreter

    @property
    def has_state(self) -> bool:
        """Whether there are variables yet. The vm and other signatures declare them lazily."""
        return bool(self._interpreter.state)

    def compile(self, package: bytes, graph: int) -> None:
        decoded = Package.from_bytes(package)
        network = decoded.model.to_network()
        options = {"graph": network.graphs[graph], **decoded.options}
        self._interpreter = Interpreter(network, decoded.backend, **options)

    def run(self, arrays: list[np.ndarray], graph: int) -> list[np.ndarray]:
        entry_graph = self._interpreter.network.graphs[graph]
        return self._interpreter.run(_check_dtypes(entry_graph, arrays), entry_graph)

    def capture(self, arrays: list[np.ndarray], graph: int) -> list[Any]:
        entry_graph = self._interpreter.network.graphs[graph]
        outputs, tensors = self._interpreter.run_capturing(
            _check_dtypes(entry_graph, arrays), entry_graph
        )
        return [outputs, encode_tensor_keys(tensors)]

    def replay(self, given: dict[str, np.ndarray], spare: dict[str, np.ndarray]) -> Any:
        graph = self._interpreter.graph
        return encode_tensor_keys(
            self._interpreter.replay(
                decode_tensor_keys(graph, given), decode_tensor_keys(graph, spare)
            )
        )

    def time(self, arrays: list[np.ndarray]) -> list[Any]:
        timings = self._interpreter.time(_check_dtypes(self._interpreter.graph, arrays))
        return [[[op.index for op in ops], seconds] for ops, seconds in timings]

    def benchmark(self, arrays: list[np.ndarray], repeat: int, number: int) -> list[float]:
        return self._interpreter.benchmark(
            _check_dtypes(self._interpreter.graph, arrays), repeat, number
        )

    def allocate(self) -> None:
        self._interpreter.allocate()

    def reset(self) -> None:
        self._interpreter.reset()

    def state(self, changes: dict[str, np.ndarray]) -> dict[str, Any]:
        """Apply `changes` to the variables, and return the program's state after that."""
        interpreter = self._interpreter
        interpreter.state.update(changes)
        executor, arena = interpreter.executor, interpreter.executor.arena
        return {
            "variables": list(interpreter.state.items()),
            "placements": [interpreter.placements.get(op) for op in interpreter.graph.ops],
            "executor": executor.name,
            "offsets": encode_tensor_keys(executor.get_offsets()),
            "arena": {name: getattr(arena, name) for name in arena.SERIALIZED_ATTRIBUTES},
        }


def encode_tensor_keys(items: Mapping[Tensor, Any]) -> dict[str, Any]:
    return {str(tensor.index): item for tensor, item in items.items()}


def decode_tensor_keys[T](graph: Graph, items: Mapping[str, T]) -> dict[Tensor, T]:
    return {graph.tensors[int(number)]: item for number, item in items.items()}


def _check_dtypes(graph: Graph, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Return `arrays` if their dtypes match. Generated code does not check them."""
    if [array.dtype for array in arrays] != [tensor.dtype for tensor in graph.inputs]:
        raise InputError(f"The inputs must be {graph.inputs}.")
    return arrays


def handle_request(service: Service, call: str, body: bytes) -> bytes:
    try:
        result = getattr(service, call)(**deserialize(body))
        return serialize({"result": result, "has_state": service.has_state})
    except WorkbenchError as error:
        return serialize_error(error)
    except MemoryError as error:
        return serialize_error(make_out_of_memory_error(error))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        return serialize_error(InputError(f"The request could not be served: {error!r}."))


def serialize_error(error: WorkbenchError) -> bytes:
    needed = getattr(error, "needed", None)
    return serialize({"error": type(error).__name__, "message": str(error), "needed": needed})


def _read_requests(stream: BinaryIO, requests: SimpleQueue[tuple[str, bytes]]) -> None:
    """Queue each request, and exit the process at end-of-file, even during a call.

    Every operating system closes the pipe when the server exits, however it exits.
    """
    try:
        while call := stream.readline().decode().strip():
            requests.put(
                (call, stream.read(*LENGTH_PREFIX.unpack(stream.read(LENGTH_PREFIX.size))))
            )
    finally:
        os._exit(0)


def main() -> None:
    stream, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # On Windows, a pending read of standard input blocks libraries that inspect it as they load.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # keep what libraries print out of the reply stream
    requests: SimpleQueue[tuple[str, bytes]] = SimpleQueue()
    threading.Thread(target=_read_requests, args=[stream, requests], daemon=True).start()
    service = Service()
    while True:
        call, body = requests.get()
        reply = handle_request(service, call, body)
        replies.write(LENGTH_PREFIX.pack(len(reply)) + reply)
        replies.flush()


if __name__ == "__main__":
    main()
