"""The interface that local and remote interpreters share."""

from collections.abc import Mapping, MutableMapping
from typing import Any, Protocol

import numpy as np

from workbench.backends.base import Placement
from workbench.core.fixed_point import Rounding
from workbench.graph import Graph, Network, Op, Tensor
from workbench.runtime.arena import Arena
from workbench.runtime.executors.base import Arrays, OpTimings, Tensors


class ExecutorInfo(Protocol):
    """The attributes of an executor that describe it without running it."""

    name: str
    arena: Arena
    schedule: Any

    def get_offsets(self) -> Mapping[Tensor, int]:
        """Return the arena offset, in bytes, of each tensor that has a static allocation."""


class InterpreterProtocol(Protocol):
    """A network compiled for a backend, in this process or on a server.

    `arrays` are C-contiguous, in input order, and have the dtypes of the graph's inputs. A `graph`
    of None means the entry graph, `self.graph`.
    """

    network: Network
    backend: str
    rounding: Rounding
    graph: Graph

    @property
    def state(self) -> MutableMapping[str, np.ndarray]:
        """The variables by name."""

    @property
    def placements(self) -> Mapping[Op, Placement]:
        """The backend that runs each op compiled so far."""

    @property
    def executor(self) -> ExecutorInfo:
        """The executor of the latest run or, before any run, of the declared shapes."""

    @property
    def is_concurrent(self) -> bool:
        """Whether runs are independent of each other, so that they may execute in any order."""

    def get_library(self, arrays: Arrays | None = None) -> Any:
        """Return an emulator's code for the entry graph, at the shapes of `arrays` or its own."""

    def try_run(self, values: tuple[Any, ...], graph: Graph) -> list[np.ndarray] | None:
        """Run as `run` does if that needs no preparation, else return None and change nothing.

        `values` may be any objects. It needs none if they are arrays with the shapes of the latest
        run of `graph`, or lack only their batch axis.
        """

    def run(self, arrays: Arrays, graph: Graph | None = None) -> list[np.ndarray]:
        """Run `graph` once and return its outputs."""

    def run_capturing(
        self, arrays: Arrays, graph: Graph | None = None
    ) -> tuple[list[np.ndarray], Tensors]:
        """Run `graph` once, and return its outputs and every input and op group result."""

    def capture(self, arrays: Arrays) -> Tensors:
        """Run once and return every input and op group result."""

    def replay(
        self, tensors: Mapping[Tensor, np.ndarray], fallback_tensors: Tensors | None = None
    ) -> Tensors:
        """Run each op group in isolation and return the results. Variables are restored.

        An operand is read from `tensors`, else from an earlier result, else from
        `fallback_tensors`. Groups that the backend cannot run are skipped.
        """

    def time(self, arrays: Arrays) -> OpTimings:
        """Run once and return the seconds per op. Variables are restored."""

    def benchmark(self, arrays: Arrays, repeat: int, number: int) -> list[float]:
        """Return the seconds per run in `repeat` batches of `number` runs, after one warm-up."""

    def allocate(self) -> None:
        """Allocate the arena now instead of at the first run."""

    def reset(self) -> None:
        """Set every variable to its initial value."""

    def close(self) -> None:
        """Free the arena and the custom ops. Later runs raise InputError."""
