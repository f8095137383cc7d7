"""Instruction selection for elementwise ops, reductions and data movement."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.dtypes import BOOL, FLOAT32, INT8, INT16, INT32, INT64, UINT8
from workbench.core.shape_checks import replace_dim
from workbench.errors import UnsupportedError
from workbench.graph import Tensor
from workbench.transforms.convert.emitter import Emitter, View
from workbench.transforms.convert.layout import MAX_PORTABLE_RANK, Layout
from workbench.transforms.convert.layout_assignment import choose_layout, read_operands
from workbench.transforms.convert.terms import Term, get_scalar
from workbench.transforms.convert.windows import get_zero_value

EmitFunction = Callable[[Emitter, Term], View]
EMIT_FUNCTIONS: dict[str, EmitFunction] = {}

ELEMENT_DTYPES = (FLOAT32, INT8, UINT8, INT16, INT32, INT64, BOOL)
_F, _FI, _FIL = (FLOAT32,), (FLOAT32, INT32), (FLOAT32, INT32, INT64)
_MAX_BROADCAST_RANK = 5
# Each op's builtin, and the dtypes that it takes without quantization.
_BUILTINS: dict[str, tuple[str, tuple[np.dtype, ...]]] = {
    **{
        name: (name.upper(), dtypes)
        for dtypes, names in {
            _F: "atan2 ceil cos elu exp floor hard_swish log relu relu6 round rsqrt sin sqrt tanh",
            _FI: "abs cumsum div floor_mod pow",
            _FIL: "add greater greater_equal maximum minimum mul reduce_max reduce_min sub",
            (*_FIL, BOOL): "equal not_equal",
            (BOOL,): "logical_and logical_not logical_or reduce_all reduce_any",
            ELEMENT_DTYPES: "dequantize quantize",
        }.items()
        for name in names.split()
    },
    "argmax": ("ARG_MAX", (*_FI, INT8)),
    "argmin": ("ARG_MIN", (*_FI, INT8)),
    "convert": ("CAST", ELEMENT_DTYPES),
    "gelu": ("GELU", _F),
    "gelu_tanh": ("GELU", _F),
    "intdiv": ("DIV", (INT32,)),
    "mean": ("MEAN", _F),
    "negate": ("NEG", _FIL),
    "prelu": ("PRELU", _F),
    "reduce_product": ("REDUCE_PROD", _FIL),
    "reduce_sum": ("SUM", _FIL),
    "requantize": ("QUANTIZE", ELEMENT_DTYPES),
    "select": ("SELECT_V2", ELEMENT_DTYPES),
    "sigmoid": ("LOGISTIC", _F),
}
_REDUCTIONS = [name for name in _BUILTINS if name.startswith(("reduce_", "arg", "mean"))]


def emits(*op_names: str) -> Callable[[EmitFunction], EmitFunction]:
    def register(function: EmitFunction) -> EmitFunction:
        EMIT_FUNCTIONS.update(dict.fromkeys(op_names, function))
        return function

    return register


def check_dtype(term: Term, builtin: str, dtypes: tuple[np.dtype, ...] = _F) -> None:
    """Refuse `term` unless its data has one of `dtypes`, or it is a quantized op."""
    dtype = term.inputs[term.op == "select"].dtype
    if dtype not in dtypes and not (term.quantization and term.inputs[0].quantization):
        raise UnsupportedError(f"TFLite's {builtin} does not take plain {dtype} values.")


def _get_builtin(term: Term) -> str:
    builtin, dtypes = _BUILTINS[term.op]
    check_dtype(term, builtin, dtypes)
    if term.attributes.get("shift"):
        raise UnsupportedError("TFLite has no fixed-point multiplication of int32 values.")
    return builtin


@emits(*_BUILTINS)
def _emit_elementwise(emitter: Emitter, term: Term) -> View:
    builtin, operands, attributes = _get_builtin(term), term.inputs, dict[str, Any]()
    if term.op == "prelu" and operands[0].shape == term.shape:
        slope = get_scalar(operands[1]) if operands[1].dtype == FLOAT32 else None
        if slope is not None and slope > 0:  # its integer kernel takes no negative alpha
            builtin, operands, attributes = "LEAKY_RELU", operands[:1], {"alpha": slope}
    elif term.op == "gelu_tanh":
        attributes = {"approximate": True}
    if term.op == "dequantize" and not emitter.consumers[term]:  # reorder the narrower type
        layout = emitter.preferred_layouts[term]
        inputs = [emitter.get_tensor(operands[0], layout)]
        return emitter.add_result(builtin, inputs, layout, layout.stored_shape)
    layout = choose_layout(emitter, term)
    inputs, shape, _ = read_operands(emitter, layout, operands, term.shape)
    if len(shape) > _MAX_BROADCAST_RANK - (term.op in ("prelu", "select")):
        raise UnsupportedError(f"TFLite's {builtin} cannot broadcast in {len(shape)} dimensions.")
    return emitter.add_result(builtin, inputs, layout, shape, **attributes)


@emits(*_REDUCTIONS)
def _emit_reduction(emitter: Emitter, term: Term) -> View:
    (x,), builtin, axes = term.inputs, _get_builtin(term), term.attributes["axes"]
    is_index = term.op.startswith("arg")
    layout = emitter.get_layout(x).merge_digits(axes if is_index else ())
    (tensor,), shape, dims = read_operands(emitter, layout, [x], term.shape, axes * is_index)
    reduced = [*dims.values()] or [d for d, size in enumerate(shape) if size != tensor.shape[d]]
    squeezed = tuple(size for dim, size in enumerate(shape) if dim not in reduced)
    layout = layout.resize(term.shape)
    if is_index:
        return emitter.add_result(builtin, [tensor, reduced[0]], layout, squeezed)
    keep_dims = get_consumed_shape(emitter, term) != squeezed
    shape = shape if keep_dims else squeezed
    return emitter.add_result(builtin, [tensor, reduced], layout, shape, keep_dims=keep_dims)


def get_consumed_shape(emitter: Emitter, term: Term) -> tuple[int, ...]:
    """Return the shape of `term` after any reshape that is its only use."""
    while len(consumers := emitter.consumers[term]) == 1 and term.use_count == 1:
        if consumers[0].op == "reshape":
            return consumers[0].shape
        if len(consumers[0].inputs) > 1 or consumers[0].shape != term.shape:
            break
        term = consumers[0]
    return term.shape


@emits("reshape")
def _emit_reshape(emitter: Emitter, term: Term) -> View:
    (x,) = term.inputs
    if x.data is None and (layout := emitter.get_layout(x).reshape(term.shape)):
        return View(emitter.views[x].tensor, layout)
    return View(emitter.get_tensor(x), Layout.create(term.shape))


@emits("transpose")
def _emit_transpose(emitter: Emitter, term: Term) -> View:
    (x,) = term.inputs
    tensor, layout = emitter.views.get(x) or (emitter.get_tensor(x), Layout.create(x.shape))
    return View(tensor, layout.transpose(term.attributes["perms"]))


@emits("reinterpret")
def _emit_copy(emitter: Emitter, term: Term) -> View:
    tensor, layout = emitter.views[term.inputs[0]]
    return View(emitter.copy(tensor, tensor.shape, term), layout)


def _read_along_axes(
    emitter: Emitter, term: Term, axes: list[int]
) -> tuple[list[Tensor], Layout, tuple[int, ...], dict[int, int]]:
    """Return the data operands, the result's layout and shape, and each axis's dimension."""
    layout = choose_layout(emitter, term, axes)
    inputs, shape, dims = read_operands(emitter, layout, term.data_inputs, term.shape, axes)
    if len(shape) > _MAX_BROADCAST_RANK:
        raise UnsupportedError(f"TFLite's op takes at most 5 dimensions, not {len(shape)}.")
    return inputs, layout, shape, dims


@emits("concat", "reverse", "cumsum", "broadcast")
def _emit_along_axis(emitter: Emitter, term: Term) -> View:
    axis = term.attributes.get("axis", 1)
    inputs, layout, shape, dims = _read_along_axes(emitter, term, [axis])
    if term.op == "concat":
        return emitter.add_result("CONCATENATION", inputs, layout, shape, axis=dims[axis])
    builtin, operand = {
        "reverse": ("REVERSE_V2", [dims[axis]]),
        "broadcast": ("BROADCAST_TO", shape),
    }.get(term.op) or (_get_builtin(term), dims[axis])
    return emitter.add_result(builtin, [*inputs, operand], layout, shape)


def _list_changed_axes(term: Term) -> list[int]:
    return [axis for axis, size in enumerate(term.inputs[0].shape) if size != term.shape[axis]]


@emits("pad", "mirror_pad")
def _emit_pad(emitter: Emitter, term: Term) -> View:
    inputs, layout, shape, dims = _read_along_axes(emitter, term, _list_changed_axes(term))
    padding = np.zeros((len(shape), 2), INT32)
    for axis, dim in dims.items():
        padding[dim] = term.attributes["padding"][axis]
    if term.op == "mirror_pad":
        check_dtype(term, "MIRROR_PAD", (*_FIL, INT8, UINT8))
        return emitter.add_result("MIRROR_PAD", [*inputs, padding], layout, shape, mode="REFLECT")
    if term.attributes["value"] == get_zero_value(term):
        return emitter.add_result("PAD", [*inputs, padding], layout, shape)
    value = emitter.add_constant(np.array(term.attributes["value"], term.dtype), term.quantization)
    return emitter.add_result("PADV2", [*inputs, padding, value], layout, shape)


def _find_partition(emitter: Emitter, term: Term) -> list[Term]:
    """Return the slices, `term` among them, that split its operand along one axis, or []."""
    (x,), axes = term.inputs, _list_changed_axes(term)
    if len(axes) != 1 or x.dtype == BOOL:
        return []
    (axis,), parts = axes, {}
    for other in (*emitter.consumers[x], term):
        if other.op == "slice" and other not in emitter.views:
            ranges = other.attributes["ranges"]
            if replace_dim(ranges, axis, range(x.shape[axis])) == tuple(map(range, x.shape)):
                parts[ranges[axis].start] = other
    partition, start = [], 0
    while (part := parts.get(start)) and part.attributes["ranges"][axis].step == 1:
        partition.append(part)
        start += part.shape[axis]
    return partition if start == x.shape[axis] and term in partition else []


@emits("slice")
def _emit_slice(emitter: Emitter, term: Term) -> View:
    ranges, partition = term.attributes["ranges"], _find_partition(emitter, term)
    axes = [axis for axis, size in enumerate(term.inputs[0].shape) if ranges[axis] != range(size)]
    (x,), layout, shape, dims = _read_along_axes(emitter, term, axes)
    if partition:
        ((axis, dim),) = dims.items()
        sizes = [part.shape[axis] for part in partition]
        squeezed = shape[:dim] + shape[dim + 1 :]
        is_unstack = set(sizes) == {1} and len(get_consumed_shape(emitter, term)) < len(shape)
        shapes = [squeezed if is_unstack else replace_dim(shape, dim, size) for size in sizes]
        outputs = list(map(emitter.add_tensor, shapes, partition, strict=True))
        for part, tensor in zip(partition, outputs, strict=True):
            emitter.views[part] = View(tensor, layout.resize(part.shape))
        if is_unstack:
            emitter.add_op("UNPACK", [x], outputs, axis=dim)
        elif len(set(sizes)) == 1:
            emitter.add_op("SPLIT", [dim, x], outputs, num_splits=len(sizes))
        else:
            emitter.add_op("SPLIT_V", [x, sizes, dim], outputs)
        return emitter.views[term]
    stored = list(map(range, x.shape))
    for axis, dim in dims.items():
        stored[dim] = ranges[axis]
    starts, steps = [r.start for r in stored], [r.step for r in stored]
    if set(steps) == {1}:
        return emitter.add_result("SLICE", [x, starts, shape], layout, shape)
    stops = [r[-1] + (1 if r.step > 0 else -1) for r in stored]
    end_mask = sum(1 << dim for dim, stop in enumerate(stops) if stop < 0)
    inputs = [x, starts, stops, steps]
    return emitter.add_result("STRIDED_SLICE", inputs, layout, shape, end_mask=end_mask)


@emits("take")
def _emit_take(emitter: Emitter, term: Term) -> View:
    axis, indices = term.attributes["axis"], term.inputs[1]
    (x,), layout, shape, dims = _read_along_axes(emitter, term, [axis])
    if indices.data is not None:
        index_tensor = emitter.add_constant(indices.data.astype(INT32))
    else:
        found = emitter.find_tensor(indices, Layout.create(indices.shape))
        is_usable = found and len(found.shape) + len(shape) - 1 <= MAX_PORTABLE_RANK
        index_tensor = found if found and is_usable else emitter.get_tensor(indices)
    shape = (*shape[: dims[axis]], *index_tensor.shape, *shape[dims[axis] + 1 :])
    return emitter.add_result("GATHER", [x, index_tensor], layout, shape, axis=dims[axis])


@emits("gather")
def _emit_batched_gather(emitter: Emitter, term: Term) -> View:
    x, indices = map(emitter.get_tensor, term.inputs)
    layout = Layout.create(term.shape)
    return emitter.add_result("GATHER", [x, indices], layout, term.shape, axis=1, batch_dims=1)


def read_rows(emitter: Emitter, x: Term, layout: Layout, depth: int) -> Tensor:
    """Return `x` in `layout`, with `depth` as its last dimension, reshaped only if needed."""
    found = emitter.find_tensor(x, layout)
    for shape in (found.shape if found else (), layout.stored_shape):
        if shape[-1:] == (depth,) and len(shape) <= MAX_PORTABLE_RANK:
            return emitter.get_tensor(x, layout, shape)
    return emitter.get_tensor(x, layout, (math.prod(x.shape) // depth, depth))


@emits("softmax", "log_softmax", "local_normalization", "argsort")
def _emit_along_last_dim(emitter: Emitter, term: Term) -> View:
    (x,), attributes = term.inputs, dict(term.attributes)
    axis, is_symmetric = attributes["axis"], term.op.endswith("softmax")
    layout = emitter.get_layout(x).merge_digits([] if is_symmetric else [axis]).move_innermost(axis)
    if term.op == "local_normalization":  # its kernel takes only 4 dimensions
        shape = (1, 1, 1, *layout.stored_shape)[-3:]
        rows = emitter.get_tensor(x, layout, (math.prod(x.shape) // math.prod(shape), *shape))
        options = {name: attributes[name] for name in ("radius", "bias", "alpha", "beta")}
        builtin = "LOCAL_RESPONSE_NORMALIZATION"
        return emitter.add_result(builtin, [rows], layout, rows.shape, **options)
    rows = read_rows(emitter, x, layout, x.shape[axis])
    if is_symmetric:
        options = {"beta": attributes["beta"]} if term.op == "softmax" else {}
        return emitter.add_result(term.op.upper(), [rows], layout, rows.shape, **options)
    check_dtype(term, "TOPK_V2", (*_FIL, INT8, UINT8) if attributes["descending"] else _F)
    if not attributes["descending"]:
        rows = emitter.add_op("NEG", [rows], [emitter.add_tensor(rows.shape, rows)])
    shape = (*rows.shape[:-1], term.shape[axis])
    outputs = [emitter.add_tensor(shape, rows), emitter.add_tensor(shape, term)]
    emitter.add_op("TOPK_V2", [rows, term.shape[axis]], outputs)
    return View(outputs[1], layout.resize(term.shape))
