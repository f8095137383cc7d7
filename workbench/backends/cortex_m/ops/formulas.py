"""What an elementwise layer computes from one element of each operand."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from workbench.backends.byte_functions import (
    compute_slopes,
    enumerate_byte_values,
    evaluate_nodes,
    fit_affine,
)
from workbench.backends.cortex_m.ops.builder import I32, VECTOR_BYTES, OpBuilder
from workbench.backends.cortex_m.ops.expression import Expression
from workbench.backends.llvm.builder import LLVMType, Register
from workbench.core import ops
from workbench.core.dtypes import FLOAT32, INT8, INT32, UINT8, get_dtype_range
from workbench.core.graph import Node
from workbench.errors import UnpredictableError, UnsupportedError

type Emitter = Callable[[Sequence[Register]], Register]

_INFINITY_BITS = 0x7F800000
_MAX_STEPS = 255  # from the zero point; a larger magnitude saturates


@dataclass(frozen=True, kw_only=True)
class Formula(ABC):
    """Formulas that differ only in their `data` are equal, so their layers share a function.

    Attributes:
        input_dtypes: As which the operands are loaded.
        data: The constants that the code loads.
    """

    input_dtypes: tuple[np.dtype, ...]
    output_dtype: np.dtype
    data: bytes = field(compare=False, repr=False)

    scalar_unroll: ClassVar[int] = 4
    vector_unroll: ClassVar[int] = 2

    @property
    def vector_type(self) -> LLVMType:
        return LLVMType("i32", 4)

    @abstractmethod
    def estimate_instructions(self) -> float:
        """Return an estimate for one scalar or vector, without its loads and its store."""

    @abstractmethod
    def prepare(self, code: OpBuilder, data: Register | None) -> Emitter:
        """Emit what precedes the loops. Only the bytes that are stored of a result are defined."""


class Lookup(Formula):
    """Any function of one byte. `data` is a table, which the unsigned byte indexes."""

    scalar_unroll, vector_unroll = 16, 4

    @property
    def vector_type(self) -> LLVMType:
        return LLVMType("i8", VECTOR_BYTES) if self.output_dtype == UINT8 else LLVMType("i32", 4)

    def estimate_instructions(self) -> float:
        return 1

    def prepare(self, code: OpBuilder, data: Register | None) -> Emitter:
        assert data
        return lambda operands: code.look_up(data, self.output_dtype, operands[0])


def create_lookup(expression: Expression) -> Lookup:
    """Return the table of an `expression` whose only input has 8 bits."""
    inputs, output = list(expression.inputs), expression.output
    indices = np.arange(256).astype(inputs[0].dtype)
    try:
        with np.errstate(all="ignore"):
            table = evaluate_nodes(expression.nodes, inputs, output, [indices])
    except UnpredictableError as error:
        raise UnsupportedError(f"for some input, {str(error).rstrip('.')}") from error
    unsigned_dtype = np.dtype(f"u{output.dtype.itemsize}")
    return Lookup(input_dtypes=(UINT8,), output_dtype=unsigned_dtype, data=table.tobytes())


@dataclass(frozen=True, kw_only=True)
class Affine(Formula):
    """`clip((a × first_factor + b × second_factor + addend) >> shift, low, high)`.

    `data` holds a vector of the first factor, then the second one and the addend.
    """

    shift: int
    low: int
    high: int

    scalar_unroll, vector_unroll = 16, 8

    def estimate_instructions(self) -> float:
        return 3.5

    def prepare(self, code: OpBuilder, data: Register | None) -> Emitter:
        assert data
        lanes = code.word_type.lanes
        # With a vector as its factor, LLVM adds the scalar addend in the first multiplication.
        first_factor = code.load(code.word_type, data, alignment=4)
        second_factor, addend = (
            code.broadcast(code.load(I32, data + offset, alignment=4), lanes) for offset in (16, 20)
        )
        dtype_low, dtype_high = get_dtype_range(self.output_dtype)

        def emit(operands: Sequence[Register]) -> Register:
            total = operands[1] * second_factor + (operands[0] * first_factor + addend)
            if lanes and (self.low, self.high) != (dtype_low, dtype_high):
                return code.clip(total >> self.shift, self.low, self.high)
            result = _shift_and_saturate(code, total, self.shift, self.output_dtype)
            if self.low > dtype_low:
                result = code.call_intrinsic("smax", result, self.low)
            return (
                code.call_intrinsic("smin", result, self.high) if self.high < dtype_high else result
            )

        return emit


def _shift_and_saturate(code: OpBuilder, x: Register, shift: int, dtype: np.dtype) -> Register:
    """Saturate `x >> shift` to 8 bits. Only the lowest byte of a vector's lanes is defined."""
    if not code.has_vectors:
        name = "llvm.arm.usat" if dtype == UINT8 else "llvm.arm.ssat"
        return code.call(name, I32, x >> shift, code.to_int32(8))
    for amount, is_unsigned in ((min(shift, 16), False), (max(shift - 16, 0), dtype == UINT8)):
        narrow = code.bitcast(x, f"i{x.type.bits // 2}")
        name, options = ("vshrn", (amount, 1, 0)) if amount else ("vqmovn", ())
        name = f"llvm.arm.mve.{name}.{narrow.type.suffix}.{x.type.suffix}"
        x = code.call(
            name, narrow.type, narrow, x, *map(code.to_int32, (*options, is_unsigned, 0, 0))
        )
    return code.bitcast(x, "i32")


