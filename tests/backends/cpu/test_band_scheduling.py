"""Chains of large layers run in bands of rows, with the results of whole layers."""

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_checks import (
    assert_same,
    bind_runner,
    check_against_reference,
    get_runnable_targets,
    make_graph,
    plan_calls,
)
from tests.support.shared import select_quick_cases
from workbench.backends.base import ARENA_ALIGNMENT
from workbench.backends.cpu.backend import CpuOptions, compile_for_target
from workbench.backends.cpu.codegen.targets import get_host_target
from workbench.backends.cpu.lowering import lower_graph
from workbench.backends.cpu.planning import band_scheduling
from workbench.backends.cpu.planning.planner import plan_graph
from workbench.core import compose, ops
from workbench.core.fixed_point import quantize_multiplier


def make_layer(rng, dtype, channels):
    """Return a function from an image and an earlier one to an image of `channels`."""

    def make_product(op, shape, terms, **attributes):
        weight = cases.make_array(rng, shape, dtype)
        if dtype == "float32":
            return lambda x, _: op(x, weight / np.float32(terms**0.5), **attributes)
        multiplier, shift = quantize_multiplier(np.array(1 / 74 / terms**0.5))
        scale = {"multiplier": multiplier, "shift": shift, "dtype": weight.dtype}
        return lambda x, _: ops.rescale(op(x, weight, input_zp=3, **attributes), **scale)

    side, dilation = cases.pick(rng, 3, 3, 5), cases.pick(rng, 1, 1, 2)
    window = {"pad": (side // 2 * dilation,) * 4, "dilation": (dilation, dilation)}
    window["stride"] = cases.pick(rng, (1, 1), (1, 1), (2, 1))
    half = channels // 2
    return cases.pick(
        rng,
        make_product(ops.conv2d, (channels, 1, 1, channels), channels),
        make_product(ops.conv2d, (channels, side, side, channels), side**2 * channels, **window),
        *[make_product(ops.depthwise_conv2d, (side, side, channels, 1), side**2, **window)] * 2,
        lambda x, _: ops.max_pool2d(x, kernel=(3, 3), stride=(1, 1), pad=(1, 1, 1, 1)),
        lambda x, earlier: ops.maximum(x, earlier if earlier.shape == x.shape else x),
        lambda x, _: ops.concat(
            *(ops.slice(x, start=(0, 0, 0, i), size=(*x.shape[:3], half)) for i in (half, 0)),
            axis=3,
        ),
        lambda x, _: ops.pad(x, padding=((0, 0), (2, 1), (0, 1), (0, 0)), value=1),
        lambda x, _: ops.slice(
            x, start=(0, 3, 0, 0), size=(x.shape[0], x.shape[1] - 5, *x.shape[2:])
        ),
        lambda x, _: ops.reverse(x, axis=1),
    )


def make_chain(seed):
    rng = np.random.default_rng(seed)
    dtype, channels = cases.pick(rng, "int8", "float32"), cases.pick(rng, 6, 16, 24, 32)
    x = cases.make_array(rng, (cases.pick(rng, 1, 2), channels, 203, 37), dtype)
    layers = [make_layer(rng, dtype, channels) for _ in range(4)]
    stages = [lambda *values, f=f: f(values[-1], values[max(len(values) - 3, 1)]) for f in layers]
    return [x], lambda x: ops.transpose(x, perms=(0, 2, 3, 1)), *stages


@pytest.mark.parametrize("seed", select_quick_cases(range(24), 3))
def test_small_bands_match_reference(seed, monkeypatch):
    monkeypatch.setattr(band_scheduling, "MIN_TENSOR_BYTES", 1 << 10)
    monkeypatch.setattr(band_scheduling, "BAND_BYTES", (8 << 10) * (1 + seed % 5))
    targets = get_runnable_targets()
    check_against_reference(*make_chain(seed), target=targets[seed % len(targets)])


def test_bands_shrink_arena_and_keep_bits(monkeypatch):
    rng = np.random.default_rng(0)
    x, expand, taps, project = (
        cases.make_array(rng, shape, "float32")
        for shape in ((1, 120, 64, 8), (64, 1, 1, 8), (3, 3, 64, 1), (8, 1, 1, 64))
    )
    graph = make_graph(
        [x],
        lambda *values: ops.conv2d(values[-1], expand),
        lambda *values: ops.depthwise_conv2d(values[-1], taps, pad=(1, 1, 1, 1)),
        lambda *values: ops.conv2d(values[-1], project),
    )
    target, options = get_host_target(None), CpuOptions(cache=False)
    plan = plan_graph(graph, lower_graph(graph, target), False)
    assert plan.activation_bytes < 8 * x.nbytes  # the size of one intermediate
    assert graph.groups[0].outputs[0] not in plan.offsets
    banded = bind_runner(compile_for_target(graph, target, options))[0].run([x])
    monkeypatch.setattr(band_scheduling, "MIN_TENSOR_BYTES", 1 << 30)
    assert_same(banded, bind_runner(compile_for_target(graph, target, options))[0].run([x]), 0)


@pytest.mark.parametrize(
    "stage",
    [compose.softmax, compose.log_softmax, lambda x: compose.standardize(x, [1], 1e-5)[0]],
    ids=["softmax", "log_softmax", "standardize"],
)
def test_row_statistics_run_in_bands(stage):
    x = cases.make_array(np.random.default_rng(0), (301, 1000), "float32")
    x[7, ::2] = -1e9  # an attention mask
    calls = plan_calls([x], stage, target=get_host_target(None))
    assert max(len(call.items) for call in calls if call.operands[0].dtype == x.dtype) < len(x)
    check_against_reference([x], stage)


def test_row_statistics_do_not_delay_consumer_by_a_band():
    x = np.zeros((12, 128, 128), np.float32)
    calls = plan_calls([x], compose.softmax, target=get_host_target(None))
    shifts = [call for call in calls if call.operands[0].dtype == np.uint8]
    assert 0 < sum(len(call.items) for call in shifts) * ARENA_ALIGNMENT < x.nbytes // 16
