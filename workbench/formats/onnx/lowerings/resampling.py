"""Resize and GridSample: weighted sums of gathered rows."""

import itertools
import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32
from workbench.core.graph import Operand
from workbench.core.op_definition import check_size
from workbench.core.resize import compute_resize_samples
from workbench.errors import InvalidModelError
from workbench.formats.onnx.lowerings import layout
from workbench.formats.onnx.lowerings.operands import (
    get_constant_list,
    get_enum_attribute,
    get_operand,
    get_opset,
    normalize_axes,
    widen_float,
)
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.graph import Shape
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand

_TIE_TOLERANCE = 1e-6  # onnxruntime takes a coordinate this close to a half as a tie
_NEAREST_MODES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5 - _TIE_TOLERANCE),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5 + _TIE_TOLERANCE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATE_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


class _ResizeAxis(NamedTuple):
    """One axis of a Resize: its input size, and the input coordinate of each output index."""

    size: int
    scale: float
    coordinates: np.ndarray


class ResizeConfig:
    """The attributes and coordinates of a Resize. Before opset 11, it had only a mode."""

    def __init__(self, ctx: LoweringContext, shape: Shape) -> None:
        self.is_legacy = get_opset(ctx) < 11
        self.mode = get_enum_attribute(ctx, "mode", "nearest", "linear", "cubic")
        transform = get_enum_attribute(
            ctx, "coordinate_transformation_mode", *_COORDINATE_TRANSFORMS
        )
        self.transform = "asymmetric" if self.is_legacy else transform
        self.round_nearest = _NEAREST_MODES[
            get_enum_attribute(ctx, "nearest_mode", *_NEAREST_MODES)
        ]
        self.cubic_coefficient = ctx.get_attribute("cubic_coeff_a", -0.75)
        self.excludes_outside = ctx.get_attribute("exclude_outside", 0)
        self.antialias = ctx.get_attribute("antialias", 0)
        self.extrapolation_value = ctx.get_attribute("extrapolation_value", 0.0)
        self.is_crop = self.transform == "tf_crop_and_resize"
        axes = normalize_axes(ctx.get_attribute("axes", range(len(shape))), len(shape))
        counts, scales = _compute_output_sizes(ctx, [shape[axis] for axis in axes])
        region = (self.is_crop and get_constant_list(ctx, 1)) or [0] * len(axes) + [1] * len(axes)
        crops = zip(region[: len(axes)], region[len(axes) :], strict=True)
        resize_axes = {
            axis: _ResizeAxis(
                shape[axis], scale, self.compute_source_coordinates(shape[axis], count, scale, crop)
            )
            for axis, count, scale, crop in zip(axes, counts, scales, crops, strict=True)
        }
        self.resize_axes = {
            a: n for a, n in resize_axes.items() if not np.array_equal(n.coordinates, range(n.size))
        }
        self._shape = shape

    def compute_nearest_indices(self, resize_axis: _ResizeAxis) -> np.ndarray:
        legacy_rounding = np.ceil if resize_axis.scale < 1 else np.floor
        return (legacy_rounding if self.is_legacy else self.round_nearest)(
            resize_axis.coordinates.astype(FLOAT64)
        ).clip(0, resize_axis.size - 1)

    def to_core_attributes(self) -> dict[str, Any] | None:
        """Return the attributes of an equivalent core resize, or None if there is none."""
        is_simple = self.mode != "cubic" and not (self.antialias or self.is_crop)
        if not (is_simple and len(self._shape) == 4 and set(self.resize_axes) == {2, 3}):
            return None
        y, x = (self._find_core_sampling(self.resize_axes[axis]) for axis in (2, 3))
        if not (y and x):
            return None
        mode = "nearest" if self.mode == "nearest" else "bilinear"
        return {
            "scale": y[:2] + x[:2],
            "offset": (y[2], x[2]),
            "border": (y[3], x[3]),
            "mode": mode,
        }

    def _find_core_sampling(self, resize_axis: _ResizeAxis) -> tuple[int, ...] | None:
        size, count = resize_axis.size, len(resize_axis.coordinates)
        for ratio in (
            (2 * count, 2 * size, size - count),
            (count, size, 0),
            (count - 1, size - 1, 0),
        ):
            if min(ratio[:2]) > 0:
                n, d, offset = (term // math.gcd(*ratio) for term in ratio)
                sampling = n, d, offset, (count - 1) * d - (size - 1) * n + offset
                first, second, fraction = compute_resize_samples(size, *sampling)
                if self.mode == "nearest":
                    core_coordinates, onnx_coordinates = (
                        np.where(2 * fraction >= n, second, first),
                        self.compute_nearest_indices(resize_axis),
                    )
                else:
                    core_coordinates, onnx_coordinates = (
                        first + (second - first) * fraction / n,
                        resize_axis.coordinates.clip(0, size - 1),
                    )
                if np.allclose(core_coordinates, onnx_coordinates, rtol=0, atol=1e-6):
                    return sampling
        return None

    def compute_source_coordinates(
        self, size: int, count: int, scale: float, crop: tuple[float, float]
    ) -> np.ndarray:
        """Return the input coordinate of each of the `count` output indices."""
        check_size((count,), FLOAT64, "the result")
        # Next to a tie, rounding decides which row is nearest, so round as onnxruntime does.
        dtype = FLOAT32 if self.mode == "nearest" else FLOAT64
        coordinates, ratio = np.arange(count, dtype=dtype), dtype.type(scale)
        match self.transform:
            case "asymmetric":
                return coordinates / ratio
            case "tf_half_pixel_for_nn":
                return (coordinates + 0.5) / ratio
            case "align_corners":
                return coordinates * (size - 1) / (count - 1) if count > 1 else coordinates
            case "tf_crop_and_resize":
                fraction = coordinates / (count - 1) if count > 1 else coordinates + 0.5
                return (crop[0] + fraction * (crop[1] - crop[0])) * (size - 1)
            case "pytorch_half_pixel" if count == 1:
                return coordinates
            case "half_pixel_symmetric":
                offset = size / 2 * (1 - count / (ratio * size))
                return (offset + (coordinates.astype(FLOAT64) + 0.5) / ratio - 0.5).astype(dtype)
        return (coordinates + 0.5) / ratio - 0.5

    def compute_taps(
        self, coordinates: np.ndarray, size: int, scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the input indices that each output reads and their weights, as [taps, outputs]."""
        stretch = min(scale, 1) if self.antialias else 1
        radius = math.ceil((2 if self.mode == "cubic" else 1) / stretch)
        check_size((2 * radius, len(coordinates)), FLOAT64, "the interpolation filter")
        rows = np.floor(coordinates) + np.arange(1 - radius, radius + 1)[:, None]
        d, a = np.abs(rows - coordinates) * stretch, self.cubic_coefficient
        if self.mode == "cubic":
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
            weights = np.select([d <= 1, d < 2], [near, far])
        else:
            weights = np.maximum(1 - d, 0)
        if self.excludes_outside:
            weights = weights * ((rows >= 0) & (rows < size))
        sums = weights.sum(0)
        return rows, weights / np.where(sums == 0, 1, sums)

    def resize_along_axis(self, x: Operand, axis: int, resize_axis: _ResizeAxis) -> Operand:
        def gather_rows(rows: np.ndarray) -> Operand:
            return compose.take(x, rows.clip(0, resize_axis.size - 1).astype(INT32), axis)

        def align_to_axis(values: np.ndarray) -> np.ndarray:
            return values.reshape(
                [len(resize_axis.coordinates) if i == axis else 1 for i in range(x.ndim)]
            )

        if self.mode == "nearest":
            result = gather_rows(self.compute_nearest_indices(resize_axis))
        else:
            rows, weights = self.compute_taps(
                resize_axis.coordinates, resize_axis.size, resize_axis.scale
            )
            terms = map(
                ops.mul,
                map(gather_rows, rows),
                map(align_to_axis, weights.astype(x.dtype)),
                strict=True,
            )
            result = reduce(ops.add, terms)
        inside = (resize_axis.coordinates >= 0) & (resize_axis.coordinates <= resize_axis.size - 1)
        return (
            ops.select(align_to_axis(inside), result, self.extrapolation_value)
            if self.is_crop
            else result
        )


@lowers("Resize", "Upsample")
def lower_resize(ctx: LoweringContext) -> LazyOperand:
    operand = ctx.get_lazy_operand(0)
    config = ResizeConfig(ctx, operand.shape)
    if (config.mode == "nearest" or operand.dtype in FLOATS) and (
        attributes := config.to_core_attributes()
    ):
        return layout.to_channels_first(ops.resize(layout.to_channels_last(operand), **attributes))
    x, stored_axes = layout.get_storage(operand)
    if config.mode != "nearest":
        x = widen_float(x) if x.dtype in FLOATS else ops.cast(x, dtype=np.float32)
    for axis, resize_axis in sorted(config.resize_axes.items(), reverse=True):
        x = config.resize_along_axis(x, stored_axes[axis], resize_axis)
    return layout.permute(compose.cast(x, operand.dtype), stored_axes)


def _compute_output_sizes(ctx: LoweringContext, sizes: list[int]) -> tuple[list[int], list[float]]:
    policy = get_enum_attribute(
        ctx, "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller"
    )
    scales, counts = (
        get_constant_list(ctx, 1 if get_opset(ctx) < 11 else 2, "scales"),
        get_constant_list(ctx, 3),
    )
    if len(scales + counts) != len(sizes):
        raise InvalidModelError(
            f"either scales or sizes must have {len(sizes)} entries, "
            f"got {len(scales)} scales and {len(counts)} sizes."
        )
    if scales:
        if not min(scales) > 0:
            raise InvalidModelError(f"scales must be positive, got {scales}.")
        with np.errstate(all="ignore"):
            lengths = np.array(scales, np.float32) * np.array(sizes, np.float32)
        if not np.isfinite(lengths).all():
            raise InvalidModelError(f"a scale is too large, got scales={scales}.")
        return list(map(int, lengths)), scales
    if min(counts) < 0:
        raise InvalidModelError(f"sizes must be non-negative, got {counts}.")
    scales = [
        count / size if count and size else 1 for count, size in zip(counts, sizes, strict=True)
    ]
    if policy == "stretch":
        return counts, scales
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [int(scale * size + 0.5) for size in sizes], [scale] * len(sizes)


@lowers("GridSample")
def lower_grid_sample(ctx: LoweringContext) -> LazyOperand:
    x, grid = layout.to_channels_last(ctx.get_lazy_operand(0)), widen_float(get_operand(ctx, 1))
    mode = get_enum_attribute(ctx, "mode", "linear", "bilinear", "nearest")
    padding = get_enum_attribute(ctx, "padding_mode", "zeros", "border", "reflection")
    is_aligned = ctx.get_attribute("align_corners", 0)
    sizes = x.shape[1:-1]
    coordinates = compose.split(grid, [1] * len(sizes), -1)[::-1]
    neighbours = [
        _compute_neighbours(
            _unnormalize(axis_coordinates, size, padding, is_aligned), size, mode == "nearest"
        )
        for axis_coordinates, size in zip(coordinates, sizes, strict=True)
    ]
    terms = []
    for corner in itertools.product(*neighbours):
        rows, weights = zip(*corner, strict=True)
        values = widen_float(compose.gather_nd(x, ops.concat(*rows, axis=-1), 1))
        terms.append(ops.mul(values, compose.cast(reduce(ops.mul, weights), values.dtype)))
    return layout.to_channels_first(compose.cast(reduce(ops.add, terms), x.dtype))


def _unnormalize(coordinates: Operand, size: int, padding: str, is_aligned: bool) -> Operand:
    low, span = (0.0, size - 1) if is_aligned else (-0.5, size)
    coordinates = ops.mul(ops.add(coordinates, 1), span / 2)
    if padding == "reflection" and span:
        coordinates = ops.sub(
            span, ops.abs(ops.sub(ops.fmod(ops.abs(coordinates), 2 * span), span))
        )
    coordinates = ops.add(coordinates, low)
    return (
        coordinates if padding == "zeros" else ops.clamp(coordinates, min_val=0, max_val=size - 1)
    )


def _compute_neighbours(
    coordinates: Operand, size: int, is_nearest: bool
) -> list[tuple[Operand, Operand]]:
    """Return the neighbouring indices and their weights. An index out of range has weight 0."""
    below = ops.floor(coordinates)
    fraction = ops.sub(coordinates, below)
    taps = (
        [(ops.round(coordinates), 1.0)]
        if is_nearest
        else [(below, ops.sub(1, fraction)), (ops.add(below, 1), fraction)]
    )
    neighbours = []
    for row, weight in taps:
        clamped = ops.clamp(row, min_val=0, max_val=size - 1, nan_mode="ignore")
        is_inside = ops.cast(ops.equal(clamped, row), dtype=coordinates.dtype)
        neighbours.append((ops.cast(clamped, dtype=INT32), ops.mul(is_inside, weight)))
    return neighbours
