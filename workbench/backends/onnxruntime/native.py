"""Runs an .onnx model in onnxruntime directly, without lowering it to core ops."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from onnx import ModelProto

from workbench.backends.onnxruntime.session import OnnxRuntimeSession, profile_nodes
from workbench.backends.onnxruntime.unsigned import make_products_unsigned
from workbench.core.graph import Spec
from workbench.errors import UnpredictableError, UnsupportedError
from workbench.formats.onnx.format_data import get_tensor_data
from workbench.formats.onnx.fusion import find_op_groups, get_group_ops
from workbench.formats.onnx.writer import build_model_proto
from workbench.graph import Graph, Network, Op, Shape, Tensor
from workbench.lowering.network_analysis import analyze_network, get_anchor_op

Arrays = Sequence[np.ndarray]
_MIN_EXTERNAL_WEIGHT_BYTES = 1 << 20


class NativeSession:
    """Runs, captures, replays and profiles the main graph of an ONNX network."""

    def __init__(self, network: Network, threads: int = 1) -> None:
        self._network, self._graph, self._threads = network, network.main, threads
        self._validated_shapes: set[tuple[Shape, ...]] = set()

    def _validate(self, inputs: Sequence[np.ndarray | Tensor]) -> None:
        """Validate the graph at these input shapes: some invalid graphs abort onnxruntime."""
        shapes = tuple(item.shape for item in inputs)
        if shapes not in self._validated_shapes:
            specs = {
                t: Spec(shape, t.dtype) for t, shape in zip(self._graph.inputs, shapes, strict=True)
            }
            for error in analyze_network(self._network, specs, entry=self._graph).errors:
                raise error
            self._validated_shapes.add(shapes)

    def _build_model(self, graph: Graph) -> ModelProto:
        model = build_model_proto(self._network, graph, set(_find_large_weights(graph)))
        for node, op in zip(model.graph.node, graph.ops, strict=True):
            node.name = f"op {op.index}"
        for value in model.graph.output:  # stated shapes may be stale
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        make_products_unsigned(self._network, graph, model.graph)
        return model

    def _create_session(self, graph: Graph) -> OnnxRuntimeSession:
        return OnnxRuntimeSession(
            self._build_model(graph), self._threads, _find_large_weights(graph)
        )

    @cached_property
    def _session(self) -> OnnxRuntimeSession:
        return self._create_session(self._graph)

    @cached_property
    def _captured_tensors(self) -> list[Tensor]:
        results = (tensor for group in find_op_groups(self._graph) for tensor in group.op.outputs)
        tensor_data = ((tensor, get_tensor_data(tensor)) for tensor in results)
        return [t for t, data in tensor_data if data.has_type and data.non_tensor_type is None]

    @cached_property
    def _capture_session(self) -> OnnxRuntimeSession:
        return self._create_session(replace(self._graph, outputs=self._captured_tensors))

    def prepare(self) -> None:
        """Create the whole model's session now, to raise any error. `replay` does not need it."""
        if all(tensor.is_static for tensor in self._graph.inputs):
            self._validate(self._graph.inputs)
        _ = self._session

    def run(self, arrays: Arrays) -> list[np.ndarray]:
        self._validate(arrays)
        return list(
            map(_to_storage_dtype, self._graph.outputs, self._session.run(arrays), strict=True)
        )

    def capture(self, arrays: Arrays) -> dict[Tensor, np.ndarray]:
        """Return the values of the inputs and of every fusion group's outputs."""
        self._validate(arrays)
        results = map(
            _to_storage_dtype,
            self._captured_tensors,
            self._capture_session.run(arrays),
            strict=True,
        )
        return dict(
            zip([*self._graph.inputs, *self._captured_tensors], [*arrays, *results], strict=True)
        )

    def replay(self, tensors: Mapping[Tensor, np.ndarray]) -> dict[Tensor, np.ndarray]:
        """Run each fusion group alone, and return the outputs of those that onnxruntime can run.

        A group reads its inputs from `tensors`, falling back to earlier groups' results.
        """
        results: dict[Tensor, np.ndarray] = {}
        values = ChainMap(dict(tensors), results)
        for group in find_op_groups(self._graph):
            operands, outputs = dict.fromkeys(group.op.operands), group.op.outputs
            variable_inputs = [tensor for tensor in operands if tensor.data is None]
            if all(tensor in values for tensor in variable_inputs):
                inputs = [
                    replace(t, shape=values[t].shape, signature=None, shape_known=True)
                    for t in variable_inputs
                ]
                graph = Graph("group", list(operands), list(get_group_ops(group)), inputs, outputs)
                with suppress(UnsupportedError, UnpredictableError):
                    arrays = self._create_session(graph).run([values[t] for t in variable_inputs])
                    for tensor, array in zip(outputs, arrays, strict=True):
                        results[tensor] = _to_storage_dtype(tensor, array)
        return results

    def time(self, arrays: Arrays) -> list[tuple[tuple[Op, ...], float]]:
        """Return each fusion group's ops, anchor op first, and its run time in seconds."""
        self._validate(arrays)
        model, weights = self._build_model(self._graph), _find_large_weights(self._graph)
        seconds = profile_nodes(model, self._threads, arrays, weights)
        return [
            (
                tuple(dict.fromkeys((get_anchor_op(*group), *group.members))),
                sum(seconds[f"op {op.index}"] for op in group.members),
            )
            for group in find_op_groups(self._graph)
        ]


def _find_large_weights(graph: Graph) -> list[Tensor]:
    """Return the weights to pass as arrays: onnxruntime makes several copies of embedded ones."""
    large = (
        t for t in graph.tensors if t.data is not None and t.nbytes >= _MIN_EXTERNAL_WEIGHT_BYTES
    )
    return [
        t
        for t in large
        if t.dtype.kind in "iuf"
        and t.dtype.isbuiltin == 1
        and not t.bits
        and t not in graph.outputs
    ]


def _to_storage_dtype(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    return array.astype(tensor.dtype) if tensor.bits else array
