"""Decomposes float ops whose quantized form a runtime rejects or computes incorrectly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.formats.tflite.op_defaults import complete_attributes, complete_inputs
from workbench.graph import Graph, Network, Op, Tensor
from workbench.graph.editor import GraphEditor
from workbench.transforms.quantize.calibration import Ranges, get_range
from workbench.transforms.quantize.op_constraints import DECOMPOSED_FORMS


def complete_operands(network: Network) -> Network:
    """Return a copy of `network` with the optional inputs that runtimes need, such as biases."""
    editor = GraphEditor(network)
    for original in editor.graph.ops:
        op = replace(original, inputs=list(original.inputs))
        complete_inputs(op, partial(_create_constant, op, "bias"))
        if op.inputs != original.inputs:
            editor.replace_ops([original], [op])
    return editor.finalize(keep_dead_tensors=True, keep_indices=True)


def decompose_ops(
    graph: Graph, ranges: Ranges, get_dtype: Callable[[Op], np.dtype | None]
) -> tuple[Graph, Ranges]:
    """Return `graph` decomposed, and `ranges` with those of the new tensors.

    The result shares its tensors with `graph`. Each new op has the index of the op it replaces.
    """
    ranges, ops = dict(ranges), []
    for op in graph.ops:
        dtype = get_dtype(op)
        is_decomposed = dtype is not None and (op.type, dtype.name) in DECOMPOSED_FORMS
        ops += _DECOMPOSITIONS[op.type](op, ranges) if is_decomposed else [op]
    used = (tensor for op in ops for tensor in (*op.operands, *op.outputs))
    return replace(graph, tensors=list(dict.fromkeys([*graph.tensors, *used])), ops=ops), ranges


def _decompose_hard_swish(op: Op, ranges: Ranges) -> list[Op]:
    """Use x × relu6(x + 3) / 6. tflite-micro has no int16 HARD_SWISH, and Vela no float one."""
    x = op.operands[0]
    shifted, gate = _create_intermediate(op, "add"), _create_intermediate(op, "mul")
    three = _create_constant(op, "add/y", np.array([3], np.float32))
    sixth = _create_constant(op, "mul/y", np.array([1 / 6], np.float32))
    high = min(get_range(x, ranges)[1] + 3, 6)
    ranges[shifted], ranges[gate] = (0.0, high), (0.0, high / 6)
    return [
        _create_op(op, "ADD", [x, three], shifted, activation="RELU6"),
        _create_op(op, "MUL", [shifted, sixth], gate),
        _create_op(op, "MUL", [x, gate], op.outputs[0]),
    ]


def _decompose_squared_difference(op: Op, ranges: Ranges) -> list[Op]:
    """Use (x - y) × (x - y). LiteRT has no int16 SQUARED_DIFFERENCE."""
    difference = _create_intermediate(op, "sub")
    magnitude = get_range(op.outputs[0], ranges)[1] ** 0.5
    ranges[difference] = -magnitude, magnitude
    return [
        _create_op(op, "SUB", op.operands, difference),
        _create_op(op, "MUL", [difference, difference], op.outputs[0]),
    ]


def _decompose_space_to_batch(op: Op, ranges: Ranges) -> list[Op]:
    """Pad in a separate PAD: tflite-micro's SPACE_TO_BATCH_ND ignores the zero point."""
    x, block_shape, paddings = op.operands
    if paddings.data is None or not paddings.data.any():
        return [op]
    widths = np.pad(paddings.data, [(1, len(x.shape) - len(paddings.data) - 1), (0, 0)])
    shape = tuple((x.shape + widths.sum(axis=1)).tolist())
    signature = x.signature and tuple(
        -1 if declared == -1 else size for declared, size in zip(x.signature, shape, strict=True)
    )
    padded = _create_intermediate(op, "pad", shape=shape, signature=signature)
    ranges[padded] = get_range(x, ranges)
    zeros = _create_constant(op, "paddings", np.zeros_like(paddings.data))
    return [
        _create_op(op, "PAD", [x, _create_constant(op, "pad/paddings", widths)], padded),
        replace(op, inputs=[padded, block_shape, zeros]),
    ]


_DECOMPOSITIONS = {
    "HARD_SWISH": _decompose_hard_swish,
    "SQUARED_DIFFERENCE": _decompose_squared_difference,
    "SPACE_TO_BATCH_ND": _decompose_space_to_batch,
}


def _create_op(
    original: Op, op_type: str, inputs: list[Tensor], output: Tensor, **attributes: Any
) -> Op:
    op = Op(original.index, op_type, [*inputs], [output])
    op.attributes = complete_attributes(op, attributes)
    return op


def _create_intermediate(op: Op, suffix: str, **fields: Any) -> Tensor:
    return replace(op.outputs[0], name=f"{op.outputs[0].name}/{suffix}", **fields)


def _create_constant(op: Op, suffix: str, data: np.ndarray) -> Tensor:
    index, name = op.outputs[0].index, f"{op.outputs[0].name}/{suffix}"
    return Tensor(index, name, data.shape, data.dtype, data=data)
