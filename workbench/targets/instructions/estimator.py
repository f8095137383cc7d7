"""Instruction counts, as trip counts times the measured cost of each loop body."""

import csv
from functools import cache
from pathlib import Path

from workbench.graph import Network, Op
from workbench.targets.instructions import custom, elementwise, matrix, movement, windows
from workbench.targets.instructions.loops import ONCE, KernelCall, add_counts
from workbench.targets.target import Cpu

COSTS_PATH = Path(__file__).with_name("loop_costs.csv")
_MODELS = elementwise.MODELS | matrix.MODELS | movement.MODELS | windows.MODELS


def estimate_instructions(op: Op, cpu: Cpu) -> int | None:
    """Estimate the instructions of one execution of a TFLite op.

    Returns:
        None where no measurement applies: for the host, for an op or a type that tflite-micro
        lacks, for an Ethos-U op, and for IF and WHILE, whose cost is that of other graphs.
    """
    call = model_kernel_call(op, cpu)
    costs = call and _load_costs().get((cpu.name, call.kernel))
    if not (call and costs):
        return None
    return round(sum(costs.get(body, 0) * count for body, count in call.trip_counts.items()))


def estimate_network_instructions(network: Network, cpu: Cpu) -> list[int | None]:
    """Estimate the instructions of each op of the main graph, for one `Invoke` after the first.

    An IF counts as its more expensive branch. A WHILE is None, since its trip count is unknown.
    """
    totals: dict[int, int | None] = {}

    def estimate_graph(graph_index: int) -> int | None:
        if graph_index not in totals:
            totals[graph_index] = None  # stays None for a graph that calls itself
            counts = [estimate_op(op) for op in network.graphs[graph_index].ops]
            totals[graph_index] = None if None in counts else sum(filter(None, counts))
        return totals[graph_index]

    def estimate_op(op: Op) -> int | None:
        if op.type != "IF" or op.is_custom or not cpu.uses_cmsis_nn:
            return estimate_instructions(op, cpu)
        branches = [estimate_graph(index) for index in op.subgraphs.values()]
        return None if None in branches else max(filter(None, branches), default=0)

    is_tflite = network.format == "tflite"
    return [estimate_op(op) if is_tflite else None for op in network.main.ops]


def model_kernel_call(op: Op, cpu: Cpu) -> KernelCall | None:
    """Return the kernel that runs `op` and its trip counts, or None if they are unknown."""
    model = (custom.MODELS if op.is_custom else _MODELS).get(op.type)
    if model is None or not cpu.uses_cmsis_nn:
        return None
    if not all(t.shape_known or t.is_resource for t in (*op.operands, *op.outputs)):
        return None
    try:
        kernel, trip_counts = model(op, cpu.kernels)
    except LookupError, ValueError, ZeroDivisionError:  # a rank, operand or size that is invalid
        return None
    return KernelCall(kernel, add_counts(ONCE, trip_counts))


@cache
def _load_costs() -> dict[tuple[str, str], dict[str, float]]:
    """Return the instructions of each loop body, by CPU and kernel."""
    costs: dict[tuple[str, str], dict[str, float]] = {}
    with COSTS_PATH.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            kernel, body = row.pop("kernel"), row.pop("loop")
            for cpu_name, cost in row.items():
                if cost:
                    costs.setdefault((cpu_name, kernel), {})[body] = float(cost)
    return costs
