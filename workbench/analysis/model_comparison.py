"""Several models side by side: memory, cost, accuracy, and the layers that differ."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from workbench.analysis.evaluation.metrics.formatting import format_metric_change
from workbench.analysis.fit import Fit
from workbench.analysis.layer_changes import MAX_OP_PAIRS, LayerChange, find_layer_changes
from workbench.analysis.tables import make_dataframe
from workbench.graph.tensor import format_shape
from workbench.memory.plan import Plan
from workbench.targets.target import Target
from workbench.utils.display import Displayable, format_table
from workbench.utils.formatting import format_count

if TYPE_CHECKING:
    import pandas as pd

    from workbench.analysis.evaluation.evaluation import Evaluation

_MAX_PRINTED_CHANGES = 40
# Column → its name in a sentence.
_COMPARED_COLUMNS = {
    "ram_bytes": "RAM",
    "flash_bytes (estimated)": "estimated flash",
    "macs": "MACs",
    "cycles (estimated)": "estimated latency",
    "latency (ms, estimated)": "estimated latency",
}


@dataclass(eq=False, repr=False)
class ModelComparison(Displayable):
    """The result of `wb.compare_models`. The first model is the baseline.

    Attributes:
        names: A distinct name for each model.
        target: The board, or None.
        fits: Each model's `Fit`. With no `target`, they are for a default CPU.
        plans: Each model's arena: for `target`, or else for every built-in target.
        evaluations: Each model's `Evaluation`; empty if no data was given.
    """

    names: Sequence[str]
    target: Target | None
    fits: Sequence[Fit]
    plans: Sequence[Plan]
    evaluations: Sequence["Evaluation"]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per model."""
        rows = [self._describe_model(index) for index in range(len(self.names))]
        table = make_dataframe(rows, list(rows[0]))
        counts = [name for name in rows[0] if name.startswith("cycles")]
        return table.astype(dict.fromkeys(counts, "Int64"))

    def _describe_model(self, index: int) -> dict[str, Any]:
        fit = self.fits[index]
        graph, cycles = fit.network.main, fit.cycles if fit.is_runnable else None
        row: dict[str, Any] = {
            "model": self.names[index],
            **({"fits": fit.fits} if fit.has_limits else {}),
            "input": ", ".join(f"{format_shape(t.shape)} {t.type_name}" for t in graph.inputs),
            "ops": len(graph.ops),
            "macs": fit.macs,
            "ram_bytes": fit.ram_bytes if self.target else self.plans[index].total,
            "flash_bytes (estimated)": fit.flash_bytes,
        }
        if clock_hz := fit.target.clock_hz:
            row["latency (ms, estimated)"] = 1e3 * cycles.typical / clock_hz if cycles else None
        else:
            row["cycles (estimated)"] = cycles and round(cycles.typical)
        for key in self.headlines:
            row[key] = self.evaluations[index].metrics.get(key, math.nan)
        return row

    @property
    def headlines(self) -> list[str]:
        """The key of each distinct headline metric of the evaluations."""
        return list(dict.fromkeys(e.headline for e in self.evaluations if e.headline))

    @cached_property
    def _layer_changes(self) -> list[list[LayerChange] | None]:
        """For each model after the first, its changes; None if the graphs are too large."""
        first, *others = (fit.network.main for fit in self.fits)
        return [
            find_layer_changes(first, other)
            if len(first.ops) * len(other.ops) <= MAX_OP_PAIRS
            else None
            for other in others
        ]

    @cached_property
    def changes(self) -> "pd.DataFrame":
        """One row per op that a model adds, removes or changes against the first model."""
        rows = (
            {
                "model": name,
                "change": change.kind,
                "op_before": change.before and change.before.index,
                "op_after": change.after and change.after.index,
                "type": op.type,
                "difference": change.description,
            }
            for name, changes in zip(self.names[1:], self._layer_changes, strict=True)
            for change in changes or ()
            if (op := change.after or change.before)
        )
        table = make_dataframe(
            rows, ["model", "change", "op_before", "op_after", "type", "difference"]
        )
        return table.astype({"op_before": "Int64", "op_after": "Int64"})

    @property
    def notes(self) -> list[str]:
        cpu = self.fits[0].target.cpu
        scope = f"RAM is enough for every built-in target; flash and latency are for {cpu}."
        samples = dict.fromkeys(note for fit in self.fits for note in fit.network.provenance_notes)
        is_reconstruction = any(e.truth_name == "input" for e in self.evaluations)
        truth = ["The data has no labels, so each output is compared with its input."]
        scope = f"For {self.target.name}." if self.target else scope
        return [scope, *truth * is_reconstruction, *samples]

    def summary(self) -> str:
        lines = [self._compare_with_first(index) for index in range(1, len(self.names))]
        for name, fit, plan in zip(self.names, self.fits, self.plans, strict=True):
            if fit.problems:
                lines.append(f"{name}: {fit.problems[0]}")
            elif fit.has_limits:
                lines.append(fit.verdict.replace(fit.network.name, name, 1))
            if plan.unknowns:
                lines.append(f"The RAM of {name} is only a lower bound.")
        for name, evaluation in zip(self.names, self.evaluations, strict=False):
            if evaluation.unreadable_count:
                lines.append(
                    f"{name} skipped {format_count(evaluation.unreadable_count, 'sample')}."
                )
        if self.evaluations and not self.headlines:
            lines.append("The data has no labels, so there is no accuracy.")
        return "\n".join([*lines, *self.notes])

    def _compare_with_first(self, index: int) -> str:
        parts = []
        for column, noun in _COMPARED_COLUMNS.items():
            if column not in self.table:
                continue
            values = self.table[column].iloc[[0, index]].dropna()
            if len(values) == 2 and values[0]:
                parts.append(f"{values[index] / values[0]:.2f}× the {noun}")
        for key in self.headlines:
            before, after = (self.evaluations[i].metrics.get(key) for i in (0, index))
            if before is not None and after is not None:
                parts.append(format_metric_change(key, before, after))
        changes = self._layer_changes[index - 1]
        counts = Counter(change.kind for change in changes or ())
        layers = ", ".join(f"{count:,} {kind}" for kind, count in counts.items()) or "the same"
        layers = "too many to align" if changes is None else layers
        return f"{self.names[index]} against {self.names[0]}: {', '.join(parts)}. Ops: {layers}."

    def __repr__(self) -> str:
        changes = [format_table(self.changes, _MAX_PRINTED_CHANGES)] * (len(self.changes) > 0)
        return "\n\n".join([super().__repr__(), *changes])
