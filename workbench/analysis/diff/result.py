"""The per-op comparison of backends with a baseline, and its verdicts."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.analysis.diff.baselines import Baseline, ComparisonTensors
from workbench.analysis.diff.metrics import (
    ErrorMetrics,
    compute_metrics,
    compute_saturated_fraction,
    find_first_mismatch,
)
from workbench.analysis.diff.mismatch import Mismatch, format_sides
from workbench.analysis.diff.tolerance_policy import TolerancePolicy
from workbench.analysis.tables import get_op_columns, make_dataframe
from workbench.analysis.tasks.predictions import Prediction
from workbench.analysis.top_k import TopK
from workbench.core.fixed_point import Rounding
from workbench.errors import InputError
from workbench.graph import Network, Op, Tensor
from workbench.lowering.format import OpGroup
from workbench.lowering.network_analysis import get_anchor_op
from workbench.lowering.registry import FORMATS
from workbench.runtime.executors.base import Tensors
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option

if TYPE_CHECKING:
    import pandas as pd

VERDICTS = ("agrees", "unchecked", "differs")  # from best to worst
_MAX_LISTED_ITEMS = 5


@dataclass(frozen=True)
class _DiffRow:
    group: OpGroup
    tensor: Tensor | None = None
    own: ErrorMetrics = ErrorMetrics()  # noqa: RUF009 - immutable
    inherited: ErrorMetrics = ErrorMetrics()  # noqa: RUF009
    total: ErrorMetrics = ErrorMetrics()  # noqa: RUF009
    saturated: float = math.nan
    verdict: str = "unchecked"
    diagnostic: str = ""
    is_inconclusive: bool = False


class Diff(Displayable):
    """How each op's results differ from a baseline's. `Model.diff` returns one.

    An op's own error is measured with both sides fed the same input, and decides its verdict. Its
    inherited error is what the difference in its inputs alone causes in its output. The total
    error is the difference when each side runs the whole model.

    Args:
        network: The model under test.
        baseline: The source of the expected values.
        captured: By backend, the tensors of one run, not dequantized.
        compared: By backend, the values that `baseline` gave for comparison.
        tolerance: The maximum own error, in steps for integers and relative to the largest
            magnitude for floats. None selects a tolerance for each op.
        notes: Lines to append to the summary.
        exclusions: By backend, the ops whose results are no evidence about it, and why.
        is_input_synthetic: True if the input was generated, so that saturation is inconclusive.

    Attributes:
        against: The name of the baseline.
        backends: The names of the backends under test.
        unmatched: The ops, or arrays of a dump, that have no counterpart on the other side.
        rounding: Against a device, "single" or "double" if its results show which of
            tflite-micro's roundings it uses. Otherwise None.
        findings: Sentences of the summary about the baseline, such as its rounding.
        predictions: By backend, and last for the baseline, the detections, segmentation or
            keypoints of a whole run. Empty if the task has none, or the baseline lacks an output.
        top_classes: The same for a classifier.
        baseline_problems: Those of `problems` that hold for every backend.
    """

    def __init__(
        self,
        network: Network,
        baseline: Baseline,
        captured: Mapping[str, Tensors],
        compared: Mapping[str, ComparisonTensors],
        tolerance: float | None = None,
        notes: Sequence[str] = (),
        exclusions: Mapping[str, Mapping[Op, str]] | None = None,
        is_input_synthetic: bool = False,
    ) -> None:
        self.graph = network.main
        self.against = baseline.name
        self.backends = list(compared)
        self.unmatched = list(baseline.unmatched)
        self.notes = list(notes)
        self.rounding: Rounding | None = None
        self.predictions: dict[str, Prediction] = {}
        self.top_classes: dict[str, TopK] = {}
        self.findings = list(baseline.findings)
        self.baseline_problems = list(baseline.problems)
        self._provenance_notes = dict.fromkeys(
            [*network.provenance_notes, *baseline.provenance_notes]
        )
        self.captured, self._compared = captured, compared
        self._baseline, self._exclusions = baseline, exclusions or {}
        self._tolerance_policy = TolerancePolicy(baseline, tolerance, network, is_input_synthetic)
        groups = FORMATS[network.format].get_op_groups(network, self.graph)
        self._rows: dict[str, list[_DiffRow]] = {}
        self._problems: dict[str, list[str]] = {}
        for backend in compared:
            tensor_rows = [
                [
                    self._judge_tensor(backend, group, tensor)
                    for tensor in group.op.outputs
                    # An `ethos-u` op lists each version of its state as an output.
                    if not tensor.is_variable or tensor in compared[backend].expected
                ]
                or [_DiffRow(group, diagnostic="it has no result to compare")]
                for group in groups
            ]
            self._rows[backend] = [self._choose_group_row(backend, rows) for rows in tensor_rows]
            flat_rows = [row for rows in tensor_rows for row in rows]
            self._problems[backend] = list(self._find_missing_evidence(backend, flat_rows))

    def _choose_group_row(self, backend: str, tensor_rows: Sequence[_DiffRow]) -> _DiffRow:
        row = max(tensor_rows, key=lambda row: VERDICTS.index(row.verdict))
        reason = self._get_exclusion(backend, row.group)
        if reason and row.verdict != "differs":
            return replace(row, verdict="unchecked", diagnostic=reason)
        return row

    def _get_exclusion(self, backend: str, group: OpGroup) -> str:
        return self._exclusions.get(backend, {}).get(get_anchor_op(*group), "")

    def _find_missing_evidence(
        self, backend: str, tensor_rows: Sequence[_DiffRow]
    ) -> Iterator[str]:
        """Yield the reasons, other than an op that differs, why `backend` does not agree."""
        checked = [row for row in tensor_rows if row.verdict != "unchecked"]
        inconclusive = [row for row in tensor_rows if row.is_inconclusive]
        if inconclusive:
            yield f"Inconclusive on {backend}: {_describe_first(inconclusive)}"
        elif all(self._get_exclusion(backend, row.group) for row in checked):
            reasons = Counter(row.diagnostic for row in self._rows[backend]).most_common(1)
            reason = reasons[0][0] if reasons else "the model has no ops"
            yield f"No op was checked on {backend}: {reason}."
        else:
            # An output counts only if the other side also computed it from the model's inputs.
            compared, rows = self._compared[backend], {row.tensor: row for row in tensor_rows}
            missing = [
                f"output {index} ({tensor.name})"
                for index, tensor in enumerate(self.graph.outputs)
                if tensor in rows and self.captured[backend].get(tensor, tensor).size
                if rows[tensor].verdict == "unchecked" or tensor not in compared.expected_end_to_end
            ]
            if missing:
                yield f"Not compared on {backend}: {_join_first(missing)}."

    def _judge_tensor(self, backend: str, group: OpGroup, tensor: Tensor) -> _DiffRow:
        compared = self._compared[backend]
        actual, expected, actual_end_to_end, expected_end_to_end = (
            side.get(tensor) for side in compared[:4]
        )

        def measure_error(a: np.ndarray | None, b: np.ndarray | None) -> ErrorMetrics:
            return ErrorMetrics() if a is None or b is None else compute_metrics(tensor, a, b)

        array = self.captured[backend].get(tensor)
        saturated_fraction = (
            math.nan if array is None else compute_saturated_fraction(tensor, array)
        )
        if actual is None or expected is None:
            judgement = self._tolerance_policy.judge_missing(backend, group, tensor, compared)
            return _DiffRow(group, tensor, saturated=saturated_fraction, **judgement._asdict())
        own = measure_error(actual, expected)
        # Against a dump the side under test was rerun, so its two results give the inherited error.
        inherited = measure_error(
            *(
                (actual_end_to_end, actual)
                if expected is expected_end_to_end
                else (expected, expected_end_to_end)
            )
        )
        verdict, diagnostic, is_inconclusive = self._tolerance_policy.judge(
            backend, group, tensor, own, compared
        )
        if (
            verdict == "differs"
            and saturated_fraction > 0
            and self._baseline.has_different_precision(group.op)
        ):
            diagnostic += f"; {saturated_fraction:.2%} of its values saturate on this input"
        total = measure_error(actual_end_to_end, expected_end_to_end)
        return _DiffRow(
            group,
            tensor,
            own,
            inherited,
            total,
            saturated_fraction,
            verdict,
            diagnostic,
            is_inconclusive,
        )

    def _iterate_rows(self) -> Iterator[tuple[str, _DiffRow]]:
        return ((backend, row) for backend, rows in self._rows.items() for row in rows)

    def count(self, verdict: str) -> int:
        """Count the ops with a verdict, over all backends. A fused group counts once.

        Args:
            verdict: "agrees", "unchecked" or "differs".

        Returns:
            The number of ops and fused groups with that verdict.

        Raises:
            InputError: `verdict` is none of the three.
        """
        if not isinstance(verdict, str) or verdict not in VERDICTS:
            raise InputError(f"verdict must be one of {', '.join(VERDICTS)}, got {verdict!r:.60}.")
        return sum(row.verdict == verdict for _, row in self._iterate_rows())

    @property
    def problems(self) -> list[str]:
        """The reasons, other than an op that differs, why the diff does not agree."""
        return [*self.baseline_problems, *chain.from_iterable(self._problems.values())]

    @property
    def agrees(self) -> bool:
        """Whether, on each backend, some op and every output were compared and no op differs."""
        return not self.count("differs") and not self.problems

    @cached_property
    def first_fault(self) -> Mismatch | None:
        """The earliest op that differs on any backend, or None."""
        mismatches = [(name, row) for name, row in self._iterate_rows() if row.verdict == "differs"]
        if not mismatches:
            return None
        backend, row = min(mismatches, key=lambda mismatch: get_anchor_op(*mismatch[1].group).index)
        assert row.tensor is not None
        op, compared = get_anchor_op(*row.group), self._compared[backend]
        actual, expected = compared.actual[row.tensor], compared.expected.get(row.tensor)
        skipped_ops = self._find_skipped_ops(backend, row.group) if self._baseline.is_dump else ()
        mismatch = Mismatch(backend, op, row.tensor, row.diagnostic, None, None, None, skipped_ops)
        has_mismatch = row.own.differing or row.own.diagnostic
        if expected is None or actual.shape != expected.shape or not has_mismatch:
            return mismatch
        atol = self._tolerance_policy.compute_atol(row.group, row.tensor, row.own, expected)
        index = find_first_mismatch(actual, expected, atol)
        actual_value, expected_value = (float(np.real(side[index])) for side in (actual, expected))
        text = format_sides(row.tensor, [(backend, actual), (self.against, expected)], index)
        return mismatch._replace(
            element=index, actual=actual_value, expected=expected_value, element_text=text
        )

    def _find_skipped_ops(self, backend: str, group: OpGroup) -> tuple[Op, ...]:
        """Return the ops between `group` and the nearest tensors before it that the dump has."""
        producers = {t: row.group for row in self._rows[backend] for t in row.group.op.outputs}
        dumped, pending = self._compared[backend].expected, list(group.op.operands)
        skipped: set[Op] = set()
        while pending:
            tensor = pending.pop()
            if tensor not in dumped and not tensor.is_resource and tensor in producers:
                producer = producers.pop(tensor)
                skipped.add(get_anchor_op(*producer))
                pending += producer.op.operands
        return tuple(sorted(skipped - {get_anchor_op(*group)}, key=lambda op: op.index))

    def values(self, op: int, backend: str | None = None) -> tuple[Any, Any]:
        """Return the dequantized results of one op, computed from the same input on both sides.

        Args:
            op: The index of the op.
            backend: One of `backends`; by default the first.

        Returns:
            The arrays `(actual, expected)`. A side that has no value gives None.

        Raises:
            InputError: `op` is out of range, or `backend` was not diffed.
        """
        backend = self.backends[0] if backend is None else backend
        if not isinstance(backend, str) or backend not in self.backends:
            raise InputError(
                f"backend must be one that was diffed ({', '.join(self.backends)}), "
                f"got {backend!r:.60}. Add it to {format_option('backends')}."
            )
        op_count = len(self.graph.ops)
        if isinstance(op, bool) or not isinstance(op, Integral) or not 0 <= op < op_count:
            raise InputError(f"op must be an index from 0 to {op_count - 1}, got {op!r:.60}.")
        for row in self._rows[backend]:
            if row.tensor and any(member.index == op for member in row.group.members):
                compared = self._compared[backend]
                return compared.actual.get(row.tensor), compared.expected.get(row.tensor)
        return None, None

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per backend and op. The ops of a fused group share its metrics."""
        metric_names = ErrorMetrics._fields[:-1]
        kinds = {
            "own": metric_names,
            "inherited": metric_names,
            "total": ("steps", "error", "snr_db"),
        }
        columns = {f"{kind}_{name}": (kind, name) for kind in kinds for name in kinds[kind]}
        rows = (
            {
                "backend": backend,
                **get_op_columns(op),
                "verdict": row.verdict,
                **{key: getattr(getattr(row, kind), name) for key, (kind, name) in columns.items()},
                "saturated": row.saturated,
                "finding": row.diagnostic,
            }
            for backend, rows in self._rows.items()
            for op, row in sorted(
                ((op, row) for row in rows for op in row.group.members), key=lambda p: p[0].index
            )
        )
        return make_dataframe(
            rows, ["backend", "op", "type", "name", "verdict", *columns, "saturated", "finding"]
        )

    def get_end_to_end_tensors(self) -> dict[str, Tensors]:
        """Return the real values of a whole run: by backend, and last for the baseline."""
        sides = {name: compared.actual_end_to_end for name, compared in self._compared.items()}
        name = f"{self.against} (baseline)" if self.against in sides else self.against
        return sides | {name: self._compared[self.backends[0]].expected_end_to_end}

    def summary(self) -> str:
        lines = [self._format_verdict(name, rows) for name, rows in self._rows.items()]
        if self.first_fault:
            lines.append(f"First at fault: {self.first_fault}")
        elif loss := self._describe_largest_loss():
            lines.append(loss)
        lines += [*self.problems, *self.findings]
        for backend, rows in self._rows.items():
            if rounding_rows := [row for row in rows if row.verdict == "agrees" and row.diagnostic]:
                lines.append(f"Rounding on {backend}: {_describe_first(rounding_rows)}")
        if self.unmatched:
            lines.append(f"Not matched: {_join_first(self.unmatched)}.")
        return "\n".join([*lines, *self._provenance_notes, *self.notes])

    @cached_property
    def largest_loss(self) -> tuple[Op, float] | None:
        """Against another precision, the op with the lowest own SNR, and that SNR in dB."""
        losses = [
            (get_anchor_op(*row.group), row.own.snr_db)
            for row in next(iter(self._rows.values()), [])
            if math.isfinite(row.own.snr_db)
            and self._baseline.has_different_precision(row.group.op)
        ]
        return min(losses, key=lambda loss: loss[1], default=None)

    def _describe_largest_loss(self) -> str:
        """Name the op that loses most to quantization, which "agrees" allows for."""
        if not self.largest_loss:
            return ""
        (op, snr_db), rows = self.largest_loss, self._rows[self.backends[0]]
        text = (
            f"The precisions differ, and op {op.index} {op.type} loses most to that: "
            f"its own signal-to-noise ratio is {snr_db:.1f} dB."
        )
        totals = [row.total.snr_db for row in rows if row.tensor in self.graph.outputs]
        if finite_totals := list(filter(math.isfinite, totals)):
            subject = "the worst output's" if totals[1:] else "the output's"
            text += f" End to end, {subject} is {min(finite_totals):.1f} dB."
        return text

    def _format_verdict(self, backend: str, rows: Sequence[_DiffRow]) -> str:
        agree_count, differ_count, unchecked_count = (
            sum(len(row.group.members) for row in rows if row.verdict == verdict)
            for verdict in ("agrees", "differs", "unchecked")
        )
        if differ_count:
            checked_count = agree_count + differ_count
            line = f"{backend} differs from {self.against} at {differ_count} of {checked_count} ops"
        elif agree_count and (self.baseline_problems or self._problems[backend]):
            passed_ops = format_count(agree_count, "op")
            line = f"{backend} is not shown to match {self.against}: {passed_ops} passed"
        elif agree_count:
            line = f"{backend} agrees with {self.against} on {format_count(agree_count, 'op')}"
        else:
            line = f"{backend} could not be compared with {self.against}"
        return line + (f"; {unchecked_count} unchecked." if unchecked_count else ".")

    def get_terminal_table(self) -> "pd.DataFrame":
        columns = ["backend", "op", "type", "verdict", "own_steps", "own_error", "own_snr_db"]
        return self.table[[*columns, "inherited_steps", "inherited_error", "finding"]]


def _describe_first(rows: Sequence[_DiffRow]) -> str:
    suffix = f" (and {len(rows) - 1} more)" * (len(rows) > 1)
    return f"{get_anchor_op(*rows[0].group)}{suffix}: {rows[0].diagnostic}."


def _join_first(items: Sequence[str]) -> str:
    suffix = f" and {len(items) - _MAX_LISTED_ITEMS} more" * (len(items) > _MAX_LISTED_ITEMS)
    return "; ".join(items[:_MAX_LISTED_ITEMS]) + suffix
