"""The interface of accumulators."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self


class Accumulator(ABC):
    """The sufficient statistics of a task's metrics over some samples.

    Each sample is scored into its own accumulator, on any worker. Merging those in sample order
    gives the same metrics however the samples were partitioned.

    Attributes:
        headline: The key of the metric that stands for the task.
        agreement_key: The key of the fraction that `Evaluation.agreement` reports, if any.
    """

    headline: ClassVar[str]
    agreement_key: ClassVar[str | None] = None

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Add the samples of `other`, which follow those of this accumulator."""

    @abstractmethod
    def compute_metrics(self) -> dict[str, float]:
        """Return every metric by key. One that the samples leave undefined is NaN."""

    @abstractmethod
    def get_sample_error(self) -> tuple[float, str]:
        """Return the error by which one sample is ranked (0 if none), and its description."""

    def compute_class_metrics(self) -> dict[int, dict[str, Any]]:
        """Return the metrics of each class or keypoint that occurs, by its index."""
        return {}

    def get_notes(self) -> list[str]:
        """Return what a reader must know to interpret the metrics."""
        return []


def divide_or_nan(numerator: Any, denominator: Any) -> float:
    return float(numerator / denominator) if denominator else float("nan")
