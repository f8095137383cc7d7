"""RNN, GRU and LSTM, unrolled over time. One product projects the inputs of all time steps."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from workbench import limits
from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32
from workbench.core.graph import Operand, Value
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.lowerings.elementwise import UNARY_FUNCTIONS
from workbench.formats.onnx.lowerings.indexing import reverse_sequences
from workbench.formats.onnx.lowerings.layout import permute
from workbench.formats.onnx.lowerings.linear import LinearOperands, multiply_matrices
from workbench.formats.onnx.lowerings.operands import (
    get_enum_attribute,
    get_operand,
    get_optional_operand,
    widen_float,
)
from workbench.formats.onnx.lowerings.quantized import quantize_dynamically
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand

Activation = Callable[[Operand], Operand]
Linear = Callable[[Operand, Operand, Operand | None], Operand]


def _apply_affine(x: Operand, *, alpha: float = 1.0, beta: float = 0.0) -> Operand:
    return ops.add(ops.mul(x, alpha), beta)


def _apply_scaled_tanh(x: Operand, *, alpha: float = 1.0, beta: float = 1.0) -> Operand:
    return ops.mul(ops.tanh(ops.mul(x, beta)), alpha)


_ACTIVATIONS: dict[str, Callable[..., Operand]] = {
    **{name.lower(): function for name, function in UNARY_FUNCTIONS.items()},
    "relu": lambda x: ops.maximum(x, 0),
    "affine": _apply_affine,
    "scaledtanh": _apply_scaled_tanh,
}


class _RecurrentCell(NamedTuple):
    """The cell of one direction. A time step maps the projected input and states to new states."""

    ctx: LoweringContext
    weight: Operand
    bias: Operand | None
    peepholes: Operand | None
    activations: list[Activation]
    linear: Linear

    def apply_gate(self, index: int, sums: Operand) -> Operand:
        limit = self.ctx.get_attribute("clip", None)
        clamped = sums if limit is None else ops.clamp(sums, min_val=-limit, max_val=limit)
        return self.activations[index](clamped)

    def step_rnn(self, projected_input: Operand, h: Operand) -> list[Operand]:
        return [
            self.apply_gate(0, ops.add(projected_input, self.linear(h, self.weight, self.bias)))
        ]

    def step_gru(self, projected_input: Operand, h: Operand) -> list[Operand]:
        sizes = (2 * h.shape[1], h.shape[1])
        gates, candidate = compose.split(projected_input, sizes, 1)
        weights = compose.split(self.weight, sizes, 0)
        biases = [None, None] if self.bias is None else compose.split(self.bias, sizes, 0)
        update, reset = _split_evenly(
            self.apply_gate(0, ops.add(gates, self.linear(h, weights[0], biases[0]))), 2
        )
        if self.ctx.get_attribute("linear_before_reset", 0):
            recurrent_term = ops.mul(reset, self.linear(h, weights[1], biases[1]))
        else:
            recurrent_term = self.linear(ops.mul(reset, h), weights[1], biases[1])
        hidden = self.apply_gate(1, ops.add(candidate, recurrent_term))
        return [ops.add(ops.mul(ops.sub(1, update), hidden), ops.mul(update, h))]

    def step_lstm(self, projected_input: Operand, h: Operand, c: Operand) -> list[Operand]:
        i, o, f, candidate = _split_evenly(
            ops.add(projected_input, self.linear(h, self.weight, self.bias)), 4
        )

        def apply_peephole_gate(sums: Operand, index: int, c: Operand) -> Operand:
            if self.peepholes is not None:
                sums = ops.add(
                    sums,
                    ops.mul(compose.expand_to_rank(_split_evenly(self.peepholes, 3)[index], 2), c),
                )
            return self.apply_gate(0, sums)

        i = apply_peephole_gate(i, 0, c)
        f = (
            ops.sub(1, i)
            if self.ctx.get_attribute("input_forget", 0)
            else apply_peephole_gate(f, 2, c)
        )
        c = ops.add(ops.mul(f, c), ops.mul(i, self.apply_gate(1, candidate)))
        return [ops.mul(apply_peephole_gate(o, 1, c), self.activations[2](c)), c]


# Op type → step function, gate count, state count and default activations.
_CELL_TYPES: dict[str, tuple[Callable[..., list[Operand]], int, int, list[str]]] = {
    "RNN": (_RecurrentCell.step_rnn, 1, 1, ["Tanh"]),
    "GRU": (_RecurrentCell.step_gru, 3, 1, ["Sigmoid", "Tanh"]),
    "LSTM": (_RecurrentCell.step_lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"]),
}


def _apply_linear(x: Operand, weight: Operand, bias: Operand | None) -> Operand:
    return multiply_matrices(LinearOperands(x, permute(weight, (1, 0)), bias))


def _split_evenly(x: Operand, count: int) -> list[Operand]:
    return compose.split(x, [x.shape[-1] // count] * count, -1)


def select_index(x: Operand, index: int, axis: int = 0) -> Operand:
    sliced = compose.slice_axes(x, {axis: slice(index, index + 1)})
    return compose.reshape(sliced, (*x.shape[:axis], *x.shape[axis + 1 :]))


def _iterate_activations(ctx: LoweringContext, defaults: list[str]) -> Iterator[Activation]:
    """Yield the op's activations. Each consumes the next alpha and beta, if it has them."""
    arguments = {
        name: iter(ctx.get_attribute(f"activation_{name}", [])) for name in ("alpha", "beta")
    }
    for name in ctx.get_attribute("activations", defaults):
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name} is not supported.")
        function = _ACTIVATIONS[name.lower()]
        parameters = getattr(function, "__kwdefaults__", None) or {}
        yield partial(
            function, **{key: next(arguments[key], value) for key, value in parameters.items()}
        )


