"""Numerical verification of a shrunk network against its original."""

from collections.abc import Mapping

import numpy as np

from workbench.data.synthetic_inputs import generate_input
from workbench.errors import WorkbenchError
from workbench.graph import Network, Tensor
from workbench.runtime.interpreter import Interpreter
from workbench.utils.formatting import format_count

# The host's BLAS sums floats in an order that depends on the operand shapes.
_FLOAT_TOLERANCE = 1e-4


def verify_equivalence(
    before: Network,
    after: Network,
    tensor_map: Mapping[Tensor, Tensor],
    channels: Mapping[Tensor, np.ndarray],
) -> str:
    """Compare every tensor that both networks compute, and return a description of the check.

    Each op of `after` receives the values that `before` computed, so no later op can hide a
    difference. A pruned tensor is compared in its remaining `channels`.
    """
    graph, rng = before.main, np.random.default_rng(0)
    consumers = graph.get_consumers()
    # Synthetic values for the inputs, and for the outputs of ops that Workbench cannot run.
    fallback_tensors = {
        tensor: generate_input(before, tensor, consumers, "random", rng)
        for tensor in tensor_map
        if tensor.data is None and not tensor.is_variable and tensor.dtype.kind in "iufb"
    }
    expected = dict(Interpreter(before, "reference", deferred=True).replay({}, fallback_tensors))
    for arrays in (fallback_tensors, expected):
        arrays |= {t: arrays[t][..., indices] for t, indices in channels.items() if t in arrays}
    replay_inputs = {
        tensor_map[t]: values
        for t, values in (fallback_tensors | expected).items()
        if t in tensor_map
    }
    actual = Interpreter(after, "reference", deferred=True).replay(replay_inputs)
    compared = [tensor for tensor in expected if tensor in tensor_map]
    for tensor in compared:
        if tensor_map[tensor] not in actual or not _is_within_tolerance(
            actual[tensor_map[tensor]], expected[tensor]
        ):
            raise WorkbenchError(
                f"Shrinking changed tensor {tensor.index} ({tensor.name}), so its result was "
                "discarded. This is a bug in Workbench: use the original model."
            )
    coverage = (
        "the outputs among them" if set(graph.outputs) <= set(compared) else "all that can run"
    )
    if pruned_count := sum(tensor in channels for tensor in compared):
        coverage += f", {pruned_count:,} in the channels that remain"
    has_floats = any(tensor.dtype.kind == "f" for tensor in compared)
    tensor_count = format_count(len(compared), "tensor")
    return (
        f"Checked on a random input: no change in {tensor_count}, {coverage}"
        f"{f' (floats to {_FLOAT_TOLERANCE:g})' if has_floats else ''}."
    )


def _is_within_tolerance(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=_FLOAT_TOLERANCE * scale, equal_nan=True)
