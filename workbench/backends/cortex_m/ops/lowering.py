"""Instruction selection: from the values that must be stored backwards, one layer for each."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.backends.byte_functions import POINTWISE_OPS, ChainFinder
from workbench.backends.cortex_m.layers import Layer
from workbench.backends.cortex_m.ops import formulas
from workbench.backends.cortex_m.ops.elementwise import create_elementwise
from workbench.backends.cortex_m.ops.expression import (
    LANE_DTYPES,
    Expression,
    is_per_channel,
    is_supported,
)
from workbench.backends.cortex_m.ops.movement import MOVEMENT_OPS, create_movement
from workbench.backends.cortex_m.ops.pooling import create_pool, create_window_sum, is_window_sum
from workbench.backends.cortex_m.ops.reduction import REDUCTION_OPS, match_reduction
from workbench.backends.cortex_m.ops.resize import create_gather, create_resize
from workbench.backends.cortex_m.refusals import make_dtype_error, make_missing_kernel_error
from workbench.core import ops
from workbench.core.dtypes import FLOATS, INT8, INT16, INT32, UINT8, get_dtype_range
from workbench.core.graph import CoreGraph, Group, Node, Operand, Value
from workbench.core.range_analysis import get_range, propagate_ranges
from workbench.errors import UnsupportedError

_BYTE_DTYPES = (INT8, UINT8)
_RULES: dict[str, Callable[[Group, Node], Layer]] = {
    **dict.fromkeys(MOVEMENT_OPS, create_movement),
    **dict.fromkeys(("avg_pool2d", "max_pool2d"), create_pool),
    "gather": create_gather,
    "resize": create_resize,
}
_COVERED_OPS = {*_RULES, *POINTWISE_OPS, *REDUCTION_OPS, "reshape", "depthwise_conv2d"}


def fuse_tables(graph: CoreGraph) -> dict[Group, list[Layer]]:
    """Return the layers of each group in a chain that is one table, such as x × sigmoid(x).

    The last group of a chain has the table, and the others have no layer.
    """
    fusible_groups = list(filter(_is_fusible, graph.groups))
    chains = ChainFinder(graph, fusible_groups)
    layers: dict[Group, list[Layer]] = {}
    for group in reversed(fusible_groups):
        (output,) = group.outputs
        source, members = chains.find_longest_chain(output)
        if members and group not in layers:
            nodes = [node for member in members for node in member.nodes]
            with suppress(UnsupportedError):  # the member that fails is then refused by itself
                lookup = formulas.create_lookup(Expression(nodes, [source], output))
                layers |= {member: [] for member in members}
                layers[group] = [create_elementwise(group, lookup, [source], output)]
    return layers


def _is_fusible(group: Group) -> bool:
    return (
        len(group.outputs) == 1
        and all(_is_tabulable(node) and not _list_array_operands(node) for node in group.nodes)
        and all(value.shape == group.outputs[0].shape for value in group.inputs)
        and group.outputs[0].size > 0
        and group.outputs[0].dtype.itemsize <= 4
    )


def _is_tabulable(node: Node) -> bool:
    has_variable_table = node.op.name == "table" and isinstance(node.inputs[1], Value)
    return node.op.name in POINTWISE_OPS and not (is_per_channel(node) or has_variable_table)


def _is_reducible(node: Node) -> bool:
    is_reduction = node.op.name in REDUCTION_OPS and node.output.dtype in LANE_DTYPES
    return is_reduction or is_supported(node)


def _list_array_operands(node: Node) -> list[int]:
    """Return the indices of the constant operands of a pointwise `node` that are not scalars."""
    operands = node.inputs[:1] if node.op.name == "table" else node.inputs
    return [i for i, x in enumerate(operands) if isinstance(x, np.ndarray) and x.size > 1]


def lower_nodes(group: Group, nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Layer]:
    """Return the layers that compute `outputs` by `nodes`, some or all of those of `group`.

    The result of a reshape is not stored: it is an alias of the reshape's input.

    Raises:
        UnsupportedError: No kernel computes one of `nodes`.
    """
    for name in (node.op.name for node in nodes if node.op.name not in _COVERED_OPS):
        raise make_missing_kernel_error("custom ops" if name == "custom_call" else name)
    propagate_ranges(nodes)
    selector, layers = _Selector(group, nodes, outputs), []
    for node in reversed(nodes):
        if selector.stored.isdisjoint(node.outputs):
            continue
        if node.op.name == "reshape":
            selector.stored.update(_list_variables(node))
        else:
            layers.append(selector.select_layer(node))
            selector.stored.update(item.value for item in layers[-1].inputs)
    return layers[::-1]


class _Match(NamedTuple):
    """An expression and, for each of its inputs, that value or the constant that it stands for."""

    expression: Expression
    operands: list[Operand]

    @property
    def only_input(self) -> Value | None:
        """The only operand, if there is just one and no node broadcasts it."""
        nodes, (first, *others) = self.expression.nodes, self.expression.inputs
        return None if others or any(node.output.size != first.size for node in nodes) else first


class _Selector:
    """Selects the layer that stores a node's output, and covers as many earlier nodes as it can."""

    def __init__(self, group: Group, nodes: Sequence[Node], outputs: Iterable[Value]) -> None:
        self.group, self.stored = group, set(outputs)
        self._producers = {value: node for node in nodes for value in node.outputs}
        self._positions = {node: position for position, node in enumerate(nodes)}

    def select_layer(self, node: Node) -> Layer:
        name, output = node.op.name, node.output
        if not output.size or (name != "concat" and not _get_first_input(node).size):
            raise UnsupportedError("it has a tensor with no elements")
        if output.dtype.itemsize <= 4:
            if name in _RULES:
                return _RULES[name](self.group, node)
            if layer := self._match_bytes(node) or self._match_integers(node):
                return layer
        if name == "quantize":
            quantization = formulas.create_quantization(node)
            return create_elementwise(self.group, quantization, _list_variables(node), output)
        raise _make_selection_error(self.group, node)

    def _match_bytes(self, node: Node) -> Layer | None:
        """Return a table for a function of one byte, or an affine function of two."""
        if not _is_tabulable(node):
            return None
        match = self._collect(node, _is_tabulable)
        if node.op.name == "dequantize" and not match.only_input:
            match = self._collect(node, lambda _: False)
        source, (expression, operands) = match.only_input, match
        formula: formulas.Formula | None = None
        if source and source.dtype in _BYTE_DTYPES:
            formula = formulas.create_lookup(expression)
        elif all(isinstance(x, Value) for x in operands):
            formula = formulas.find_affine(expression)
        return create_elementwise(self.group, formula, operands, node.output) if formula else None

    def _match_integers(self, node: Node) -> Layer | None:
        if not _is_reducible(node):
            return None
        expression, _ = self._collect(node, _is_reducible, through_reshapes=True)
        if layer := match_reduction(self.group, expression):
            return layer
        if node.op.name in REDUCTION_OPS:
            return match_reduction(self.group, self._collect(node, lambda _: False).expression)
        expression, operands = match = self._collect(node, is_supported)
        producer = self._producers.get(match.only_input) if match.only_input else None
        if producer and producer.output not in self.stored:
            if producer.attributes.get("mode") == "bilinear":
                return create_resize(self.group, producer, expression)
            if is_window_sum(producer) and node.output.dtype in _BYTE_DTYPES:
                return create_window_sum(self.group, producer, expression)
        formula = formulas.Evaluation(
            input_dtypes=tuple(x.dtype for x in operands),
            output_dtype=node.output.dtype,
            data=expression.data,
            expression=expression,
        )
        return create_elementwise(self.group, formula, operands, node.output)

    def _collect(
        self, root: Node, accepts: Callable[[Node], bool], through_reshapes: bool = False
    ) -> _Match:
        """Return `root` with the nodes before it that `accepts` takes, up to stored values.

        A reshape becomes a cast to the same dtype. It is included if it only prepends axes, or with
        `through_reshapes`, for which the caller must check how the nodes broadcast.
        """
        included, pending = {root}, [root]
        while pending:
            for node in map(self._producers.get, _list_variables(pending.pop())):
                if node is None or node in included or node.output in self.stored:
                    continue
                is_reshape = node.op.name == "reshape" and (
                    through_reshapes or _prepends_axes(node)
                )
                if is_reshape or accepts(node):
                    included.add(node)
                    pending.append(node)
        nodes: list[Node] = []
        operands: dict[Value, Operand] = {}
        defined = {node.output for node in included}
        for node in sorted(included, key=self._positions.__getitem__):
            if node.op.name == "reshape":
                node = replace(node, op=ops.cast, attributes={"dtype": node.output.dtype})
            inputs = list(node.inputs)
            operands |= {x: x for x in inputs if isinstance(x, Value) and x not in defined}
            for index in _list_array_operands(node):
                constant = np.asarray(inputs[index])
                inputs[index] = value = Value(
                    constant.shape, constant.dtype, [], get_range(constant)
                )
                operands[value] = _narrow_constant(constant)
            nodes.append(replace(node, inputs=tuple(inputs)))
        return _Match(Expression(nodes, list(operands), root.output), list(operands.values()))