@lowers(*_CELL_TYPES)
def lower_recurrent(ctx: LoweringContext) -> list[LazyOperand]:
    return _lower_layer(
        ctx,
        ctx.op.type,
        [widen_float(get_operand(ctx, position)) for position in (1, 2)],
        _apply_linear,
    )


@lowers("com.microsoft.DynamicQuantizeLSTM")
def lower_dynamic_quantize_lstm(ctx: LoweringContext) -> list[LazyOperand]:
    """Lower an LSTM with 8-bit [direction, input, gate] weights and quantized activations."""

    def dequantize_weight(position: int, scale_position: int) -> Operand:
        steps, scale, zero_point = (
            compose.cast(get_operand(ctx, i), FLOAT32)
            for i in (position, scale_position, scale_position + 1)
        )
        scale, zero_point = (compose.reshape(x, (x.shape[0], 1, -1)) for x in (scale, zero_point))
        return compose.transpose(ops.mul(ops.sub(steps, zero_point), scale), (0, 2, 1))

    def apply_quantized_linear(
        x: Operand, dequantize_weight: Operand, bias: Operand | None
    ) -> Operand:
        steps, scale, zero_point = (compose.cast(v, FLOAT32) for v in quantize_dynamically(x))
        return _apply_linear(ops.mul(ops.sub(steps, zero_point), scale), dequantize_weight, bias)

    return _lower_layer(
        ctx, "LSTM", [dequantize_weight(1, 8), dequantize_weight(2, 10)], apply_quantized_linear
    )


def _lower_layer(
    ctx: LoweringContext, op_type: str, weights: list[Operand], linear: Linear
) -> list[LazyOperand]:
    """Unroll a recurrent layer. `weights` holds W and R as floats."""
    step, gates, state_count, defaults = _CELL_TYPES[op_type]
    direction = get_enum_attribute(ctx, "direction", "forward", "reverse", "bidirectional")
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    batch_first = get_enum_attribute(ctx, "layout", 0, 1)
    x = compose.move_axis(widen_float(get_operand(ctx)), batch_first, 0)
    steps, batch, _ = x.shape
    limits.check("loop_iterations", steps, "the number of time steps")
    if not (steps and batch):
        raise InvalidModelError(
            f"the sequence length and batch size must be positive, got {steps} and {batch}."
        )
    width = weights[1].shape[2]
    if (hidden_size := ctx.get_attribute("hidden_size", width)) != width:
        raise InvalidModelError(f"hidden_size must be R.shape[2] = {width}, got {hidden_size}.")
    if weights[1].shape != (expected_shape := (len(backward), gates * width, width)):
        raise InvalidModelError(f"R must have shape {expected_shape}, got {weights[1].shape}.")
    activations = list(_iterate_activations(ctx, defaults * len(backward)))
    lengths = get_optional_operand(ctx, 4)
    if isinstance(lengths, np.ndarray) and (lengths == steps).all():
        lengths = None

    def reverse_time(sequence: Operand) -> Operand:
        return (
            ops.reverse(sequence, axis=0)
            if lengths is None
            else reverse_sequences(sequence, lengths, 0)
        )

    direction_results = []
    for direction_index, is_backward in enumerate(backward):
        w, r = (select_index(weight, direction_index) for weight in weights)
        b, p = (
            select_index(widen_float(get_operand(ctx, position)), direction_index)
            if ctx.has_input(position)
            else None
            for position in (3, 7)
        )
        input_bias, bias = [None, None] if b is None else _split_evenly(b, 2)
        cell = _RecurrentCell(
            ctx, r, bias, p, activations[direction_index * len(defaults) :], linear
        )
        states = [
            select_index(widen_float(get_operand(ctx, position)), direction_index, batch_first)
            if ctx.has_input(position)
            else np.zeros((batch, width), x.dtype)
            for position in range(5, 5 + state_count)
        ]
        projected_input = linear(reverse_time(x) if is_backward else x, w, input_bias)
        if ctx.is_type_only and isinstance(projected_input, Value):  # all steps have one type
            first_input = compose.stack([select_index(projected_input, 0)], 0)
            sequence, *last = _unroll(partial(step, cell), first_input, states, lengths)
            sequence = ops.tile(sequence, multiples=(steps, 1, 1))
        else:
            sequence, *last = _unroll(partial(step, cell), projected_input, states, lengths)
        direction_results.append([reverse_time(sequence) if is_backward else sequence, *last])
    sequences, *final_states = zip(*direction_results, strict=True)
    results = [compose.move_axis(compose.stack(sequences, 1), 2, 0 if batch_first else 2)]
    results += [compose.stack(op_type, batch_first) for op_type in final_states]
    return [compose.cast(result, ctx.get_lazy_operand(0).dtype) for result in results]


def _unroll(
    step: Callable[..., list[Operand]],
    projected_input: Operand,
    states: list[Operand],
    lengths: Operand | None,
) -> list[Operand]:
    """Return the output sequence and the final states. States freeze past a sequence's length."""
    outputs = []
    for time in range(projected_input.shape[0]):
        next_states = step(select_index(projected_input, time), *states)
        outputs.append(next_states[0])
        if lengths is not None:
            is_live = compose.reshape(ops.greater(lengths, time), (-1, 1))
            outputs[-1] = ops.select(is_live, outputs[-1], 0)
            next_states = [
                ops.select(is_live, *pair) for pair in zip(next_states, states, strict=True)
            ]
        states = next_states
    return [compose.stack(outputs, 0), *states]
