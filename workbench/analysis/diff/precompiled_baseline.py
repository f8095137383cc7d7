"""The baselines of a model that is compiled for an Ethos-U. Only its original is evidence."""

from collections.abc import Container, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from workbench.analysis.diff.baselines import (
    Baseline,
    ComparisonTensors,
    CustomOpFactories,
    dequantize_tensors,
)
from workbench.analysis.diff.model_baseline import ModelBaseline, encode_for_reference
from workbench.analysis.diff.tensor_matching import find_qdq_sources
from workbench.backends.npu.precompiled.call import allocate_memory
from workbench.backends.npu.precompiled.decoded_file import decode_file
from workbench.formats.tflite.ethos_u import is_ethos_u_op, list_ethos_u_ops
from workbench.graph import Graph, Network, Op, Tensor
from workbench.graph.op_traits import OpFamily
from workbench.lowering.lowerer import get_initial_value
from workbench.lowering.registry import FORMATS
from workbench.runtime.executors.base import Tensors
from workbench.runtime.interpreter import Interpreter
from workbench.runtime.protocols import InterpreterProtocol

_MAX_LISTED_OPS = 3


def create_precompiled_baseline(
    network: Network, against: str | Network, custom_ops: CustomOpFactories | None
) -> Baseline:
    """Return the baseline for `network`, which has an `ethos-u` op."""
    if isinstance(against, str):
        return _MissingBaseline(against)
    if _collect_payloads(network) & _collect_payloads(against):
        return _MissingBaseline(against.name)
    if not any(t.quantization for t in against.main.tensors if t.data is None):
        return ModelBaseline(network, against, custom_ops)  # a float model, which is never equal
    return _OriginalBaseline(network, against, custom_ops)


def _collect_payloads(network: Network) -> set[tuple[bytes, ...]]:
    return {
        tuple(tensor.data.tobytes() for tensor in op.operands if tensor.data is not None)
        for op in list_ethos_u_ops(network)
    }


