"""What a worker returns for one sample. It is small, whatever the sizes of the tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.evaluation.metrics.base import Accumulator
from workbench.analysis.evaluation.previews import Preview


class ClassRanking(NamedTuple):
    ranks: np.ndarray  # for each target, its top class ids in order
    class_counts: tuple[int, ...]  # for each target, its number of classes
    top_score: float  # of the first target; infinite if its scores hold NaN


class SampleOutcome(NamedTuple):
    """One sample's scores, or the `error` that made it unreadable.

    Attributes:
        label: A classifier's label, which only the whole data set can map to a class id.
        scores: For each target, its accuracy; empty if the sample has no truth.
        is_reconstruction: Whether the truth of `scores` is the sample's own input.
        agreements: For each baseline, the first target's accuracy if the baseline is the truth.
        custom_values: For each target, what the caller's metric function returned.
        clipping: For each target, its counts of clipped and of nonzero input values.
        class_names: The first target's names for its classes or keypoints.
        note: How the sample was reduced to one result, if it took several runs.
    """

    name: str
    error: str = ""
    label: Any = None
    ranking: ClassRanking | None = None
    scores: Sequence[Accumulator] = ()
    is_reconstruction: bool = False
    agreements: Sequence[Accumulator] = ()
    custom_values: Sequence[Mapping[str, float]] = ()
    clipping: Sequence[tuple[int, int]] = ()
    class_names: Sequence[str] = ()
    preview: Preview = Preview()
    note: str = ""