def _get_first_input(node: Node) -> Operand:
    assert node.inputs[0] is not None
    return node.inputs[0]


def _list_variables(node: Node) -> list[Value]:
    return [x for x in node.inputs if isinstance(x, Value)]


def _prepends_axes(reshape: Node) -> bool:
    shape = _get_first_input(reshape).shape
    return reshape.output.shape == (1,) * (reshape.output.ndim - len(shape)) + shape


def _narrow_constant(constant: np.ndarray) -> np.ndarray:
    """Return an integer `constant` in the narrowest dtype that holds its values."""
    low, high = get_range(constant)
    for dtype in (INT8, UINT8, INT16, INT32):
        if get_dtype_range(dtype)[0] <= low and high <= get_dtype_range(dtype)[1]:
            return constant.astype(dtype)
    return constant


def _make_selection_error(group: Group, node: Node) -> UnsupportedError:
    name, dtypes = node.op.name, [x.dtype for x in (*node.inputs, node.output) if x is not None]
    if name in POINTWISE_OPS and is_per_channel(node):
        return UnsupportedError(
            "it has a scale for each channel, which only a convolution's output may have"
        )
    if name == "table" and isinstance(node.inputs[1], Value):
        return UnsupportedError("its table is computed at run time; make it a constant")
    if name == "depthwise_conv2d":
        return make_missing_kernel_error("sums that are not requantized to 8 bits")
    if name in ("dequantize", "table"):
        return make_dtype_error(group, name, dtypes[0])
    return make_dtype_error(group, name, max(dtypes, key=lambda x: (x in FLOATS, x.itemsize)))
