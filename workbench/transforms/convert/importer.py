"""Lowers a model of any format to core ops, and those to terms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.dtypes import FLOAT32, FLOATS, INT32
from workbench.core.graph import Group, LazyTranspose, Node, Operand, Value
from workbench.core.shape_checks import replace_dim
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.graph import Network, Op, Tensor
from workbench.lowering.context import DataDependentError
from workbench.lowering.lowerer import Lowerer, get_declared_spec
from workbench.transforms.convert import terms
from workbench.transforms.convert.scales import is_valid_for_builtins
from workbench.transforms.convert.terms import CONVOLUTIONS, SourceTensor, Term, TermGraph

_NON_BROADCASTING_OPS = ("table", "gather", "scatter", "matmul", "concat", "custom_call")


@dataclass
class LoweredModel:
    """A model's core ops, and why any model op has none. Such an op's outputs are placeholders."""

    network: Network
    lowerer: Lowerer
    groups: list[Group]
    refusals: dict[Op, str]


def lower_model(network: Network) -> LoweredModel:
    """Lower the main graph at its current shapes, going on past each unsupported op."""
    graph, lowerer = network.main, Lowerer(network)
    model = LoweredModel(network, lowerer, [], {})
    for tensor in graph.inputs:
        lowerer.add_input(tensor, get_declared_spec(tensor))
    unknown_shape_tensors: set[Tensor] = set()
    for op_group in lowerer.format.get_op_groups(network, graph):
        op = op_group.op
        try:
            if any(tensor.is_variable for tensor in (*op.operands, *op.outputs)):
                raise UnsupportedError("it uses a variable. Pass state as an input and an output.")
            if lowerer.get_lowering(op) is None:
                raise UnsupportedError("Workbench does not implement this op.")
            if unknown_shape_tensors.isdisjoint(op.operands):
                model.groups.append(lowerer.add_op_group(op_group, lambda _: False))
                continue
        except DataDependentError as error:
            remedy = "The converted model has fixed shapes and no control flow."
            model.refusals[op] = f"{str(error).removeprefix(f'{op}: ')} {remedy}"
        except UnsupportedError as error:
            model.refusals[op] = str(error).removeprefix(f"{op}: ")
        except InvalidModelError as error:
            if not model.refusals:  # after a refusal, shapes are only as declared
                lowerer.add_dynamic_shape_hint(error, graph)
                raise
        for tensor in op.outputs:
            lowerer.add_placeholder(tensor, get_declared_spec(tensor))
        unknown_shape_tensors.update(tensor for tensor in op.outputs if not tensor.is_static)
    return model


def get_converted_dtype(dtype: np.dtype) -> np.dtype:
    """Return float32 for every float type of 16 bits or more, as it has the only kernels."""
    return FLOAT32 if dtype in FLOATS and dtype.itemsize > 1 else dtype


def import_terms(model: LoweredModel) -> TermGraph:
    """Return the terms of `model`. The outputs of refused ops are further "input" terms."""
    graph, values = model.network.main, dict[Value, Term]()
    ordered: list[Term] = []

    def get_term(operand: Any) -> Any:
        if isinstance(operand, np.ndarray):
            return terms.make_constant(operand, get_converted_dtype(operand.dtype))
        if isinstance(operand, LazyTranspose):
            return terms.transpose(get_term(operand.source), operand.perms)
        if isinstance(operand, Value) and operand not in values:
            values[operand] = Term("input", (), operand.shape, get_converted_dtype(operand.dtype))
            ordered.append(values[operand])
        return values[operand] if isinstance(operand, Value) else operand

    def set_source(tensor: Tensor, operand: Operand | LazyTranspose) -> None:
        stored, perms = operand if isinstance(operand, LazyTranspose) else (operand, None)
        if isinstance(stored, Value):
            term = get_term(stored)
            if tensor.quantization and is_valid_for_builtins(tensor.quantization, term.dtype):
                term.quantization = term.quantization or tensor.quantization
            term.source = term.source or SourceTensor(
                tensor, stored.shape, perms or (*range(stored.ndim),)
            )

    for tensor in graph.inputs:
        set_source(tensor, model.lowerer.values[tensor])
    for group in model.groups:
        for node in group.nodes:
            for value in node.outputs:
                term = values[value] = _import_value(node, value, get_term)
                term.origin = term.origin or group.op
                ordered.append(term)
        computed = [values[n.output] for n in group.nodes if n.op.name not in terms.VIEWS]
        for term in computed[-1:]:  # in a float chain, such as a layer and its activation
            if term.dtype == FLOAT32 and term.op not in CONVOLUTIONS and term.origin is group.op:
                term.origin = group.members[-1] if len(group.members) > 1 else group.op
        for tensor, operand in group.results.items():
            set_source(tensor, operand)
    inputs, outputs = (
        [get_term(model.lowerer.get_lazy_operand(tensor)) for tensor in side]
        for side in (graph.inputs, graph.outputs)
    )
    result = TermGraph(inputs, outputs, ordered)
    result.rewrite(lambda _: None)  # schedules the terms that the composites created
    return result


def _import_value(node: Node, value: Value, get_term: Callable[[Any], Any]) -> Term:
    for call in value.calls:
        if term := _COMPOSITES[call.name](*map(get_term, call.arguments), **call.keywords):
            return terms.reshape(term, value.shape)
    name, inputs = node.op.name, list(map(get_term, node.inputs))
    dtype = get_converted_dtype(value.dtype)
    attributes = {key: item for key, item in node.attributes.items() if key != "nan_mode"}
    if "dtype" in attributes:
        attributes["dtype"] = dtype
    if name == "reshape":
        return terms.reshape(inputs[0], value.shape)
    if name == "slice":
        axes = zip(attributes["start"], value.shape, attributes["step"] or [1] * value.ndim)  # noqa: B905
        ranges = (range(start, start + size * step, step) for start, size, step in axes)
        return terms.slice_axes(inputs[0], dict(enumerate(ranges)))
    if name == "concat":
        return terms.concatenate(inputs, attributes["axis"])
    if name.startswith("reduce_") or name == "argmax":
        return terms.reshape(_reduce(name, inputs[0], attributes["axis"], dtype), value.shape)
    if name == "resize":
        name = f"resize_{attributes.pop('mode')}"
    elif name in CONVOLUTIONS:
        inputs[1:] = _normalize_weights(name, inputs[1], inputs[2], value.shape[-1], dtype)
    elif name not in _NON_BROADCASTING_OPS and len(inputs) > 1:
        inputs = [x if x.shape else terms.reshape(x, (1,) * value.ndim) for x in inputs]
    return Term(name, tuple(inputs), value.shape, dtype, attributes)


def _reduce(name: str, x: Term, axis: int, dtype: np.dtype) -> Term:
    term = terms.apply_reduction(name, x, [axis])
    term.dtype = dtype
    return term


def _normalize_weights(
    name: str, weight: Term, bias: Term | None, channel_count: int, dtype: np.dtype
) -> list[Term]:
    """Return the weights in TFLite's shape, and a bias with one entry for each channel."""
    if name == "depthwise_conv2d":
        weight = terms.reshape(weight, (1, *weight.shape[:2], channel_count))
    if bias is None or bias.shape != (channel_count,):
        zeros = terms.make_constant(np.zeros(channel_count, dtype))
        bias = terms.apply_elementwise("add", bias, zeros) if bias else zeros
    return [weight, bias]


