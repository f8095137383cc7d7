"""The view of an evaluation."""

import io
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup

from workbench.analysis.evaluation.classification import ClassificationEvaluation
from workbench.analysis.evaluation.evaluation import Evaluation
from workbench.analysis.evaluation.metrics.formatting import (
    format_metric_title,
    format_metric_value,
)
from workbench.analysis.evaluation.previews import MAX_CURVE_LENGTH, Preview
from workbench.analysis.tasks.predictions import Prediction
from workbench.utils.formatting import shorten_name, shorten_text
from workbench.views.elements import (
    render_download,
    render_figures,
    render_note,
    render_summary,
    render_table_section,
)
from workbench.views.export import to_csv
from workbench.views.markup import join, make_data_url, tag
from workbench.views.plot import Axis, Bar, Plot, render_bar_chart
from workbench.views.registry import render_result
from workbench.views.sections.audio import render_clip_thumbnail
from workbench.views.sections.signals import render_curves
from workbench.views.sections.tasks import render_overlay
from workbench.views.text_metrics import estimate_text_width

if TYPE_CHECKING:
    import pandas as pd
    from PIL.Image import Image

MAX_CLASSES = 20
MAX_BARS = 12
CELL_WIDTH, CELL_HEIGHT = 34, 24
_CLASS_CHART_TITLES = {
    "ap": "Average precision by class",
    "iou": "IoU by class",
    "keypoint_error": "Error by keypoint",
}


@render_result.register(Evaluation)
def render_evaluation(evaluation: Evaluation) -> Markup:
    suffix = " against the baseline" * (evaluation.truth_name in evaluation.names)
    figures = {
        format_metric_title(key)
        + suffix * (key == evaluation.headline != "agreement"): format_metric_value(key, value)
        for key, value in evaluation.main_metrics.items()
    }
    tables = {"Per class": evaluation.per_class, "Worst samples": evaluation.worst}
    confusion = None
    if isinstance(evaluation, ClassificationEvaluation):
        tables = {"Changed class": evaluation.changed, "Mistakes": evaluation.mistakes}
        confusion = not evaluation.confusion.empty and _render_confusion(evaluation.confusion)
    tables["Unreadable"] = evaluation.unreadable
    return join(
        [
            render_summary(evaluation.summary(), evaluation.list_notes()),
            render_figures({"Samples": f"{evaluation.samples:,}", **figures}),
            len(evaluation.table) > 1
            and render_table_section(evaluation.table, "Accuracy", is_open=True),
            confusion,
            _render_class_chart(evaluation.per_class),
            _render_worst_samples(evaluation),
            [render_table_section(rows, title) for title, rows in tables.items() if len(rows)],
        ]
    )


def _render_class_chart(table: "pd.DataFrame") -> Markup | None:
    key = next((key for key in _CLASS_CHART_TITLES if key in table), None)
    if key is None or len(table) < 2:
        return None
    rows = table.dropna(subset=key).sort_values(
        key, ascending=key != "keypoint_error", kind="stable"
    )
    bars = [
        Bar(label, value, f"{value:.1%}", "none")
        for label, value in zip(rows["label"], rows[key][:MAX_BARS], strict=False)
    ]
    selection = f": the worst {len(bars)} of {len(rows):,}" * (len(bars) < len(rows))
    return render_bar_chart(_CLASS_CHART_TITLES[key] + selection, bars)


def _render_worst_samples(evaluation: Evaluation) -> Markup | None:
    truth = {"labels": "truth", "input": "input"}.get(str(evaluation.truth_name), "baseline")
    cards = [
        tag(
            "figure",
            tag("figcaption", tag("b", shorten_name(sample.name, 32)), " ", sample.description),
            drawing,
        )
        for sample in evaluation.worst_samples
        if sample.preview and (drawing := _render_preview(sample.preview, truth))
    ]
    return (
        join([tag("h3", "Worst samples"), tag("div", cards, class_="samples")]) if cards else None
    )


