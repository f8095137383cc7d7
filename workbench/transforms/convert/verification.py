"""Checks a converted network against its source, op by op, on the NumPy kernels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.backends.reference import run_group
from workbench.core.dtypes import FLOATS, INT8, UINT8
from workbench.core.graph import Group, LazyTranspose, Value
from workbench.data.synthetic_inputs import generate_input
from workbench.errors import UnpredictableError, UnsupportedError
from workbench.graph import Op, Tensor
from workbench.lowering.lowerer import lower
from workbench.transforms.convert.importer import LoweredModel
from workbench.transforms.convert.translation import Translation

FLOAT_TOLERANCE = 1e-4  # as a fraction of the tensor's largest magnitude
_HALF_TOLERANCE = 2.0**-6  # the source rounds each 16-bit result, and the converted model does not


def measure_errors(model: LoweredModel, translation: Translation) -> dict[Op, float] | None:
    """Return the own error of each op that has a counterpart: relative, or in steps if integer.

    Each such op gets the source's values, so that no error is inherited.

    Returns:
        The errors, or None if the source's result is undefined for every generated input.

    Raises:
        UnsupportedError: An error is above its tolerance.
    """
    expected = _run_source(model, {c.tensor for c in translation.counterparts.values()})
    if expected is None:
        return None
    graph, core = translation.network.main, lower(translation.network)
    has_half = any(t.dtype in FLOATS and t.dtype.itemsize == 2 for t in model.network.main.tensors)

    def get_expected(tensor: Tensor) -> np.ndarray:
        counterpart = translation.counterparts[tensor]
        array = counterpart.to_converted(expected[counterpart.tensor], tensor)
        is_shifted = (array.dtype, tensor.dtype) == (UINT8, INT8)
        with np.errstate(over="ignore"):
            return (
                (array ^ 128).view(INT8) if is_shifted else array.astype(tensor.dtype, copy=False)
            )

    arrays = dict(zip(core.inputs, map(get_expected, graph.inputs), strict=True))
    errors: dict[Op, float] = {}
    for group in _run_groups(core.groups, arrays):
        for tensor in filter(translation.counterparts.__contains__, group.results):
            operand, reference = group.results[tensor], get_expected(tensor)
            error = _compute_error(_get_array(operand, arrays), reference)
            tolerance = _get_tolerance(group.op, tensor, has_half)
            if not error <= tolerance:
                raise UnsupportedError(
                    "the model cannot be converted to .tflite, because of "
                    f"{translation.origins[group.op]}: as {group.op.type}, its result differs by "
                    f"{error:.3g}, and the tolerance is {tolerance:.3g}."
                )
            errors[group.op] = max(error, errors.get(group.op, 0))
            if isinstance(operand, Value):
                arrays[operand] = reference
    return errors


def _get_tolerance(op: Op, result: Tensor, has_half: bool) -> float:
    """An integer may be a step off only if it is quantized, or is cast from a rounded value."""
    if result.dtype.kind == "f":
        return _HALF_TOLERANCE if has_half else FLOAT_TOLERANCE
    x = op.operands[0]
    is_rounded = op.type == "CAST" and (x.dtype.kind == "f" or x.quantization is not None)
    return int(result.dtype.kind != "b" and (is_rounded or result.quantization is not None))


def _run_source(model: LoweredModel, tensors: set[Tensor]) -> dict[Tensor, np.ndarray] | None:
    """Return the values of `tensors` for a seeded random input, or else for one of ones."""
    network, values = model.network, model.lowerer.values
    consumers, rng = network.main.get_consumers(), np.random.default_rng(0)
    for fill in ("random", "ones"):
        results = {t: generate_input(network, t, consumers, fill, rng) for t in network.main.inputs}
        arrays: dict[Any, np.ndarray] = {values[tensor]: array for tensor, array in results.items()}
        try:
            for group in _run_groups(model.groups, arrays):
                for tensor in tensors.intersection(group.results):
                    results[tensor] = _get_array(group.results[tensor], arrays)
        except UnpredictableError:
            continue
        return {t: t.data for t in tensors if t.data is not None} | results
    return None


def _get_array(operand: Any, arrays: dict[Value, np.ndarray]) -> np.ndarray:
    if isinstance(operand, LazyTranspose):
        return _get_array(operand.source, arrays).transpose(operand.perms)
    return arrays[operand] if isinstance(operand, Value) else np.asarray(operand)


def _run_groups(groups: Sequence[Group], arrays: dict[Value, np.ndarray]) -> Iterator[Group]:
    """Yield each group once its results are in `arrays`, which holds only live values."""
    used_values = [
        {
            *group.inputs,
            *(x for x in map(_get_storage, group.results.values()) if isinstance(x, Value)),
        }
        for group in groups
    ]
    use_counts = Counter(value for values in used_values for value in values)
    for group, values in zip(groups, used_values, strict=True):
        arrays.update(run_group(group, arrays))
        yield group
        use_counts.subtract(values)
        for value in values:
            if not use_counts[value]:
                del arrays[value]


def _get_storage(operand: Any) -> Any:
    return operand.source if isinstance(operand, LazyTranspose) else operand


def _compute_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference, for floats relative to the largest finite expected value."""
    if np.array_equal(actual, expected):
        return 0.0
    is_float = expected.dtype.kind == "f"
    with np.errstate(all="ignore"):
        differences = np.abs(np.subtract(actual, expected, dtype=None if is_float else float))
        if not is_float:
            return float(differences.max())
        is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        largest = np.abs(expected).max(where=np.isfinite(expected), initial=1e-30)
        return float(differences.max(where=~is_same, initial=0) / largest)
