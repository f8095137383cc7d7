"""Algebraic simplification: canonical forms, and folding of constants into weights."""

import math
from collections.abc import Sequence

import numpy as np

from workbench.core.dtypes import FLOAT32, FLOATS, get_dtype_range
from workbench.core.op_definition import CORE_OPS
from workbench.core.window import compute_output_size
from workbench.graph import Shape
from workbench.transforms.convert import terms
from workbench.transforms.convert.layout import compute_strides
from workbench.transforms.convert.terms import (
    CONVOLUTIONS,
    VIEWS,
    RuleSet,
    Term,
    apply_elementwise,
    get_scalar,
    make_constant,
)

_MAX_FOLDED_OFFSET = 16  # a larger one would cancel in the sums, and cost precision

simplify = RuleSet()


@simplify.register("add", "sub", "mul", "div", "pad", "tile", "negate")
def _fold_constants(term: Term) -> Term | None:
    if any(operand.data is None for operand in term.inputs):
        return None
    return make_constant(terms.evaluate_term(term, {}), quantization=term.quantization)


@simplify.register("reshape")
def _merge_reshapes(term: Term) -> Term | None:
    (x,) = term.inputs
    x.source = x.source or term.source  # in case a later reshape absorbs this one
    if x.op == "reshape":
        return terms.reshape(x.inputs[0], term.shape)
    return terms.reshape(x, term.shape) if x.data is not None else None


@simplify.register("slice")
def _merge_slices(term: Term) -> Term | None:
    """Slice the operand of a slice, or the parts of a concatenation."""
    (x,), ranges = term.inputs, term.attributes["ranges"]
    if x.op == "slice":
        composed = (
            range(outer[inner.start], outer[inner[-1]] + step, step)
            for outer, inner in zip(x.attributes["ranges"], ranges, strict=True)
            for step in [outer.step * inner.step]
        )
        return terms.slice_axes(x.inputs[0], dict(enumerate(composed)))
    if x.op != "concat" or ranges[axis := x.attributes["axis"]].step != 1:
        return None
    parts, offset = [], 0
    for part in x.inputs:
        start, stop = ranges[axis].start - offset, ranges[axis].stop - offset
        offset += part.shape[axis]
        if indices := range(max(start, 0), min(stop, part.shape[axis])):
            parts.append(terms.slice_axes(part, dict(enumerate(ranges)) | {axis: indices}))
    is_cheaper = len(parts) == 1 or (x.use_count == 1 and set(parts) <= set(x.inputs))
    return terms.concatenate(parts, axis) if is_cheaper else None


@simplify.register("concat")
def _flatten_concatenations(term: Term) -> Term | None:
    parts = [
        part
        for x in term.inputs
        for is_nested in [x.op == "concat" and x.attributes == term.attributes]
        for part in (x.inputs if is_nested and x.use_count == 1 else [x])
    ]
    return term.derive(*parts) if len(parts) > len(term.inputs) else None


@simplify.register("take")
def _take_by_slicing(term: Term) -> Term | None:
    x, indices = term.inputs
    if indices.data is None or not indices.data.size:
        return None
    values, axis = indices.data.tolist(), term.attributes["axis"]
    step = values[1] - values[0] if len(values) > 1 else 1
    if not (step and 0 <= min(values) <= max(values) < x.shape[axis]):
        return None
    selected = range(values[0], values[-1] + step, step)
    return terms.slice_axes(x, {axis: selected}) if values == list(selected) else None


@simplify.register("cast", "convert", "tile", "pad", "reverse", "reduce_sum", "reduce_max", "mean")
def _remove_identity(term: Term) -> Term | None:
    (x,) = term.inputs
    is_reordering = term.op == "reverse" and x.shape[term.attributes["axis"]] > 1
    return x if (x.shape, x.dtype) == (term.shape, term.dtype) and not is_reordering else None


@simplify.register("convert", "cast")
def _fold_cast(term: Term) -> Term | None:
    (x,) = term.inputs
    is_exact = x.data is not None and x.dtype not in FLOATS
    return make_constant(np.asarray(x.data).astype(term.dtype)) if is_exact else None


@simplify.register("clamp")
def _remove_unbounded_clamp(term: Term) -> Term | None:
    bounds = term.attributes["min_val"], term.attributes["max_val"]
    return term.inputs[0] if bounds == get_dtype_range(term.dtype) else None


