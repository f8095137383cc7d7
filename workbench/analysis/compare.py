"""Compare outputs with expected values, using the tolerances of Android's NNAPI tests."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.core.dtypes import FLOATS, NARROW_FLOATS
from workbench.errors import InputError
from workbench.graph.tensor import format_spec
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count

if TYPE_CHECKING:
    import pandas as pd

# Each is (atol, rtol).
FLOAT32_TOLERANCE = (1e-5, 5 * 2.0**-23)
FLOAT16_TOLERANCE = (5 * 2.0**-10, 5 * 2.0**-10)

OutputKey = int | str


@dataclass(frozen=True)
class OutputCheck:
    """The verdict on one output. Its fields are the columns of `Comparison.table`."""

    output: OutputKey
    passed: bool
    rule: str
    max_error: float = np.nan
    mismatches: int = 0
    detail: str = ""


class Comparison(Displayable):
    """The result of `compare`. It is truthy if every output passed."""

    def __init__(self, checks: Sequence[OutputCheck]) -> None:
        self.checks = checks

    def __bool__(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def table(self) -> "pd.DataFrame":
        """One row per output."""
        import pandas as pd

        return pd.DataFrame([asdict(check) for check in self.checks])

    def summary(self) -> str:
        failures = [f"Output {f.output}: {f.detail}." for f in self.checks if not f.passed]
        return "\n".join(failures) or "Every output that was compared is within its tolerance."


def compare(
    actual: Any,
    expected: Any,
    *,
    relaxed: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    steps: int = 1,
    ignore: Collection[OutputKey] = (),
    multinomial: Collection[OutputKey] = (),
    frequency_tolerance: float = 0.025,
) -> Comparison:
    """Check that outputs match expected values within a tolerance.

    Shapes and dtypes must be equal. Floats may differ by `atol + rtol × |expected|`. Integers
    wider than 16 bits and booleans must be equal.

    Args:
        actual: A run's result, a mapping of arrays, a list of arrays, or one array.
        expected: The same forms. Outputs are paired by name if both sides have names, else by
            position.
        relaxed: Use float16's default tolerances for float32 outputs too.
        atol: The absolute tolerance; by default 1e-5, or 5 × 2⁻¹⁰ for float16.
        rtol: The relative tolerance; by default 5 × 2⁻²³, or 5 × 2⁻¹⁰ for float16.
        steps: The maximum difference between 8-bit or 16-bit integers.
        ignore: The outputs to skip, by position or key.
        multinomial: The outputs that are random draws [batch, samples], by position or key. For
            these, `expected` holds the logits [batch, classes] that their frequencies must follow.
        frequency_tolerance: The maximum difference between a class's frequency and probability.

    Returns:
        A `Comparison`, which is truthy if every output passed.

    Raises:
        InputError: A tolerance is negative or not finite, a side holds no arrays, the sides have
            different outputs, or `ignore` or `multinomial` names an unknown output.
    """
    tolerances = {
        "atol": atol,
        "rtol": rtol,
        "steps": steps,
        "frequency_tolerance": frequency_tolerance,
    }
    for name, tolerance in tolerances.items():
        if not 0 <= (tolerance or 0) < np.inf:
            raise InputError(f"A tolerance must be finite and >= 0, got {name}={tolerance}.")
    pairs = _pair_outputs(_read_outputs(actual), _read_outputs(expected))
    if unknown_keys := {*ignore, *multinomial} - {*pairs, *range(len(pairs))}:
        raise InputError(f"There is no output {unknown_keys.pop()!r}. There are: {list(pairs)}.")
    checks = []
    for position, (key, (actual_array, expected_array)) in enumerate(pairs.items()):
        if key in ignore or position in ignore:
            checks.append(OutputCheck(key, True, "ignored"))
        elif key in multinomial or position in multinomial:
            checks.append(
                _compare_distribution(key, actual_array, expected_array, frequency_tolerance)
            )
        elif (actual_array.shape, actual_array.dtype) != (
            expected_array.shape,
            expected_array.dtype,
        ):
            detail = f"the array is {format_spec(actual_array)}, not {format_spec(expected_array)}"
            checks.append(OutputCheck(key, False, "same shape and type", detail=detail))
        elif expected_array.dtype in FLOATS or expected_array.dtype.kind == "c":
            is_low_precision = relaxed or expected_array.dtype in NARROW_FLOATS
            defaults = FLOAT16_TOLERANCE if is_low_precision else FLOAT32_TOLERANCE
            bounds = (defaults[0] if atol is None else atol, defaults[1] if rtol is None else rtol)
            checks.append(_compare_floats(key, actual_array, expected_array, *bounds))
        else:
            is_quantized = expected_array.dtype.kind in "iu" and expected_array.dtype.itemsize <= 2
            checks.append(
                _compare_integers(key, actual_array, expected_array, steps if is_quantized else 0)
            )
    return Comparison(checks)


def _read_outputs(outputs: Any) -> dict[OutputKey, np.ndarray]:
    outputs = getattr(outputs, "outputs", outputs)
    if (
        isinstance(outputs, list | tuple)
        and outputs
        and all(hasattr(item, "dtype") for item in outputs)
    ):
        outputs = dict(enumerate(outputs))
    arrays = outputs if isinstance(outputs, Mapping) else {0: outputs}
    if not arrays or not all(isinstance(item, np.ndarray | np.generic) for item in arrays.values()):
        raise InputError("Give a run's result, an array, or a list or a mapping of arrays.")
    return {key: np.asarray(x, x.dtype.newbyteorder("=")) for key, x in arrays.items()}


def _pair_outputs(
    actual: dict[OutputKey, np.ndarray], expected: dict[OutputKey, np.ndarray]
) -> dict[OutputKey, tuple[np.ndarray, np.ndarray]]:
    """Pair outputs by name if both sides have names, else by position."""
    are_named = all(isinstance(key, str) for key in (*actual, *expected))
    if len(actual) != len(expected) or (are_named and actual.keys() != expected.keys()):
        raise InputError(f"The outputs are {list(actual)}, but {list(expected)} were expected.")
    expected_arrays = [expected[key] for key in (actual if are_named else expected)]
    return {key: (actual[key], other) for key, other in zip(actual, expected_arrays, strict=True)}


def _compare_floats(
    key: OutputKey, actual: np.ndarray, expected: np.ndarray, atol: float, rtol: float
) -> OutputCheck:
    wide_dtype = np.complex128 if expected.dtype.kind == "c" else np.float64
    a, b = actual.astype(wide_dtype), expected.astype(wide_dtype)
    with np.errstate(invalid="ignore"):
        errors = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
    is_mismatch = ~np.isclose(a, b, rtol, atol, equal_nan=True)
    return _make_check(
        key, f"within {atol:.3g} + {rtol:.3g} × |expected|", actual, expected, errors, is_mismatch
    )


def _compare_integers(
    key: OutputKey, actual: np.ndarray, expected: np.ndarray, steps: int
) -> OutputCheck:
    errors = np.abs(actual.astype(np.float64) - expected)
    is_mismatch = errors > steps if steps else actual != expected
    rule = f"within {format_count(steps, 'step')}" if steps else "equal"
    return _make_check(key, rule, actual, expected, errors, is_mismatch)


def _compare_distribution(
    key: OutputKey, draws: np.ndarray, logits: np.ndarray, tolerance: float
) -> OutputCheck:
    rule = f"frequencies within {tolerance:g}"
    has_valid_shape = draws.ndim == logits.ndim == 2 and len(draws) == len(logits) and draws.size
    if not (
        has_valid_shape
        and draws.dtype.kind in "iu"
        and 0 <= draws.min() <= draws.max() < logits.shape[1]
    ):
        detail = f"{format_spec(draws)} are not draws from the classes of {format_spec(logits)}"
        return OutputCheck(key, False, rule, detail=detail)
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    expected = weights / weights.sum(axis=1, keepdims=True)
    actual = (
        np.stack([np.bincount(row, minlength=logits.shape[1]) for row in draws]) / draws.shape[1]
    )
    errors = np.abs(actual - expected)
    return _make_check(key, rule, actual, expected, errors, ~(errors <= tolerance))


def _make_check(
    key: OutputKey,
    rule: str,
    actual: np.ndarray,
    expected: np.ndarray,
    errors: Any,
    is_mismatch: Any,
) -> OutputCheck:
    mismatch_count, detail = int(np.sum(is_mismatch)), ""
    if mismatch_count:
        worst_offset = np.argmax(np.where(is_mismatch, errors, -1))
        index = tuple(map(int, np.unravel_index(worst_offset, actual.shape)))
        detail = (
            f"{mismatch_count:,} of {actual.size:,} are not {rule}; "
            f"the worst, at {list(index)}, is {actual[index]!s} for {expected[index]!s}"
        )
    return OutputCheck(
        key, not mismatch_count, rule, float(np.max(errors, initial=0)), mismatch_count, detail
    )
