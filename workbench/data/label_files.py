"""Parsing of label files: one name on each line, a table of names and indices, or a literal."""

import ast
import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import dropwhile
from numbers import Real
from typing import Any

from workbench.errors import InputError

LITERAL_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
LEADING_INDEX = re.compile(r"(\d{1,9})(?:\s*[:,;=]\s*|\s+-\s+|[.)]?\s+)(\S.*)")
_TRAILING_INDEX = re.compile(r"(.*[^\s:=])[\s:=]{1,80}(\d{1,9})")
_NUMBER = re.compile(r"'?\+?(\d{1,9}(?:[.,]\d+)?(?:[eE]\+0\d)?)")  # as spreadsheets format it
_INDEX_HEADING = re.compile(r"(?i)(.*[\W_])?(id|idx|index|number)")
_NAME_HEADING = re.compile(r"(?i)(.*[\W_])?(name|label|class|category)")
_DELIMITERS = ",;\t|"
_MAX_COLUMNS = 32  # searched for indices
# Thresholds for recognizing a table with class indices, as fractions of its row count.
_MIN_DISTINCT_NAMES = Fraction(3, 4)
_MIN_DISTINCT_INDICES = Fraction(2, 3)
_MAX_INDEX = Fraction(4, 3)


class OneBasedLabel(str):
    """A label from a source whose indices start at 1, which a data set's ids may follow."""

    __slots__ = ()


def is_one_based(labels: Sequence[str]) -> bool:
    return bool(labels) and all(isinstance(label, OneBasedLabel) for label in labels)


def parse_labels(text: str) -> list[str]:
    """Return the labels in the text of a label file, in class order."""
    if text.lstrip().startswith(("[", "{")):
        for parse_literal in (json.loads, ast.literal_eval):
            with suppress(*LITERAL_ERRORS):
                return convert_labels(parse_literal(text.strip()))
    lines = [line for line in re.split(r"[\r\n]+", text) if line.strip()]
    for rows in _split_columns(lines):
        if labels := _parse_table([row for row in rows if any(row)]):
            return labels
    return [_unquote(line.strip()) for line in lines]


def convert_labels(source: Any) -> list[str]:
    """Return the labels in a sequence of names, or in a mapping between names and indices."""
    if isinstance(source, Mapping):
        return _convert_mapping(source)
    is_table = hasattr(source, "columns")  # iterating over a DataFrame gives its headings
    is_series = hasattr(source, "iloc") and not is_table
    if is_series and source.dtype.kind in "iu" and source.index.dtype.kind == "O":
        return _convert_mapping(source.to_dict())
    if is_table or not isinstance(source, Iterable) or isinstance(source, str | bytes | set):
        kind = type(source).__name__
        raise InputError(f"labels takes a path or a list of names in class order, not {kind}.")
    return [_convert_name(name) for name in source]


def _convert_name(name: Any) -> str:
    if isinstance(name, Mapping | list | tuple):
        raise InputError(f"Each label must be one name, got {name!r:.60}. List the names alone.")
    if isinstance(name, OneBasedLabel):
        return name
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _convert_mapping(mapping: Mapping[Any, Any]) -> list[str]:
    orientations = [list(mapping.items()), [(value, key) for key, value in mapping.items()]]
    # JSON keys are always strings, so in {"10": 2} the integer is the index.
    orientations.sort(key=lambda pairs: not all(isinstance(index, Real) for index, _ in pairs))
    for pairs in orientations:
        indices = _parse_indices(str(index).strip() for index, _ in pairs)
        if 0 < len(indices) == len(pairs) and min(indices) <= 1 and max(indices) <= 2 * len(pairs):
            # Keras lists a WordNet id before each name.
            names = [", ".join(map(str, n[::-1])) if type(n) is list else n for _, n in pairs]
            return _sort_by_index(indices, list(map(_convert_name, names)))
    raise InputError("A dict of labels pairs each name with an index that counts from 0 or 1.")


def _split_columns(lines: Sequence[str]) -> Iterator[list[list[str]]]:
    """Yield the cells of `lines` under each convention for separating an index from a name."""
    for delimiter in _DELIMITERS:
        if any(delimiter in line for line in lines):
            with suppress(csv.Error):
                spaced = (f"{line} " for line in lines)  # a line break in quotes becomes a space
                reader = csv.reader(spaced, delimiter=delimiter, skipinitialspace=True)
                yield [[cell.strip() for cell in row] for row in reader]
    lines = [line.strip() for line in lines]
    matches = [LEADING_INDEX.fullmatch(line) for line in lines]
    if all(dropwhile(lambda match: not match, matches)):  # else "1 star" is a name, as "none" is
        pairs = zip(matches, lines, strict=True)
        yield [[match[1], _unquote(match[2])] if match else [line] for match, line in pairs]
    # "Zone 1" is a name, so numbers from 1 are indices only if they follow distinct names.
    rows = [list(match.groups()) for line in lines if (match := _TRAILING_INDEX.fullmatch(line))]
    names, indices = {name for name, _ in rows}, sorted(int(index) for _, index in rows)
    counts_from_one = indices == list(range(1, len(lines) + 1)) and len(names) == len(lines)
    is_ambiguous = len(lines) < 3 and not all(re.search("[:=]", line) for line in lines)
    if indices == list(range(len(lines))) or (counts_from_one and not is_ambiguous):
        yield rows


