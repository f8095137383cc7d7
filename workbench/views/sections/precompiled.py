"""Views of a file that is compiled for an Ethos-U: its figures, its memory and its layers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup

from workbench.analysis.tables import make_dataframe
from workbench.backends.npu.precompiled.buffers import list_buffers
from workbench.backends.npu.precompiled.description import PrecompiledModel
from workbench.backends.npu.precompiled.layer_groups import (
    GROUP_TYPE,
    format_index_range,
    group_layers,
)
from workbench.backends.npu.stream.operation import Region
from workbench.utils.formatting import format_seconds, format_si_count
from workbench.views.amounts import format_size
from workbench.views.elements import (
    render_error,
    render_figures,
    render_note,
    render_table_section,
)
from workbench.views.markup import join, tag
from workbench.views.memory_map import SizeLine, render_memory_map
from workbench.views.registry import render_result

if TYPE_CHECKING:
    import pandas as pd

_SRAM_LABELS = {
    "shared-sram": "SRAM for tensors",
    "sram-only": "SRAM for tensors and constants",
    "dedicated-sram": "Dedicated SRAM",
}


@render_result.register(PrecompiledModel)
def render_precompiled(model: PrecompiledModel) -> Markup:
    return join(
        [
            render_precompiled_figures(model),
            *(render_error(f"Cannot run {problem}") for problem in model.problems[:5]),
            render_precompiled_maps(model),
            render_table_section(model.table, "Layers", is_open=True),
        ]
    )


def render_precompiled_figures(model: PrecompiledModel) -> Markup:
    figures = {
        "Accelerator": model.accelerator,
        "Memory mode" + " (assumed)" * model.is_memory_mode_assumed: model.memory_mode,
        _SRAM_LABELS[model.memory_mode]: format_size(model.sram),
        "Flash for weights and commands": format_size(model.flash),
    }
    if model.cycles is not None and model.seconds is not None:
        figures["NPU cycles (estimate)"] = format_si_count(model.cycles)
        figures["NPU time (estimate)"] = format_seconds(model.seconds)
    return join([render_figures(figures), *map(render_note, model.notes)])


def render_precompiled_maps(model: PrecompiledModel | None) -> Markup | None:
    """Render each memory's buffers against the layers, at the addresses in the command streams."""
    if not (model and model.layer_analyses and (rows := list_buffers(model))):
        return None
    buffers = make_dataframe(rows, list(rows[0]))
    memories = [("SRAM by address", buffers, model.arena_bytes)]
    if model.memory_mode == "dedicated-sram":
        is_fast = buffers["region"] == Region.FAST_SCRATCH
        memories = [
            ("Dedicated SRAM by address", buffers[is_fast], model.sram),
            ("The arena in DRAM by address", buffers[~is_fast], model.arena_bytes),
        ]
    labels, lengths = zip(*_iterate_columns(model), strict=True)
    step_columns = np.repeat(np.arange(len(lengths)), lengths)
    first_steps = np.cumsum(lengths) - lengths
    maps = [
        render_memory_map(
            title,
            part.assign(**{name: step_columns[part[name]] for name in ("first_op", "last_op")}),
            labels,
            np.maximum.reduceat(_count_live_bytes(part, len(model.steps)), first_steps).tolist(),
            [SizeLine(size, "allocated")],
            step_name="step",
        )
        for title, part, size in memories
        if not part.empty
    ]
    note = "Each step is one layer of the NPU, or one op of the CPU."
    note += f" Consecutive layers of {GROUP_TYPE}, as in a softmax, share one." * (max(lengths) > 1)
    # Steps are layers, not the graph's ops, so the maps do not join the selection.
    return tag("div", maps, render_note(note), data_unlinked=True)


def _iterate_columns(model: PrecompiledModel) -> Iterator[tuple[str, int]]:
    """Yield the label of each column of the maps, and how many of `model.steps` it spans."""
    for op in model.network.iterate_ops():
        if op not in model.layer_analyses:
            yield f"{op.type}, op {op.index}", 1
            continue
        layers = model.layer_analyses[op].layers
        for group in group_layers(layers):
            name = f"{GROUP_TYPE}, layers" if len(group) > 1 else f"{layers[group[0]].type}, layer"
            yield f"{name} {format_index_range(group)} of op {op.index}", len(group)


def _count_live_bytes(buffers: "pd.DataFrame", step_count: int) -> list[int]:
    """Return the size of the union of the live buffers at each step. In-place ones overlap."""
    totals, ends = np.zeros(step_count, np.int64), np.zeros(step_count, np.int64)
    columns = buffers.sort_values("offset")[["offset", "bytes", "first_op", "last_op"]]
    for offset, size, first, last in columns.to_numpy().tolist():
        live_ends = ends[first : last + 1]
        totals[first : last + 1] += (offset + size - live_ends).clip(0, size)
        live_ends[...] = live_ends.clip(offset + size)
    return list(map(int, totals))
