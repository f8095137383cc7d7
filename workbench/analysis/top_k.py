"""The classes with the highest scores."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.analysis.tables import make_dataframe
from workbench.data.labels import align_labels
from workbench.errors import InputError
from workbench.utils.display import Displayable
from workbench.utils.validation import require_count

if TYPE_CHECKING:
    import pandas as pd

    from workbench.analysis.audio_timeline import Timeline
    from workbench.data.audio.windows import AudioWindows


class TopK(Displayable):
    """The `k` highest-scoring classes of each row of an output. Ties go to the lower class id.

    Args:
        scores: Real scores, with the classes on the last axis that is not of size 1.
        k: The maximum number of classes for each row.
        labels: The class names, in id order.
        image: The input image, for display.
        notes: Lines to append to the summary.

    Attributes:
        ids: The class ids [rows, k], from the highest score down.
        scores: The scores of `ids`.
        audio, timeline: Those of the run's `Result`, for display.

    Raises:
        InputError: `k` is less than 1, or `scores` is empty.
    """

    audio: "AudioWindows | None" = None
    timeline: "Timeline | None" = None

    def __init__(
        self,
        scores: np.ndarray,
        k: int,
        labels: Sequence[str] | None = None,
        image: Any = None,
        notes: Sequence[str] = (),
    ) -> None:
        require_count("k", k)
        if not scores.size:
            raise InputError("The output is empty, so it has no top classes.")
        # Some networks end in N×C×1×1: the classes are on the last axis that is not 1.
        shape = list(scores.shape) or [1]
        while len(shape) > 2 and shape[-1] == 1:
            shape.pop()
        rows = scores.astype(np.float64).reshape(-1, shape[-1])
        self.ids = np.argsort(-rows, axis=1, kind="stable")[:, :k]
        self.scores = np.take_along_axis(rows, self.ids, axis=1)
        self.labels = align_labels(list(labels), shape[-1]) if labels else None
        self.image = image
        self.notes = list(notes)

    def get_label(self, class_id: int | np.integer) -> str:
        """Return the name of `class_id`, or "class N" if it has none."""
        return (self.labels and self.labels[class_id]) or f"class {class_id}"

    @cached_property
    def table(self) -> "pd.DataFrame":
        """The columns id, label and score; for a batch, also row."""
        rows = (
            {"row": row, "id": int(class_id), "label": self.get_label(class_id), "score": score}
            for row, (ids, scores) in enumerate(zip(self.ids, self.scores, strict=True))
            for class_id, score in zip(ids, scores, strict=True)
        )
        return make_dataframe(rows, ["row"] * (len(self.ids) > 1) + ["id", "label", "score"])

    def summary(self) -> str:
        top_class = f"{self.get_label(self.ids[0, 0])} ({self.scores[0, 0]:.3g})"
        row_note = f" in the first of {len(self.ids):,} rows" if len(self.ids) > 1 else ""
        return "\n".join([f"Top class{row_note}: {top_class}.", *self.notes])
