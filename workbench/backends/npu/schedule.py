"""A compiled schedule's SRAM and cycles, reported by the model's ops and tensors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

from workbench.backends.base import Placement
from workbench.backends.cascades import graph as step_graph
from workbench.backends.npu.codegen import count_sram_bytes, generate_code
from workbench.backends.npu.commands import CommandStream
from workbench.backends.npu.options import SramBudget
from workbench.backends.npu.scheduler import BaseScheduler, list_cascades
from workbench.backends.npu.scheduler_graph import FeatureMap, get_anchor_op
from workbench.backends.npu.sram_allocator import SramAllocation
from workbench.backends.npu.stream.cost import CycleCost
from workbench.backends.npu.stream.operation import Region
from workbench.backends.npu.tradeoff import Tradeoff, TradeoffPoint
from workbench.core.graph import Group
from workbench.graph import Network
from workbench.targets.latency import OMITTED_NPU_TIME
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count, format_seconds

if TYPE_CHECKING:
    import pandas as pd

_OP_COLUMNS = {
    **{"op": "int64", "type": "str", "name": "str", "runs_on": "str", "reason": "str"},
    **{"remedy": "str", "cascade": "Int64", "cycles": "Int64", "bound": "str", "macs": "int64"},
    **{"mac_use": "float64", "sram_traffic": "Int64", "flash_traffic": "Int64", "sram": "Int64"},
}
_BUFFER_COLUMNS = {
    **{"tensor": "Int64", "name": "str", "kind": "str", "first_op": "int64", "last_op": "int64"},
    **{"offset": "int64", "bytes": "int64", "cascade": "Int64", "layout": "str", "rows": "Int64"},
    **{"whole_bytes": "int64", "reuses": "str"},
}


class Schedule(Displayable):
    """The result of compiling for the NPU, as `program.schedule`.

    Attributes:
        sram: Bytes of SRAM, exactly. With `memory_mode="sram-only"` they include the constants.
        arena_bytes: The tensors and buffers in the arena. In "shared-sram" this is `sram`.
        cycles: Estimated NPU cycles, without those of CPU fallbacks.
        seconds: `cycles` at the system's clock.
        flash: Bytes of the command streams and their constants. Exact.
        memory_mode: The name of the memory mode.
        cascades: The cascades, which reproduce this schedule when passed as `cascades=`.
        commands: The command stream.
        code: The streams, constants and addresses that the simulator and a device run.
        budget: The `sram` option that it was compiled with.
        network: The network that it was compiled from, if a `Program` has supplied it.
    """

    notes: Sequence[str] = ()
    network: Network | None = None

    def __init__(
        self,
        scheduler: BaseScheduler,
        allocation: SramAllocation,
        placements: Mapping[Group, Placement],
        budget: SramBudget,
    ) -> None:
        self._scheduler, self._allocation, self._placements = scheduler, allocation, placements
        self.code, self.budget = generate_code(allocation), budget
        self._graph = self.code.graph
        self.accelerator, memory_mode, self.system = self.code.machine
        self.memory_mode = memory_mode.name
        self.sram = count_sram_bytes(allocation)
        self.arena_bytes = self.code.region_sizes[Region.SCRATCH]
        self.cycles = self.code.cycles
        self.seconds = self.cycles / self.system.clock
        self.cascades = list_cascades(allocation)
        self.commands = CommandStream(self.code)
        self.flash = self.code.flash
        self._segments = {
            s: seg for seg in allocation.segments for s in range(seg.first, seg.last + 1)
        }
        cascaded = (segment for segment in allocation.segments if segment.axis)
        self._cascade_indices = {segment: index for index, segment in enumerate(cascaded)}

    def describe_cycles(self) -> str:
        """Return the estimate of the NPU's cycles, and what it leaves out."""
        fallbacks = format_count(len(self.fallbacks), "op")
        on_cpu = f"the {fallbacks} on the CPU, " if len(self.fallbacks) else ""
        text = f"An estimated {self.cycles:,} cycles on the NPU."
        return f"{text} That leaves out {on_cpu}{OMITTED_NPU_TIME}."

    def summary(self) -> str:
        single_count = sum(len(cascade.ops) == 1 for cascade in self.cascades)
        counts = format_count(len(self.cascades) - single_count, "cascade")
        counts += f" and {format_count(single_count, 'op')} striped alone" * bool(single_count)
        text = (
            f"{self.accelerator.name}: {self.sram:,} bytes of SRAM, "
            f"{counts}, an estimated {self.cycles:,} cycles "
            f"({format_seconds(self.seconds)} at {self.system.clock / 1e6:g} MHz)."
        )
        memory_mode = self.code.machine.memory_mode
        if memory_mode.has_separate_fast_scratch:
            text += (
                f" The firmware's arena takes {self.arena_bytes + self.sram:,} bytes of DRAM: "
                f"{self.arena_bytes:,} for tensors, and a stand-in for the SRAM. The runtime's "
                "own share is extra."
            )
        elif memory_mode.constants == "sram":
            text += f" Constants take {self.sram - self.arena_bytes:,} of those bytes."
        if fallback_count := len(self.fallbacks):
            text += (
                f" With {format_count(fallback_count, 'op')} on the CPU: the "
                f"{'arena' if memory_mode.has_separate_fast_scratch else 'SRAM'} includes their "
                "tensors, but not their kernels' scratch buffers; their cycles are not counted."
            )
        return " ".join([text, *self.notes])

    @property
    def table(self) -> "pd.DataFrame":
        """One row for each op. An op that is fused into another has no cycles of its own."""
        return self._table.copy()

    @property
    def fallbacks(self) -> "pd.DataFrame":
        """One row for each op that does not run on the NPU, with the reason and the remedy."""
        fallback_rows = self._table[self._table.reason != ""]
        return fallback_rows[["op", "type", "runs_on", "reason", "remedy"]].reset_index(drop=True)

    @property
    def buffers(self) -> "pd.DataFrame":
        """One row for each buffer in SRAM, with its offset, size and live range in ops."""
        rows = [
            self._make_buffer_row(feature_map)
            for feature_map, buffer in self.code.buffers.items()
            if buffer.region == self._allocation.estimator.sram_region
        ]
        local_buffers = (config.local_buffers.items() for config in self._allocation.configs)
        for step, size in chain.from_iterable(local_buffers):
            if not isinstance(step, int):
                continue
            layer = self._graph.get_layer(step)
            rows.append(
                {
                    "name": f"weights of op {layer.groups[0].op.index}",
                    "kind": "weights",
                    **self._get_op_range(step, step),
                    "offset": self._allocation.offsets[step],
                    "bytes": size,
                    "cascade": self._cascade_indices.get(self._segments[step]),
                    "layout": "packed",
                    "whole_bytes": size,
                    "reuses": "",
                }
            )
        return _make_data_frame(sorted(rows, key=lambda row: row["first_op"]), _BUFFER_COLUMNS)

    def tradeoff(self) -> Tradeoff:
        """Return the Pareto frontier of estimated cycles against SRAM."""
        return self._tradeoff

    @cached_property
    def _tradeoff(self) -> Tradeoff:
        points = (
            TradeoffPoint(
                count_sram_bytes(item), generate_code(item).cycles, len(list_cascades(item))
            )
            for item in self._scheduler.iterate_frontier()
        )
        return Tradeoff(points, (self.sram, self.cycles))

    @cached_property
    def _table(self) -> "pd.DataFrame":
        costs: dict[Group, CycleCost] = defaultdict(CycleCost)
        for stream in self.code.streams:
            for command, cost in zip(stream.commands, stream.costs, strict=True):
                costs[command.group] = costs[command.group].add(cost)
        cascades, sram_in_use = {}, dict[Group, int]()
        for step, segment in self._segments.items():
            for group in self._graph.steps[step].groups:
                cascades[group] = self._cascade_indices.get(segment)
                sram_in_use[group] = max(
                    sram_in_use.get(group, 0), min(segment.footprint, self.sram)
                )
        rows = []
        for group, placement in self._placements.items():
            error = self._graph.unsupported_groups.get(group)
            reason, remedy = error.args if error else ("", "")
            anchor_op = get_anchor_op(group)
            for op in group.members:
                macs = group.macs if op is anchor_op else 0
                row = {"op": op.index, "type": op.type, "name": op.name, "macs": macs, "bound": ""}
                row |= {"runs_on": placement.backend if group.nodes or reason else "folded"}
                row |= {"reason": reason, "remedy": remedy, "cascade": cascades.get(group)}
                if not reason:
                    row |= self._get_cost_columns(
                        costs[group] if op is anchor_op else CycleCost(), macs
                    )
                rows.append(row | {"sram": sram_in_use.get(group)})
        return _make_data_frame(sorted(rows, key=lambda row: row["op"]), _OP_COLUMNS)

    def _get_cost_columns(self, cost: CycleCost, macs: int) -> dict[str, Any]:
        return {
            "cycles": int(cost.cycles),
            "bound": cost.bound,
            "mac_use": macs / (cost.cycles * self.accelerator.macs) if cost.cycles else 0.0,
            "sram_traffic": round(cost.sram * self.system.sram_bytes_per_cycle),
            "flash_traffic": round(cost.flash * self.system.flash_bytes_per_cycle),
        }

    def _make_buffer_row(self, feature_map: FeatureMap) -> dict[str, Any]:
        buffer, tensor = (
            self.code.buffers[feature_map],
            self.commands.tensors.get(feature_map.value),
        )
        kind = "rolling" if buffer.axis else "activation"
        if feature_map.first_step < 0 or feature_map.last_step == len(self._graph.steps):
            kind = "input" if feature_map.first_step < 0 else "output"
        return {
            "tensor": tensor and tensor.index,
            "name": self._get_name(feature_map),
            "kind": kind,
            **self._get_op_range(feature_map.first_step, feature_map.last_step),
            "offset": buffer.address,
            "bytes": feature_map.get_allocated_bytes(buffer.axis, buffer.rows),
            "cascade": self._cascade_indices[self._segments[feature_map.first_step]]
            if buffer.axis
            else None,
            "layout": "NHCWB16" if feature_map.uses_bricks else "NHWC",
            "rows": buffer.rows or None,
            "whole_bytes": feature_map.get_allocated_bytes(),
            "reuses": self._get_name(self._in_place_sources[feature_map])
            if feature_map in self._in_place_sources
            else "",
        }

    def _get_name(self, feature_map: step_graph.FeatureMap) -> str:
        if tensor := self.commands.tensors.get(feature_map.value):
            return tensor.name
        if feature_map.first_step < 0:
            return self.commands.get_name(self._graph.feature_maps[feature_map.value])
        return f"inside op {self._graph.steps[feature_map.first_step].groups[-1].op.index}"

    @cached_property
    def _in_place_sources(self) -> dict[step_graph.FeatureMap, step_graph.FeatureMap]:
        offsets = self._allocation.offsets
        pairs = (config.overlap[:2] for config in self._allocation.configs if config.overlap)
        return {
            output: source
            for output, source in pairs
            if -output.allocated_bytes < offsets[output] - offsets[source] < source.allocated_bytes
        }

    def _get_op_range(self, first_step: int, last_step: int) -> dict[str, int]:
        """Convert time steps to op indices. A buffer in a cascade is live for all of its ops."""
        steps, groups = self._graph.steps, self._graph.core_graph.groups
        if not groups:
            return {"first_op": 0, "last_op": 0}
        first = steps[self._segments[first_step].first].groups if first_step >= 0 else groups[:1]
        is_inside = last_step < len(steps)
        last = steps[self._segments[last_step].last].groups if is_inside else groups[-1:]
        indices = [group.op.index for group in (*first, *last)]
        return {"first_op": min(indices), "last_op": max(indices)}


def _make_data_frame(rows: list[dict[str, Any]], dtypes: dict[str, str]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)
