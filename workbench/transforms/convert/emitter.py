"""The TFLite graph under construction, and which of its tensors holds each term."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import INT32
from workbench.formats.tflite import op_defaults
from workbench.formats.tflite.format_data import TfliteTensorData
from workbench.graph import Graph, Op, Quantization, Shape, Tensor
from workbench.transforms.convert.layout import (
    MAX_PORTABLE_RANK,
    Layout,
    find_permutation,
    partition_dims,
)
from workbench.transforms.convert.terms import Term, TermGraph

_MAX_TRANSPOSE_RANK = 5
_TENSOR_DATA = TfliteTensorData(has_rank=True)


class View(NamedTuple):
    """A tensor, of any shape, that stores a term in `layout`."""

    tensor: Tensor
    layout: Layout


class Emitter:
    """Adds ops and tensors, and the RESHAPE and TRANSPOSE ops that a consumer's layout needs.

    Attributes:
        views: The view of each term that is emitted already.
        preferred_layouts: The layout that the consumers of a term would read without a transpose.
        copies: Each tensor that reorders a term, with its layout.
        reshapes: The RESHAPE result of a tensor, by that tensor and the shape.
        origins: The source op that each op was added for.
        term: The term for which ops are being added.
    """

    def __init__(self, terms: TermGraph, preferred_layouts: dict[Term, Layout]) -> None:
        self.graph = Graph("main", [], [], [], [])
        self.consumers, self.preferred_layouts = terms.get_consumers(), preferred_layouts
        self.views: dict[Term, View] = {}
        self.copies: list[tuple[Term, View]] = []
        self.reshapes: dict[tuple[Tensor, Shape], Tensor] = {}
        self.origins: dict[Op, Op | None] = {}
        self.term = terms.outputs[0]
        self._transposes: dict[tuple[Tensor, Any], Tensor] = {}
        self._arrays: dict[tuple[Any, ...], np.ndarray] = {}
        self._constants: dict[tuple[Any, ...], Tensor] = {}

    def add_tensor(self, shape: Shape, like: Term | Tensor) -> Tensor:
        """Add a tensor with the dtype and the quantization of `like`."""
        quantization = like.quantization
        if quantization and not quantization.per_channel:  # LiteRT checks even an unused axis
            quantization = replace(quantization, axis=0)
        tensor = Tensor(len(self.graph.tensors), "", shape, like.dtype, quantization)
        tensor.format_data = _TENSOR_DATA
        self.graph.tensors.append(tensor)
        return tensor

    def add_constant(self, values: Any, quantization: Quantization | None = None) -> Tensor:
        """Add a constant, as int32 if it is no array. Equal constants share their storage."""
        data = np.asarray(values, None if isinstance(values, np.ndarray) else INT32, order="C")
        key = (data.shape, data.dtype, hashlib.sha256(data.data).digest())
        # An unrolled loop also shares the tensor, which other layers may not: each is quantized.
        tensor = self._constants.get((self.term.origin, *key))
        if tensor is None or tensor.quantization != quantization:
            tensor = self.add_tensor(data.shape, Tensor(0, "", (), data.dtype, quantization))
            tensor.data = self._arrays.setdefault(key, data)
            self._constants[self.term.origin, *key] = tensor
        return tensor

    def add_op(
        self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Tensor], **attributes: Any
    ) -> Tensor:
        """Add an op, and return its first output. An input that is no tensor becomes a constant."""
        operands = [x if isinstance(x, Tensor) else self.add_constant(x) for x in inputs]
        op = Op(len(self.graph.ops), op_type, [*operands], [*outputs])
        op.attributes = op_defaults.complete_attributes(op, attributes)
        op_defaults.set_type_attributes(op, attributes)
        self.graph.ops.append(op)
        self.origins[op] = self.term.origin
        return outputs[0]

    def add_result(
        self, op_type: str, inputs: Sequence[Any], layout: Layout, shape: Shape, **attributes: Any
    ) -> View:
        """Add the op that computes the current term, with its fused activation."""
        if activation := self.term.attributes.get("activation"):
            attributes["activation"] = activation
        output = self.add_tensor(shape, self.term)
        return View(self.add_op(op_type, inputs, [output], **attributes), layout)

    def get_layout(self, term: Term) -> Layout:
        """Return the layout in which `term` is stored. A constant is free to have any."""
        if term.data is None:
            return self.views[term].layout
        return self.preferred_layouts.get(term) or Layout.create(term.shape)

    def find_tensor(self, term: Term, layout: Layout) -> Tensor | None:
        """Return the tensor that holds a computed `term` in `layout`, if there is one."""
        if term.data is not None:
            return None
        tensor, current = self.views[term]
        if current.runs == layout.runs:
            return tensor
        return self._transposes.get((tensor, find_permutation(current, layout)))

    def get_tensor(
        self, term: Term, layout: Layout | None = None, shape: Shape | None = None
    ) -> Tensor:
        """Return a tensor of `shape` with `term` in `layout`. The default is row-major."""
        layout = layout or Layout.create(term.shape)
        shape = layout.stored_shape if shape is None else shape
        if term.data is not None:
            return self.add_constant(layout.store(term.data).reshape(shape), term.quantization)
        tensor = self.find_tensor(term, layout)
        if tensor is None:
            tensor = self._reorder(self.views[term], layout, shape)
            self.copies.append((term, View(tensor, layout)))
        return self.reshape(tensor, shape)

    def reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape != shape and (tensor, shape) not in self.reshapes:
            self.reshapes[tensor, shape] = self.copy(tensor, shape, tensor)
        return self.reshapes.get((tensor, shape), tensor)

    def copy(self, tensor: Tensor, shape: Shape, like: Term | Tensor) -> Tensor:
        output = self.add_tensor(shape, like)
        return self.add_op("RESHAPE", [tensor, shape], [output], new_shape=list(shape))

    def _reorder(self, view: View, layout: Layout, shape: Shape) -> Tensor:
        tensor, permutation = view.tensor, find_permutation(view.layout, layout)
        if permutation is None:
            row_major = Layout.create(layout.shape)
            tensor = self._reorder(view, row_major, layout.shape)
            return self._reorder(View(tensor, row_major), layout, shape)
        result = self._shuffle_channels(view, layout) or self._transpose(
            tensor, *permutation, shape
        )
        self._transposes[tensor, permutation] = result
        return result

    def _shuffle_channels(self, view: View, layout: Layout) -> Tensor | None:
        """Use one GATHER, not a TRANSPOSE between RESHAPEs, to reorder only the innermost axis."""
        axis = next(digit.axis for digit in reversed(layout.digits) if digit.size > 1)
        merged = [side.merge_digits([axis]).runs for side in (view.layout, layout)]
        are_innermost = all(s.move_innermost(axis).runs == s.runs for s in (view.layout, layout))
        count, shape = layout.shape[axis], view.tensor.shape
        if not (are_innermost and merged[0] == merged[1] and shape[-1] == count):
            return None
        source, target = (
            np.arange(count) if (order := side.get_index_order(axis)) is None else order
            for side in (view.layout, layout)
        )
        inputs = [view.tensor, np.argsort(source)[target].astype(INT32)]
        output = self.add_tensor(shape, view.tensor)
        return self.add_op("GATHER", inputs, [output], axis=len(shape) - 1)

    def _transpose(self, tensor: Tensor, sizes: Shape, perms: Shape, shape: Shape) -> Tensor:
        """Transpose `tensor`, viewed as `sizes`, with as few RESHAPEs as reaching `shape` needs."""
        if len(sizes) > _MAX_TRANSPOSE_RANK:
            return self._transpose_in_steps(tensor, sizes, perms)
        max_rank = max(len(sizes), MAX_PORTABLE_RANK)
        input_dims = partition_dims(tensor.shape, sizes) if len(tensor.shape) <= max_rank else None
        output_dims = partition_dims(shape, [sizes[index] for index in perms])
        if input_dims:
            order = [dim for index in perms for dim in input_dims[index]]
            unit_dims = [dim for dim, size in enumerate(tensor.shape) if size == 1]
            if sorted(shape) != sorted(tensor.shape):
                shape = (1,) * len(unit_dims) + (0,) * len(order)
            perms = tuple((unit_dims if size == 1 else order).pop(0) for size in shape)
        elif output_dims and len(shape) <= max_rank:
            order = [dim for dim, size in enumerate(shape) if size == 1]
            order += [dim for index in np.argsort(perms) for dim in output_dims[index]]
            tensor = self.reshape(tensor, tuple(shape[dim] for dim in order))
            perms = tuple(np.argsort(order).tolist())
        else:
            tensor = self.reshape(tensor, sizes)
        output = self.add_tensor(tuple(tensor.shape[dim] for dim in perms), tensor)
        return self.add_op("TRANSPOSE", [tensor, perms], [output])

    def _transpose_in_steps(self, tensor: Tensor, sizes: Shape, perms: Shape) -> Tensor:
        """Move one dimension at a time to its position, in transposes of rank 4."""
        order = list(range(len(sizes)))
        for position, dim in enumerate(perms):
            if (index := order.index(dim)) != position:
                parts = order[:position], order[position:index], [dim], order[index + 1 :]
                a, b, c, d = (math.prod(sizes[dim] for dim in part) for part in parts)
                inputs = [self.reshape(tensor, (a, b, c, d)), (0, 2, 1, 3)]
                tensor = self.add_op("TRANSPOSE", inputs, [self.add_tensor((a, c, b, d), tensor)])
                order.insert(position, order.pop(index))
        return tensor
