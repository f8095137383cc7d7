"""The live range and the real address of every buffer of a compiled file, for its memory map."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from math import prod
from typing import Any

from workbench.backends.npu.precompiled.decoded_file import decode_file
from workbench.backends.npu.precompiled.description import PrecompiledModel
from workbench.backends.npu.precompiled.layers import Layer, LayerAnalysis
from workbench.backends.npu.stream.operation import DmaTransfer, Region
from workbench.errors import WorkbenchError
from workbench.graph import Op, Tensor

type BufferRow = dict[str, Any]


def list_buffers(model: PrecompiledModel) -> list[BufferRow]:
    """Return a row for each buffer. `first_op` and `last_op` are indices in `model.steps`."""
    first_steps: dict[Op, int] = {}
    for index, step in enumerate(model.steps):
        first_steps.setdefault(step.op, index)
    uses: dict[Tensor, list[int]] = {}  # the steps at which each of the graph's tensors is live
    for index, (op, layer, _) in enumerate(model.steps):
        for tensor in () if layer else (*op.operands, *op.outputs):
            uses.setdefault(tensor, []).append(index)
    timelines = {
        op: _Timeline(analysis.layers, first_steps[op])
        for op, analysis in model.layer_analyses.items()
        if analysis.layers
    }
    rows: list[BufferRow] = []
    for op in timelines:
        rows += _iterate_op_buffers(op, model.layer_analyses[op], timelines, uses)
    offsets: Mapping[Tensor, int] = {}
    with suppress(WorkbenchError):  # it is among `model.problems`
        offsets = decode_file(model.network).offsets
    graph, last_step = model.network.main, max(len(model.steps) - 1, 0)
    for tensor, steps in uses.items():
        kind = "input" if tensor in graph.inputs else "activation"
        kind = "variable" if tensor.is_variable else "output" if tensor in graph.outputs else kind
        first = 0 if kind in ("input", "variable") else min(steps)
        last = last_step if kind in ("output", "variable") else max(steps)
        if tensor in offsets and not tensor.is_constant:
            extent = Region.SCRATCH, offsets[tensor], tensor.nbytes
            rows.append(_make_row(tensor.name, kind, extent, first, last))
    return list({tuple(row.values()): row for row in rows}.values())


class _Timeline:
    """Maps the commands of one op to steps. The layers of a cascade all run at each of theirs."""

    def __init__(self, layers: Sequence[Layer], first_step: int) -> None:
        self._starts = [layer.commands[0] for layer in layers]
        self._running_ends = list(accumulate((layer.commands[-1] for layer in layers), max))
        self._first_step = first_step

    def find_first_step(self, command: int) -> int:
        index = bisect_left(self._running_ends, command)
        return self._first_step + min(index, len(self._starts) - 1)

    def find_last_step(self, command: int) -> int:
        return self._first_step + max(bisect_right(self._starts, command) - 1, 0)


def _iterate_op_buffers(
    op: Op,
    analysis: LayerAnalysis,
    timelines: Mapping[Op, _Timeline],
    uses: dict[Tensor, list[int]],
) -> Iterator[BufferRow]:
    """Yield the buffers within `op`, and add to `uses` the steps of its inputs and outputs."""
    indices = {layer: index for index, layer in enumerate(analysis.layers)}
    outputs = {
        source: tensor for tensor, sources in analysis.output_sources.items() for source in sources
    }
    weight_steps: dict[tuple[int, int, int], tuple[int, int]] = {}
    for buffer in analysis.buffers:
        content, first = buffer.content, timelines[op].find_first_step(buffer.first_command)
        reads = [(op, buffer.last_command), *buffer.later_reads]
        last = max(first, *(timelines[o].find_last_step(i) for o, i in reads if o in timelines))
        extent = buffer.region, buffer.start, buffer.end - buffer.start
        if isinstance(content, DmaTransfer):  # a double buffer is filled many times in one layer
            key = buffer.region, buffer.start, last
            size, previous_first = weight_steps.get(key, (0, first))
            weight_steps[key] = max(size, extent[2]), min(first, previous_first)
        elif isinstance(content, Tensor) or content in outputs:
            tensor = content if isinstance(content, Tensor) else outputs[content]
            uses.setdefault(tensor, []).extend((first, last))
        else:
            name = f"layer {indices[content]} of op {op.index}, {content.type}"
            yield _make_layer_row(name, content, extent, first, last)
    for (region, address, last), (size, first) in weight_steps.items():
        yield _make_row("weights", "weights", (region, address, size), first, last)


def _make_layer_row(
    name: str, layer: Layer, extent: tuple[int, int, int], first: int, last: int
) -> BufferRow:
    row = _make_row(name, "activation", extent, first, last)
    whole_bytes = prod(layer.shape) * layer.dtype.itemsize
    if row["bytes"] < whole_bytes and not isinstance(layer.first, DmaTransfer):
        row_count = -(-row["bytes"] // max(abs(layer.first.ofm.strides.y), 1))
        row |= {"kind": "rolling", "rows": row_count, "whole_bytes": whole_bytes}
    return row


def _make_row(
    name: str, kind: str, extent: tuple[int, int, int], first: int, last: int
) -> BufferRow:
    region, offset, size = extent
    return {
        "name": name,
        "kind": kind,
        "region": region,
        "offset": offset,
        "bytes": size,
        "first_op": first,
        "last_op": last,
        "rows": 0,
        "whole_bytes": size,
    }
