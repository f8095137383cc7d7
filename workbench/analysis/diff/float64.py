"""Evaluate one op in float64, to decide which of two differing float results is wrong."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.core.dtypes import FLOAT32, FLOAT64, FLOATS
from workbench.core.graph import CoreGraph, Node, Spec, Value
from workbench.errors import WorkbenchError
from workbench.graph import Graph, Network, Tensor
from workbench.lowering.context import DataDependentError
from workbench.lowering.format import OpGroup
from workbench.lowering.lowerer import Lowerer

_EPSILON = float(np.finfo(np.float32).eps)
_TRIAL_COUNT = 8
_SAFETY_FACTOR = 8
# Runtimes approximate these with polynomials whose error is relative to 1, not to the result.
_BOUNDED_FUNCTIONS = {"sigmoid", "tanh", "erf", "sin", "cos"}


@dataclass(frozen=True)
class _ValueHost:
    """Provides a lowering with the runtime values of its operands. Control flow is not run."""

    tensors: Mapping[Tensor, np.ndarray]

    def get_value(self, tensor: Tensor) -> np.ndarray:
        if tensor not in self.tensors:
            raise DataDependentError
        return self.tensors[tensor]

    def run(self, graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise DataDependentError


class Float64Result:
    """One output of a core graph, computed by the NumPy kernels with every float as float64.

    `values` shares its lowering with our backends, so being close to it does not show that a
    backend is right. That takes an independent result within `estimate_error_bound` of it.
    """

    def __init__(self, core: CoreGraph, inputs: Sequence[np.ndarray]) -> None:
        self._core, self._inputs = core, inputs
        self.values = self._evaluate()

    def estimate_error_bound(self, allows_approximation: bool) -> np.ndarray:
        """Estimate, per element, how far a correct float32 implementation can be from `values`.

        Each trial injects random errors of float32's size wherever that implementation rounds.

        Args:
            allows_approximation: Also inject the absolute error of a polynomial sigmoid, tanh,
                erf, sine or cosine.
        """
        rng, bound = np.random.default_rng(0), np.zeros(self.values.shape)
        for _ in range(_TRIAL_COUNT):
            error = abs(self._evaluate(rng, allows_approximation) - self.values)
            bound = np.fmax(bound, error)
        return _SAFETY_FACTOR * np.where(np.isfinite(bound), bound, 0)

    def _evaluate(
        self, rng: np.random.Generator | None = None, allows_approximation: bool = False
    ) -> np.ndarray:
        arrays = dict(zip(self._core.inputs, self._inputs, strict=True))

        def get_operand(operand: Value | np.ndarray) -> np.ndarray:
            array = arrays[operand] if isinstance(operand, Value) else operand
            return array.astype(FLOAT64, copy=False) if array.dtype in FLOATS else array

        def perturb(array: np.ndarray, amplitude: np.ndarray) -> np.ndarray:
            if rng is None or array.dtype not in FLOATS:
                return array
            noise = rng.uniform(0.5, 1, array.shape) * rng.choice((-1, 1), array.shape)
            return np.asarray(array + np.where(np.isfinite(array), _EPSILON * amplitude * noise, 0))

        for node in self._core.iterate_nodes():
            operands = [None if item is None else get_operand(item) for item in node.inputs]
            # The rounding errors of the partial sums accumulate as a random walk.
            growth = math.sqrt(_count_terms(node))
            if growth > 1:
                operands = [a if a is None else perturb(a, growth * np.abs(a)) for a in operands]
            for value, result in zip(node.outputs, node.compute(operands), strict=True):
                # A result that float32 holds exactly is not rounded, so ties stay ties.
                amplitude = growth * np.abs(result) * (result != result.astype(FLOAT32))
                if allows_approximation and node.op.name in _BOUNDED_FUNCTIONS:
                    amplitude = np.ones_like(amplitude)
                arrays[value] = perturb(result, amplitude)
        return get_operand(self._core.outputs[0])


def evaluate_in_float64(
    network: Network, group: OpGroup, output: Tensor, tensors: Mapping[Tensor, np.ndarray]
) -> Float64Result | None:
    """Evaluate `output` of `group` on the operands in `tensors`.

    Returns None for an op that has no float64 form: a custom op, a bit cast, or one with state
    or control flow.
    """
    lowerer = Lowerer(network, exact=False, host=_ValueHost(tensors))
    operands = [tensor for tensor in dict.fromkeys(group.op.operands) if tensor in tensors]
    for tensor in operands:
        lowerer.add_input(tensor, Spec(tensors[tensor].shape, tensors[tensor].dtype))
    try:
        lowerer.add_op_group(group)
        core = lowerer.finish([output])
        if core.state or any(node.op.name == "bitcast" for node in core.iterate_nodes()):
            return None
        return Float64Result(core, [tensors[tensor] for tensor in operands])
    except WorkbenchError:
        return None


def _count_terms(node: Node) -> float:
    """Return how many terms `node` adds up for one element of its result."""
    name, result_size = node.op.name, max(node.output.size, 1)
    if name in ("reduce_sum", "cumsum", "avg_pool2d") and (operand := node.inputs[0]) is not None:
        is_cumulative = name == "cumsum"
        term_count = (
            operand.shape[node.attributes["axis"]] if is_cumulative else operand.size / result_size
        )
        return max(term_count, 1)
    return max(node.macs / result_size, 1)
