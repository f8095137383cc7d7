"""TOSA's REQUIREs: runtime checks on values. If one fails, the op's result is unpredictable.

Each check takes a core op's arguments and is written in core ops, so one definition is computed on
arrays, compiled by a backend, and proved by range analysis. Out-of-range indices and division by
zero are left to the kernels, which reject them in every format.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, FLOATS, INT8, INT16, INT32, INT64, INTEGERS
from workbench.core.graph import Check, Condition, Node, Operand, Value
from workbench.core.op_definition import CoreOp
from workbench.core.range_analysis import get_range, propagate_ranges

Conditions = Iterator[Condition]


def _make_condition(predicate: Operand, cause: str) -> Condition:
    return Condition(predicate, f"{cause}, so the result is unpredictable (a TOSA REQUIRE).")


def require_predictable(predicate: Any, cause: str) -> None:
    _make_condition(np.asarray(predicate), cause).verify()


def is_proved(check: Check, operands: Sequence[Any], attributes: dict[str, Any]) -> bool:
    """Return whether `check` passes for all values in the ranges of `operands`."""
    trace: list[Node] = []
    # Make a constant first operand symbolic too: computing on it would cost as much as the op.
    symbolic_operands = [
        Value(x.shape, x.dtype, trace, get_range(x)) if isinstance(x, Value) or not index else x
        for index, x in enumerate(operands)
    ]
    conditions = list(check(*symbolic_operands, **attributes))
    propagate_ranges(trace)
    return all(get_range(condition.predicate)[0] for condition in conditions)


def _make_range_condition(values: Operand, low: Any, high: Any, cause: str) -> Condition:
    predicate = ops.logical_and(ops.greater_equal(values, low), ops.greater_equal(high, values))
    return _make_condition(predicate, cause)


def _make_overflow_condition(values: Operand, bits: int, subject: str) -> Condition:
    limit = 1 << (bits - 1)
    return _make_range_condition(values, -limit, limit - 1, f"{subject} overflows int{bits}")


def _to_int64(operand: Operand) -> Operand:
    return compose.cast(operand, INT64)


def _make_overflow_check(op: CoreOp, subject: str) -> Check:
    def check(*operands: Operand, **attributes: Any) -> Conditions:
        if operands[0].dtype == INT32:
            yield _make_overflow_condition(op(*map(_to_int64, operands), **attributes), 32, subject)

    return check


def _make_accumulator_check(op: CoreOp) -> Check:
    def check(
        input: Operand, weight: Operand, bias: Operand | None = None, **attributes: Any
    ) -> Conditions:
        if input.dtype in (INT8, INT16):
            # Wraparound is undetectable in the result, so recompute with a wider accumulator.
            bits = 32 if input.dtype == INT8 else 48
            sums = op(compose.cast(input, INT16), weight, **attributes)
            yield _make_overflow_condition(sums, bits, "a sum of products")
            if bias is not None:
                yield _make_overflow_condition(
                    ops.add(*compose.align_ranks(sums, _to_int64(bias))), bits, "a sum of products"
                )

    return check


def _apply_scale(values: Operand, multiplier: Operand, shift: Any) -> Operand:
    a, b, shift = compose.align_ranks(
        _to_int64(values), _to_int64(multiplier), np.asarray(shift, INT64)
    )
    return ops.arithmetic_right_shift(ops.mul(a, b), shift, round=True)


def _check_mul(a: Operand, b: Operand, *, shift: int) -> Conditions:
    if shift:
        yield _make_overflow_condition(_apply_scale(a, b, shift), 32, "a shifted product")


def _check_shift(a: Operand, b: Operand, **_: Any) -> Conditions:
    maximum = 8 * a.dtype.itemsize - 1
    yield _make_range_condition(b, 0, maximum, f"a shift is not within 0 to {maximum}")


def _check_pow(a: Operand, b: Operand) -> Conditions:
    a, b = compose.cast(a, FLOAT32), compose.cast(b, FLOAT32)
    maximum = np.finfo(FLOAT32).max
    for operand in (a, b):
        yield _make_range_condition(
            operand, -maximum, maximum, "a base or an exponent is not finite"
        )
    yield _make_condition(ops.greater_equal(a, 0), "a base is negative")
    positive = ops.logical_or(ops.greater(a, 0), ops.greater(b, 0))
    yield _make_condition(positive, "zero is raised to a power that is not positive")


def _check_cast(input: Operand, *, dtype: np.dtype) -> Conditions:
    if input.dtype in FLOATS and dtype in INTEGERS:
        yield _make_condition(ops.equal(input, input), "a NaN is cast to an integer")


def _check_table(input: Operand, table: Operand) -> Conditions:
    if input.dtype == INT16:
        entries = ops.reshape(compose.cast(table, INT32), shape=(1, 513, 1))
        lower_entries, upper_entries = (
            ops.slice(entries, start=(0, index, 0), size=(1, 512, 1)) for index in (0, 1)
        )
        flat = ops.reshape(compose.cast(input, INT32), shape=(1, input.size))
        slopes = ops.gather(
            ops.sub(upper_entries, lower_entries), ops.add(ops.arithmetic_right_shift(flat, 7), 256)
        )
        yield _make_overflow_condition(
            slopes, 16, "the difference between two adjacent table entries"
        )


def _check_scatter(values: Operand, indices: Operand, input: Operand) -> Conditions:
    """Detect repeated indices: scatter each row's number, then gather and compare."""
    row_numbers = np.arange(indices.size, dtype=INT32).reshape(*indices.shape, 1)
    written = ops.scatter(np.zeros((*values.shape[:2], 1), INT32), indices, row_numbers)
    yield _make_condition(
        ops.equal(ops.gather(written, indices), row_numbers), "an index is written twice"
    )


