"""Strength reduction of elementwise ops on one or two 8-bit tensors, verified on every input.

A function of one byte is a lookup table. A format's integer addition of two quantized tensors
rescales three times, but one multiply-add per tensor usually gives the same results on all 65,536
pairs. So does one per channel, if the second tensor is a constant row.
"""

from collections.abc import Sequence

import numpy as np

from workbench.backends.byte_functions import (
    FACTOR_ADJUSTMENTS,
    AffineFit,
    compute_slopes,
    enumerate_byte_values,
    evaluate_nodes,
    fit_affine,
)
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.codegen.transcendental import TRANSCENDENTAL_OPCODES
from workbench.backends.cpu.low_level_ir import LowLevelBuilder
from workbench.backends.cpu.lowering import elementwise
from workbench.core import ops
from workbench.core.dtypes import INT8, INT32, INT64, UINT8
from workbench.core.graph import Group, Node, Operand, Value

_MIN_OUTPUT_ELEMENTS = 2048  # smaller outputs do not justify the search
# Without the ops that can fail, or that take a whole table.
_ELEMENTWISE = {*elementwise.RULES, "rescale"} - {"intdiv", "fmod", "pow", "table"}


def _fit_affine_per_channel(
    slope: float, grid: np.ndarray, results: np.ndarray
) -> AffineFit | None:
    """Fit one affine function per channel to the [256, channels] `results` of one input."""
    low, high, max_abs = int(results.min()), int(results.max()), 256 * abs(slope) + 258
    if not max_abs < 2**20:
        return None
    shift = 31 - int(max_abs).bit_length()
    factors, addends = np.zeros((2, results.shape[1]), INT64)
    mismatched = np.arange(results.shape[1])
    for adjustment in FACTOR_ADJUSTMENTS:
        factor, expected = (
            round(slope * 2**shift) + adjustment,
            results[:, mismatched].astype(INT64),
        )
        min_addends = (expected << shift) - factor * grid
        addend = np.where(expected > low, min_addends, min_addends.min(axis=0)).max(axis=0)
        factors[mismatched], addends[mismatched] = factor, addend
        actual = ((factor * grid + addend).astype(INT32) >> shift).clip(low, high)
        if not len(mismatched := mismatched[(actual != expected).any(axis=0)]):
            return AffineFit((factors.astype(INT32),), addends, shift)
    return None


def is_elementwise(node: Node, channels: int = 1) -> bool:
    """Return whether each output depends only on the operands at its index, and on its channel."""
    name, attributes = node.op.name, node.attributes
    if name not in _ELEMENTWISE or node.check:
        return False
    constants = (x for x in node.inputs if isinstance(x, np.ndarray) and x.size > 1)
    is_per_channel = all(x.size == x.shape[-1] == channels for x in constants)
    return is_per_channel and not any(isinstance(x, np.ndarray) for x in attributes.values())


def try_reduce_strength(builder: LowLevelBuilder, group: Group) -> Operand | None:
    """Lower an elementwise 8-bit `group` to an affine function or a table; None if not cheaper."""
    if len(group.outputs) != 1:
        return None
    (output,), channels = group.outputs, (1, *group.outputs[0].shape)[-1]
    if not all(is_elementwise(node, channels) for node in group.nodes):
        return None
    inputs = group.inputs
    if not 0 < len(inputs) <= 2 or any(x.dtype not in (INT8, UINT8) for x in (output, *inputs)):
        return None
    names = {node.op.name for node in group.nodes}
    if output.shape != np.broadcast_shapes(*(value.shape for value in inputs)):
        return None
    slopes = compute_slopes(group.nodes, inputs, output)
    is_affine = (
        slopes is not None
        and output.size >= _MIN_OUTPUT_ELEMENTS
        and names & {"rescale", "quantize"}
    )
    if not all(map(is_elementwise, group.nodes)):  # a constant differs by channel
        if slopes is None or not is_affine or len(inputs) > 1 or output.size < 32 * channels:
            return None
        grid = enumerate_byte_values(inputs)[0][:, None]
        results = evaluate_nodes(group.nodes, inputs, output, [grid])
        fit = _fit_affine_per_channel(float(slopes[0]), grid, results)
        return fit and _add_affine_ops(builder, [builder.lookup_value(inputs[0])], fit, results)
    # A table also matches the reference bit for bit, where a vector function may be an ulp off.
    is_long = builder.target.is_avx512 and len(names) > 3
    is_table = len(inputs) == 1 and (is_long or not names.isdisjoint(TRANSCENDENTAL_OPCODES))
    if not (is_affine or is_table):
        return None
    grids = enumerate_byte_values(inputs)
    results, operands = (
        evaluate_nodes(group.nodes, inputs, output, grids),
        list(map(builder.lookup_value, inputs)),
    )
    if (
        len(operands) == 1 and (np.diff(results.astype(INT32)) == 1).all()
    ):  # only its signedness changes
        offset = (results[:1] - grids[0][0]).astype(output.dtype).reshape(())
        return builder.apply(Opcode.ADD, builder.cast(operands[0], output.dtype), offset)
    if slopes is not None and (fit := fit_affine(slopes, grids, results)):
        return _add_affine_ops(builder, operands, fit, results)
    return elementwise.add_table_lookup(builder, operands[0], results) if is_table else None


def _add_affine_ops(
    builder: LowLevelBuilder, inputs: Sequence[Value], fit: AffineFit, results: np.ndarray
) -> Operand:
    total: Operand = np.asarray(fit.addend).astype(INT32)
    for x, factor in zip(inputs, fit.factors, strict=True):
        total = builder.apply(
            Opcode.ADD, builder.apply(Opcode.MUL, builder.cast(x, INT32), factor), total
        )
    shifted = builder.apply(Opcode.ARITHMETIC_RIGHT_SHIFT, total, fit.shift)
    narrowed = builder.apply(Opcode.NARROW, shifted, dtype=results.dtype)
    return ops.clamp(narrowed, min_val=int(results.min()), max_val=int(results.max()))
