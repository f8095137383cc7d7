"""Checks of the SVDF and LSTM kernels."""

from collections.abc import Iterator

import numpy as np

from workbench.graph import Op
from workbench.targets.support.findings import (
    CMSIS_NN,
    FOR_SOME_INPUTS,
    REFERENCE,
    REQUANTIZE,
    Finding,
    abort,
    check_rescale,
    checks,
    get_activation,
    get_input,
    get_optional_input,
    get_scale,
    get_zero_point,
    is_narrow_integer,
    miscompute,
    refuse,
)
from workbench.targets.support.linear import check_weight_type, compute_max_sums

_LSTM_INPUT_COUNT = 24
_LSTM_WEIGHTS, _LSTM_BIASES, _LSTM_STATES = range(1, 9), range(12, 16), range(18, 20)


@checks("SVDF UNIDIRECTIONAL_SEQUENCE_LSTM")
def _check_initial_state(op: Op) -> Iterator[Finding]:
    states = (tensor for tensor in op.operands if tensor.is_variable and tensor.data is not None)
    if any(np.any(state.data != get_zero_point(state)) for state in states):
        cause = "tflite-micro clears a variable tensor, ignoring the file's initial values"
        yield miscompute(cause, "Export it with an initial state of zeros.")


@checks("SVDF")
def _check_svdf(op: Op) -> Iterator[Finding]:
    source, feature_weights, time_weights = (get_input(op, position) for position in range(3))
    bias, state = get_optional_input(op, 3), get_optional_input(op, 4)
    yield from check_weight_type(source, feature_weights, allows_int4=False)
    if not (state and state.is_variable and state.dtype == time_weights.dtype):
        yield refuse("its state is not a variable with the type of its time weights")
    elif not bias:
        yield abort("the kernel dereferences its absent bias", "Give it a bias of zeros.")
    elif is_narrow_integer(source):
        if not abs(get_scale(bias) - get_scale(state) * get_scale(time_weights)) < 1e-5:
            yield refuse("its bias scale is not state scale × time weight scale", REQUANTIZE)
        if get_zero_point(state):
            # Only an int8 state starts at its zero point, and only the reference kernel
            # subtracts that. It adds it after saturating.
            cause, is_int8 = "its state has a zero point other than 0", state.type_name == "int8"
            yield miscompute(cause, REQUANTIZE, CMSIS_NN if is_int8 else REFERENCE)
            if is_int8:
                yield miscompute(cause, REQUANTIZE, REFERENCE, FOR_SOME_INPUTS)
        factor = get_scale(source) * get_scale(feature_weights) / get_scale(state)
        max_sums = compute_max_sums(source, feature_weights, 0)
        yield from check_rescale(max_sums, factor)
        if state.type_name == "int8" and np.any(max_sums * factor >= 127.5):
            cause = "CMSIS-NN's kernel wraps an int8 state around instead of saturating it"
            yield miscompute(cause, "Quantize its state to int16.", CMSIS_NN, FOR_SOME_INPUTS)


@checks("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _check_lstm(op: Op) -> Iterator[Finding]:
    source, remedy = get_input(op, 0), "Export a standard LSTM, or unroll it."
    present = [position for position, tensor in enumerate(op.inputs) if tensor]
    if len(op.inputs) != _LSTM_INPUT_COUNT:
        yield refuse(f"it has {len(op.inputs)} inputs, not {_LSTM_INPUT_COUNT}", remedy)
        return
    if present != [0, *_LSTM_WEIGHTS, *_LSTM_BIASES, *_LSTM_STATES]:
        cause = "it has peepholes, a projection, layer normalization or no input gate"
        yield refuse(cause, remedy)
        return
    weights, biases, states = (
        [get_input(op, position) for position in positions]
        for positions in (_LSTM_WEIGHTS, _LSTM_BIASES, _LSTM_STATES)
    )
    yield from check_weight_type(source, weights[0], allows_int4=False)
    if not all(state.is_variable for state in states):
        yield refuse("its state is not a variable", remedy)
    if op.attributes.get("diagonal_recurrent_tensors"):
        yield refuse("its recurrent weights are diagonal", remedy)
    if get_activation(op) != "TANH":
        yield miscompute(f"the kernel needs the activation TANH, got {get_activation(op)}", remedy)
    if not all(tensor.is_constant for tensor in (*weights, *biases)):
        yield refuse("CMSIS-NN's kernel needs constant weights and biases", remedy, CMSIS_NN)
    if not is_narrow_integer(source):
        return
    yield from check_rescale(2**30, 2**-30 / get_scale(states[0]))  # a product of two Q0.15 values
    if source.type_name == "int16" and biases[0].type_name != "int64":
        cause = f"the kernel reads its {biases[0].type_name} bias as int64"
        yield miscompute(cause, "Quantize it with an int64 bias.")
    if any(tensor.quantization and tensor.quantization.per_channel for tensor in weights):
        yield miscompute("its weights have a scale for each channel", REQUANTIZE)
    if any(map(get_zero_point, weights)):
        yield miscompute("its weights have a zero point other than 0", REQUANTIZE, REFERENCE)
    yield miscompute(
        "CMSIS-NN's integer kernel starts from a zero state at each Invoke",
        "Pass each whole sequence to one Invoke, or make the state an input and an output.",
        CMSIS_NN,
        "if it must keep its state",
    )
