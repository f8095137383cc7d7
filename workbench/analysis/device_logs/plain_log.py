"""Parses the dumps that firmware prints with its own printf: lines of `name: values`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

from workbench.analysis.device_logs.log_file import LogFile
from workbench.analysis.device_logs.tensor_names import TensorNames
from workbench.analysis.device_logs.values import (
    PrintedValues,
    detect_radix,
    is_number,
    parse_values,
    split_tokens,
)
from workbench.analysis.diff.dump_baseline import validate_array
from workbench.errors import InputError, prefix_errors
from workbench.graph import Network, Tensor
from workbench.utils.messages import format_option

_MAX_LABEL_LENGTH = 2000
_MAX_PREFIX_WORDS = 16
_MIN_UNKNOWN_VALUES = 8  # a shorter list is taken for other output, unless a result has its size
_ELEMENT_LABEL = re.compile(r"(.*)\[ *(\d{1,10}) *\]\s*")
_ADDRESS = re.compile(r"\s*(?:0x)?[0-9a-fA-F]{4,8}:")
_DIGIT = re.compile(r"\d")
_GOLDEN_WORD = re.compile(r"(?i)\b(?:expected|golden|reference|ref|host)\b(?![^:]*:)")


class PlainLog(NamedTuple):
    """The inferences of a log, each by the number of its first line.

    Attributes:
        complete: Those that have every label of the log.
        partial: The complete records of each other one.
        unknown: The line number and a description of each array that was not read.
    """

    complete: dict[int, dict[Tensor, PrintedValues]]
    partial: dict[int, dict[Tensor, PrintedValues]]
    unknown: list[tuple[int, str]]


@dataclass
class _UnknownValues:
    """Consecutive values that belong to no record, and why."""

    line_number: int
    reason: str
    tokens: list[str]


@dataclass
class _Record:
    """A label and the values after it. `key` is the same for its record in each inference."""

    tensor: Tensor
    key: tuple[Tensor, str]
    line_number: int
    prefix: str  # the text before the label, such as a timestamp
    is_golden: bool  # its label marks values that the firmware expects, and did not compute
    tokens: list[str] = field(default_factory=list)
    digit_count: int = 0
    last_line_number: int = 0  # of its last value
    damaged_line_number: int | None = None

    def add_tokens(self, tokens: Sequence[str], line_number: int) -> None:
        self.last_line_number = line_number if tokens else self.last_line_number
        self.tokens += tokens
        self.digit_count += sum(map(len, tokens))

    @property
    def is_complete(self) -> bool:
        count, tensor = len(self.tokens), self.tensor
        is_packed = count > 0 and len(self.tokens[0]) > 8 and self.digit_count == 2 * tensor.nbytes
        return is_packed or count == tensor.size or count >= tensor.nbytes

    @property
    def lacks_rows(self) -> bool:
        """Whether it is incomplete, also where its hexadecimal bytes are as many as elements."""
        count = len(self.tokens)
        if count == self.tensor.size < self.tensor.nbytes and self.digit_count == 2 * count:
            return detect_radix(self.tensor, self.tokens) == 16
        return not self.is_complete


def parse_plain_log(log: LogFile, network: Network) -> PlainLog:
    """Parse every inference of `network` in `log`.

    Raises:
        InputError: No label names a tensor, or a record is damaged or has the wrong length.
    """
    other_values: list[_UnknownValues] = []
    records = list(_iterate_records(log, TensorNames(network, log.lines), other_values))
    records = [record for record in records if record.tokens]  # not "Enter input:"
    unknown = _describe_unknown_arrays(other_values, network)
    example = f" Line {unknown[0][0]}: {unknown[0][1]}." if unknown else ""
    computed = {record.tensor for record in records if not record.is_golden}
    for record in records:
        if record.tensor not in computed and record.tensor not in network.main.inputs:
            raise log.make_error(
                record.line_number,
                f"these are the expected values of {record.tensor}, and no line has the "
                f"device's.{example} Label the device's values such as 'output:' or 'op 3:'.",
            )
    if computed <= set(network.main.inputs):
        subject = "result" if records else "tensor"
        raise InputError(
            f"{log.name} is not a model, and holds no {subject} of {network.name}.{example} Print "
            f"lines such as 'op 3: 12 -7 0', or export C source with "
            f"{format_option('trace', True)}."
        )
    radixes = {
        radix
        for record in records
        if record.tensor.dtype.kind in "iu" and "x" not in record.tokens[0]
        if (radix := detect_radix(record.tensor, record.tokens))
    }
    groups = _split_inferences(records, network)
    keys = {record.key for record in records}
    is_whole = [len(group) == len(keys) for group in groups]
    is_whole[-1] &= records[-1].is_complete or not any(is_whole[:-1])
    whole = groups[is_whole.index(True)] if any(is_whole) else []
    token_counts = {record.key: len(record.tokens) for record in whole}
    parsed = PlainLog({}, {}, unknown)
    for index, group in enumerate(groups):
        line_number, last = group[0].line_number, group[-1]
        is_prefix = [record.key for record in group] == list(token_counts)[: len(group)]
        if is_whole[index]:
            parsed.complete[line_number] = _parse_inference(log, group, radixes)
        elif whole and (is_prefix or index in (0, len(groups) - 1)):
            is_last_cut = not last.is_complete or len(last.tokens) < token_counts[last.key]
            intact = group[:-1] if is_last_cut else group
            parsed.partial[line_number] = _parse_inference(log, intact, radixes)
        else:
            missing = min((t for t, _ in keys - {r.key for r in group}), key=lambda t: t.index)
            raise log.make_error(
                line_number,
                f"the inference that starts here lacks {missing}, which another one has. "
                "A line is lost or damaged, so capture the log again.",
            )
    return parsed


def _describe_unknown_arrays(
    candidates: Sequence[_UnknownValues], network: Network
) -> list[tuple[int, str]]:
    """Return the line number and a clause for each of `candidates` that may be an op's result."""
    results = [t for t in network.main.get_producers() if t.shape_known and t.size > 1]
    sizes = {tensor.size for tensor in results}
    packed_lengths = {2 * t.nbytes for t in results if t.nbytes >= _MIN_UNKNOWN_VALUES}
    return [
        (each.line_number, each.reason)
        for each in candidates
        if len(each.tokens) >= _MIN_UNKNOWN_VALUES
        or len(each.tokens) in sizes
        or sum(map(len, each.tokens)) in packed_lengths
    ]


