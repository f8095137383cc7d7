"""Saves a network of any format as .onnx. Quantized ops are written in QDQ form."""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto

from workbench.core.graph import CoreGraph, Group
from workbench.errors import UnsupportedError
from workbench.formats.onnx.exporter import CoreGraphExporter, format_unsupported_ops
from workbench.formats.onnx.exporter.emitter import OnnxEmitter, OnnxValue
from workbench.formats.onnx.exporter.quantization import emit_qdq_node, make_qdq_parameters
from workbench.formats.onnx.writer import serialize_model, to_proto
from workbench.graph import Network, Quantization, Tensor
from workbench.lowering.context import DataDependentError
from workbench.lowering.lowerer import lower
from workbench.version import WRITER_NAME


def export_onnx(network: Network) -> bytes:
    """Serialize `network`. State is appended as inputs `state_N` and outputs `next_state_N`."""
    if network.format == "onnx":
        # The last occurrence of a protobuf scalar wins, so the file keeps its producer_name.
        marker = ModelProto(ir_version=1, producer_name=WRITER_NAME.decode()).SerializeToString()
        return marker + serialize_model(to_proto(network))
    core, graph = _lower_for_export(network), network.main
    states = [f"state_{index}" for index in range(len(core.state))]
    inputs = [t.name or f"input_{index}" for index, t in enumerate(graph.inputs)] + states
    outputs = [t.name or f"output_{index}" for index, t in enumerate(graph.outputs)]
    names = list(_make_unique([*inputs, *outputs, *(f"next_{state}" for state in states)]))
    exporter = CoreGraphExporter(core, _QuantizedWeightEmitter(guards=False), names[: len(inputs)])
    model = exporter.build_model(
        dict(zip(names[len(inputs) :], core.outputs, strict=True)), network.name
    )
    _eliminate_output_identities(model.graph)
    return serialize_model(model)


def _lower_for_export(network: Network) -> CoreGraph:
    prefix, remedy = f"Cannot save {network.name} as .onnx", f"Save it as .{network.format}."
    try:
        core = lower(network, exact=False)
    except DataDependentError as error:
        raise UnsupportedError(f"{prefix}: {error} {remedy}") from error
    if unsupported := ", ".join(
        str(group) for group in core.groups if format_unsupported_ops(group)
    ):
        raise UnsupportedError(f"{prefix}: Workbench has no ONNX form for {unsupported}. {remedy}")
    return core


def _make_unique(names: Iterable[str]) -> Iterator[str]:
    used_names = set()
    for name in names:
        while name in used_names:
            name += "_"
        used_names.add(name)
        yield name


def _eliminate_output_identities(graph: GraphProto) -> None:
    """Remove each Identity that only renames a computed value to a graph output."""
    computed = {name for node in graph.node for name in node.output}
    renamed: dict[str, str] = {}
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Identity" and node.input[0] in computed - renamed.keys():
            renamed[node.input[0]] = node.output[0]
            del graph.node[position]
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]


class _QuantizedWeightEmitter(OnnxEmitter):
    """Requantizes the weights that lowering has constant-folded to floats, to store integers."""

    _quantized_weights: tuple[Tensor, ...] = ()

    def begin_group(self, scope: str, group: Group) -> None:
        super().begin_group(scope, group)
        weights = (t for t in group.op.operands if t.is_constant and t.quantization)
        self._quantized_weights = tuple(
            t for t in weights if t.dtype.kind in "iu" and t.dtype.itemsize <= 4
        )

    def add_constant(self, array: np.ndarray) -> OnnxValue:
        for tensor in self._quantized_weights if array.dtype == np.float32 and array.ndim else ():
            for quantization in _list_candidate_quantizations(tensor, array):
                quantized = quantization.quantize(array, tensor.dtype)
                if np.allclose(quantization.dequantize(quantized), array, rtol=1e-6, atol=0):
                    scale, zero_point = make_qdq_parameters(
                        quantization.scales, quantization.zero_points, tensor.dtype
                    )
                    arguments = quantized, scale, zero_point, quantization.axis
                    return emit_qdq_node(self, "DequantizeLinear", *arguments)
        return super().add_constant(array)


def _list_candidate_quantizations(tensor: Tensor, array: np.ndarray) -> list[Quantization]:
    """Return the quantizations that `array` could have if it is `tensor` in another layout."""
    quantization = tensor.quantization
    if quantization is None or tensor.size != array.size:
        return []
    if not quantization.per_channel:
        return [quantization]
    axes = [axis for axis, size in enumerate(array.shape) if size == quantization.scales.size]
    return [Quantization(quantization.scales, quantization.zero_points, axis) for axis in axes]
