"""Expansion of the ops and types that TFLite has no builtin for, or tflite-micro no kernel."""

import math
from functools import reduce
from typing import Any

import numpy as np

from workbench.core.dtypes import (
    BOOL,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    get_dtype_range,
)
from workbench.core.shape_checks import replace_dim
from workbench.formats.tflite.lowerings.operands import ACTIVATION_RANGES
from workbench.targets.support.kernels import MAX_CONCATENATION_INPUTS
from workbench.transforms.convert import terms
from workbench.transforms.convert.integer_kernels import get_rescale_factor
from workbench.transforms.convert.scales import get_builtin_quantization, get_stated_quantization
from workbench.transforms.convert.simplification import hoist_above_view
from workbench.transforms.convert.terms import RuleSet, Term, cast, make_constant
from workbench.transforms.convert.terms import apply_elementwise as apply

# Abramowitz and Stegun's formula 7.1.26, whose error is at most 1.5e-7.
_ERF_FACTOR = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_EXACT_FLOAT_LIMIT = 2**23
# CMSIS-NN's TRANSPOSE_CONV, and every CONCATENATION of tflite-micro, ignore a fused activation.
_OPS_WITH_ACTIVATION = (
    *("conv2d", "conv3d", "depthwise_conv2d", "avg_pool2d", "max_pool2d"),
    *("add", "sub", "mul"),
)

expand = RuleSet()
fuse_activations = RuleSet()


def _align_to_axis(values: Any, term: Term, axis: int) -> np.ndarray:
    """Shape one value, or one for each index along `axis`, to broadcast against `term`."""
    return np.reshape(values, (-1, *[1] * (len(term.shape) - 1 - axis)) if np.ndim(values) else ())


def _round_to_integer(x: Term, dtype: np.dtype) -> Term:
    low, high = get_dtype_range(dtype)
    high = float(np.nextafter(np.float32(high), 0)) if high > _EXACT_FLOAT_LIMIT else high
    return cast(apply("clamp", apply("round", x), min_val=low, max_val=high), dtype)


@expand.register("quantize", "dequantize")
def _quantize_in_float(term: Term) -> Term | None:
    """Fold the conversion of a constant, and expand any that has no single scale or narrow type."""
    (x,), stated = term.inputs, get_stated_quantization(term)
    if x.data is not None:
        return make_constant(terms.evaluate_term(term, {}), quantization=term.quantization)
    if get_builtin_quantization(term):
        return None
    scale, zero_point = (
        _align_to_axis(term.attributes[name], term, stated.axis) for name in ("scale", "zero_point")
    )
    if term.op == "dequantize":
        return apply("mul", apply("sub", cast(x, FLOAT32), zero_point), scale)
    return _round_to_integer(
        apply("add", apply("round", apply("div", x, scale)), zero_point), term.dtype
    )


@expand.register("rescale")
def _rescale_in_float(term: Term) -> Term | None:
    (x,), factor = term.inputs, get_rescale_factor(term)
    input_bound = min(2 ** (8 * x.dtype.itemsize) * factor.max(), 2 ** (8 * term.dtype.itemsize))
    if input_bound > _EXACT_FLOAT_LIMIT:
        return None
    scaled = apply("mul", apply("sub", cast(x, FLOAT32), term.attributes["input_zp"]), factor)
    return _round_to_integer(apply("add", scaled, term.attributes["output_zp"]), term.dtype)


@expand.register("cast")
def _cast_as_in_c(term: Term) -> Term:
    (x,) = term.inputs
    is_rounded = x.dtype == FLOAT32 and term.dtype.kind in "iu"
    return _round_to_integer(x, term.dtype) if is_rounded else cast(x, term.dtype)


@expand.register("table")
def _gather_from_table(term: Term) -> Term | None:
    x, table = term.inputs
    if x.dtype == INT16:
        return None
    indices = apply("sub", cast(x, INT32), get_dtype_range(x.dtype)[0])
    entries = terms.take(table, terms.reshape(indices, [math.prod(x.shape)]), 0)
    return terms.reshape(entries, term.shape)


