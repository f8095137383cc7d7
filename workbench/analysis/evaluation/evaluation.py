"""The result of an evaluation."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.analysis.evaluation.metrics.base import Accumulator, divide_or_nan
from workbench.analysis.evaluation.metrics.formatting import MAIN_METRICS, format_metrics
from workbench.analysis.evaluation.outcomes import SampleOutcome
from workbench.analysis.evaluation.previews import Preview
from workbench.analysis.tables import make_dataframe
from workbench.errors import InputError
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count

if TYPE_CHECKING:
    import pandas as pd

MAX_PREVIEWS = 6
# Past this fraction of clipped values, the samples are on another scale than the input.
_MAX_CLIPPED_FRACTION = 0.5


class RankedSample(NamedTuple):
    name: str
    error: float
    description: str
    preview: Preview | None  # only for the first `MAX_PREVIEWS`


class Evaluation(Displayable):
    """Accuracy and agreement over a data set, as `Model.evaluate` returns them.

    Args:
        names: The name of each target: first the model, then what it ran against.
        task: The task that was scored, or None if it is unknown.
        keep: The maximum number of rows in each list of samples.

    Attributes:
        samples: The number of samples that ran.
        labelled: The number of those that were scored against a label.
        unreadable_count: The number of samples that were skipped.
        worst_samples: The rows of `worst`, with previews.
    """

    def __init__(self, names: Sequence[str], task: str | None, keep: int) -> None:
        self.names, self.task, self._max_row_count = list(names), task, keep
        self.notes: list[str] = []
        self.samples = self.labelled = self.unreadable_count = 0
        self.worst_samples: list[RankedSample] = []
        self._scores: list[Accumulator] = []
        self._agreements: list[Accumulator] = []
        # By key: the sum for each target, then the number of samples for each.
        self._custom_sums: dict[str, np.ndarray] = defaultdict(self._create_sums)
        self._clipping = np.zeros((len(names), 2), np.int64)
        self._class_names: Sequence[str] = ()
        self._unreadable: list[tuple[str, str]] = []
        self._is_ranked_by_label = False
        self._sample_note = ""

    def _create_sums(self) -> np.ndarray:
        return np.zeros((2, len(self.names)))

    def add(self, outcome: SampleOutcome) -> None:
        """Count one sample. This takes ownership of the accumulators of `outcome`."""
        if outcome.error:
            self.unreadable_count += 1
            self._append_row(self._unreadable, (outcome.name, outcome.error))
            return
        self._add_scores(outcome)
        self.samples += 1
        self._clipping += outcome.clipping
        self._class_names = self._class_names or outcome.class_names
        self._sample_note = self._sample_note or outcome.note
        for index, values in enumerate(outcome.custom_values):
            for key, value in values.items():
                self._custom_sums[key][:, index] += value, 1

    def _add_scores(self, outcome: SampleOutcome) -> None:
        is_labelled = bool(outcome.scores) and not outcome.is_reconstruction
        self.labelled += is_labelled
        for accumulator in (outcome.scores or outcome.agreements)[:1]:
            error, description = accumulator.get_sample_error()
            if error:
                self._rank_sample(outcome, error, description, is_labelled)
        for totals, accumulators in (
            (self._scores, outcome.scores),
            (self._agreements, outcome.agreements),
        ):
            for total, accumulator in zip(totals, accumulators, strict=False):
                total.merge(accumulator)
            totals += accumulators[len(totals) :]
        if self.labelled and not self._is_ranked_by_label:
            self.worst_samples.clear()

    def _rank_sample(
        self, outcome: SampleOutcome, error: float, description: str, is_labelled: bool
    ) -> None:
        """Insert a sample into `worst_samples`. Labelled samples displace all unlabelled ones."""
        samples = self.worst_samples
        if is_labelled and not self._is_ranked_by_label:
            samples.clear()
            self._is_ranked_by_label = True
        if is_labelled or not self.labelled:
            index = bisect_right(samples, -error, key=lambda sample: -sample.error)
            preview = outcome.preview if index < MAX_PREVIEWS else None
            samples.insert(index, RankedSample(outcome.name, error, description, preview))
            del samples[self._max_row_count :]
            if len(samples) > MAX_PREVIEWS:
                samples[MAX_PREVIEWS] = samples[MAX_PREVIEWS]._replace(preview=None)

    def _append_row(self, rows: list[Any], row: Any) -> None:
        if len(rows) < self._max_row_count:
            rows.append(row)

    def _get_clipped_fractions(self) -> dict[str, float]:
        """Return the fraction of nonzero input values that each target clipped, if not 0."""
        rows = zip(self.names, self._clipping, strict=True)
        return {name: divide_or_nan(*counts) for name, counts in rows if counts[0]}

    def check_clipping(self) -> None:
        """Raise InputError if a target's quantization clipped most of its input values."""
        for name, fraction in self._get_clipped_fractions().items():
            if fraction > _MAX_CLIPPED_FRACTION:
                raise InputError(
                    f"{name} clipped {fraction:.1%} of the nonzero input values in "
                    f"{format_count(self.samples, 'sample')}, as they are outside its quantization "
                    "range. Floats are quantized as they are: scale them as in training, or pass "
                    "pixels as uint8 to have them scaled."
                )

    @cached_property
    def _accuracies(self) -> list[dict[str, float]]:
        return [accumulator.compute_metrics() for accumulator in self._scores]

    @cached_property
    def _agreement_metrics(self) -> list[dict[str, float]]:
        return [accumulator.compute_metrics() for accumulator in self._agreements]

    def _compute_accuracy(self, index: int) -> dict[str, float]:
        return self._accuracies[index] if self._scores else {}

    def _compute_custom_metrics(self, index: int) -> dict[str, float]:
        return {key: divide_or_nan(*sums[:, index]) for key, sums in self._custom_sums.items()}

    def _compute_agreement(self, index: int) -> dict[str, float]:
        """Return the agreement of the first target with target `index`."""
        if not self._agreements:
            return {}
        accumulator, metrics = self._agreements[index - 1], self._agreement_metrics[index - 1]
        fraction_key, headline = accumulator.agreement_key, accumulator.headline
        fraction = {"agreement": metrics[fraction_key]} if fraction_key else {}
        return {**fraction, f"agreement_{headline}": metrics[headline]}

    @property
    def agreement(self) -> float:
        """The fraction of boxes, pixels or keypoints that agree with the most distant baseline.

        It is NaN with no baseline, and for regression, which has `metrics["agreement_snr_db"]`.
        """
        rows = map(self._compute_agreement, range(1, len(self.names)))
        return float(np.min([row.get("agreement", np.nan) for row in rows] or np.nan))

    @property
    def truth_name(self) -> str | None:
        """What `metrics` compares with: "labels", "input", a baseline's name, or None."""
        if self.labelled:
            return "labels"
        return "input" if self._scores else self.names[1] if len(self.names) > 1 else None

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The model's metrics by key. With no labels, the first baseline's output is the truth."""
        metrics = self._compute_accuracy(0) or next(iter(self._agreement_metrics), {})
        agreement = self._compute_agreement(1) if len(self.names) > 1 else {}
        if "agreement" in agreement:
            agreement["agreement"] = self.agreement
        return {**metrics, **agreement, **self._compute_custom_metrics(0)}

    @property
    def headline(self) -> str | None:
        """The key of the metric that stands for the task, or None if nothing was measured."""
        return next(iter(self._custom_sums or self.metrics), None)

    @property
    def main_metrics(self) -> dict[str, float]:
        """The entries of `metrics` that a view shows."""
        keys = [*MAIN_METRICS, *self._custom_sums]
        is_duplicate = not self._compute_accuracy(0)  # the task's keys then hold the agreement
        return {
            key: value
            for key, value in self.metrics.items()
            if key in keys or (key.startswith("agreement_") and not is_duplicate)
        }

    def _list_columns(self) -> list[str]:
        accuracy = [key for key in self._compute_accuracy(0) if key in MAIN_METRICS]
        agreement = self._compute_agreement(1) if len(self.names) > 1 else {}
        return list(dict.fromkeys([*accuracy, *self._custom_sums, *agreement]))

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per model or backend. Its agreement is with the first row."""
        columns = self._list_columns()
        rows = (
            {
                "run": name,
                "samples": self.samples,
                **dict.fromkeys(columns, np.nan),
                **self._compute_accuracy(index),
                **(self._compute_agreement(index) if index else {}),
                **self._compute_custom_metrics(index),
            }
            for index, name in enumerate(self.names)
        )
        return make_dataframe(rows, ["run", "samples", *columns])

    @cached_property
    def per_class(self) -> "pd.DataFrame":
        """The metrics of each class of a detector or a segmenter, or of each keypoint."""
        accumulators, names = self._scores or self._agreements, dict(enumerate(self._class_names))
        metrics = accumulators[0].compute_class_metrics() if accumulators else {}
        rows = [{"label": names.get(i) or f"class {i}", **row} for i, row in metrics.items()]
        return make_dataframe(rows, list(rows[0]) if rows else ["label"])

    @cached_property
    def worst(self) -> "pd.DataFrame":
        """The `keep` samples with the largest errors, from the largest down."""
        columns = ["sample", "error", "description"]
        rows = (dict(zip(columns, sample, strict=False)) for sample in self.worst_samples)
        return make_dataframe(rows, columns)

    @cached_property
    def unreadable(self) -> "pd.DataFrame":
        """The first `keep` samples that were skipped, with the reasons."""
        rows = ({"sample": name, "reason": reason} for name, reason in self._unreadable)
        return make_dataframe(rows, ["sample", "reason"])

    def _describe_accuracy(self) -> str:
        metrics, samples = _format_main_metrics(self._compute_accuracy(0)), self.samples
        if self.labelled:
            labelled = format_count(self.labelled, "labelled sample")
            return f"{self.names[0]}: {metrics}, on {labelled}."
        if metrics:
            inputs = format_count(samples, "input")
            return f"{self.names[0]} reproduces its {inputs} with {metrics}."
        suffix = "" if self._custom_sums else ", with no labels"
        return f"{self.names[0]} ran on {format_count(samples, 'sample')}{suffix}."

    def _describe_agreement(self) -> list[str]:
        return [
            f"With {name} as the truth: {_format_main_metrics(metrics)}."
            for name, metrics in zip(self.names[1:], self._agreement_metrics, strict=False)
        ]

    def list_notes(self) -> list[str]:
        """Return the lines of `summary` that describe the method, rather than the result."""
        accumulators = (self._scores or self._agreements)[:1]
        notes = [note for accumulator in accumulators for note in accumulator.get_notes()]
        return list(filter(None, [*notes, self._sample_note, *self.notes]))

    def summary(self) -> str:
        lines = [self._describe_accuracy()]
        if custom_metrics := self._compute_custom_metrics(0):
            lines.append(f"Mean over the samples: {format_metrics(custom_metrics)}.")
        if len(self.names) > 1:
            lines += self._describe_agreement()
        if 0 < self.labelled < self.samples:
            lines.append(f"{self.samples - self.labelled:,} of {self.samples:,} have no label.")
        for name, fraction in self._get_clipped_fractions().items():
            lines.append(f"{name} clipped {100 * fraction:.3g}% of the nonzero input values.")
        if self.unreadable_count:
            name, reason = self._unreadable[0]
            message = reason if name in reason else f"{name}: {reason}"
            lines.append(f"{self.unreadable_count:,} could not be read. The first: {message}")
        return "\n".join([*lines, *self.list_notes()])


def _format_main_metrics(metrics: dict[str, float]) -> str:
    return format_metrics({key: value for key, value in metrics.items() if key in MAIN_METRICS})