def find_affine(expression: Expression) -> Affine | None:
    """Return an affine formula that equals `expression` for every pair of its two 8-bit inputs."""
    nodes, inputs, output = expression.nodes, list(expression.inputs), expression.output
    if len(inputs) != 2 or any(x.dtype not in (INT8, UINT8) for x in (*inputs, output)):
        return None
    if (slopes := compute_slopes(nodes, inputs, output)) is None:
        return None
    grids = enumerate_byte_values(inputs)
    results = evaluate_nodes(nodes, inputs, output, grids)
    if (fit := fit_affine(slopes, grids, results)) is None:
        return None
    totals = grids[0] * fit.factors[0] + grids[1] * fit.factors[1] + fit.addend
    dtype_low, dtype_high = get_dtype_range(output.dtype)
    unclamped = totals.astype(INT32) >> fit.shift
    low, high = int(results.min()), int(results.max())
    return Affine(
        input_dtypes=tuple(x.dtype for x in inputs),
        output_dtype=output.dtype,
        data=np.array([*fit.factors[:1] * 4, fit.factors[1], fit.addend]).astype(INT32).tobytes(),
        shift=fit.shift,
        low=low if unclamped.min() < low else int(dtype_low),
        high=high if unclamped.max() > high else int(dtype_high),
    )


@dataclass(frozen=True, kw_only=True)
class Evaluation(Formula):
    """Computes the nodes of `expression` one by one."""

    expression: Expression

    def estimate_instructions(self) -> float:
        return self.expression.estimate_instructions()

    def prepare(self, code: OpBuilder, data: Register | None) -> Emitter:
        inputs = self.expression.inputs
        return lambda operands: self.expression.emit(
            code, dict(zip(inputs, operands, strict=True)), data
        )