class _MissingBaseline(Baseline):
    """Replaces a baseline that cannot run the command stream, or would use the same simulator."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.problems = (
            "This file is compiled for the NPU, so diff it against the model that it was compiled "
            "from, or against a device's log.",
        )

    def collect_tensors(self, subject: InterpreterProtocol, captured: Tensors) -> ComparisonTensors:
        actual = dequantize_tensors(captured)
        reason = f"{self.name} has no independent implementation of the ethos-u op"
        return ComparisonTensors(actual, {}, actual, {}, captured, unchecked_reason=reason)


class _OriginalBaseline(ModelBaseline):
    """The model that the one under test was compiled from.

    Where a result differs, `findings` names the original's op at which that starts.
    """

    def __init__(
        self, network: Network, reference: Network, custom_ops: CustomOpFactories | None = None
    ) -> None:
        super().__init__(network, reference, custom_ops)
        self.unmatched = ()  # the compiler replaced those ops
        self._is_mixed_precision = False  # an int32 or int16 tensor may be only inside the stream
        # A stream may end in a QUANTIZE, whose result is then the match, and not its operand.
        conversions = find_qdq_sources(reference).items()
        for tensor in (t for op in filter(is_ethos_u_op, self._ops) for t in op.outputs):
            match = self._tensor_map.get(tensor)
            for result in (result for result, source in conversions if source is match):
                if (result.dtype, result.quantization) == (tensor.dtype, tensor.quantization):
                    self._tensor_map[tensor] = result

    def has_different_precision(self, op: Op) -> bool:
        return not is_ethos_u_op(op) and super().has_different_precision(op)

    def collect_tensors(self, subject: InterpreterProtocol, captured: Tensors) -> ComparisonTensors:
        compared = super().collect_tensors(subject, captured)
        differing = (
            (op, tensor)
            for op in self._ops
            for tensor in op.outputs
            if tensor in compared.expected and self._tensor_map[tensor] in self._reference_producers
            if not np.array_equal(compared.actual[tensor], compared.expected[tensor])
        )
        if not self.findings and (first := next(differing, None)):
            self.findings = tuple(self._locate_difference(*first, captured))
        return compared

    def _locate_difference(self, op: Op, output: Tensor, captured: Tensors) -> Iterator[str]:
        """Name the first of the original's ops, on the way to `output`, that is not reproduced."""
        target = self._tensor_map[output]
        inputs = [tensor for tensor in self._network.main.inputs if tensor in self._tensor_map]
        feeds = {
            self._tensor_map[t]: encode_for_reference(self._tensor_map[t], t, captured[t])
            for t in inputs
        }
        original = Interpreter(
            self._reference, "reference", deferred=True, custom_ops=self._custom_ops
        )
        results = list(_iterate_results(self._network, self._ops[: op.index + 1], captured))
        indices = {result.values.tobytes(): index for index, result in enumerate(results)}
        matches = {
            tensor: index
            for tensor, array in original.replay(feeds).items()
            if (index := indices.get(_sort_values([array]).tobytes())) is not None
            if tensor is not target
        }
        *suspects, last_suspect = _list_suspects(self._reference.main, target, matches)
        get_traits = FORMATS[self._reference.format].get_op_traits
        first_operands = (suspects or [last_suspect])[0].operands
        first_index = max(matches.get(tensor, 0) for tensor in first_operands or [target])
        candidates = [
            results[i] for i in range(first_index, len(results)) if i not in matches.values()
        ]
        hidden: list[Op] = []
        for suspect in (*suspects, last_suspect):
            if get_traits(suspect).family is OpFamily.DATA_MOVEMENT and suspect is not last_suspect:
                continue
            specs = [(tensor.size, tensor.dtype) for tensor in suspect.outputs]
            names = [name for name, values in candidates if (values.size, values.dtype) in specs]
            if names or suspect is last_suspect:
                position = names[0] if names else f"op {op.index}"
                yield f"The difference starts at {suspect} of {self.name}, here {position}."
                break
            hidden.append(suspect)
        if hidden:
            listed = "; ".join(map(str, hidden[:_MAX_LISTED_OPS]))
            more = f" and {len(hidden) - _MAX_LISTED_OPS} more" * (len(hidden) > _MAX_LISTED_OPS)
            yield f"The cause may be earlier, in an op with no layer of its own: {listed}{more}."


class _StepResult(NamedTuple):
    """The values of a layer or a CPU op, in ascending order, since a compiler reshapes freely."""

    name: str
    values: np.ndarray


def _sort_values(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.sort(np.concatenate(arrays, axis=None), kind="stable")


def _iterate_results(
    network: Network, ops: Sequence[Op], captured: Tensors
) -> Iterator[_StepResult]:
    file, get_memory = decode_file(network), cache(allocate_memory)
    for op in ops:
        if not is_ethos_u_op(op):
            outputs = (captured[tensor] for tensor in op.outputs)
            yield from (_StepResult(f"op {op.index}", _sort_values([array])) for array in outputs)
            continue
        call = file.get_call(op)
        arrays = [captured[t] if t in captured else get_initial_value(t) for t in call.inputs]
        simulator = call.start_run(arrays, list(map(get_memory, call.memories)))
        results = [simulator.execute(index) for index in range(len(call.operations))]
        for index, layer in enumerate(file.layers[op].layers):
            if parts := [part for i in layer.commands if (part := results[i]) is not None]:
                yield _StepResult(f"layer {index} of op {op.index}", _sort_values(parts))


def _list_suspects(graph: Graph, output: Tensor, matched: Container[Tensor]) -> list[Op]:
    """Return the ops of `graph` between `output` and the nearest `matched` tensors, in order."""
    pending, suspects = {output}, []
    for op in reversed(graph.ops):
        if not pending.isdisjoint(op.outputs):
            suspects.append(op)
            pending.update(tensor for tensor in op.operands if tensor not in matched)
    return suspects[::-1]
