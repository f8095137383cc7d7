"""Creates the builtin op, and its tensors, for each op of a stripe."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.formats.tflite.op_geometry import CONVOLUTIONS, POOLS
from workbench.graph import Op, Tensor
from workbench.transforms.shrink.stripes import StripeOp, TensorSlice

CONSTANT_PREFIX = "tiling/"  # of the names of the constants that tiling adds
_GATHER_TYPES = ("float32", "int8")
# SLICE copies one element at a time. GATHER calls memcpy for each run of contiguous bytes, which
# takes fewer instructions from this length on.
_MIN_GATHER_RUN_ELEMENTS = 16


class StripeOpFactory:
    """Converts the `StripeOp`s of one region. Each `TensorSlice` becomes one tensor.

    Args:
        axis: The axis that the region is tiled along.
        allow_overlap: If true, rows are always copied by SLICE, which can work in place.
        constants: The int32 constants created so far, by value, to share among regions.

    Attributes:
        tensors: The tensor of each slice. Add an entry to use an existing tensor.
        label: A part of the names of new tensors, and so of the saved file.
    """

    def __init__(self, axis: int, allow_overlap: bool, constants: dict[tuple, Tensor]) -> None:
        self.tensors: dict[TensorSlice, Tensor] = {}
        self.label = ""
        self._axis, self._allow_overlap, self._constants = axis, allow_overlap, constants

    def create_op(self, stripe_op: StripeOp) -> Op:
        source, output, layer = stripe_op.inputs[0], stripe_op.output, stripe_op.layer
        inputs = list(map(self.get_tensor, stripe_op.inputs))
        if stripe_op.type == "CONCATENATION":
            return self._create_builtin("CONCATENATION", inputs, output, axis=self._axis)
        if layer is None:
            return self._create_copy(source, output)
        if "PAD" in (stripe_op.type, layer.op.type):
            original = None if stripe_op.type else layer.op.operands[1].data
            paddings = [(0, 0)] * 4 if original is None else list(map(tuple, original.tolist()))
            shift = 0 if stripe_op.type else layer.window.before
            paddings[self._axis] = (
                source.start + shift - output.start,
                output.stop - shift - source.stop,
            )
            paddings[3 - self._axis] = layer.cross_window[2:]
            return self._create_builtin("PAD", [inputs[0], self._get_constant(paddings)], output)
        op, result = layer.op, self.get_tensor(output)
        stripe_inputs = dict(zip(layer.tiled_inputs, inputs, strict=True))
        is_valid = stripe_op.has_valid_padding and op.type in (*CONVOLUTIONS, *POOLS)
        return replace(
            op,
            inputs=[tensor and stripe_inputs.get(tensor, tensor) for tensor in op.inputs],
            outputs=[result],
            attributes=op.attributes | ({"padding": "VALID"} if is_valid else {}),
            name=result.name,
        )

    def get_tensor(self, tensor_slice: TensorSlice) -> Tensor:
        if tensor_slice not in self.tensors:
            original, start, stop = tensor_slice.tensor, tensor_slice.start, tensor_slice.stop
            shape = list(original.shape)
            shape[self._axis] = stop - start
            shape[3 - self._axis] += tensor_slice.padding_columns
            name = f"{original.name}/{self.label}[{start}:{stop}]"
            name += "/padded" * bool(tensor_slice.padding_columns)
            self.tensors[tensor_slice] = Tensor(
                -1, name, tuple(shape), original.dtype, original.quantization
            )
        return self.tensors[tensor_slice]

    def _create_copy(self, source: TensorSlice, output: TensorSlice) -> Op:
        tensor, first_row = self.get_tensor(source), output.start - source.start
        run_elements = tensor.shape[3] * (tensor.shape[2] if self._axis == 1 else 1)
        can_gather = tensor.type_name in _GATHER_TYPES and not self._allow_overlap
        if can_gather and run_elements >= _MIN_GATHER_RUN_ELEMENTS:
            rows = self._get_constant(range(first_row, output.stop - source.start))
            attributes = {"axis": self._axis, "batch_dims": 0}
            return self._create_builtin("GATHER", [tensor, rows], output, **attributes)
        begin = [first_row if axis == self._axis else 0 for axis in range(4)]
        bounds = map(self._get_constant, (begin, self.get_tensor(output).shape))
        return self._create_builtin("SLICE", [tensor, *bounds], output)

    def _get_constant(self, values: Sequence[Any]) -> Tensor:
        key = tuple(values)
        if key not in self._constants:
            data = np.array(key, np.int32)
            is_range = isinstance(values, range)
            text = f"{key[0]}:{key[-1] + 1}" if is_range else ",".join(map(str, data.flat))
            name = CONSTANT_PREFIX + text
            self._constants[key] = Tensor(-1, name, data.shape, data.dtype, data=data)
        return self._constants[key]

    def _create_builtin(
        self, op_type: str, inputs: Sequence[Tensor], output_slice: TensorSlice, **attributes: Any
    ) -> Op:
        output = self.get_tensor(output_slice)
        return Op(-1, op_type, [*inputs], [output], attributes, output.name)