@dataclass(frozen=True, kw_only=True)
class Quantization(Formula):
    """Quantizes a float32 to 8 bits, by integer arithmetic on its bits.

    A product estimates `|input| / scale`, rounded down. The result's magnitude is that or one more,
    and `data` holds for each estimate the greatest float that gives no more.

    Attributes:
        multiplier: The 30-bit mantissa of `1 / scale`.
        max_exponent: The biased exponent of an input whose product needs no shift.
    """

    multiplier: int
    max_exponent: int
    zero_point: int

    def estimate_instructions(self) -> float:
        return 19

    def prepare(self, code: OpBuilder, data: Register | None) -> Emitter:
        assert data

        def emit(operands: Sequence[Register]) -> Register:
            (bits,) = operands
            magnitude = bits & 0x7FFFFFFF
            magnitude = code.select(code.compare("sgt", magnitude, _INFINITY_BITS), 0, magnitude)
            steps = self._estimate_steps(code, bits << 8 | 1 << 31, magnitude >> 23)
            is_above = code.compare("sgt", magnitude, code.look_up(data, INT32, steps))
            steps = code.select(is_above, steps + 1, steps)
            if code.has_vectors:
                steps = code.select(code.compare("slt", bits, 0), 0 - steps, steps)
            else:
                steps = (steps ^ bits >> 31) - (bits >> 31)
            return _shift_and_saturate(code, steps + self.zero_point, 0, self.output_dtype)

        return emit

    def _estimate_steps(self, code: OpBuilder, mantissa: Register, exponent: Register) -> Register:
        if not code.has_vectors:
            wide = code.resize(mantissa, "i64", signed=False) * self.multiplier
            shift = code.clip(self.max_exponent - exponent, 0, 31)
            return code.clip(code.resize(wide >> 32, "i32") >> shift, 0, _MAX_STEPS)
        type, true, false = mantissa.type, code.to_int32(1), code.to_int32(0)
        multiplier = code.to_register(type, self.multiplier)
        product = code.call("llvm.arm.mve.vmulh.v4i32", type, mantissa, multiplier, true)
        # The shift is to the left and saturates. It reads only a signed byte of each count.
        shift = exponent - self.max_exponent
        limit, bound = ("smax", -128) if self.max_exponent >= 128 else ("smin", 127)
        shift = code.call_intrinsic(limit, shift, bound)
        name = "llvm.arm.mve.vshl.vector.v4i32.v4i32"
        steps = code.call(name, type, product, shift, true, false, true)
        return code.call_intrinsic("umin", steps, _MAX_STEPS)


def create_quantization(node: Node) -> Quantization:
    """Return the formula of a `quantize` node, or raise UnsupportedError."""
    attributes, source = node.attributes, node.inputs[0]
    assert source is not None
    if source.dtype != FLOAT32 or node.output.dtype not in (INT8, UINT8):
        raise UnsupportedError(
            f"it quantizes {source.dtype} to {node.output.dtype}, and the cortex-m backend "
            "quantizes only float32 to int8 or uint8"
        )
    if np.size(attributes["scale"]) > 1 or np.size(attributes["zero_point"]) > 1:
        raise UnsupportedError("it has a scale for each channel; give its output just one")
    scale = np.asarray(attributes["scale"], FLOAT32).item()
    if not 2.0**-100 <= scale <= 2.0**100:
        raise UnsupportedError(f"its scale is {scale}, not within 2**-100 to 2**100")
    fraction, exponent = math.frexp(1 / scale)
    return Quantization(
        input_dtypes=(INT32,),
        output_dtype=node.output.dtype,
        data=_find_thresholds(scale, attributes["rounding"]).tobytes(),
        multiplier=round(fraction * 2**30),
        max_exponent=156 - exponent,
        zero_point=np.asarray(attributes["zero_point"]).item(),
    )


def _find_thresholds(scale: float, rounding: str) -> np.ndarray:
    """Return the bits of the greatest float32 that quantizes to each number of steps."""
    steps = np.arange(_MAX_STEPS + 1)
    thresholds = np.zeros(len(steps), INT32)
    for bit in reversed(range(31)):
        candidates = thresholds | 1 << bit
        inputs = np.minimum(candidates, _INFINITY_BITS).view(FLOAT32)
        results = ops.quantize(inputs, scale=scale, dtype=INT32, rounding=rounding)
        thresholds = np.where(results <= steps, candidates, thresholds)
    return thresholds
