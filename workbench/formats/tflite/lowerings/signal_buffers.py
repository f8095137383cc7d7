"""tflite-micro's signal ops that buffer samples between runs.

Where a framer or a stacker has too few samples, its second output is false and tflite-micro leaves
the first unwritten. Here it is zero.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from workbench.core.dtypes import BOOL, FLOAT32, INT16, INT32
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import require
from workbench.core.signal.features import saturate_int16
from workbench.formats.tflite.custom_options import read_int_option
from workbench.formats.tflite.lowerings.registry import CUSTOMS, lowers
from workbench.formats.tflite.lowerings.signal import (
    call_stateful,
    get_signal_input,
    get_typed_input,
)
from workbench.lowering.context import LoweringContext

_FLAG, _COUNT = Spec((), BOOL), Spec((), INT32)


def _delay(samples: np.ndarray, history: np.ndarray) -> list[np.ndarray]:
    return np.split(np.concatenate([history, samples], -1), [samples.shape[-1]], -1)


@lowers("SignalDelay", table=CUSTOMS)
def lower_delay(ctx: LoweringContext) -> list[Operand]:
    x = get_signal_input(ctx, 0, INT16)
    history = Spec((*x.shape[:-1], read_int_option(ctx.op, "delay_length")), INT16)
    return call_stateful(ctx, _delay, x, [Spec(x.shape, INT16)], history=history)


@lowers("SignalFramer", table=CUSTOMS)
def lower_framer(ctx: LoweringContext) -> list[Operand]:
    x = get_signal_input(ctx, 0, INT16)
    size, step = (read_int_option(ctx.op, name, 1) for name in ("frame_size", "frame_step"))
    is_prefilled = read_int_option(ctx.op, "prefill", 0, 1)
    require(
        x.shape[-1] % step == 0,
        f"the last axis must be a multiple of frame_step={step}, got {x.shape[-1]}.",
    )
    require(
        step <= size or not is_prefilled,
        f"with prefill, frame_step must be at most frame_size={size}, got {step}.",
    )
    frame_count = x.shape[-1] // step
    invalid_count = 0 if is_prefilled else (size - 1) // step
    history_length = size - step if is_prefilled else invalid_count * step

    def split_frames(
        samples: np.ndarray, history: np.ndarray, count: np.ndarray
    ) -> list[np.ndarray]:
        stream = np.concatenate([history, samples], -1)
        frames = sliding_window_view(stream, size, -1)[..., ::step, :].copy()
        frames[..., : invalid_count - count, :] = 0
        next_count = np.array(min(int(count) + frame_count, invalid_count), INT32)
        return [frames, count == invalid_count, stream[..., samples.shape[-1] :], next_count]

    results = [Spec((*x.shape[:-1], frame_count, size), INT16), _FLAG]
    history = Spec((*x.shape[:-1], history_length), INT16)
    return call_stateful(ctx, split_frames, x, results, history=history, skipped_frames=_COUNT)


@lowers("SignalStacker", table=CUSTOMS)
def lower_stacker(ctx: LoweringContext) -> list[Operand]:
    x = get_signal_input(ctx, 0, INT16, rank=1)
    read_int_option(ctx.op, "num_channels", x.size, x.size)
    left, right = (read_int_option(ctx.op, f"stacker_{side}_context") for side in ("left", "right"))
    step = read_int_option(ctx.op, "stacker_step", 1, left + right + 1)

    def stack_frames(
        frame: np.ndarray, stack: np.ndarray, countdown: np.ndarray
    ) -> list[np.ndarray]:
        """`countdown` is the number of frames until the next output, or 0 before the first."""
        if not countdown:  # the first frame is also its own left context
            stack[:] = frame
        stack = np.vstack([stack[1:], frame])
        remaining = int(countdown) - 1 if countdown else right
        is_valid = np.array(remaining == 0)
        return [stack.ravel() * is_valid, is_valid, stack, np.array(remaining or step, INT32)]

    stack = Spec((left + right + 1, x.size), INT16)
    results = [Spec((stack.shape[0] * x.size,), INT16), _FLAG]
    return call_stateful(ctx, stack_frames, x, results, frames=stack, countdown=_COUNT)


@lowers("SignalOverlapAdd", table=CUSTOMS)
def lower_overlap_add(ctx: LoweringContext) -> list[Operand]:
    x = get_typed_input(ctx, INT16, FLOAT32)
    require(x.ndim >= 2, f"the input must have rank 2 or more, got {x.ndim}.")
    *batch_shape, frame_count, size = x.shape
    step = read_int_option(ctx.op, "frame_step", 1, size)

    def add_frames(frames: np.ndarray, sums: np.ndarray) -> list[np.ndarray]:
        outputs = []
        for frame in np.moveaxis(frames, -2, 0):
            sums = (
                sums + frame if x.dtype == FLOAT32 else saturate_int16(sums.astype(INT32) + frame)
            )
            outputs.append(sums[..., :step])
            sums = np.concatenate([sums[..., step:], np.zeros_like(outputs[-1])], -1)
        return [np.concatenate(outputs, -1), sums]

    result = Spec((*batch_shape, frame_count * step), x.dtype)
    return call_stateful(ctx, add_frames, x, [result], sums=Spec((*batch_shape, size), x.dtype))
