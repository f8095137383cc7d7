"""Peak-memory optimization for tflite-micro: pruning, reordering, tiling, offline planning."""

from workbench.errors import BudgetError, InputError, UnsupportedError
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import OFFLINE_PLAN_KEY, Network
from workbench.lowering.network_analysis import analyze_network
from workbench.memory.op_ordering import reorder_ops
from workbench.memory.plan import Plan, plan_memory
from workbench.targets.problems import find_problems
from workbench.targets.target import Target
from workbench.transforms.shrink.apply_tiling import apply_tilings
from workbench.transforms.shrink.candidate_selection import CandidateSelector, ShrinkCandidate
from workbench.transforms.shrink.costs import InstructionEstimator
from workbench.transforms.shrink.pruning import PruningResult, prune_channels
from workbench.transforms.shrink.result import ShrinkResult
from workbench.transforms.shrink.verify import verify_equivalence
from workbench.utils.messages import format_option, format_option_name

__all__ = ["ShrinkResult", "shrink"]

KERNELS = ("any", "reference")
# The added instructions, as a fraction of the original's.
_MAX_OVERHEAD = 0.1
_MAX_OVERHEAD_FOR_BUDGET = 1.0  # applies only if the budget is not met otherwise


def shrink(
    network: Network,
    budget: int | None = None,
    kernels: str = "any",
    prune: bool = True,
    target: Target | None = None,
) -> ShrinkResult:
    """Rewrite `network` so that it needs a smaller arena on `target`.

    Args:
        network: A network whose format runs on tflite-micro.
        budget: Maximum total arena size in bytes, which is met with the fewest estimated
            instructions. The default is `target.ram`. With neither, the arena is minimized for at
            most 10% more estimated instructions.
        kernels: "any", or "reference" to let outputs overlap their inputs, which is correct only
            with tflite-micro's reference kernels. The target is then "host".
        prune: Whether to remove channels that cannot change a result.
        target: The device, or None for every built-in target. For one with an NPU, the network is
            only pruned, and loses any offline plan.

    Returns:
        The rewritten network, with the memory plans before and after.

    Raises:
        InputError: `kernels` has another value, or it or `budget` does not suit `target`.
        UnsupportedError: Custom ops may depend on an offline plan that is unsafe for `kernels`.
        BudgetError: No candidate fits `budget`.
    """
    _check_arguments(kernels, target)
    if target and target.npu and not list_ethos_u_ops(network):
        return _shrink_for_npu(network, budget, prune, target)
    target = target or (Target("host") if kernels == "reference" else None)
    before = plan_memory(network, budget, target=target)
    budget, instructions = before.budget, InstructionEstimator(network, target)
    problem_filter = _ProblemFilter(network, target)
    source, channels = _prune(network, problem_filter) if prune else PruningResult(network, {})
    candidates = (
        []
        if _has_fixed_offline_plan(before)
        else _generate_candidates(source, before, kernels, instructions, problem_filter)
    )
    is_original_valid = not before.faults and before.kernels in ("any", kernels)
    if not (candidates or is_original_valid):
        raise UnsupportedError(
            f"The embedded plan of {network.name} is not safe for these kernels, and its custom "
            "ops may rely on it. Shrink the model from which it was compiled."
        )
    min_total = min(
        [before.total] * is_original_valid + [candidate.plan.total for candidate in candidates]
    )
    if budget is not None and min_total > budget:
        raise BudgetError(_describe_budget_failure(before, min_total, kernels), min_total)
    max_total = min_total if budget is None else budget
    best = min(
        (candidate for candidate in candidates if candidate.plan.total <= max_total),
        key=lambda candidate: (candidate.overhead, candidate.plan.total),
        default=None,
    )
    if best is None or (is_original_valid and before.total <= best.plan.total):
        return ShrinkResult(before, before, target)
    assert not best.plan.faults, best.plan.faults
    if best.tiling_plan.tilings:
        _freeze_shapes(best.plan.network)
    tensor_map = {
        t: best.tensor_map[t.index] for t in network.main.tensors if t.index in best.tensor_map
    }
    verification_note = verify_equivalence(network, best.plan.network, tensor_map, channels)
    after = plan_memory(best.plan.network, budget, target=target)
    is_reordered = best.source is not source
    return ShrinkResult(
        before, after, target, best.tiling_plan.tilings, is_reordered, channels, verification_note
    )


