"""Synthetic values for an input: zeros, ones, or seeded random values that are valid for it."""

from collections.abc import Mapping, Sequence

import numpy as np

from workbench.errors import InputError
from workbench.graph import Network, Op, Tensor
from workbench.graph.op_traits import IndexLayout, OpKind
from workbench.lowering.registry import FORMATS

FILLS = ("zeros", "ones", "random")


def generate_input(
    network: Network,
    tensor: Tensor,
    consumers: Mapping[Tensor, Sequence[Op]],
    fill: str,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return an array for `tensor`. `fill` is one of `FILLS`; `consumers` is for its graph."""
    if tensor.dtype.kind in "OSU":
        raise InputError("a tensor of text cannot be filled. Pass an array.")
    if fill != "random":
        return np.full(tensor.shape, FILLS.index(fill), tensor.dtype)
    if tensor.dtype.kind not in "iub":
        # Non-negative, so that a logarithm or a root of the input is not NaN.
        return np.array(rng.random(tensor.shape, np.float32), tensor.dtype)
    low, high = (0, 1) if tensor.dtype.kind == "b" else _get_valid_range(network, tensor, consumers)
    return np.array(rng.integers(low, high, tensor.shape, endpoint=True), tensor.dtype)


def _get_valid_range(
    network: Network, tensor: Tensor, consumers: Mapping[Tensor, Sequence[Op]]
) -> tuple[int, int]:
    """Return the minimum and maximum integer that is valid wherever `tensor` is consumed."""
    bits = tensor.bits or 8 * tensor.dtype.itemsize
    minimum = -(1 << bits - 1) if tensor.dtype.kind == "i" else 0
    maximum = minimum + (1 << bits) - 1
    if tensor.quantization and bits <= 16:
        return minimum, maximum
    indexed_sizes: list[int] = []
    get_traits = FORMATS[network.format].get_op_traits
    is_divisor, pending = False, [tensor]
    for forwarded in pending:
        for op in consumers[forwarded]:
            traits = get_traits(op)
            if traits.forwards_values and op.inputs[0] is forwarded:
                pending += [t for t in op.outputs if t.dtype.kind in "iu" and t not in pending]
            is_divisor |= traits.kind is OpKind.DIVIDE and op.inputs[-1] is forwarded
            if traits.index_layout:
                indexed_sizes += _get_indexed_sizes(op, traits.index_layout, forwarded)
    if indexed_sizes:
        return 0, min(maximum, max(min(indexed_sizes) - 1, 0))
    if is_divisor:
        return 1, min(maximum, 127)
    # A wide integer is an index, a mask or a count more often than data; 0 and 1 suit all three.
    return (minimum, maximum) if bits <= 16 else (0, 1)


def _get_indexed_sizes(op: Op, layout: IndexLayout, indices: Tensor) -> Sequence[int]:
    """Return the sizes of the axes that `op` addresses with `indices`, if those are its indices."""
    operands = op.operands
    if len(operands) < 2 or operands[layout.indices_operand] is not indices:
        return ()
    data = op.outputs[0] if layout.data_operand is None else operands[layout.data_operand]
    axis = op.attributes.get(layout.axis, 0) if isinstance(layout.axis, str) else layout.axis
    axis_count = indices.shape[-1] if layout.has_coordinates and indices.shape else 1
    return data.shape[axis:][:axis_count]
