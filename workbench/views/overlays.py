"""Boxes, masks and skeletons over a photograph.

Positions and colours are inline, so that an overlay is also right where no script or style sheet
runs, as in an untrusted notebook. The script adds the threshold slider and moves labels apart.
"""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

from workbench.analysis.tasks.predictions import (
    DISPLAY_THRESHOLD,
    NO_CLASS,
    Detections,
    Keypoints,
    Segmentation,
)
from workbench.data.labels import BACKGROUND
from workbench.utils.formatting import shorten_text
from workbench.views.markup import make_data_url, tag

if TYPE_CHECKING:
    from PIL.Image import Image

# Light enough for black text, and distinct over a photograph. Blue and orange come first, since
# they also tell two sides apart.
COLORS = (
    *("#4fb3ff", "#ffa23e", "#ffe94d", "#ff7ad9", "#5fe08a", "#b79bff", "#3fe8e0", "#ff7b72"),
    *("#c4f04a", "#ffffff", "#d9a877", "#a8c6e8", "#ffc9dd", "#2fbf9f", "#c9b52e", "#b0b0b0"),
)
THRESHOLDS = [step / 20 for step in range(1, 20)]  # the positions of the slider
MAX_HIDDEN_BOXES = 100  # those that only a lower threshold shows
_MAX_LABEL_LENGTH = 24
_PIXELS_PER_CSS_PIXEL = 1.5
_MASK_ALPHA = 140
_FILL = "position:absolute;left:0;top:0;width:100%;height:100%"


def encode_image(image: "Image", format: str) -> str:
    """Return `image` as a data URL. `format` is "jpeg" or "png"."""
    file = io.BytesIO()
    image.save(file, format, quality=85)
    return make_data_url(f"image/{format}", file.getvalue())


class Canvas:
    """A photograph, or a blank of `fallback_size`, shown with neither side above `max_side`."""

    def __init__(
        self,
        image: "Image | None",
        max_side: int,
        fallback_size: tuple[int, int],
        saturation: float = 1,
    ) -> None:
        from PIL import Image, ImageEnhance

        width, height = image.size if image else fallback_size
        scale = max_side / max(width, height)
        self.width, self.height = max(round(width * scale), 1), max(round(height * scale), 1)
        if image:
            thumbnail = image.convert("RGB")
            side = round(max_side * _PIXELS_PER_CSS_PIXEL)
            thumbnail.thumbnail((side, side))
            thumbnail = ImageEnhance.Color(thumbnail).enhance(saturation)
            self._source, self._alt = encode_image(thumbnail, "jpeg"), "The input image"
        else:
            blank = Image.new("L", (self.width, self.height), 70)
            self._source, self._alt = encode_image(blank, "png"), "The input was not an image"

    def render(self, *layers: Any, threshold: float | None = None) -> Markup:
        """Render the photograph under `layers`. With a `threshold`, the script adds a slider."""
        photograph = tag("img", src=self._source, alt=self._alt, style="display:block;width:100%")
        frame = tag("div", photograph, *layers, class_="layers", style="position:relative")
        return tag(
            "div",
            frame,
            class_="overlay",
            style=f"width:{self.width}px;max-width:100%",
            data_overlay=True,
            data_threshold=None if threshold is None else f"{threshold:g}",
        )


def render_boxes(
    detections: Detections,
    color: str | None = None,
    is_dashed: bool = False,
    has_slider: bool = True,
) -> list[Markup]:
    """Render each box with its label, in `color` or else in a colour for each class."""
    sweep = detections.sweep_thresholds(THRESHOLDS) if has_slider else []
    initial = _list_rows(detections)
    thresholds: dict[tuple[float, ...], list[float]] = {row: [] for row in initial}
    for threshold, found in reversed(list(zip(THRESHOLDS, sweep, strict=False))):
        for row in _list_rows(found):
            if row in thresholds or len(thresholds) < len(initial) + MAX_HIDDEN_BOXES:
                thresholds.setdefault(row, []).append(threshold)
    class_ids = list(dict.fromkeys(row[1] for row in thresholds))
    has_scores = any(row[0] != 1 for row in thresholds)  # annotations have none
    boxes = []
    for index, ((score, class_id, left, top, right, bottom), values) in enumerate(
        thresholds.items()
    ):
        own_color = color or COLORS[class_ids.index(class_id) % len(COLORS)]
        name = detections.get_label(int(class_id))
        suffix = f" · {score:.2f}" if has_scores else ""
        corner = (
            f"{'right' if left + right > 1.3 else 'left'}:0;{'bottom' if is_dashed else 'top'}:0"
        )
        label = tag(
            "span",
            shorten_text(name, _MAX_LABEL_LENGTH) + suffix,
            style=f"position:absolute;{corner};padding:0 4px;background-color:{own_color};"
            "color:#000;font-size:12px;white-space:nowrap",
        )
        style = (
            f"position:absolute;left:{left:.2%};top:{top:.2%};width:{right - left:.2%};"
            f"height:{bottom - top:.2%};border:2px {'dashed' if is_dashed else 'solid'} {own_color}"
        )
        boxes.append(
            tag(
                "div",
                label,
                class_="box",
                title=name + suffix,
                style=style + ";display:none" * (index >= len(initial)),
                data_low=min(values, default=1.0),
                data_high=max(values, default=0.0),
            )
        )
    return boxes


