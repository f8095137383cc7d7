"""One direction of an LSTM: the float reference and the integer kernel."""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import INT8, INT16, INT32, INT64
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.errors import UnsupportedError
from workbench.formats.tflite.lowerings import gemmlowp, sigmoid16
from workbench.formats.tflite.lowerings.operands import (
    apply_lookup_table,
    dequantize,
    enumerate_values,
    get_dequantized_input,
    get_qparams,
    is_quantized,
    quantize,
    rescale,
    saturate,
)
from workbench.formats.tflite.lowerings.sequences import (
    SequenceLayout,
    StackedWeights,
    apply_activation,
    concatenate_parts,
    has_nonempty_input,
)
from workbench.lowering.context import LoweringContext

INPUT, FORGET, CELL, OUTPUT = range(4)
_ABSENT_INDEX = 1 << 30


class LstmInputIndices(NamedTuple):
    """The index of the first op input of each kind. Per-gate inputs are in the gate order above."""

    weights: int = 1  # input weights, recurrent weights, three peepholes, biases, then projection
    state: int = 18  # the hidden state, then the cell state
    layer_norms: int = _ABSENT_INDEX
    aux_weights: int = _ABSENT_INDEX

    def get_peephole_index(self, gate: int) -> int:
        return _ABSENT_INDEX if gate == CELL else self.weights + 8 + min(gate, 2)

    def get_bias_index(self, gate: int) -> int:
        return self.weights + 11 + gate

    @property
    def projection(self) -> int:
        return self.weights + 15


