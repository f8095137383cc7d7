"""Canonical form of a float model: decompressed weights and constant-folded shape arithmetic."""

from dataclasses import replace

import numpy as np

from workbench.errors import InputError
from workbench.formats.tflite.format_data import copy_without_encoding
from workbench.graph import Network, Op, Tensor
from workbench.graph.editor import GraphEditor
from workbench.lowering.network_analysis import analyze_network
from workbench.transforms.quantize.decomposition import complete_operands
from workbench.transforms.quantize.op_constraints import WEIGHTED_OPS

_HYBRID_OP_TYPES = {*WEIGHTED_OPS, "BATCH_MATMUL"}  # may have int8 weights and float activations


def canonicalize_float_network(network: Network) -> Network:
    """Return a copy of `network` with float32 weights and the shapes inferred from its inputs.

    Ops and tensors keep their indices, to which `keep_float` and error messages refer.
    """
    editor = GraphEditor(network)
    _fold_decoding(editor)
    _dequantize_embedding_tables(editor)
    graph = editor.graph
    activations = [*graph.inputs, *(tensor for op in graph.ops for tensor in op.outputs)]
    if any(tensor.quantization for tensor in activations):
        raise InputError(f"{network.name} is already quantized. Start from its float model.")
    if not any(tensor.dtype == np.float32 for tensor in activations):
        raise InputError(f"{network.name} has no float32 activations to quantize.")
    _fold_weight_decompression(editor)
    for op in editor.graph.ops:
        weights = op.inputs[1] if op.type in _HYBRID_OP_TYPES and len(op.inputs) > 1 else None
        if weights and weights.quantization and weights.data is not None:
            _dequantize_input(editor, op, 1)
    if not all(tensor.is_static for tensor in activations):
        _specialize_shapes(editor)
    return complete_operands(editor.finalize(keep_dead_tensors=True, keep_indices=True))


def _fold_decoding(editor: GraphEditor) -> None:
    """Constant-fold each TFLM_DECODE, which decompresses constants."""
    if ops := [op for op in editor.graph.ops if op.type == "TFLM_DECODE"]:
        for group in analyze_network(editor.network).groups:
            if group.op in ops:
                for tensor, values in group.results.items():
                    tensor.data = np.asarray(values)
                editor.remove_ops([group.op])


def _dequantize_embedding_tables(editor: GraphEditor) -> None:
    """Replace each GATHER of int8 rows and the DEQUANTIZE after it by a GATHER of float rows."""
    for op in editor.graph.ops:
        if op.type == "GATHER" and op.operands[0].is_constant and op.outputs[0].quantization:
            consumers = editor.get_consumers(op.outputs[0])
            is_hybrid = [consumer.type for consumer in consumers] == ["DEQUANTIZE"]
            if is_hybrid and not editor.is_exported(op.outputs[0]):
                _dequantize_input(editor, op, 0)
                editor.remove_ops(consumers)
                editor.replace_ops([op], [replace(op, outputs=consumers[0].outputs)])


def _fold_weight_decompression(editor: GraphEditor) -> None:
    """Constant-fold each DEQUANTIZE and DENSIFY whose input is a constant."""
    for op in editor.graph.ops:
        if op.type in ("DEQUANTIZE", "DENSIFY") and op.operands[0].is_constant:
            source = op.operands[0]
            constant = _dequantize_constant(source) if op.type == "DEQUANTIZE" else source
            op.outputs[0].data = constant.data
            editor.remove_ops([op])


def _dequantize_input(editor: GraphEditor, op: Op, position: int) -> None:
    editor.set_op_input(op, position, _dequantize_constant(op.operands[position]))
    op.attributes.pop("asymmetric_quantize_inputs", None)
    op.version = None


def _dequantize_constant(weights: Tensor) -> Tensor:
    data = weights.dequantize(np.asarray(weights.data)).astype(np.float32)
    return replace(
        copy_without_encoding(weights), dtype=data.dtype, quantization=None, data=data, bits=None
    )


def _specialize_shapes(editor: GraphEditor) -> None:
    """Write inferred shapes over the converter's placeholder 1s, which tflite-micro and Vela use.

    Neither runs most shape arithmetic, so it is constant-folded if only the batch is dynamic.
    """
    graph = editor.graph
    analysis = analyze_network(editor.network, entry=graph)
    shapes = {t: analysis.shapes[t] for t in graph.tensors if t in analysis.shapes}
    for tensor, shape in shapes.items():
        tensor.shape = shape
    if any(-1 in (tensor.signature or ())[1:] for tensor in graph.inputs):
        return
    folded: set[Tensor] = set()
    for group in analysis.groups:
        op, results = group.op, group.results
        depends_on_shape = op.type == "SHAPE" or not folded.isdisjoint(op.operands)
        if depends_on_shape and not op.subgraphs and results.keys().isdisjoint(graph.outputs):
            arrays = {t: value for t, value in results.items() if isinstance(value, np.ndarray)}
            if len(arrays) == len(results):
                folded.update(arrays)
                for tensor, array in arrays.items():
                    tensor.data = array
    if folded:
        editor.remove_ops([op for op in graph.ops if not folded.isdisjoint(op.outputs)])
        editor.eliminate_dead_ops(is_required=lambda op: op.type != "RESHAPE")
        for tensor in (*graph.inputs, *shapes):
            tensor.signature = None
