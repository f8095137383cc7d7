"""Completes and corrects onnx's inference: shapes, dynamic sizes, dtypes and quantization."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from onnx import TypeProto, helper, numpy_helper, shape_inference

from workbench.errors import InvalidModelError, WorkbenchError
from workbench.formats.onnx.format_data import get_tensor_data
from workbench.formats.onnx.lowerings import get_lowering
from workbench.formats.onnx.lowerings.qdq import DATA_MOVEMENT_OPS
from workbench.formats.onnx.lowerings.quantized import DEQUANTIZERS, OPERAND_SCALES
from workbench.formats.onnx.parsing import translate_onnx_errors
from workbench.formats.onnx.schemas import get_schema
from workbench.formats.onnx.storage import (
    MAX_SHAPE_DATA_ELEMENTS,
    get_element_type,
    get_storage_type,
)
from workbench.formats.onnx.writer import build_node_proto
from workbench.graph import Graph, Network, Op, Quantization, Tensor
from workbench.lowering.context import LoweringContext
from workbench.lowering.lowerer import (
    OPERAND_ERRORS,
    LazyOperand,
    Lowerer,
    get_declared_spec,
)

_QUANTIZATION_PRESERVING_OPS = {*DATA_MOVEMENT_OPS, "Resize", "Split"} - {"Concat"}


def complete_types(network: Network) -> None:
    _propagate_types(network)
    for graph in network.graphs:
        _propagate_quantization(graph)


def _propagate_types(network: Network) -> None:
    """Lower each op at the inputs' current sizes, and assign the resulting types to its outputs."""
    graph, lowerer = network.main, Lowerer(network)
    dynamic = {tensor for tensor in graph.inputs if not tensor.is_static}
    unresolved = {tensor for tensor in graph.inputs if not tensor.shape_known}
    corrected: set[Tensor] = set()  # tensors whose stated or inferred shape proved wrong
    for tensor in graph.inputs:
        lowerer.add_placeholder(tensor, get_declared_spec(tensor))
    for op in graph.ops:
        if not dynamic.isdisjoint(op.operands):
            dynamic.update(op.outputs)
        results: list[LazyOperand] = []
        # An error may be due only to the placeholder sizes of symbols; validation reports it later.
        can_infer_shape = all(tensor.shape_known for tensor in op.operands)
        if unresolved.isdisjoint(op.operands):
            try:
                results = _lower_op(lowerer, op)
            except WorkbenchError as error:
                can_infer_shape = isinstance(error, InvalidModelError) and op.outputs[0] in dynamic
        for tensor, operand in zip(op.outputs, results, strict=False):
            if tensor.is_static and operand.shape != tensor.shape:
                # A stated output is as stale as the shapes before it, or was written by inference.
                if corrected or _is_inferred_shape(lowerer, op, tensor):
                    tensor.is_shape_hint = True
                if tensor.is_shape_hint:
                    corrected.add(tensor)
            _update_type(tensor, operand, tensor in dynamic)
            lowerer.values[tensor] = operand
        for tensor in op.outputs[len(results) :]:
            if not get_tensor_data(tensor).has_type and op.operands:
                dtype = _infer_dtype(network, op, tensor)
                tensor.dtype = op.operands[0].dtype if dtype is None else dtype
                are_inputs_typed = all(get_tensor_data(t).has_type for t in op.operands)
                get_tensor_data(tensor).has_type = are_inputs_typed and dtype is not None
            if tensor.is_shape_hint and not corrected.isdisjoint(op.operands):
                tensor.shape_known = False
                corrected.add(tensor)
            if not tensor.is_static:
                tensor.shape_known &= can_infer_shape
                unresolved.add(tensor)
            lowerer.add_placeholder(tensor, get_declared_spec(tensor))


def _lower_op(lowerer: Lowerer, op: Op) -> list[LazyOperand]:
    lowering = get_lowering(op)
    if lowering is None:
        raise WorkbenchError
    ctx = LoweringContext(lowerer, op)
    ctx.is_type_only = True
    try:
        return list(lowering(ctx))
    except OPERAND_ERRORS as error:
        raise InvalidModelError from error


