"""The converter's IR: a dataflow graph of terms, which rules rewrite bottom-up.

A term's `op` is a core op, or one that TFLite has as a whole, such as "softmax". Operands of an
elementwise term have the rank of its result.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from workbench.core.op_definition import CORE_OPS
from workbench.core.shape_checks import replace_dim
from workbench.graph import Op, Quantization, Shape, Tensor

CONVOLUTIONS = ("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d")
VIEWS = ("reshape", "transpose")
# Ops whose result consists of elements of their data operands, and so keeps their quantization.
SCALE_PRESERVING_OPS = frozenset(
    """broadcast clamp concat depth_to_space gather max_pool2d maximum minimum mirror_pad pad
    reduce_max reduce_min reshape resize_nearest reverse slice space_to_depth take tile
    transpose""".split()  # noqa: SIM905
)


class SourceTensor(NamedTuple):
    """A tensor of the source model that equals a term reshaped to `shape`, then transposed."""

    tensor: Tensor
    shape: Shape
    perms: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Term:
    """One op and its result.

    Attributes:
        data: The values of a "constant".
        origin: The source op that the term was made for.
        source: The source tensor with the same values, if there is one.
        use_count: The number of operands and graph outputs that are this term. During a rewrite
            it is approximate, so a rule may rely on it for efficiency, but not for correctness.
    """

    op: str
    inputs: tuple[Term, ...]
    shape: Shape
    dtype: np.dtype
    attributes: dict[str, Any] = field(default_factory=dict)
    quantization: Quantization | None = None
    data: np.ndarray | None = None
    origin: Op | None = None
    source: SourceTensor | None = None
    use_count: int = 1

    @property
    def data_inputs(self) -> tuple[Term, ...]:
        """The operands, except indices."""
        return self.inputs[:1] if self.op in ("take", "gather") else self.inputs

    def derive(self, *inputs: Term, shape: Shape | None = None, **attributes: Any) -> Term:
        """Return the same op with other `inputs`, if any are given, and updated `attributes`."""
        return Term(
            self.op,
            inputs or self.inputs,
            self.shape if shape is None else shape,
            self.dtype,
            self.attributes | attributes,
            self.quantization,
            origin=self.origin,
        )

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype} {self.shape}>"


# Returns a term with the same values, or None if it does not apply.
Rule = Callable[[Term], Term | None]


class RuleSet:
    """Rules by the op that they apply to, in the order in which they are tried."""

    def __init__(self) -> None:
        self._rules: dict[str, list[Rule]] = {}

    def register(self, *op_names: str) -> Callable[[Rule], Rule]:
        def add_rule(rule: Rule) -> Rule:
            for name in op_names:
                self._rules.setdefault(name, []).append(rule)
            return rule

        return add_rule

    def __call__(self, term: Term) -> Term | None:
        for rule in self._rules.get(term.op, ()):
            if replacement := rule(term):
                return replacement
        return None


@dataclass
class TermGraph:
    """`terms` are in execution order."""

    inputs: list[Term]
    outputs: list[Term]
    terms: list[Term]

    def eliminate_dead_terms(self) -> None:
        """Remove the terms that no output depends on, and count the uses of the rest."""
        for term in self.terms:
            term.use_count = 0
        for term in self.outputs:
            term.use_count += 1
        for term in reversed(self.terms):
            for operand in term.inputs if term.use_count else ():
                operand.use_count += 1
        self.terms = [term for term in self.terms if term.use_count or term.op == "input"]

    def rewrite(self, rule: Rule) -> None:
        """Apply `rule` to every term, operands first, and again to the terms that it creates."""
        results: dict[Term, Term] = {}
        ordered: list[Term] = []

        def visit(term: Term, origin: Op | None) -> Term:
            if term in results:
                return results[term]
            term.origin = term.origin or origin
            term.inputs = tuple([visit(operand, term.origin) for operand in term.inputs])
            if term.op in SCALE_PRESERVING_OPS:
                term.quantization = term.inputs[0].quantization or term.quantization
            if replacement := rule(term):
                replacement.use_count += term.use_count - 1
                replacement.source = replacement.source or term.source
                if replacement not in results and replacement.dtype == term.dtype:
                    replacement.quantization = replacement.quantization or term.quantization
                results[term] = visit(replacement, term.origin)
            else:
                results[term] = term
                ordered.append(term)
            return results[term]

        for term in self.terms:
            visit(term, None)
        self.outputs = [visit(term, None) for term in self.outputs]
        self.terms = ordered
        self.eliminate_dead_terms()

    def get_consumers(self) -> dict[Term, list[Term]]:
        consumers: dict[Term, list[Term]] = {term: [] for term in self.terms}
        for term in self.terms:
            for operand in term.inputs:
                consumers[operand].append(term)
        return consumers


def make_constant(values: Any, dtype: Any = None, quantization: Quantization | None = None) -> Term:
    data = np.asarray(values, dtype)
    return Term("constant", (), data.shape, data.dtype, quantization=quantization, data=data)


def get_scalar(term: Term) -> Any:
    """Return the value of a constant with one element, or None for any other term."""
    return term.data.item() if term.data is not None and term.data.size == 1 else None


def apply_elementwise(op: str, *operands: Any, dtype: Any = None, **attributes: Any) -> Term:
    """Broadcast `operands`. Numbers, arrays and the result default to the last term's dtype."""
    last = next(x for x in reversed(operands) if isinstance(x, Term))
    terms = [x if isinstance(x, Term) else make_constant(x, last.dtype) for x in operands]
    shape = np.broadcast_shapes(*(x.shape for x in terms))
    inputs = tuple(reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape) for x in terms)
    return Term(op, inputs, shape, np.dtype(dtype or last.dtype), attributes)


