"""A diff's baseline of tensors dumped from a device, another runtime or an earlier run."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.analysis.diff.baselines import (
    Baseline,
    ComparisonTensors,
    dequantize_tensors,
    encode_values,
    get_real_range,
    restore_shape,
)
from workbench.analysis.result import get_dump_keys
from workbench.errors import InputError, prefix_errors
from workbench.graph import Graph, Network, Tensor
from workbench.runtime.executors.base import Tensors
from workbench.runtime.protocols import InterpreterProtocol
from workbench.utils.formatting import format_count


class DumpBaseline(Baseline):
    """Tensors by name or index. Ops are rerun on the dump's values to isolate their own error.

    `op_keys` are those keys of `arrays` that are the indices of ops, and not of tensors.
    """

    is_dump = True

    def __init__(
        self,
        network: Network,
        name: str,
        arrays: Mapping[Any, np.ndarray],
        is_bit_exact: bool = True,
        op_keys: Collection[Any] = (),
    ) -> None:
        self.name, self.is_bit_exact = name, is_bit_exact
        op_results = {key: network.main.ops[int(key)].outputs[0] for key in op_keys}
        tensors_by_key = _resolve_keys(network, arrays) | op_results
        self._inputs = network.main.inputs
        self.set_unmatched([key for key in arrays if key not in tensors_by_key])
        self.tensors: Tensors = {}
        first_keys: dict[Tensor, Any] = {}
        for key in arrays:
            tensor = tensors_by_key.get(key)
            if tensor is None or tensor.is_constant or tensor.is_variable:
                continue
            with prefix_errors(f"Array {key!r} of {name}"):
                array = validate_array(tensor, arrays[key])
                first_key = first_keys.setdefault(tensor, key)
                first_array = self.tensors.setdefault(tensor, array)
                if first_key != key and not _has_equal_encoding(tensor, first_array, array):
                    raise InputError(
                        f"array {first_key!r} has other values, and both name {tensor}. "
                        "Remove one of them."
                    )
        if self.tensors.keys() <= set(network.main.inputs):
            raise InputError(
                f"{name} holds no op's result. Name each array after its tensor, or its index, "
                "or as op_N."
            )

    def set_unmatched(self, keys: Sequence[Any]) -> None:
        """Record the `keys` that name no tensor. With any, no backend agrees."""
        self.unmatched = tuple(f"{self.name}: {key}" for key in keys)
        if keys:
            self.problems = (
                f"{format_count(len(keys), 'array')} of {self.name} matched no tensor. "
                "Name each array after its tensor or its index, or as op_N, or remove it.",
            )

    def get_inputs(self) -> list[np.ndarray] | None:
        """Return the model's inputs in their own dtypes and shapes, if the dump holds them all."""
        if not all(t in self.tensors for t in self._inputs):
            return None
        arrays = [restore_shape(self.tensors[t], t.shape) for t in self._inputs]
        return [encode_values(t, array) for t, array in zip(self._inputs, arrays, strict=True)]

    def get_values(self, tensor: Tensor, computed: np.ndarray) -> np.ndarray:
        """Return the dump's array for `tensor`, to be compared with `computed`."""
        return restore_shape(self.tensors[tensor], computed.shape)

    def check_fault(self, tensor: Tensor, element: tuple[int, ...] | None) -> None:
        """Raise InputError if damage to the dump may explain a first mismatch at `element`."""

    def collect_tensors(self, subject: InterpreterProtocol, captured: Tensors) -> ComparisonTensors:
        dumped = {t: self.get_values(t, captured[t]) for t in self.tensors if t in captured}
        encoded = {
            t: encode_values(t, a) for t, a in dumped.items() if a.shape == captured[t].shape
        }
        for tensor in encoded:
            with prefix_errors(self.name):
                _check_encoding(tensor, dumped[tensor], captured[tensor])
        inputs = {tensor: captured[tensor] for tensor in subject.graph.inputs}
        replayed = subject.replay({**inputs, **encoded}, fallback_tensors=captured)
        # A replay compiles each op alone. Up to the first tensor in which the dump differs from
        # `captured`, both had the same inputs, so the fully compiled program is judged instead.
        for tensor, array in captured.items():
            replayed[tensor] = array
            if tensor in encoded and not np.array_equal(encoded[tensor], array):
                break
        expected = dequantize_tensors(dumped)
        return ComparisonTensors(
            dequantize_tensors(replayed),
            expected,
            dequantize_tensors(captured),
            expected,
            {**captured, **replayed, **encoded},
        )


def _resolve_keys(network: Network, arrays: Mapping[Any, Any]) -> dict[Any, Tensor]:
    """Map keys to tensors. A tensor's or a signature's own name wins over a position or an index.

    The exception is a dump whose keys are all positions or indices, and not all names.
    """
    named, numbered = get_named_keys(network), get_numbered_keys(network.main)
    return next((n for n in (named, numbered) if set(arrays) <= set(n)), numbered | named)


def select_number_reading(network: Network, arrays: Mapping[Any, Any]) -> list[Any] | None:
    """Decide by the arrays' sizes whether the keys that are bare numbers index tensors or ops.

    Returns:
        No keys if they fit tensors, else those keys if they fit ops, else None.
    """
    named, numbered = get_named_keys(network), get_numbered_keys(network.main)
    keys = [key for key in arrays if str(key).isdecimal() and key not in named]

    def has_matching_size(key: Any, noun: str) -> bool:
        tensor = numbered.get(f"{noun}_{key}")
        try:
            return tensor is not None and (
                not tensor.shape_known or np.size(arrays[key]) == tensor.size
            )
        except ValueError:  # a ragged list, which `validate_array` reports
            return False

    if all(has_matching_size(key, "tensor") for key in keys):
        return []
    return keys if all(has_matching_size(key, "op") for key in keys) else None


