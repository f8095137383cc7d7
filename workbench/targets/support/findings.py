"""What a kernel check reports, the registry of checks, and helpers that several families share."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from workbench.graph import Op, Tensor

type ProblemKind = Literal["refused", "aborts", "wrong values", "unknown"]

# Sets of values of `Cpu.kernels`.
REFERENCE = frozenset({"reference"})
CMSIS_NN = frozenset({"scalar", "dsp", "mve"})
HELIUM = frozenset({"mve"})
ALL_KERNELS = REFERENCE | CMSIS_NN

FOR_SOME_INPUTS = "for some inputs"
IN_DEBUG_BUILDS = "unless it is built with NDEBUG"

REPLACE_OP = "Export the model with another op in its place."
REQUANTIZE = "Quantize the float model again, as quantize() does."
UPDATE_RUNTIME = "Build the firmware from later sources."


class Finding(NamedTuple):
    """A `Problem` without its op. `kernels` holds the builds of tflite-micro that it applies to."""

    kind: ProblemKind
    cause: str
    remedy: str = REPLACE_OP
    kernels: frozenset[str] = ALL_KERNELS
    condition: str = ""


refuse = partial(Finding, "refused")
abort = partial(Finding, "aborts")
miscompute = partial(Finding, "wrong values")

type Check = Callable[[Op], Iterable[Finding]]
CHECKS: dict[str, list[Check]] = {}


def checks(op_types: str) -> Callable[[Check], Check]:
    """Register a check for the space-separated `op_types`.

    It sees only ops that satisfy their `KernelSpec`.
    """

    def register(check: Check) -> Check:
        for op_type in op_types.split():
            CHECKS.setdefault(op_type, []).append(check)
        return check

    return register


def get_input(op: Op, position: int) -> Tensor:
    tensor = op.inputs[position]
    assert tensor is not None
    return tensor


def get_optional_input(op: Op, position: int) -> Tensor | None:
    return op.inputs[position] if position < len(op.inputs) else None


def get_constant_values(tensor: Tensor) -> list[int]:
    """Return the flattened values of an operand of sizes or axes; [] if it is not constant."""
    return [] if tensor.data is None else tensor.data.reshape(-1).tolist()


def get_activation(op: Op) -> str:
    return str(op.attributes.get("fused_activation_function", "NONE"))


def is_narrow_integer(tensor: Tensor) -> bool:
    """Return whether `tensor` has a type that the quantized kernels take."""
    return tensor.type_name in ("int8", "int16")


def get_scale(tensor: Tensor) -> float:
    """Return the first scale, or NaN, with which no comparison holds, if there is none above 0."""
    return (tensor.quantization.scale if tensor.quantization else 0) or np.nan


def get_zero_point(tensor: Tensor) -> int:
    return tensor.quantization.zero_point if tensor.quantization else 0


def compute_max_magnitude(tensor: Tensor) -> int:
    """Return the maximum of `abs(value - zero_point)` over the values that `tensor` can hold."""
    if tensor.dtype.kind not in "iu":
        return 0
    low, high = np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max
    if tensor.is_constant and tensor.data is not None and tensor.size:
        low, high = int(tensor.data.min()), int(tensor.data.max())
    return max(abs(low - get_zero_point(tensor)), abs(high - get_zero_point(tensor)))


def check_rescale(
    max_magnitude: float | np.ndarray, factor: float | np.ndarray
) -> Iterator[Finding]:
    """Check MultiplyByQuantizedMultiplier, which shifts left in 32 bits if `factor` >= 1."""
    left_shift = np.frexp(factor)[1]
    if np.any((left_shift > 0) & (max_magnitude * 2.0**left_shift >= 2**31)):
        cause = "its output scale is so small that requantization overflows 32 bits"
        yield miscompute(cause, REQUANTIZE, condition=FOR_SOME_INPUTS)


def check_zero_points(
    tensors: Iterable[Tensor], kernels: frozenset[str] = ALL_KERNELS, kind: ProblemKind = "refused"
) -> Iterator[Finding]:
    if any(tensor.type_name == "int16" and get_zero_point(tensor) for tensor in tensors):
        yield Finding(kind, "an int16 tensor has a zero point other than 0", REQUANTIZE, kernels)
