"""Per-op times that a device measured."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from statistics import median
from typing import TYPE_CHECKING, ClassVar

from workbench.analysis.device_logs.log_file import LogFile, describe_skipped, read_log
from workbench.analysis.device_logs.profiler_log import LoggedTimes, parse_profiler_log
from workbench.analysis.device_logs.trace import is_trace, parse_trace
from workbench.analysis.profile import Profile, TimedSpan
from workbench.analysis.tables import get_op_columns, make_dataframe
from workbench.errors import InputError
from workbench.graph import Network, Op
from workbench.targets.target import resolve_frequency
from workbench.utils.filesystem import PathLike
from workbench.utils.formatting import format_count, format_seconds
from workbench.utils.messages import format_option, format_option_name

if TYPE_CHECKING:
    import pandas as pd

_MAX_TICKS = 2**31  # a larger difference of two 32-bit counts is a negative one


@dataclass(repr=False, kw_only=True)
class DeviceProfile(Profile):
    """Per-op times from a device's log, as `Model.load_profile` returns them.

    Where the tick rate is unknown, `seconds` is NaN, and the table and the views are in ticks.

    Attributes:
        log_name: The name of the log's file.
        ticks: The median ticks of each op.
        ticks_per_second: The rate of the device's timer, or None.
    """

    is_from_device: ClassVar[bool] = True
    is_host_time: ClassVar[bool] = False

    log_name: str
    ticks: Sequence[float]
    ticks_per_second: float | None

    @property
    def label(self) -> str:
        return "the device"

    @property
    def title(self) -> str:
        return super().title + ", in ticks" * (not self.ticks_per_second)

    @property
    def durations(self) -> list[float]:
        return super().durations if self.ticks_per_second else list(self.ticks)

    def format_duration(self, duration: float) -> str:
        return format_seconds(duration) if self.ticks_per_second else f"{duration:,.0f} ticks"

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per op. The column "time (ms)" is present if the tick rate is known."""
        total_ticks = sum(self.ticks)
        rows = (
            {
                **get_op_columns(op),
                "backend": self.backend,
                "time (ms)": span.seconds * 1e3,
                "ticks": round(ticks),
                "share": ticks / total_ticks,
                "macs": self.macs.get(op, 0),
            }
            for op, span, ticks in zip(self.graph.ops, self.spans, self.ticks, strict=True)
        )
        time_columns = ["time (ms)"] * bool(self.ticks_per_second)
        return make_dataframe(
            rows, ["op", "type", "name", "backend", *time_columns, "ticks", "share", "macs"]
        )

    def describe_measurement(self) -> str:
        runs = f"the median of {format_count(self.runs, 'run')}" if self.runs > 1 else "1 run"
        return f"measured on the device, {runs} in {self.log_name}"


def load_profile(
    network: Network,
    macs: Mapping[Op, int],
    path: PathLike,
    clock_hz: float | str | None = None,
    ticks_per_second: float | None = None,
) -> DeviceProfile:
    """Read a trace or a MicroProfiler log of `network`. `Model.load_profile` has the details."""
    given_rate = _resolve_tick_rate(clock_hz, ticks_per_second)
    log = read_log(path)
    times = _parse_trace_times(log, network) if is_trace(log) else parse_profiler_log(log, network)
    _check_ticks(log, network, times)
    ticks = [median(count for _, count in samples) for samples in zip(*times.runs, strict=True)]
    rate, notes = given_rate or times.ticks_per_second, list(times.notes)
    if not rate:
        clock = format_option("clock_hz")
        notes.append(f"The log does not determine the tick rate. Pass {clock} to get seconds.")
    elif times.rate_note and not given_rate:
        notes.append(times.rate_note)
    ops = network.main.ops
    spans = [TimedSpan((op,), n / (rate or math.nan)) for op, n in zip(ops, ticks, strict=True)]
    return DeviceProfile(
        *(network.main, network.format, "device", spans, len(times.runs), {}, macs),
        notes=notes,
        log_name=log.name,
        ticks=ticks,
        ticks_per_second=rate,
    )


def _resolve_tick_rate(clock_hz: object, ticks_per_second: object) -> float | None:
    if ticks_per_second is None:
        return None if clock_hz is None else resolve_frequency(clock_hz)
    if clock_hz is not None:
        raise InputError("clock_hz and ticks_per_second both set the tick rate. Give one of them.")
    if not (isinstance(ticks_per_second, Real) and 0 < float(ticks_per_second) < math.inf):
        raise InputError(
            f"{format_option_name('ticks_per_second')} must be a number > 0, "
            f"got {ticks_per_second!r:.60}."
        )
    return float(ticks_per_second)


def _parse_trace_times(log: LogFile, network: Network) -> LoggedTimes:
    trace = parse_trace(log, network)
    inferences, notes = trace.complete, describe_skipped(log, trace.incomplete + trace.foreign)
    rate = inferences[0].ticks_per_second
    for inference in inferences:
        if inference.ticks_per_second != rate:
            raise log.make_error(
                inference.line_number,
                f"the tick rate changes from {rate:,} to {inference.ticks_per_second:,} Hz. "
                "Keep the runs of one rate.",
            )
    return LoggedTimes([inference.ticks for inference in inferences], rate or None, notes)


def _check_ticks(log: LogFile, network: Network, times: LoggedTimes) -> None:
    for run in times.runs:
        for op, (line_number, ticks) in zip(network.main.ops, run, strict=True):
            if not 0 <= ticks < _MAX_TICKS:
                raise log.make_error(
                    line_number,
                    f"{op} ends before it starts ({ticks} ticks). The timer must count up, and "
                    "wrap at 32 bits.",
                )
    if not any(median(n for _, n in samples) for samples in zip(*times.runs, strict=True)):
        raise log.make_error(
            times.runs[0][0][0],
            "every op took 0 ticks. Implement tflite::GetCurrentTimeTicks() with a faster timer, "
            "or give one to the tracer's SetTimer().",
        )
