"""The side panel's data on an op's output: feature maps, a histogram and a difference map."""

import io
import math
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.analysis.diff.metrics import find_first_mismatch
from workbench.analysis.diff.mismatch import describe_element
from workbench.graph import Op, Tensor
from workbench.views.markup import make_data_url
from workbench.views.summaries import summarize_tensors

if TYPE_CHECKING:
    from workbench.analysis.diff.result import Diff

MAX_GRID_PIXELS = 160  # the maximum width in pixels of a grid of feature maps
MIN_IMAGE_SIDE = 16
SHADE_COUNT = 31  # few shades compress well; one more palette entry is the transparent background


def describe_output(
    op: Op,
    captured: Mapping[Tensor, np.ndarray],
    is_channels_first: bool,
    diff: "Diff | None",
    backend: str,
) -> dict[str, Any]:
    tensor = next((tensor for tensor in op.outputs if tensor in captured), None)
    if tensor is None:
        return {"note": "This op leaves no tensor of its own.", "maps": [], "facts": {}}
    values = captured[tensor]
    if not values.size or not np.can_cast(values.dtype, np.float64):
        return {"note": "There is nothing to draw of this output.", "maps": [], "facts": {}}
    output = {"maps": [], **summarize_tensors({tensor: values})[tensor]}
    if values.size > 1:
        output["maps"].append(
            _render_feature_maps(_to_planes(tensor.dequantize(values), is_channels_first))
        )
    actual, expected = diff.values(op.index, backend) if diff else (None, None)
    if diff and actual is not None and expected is not None and actual.shape == expected.shape:
        differs = actual != expected
        facts = {"differing": f"{np.count_nonzero(differs):,} of {actual.size:,}"}
        output["difference"] = {"against": diff.against, "facts": facts}
        if differs.any():
            index = find_first_mismatch(actual, expected)
            facts["first at"] = str(list(index))
            output["difference"]["sides"] = [
                {"name": name, **describe_element(tensor, side, index)}
                for name, side in ((backend, actual), (diff.against, expected))
            ]
            with np.errstate(all="ignore"):
                error = np.where(differs, np.abs(actual.astype(np.float64) - expected), 0)
            output["difference"]["map"] = _render_difference_map(
                _to_planes(error, is_channels_first)
            )
    return output


def render_image_output(values: np.ndarray, is_channels_first: bool) -> dict[str, str] | None:
    """Return the feature maps of `values` if they are shaped like an image, such as a mask."""
    if values.ndim < 3 or not values.size or not np.can_cast(values.dtype, np.float64):
        return None
    planes = _to_planes(values, is_channels_first)
    is_image = values.squeeze().ndim > 1 and min(planes.shape[1:]) >= MIN_IMAGE_SIDE
    return _render_feature_maps(planes) if is_image else None


def _to_planes(values: np.ndarray, is_channels_first: bool) -> np.ndarray:
    """Reshape `values` to [channel, row, column]: the first image of a batch, or one plane."""
    values = values.astype(np.float64)
    if values.ndim == 4:
        planes = values[0] if is_channels_first else np.moveaxis(values[0], -1, 0)
        if planes[0].size > 1:
            return planes
    matrix = np.atleast_1d(values.squeeze())
    if matrix.ndim > 1:
        return matrix.reshape(1, -1, matrix.shape[-1])
    width = min(matrix.size, max(16, math.ceil(math.sqrt(2 * matrix.size))))
    return np.pad(matrix, (0, -matrix.size % width), constant_values=-np.inf).reshape(1, -1, width)


def _downsample(planes: np.ndarray, side: int) -> np.ndarray:
    """Max-pool `planes` to at most `side` each way, so that a single outlier stays visible."""
    for axis in (1, 2):
        starts = np.arange(0, planes.shape[axis], math.ceil(planes.shape[axis] / side))
        planes = np.maximum.reduceat(planes, starts, axis)
    return planes


def _to_palette_indices(planes: np.ndarray, low: Any = None) -> np.ndarray:
    """Map each plane to palette indices. NaN and +inf are brightest; -inf (padding) is clear."""
    halves, is_finite = planes / 2, np.isfinite(planes)  # halved, so that no range overflows
    has_finite = is_finite.any(axis=(1, 2), keepdims=True)
    minima, high = (
        np.where(has_finite, find(halves, (1, 2), keepdims=True, where=is_finite, initial=start), 0)
        for find, start in ((np.min, np.inf), (np.max, -np.inf))
    )
    low = minima if low is None else low
    fractions = np.where(is_finite, (halves - low) / np.where(high == low, 1, high - low), 1)
    shades = np.rint(fractions * (SHADE_COUNT - 1))
    return np.where(planes == -np.inf, SHADE_COUNT, shades).astype(np.uint8)


def _render_feature_maps(planes: np.ndarray) -> dict[str, str]:
    channels = len(planes)
    column_count = min(4 if max(planes.shape[1:]) > 14 else 8, channels)
    shown = _downsample(planes[: column_count * column_count], MAX_GRID_PIXELS // column_count)
    count, height, width = shown.shape
    grid = np.full(
        (math.ceil(count / column_count), height + 1, column_count, width + 1),
        SHADE_COUNT,
        np.uint8,
    )
    for channel, plane in enumerate(_to_palette_indices(shown)):
        grid[channel // column_count, :height, channel % column_count, :width] = plane
    pixels = grid.reshape(-1, column_count * (width + 1))[:-1, :-1]
    subject = f"Channels 0–{count - 1} of {channels:,}, each" if channels > 1 else "The values,"
    return {"src": _encode_png(pixels, "viridis"), "caption": f"{subject} from low (dark) to high."}


def _render_difference_map(planes: np.ndarray) -> dict[str, str]:
    error = _downsample(planes.sum(axis=0, keepdims=True), MAX_GRID_PIXELS // 2)
    caption = "Both sides had the same input. Bright is where they differ most."
    return {"src": _encode_png(_to_palette_indices(error, low=0)[0], "inferno"), "caption": caption}


@cache
def _make_palette(colour_map: str) -> bytes:
    from matplotlib import colormaps

    return colormaps[colour_map](np.linspace(0, 1, SHADE_COUNT + 1), bytes=True)[:, :3].tobytes()


def _encode_png(pixels: np.ndarray, colour_map: str) -> str:
    from PIL import Image

    image, file = Image.fromarray(pixels), io.BytesIO()
    image.putpalette(_make_palette(colour_map))
    image.save(file, "PNG", transparency=SHADE_COUNT)
    return make_data_url("image/png", file.getvalue())
