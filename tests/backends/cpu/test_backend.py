"""The cpu backend's runner, fallbacks, threads, zero-copy I/O, caches and options."""

import errno
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.support import cpu_cases as cases
from tests.support.cpu_cases import make_array
from tests.support.cpu_checks import (
    assert_same,
    bind_runner,
    check_against_reference,
    get_runnable_targets,
    make_graph,
    run_reference,
)
from tests.support.shared import ROOT, select_quick_cases
from workbench.backends import cpu, reference
from workbench.backends.cpu import BACKEND
from workbench.backends.cpu.arrays import intern_constant
from workbench.backends.cpu.backend import CpuOptions, compile_for_target
from workbench.backends.cpu.codegen.targets import get_host_instruction_sets
from workbench.backends.cpu.lowering import RULES
from workbench.backends.cpu.runtime import dispatch_table, io_binding, jit
from workbench.core import ops
from workbench.core.fixed_point import quantize_multiplier
from workbench.core.graph import Condition
from workbench.errors import InputError, UnpredictableError


def requantize(sums, scale=0.001):
    multiplier, shift = quantize_multiplier(scale)
    return ops.rescale(sums, multiplier=multiplier, shift=shift, dtype="int8", rounding="double")


def make_residual_block(side=8, seed=0):
    """Return inputs and a graph of four groups: expand, depthwise, project and add."""
    rng = np.random.default_rng(seed)
    up, across, down = (
        make_array(rng, s, "int8") for s in ((96, 1, 1, 16), (3, 3, 96, 1), (16, 1, 1, 96))
    )
    up, down = up // 4, down // 4  # these never saturate, so every seed selects one dot product
    arrays = [make_array(rng, (1, side, side, 16), "int8")]
    return arrays, make_graph(
        arrays,
        lambda x: requantize(ops.conv2d(x, up)),
        lambda *values: requantize(
            ops.depthwise_conv2d(values[-1], across, pad=(1, 1, 1, 1)), 0.01
        ),
        lambda *values: requantize(ops.conv2d(values[-1], down)),
        lambda x, *values: ops.add(x, values[-1]),
    )


def compile_runner(graph, **options):
    return bind_runner(BACKEND.compile(graph, **options))[0]


@pytest.fixture
def compiled(monkeypatch):
    """The modules that LLVM compiles from now on, starting with an empty in-memory cache."""
    compile_runner(make_residual_block()[1])  # loads the dispatch loop, once per process
    modules, create_job = [], jit.CompileJob
    monkeypatch.setattr(jit, "CompileJob", lambda *a: modules.append(a[0]) or create_job(*a))
    jit._object_cache.clear()
    return modules


def test_steps_yields_every_group_despite_fusion():
    arrays, graph = make_residual_block()
    expected_steps = bind_runner(reference.BACKEND.compile(graph))[0].steps(arrays)
    for actual, expected in zip(compile_runner(graph).steps(arrays), expected_steps, strict=True):
        assert actual.keys() == expected.keys()
        assert_same(actual.values(), expected.values())


def test_time_merges_fused_groups():
    arrays, graph = make_residual_block()
    timings = compile_runner(graph).time(arrays)
    assert [[group.op.index for group in fused] for fused in timings.groups] == [[0], [1], [2, 3]]
    assert [seconds > 0 for seconds in timings.seconds] == [True] * len(timings.groups)


def test_run_copies_aliased_and_constant_outputs():
    x, constant = np.arange(6, dtype=np.int32).reshape(2, 3), np.float32([[1, 2], [3, 4]]).T
    graph = make_graph([x], lambda x: ops.transpose(x, perms=(1, 0)))
    graph.outputs = [*graph.outputs * 2, graph.inputs[0], constant]
    runner = compile_runner(graph)
    first = runner.run([x])
    runner.run([x + 1])
    assert_same(first, [x.T, x.T, x, constant])


def test_rules_cover_all_but_rare_core_ops():
    rare = {"custom_call", "fft2d", "rfft2d", "random_uniform"}
    assert set(ops.__all__) - set(RULES) == rare


@pytest.mark.parametrize(
    ("stage", "reason"),
    [
        (
            lambda x: ops.cast(ops.argsort(ops.cast(x, dtype="int64"), axis=0), dtype="float32"),
            "sorts",
        ),
        (lambda x: ops.cast(ops.cast(x, dtype="bfloat16"), dtype="float32"), "bfloat16"),
        (lambda x: ops.concat(x, np.zeros(0, np.float32), axis=0), "empty"),
    ],
)
def test_unsupported_group_falls_back_to_reference(stage, reason):
    arrays = [np.float32([3.3, -1, 2, 7])]
    graph = make_graph(
        arrays,
        lambda x: ops.reverse(ops.negate(x), axis=0),
        lambda _, y: stage(y),
        lambda x, y, z: ops.add(y, z),
    )
    executable = BACKEND.compile(graph)
    assert [placement.backend for placement in executable.placements] == ["cpu", "reference", "cpu"]
    assert reason in executable.placements[1].reason
    runner = bind_runner(executable)[0]
    assert_same(runner.run(arrays), run_reference(graph, arrays))
    assert len(list(runner.steps(arrays))) == len(runner.time(arrays).seconds) == 3


