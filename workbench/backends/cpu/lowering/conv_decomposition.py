"""Decomposes 3-D and transposed convolutions into 2-D convolutions."""

from typing import Any

import numpy as np

from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder
from workbench.core import ops, window
from workbench.core.graph import Group, Node, Operand
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div


def _lower_conv3d(
    builder: LowLevelBuilder, node: Node, x: Any, weight: Any, bias: Operand | None
) -> Operand:
    """Lower as a 2-D convolution, with each output's input slices concatenated as channels."""
    attributes, (batch, depth, *result) = node.attributes, node.output.shape
    _, _, height, width, channels = x.shape
    if any(attributes["pad"][:2]):
        padding = [(0, 0), attributes["pad"][:2], (0, 0), (0, 0), (0, 0)]
        x = ops.pad(x, padding=padding, value=attributes["input_zp"])
    size, step = (batch, depth, height, width, channels), (1, attributes["stride"][0], 1, 1, 1)
    slices = [
        ops.slice(x, start=(0, tap * attributes["dilation"][0], 0, 0, 0), size=size, step=step)
        for tap in range(weight.shape[1])
    ]
    terms = len(slices) * channels
    stacked = ops.reshape(ops.concat(*slices, axis=4), shape=(batch * depth, height, width, terms))
    filters = ops.transpose(weight, perms=(0, 2, 3, 1, 4))
    planar = {
        "pad": attributes["pad"][2:],
        **{key: attributes[key][1:] for key in ("stride", "dilation")},
    }
    filters = ops.reshape(filters, shape=(*filters.shape[:3], terms))
    return builder.reshape(
        ops.conv2d(stacked, filters, bias, **attributes | planar), (batch, depth, *result)
    )


def _lower_transpose_conv2d(
    builder: LowLevelBuilder, node: Node, x: Any, weight: Any, bias: Operand | None
) -> Operand:
    """Lower as one convolution per phase, as outputs that are a stride apart use the same taps."""
    attributes, (batch, height, width, channels) = node.attributes, node.output.shape
    sizes = (height, width)
    stride = [
        min(axis_stride, size)
        for axis_stride, size in zip(attributes["stride"], sizes, strict=True)
    ]
    counts = [ceil_div(size, axis_stride) for size, axis_stride in zip(sizes, stride, strict=True)]
    phases, epilogue_nodes = [], _find_epilogue_nodes(builder.group, node)
    for phase in np.ndindex(*stride):
        shape = (batch, counts[0], 1, counts[1], 1, channels)
        sums = _lower_phase(node, x, weight, bias, phase, counts)
        for epilogue_node in epilogue_nodes:  # while the sums are in registers
            sums = epilogue_node.op(sums, **epilogue_node.attributes)
        phases.append(ops.reshape(sums, shape=shape))
    rows = [
        ops.concat(*phases[i : i + stride[1]], axis=4) for i in range(0, len(phases), stride[1])
    ]
    full_shape = (batch, counts[0] * stride[0], counts[1] * stride[1], channels)
    interleaved = ops.reshape(ops.concat(*rows, axis=2), shape=full_shape)
    result: Operand = builder.lookup_value(
        ops.slice(interleaved, start=(0, 0, 0, 0), size=node.output.shape)
    )
    for epilogue_node in epilogue_nodes:
        builder.map_value(epilogue_node.output, result)
    return result


def _find_epilogue_nodes(group: Group, node: Node) -> list[Node]:
    """Return the chain of rescales and clamps that is the only consumer of `node`."""
    users = [other for other in group.nodes if any(x is node.output for x in other.inputs)]
    if len(users) != 1 or node.output in group.outputs:
        return []
    if users[0].op.name not in ("clamp", "rescale") or users[0].check:
        return []
    return [*users, *_find_epilogue_nodes(group, users[0])]


def _lower_phase(
    node: Node, x: Any, weight: Any, bias: Any, phase: Shape, counts: list[int]
) -> Any:
    attributes, channels = node.attributes, weight.shape[0]
    last_taps, taps, starts, sizes, pad = [], [], [], [], []
    for axis, (position, count) in enumerate(zip(phase, counts, strict=True)):
        axis_stride, length = attributes["stride"][axis], x.shape[1 + axis]
        indices, before = window.compute_phase_window(
            position, weight.shape[1 + axis], axis_stride, attributes["out_pad"][2 * axis]
        )
        taps.append(len(indices))
        last_taps.append(indices.start)
        rows = window.compute_input_rows(0, count, length, len(indices), 1, before=before)
        starts.append(rows.start)
        sizes.append(rows.stop - rows.start)
        pad += [rows.before, rows.after]
    if min(*taps, *sizes) < 1:  # no input reaches this phase
        zeros = np.zeros((x.shape[0], *counts, channels), node.output.dtype)
        return (
            zeros if bias is None else ops.add(zeros, ops.reshape(bias, shape=(1, 1, 1, bias.size)))
        )
    filters = ops.slice(
        weight,
        start=(0, *last_taps, 0),
        size=(channels, *taps, x.shape[3]),
        step=(1, -attributes["stride"][0], -attributes["stride"][1], 1),
    )
    x = ops.slice(x, start=(0, *starts, 0), size=(x.shape[0], *sizes, x.shape[3]))
    zero_points = {name: attributes[name] for name in ("input_zp", "weight_zp")}
    return ops.conv2d(x, filters, bias, pad=pad, **zero_points)


RULES: dict[str, LoweringRule] = {
    "conv3d": _lower_conv3d,
    "transpose_conv2d": _lower_transpose_conv2d,
}
