"""Lookup tables and built-in functions, which an operation applies to its clamped result."""

import numpy as np

from workbench.backends.npu.lowering.builder import (
    FallbackError,
    LayerBuilder,
    Lowered,
    OutputStage,
    build_copy,
    build_pointwise,
    enumerate_values,
    get_operands,
)
from workbench.backends.npu.stream.operation import ActivationFunction, Operator, Rounding, Scale
from workbench.core import ops
from workbench.core.dtypes import INT8, INT16, INT32, UINT8, get_dtype_range
from workbench.core.graph import Node, Operand, Value
from workbench.errors import UnpredictableError
from workbench.formats.tflite.lowerings import sigmoid16

_FRACTION_BITS = 7  # of a 16-bit index, over which the hardware interpolates
_BUILT_IN_FUNCTIONS = {False: ActivationFunction.SIGMOID, True: ActivationFunction.TANH}


def tabulate_expression(builder: LayerBuilder, node: Node) -> Operand | None:
    """Return a table for an 8-bit function of one 8-bit tensor, unless one operation does it."""
    if node.output.dtype not in (INT8, UINT8):
        return None
    nodes, leaves = builder.collect_expression(node.output)
    if [(leaf.dtype.itemsize, leaf.size) for leaf in leaves] != [(1, node.output.size)]:
        return None
    steps = [item for item in nodes if item.op.name != "clamp"]
    if len(steps) <= 1 and all(map(_is_one_operation, steps)):
        return None
    (source,) = leaves
    if source.dtype not in (INT8, UINT8) or not all(map(_has_only_scalars, nodes)):
        return None
    try:
        table = builder.evaluate(node.output, {source: enumerate_values(source.dtype)})
    except UnpredictableError:  # for some input, which the model may never have
        return None
    result: Operand = ops.table(source, table)
    return result


def _is_one_operation(node: Node) -> bool:
    is_rescale = node.op.name == "rescale" and node.attributes["rounding"] != "half_even"
    return is_rescale or node.op.name in ("table", "bitcast")


def _has_only_scalars(node: Node) -> bool:
    operands = get_operands(node)[:1] if node.op.name == "table" else get_operands(node)
    constants = (*operands, *node.attributes.values())
    return all(item.size == 1 for item in constants if isinstance(item, np.ndarray))


def lower_table(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    x, table = get_operands(node)
    if isinstance(table, Value):
        raise FallbackError("its table is computed at run time", "make it a constant")
    if x.dtype == INT16:
        return _lower_interpolation(builder, node, stage, table)
    if stage.output is not node.output:
        return None
    if table.dtype == INT16:  # an 8-bit index selects 8 or 32 bits
        return ops.cast(ops.table(x, table.astype(INT32)), dtype=INT16)
    # The index is the result of the operation: it has the output's dtype, or int8 for int32.
    source, output = builder.create_view(x), stage.create_view(*x.shape)
    index_dtype = INT8 if output.dtype == INT32 else output.dtype
    offset = int(get_dtype_range(x.dtype)[0] - get_dtype_range(index_dtype)[0])
    source = source._replace(zero_point=max(offset, 0))
    output = output._replace(zero_point=max(-offset, 0))
    fields = {"function": ActivationFunction.LUT, "table": table.tobytes()}
    if output.dtype != INT32:
        return build_copy(output, source, **fields)
    zero = builder.create_view(np.zeros((), x.dtype))
    return build_pointwise(Operator.ADD, output, [source, zero], scale=Scale(), **fields)


def _lower_interpolation(
    builder: LayerBuilder, node: Node, stage: OutputStage, table: np.ndarray
) -> Lowered:
    x, slopes = get_operands(node)[0], np.diff(table.astype(INT32))
    if builder.is_from_model(node) and not node.check and (slopes != slopes.astype(INT16)).any():
        raise FallbackError("adjacent entries of its table differ by more than 16 bits hold")
    if stage.output is node.output:  # the hardware rounds the fraction bits away, so look up parts
        knots = ops.mul(ops.arithmetic_right_shift(ops.cast(x, dtype=INT32), _FRACTION_BITS), 128)
        indices = ops.cast(knots, dtype=INT16)
        base, slope = (
            ops.cast(
                ops.rescale(ops.table(indices, entries), multiplier=1, shift=7, dtype=INT16),
                dtype=INT32,
            )
            for entries in (table, np.pad(slopes, (0, 1)).astype(INT16))
        )
        fraction = ops.sub(ops.cast(x, dtype=INT32), ops.cast(indices, dtype=INT32))
        return ops.add(ops.mul(base, 128), ops.mul(slope, fraction))
    if (stage.scale, stage.output.dtype, stage.zero_point) != (Scale(1, _FRACTION_BITS), INT16, 0):
        return None
    entries = np.stack([table[:-1], slopes.astype(INT16)], axis=1).tobytes()
    output, source = stage.create_view(*x.shape), builder.create_view(x)
    return build_copy(output, source, function=ActivationFunction.LUT, table=entries)


def match_built_in_function(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Lower TFLite's 16-bit tanh or logistic function: a gather from a table of every result."""
    table, indices = get_operands(node)
    while reshapes := builder.match_chain(indices, "reshape"):
        (indices,) = get_operands(reshapes[0])
    narrow = builder.find_narrow_source(indices)
    if not (narrow and isinstance(table, np.ndarray) and table.shape == (1, 1 << 16, 1)):
        return None
    source, zero_point = narrow
    if (table.dtype, source.dtype, zero_point) != (INT16, INT16, -(1 << 15)):
        return None
    quantization = builder.group.op.operands[0].quantization
    input_scales = [quantization.scale] if quantization and not quantization.per_channel else []
    # The inputs of an LSTM's activations have powers of two as their scales.
    exponents = sorted(range(-3, 12), key=abs)
    for is_tanh, function in _BUILT_IN_FUNCTIONS.items():
        for scale in (
            *(Scale(*sigmoid16.compute_input_scale(is_tanh, item)) for item in input_scales),
            *(Scale(3 << max(exponent, 0), max(-exponent, 0)) for exponent in exponents),
        ):
            if np.array_equal(table.ravel(), sigmoid16.make_table(is_tanh, *scale)):
                output, view = stage.create_view(*source.shape), builder.create_view(source)
                return build_copy(
                    output, view, scale=scale, rounding=Rounding.HALF_UP, function=function
                )
    return None