def _iterate_records(
    log: LogFile, names: TensorNames, other_values: list[_UnknownValues]
) -> Iterator[_Record]:
    """Yield each record at its label. It grows while the lines that continue it are read."""
    record: _Record | None = None
    unknown: _UnknownValues | None = None  # those of the previous line
    for line_number, line in enumerate(log.lines, 1):
        separator = max(line.rfind(":"), line.rfind("="))
        label = line[max(separator - _MAX_LABEL_LENGTH, 0) : max(separator, 0)]
        tokens = split_tokens(line[separator + 1 :])
        if len(numbers := _find_longest_run(line[: max(separator, 0)])) >= _MIN_UNKNOWN_VALUES:
            reason = "only the last array of a line is read"
            other_values.append(_UnknownValues(line_number, reason, numbers))
        number_count = sum(map(is_number, tokens))
        is_numeric = 2 * number_count > len(tokens) or not tokens
        found = names.find_label(label) if is_numeric else None
        if not is_numeric and all(map(_DIGIT.search, tokens)) and names.find_label(label):
            other_values.append(_UnknownValues(line_number, "the values are not numbers", tokens))
        # "output[3]: -7" is one element.
        element = _ELEMENT_LABEL.fullmatch(label) if number_count == len(tokens) == 1 else None
        if element and (array := names.find_label(element[1])) and array[0].size > 1:
            found = array
            if record and record.tensor is array[0] and int(element[2]) == len(record.tokens):
                record.add_tokens(tokens, line_number)
                continue
        if found:
            tensor, prefix = found[0], label[: found[1]]
            is_golden = bool(_GOLDEN_WORD.search(label.replace(tensor.name, "")))
            key = tensor, "expected" if is_golden else _get_label_words(label, found[1])
            row, unknown = _Record(tensor, key, line_number, prefix, is_golden), None
            row.add_tokens(tokens, line_number)
            # ESP-IDF's ESP_LOG_BUFFER_HEX repeats the label on each row.
            if record and record.key == key and record.lacks_rows and row.lacks_rows:
                record.add_tokens(tokens, line_number)
                continue
            record = row
            if not (tensor.is_constant or tensor.is_variable):
                yield record
        elif not (record and _continue_record(record, line, line_number)):
            record = None if record and record.is_complete else record
            numbers = _find_longest_run(line[separator + 1 :])
            if numbers != tokens and len(numbers) < _MIN_UNKNOWN_VALUES:
                numbers = []  # a part of a sentence or a timestamp
            is_continuation = int(element[2]) > 0 if element else not label and numbers == tokens
            if unknown and is_continuation:
                unknown.tokens += numbers
            else:
                name = label.strip()[-60:]
                reason = f"{name!r} names no tensor" if name else "the values have no label"
                other_values.append(unknown := _UnknownValues(line_number, reason, numbers))


