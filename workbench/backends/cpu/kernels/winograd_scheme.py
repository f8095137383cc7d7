"""The matrices of Winograd's minimal filtering along one axis, and the code that applies them.

F(m, r) computes m outputs of a filter with r taps from m + r - 1 products, one for each of as many
interpolation points. A longer or strided filter is cut into segments whose taps are one stride
apart. All segments use the same points, so their products are summed before the output transform.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from workbench.backends.llvm.builder import Register

_FINITE_POINTS = (0, 1, -1, 2, -2, 3, -3)  # the last point is infinity
Matrix = tuple[tuple[float, ...], ...]


class WinogradScheme(NamedTuple):
    """`multiple × outputs = results @ sums`, and each point's sum adds its own range of terms.

    The terms are `(weights @ filter) × (inputs @ window)`.
    """

    inputs: Matrix  # [terms, window]
    weights: Matrix  # [terms, taps]
    results: Matrix  # [outputs, points]
    term_starts: tuple[int, ...]  # the index of each point's first term, then the term count
    multiple: int
    stride: int

    @property
    def output_count(self) -> int:
        return len(self.results)

    @property
    def point_count(self) -> int:
        return len(self.results[0])

    @property
    def tap_count(self) -> int:
        return len(self.weights[0])

    @property
    def term_count(self) -> int:
        return len(self.inputs)


def _list_segment_terms(output_count: int, tap_count: int) -> list[tuple[int, list, list]]:
    """Return (point index, input factors, tap factors) for each product. Infinity has index -1."""
    points = _FINITE_POINTS[: output_count + tap_count - 2]
    terms = []
    for index, point in enumerate(points):
        others = [other for other in points if other != point]
        denominator = math.prod(point - other for other in others)
        sign = 1 if denominator > 0 else -1
        inputs = [sign * int(factor) for factor in np.atleast_1d(np.poly(others))[::-1]]
        taps = [Fraction(point**tap, abs(denominator)) for tap in range(tap_count)]
        terms.append((index, inputs, taps))
    last_tap = [Fraction(tap == tap_count - 1) for tap in range(tap_count)]
    return [*terms, (-1, [int(factor) for factor in np.poly(points)[::-1]], last_tap)]


@cache
def make_scheme(
    output_count: int, max_segment_taps: int, tap_count: int, stride: int, is_integer: bool
) -> WinogradScheme:
    """Return the scheme for a filter of `tap_count`. With `is_integer`, it has no fractions."""
    segments = [
        range(phase, tap_count, stride)[first : first + max_segment_taps]
        for phase in range(stride)
        for first in range(0, len(range(phase, tap_count, stride)), max_segment_taps)
    ]
    # The output transform takes points in ± pairs, so the last finite point may have no term.
    points = _FINITE_POINTS[: (output_count + len(segments[0]) - 2) | 1]
    window_size = (output_count - 1) * stride + tap_count
    terms = sorted(
        (
            (index % (len(points) + 1), segment.start, inputs, taps)
            for segment in segments
            for index, inputs, taps in _list_segment_terms(output_count, len(segment))
        ),
        key=lambda term: term[0],
    )
    multiple = (
        math.lcm(*(tap.denominator for *_, taps in terms for tap in taps)) if is_integer else 1
    )
    shifted_factor = multiple & -multiple  # moved from infinity's weights, to keep them in 16 bits

    def spread(factors: Sequence[float], start: int, size: int) -> tuple[float, ...]:
        by_index = dict(zip(range(start, size, stride), factors, strict=False))
        return tuple(by_index.get(index, 0) for index in range(size))

    scales = [multiple] * len(points) + [multiple // shifted_factor]
    return WinogradScheme(
        tuple(spread(inputs, start, window_size) for _, start, inputs, _ in terms),
        tuple(
            spread([float(tap * scales[index]) for tap in taps], start, tap_count)
            for index, start, _, taps in terms
        ),
        tuple(
            (*(point**output for point in points), shifted_factor * (output == output_count - 1))
            for output in range(output_count)
        ),
        tuple(sum(index < point for index, *_ in terms) for point in range(len(points) + 2)),
        multiple,
        stride,
    )


def _emit_linear_combination(terms: Sequence[tuple[float, Register]]) -> Register:
    (factor, total), *other_terms = sorted(
        terms, key=lambda term: (term[0] != 1, abs(term[0]) == 1)
    )
    total = total if factor == 1 else total * factor
    for factor, value in other_terms:
        if abs(factor) == 1:
            total = total + value if factor > 0 else total - value
        else:
            total += value * factor
    return total


def emit_input_transform(factors: Sequence[float], window: Sequence[Register]) -> Register:
    """Emit one term's `factors @ window`. The terms of two points ±p share their partial sums."""
    terms = [(factor, value) for factor, value in zip(factors, window, strict=True) if factor]
    partial_sums = []
    for half in filter(None, (terms[::2], terms[1::2])):
        divisor = math.gcd(*(int(factor) for factor, _ in half)) * (1 if half[-1][0] > 0 else -1)
        reduced = [(factor // divisor, value) for factor, value in half]
        partial_sums.append((divisor, _emit_linear_combination(reduced)))
    return _emit_linear_combination(partial_sums)


def emit_output_transform(scheme: WinogradScheme, sums: Sequence[Register]) -> list[Register]:
    """Emit `scheme.results @ sums`, from the sums and the differences of each two points ±p."""
    outputs = []
    for power, row in enumerate(scheme.results):
        terms = [(row[i], sums[i]) for i in (0, -1) if row[i]]
        for i in range(1, len(sums) - 1, 2):
            terms.append((row[i], sums[i] - sums[i + 1] if power % 2 else sums[i] + sums[i + 1]))
        outputs.append(_emit_linear_combination(terms))
    return outputs


def emit_exact_division(total: Register, divisor: int) -> Register:
    """Divide a wrapped `total` exactly: by the odd part's modular inverse, then a shift."""
    if divisor == 1:
        return total
    power_of_two = divisor & -divisor
    return (total * pow(divisor // power_of_two, -1, 2**32)) >> int(math.log2(power_of_two))