@pytest.mark.parametrize("bad_index", [-1, 5, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize("scatters", [False, True])
def test_out_of_range_index_raises_and_runner_stays_usable(bad_index, width, scatters):
    values, indices = np.ones((1, 5, width), np.float32), np.int32([[0, 4, 2] * 7])
    rows = np.zeros((1, 21, width), np.float32)
    stage = (lambda v, i: ops.scatter(v, i, rows)) if scatters else ops.gather
    runner = check_against_reference([values, indices], stage)
    with pytest.raises(UnpredictableError, match=r"op 0 .* out of range for an axis of size 5"):
        runner.run([values, np.where(np.arange(21) == 20, bad_index, indices).astype(np.int32)])
    assert_same(runner.run([values, indices]), run_reference(runner.graph, [values, indices]))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_never_traps(dtype):
    int_min = np.full(3, np.iinfo(dtype).min, dtype)
    runner = check_against_reference([int_min, np.full(3, -1, dtype)], ops.intdiv)
    with pytest.raises(UnpredictableError, match="divided by zero"):
        runner.run([int_min, np.array([1, 0, 1], dtype)])


def test_node_condition_is_checked():
    def check_condition(x, **_):
        yield Condition(ops.greater(100, x), "x is too large.")

    arrays = [np.arange(70, dtype=np.int32)]
    graph = make_graph(arrays, ops.abs)
    graph.groups[0].nodes[0].check = check_condition
    runner = compile_runner(graph)
    assert_same(runner.run(arrays), arrays)
    with pytest.raises(UnpredictableError, match=r"op 0 .* too large"):
        runner.run([arrays[0] + 31])


@pytest.fixture
def all_work_shared(monkeypatch):
    monkeypatch.setattr(dispatch_table, "_MIN_PARALLEL_CALL_CYCLES", 0)
    monkeypatch.setattr(dispatch_table, "_MIN_PARALLEL_TABLE_CYCLES", 0)


@pytest.mark.parametrize("make_case", cases.CASE_GENERATORS)
@pytest.mark.parametrize("seed", select_quick_cases(range(12), 1))
def test_thread_pool_is_bit_exact(seed, make_case, all_work_shared):
    arrays, stage = make_case(np.random.default_rng(seed))
    runner = check_against_reference(arrays, stage, threads=2 + seed % 3)
    serial_outputs = compile_runner(runner.graph).run(arrays)
    for _ in range(5):
        assert_same(runner.run(arrays), serial_outputs, tolerance=0)


@pytest.mark.parametrize("make_case", cases.CASE_GENERATORS)
@pytest.mark.parametrize("seed", select_quick_cases(range(6), 1))
def test_zero_copy_io_binds_caller_arrays(seed, make_case, monkeypatch):
    monkeypatch.setattr(io_binding, "_BINDING_COST_BYTES", -np.inf)
    arrays, stage = make_case(np.random.default_rng(seed))
    for each in arrays:
        each.flags.writeable = seed % 2 == 1
    runner = check_against_reference(arrays, stage)
    results, binding = runner.run(arrays), runner._binding
    views = [*binding.compiled.plan.inputs, *binding.compiled.plan.outputs]
    actual_addresses, expected_addresses = [], []
    for view, array in zip(views, [*arrays, *results], strict=True):
        # A single element, a part of a block and a block with two roles are always copied.
        is_aliased = sum(view.base is other.base for other in views) > 1
        if array.size > 1 and array.nbytes == view.base.size and not is_aliased:
            relocations = binding.relocations[view.base]
            actual_addresses.append({table[i] - offset for table, i, offset in relocations})
            expected_addresses.append({array.ctypes.data})
    if binding.compiled.plan.entries and any(array.size > 1 for array in arrays):
        assert expected_addresses
    assert actual_addresses == expected_addresses


@pytest.mark.parametrize("target", get_runnable_targets(), ids=lambda target: target.name)
def test_large_inputs_and_outputs_bypass_arena(target):
    rng = np.random.default_rng(0)
    first, second = ([make_array(rng, (400, 100), "int32") for _ in range(2)] for _ in range(2))

    def stage(x, y):
        total, lower = ops.add(x, y), ops.slice(x, start=(100, 0), size=(200, 100))
        return ops.concat(lower, ops.negate(x), axis=0), total

    graph = make_graph(first, stage)
    graph.outputs = [*graph.outputs, graph.outputs[1], graph.inputs[1]]
    runner, _ = bind_runner(compile_for_target(graph, target, CpuOptions(cache=False)))
    in_arena = runner._binding.inputs[0], runner._outputs[0]
    actual = [runner.run(first), runner.run([np.asfortranarray(x) for x in second])]
    assert len(runner.time(first).seconds) == 1
    for results, inputs in zip(actual, (first, second), strict=True):
        assert_same(results, run_reference(graph, inputs))
        assert not any(np.shares_memory(a, b) for a, b in combinations([*results, *inputs], 2))
    assert (in_arena[0] != first[0]).any()
    assert (in_arena[1] != actual[0][0]).any()
    references = [weakref.ref(first[0]), weakref.ref(actual[0][0].base)]
    del first, actual
    assert [each() for each in references] == [None, None]


def get_worker_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("workbench-cpu")]


def test_workers_sleep_when_idle_and_stop_with_runner():
    arrays, graph = make_residual_block(side=112)
    before = set(get_worker_threads())
    runner, expected = compile_runner(graph, threads=2), run_reference(graph, arrays)
    for _ in range(20):
        assert_same(runner.run(arrays), expected)
    (worker,) = set(get_worker_threads()) - before
    if hasattr(time, "pthread_getcpuclockid"):
        clock = time.pthread_getcpuclockid(worker.ident)
        time.sleep(0.1)
        before = time.clock_gettime(clock)
        time.sleep(0.1)
        assert time.clock_gettime(clock) - before < 0.005  # it does not spin
    del runner
    gc.collect()
    worker.join(30)
    assert not worker.is_alive()


def test_small_model_starts_no_worker():
    arrays, graph = make_residual_block()
    before = set(get_worker_threads())
    runner = compile_runner(graph, threads=4)
    runner.run(arrays)
    assert set(get_worker_threads()) <= before


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@pytest.mark.parametrize("threads", [1, 2])
def test_signal_interrupts_long_op(threads, monkeypatch):
    monkeypatch.setattr(dispatch_table, "_MAX_TABLE_CYCLES", 2e6)
    weight = np.ones((256, 1, 1, 256), np.float32)
    arrays = [np.ones((1, 100, 100, 256), np.float32)]
    monkeypatch.setattr(
        io_binding, "_BINDING_COST_BYTES", np.inf
    )  # the test reads the output in the arena
    runner = compile_runner(make_graph(arrays, lambda x: ops.conv2d(x, weight)), threads=threads)
    (arena_output,), interrupts = runner._outputs, []

    def interrupt(*_):
        if arena_output.flat[0] == 256 and arena_output.flat[-1] != 256 and not interrupts:
            interrupts.append("part of the result")
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
    try:
        with pytest.raises(KeyboardInterrupt):
            runner.run(arrays)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert (runner.run(arrays)[0] == 256).all()


def test_compile_and_run_are_thread_safe():
    def compile_and_run(seed):
        arrays, graph = make_residual_block(side=3 + seed % 2, seed=seed)
        assert_same(compile_runner(graph).run(arrays), run_reference(graph, arrays))

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(compile_and_run, range(20)))


