"""Compares a quantized model with its float model, to detect outputs that became constant."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from workbench.errors import InputError
from workbench.graph import Network, Tensor
from workbench.runtime.interpreter import Interpreter
from workbench.transforms.quantize.builder import QuantizedNetwork
from workbench.transforms.quantize.measurement import encode_input
from workbench.transforms.quantize.options import Precisions
from workbench.transforms.quantize.range_analysis import find_probabilities
from workbench.utils.messages import format_option, warn_user

_SAMPLE_COUNT = 16
_MIN_VALUE_COUNT = 4  # fewer values can round to one quantized value by chance
_MIN_PROBABILITY_SPAN = 1 / 8  # an unlikely class correctly quantizes to a constant 0
_MAX_CONSTANT_FRACTION = 0.1  # trained networks have a few nearly dead channels

Samples = Sequence[list[np.ndarray]]
Extents = dict[Tensor, tuple[np.ndarray, np.ndarray]]  # each element's minimum and maximum


def verify_outputs_vary(
    source: Network, quantized: QuantizedNetwork, precisions: Precisions, samples: Samples
) -> None:
    """Raise InputError if quantization made part of an output constant on `samples`."""
    graph, tensor_map = source.main, quantized.tensor_map
    shapes = [array.shape for array in samples[0]]
    samples = [arrays for arrays in samples if [array.shape for array in arrays] == shapes]
    samples = samples[:_SAMPLE_COUNT]
    probabilities = find_probabilities(graph)
    float_interpreter, quantized_interpreter = Interpreter(source), Interpreter(quantized.network)

    def measure_constant_fractions(tensors: Collection[Tensor]) -> dict[Tensor, float]:
        expected = _measure_extents(float_interpreter, samples, tensors)
        actual = _measure_extents(quantized_interpreter, samples, [tensor_map[t] for t in tensors])
        return {
            tensor: _compute_constant_fraction(
                extents,
                actual[tensor_map[tensor]],
                len(samples),
                _MIN_PROBABILITY_SPAN if tensor in probabilities else 0.0,
            )
            for tensor, extents in expected.items()
            if tensor_map[tensor] in actual
        }

    activations = [tensor for tensor in tensor_map if tensor.dtype == np.float32]
    outputs = [tensor for tensor in activations if tensor in graph.outputs]
    for output, fraction in measure_constant_fractions(outputs).items():
        diagnostic = (
            f"Quantization makes {fraction:.1%} of output {output.name} constant on the samples, "
            "where the float model varies."
        )
        if fraction >= _MAX_CONSTANT_FRACTION:
            fractions = measure_constant_fractions(activations)
            cause = _describe_cause(source, output, fractions, precisions)
            raise InputError(f"{diagnostic} {cause}")
        if fraction:
            warn_user(diagnostic)


def _describe_cause(
    source: Network, output: Tensor, fractions: Mapping[Tensor, float], precisions: Precisions
) -> str:
    """Trace constant parts from `output` back to the first tensor that has one."""
    producers, path = source.main.get_producers(), []
    tensor: Tensor | None = output
    while tensor in producers:
        path.append(precisions.get_source_op(op := producers[tensor]))
        tensor = next((t for t in op.operands if fractions.get(t)), None)
    op_indices = sorted({op.index for op in path})
    cause = f"input {tensor.name}" if tensor else f"the result of {path[-1]}"
    return (
        f"The scale of {cause} is too coarse for its smaller values. Pass "
        f"{format_option('keep_float', op_indices)} with {format_option('float_io', True)}, or "
        f"{format_option('activations', 'int16')}."
    )


def _measure_extents(
    interpreter: Interpreter, samples: Samples, tensors: Collection[Tensor]
) -> Extents:
    """Return the extents of those `tensors` that have the same non-empty shape in every run."""
    extents: Extents = {}
    for arrays in samples:
        interpreter.reset()
        inputs = list(map(encode_input, interpreter.graph.inputs, arrays, strict=True))
        captured, previous, extents = interpreter.capture(inputs), extents, {}
        for tensor in tensors:
            values = captured[tensor].astype(np.float32)
            low, high = previous.get(tensor, (values, values))
            if values.size and values.shape == low.shape:
                extents[tensor] = np.minimum(low, values), np.maximum(high, values)
        tensors = list(extents)
    return extents


@np.errstate(all="ignore")
def _compute_constant_fraction(
    expected: tuple[np.ndarray, np.ndarray],
    actual: tuple[np.ndarray, np.ndarray],
    sample_count: int,
    min_span: float,
) -> float:
    """Return the largest fraction of slices, along any axis, that vary only in `expected`.

    A slice varies if its span is comparable to its own magnitude.
    """
    rank, fraction = expected[0].ndim, 0.0
    if expected[0].shape != actual[0].shape:
        return fraction
    for axis in (None, *range(rank)):
        other_axes = tuple(other for other in range(rank) if other != axis)
        low, high = expected[0].min(other_axes), expected[1].max(other_axes)
        span = high - low
        if sample_count * expected[0].size // span.size < _MIN_VALUE_COUNT:
            continue
        varies = span > np.maximum(np.maximum(-low, high) / 4, min_span)
        if axis is not None:
            # Only a slice far below the widest is attributed to the shared scale. One that starts
            # at exactly 0 is a rarely active ReLU, and one near float32's epsilon is a dead one.
            varies &= (span < span.max() / 16) & (span > span.max() * 1e-6) & (low != 0)
        is_constant = actual[0].min(other_axes) == actual[1].max(other_axes)
        fraction = max(fraction, float(np.mean(varies & is_constant)))
    return fraction