def check_scale(multiplier: Any, shift: Any, scale32: bool) -> None:
    multiplier, shift = np.asarray(multiplier, INT64), np.asarray(shift, INT64)
    require_predictable(multiplier >= 0, "a multiplier is negative")
    _make_overflow_condition(multiplier, 32 if scale32 else 16, "a multiplier").verify()
    require_predictable((shift >= 2) & (shift <= 62), "a shift is not within 2 to 62")


def make_rescale_check(scale32: bool) -> Check:
    def check(
        input: Operand, *, multiplier: Any, shift: Any, input_zp: int, **_: Any
    ) -> Conditions:
        values = ops.sub(_to_int64(input), input_zp)
        if scale32:
            limit = compose.align_ranks(values, np.asarray(1 << (np.asarray(shift, INT64) - 1)))[1]
            cause = "a value to rescale is outside ±2**(shift - 1)"
            yield _make_range_condition(values, ops.negate(limit), ops.sub(limit, 1), cause)
        else:
            yield _make_overflow_condition(values, 48, "a value to rescale")
            yield _make_overflow_condition(
                _apply_scale(values, np.asarray(multiplier), shift), 32, "a rescaled value"
            )

    return check


_ACCUMULATING_OPS = (ops.conv2d, ops.conv3d, ops.depthwise_conv2d, ops.transpose_conv2d, ops.matmul)

RUNTIME_CHECKS: dict[CoreOp, Check] = {
    **{op: _make_accumulator_check(op) for op in _ACCUMULATING_OPS},
    ops.abs: _make_overflow_check(ops.abs, "a magnitude"),
    ops.add: _make_overflow_check(ops.add, "a sum"),
    ops.arithmetic_right_shift: _check_shift,
    ops.cast: _check_cast,
    ops.intdiv: _make_overflow_check(ops.intdiv, "a quotient"),
    ops.logical_left_shift: _check_shift,
    ops.logical_right_shift: _check_shift,
    ops.mul: _check_mul,
    ops.negate: _make_overflow_check(ops.negate, "a negation"),
    ops.pow: _check_pow,
    ops.reduce_sum: _make_overflow_check(ops.cumsum, "a sum"),
    ops.scatter: _check_scatter,
    ops.sub: _make_overflow_check(ops.sub, "a difference"),
    ops.table: _check_table,
}
