"""A model's inputs, outputs, op counts, MACs and memory use."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from workbench.analysis.tables import count_weight_bytes, make_dataframe
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import Network
from workbench.graph.op_lists import group_by_cause
from workbench.graph.tensor import format_shape
from workbench.lowering.network_analysis import NetworkAnalysis
from workbench.memory.plan import Plan
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option

if TYPE_CHECKING:
    import pandas as pd

    from workbench.backends.npu.precompiled.description import PrecompiledModel


@dataclass(repr=False)
class ModelSummary(Displayable):
    network: Network
    analysis: NetworkAnalysis
    plan: Plan
    origin: str  # a description of the model's source; empty for the user's own file
    label_count: int

    @property
    def macs(self) -> int:
        return self.analysis.count_macs(self.network)

    @property
    def weight_bytes(self) -> int:
        return count_weight_bytes(
            tensor for graph in self.network.graphs for tensor in graph.tensors
        )

    @property
    def op_counts(self) -> dict[str, int]:
        return dict(Counter(op.type for op in self.network.iterate_ops()).most_common())

    @cached_property
    def precompiled(self) -> "PrecompiledModel | None":
        """The description of a file that is compiled for an Ethos-U."""
        if not list_ethos_u_ops(self.network):
            return None
        from workbench.backends.npu.precompiled.description import describe_precompiled

        return describe_precompiled(self.network)

    @property
    def problems(self) -> list[str]:
        """Why the model cannot run, cause by cause."""
        problems = [*map(str, self.analysis.errors), *group_by_cause(self.analysis.unsupported_ops)]
        if problems or self.precompiled is None or self.plan.embedded_problems:
            return problems
        return self.precompiled.problems

    @property
    def notes(self) -> list[str]:
        names_by_shape: dict[str, list[str]] = {}
        for tensor in self.network.main.inputs:
            if tensor.has_unset_dynamic_dim(tensor.shape):
                names_by_shape.setdefault(format_shape(tensor.shape), []).append(tensor.name)
        return [
            f"{', '.join(names)} {'have' if names[1:] else 'has'} free dimensions, "
            f"counted as {shape}. Set them with {format_option('shapes')}."
            for shape, names in names_by_shape.items()
        ]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The inputs and outputs."""
        graph = self.network.main
        rows = (
            {
                "role": f"{role}_{position}",
                "name": tensor.name,
                "shape": format_shape(tensor.shape),
                "dtype": tensor.type_name,
                "quantization": str(tensor.quantization or ""),
            }
            for role, tensors in (("input", graph.inputs), ("output", graph.outputs))
            for position, tensor in enumerate(tensors)
        )
        return make_dataframe(rows, ["role", "name", "shape", "dtype", "quantization"])

    def summary(self) -> str:
        origin = f", {self.origin}" if self.origin else ""
        sizes = f", {self.weight_bytes:,} bytes of weights, {self.plan.size:,} bytes of activations"
        lines = [
            f"{self.network.name} ({self.network.format}{origin}): "
            f"{format_count(sum(self.op_counts.values()), 'op')}, "
            f"{format_count(self.macs, 'MAC')}{'' if self.precompiled else sizes}.",
            *([self.precompiled.summary()] if self.precompiled else []),
            *self.notes,
            *map(str, self.plan.embedded_problems),
            *(f"Cannot run {problem}" for problem in self.problems[:10]),
        ]
        return "\n".join(lines)
