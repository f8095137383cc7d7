"""Views of detections, segmentations and keypoints, alone or of several sides together."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup

from workbench.analysis.tasks.predictions import (
    DISPLAY_THRESHOLD,
    NO_CLASS,
    Detections,
    Keypoints,
    Prediction,
    Segmentation,
)
from workbench.utils.formatting import shorten_text
from workbench.views.elements import render_note, render_summary, render_table_section
from workbench.views.markup import join, tag
from workbench.views.overlays import (
    COLORS,
    Canvas,
    choose_class_colors,
    render_boxes,
    render_color_legend,
    render_mask,
    render_skeletons,
)
from workbench.views.registry import render_result

if TYPE_CHECKING:
    from PIL.Image import Image

_LARGE_SIDE, _MEDIUM_SIDE, _SMALL_SIDE = 480, 320, 240  # in CSS pixels
_MASK_SATURATION = 0.3  # of the photograph, so that a tint keeps the colour that the legend has
_MAX_LEGEND_ENTRIES = 32


@render_result.register(Prediction)
def render_prediction(prediction: Prediction, extra_tables: Markup | None = None) -> Markup:
    if isinstance(prediction, Segmentation):
        canvas = Canvas(prediction.image, _LARGE_SIDE, prediction.image_size, _MASK_SATURATION)
        drawing = _render_segmentation(prediction, choose_class_colors([prediction]), canvas)
    else:
        canvas = Canvas(prediction.image, _LARGE_SIDE, prediction.image_size)
        drawing = _render_layers({"": prediction}, canvas, has_slider=True)
    title = type(prediction).__name__
    table = not prediction.table.empty and render_table_section(
        prediction.table, title, is_open=True
    )
    beside = tag("div", drawing, tag("div", table, extra_tables, class_="tables"), class_="beside")
    return join([render_summary(prediction.summary(), prediction.notes), beside])


def render_overlay(
    image: "Image | None", predictions: Mapping[str, Prediction], is_small: bool = True
) -> Markup:
    """Render several predictions for one `image` together, each under its name.

    Boxes and skeletons share one photograph, and masks are side by side. Unless `is_small`, there
    is a slider, and the pixels in which the first and the last mask differ.
    """
    size = next(iter(predictions.values())).image_size
    masks = {name: p for name, p in predictions.items() if isinstance(p, Segmentation)}
    if not masks:
        canvas = Canvas(image, _SMALL_SIDE if is_small else _LARGE_SIDE, size)
        return _render_layers(predictions, canvas, has_slider=not is_small)
    canvas = Canvas(image, _SMALL_SIDE if is_small else _MEDIUM_SIDE, size, _MASK_SATURATION)
    colors = choose_class_colors(list(masks.values()))
    panels = [
        tag("div", render_note(name), _render_segmentation(segmentation, colors, canvas))
        for name, segmentation in masks.items()
    ]
    first, last = (list(masks.values())[index].mask for index in (0, -1))
    if not is_small and first.shape == last.shape and (differs := first != last).any():
        layer = render_mask(_dilate(differs, canvas), {1: COLORS[3]}, canvas)
        panels.append(tag("div", render_note("Where they differ"), canvas.render(layer)))
    return tag("div", panels, class_="beside")


def _dilate(is_set: np.ndarray, canvas: Canvas) -> np.ndarray:
    """Reduce `is_set` to half the size of `canvas`, so that a single pixel stays visible."""
    for axis, size in enumerate((canvas.height, canvas.width)):
        count = min(is_set.shape[axis], max(size // 2, 1))
        is_set = np.logical_or.reduceat(
            is_set, np.arange(count) * is_set.shape[axis] // count, axis
        )
    return is_set


def _render_layers(
    predictions: Mapping[str, Prediction], canvas: Canvas, has_slider: bool
) -> Markup:
    """Render boxes or skeletons. Several predictions get a colour each, and all but one dashes."""
    layers, legend, threshold = [], [], DISPLAY_THRESHOLD
    for index, (name, prediction) in enumerate(predictions.items()):
        color, is_dashed = COLORS[index % len(COLORS)] if name else None, index > 0
        if isinstance(prediction, Detections):
            layers.append(
                tag("div", render_boxes(prediction, color, is_dashed, has_slider), data_side=name)
            )
            threshold = prediction.threshold or 0
        elif isinstance(prediction, Keypoints):
            layers.append(
                tag("div", render_skeletons(prediction, canvas, color, is_dashed), data_side=name)
            )
        if name:
            legend.append((color, name + " (dashed)" * is_dashed))
        elif isinstance(prediction, Keypoints) and prediction.get_label(-1).startswith("right "):
            legend += [(COLORS[0], "left"), (COLORS[1], "right")]
    drawing = canvas.render(*layers, threshold=threshold if has_slider else None)
    return _add_legend(drawing, legend, canvas)


def _render_segmentation(
    segmentation: Segmentation, colors: Mapping[int, str], canvas: Canvas
) -> Markup:
    legend = [
        (
            colors.get(class_id),
            f"{shorten_text(segmentation.get_label(class_id), 32)} {_format_area(fraction)}",
        )
        for class_id, fraction in list(segmentation.fractions.items())[:_MAX_LEGEND_ENTRIES]
    ]
    if (segmentation.mask == NO_CLASS).any():
        legend.append(("#222", "no class (cropped away, or NaN)"))
    return _add_legend(
        canvas.render(render_mask(segmentation.mask, colors, canvas)), legend, canvas
    )


def _format_area(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.0005 else "<0.1%"


def _add_legend(drawing: Markup, legend: list[tuple[str | None, str]], canvas: Canvas) -> Markup:
    style = f"width:{max(canvas.width, _SMALL_SIDE)}px;max-width:100%"
    return tag("div", drawing, bool(legend) and render_color_legend(legend), style=style)
