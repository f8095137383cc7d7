"""Rules for the ops that move elements: strided copies, and the convolutions of a resize."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from workbench.backends.npu.layers import Filter, TensorOperation
from workbench.backends.npu.lowering.builder import (
    FallbackError,
    LayerBuilder,
    Lowered,
    OutputStage,
    build_copy,
    get_operands,
)
from workbench.backends.npu.lowering.convolution import (
    MAX_WEIGHT,
    build_convolution,
    create_scale_records,
)
from workbench.backends.npu.lowering.pooling import compute_division_scale
from workbench.backends.npu.tensor_view import TensorView
from workbench.core.graph import Node
from workbench.core.resize import compute_resize_samples
from workbench.graph.tensor import format_shape

_MAX_PERIOD = 16  # of the indices of a resize or a gather
_MAX_RUN_COUNT = 24  # along one axis
_MAX_FILL_SIZE = 4096  # in elements; a larger side of a pad repeats a smaller constant


class _Run(NamedTuple):
    """`length` evenly spaced outputs whose inputs are evenly spaced too, with equal `key`."""

    output_start: int
    output_step: int
    length: int
    input_start: int
    input_step: int
    key: int


def _create_views(
    builder: LayerBuilder, node: Node, stage: OutputStage
) -> tuple[TensorView, TensorView]:
    return stage.create_view(*node.output.shape), builder.create_view(get_operands(node)[0])


def lower_as_alias(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Lower a reshape or a bitcast, which leave the bytes as they are."""
    return get_operands(node)[0]


