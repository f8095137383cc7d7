"""Lowering of core ops to the NPU's operations. What cannot be bit-exact falls back to the CPU."""

from collections.abc import Callable

from workbench.backends.byte_functions import POINTWISE_OPS
from workbench.backends.npu.layers import Layer
from workbench.backends.npu.lowering import elementwise, movement, pooling, rescale, tables
from workbench.backends.npu.lowering.builder import (
    NARROW_DTYPES,
    NPU_DTYPES,
    QUANTIZE_REMEDY,
    FallbackError,
    LayerBuilder,
    Lowered,
    OutputStage,
    Rule,
    get_operands,
)
from workbench.backends.npu.lowering.strides import legalize_strides
from workbench.core.dtypes import INT64
from workbench.core.graph import Group, Node, Value

_VARIABLE_OP_TYPES = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE")


def _lower_gather(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    built_in = tables.match_built_in_function(builder, node, stage)
    return movement.lower_gather(builder, node, stage) if built_in is None else built_in


_MOVEMENT_RULES: dict[str, Rule] = {
    "reshape": movement.lower_as_alias,
    "concat": movement.lower_concat,
    "gather": _lower_gather,
    "pad": movement.lower_pad,
    "reverse": movement.lower_reverse,
    "slice": movement.lower_slice,
    "tile": movement.lower_tile,
    "transpose": movement.lower_transpose,
}
_RULES: dict[str, Rule] = {
    **_MOVEMENT_RULES,
    **rescale.STAGED_RULES,
    **dict.fromkeys(("minimum", "maximum", "clz"), elementwise.lower_unscaled),
    "argmax": pooling.lower_argmax,
    "avg_pool2d": pooling.lower_average_pool,
    "bitcast": movement.lower_as_alias,
    "bitwise_not": elementwise.lower_bitwise_not,
    "cast": rescale.lower_cast,
    "clamp": elementwise.lower_clamp,
    "logical_left_shift": elementwise.lower_left_shift,
    "max_pool2d": pooling.lower_max_pool,
    "negate": elementwise.lower_negate,
    "reduce_max": pooling.lower_reduce_max,
    "reduce_min": pooling.lower_reduce_min,
    "rescale": rescale.lower_rescale,
    "resize": movement.lower_resize,
    "select": elementwise.lower_select,
}


def lower_group(
    group: Group, get_storage: Callable[[Value], Value]
) -> tuple[list[Layer], dict[Value, Value]]:
    """Return the layers of `group`, and for each of its outputs the value whose bytes hold it.

    Args:
        group: The group to lower.
        get_storage: Returns the value whose bytes hold an input of the group.

    Raises:
        FallbackError: The NPU cannot compute the group exactly.
    """
    _check_group(group)
    try:
        return _lower_outputs(LayerBuilder(group, get_storage, _lower_to_legal_strides))
    except FallbackError as error:
        if group.op.type == "DIV":  # `error` names only one step of its fixed-point reciprocal
            raise _create_division_error() from error
        is_quantized = all(value.dtype in NARROW_DTYPES for value in group.inputs)
        if is_quantized and error.remedy == QUANTIZE_REMEDY:
            raise FallbackError(error.reason) from error
        raise


def _create_division_error() -> FallbackError:
    return FallbackError("the NPU has no division", "multiply by a reciprocal")


def _lower_outputs(builder: LayerBuilder) -> tuple[list[Layer], dict[Value, Value]]:
    group = builder.group
    for node in group.nodes if any(tensor.is_variable for tensor in group.op.operands) else ():
        # A recurrent op is unrolled. Storing its narrow results in order keeps the recursion short.
        if node.output.dtype in NARROW_DTYPES and node.op.name == "rescale":
            builder.store(builder.values[node.output])
    storage = {value: builder.store(builder.values[value]) for value in group.outputs}
    live_values, live_layers = set(storage.values()), []
    for layer in reversed(builder.layers):  # a rule may have stored an operand and then declined
        if layer.output in live_values:
            live_layers.append(layer)
            live_values.update(layer.inputs)
    return live_layers[::-1], storage


def _lower_to_legal_strides(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    lowered = _lower_node(builder, node, stage)
    return legalize_strides(builder, lowered) if isinstance(lowered, list) else lowered


def _lower_node(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    if table := tables.tabulate_expression(builder, node):
        return table
    if node.op.name in _RULES:
        return _RULES[node.op.name](builder, node, stage)
    if node.op.name == "intdiv":
        raise _create_division_error()
    if (dtype := get_operands(node)[0].dtype).kind == "f":
        raise FallbackError(f"its format defines it in {dtype}; the NPU has only integers")
    raise FallbackError(f"the NPU has no {node.op.name} operation")


def _check_group(group: Group) -> None:
    # Constraints with no remedy come first: quantizing does not bring a sort to the NPU.
    names = {node.op.name for node in group.nodes}
    if unknown := sorted(names - _RULES.keys() - POINTWISE_OPS):
        is_custom = "custom_call" in unknown
        raise FallbackError(
            "it is a custom op" if is_custom else f"the NPU has no {unknown[0]} operation"
        )
    if group.op.type in _VARIABLE_OP_TYPES:
        raise FallbackError("it uses a variable, which the CPU's runtime holds")
    if names and group.op.subgraphs:
        raise FallbackError("it calls a subgraph")
    dtypes = {value.dtype for value in group.outputs} - ({INT64} if "argmax" in names else set())
    dtypes.update(value.dtype for value in group.inputs)
    for dtype in sorted(dtypes.difference(NPU_DTYPES), key=str):
        if dtype.kind in "biu":
            raise FallbackError(
                f"it has {dtype} tensors; the NPU holds int8, uint8, int16 and int32"
            )
        if names <= {"quantize", "dequantize", "cast", *_MOVEMENT_RULES} and len(dtypes) > 1:
            raise FallbackError(
                f"it converts between {dtype} and integers",
                "give the model, and each op beside this one, integer inputs and outputs",
            )
        raise FallbackError(f"it works on {dtype}; the NPU has only integers", QUANTIZE_REMEDY)
    if any(value.size == 0 for value in (*group.inputs, *(node.output for node in group.nodes))):
        raise FallbackError("it has a tensor with no elements")
    if "clz" in names and len(group.inputs) > 1:  # the first step of a fixed-point reciprocal
        raise _create_division_error()
