"""The RNN and SVDF ops."""

from workbench.core import compose, ops
from workbench.core.dtypes import INT32
from workbench.core.graph import Operand
from workbench.core.op_definition import require
from workbench.formats.tflite.lowerings.operands import (
    dequantize,
    get_dequantized_input,
    get_output_tensor,
    get_qparams,
    is_exact,
    is_quantized,
    quantize,
    quantize_output,
    requantize,
    rescale,
    subtract_zero_point,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.formats.tflite.lowerings.sequences import (
    SequenceLayout,
    StackedWeights,
    apply_activation,
    lower_bidirectional,
)
from workbench.lowering.context import LoweringContext


def _lower_rnn_direction(
    ctx: LoweringContext, backward: bool = False, input_index: int = 0, aux_index: int | None = None
) -> Operand:
    require(
        not is_quantized(ctx.get_tensor(0)),
        f"the input must be float, got {ctx.get_tensor(0).type_name}.",
    )
    weights_index, recurrent_index, bias_index, state_index = (
        range(5, 9) if backward else range(1, 5)
    )
    layout = SequenceLayout(ctx.input(input_index), ctx.get_attribute("time_major", False))
    rows = StackedWeights(ctx, [weights_index]).multiply(
        layout.to_rows(ctx.input(input_index)), ctx.input(bias_index)
    )
    if aux_index is not None:
        rows = ops.add(
            rows,
            StackedWeights(ctx, [10 + backward]).multiply(layout.to_rows(ctx.input(aux_index))),
        )
    activation = ctx.get_attribute("fused_activation_function", "NONE")
    recurrent_weights, hidden = (
        StackedWeights(ctx, [recurrent_index]),
        layout.reshape_state(ctx.input(state_index)),
    )

    def run_time_step(x: Operand) -> Operand:
        nonlocal hidden
        hidden = apply_activation(ops.add(x, recurrent_weights.multiply(hidden)), activation)
        return hidden

    result = layout.scan(run_time_step, rows, backward)
    ctx.assign_variable(state_index, compose.reshape(hidden, ctx.input(state_index).shape))
    return result


@lowers("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def lower_rnn(ctx: LoweringContext) -> Operand:
    return _lower_rnn_direction(ctx)


@lowers("BIDIRECTIONAL_SEQUENCE_RNN")
def lower_bidirectional_sequence_rnn(ctx: LoweringContext) -> list[Operand]:
    return lower_bidirectional(ctx, 9, 10, lambda *direction: _lower_rnn_direction(ctx, *direction))


@lowers("SVDF")
def lower_svdf(ctx: LoweringContext) -> Operand:
    """Shift each filter's new feature into the state, and apply the time weights to the state."""
    input_tensor, state, rank = ctx.get_tensor(0), ctx.get_tensor(4), ctx.get_attribute("rank")
    activation = ctx.get_attribute("fused_activation_function", "NONE")
    batch, (filter_count, memory_size) = ctx.input(0).shape[0], ctx.input(2).shape
    require(
        rank >= 1 and filter_count % rank == 0,
        f"rank={rank} must be positive and divide the filter count, {filter_count}.",
    )
    feature_weights = StackedWeights(ctx, [1])
    if is_exact(ctx):
        (scale, zero_point), (state_scale, state_zero_point) = (
            get_qparams(input_tensor),
            get_qparams(state),
        )
        factor = scale * get_qparams(ctx.get_tensor(1))[0] / state_scale
        sums = feature_weights.multiply(ctx.input(0), input_zp=zero_point)
        features = rescale(
            sums, factor, state.dtype, rounding=ctx.rounding, output_zp=state_zero_point
        )
    else:
        features = feature_weights.multiply(get_dequantized_input(ctx, 0))
        features = quantize(features, state) if is_quantized(input_tensor) else features
    history = compose.slice_axes(
        compose.reshape(ctx.input(4), (batch, filter_count, memory_size)), {2: slice(1, None)}
    )
    memory = ops.concat(history, compose.stack([features], 2), axis=2)
    ctx.assign_variable(4, compose.reshape(memory, state.shape))

    def apply_time_weights(values: Operand, weights: Operand, bias: Operand | None) -> Operand:
        products = ops.mul(values, compose.expand_to_rank(weights, 3))
        units = compose.reshape(products, (batch, filter_count // rank, rank * memory_size))
        sums = compose.reduce_axes(ops.reduce_sum, units, [2], keepdims=False)
        return sums if bias is None else ops.add(sums, compose.expand_to_rank(bias, 2))

    bias = ctx.get_optional_input(3)
    if not is_quantized(input_tensor):
        return apply_activation(
            apply_time_weights(memory, get_dequantized_input(ctx, 2), bias), activation
        )
    # The integer kernels apply no activation: converters fold it into the output's range.
    sum_scale = get_qparams(state)[0] * get_qparams(ctx.get_tensor(2))[0]
    if not ctx.exact:
        bias = None if bias is None else ops.dequantize(bias, scale=sum_scale)
        return quantize_output(
            ctx, apply_time_weights(dequantize(memory, state), get_dequantized_input(ctx, 2), bias)
        )
    sums = apply_time_weights(
        subtract_zero_point(ctx, 4, memory), ops.cast(ctx.input(2), dtype=INT32), bias
    )
    return requantize(ctx, sums, sum_scale / get_qparams(get_output_tensor(ctx))[0])