def apply_reduction(op: str, x: Term, axes: Iterable[int]) -> Term:
    """Reduce `axes` to size 1."""
    axes = tuple(sorted(axes))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Term(op, (x,), shape, x.dtype, {"axes": axes})


def cast(x: Term, dtype: Any) -> Term:
    """Convert as C does: a float is truncated, and an integer wraps."""
    return x if x.dtype == dtype else Term("convert", (x,), x.shape, np.dtype(dtype))


def reshape(x: Term, shape: Sequence[int]) -> Term:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if x.data is not None:
        return make_constant(x.data.reshape(shape), quantization=x.quantization)
    return Term("reshape", (x,), shape, x.dtype, quantization=x.quantization)


def transpose(x: Term, perms: Sequence[int]) -> Term:
    if list(perms) == sorted(perms):
        return x
    if x.data is not None:
        return make_constant(x.data.transpose(perms), quantization=x.quantization)
    shape = tuple(x.shape[axis] for axis in perms)
    return Term("transpose", (x,), shape, x.dtype, {"perms": tuple(perms)}, x.quantization)


def slice_axes(x: Term, ranges: Mapping[int, range]) -> Term:
    """Select the indices `ranges[axis]` along each of the listed axes."""
    selected = tuple(ranges.get(axis, range(size)) for axis, size in enumerate(x.shape))
    selected = tuple(r if len(r) > 1 else range(r.start, r.start + len(r)) for r in selected)
    if selected == tuple(map(range, x.shape)):
        return x
    shape = tuple(map(len, selected))
    if x.data is not None:
        return make_constant(x.data[np.ix_(*selected)], quantization=x.quantization)
    return Term("slice", (x,), shape, x.dtype, {"ranges": selected}, x.quantization)


def concatenate(parts: Sequence[Term], axis: int) -> Term:
    """Concatenate the non-empty `parts`."""
    parts = [part for part in parts if part.shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = replace_dim(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Term("concat", tuple(parts), shape, parts[0].dtype, {"axis": axis})


def take(x: Term, indices: Term, axis: int) -> Term:
    """Select along `axis` by a vector of indices."""
    shape = replace_dim(x.shape, axis, indices.shape[0])
    return Term("take", (x, indices), shape, x.dtype, {"axis": axis}, x.quantization)


def pad(x: Term, padding: Iterable[Sequence[int]], value: float) -> Term:
    padding = tuple(map(tuple, padding))
    shape = tuple(size + sum(sides) for size, sides in zip(x.shape, padding, strict=True))
    attributes = {"padding": padding, "value": value}
    return x if shape == x.shape else Term("pad", (x,), shape, x.dtype, attributes, x.quantization)


def evaluate_term(term: Term, arrays: dict[Term, np.ndarray]) -> np.ndarray:
    """Compute `term`, which consists of core ops, from `arrays`. Results are added to `arrays`."""
    if term.data is not None:
        return term.data
    if term not in arrays:
        operands = [evaluate_term(operand, arrays) for operand in term.inputs]
        attributes = dict(term.attributes)
        if term.op == "reshape":
            arrays[term] = operands[0].reshape(term.shape)
        elif axes := attributes.pop("axes", None):
            for axis in axes:
                operands = [CORE_OPS[term.op](*operands, axis=axis)]
            arrays[term] = operands[0]
        else:
            arrays[term] = CORE_OPS[term.op](*operands, **attributes)
    return arrays[term]