@simplify.register("add", "mul", "maximum", "minimum")
def _move_constant_last(term: Term) -> Term | None:
    a, b = term.inputs
    return term.derive(b, a) if a.data is not None and b.data is None else None


@simplify.register("maximum", "minimum")
def _bound_by_clamping(term: Term) -> Term | None:
    x, bound = term.inputs[0], get_scalar(term.inputs[1])
    if bound is None or math.isnan(bound):
        return None
    low, high = get_dtype_range(term.dtype)
    low, high = (bound, high) if term.op == "maximum" else (low, bound)
    return apply_elementwise("clamp", x, min_val=low, max_val=high)


@simplify.register("clamp")
def _merge_clamps(term: Term) -> Term | None:
    (x,) = term.inputs
    if x.op != "clamp":
        return None
    low, high = term.attributes["min_val"], term.attributes["max_val"]
    return x.derive(**{name: min(max(bound, low), high) for name, bound in x.attributes.items()})


@simplify.register("add", "sub", "mul", "div", "maximum", "minimum", "select")
def _broadcast_implicitly(term: Term) -> Term | None:
    for index, x in enumerate(term.inputs):
        if x.op == "tile" and all(
            size in (1, tiled) for size, tiled in zip(x.inputs[0].shape, x.shape, strict=True)
        ):
            inputs = (*term.inputs[:index], x.inputs[0], *term.inputs[index + 1 :])
            if np.broadcast_shapes(*(operand.shape for operand in inputs)) == term.shape:
                return term.derive(*inputs)
    return None


@simplify.register("negate", "sub", "div", "reciprocal")
def _use_add_and_mul(term: Term) -> Term | None:
    """Prefer ADD, MUL and RSQRT, which fold into weights and have int8 kernels."""
    a, b = term.inputs[0], term.inputs[-1]
    if term.dtype != FLOAT32:
        return None
    if term.op == "negate":
        return apply_elementwise("mul", a, -1)
    if term.op == "reciprocal":
        return apply_elementwise("div", 1, a)
    if term.op == "sub":
        return None if b.data is None else apply_elementwise("add", a, -b.data)
    if b.op == "sqrt":
        return apply_elementwise("mul", a, apply_elementwise("rsqrt", b.inputs[0]))
    is_invertible = b.data is not None and (np.abs(b.data) > 1e-30).all()
    return apply_elementwise("mul", a, 1 / np.asarray(b.data)) if is_invertible else None


@simplify.register("add", "mul")
def _remove_neutral_operand(term: Term) -> Term | None:
    x, constant = term.inputs
    if constant.data is None or x.shape != term.shape or term.attributes.get("shift"):
        return None
    if term.op == "mul" and term.dtype.kind == "i" and not constant.data.any():
        return make_constant(np.zeros(term.shape, term.dtype))
    return x if (constant.data == int(term.op == "mul")).all() else None


def _reshape_operand(constant: Term, shape: Shape, new_shape: Shape) -> Term | None:
    """Return `constant` for broadcasting after a reshape, unless that changes one of its axes."""
    old_axes, new_axes = (list(zip(s, compute_strides(s), strict=True)) for s in (shape, new_shape))
    varying = [axis for axis, size in zip(old_axes, constant.shape, strict=True) if size > 1]
    if not set(varying) <= set(new_axes):
        return None
    return terms.reshape(constant, [axis[0] if axis in varying else 1 for axis in new_axes])


@simplify.register("add", "mul", "clamp", "rescale", "quantize")
def hoist_above_view(term: Term) -> Term | None:
    """Apply an op with constant parameters before a reshape or transpose, next to its producer."""
    view, *constants = term.inputs
    if view.op not in VIEWS or view.use_count > 1 or view.shape != term.shape:
        return None
    (x,) = view.inputs
    if term.dtype.itemsize > x.dtype.itemsize:  # a widening belongs to the op after it
        return None
    if any(isinstance(value, np.ndarray) for value in term.attributes.values()):
        keeps_channels = view.op == "reshape" and x.shape[-1:] == view.shape[-1:]
        if not (keeps_channels and term.op == "rescale"):
            return None
    for index, constant in enumerate(constants):
        if constant.data is None:
            return None
        if view.op == "transpose":
            constants[index] = terms.transpose(
                constant, np.argsort(view.attributes["perms"]).tolist()
            )
        elif reshaped := _reshape_operand(constant, view.shape, x.shape):
            constants[index] = reshaped
        else:
            return None
    hoisted = term.derive(x, *constants, shape=x.shape)
    return Term(view.op, (hoisted,), term.shape, term.dtype, view.attributes)


