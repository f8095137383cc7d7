"""Parses the output of tflite-micro's MicroProfiler: `Log`, `LogCsv` and `LogTicksPerTagCsv`."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from workbench.analysis.device_logs.log_file import LogFile, describe_skipped
from workbench.errors import InputError
from workbench.formats.tflite.schema import get_op_code
from workbench.graph import Graph, Network, Op
from workbench.utils.messages import format_option

_TAG = r"(?<![\w-])(?P<tag>[A-Za-z][\w-]*)"
_TICKS = r"(?P<ticks>-?\d{1,10})"
_LOG_LINE = re.compile(rf"{_TAG} took {_TICKS} ticks \((?P<ms>-?\d{{1,10}}) ms\)")
_CSV_LINE = re.compile(rf"(?<!\d)(?P<number>\d{{1,9}}),{_TAG},{_TICKS}\s*$")
_TAG_TOTAL_LINE = re.compile(rf"{_TAG}, {_TICKS}\s*$")
_TAG_TOTALS_HEADER = '"Unique Tag"'
_MAX_RATE_UNCERTAINTY = 0.02
_MAX_NESTING = 32

type OpTicks = list[tuple[int, int]]  # for each op, the number of its line and its ticks


class LoggedTimes(NamedTuple):
    runs: Sequence[OpTicks]
    ticks_per_second: float | None
    notes: Sequence[str]
    rate_note: str = ""  # how `ticks_per_second` was derived, if the log does not state it


class _Event(NamedTuple):
    line_number: int
    tag: str
    ticks: int


def parse_profiler_log(log: LogFile, network: Network) -> LoggedTimes:
    """Match the profiler's events to the ops of `network`. Events with other tags are ignored.

    Raises:
        InputError: There is no event, or the events are not those of `network`.
    """
    if matches := _find_lines(log, _LOG_LINE):
        rate = _infer_tick_rate([(int(m["ticks"]), int(m["ms"])) for m in matches.values()])
        runs, notes = _match_runs(log, network, matches)
        note = f"The milliseconds in the log give about {rate or 0:,.0f} ticks per second."
        return LoggedTimes(runs, rate, notes, note if rate else "")
    if matches := _find_lines(log, _CSV_LINE):
        _check_event_numbers(log, matches)
    elif header := next((n for n, s in enumerate(log.lines, 1) if _TAG_TOTALS_HEADER in s), 0):
        matches = {n: m for n, m in _find_lines(log, _TAG_TOTAL_LINE).items() if n > header}
        if len({op.type for op in network.iterate_ops()}) < len(list(network.iterate_ops())):
            raise log.make_error(
                header,
                f"LogTicksPerTagCsv() adds up the ops of each type, and {network.name} repeats a "
                "type, so the time of each op is unknown. Call LogCsv() or Log() instead.",
            )
    if not matches:
        raise InputError(
            f"{log.name} holds no op times. Export C source with {format_option('trace', True)}, "
            "or call the MicroProfiler's Log() or LogCsv() after Invoke()."
        )
    runs, notes = _match_runs(log, network, matches)
    if "number" not in next(iter(matches.values())).groupdict():
        notes.append("LogTicksPerTagCsv() adds up every Invoke() since the last ClearEvents().")
    if max(matches) == len(log.lines):
        notes.append(f"Line {len(log.lines)} has no line ending, so its ticks may be cut off.")
    return LoggedTimes(runs, None, notes)


def _find_lines(log: LogFile, pattern: re.Pattern[str]) -> dict[int, re.Match[str]]:
    return {n: match for n, line in enumerate(log.lines, 1) if (match := pattern.search(line))}


def _check_event_numbers(log: LogFile, matches: dict[int, re.Match[str]]) -> None:
    previous = None
    for line_number, match in matches.items():
        number = int(match["number"])
        if previous is not None and number not in (0, previous + 1):
            raise log.make_error(
                line_number,
                f"event {number} follows event {previous}, so a line is lost or damaged. "
                "Capture the log again.",
            )
        previous = number


def _infer_tick_rate(samples: Sequence[tuple[int, int]]) -> float | None:
    """Return the roundest rate at which each `(ticks, ms)` is consistent, if they determine it.

    The profiler truncates to whole milliseconds, in float32. Where the rate is unknown it uses 1.
    """
    low = max((1000 * t / (ms + 1) for t, ms in samples if ms >= 0), default=0) * (1 - 1e-6)
    high = min((1000 * t / ms for t, ms in samples if ms > 0), default=math.inf) * (1 + 1e-6)
    if not 2 < low <= high <= low * (1 + _MAX_RATE_UNCERTAINTY):
        return None
    candidates = (float(f"{(low + high) / 2:.{digits}e}") for digits in range(17))
    return next(rate for rate in candidates if low <= rate <= high)


def _match_runs(
    log: LogFile, network: Network, matches: dict[int, re.Match[str]]
) -> tuple[list[OpTicks], list[str]]:
    """Return the complete runs. The capture may begin or end inside another one."""
    op_types = {op.type for op in network.iterate_ops()}
    events = [
        _Event(line_number, match["tag"], int(match["ticks"]))
        for line_number, match in matches.items()
        if match["tag"] in op_types or get_op_code(match["tag"]) is not None
    ]
    if not events:
        raise log.make_error(min(matches), f"no event is an op of {network.name}.")
    matcher, ops = _EventMatcher(network, events), network.main.ops
    # With repeating types, as in a stack of dense layers, a partial run cannot be told from the
    # log of a longer or shorter model.
    tags = "".join(f"{op.type}," for op in ops)
    allows_partial = (tags + tags).index(tags, 1) == len(tags)
    position, skipped = 0, []
    if allows_partial and len(matcher.match_ops(ops, 0)[0]) < len(ops):
        for first_op in (i for i in range(1, len(ops)) if ops[i].type == events[0].tag):
            suffix, end = matcher.match_ops(ops[first_op:], 0)
            if len(suffix) == len(ops) - first_op and len(matcher.match_ops(ops, end)[0]) == len(
                ops
            ):
                position, skipped = end, [(events[0].line_number, "the run's start is missing")]
                break
    runs: list[OpTicks] = []
    while position < len(events):
        run, position = matcher.match_ops(ops, position)
        if len(run) == len(ops):
            runs.append(run)
        elif position < len(events):
            raise log.make_error(
                events[position].line_number,
                f"got {events[position].tag} where {network.name} has {ops[len(run)]}. A line is "
                "lost or damaged, or the log is of another model.",
            )
        elif runs and allows_partial:
            skipped.append((run[0][0], "the run is cut off"))
        else:
            raise log.make_error(
                events[-1].line_number,
                f"the events end before {ops[len(run)]}. The log is cut off or of another model.",
            )
    return runs, describe_skipped(log, skipped)


class _EventMatcher:
    """The events of an op's subgraphs follow its own, whose ticks include theirs."""

    def __init__(self, network: Network, events: Sequence[_Event]) -> None:
        self._graphs, self._events = network.graphs, events

    def match_ops(self, ops: Sequence[Op], position: int, depth: int = 0) -> tuple[OpTicks, int]:
        """Return the ticks of the first `ops` that match from `position`, and the next position."""
        run: OpTicks = []
        for op in ops:
            if position == len(self._events) or self._events[position].tag != op.type:
                break
            event = self._events[position]
            run.append((event.line_number, event.ticks))
            position = self._skip_subgraphs(op, position + 1, depth + 1)
        return run, position

    def _skip_subgraphs(self, op: Op, position: int, depth: int) -> int:
        if not op.subgraphs or depth > _MAX_NESTING:
            return position
        graphs = {role: self._graphs[index] for role, index in op.subgraphs.items()}
        if "body" not in graphs:
            return max(self._skip_graphs([graph], position, depth) for graph in graphs.values())
        position = self._skip_graphs([graphs["cond"]], position, depth)
        iteration = [graphs["body"], graphs["cond"]]
        while (end := self._skip_graphs(iteration, position, depth)) > position:
            position = end
        return position

    def _skip_graphs(self, graphs: Sequence[Graph], position: int, depth: int) -> int:
        """Return the position after the events of `graphs`, or `position` if they do not match."""
        ops = [op for graph in graphs for op in graph.ops]
        run, end = self.match_ops(ops, position, depth)
        return end if len(run) == len(ops) else position
