"""Shared by the recurrent ops: stacked weight matrices, and unrolling over time steps."""

from collections.abc import Callable, Sequence

import numpy as np

from workbench import limits
from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, INT32, INT64
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.core.shape_checks import check_rank
from workbench.errors import InvalidModelError
from workbench.formats.tflite.lowerings.hybrid import apply_hybrid_op, get_weights_as_float
from workbench.formats.tflite.lowerings.operands import (
    clamp_activation,
    get_dequantized_input,
    get_quantization,
    is_quantized,
)
from workbench.lowering.context import LoweringContext


def concatenate_parts(parts: Sequence[Operand], axis: int) -> Operand:
    return parts[0] if len(parts) == 1 else ops.concat(*parts, axis=axis)


def apply_activation(x: Operand, activation: str) -> Operand:
    return ops.tanh(x) if activation == "TANH" else clamp_activation(x, activation)


class StackedWeights:
    """The weight matrices [outputs, inputs] at the op's `input_indices`, concatenated on axis 0."""

    def __init__(self, ctx: LoweringContext, input_indices: Sequence[int]) -> None:
        tensors = [ctx.get_tensor(index) for index in input_indices]
        for index in input_indices:
            check_rank(ctx.input(index), 2, "the weights")
        self._asymmetric = ctx.get_attribute("asymmetric_quantize_inputs", False)
        self._is_hybrid = is_quantized(tensors[0]) and not is_quantized(ctx.get_tensor(0))
        is_integer = ctx.exact and is_quantized(ctx.get_tensor(0))
        read_weights = (
            get_weights_as_float
            if self._is_hybrid
            else LoweringContext.input
            if is_integer
            else get_dequantized_input
        )
        self._weights = concatenate_parts([read_weights(ctx, index) for index in input_indices], 0)
        self.scales = np.ones(0, FLOAT32)  # one for each output
        if is_quantized(tensors[0]):
            scales = [np.broadcast_to(get_quantization(t).scales, t.shape[:1]) for t in tensors]
            self.scales = np.concatenate(scales)

    def multiply(self, rows: Operand, bias: Operand | None = None, input_zp: int = 0) -> Operand:
        """Return [rows, outputs]: floats for float `rows`, accumulators for quantized `rows`."""
        if rows.shape[1:] != self._weights.shape[1:]:
            raise InvalidModelError(
                f"weights of shape {self._weights.shape} do not fit an input of shape {rows.shape}."
            )
        if not self._is_hybrid:
            needs_int64_bias = bias is not None and bias.dtype == INT32 and rows.dtype.itemsize == 2
            return self._apply_linear(
                rows, ops.cast(bias, dtype=INT64) if needs_int64_bias else bias, input_zp
            )
        result = apply_hybrid_op(self._apply_linear, rows, [1], self.scales, self._asymmetric)
        return result if bias is None else ops.add(result, compose.expand_to_rank(bias, 2))

    def _apply_linear(
        self, rows: Operand, bias: Operand | None = None, input_zp: int = 0
    ) -> Operand:
        sums = compose.linear(rows, self._weights, bias, input_zp=input_zp)
        return compose.reshape(sums, (rows.shape[0], self._weights.shape[0]))


class SequenceLayout:
    """The layout of a sequence: [time, batch, features], [batch, time, features], or one step."""

    def __init__(self, x: Operand, time_major: bool) -> None:
        require(x.ndim in (2, 3), f"the input must have 2 or 3 dimensions, got {x.ndim}.")
        self._leading_shape, self._is_batch_major = x.shape[:-1], x.ndim == 3 and not time_major
        self.length, self.batch = (1, *self._leading_shape)[-2:][
            :: -1 if self._is_batch_major else 1
        ]
        require(self.length, f"the sequence is empty: the input has shape {x.shape}.")
        limits.check("loop_iterations", self.length, "the sequence length")

    def to_rows(self, x: Operand) -> Operand:
        """Reshape the sequence `x` to [time × batch, features]."""
        require(
            x.shape[:-1] == self._leading_shape,
            f"the inputs differ in length or batch: {x.shape[:-1]} and {self._leading_shape}.",
        )
        x = compose.transpose(x, (1, 0, 2)) if self._is_batch_major else x
        return compose.reshape(x, (self.length * self.batch, x.shape[-1]))

    def reshape_state(self, x: Operand) -> Operand:
        return compose.reshape(x, (self.batch, -1))

    def scan(
        self, step_function: Callable[[Operand], Operand], rows: Operand, backward: bool = False
    ) -> Operand:
        """Call `step_function` on each time step's rows, and return the results in this layout."""
        order = slice(None, None, -1 if backward else 1)
        results = [
            step_function(x) for x in compose.split(rows, [self.batch] * self.length, 0)[order]
        ]
        y = compose.reshape(
            concatenate_parts(results[order], 0), (self.length, self.batch, results[0].shape[1])
        )
        y = compose.transpose(y, (1, 0, 2)) if self._is_batch_major else y
        return compose.reshape(y, (*self._leading_shape, y.shape[-1]))


def has_nonempty_input(ctx: LoweringContext, index: int) -> bool:
    """Return whether an optional input is present. Converters omit one by -1 or an empty tensor."""
    return ctx.has_input(index) and ctx.input(index).size > 0


def lower_bidirectional(
    ctx: LoweringContext,
    aux_input_index: int,
    aux_weights_index: int,
    run_direction: Callable[[bool, int, int | None], Operand],
) -> list[Operand]:
    """Call `run_direction(backward, input_index, aux_index)` forward and then backward.

    An auxiliary input without weights of its own is the backward direction's only input.
    """
    aux_index = aux_input_index if has_nonempty_input(ctx, aux_input_index) else None
    if aux_index is None or has_nonempty_input(ctx, aux_weights_index):
        results = [run_direction(False, 0, aux_index), run_direction(True, 0, aux_index)]
    else:
        results = [run_direction(False, 0, None), run_direction(True, aux_index, None)]
    return (
        [concatenate_parts(results, -1)] if ctx.get_attribute("merge_outputs", False) else results
    )
