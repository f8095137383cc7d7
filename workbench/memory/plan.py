"""The public memory plan: a network's tensor allocation and arena size, judged against a budget."""

import math
from functools import cached_property
from numbers import Integral, Real
from typing import TYPE_CHECKING

from workbench.errors import InputError
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import Network
from workbench.memory import plan_formatting
from workbench.memory.arena_accounting import ArenaAccounting, CustomRequests
from workbench.memory.network_allocation import NetworkAllocation
from workbench.memory.op_ordering import reorder_ops
from workbench.memory.plan_problems import (
    find_plan_problems,
    list_plan_faults,
    list_unknowns,
    needs_reference_kernels,
)
from workbench.memory.tflm.scratch_index import find_scratch_index_problems
from workbench.memory.verifier import Overlap
from workbench.targets.problems import Problem, find_problems, group_problems
from workbench.targets.target import CPUS, Target
from workbench.utils.display import Displayable
from workbench.utils.gc_utils import disable_gc

if TYPE_CHECKING:
    import pandas as pd

_DEFAULT_EFFORT = 0.1
# No emulator runs these, so that their arenas are inferred from a CPU with the same kernels.
_UNMEASURED_CPUS = ("cortex-m85",)


def plan_memory(
    network: Network,
    budget: int | None = None,
    *,
    target: Target | None = None,
    custom_requests: CustomRequests | None = None,
    reorder: bool = False,
    effort: float = _DEFAULT_EFFORT,
) -> Plan:
    """Allocate the tensors of `network`, and compute the arena that it needs.

    Args:
        network: The model graph.
        budget: The arena size in bytes that `Plan.fits` is judged against. The default is
            `target.ram`.
        target: The device. With None, the total is enough for every built-in target.
        custom_requests: For each custom op, the sizes of its scratch and persistent buffers.
        reorder: Plan for the best order of ops that is found, instead of the file's.
        effort: Scales the length of the search for a smaller allocation. 0 disables it.

    Returns:
        The plan. Its `network` is a reordered copy if `reorder` found a better order.

    Raises:
        InputError: `budget` is not a positive integer, or `effort` is negative or not finite.
    """
    if budget is not None and (not isinstance(budget, Integral) or int(budget) < 1):
        raise InputError(f"A budget is a positive number of bytes, not {budget!r}.")
    if not (isinstance(effort, Real) and 0 <= float(effort) < math.inf):
        raise InputError(f"effort must be a finite number >= 0, such as 1, not {effort!r}.")
    reordered = reorder_ops(network) if reorder else network
    if custom_requests and reordered is not network:
        # Reordering preserves the relative order of custom ops.
        custom_ops = ([op for op in n.iterate_ops() if op.is_custom] for n in (network, reordered))
        custom_requests = {
            new: custom_requests[old]
            for old, new in zip(*custom_ops, strict=True)
            if old in custom_requests
        }
    accounting = ArenaAccounting(reordered, custom_requests or {}, effort)
    limits = filter(None, (budget, target.ram if target else None))
    return Plan(reordered, accounting, target, min(limits, default=None))


