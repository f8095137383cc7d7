"""Runs tflite-micro in an arena of a given size, in a fork, since it may abort if too small."""

import faulthandler
import os
import pickle
import re
import signal
import tempfile
from dataclasses import replace
from typing import NamedTuple

import pytest

from tests.support.external_runtimes import zero_heap_allocations
from tests.support.random_graphs import make_random_inputs
from workbench.lowering.registry import FORMATS
from workbench.memory.plan import plan_memory
from workbench.targets.target import Target


class TflmRun(NamedTuple):
    outputs: list
    used_bytes: int  # as it reports them, without the temporaries of `AllocateTensors()`


def serialize_network(network):
    return FORMATS["tflite"].write(network)


def run_in_arena(data, inputs, arena_size):
    """Return the result of one run, or None if tflite-micro fails in any way."""
    result = run_in_fork(data, inputs, arena_size)
    return result if isinstance(result, TflmRun) else None


def run_in_fork(data, inputs, arena_size):
    """Return the result of one run, or else "refused" or "aborts"."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as result_file:
        if (child := os.fork()) == 0:
            try:
                faulthandler.disable()
                signal.setitimer(signal.ITIMER_VIRTUAL, 1 + len(data) / 200_000)  # it may also spin
                os.dup2(log.fileno(), 2)
                with zero_heap_allocations():
                    interpreter = runtime.Interpreter.from_bytes(data, arena_size=arena_size)
                for position, array in enumerate(inputs):
                    interpreter.set_input(array, position)
                interpreter.invoke()
                interpreter.print_allocations()
                count = runtime.schema_fb.Model.GetRootAs(data).Subgraphs(0).OutputsLength()
                pickle.dump([interpreter.get_output(i) for i in range(count)], result_file)
                result_file.flush()
                os._exit(0)
            finally:
                os._exit(1)
        if status := os.waitpid(child, 0)[1]:
            return "aborts" if os.WIFSIGNALED(status) else "refused"
        log.seek(0)
        result_file.seek(0)
        return TflmRun(
            pickle.load(result_file), int(re.search(rb"allocation total (\d+)", log.read())[1])
        )


def find_min_arena_size(data, inputs, max_size):
    """Return the smallest multiple of 16 that gives the outputs of `max_size` bytes, or None."""
    expected = run_in_arena(data, inputs, max_size)
    if expected is None:
        return None

    def is_sufficient(line_count):
        actual = run_in_arena(data, inputs, 16 * line_count)
        return actual is not None and is_bit_identical(actual.outputs, expected.outputs)

    low, step = expected.used_bytes // 16 - 1, 1
    while 16 * (low + step) < max_size and not is_sufficient(low + step):
        low, step = low + step, 4 * step
    high = low + step
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_sufficient(middle) else (middle, high)
    return 16 * high


def is_bit_identical(first, second):
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)


def serialize_truncated(network, name):
    """Serialize `network` and its offline plan, truncated to output the tensor `name`."""
    main = network.main
    (op,) = (op for op in main.ops if any(tensor.name == name for tensor in op.outputs))
    graph = replace(main, ops=main.ops[: op.index + 1], outputs=op.outputs)
    return serialize_network(replace(network, graphs=[graph], signatures=[]))


def matches_original_on_tflm(shrinking, seed=0, deep=0):
    """Return whether the shrunk file, in the host's arena, gives the original's outputs.

    With `deep`, also compare, under its own offline plan, the outputs of its tiled regions, its
    pruned tensors and its last `deep` ops.
    """
    before, after = (
        plan_memory(plan.network, target=Target("host"))
        for plan in (shrinking.before, shrinking.after)
    )
    inputs = make_random_inputs(before.network, seed)
    expected = run_in_arena(serialize_network(before.network), inputs, before.total)
    actual = run_in_arena(serialize_network(after.network), inputs, after.total)
    if not (expected and actual and is_bit_identical(actual.outputs, expected.outputs)):
        return False
    names = [tensor.name for tiling in shrinking.tiled for tensor in tiling.region.outputs]
    names += [t.name for op in after.network.main.ops[::-1][:deep] for t in op.outputs]
    pruned = {
        f"{t.name}/pruned": (t.name, channel_indices)
        for t, channel_indices in shrinking.channels.items()
    }
    names += [t.name for t in after.network.main.tensors if t.name in pruned]
    max_size = 2 * before.total + (1 << 22)
    for name in names if deep else ():
        original, channel_indices = pruned.get(name, (name, slice(None)))
        expected = run_in_arena(serialize_truncated(before.network, original), inputs, max_size)
        actual = run_in_arena(serialize_truncated(after.network, name), inputs, max_size)
        if not is_bit_identical(
            actual.outputs, [array[..., channel_indices] for array in expected.outputs]
        ):
            return False
    return True
