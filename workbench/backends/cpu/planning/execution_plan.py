"""The result of planning: the kernel calls and host callbacks of a graph, in execution order."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.backends.cpu.codegen.kernel import FusedKernel
from workbench.backends.cpu.strided_view import StridedView
from workbench.core.graph import Group, Value

# Not shown to the user: the run is repeated without `expects_finite`.
NON_FINITE_MESSAGE = "a result is not finite."

# The failing group and the error message, by the status that a kernel returns.
ErrorTable = dict[int, tuple[Group, str]]


class KernelCall(NamedTuple):
    kernel: FusedKernel
    operands: list[StridedView]
    groups: tuple[Group, ...]  # all that it does work for; its time is attributed to the first
    errors: ErrorTable
    cycles: float  # an estimate
    items: range  # the work items that it runs


class HostCallback(NamedTuple):
    """A return to Python, which reads `inputs`.

    If `is_fallback`, Python runs `group` on the reference backend and writes `outputs`. Otherwise
    `inputs` are the outputs of `group`, for a stepwise run to capture.
    """

    group: Group
    is_fallback: bool
    inputs: dict[Value, StridedView]
    outputs: dict[Value, StridedView]


PlanEntry = KernelCall | HostCallback


def list_views(entry: PlanEntry) -> list[StridedView]:
    if isinstance(entry, KernelCall):
        return entry.operands
    return [*entry.inputs.values(), *entry.outputs.values()]


@dataclass
class ExecutionPlan:
    entries: list[PlanEntry]
    inputs: list[StridedView]
    outputs: list[StridedView]
    offsets: dict[Value, int]  # in bytes, of the core values that are dense in the arena
    activation_bytes: int
