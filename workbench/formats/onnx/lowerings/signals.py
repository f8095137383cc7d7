"""Fourier transforms and random number generation."""

import math

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import INT32, INT64
from workbench.core.graph import Operand
from workbench.core.op_definition import check_size
from workbench.errors import InvalidModelError
from workbench.formats.onnx.format_data import get_op_data
from workbench.formats.onnx.lowerings.operands import (
    get_enum_attribute,
    get_operand,
    get_scalar,
    get_supported_type,
    widen_float,
)
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand


def _compute_spectrum(x: Operand, is_onesided: bool) -> Operand:
    """Transform along axis -2. The last axis holds the real part and any imaginary part."""
    *outer, length, count = x.shape
    if count not in (1, 2):
        raise InvalidModelError(f"the last axis must have size 1 or 2, got {count}.")
    rows = (math.prod(outer), 1, length)
    parts = [compose.reshape(part, rows) for part in compose.split(x, [1] * count, -1)]
    parts += [np.zeros(rows, x.dtype)] * (2 - count)
    spectrum = compose.stack(ops.fft2d(*parts), -1)
    spectrum = compose.reshape(spectrum, (*outer, length, 2))
    return compose.slice_axes(spectrum, {-2: slice(length // 2 + 1)}) if is_onesided else spectrum


@lowers("DFT")
def lower_dft(ctx: LoweringContext) -> LazyOperand:
    x, is_onesided = get_operand(ctx), ctx.get_attribute("onesided", 0)
    get_enum_attribute(ctx, "inverse", 0)
    axis = (
        ctx.get_attribute("axis", 1) if get_op_data(ctx.op).opset < 20 else get_scalar(ctx, 2, -2)
    )
    signal = compose.move_axis(widen_float(x), axis, -2)
    length = get_scalar(ctx, 1, signal.shape[-2])
    if length <= 0:
        raise InvalidModelError(f"dft_length must be positive, got {length}.")
    padding = [(0, 0)] * (x.ndim - 2) + [(0, max(length - signal.shape[-2], 0)), (0, 0)]
    signal = compose.slice_axes(ops.pad(signal, padding=padding), {-2: slice(length)})
    spectrum = _compute_spectrum(signal, is_onesided)
    return compose.cast(compose.move_axis(spectrum, -2, axis), x.dtype)


@lowers("STFT")
def lower_stft(ctx: LoweringContext) -> LazyOperand:
    x, step = get_operand(ctx), get_scalar(ctx, 1)
    signal = widen_float(x) if x.ndim == 3 else compose.reshape(widen_float(x), (*x.shape, 1))
    length = get_scalar(
        ctx, 3, ctx.get_lazy_operand(2).shape[0] if ctx.has_input(2) else x.shape[1]
    )
    if not (step > 0 and 0 < length <= x.shape[1]):
        raise InvalidModelError(
            f"frame_step must be positive and frame_length between 1 and {x.shape[1]}, "
            f"got {step} and {length}."
        )
    starts = np.arange(0, x.shape[1] - length + 1, step, dtype=INT32)
    check_size((len(starts), length), INT32, "the frame index tensor")
    frames = compose.take(signal, starts[:, None] + np.arange(length, dtype=INT32), 1)
    if ctx.has_input(2):
        frames = ops.mul(
            frames, compose.reshape(widen_float(get_operand(ctx, 2)), (1, 1, length, 1))
        )
    return compose.cast(_compute_spectrum(frames, ctx.get_attribute("onesided", 1)), x.dtype)


@lowers("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def lower_random(ctx: LoweringContext) -> LazyOperand:
    """Generate new samples on each run. A reset restarts the same sequence."""
    like = ctx.get_lazy_operand(0) if ctx.has_input(0) else np.zeros((), np.float32)
    shape, element = ctx.get_attribute("shape", like.shape), ctx.get_attribute("dtype", 0)
    seed = int(np.float32(ctx.get_attribute("seed", ctx.op.index)).view(np.uint32))
    count = ctx.read_state(ctx.op, np.zeros((), INT64))
    ctx.write_state(ctx.op, ops.add(count, 1))
    first, second = (ops.random_uniform(count, shape=shape, seed=2 * seed + i) for i in (0, 1))
    if "Uniform" in ctx.op.type:
        low = ctx.get_attribute("low", 0.0)
        samples = ops.add(ops.mul(first, ctx.get_attribute("high", 1.0) - low), low)
    else:  # Box-Muller transform
        radius = ops.sqrt(ops.mul(ops.log(ops.sub(1, first)), -2))
        standard = ops.mul(radius, ops.cos(ops.mul(second, 2 * math.pi)))
        samples = ops.add(
            ops.mul(standard, ctx.get_attribute("scale", 1.0)), ctx.get_attribute("mean", 0.0)
        )
    return compose.cast(samples, get_supported_type(element)[0] if element else like.dtype)