def get_numbered_keys(graph: Graph) -> dict[Any, Tensor]:
    """Return the keys that are positions or indices. A bare number is a tensor's index."""
    numbered: dict[Any, Tensor] = {}
    for role, tensors in (("input", graph.inputs), ("output", graph.outputs)):
        numbered |= {f"{role}_{position}": tensor for position, tensor in enumerate(tensors)}
    for tensor in graph.tensors:
        keys = (tensor.index, str(tensor.index), f"tensor_{tensor.index}")
        numbered |= dict.fromkeys(keys, tensor)
    for op in graph.ops:
        numbered |= {f"op_{op.index}": tensor for tensor in op.outputs[:1]}
        numbered |= {f"op_{op.index}:{position}": t for position, t in enumerate(op.outputs)}
    return numbered


def get_named_keys(network: Network) -> dict[Any, Tensor]:
    """Return the keys that are the names of tensors, in the main graph or in its signatures."""
    graph = network.main
    tensors = {tensor.index: tensor for tensor in graph.tensors}
    named: dict[Any, Tensor] = {
        name: tensors[index]
        for signature in network.signatures
        if network.graphs[signature.graph] is graph
        for name, index in (signature.inputs | signature.outputs).items()
        if index in tensors
    }
    tensor_keys = get_dump_keys(graph)
    # A saved result distinguishes two outputs that are one tensor by their positions.
    named |= {f"{tensor_keys[t]}:{position}": t for position, t in enumerate(graph.outputs)}
    return named | {key: tensor for tensor, key in tensor_keys.items()}


def _has_equal_encoding(tensor: Tensor, first: np.ndarray, second: np.ndarray) -> bool:
    return encode_values(tensor, first).tobytes() == encode_values(tensor, second).tobytes()


def validate_array(tensor: Tensor, value: Any) -> np.ndarray:
    """Return `value` as an array, unless its dtype or range shows that it is encoded wrongly."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"the value is not an array ({error}).") from None
    if array.dtype.kind not in f"biufV{tensor.dtype.kind}":
        raise InputError(f"dtype {array.dtype} is invalid for {tensor}. Dump it in its own dtype.")
    if tensor.dtype.kind not in "iu" or not _has_integer_values(array):
        return array
    low, high, limits = int(array.min()), int(array.max()), np.iinfo(tensor.dtype)
    if array.dtype.kind == "f" and tensor.quantization:
        real_low, real_high = get_real_range(tensor)
        margin = tensor.quantization.scale
        is_real = real_low - margin <= low and high <= real_high + margin
        if is_real or low < limits.min or high >= 2**limits.bits:
            return array
        if high <= limits.max:
            raise InputError(_describe_integers_as_floats(tensor, array))
    if low < limits.min or high > limits.max:
        raise InputError(_describe_wrong_signedness(tensor, array))
    return array


def _check_encoding(tensor: Tensor, array: np.ndarray, actual: np.ndarray) -> None:
    """Reject an `array` in `tensor`'s range that matches `actual` only if decoded another way."""
    if not (tensor.quantization and tensor.dtype.kind in "iu" and _has_integer_values(array)):
        return

    def matches(values: np.ndarray) -> bool:
        return bool(np.abs(values.astype(float) - actual).max() <= 1)

    if matches(encode_values(tensor, array)):
        return
    # Real values that are all 0 are what a dead layer gives.
    if array.dtype.kind == "f" and array.any() and matches(array):
        raise InputError(_describe_integers_as_floats(tensor, array))
    may_be_shifted = tensor.dtype == np.int8 != array.dtype and array.min() >= 0
    if may_be_shifted and matches(array.astype(float) - 128):
        raise InputError(_describe_wrong_signedness(tensor, array))


def _has_integer_values(array: np.ndarray) -> bool:
    if not array.size or array.dtype.kind not in "iuf":
        return False
    return bool(np.isfinite(array).all() and (array == np.trunc(array)).all())


def _describe_integers_as_floats(tensor: Tensor, array: np.ndarray) -> str:
    return (
        f"{tensor} is dumped as {array.dtype}, which is read as real values, but it holds whole "
        f"numbers from {array.min():.0f} to {array.max():.0f}. If they are the quantized "
        f"integers, use .astype(np.{tensor.dtype})."
    )


def _describe_wrong_signedness(tensor: Tensor, array: np.ndarray) -> str:
    limits, is_signed = np.iinfo(tensor.dtype), tensor.dtype.kind == "i"
    other_dtype = np.dtype(f"{'u' if is_signed else 'i'}{tensor.dtype.itemsize}")
    low, high = int(array.min()), int(array.max())
    text = (
        f"{tensor} holds {limits.min} to {limits.max}, and is dumped as {array.dtype} "
        f"from {low} to {high}."
    )
    if low < np.iinfo(other_dtype).min or high > np.iinfo(other_dtype).max:
        return f"{text} Dump it in its own dtype."
    return (
        f"{text} If it was read as {'unsigned' if is_signed else 'signed'}, use "
        f".astype(np.{other_dtype}).view(np.{tensor.dtype}); if it was shifted, "
        f"{'subtract' if is_signed else 'add'} {2 ** (limits.bits - 1)}."
    )
