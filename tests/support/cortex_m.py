"""Runs single Cortex-M kernels on the emulators, and makes layers for them."""

import shutil
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
import pytest

from workbench.backends.cortex_m.emulation.device import EmulatedDevice
from workbench.backends.cortex_m.emulation.qemu import PROGRAM
from workbench.backends.cortex_m.kernel import ALIGNMENT, Constant, Kernel, Pointer
from workbench.backends.cortex_m.layers import (
    Convolution,
    DepthwiseConvolution,
    ImageShape,
    LayerInput,
    Requantization,
    Stripe,
    Window,
)
from workbench.backends.cortex_m.library import Library
from workbench.backends.cortex_m.lowering import GraphLowering
from workbench.backends.cortex_m.plan import Plan, Step
from workbench.core import ops, window
from workbench.core.dtypes import INT8
from workbench.core.fixed_point import quantize_multiplier
from workbench.core.graph import Value
from workbench.errors import UnsupportedError
from workbench.lowering.lowerer import lower
from workbench.targets.target import CPUS
from workbench.utils.int_math import round_up

CORES = ("cortex-m4", "cortex-m55")
_GAP_BYTES = 64


class KernelRun(NamedTuple):
    kernel: Kernel
    images: list[np.ndarray]  # one for each input
    row_count: int | None = None  # of a stripe
    is_in_place: bool = False


def require_emulator(cpu):
    if CPUS[cpu].kernels == "mve" and not shutil.which(PROGRAM):
        pytest.skip(f"{PROGRAM} is not installed")


def list_layers(model, rounding="double"):
    """Return the layers of each op of `model` that has any."""
    graph = lower(model.network, rounding=rounding)
    lowering, layers = GraphLowering(graph), []
    for group in graph.groups:
        with suppress(UnsupportedError):
            layers += lowering.lower_group(group)
    return layers


def make_weighted_layer(
    rng,
    input_shape,
    channel_count,
    size=(1, 1),
    stride=(1, 1),
    dilation=(1, 1),
    pad=(0, 0, 0, 0),
    group_count=1,
    rounding="double",
):
    """Return a convolution with random constants, whose outputs seldom saturate."""
    input_shape = ImageShape(*input_shape)
    sizes = window.compute_output_sizes(
        (1, *input_shape), *map(tuple, (size, stride, dilation, pad))
    )
    output_shape = ImageShape(*sizes, channel_count)
    depth = input_shape.channels // group_count
    weights = rng.integers(-127, 128, (channel_count, *size, depth), np.int8)
    deviation = 74 * 100 * weights[0].size ** 0.5
    multiplier, shift = quantize_multiplier(rng.uniform(20, 80, channel_count) / deviation)
    input_zero_point, zero_point = (int(rng.choice([-128, rng.integers(-128, 128)])) for _ in "io")
    rows, columns = map(Window, size, stride, dilation, pad[::2], strict=True)
    return (DepthwiseConvolution if depth == 1 < group_count else Convolution)(
        group=None,
        inputs=(LayerInput(Value((1, *input_shape), INT8, []), input_shape, rows),),
        output=Value((1, *output_shape), INT8, []),
        output_shape=output_shape,
        columns=columns,
        weights=weights,
        bias=rng.normal(0, deviation, channel_count).astype(np.int32),
        input_zero_point=input_zero_point,
        requantization=Requantization(multiplier, shift, rounding, zero_point),
    )


def compute_weighted_layer(layer, image):
    """Return the reference's result for one image."""
    height, width, _ = layer.output_shape
    rows = layer.rows.compute_input_range(0, height, layer.input_shape.height)
    columns = layer.columns.compute_input_range(0, width, layer.input_shape.width)
    sums = ops.conv2d(
        image.reshape(1, *layer.input_shape),
        layer.weights,
        layer.bias,
        pad=(layer.rows.pad_before, rows.after, layer.columns.pad_before, columns.after),
        stride=(layer.rows.stride, layer.columns.stride),
        dilation=(layer.rows.dilation, layer.columns.dilation),
        input_zp=layer.input_zero_point,
        groups=layer.group_count,
    )
    return layer.requantization.apply(sums[0, :height, :width]).astype(np.int8)


