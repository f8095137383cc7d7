"""Converts a uint8 model to int8, which is all that tflite-micro runs.

An activation keeps its scale and real values: 128 is subtracted from it and from its zero point.
Weights must become symmetric, which is exact for each channel whose steps fit in -127..127.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.errors import UnsupportedError
from workbench.formats.tflite.format_data import copy_without_encoding, get_tensor_data
from workbench.formats.tflite.op_defaults import infer_output_quantization
from workbench.graph import Network, Op, Quantization, Tensor
from workbench.graph.editor import GraphEditor
from workbench.transforms.quantize.measurement import DETECTION_OP_TYPE
from workbench.transforms.quantize.op_constraints import WEIGHTED_OPS, QuantizationRule, get_rule
from workbench.transforms.quantize.rewriter import STALE_METADATA_KEYS
from workbench.transforms.quantize.weights import (
    compute_rounding_errors,
    compute_weight_scales,
    get_weighted_operands,
    quantize_weights,
    to_channel_rows,
)

_INT8, _FLOAT32 = np.dtype(np.int8), np.dtype(np.float32)


class SignedNetwork(NamedTuple):
    """The int8 network, its tensor for each one of the source, and what else changed."""

    network: Network
    tensor_map: dict[Tensor, Tensor]
    notes: list[str]


def is_unsigned(tensor: Tensor) -> bool:
    return tensor.type_name == "uint8" and tensor.quantization is not None


def has_unsigned_activations(network: Network) -> bool:
    return any(is_unsigned(tensor) and not tensor.is_constant for tensor in network.main.tensors)


def convert_to_signed(network: Network) -> SignedNetwork:
    """Return `network` with int8 in place of each quantized uint8 tensor.

    Raises:
        UnsupportedError: A uint8 tensor belongs to an op that has no int8 equivalent.
    """
    for op in network.iterate_ops():
        is_opaque = op.is_custom and op.type != DETECTION_OP_TYPE
        has_runtime_weights = op.type in WEIGHTED_OPS and not op.operands[1].is_constant
        is_convertible = not (is_opaque or has_runtime_weights or op.subgraphs or "LSTM" in op.type)
        if not is_convertible and any(map(is_unsigned, (*op.operands, *op.outputs))):
            raise UnsupportedError(
                f"{op} has uint8 operands and no int8 equivalent. Quantize the float model instead."
            )
    converter = _SignedConverter(network)
    return converter.convert_graph()


class _SignedConverter:
    def __init__(self, network: Network) -> None:
        self._editor = editor = GraphEditor(network)
        self._tensor_map = {tensor: editor.get_copy(tensor) for tensor in network.main.tensors}
        self._channel_count = self._rounded_channel_count = 0
        self._notes: list[str] = []

    def convert_graph(self) -> SignedNetwork:
        editor = self._editor
        unsigned = set(filter(is_unsigned, editor.graph.tensors))
        ops = [
            op for op in editor.graph.ops if not unsigned.isdisjoint((*op.operands, *op.outputs))
        ]
        if not unsigned.isdisjoint(editor.graph.inputs):
            self._notes.append(
                "The inputs are now int8: subtract 128 from each stored value. A state or a fill "
                "of zeros is now one of -128."
            )
        for tensor in unsigned:
            _shift_to_signed(tensor)
        for op in ops:
            op.version = None
            if op.type in WEIGHTED_OPS and op.operands[1] in unsigned:
                self._make_weights_symmetric(op)
            elif op.type == DETECTION_OP_TYPE:
                self._convert_inputs(op, _FLOAT32, None)
            elif op.type in ("ARG_MAX", "ARG_MIN"):
                self._narrow_indices(op)
            elif op.type == "QUANTIZE":
                self._remove_identity(op)
            elif get_rule(op) is QuantizationRule.JOINS and op.type != "RELU":
                self._convert_inputs(op, _INT8, op.outputs[0].quantization)
            elif get_rule(op) is QuantizationRule.FIXED:
                self._convert_output(op, infer_output_quantization(op, _INT8))
        network = editor.finalize()
        for key in STALE_METADATA_KEYS:
            network.metadata.pop(key, None)
        if self._channel_count:
            self._notes.insert(
                0,
                f"{self._rounded_channel_count:,} of {self._channel_count:,} weight channels did "
                "not fit symmetric int8 and were rounded again. The others are exact.",
            )
        return SignedNetwork(network, self._tensor_map, self._notes)

    def _make_weights_symmetric(self, op: Op) -> None:
        (data, weights, bias), layout = get_weighted_operands(op), WEIGHTED_OPS[op.type]
        assert data.quantization and weights.quantization and weights.data is not None
        real_weights = replace(weights, data=weights.dequantize(weights.data))
        rows = to_channel_rows(op, np.asarray(real_weights.data))
        old_scales = np.broadcast_to(weights.quantization.scales.astype(np.float64), len(rows))
        wider_scales = np.maximum(compute_weight_scales(rows, 8), old_scales)
        # Clipping a few weights can lose less than rounding all of them again.
        errors = [compute_rounding_errors(rows, item, 127) for item in (old_scales, wider_scales)]
        is_exact = wider_scales < old_scales * (127.5 / 127)
        scales = np.where(is_exact | (errors[0] <= errors[1]), old_scales, wider_scales)
        self._channel_count += len(rows)
        self._rounded_channel_count += int(np.count_nonzero(~is_exact))
        quantization = Quantization.create(scales, 0, layout.axis)
        self._editor.set_op_input(op, 1, quantize_weights(real_weights, quantization, 8))
        if bias and bias.data is not None and bias.size:
            values = np.rint(bias.data * (old_scales / quantization.scales)).astype(bias.dtype)
            bias_scales = Quantization.create(scales * data.quantization.scale)
            new_bias = replace(copy_without_encoding(bias), data=values, quantization=bias_scales)
            self._editor.set_op_input(op, layout.bias, new_bias)

    def _convert_inputs(self, op: Op, dtype: np.dtype, quantization: Quantization | None) -> None:
        """Give the quantized inputs of `op` the only encoding that its int8 kernel takes."""
        for position, source in enumerate(op.inputs):
            if not (source and source.dtype == _INT8 and source.quantization != quantization):
                continue
            name = f"{source.name}/{dtype}_{op.index}_{position}"
            result = replace(
                copy_without_encoding(source), name=name, dtype=dtype, quantization=quantization
            )
            if source.data is None:
                op_type = "QUANTIZE" if quantization else "DEQUANTIZE"
                self._editor.insert_ops([Op(-1, op_type, [source], [result], name=name)], before=op)
            else:
                values = source.dequantize(source.data)
                result.data = quantization.quantize(values, dtype) if quantization else values
            self._editor.set_op_input(op, position, result)

    def _convert_output(self, op: Op, quantization: Quantization | None) -> None:
        """Make `op` write the encoding that its int8 kernel produces, then requantize that."""
        output = op.outputs[0]
        if output.dtype == _INT8 and quantization and output.quantization != quantization:
            result = replace(output, name=f"{output.name}/fixed", quantization=quantization)
            conversion = Op(-1, "QUANTIZE", [result], [output], name=output.name)
            self._editor.replace_ops([op], [replace(op, outputs=[result]), conversion])

    def _narrow_indices(self, op: Op) -> None:
        output = op.outputs[0]
        if output.dtype == np.int64 and not self._editor.get_consumers(output):
            output.dtype, op.attributes["output_type"] = np.dtype(np.int32), "INT32"
            self._notes.append(
                f"Output {output.name} is int32: tflite-micro has no int64 {op.type}."
            )

    def _remove_identity(self, op: Op) -> None:
        """Remove a QUANTIZE that only converted between uint8 and int8."""
        editor, source, result = self._editor, op.operands[0], op.outputs[0]
        if (source.dtype, source.quantization) != (result.dtype, result.quantization):
            return
        if editor.is_exported(result):
            if editor.is_exported(source) or editor.get_producer(source) is None:
                return
            source.name = result.name
        editor.remove_ops([op])
        editor.replace_all_uses(result, source)
        self._tensor_map = {k: source if t is result else t for k, t in self._tensor_map.items()}


def _shift_to_signed(tensor: Tensor) -> None:
    assert tensor.quantization
    zero_points = tensor.quantization.zero_points - 128
    tensor.dtype, tensor.quantization = _INT8, replace(tensor.quantization, zero_points=zero_points)
    tensor.format_data = replace(get_tensor_data(tensor), encoded_constant=None)
    if tensor.data is not None:
        tensor.data = (tensor.data ^ np.uint8(0x80)).view(np.int8)