def get_channel_axis(convolution: Term) -> int:
    """Return the axis of the weights of `convolution` that indexes its output channels."""
    return 3 if convolution.op == "depthwise_conv2d" else 0


@simplify.register("add", "mul")
def _fold_affine(term: Term) -> Term | None:
    """Fold a constant term or factor into a preceding convolution, sum, ADD or MUL."""
    x, values = term.inputs[0], term.inputs[1].data
    if values is None or x.use_count > 1 or x.shape != term.shape:
        return None
    is_float, combine = term.dtype == FLOAT32, CORE_OPS[term.op]
    if not (np.isfinite(values).all() if is_float else term.op == "add"):
        return None
    if x.op in CONVOLUTIONS and values.size == math.prod(values.shape[-1:]):
        data, weight, bias = x.inputs
        if weight.data is None or bias.data is None:
            return None
        if term.op == "mul":
            trailing_axes = [1] * (len(weight.shape) - 1 - get_channel_axis(x))
            weight = make_constant(weight.data * values.reshape(-1, *trailing_axes))
        return x.derive(data, weight, make_constant(combine(bias.data, values.ravel())))
    if is_float and x.op == "reduce_sum" and term.op == "mul" and values.size == 1:
        count = math.prod(x.inputs[0].shape) // max(math.prod(x.shape), 1)
        is_mean = math.isclose(values.item() * count, 1, rel_tol=1e-6)
        return terms.apply_reduction("mean", x.inputs[0], x.attributes["axes"]) if is_mean else None
    if not (is_float and x.op in ("add", "mul") and (inner := x.inputs[1].data) is not None):
        return None
    combined, data = combine(inner, values), x.inputs[0]
    if not np.isfinite(combined).all() or combined.size > max(inner.size, values.size):
        return None
    if x.op == term.op:
        return x.derive(data, make_constant(combined))
    if term.op == "mul" and data.op == "mul" and data.inputs[1].data is not None:
        return x.derive(apply_elementwise("mul", data, values), make_constant(combined))
    return None


def _split_channel_operation(x: Term) -> tuple[Term, str, Term] | None:
    """Return `x` without a last ADD or MUL of a constant, that op's name, and that constant."""
    if x.use_count > 1 or x.op not in ("add", "mul", *VIEWS):
        return None
    source = x.inputs[0]
    if x.op not in VIEWS:
        is_constant = x.inputs[1].data is not None and source.shape == x.shape
        return (source, x.op, x.inputs[1]) if is_constant else None
    if not (inner := _split_channel_operation(source)):
        return None
    constant = _reshape_operand(inner[2], source.shape, x.shape)
    if x.op == "transpose":
        constant = terms.transpose(inner[2], x.attributes["perms"])
    return (x.derive(inner[0]), inner[1], constant) if constant else None


@simplify.register("conv2d")
def _fold_preceding_affine(term: Term) -> Term | None:
    """Fold a factor for each input channel into the weights, and without padding a term too."""
    x, weight, bias = term.inputs
    if term.dtype != FLOAT32 or term.attributes["groups"] > 1 or weight.data is None:
        return None
    if bias.data is None or not (split := _split_channel_operation(x)):
        return None
    x, op, values = split[0], split[1], np.asarray(split[2].data)
    if values.size != values.shape[-1] or not np.isfinite(values).all():
        return None
    if op == "mul":
        return term.derive(x, make_constant(weight.data * values), bias)
    if any(term.attributes["pad"]) or np.abs(values).max() > _MAX_FOLDED_OFFSET:
        return None
    offsets = (weight.data * values).sum(axis=(1, 2, 3), dtype=np.float64)
    return term.derive(x, weight, make_constant(bias.data + offsets, FLOAT32))


@simplify.register("reduce_sum", "reduce_max", "reduce_min")
def _merge_reductions(term: Term) -> Term | None:
    (x,) = term.inputs
    if x.op != term.op or x.use_count > 1:
        return None
    return term.derive(
        *x.inputs, axes=tuple(sorted({*term.attributes["axes"], *x.attributes["axes"]}))
    )


