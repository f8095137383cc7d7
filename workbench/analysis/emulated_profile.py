"""Per-op instructions from an emulator, and the cycles that are modelled from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from workbench.analysis.profile import Profile, TimedSpan
from workbench.analysis.tables import get_op_columns, make_dataframe
from workbench.backends.cortex_m.backend import NAME
from workbench.backends.cortex_m.emulation.cycles import Cost, describe_cycle_model
from workbench.backends.cortex_m.model_library import ModelLibrary
from workbench.backends.cortex_m.runner import CortexMRunner
from workbench.data.inputs import Inputs
from workbench.graph import Graph, Op
from workbench.lowering.format import OpGroup
from workbench.runtime.executors.base import get_fused_ops
from workbench.targets.target import CPUS
from workbench.utils.formatting import format_si_count

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False, kw_only=True)
class EmulatedProfile(Profile):
    """The profile of a cortex-m program. `seconds` is NaN, and the views are in modelled cycles.

    Attributes:
        cpu: The name of the emulated core.
        costs: The instructions and the cycles of each op. Fused ops show theirs once.
    """

    is_host_time: ClassVar[bool] = False
    quantity: ClassVar[str] = "modelled cycles"

    cpu: str
    costs: Sequence[Cost]

    @property
    def instruction_count(self) -> int:
        """The emulated instructions of one inference."""
        return sum(cost.instructions for cost in self.costs)

    @property
    def cycles(self) -> int:
        """The modelled cycles of one inference."""
        return sum(cost.cycles for cost in self.costs)

    @property
    def label(self) -> str:
        return f"an emulated {self.cpu}"

    @property
    def title(self) -> str:
        return f"Modelled cycles: {self.label}"

    @property
    def durations(self) -> list[float]:
        return [cost.cycles for cost in self.costs]

    def format_duration(self, duration: float) -> str:
        return f"{format_si_count(duration)} cycles"

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per op. Fused ops show their cost once, at the op named in `fused_into`."""
        anchor_indices, total = self.anchor_indices, self.cycles or 1
        rows = (
            {
                **get_op_columns(op),
                "backend": self.backend,
                "instructions (emulated)": cost.instructions,
                "cycles (modelled)": cost.cycles,
                "share": cost.cycles / total,
                "macs": self.macs.get(op, 0),
                "fused_into": anchor_indices.get(op),
            }
            for op, cost in zip(self.graph.ops, self.costs, strict=True)
        )
        columns = ["op", "type", "name", "backend", "instructions (emulated)", "cycles (modelled)"]
        table = make_dataframe(rows, [*columns, "share", "macs", "fused_into"])
        return table.astype({"fused_into": "Int64"})

    def describe_measurement(self) -> str:
        return f"(modelled), from {self.instruction_count:,} instructions on {self.label}"

    def _describe_cycles(self) -> list[str]:
        return [describe_cycle_model(CPUS[self.cpu])]


def profile_library(
    library: ModelLibrary,
    inputs: Inputs,
    graph: Graph,
    model_format: str,
    macs: Mapping[Op, int],
) -> EmulatedProfile:
    """Run `library`, which computes `graph`, once on an emulator."""
    group_costs = CortexMRunner(library).measure_groups(inputs.arrays)
    spans, costs = [], {}
    for groups in library.list_fused_groups():
        ops = get_fused_ops([OpGroup(group.op, group.members) for group in groups])
        spans.append(TimedSpan(ops, math.nan))
        costs[ops[0]] = group_costs.get(groups[0], Cost())
    return EmulatedProfile(
        *(graph, model_format, NAME, spans, 1, {}, macs),
        notes=list(inputs.notes),
        cpu=library.cpu.name,
        costs=[costs.get(op, Cost()) for op in graph.ops],
    )
