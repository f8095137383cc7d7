"""`Model.check_fit`: decides which file goes on the board, and judges that."""

from dataclasses import replace
from typing import Any

from workbench.analysis.fit import Fit, NpuUse
from workbench.analysis.generated_code_fit import select_ram_option
from workbench.api.base import ModelBase
from workbench.api.program import Program
from workbench.backends.cortex_m import backend as cortex_m
from workbench.errors import BudgetError, InputError, UnsupportedError
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import Op
from workbench.lowering.registry import FORMATS
from workbench.memory.plan import Plan, plan_memory
from workbench.runtime.options import CompileOptions, CustomOpClasses
from workbench.targets.problems import CONVERSION_REMEDY, find_problems
from workbench.targets.target import CPUS, Target, resolve_target
from workbench.transforms.convert.result import ConversionResult

_DEDICATED_SRAM_NOTE = (
    "In dedicated-sram, this RAM is DRAM, and the NPU also needs {:,} bytes of its own SRAM."
)


def check_fit(
    model: ModelBase, board: Target | str | None, custom_ops: CustomOpClasses | None = None
) -> Fit:
    target = resolve_target(board)
    if target is None:
        raise InputError(f"target must be a wb.Target or one of {', '.join(CPUS)}, got None.")
    network, plan = model.network, model.plan(custom_ops=custom_ops, target=target)
    file_bytes = len(model.source.data if model.source else model.to_bytes())
    fit = Fit(network, target, model.analysis.count_macs(network), plan, file_bytes, plan.problems)
    fit.is_converted = isinstance(model.transform_result, ConversionResult)
    if precompiled := model.precompiled:
        cycles: dict[Op, int | None] = dict.fromkeys(list_ethos_u_ops(network))
        if precompiled.accelerator == target.npu:
            cycles |= precompiled.op_cycles
        constant_sram_bytes = precompiled.flash * (precompiled.memory_mode == "sram-only")
        is_dedicated = precompiled.memory_mode == "dedicated-sram"
        notes = (
            [_DEDICATED_SRAM_NOTE.format(precompiled.sram)] if is_dedicated else precompiled.notes
        )
        return replace(fit, npu=NpuUse(cycles, notes, constant_sram_bytes))
    if target.npu is None:
        return fit
    try:
        program, plan = _compile_for_board(model, target, custom_ops)
    except UnsupportedError as error:
        return replace(fit, npu=NpuUse({}, [f"The {target.npu} is not used. {error}"]))
    schedule = program.schedule
    assert schedule is not None
    fallback_indices = set(schedule.fallbacks["op"])
    cycles_by_index = schedule.table.set_index("op")["cycles"].fillna(0).to_dict()
    op_cycles = {
        op: int(cycles_by_index.get(op.index, 0))
        for op in network.main.ops
        if op.index not in fallback_indices
    }
    # The compiled file numbers its ops anew, so the problems of fallbacks come from the source.
    findings = [problem for problem in plan.problems if problem.op is None] + [
        problem
        for problem in find_problems(network, target)
        if problem.op and problem.op not in op_cycles
    ]
    return replace(
        fit,
        plan=plan,
        file_bytes=len(FORMATS["tflite"].write(plan.network)),
        findings=findings,
        npu=NpuUse(op_cycles, schedule=schedule),
    )


def check_converted_fit(
    model: ModelBase, board: Target | str | None, custom_ops: CustomOpClasses | None = None
) -> Fit:
    """Judge the .tflite form of `model`. If it has none, the problem with its format says why."""
    try:
        converted = model.get_tflite_model()
    except UnsupportedError as error:
        fit, remedy = check_fit(model, board, custom_ops), " ".join(str(error).split())
        findings = [
            replace(problem, remedy=remedy) if problem.remedy == CONVERSION_REMEDY else problem
            for problem in fit.findings
        ]
        return replace(fit, findings=findings)
    return check_fit(converted, board, custom_ops)


def require_sizes(fit: Fit) -> Fit:
    """Return `fit`, or raise `BudgetError` if the model exceeds the target's RAM or flash."""
    if False in (fit.fits_ram, fit.fits_flash):
        needed = fit.ram_bytes if fit.fits_ram is False else fit.flash_bytes
        sentences = [f"{fit.network.name} does not fit {fit.target.name}.", *fit.describe_memory()]
        raise BudgetError(" ".join([*sentences, "check_fit says what would help."]), needed)
    return fit


def _compile_for_board(
    model: ModelBase, target: Target, custom_ops: CustomOpClasses | None = None
) -> tuple[Program, Plan]:
    """Compile the fastest schedule whose whole arena is within `target.ram`, else the smallest.

    Returns:
        The program, and the plan of the file that it exports.

    Raises:
        UnsupportedError: The model has no schedule that can be exported.
    """

    def compile_schedule(sram: int | str | None) -> tuple[Program, Plan]:
        backend_options = {"accelerator": target.npu, "sram": sram}
        options = CompileOptions(custom_ops=custom_ops, backend_options=backend_options)
        program = Program(model, "npu", options)
        return program, plan_memory(program.to_ethos_u_network(), target=target)

    program, plan = compile_schedule(None)
    # The runtime's share of the arena depends a little on the schedule, so one step may not do.
    while target.ram and plan.total > target.ram and program.schedule:
        try:
            program, plan = compile_schedule(
                max(program.schedule.sram + target.ram - plan.total, 0)
            )
        except BudgetError:
            return compile_schedule("min")
    return program, plan


def get_board_options(
    model: ModelBase, backend: str, target: Target | None, budget: int | None = None
) -> dict[str, Any]:
    """Return the options with which `backend` compiles for `target`, and for an arena's `budget`.

    Raises:
        UnsupportedError: `backend` has no code for the CPU of `target`.
    """
    if target and backend == "npu" and target.npu:
        return {"accelerator": target.npu}
    if backend != cortex_m.NAME or not (target or budget):
        return {}
    cpu = target.cpu if target else cortex_m.CortexMOptions.cpu
    if cpu not in cortex_m.CPU_NAMES:
        raise UnsupportedError(
            f"The {backend} backend has no code for the target {cpu}. "
            f"Choose one of {', '.join(cortex_m.CPU_NAMES)}."
        )
    limit = min(filter(None, [budget, target.ram if target else None]), default=None)
    return {"cpu": cpu, "ram": select_ram_option(limit, model.plan(target=cpu).total)}


def compile_library(
    model: ModelBase, target: Target | None, budget: int | None, **backend_options: Any
) -> Any:
    """Return the cortex-m backend's `Program.library` for `target`, within `budget` bytes.

    Raises:
        BudgetError: No code is within `budget` and the RAM of `target`.
    """
    options = get_board_options(model, cortex_m.NAME, target, budget) | backend_options
    try:
        return Program(model, cortex_m.NAME, CompileOptions(backend_options=options)).library
    except BudgetError as error:  # whose remedy is an option that the caller did not give
        raise BudgetError(
            f"As generated code, {model.name} needs at least {error.needed:,} bytes of arena, "
            f"more than the {options['ram']:,} available.",
            error.needed,
        ) from None
