"""Lowers Einsum to one batched matrix product for each operand after the first."""

import math
import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from workbench.core import compose, ops
from workbench.core.graph import Operand
from workbench.errors import InvalidModelError
from workbench.formats.onnx.lowerings.layout import permute
from workbench.formats.onnx.lowerings.operands import get_operand
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import LazyOperand

# An operand, and a label for each axis.
LabelledOperand = tuple[Operand, list[str]]


@lowers("Einsum")
def lower_einsum(ctx: LoweringContext) -> LazyOperand:
    left, arrow, right = ctx.get_attribute("equation").replace(" ", "").partition("->")
    operands = [get_operand(ctx, position) for position in range(len(ctx.op.inputs))]
    terms = [
        (x, _parse_labels(term, x.ndim)) for x, term in zip(operands, left.split(","), strict=True)
    ]
    counts = Counter(label for _, labels in terms for label in labels)
    ellipsis_rank = sum(label.startswith(".") for label in counts)
    if not arrow:
        right = "..." + "".join(sorted(c for c, n in counts.items() if n == 1 and c.isalpha()))
    output_labels = _parse_labels(
        right, len(right.replace("...", "")) + ellipsis_rank * ("..." in right)
    )
    result, *others = map(_take_diagonals, terms)
    for count, other in enumerate(others, 1):
        remaining_labels = {label for _, labels in others[count:] for label in labels}
        result = _contract(result, other, remaining_labels | set(output_labels))
    x, labels = _sum_dead_labels(result, output_labels)
    return permute(x, [labels.index(label) for label in output_labels])


def _parse_labels(term: str, rank: int) -> list[str]:
    """Return the label of each axis. Ellipsis axes are numbered from the last, to broadcast."""
    if not re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term):
        raise InvalidModelError(f"{term!r} is not an einsum term.")
    head, dots, tail = term.partition("...")
    spanned = range(rank - len(head + tail) if dots else 0, 0, -1)
    labels = [*head, *(f".{index}" for index in spanned), *tail]
    if len(labels) != rank:
        raise InvalidModelError(f"{term!r} does not label {rank} axes.")
    return labels


def _transpose_to(term: LabelledOperand, order: list[str]) -> Operand:
    return compose.transpose(term[0], [term[1].index(label) for label in order])


def _take_diagonals(term: LabelledOperand) -> LabelledOperand:
    x, labels = term
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        rest = [axis for axis in range(x.ndim) if axis not in pair]
        x = compose.transpose(x, rest + pair)
        size = x.shape[-1]
        if x.shape[-2] != size:
            raise InvalidModelError(
                f"the axes labelled {repeated[0]} must have equal sizes, got {x.shape[-2:]}."
            )
        flat = compose.reshape(x, (*x.shape[:-2], size * size))
        x, labels = (
            compose.slice_axes(flat, {-1: slice(0, None, size + 1)}),
            [labels[a] for a in rest + pair[:1]],
        )
    return x, labels


def _sum_dead_labels(term: LabelledOperand, live_labels: Collection[str]) -> LabelledOperand:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in live_labels]
    return compose.reduce_axes(ops.reduce_sum, x, axes, False), [
        c for c in labels if c in live_labels
    ]


def _contract(a: LabelledOperand, b: LabelledOperand, live_labels: set[str]) -> LabelledOperand:
    a, b = (
        _sum_dead_labels(a, live_labels | set(b[1])),
        _sum_dead_labels(b, live_labels | set(a[1])),
    )
    batch = [label for label in a[1] if label in b[1] and label in live_labels]
    inner = [label for label in a[1] if label not in live_labels]
    rows, columns = ([label for label in x[1] if label not in y[1]] for x, y in ((a, b), (b, a)))
    left, right = _transpose_to(a, batch + rows + inner), _transpose_to(b, batch + inner + columns)
    outer = left.shape[len(batch) :][: len(rows)], right.shape[len(batch) + len(inner) :]
    depth = np.broadcast_shapes(
        left.shape[len(batch + rows) :], right.shape[len(batch) :][: len(inner)]
    )

    def to_matrices(x: Operand, height: tuple[int, ...], width: tuple[int, ...]) -> Operand:
        stack = x.shape[: len(batch)]
        broadcast = compose.broadcast_to(x, (*stack, *height, *width))
        return compose.reshape(broadcast, (*stack, math.prod(height), math.prod(width)))

    sums = ops.matmul(to_matrices(left, outer[0], depth), to_matrices(right, depth, outer[1]))
    sums = compose.reshape(compose.cast(sums, left.dtype), (*sums.shape[:-2], *outer[0], *outer[1]))
    return sums, batch + rows + columns