@expand.register("erf")
def _approximate_erf(term: Term) -> Term:
    (x,) = term.inputs
    t = apply("div", 1, apply("add", apply("mul", apply("abs", x), _ERF_FACTOR), 1))
    polynomial = apply("mul", t, _ERF_COEFFICIENTS[0])
    for coefficient in _ERF_COEFFICIENTS[1:]:
        polynomial = apply("mul", apply("add", polynomial, coefficient), t)
    gaussian = apply("exp", apply("negate", apply("mul", x, x)))
    return _copy_sign(apply("sub", 1, apply("mul", polynomial, gaussian)), x)


def _copy_sign(magnitude: Term, x: Term) -> Term:
    return apply(
        "select", apply("greater", 0, x, dtype=BOOL), apply("negate", magnitude), magnitude
    )


@expand.register("fmod")
def _compute_remainder_by_floor_mod(term: Term) -> Term:
    a, b = term.inputs
    return _copy_sign(apply("floor_mod", apply("abs", a), apply("abs", b)), a)


@expand.register("select")
def _wrap_index_by_arithmetic(term: Term) -> Term | None:
    """Rewrite `x + size if x < 0 else x`: tflite-micro and Vela cannot select int32."""
    condition, total, x = term.inputs
    if term.dtype != INT32 or (condition.op, total.op) != ("greater", "add"):
        return None
    (zero, compared), (addend, size) = condition.inputs, total.inputs
    if not (compared is addend is x and terms.get_scalar(zero) == 0 and size.data is not None):
        return None
    sign = apply("clamp", x, min_val=-1, max_val=0)
    return apply("add", x, apply("mul", sign, -size.data))


@expand.register("abs")
def _compute_int64_magnitude(term: Term) -> Term | None:
    (x,) = term.inputs
    return apply("maximum", x, apply("negate", x)) if x.dtype == INT64 else None


@expand.register(
    *("abs", "negate", "add", "sub", "mul", "intdiv", "floor_mod", "maximum", "minimum", "equal"),
    *("greater", "greater_equal", "reduce_sum", "reduce_product", "reduce_max", "reduce_min"),
    *("cumsum", "argmax", "argmin"),
)
def _widen_integers(term: Term) -> Term | None:
    """Compute in int32, because TFLite's 8-bit and 16-bit kernels are for quantized tensors."""
    dtype = term.inputs[0].dtype
    is_quantized = term.quantization and all(x.quantization for x in term.inputs)
    if term.op not in terms.SCALE_PRESERVING_OPS:
        is_quantized = term.attributes.get("is_quantized")
    is_index = term.op in ("argmax", "argmin")
    if dtype not in (INT8, UINT8, INT16, UINT16) or is_quantized or (is_index and dtype == INT8):
        return None
    wide = term.derive(*(cast(x, INT32) for x in term.inputs))
    wide.dtype, wide.quantization = BOOL if term.dtype == BOOL else INT32, None
    return cast(wide, term.dtype)


@expand.register("equal")
def _detect_saturated_infinity(term: Term) -> Term | None:
    """TFLite's ADD, SUB, MUL and DIV clamp an infinite result to the largest finite float."""
    for x, other in (term.inputs, term.inputs[::-1]):
        if (value := terms.get_scalar(other)) in (math.inf, -math.inf):
            limit = np.finfo(FLOAT32).max
            operands = (x, limit) if value > 0 else (-limit, x)
            return apply("greater_equal", *operands, dtype=BOOL)
    return None


@expand.register("atan2")
def _broadcast_explicitly(term: Term) -> Term | None:
    if all(x.shape == term.shape for x in term.inputs):
        return None
    multiples = (tuple(np.floor_divide(term.shape, x.shape).tolist()) for x in term.inputs)
    tiles = (
        Term("tile", (x,), term.shape, x.dtype, {"multiples": counts})
        for x, counts in zip(term.inputs, multiples, strict=True)
    )
    return term.derive(*tiles)


@expand.register("logical_xor")
def _compare_booleans(term: Term) -> Term:
    return apply("not_equal", *term.inputs)


@expand.register("logical_not")
def _negate_equality(term: Term) -> Term | None:
    (x,) = term.inputs
    return apply("not_equal", *x.inputs, dtype=BOOL) if x.op == "equal" else None


