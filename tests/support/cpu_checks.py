"""Run core graphs on the cpu backend, for any instruction set, and compare with the reference."""

from dataclasses import replace

import numpy as np

from workbench.backends import reference
from workbench.backends.cpu.backend import CpuOptions, compile_for_target
from workbench.backends.cpu.codegen.targets import (
    TARGETS,
    get_host_architecture,
    get_host_instruction_sets,
)
from workbench.backends.cpu.lowering import lower_graph
from workbench.backends.cpu.planning.planner import plan_graph
from workbench.core.graph import CoreGraph, Group, Value
from workbench.graph import Op
from workbench.runtime.arena import allocate_aligned


def simulate_target(name):
    """Return target `name` with its widths, tiles and packing, but generic dot products."""
    target, host = TARGETS[name], TARGETS[get_host_instruction_sets()[0]]
    architecture = target.architecture if target.architecture == get_host_architecture() else ""
    dots = tuple(replace(dot, intrinsic="") for dot in target.dots if not dot.chain)
    return replace(target, architecture=architecture, features=host.features, dots=dots)


def get_runnable_targets():
    """Return every instruction set: itself if this machine has it, else a simulation of it."""
    native = get_host_instruction_sets()
    return [TARGETS[name] if name in native else simulate_target(name) for name in TARGETS]


def make_graph(arrays, *stages):
    """Return a core graph with one group per stage, which takes the inputs and earlier results."""
    trace = []
    inputs = [Value(array.shape, array.dtype, trace) for array in arrays]
    values, groups = list(inputs), []
    for index, stage in enumerate(stages):
        results = stage(*values)
        results = list(results) if isinstance(results, list | tuple) else [results]
        op = Op(type=f"STAGE_{index}", inputs=[], outputs=[], index=index)
        groups.append(Group(op, (op,), trace[:], {}, results))
        trace.clear()
        values += results
    return CoreGraph(inputs, results, groups)


def plan_calls(arrays, *stages, target):
    graph = make_graph(arrays, *stages)
    return plan_graph(graph, lower_graph(graph, target), False).entries


def plan_kernels(arrays, stage, target):
    return [call.kernel for call in plan_calls(arrays, stage, target=target)]


def bind_runner(executable):
    """Return a runner in poisoned memory, and the guard regions around it."""
    size = executable.activation_bytes + executable.scratch_bytes
    memory = allocate_aligned(size + 128)
    memory[...] = 0xA5
    return executable.bind(memory[64 : 64 + size]), (memory[:64], memory[64 + size :])


def assert_same(actual_arrays, expected_arrays, tolerance=2e-5):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if actual.dtype.kind == "f" and tolerance:
            size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(actual, expected, tolerance, tolerance * min(size, 1e3))
        else:
            np.testing.assert_array_equal(actual, expected)


def run_reference(graph, arrays):
    return bind_runner(reference.BACKEND.compile(graph))[0].run(arrays)


def check_against_reference(arrays, *stages, target=None, threads=1, tolerance=2e-5):
    graph = make_graph(arrays, *stages)
    target = target or TARGETS[get_host_instruction_sets()[0]]
    executable = compile_for_target(graph, target, CpuOptions(threads=threads, cache=False))
    assert {placement.backend for placement in executable.placements} == {"cpu"}
    runner, guards = bind_runner(executable)
    assert_same(runner.run(arrays), run_reference(graph, arrays), tolerance)
    assert all((guard == 0xA5).all() for guard in guards)
    return runner
