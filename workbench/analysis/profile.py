"""Per-op run times."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from workbench.analysis.benchmark import is_simulator
from workbench.analysis.tables import get_op_columns, make_dataframe
from workbench.backends.base import Placement
from workbench.formats.tflite.ethos_u import is_ethos_u_op
from workbench.graph import Graph, Op
from workbench.graph.op_lists import format_op_list
from workbench.runtime.executors.base import Arrays
from workbench.runtime.protocols import InterpreterProtocol
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count, format_seconds
from workbench.utils.validation import require_count

if TYPE_CHECKING:
    import pandas as pd

_INITIAL_RUNS, _INITIAL_SECONDS = 30, 0.3
_MAX_RUNS, _MAX_SECONDS = 240, 2.0
_MIN_RANKED_RUNS = 5
# Memory placement moves an op's time by several percent from one process to the next.
_MIN_RATIO = 1.15
_MAX_LISTED_CONTENDERS = 3


class TimedSpan(NamedTuple):
    """The measured time of ops that run fused. It is reported at the first op."""

    ops: tuple[Op, ...]
    seconds: float


@dataclass(repr=False)
class Profile(Displayable):
    """Per-op times measured on the host, as `Program.profile` returns them.

    For a simulated backend such as npu, these are the simulator's times, not a device's.

    Attributes:
        graph: The graph that ran.
        format: The name of the model's format.
        backend: The name of the backend.
        spans: The median time of each op or fused group.
        runs: The number of timed runs.
        placements: The backend that ran each op, and the reason for a fallback.
        macs: The multiply-accumulate count of each op.
        schedule: An accelerator's schedule with its estimated cycles, or None.
        notes: Lines to append to the summary.
        contenders: The spans that may be the slowest: one if the ranking is stable, and none if
            there are too few runs to tell. None if the ranking was not tested.
    """

    is_from_device: ClassVar[bool] = False
    is_host_time: ClassVar[bool] = True
    quantity: ClassVar[str] = "time"

    graph: Graph
    format: str
    backend: str
    spans: Sequence[TimedSpan]
    runs: int
    placements: Mapping[Op, Placement]
    macs: Mapping[Op, int]
    schedule: Any = None
    notes: Sequence[str] = ()
    contenders: Sequence[TimedSpan] | None = None

    @property
    def seconds(self) -> float:
        """The total time of one run: the sum over `spans`."""
        return sum(span.seconds for span in self.spans)

    @property
    def label(self) -> str:
        """What ran the model, for titles."""
        if self.backend == "onnxruntime":  # a benchmark times an optimized one
            return "unoptimized onnxruntime"
        return f"the {self.backend} simulator" if is_simulator(self.backend) else self.backend

    @property
    def title(self) -> str:
        return f"Measured time: {self.label}"

    @property
    def durations(self) -> list[float]:
        """The time of each op, in the unit that `format_duration` takes."""
        seconds = {span.ops[0]: span.seconds for span in self.spans}
        return [seconds.get(op, 0.0) for op in self.graph.ops]

    @property
    def anchor_indices(self) -> dict[Op, int]:
        """For each op that is fused into another, the index of that op."""
        return {op: span.ops[0].index for span in self.spans for op in span.ops[1:]}

    def format_duration(self, duration: float) -> str:
        return format_seconds(duration)

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per op. Fused ops show their time once, at the op named in `fused_into`."""
        anchor_indices, total = self.anchor_indices, self.seconds or 1.0
        rows = (
            {
                **get_op_columns(op),
                "backend": self.placements.get(op, Placement(self.backend)).backend,
                "time (ms)": seconds * 1e3,
                "share": seconds / total,
                "macs": self.macs.get(op, 0),
                "fused_into": anchor_indices.get(op),
                "reason": self.placements.get(op, Placement(self.backend)).reason,
            }
            for op, seconds in zip(self.graph.ops, self.durations, strict=True)
        )
        columns = ["op", "type", "name", "backend", "time (ms)", "share", "macs", "fused_into"]
        table = make_dataframe(rows, [*columns, "reason"]).astype({"fused_into": "Int64"})
        if self.schedule is not None:
            cycles = self.schedule.table.set_index("op")["cycles"]
            table.insert(6, "cycles (estimated)", table["op"].map(cycles))
        return table

    def describe_measurement(self) -> str:
        return f"on {self.label}, the median of {format_count(self.runs, 'run')}"

    def _describe_slowest(self) -> str:
        durations = self.durations
        op, share = self.graph.ops[durations.index(max(durations))], max(durations) / sum(durations)
        if self.contenders is None or len(self.contenders) == 1 or len(self.spans) == 1:
            return f"Slowest: op {op.index} {op.type}, {share:.0%}."
        if not self.contenders:
            return f"Slowest: op {op.index} {op.type}, {share:.0%}, from too few runs to be sure."
        if len(self.contenders) > _MAX_LISTED_CONTENDERS:
            ops = format_op_list(span.ops[0] for span in self.contenders)
            return f"Slowest: {ops}, with up to {share:.0%} each, in no stable order."
        names = (
            f"op {ops[0].index} {ops[0].type}, {seconds / self.seconds:.0%}"
            for ops, seconds in self.contenders
        )
        return f"Slowest: {', or '.join(names)}. They are too close for a stable order."

    def summary(self) -> str:
        total = sum(self.durations)
        lines = [f"{self.format_duration(total)} {self.describe_measurement()}."]
        if total:
            lines[0] += f" {self._describe_slowest()}"
        if not self.is_from_device and any(map(is_ethos_u_op, self.graph.ops)):
            lines[0] += " The time of an ethos-u op is the simulator's."
        return "\n".join([*lines, *self._describe_cycles(), *self.notes])

    def _describe_cycles(self) -> list[str]:
        return [] if self.schedule is None else [self.schedule.describe_cycles()]


