"""tflite-micro's signal ops for spectra and features, as NumPy custom calls."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from workbench import limits
from workbench.core import ops
from workbench.core.dtypes import FLOAT32, INT16, INT32, UINT32, UINT64
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import require
from workbench.core.signal import features, fft
from workbench.errors import UnpredictableError, UnsupportedError
from workbench.formats.tflite.custom_options import read_int_option
from workbench.formats.tflite.lowerings.registry import CUSTOMS, lowers
from workbench.graph import Op
from workbench.graph.tensor import format_spec
from workbench.lowering.context import LoweringContext

# The option T holds a TensorType of the schema.
_TENSOR_TYPES = {FLOAT32: 0, INT32: 2, INT16: 7}


class _StateKey(NamedTuple):
    op: Op
    role: str

    def __str__(self) -> str:
        return f"{self.op.type}_{self.op.index}/{self.role}"


def get_signal_input(
    ctx: LoweringContext, index: int, *dtypes: np.dtype, rank: int | None = None
) -> Operand:
    """Return a non-empty input that has one of `dtypes`, and `rank` or else any rank above 0."""
    x = ctx.input(index)
    require(
        x.dtype in dtypes and x.size > 0 and (x.ndim > 0 if rank is None else x.ndim == rank),
        f"input {index} must be non-empty {' or '.join(map(str, dtypes))} of rank "
        f"{'1 or more' if rank is None else rank}, got {format_spec(x)}.",
    )
    return x


def get_typed_input(ctx: LoweringContext, *dtypes: np.dtype) -> Operand:
    """Return input 0 of an op whose option T selects the kernel."""
    x = get_signal_input(ctx, 0, *dtypes)
    expected, actual = _TENSOR_TYPES[x.dtype], read_int_option(ctx.op, "T")
    require(actual == expected, f"T must be {expected} for an input of {x.dtype}, got {actual}.")
    return x


def call_stateful(
    ctx: LoweringContext,
    function: Callable[..., list[np.ndarray]],
    x: Operand,
    results: list[Spec],
    **states: Spec,
) -> list[Operand]:
    """Call `function(x, *states)`, which returns `results` and then the new states.

    The states are zero at first and after a reset.
    """
    for shape, dtype in states.values():
        size_bytes = int(np.prod(shape, dtype=object)) * dtype.itemsize
        limits.check("tensor_bytes", size_bytes, "the size in bytes of the op's state")
    keys = [_StateKey(ctx.op, role) for role in states]
    values = [ctx.read_state(key, np.zeros(*states[key.role])) for key in keys]
    returned = ops.custom_call(x, *values, function=function, results=[*results, *states.values()])
    for key, value in zip(keys, returned[len(results) :], strict=True):
        ctx.write_state(key, value)
    return list(returned[: len(results)])


def _call(function: Callable[..., Any], result: Spec, *operands: Operand) -> list[Operand]:
    return ops.custom_call(*operands, function=function, results=[result])


@lowers("SignalWindow", table=CUSTOMS)
def lower_window(ctx: LoweringContext) -> list[Operand]:
    x, weights = get_signal_input(ctx, 0, INT16), get_signal_input(ctx, 1, INT16, rank=1)
    shift = read_int_option(ctx.op, "shift", 0, 31)
    require(
        x.size % weights.size == 0,
        f"the input's size must be a multiple of the {weights.size} weights, got {x.size}.",
    )

    def apply_window(frames: np.ndarray, window: np.ndarray) -> np.ndarray:
        return features.apply_window(frames.reshape(-1, window.size), window, shift).reshape(
            x.shape
        )

    return _call(apply_window, Spec(x.shape, INT16), x, weights)


def _find_peak(frame: np.ndarray) -> int:
    """Return the largest magnitude as tflite-micro finds it: -32768 wraps and restarts the scan."""
    overflows = np.flatnonzero(frame == -32768)
    if not overflows.size:
        return int(np.abs(frame).max())
    peak = -32768
    for value in frame[overflows[-1] + 1 :].tolist():
        peak = value if value > peak else max(peak, -value)
    return peak


def _scale_to_full_range(frame: np.ndarray) -> list[np.ndarray]:
    shift = features.count_headroom_bits(np.array(_find_peak(frame)))
    return [frame << shift, shift.astype(INT32)]


@lowers("SignalFftAutoScale", table=CUSTOMS)
def lower_fft_auto_scale(ctx: LoweringContext) -> list[Operand]:
    x = get_signal_input(ctx, 0, INT16, rank=1)
    results = [Spec(x.shape, INT16), Spec((), INT32)]
    return ops.custom_call(x, function=_scale_to_full_range, results=results)


@lowers("SignalRfft", "SignalIrfft", table=CUSTOMS)
def lower_fft(ctx: LoweringContext) -> list[Operand]:
    x, length = get_typed_input(ctx, *_TENSOR_TYPES), read_int_option(ctx.op, "fft_length")
    if not fft.is_supported_length(length):
        raise UnsupportedError(
            f"fft_length must be even, at least 4, and have no prime factor above 5, got {length}."
        )
    size = x.shape[-1]
    if ctx.op.type == "SignalRfft":
        require(size <= length, f"the last axis must be at most fft_length={length}, got {size}.")
        transform, output_size = partial(fft.compute_rfft, fft_length=length), length + 2
    else:
        require(size == length + 2, f"the last axis must be fft_length={length} + 2, got {size}.")
        transform, output_size = partial(fft.compute_irfft, fft_length=length), length
    return _call(transform, Spec((*x.shape[:-1], output_size), x.dtype), x)


@lowers("SignalEnergy", table=CUSTOMS)
def lower_energy(ctx: LoweringContext) -> list[Operand]:
    x = get_signal_input(ctx, 0, INT16, rank=1)
    start, end = (read_int_option(ctx.op, name, -(2**31)) for name in ("start_index", "end_index"))
    require(x.size % 2 == 0, f"the input must hold complex pairs, got {x.size} values.")

    def compute_band_energy(spectrum: np.ndarray) -> np.ndarray:
        energy = features.compute_energy(spectrum)
        energy[: max(start, 0)] = energy[max(end, 0) :] = 0
        return energy

    return _call(compute_band_energy, Spec((x.size // 2,), UINT32), x)


@lowers("SignalFilterBank", table=CUSTOMS)
def lower_filter_bank(ctx: LoweringContext) -> list[Operand]:
    """Band i adds its bins to channel i - 1 by `weights`, and to channel i by `unweights`."""
    x = get_signal_input(ctx, 0, UINT32, rank=1)
    tables = [get_signal_input(ctx, index, INT16, rank=1) for index in range(1, 6)]
    band_count = min(table.size for table in tables[2:])
    channel_count = read_int_option(ctx.op, "num_channels", 1, band_count - 1)
    limits.check("tensor_bytes", 8 * x.size * channel_count, "the filter bank's size in bytes")
    weights, unweights, *bands = (ctx.constant(index) for index in range(1, 6))
    matrix = np.zeros((x.size, channel_count + 2), np.int64)
    for band in range(channel_count + 1):
        first_bin, first_weight, width = (int(table[band]) for table in bands)
        require(
            min(first_bin, first_weight, width) >= 0
            and first_weight + width <= min(weights.size, unweights.size),
            f"band {band} starts at bin {first_bin} and weight {first_weight} with width {width}, "
            f"which is outside the {weights.size} weights.",
        )
        pairs = np.stack([w[first_weight : first_weight + width] for w in (weights, unweights)], 1)
        bins = matrix[first_bin : first_bin + width, band : band + 2]
        require(  # a band is padded with zero weights, which may lie past the last bin
            not pairs[len(bins) :].any(), f"band {band} reads past the input's {x.size} bins."
        )
        bins += pairs[: len(bins)]
    function = partial(features.apply_filter_bank, weights=matrix[:, 1:-1].copy())
    return _call(function, Spec((channel_count,), UINT64), x)


def _compute_checked_square_root(sums: np.ndarray, shift: np.ndarray) -> np.ndarray:
    if not 0 <= shift < 32:
        raise UnpredictableError(f"scale_bits must be in [0, 31], got {shift}.")
    return features.compute_square_root(sums, shift)


@lowers("SignalFilterBankSquareRoot", table=CUSTOMS)
def lower_square_root(ctx: LoweringContext) -> list[Operand]:
    x, shift = get_signal_input(ctx, 0, UINT64, rank=1), get_signal_input(ctx, 1, INT32, rank=0)
    return _call(_compute_checked_square_root, Spec(x.shape, UINT32), x, shift)


@lowers("SignalFilterBankSpectralSubtraction", table=CUSTOMS)
def lower_spectral_subtraction(ctx: LoweringContext) -> list[Operand]:
    x = get_signal_input(ctx, 0, UINT32, rank=1)
    read_int_option(ctx.op, "num_channels", x.size, x.size)
    options = features.SpectralSubtraction._make(
        read_int_option(ctx.op, name, 0, 31 if name.endswith("_bits") else 2**31 - 1)
        for name in features.SpectralSubtraction._fields
    )

    def subtract_noise(frame: np.ndarray, noise: np.ndarray) -> list[np.ndarray]:
        (output,), (estimate,) = features.subtract_noise(frame[np.newaxis], noise, options)
        return [output, estimate, estimate]

    spec = Spec(x.shape, UINT32)
    return call_stateful(ctx, subtract_noise, x, [spec, spec], noise_estimate=spec)


@lowers("SignalPCAN", table=CUSTOMS)
def lower_pcan(ctx: LoweringContext) -> list[Operand]:
    x, noise = (get_signal_input(ctx, index, UINT32, rank=1) for index in (0, 1))
    table = get_signal_input(ctx, 2, INT16, rank=1)
    require(noise.size == x.size, f"expected {x.size} noise estimates, got {noise.size}.")
    require(
        table.size >= features.GAIN_TABLE_SIZE,
        f"gain_lut must have {features.GAIN_TABLE_SIZE} entries, got {table.size}.",
    )
    function = partial(features.apply_pcan, snr_shift=read_int_option(ctx.op, "snr_shift", 0, 63))
    return _call(function, Spec(x.shape, UINT32), x, noise, table)


@lowers("SignalFilterBankLog", table=CUSTOMS)
def lower_log(ctx: LoweringContext) -> list[Operand]:
    x = get_signal_input(ctx, 0, UINT32, rank=1)
    function = partial(
        features.compute_log,
        correction_bits=read_int_option(ctx.op, "input_correction_bits", 0, 31),
        output_scale=read_int_option(ctx.op, "output_scale"),
    )
    return _call(function, Spec(x.shape, INT16), x)
