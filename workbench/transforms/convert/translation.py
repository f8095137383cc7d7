"""The converter's pipeline, from a source model to a TFLite network."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.errors import UnsupportedError
from workbench.graph import Network, Op, Signature, Tensor
from workbench.graph.op_lists import group_by_cause
from workbench.transforms.convert import layers  # noqa: F401 - it registers its emit functions
from workbench.transforms.convert.builtins import ELEMENT_DTYPES, EMIT_FUNCTIONS
from workbench.transforms.convert.common_subexpressions import eliminate_common_subexpressions
from workbench.transforms.convert.emitter import Emitter, View
from workbench.transforms.convert.expansion import expand, fuse_activations
from workbench.transforms.convert.importer import LoweredModel, import_terms
from workbench.transforms.convert.integer_kernels import NARROW_DTYPES
from workbench.transforms.convert.interface import NHWC_ORDER, find_nchw_tensors
from workbench.transforms.convert.layout import Layout
from workbench.transforms.convert.layout_assignment import find_preferred_layouts
from workbench.transforms.convert.lifting import lift_integer_kernels
from workbench.transforms.convert.qdq_fusion import convert_uint8_to_int8, fuse_qdq
from workbench.transforms.convert.recognition import recognize
from workbench.transforms.convert.simplification import simplify
from workbench.transforms.convert.terms import VIEWS, Term, TermGraph
from workbench.transforms.convert.windows import legalize_windows


class Counterpart(NamedTuple):
    """A source tensor, and the layout in which a converted tensor stores it."""

    tensor: Tensor
    layout: Layout

    def to_converted(self, array: np.ndarray, converted: Tensor) -> np.ndarray:
        return self.layout.store(array).reshape(converted.shape)


@dataclass
class Translation:
    """A TFLite network, and how it corresponds to its source.

    Attributes:
        counterparts: For each tensor of `network` that has one, the source's with its values.
        origins: For each op of `network`, the source op that it was made for.
    """

    network: Network
    counterparts: dict[Tensor, Counterpart]
    origins: dict[Op, Op | None]


def translate(model: LoweredModel, io_layout: str) -> Translation:
    """Convert `model`. One UnsupportedError names all the ops that cannot be converted."""
    source, refusals = model.network, dict(model.refusals)
    if not source.main.outputs:
        raise UnsupportedError("a model with no output cannot be converted to .tflite.")
    graph = import_terms(model)
    _optimize(graph)
    nchw_tensors = find_nchw_tensors(source) if io_layout == "nhwc" else set()
    input_layouts, output_layouts = (
        [
            Layout.create(term.shape, NHWC_ORDER if tensor in nchw_tensors else None)
            for tensor, term in zip(tensors, terms, strict=True)
        ]
        for tensors, terms in (
            (source.main.inputs, graph.inputs),
            (source.main.outputs, graph.outputs),
        )
    )
    emitter = Emitter(graph, find_preferred_layouts(graph, output_layouts))
    for term, layout in zip(graph.inputs, input_layouts, strict=True):
        emitter.views[term] = View(emitter.add_tensor(layout.stored_shape, term), layout)
        emitter.graph.inputs.append(emitter.views[term].tensor)
    for term in graph.terms:
        if (reason := _emit_term(emitter, term)) and term.origin:
            refusals.setdefault(term.origin, reason)
    interface = [*zip(source.main.inputs, graph.inputs, strict=True)]
    interface += zip(source.main.outputs, graph.outputs, strict=True)
    problems = group_by_cause(dict(sorted(refusals.items(), key=lambda item: item[0].index)))
    if problems := problems or [
        f"{t.name}: {r}" for t, x in interface if (r := _find_type_problem(x))
    ]:
        raise _make_refusal(problems)
    for term, layout in zip(graph.outputs, output_layouts, strict=True):
        _emit_output(emitter, term, layout)
    counterparts = dict(_find_counterparts(emitter))
    for tensor, (source_tensor, _), layout in zip(
        (*emitter.graph.inputs, *emitter.graph.outputs), interface, input_layouts + output_layouts,
        strict=True,
    ):  # fmt: skip
        counterparts[tensor] = Counterpart(source_tensor, layout)
    _assign_names(emitter, counterparts)
    for (tensor, _), reshaped in emitter.reshapes.items():
        if tensor in counterparts:
            counterparts.setdefault(reshaped, counterparts[tensor])
    sides = (
        {t.name: t.index for t in side} for side in (emitter.graph.inputs, emitter.graph.outputs)
    )
    signature = Signature("serving_default", 0, *sides)
    network = Network("tflite", [emitter.graph], source.name, signatures=[signature])
    return Translation(network, counterparts, emitter.origins)


def _optimize(graph: TermGraph) -> None:
    graph.rewrite(recognize)
    graph.rewrite(simplify)
    has_narrow_integers = any(term.dtype in NARROW_DTYPES for term in graph.terms)
    if has_narrow_integers:
        lift_integer_kernels(graph)
        graph.rewrite(fuse_qdq)
        convert_uint8_to_int8(graph)
    graph.rewrite(expand)
    graph.rewrite(lambda term: None if term.attributes.get("is_quantized") else simplify(term))
    if has_narrow_integers:
        graph.rewrite(fuse_qdq)  # for the operands of what `expand` has made
    graph.rewrite(legalize_windows)
    graph.rewrite(fuse_activations)
    eliminate_common_subexpressions(graph)


def _find_type_problem(term: Term) -> str:
    if 0 in term.shape:
        return "TFLite's runtimes do not take a tensor with no elements."
    return "" if term.dtype in ELEMENT_DTYPES else f"TFLite's kernels do not take {term.dtype}."


def _emit_term(emitter: Emitter, term: Term) -> str:
    """Emit `term`, or give it a placeholder and return the reason why it cannot be converted."""
    if term in emitter.views or term.data is not None:
        return ""
    emitter.term = term
    reason = next(filter(None, map(_find_type_problem, (term, *term.inputs))), "")
    if not reason and term.op != "input":
        try:
            if term.op not in EMIT_FUNCTIONS:
                dtype = (term.inputs[0] if term.inputs else term).dtype
                raise UnsupportedError(f"TFLite has no builtin for {term.op} of {dtype} values.")
            emitter.views[term] = EMIT_FUNCTIONS[term.op](emitter, term)
            return ""
        except UnsupportedError as error:
            reason = str(error)
    emitter.views[term] = View(emitter.add_tensor(term.shape, term), Layout.create(term.shape))
    return reason


def _make_refusal(problems: list[str]) -> UnsupportedError:
    heading = "the model cannot be converted to .tflite, because of"
    if len(problems) == 1:
        return UnsupportedError(f"{heading} {problems[0]}")
    text = "\n  ".join([f"{heading}:", *problems])
    return UnsupportedError(text)


def _emit_output(emitter: Emitter, term: Term, layout: Layout) -> None:
    """Add an output, which is a copy if it would be a constant, an input or an earlier output."""
    graph, emitter.term = emitter.graph, term
    tensor = emitter.get_tensor(term, layout)
    if tensor.is_constant or tensor in graph.inputs or tensor in graph.outputs:
        tensor = emitter.copy(tensor, tensor.shape, tensor)
    graph.outputs.append(tensor)


def _find_counterparts(emitter: Emitter) -> Iterator[tuple[Tensor, Counterpart]]:
    """Yield counterparts so that, for a tensor with several, the earliest in the source is last."""
    for term, (tensor, layout) in reversed([*emitter.views.items(), *emitter.copies]):
        current: Layout | None = layout
        while current and not term.source and term.op in VIEWS:
            perms, (term,) = term.attributes.get("perms"), term.inputs
            current = current.untranspose(perms) if perms else current.reshape(term.shape)
        current = current and term.source and current.reshape(term.source.shape)
        if current and term.source and not tensor.is_constant:
            yield tensor, Counterpart(term.source.tensor, current.transpose(term.source.perms))


def _assign_names(emitter: Emitter, counterparts: dict[Tensor, Counterpart]) -> None:
    """Name each tensor as its counterpart, or else after the source op that it was made for."""
    graph, counts = emitter.graph, dict[str, int]()

    def set_name(tensor: Tensor, name: str) -> None:
        while not tensor.name:
            counts[name] = counts.get(name, 0) + 1
            candidate = name if counts[name] == 1 else f"{name}_{counts[name] - 1}"
            if candidate == name or counts.setdefault(candidate, 0) == 0:
                tensor.name, counts[candidate] = candidate, max(counts[candidate], 1)

    for tensor in (*graph.inputs, *graph.outputs, *graph.tensors):
        if tensor in counterparts and (name := counterparts[tensor].tensor.name) not in counts:
            set_name(tensor, name or "tensor")
    for op in graph.ops:
        origin = emitter.origins[op]
        prefix = f"{origin.name or origin.type}/" if origin else ""
        for tensor in op.outputs:
            set_name(tensor, prefix + op.type.lower())
        op.name = op.outputs[0].name
        for index, tensor in enumerate(op.operands):
            set_name(tensor, f"{op.name}/{_get_operand_role(op, index)}")


def _get_operand_role(op: Op, index: int) -> str:
    if "CONV" in op.type or op.type == "FULLY_CONNECTED":
        return {1: "weights", len(op.inputs) - 1: "bias"}.get(index, "constant")
    return "constant"