def _check_arguments(kernels: str, target: Target | None) -> None:
    if kernels not in KERNELS:
        raise InputError(
            f'{format_option_name("kernels")} must be "any" or "reference", got {kernels!r}.'
        )
    if kernels == "reference" and target and target.core.uses_cmsis_nn:
        raise InputError(
            f"{format_option('kernels', 'reference')} gives wrong outputs on {target.cpu}, whose "
            f"kernels are CMSIS-NN's. Use {format_option('kernels', 'any')}, or "
            f"{format_option('target', 'host')} for a build without CMSIS-NN."
        )


class _ProblemFilter:
    """Detects a rewrite that the target would refuse or get wrong where the original works."""

    def __init__(self, original: Network, target: Target | None) -> None:
        self._target = target
        self._known_problems = self._list_problems(original)

    def accepts(self, network: Network) -> bool:
        return self._list_problems(network) <= self._known_problems

    def _list_problems(self, network: Network) -> set[tuple]:
        return {
            (problem.op and problem.op.type, problem.kind, problem.cause, cpu)
            for problem in find_problems(network, self._target)
            for cpu in problem.cpus
        }


def _prune(network: Network, problem_filter: _ProblemFilter) -> PruningResult:
    result = prune_channels(network)
    is_usable = result.channels and problem_filter.accepts(result.network)
    return result if is_usable else PruningResult(network, {})


def _shrink_for_npu(
    network: Network, budget: int | None, prune: bool, target: Target
) -> ShrinkResult:
    """Only prune. Vela makes its own stripes, and copies an offline plan that it has made stale."""
    if budget is not None:
        raise InputError(
            f"{format_option('budget', budget)} does not apply to {target.name}, as the NPU's "
            f"compiler decides the SRAM. Leave {format_option_name('budget')} out, and give it to "
            f"the npu backend as {format_option('sram')}, or to Vela."
        )
    cpu_target = Target(target.cpu)
    before = plan_memory(network, target=cpu_target)
    problem_filter = _ProblemFilter(network, cpu_target)
    source, channels = _prune(network, problem_filter) if prune else PruningResult(network, {})
    if not channels and OFFLINE_PLAN_KEY not in network.metadata:
        return ShrinkResult(before, before, target)
    result, copies = apply_tilings(source, ())
    tensor_map = {t: copies[t.index] for t in network.main.tensors if t.index in copies}
    verification_note = verify_equivalence(network, result, tensor_map, channels)
    after = plan_memory(result, target=cpu_target)
    return ShrinkResult(before, after, target, (), False, channels, verification_note)


def _freeze_shapes(network: Network) -> None:
    """Make shapes static, as stripes suit only the current ones, unless they depend on data."""
    static_tensors = {*network.main.inputs, *analyze_network(network).shapes}
    for tensor in static_tensors.intersection(network.main.tensors):
        tensor.signature = None


def _has_fixed_offline_plan(before: Plan) -> bool:
    """Return whether a compiler such as Vela may have written plan offsets into a custom op."""
    return before.is_embedded and any(op.is_custom for op in before.network.iterate_ops())


def _generate_candidates(
    network: Network,
    before: Plan,
    kernels: str,
    instructions: InstructionEstimator,
    problem_filter: _ProblemFilter,
) -> list[ShrinkCandidate]:
    budget = before.budget
    selectors = [
        CandidateSelector(source, before.target, instructions, kernels == "reference")
        for source in dict.fromkeys([reorder_ops(network), network])
    ]
    candidates = [selector.untiled for selector in reversed(selectors)]
    for max_overhead in (_MAX_OVERHEAD, _MAX_OVERHEAD_FOR_BUDGET)[: 1 if budget is None else 2]:
        if budget is not None and any(candidate.plan.total <= budget for candidate in candidates):
            break
        for selector in selectors:
            min_total = min(candidate.plan.total for candidate in candidates)
            tiled = selector.search_tiled_candidates(max_overhead, min_total, budget)
            candidates += (c for c in tiled if problem_filter.accepts(c.plan.network))
    return candidates


def _describe_budget_failure(before: Plan, min_total: int, kernels: str) -> str:
    target = before.target
    if target is None:
        remedy = (
            f"Raise the budget, or name your CPU with {format_option('target')}, "
            "which may need less."
        )
    elif kernels == "any" and not target.core.uses_cmsis_nn:
        remedy = f"Raise the budget, or try {format_option('kernels', 'reference')}."
    else:
        remedy = "Raise the budget, or use a smaller model."
    return (
        f"{before.network.name} does not shrink to {before.budget:,} bytes on "
        f"{target.name if target else 'every built-in target'}: the smallest arena found is "
        f"{min_total:,}. {remedy}"
    )
