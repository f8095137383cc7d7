"""The evaluation of a classifier."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from workbench.analysis.evaluation.class_mapping import NO_CLASS, ClassMapping
from workbench.analysis.evaluation.evaluation import Evaluation
from workbench.analysis.evaluation.metrics.base import divide_or_nan
from workbench.analysis.evaluation.outcomes import SampleOutcome
from workbench.analysis.tables import make_dataframe

if TYPE_CHECKING:
    import pandas as pd


class ClassificationEvaluation(Evaluation):
    """Adds top-1 and top-5 accuracy and the confusion matrix.

    Attributes:
        class_mapping: Maps the data set's labels to class ids.
        changed_count: The number of samples on whose class the targets disagree.
    """

    def __init__(
        self, names: Sequence[str], task: str | None, keep: int, class_mapping: ClassMapping
    ) -> None:
        super().__init__(names, task, keep)
        self.class_mapping, self.changed_count = class_mapping, 0
        self._top_1_counts, self._top_5_counts, self._agreement_counts = np.zeros(
            (3, len(names)), np.int64
        )
        self._confusion_counts: Counter[tuple[int, int]] = Counter()
        self._changed: list[tuple[str, int | None, list[int]]] = []
        self._mistakes: list[tuple[str, int | None, list[int]]] = []

    def _add_scores(self, outcome: SampleOutcome) -> None:
        assert outcome.ranking
        ranks, class_counts, top_score = outcome.ranking
        ranks = self.class_mapping.align_ids(ranks, class_counts)
        true_id = self.class_mapping.get_id(outcome.label, outcome.name)
        super()._add_scores(outcome)
        predicted_ids, get_name = ranks[:, 0], self.class_mapping.get_name
        row = (outcome.name, true_id, predicted_ids.tolist())
        is_agreeing = (predicted_ids == predicted_ids[0]) & (predicted_ids != NO_CLASS)
        self._agreement_counts += is_agreeing
        if not is_agreeing[1:].all():
            self.changed_count += 1
            self._append_row(self._changed, row)
            if true_id is None and self.task:
                other_id = predicted_ids[1:][~is_agreeing[1:]][0]
                description = f"{get_name(other_id)} became {get_name(predicted_ids[0])}"
                self._rank_sample(outcome, top_score, description, is_labelled=False)
        if true_id is not None:
            self.labelled += 1
            self._top_1_counts += predicted_ids == true_id
            self._top_5_counts += (ranks == true_id).any(axis=1)
            self._confusion_counts[true_id, int(predicted_ids[0])] += 1
            if predicted_ids[0] != true_id:
                self._append_row(self._mistakes, row)
                description = f"{get_name(true_id)} taken for {get_name(predicted_ids[0])}"
                self._rank_sample(outcome, top_score, description, is_labelled=True)

    @property
    def top_1(self) -> float:
        """The model's top-1 accuracy on labelled samples; NaN if there are none."""
        return divide_or_nan(self._top_1_counts[0], self.labelled)

    @property
    def top_5(self) -> float:
        """The model's top-5 accuracy on labelled samples; NaN if there are none."""
        return divide_or_nan(self._top_5_counts[0], self.labelled)

    @property
    def agreement(self) -> float:
        """The fraction of samples on whose class all targets agree; NaN with only one target."""
        compared_count = self.samples * (len(self.names) > 1)
        return divide_or_nan(self.samples - self.changed_count, compared_count)

    def _compute_accuracy(self, index: int) -> dict[str, float]:
        if not self.labelled:
            return super()._compute_accuracy(index)
        return {
            "top_1": divide_or_nan(self._top_1_counts[index], self.labelled),
            "top_5": divide_or_nan(self._top_5_counts[index], self.labelled),
        }

    def _compute_agreement(self, index: int) -> dict[str, float]:
        agreement = divide_or_nan(self._agreement_counts[index], self.samples)
        return {**super()._compute_agreement(index), "agreement": agreement}

    def _list_columns(self) -> list[str]:
        return list(dict.fromkeys(["top_1", "top_5", "agreement", *super()._list_columns()]))

    @cached_property
    def confusion(self) -> "pd.DataFrame":
        """The model's counts by true class (rows) and predicted class, for classes that occur."""
        import pandas as pd

        ids = sorted({class_id for pair in self._confusion_counts for class_id in pair})
        positions = {class_id: index for index, class_id in enumerate(ids)}
        counts = np.zeros((len(ids), len(ids)), np.int64)
        for (true_id, predicted), count in self._confusion_counts.items():
            counts[positions[true_id], positions[predicted]] = count
        names = [self.class_mapping.get_name(class_id) for class_id in ids]
        return pd.DataFrame(counts, pd.Index(names, name="true"), pd.Index(names, name="predicted"))

    @cached_property
    def changed(self) -> "pd.DataFrame":
        """The first `keep` samples that changed class, with the true class and each target's."""
        return self._make_sample_table(self._changed)

    @cached_property
    def mistakes(self) -> "pd.DataFrame":
        """The first `keep` samples that the model misclassifies, with the columns of `changed`."""
        return self._make_sample_table(self._mistakes)

    def _make_sample_table(self, rows: list[tuple[str, int | None, list[int]]]) -> "pd.DataFrame":
        columns, get_name = ["sample", "true", *self.names], self.class_mapping.get_name
        cells = (
            [name, *map(get_name, (true_id, *predicted_ids))]
            for name, true_id, predicted_ids in rows
        )
        return make_dataframe((dict(zip(columns, row, strict=True)) for row in cells), columns)

    def _describe_accuracy(self) -> str:
        if not self.labelled:
            return super()._describe_accuracy()
        low, high = _compute_wilson_interval(self.top_1, self.labelled)
        return (
            f"{self.names[0]}: top-1 {self.top_1:.2%} (95% interval {low:.1%} to {high:.1%}), "
            f"top-5 {self.top_5:.2%}, on {self.labelled:,} labelled samples."
        )

    def _describe_agreement(self) -> list[str]:
        change = "changed class" if self.task else "changed the index of their largest output"
        line = (
            f"Against {', '.join(self.names[1:])}, {self.changed_count:,} of {self.samples:,} "
            f"{change} ({self.agreement:.2%} agree)."
        )
        return [*super()._describe_agreement(), line]


def _compute_wilson_interval(fraction: float, total: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval, which is valid for few samples and near 100%."""
    z_squared_over_n = 1.96**2 / total
    centre, half_width = (
        fraction + z_squared_over_n / 2,
        np.sqrt(z_squared_over_n * (fraction * (1 - fraction) + z_squared_over_n / 4)),
    )
    return max(centre - half_width, 0.0) / (1 + z_squared_over_n), (centre + half_width) / (
        1 + z_squared_over_n
    )