class Plan(Displayable):
    """The offset of each buffer, and the arena that the file needs in tflite-micro.

    The offsets are those of the file's offline plan if it has one, else Workbench's own. The
    buffers are those of the target's kernels or, with no target, of the reference kernels.
    Everything is computed on first use.

    Attributes:
        network: The network that was planned.
        target: The device, or None for every built-in target.
        budget: The bytes that `fits` is judged against, or None.
    """

    def __init__(
        self,
        network: Network,
        accounting: ArenaAccounting,
        target: Target | None,
        budget: int | None,
    ) -> None:
        self.network, self.target, self.budget = network, target, budget
        self._accounting = accounting

    @cached_property
    @disable_gc()
    def _allocation(self) -> NetworkAllocation:
        default = "cortex-m55" if list_ethos_u_ops(self.network) else "host"
        return self._accounting.get_allocation(CPUS[self.target.cpu if self.target else default])

    @property
    def size(self) -> int:
        """The bytes that the activations and scratch buffers span."""
        return self._allocation.size

    @property
    def runtime_size(self) -> int:
        """The bytes that the same buffers span as tflite-micro allocates them."""
        head = self._allocation.tflm_head
        return head.activations + head.scratch if head else self.size

    @property
    def is_embedded(self) -> bool:
        """Whether the offsets come from the file's offline plan."""
        return self._allocation.is_offline

    @property
    def overlaps(self) -> list[Overlap]:
        """The pairs of live buffers that share bytes in the offline plan."""
        return self._allocation.overlaps

    @property
    def faults(self) -> list[str]:
        """Why the offline plan is unsafe; empty if it is safe or absent."""
        return list_plan_faults(self._allocation)

    @property
    def lower_bound(self) -> int:
        """The maximum number of bytes that are live at once."""
        return self._allocation.lower_bound

    @property
    def live_bytes(self) -> list[int]:
        """For each op of the main graph, the maximum number of live bytes while it runs."""
        return self._allocation.live_bytes_per_op

    @property
    def peak_op(self) -> int | None:
        """The index of the first op with the maximum of `live_bytes`; None without ops."""
        return self._allocation.peak_op_index

    @cached_property
    def reordered_bound(self) -> int:
        """The lower bound in the best order of ops that is found."""
        reordered = self.network if self.is_embedded else reorder_ops(self.network)
        if reordered is self.network:
            return self.lower_bound
        plan = plan_memory(reordered, target=self.target, effort=0)
        return min(self.lower_bound, plan.lower_bound)

    @property
    def kernels(self) -> str:
        """The kernel library that the offsets are safe for: "any" or "reference"."""
        return "reference" if needs_reference_kernels(self._allocation) else "any"

    @cached_property
    def cpus(self) -> tuple[str, ...]:
        """The names of the CPUs that `total` and `fits` hold for."""
        if self.target:
            return (self.target.cpu,)
        if list_ethos_u_ops(self.network):
            return tuple(name for name, cpu in CPUS.items() if cpu.uses_cmsis_nn)
        return ("host",) if self.kernels == "reference" else tuple(CPUS)

    @cached_property
    @disable_gc()
    def items_by_cpu(self) -> dict[str, dict[str, int]]:
        """For each of `cpus`, the bytes of its arena by category."""
        return {name: self._accounting.get_breakdown(CPUS[name]) for name in self.cpus}

    @cached_property
    def totals(self) -> dict[str, int]:
        """For each of `cpus`, the arena size in bytes; a lower bound unless `is_exact`."""
        return {name: sum(items.values()) for name, items in self.items_by_cpu.items()}

    @property
    def cpu(self) -> str:
        """The name of the first CPU that needs `total`."""
        return max(self.totals, key=self.totals.__getitem__)

    @property
    def total(self) -> int:
        """The largest of `totals`."""
        return self.totals[self.cpu]

    @property
    def items(self) -> dict[str, int]:
        """The bytes of `total`, by category."""
        return self.items_by_cpu[self.cpu]

    @cached_property
    def estimated_cpus(self) -> tuple[str, ...]:
        """Those of `cpus` whose total no firmware run backs."""
        unmeasured = _UNMEASURED_CPUS if self._allocation.runs_on_tflm else ()
        return tuple(name for name in self.cpus if name in unmeasured)

    @property
    def is_estimate(self) -> bool:
        """Whether no firmware run backs `total`."""
        return self.cpu in self.estimated_cpus

    @property
    def embedded_problems(self) -> list[Problem]:
        """Those of `problems` that the file's offline plan causes."""
        return find_plan_problems(self._allocation, self.target)

    @cached_property
    @disable_gc()
    def problems(self) -> list[Problem]:
        """Why tflite-micro would refuse the file, abort on it, or compute wrong values."""
        target = self.target or (Target("host") if self.cpus == ("host",) else None)
        return [
            *self.embedded_problems,
            *find_problems(self.network, target),
            *find_scratch_index_problems(self.network, self.cpus),
        ]

    @cached_property
    def unknowns(self) -> list[str]:
        """Why `total` is only a lower bound; empty if it is exact."""
        return list_unknowns(self._allocation, self.problems)

    @property
    def is_exact(self) -> bool:
        return not self.unknowns

    @property
    def fits(self) -> bool | None:
        """Whether the model works within `budget`. None without a budget, or if that is unknown."""
        if self.budget is None:
            return None
        if self.total > self.budget or any(problem.is_blocking for problem in self.problems):
            return False
        return True if self.is_exact else None

    @property
    def kernel_advice(self) -> str:
        """A warning if the offsets require the reference kernels, else ""."""
        return plan_formatting.REFERENCE_KERNELS_ADVICE if self.kernels == "reference" else ""

    @property
    def total_text(self) -> str:
        """`total` as text, such as "at least 1,024 bytes"."""
        qualifier = "at least " if self.unknowns else "an estimated " if self.is_estimate else ""
        return f"{qualifier}{self.total:,} bytes"

    @property
    def verdict(self) -> str:
        """Sentences that name the worst problems, and compare `total` with `budget`."""
        need = f"Needs {self.total_text}"
        if self._allocation.runs_on_tflm:
            need += f" in tflite-micro {plan_formatting.describe_scope(self.target, self.cpus)}"
        if problems := [problem for problem in self.problems if problem.is_blocking]:
            overrun = plan_formatting.describe_overrun(self.total, self.budget)
            sentences = [*plan_formatting.describe_problems(problems), f"{need}{overrun}."]
        else:
            fit = plan_formatting.describe_fit(need, self.totals, self.unknowns, self.budget)
            caveats = group_problems(problem for problem in self.problems if problem.is_caveat)
            sentences = [fit, *map(str, caveats[:1])]
        return " ".join([*sentences, *self.network.provenance_notes])

    @property
    def assumptions(self) -> str:
        """The runtime and the kernels that `total` is valid for."""
        return plan_formatting.describe_assumptions(self._allocation, self.target, self.cpus)

    @cached_property
    def breakdown(self) -> "pd.DataFrame":
        """`totals` by category. CPUs with the same result share a column."""
        return plan_formatting.make_breakdown_table(self.items_by_cpu, self.estimated_cpus)

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per buffer. Ops are those of the main graph; a scratch buffer has tensor -1."""
        return plan_formatting.make_buffer_table(self._allocation)

    def summary(self) -> str:
        details = plan_formatting.describe_allocation(self._allocation, self.reordered_bound)
        lines = [self.verdict, *details, self.kernel_advice, self.assumptions]
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        return f"{self.summary()}\n{self.breakdown.to_string(index=False)}"