class SpanTimings(NamedTuple):
    spans: list[TimedSpan]
    run_count: int
    contenders: list[TimedSpan]  # as `Profile.contenders`


def measure_spans(
    interpreter: InterpreterProtocol, arrays: Arrays, runs: int | None
) -> SpanTimings:
    """Time `runs` runs after a warm-up or, if None, until it is clear which spans are slowest."""
    if runs is not None:
        require_count("runs", runs)
    interpreter.time(arrays)
    samples: list[dict[tuple[Op, ...], float]] = []
    start = perf_counter()

    def add_samples(run_count: int, timeout: float) -> None:
        while not samples or (len(samples) < run_count and perf_counter() - start < timeout):
            samples.append(dict(interpreter.time(arrays)))

    add_samples(runs or _INITIAL_RUNS, math.inf if runs else _INITIAL_SECONDS)
    while True:
        keys = list(samples[0])
        seconds = np.array([[sample.get(key, 0.0) for key in keys] for sample in samples])
        is_contender, is_settled = find_slowest_columns(seconds)
        is_exhausted = len(samples) >= _MAX_RUNS or perf_counter() - start >= _MAX_SECONDS
        if runs or is_settled or is_exhausted:
            spans = list(map(TimedSpan, keys, np.median(seconds, axis=0).tolist(), strict=True))
            return SpanTimings(spans, len(samples), list(compress(spans, is_contender)))
        add_samples(max(2 * len(samples), _MIN_RANKED_RUNS), _MAX_SECONDS)


def find_slowest_columns(seconds: np.ndarray) -> tuple[np.ndarray, bool]:
    """Rank the columns of `seconds`, which has one row for each run, by a paired sign test.

    Returns:
        Whether each column may be the slowest, which holds unless the column with the largest
        median is shown to exceed it by `_MIN_RATIO`; and whether more runs would not change that.
    """
    run_count, column_count = seconds.shape
    if run_count < _MIN_RANKED_RUNS or not column_count:
        return np.zeros(column_count, bool), column_count < 2
    leader = seconds[:, [np.median(seconds, axis=0).argmax()]]
    win_counts = (leader > _MIN_RATIO * seconds).sum(axis=0)
    # Two standard deviations from an even split: a one-sided level of about 3%.
    margin = math.sqrt(run_count)
    is_faster, is_tied = win_counts >= run_count / 2 + margin, win_counts <= run_count / 2 - margin
    return ~is_faster, bool((is_faster | is_tied).all())
