"""Map a data set's labels to a model's class ids, and class ids to names."""

import unicodedata
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

import numpy as np

from workbench.data.label_files import is_one_based
from workbench.data.labels import BACKGROUND, align_labels
from workbench.errors import InputError
from workbench.utils.messages import format_option

NO_CLASS = -1  # the prediction for scores that hold NaN


class ClassMapping:
    """Maps a data set's labels to score indices. The first scores give the number of classes.

    A numeric id is a score's index or, if `ids_follow_labels`, a number in the label source. The
    two differ when the source counts from 1, or when ImageNet's background class is aligned.
    """

    def __init__(
        self, labels: Sequence[str], directory_names: Sequence[str], ids_follow_labels: bool
    ) -> None:
        self.has_shifted_id = False  # whether an id was mapped to another index
        self._class_count = self._id_offset = 0
        self._directory_names, self._ids_follow_labels = directory_names, ids_follow_labels
        self._index_labels(labels)
        for name in directory_names:  # reject an unknown name before compiling
            self._find_name(name)

    def _index_labels(self, labels: Sequence[str]) -> None:
        self._labels = list(labels)
        # A whole label takes precedence over a synonym, such as "tench" in "tench, Tinca tinca".
        self._ids_by_label: dict[str, list[int]] = {}
        self._ids_by_normalized_name: dict[str, list[int]] = {}
        for class_id, label in enumerate(labels):
            self._ids_by_label.setdefault(label, []).append(class_id)
            for name in {normalize_name(label), *map(normalize_name, label.split(","))}:
                self._ids_by_normalized_name.setdefault(name, []).append(class_id)
        # If "1" names class 0, then no other number in a name can be trusted to be an index.
        self._numbers_are_names = any(
            _is_number(label) and class_id != int(label) < len(labels)
            for class_id, label in enumerate(labels)
        )

    def _set_class_count(self, count: int) -> None:
        labels = align_labels(self._labels, count) if self._labels else []
        if self._ids_follow_labels:
            has_same_first_label = labels[0] == self._labels[0]
            shift = 0 if has_same_first_label else count - len(self._labels)
            self._id_offset = shift - _is_numbered_from_one(self._labels)
        self._class_count = count
        self._index_labels(labels)
        for name in self._directory_names:
            self.get_id(name, f"The directory {name}")

    def align_ids(self, ranks: np.ndarray, class_counts: Sequence[int]) -> np.ndarray:
        """Return each target's top classes, renumbered to the class ids of the first target."""
        if not self._class_count:
            self._set_class_count(class_counts[0])
        if (len(set(class_counts)) > 1 and set(class_counts) != {1000, 1001}) or class_counts[
            0
        ] != self._class_count:
            sizes = " and ".join(
                f"{count:,}" for count in dict.fromkeys((self._class_count, *class_counts))
            )
            raise InputError(f"There are {sizes} scores. Compare models with the same classes.")
        # ImageNet's background class.
        shifts = self._class_count - np.array(class_counts)[:, np.newaxis]
        return np.where(ranks == NO_CLASS, NO_CLASS, ranks + shifts)

    def get_id(self, label: Any, sample_name: str) -> int | None:
        """Return the class id for a name, an id, a one-hot row or such a row by column name."""
        if label is None:
            return None
        if isinstance(label, Mapping):
            row = np.array(list(label.values()))
            if row.dtype.kind in "biuf" and all(
                normalize_name(name) in self._ids_by_normalized_name for name in label
            ):
                return self.get_id(list(label)[_decode_one_hot(row, sample_name)], sample_name)
            label = row
        value = np.asarray(label).reshape(-1)
        if value.size == 1 and value.dtype.kind in "SU":
            name = value.item()
            name = name.decode(errors="replace") if isinstance(name, bytes) else name
            index = self._find_name(name)
            return self._convert_id(int(name), sample_name) if index is None else index
        if value.size == self._class_count and value.dtype.kind in "biuf":
            return _decode_one_hot(value, sample_name)
        if value.size == 1 and value.dtype.kind in "biuf" and float(value[0]).is_integer():
            return self._convert_id(int(value[0]), sample_name)
        raise self._make_label_error(label, sample_name)

    def _convert_id(self, class_id: int, sample_name: str) -> int:
        index = class_id + self._id_offset
        if not 0 <= index < self._class_count:
            raise self._make_label_error(class_id, sample_name)
        if (index, self._class_count) == (0, 1001) and BACKGROUND.fullmatch(
            "".join(self._labels[:1])
        ):
            raise InputError(
                f"{sample_name} has the label {class_id}, which among 1,001 scores is ImageNet's "
                "background class. If the data set's ids run from 0 to 999, add 1 to them."
            )
        self.has_shifted_id |= index != class_id
        return index

    def _make_label_error(self, label: Any, sample_name: str) -> InputError:
        first_id = -self._id_offset
        return InputError(
            f"{sample_name} has the label {label!s:.60}. Give a class's name, a one-hot row, "
            f"or an id from {max(first_id, 0)} to {first_id + self._class_count - 1}."
        )

    def find_ids(self, name: str) -> list[int]:
        """Return the indices of all classes that are called `name`."""
        normalized_ids = self._ids_by_normalized_name.get(normalize_name(name), [])
        return self._ids_by_label.get(name) or normalized_ids

    def _find_name(self, name: str) -> int | None:
        """Return the index of the class called `name`, or None if `name` is a numeric id."""
        ids = self.find_ids(name)
        if len(ids) == 1:
            return ids[0]
        if ids:
            raise InputError(f"{name!r} names the classes {ids}. Call it by one of these ids.")
        if _is_number(name) and not self._numbers_are_names:
            return None
        if not self._labels:
            raise InputError(
                f"The model has no labels, so the class {name!r} is unknown. "
                f"Pass {format_option('labels')} in class order, or name classes by their ids."
            )
        suggestions = get_close_matches(name, self._labels, n=1)
        hint = (
            f"Did you mean {suggestions[0]!r}?" if suggestions else "Use a label, or a class's id."
        )
        if _is_number(name):
            hint = "The labels are numbers, so it is not read as an id. Use one of the labels."
        raise InputError(f"The class {name!r} is not among the model's labels. {hint}")

    def get_name(self, class_id: int | None) -> str | None:
        if class_id is None:
            return None
        if class_id == NO_CLASS:
            return "(none)"
        return (self._labels and self._labels[class_id]) or f"class {class_id}"