def _get_label_words(text: str, offset: int) -> str:
    """Return the words around `offset`, which tell "raw output", "output" and "op 12" apart."""
    qualifier = re.search(r"(?:^| )([A-Za-z]+ )$", text[:offset])
    return (qualifier[1] if qualifier else "") + re.split(r"[\W\d_]", text[offset:])[0]


def _find_longest_run(text: str) -> list[str]:
    """Return the longest sequence of consecutive numbers in `text`."""
    runs = [list(run) for is_run, run in groupby(split_tokens(text), is_number) if is_run]
    return max(runs, key=len, default=[])


def _continue_record(record: _Record, line: str, line_number: int) -> bool:
    """Add the values of `line` to `record`, and return True, if it holds nothing else."""
    position = 0
    for word in record.prefix.split()[:_MAX_PREFIX_WORDS]:
        pattern = r"\s*\d+".join(map(re.escape, re.split(r"\d+", word)))
        if not (match := re.compile(rf"\s*{pattern.removeprefix(r'\s*')}").match(line, position)):
            break
        position = match.end()
    if address := _ADDRESS.match(line, position):
        position = address.end()
    tokens = split_tokens(line[position:])
    number_count = sum(map(is_number, tokens))
    if number_count == len(tokens):
        record.add_tokens(tokens, line_number)
        return bool(tokens)
    if 2 * number_count > len(tokens) and not record.is_complete:
        record.damaged_line_number = record.damaged_line_number or line_number
    return False


def _split_inferences(records: Sequence[_Record], network: Network) -> list[list[_Record]]:
    """Start an inference where a label repeats, or at the earliest of tensors in op order."""
    graph = network.main
    producers = graph.get_producers()
    keys = list(dict.fromkeys(record.key for record in records))
    ranks = [producers[tensor].index if tensor in producers else -1 for tensor, _ in keys]
    descents = [key for key, (a, b) in zip(keys[1:], pairwise(ranks), strict=True) if b < a]
    # The capture began inside an inference if the labels are a rotation of the execution order.
    is_rotated = len(descents) == 1 and ranks[-1] <= ranks[0] and len(records) > len(keys)
    first_key = descents[0] if is_rotated else keys[0]
    groups: list[dict[object, _Record]] = []
    for record in records:
        if not groups or record.key == first_key or record.key in groups[-1]:
            groups.append({})
        groups[-1][record.key] = record
    return [list(group.values()) for group in groups]


def _parse_inference(
    log: LogFile, records: Sequence[_Record], radixes: set[int]
) -> dict[Tensor, PrintedValues]:
    parsed: dict[Tensor, PrintedValues] = {}
    first_records: dict[Tensor, _Record] = {}
    for record in records:
        tensor = record.tensor
        if record.damaged_line_number and not record.is_complete:
            raise log.make_error(
                record.damaged_line_number,
                f"the values of {tensor} are damaged here. Capture the log again.",
            )
        with prefix_errors(log.locate(record.line_number)):
            values = parse_values(tensor, record.tokens, radixes)
            validate_array(tensor, values.array)
            if record.last_line_number == len(log.lines) and log.lines[-1][-1].isalnum():
                values = values._replace(open_end=log.locate(len(log.lines)))
            first = first_records.setdefault(tensor, record)
            if parsed.setdefault(tensor, values).array.tolist() != values.array.tolist():
                raise InputError(
                    f"line {first.line_number} has other values for {tensor}. Remove one of them."
                )
    return parsed
