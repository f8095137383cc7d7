"""The layers in which two models differ, found by a global alignment of their op sequences."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.graph import Graph, Op, Tensor
from workbench.graph.tensor import format_shape

# The alignment takes time and two bits of memory for each pair of ops.
MAX_OP_PAIRS = 20_000**2


class LayerChange(NamedTuple):
    """An op that was added (`before` is None), removed (`after` is None) or changed."""

    before: Op | None
    after: Op | None
    description: str

    @property
    def kind(self) -> str:
        return "added" if self.before is None else "removed" if self.after is None else "changed"


class _Layer(NamedTuple):
    """What is compared of an op. Tensor names are not: converters renumber them."""

    type: str
    input: str
    output: str
    weights: str
    dtype: str
    attributes: tuple[tuple[str, str], ...]
    constants_digest: bytes
    quantization_digest: bytes


def find_layer_changes(before: Graph, after: Graph) -> list[LayerChange]:
    """Return the differences between the ops of two graphs, in execution order."""
    old_layers, new_layers = ([*map(_describe_layer, graph.ops)] for graph in (before, after))
    pairs = list(_align_layers(old_layers, new_layers))[::-1]
    old_to_new = {old: new for old, new in pairs if old is not None and new is not None}
    old_sources, new_sources = _list_sources(before), _list_sources(after)
    matched_sources = set(old_to_new.values())
    changes = []
    for old, new in pairs:
        if old is None and new is not None:
            changes.append(LayerChange(None, after.ops[new], f"output {new_layers[new].output}"))
        elif new is None and old is not None:
            changes.append(LayerChange(before.ops[old], None, f"output {old_layers[old].output}"))
        elif old is not None and new is not None:
            differences = _list_differences(old_layers[old], new_layers[new])
            # A source that was added or removed has its own row.
            if any(
                source in old_to_new and other in matched_sources and old_to_new[source] != other
                for source, other in zip(old_sources[old], new_sources[new], strict=False)
            ):
                differences.append("reads another op")
            if differences:
                changes.append(LayerChange(before.ops[old], after.ops[new], "; ".join(differences)))
    return changes


def _list_sources(graph: Graph) -> list[list[int]]:
    """Return, for each op, the index of the op that produces each operand, or -1."""
    producers = {tensor: op.index for tensor, op in graph.get_producers().items()}
    return [[producers.get(tensor, -1) for tensor in op.operands] for op in graph.ops]


def _describe_layer(op: Op) -> _Layer:
    constants = [tensor for tensor in op.operands if tensor.is_constant]
    activations = [tensor for tensor in op.operands if not tensor.is_constant]
    quantizations = [t.quantization for t in (*op.operands, *op.outputs) if t.quantization]
    return _Layer(
        op.type,
        _format_shapes(activations),
        _format_shapes(op.outputs),
        _format_shapes(sorted(constants, key=lambda tensor: -tensor.size)[:1]),
        "/".join(dict.fromkeys(t.type_name for t in (*op.outputs, *constants[:1]))),
        tuple((name, str(value)) for name, value in sorted(op.attributes.items())),
        _compute_digest([tensor.data for tensor in constants] + [op.custom_options or b""]),
        _compute_digest([array for q in quantizations for array in (q.scales, q.zero_points)]),
    )


def _format_shapes(tensors: Sequence[Tensor]) -> str:
    return ", ".join(format_shape(tensor.shape) for tensor in tensors) or "none"


def _compute_digest(arrays: Sequence[object]) -> bytes:
    return hashlib.sha1(b"".join(np.asarray(array).tobytes() for array in arrays)).digest()


def _list_differences(old: _Layer, new: _Layer) -> list[str]:
    fields = ("output" if old.output != new.output else "input", "weights", "dtype")
    differences = [
        f"{field} {getattr(old, field)} → {getattr(new, field)}"
        for field in fields
        if getattr(old, field) != getattr(new, field)
    ]
    old_attributes, new_attributes = dict(old.attributes), dict(new.attributes)
    differences += [
        f"{name} {old_attributes.get(name, 'unset'):.40} → {new_attributes.get(name, 'unset'):.40}"
        for name in old_attributes | new_attributes
        if old_attributes.get(name) != new_attributes.get(name)
    ]
    if (old.weights, old.dtype) == (new.weights, new.dtype):
        differences += ["constant values"] * (old.constants_digest != new.constants_digest)
        differences += ["quantization"] * (old.quantization_digest != new.quantization_digest)
    return differences


def _align_layers(
    old_layers: Sequence[_Layer], new_layers: Sequence[_Layer]
) -> Iterator[tuple[int | None, int | None]]:
    """Yield pairs of indices, last first, by the Needleman-Wunsch algorithm with free gaps.

    Only ops of one type are paired. A pair scores one for each field of `_Layer` that is equal.
    """
    intern = _create_interner()
    old_ids, new_ids = (
        np.array([[*map(intern, layer)] for layer in layers], np.int32)
        .reshape(-1, len(_Layer._fields))
        .T.copy()
        for layers in (old_layers, new_layers)
    )
    scores = np.zeros(len(new_layers) + 1, np.int32)
    traceback = []
    for ids in old_ids.T:
        is_equal = new_ids == ids[:, None]
        paired = (scores[:-1] + is_equal.sum(axis=0, dtype=np.int8)) * is_equal[0]
        best = paired.clip(min=scores[1:])
        np.maximum.accumulate(best, out=best)
        traceback.append(np.packbits([is_equal[0] & (best == paired), best == scores[1:]], axis=1))
        scores[1:] = best
    old, new = len(old_layers) - 1, len(new_layers) - 1
    while old >= 0 or new >= 0:
        if min(old, new) < 0:
            is_paired, is_removed = False, new < 0
        else:
            is_paired, is_removed = traceback[old][:, new // 8] >> (7 - new % 8) & 1
        takes_old, takes_new = bool(is_paired or is_removed), bool(is_paired or not is_removed)
        yield old if takes_old else None, new if takes_new else None
        old, new = old - takes_old, new - takes_new


def _create_interner() -> Callable[[Hashable], int]:
    ids: dict[Hashable, int] = {}
    return lambda value: ids.setdefault(value, len(ids))