def lower_concat(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    output, axis = stage.create_view(*node.output.shape), node.attributes["axis"]
    operations, start = [], 0
    for part in (part for part in get_operands(node) if part.size):
        count = part.shape[axis]
        operations += build_copy(output.slice(axis, start, count), builder.create_view(part))
        start += count
    return operations


def lower_pad(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Return the copy of the input, then the fills of each side."""
    output, source = _create_views(builder, node, stage)
    fills = []
    for axis, (before, after) in enumerate(node.attributes["padding"]):
        size = source.shape[axis]
        for start, count in ((0, before), (before + size, after)):
            if count:
                side = output.slice(axis, start, count)
                shape = side.shape
                while len(shape) > 1 and math.prod(shape) > _MAX_FILL_SIZE:
                    shape = shape[1:]
                constant = np.full(shape, node.attributes["value"], output.dtype)
                fills += build_copy(side, builder.create_view(constant))
        output = output.slice(axis, before, size)
    return build_copy(output, source) + fills


def lower_slice(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    output, source = _create_views(builder, node, stage)
    steps = node.attributes["step"] or [1] * len(source.shape)
    for axis, (start, step) in enumerate(zip(node.attributes["start"], steps, strict=True)):
        source = source.slice(axis, start, output.shape[axis], step)
    return build_copy(output, source)


def lower_reverse(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    (output, source), axis = _create_views(builder, node, stage), node.attributes["axis"]
    return build_copy(output, source.slice(axis, source.shape[axis] - 1, source.shape[axis], -1))


def lower_transpose(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    output, source = _create_views(builder, node, stage)
    return build_copy(output, source.transpose(node.attributes["perms"]))


def lower_tile(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    output, source = _create_views(builder, node, stage)
    pairs = list(zip(node.attributes["multiples"], source.shape, strict=True))
    if all(1 in pair for pair in pairs):
        return build_copy(output, source)
    output = output.reshape(*(size for pair in pairs for size in pair))
    return build_copy(output, source.reshape(*(n for _, size in pairs for n in (1, size))))


def lower_gather(builder: LayerBuilder, node: Node, stage: OutputStage) -> Lowered:
    """Lower constant indices that form a few runs, as those of a mirror pad do."""
    values, indices = get_operands(node)
    is_regular = (
        isinstance(indices, np.ndarray)
        and (indices == indices[0]).all()
        and 0 <= indices.min() <= indices.max() < values.shape[1]
    )
    if not (isinstance(indices, np.ndarray) and is_regular and (runs := _find_runs(indices[0]))):
        raise FallbackError("the NPU cannot gather elements by index")
    output, source = _create_views(builder, node, stage)
    return [item for run in runs for item in build_copy(*_select_runs(output, source, [run]))]


def lower_resize(
    builder: LayerBuilder, node: Node, stage: OutputStage, is_rounded_mean: bool = False
) -> Lowered:
    """Lower to a copy or a depthwise convolution for each phase of each axis.

    With `is_rounded_mean`, a bilinear sum is divided by that of its weights, as TFLite does.
    """
    (output, source), attributes = _create_views(builder, node, stage), node.attributes
    is_nearest, denominators = attributes["mode"] == "nearest", attributes["scale"][::2]
    sizes = f"{format_shape(source.shape[1:3])} to {format_shape(output.shape[1:3])}"
    error = FallbackError(
        f"it resizes {sizes}, which is no small whole factor", "resize by 2, 4 or 8 at a time"
    )
    axes = []
    for index, denominator in enumerate(denominators):
        lower, upper, fractions = compute_resize_samples(
            source.shape[index + 1],
            denominator,
            attributes["scale"][2 * index + 1],
            attributes["offset"][index],
            attributes["border"][index],
        )
        if is_nearest:
            axes.append(_find_runs(np.where(2 * fractions >= denominator, upper, lower)))
        else:
            axes.append(_find_runs(lower, fractions * (upper - lower)))
    if not all(axes):
        raise error
    operations = []
    for runs in product(*axes):
        if is_nearest:
            operations += build_copy(*_select_runs(output, source, runs))
            continue
        rows, columns = (
            np.trim_zeros(np.array([denominator - run.key, run.key]))
            for run, denominator in zip(runs, denominators, strict=True)
        )
        weights = np.outer(rows, columns)
        factor = math.gcd(*weights.ravel().tolist())
        weights //= factor
        if weights.max() > MAX_WEIGHT or factor >= 1 << 31:
            raise error
        scale = compute_division_scale(int(weights.sum())) if is_rounded_mean else (factor, 0)
        phase_stage = stage._replace(multiplier=scale[0], shift=scale[1])
        operations.append(_build_interpolation(phase_stage, output, source, runs, weights))
    return operations


def _build_interpolation(
    stage: OutputStage,
    output: TensorView,
    source: TensorView,
    runs: Sequence[_Run],
    weights: np.ndarray,
) -> TensorOperation:
    strides = []
    for axis, run in enumerate(runs, 1):
        output = output.slice(axis, run.output_start, run.length, run.output_step)
        if weights.shape[axis - 1] == 1:
            source = source.slice(axis, run.input_start, run.length, run.input_step)
            strides.append(1)
        else:
            source = source.slice(axis, run.input_start, source.shape[axis] - run.input_start)
            strides.append(max(run.input_step, 1))
    depth = source.shape[3]
    taps = np.broadcast_to(weights.astype(np.int16)[:, :, None], (depth, *weights.shape, 1))
    constants = Filter(taps, create_scale_records(stage, depth))
    return build_convolution(stage, output, source, constants, strides)


def _select_runs(
    output: TensorView, source: TensorView, runs: Sequence[_Run]
) -> tuple[TensorView, TensorView]:
    """Return the elements of `runs`, the first of which is along axis 1."""
    for axis, run in enumerate(runs, 1):
        output = output.slice(axis, run.output_start, run.length, run.output_step)
        source = source.slice(axis, run.input_start, run.length, run.input_step)
    return output, source


def _find_runs(indices: np.ndarray, keys: np.ndarray | None = None) -> list[_Run]:
    """Return the fewest runs that cover the input `indices` of each output; none if too many."""
    indices, keys = indices.astype(np.int64), np.zeros_like(indices) if keys is None else keys
    best: list[_Run] = []
    for period in range(1, min(_MAX_PERIOD, len(indices)) + 1):
        runs: list[_Run] = []
        for run in _iterate_runs(indices, keys, period):
            runs.append(run)
            if len(runs) >= (len(best) or _MAX_RUN_COUNT + 1):
                break
        else:
            best = runs
    return best


def _iterate_runs(indices: np.ndarray, keys: np.ndarray, period: int) -> Iterator[_Run]:
    for start in range(period):
        while start < len(indices):
            steps, key = np.diff(indices[start::period]), int(keys[start])
            step = int(steps[0]) if steps.size else 1
            # A window of two taps has to advance.
            continues = (steps == step) & (keys[start::period][1:] == key) & (step > 0 or not key)
            count = 1 + int(np.pad(continues, (0, 1)).argmin())
            yield _Run(start, period, count, int(indices[start]), step if count > 1 else 1, key)
            start += count * period
