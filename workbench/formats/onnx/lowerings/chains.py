"""Lowers a fused chain of float ops, folding per-channel scales and offsets into its weights."""

from collections.abc import Sequence

import numpy as np

from workbench.core.dtypes import FLOAT32
from workbench.core.graph import Operand
from workbench.formats.onnx.lowerings.layout import materialize
from workbench.formats.onnx.lowerings.linear import (
    LinearOperands,
    get_channel_bias,
    get_linear_op,
    is_product_with_bias,
)
from workbench.formats.onnx.lowerings.reductions import (
    apply_reduction,
    compute_batch_norm_affine,
    compute_log_softmax,
    get_reduction_axes,
)
from workbench.formats.onnx.lowerings.registry import MemberContext, lower_sequentially
from workbench.graph import Op, Tensor
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand

LINEAR_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
ACTIVATIONS = (
    *("Relu", "Clip", "LeakyRelu", "Elu", "Gelu", "Sigmoid", "Tanh"),
    *("HardSigmoid", "HardSwish", "Swish", "Mish"),
)


def lower_chain(chain: Sequence[Op], ctx: LoweringContext) -> LazyOperand:
    values: dict[Tensor, LazyOperand] = {}
    first = MemberContext(ctx, chain[0], values)
    if first.op.type == "ReduceMax" and (axes := _match_log_softmax(chain, ctx)):
        return apply_reduction(compute_log_softmax, first.get_lazy_operand(0), axes)
    if first.op.type not in LINEAR_OPS or not _has_constant_weights(first):
        return lower_sequentially(ctx, chain, values)
    weight = np.asarray(first.get_lazy_operand(1))
    linear_op, bias = get_linear_op(first, first.op.type, weight), get_channel_bias(first)
    if linear_op.weight_axis is None or (linear_op.result_axis < 0 and weight.ndim > 2):
        return lower_sequentially(ctx, chain, values)
    rank = len(first.get_lazy_operand(0).shape) if linear_op.result_axis < 0 else weight.ndim
    axis, channels = linear_op.result_axis % rank, weight.shape[linear_op.weight_axis]
    folded_count = 1
    for op in chain[1:]:
        terms = _get_channel_affine(
            MemberContext(ctx, op, values), chain[folded_count - 1].outputs[0], rank, axis
        )
        if terms is None or not all(np.size(term) in (1, channels) for term in terms):
            break
        scale, offset = terms
        if np.any(scale != 1):
            weight = weight * scale.reshape(-1, *[1] * (weight.ndim - 1 - linear_op.weight_axis))
        bias = offset if bias is None else np.asarray(bias) * scale + offset
        folded_count += 1
    folded, rest = chain[folded_count - 1].outputs[0], list(chain[folded_count:])

    def apply_activation(sums: Operand) -> Operand:
        if len(rest) != 1 or rest[0].type not in ACTIVATIONS or rest[0].inputs[0] is not folded:
            return sums
        return materialize(lower_sequentially(ctx, [rest.pop()], {folded: sums}))

    operands = LinearOperands(first.get_lazy_operand(0), weight, bias, epilogue=apply_activation)
    result = values[folded] = first.apply(linear_op.compute, operands)
    return lower_sequentially(ctx, rest, values) if rest else result


def _match_log_softmax(chain: Sequence[Op], ctx: LoweringContext) -> list[int]:
    """Return the axes if `chain` is `d - log(sum(exp(d)))` with `d = x - max(x)`, otherwise []."""
    max_op, shift_op, _, sum_op, log, last = chain
    x = max_op.operands[0]
    values = {sum_op.operands[0]: MemberContext(ctx, max_op, {}).get_lazy_operand(0)}
    reductions = [
        MemberContext(ctx, op, values).apply(get_reduction_axes) for op in (max_op, sum_op)
    ]
    is_connected = [shift_op.inputs, last.inputs] == [
        [x, *max_op.outputs],
        shift_op.outputs + log.outputs,
    ]
    axes, keepdims = reductions[0]
    has_no_attributes = not (shift_op.attributes or last.attributes)
    return (
        axes
        if is_connected and has_no_attributes and keepdims and reductions[0] == reductions[1]
        else []
    )


def _has_constant_weights(ctx: LoweringContext) -> bool:
    weights = [ctx.get_lazy_operand(position) for position in (1, 2) if ctx.has_input(position)]
    are_constant = all(isinstance(x, np.ndarray) and x.dtype == FLOAT32 and x.ndim for x in weights)
    return are_constant and is_product_with_bias(
        ctx, ctx.get_lazy_operand(2) if ctx.has_input(2) else None
    )


def _get_channel_affine(
    ctx: MemberContext, source: Tensor, rank: int, axis: int
) -> list[np.ndarray] | None:
    """Return the per-channel scale and offset that the op applies to `source`, or None."""
    others = [
        ctx.get_lazy_operand(position)
        for position, tensor in enumerate(ctx.op.inputs)
        if tensor not in (source, None)
    ]
    arrays = [x for x in others if isinstance(x, np.ndarray) and x.dtype == FLOAT32]
    if len(arrays) != len(others):
        return None
    if ctx.op.type == "BatchNormalization" and axis == 1 and ctx.get_tensor(0) is source:
        terms = list(ctx.apply(compute_batch_norm_affine))
    elif ctx.op.type in ("Add", "Mul") and len(arrays) == 1 and not ctx.unread_attributes:
        (term,) = arrays
        shape = (1,) * (rank - term.ndim) + term.shape
        if len(shape) != rank or shape[axis] != term.size:
            return None
        identity = np.full(1, ctx.op.type == "Add", FLOAT32)
        terms = [identity, term.ravel()] if ctx.op.type == "Add" else [term.ravel(), identity]
    else:
        return None
    return terms if np.isfinite(terms[0]).all() else None