class LstmCell:
    """A float LSTM. For a quantized op, the state is quantized after each time step."""

    def __init__(
        self, ctx: LoweringContext, indices: LstmInputIndices, layout: SequenceLayout
    ) -> None:
        self.ctx, self.indices, self.layout = ctx, indices, layout
        # Without an input gate (CIFG), the input gate is 1 - the forget gate.
        self.gates = range(INPUT if has_nonempty_input(ctx, indices.weights) else FORGET, 4)
        self.input_weights, self.recurrent_weights = (
            self._stack_gate_weights(indices.weights + offset) for offset in (0, 4)
        )
        self.projection = (
            StackedWeights(ctx, [indices.projection])
            if has_nonempty_input(ctx, indices.projection)
            else None
        )
        self.has_layer_norm = has_nonempty_input(ctx, indices.layer_norms + FORGET)
        self.has_peepholes = has_nonempty_input(ctx, indices.get_peephole_index(FORGET))
        self.hidden_tensor = ctx.get_tensor(indices.state)
        self.cell_tensor = ctx.get_tensor(indices.state + 1)
        self.hidden, self.cell = (
            layout.reshape_state(ctx.input(indices.state + offset)) for offset in (0, 1)
        )
        self.activation = ctx.get_attribute("fused_activation_function", "NONE")
        self.cell_clip, self.projection_clip = (
            ctx.get_attribute(f"{n}_clip", 0) for n in ("cell", "proj")
        )

    def _stack_gate_weights(self, first_index: int) -> StackedWeights:
        return StackedWeights(self.ctx, [first_index + gate for gate in self.gates])

    def _get_dequantized_row(self, index: int) -> Operand:
        return compose.expand_to_rank(get_dequantized_input(self.ctx, index), 2)

    def _get_scale(self, index: int) -> float:
        return get_qparams(self.ctx.get_tensor(index))[0]

    def get_intermediate_qparams(self, index: int) -> tuple[float, int]:
        """Return the qparams of a gate before layer norm, or (4) of the unprojected output."""
        tensors = self.ctx.op.intermediates
        if len(tensors) != 5:
            raise UnsupportedError(
                f"this integer LSTM needs 5 intermediate tensors, got {len(tensors)}."
            )
        return get_qparams(tensors[index])

    def run(self, input_index: int, aux_index: int | None, backward: bool) -> Operand:
        rows = self.project_input(input_index)
        if aux_index is not None:
            aux_rows = self.layout.to_rows(self.ctx.input(aux_index))
            rows = ops.add(
                rows, self._stack_gate_weights(self.indices.aux_weights).multiply(aux_rows)
            )
        result = self.layout.scan(self.run_time_step, rows, backward)
        for index, value in enumerate((self.hidden, self.cell), self.indices.state):
            self.ctx.assign_variable(index, compose.reshape(value, self.ctx.input(index).shape))
        return result

    def split_gates(self, sums: Operand) -> dict[int, Operand]:
        parts = compose.split(sums, [self.cell.shape[1]] * len(self.gates), 1)
        return dict(zip(self.gates, parts, strict=True))

    def _get_dequantized_bias(self, gate: int) -> Operand:
        bias, indices = self.ctx.input(self.indices.get_bias_index(gate)), self.indices
        if not is_quantized(self.cell_tensor):
            return bias
        if self.has_layer_norm:
            return ops.dequantize(bias, scale=self._get_scale(indices.layer_norms + gate) / 1024)
        return ops.dequantize(
            bias, scale=self._get_scale(0) * self._get_scale(indices.weights + gate)
        )

    def project_input(self, input_index: int) -> Operand:
        bias = (
            None
            if self.has_layer_norm
            else concatenate_parts([self._get_dequantized_bias(g) for g in self.gates], 0)
        )
        return self.input_weights.multiply(
            self.layout.to_rows(get_dequantized_input(self.ctx, input_index)), bias
        )

    def run_time_step(self, x: Operand) -> Operand:
        hidden, cell, is_quantized_state = self.hidden, self.cell, is_quantized(self.cell_tensor)
        if is_quantized_state:
            hidden = dequantize(hidden, self.hidden_tensor)
            cell = dequantize(cell, self.cell_tensor)
        sums = self.split_gates(ops.add(x, self.recurrent_weights.multiply(hidden)))

        def compute_gate(gate: int) -> Operand:
            y = sums[gate]
            if self.has_peepholes and gate != CELL:
                y = ops.add(
                    y,
                    ops.mul(cell, self._get_dequantized_row(self.indices.get_peephole_index(gate))),
                )
            if self.has_layer_norm:
                y = ops.mul(
                    compose.standardize(y, [1], 1e-8)[0],
                    self._get_dequantized_row(self.indices.layer_norms + gate),
                )
                y = ops.add(y, compose.expand_to_rank(self._get_dequantized_bias(gate), 2))
            return apply_activation(y, self.activation) if gate == CELL else ops.sigmoid(y)

        forget_gate = compute_gate(FORGET)
        input_gate = compute_gate(INPUT) if INPUT in sums else ops.sub(1, forget_gate)
        cell = _clip_symmetric(
            ops.add(ops.mul(forget_gate, cell), ops.mul(input_gate, compute_gate(CELL))),
            self.cell_clip,
        )
        if is_quantized_state:
            self.cell = quantize(cell, self.cell_tensor)
            cell = dequantize(self.cell, self.cell_tensor)
        hidden = ops.mul(compute_gate(OUTPUT), apply_activation(cell, self.activation))
        if self.projection:
            bias = self.get_projection_bias()
            if is_quantized_state and bias is not None:
                bias = ops.dequantize(
                    bias, scale=self.get_intermediate_qparams(4)[0] * self.projection.scales
                )
            hidden = _clip_symmetric(self.projection.multiply(hidden, bias), self.projection_clip)
        self.hidden, self.cell = (
            (quantize(hidden, self.hidden_tensor), self.cell)
            if is_quantized_state
            else (hidden, cell)
        )
        return self.hidden

    def get_projection_bias(self) -> Operand | None:
        index = self.indices.projection + 1
        return self.ctx.input(index) if has_nonempty_input(self.ctx, index) else None