def _render_preview(preview: Preview, truth_name: str) -> Markup | None:
    sides = {truth_name: preview.expected, "model": preview.actual}
    if isinstance(preview.actual, Prediction):
        return render_overlay(preview.image, sides)
    if isinstance(preview.actual, np.ndarray):
        title = f"The first {MAX_CURVE_LENGTH:,} values" * (preview.actual.size == MAX_CURVE_LENGTH)
        if preview.actual.size > 1:
            return render_curves(title, sides, height=130, width=340)
        values = {name: f"{side.item():.4g}" for name, side in sides.items()}
        return join([_render_input(preview), render_figures(values, "facts")])
    if preview.actual is not None:
        images = {"input": preview.image, **sides}
        panels = [tag("div", render_note(n), _render_image(i, n)) for n, i in images.items() if i]
        return tag("div", panels, class_="sides")
    return _render_input(preview)


def _render_input(preview: Preview) -> Markup | None:
    if preview.audio:
        return render_clip_thumbnail(preview.audio)
    return _render_image(preview.image, "The sample") if preview.image else None


def _render_image(image: "Image", description: str) -> Markup:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=88)
    source = make_data_url("image/jpeg", file.getvalue())
    return tag("img", src=source, alt=description, width=144, class_="photo")


def _render_confusion(confusion: "pd.DataFrame") -> Markup:
    counts, names = confusion.to_numpy(), list(confusion.index)
    errors = counts - np.diag(counts.diagonal())
    class_indices = np.sort(
        np.argsort(-(errors.sum(0) + errors.sum(1)), kind="stable")[:MAX_CLASSES]
    )
    rows, columns = np.unravel_index(np.argsort(-errors, axis=None)[:MAX_BARS], errors.shape)
    bars = [
        Bar(
            f"{shorten_text(names[r], 16)} → {shorten_text(names[c], 16)}",
            errors[r, c],
            f"{errors[r, c]:,}",
            "bad",
        )
        for r, c in zip(rows, columns, strict=True)
        if errors[r, c]
    ]
    charts = [
        _render_confusion_matrix(counts, names, class_indices),
        bars and render_bar_chart("Commonest mistakes: true → predicted", bars),
    ]
    csv = to_csv(confusion.reset_index(allow_duplicates=True))
    return join(
        [
            tag("div", charts, class_="beside"),
            len(class_indices) < len(names)
            and render_note(f"The {len(class_indices)} most confused of {len(names):,} classes."),
            tag("p", render_download("confusion.csv", "Confusion matrix CSV", csv)),
        ]
    )


def _render_confusion_matrix(
    counts: np.ndarray, names: list[str], class_indices: np.ndarray
) -> Markup:
    """Render the matrix. A column has its row's number, which fits where a name would not."""
    size = len(class_indices)
    rows = [
        (size - row - 0.5, f"{shorten_text(names[index], 20)} ({row + 1})")
        for row, index in enumerate(class_indices)
    ]
    x = Axis(0, size, [(column + 0.5, str(column + 1)) for column in range(size)])
    left = round(max(estimate_text_width(label) for _, label in rows)) + 16
    height, width = 50 + CELL_HEIGHT * size, max(left + CELL_WIDTH * size + 12, 380)
    title = "Confusion: true class down, predicted across"
    plot = Plot(title, x, Axis(0, size, rows), height, width, left)
    plot.marks.clear()  # its grid lines would cross the cells
    for (y, _), true_class in zip(rows, class_indices, strict=True):
        total = counts[true_class].sum()
        for column, predicted in enumerate(class_indices):
            count, xs = counts[true_class, predicted], (column + 0.03, column + 0.97)
            plot.draw_box(
                xs,
                (y - 0.46, y + 0.46),
                f"{count:,} of {total:,} {names[true_class]} taken for {names[predicted]}",
                class_="toned",
                data_tone="none" if not count else "good" if predicted == true_class else "bad",
                opacity=0.2 + 0.45 * (count / total) ** 0.5 if count else 0.07,
                rx=3,
            )
            if count:
                plot.label_box(xs, y, [str(count)], "")
    return plot.render()
