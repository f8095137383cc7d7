"""Reduce a scored sample to what its drawing needs."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.analysis.tasks.predictions import Prediction, Segmentation
from workbench.data.audio.clips import Audio
from workbench.data.inputs import Inputs

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_SIDE = 256  # of an image or a mask, in pixels
MAX_CURVE_LENGTH = 16384
_PIXEL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))


class Preview(NamedTuple):
    """A reduced copy of one sample.

    Attributes:
        expected: The label, or else the first baseline's output: a `Prediction`, an image or a
            one-dimensional array. None for a classifier.
        actual: The model's output, of the same type.
    """

    image: "Image | None" = None
    audio: Audio | None = None
    expected: Any = None
    actual: Any = None


def create_preview(inputs: Inputs, expected: Any = None, actual: Any = None) -> Preview:
    """Return the preview of a sample whose `Score` has the sides `expected` and `actual`."""
    if isinstance(expected, np.ndarray) and expected.ndim == 3:
        sides = _convert_to_images(expected, actual)
    else:
        sides = [_reduce_side(expected), _reduce_side(actual)]
    for side in sides:
        if isinstance(side, Prediction):
            side.image_size = actual.image_size
    image = _create_thumbnail(inputs.originals[0]) if inputs.originals else None
    return Preview(image, inputs.audio.clip if inputs.audio else None, *sides)


def _create_thumbnail(image: "Image") -> "Image":
    from PIL import Image

    # Even a small image is copied, as the caller may reuse or close its own.
    ratio = min(_MAX_SIDE / max(image.size), 1)
    size = (max(round(image.width * ratio), 1), max(round(image.height * ratio), 1))
    return image.convert("RGB").resize(size, Image.Resampling.BILINEAR, reducing_gap=1)


def _reduce_side(side: Any) -> Any:
    if isinstance(side, Segmentation):
        step = -(-max(side.mask.shape) // _MAX_SIDE)
        return Segmentation(side.mask[::step, ::step].copy(), side.labels)
    if isinstance(side, np.ndarray):
        return side[:MAX_CURVE_LENGTH].real.astype(np.float32)
    if side is not None:
        side.image = side.decode_again = None
    return side


def _convert_to_images(expected: np.ndarray, actual: np.ndarray) -> "list[Image]":
    """Return both [height, width, channel] arrays as images, on a scale that suits `expected`."""
    from PIL import Image

    with np.errstate(all="ignore"):
        bounds = (float(expected.min()), float(expected.max()))
        ranges = (r for r in _PIXEL_RANGES if r[0] <= bounds[0] and r[1] / 8 < bounds[1] <= r[1])
        low, high = next(ranges, bounds)
        span = high - low or 1
        levels = [np.nan_to_num(255 * (side[..., :3] - low) / span) for side in (expected, actual)]
    pixels = [side.clip(0, 255).astype(np.uint8) for side in levels]
    return [_create_thumbnail(Image.fromarray(p if p.shape[2] == 3 else p[..., 0])) for p in pixels]
