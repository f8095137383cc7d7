"""The library of a whole model, as a result: its sizes, and where each op's output is."""

from functools import cached_property
from typing import TYPE_CHECKING

from workbench.backends.cortex_m.library import Library
from workbench.backends.cortex_m.plan import Plan, WrittenRange
from workbench.core.graph import CoreGraph, Group, Value
from workbench.targets.target import Cpu
from workbench.utils.display import Displayable

if TYPE_CHECKING:
    import pandas as pd


class ModelLibrary(Library, Displayable):
    """The library of a whole model, as `Program.library` gives it.

    Attributes:
        graph: The core graph that it computes.
        aliases: For each reshaped value, the value that holds its bytes.
    """

    def __init__(self, plan: Plan, cpu: Cpu, graph: CoreGraph, aliases: dict[Value, Value]) -> None:
        super().__init__(plan, cpu)
        self.graph, self.aliases = graph, aliases

    def list_fused_groups(self) -> list[list[Group]]:
        """Return each group that is not fused into another, followed by those fused into it."""
        with_code = {step.group for step in self.plan.steps}
        readers: dict[Value, Group] = {}
        fused: dict[Group, list[Group]] = {}
        for group in reversed(self.graph.groups):
            is_stored = group in with_code or all(v in self.aliases for v in group.outputs)
            anchors = (readers[value] for value in group.outputs if value in readers)
            anchor = group if is_stored else next(anchors, group)
            fused.setdefault(anchor, []).append(group)
            readers.update(dict.fromkeys(group.inputs, anchor))
        return list(fused.values())[::-1]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row for each result that is stored. In a rolling buffer, `bytes` < `whole_bytes`."""
        import pandas as pd

        stripes: dict[tuple[Group, Value], list[WrittenRange]] = {}
        for group, _, written in self.plan.steps:
            if group and written:
                stripes.setdefault((group, written.value), []).append(written)
        rows = []
        for (group, value), ranges in stripes.items():
            start = min(written.arena_offset for written in ranges)
            stop = max(written.arena_offset + written.byte_count for written in ranges)
            op = group.op
            rows.append((op.index, op.type, len(ranges), start, stop - start, value.nbytes))
        columns = ["op", "type", "stripes", "offset", "bytes", "whole_bytes"]
        return pd.DataFrame(rows, columns=columns).sort_values("op", ignore_index=True)

    def summary(self) -> str:
        return (
            f"Code for {self.cpu.name}: an arena of {self.arena_bytes:,} bytes, "
            f"{self.stack_bytes:,} of stack, and {self.flash_bytes:,} of flash "
            f"({self.code_bytes:,} of code and {self.constant_bytes:,} of constants)."
        )