def create_class_mappings(
    labels: Sequence[str], directory_names: Sequence[str]
) -> list[ClassMapping]:
    """Return one mapping for each way in which a data set may number the classes."""
    mappings = [ClassMapping(labels, directory_names, ids_follow_labels=False)]
    if labels and (_is_numbered_from_one(labels) or len(labels) in (1000, 1001)):
        mappings.append(ClassMapping(labels, directory_names, ids_follow_labels=True))
    return mappings


def match_class_name(name: str, labels: Sequence[str] | None) -> int:
    """Return the index in `labels` of an annotation's class, which is never read as an id."""
    if not labels:
        raise InputError(
            f"the model has no labels, so the class {name!r} cannot be matched to its outputs. "
            f"Pass {format_option('labels')} with the model's classes in order."
        )
    class_ids = find_class_ids(name, labels)
    if len(class_ids) > 1:
        raise InputError(
            f"{name!r} names the model's classes {class_ids}. Give each its own label."
        )
    if not class_ids:
        hint = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name, labels, n=1))
        raise InputError(
            f"the class {name!r} is not among the model's labels.{hint} Rename it in the "
            f"annotations or the labels or, for a detector, list the classes to score with "
            f"{format_option('classes')}."
        )
    return class_ids[0]


def find_class_ids(name: str, labels: Sequence[str]) -> list[int]:
    """Return the indices of all of `labels` that `name` matches."""
    return _index_labels(tuple(labels)).find_ids(name)


@lru_cache(maxsize=8)
def _index_labels(labels: tuple[str, ...]) -> ClassMapping:
    return ClassMapping(labels, (), ids_follow_labels=False)


def _is_numbered_from_one(labels: Sequence[str]) -> bool:
    return is_one_based(labels) or all(
        normalize_name(label) == str(number) for number, label in enumerate(labels, 1)
    )


def is_one_hot(row: np.ndarray) -> bool:
    """Return whether `row` is one-hot, which it may be with smoothing."""
    row = row.astype(np.float64)
    return bool(row.min() >= 0 and abs(row.sum() - 1) < 0.02 and np.sum(row == row.max()) == 1)


def _decode_one_hot(row: np.ndarray, sample_name: str) -> int:
    """Return the class of a one-hot row."""
    row = row.astype(np.float64)
    if not is_one_hot(row):
        raise InputError(
            f"{sample_name} has a label row that is not one-hot: its values run from "
            f"{row.min():.3g} to {row.max():.3g} and sum to {row.sum():.3g}. "
            "Give each sample exactly one class or, for real values, pass "
            f"{format_option('task', 'regression')}."
        )
    return int(row.argmax())


def _is_number(name: str) -> bool:
    return name.isdecimal() and len(name) < 20


def normalize_name(name: str) -> str:
    # macOS stores file names with decomposed accents (NFD).
    name = " ".join(unicodedata.normalize("NFC", name).replace("_", " ").casefold().split())
    return str(int(name)) if _is_number(name) else name
