"""Why tflite-micro would refuse a model on a device, abort on it, or compute wrong values."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.graph import Network, Op
from workbench.lowering.registry import FORMATS
from workbench.targets.support import (  # noqa: F401 - they register their checks
    activations,
    arithmetic,
    data_movement,
    linear,
    recurrent,
)
from workbench.targets.support.custom_ops import check_custom_op
from workbench.targets.support.findings import (
    CHECKS,
    FOR_SOME_INPUTS,
    Finding,
    ProblemKind,
    miscompute,
)
from workbench.targets.support.kernels import find_unmet_requirement
from workbench.targets.support.loaded_file import check_loaded_file
from workbench.targets.target import CPUS, Target

CONVERSION_REMEDY = "Convert it with convert_to_tflite()."
_MAX_LISTED_OPS = 3
_OUTCOMES = {
    "refused": "will not run",
    "aborts": "will abort",
    "wrong values": "will compute wrong values",
    "unknown": "cannot be checked",
}


@dataclass(frozen=True)
class Problem:
    """One reason why a model does not, or may not, work on a device. `str()` is a full sentence.

    Attributes:
        op: The op, or None if the problem is the whole model's.
        kind: "refused" (the runtime returns an error), "aborts", "wrong values", or "unknown"
            where nothing can be said, as for a custom op.
        cpus: The names of the CPUs that it applies to, of those that were asked about.
        cause: A clause that does not name the op, such as "tflite-micro has no kernel for uint8".
        remedy: A sentence that says what to do.
        condition: When it occurs, such as "for some inputs", or "" if it always does.
        is_caveat: True if the model may never meet `condition`, so that it can still fit.
        graph_index: The graph that holds `op`.
    """

    op: Op | None
    kind: ProblemKind
    cpus: tuple[str, ...]
    cause: str
    remedy: str
    condition: str = ""
    is_caveat: bool = False
    graph_index: int = 0

    @property
    def is_blocking(self) -> bool:
        """Whether the model certainly fails, so that it never fits."""
        return self.kind != "unknown" and not self.is_caveat

    def __str__(self) -> str:
        return str(ProblemGroup((self,)))


class ProblemGroup(NamedTuple):
    """Problems that differ only in their op. `str()` is `statement` and the remedy."""

    problems: tuple[Problem, ...]

    @property
    def statement(self) -> str:
        """A clause, such as "op 3 SOFTMAX will abort: beta=0 is not positive"."""
        first = self.problems[0]
        names = [_name_subject(problem) for problem in self.problems]
        if len(names) > _MAX_LISTED_OPS:
            names[_MAX_LISTED_OPS - 1 :] = [f"{len(names) - _MAX_LISTED_OPS + 1:,} more"]
        subject = f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0]
        cpus = _describe_cpus(first.cpus)
        outcome = _OUTCOMES[first.kind].replace("will", "may" if first.is_caveat else "will")
        condition = f" {first.condition}" if first.condition else ""
        return f"{subject} {outcome}{cpus}{condition}: {first.cause}"

    def __str__(self) -> str:
        statement = self.statement
        return f"{statement[0].upper()}{statement[1:]}. {self.problems[0].remedy}"


def find_problems(network: Network, target: Target | None = None) -> list[Problem]:
    """Return the problems of `network` on `target`, or on any built-in target if that is None.

    A network that was loaded is judged as its file is. One that was built, resized or transformed,
    or a copy, is judged as the bytes that writing it gives.
    """
    cpus = (target.cpu,) if target else tuple(CPUS)
    if not FORMATS[network.format].runs_on_tflm:
        cause = f"tflite-micro does not run .{network.format} files"
        return [Problem(None, "refused", cpus, cause, CONVERSION_REMEDY)]
    model_inputs = set(network.main.inputs)

    def create_problems(findings: Iterable[tuple[int, Op, Finding]]) -> Iterator[Problem]:
        for graph_index, op, (kind, cause, remedy, kernels, condition) in findings:
            # Any value can reach an op whose operands are all inputs of the model.
            is_reachable = condition == FOR_SOME_INPUTS and all(
                tensor.is_constant or tensor in model_inputs for tensor in op.operands
            )
            is_caveat = bool(condition) and not is_reachable
            if names := tuple(name for name in cpus if CPUS[name].kernels in kernels):
                yield Problem(op, kind, names, cause, remedy, condition, is_caveat, graph_index)

    problems = list(
        create_problems(
            (graph_index, op, finding)
            for graph_index, graph in enumerate(network.graphs)
            for op in graph.ops
            for finding in dict.fromkeys(_check_op(op, graph_index, target))
        )
    )
    repair_remedy = (
        "Workbench repairs this on loading: save() writes the repaired copy."
        if any(problem.is_blocking for problem in problems)
        else "Only Workbench's repaired copy works: write it with save(), and deploy that file."
    )
    return [*create_problems(check_loaded_file(network, repair_remedy)), *problems]


def group_problems(problems: Iterable[Problem]) -> list[ProblemGroup]:
    """Group `problems` so that each cause is stated once. Blocking ones come first, by kind."""
    groups: dict[Problem, list[Problem]] = {}
    for p in sorted(problems, key=lambda p: (not p.is_blocking, list(_OUTCOMES).index(p.kind))):
        groups.setdefault(replace(p, op=None, graph_index=0), []).append(p)
    return [ProblemGroup(tuple(members)) for members in groups.values()]


def _name_subject(problem: Problem) -> str:
    if problem.op is None:
        return "the model"
    graph = f" of graph {problem.graph_index}" if problem.graph_index else ""
    return f"op {problem.op.index} {problem.op.type}{graph}"


def _describe_cpus(names: tuple[str, ...]) -> str:
    if len(names) == len(CPUS):
        return ""
    is_every_cortex_m = set(names) == {name for name, cpu in CPUS.items() if cpu.uses_cmsis_nn}
    return f" on {'any Cortex-M' if is_every_cortex_m else ', '.join(names)}"


def _check_op(op: Op, graph_index: int, target: Target | None) -> Iterator[Finding]:
    if op.is_custom:
        yield from check_custom_op(op, target)
    elif finding := find_unmet_requirement(op):
        yield finding
    else:
        for check in CHECKS.get(op.type, ()):
            yield from check(op)
        if graph_index and op.type == "SLICE" and _is_resized(op):
            cause = "tflite-micro cannot resize a SLICE in a loop"
            yield miscompute(cause, "Unroll recurrent layers.")


def _is_resized(op: Op) -> bool:
    """Detect how Keras collects a recurrent layer's outputs."""
    is_dynamic = not all(tensor.is_static for tensor in op.outputs)
    return is_dynamic and not all(bound.is_constant for bound in op.operands[1:])