class IntegerLstmCell(LstmCell):
    """An integer LSTM. Gates are int16: Q3.12 before their activation and Q0.15 after.

    The rounding is tflite-micro's for a sequence LSTM without layer norm, peepholes, projection
    or CIFG, the only form that it runs, and LiteRT's otherwise.
    """

    def __init__(
        self, ctx: LoweringContext, indices: LstmInputIndices, layout: SequenceLayout
    ) -> None:
        super().__init__(ctx, indices, layout)
        self._rescale = partial(rescale, rounding=ctx.rounding)
        self.cell_exponent = round(math.log2(get_qparams(self.cell_tensor)[0]))
        require(self.cell.dtype == INT16, "the cell state of an integer LSTM must be int16.")
        require(
            -15 <= self.cell_exponent <= -1,
            f"the cell state's scale must be 2**-15 to 2**-1, got 2**{self.cell_exponent}.",
        )
        has_extensions = (
            self.has_layer_norm or self.has_peepholes or self.projection or INPUT not in self.gates
        )
        self.has_tflm_kernel = ctx.op.type != "LSTM" and not has_extensions
        if self.activation != "TANH" or not (self.has_tflm_kernel or self.hidden.dtype == INT8):
            raise UnsupportedError(
                "an integer LSTM must use TANH, and int8 unless tflite-micro runs it, got "
                f"{self.activation} and {self.hidden.dtype}."
            )
        self.gate_scales = [
            self.get_intermediate_qparams(g)[0]
            if self.has_layer_norm and g in self.gates
            else 2**-12
            for g in range(4)
        ]

    def _compute_gate_sums(
        self, matrix: StackedWeights, x: Operand, index: int, bias: Operand | None
    ) -> Operand:
        scale, zero_point = get_qparams(self.ctx.get_tensor(index))
        output_scales = np.repeat(np.array(self.gate_scales)[self.gates], self.cell.shape[1])
        precision = np.float64 if self.has_tflm_kernel else np.float32
        factors = precision(scale) * matrix.scales / output_scales.astype(precision)
        return self._rescale(matrix.multiply(x, bias, zero_point), factors)

    def project_input(self, input_index: int) -> Operand:
        biases = [self.ctx.input(self.indices.get_bias_index(gate)) for gate in self.gates]
        rows = self.layout.to_rows(self.ctx.input(input_index))
        return _clamp_to_int16(
            self._compute_gate_sums(
                self.input_weights,
                rows,
                input_index,
                None if self.has_layer_norm else concatenate_parts(biases, 0),
            )
        )

    def _apply_activation(self, x: Operand, is_tanh: bool, exponent: int = -12) -> Operand:
        """Apply tanh or logistic to int16 values of scale `2**exponent`, giving Q0.15 as int32."""
        table: Operand
        if self.has_tflm_kernel:
            table = sigmoid16.make_table(
                is_tanh, 3 << max(exponent + 12, 0), max(-12 - exponent, 0)
            )
        else:
            table = make_gemmlowp_table(is_tanh, 15 + exponent)
        return ops.cast(apply_lookup_table(x, table), dtype=INT32)

    def _compute_gate(self, gate: int, sums: Operand) -> Operand:
        if self.has_peepholes and gate != CELL:
            index = self.indices.get_peephole_index(gate)
            factor = np.float32(
                2.0**self.cell_exponent * self._get_scale(index) / self.gate_scales[gate]
            )
            peephole_term = ops.mul(
                ops.cast(self.cell, dtype=INT32), self._get_widened_row(index, INT32)
            )
            sums = _clamp_to_int16(ops.add(sums, self._rescale(peephole_term, factor)))
        x = (
            self._apply_layer_norm(gate, sums)
            if self.has_layer_norm
            else ops.cast(sums, dtype=INT16)
        )
        return self._apply_activation(x, gate == CELL)

    def _get_widened_row(self, index: int, dtype: np.dtype) -> Operand:
        return compose.expand_to_rank(compose.cast(self.ctx.input(index), dtype), 2)

    def _apply_layer_norm(self, gate: int, x: Operand) -> Operand:
        """Apply layer normalization, with 10 extra fraction bits for the mean and the deviation."""
        count, x_int64 = x.shape[1], ops.cast(x, dtype=INT64)
        scale = self._get_scale(self.indices.layer_norms + gate)
        mean = ops.intdiv(ops.mul(ops.reduce_sum(x_int64, axis=1), 1024), count)
        squares = ops.mul(ops.reduce_sum(ops.mul(x_int64, x_int64), axis=1), 2**20 // count)
        variance = ops.cast(ops.intdiv(ops.sub(squares, ops.mul(mean, mean)), 2**20), dtype=INT32)
        variance = ops.select(ops.greater(1, variance), max(1, int(10000 * scale)), variance)
        centered = ops.sub(ops.mul(x, 1024), ops.cast(mean, dtype=INT32))
        normalized = ops.cast(
            gemmlowp.apply_multiplier(
                centered, *gemmlowp.compute_inverse_sqrt(variance), self.ctx.rounding
            ),
            dtype=INT64,
        )
        weighted = ops.mul(
            normalized, self._get_widened_row(self.indices.layer_norms + gate, INT64)
        )
        shifted = gemmlowp.shift_right_rounding(
            ops.add(weighted, self._get_widened_row(self.indices.get_bias_index(gate), INT64)), 10
        )
        return self._rescale(ops.cast(shifted, dtype=INT32), scale * 2**12, INT16)

    def _multiply_rescaled(self, a: Operand, b: Operand, factor: float) -> Operand:
        product = ops.mul(a, b)
        if self.has_tflm_kernel:
            return _clamp_to_int16(self._rescale(product, factor))
        return gemmlowp.shift_right_rounding(product, -round(math.log2(factor)))

    def run_time_step(self, x: Operand) -> Operand:
        recurrent_sums = self._compute_gate_sums(
            self.recurrent_weights, self.hidden, self.indices.state, None
        )
        sums = self.split_gates(
            _clamp_to_int16(
                ops.add(
                    x, _clamp_to_int16(recurrent_sums) if self.has_tflm_kernel else recurrent_sums
                )
            )
        )
        forget_gate, cell_scale = (
            self._compute_gate(FORGET, sums[FORGET]),
            get_qparams(self.cell_tensor)[0],
        )
        input_gate = (
            self._compute_gate(INPUT, sums[INPUT]) if INPUT in sums else ops.sub(32767, forget_gate)
        )
        retained = self._multiply_rescaled(forget_gate, ops.cast(self.cell, dtype=INT32), 2**-15)
        update = self._multiply_rescaled(
            input_gate, self._compute_gate(CELL, sums[CELL]), 2**-30 / cell_scale
        )
        self.cell = _clip_symmetric(
            saturate(ops.add(retained, update), INT16), int(min(self.cell_clip / cell_scale, 32767))
        )

        gated_output = ops.mul(
            self._compute_gate(OUTPUT, sums[OUTPUT]),
            self._apply_activation(self.cell, True, self.cell_exponent),
        )
        scale, zero_point = get_qparams(self.hidden_tensor)
        if self.has_tflm_kernel:
            self.hidden = self._rescale(
                gated_output, 2**-30 / scale, self.hidden.dtype, output_zp=zero_point
            )
            return self.hidden
        hidden_scale, hidden_zero_point = self.get_intermediate_qparams(4)
        if self.projection:  # LiteRT negates the zero point on both sides, which moves saturation
            hidden_zero_point = min(-hidden_zero_point, 127)
        self.hidden = self._rescale(
            gated_output, np.float32(2**-30 / hidden_scale), INT8, output_zp=hidden_zero_point
        )
        if self.projection:
            projected = self.projection.multiply(
                self.hidden, self.get_projection_bias(), hidden_zero_point
            )
            factors = self.projection.scales * np.float32(hidden_scale) / np.float32(scale)
            limit = int(min(self.projection_clip / scale, 127))
            self.hidden = _clip_symmetric(
                self._rescale(projected, factors, INT8, output_zp=zero_point), limit
            )
        return self.hidden


def _clip_symmetric(x: Operand, limit: float) -> Operand:
    return ops.clamp(x, min_val=-limit, max_val=limit) if limit > 0 else x


def _clamp_to_int16(x: Operand) -> Operand:
    return ops.clamp(x, min_val=-32768, max_val=32767)


@cache
def make_gemmlowp_table(is_tanh: bool, integer_bits: int) -> Operand:
    require(
        integer_bits <= 6,
        f"the cell state's scale must be 2**-9 or finer, got 2**{integer_bits - 15}.",
    )
    return (gemmlowp.compute_tanh if is_tanh else gemmlowp.compute_logistic)(
        enumerate_values(INT16), integer_bits
    )