def test_machine_code_is_unloaded_with_its_program():
    arrays, graph = make_residual_block()
    runner = compile_runner(graph)
    runner.run(arrays)
    engine = weakref.ref(runner._binding.compiled._library._image._engine)
    del runner
    gc.collect()
    assert engine() is None


def test_identical_code_is_shared_and_outlives_first_program():
    arrays, graph = make_residual_block(seed=1)
    first, second = compile_runner(make_residual_block()[1]), compile_runner(graph)
    assert first._binding.compiled.addresses == second._binding.compiled.addresses
    del first
    gc.collect()
    assert_same(second.run(arrays), run_reference(graph, arrays))


def test_packed_weights_are_shared_across_input_shapes():
    rng, b = np.random.default_rng(0), wb.Builder()
    weights = rng.normal(size=(512, 1024)).astype(np.float32)
    model = b.build(b.fully_connected(b.input((None, 1024)), weights))
    program = model.compile(instruction_set="portable")  # the same tiles on every host
    program.run(np.ones((24, 1024), np.float32))
    tracemalloc.start()
    try:
        for rows in (48, 72):
            x = rng.normal(size=(rows, 1024)).astype(np.float32)
            np.testing.assert_allclose(program.run(x).arrays[0], x @ weights.T, atol=1e-3)
        grown = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert grown < weights.nbytes


