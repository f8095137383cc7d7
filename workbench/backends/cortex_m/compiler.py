"""The compiler driver: from a core graph to a library."""

from functools import partial
from typing import Any

from workbench.backends.cortex_m import dsp, helium, ops
from workbench.backends.cortex_m.kernel import Kernel, get_instruction_set
from workbench.backends.cortex_m.layers import Layer, WeightedLayer
from workbench.backends.cortex_m.lowering import lower_graph
from workbench.backends.cortex_m.model_library import ModelLibrary
from workbench.backends.cortex_m.scheduling import create_plan
from workbench.core.graph import CoreGraph
from workbench.errors import BudgetError
from workbench.memory.plan import plan_memory
from workbench.targets.target import Cpu, Target
from workbench.utils.gc_utils import disable_gc

_MAX_ARENA_BYTES = 1 << 30


@disable_gc()
def compile_graph(graph: CoreGraph, cpu: Cpu, ram: Any = None) -> ModelLibrary:
    """Compile the fastest code whose arena is within `ram`: bytes, "min", or by default as below.

    The default is tflite-micro's arena or, if no schedule is that small, the smallest schedule's.
    """
    layer_graph = lower_graph(graph)
    plan_within = partial(
        create_plan, layer_graph, partial(list_kernels, cpu=cpu), get_instruction_set(cpu)
    )
    try:
        plan = plan_within(ram or _compute_default_budget(graph, cpu))
    except BudgetError as error:
        if ram:
            raise
        plan = plan_within(error.needed)
    return ModelLibrary(plan, cpu, graph, layer_graph.aliases)


def list_kernels(layer: Layer, cpu: Cpu) -> list[Kernel]:
    if isinstance(layer, WeightedLayer):
        return (helium if cpu.kernels == "mve" else dsp).list_kernels(layer)
    return ops.list_kernels(layer, get_instruction_set(cpu))


def _compute_default_budget(graph: CoreGraph, cpu: Cpu) -> int:
    if graph.network is None:
        return _MAX_ARENA_BYTES
    return plan_memory(graph.network, target=Target(cpu.name)).total
