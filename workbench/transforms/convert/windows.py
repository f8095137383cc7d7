"""Gives convolutions, pools and resizes the geometry that TFLite's options can state."""

import math
from typing import Any

import numpy as np

from workbench.core import ops, window
from workbench.core.dtypes import FLOAT32, get_dtype_range
from workbench.core.resize import compute_resize_samples
from workbench.core.shape_checks import replace_dim
from workbench.transforms.convert import terms
from workbench.transforms.convert.terms import RuleSet, Term, apply_elementwise, make_constant

_RESIZE_OPTIONS = [
    {"align_corners": corners, "half_pixel_centers": centers}
    for corners, centers in ((False, False), (False, True), (True, False))
]
_RESIZE_FRACTIONS = 1024  # the integer RESIZE_BILINEAR has positions with 10 fraction bits

legalize_windows = RuleSet()


def get_kernel_shape(term: Term) -> tuple[int, ...]:
    return term.attributes.get("kernel") or term.inputs[1].shape[1:-1]


def find_padding_scheme(term: Term) -> str | None:
    """Return "VALID" or "SAME" if that gives the windows of a convolution or a pool."""
    sizes, kernel, attributes = term.inputs[0].shape[1:-1], get_kernel_shape(term), term.attributes
    stride, dilation = attributes["stride"], attributes.get("dilation", (1,) * len(kernel))
    for scheme in ("VALID", "SAME"):
        sides = window.compute_padding(scheme, sizes, kernel, stride, dilation)
        pairs = zip(sides[::2], sides[1::2], strict=True)
        output_sizes = map(
            window.compute_output_size, sizes, kernel, stride, dilation, pairs, strict=True
        )
        if sides[::2] == attributes["pad"][::2] and tuple(output_sizes) == term.shape[1:-1]:
            return scheme
    return None


def _is_non_negative(x: Term) -> bool:
    while x.op in terms.VIEWS:
        (x,) = x.inputs
    return x.op == "clamp" and x.attributes["min_val"] >= get_zero_value(x)


def get_zero_value(x: Term) -> int:
    return x.quantization.zero_point if x.quantization else 0


@legalize_windows.register("conv2d", "conv3d", "depthwise_conv2d", "max_pool2d", "avg_pool2d")
def _pad_explicitly(term: Term) -> Term | None:
    if find_padding_scheme(term):
        return None
    x, sides = term.inputs[0], term.attributes["pad"]
    needs_minimum = term.op == "max_pool2d" and not _is_non_negative(x)
    fill = get_dtype_range(x.dtype)[0] if needs_minimum else get_zero_value(x)
    padding = [(0, 0), *zip(sides[::2], sides[1::2], strict=True), (0, 0)]
    result = term.derive(terms.pad(x, padding, fill), *term.inputs[1:], pad=(0,) * len(sides))
    if term.op != "avg_pool2d":
        return result
    # The pool now counts the padding, which a factor for each position takes out again.
    ones = ops.pad(np.ones((1, *x.shape[1:3], 1), FLOAT32), padding=padding)
    coverage = ops.avg_pool2d(
        ones, kernel=term.attributes["kernel"], stride=term.attributes["stride"]
    )
    return apply_elementwise("mul", result, 1 / coverage)


def find_transpose_conv_scheme(term: Term) -> str | None:
    """Return the scheme under which a convolution of the output would give the input's shape."""
    out_pad, stride = term.attributes["out_pad"], term.attributes["stride"]
    attributes = {"pad": tuple(-side for side in out_pad), "stride": stride}
    return find_padding_scheme(
        Term("conv2d", (term, term.inputs[1]), term.inputs[0].shape, term.dtype, attributes)
    )


@legalize_windows.register("transpose_conv2d")
def _crop_explicitly(term: Term) -> Term | None:
    """Grow the kernel with zeros where the output is extended, and slice where it is cropped."""
    if find_transpose_conv_scheme(term):
        return None
    (x, weight, bias), out_pad = term.inputs, np.reshape(term.attributes["out_pad"], (2, 2))
    padding, crops = [(0, 0), *np.maximum(out_pad, 0).tolist(), (0, 0)], np.maximum(-out_pad, 0)
    if weight.data is None:
        weight = terms.pad(weight, padding, 0)
    else:
        weight = make_constant(np.pad(weight.data, padding), quantization=weight.quantization)
    sizes = (term.shape[1:3] + crops.sum(axis=1)).tolist()
    shape = (term.shape[0], *sizes, term.shape[3])
    uncropped = term.derive(x, weight, bias, shape=shape, out_pad=(0, 0, 0, 0))
    starts = enumerate(crops[:, 0].tolist(), 1)
    return terms.slice_axes(uncropped, {a: range(s, s + term.shape[a]) for a, s in starts})


def _compute_samples(term: Term, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each output position's lower and upper input index, and the upper one's weight."""
    attributes = term.attributes
    numerator, denominator = attributes["scale"][2 * axis - 2 : 2 * axis]
    geometry = (
        numerator,
        denominator,
        attributes["offset"][axis - 1],
        attributes["border"][axis - 1],
    )
    lower, upper, fraction = compute_resize_samples(term.inputs[0].shape[axis], *geometry)
    weights = fraction / numerator
    return lower, upper, weights >= 0.5 if term.op == "resize_nearest" else weights


def _compute_step(term: Term, axis: int, align_corners: bool) -> float:
    corner = int(align_corners and term.shape[axis] > 1)
    return (term.inputs[0].shape[axis] - corner) / (term.shape[axis] - corner)


def _has_same_samples(term: Term, axis: int, align_corners: bool, half_pixel_centers: bool) -> bool:
    offset, step = 0.5 * half_pixel_centers, _compute_step(term, axis, align_corners)
    centers = np.arange(term.shape[axis]) + offset
    if term.op == "resize_nearest":  # the kernels compute this in float32
        positions = np.floor(centers.astype(FLOAT32) * np.float32(step) + 0.5 * align_corners)
    else:
        positions = centers * step - offset
    lower, upper, weights = _compute_samples(term, axis)
    expected = lower + (upper - lower) * weights
    return np.allclose(positions.clip(0, term.inputs[0].shape[axis] - 1), expected, 0, 1e-6)


def find_resize_options(term: Term) -> dict[str, Any] | None:
    for options in _RESIZE_OPTIONS:
        if all(_has_same_samples(term, axis, **options) for axis in (1, 2)):
            return options
    return None


def has_exact_integer_kernel(term: Term) -> bool:
    """Return whether an average pool or a bilinear resize is one op that only rounds its result."""
    if term.op == "avg_pool2d":
        return find_padding_scheme(term) is not None
    options = find_resize_options(term)
    return options is not None and all(
        (_compute_step(term, axis, options["align_corners"]) * _RESIZE_FRACTIONS / 2).is_integer()
        for axis in (1, 2)
    )


@legalize_windows.register("resize_nearest", "resize_bilinear")
def _resize_by_gathering(term: Term) -> Term | None:
    (x,) = term.inputs
    if x.dtype != term.dtype or find_resize_options(term):
        return None
    for axis in (1, 2):
        lower, upper, weights = _compute_samples(term, axis)
        if term.op == "resize_nearest":
            x = terms.take(x, make_constant(np.where(weights, upper, lower), np.int32), axis)
            continue
        weights = weights.reshape(replace_dim((1,) * 4, axis, math.prod(weights.shape)))
        products = (
            apply_elementwise("mul", terms.take(x, make_constant(indices, np.int32), axis), factors)
            for indices, factors in ((lower, 1 - weights), (upper, weights))
        )
        x = apply_elementwise("add", *products)
    return x
