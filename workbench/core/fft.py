"""Two-dimensional Fourier transform ops."""

import numpy as np

from workbench.core.dtypes import FLOAT32, FLOAT64
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import core_op
from workbench.core.shape_checks import check_at_least, check_dtype, check_rank, check_same_dtype
from workbench.errors import InvalidModelError


def _check_signal(input: Operand) -> None:
    check_rank(input, 3)
    check_dtype(input.dtype, (FLOAT32, FLOAT64))
    check_at_least(1, input=input.shape[1:])


def _infer_fft_spec(real: Operand, imaginary: Operand, *, inverse: bool) -> list[Spec]:
    _check_signal(real)
    check_same_dtype(real, imaginary)
    if real.shape != imaginary.shape:
        raise InvalidModelError(
            f"real and imaginary differ in shape: {real.shape} and {imaginary.shape}."
        )
    return [Spec(real.shape, real.dtype)] * 2


def _infer_rfft_spec(input: Operand) -> list[Spec]:
    _check_signal(input)
    return [Spec((*input.shape[:2], input.shape[2] // 2 + 1), input.dtype)] * 2


@core_op(_infer_fft_spec)
def fft2d(real: np.ndarray, imaginary: np.ndarray, *, inverse: bool = False) -> list[np.ndarray]:
    """Return the real and imaginary parts of the FFT of [N,H,W]. Neither direction is scaled."""
    signal = real.astype(np.complex128)
    signal.imag = imaginary
    spectrum = np.fft.ifft2(signal, norm="forward") if inverse else np.fft.fft2(signal)
    return [spectrum.real.astype(real.dtype), spectrum.imag.astype(real.dtype)]


@core_op(_infer_rfft_spec)
def rfft2d(input: np.ndarray) -> list[np.ndarray]:
    """Return the real and imaginary parts, each [N,H,W/2+1], of the FFT of a real [N,H,W]."""
    spectrum = np.fft.rfft2(input.astype(FLOAT64))
    return [spectrum.real.astype(input.dtype), spectrum.imag.astype(input.dtype)]