def _parse_table(rows: list[list[str]]) -> list[str] | None:
    """Return the labels of a table that has a column of indices, or None if it has none."""
    start = next((i for i, row in enumerate(rows) if _is_indexed_row(row)), None)
    if start is None:
        return None
    heading, body = rows[start - 1] if start else [], rows[start:]
    widths = {len(row) for row in body}
    # Unquoted delimiters in names make rows ragged; the index is then first or last.
    columns = range(min(*widths, _MAX_COLUMNS)) if len(widths) == 1 else (0, -1)
    index_columns = [c for c in _find_columns(heading, _INDEX_HEADING) if c in columns]
    candidates = []
    for column in index_columns or columns:
        indices = _parse_indices(row[column] for row in body)
        if not _is_class_index_column(indices, len(body)):
            continue
        names = _get_names(body, heading if len(widths) == 1 else [], column)
        # A row above index 0 is certainly a header, but a row above index 1 may be class 0.
        is_complete = not start or index_columns or (0 in indices and len(body) > start)
        if not is_complete or len(set(names)) < _MIN_DISTINCT_NAMES * len(names):
            continue
        unindexed_rows = [row for row in body if not _parse_indices([row[column]])]
        has_gaps = max(indices) >= min(indices) + len(body)
        if (
            has_gaps
            and len(heading) > 1
            and not (index_columns or _find_columns(heading, _NAME_HEADING))
        ):
            unindexed_rows.append(heading)
        if unindexed_rows:
            row_text = ", ".join(unindexed_rows[0])
            raise InputError(f"the row {row_text!r:.60} has no class index. Add one or delete it.")
        candidates.append((indices, names))
    if len(candidates) > 1:
        # A column of counts or flags repeats its values.
        candidates = [c for c in candidates if len(set(c[0])) == len(body)] or candidates[:1]
    if len({tuple(index - min(indices) for index in indices) for indices, _ in candidates}) > 1:
        raise InputError(
            "more than one column could hold the class indices, and their orders differ. "
            'Add a header row that names one of them "index".'
        )
    return _sort_by_index(*candidates[0]) if candidates else None


def _is_indexed_row(row: Sequence[str]) -> bool:
    return sum(map(bool, row)) > 1 and bool(_parse_indices(row))


def _find_columns(heading: Sequence[str], pattern: re.Pattern[str]) -> list[int]:
    return [column for column, cell in enumerate(heading) if pattern.fullmatch(cell)]


def _parse_indices(cells: Iterable[str]) -> list[int]:
    """Return the values of the cells that hold a whole number."""
    numbers = (float(m[1].replace(",", ".")) for cell in cells if (m := _NUMBER.fullmatch(cell)))
    return [int(number) for number in numbers if number.is_integer()]


def _is_class_index_column(indices: Sequence[int], row_count: int) -> bool:
    """Return whether `indices` count from 0 or 1 with few gaps, unlike "20 mph" and "30 mph"."""
    return (
        len(set(indices)) >= _MIN_DISTINCT_INDICES * row_count
        and min(indices) <= 1
        and max(indices) <= _MAX_INDEX * row_count
    )


def _get_names(rows: Sequence[list[str]], heading: Sequence[str], index_column: int) -> list[str]:
    """Return the column that `heading` calls a name, or else every other column, joined."""
    columns = [c for c in _find_columns(heading, _NAME_HEADING) if c != index_column]
    if len(columns) == 1 and len(heading) == len(rows[0]):
        return [row[columns[0]] for row in rows]
    return [
        ", ".join(cell for c, cell in enumerate(row) if cell and c != index_column % len(row))
        for row in rows
    ]


def _sort_by_index(indices: Sequence[int], names: Sequence[str]) -> list[str]:
    names_by_index: dict[int, str] = {}
    for index, name in zip(indices, names, strict=True):
        if index in names_by_index:
            raise InputError(
                f"{names_by_index[index]!r:.60} and {name!r:.60} have the same index, {index}. "
                "Number each class once."
            )
        names_by_index[index] = name
    first, last = min(indices), max(indices)
    labels = [names_by_index.get(index) or f"class {index}" for index in range(first, last + 1)]
    return [OneBasedLabel(label) for label in labels] if first else labels


def _unquote(label: str) -> str:
    """Remove the CSV quotes that a spreadsheet puts around a label that contains a comma."""
    if len(label) > 2 and label[0] == label[-1] == '"':
        with suppress(csv.Error, ValueError):
            (label,) = next(csv.reader([label], strict=True))
    return label
