"""The interface that a backend implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from workbench.core.graph import CoreGraph, Group, Value

ARENA_ALIGNMENT = 64

# See `Runner.make_direct_call`.
type DirectCall = Callable[[tuple[Any, ...]], list[np.ndarray] | None]


class Placement(NamedTuple):
    """The backend that runs a group and, if that is a fallback, the reason."""

    backend: str
    reason: str = ""


class Timings(NamedTuple):
    """Measured seconds for each group, or once for several that run fused.

    In columns, as an object for each group would add several percent to a short run.
    """

    groups: list[tuple[Group, ...]]
    seconds: list[float]


class Runner(ABC):
    """Compiled code bound to one arena. One thread uses it at a time.

    Inputs are C-contiguous, have exactly the graph's shapes and dtypes, and must not be written.
    Outputs are new arrays, which the runner must not change later.
    """

    def __init__(self, graph: CoreGraph) -> None:
        self.graph = graph

    @abstractmethod
    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run the whole graph.

        Args:
            inputs: One array for each of `graph.inputs`.

        Returns:
            One array for each of `graph.outputs`.

        Raises:
            UnpredictableError: An op's result is undefined for these values.
        """

    @abstractmethod
    def steps(self, inputs: Sequence[np.ndarray]) -> Iterator[Mapping[Value, np.ndarray]]:
        """Run the groups one at a time, for captures, diffs and profiles.

        Args:
            inputs: One array for each of `graph.inputs`.

        Yields:
            For each group in order, a copy of each of `group.outputs`.

        Raises:
            UnpredictableError: An op's result is undefined for these values.
        """

    def make_direct_call(self, variables: Sequence[np.ndarray]) -> DirectCall | None:
        """Return a function that replaces the checks and copies around `run`. It is optional.

        Args:
            variables: The storage of each of `graph.state`, whose values are the last of
                `graph.inputs`, and whose next values are the last of `graph.outputs`.

        Returns:
            None, or a function of a tuple of unchecked objects, one for each other input. If they
            are arrays as `run` takes them, or lack a first axis of size 1, it may run the graph,
            update `variables`, and return the other outputs. Otherwise, and after any failure that
            `run` should report, it returns None and leaves `variables` unchanged.
        """
        return None

    def time(self, inputs: Sequence[np.ndarray]) -> Timings:
        """Run once and time each group. Override this to measure without `steps`.

        Args:
            inputs: One array for each of `graph.inputs`.

        Returns:
            The seconds of each group, or of each set of fused groups.
        """
        steps = self.steps(inputs)
        seconds = []
        for _ in self.graph.groups:
            start = perf_counter()
            next(steps)
            seconds.append(perf_counter() - start)
        return Timings([(group,) for group in self.graph.groups], seconds)


@dataclass
class Executable:
    """A compiled core graph. Threads may share it, each through its own runner.

    Attributes:
        placements: One for each group.
        bind: Creates a runner on aligned, uninitialized uint8 memory of
            `activation_bytes + scratch_bytes`.
        activation_bytes: The memory for values that pass between groups.
        scratch_bytes: The working memory of kernels.
        offsets: The offset of each value in that memory, if the backend reports them.
        schedule: A simulator's SRAM and cycles, as a `backends.npu.schedule.Schedule`, or None.
        library: An emulator's code, as a `backends.cortex_m.model_library.ModelLibrary`, or None.
    """

    placements: Sequence[Placement]
    bind: Callable[[np.ndarray], Runner]
    activation_bytes: int = 0
    scratch_bytes: int = 0
    offsets: Mapping[Value, int] | None = None
    schedule: Any = None
    library: Any = None


@dataclass(frozen=True)
class NoOptions:
    """The options of a backend that has none."""


class Backend(ABC):
    """Compiles core graphs. Register an instance in `workbench.backends.BACKENDS`.

    Attributes:
        options_type: A dataclass with one field for each keyword option of `compile`.
        uses_integer_kernels: False if quantized ops run as dequantize, float op, quantize.
        supports_single_rounding: True if it takes `rounding="single"`, which lowering applies.
        is_simulator: True if it simulates an accelerator. Its run time then says nothing about a
            device, its executable may have a `schedule`, and a diff does not count its fallbacks.
        is_emulator: True if it emulates firmware. Its run time then says nothing about a device,
            it needs the graph executor, and its executable has a `library`.
        manages_memory: True if it allocates its own memory and ignores the host arena.
        compiles_in_background: True if the function from `create_op_compiler` returns before the
            code is ready, so that the vm gains from compiling later ops early.
        native_format: A format whose files it runs itself, without lowering, or None.
    """

    options_type: ClassVar[type] = NoOptions
    uses_integer_kernels: ClassVar[bool] = True
    supports_single_rounding: ClassVar[bool] = False
    is_simulator: ClassVar[bool] = False
    is_emulator: ClassVar[bool] = False
    manages_memory: ClassVar[bool] = False
    compiles_in_background: ClassVar[bool] = False
    native_format: ClassVar[str | None] = None

    @property
    def option_names(self) -> tuple[str, ...]:
        return tuple(field.name for field in fields(self.options_type))

    @abstractmethod
    def compile(self, graph: CoreGraph, **options: Any) -> Executable:
        """Compile every group of `graph`, or hand it to another backend.

        Args:
            graph: The core graph, with static shapes.
            **options: The fields of `options_type` that the user set.

        Returns:
            The compiled graph, with one `Placement` for each group.

        Raises:
            InputError: An option has an invalid value.
            UnsupportedError: A group can neither be compiled nor handed on.
        """

    def compile_stepwise(self, graph: CoreGraph, **options: Any) -> Executable:
        """Compile `graph` for a caller that needs only `Runner.steps`, as a diff does.

        Override this to skip work that only a whole run needs. The arguments are `compile`'s.
        """
        return self.compile(graph, **options)

    def create_op_compiler(self, **options: Any) -> Callable[[CoreGraph], Executable]:
        """Return the function with which one vm compiles the graph of each op.

        Override this to share code among ops. The options are `compile`'s.
        """
        return partial(self.compile, **options)
