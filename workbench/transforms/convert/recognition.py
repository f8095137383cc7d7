"""Recognition of activations and softmaxes in their decompositions, however they are spelled."""

from collections.abc import Callable
from functools import partial

import numpy as np

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32
from workbench.core.graph import Operand
from workbench.transforms.convert.terms import (
    RuleSet,
    Term,
    apply_elementwise,
    evaluate_term,
    get_scalar,
)

# The activations that TFLite has as one op.
ACTIVATION_FUNCTIONS: dict[str, Callable[[Operand], Operand]] = {
    "sigmoid": ops.sigmoid,
    "tanh": ops.tanh,
    "hard_swish": compose.hard_swish,
    "elu": compose.elu,
    "gelu": compose.gelu,
    "gelu_tanh": partial(compose.gelu, approximate=True),
}
_NONLINEAR_OPS = {"clamp", "erf", "exp", "maximum", "minimum", "tanh"}
_POINTWISE_OPS = {"add", "div", "greater", "mul", "negate", "reciprocal", "select", "sub"}
_POINTWISE_OPS |= _NONLINEAR_OPS
_MAX_REGION_SIZE = 12
_MAGNITUDES = np.concatenate([np.linspace(0, 8, 129), np.logspace(-4, 12, 33)])
_PROBES = np.concatenate([_MAGNITUDES, -_MAGNITUDES]).astype(FLOAT32)

recognize = RuleSet()


def _is_reduction_of(term: Term, op: str, x: Term) -> bool:
    return term.op == op and term.inputs[0] is x and len(term.attributes["axes"]) == 1


@recognize.register("div", "mul")
def _recognize_softmax(term: Term) -> Term | None:
    exponentials, total = term.inputs
    if term.op == "mul" and total.op == "reciprocal":
        total = total.inputs[0]
    elif term.op == "mul":
        return None
    if exponentials.op != "exp" or not _is_reduction_of(total, "reduce_sum", exponentials):
        return None
    (x,) = exponentials.inputs
    if x.op == "sub":
        logits, shift = x.inputs
        if _is_reduction_of(shift, "reduce_max", logits) and shift.attributes == total.attributes:
            x = logits
    return apply_elementwise("softmax", x, axis=total.attributes["axes"][0], beta=1.0)


@recognize.register("mul")
def _recognize_division(term: Term) -> Term | None:
    """TOSA has no float division, and multiplies by a reciprocal."""
    a, b = term.inputs
    is_quotient = b.op == "reciprocal" and b.use_count == 1
    return apply_elementwise("div", a, b.inputs[0]) if is_quotient else None


def _find_pointwise_arguments(term: Term, depth: int = 0) -> list[Term]:
    """Return the terms of which `term` is a pointwise function, from `term` itself backward."""
    if term.op not in _POINTWISE_OPS or depth > _MAX_REGION_SIZE // 2:
        return [term]
    operands = [x for x in term.inputs if get_scalar(x) is None]
    if not operands or any(x.data is not None or x.shape != term.shape for x in operands):
        return [term]
    first, *others = (_find_pointwise_arguments(x, depth + 1) for x in dict.fromkeys(operands))
    return [term, *(x for x in first if all(x in other for other in others))]


def _list_region(term: Term, argument: Term) -> set[Term]:
    region, pending = set(), [term]
    while pending:
        if (current := pending.pop()) is not argument and current not in region:
            region.add(current)
            pending += current.inputs
    return region


@recognize.register("mul", "div", "select", "add", "reciprocal")
def _recognize_activation(term: Term) -> Term | None:
    """Compare a function of one term with each activation, at probes and at its own constants."""
    if term.dtype != FLOAT32:
        return None
    for x in _find_pointwise_arguments(term)[1:]:
        region = _list_region(term, x)
        if x.dtype != FLOAT32 or _NONLINEAR_OPS.isdisjoint(member.op for member in region):
            continue
        constants = [get_scalar(member) for member in region if member.data is not None]
        probes = np.concatenate([_PROBES, np.outer(constants, (-2, -1, 1, 2)).ravel()], dtype="f4")
        probes = probes[np.abs(probes) < 1e13].reshape((1,) * (len(x.shape) - 1) + (-1,))
        if not x.shape:
            return None
        actual = evaluate_term(term, {x: probes})
        for name, function in ACTIVATION_FUNCTIONS.items():
            if np.allclose(actual, np.asarray(function(probes)), rtol=2e-6, atol=2e-6):
                return apply_elementwise(name, x)
    return None
