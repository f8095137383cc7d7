"""A model's first output over the windows of an audio clip."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from workbench.utils.display import Displayable

if TYPE_CHECKING:
    import pandas as pd

MAX_COLUMNS = 2048
MAX_CURVES = 6
_TIME_COLUMNS = ("start_seconds", "end_seconds")
_SPARKLINE_WIDTH, _SPARKLINE_LEVELS = 60, "▁▂▃▄▅▆▇█"


def reduce_to_row(output: np.ndarray) -> np.ndarray:
    """Return the values of `output`; or, if it has too many for a table, its min, mean and max."""
    values = np.ravel(np.abs(output) if output.dtype.kind == "c" else output).astype(np.float32)
    if values.size <= MAX_COLUMNS:
        return values
    return np.array([values.min(), values.mean(), values.max()])


def name_columns(output_size: int, labels: Sequence[str] | None, is_ranked: bool) -> list[str]:
    """Return a distinct name for each value of `reduce_to_row`. `is_ranked` means class scores."""
    if output_size > MAX_COLUMNS:
        return ["min", "mean", "max"]
    defaults = [f"{'class' if is_ranked else 'value'} {index}" for index in range(output_size)]
    defaults = ["score"] if output_size == 1 else defaults
    names = dict.fromkeys(_TIME_COLUMNS)
    for index, label in enumerate(labels if labels and len(labels) == output_size else defaults):
        name = label or defaults[index]
        names[f"{name} ({index})" if name in names else name] = None
    return list(names)[len(_TIME_COLUMNS) :]


class Timeline(Displayable):
    """The real values of a model's first output that is not state, for each window of a clip.

    Attributes:
        seconds: The start and the end of each window [windows, 2].
        scores: The values [windows, columns].
        names: The name of each column: a class's label, or "score" for a lone value.
        selected_index: The window whose outputs the `Result` holds.
        is_streaming: Whether the model kept its state from one window to the next.
    """

    def __init__(
        self,
        seconds: np.ndarray,
        scores: np.ndarray,
        names: list[str],
        selected_index: int,
        is_streaming: bool,
    ) -> None:
        self.seconds, self.scores, self.names = seconds, scores, names
        self.selected_index, self.is_streaming = selected_index, is_streaming

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per window: start_seconds, end_seconds, and a column for each of `names`."""
        import pandas as pd

        columns = [*_TIME_COLUMNS, *self.names]
        return pd.DataFrame(np.hstack([self.seconds, self.scores]), columns=columns)

    @cached_property
    def finite_scores(self) -> np.ndarray:
        """`scores` with zero in place of NaN and infinity, for drawing."""
        return np.nan_to_num(self.scores, posinf=0, neginf=0)

    @property
    def times(self) -> np.ndarray:
        """The middle of each window, in seconds."""
        return self.seconds.mean(1)

    def list_top_columns(self) -> list[int]:
        """Return the columns with the highest peaks, from the highest down."""
        return np.argsort(-self.finite_scores.max(0), kind="stable")[:MAX_CURVES].tolist()

    def summary(self) -> str:
        peaks = []
        for column in self.list_top_columns()[:3]:
            row = self.finite_scores[:, column].argmax()
            peaks.append(
                f"{self.names[column]} {self.scores[row, column]:.3g} at {self.times[row]:.2f} s"
            )
        sentences = [f"Highest in {len(self.scores):,} runs: {', '.join(peaks)}."]
        if count := np.count_nonzero(~np.isfinite(self.scores)):
            sentences.append(f"{count:,} of {self.scores.size:,} values are not finite.")
        if self.is_streaming:
            is_last = self.selected_index == len(self.scores) - 1
            sentences.append(f"The outputs are those of {'the last' if is_last else 'that'} run.")
        return " ".join(sentences)

    def format_sparklines(self) -> str:
        """Return a line of bars for each top column. A bar is the peak of its share of the time."""
        columns = self.list_top_columns()
        starts = np.unique(np.arange(_SPARKLINE_WIDTH) * len(self.scores) // _SPARKLINE_WIDTH)
        peaks = np.maximum.reduceat(self.finite_scores[:, columns], starts).astype(np.float64)
        low, high = self.get_value_range()
        levels = np.rint((peaks - low) / (high - low) * (len(_SPARKLINE_LEVELS) - 1)).astype(int)
        lines = [
            f"{''.join(_SPARKLINE_LEVELS[level] for level in row)} {self.names[column]}"
            for column, row in zip(columns, levels.T, strict=True)
        ]
        heading = f"From 0 to {self.seconds[-1, 1]:.2f} s, on a scale of {low:.3g} to {high:.3g}:"
        return "\n".join([heading, *lines])

    def get_value_range(self) -> tuple[float, float]:
        """Return the range of the top columns, widened to include 0 and 1."""
        values = self.finite_scores[:, self.list_top_columns()]
        return min(float(values.min()), 0.0), max(float(values.max()), 1.0)
