"""Pairs the ops of parallel branches, which only their weights tell apart."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from workbench.graph import Op, Tensor

_MAX_EXHAUSTIVE_OPS = 8  # with more, only the ops with the nearest sketches are compared in full
_SKETCH_LENGTH = 12
_MAX_SKETCHED_ELEMENTS = 1 << 14  # of each constant
_MAX_MAGNITUDE = 1e30  # a mask may hold infinity


def find_nearest_op(op: Op, candidates: Sequence[Op], qdq_sources: Mapping[Tensor, Tensor]) -> Op:
    """Return the candidate with the nearest weights, then the same attributes, then name."""

    def compute_distance(candidate: Op) -> tuple[float, bool, bool]:
        operands = ([qdq_sources.get(t, t) for t in side.operands] for side in (op, candidate))
        l1_distance = sum(
            float(abs(a.dequantize(a.data) - b.dequantize(b.data).astype(float)).sum())
            if a.shape == b.shape
            else float("inf")
            for a, b in zip(*operands, strict=False)
            if a.data is not None and b.data is not None
        )
        attributes_differ = repr(op.attributes) != repr(candidate.attributes)
        return l1_distance, attributes_differ, op.name != candidate.name

    with np.errstate(all="ignore"):  # a mask may hold infinity
        return min(candidates, key=compute_distance) if len(candidates) > 1 else candidates[0]


@lru_cache(16)
def _get_projection(operand_index: int, shape: tuple[int, ...], size: int) -> np.ndarray:
    return np.random.default_rng([operand_index, *shape]).standard_normal((_SKETCH_LENGTH, size))


def _compute_sketch(op: Op, qdq_sources: Mapping[Tensor, Tensor]) -> np.ndarray:
    """Return a random projection of the constants of `op`, which roughly preserves distances."""
    sketch = np.zeros(_SKETCH_LENGTH)
    for index, tensor in enumerate(qdq_sources.get(t, t) for t in op.operands):
        if tensor.data is not None and tensor.dtype.kind not in "OSU":
            values = tensor.dequantize(tensor.data).real.ravel()
            values = values[:: values.size // _MAX_SKETCHED_ELEMENTS + 1].astype(float)
            values = np.nan_to_num(values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE))
            sketch += _get_projection(index, tensor.shape, values.size) @ values
    return sketch


class BranchCandidates:
    """The `ops` of a reference model that have one type, the same inputs and equal output shapes.

    `matched` is the caller's set of the reference tensors that have a match. It may grow.
    """

    def __init__(
        self, ops: Sequence[Op], qdq_sources: Mapping[Tensor, Tensor], matched: set[Tensor]
    ) -> None:
        self._ops, self._qdq_sources, self._matched = ops, qdq_sources, matched
        if len(ops) > _MAX_EXHAUSTIVE_OPS:
            self._sketches = np.stack([_compute_sketch(op, qdq_sources) for op in ops], axis=1)
            self._is_available = np.ones(len(ops), bool)
            self._attribute_hashes = np.array([hash(repr(op.attributes)) for op in ops])
            self._name_hashes = np.array([hash(op.name) for op in ops])

    def list_nearest(self, op: Op) -> list[Op]:
        """Return a few unmatched ops, in their order, that include the nearest to `op`."""
        if len(self._ops) <= _MAX_EXHAUSTIVE_OPS:
            return [other for other in self._ops if self._matched.isdisjoint(other.outputs)]
        return [self._ops[index] for index in sorted(set(self._find_nearest_indices(op)))]

    def _find_nearest_indices(self, op: Op) -> Iterator[int]:
        differences = self._sketches - _compute_sketch(op, self._qdq_sources)[:, None]
        distances = np.einsum("ij,ij->j", differences, differences)
        has_attributes = self._attribute_hashes == hash(repr(op.attributes))
        has_name = self._name_hashes == hash(op.name)
        for is_eligible in (True, has_attributes, has_name, has_attributes & has_name):
            while (indices := np.flatnonzero(self._is_available & is_eligible)).size:
                index = int(indices[distances[indices].argmin()])
                if self._matched.isdisjoint(self._ops[index].outputs):
                    yield index
                    break
                self._is_available[index] = False
