"""Kernels start to compile before they are needed, and only those that will be."""

import os
from collections import OrderedDict

import numpy as np
import pytest

import workbench as wb
from workbench.backends.cpu import backend
from workbench.backends.cpu.lowering import weight_packing
from workbench.backends.cpu.planning.kernel_prediction import WINDOW_GROUPS
from workbench.backends.cpu.runtime import dispatch_table, jit


def make_dense_chain(layer_count):
    rng, b = np.random.default_rng(0), wb.Builder()
    x = b.input((1, 8))
    for _ in range(layer_count):
        x = b.relu(b.fully_connected(x, rng.standard_normal((8, 8), np.float32)))
    return b.build(x)


@pytest.fixture
def predictions(monkeypatch):
    kernel_lists, start_compile = [], backend.start_compile
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    monkeypatch.setattr(
        backend, "start_compile", lambda *a: kernel_lists.append(a[1]) or start_compile(*a)
    )
    return kernel_lists


def test_predicted_kernels_are_those_of_the_plan(predictions, monkeypatch):
    planned, load_library = [], backend.JitLibrary
    monkeypatch.setattr(
        backend, "JitLibrary", lambda *a, **k: planned.extend(a[0]) or load_library(*a, **k)
    )
    make_dense_chain(WINDOW_GROUPS).compile(cache=False)
    assert {kernel for kernels in predictions for kernel in kernels} == set(planned)
    assert len(predictions) == 2


def test_nothing_is_predicted_with_a_warm_disk_cache(predictions, tmp_path):
    model = make_dense_chain(WINDOW_GROUPS)
    model.compile(cache_dir=tmp_path)
    assert predictions
    predictions.clear()
    model.compile(cache_dir=tmp_path)
    assert not predictions


def test_prediction_ends_when_kernels_repeat(predictions):
    make_dense_chain(5 * WINDOW_GROUPS).compile(cache=False)
    assert len(predictions) <= 5


def test_vm_queues_the_kernels_of_later_ops_before_it_waits(monkeypatch):
    events, create_job, bind = [], jit.CompileJob, dispatch_table.ArenaBinding.__init__
    b = wb.Builder()
    x = b.input((2, 3))
    flipped = b.reshape(b.neg(x), b.reverse_v2(b.shape(x), np.array([0], np.int32)))
    model, values = b.build(b.abs(flipped)), np.arange(6, dtype=np.float32).reshape(2, 3)
    model.run(values, executor="vm")  # loads the dispatch loop
    monkeypatch.setattr(jit, "_object_cache", OrderedDict())
    monkeypatch.setattr(jit, "CompileJob", lambda *a: events.append("queue") or create_job(*a))
    monkeypatch.setattr(
        dispatch_table.ArenaBinding, "__init__", lambda *a: events.append("bind") or bind(*a)
    )
    result = model.compile(executor="vm", cache=False).run(values)
    np.testing.assert_array_equal(result.outputs[0], values.reshape(3, 2))
    assert events.count("queue") >= 3
    assert "queue" not in events[events.index("bind") :]


def test_vm_packs_weights_once_for_lengths_with_one_tile(monkeypatch):
    packings, intern_constant = [], weight_packing.intern_constant
    monkeypatch.setattr(
        weight_packing, "intern_constant", lambda *a: packings.append(a) or intern_constant(*a)
    )
    b, weights = wb.Builder(), np.arange(128, dtype=np.float32).reshape(16, 8)
    program = b.build(b.fully_connected(b.input((-1, 8)), weights)).compile(executor="vm")
    for length in (96, 192):
        values = np.ones((length, 8), np.float32)
        np.testing.assert_array_equal(program.run(values).outputs[0], values @ weights.T)
    assert len(packings) == 1