def run_kernel(kernel, cpu, images, row_count=None, measures=False):
    """Run `kernel` on one image of each input, in stripes of `row_count` rows.

    Returns:
        The output, the `Cost` if `measures`, and the `Library`.
    """
    (output,), costs, library = run_kernels([KernelRun(kernel, images, row_count)], cpu, measures)
    return output, costs[0] if measures else None, library


def run_kernels(runs, cpu, measures=False):
    """Execute `runs` on one emulator.

    Each stripe gets only its own rows, between random bytes that must not change.

    Returns:
        Each run's output, each one's `Cost` if `measures`, and the `Library`.
    """
    require_emulator(cpu)
    end, steps, contents, writable = 0, [], [], []

    def allocate(byte_count, misalignment=0):
        nonlocal end
        start = round_up(end + _GAP_BYTES, ALIGNMENT) + misalignment % ALIGNMENT
        end = start + byte_count
        return slice(start, end)

    for kernel, images, row_count, is_in_place in runs:
        layer, height = kernel.layer, kernel.layer.output_shape.height
        row_count = min(row_count or height, height)
        scratch = allocate(kernel.get_scratch_bytes(row_count))
        calls, outputs = [], []
        for start in range(0, height, row_count):
            stripe = Stripe(start, min(start + row_count, height))
            row_bytes = layer.output_row_bytes
            regions = {"scratch": scratch}
            for index, (item, image) in enumerate(zip(layer.inputs, images, strict=True)):
                first, stop = (row * item.row_bytes for row in item.compute_rows(stripe)[:2])
                regions[index] = allocate(stop - first, first)
                contents.append((regions[index], image.ravel().view(np.uint8)[first:stop]))
            output = allocate(stripe.row_count * row_bytes, start * row_bytes)
            if is_in_place and kernel.in_place_inputs:
                shift = regions[kernel.in_place_inputs[-1]].start - output.start
                output = slice(output.start + shift, output.stop + shift)
            regions["output"] = output
            calls += [_resolve_call(call, regions) for call in kernel.create_calls(stripe)]
            outputs.append(output)
        steps.append(Step(None, calls))
        writable.append([scratch, *outputs])
    library = Library(Plan(steps, end + _GAP_BYTES, [], [], [], {}, 0), CPUS[cpu])
    device = EmulatedDevice(library)
    device.emulator.timeout_seconds = 60
    initial = np.random.default_rng(0).integers(0, 256, device.arena.size, np.uint8)
    for region, data in contents:
        initial[region] = data
    device.arena[:] = initial
    costs = device.measure_steps() if measures else device.invoke()
    for region in chain.from_iterable(writable):
        initial[region] = device.arena[region]
    (changed,) = np.nonzero(device.arena != initial)
    assert not changed.size, f"wrote at {changed[:8]}; scratch and outputs are {writable[0][:5]}"
    results = [
        np.concatenate([device.arena[region] for region in regions[1:]])
        .view(run.kernel.layer.output.dtype)
        .reshape(run.kernel.layer.output_shape)
        for run, regions in zip(runs, writable, strict=True)
    ]
    return results, costs, library


def _resolve_call(call, regions):
    def resolve(argument):
        if not isinstance(argument, Pointer) or isinstance(argument.base, Constant):
            return argument
        return Pointer("arena", regions[argument.base].start + argument.offset)

    return call._replace(arguments=tuple(map(resolve, call.arguments)))


def check_weighted_kernel(kernel, cpu, row_count=None, image=None, measures=False):
    """Assert that `kernel` is exact on `image`, or a random one. Return its cost and library."""
    if image is None:
        image = np.random.default_rng(1).integers(-128, 128, kernel.layer.input_shape, np.int8)
    output, cost, library = run_kernel(kernel, cpu, [image], row_count, measures)
    np.testing.assert_array_equal(output, compute_weighted_layer(kernel.layer, image))
    return cost, library
