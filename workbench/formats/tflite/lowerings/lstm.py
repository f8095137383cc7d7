"""The LSTM ops. Time steps are unrolled; one matmul projects the input of all of them."""

from workbench.core import compose, ops
from workbench.core.dtypes import INT16, INT32, UINT8
from workbench.core.fixed_point import quantize_multiplier
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.errors import UnsupportedError
from workbench.formats.tflite.lowerings import gemmlowp
from workbench.formats.tflite.lowerings.lstm_cells import (
    IntegerLstmCell,
    LstmCell,
    LstmInputIndices,
    make_gemmlowp_table,
)
from workbench.formats.tflite.lowerings.operands import (
    apply_lookup_table,
    get_dequantized_input,
    get_qparams,
    is_exact,
    is_quantized,
    quantize,
    saturate,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.formats.tflite.lowerings.sequences import SequenceLayout, lower_bidirectional
from workbench.lowering.context import LoweringContext


@lowers("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lower_lstm(ctx: LoweringContext) -> Operand | list[Operand]:
    if ctx.get_attribute("kernel_type", "FULL") == "BASIC":
        return _lower_basic_lstm(ctx)
    if ctx.get_attribute("diagonal_recurrent_tensors", False):
        raise UnsupportedError("diagonal recurrent weights are not supported.")
    layout = SequenceLayout(ctx.input(0), ctx.get_attribute("time_major", ctx.op.type == "LSTM"))
    cell = (IntegerLstmCell if is_exact(ctx) else LstmCell)(
        ctx, LstmInputIndices(layer_norms=20), layout
    )
    return cell.run(0, None, backward=False)


@lowers("BIDIRECTIONAL_SEQUENCE_LSTM")
def lower_bidirectional_sequence_lstm(ctx: LoweringContext) -> list[Operand]:
    require(
        not is_quantized(ctx.get_tensor(0)),
        f"the input must be float, got {ctx.get_tensor(0).type_name}.",
    )

    def run_direction(backward: bool, input_index: int, aux_index: int | None) -> Operand:
        indices = (
            LstmInputIndices(18, 37, aux_weights=44)
            if backward
            else LstmInputIndices(1, 35, aux_weights=40)
        )
        layout = SequenceLayout(ctx.input(input_index), ctx.get_attribute("time_major", True))
        return LstmCell(ctx, indices, layout).run(input_index, aux_index, backward)

    return lower_bidirectional(ctx, 39, 41, run_direction)


def _lower_basic_lstm(ctx: LoweringContext) -> list[Operand]:
    """Lower kernel_type=BASIC, with one weight matrix, explicit state and scratch outputs."""
    clips = [ctx.get_attribute(f"{name}_clip", 0) for name in ("cell", "proj")]
    activation = ctx.get_attribute("fused_activation_function")
    require(
        activation == "TANH" and not any(clips),
        "a basic LSTM must use TANH without clipping, got "
        f"fused_activation_function={activation}, cell_clip={clips[0]}, proj_clip={clips[1]}.",
    )
    ctx.get_attribute("asymmetric_quantize_inputs", None)  # there is no hybrid kernel
    if is_exact(ctx):
        return _lower_basic_integer_lstm(ctx)
    concatenated, bias = (
        ops.concat(get_dequantized_input(ctx, 0), get_dequantized_input(ctx, 1), axis=-1),
        ctx.input(3),
    )
    if is_quantized(ctx.get_tensor(0)):
        bias = ops.dequantize(bias, scale=get_qparams(ctx.get_tensor(3))[0])
    sums, (input_gate, cell_gate, forget_gate, output_gate) = _split_gates(
        compose.linear(concatenated, get_dequantized_input(ctx, 2), bias), concatenated
    )
    cell = ops.add(
        ops.mul(ops.sigmoid(input_gate), ops.tanh(cell_gate)),
        ops.mul(ops.sigmoid(forget_gate), get_dequantized_input(ctx, 4)),
    )
    results = [ops.mul(ops.sigmoid(output_gate), ops.tanh(cell)), cell, concatenated, sums]
    pairs = zip(results, ctx.op.outputs, strict=True)
    return [quantize(x, tensor) if is_quantized(tensor) else x for x, tensor in pairs]


def _split_gates(sums: Operand, concatenated: Operand) -> tuple[Operand, list[Operand]]:
    sums = compose.reshape(sums, (*concatenated.shape[:-1], sums.shape[-1]))
    return sums, compose.split(sums, [sums.shape[-1] // 4] * 4, -1)


def _lower_basic_integer_lstm(ctx: LoweringContext) -> list[Operand]:
    require(
        ctx.get_tensor(0).dtype == UINT8 and get_qparams(ctx.get_tensor(4)) == (2**-11, 0),
        "a basic integer LSTM needs uint8 inputs, and cell state scale=2**-11, zero_point=0.",
    )
    concatenated = ops.concat(ctx.input(0), ctx.input(1), axis=-1)
    zero_points = {"input_zp": 128, "weight_zp": get_qparams(ctx.get_tensor(2))[1]}
    products = compose.linear(concatenated, ctx.input(2), ctx.input(3), **zero_points)
    # LiteRT's kernel rounds twice, with ties upward both times.
    multiplier, shift = quantize_multiplier(4096 * get_qparams(ctx.get_tensor(3))[0])
    products = ops.rescale(products, multiplier=multiplier, shift=min(shift, 31), dtype=INT32)
    products = ops.arithmetic_right_shift(products, max(shift - 31, 0), round=True)
    sums, gates = _split_gates(saturate(products, INT16), concatenated)
    input_gate, cell_gate, forget_gate, output_gate = (
        apply_lookup_table(x, make_gemmlowp_table(gate_index == 1, 3))
        for gate_index, x in enumerate(gates)
    )
    terms = (
        gemmlowp.shift_right_rounding(gemmlowp.multiply(input_gate, cell_gate), 4),
        gemmlowp.multiply(forget_gate, ctx.input(4)),
    )
    cell = saturate(ops.add(*(ops.cast(part, dtype=INT32) for part in terms)), INT16)
    hidden = gemmlowp.multiply(
        output_gate,
        apply_lookup_table(gemmlowp.shift_left_saturating(cell, 1), make_gemmlowp_table(True, 3)),
    )
    return [
        saturate(gemmlowp.shift_right_rounding(hidden, 8), UINT8, 128),
        cell,
        concatenated,
        sums,
    ]