def _infer_type(
    network: Network, op: Op, result: Tensor, operands: Mapping[Tensor, LazyOperand]
) -> TypeProto.Tensor:
    """Run onnx's inference on `op` alone. `operands` gives the known shapes and constants."""
    schema = get_schema(op)
    if schema is None:
        raise InvalidModelError("onnx has no schema for this op.")
    with translate_onnx_errors(InvalidModelError, "inference failed"):
        shapes = {tensor: operand.shape for tensor, operand in operands.items()}
        types = {
            t.name: helper.make_tensor_type_proto(get_element_type(t), shapes.get(t))
            for t in op.operands
        }
        constants = {
            tensor.name: numpy_helper.from_array(operand)
            for tensor, operand in operands.items()
            if isinstance(operand, np.ndarray) and operand.size <= MAX_SHAPE_DATA_ELEMENTS
        }
        inferred = shape_inference.infer_node_outputs(
            schema, build_node_proto(network, op), types, constants
        )
        return inferred[result.name].tensor_type


def _is_inferred_shape(lowerer: Lowerer, op: Op, result: Tensor) -> bool:
    with suppress(WorkbenchError):
        operands = {tensor: lowerer.get_lazy_operand(tensor) for tensor in op.operands}
        dims = _infer_type(lowerer.network, op, result, operands).shape.dim
        return tuple(dim.dim_value for dim in dims) == result.shape
    return False


def _infer_dtype(network: Network, op: Op, result: Tensor) -> np.dtype | None:
    """Infer a dtype that neither whole-model inference nor lowering at the current sizes gave."""
    with suppress(WorkbenchError):
        return get_storage_type(_infer_type(network, op, result, {}).elem_type)[0]
    if op.type in DEQUANTIZERS and len(op.operands) > 1:
        return op.operands[1].dtype
    scale_position = OPERAND_SCALES.get(op.type, {}).get("output", len(op.inputs))
    zero_point = next(iter(op.inputs[scale_position + 1 :]), None)
    return zero_point.dtype if zero_point else None


def _update_type(tensor: Tensor, operand: LazyOperand, is_dynamic: bool) -> None:
    data = get_tensor_data(tensor)
    if not data.has_type:
        tensor.dtype, data.has_type = operand.dtype, True
    if tensor.is_static and (tensor.shape == operand.shape or not tensor.is_shape_hint):
        return
    signature = tensor.signature or (tensor.shape if tensor.shape_known else ())
    if len(signature) != len(operand.shape):
        signature = (-1,) * len(operand.shape)
    signature = tuple(
        dim if isinstance(dim, str) or dim == size else -1
        for dim, size in zip(signature, operand.shape, strict=True)
    )
    tensor.shape, tensor.shape_known = operand.shape, True
    tensor.signature = signature if is_dynamic and signature else None


def _propagate_quantization(graph: Graph) -> None:
    """Copy quantization parameters from op inputs to the tensors, where views and diffs look."""
    for op in graph.ops:
        for key, scale_position in OPERAND_SCALES.get(op.type, {}).items():
            with suppress(IndexError):
                tensor = op.outputs[0] if isinstance(key, str) else op.inputs[key]
                if tensor and tensor.quantization is None and tensor.dtype.kind in "iu":
                    tensor.quantization = _read_quantization(
                        op, tensor, *[*op.inputs, None][scale_position : scale_position + 2]
                    )
        # Data-movement ops between QLinear ops preserve the quantization of their input.
        quantization = (
            op.operands[0].quantization
            if op.type in _QUANTIZATION_PRESERVING_OPS and op.operands
            else None
        )
        for tensor in op.outputs if quantization and not quantization.per_channel else ():
            if tensor.quantization is None and tensor.dtype == op.operands[0].dtype:
                tensor.quantization = quantization


def _read_quantization(
    op: Op, tensor: Tensor, scale: Tensor | None, zero_point: Tensor | None = None
) -> Quantization | None:
    zero_points = np.zeros((), np.int64) if zero_point is None else zero_point.data
    if scale is None or scale.data is None or zero_points is None or scale.data.ndim > 1:
        return None
    if scale.dtype.kind != "f" or zero_points.dtype.kind not in "iu":
        return None
    axis = op.attributes.get("axis", {"QLinearConv": 0, "QLinearMatMul": -1}.get(op.type, 1))
    if zero_points.size not in (1, scale.size) or op.attributes.get("block_size"):
        return None
    if scale.size != 1 and not (isinstance(axis, int) and tensor.shape[axis] == scale.size > 0):
        return None
    return Quantization.create(
        scale.data, zero_points, axis % len(tensor.shape) if scale.size > 1 else 0
    )
