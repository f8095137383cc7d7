"""Whether a model works on a board: its RAM, flash, problems and estimated latency."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from workbench.analysis.fit_advice import list_remedies
from workbench.analysis.generated_code_fit import GeneratedCodeFit, check_generated_code
from workbench.analysis.tables import count_weight_bytes, get_op_columns, make_dataframe
from workbench.backends.npu.vela import get_vela_version, measure_vela
from workbench.graph import Network, Op
from workbench.memory.plan import Plan
from workbench.memory.tflm.allocator import count_resource_variables
from workbench.targets import flash, latency
from workbench.targets.instructions import estimate_network_instructions
from workbench.targets.latency import CycleRange
from workbench.targets.problems import Problem, group_problems
from workbench.targets.target import Target
from workbench.utils.display import Displayable, format_table
from workbench.utils.formatting import format_count, format_si_count
from workbench.utils.messages import format_option

if TYPE_CHECKING:
    import pandas as pd

    from workbench.backends.npu.schedule import Schedule

_MAX_LISTED_CAUSES = 3


class NpuUse(NamedTuple):
    """The part of a model that runs on the board's NPU.

    Attributes:
        op_cycles: The estimated cycles of each op on the NPU; None for an undecoded stream.
        notes: What the figures assume.
        constant_sram_bytes: The constants that the memory mode keeps in SRAM.
        schedule: Workbench's schedule, unless the file was compiled already.
    """

    op_cycles: Mapping[Op, int | None]
    notes: Sequence[str] = ()
    constant_sram_bytes: int = 0
    schedule: "Schedule | None" = None


@dataclass(eq=False, repr=False)
class Fit(Displayable):
    """The verdict of `Model.check_fit`. Flash, instructions and latency are estimates.

    Attributes:
        network: The model's graphs.
        target: The board.
        macs: The model's multiply-accumulate count.
        plan: The arena of the file that goes on the board. With an NPU, that is the compiled file.
        file_bytes: The size of that file.
        findings: `problems` and `caveats` together.
        npu: What runs on the NPU, or None.
        is_converted: Whether `network` is the .tflite form of an ONNX or a TOSA model.
    """

    network: Network
    target: Target
    macs: int
    plan: Plan
    file_bytes: int
    findings: Sequence[Problem]
    npu: NpuUse | None = None
    is_converted: bool = False

    @property
    def problems(self) -> list[Problem]:
        """Why the board would refuse the model, abort on it or compute wrong values."""
        return [problem for problem in self.findings if not problem.is_caveat]

    @property
    def caveats(self) -> list[Problem]:
        """Failures under a condition that the model may never meet. They do not decide `fits`."""
        return [problem for problem in self.findings if problem.is_caveat]

    @property
    def schedule(self) -> "Schedule | None":
        """The schedule that was compiled for the target's NPU. `plan` is then of its file."""
        return self.npu.schedule if self.npu else None

    @property
    def ram_items(self) -> dict[str, int]:
        """The bytes of `ram_bytes`, by category."""
        constant_bytes = self.npu.constant_sram_bytes if self.npu else 0
        return self.plan.items | ({"NPU constants": constant_bytes} if constant_bytes else {})

    @property
    def ram_bytes(self) -> int:
        """The whole arena. The stack and the application's own data are not counted."""
        return sum(self.ram_items.values())

    @cached_property
    def flash_items(self) -> dict[str, int]:
        """The bytes of `flash_bytes`: the model, the runtime, and the kernels that it needs."""
        return flash.estimate_flash(self.plan.network, self.file_bytes, self.target.core)

    @property
    def flash_bytes(self) -> int:
        return sum(self.flash_items.values())

    @cached_property
    def _unmeasured_code(self) -> list[str]:
        """What `flash_bytes` leaves out."""
        if not self.target.core.uses_cmsis_nn:
            return ["the host's runtime"]
        return flash.list_unmeasured_ops(self.plan.network)

    @cached_property
    def op_instruction_counts(self) -> list[int | None]:
        """The CPU's instructions for each op of the main graph; None where they are unknown."""
        counts = estimate_network_instructions(self.network, self.target.core)
        npu_ops = self.npu.op_cycles if self.npu else {}
        pairs = zip(self.network.main.ops, counts, strict=True)
        return [0 if op in npu_ops else count for op, count in pairs]

    @cached_property
    def op_cycles(self) -> list[CycleRange | None]:
        """The cycles of each op of the main graph, on the CPU or the NPU; None where unknown."""
        npu_cycles = self.npu.op_cycles if self.npu else {}

        def estimate(op: Op, instruction_count: int | None) -> CycleRange | None:
            if op in npu_cycles:
                cycles = npu_cycles[op]
                return None if cycles is None else latency.estimate_npu_cycles(cycles)
            if instruction_count is None:
                return None
            constant_bytes = count_weight_bytes(op.operands)
            return latency.estimate_cycles(instruction_count, constant_bytes, self.target.core)

        return list(map(estimate, self.network.main.ops, self.op_instruction_counts, strict=True))

    @property
    def instruction_count(self) -> int | None:
        """The CPU's instructions for one inference, or None if those of any op are unknown."""
        counts = self.op_instruction_counts
        return None if None in counts else sum(filter(None, counts))

    @cached_property
    def cycles(self) -> CycleRange | None:
        """The low, typical and high cycles of one inference, or None if any op's are unknown."""
        known = [cycles for cycles in self.op_cycles if cycles]
        if len(known) < len(self.op_cycles):
            return None
        return CycleRange(*map(sum, zip(CycleRange(0, 0, 0), *known, strict=True)))

    @property
    def latency_seconds(self) -> float | None:
        """The typical time of one inference. None without `cycles` or the target's `clock_hz`."""
        clock_hz = self.target.clock_hz
        return self.cycles.typical / clock_hz if self.cycles and clock_hz else None

    @property
    def latency_range_seconds(self) -> tuple[float, float] | None:
        """The low and the high estimate around `latency_seconds`."""
        if not (self.cycles and (clock_hz := self.target.clock_hz)):
            return None
        return self.cycles.low / clock_hz, self.cycles.high / clock_hz

    @property
    def is_runnable(self) -> bool:
        """Whether no problem makes the board certainly fail."""
        return not any(problem.is_blocking for problem in self.problems)

    @property
    def fits_ram(self) -> bool | None:
        """Whether `ram_bytes` is within the target's `ram`; None if either is not known."""
        if self.target.ram is None:
            return None
        return self.ram_bytes <= self.target.ram and (self.plan.is_exact or None)

    @property
    def fits_flash(self) -> bool | None:
        """The same for flash. It is also None if the limit is within the estimate's error."""
        if self.target.flash is None:
            return None
        margin = flash.CODE_TOLERANCE * (self.flash_bytes - self.file_bytes)
        if self.flash_bytes - margin > self.target.flash:
            return False
        is_certain = self.flash_bytes + margin <= self.target.flash and not self._unmeasured_code
        return is_certain or None

    @property
    def fits(self) -> bool | None:
        """Whether the model runs within the sizes that the target states.

        It is None if the target states neither `ram` nor `flash`, or if the answer is unknown.
        """
        verdicts = [self.fits_ram] * bool(self.target.ram)
        verdicts += [self.fits_flash] * bool(self.target.flash)
        runs = None if self.problems and self.is_runnable else self.is_runnable
        return combine_verdicts([runs, *(verdicts or [None])])

    @property
    def has_limits(self) -> bool:
        """Whether the target states its RAM or its flash."""
        return bool(self.target.ram or self.target.flash)

    @property
    def passed(self) -> bool:
        """Whether a gate passes: the model fits or, with no sizes stated, has no problem."""
        return bool(self.fits) if self.has_limits else not self.problems

    @cached_property
    def advice(self) -> list[str]:
        """What would help a model that does not fit. This may compile, shrink and quantize it."""
        first = self.describe_generated_remedy()
        if not self.is_runnable or False not in (self.fits_ram, self.fits_flash):
            return first
        ram_bytes = self.ram_bytes if self.fits_ram is False else None
        exceeds_flash = self.fits_flash is False
        return list_remedies(self.network, self.target, ram_bytes, exceeds_flash, first)

    def describe_generated_remedy(self) -> list[str]:
        """Return a sentence on generated code if that fits and tflite-micro does not."""
        code = self.generated_code if self.fits is False else None
        return [code.summary()] if code and code.fits else []

    @cached_property
    def generated_code(self) -> GeneratedCodeFit | None:
        """The same board with the cortex-m backend's code. This compiles the model."""
        return check_generated_code(self.network, self.target, self.ram_bytes, self.is_converted)

    @property
    def verdict(self) -> str:
        """One sentence that says whether the model fits, or why that is not known."""
        name, board = self.network.name, self.target.name
        if not self.is_runnable:
            return f"{name} does not fit {board}, as it will not run correctly there."
        if self.fits is False:
            memories = {"RAM": self.fits_ram, "flash": self.fits_flash}
            exceeded = " and ".join(memory for memory, fits in memories.items() if fits is False)
            return f"{name} does not fit the {exceeded} of {board}."
        limits = {"RAM": self.target.ram, "flash": self.target.flash}
        checked = " and ".join(memory for memory, size in limits.items() if size)
        if self.fits:
            return f"{name} fits the {checked} of {board}."
        reason = "" if checked else ": give the board's RAM and flash"
        return f"Whether {name} fits {board} is not known{reason}."

    def format_cycles(self, cycles: float) -> str:
        """Format `cycles` as a time if the target has a clock, else as a count."""
        return latency.format_latency(cycles, self.target.clock_hz)

    def describe_memory(self) -> list[str]:
        """Return a sentence on RAM and one on flash."""
        is_estimate = self.plan.is_estimate
        qualifier = "at least " if self.plan.unknowns else "an estimated " * is_estimate
        ram = f"RAM: {qualifier}{self.ram_bytes:,} bytes"
        flash_text = f"Flash: an estimated {self.flash_bytes:,} bytes"
        if self.target.flash and self.fits_flash is None:
            flash_text += f", give or take {flash.CODE_TOLERANCE:.0%} of the code"
        if self._unmeasured_code:
            missing = ", ".join(self._unmeasured_code[:3])
            flash_text = f"Flash: at least {self.flash_bytes:,} bytes, without code for {missing}"
        return [
            _compare_size(ram, self.ram_bytes, self.target.ram, self.fits_ram),
            _compare_size(flash_text, self.flash_bytes, self.target.flash, self.fits_flash),
        ]

    def describe_latency(self) -> str:
        if not self.target.core.uses_cmsis_nn:
            return "Latency: there is no estimate for the host; benchmark() measures it."
        ops = self.network.main.ops
        if self.cycles is None:
            op = ops[self.op_cycles.index(None)]
            return f"Latency: not known, as there is no estimate for op {op.index} {op.type}."
        low, typical, high = map(self.format_cycles, self.cycles)
        clock = f" at {self.target.clock_hz / 1e6:g} MHz" if self.target.clock_hz else ""
        text = f"Latency: an estimated {typical}{clock} ({low} to {high})"
        if self.instruction_count:
            on_cpu = sum(map(bool, self.op_instruction_counts))
            where = f" in {format_count(on_cpu, 'op')} on the CPU" if self.npu else ""
            text += f", with about {format_si_count(self.instruction_count)} instructions{where}"
        if self.slowest_op is None or not self.cycles.typical:
            return f"{text}."
        op, share = ops[self.slowest_op], max(self.typical_op_cycles) / self.cycles.typical
        return f"{text}. Slowest: op {op.index} {op.type}, {share:.0%}."

    @property
    def typical_op_cycles(self) -> list[float]:
        """The typical value of each of `op_cycles`, or 0 where that is unknown."""
        return [cycles.typical if cycles else 0.0 for cycles in self.op_cycles]

    @property
    def slowest_op(self) -> int | None:
        """The index of the op with the most estimated cycles, or None if no op has an estimate."""
        cycles = self.typical_op_cycles
        return cycles.index(max(cycles)) if any(cycles) else None

    @property
    def notes(self) -> list[str]:
        """What the figures assume."""
        notes = ["RAM is the arena: it leaves out the stack and the application's own data."]
        if variable_count := count_resource_variables(self.network):
            variables = format_count(variable_count, "variable")
            notes.append(f"It holds MicroResourceVariables for exactly {variables}.")
        if self.target.core.uses_cmsis_nn and self.instruction_count and self.is_runnable:
            notes.append(latency.describe_basis(self.target.core))
        if self.npu and any(self.npu.op_cycles.values()):
            notes.append("The NPU's cycles come from a model that no silicon has confirmed.")
        return [*notes, *(self.npu.notes if self.npu else ()), *self.network.provenance_notes]

    def describe_verdict(self) -> list[str]:
        """Return the verdict, the problems and, if the model runs, the sizes."""
        problems = [str(group) for group in group_problems(self.findings)]
        if (omitted_count := len(problems) - _MAX_LISTED_CAUSES) > 0:
            problems[_MAX_LISTED_CAUSES:] = [
                f"There are {omitted_count:,} more causes in fit.table."
            ]
        if not self.is_runnable:
            return [self.verdict, *problems]
        is_npu_idle = self.schedule and not self.schedule.cycles
        npu_lines = ["No op runs on the NPU, which takes only quantized ones."] * bool(is_npu_idle)
        return [self.verdict, *problems, *npu_lines, *self.describe_memory()]

    @cached_property
    def _schedule_lines(self) -> list[str]:
        """A sentence on Workbench's schedule and, where Vela is installed, one on Vela's."""
        schedule = self.schedule
        if not (schedule and schedule.cycles):
            return []
        figures = "{0.sram:,} bytes of SRAM, {0.flash:,} of flash, an estimated {0.cycles:,} cycles"
        option = (
            "" if schedule.budget is None else f" with {format_option('sram', schedule.budget)}"
        )
        lines = [f"NPU schedule{option}: {figures.format(schedule)}."]
        if get_vela_version() and self.network.format == "tflite":
            vela = measure_vela(self.network, schedule.code.machine, schedule.budget)
            if isinstance(vela, str):
                return [*lines, vela]
            run = vela.describe_run(schedule.budget)
            omitted = (
                f", without the {format_count(vela.cpu_op_count, 'op')} that it leaves to the CPU"
            )
            omitted *= bool(vela.cpu_op_count)
            lines.append(f"Vela {vela.version}: {figures.format(vela)}{omitted}. {run}")
        return lines

    def summary(self) -> str:
        timing = [self.describe_latency()] * self.is_runnable
        engines = [self.generated_code.summary()] if self.generated_code else self._schedule_lines
        engines = [line for line in engines if line not in self.advice]
        return "\n".join([*self.describe_verdict(), *timing, *self.advice, *engines, *self.notes])

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per op of the main graph. The time is present if the target has a clock."""
        npu_ops, clock_hz = self.npu.op_cycles if self.npu else {}, self.target.clock_hz
        causes: dict[Op | None, list[str]] = {}
        for problem in self.findings:
            kind = "caveat" if problem.is_caveat else problem.kind
            causes.setdefault(problem.op, []).append(f"{kind}: {problem.cause}")
        total = self.cycles.typical if self.cycles else 0
        rows = (
            {
                **get_op_columns(op),
                "runs_on": self.target.npu if op in npu_ops else self.target.cpu,
                "instructions (estimated)": instruction_count,
                "cycles (estimated)": cycles and round(cycles.typical),
                "time (ms, estimated)": 1e3 * cycles.typical / (clock_hz or 1) if cycles else None,
                "share": cycles.typical / total if cycles and total else math.nan,
                "problem": "; ".join(causes.get(op, ())),
            }
            for op, instruction_count, cycles in zip(
                self.network.main.ops, self.op_instruction_counts, self.op_cycles, strict=True
            )
        )
        counts = ["instructions (estimated)", "cycles (estimated)"]
        columns = ["op", "type", "name", "runs_on", *counts]
        columns += [*["time (ms, estimated)"] * bool(clock_hz), "share", "problem"]
        return make_dataframe(rows, columns).astype(dict.fromkeys(counts, "Int64"))

    def get_terminal_table(self) -> "pd.DataFrame":
        return self.table.drop(columns=["name", "problem", *["runs_on"] * (self.npu is None)])

    def __repr__(self) -> str:
        if not (self.is_runnable and self.cycles and self.macs):
            return super().__repr__()
        title = f"Published boards ({latency.PUBLISHED_CREDIT}):"
        return f"{super().__repr__()}\n\n{title}\n{format_table(self.published)}"

    @cached_property
    def published(self) -> "pd.DataFrame":
        """Each published board's cycles on the benchmark that is nearest to this model in MACs."""
        macs = max(self.macs, 1)
        benchmark, benchmark_macs = min(
            latency.BENCHMARK_MACS.items(), key=lambda item: abs(math.log(item[1] / macs))
        )
        rows = (
            {
                "cpu": result.cpu,
                "submitter": result.submitter,
                "software": result.software,
                "benchmark": benchmark,
                "published cycles": round(result.cycles[benchmark]),
                "scaled by MACs (estimated)": round(
                    result.cycles[benchmark] * self.macs / benchmark_macs
                ),
            }
            for result in latency.PUBLISHED_RESULTS
        )
        columns = ["cpu", "submitter", "software", "benchmark", "published cycles"]
        return make_dataframe(rows, [*columns, "scaled by MACs (estimated)"])


def combine_verdicts(verdicts: Sequence[bool | None]) -> bool | None:
    """Return the conjunction of `verdicts`, in which None is unknown."""
    return False if False in verdicts else None if None in verdicts else True


def _compare_size(need: str, byte_count: int, limit: int | None, fits: bool | None) -> str:
    """Complete the clause `need` with a comparison of `byte_count` and `limit`."""
    if limit is None:
        return f"{need}; the board's size is not given."
    if fits is None:
        return f"{need}; there is no telling whether {limit:,} are enough."
    if fits:
        return f"{need} of {limit:,}, with {limit - byte_count:,} to spare."
    return f"{need}, {byte_count - limit:,} over the board's {limit:,}."
