"""The interface of scorers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from workbench.analysis.evaluation.metrics.base import Accumulator
from workbench.analysis.result import Result
from workbench.data.input_files import parse_input
from workbench.data.options import InputOptions
from workbench.utils import filesystem


@dataclass(frozen=True)
class ScoringOptions:
    """The keywords of `Model.evaluate` that scorers read, which it documents.

    Attributes:
        annotation_classes: The classes that the annotation files name. A mask's values index them.
    """

    input_options: InputOptions
    output: int | None = None
    threshold: float = 0.5
    classes: Sequence[str] | None = None
    ignore_index: int | None = None
    annotation_classes: Sequence[str] = ()


class LabelFile(NamedTuple):
    """A label's file, read in advance so that a worker needs no access to it."""

    path: filesystem.PathLike
    data: bytes


class Score(NamedTuple):
    """One sample's accumulator, and the two sides that it compares, in a form for drawing."""

    accumulator: Accumulator
    expected: Any
    actual: Any


class Scorer[P](ABC):
    """Scores the predictions, of type `P`, of one task. It can be pickled."""

    reads_files: ClassVar[bool] = False  # whether a label may be a path

    def __init__(self, options: ScoringOptions) -> None:
        self.options = options

    @abstractmethod
    def predict(self, result: Result) -> P:
        """Decode the outputs of one run."""

    @abstractmethod
    def accepts_label(self, label: Any) -> bool:
        """Return whether `label` has the form of this task's truth."""

    @abstractmethod
    def score_label(self, result: Result, prediction: P, label: Any) -> Score:
        """Score the `prediction` of `result` against the data set's `label`."""

    @abstractmethod
    def score_baseline(self, result: Result, prediction: P, baseline: P) -> Score:
        """Score the `prediction` of `result` with another target's prediction as the truth."""

    def score_reconstruction(self, result: Result, prediction: P) -> Score | None:
        """Score `prediction` against the run's own input, or return None if that has no meaning."""
        return None

    def get_class_names(self, prediction: P) -> Sequence[str]:
        """Return the names for the indices of `Accumulator.compute_class_metrics`."""
        return ()


def load_label(label: Any) -> Any:
    """Return a `LabelFile` if `label` is a path, else `label`."""
    is_path = isinstance(label, str | os.PathLike)
    return LabelFile(label, filesystem.read_bytes(label)) if is_path else label


def decode_label(label: Any) -> Any:
    """Return the image or the array in the file that `label` names, or else `label`."""
    label = load_label(label)
    if not isinstance(label, LabelFile):
        return label
    value = parse_input(label.data, label.path)
    return next(iter(value.values())) if isinstance(value, Mapping) and len(value) == 1 else value


def get_image_size(result: Result) -> tuple[int, int]:
    """Return the size in pixels of the image that a prediction's fractions refer to."""
    if result.inputs and result.inputs.geometries:
        return result.inputs.geometries[0].image_size
    return result.run.decoder.layout.input_size or (1, 1)


def get_class_count(result: Result, labels: Sequence[str] | None) -> int | None:
    """Return the number of classes that the model of `result` can predict, if it is known."""
    decoder = result.run.decoder
    if labels or decoder.function or decoder.layout.is_dynamic:
        return len(labels or ()) or None
    return decoder.select_head(decoder.layout).class_count