def _import_gather(x: Term, indices: Term, axis: int, batch_axes: int = 0) -> Term | None:
    if math.prod(x.shape[:batch_axes]) != 1:
        return None
    return terms.take(x, terms.reshape(indices, [math.prod(indices.shape)]), axis)


def _import_mirror_pad(x: Term, padding: Sequence[Sequence[int]], mode: str) -> Term | None:
    axes = list(zip(x.shape, padding, strict=True))
    if mode != "reflect" or any(max(sides) >= size for size, sides in axes):
        return None
    padded = terms.pad(x, padding, 0)
    return Term("mirror_pad", (x,), padded.shape, x.dtype, padded.attributes)


def _import_scatter(x: Term, indices: Term, updates: Term) -> Term | None:
    """Concatenate, where constant `indices` replace consecutive slices along one axis."""
    if indices.data is None or not indices.data.size:
        return None
    coordinates = indices.data.reshape(-1, indices.shape[-1])
    first, sizes = coordinates[0], coordinates[-1] + 1 - coordinates[0]
    if sizes.min() < 1 or sizes.prod() != len(coordinates):
        return None
    partial_axes = np.flatnonzero(sizes != x.shape[: len(sizes)]).tolist() or [0]
    is_box = np.array_equal(coordinates, np.indices(sizes).reshape(len(sizes), -1).T + first)
    if not is_box or len(partial_axes) > 1 or first.min() < 0:
        return None
    axis = partial_axes[0]
    start, stop = int(first[axis]), int(first[axis] + sizes[axis])
    before, after = (
        terms.slice_axes(x, {axis: part}) for part in (range(start), range(stop, x.shape[axis]))
    )
    middle = terms.reshape(updates, replace_dim(x.shape, axis, stop - start))
    return terms.concatenate([before, middle, after], axis)


def _import_block_op(name: str, x: Term, block: int) -> Term:
    batch, height, width, channels = x.shape
    shape = (batch, height // block, width // block, channels * block**2)
    if name == "depth_to_space":
        shape = (batch, height * block, width * block, channels // block**2)
    return Term(name, (x,), shape, x.dtype, {"block_size": block})


def _import_local_normalization(x: Term, axis: int, size: int, **factors: float) -> Term | None:
    attributes = {"axis": axis, "radius": size // 2, **factors}
    return Term("local_normalization", (x,), x.shape, x.dtype, attributes) if size % 2 else None


def _import_log_softmax(x: Term, axes: Sequence[int]) -> Term | None:
    return (
        Term("log_softmax", (x,), x.shape, x.dtype, {"axis": axes[0]}) if len(axes) == 1 else None
    )


def _import_softplus(x: Term) -> Term:
    apply = terms.apply_elementwise
    tail = apply("log", apply("add", apply("exp", apply("negate", apply("abs", x))), 1))
    return apply("add", apply("maximum", x, 0), tail)


# By the name of a `composite` function: the term for a call, or None to use its decomposition.
_COMPOSITES: dict[str, Callable[..., Term | None]] = {
    "argmin": lambda x, axis: _reduce("argmin", x, axis, INT32),
    "cast_toward_zero": lambda x, dtype: terms.cast(x, get_converted_dtype(np.dtype(dtype))),
    "compute_log_softmax": _import_log_softmax,
    "depth_to_space": lambda x, block: _import_block_op("depth_to_space", x, block),
    "floor_mod": lambda a, b: terms.apply_elementwise("floor_mod", a, b),
    "gather_along_axis": _import_gather,
    "leaky_relu": lambda x, slope: (
        terms.apply_elementwise("prelu", x, slope) if x.dtype == FLOAT32 else None
    ),
    "mirror_pad": _import_mirror_pad,
    "normalize_locally": _import_local_normalization,
    "scatter_nd": _import_scatter,
    "softplus": _import_softplus,
    "space_to_depth": lambda x, block: _import_block_op("space_to_depth", x, block),
}
