"""Elementwise ops, with and without broadcasting, and reductions."""

import math
from itertools import groupby

from workbench.graph import Op
from workbench.targets.instructions.loops import (
    ONCE,
    KernelCall,
    KernelModel,
    count_levels,
    get_constant,
    get_input,
    nest,
    unroll,
)

_UNARY_OPS = (
    "ABS CAST CEIL COS DEQUANTIZE ELU EXP FLOOR HARD_SWISH LEAKY_RELU LOG LOGICAL_NOT LOGISTIC NEG "
    "QUANTIZE RELU RELU6 ROUND RSQRT SIN SQRT SQUARE TANH"
)
_BROADCAST_OPS = (
    "ADD DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND "
    "LOGICAL_OR MAXIMUM MINIMUM MUL NOT_EQUAL PRELU SELECT_V2 SQUARED_DIFFERENCE SUB"
)


def _name_kernel(op: Op, source_index: int = 0) -> str:
    types = dict.fromkeys((get_input(op, source_index).type_name, op.outputs[0].type_name))
    return " ".join((op.type, *types))


def _model_unary(op: Op, isa: str) -> KernelCall:
    source, output = get_input(op, 0), op.outputs[0]
    name = _name_kernel(op)
    if source.quantization and output.quantization:
        has_same_scale = source.quantization.scale == output.quantization.scale
        offset = abs(source.quantization.zero_point - output.quantization.zero_point)
        if op.type == "QUANTIZE" and has_same_scale and offset == 128:
            is_sign_change = {source.type_name, output.type_name} == {"int8", "uint8"}
            name += " sign change" * is_sign_change
        elif op.type == "ABS" and has_same_scale:
            name += " same scale"
    return KernelCall(name, {"elements": output.size})


def _model_broadcast(op: Op, isa: str) -> KernelCall:
    output = op.outputs[0]
    name, rank = _name_kernel(op, 1 if op.type == "SELECT_V2" else 0), len(output.shape)
    is_same_size = all(operand.size == output.size for operand in op.operands)
    # A float kernel compares ranks too.
    if is_same_size and (output.dtype.kind != "f" or len({t.shape for t in op.operands}) == 1):
        return KernelCall(name, {"elements": output.size, "rank": rank})

    # The kernels fuse adjacent axes along which the same operands are broadcast. A reference
    # kernel keeps a last axis of size 1 as its innermost loop.
    is_cmsis_nn = name in ("MAXIMUM int8", "MINIMUM int8")
    shapes = [(1,) * (rank - len(operand.shape)) + operand.shape for operand in op.operands]
    axes = [
        (tuple(dimension < size for dimension in dimensions), size)
        for index, (size, *dimensions) in enumerate(zip(output.shape, *shapes, strict=True))
        if size > 1 or (index == rank - 1 and not is_cmsis_nn)
    ]
    loops = [
        (is_broadcast, math.prod(size for _, size in group))
        for is_broadcast, group in groupby(axes, key=lambda axis: axis[0])
    ]
    sizes = [size for _, size in loops]
    inner = "scalar-elements" if any(loops[-1][0]) else "elements"
    counts = {
        inner: output.size,
        "rows": output.size // sizes[-1],
        "outer": sum(math.prod(sizes[:depth]) for depth in range(len(sizes) - 1)),
        "rank": rank,
    }
    if is_cmsis_nn and isa == "mve":
        counts["vectors"] = counts["rows"] * -(-sizes[-1] // 16)
    return KernelCall(f"{name} broadcast", counts)


def _model_add_n(op: Op, isa: str) -> KernelCall:
    counts = nest(ONCE | {"elements": op.outputs[0].size}, ONCE | {"inputs": len(op.inputs)})
    return KernelCall(_name_kernel(op), counts)


def _model_rows(op: Op, isa: str) -> KernelCall:
    """Model an op that normalizes along the last axis."""
    *outer, depth = get_input(op, 0).shape
    widths = (4, 1) if (op.type, isa) == ("SOFTMAX", "mve") else (1,)
    counts = nest({"rows": math.prod(outer)}, ONCE | unroll("elements", depth, widths))
    return KernelCall(_name_kernel(op), counts)


def _model_scan(op: Op, isa: str) -> KernelCall:
    """Model an op that walks along the axis that its input 1 names."""
    source, (axis, *_) = get_input(op, 0), get_constant(op, 1) or [-1]
    counts = {
        "steps": source.size - source.size // source.shape[axis],
        "scans": source.size // source.shape[axis],
        "outer": math.prod(source.shape[:axis]),
    }
    return KernelCall(f"{op.type} {source.type_name}", counts)


def _model_reduction(op: Op, isa: str) -> KernelCall:
    source, name = get_input(op, 0), _name_kernel(op)
    rank = len(source.shape)
    axes = list(dict.fromkeys(axis % rank for axis in get_constant(op, 1)))
    outputs = {"outputs": op.outputs[0].size}
    is_spatial = rank == 4 and sorted(get_constant(op, 1)) == [1, 2]
    if name == "MEAN float32" and is_spatial and op.attributes.get("keep_dims"):
        counts = {"elements": source.size, "rows": source.size // source.shape[2]}
        return KernelCall(f"{name} spatial", counts | outputs)
    # For every element, the kernel searches `axes` for each axis of the input.
    per_element = {"": 1, "rank": rank, "reduced": len(axes)}
    per_element["searched"] = (rank - len(axes)) * len(axes) + sum(range(len(axes)))
    levels = count_levels(source.shape)
    carry_count = sum(levels[f"level{level}"] for level in range(1, min(rank, len(levels))))
    counts = nest({"elements": source.size}, per_element) | {"carries": carry_count}
    return KernelCall(name, counts | outputs)


MODELS: dict[str, KernelModel] = {
    **dict.fromkeys(_UNARY_OPS.split(), _model_unary),
    **dict.fromkeys(_BROADCAST_OPS.split(), _model_broadcast),
    "ADD_N": _model_add_n,
    **dict.fromkeys(("L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX"), _model_rows),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN", "CUMSUM"), _model_scan),
    **dict.fromkeys(("MEAN", "REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN", "SUM"), _model_reduction),
}