def _list_rows(detections: Detections) -> list[tuple[float, ...]]:
    table = np.column_stack([detections.scores, detections.class_ids, detections.boxes])
    return list(dict.fromkeys(map(tuple, table.tolist())))


def render_skeletons(
    keypoints: Keypoints, canvas: Canvas, color: str | None = None, is_dashed: bool = False
) -> Markup:
    """Render the keypoints and their limbs, in `color` or else with the left and right apart."""
    colors = [
        color
        or COLORS[{"left": 0, "right": 1}.get(keypoints.get_label(index).partition(" ")[0], 2)]
        for index in range(keypoints.points.shape[1])
    ]
    limbs, joints = [], []
    positions = np.nan_to_num(keypoints.points * (canvas.width, canvas.height)).tolist()
    score_rows: Any = np.nan_to_num(keypoints.scores).tolist()
    for points, scores in zip(positions, score_rows, strict=True):
        for first, second in keypoints.skeleton:
            ends = dict(zip(("x1", "y1", "x2", "y2"), points[first] + points[second], strict=True))
            stroke = colors[first] if colors[first] == colors[second] else COLORS[2]
            lines = [
                tag("line", **ends, stroke="#000", stroke_opacity=0.5, stroke_width=5),
                tag("line", **ends, stroke=stroke, stroke_width=3),
            ]
            dashes = "6 8" if is_dashed else None
            limbs.append(_group(lines, min(scores[first], scores[second]), stroke_dasharray=dashes))
        for (x, y), score, fill in zip(points, scores, colors, strict=True):
            dot = tag("circle", cx=x, cy=y, r=3 if is_dashed else 5, fill=fill, stroke="#000")
            joints.append(_group([dot], score, class_="joint"))
    drawing = tag(
        "svg",
        limbs,
        joints,
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {canvas.width} {canvas.height}",
        stroke_linecap="round",
    )
    source = make_data_url("image/svg+xml", drawing.encode())
    return tag("img", src=source, alt="The skeleton", class_="skeleton", style=_FILL)


def _group(children: list[Markup], score: float, **attributes: Any) -> Markup:
    display = None if score >= DISPLAY_THRESHOLD else "none"
    return tag("g", children, data_score=repr(score), display=display, **attributes)


def choose_class_colors(segmentations: Sequence[Segmentation]) -> dict[int, str]:
    """Return a colour for each class that is present, by area. The background has none."""
    colors: dict[int, str] = {}
    for segmentation in segmentations:
        labels = segmentation.labels or ["background"]
        for class_id in segmentation.fractions:
            if not (class_id == 0 and BACKGROUND.fullmatch(labels[0])):
                colors.setdefault(class_id, COLORS[len(colors) % len(COLORS)])
    return colors


def render_mask(mask: np.ndarray, colors: Mapping[int, str], canvas: Canvas) -> Markup:
    """Render each class of `colors` as a tint with a solid outline. Unseen pixels are dimmed."""
    from PIL import Image, ImageColor

    size = (canvas.width, canvas.height)
    resized = np.asarray(
        Image.fromarray(mask.astype(np.int32)).resize(size, Image.Resampling.NEAREST)
    )
    class_ids, indices = np.unique(resized, return_inverse=True)
    palette = [
        (*ImageColor.getrgb(colors[class_id]), _MASK_ALPHA)
        if class_id in colors
        else (0, 0, 0, 170 * (class_id == NO_CLASS))
        for class_id in class_ids.tolist()
    ]
    pixels = np.array(palette, np.uint8)[indices]
    padded = np.pad(resized, 1, "edge")
    is_edge = (padded[:-2, 1:-1] != padded[2:, 1:-1]) | (padded[1:-1, :-2] != padded[1:-1, 2:])
    pixels[is_edge & (pixels[..., 3] == _MASK_ALPHA), 3] = 255
    return tag("img", src=encode_image(Image.fromarray(pixels), "png"), alt="The mask", style=_FILL)


def render_color_legend(entries: Sequence[tuple[str | None, str]]) -> Markup:
    """Render (colour, text) pairs. A colour of None gives an empty swatch."""
    keys = [
        [
            tag(
                "span",
                tag(
                    "span", "■" if color else "□", style=color and f"color:{color}", class_="swatch"
                ),
                " ",
                text,
            ),
            " ",
        ]
        for color, text in entries
    ]
    return tag("p", keys, class_="legend colors")
