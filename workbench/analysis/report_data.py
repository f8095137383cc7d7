"""All results for one model's report, and the findings that summarize them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from workbench.analysis.fit import Fit, combine_verdicts
from workbench.backends import BACKENDS
from workbench.formats.tflite.ethos_u import is_ethos_u_op
from workbench.graph import Op
from workbench.graph.op_lists import format_op_list, group_by_cause
from workbench.targets.latency import OMITTED_NPU_TIME
from workbench.utils.formatting import format_count, truncate_lines
from workbench.utils.messages import format_option

if TYPE_CHECKING:
    from workbench.analysis.benchmark import Benchmark
    from workbench.analysis.diff.result import Diff
    from workbench.analysis.model_summary import ModelSummary
    from workbench.analysis.profile import Profile
    from workbench.analysis.result import Result
    from workbench.backends.cortex_m.model_library import ModelLibrary
    from workbench.backends.npu.schedule import Schedule
    from workbench.backends.npu.tradeoff import Tradeoff
    from workbench.data.inputs import Inputs
    from workbench.memory.plan import Plan

Tone = Literal["good", "bad", "none"]
_MAX_LISTED_CAUSES = 3


class Finding(NamedTuple):
    """One question that a report opens with, and its answer."""

    question: str
    answer: str
    tone: Tone
    op: int | None = None  # the index of the op that the answer names


@dataclass
class ReportData:
    """A result that could not be computed is None or empty; `problems` says why, by section."""

    model_summary: "ModelSummary"
    plan: "Plan"
    backends: Sequence[str]
    k: int = 5
    budget: int | str | None = None  # as given; `plan.budget` may be the target's RAM
    fit: Fit | None = None
    inputs: "Inputs | None" = None
    result: "Result | None" = None
    profiles: list["Profile"] = field(default_factory=list)
    benchmarks: list["Benchmark"] = field(default_factory=list)
    schedule: "Schedule | None" = None
    tradeoff: "Tradeoff | None" = None
    library: "ModelLibrary | None" = None
    diff: "Diff | None" = None
    state_count: int = 0  # the variables that the model keeps between runs
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def fits(self) -> bool | None:
        """Whether the budget is met: by a simulator's SRAM and by other backends' arena."""
        return combine_verdicts([self._check_budget(name) for name in self.backends])

    def _check_budget(self, backend: str) -> bool | None:
        budget = self.plan.budget
        if BACKENDS[backend].is_simulator:
            return self.schedule.sram <= budget if self.schedule and budget else None
        if BACKENDS[backend].is_emulator:
            return self.library.arena_bytes <= budget if self.library and budget else None
        return self.plan.fits

    @property
    def is_compiled_for_target(self) -> bool:
        """Whether `fit` is of a file compiled for the target's NPU, and `plan` of the CPU alone."""
        return bool(self.fit and self.fit.schedule)

    @property
    def meets_limits(self) -> bool:
        """Whether the model is known to meet the budget and the target, of those given."""
        return (self.budget is None or bool(self.fits)) and (self.fit is None or self.fit.passed)

    def findings(self) -> list[Finding]:
        return [
            self._summarize_fit(),
            self._summarize_timing(),
            self._summarize_diff(),
            self._summarize_fallbacks(),
            *[self._summarize_state()] * bool(self.state_count),
            *[self._summarize_sizes()] * bool(self.model_summary.notes),
        ]

    def _report_unknown(self, question: str, title: str) -> Finding:
        return Finding(question, f"Not known. {truncate_lines(self.problems[title], 2)}", "none")

    def _summarize_fit(self) -> Finding:
        answer = self.plan.verdict
        tone = get_fit_tone(self.plan, self.fits)
        if self.fit:
            budget_lines = (
                [f"Budget: {answer}"] if self.budget else self.plan.network.provenance_notes
            )
            remedy = self.fit.describe_generated_remedy()
            answer = "\n".join([*self.fit.describe_verdict(), *remedy, *budget_lines])
            verdicts = [self.fits] * bool(self.budget)
            if self.fit.has_limits or not (self.budget and self.fit.passed):
                verdicts.append(self.fit.fits)
            tone = get_verdict_tone(combine_verdicts(verdicts))
        elif self.plan.peak_op is not None:
            answer += f" The peak is at op {self.plan.peak_op}."
        if self.budget or not (self.fit and self.fit.describe_generated_remedy()):
            answer += self._describe_library()
        if self.is_compiled_for_target:
            return Finding("Does it fit?", answer, tone)
        if self.schedule and self.schedule.sram:
            sram, budget = self.schedule.sram, self.plan.budget
            verdict = f", {'within' if sram <= budget else 'over'} the budget" if budget else ""
            if len(self.schedule.fallbacks):
                verdict += "; the scratch of its CPU ops is not counted"
            answer += f"\nOn {self.schedule.accelerator.name}: {sram:,} bytes of SRAM{verdict}."
            if budget and sram > budget and self.tradeoff:
                answer += f" {_suggest_schedule(self.tradeoff, budget)}"
        elif self.plan.budget and not self.schedule:
            for name in self.backends:
                if BACKENDS[name].is_simulator:
                    answer += f"\nOn {name}: not known, as there is no schedule."
        return Finding("Does it fit?", answer, tone, self.plan.peak_op)

    def _describe_library(self) -> str:
        """Return a line on the arena of generated code, or "" if no backend is an emulator."""
        if not any(BACKENDS[name].is_emulator for name in self.backends):
            return ""
        if self.library is None:
            return "\nAs generated code: not known, as the model did not compile."
        size, budget = self.library.arena_bytes, self.plan.budget
        verdict = f", {'within' if size <= budget else 'over'} the budget" if budget else ""
        return f"\nAs generated code, in place of tflite-micro: {size:,} bytes of arena{verdict}."

    def _summarize_timing(self) -> Finding:
        fit = self.fit if self.fit and self.fit.is_runnable and self.fit.cycles else None
        precompiled = self.model_summary.precompiled
        # A target has its own clock, and so its own time.
        npu_timing = precompiled.describe_timing(has_time=not fit) if precompiled else None
        estimates: list[tuple[str, int | None]] = [npu_timing] if npu_timing else []
        if fit:
            subject = f"On {fit.target.name}" + " with tflite-micro" * bool(self.library)
            latency = fit.describe_latency().replace("Latency", subject, 1)
            estimates.insert(0, (latency, fit.slowest_op))
        if not (self.profiles or estimates):
            return self._report_unknown("What is slowest?", "Profile")
        # A device's or an emulator's figures come first, then the estimates, then the host's.
        lines = [profile.summary() for profile in self.profiles]
        measured_count = sum(not profile.is_host_time for profile in self.profiles)
        if estimates:
            lines[measured_count:] = [
                *(text for text, _ in estimates),
                *(f"On this computer: {line}" for line in lines[measured_count:]),
            ]
        if self.schedule and self.schedule.cycles and not self.is_compiled_for_target:
            table, total = self.schedule.table, self.schedule.cycles
            op: Any = next(table.nlargest(1, "cycles").itertuples())
            lines.append(
                f"{self.schedule.describe_cycles()} "
                f"Slowest there: op {op.op} {op.type}, {op.cycles / total:.0%}."
            )
        elif npu_timing or (fit and fit.schedule and fit.schedule.cycles):
            lines.append(f"The NPU's estimate leaves out {OMITTED_NPU_TIME}.")
        if estimates and not measured_count:
            return Finding("What is slowest?", "\n".join(lines), "none", estimates[0][1])
        slowest = self.profiles[0].table.astype({"share": float}).nlargest(1, "share")["op"]
        return Finding("What is slowest?", "\n".join(lines), "none", *slowest)

    def _summarize_diff(self) -> Finding:
        if not self.diff:
            return self._report_unknown("Do the backends agree?", "Diff")
        fault, loss = self.diff.first_fault, self.diff.largest_loss
        op = fault.op.index if fault else loss[0].index if loss else None
        return Finding("Do the backends agree?", self.diff.summary(), get_diff_tone(self.diff), op)

    def _summarize_state(self) -> Finding:
        return Finding(
            "Does it keep state?",
            f"Yes, in {format_count(self.state_count, 'variable')}, so a result depends on earlier "
            "runs. The tensors and the diff here are of the first run after a reset.",
            "none",
        )

    def _summarize_sizes(self) -> Finding:
        """State the sizes that were assumed for dynamic dimensions."""
        lines = [*self.model_summary.notes]
        shapes = [tensor.shape for tensor in self.model_summary.network.main.inputs]
        if self.inputs and shapes != [array.shape for array in self.inputs.arrays]:
            lines.append("That is for the arena and the estimates. Runs have their input's sizes.")
        return Finding("For which input size?", "\n".join(lines), "none")

    def _summarize_fallbacks(self) -> Finding:
        profiles = [profile for profile in self.profiles if profile.is_host_time]
        tables = {profile.backend: profile.table for profile in profiles}
        if self.schedule:
            tables["npu"] = self.schedule.fallbacks
        precompiled = self.model_summary.precompiled
        if not (tables or precompiled):
            if self.library:
                return Finding("What fell back?", "Nothing: every op is generated code.", "good")
            return self._report_unknown("What fell back?", "Profile")
        lines, op = [], None
        if precompiled:
            ops = precompiled.network.main.ops
            npu_ops = [item for item in ops if is_ethos_u_op(item)]
            cpu_ops = [item for item in ops if not is_ethos_u_op(item)]
            lines += [_describe_placement("NPU", npu_ops), _describe_placement("CPU", cpu_ops)]
            op = cpu_ops[0].index if cpu_ops else None
        for backend, table in tables.items():
            fallbacks: list[Any] = list(table[table["reason"] != ""].itertuples())
            if not fallbacks:
                lines += [f"Nothing fell back from {backend}."] * (not precompiled)
                continue
            op, ops = fallbacks[0].op, self.model_summary.network.main.ops
            causes = group_by_cause(
                {ops[row.op]: f"{row.reason.rstrip('.')}." for row in fallbacks}
            )
            lines += [
                f"{format_count(len(fallbacks), 'op')} fell back from {backend}.",
                truncate_lines("\n".join(f"O{line[1:]}" for line in causes), _MAX_LISTED_CAUSES),
            ]
        return Finding("What fell back?", "\n".join(lines), "good" if op is None else "bad", op)


def _describe_placement(processor: str, ops: Sequence[Op]) -> str:
    if not ops:
        return f"No op runs on the {processor}."
    return f"On the {processor}: {format_op_list(ops)}."


def get_diff_tone(diff: "Diff") -> Tone:
    return "bad" if diff.first_fault else "good" if diff.agrees else "none"


def get_fit_tone(plan: "Plan", fits: bool | None) -> Tone:
    return "bad" if plan.faults else get_verdict_tone(fits)


def get_verdict_tone(fits: bool | None) -> Tone:
    return "none" if fits is None else "good" if fits else "bad"


def _suggest_schedule(tradeoff: "Tradeoff", budget: int) -> str:
    """Name the fastest schedule within `budget` bytes, or the smallest if none fits."""
    fitting = [point for point in tradeoff.points if point.sram <= budget]
    if not fitting:
        return f"No schedule found takes less than {tradeoff.points[0].sram:,}."
    sram, cycles, _ = fitting[-1]
    option = format_option("sram", sram)
    return f"A schedule that fits, {option}, takes an estimated {cycles:,} cycles."
