"""The executor interface."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from workbench.backends.base import Backend, Placement
from workbench.core.fixed_point import Rounding
from workbench.formats.tflite.ethos_u import is_ethos_u_op
from workbench.graph import Network, Op, Tensor
from workbench.lowering.format import OpGroup
from workbench.lowering.network_analysis import get_anchor_op
from workbench.runtime.arena import Arena
from workbench.runtime.custom import CustomInstances
from workbench.runtime.state import VariableStore

Arrays = Sequence[np.ndarray]
Tensors = dict[Tensor, np.ndarray]
# Entered around each op group. The executor stores the group's results in the dict that it yields.
GroupObserver = Callable[[OpGroup], AbstractContextManager[Tensors]]
# Pairs of fused ops and their measured time in seconds.
OpTimings = list[tuple[tuple[Op, ...], float]]


def get_fused_ops(groups: Sequence[OpGroup]) -> tuple[Op, ...]:
    """Return the ops of fused `groups`, starting with the anchor op, which is charged the time."""
    ops = [get_anchor_op(*groups[0]), *(op for group in groups for op in group.members)]
    return tuple(dict.fromkeys(ops))


@dataclass
class ExecutionContext:
    """The state that all executors of one program share."""

    network: Network
    backend: Backend
    backend_options: Mapping[str, Any]
    arena_size: int | None
    custom: CustomInstances
    store: VariableStore
    rounding: Rounding
    is_stepwise: bool = False  # see `Interpreter`
    placements: dict[Op, Placement] = field(default_factory=dict)

    def record_placement(self, members: Sequence[Op], placement: Placement) -> None:
        if is_ethos_u_op(members[0]) and not self.backend.is_simulator:
            placement = Placement("npu")
        self.placements.update(dict.fromkeys(members, placement))


class Executor(ABC):
    """Runs one graph of a network."""

    name: str
    arena: Arena
    schedule: Any = None
    library: Any = None
    # True if runs must not overlap.
    is_serial = False

    @abstractmethod
    def run(self, arrays: Arrays) -> list[np.ndarray]: ...

    def try_run(self, values: tuple[Any, ...]) -> list[np.ndarray] | None:
        """As `InterpreterProtocol.try_run`."""
        return None

    @abstractmethod
    def run_observed(self, arrays: Arrays, observer: GroupObserver) -> list[np.ndarray]:
        """Run one op group at a time, each inside `observer`."""

    def time(self, arrays: Arrays) -> OpTimings:
        timings = []

        @contextmanager
        def time_group(group: OpGroup) -> Iterator[Tensors]:
            start = perf_counter()
            yield {}
            seconds = perf_counter() - start
            timings.append((get_fused_ops([group]), seconds))

        self.run_observed(arrays, time_group)
        return timings

    def get_offsets(self) -> Mapping[Tensor, int]:
        """Return the arena offset, in bytes, of each tensor that has a static allocation."""
        return {}

    def allocate(self) -> None:  # noqa: B027
        """Allocate the arena, if its size is known before a run."""

    def release(self) -> None:  # noqa: B027
        """Free the arena until the next run."""
