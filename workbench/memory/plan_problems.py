"""What is wrong with a file's offline plan, and what keeps an arena size from being exact."""

from collections.abc import Sequence

from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.memory.network_allocation import NetworkAllocation
from workbench.memory.tflm.custom_requests import get_custom_requests
from workbench.targets.problems import Problem, group_problems
from workbench.targets.target import CPUS, Target
from workbench.utils.messages import format_option


def list_plan_faults(allocation: NetworkAllocation) -> list[str]:
    """Return why the offline plan is unsafe with any kernels."""
    collisions = [f"{pair} collide" for pair in allocation.overlaps if not pair.is_in_place]
    return [allocation.mismatch] if allocation.mismatch else collisions


def needs_reference_kernels(allocation: NetworkAllocation) -> bool:
    return any(pair.is_in_place for pair in allocation.overlaps)


def find_plan_problems(allocation: NetworkAllocation, target: Target | None) -> list[Problem]:
    """Return the problems that the offline plan causes on `target`, or on every target."""
    cpus = (target.cpu,) if target else tuple(CPUS)
    if faults := list_plan_faults(allocation):
        remedy = (
            "Run Vela on the original file, which has no embedded plan."
            if list_ethos_u_ops(allocation.network)
            else "shrink() writes a sound plan."
        )
        if allocation.mismatch:
            return [Problem(None, "refused", cpus, allocation.mismatch, remedy)]
        return [Problem(None, "wrong values", cpus, f"in the embedded plan, {faults[0]}", remedy)]
    if target and target.core.uses_cmsis_nn and needs_reference_kernels(allocation):
        cause = "the embedded plan overlaps outputs with inputs, which CMSIS-NN does not allow"
        remedy = f"Shrink the original with {format_option('kernels', 'any')}."
        return [Problem(None, "wrong values", cpus, cause, remedy)]
    return []


def list_unknowns(allocation: NetworkAllocation, problems: Sequence[Problem]) -> list[str]:
    """Return why the arena size is only a lower bound."""
    uncounted = [problem for problem in problems if problem.kind in ("refused", "unknown")]
    reasons = [group.statement for group in group_problems(uncounted)]
    named_ops = {problem.op for problem in uncounted}
    custom_ops = (op for op in allocation.network.iterate_ops() if op.is_custom)
    reasons += dict.fromkeys(
        f"the buffers of the custom op {op.type} are not known"
        for op in custom_ops
        if op not in named_ops and get_custom_requests(op, CPUS["host"]) is None
    )
    for live_range in allocation.liveness.live_ranges:
        if live_range.tensor and not live_range.tensor.shape_known:
            reasons.append(f"the shape of {live_range} is not known")
            break
    if allocation.runs_on_tflm and allocation.tflm_head is None:
        reasons.append("too many tensors are live at once to follow its planner")
    return reasons