@simplify.register("matmul")
def _multiply_by_weights(term: Term) -> Term | None:
    """Give a product with one constant matrix the form of a fully connected layer."""
    x, weight = term.inputs
    if weight.data is None or math.prod(weight.shape[:-2]) != 1:
        return None
    (depth, channels), row_count = weight.shape[-2:], math.prod(term.shape[:-1])
    inputs = (
        terms.reshape(x, (row_count, 1, 1, depth)),
        make_constant(weight.data.reshape(depth, channels).T[:, None, None]),
        make_constant(np.zeros(channels, term.dtype)),
    )
    zero_points = {"input_zp": term.attributes["a_zp"], "weight_zp": term.attributes["b_zp"]}
    attributes = {"pad": (0,) * 4, "stride": (1, 1), "dilation": (1, 1), "groups": 1, **zero_points}
    product = Term("conv2d", inputs, (row_count, 1, 1, channels), term.dtype, attributes)
    return terms.reshape(product, term.shape)


@simplify.register("transpose_conv2d")
def _convolve_unstrided(term: Term) -> Term | None:
    """A transposed convolution of stride 1 is a convolution with the flipped kernel."""
    (x, weight, bias), attributes = term.inputs, dict(term.attributes)
    sides = tuple(
        weight.shape[1 + index // 2] - 1 + side
        for index, side in enumerate(attributes.pop("out_pad"))
    )
    if attributes["stride"] != (1, 1) or weight.data is None or min(sides) < 0:
        return None
    attributes |= {"pad": sides, "dilation": (1, 1), "groups": 1}
    flipped = make_constant(weight.data[:, ::-1, ::-1])
    return Term("conv2d", (x, flipped, bias), term.shape, term.dtype, attributes)


@simplify.register("conv2d", "depthwise_conv2d")
def _fold_padding(term: Term) -> Term | None:
    """Fold a preceding zero padding, and skip a crop of rows or columns that no window reads."""
    (x, weight, bias), attributes = term.inputs, term.attributes
    if x.op == "pad" and x.attributes["value"] == attributes["input_zp"]:
        batch, rows, columns, channels = x.attributes["padding"]
        sides = tuple(np.add(attributes["pad"], (*rows, *columns)).tolist())
        return None if any(batch + channels) else term.derive(*x.inputs, weight, bias, pad=sides)
    if x.op != "slice" or x.attributes["ranges"] != tuple(map(range, x.shape)):
        return None
    for axis, size in enumerate(x.inputs[0].shape):
        if size != x.shape[axis]:
            if axis in (0, 3) or (sides := attributes["pad"][2 * axis - 2 : 2 * axis])[1]:
                return None
            stride, dilation = (attributes[name][axis - 1] for name in ("stride", "dilation"))
            if (
                compute_output_size(size, weight.shape[axis], stride, dilation, sides)
                != term.shape[axis]
            ):
                return None
    return term.derive(*x.inputs, weight, bias)


@simplify.register("slice")
def _fold_crop(term: Term) -> Term | None:
    """Reduce a convolution's padding instead of cropping its result, as a causal layer does."""
    return _crop_convolution(term.inputs[0], term.attributes["ranges"])


def _crop_convolution(x: Term, ranges: Sequence[range]) -> Term | None:
    """Return `x` at `ranges`, if it is a convolution, or a view of one, with enough padding."""
    if x.use_count > 1 or x.op not in ("conv2d", "depthwise_conv2d", *VIEWS):
        return None
    source, shape = x.inputs[0], tuple(map(len, ranges))
    if x.op == "transpose":
        perms = x.attributes["perms"]
        cropped = _crop_convolution(source, [ranges[axis] for axis in np.argsort(perms)])
        return cropped and terms.transpose(cropped, perms)
    if x.op == "reshape":
        if [size for size in x.shape if size != 1] != [size for size in source.shape if size != 1]:
            return None
        kept = (indices for indices, size in zip(ranges, x.shape, strict=True) if size != 1)
        cropped = _crop_convolution(
            source, [range(1) if n == 1 else next(kept) for n in source.shape]
        )
        return cropped and terms.reshape(cropped, shape)
    if 0 in shape or shape[::3] != x.shape[::3] or any(indices.step != 1 for indices in ranges):
        return None
    crops = [(ranges[axis].start, x.shape[axis] - ranges[axis].stop) for axis in (1, 2)]
    sides = x.attributes["pad"] - np.ravel(crops) * np.repeat(x.attributes["stride"], 2)
    return x.derive(shape=shape, pad=tuple(sides.tolist())) if sides.min() >= 0 else None
