"""Sums of int32 that wrap around, from the hardware's saturating arithmetic on 16-bit digits."""

from workbench.backends.npu.lowering.builder import LayerBuilder, get_operands
from workbench.core import compose, ops
from workbench.core.dtypes import INT32
from workbench.core.graph import Node, Operand

_DIGIT_BITS = 16
_RADIX = 1 << _DIGIT_BITS
_MAX_TERM_COUNT = 1 << 14  # of one reduction, so that the digits of two sum within int32


def expand_wrapping_sum(builder: LayerBuilder, node: Node) -> Operand | None:
    """Rewrite a reduce_sum that may overflow, or the add of its bias; None for any other node."""
    if node.output.dtype != INT32 or node.check or not builder.may_overflow(node):
        return None
    terms = get_operands(node) if node.op.name == "add" else [node.output]
    if not any(_find_reduction(builder, term) for term in terms):
        return None
    (high, low), *others = (_sum_digits(builder, term) for term in terms)
    for other_high, other_low in others:
        high, low = ops.add(high, other_high), ops.add(low, other_low)
    carry = _shift_right(ops.sub(low, _RADIX // 2))  # rounds `low` down
    high, low = ops.add(high, carry), ops.sub(low, ops.mul(carry, _RADIX))
    wrapped_high = ops.sub(high, ops.mul(_shift_right(high), _RADIX))
    return ops.add(ops.mul(wrapped_high, _RADIX), low)


def _find_reduction(builder: LayerBuilder, term: Operand) -> Node | None:
    while reshapes := builder.match_chain(term, "reshape"):
        (term,) = get_operands(reshapes[0])
    nodes = builder.match_chain(term, "reduce_sum")
    is_short = nodes and get_operands(nodes[0])[0].size <= _MAX_TERM_COUNT * term.size
    return nodes[0] if is_short else None


def _sum_digits(builder: LayerBuilder, term: Operand) -> list[Operand]:
    """Return `high` and `low`, where `high * 2**16 + low` equals `term` modulo 2**32."""
    reduction = _find_reduction(builder, term)
    x = get_operands(reduction)[0] if reduction else term
    high = _shift_right(x)
    half = ops.mul(high, _RADIX // 2)  # `high` may be 2**15, whose whole product would saturate
    digits = [high, ops.sub(ops.sub(x, half), half)]
    if reduction is None:
        return digits
    sums = (ops.reduce_sum(digit, **reduction.attributes) for digit in digits)
    return [compose.reshape(item, term.shape) for item in sums]


def _shift_right(x: Operand) -> Operand:
    return ops.arithmetic_right_shift(x, _DIGIT_BITS, round=True)
