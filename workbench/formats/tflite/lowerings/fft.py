"""The FFT and complex ops of audio front ends: NumPy custom calls, as core ops are all real."""

from collections.abc import Callable

import numpy as np

from workbench.core import ops
from workbench.core.dtypes import FLOAT32
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import require
from workbench.formats.tflite.lowerings.operands import get_int_list
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext

_COMPLEX_TO_REAL_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "COMPLEX_ABS": np.abs,
    "REAL": np.real,
    "IMAG": np.imag,
}
COMPLEX_OPS = {"RFFT2D", "RESHAPE", "SQUEEZE", "EXPAND_DIMS", *_COMPLEX_TO_REAL_FUNCTIONS}


@lowers("RFFT2D")
def lower_rfft2d(ctx: LoweringContext) -> list[Operand]:
    x, lengths = ctx.input(0), get_int_list(ctx, 1)
    require(
        x.dtype == FLOAT32 and x.ndim >= 2,
        f"the input must be float32 of rank 2 or more, got {x.dtype} of rank {x.ndim}.",
    )
    require(
        len(lengths) == 2 and min(lengths) >= 1,
        f"fft_length must be two sizes of at least 1, got {lengths[:4]}.",
    )
    result = Spec((*x.shape[:-2], lengths[0], lengths[1] // 2 + 1), np.dtype(np.complex64))

    def compute_fft(signal: np.ndarray) -> np.ndarray:
        return np.fft.rfft2(signal.astype(np.float64), lengths).astype(result.dtype)

    return ops.custom_call(x, function=compute_fft, results=[result])


@lowers(*_COMPLEX_TO_REAL_FUNCTIONS)
def lower_complex_to_real(ctx: LoweringContext) -> list[Operand]:
    x = ctx.input(0)
    require(x.dtype.kind == "c", f"the input must be complex, got {x.dtype}.")
    result = Spec(x.shape, np.finfo(x.dtype).dtype)
    return ops.custom_call(x, function=_COMPLEX_TO_REAL_FUNCTIONS[ctx.op.type], results=[result])
