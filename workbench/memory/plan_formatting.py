"""The text and the DataFrames that present a memory plan."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.memory.network_allocation import NetworkAllocation
from workbench.memory.tflm.allocator import CATEGORIES
from workbench.targets.problems import Problem, group_problems
from workbench.targets.target import CPUS, Target

if TYPE_CHECKING:
    import pandas as pd

REFERENCE_KERNELS_ADVICE = (
    "Outputs slide over inputs: run it only with tflite-micro's reference kernels."
)
_MAX_LISTED_UNKNOWNS = 3
_MAX_LISTED_PROBLEMS = 2
_BUFFER_COLUMNS = ["tensor", "name", "kind", "first_op", "last_op", "offset", "bytes", "graph"]


def format_cpus(names: Sequence[str]) -> str:
    """Return a list such as "host, cortex-m4, m7", in which the family is named once."""
    first, *others = ", ".join(names).split("cortex-")
    return f"{first}cortex-{''.join(others)}" if others else first


def describe_scope(target: Target | None, cpus: Sequence[str]) -> str:
    if target:
        return f"on {target.cpu}"
    if len(cpus) == 1:
        return f"on {cpus[0]} alone"
    scope = "every built-in target" if len(cpus) == len(CPUS) else "a Cortex-M with an Ethos-U"
    return f"for {scope} ({format_cpus(cpus)})"


def describe_problems(problems: Sequence[Problem]) -> list[str]:
    """Return sentences on the first causes of `problems`, which are blocking."""
    groups = group_problems(problems)
    sentences = [str(group) for group in groups[:_MAX_LISTED_PROBLEMS]]
    if problems[0].kind == "aborts" and not problems[0].condition:
        sentences.insert(0, "The model will not run.")
    if omitted_count := sum(len(group.problems) for group in groups[_MAX_LISTED_PROBLEMS:]):
        sentences.append(f"plan.problems lists {omitted_count:,} more.")
    return sentences


def describe_overrun(total: int, budget: int | None) -> str:
    """Return the end of a sentence that states `total`, or "" if that is within `budget`."""
    if budget is None or total <= budget:
        return ""
    return f": does not fit, {total - budget:,} over the budget of {budget:,} bytes"


def describe_fit(
    need: str, totals: Mapping[str, int], unknowns: Sequence[str], budget: int | None
) -> str:
    """Complete the clause `need` with a comparison of `totals` and `budget`."""
    if unknowns:
        more = ["and more"] * (len(unknowns) > _MAX_LISTED_UNKNOWNS)
        need += f", as {'; '.join([*unknowns[:_MAX_LISTED_UNKNOWNS], *more])}"
    if budget is None:
        return f"{need}."
    total = max(totals.values())
    headroom = budget - total
    if headroom >= 0 and unknowns:
        return f"{need}. There is no telling whether {budget:,} bytes are enough."
    if headroom >= 0:
        return f"{need}: fits in {budget:,} bytes, with {headroom:,} to spare."
    verdict = f"{need}{describe_overrun(total, budget)}."
    within_budget = [name for name, size in totals.items() if size <= budget and not unknowns]
    if within_budget:
        return f"{verdict} That budget is enough for {format_cpus(within_budget)}."
    return verdict


def describe_assumptions(
    allocation: NetworkAllocation, target: Target | None, cpus: Sequence[str]
) -> str:
    if not allocation.runs_on_tflm:
        return "A runtime's own data is not counted."
    builds = dict.fromkeys(
        "CMSIS-NN on a Cortex-M, built with GCC"
        if CPUS[name].uses_cmsis_nn
        else "the reference kernels on a 64-bit host"
        for name in cpus
    )
    text = f"The total is for tflite-micro with {', and with '.join(builds)}."
    if list_ethos_u_ops(allocation.network):
        text += " The Ethos-U driver's data, and any dedicated SRAM, are outside the arena."
    elif target and target.npu:
        text += f" The file has no ethos-u op, and so leaves the {target.npu} unused."
    return text


def describe_allocation(allocation: NetworkAllocation, reordered_bound: int) -> list[str]:
    """Return lines that compare `allocation` with its lower bound and with the alternatives."""
    size, lower_bound = allocation.size, allocation.lower_bound
    gap = size - lower_bound
    comparison = f"{gap:,} above the lower bound of {lower_bound:,}" if gap else "the lower bound"
    origin = "The embedded plan" if allocation.is_offline else "Workbench's plan"
    lines = [f"{origin} holds the activations in {size:,} bytes, {comparison}."]
    if (peak_index := allocation.peak_op_index) is not None:
        peak_type = allocation.network.main.ops[peak_index].type
        lines[0] += f" The peak is at op {peak_index} {peak_type}."
    head = allocation.tflm_head
    if head and (head_bytes := head.activations + head.scratch) > size:
        lines.append(f"tflite-micro's planner takes {head_bytes:,}; shrink() embeds a better plan.")
    if reordered_bound < lower_bound:
        lines.append(f"In another order of ops, the lower bound is {reordered_bound:,}.")
    return lines


def make_breakdown_table(
    items_by_cpu: Mapping[str, Mapping[str, int]], estimated_cpus: Sequence[str]
) -> "pd.DataFrame":
    """Return one row per category and one for the total, with a column per distinct result."""
    import pandas as pd

    groups: dict[tuple[tuple[int, ...], bool], list[str]] = {}
    for name, items in items_by_cpu.items():
        groups.setdefault((tuple(items.values()), name in estimated_cpus), []).append(name)
    columns = {
        format_cpus(names) + " (estimate)" * is_estimate: [*sizes, sum(sizes)]
        for (sizes, is_estimate), names in groups.items()
    }
    return pd.DataFrame({"item": [*CATEGORIES, "total"], **columns})


def make_buffer_table(allocation: NetworkAllocation) -> "pd.DataFrame":
    import pandas as pd

    steps, live_ranges = allocation.liveness.steps, allocation.liveness.live_ranges
    rows = [
        (
            live_range.tensor.index if live_range.tensor else -1,
            live_range.name,
            live_range.kind,
            min((op.index for op in steps[max(live_range.start, 0)]), default=0),
            max((op.index for op in steps[live_range.end - 1]), default=0),
            offset,
            live_range.nbytes,
            live_range.graph,
        )
        for live_range, offset in zip(live_ranges, allocation.offsets, strict=True)
    ]
    return pd.DataFrame(rows, columns=_BUFFER_COLUMNS)
