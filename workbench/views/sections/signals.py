"""An output that has no decoder, such as a regression's, as a number, a curve or an image."""

import math
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from workbench.analysis.result import Result
from workbench.lowering.registry import FORMATS
from workbench.utils.formatting import shorten_name
from workbench.views.amounts import format_number
from workbench.views.elements import render_figures, render_note
from workbench.views.markup import tag
from workbench.views.outputs import render_image_output
from workbench.views.overlays import encode_image
from workbench.views.plot import Axis, Plot, make_linear_axis

_MAX_CURVE_POINTS = 1200
_MAX_CURVES = 4
_MAX_DOTS = 64
_MIN_IMAGE_SIDE = 8
_IMAGE_WIDTH = 288
# The ranges in which models give pixels. One is used if few values are outside it.
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255))


def render_signal(result: Result) -> Markup | None:
    """Render the first output that is not a state, for the first item of the batch."""
    if not (specs := result.run.decoder.layout.outputs):
        return None
    position, graph = specs[0].position, result.run.graph
    values = graph.outputs[position].dequantize(result.arrays[position])
    if not values.size or not np.can_cast(values.dtype, np.float64):
        return None
    name = shorten_name(list(result.outputs)[position], 40)
    if values.size == 1:
        return render_figures({name: format_number(float(values.item()))})
    item = _select_item(values)
    if item.ndim == 1 or (item.ndim == 2 and min(item.shape) <= _MAX_CURVES and not result.image):
        rows = np.atleast_2d(item.T if item.ndim == 2 and len(item) > item.shape[1] else item)
        curves = {name if len(rows) == 1 else f"channel {i}": row for i, row in enumerate(rows)}
        inputs = result.inputs.arrays if result.inputs else []
        if (
            len(rows) == 1
            and inputs
            and inputs[0].shape == values.shape
            and inputs[0].dtype.kind in "iuf"
        ):
            curves = {"input": _select_item(graph.inputs[0].dequantize(inputs[0])), **curves}
        return render_curves(name, curves)
    is_channels_first = FORMATS[result.run.network.format].is_channels_first
    pixels = _to_pixels(item, is_channels_first) if values.ndim in (3, 4) else None
    if pixels is not None:
        is_bgr = bool(result.inputs and result.inputs.is_bgr)
        return _render_image(name, pixels[..., ::-1] if is_bgr else pixels)
    if feature_maps := render_image_output(values, is_channels_first):
        return _render_captioned(feature_maps["src"], f"{name}. {feature_maps['caption']}")
    return None


def _select_item(values: np.ndarray) -> np.ndarray:
    """Return the first item of a batch without its axes of size 1. A batch of scalars is kept."""
    item = values[0] if values.ndim > 1 and values[0].size > 1 else values
    return item.squeeze().astype(np.float64)


def _to_pixels(item: np.ndarray, is_channels_first: bool) -> np.ndarray | None:
    """Return `item` as [height, width, 1 or 3], or None if it has another shape."""
    if item.ndim == 2:
        item = item[..., None]
    elif item.ndim == 3 and len(item) == 3 and (is_channels_first or item.shape[2] != 3):
        item = item.transpose(1, 2, 0)
    if item.ndim != 3 or item.shape[2] not in (1, 3):
        return None
    height, width = item.shape[:2]
    is_image = _MIN_IMAGE_SIDE <= min(height, width) >= max(height, width) / 8
    return item if is_image else None


def _render_image(name: str, pixels: np.ndarray) -> Markup:
    from PIL import Image

    finite = pixels[np.isfinite(pixels)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    if pixels.shape[2] == 3 and finite.size:
        dark, bright = np.percentile(finite, (2, 98))
        for start, end in _PIXEL_RANGES:
            margin = (end - start) / 10
            if start - margin <= dark and bright <= end + margin and high - low > margin:
                low, high = start, end
                break
    levels = np.nan_to_num((pixels - low) / (high - low or 1)).clip(0, 1) * 255
    image = Image.fromarray(np.rint(levels).astype(np.uint8).squeeze())
    image.thumbnail((2 * _IMAGE_WIDTH, 2 * _IMAGE_WIDTH))
    caption = f"{name}, from {format_number(low)} (black) to {format_number(high)} (white)."
    return _render_captioned(encode_image(image, "png"), caption)


def _render_captioned(source: str, caption: str) -> Markup:
    image = tag("img", src=source, alt=caption, width=_IMAGE_WIDTH, class_="photo")
    return tag("div", image, render_note(caption), class_="captioned large")


def render_curves(
    title: str, curves: dict[str, np.ndarray], height: int = 200, width: int = 640
) -> Markup:
    """Render equally long curves by name. One that is called "input" must come first."""
    everything = np.concatenate(list(curves.values()))
    finite = everything[np.isfinite(everything)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    length = len(next(iter(curves.values())))
    x_axis = make_linear_axis(length - 1, "{:,.0f}".format, min_step=1)
    x_axis = Axis(-0.5, length - 0.5, [tick for tick in x_axis.ticks if tick[0] < length])
    if len(finite) < len(everything):
        title += " (values that are not finite are left out)"
    plot = Plot(title, x_axis, _make_signed_axis(low, high), height, width)
    tones = ["none"] * ("input" in curves) + ["good", "math", "activation", "pool"]
    for values, tone in zip(curves.values(), tones, strict=False):
        points = _decimate(values)
        plot.draw_line(points, "toned", tone)
        for x, y in points if length <= _MAX_DOTS else ():
            plot.draw_dot(x, y, 2.5, f"[{x}] {format_number(y)}", "toned", tone)
    if len(curves) > 1:
        plot.draw_legend([(tone, f"━ {name}") for name, tone in zip(curves, tones, strict=False)])
    return plot.render()


def _make_signed_axis(low: float, high: float) -> Axis:
    """Make an axis with round ticks just past `low` and `high`, which may be negative."""
    span = max(high - low, abs(high) / 100) or 1
    step = make_linear_axis(span, str).ticks[1][0]
    low, high = low - span / 16, high + span / 16
    indices = range(math.ceil(low / step), math.floor(high / step) + 1)
    return Axis(low, high, [(step * index, f"{step * index:.4g}") for index in indices])


def _decimate(values: np.ndarray) -> Sequence[tuple[int, float]]:
    """Return the finite points of a curve: of a long one, each bin's lowest and highest."""
    indices = np.flatnonzero(np.isfinite(values))
    if len(indices) > _MAX_CURVE_POINTS:
        bins = np.array_split(indices, _MAX_CURVE_POINTS // 2)
        indices = np.unique([b[[values[b].argmin(), values[b].argmax()]] for b in bins])
    return list(zip(indices.tolist(), values[indices].tolist(), strict=True))