@expand.register("tile")
def _tile_by_concatenating(term: Term) -> Term:
    (x,) = term.inputs
    if x.data is not None:
        return make_constant(terms.evaluate_term(term, {}), quantization=x.quantization)
    for axis, count in enumerate(term.attributes["multiples"]):
        if count <= MAX_CONCATENATION_INPUTS:
            x = (
                terms.concatenate([x] * count, axis)
                if count
                else terms.slice_axes(x, {axis: range(0)})
            )
            continue
        rows = terms.reshape(x, (math.prod(x.shape[:axis]), 1, math.prod(x.shape[axis:])))
        shape = replace_dim(rows.shape, 1, count)
        repeated = Term("broadcast", (rows,), shape, x.dtype, quantization=x.quantization)
        x = terms.reshape(repeated, replace_dim(x.shape, axis, x.shape[axis] * count))
    return x


@expand.register("scatter")
def _scatter_by_gathering(term: Term) -> Term | None:
    """With constant indices, gather each row from the old rows or from the updates after them."""
    x, indices, updates = term.inputs
    batch, row_count, width = x.shape
    if indices.data is None or not ((indices.data >= 0) & (indices.data < row_count)).all():
        return None
    rows = np.arange(batch * (row_count + indices.shape[1]), dtype=INT32).reshape(batch, -1)
    np.put_along_axis(rows, indices.data, rows[:, row_count:].copy(), 1)
    both = terms.reshape(terms.concatenate([x, updates], 1), (rows.size, width))
    return terms.reshape(terms.take(both, make_constant(rows[:, :row_count].ravel()), 0), x.shape)


@fuse_activations.register("concat")
def _nest_concatenations(term: Term) -> Term | None:
    parts, axis, count = term.inputs, term.attributes["axis"], MAX_CONCATENATION_INPUTS
    if len(parts) <= count:
        return None
    groups = [terms.concatenate(parts[i : i + count], axis) for i in range(0, len(parts), count)]
    return terms.concatenate(groups, axis)


def _get_activation_bounds(term: Term, activation: str) -> tuple[float, float]:
    low, high = ACTIVATION_RANGES[activation]
    if term.quantization:
        low, high = term.quantization.quantize(np.array([low, high]), term.dtype).tolist()
    return low, high


def _can_fuse_activation(x: Term) -> bool:
    is_arithmetic = x.dtype == FLOAT32 or x.quantization is not None
    is_free = x.use_count == 1 and "activation" not in x.attributes
    return is_free and is_arithmetic and x.op in _OPS_WITH_ACTIVATION


@fuse_activations.register("clamp")
def _write_clamp(term: Term) -> Term:
    """Write a clamp as a fused activation, else as a RELU op, else as MAXIMUM and MINIMUM."""
    (x,), bounds = term.inputs, (term.attributes["min_val"], term.attributes["max_val"])
    if bounds == get_dtype_range(term.dtype):
        return x
    if hoisted := hoist_above_view(term):
        return hoisted
    if x.op == "concat" and x.use_count == 1 and all(map(_can_fuse_activation, x.inputs)):
        return x.derive(*(term.derive(part, shape=part.shape) for part in x.inputs))
    activations = ["RELU", "RELU6", "RELU_N1_TO_1"] * bool(x.dtype == FLOAT32 or x.quantization)
    matches = [name for name in activations if _get_activation_bounds(term, name) == bounds]
    matches += [
        name for name in activations[:1] if _get_activation_bounds(term, name)[0] == bounds[0]
    ]
    reached = get_dtype_range(term.dtype)
    if matches and _can_fuse_activation(x):
        x, reached = x.derive(activation=matches[0]), _get_activation_bounds(term, matches[0])
    elif matches and matches[0] != "RELU_N1_TO_1":  # which tflite-micro lacks as an op
        x, reached = apply(matches[0].lower(), x), _get_activation_bounds(term, matches[0])
        x.quantization = term.quantization
    steps = [
        step
        for step in zip(("maximum", "minimum"), bounds, reached, strict=True)
        if step[1] != step[2]
    ]
    return reduce(
        lambda x, step: apply(step[0], x, make_constant(step[1], x.dtype, x.quantization)), steps, x
    )