def test_intern_constant_distinguishes_every_element():
    constant = np.zeros(2000, np.uint8)
    interned = intern_constant(constant, "owner")
    assert intern_constant(constant, "owner") is interned
    for changed in np.eye(constant.size, dtype=np.uint8):
        np.testing.assert_array_equal(intern_constant(changed, "owner"), changed)


@pytest.mark.whole
def test_repeated_compiles_do_not_leak_memory():
    process = pytest.importorskip("psutil").Process()

    def measure_rss_after(count):
        for _ in range(count):
            jit._object_cache.clear()
            arrays, graph = make_residual_block(side=2)
            compile_runner(graph, cache=False).run(arrays)
        gc.collect()
        return process.memory_info().rss

    baseline_bytes = measure_rss_after(30)
    assert measure_rss_after(200) - baseline_bytes < 4 << 20


def test_same_shape_layers_share_one_kernel(compiled):
    rng = np.random.default_rng(0)

    def add_layer(*values):
        return requantize(
            ops.conv2d(values[-1], make_array(rng, (8, 1, 1, 8), "int8")), rng.uniform(0.002, 0.02)
        )

    check_against_reference([make_array(rng, (1, 3, 3, 8), "int8")], *[add_layer] * 6)
    assert len(compiled) == 1


def test_disk_cache_skips_compilation_and_is_never_stale(compiled, tmp_path, monkeypatch):
    def needs_compilation(seed=0, image_size=2, **options):
        jit._object_cache.clear()
        compiled.clear()
        arrays, graph = make_residual_block(image_size, seed)
        actual = compile_runner(graph, cache_dir=tmp_path, **{"cache_token": "mine"} | options).run(
            arrays
        )
        assert_same(actual, run_reference(graph, arrays))
        return bool(compiled)

    assert needs_compilation(cache=False)
    assert not list(tmp_path.iterdir())
    assert needs_compilation()
    assert not needs_compilation()
    assert not needs_compilation(seed=1)  # weights are data
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-100])
    assert needs_compilation()
    assert not needs_compilation()
    assert needs_compilation(image_size=1)
    assert needs_compilation(cache_token="another")
    assert needs_compilation(instruction_set="portable") == (
        get_host_instruction_sets()[0] != "portable"
    )
    monkeypatch.setattr(jit, "compute_generator_digest", lambda: "the next release")
    assert needs_compilation()


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_read_only_or_full_cache_is_still_read(code, compiled, tmp_path, monkeypatch):
    def compile_and_run(image_size):
        jit._object_cache.clear()
        compiled.clear()
        arrays, graph = make_residual_block(image_size)
        assert_same(
            compile_runner(graph, cache_dir=tmp_path).run(arrays), run_reference(graph, arrays)
        )

    def raise_os_error(*_, **__):
        raise OSError(code, os.strerror(code))

    compile_and_run(1)
    stored = list(tmp_path.iterdir())
    for name in ("replace", "utime"):  # permissions would not stop an administrator
        monkeypatch.setattr(os, name, raise_os_error)
    compile_and_run(1)
    assert not compiled
    compile_and_run(2)
    assert compiled
    assert list(tmp_path.iterdir()) == stored


FILL_CACHE_SCRIPT = """
import sys
from tests.backends.cpu.test_backend import *
for side in (1, 2, 3):
    arrays, graph = make_residual_block(side)
    runner = compile_runner(graph, cache_dir=sys.argv[1])
    assert_same(runner.run(arrays), run_reference(graph, arrays))
"""


@pytest.mark.whole
def test_two_processes_compile_into_one_cache(compiled, tmp_path):
    command = [sys.executable, "-c", FILL_CACHE_SCRIPT, tmp_path]
    processes = [subprocess.Popen(command, cwd=ROOT) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    for side in (1, 2, 3):
        arrays, graph = make_residual_block(side)
        assert_same(
            compile_runner(graph, cache_dir=tmp_path).run(arrays), run_reference(graph, arrays)
        )
    assert not compiled


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"threads": 1.5},
        {"threads": 10**6},
        {"instruction_set": "mmx"},
        {"cache": "no"},
        {"cache_dir": 3},
    ],
    ids=str,
)
def test_compile_names_invalid_option(options):
    with pytest.raises(InputError, match=next(iter(options)).replace("_", ".")):
        BACKEND.compile(make_residual_block()[1], **options)


def test_generator_digest_covers_every_source_file(monkeypatch):
    package = Path(cpu.__file__).parent
    read_paths = []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_paths.append(path) or b"")
    jit.compute_generator_digest.__wrapped__()
    assert set(read_paths) == {*package.rglob("*.py"), *package.with_name("llvm").glob("*.py")}
    assert {"codegen", "kernels", "lowering", "planning"} <= {p.parent.name for p in read_paths}
