"""Common subexpression elimination."""

from collections.abc import Hashable

import numpy as np

from workbench.transforms.convert.terms import Term, TermGraph

_HASHED_ELEMENT_COUNT = 64


def eliminate_common_subexpressions(graph: TermGraph) -> None:
    """Compute once what several terms compute from the same operands."""
    candidates: dict[Hashable, list[Term]] = {}

    def find_equal_term(term: Term) -> Term | None:
        if all(x.data is not None for x in term.inputs):
            return None
        operands = tuple(map(_compute_operand_key, term.inputs))
        key = (term.op, operands, term.shape, term.dtype, term.attributes.get("ranges"))
        earlier_terms = candidates.setdefault(key, [])
        for other in earlier_terms:
            if _has_same_parameters(term, other):
                return other
        earlier_terms.append(term)
        return None

    graph.rewrite(find_equal_term)


def _compute_operand_key(x: Term) -> Hashable:
    """Key a constant by a sample of its values, to avoid comparing all sibling layers."""
    if x.data is None:
        return x
    return x.shape, x.data.flat[:: x.data.size // _HASHED_ELEMENT_COUNT + 1].tobytes()


def _has_same_parameters(term: Term, other: Term) -> bool:
    return (
        term.quantization == other.quantization
        and term.attributes.keys() == other.attributes.keys()
        and all(
            k == "ranges" or np.array_equal(value, other.attributes[k])  # "ranges" is in the key
            for k, value in term.attributes.items()
        )
        and all(
            a is b or (a.quantization == b.quantization and np.array_equal(a.data, b.data))  # type: ignore[arg-type]
            for a, b in zip(term.inputs, other.inputs, strict=True)
        )
    )
