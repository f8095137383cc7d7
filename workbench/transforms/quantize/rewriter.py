"""Builds the quantized graph op by op, inserting QUANTIZE and DEQUANTIZE where needed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.errors import InputError
from workbench.formats.tflite.format_data import get_tensor_data
from workbench.formats.tflite.op_defaults import infer_output_quantization
from workbench.graph import Network, Op, Quantization, Tensor
from workbench.graph.editor import GraphEditor
from workbench.transforms.quantize.calibration import CalibratedNetwork, ChannelValues, get_range
from workbench.transforms.quantize.op_constraints import (
    WEIGHTED_OPS,
    QuantizationRule,
    compute_qparams,
    select_rule,
)
from workbench.transforms.quantize.weights import (
    compute_weight_scales,
    correct_bias,
    get_weighted_operands,
    quantize_constant,
    quantize_weights,
    to_channel_rows,
)
from workbench.utils.messages import format_option

# These describe the float model: its op versions and its conversion.
STALE_METADATA_KEYS = ("min_runtime_version", "CONVERSION_METADATA")
MAX_BIAS = 2.0**30  # leaves half of an int32 accumulator for the products
_MIN_MULTIPLIER = 2.0**-28  # kernels flush a multiplier below 2^-31 to zero
_MIN_LOGIT_SCALE = 2.0**-24  # softmax kernels abort at 2^-26


class Encoding(NamedTuple):
    """How an integer tensor represents real values."""

    dtype: np.dtype
    quantization: Quantization


class QuantizationRewriter:
    """Builds a replacement for the main graph of a float network.

    Each float tensor has one or more variants in the new graph, one per encoding. The first
    variant of an activation is the one that its producer writes.
    """

    def __init__(self, calibrated: CalibratedNetwork) -> None:
        self._calibrated = calibrated
        self._network, self._graph = calibrated.network, calibrated.network.main
        self._ops: list[Op] = []
        self._variants: dict[Tensor, list[Tensor]] = {}

    def add_input(self, tensor: Tensor, dtype: np.dtype | None) -> Tensor:
        """Return the variant of `tensor` to use as a graph input. A `dtype` of None keeps float."""
        encoding = None
        if dtype is not None and tensor.dtype == np.float32:
            encoding = self.compute_encoding(tensor, dtype)
        self.set_variants([tensor], [_create_variant(tensor, encoding)])
        return self._variants[tensor][0]

    def set_variants(self, tensors: Sequence[Tensor], variants: Sequence[Tensor]) -> None:
        """Make later ops read `variants` in place of `tensors`."""
        self._variants.update(
            {tensor: [variant] for tensor, variant in zip(tensors, variants, strict=True)}
        )

    def get_tensor_map(self) -> dict[Tensor, Tensor]:
        """Return, for each activation of the float graph, the tensor that its producer writes."""
        activations = (*self._graph.inputs, *(t for op in self._graph.ops for t in op.outputs))
        return {tensor: self._variants[tensor][0] for tensor in activations}

    def get_source_indices(self) -> list[int]:
        """Return, before `finalize`, the source op's index for each op; -1 for a conversion."""
        return [op.index for op in self._ops]

    def get_variant_factors(self) -> ChannelValues:
        """Return the channel factors of every variant of an equalized tensor."""
        factors = self._calibrated.factors.items()
        return {variant: values for t, values in factors for variant in self._variants[t]}

    def add_float_op(self, op: Op) -> list[Tensor]:
        inputs = [tensor and self._get_variant(tensor, None) for tensor in op.inputs]
        outputs = [_create_variant(tensor, None) for tensor in op.outputs]
        self._ops.append(replace(op, inputs=inputs, outputs=outputs))
        return outputs

    def add_quantized_op(self, op: Op, dtype: np.dtype, weight_bits: int = 8) -> list[Tensor]:
        rule, shared = select_rule(op, dtype), None
        if rule is QuantizationRule.JOINS:
            shared = self.compute_encoding(op.outputs[0], dtype)
        if op.type in ("SOFTMAX", "LOG_SOFTMAX"):
            inputs: list[Tensor | None] = [self._get_logits_variant(op.operands[0], dtype)]
        elif rule is QuantizationRule.WEIGHTED:
            inputs = self._quantize_weighted_inputs(op, dtype, weight_bits)
        else:
            inputs = [t and self._get_quantized_variant(t, dtype, shared) for t in op.inputs]
        if rule in (QuantizationRule.KEEPS, QuantizationRule.FIXED):
            quantization = infer_output_quantization(replace(op, inputs=inputs), dtype)
            shared = Encoding(dtype, quantization) if quantization else None
        outputs = [
            _create_variant(tensor, shared or self.compute_encoding(tensor, dtype))
            if tensor.dtype == np.float32
            else _create_variant(tensor, None)
            for tensor in op.outputs
        ]
        self._ops.append(replace(op, inputs=inputs, outputs=outputs, version=None))
        return outputs

    def add_conversion(self, source: Tensor, encoding: Encoding | None) -> Tensor:
        """Return `source` in `encoding`, or in float if that is None."""
        result = _create_variant(source, encoding)
        result.name += f"/{result.dtype}_{len(self._ops)}"
        self._ops.append(Op(-1, "QUANTIZE" if encoding else "DEQUANTIZE", [source], [result]))
        return result

    def add_select(self, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
        result = replace(if_false)
        self._ops.append(Op(-1, "SELECT_V2", [condition, if_true, if_false], [result]))
        return result

    def add_output(self, tensor: Tensor, dtype: np.dtype | None) -> Tensor:
        """Return the variant of `tensor` to use as a graph output, under the original name."""
        if dtype is None:
            variant = self._get_variant(tensor, None)
        else:
            variant = self._get_quantized_variant(tensor, dtype)
        primary = self._variants[tensor][0]
        if variant.name != tensor.name and tensor not in self._graph.inputs:
            primary.name, variant.name = f"{tensor.name}/{primary.dtype}", tensor.name
        return variant

    def finalize(self, inputs: list[Tensor], outputs: list[Tensor]) -> Network:
        """Return a copy of the network with the new main graph. `inputs` may end with new ones."""
        editor = GraphEditor(self._network)
        used = [*inputs, *(t for op in self._ops for t in (*op.operands, *op.outputs)), *outputs]
        # A variant inherits its tensor's index, so this preserves the file's tensor order.
        for tensor in sorted(dict.fromkeys(used), key=lambda tensor: tensor.index):
            editor.add_tensor(tensor)
        for op in self._ops:
            op.name = op.outputs[0].name if op.outputs else op.name
        editor.replace_ops(self._graph.ops, self._ops)
        editor.replace_inputs(dict(zip(self._graph.inputs, inputs, strict=False)))
        editor.replace_outputs(dict(zip(self._graph.outputs, outputs, strict=True)))
        editor.set_inputs(inputs)
        editor.set_outputs(outputs)
        network = editor.finalize()
        for key in STALE_METADATA_KEYS:
            network.metadata.pop(key, None)
        return network

    def compute_encoding(self, tensor: Tensor, dtype: np.dtype) -> Encoding:
        """Return the encoding in `dtype` that covers the calibrated range of `tensor`."""
        bounds = get_range(tensor, self._calibrated.ranges)
        _require_finite(tensor, bounds)
        return Encoding(dtype, compute_qparams(bounds, dtype))

    def _get_quantized_variant(
        self, tensor: Tensor, dtype: np.dtype, encoding: Encoding | None = None
    ) -> Tensor:
        """Return `tensor` in `encoding`, by default its producer's or its calibrated one."""
        if tensor.dtype != np.float32:
            return self._get_variant(tensor, None)
        if not encoding and tensor.data is None and self._variants[tensor][0].dtype == dtype:
            return self._variants[tensor][0]
        return self._get_variant(tensor, encoding or self.compute_encoding(tensor, dtype))

    def _get_logits_variant(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        variant = self._get_quantized_variant(tensor, dtype)
        if variant.quantization and variant.quantization.scale < _MIN_LOGIT_SCALE:
            return self._get_variant(tensor, Encoding(dtype, Quantization.create(_MIN_LOGIT_SCALE)))
        return variant

    def _get_variant(self, tensor: Tensor, encoding: Encoding | None) -> Tensor:
        variants = self._variants.setdefault(tensor, [])
        if tensor.dtype != np.float32 and variants:
            return variants[0]
        for variant in variants:
            if (variant.dtype, variant.quantization) == (encoding or (np.float32, None)):
                return variant
        if variants and not tensor.is_constant:
            variants.append(self.add_conversion(variants[0], encoding))
        elif encoding:
            variants.append(quantize_constant(tensor, encoding.quantization, encoding.dtype))
        else:
            variants.append(replace(tensor))
        return variants[-1]

    def _quantize_weighted_inputs(self, op: Op, dtype: np.dtype, bits: int) -> list[Tensor | None]:
        layout, (data, weights, bias) = WEIGHTED_OPS[op.type], get_weighted_operands(op)
        inputs = [
            tensor
            if position in (1, layout.bias) or not tensor
            else self._get_quantized_variant(tensor, dtype)
            for position, tensor in enumerate(op.inputs)
        ]
        data_quantization = self._get_quantized_variant(data, dtype).quantization
        assert data_quantization and weights.data is not None
        data_scale, rows = data_quantization.scale, to_channel_rows(op, weights.data)
        _require_finite(weights, rows)
        # CMSIS-NN refuses a scale per channel with int16, and every build does so with int4.
        has_one_scale = op.type == "FULLY_CONNECTED" and (dtype == np.int16 or bits == 4)
        # A channel of tiny weights takes a coarser scale, so that its bias is not lost.
        output_scale = self.compute_encoding(op.outputs[0], dtype).quantization.scale
        scales = np.maximum(
            compute_weight_scales(rows.reshape(1, -1) if has_one_scale else rows, bits),
            _MIN_MULTIPLIER * output_scale / data_scale,
        )
        if bias and bias.data is not None:
            _require_finite(bias, bias.data)
            scales = np.maximum(scales, np.abs(bias.data).ravel() / (data_scale * MAX_BIAS))
        scales = scales.max(keepdims=True) if has_one_scale else scales
        quantization = Quantization.create(scales, 0, layout.axis)
        variants = self._variants.setdefault(weights, [])
        matches = (v for v in variants if (v.quantization, v.bits or 8) == (quantization, bits))
        if (quantized_weights := next(matches, None)) is None:
            variants.append(quantized_weights := quantize_weights(weights, quantization, bits))
        inputs[1] = quantized_weights
        if (means := self._calibrated.means.get(data)) is not None:
            bias = correct_bias(op, quantized_weights, means)
        if bias and bias.data is not None:
            bias_dtype = np.dtype(np.int32 if dtype == np.int8 else np.int64)
            bias_scales = Quantization.create(quantization.scales.astype(np.float64) * data_scale)
            inputs[layout.bias :] = [quantize_constant(bias, bias_scales, bias_dtype)]
        return inputs


def _create_variant(tensor: Tensor, encoding: Encoding | None) -> Tensor:
    unquantized_dtype = np.dtype(np.float32) if tensor.quantization else tensor.dtype
    dtype, quantization = encoding or (unquantized_dtype, None)
    format_data = replace(get_tensor_data(tensor), quantization_record=None)
    return replace(tensor, dtype=dtype, quantization=quantization, format_data=format_data)


def _require_finite(tensor: Tensor, values: Sequence[float] | np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise InputError(
            f"tensor {tensor.index} ({tensor.name}) holds NaN or infinity, which no scale covers. "
            f"Check the samples, or name the ops that use it in {format_option('keep_float')}."
        )
