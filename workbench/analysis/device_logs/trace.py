"""Parses the output of the tracer that `export_c(trace=True)` writes.

Each record is one line, `@wb INDEX BODY *CRC`, anywhere among other text. INDEX counts from 0 in
each inference, and CRC is the CRC-32 of what precedes it. An inference has these bodies:

    begin v1 graph=HASH constants=HASH run=N hz=N
    tensor INDEX bytes=N crc=CRC     for each input, and after each op for each of its outputs
    data HEX                         the tensor's bytes, unless only its checksum is traced
    op INDEX ticks=N
    end status=N
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from workbench.analysis.device_logs.log_file import LogFile
from workbench.graph import Network, Tensor
from workbench.transforms.c_tracer import TRACE_VERSION, compute_graph_fingerprint
from workbench.utils.messages import format_option

_MARKER = "@wb "
_RECORD = re.compile(r"(\d{1,10}) ([a-z0-9= ]{1,200}) \*([0-9a-f]{8})")
_BEGIN = re.compile(
    rf"begin v{TRACE_VERSION} graph=(\w{{8}}) constants=(\w{{8}}) run=(\d+) hz=(\d+)"
)
_BODY = re.compile(
    r"data (?P<data>(?:[0-9a-f]{2})+)"
    r"|tensor (?P<tensor>\d+) bytes=(?P<size>\d+) crc=(?P<crc>[0-9a-f]{8})"
    r"|op (?P<op>\d+) ticks=(?P<ticks>\d+)"
    r"|end status=(?P<status>\d+)"
)
_RECAPTURE = "Capture the log again, with flow control or at a lower baud rate."


def _format_reexport_remedy() -> str:
    trace = format_option("trace", True)
    return f"Load the model that the firmware runs, or export this one again with {trace}."


class _Record(NamedTuple):
    line_number: int
    position: int | None  # None if the line is damaged
    body: str


@dataclass
class TracedInference:
    """One inference.

    Attributes:
        line_number: The line at which it begins.
        run_index: The number of inferences before it, since the tracer was constructed.
        constants_fingerprint: That of the model from which the tracer was exported.
        ticks_per_second: The timer's rate, or 0 if the firmware does not know it.
        ticks: For each op, the number of its line and its ticks.
        arrays: The flat values of the tensors that were printed in full.
        checksums: The CRC-32 of each other tensor.
    """

    line_number: int
    run_index: int
    constants_fingerprint: str
    ticks_per_second: int
    ticks: list[tuple[int, int]] = field(default_factory=list)
    arrays: dict[Tensor, np.ndarray] = field(default_factory=dict)
    checksums: dict[Tensor, int] = field(default_factory=dict)


class Trace(NamedTuple):
    """The inferences of a log.

    Attributes:
        complete: Those that ran to their end.
        partial: Those that have a beginning and no end, with the tensors that are complete.
        incomplete: A line number and a reason for each of `partial`, and each with no beginning.
        foreign: The same for each inference of another model.
    """

    complete: list[TracedInference]
    partial: list[TracedInference]
    incomplete: list[tuple[int, str]]
    foreign: list[tuple[int, str]]


def is_trace(log: LogFile) -> bool:
    return any(_MARKER in line for line in log.lines)


def parse_trace(log: LogFile, network: Network) -> Trace:
    """Return the inferences of `network` in `log`.

    An inference may be cut off by the start or the end of the capture, or by a reset.

    Raises:
        InputError: A line inside an inference is damaged or lost, or no inference is complete.
    """
    fingerprint = compute_graph_fingerprint(network)
    inferences: list[TracedInference] = []
    partial: list[TracedInference] = []
    incomplete: list[tuple[int, str]] = []
    foreign_line_numbers: list[int] = []
    headless: list[tuple[int, str]] = []
    for records in _split_inferences(log):
        first = records[0]
        if first.position != 0:
            reason = "the inference's first line is damaged or missing"
            if inferences and len(records) > 1:
                raise log.make_error(first.line_number, f"{reason}. {_RECAPTURE}")
            headless.append((first.line_number, reason))
        elif not (begin := _BEGIN.fullmatch(first.body)):
            raise log.make_error(
                first.line_number, f"the trace has another version. {_format_reexport_remedy()}"
            )
        elif begin[1] != fingerprint:
            foreign_line_numbers.append(first.line_number)
        else:
            inference = TracedInference(first.line_number, int(begin[3]), begin[2], int(begin[4]))
            if reason := _read_inference(log, network, records, inference):
                incomplete.append((records[-1].line_number, reason))
                partial.append(inference)
            else:
                inferences.append(inference)
    if inferences:
        foreign = [(number, "the trace of another model") for number in foreign_line_numbers]
        return Trace(inferences, partial, headless + incomplete, foreign)
    if foreign_line_numbers and not incomplete:
        raise _make_foreign_error(log, foreign_line_numbers[0], network, "its ops or shapes differ")
    line_number, reason = (incomplete or headless)[0]
    raise log.make_error(
        line_number, f"{reason}. Capture a whole inference, from its 'begin' line to its 'end'."
    )


def _iterate_records(log: LogFile) -> Iterator[_Record]:
    for line_number, line in enumerate(log.lines, 1):
        for text in line.split(_MARKER)[1:]:
            match = _RECORD.match(text)
            if match and zlib.crc32(f"{_MARKER}{match[1]} {match[2]}".encode()) == int(
                match[3], 16
            ):
                yield _Record(line_number, int(match[1]), match[2])
            else:
                yield _Record(line_number, None, "")


def _split_inferences(log: LogFile) -> Iterator[list[_Record]]:
    """Start a new list at each `begin` record and after each `end` record."""
    records: list[_Record] = []
    for record in _iterate_records(log):
        if records and (record.position == 0 or records[-1].body.startswith("end ")):
            yield records
            records = []
        records.append(record)
    yield records


def _read_inference(
    log: LogFile, network: Network, records: Sequence[_Record], inference: TracedInference
) -> str:
    """Fill in `inference`. Return why it is incomplete, or ""."""
    graph, ticks = network.main, inference.ticks
    expected_tensors = graph.inputs
    printed: list[tuple[int, Tensor, int, bytearray]] = []
    for position, record in enumerate(records[1:], 1):
        line_number = record.line_number
        if record.position is None and record is records[-1]:
            break
        _check_position(log, record, position)
        if not (fields := _BODY.fullmatch(record.body)) or (fields["data"] and not printed):
            raise log.make_error(line_number, f"the record is invalid. {_format_reexport_remedy()}")
        if fields["data"]:
            printed[-1][3].extend(bytes.fromhex(fields["data"]))
        elif fields["tensor"]:
            index, size = int(fields["tensor"]), int(fields["size"])
            tensor = next((t for t in expected_tensors if t.index == index), None)
            if tensor is None or (_is_comparable(tensor) and size != tensor.nbytes):
                cause = f"this one has no tensor {index} of {size:,} bytes there"
                raise _make_foreign_error(log, line_number, network, cause)
            printed.append((line_number, tensor, int(fields["crc"], 16), bytearray()))
        elif fields["op"] and int(fields["op"]) == len(ticks) < len(graph.ops):
            expected_tensors = graph.ops[len(ticks)].outputs
            ticks.append((line_number, int(fields["ticks"])))
        elif fields["status"] == "0" and len(ticks) == len(graph.ops):
            _store_tensors(log, printed, inference)
            return ""
        elif fields["status"] not in (None, "0") and len(ticks) < len(graph.ops):
            _store_tensors(log, printed, inference)
            return f"{graph.ops[len(ticks)]} returned status {fields['status']} on the device"
        else:
            raise _make_foreign_error(log, line_number, network, "it has another number of ops")
    if printed and len(data := printed[-1][3]) != printed[-1][1].nbytes:
        # With no data it is a whole record only in a trace of checksums.
        is_cut = bool(data) or all(entry[3] for entry in printed[:-1])
        del printed[len(printed) - is_cut :]
    _store_tensors(log, printed, inference)
    return "the trace is cut off " + (
        f"after {graph.ops[len(ticks) - 1]} ran" if ticks else "before any op finished"
    )


def _check_position(log: LogFile, record: _Record, expected: int) -> None:
    if record.position is None:
        cause = "the line is damaged or cut: it does not match its checksum"
    elif record.position != expected:
        cause = (
            f"record {record.position} follows record {expected - 1}, so lines before this one "
            "are lost, damaged or repeated"
        )
    else:
        return
    raise log.make_error(record.line_number, f"{cause}. {_RECAPTURE}")


def _is_comparable(tensor: Tensor) -> bool:
    """Whether the device's bytes for `tensor` are those of a NumPy array."""
    is_plain = not (tensor.is_resource or tensor.bits or tensor.dtype.hasobject)
    return is_plain and tensor.shape_known and tensor.size > 0


def _store_tensors(
    log: LogFile, printed: Sequence[tuple[int, Tensor, int, bytearray]], inference: TracedInference
) -> None:
    for line_number, tensor, crc, data in printed:
        if not _is_comparable(tensor):
            continue
        if not data:
            inference.checksums[tensor] = crc
        elif len(data) == tensor.nbytes and zlib.crc32(data) == crc:
            inference.arrays[tensor] = np.frombuffer(data, tensor.dtype)
        else:
            raise log.make_error(
                line_number,
                f"the data of {tensor} does not match its checksum, so it changed while it was "
                "printed. Check that no interrupt or DMA transfer writes to the arena.",
            )


def _make_foreign_error(log: LogFile, line_number: int, network: Network, cause: str) -> Exception:
    return log.make_error(
        line_number,
        f"the trace is of another model than {network.name}: {cause}. {_format_reexport_remedy()}",
    )
