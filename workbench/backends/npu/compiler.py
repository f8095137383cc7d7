"""The compiler driver: from a core graph and `NpuOptions` to a schedule and its simulator."""

from itertools import accumulate

import numpy as np

from workbench.backends import BACKENDS
from workbench.backends.base import ARENA_ALIGNMENT, Executable, Placement, Runner
from workbench.backends.npu.codegen import Stream
from workbench.backends.npu.estimator import CycleEstimator
from workbench.backends.npu.hardware import get_memory_mode
from workbench.backends.npu.options import NpuOptions, SramBudget
from workbench.backends.npu.runner import NpuRunner
from workbench.backends.npu.schedule import Schedule
from workbench.backends.npu.scheduler import BaseScheduler, create_scheduler
from workbench.backends.npu.scheduler_graph import CpuFallback, SchedulerGraph
from workbench.backends.npu.sram_allocator import SramAllocation
from workbench.backends.npu.stream.cost import Machine
from workbench.backends.npu.stream.operation import Region
from workbench.backends.npu.stream.simulator import Simulator
from workbench.core.graph import CoreGraph, Group
from workbench.utils.int_math import round_up


def compile_graph(graph: CoreGraph, options: NpuOptions) -> Executable:
    """Schedule `graph` within `options.sram`, and compile its unsupported groups for the CPU."""
    scheduler_graph = SchedulerGraph(graph)
    memory_mode = get_memory_mode(options.memory_mode, options.accelerator)
    machine = Machine(options.accelerator, memory_mode, options.system)
    scheduler = create_scheduler(CycleEstimator(scheduler_graph, machine), options.cascades)
    allocation = _schedule_for_budget(scheduler, options.sram)
    fallbacks = {
        step: BACKENDS["cpu"].compile(CoreGraph(step.inputs, [*step.outputs], step.groups))
        for step in scheduler_graph.cpu_calls.values()
    }
    placements = _collect_placements(scheduler_graph, fallbacks)
    schedule = Schedule(scheduler, allocation, placements, options.sram)
    code = schedule.code
    if options.check:
        schedule.commands.check()
    # The host arena holds the NPU's regions, followed by the CPU backend's memory for each call.
    sizes = [
        *code.region_sizes.values(),
        *(item.activation_bytes + item.scratch_bytes for item in fallbacks.values()),
    ]
    starts = [0, *accumulate(round_up(size, ARENA_ALIGNMENT) for size in sizes)]
    simulators: dict[Stream, Simulator] = {}  # runners share their decoded weights

    def bind(memory: np.ndarray) -> Runner:
        parts = (memory[start : start + size] for start, size in zip(starts, sizes, strict=False))
        regions = {region: next(parts) for region in code.region_sizes}
        regions[Region.CONSTANTS] = np.frombuffer(code.constants, np.uint8)
        runners = {call: executable.bind(next(parts)) for call, executable in fallbacks.items()}
        for stream in (stream for stream in code.streams if stream not in simulators):
            operations = [command.operation for command in stream.commands]
            simulators[stream] = Simulator(operations, machine.accelerator, regions)
        bound = {stream: simulators[stream].bind(regions) for stream in code.streams}
        return NpuRunner(code, regions, bound, runners)

    last_region = len(code.region_sizes) - 1
    activation_bytes = starts[last_region] + sizes[last_region]
    return Executable(
        list(placements.values()),
        bind,
        activation_bytes=activation_bytes,
        scratch_bytes=starts[-1] - activation_bytes if fallbacks else 0,
        schedule=schedule,
    )


def _schedule_for_budget(scheduler: BaseScheduler, budget: SramBudget) -> SramAllocation:
    if budget is None:
        return scheduler.schedule_fastest()
    return scheduler.schedule_smallest() if budget == "min" else scheduler.schedule_within(budget)


def _collect_placements(
    scheduler_graph: SchedulerGraph, fallbacks: dict[CpuFallback, Executable]
) -> dict[Group, Placement]:
    # A constant-folded op runs nowhere; it is listed with the majority of the model.
    uses_npu = any(not isinstance(step, CpuFallback) for step in scheduler_graph.steps)
    folded = Placement("cpu" if fallbacks and not uses_npu else "npu")
    placements = {
        g: Placement("npu") if g.nodes else folded for g in scheduler_graph.core_graph.groups
    }
    for step, executable in fallbacks.items():
        for group, placement in zip(step.groups, executable.placements, strict=True):
            reason, remedy = scheduler_graph.unsupported_groups[group].args
            placements[group] = Placement(
                placement.backend, f"{reason} ({remedy})" if remedy else reason
            )
    return placements
