"""Emits ONNX nodes one at a time. Transposes are lazy, and consecutive reshapes are merged."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from workbench.core.graph import Group
from workbench.graph import Shape


@dataclass(frozen=True)
class OnnxValue:
    """The ONNX value `name`. It has `shape` once the pending transpose `perms` is applied."""

    name: str
    dtype: np.dtype
    shape: Shape
    perms: tuple[int, ...] | None = None


OnnxOperand = OnnxValue | np.ndarray
EmitFunction = Callable[..., Any]

# Core op name → function(emitter, output_spec, *operands, **attributes) that returns its results.
EMIT_FUNCTIONS: dict[str, EmitFunction] = {}


def emits(*names: str) -> Callable[[EmitFunction], EmitFunction]:
    def register(function: EmitFunction) -> EmitFunction:
        EMIT_FUNCTIONS.update(dict.fromkeys(names, function))
        return function

    return register


def as_int64(values: Any) -> np.ndarray:
    return np.asarray(values, np.int64)


def to_element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def get_compute_dtype(dtype: np.dtype) -> np.dtype:
    """Return a dtype that holds every value of `dtype` and that most onnxruntime kernels accept."""
    if dtype.kind not in "iub":
        return dtype if dtype == np.float64 else np.dtype(np.float32)
    return np.promote_types(dtype, np.int32) if dtype != np.uint64 else dtype


class OnnxEmitter:
    """Collects the nodes and initializers of one ONNX graph."""

    def __init__(self, guards: bool) -> None:
        # If True, extra nodes handle what ONNX leaves open: NaN in a maximum, negative indices.
        self.guards = guards
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.opset = 19  # the lowest with every op used; emit functions raise it as needed
        self._scope = ""
        self._name_count = 0
        self._cache: dict[Hashable, OnnxValue] = {}
        self._reshape_sources: dict[OnnxValue, OnnxValue] = {}
        self._sinkable: dict[str, tuple[OnnxValue, Callable[[OnnxValue], OnnxValue]]] = {}

    def begin_group(self, scope: str, group: Group) -> None:
        """Start emitting `group`, whose node and value names get the prefix `scope`."""
        self._scope = scope

    def make_name(self, label: str) -> str:
        self._name_count += 1
        return f"{self._scope}/{label}_{self._name_count}"

    def add_constant(self, array: np.ndarray) -> OnnxValue:
        return self.add_initializer(array)

    def add_initializer(self, array: np.ndarray) -> OnnxValue:
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 16 else None
        if key is None or key not in self._cache:
            self.initializers.append(numpy_helper.from_array(array, self.make_name("constant")))
            self._cache[key] = OnnxValue(self.initializers[-1].name, array.dtype, array.shape)
        return self._cache[key]

    def to_value(self, operand: OnnxOperand) -> OnnxValue:
        return operand if isinstance(operand, OnnxValue) else self.add_initializer(operand)

    def materialize(self, operand: OnnxOperand) -> OnnxValue:
        """Return `operand` as an ONNX value with no pending transpose."""
        if not isinstance(operand, OnnxValue):
            return self.add_constant(np.asarray(operand))
        if operand.perms is not None and operand not in self._cache:
            self._cache[operand] = self._apply_layout_op(
                replace(operand, perms=None),
                lambda x: self.emit("Transpose", x, perm=operand.perms),
            )
        return operand if operand.perms is None else self._cache[operand]

    def sink_elementwise(
        self, function: Callable[[OnnxValue], OnnxValue], source: OnnxValue
    ) -> OnnxValue:
        """Apply an elementwise `function`, and move it after a following transpose or reshape."""
        result = function(source)
        self._sinkable[result.name] = (source, function)
        return result

    def hoist_elementwise(
        self, function: Callable[[OnnxValue], OnnxValue], source: OnnxValue
    ) -> OnnxOperand:
        """Apply an elementwise `function` before any reshape that produced `source`."""
        return self.reshape(function(self._reshape_sources.get(source, source)), source.shape)

    def _apply_layout_op(
        self, value: OnnxValue, layout_op: Callable[[OnnxValue], OnnxValue]
    ) -> OnnxValue:
        if value.name not in self._sinkable:
            return layout_op(value)
        source, function = self._sinkable[value.name]
        return function(layout_op(replace(source, shape=value.shape, perms=value.perms)))

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Any],
        output_count: int = 1,
        label: str = "",
        **attributes: Any,
    ) -> list[str]:
        """Add a node and return its output names. Python scalars take the last input dtype."""
        names = [
            "" if operand is None else self.materialize(operand).name
            for operand in _convert_scalars(inputs)
        ]
        while names and not names[-1]:
            names.pop()
        name = self.make_name(label or op_type)
        outputs = [f"{name}:{position}" for position in range(output_count)]
        self.nodes.append(helper.make_node(op_type, names, outputs, name, **attributes))
        return outputs

    def emit(
        self, op_type: str, *inputs: Any, dtype: Any = None, shape: Any = None, **attributes: Any
    ) -> OnnxValue:
        """Add a single-output node. `dtype` and `shape` default to those of the first input."""
        (name,) = self.add_node(op_type, inputs, **attributes)
        shape = inputs[0].shape if shape is None else shape
        return OnnxValue(name, np.dtype(inputs[0].dtype if dtype is None else dtype), tuple(shape))

    def map(self, op_type: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> OnnxValue:
        """Add an elementwise node that runs in the layout its operands are stored in."""
        operands = _convert_scalars(inputs)
        dtype = operands[-1].dtype if dtype is None else dtype
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        perms = next((t.perms for t in operands if isinstance(t, OnnxValue) and t.perms), None)
        if perms is None or len(perms) != len(shape):
            return self.emit(op_type, *operands, dtype=dtype, shape=shape, **attributes)
        permuted = [
            self.to_layout(operand, perms) if operand.shape else operand for operand in operands
        ]
        return replace(
            self.emit(op_type, *permuted, dtype=dtype, shape=shape, **attributes), perms=perms
        )

    def to_layout(self, operand: OnnxOperand, perms: Sequence[int]) -> OnnxOperand:
        """Return the operand that equals `operand` when transposed by `perms`."""
        padded = self.reshape(operand, (1,) * (len(perms) - len(operand.shape)) + operand.shape)
        return self.transpose(padded, np.argsort(perms).tolist())

    def transpose(self, operand: OnnxOperand, perms: Sequence[int]) -> OnnxOperand:
        if not isinstance(operand, OnnxValue):
            return np.transpose(operand, perms)
        composed = tuple(int(operand.perms[axis] if operand.perms else axis) for axis in perms)
        shape = tuple(operand.shape[axis] for axis in perms)
        return OnnxValue(
            operand.name,
            operand.dtype,
            shape,
            None if list(composed) == sorted(composed) else composed,
        )

    def reshape(self, operand: OnnxOperand, shape: Sequence[int]) -> OnnxOperand:
        shape = tuple(shape)
        if not isinstance(operand, OnnxValue):
            return np.reshape(operand, shape)
        if operand.shape == shape:
            return operand
        source = self._reshape_sources.get(operand, operand)
        if source.shape == shape:
            return source
        stored_axes = [
            axis for axis, size in zip(source.perms or (), source.shape, strict=False) if size > 1
        ]
        flat = replace(source, perms=None) if stored_axes == sorted(stored_axes) else source
        attributes = {"allowzero": 1} if math.prod(shape) == 0 else {}
        result = self._apply_layout_op(
            flat, lambda x: self.emit("Reshape", x, as_int64(shape), shape=shape, **attributes)
        )
        self._reshape_sources[result] = source
        return result

    def cast(self, operand: OnnxOperand, dtype: Any) -> OnnxOperand:
        """Convert as C does: integers wrap, and floats are truncated toward zero."""
        dtype = np.dtype(dtype)
        if operand.dtype == dtype:
            return operand
        if not isinstance(operand, OnnxValue):
            return operand.astype(dtype)
        attributes = {"saturate": 0} if dtype.name.startswith("float8") else {}
        self.opset = max(self.opset, 21 if attributes else 0)
        return self.map("Cast", operand, dtype=dtype, to=to_element_type(dtype), **attributes)

    def widen(self, operand: OnnxOperand) -> OnnxOperand:
        return self.cast(operand, get_compute_dtype(operand.dtype))

    def map_to_bool(self, op_type: str, *inputs: Any) -> OnnxValue:
        return self.map(op_type, *inputs, dtype=np.bool_)

    def slice(
        self, operand: OnnxOperand, starts: Any, sizes: Any, strides: Any = None
    ) -> OnnxValue:
        strides = as_int64([1] * len(starts) if strides is None else strides)
        ends = as_int64(starts) + as_int64(sizes) * strides
        ends[ends < 0] = np.iinfo(np.int64).min
        axes = as_int64(range(len(starts)))
        return self.emit("Slice", operand, as_int64(starts), ends, axes, strides, shape=sizes)

    def pad(
        self, operand: OnnxOperand, padding: Sequence[Sequence[int]], value: Any = 0
    ) -> OnnxOperand:
        """Pad each axis by `(before, after)`. A negative amount crops."""
        amounts = as_int64(padding).reshape(-1, 2)
        if not amounts.any():
            return operand
        if isinstance(operand, OnnxValue) and operand.perms:
            stored = self.to_layout(operand, operand.perms)
            return self.transpose(
                self.pad(stored, amounts[np.argsort(operand.perms)].tolist(), value), operand.perms
            )
        source = operand if operand.dtype in (np.int8, np.uint8) else self.widen(operand)
        fill = np.asarray(value, operand.dtype).astype(source.dtype)
        shape = (as_int64(operand.shape) + amounts.sum(1)).tolist()
        return self.cast(
            self.emit("Pad", source, amounts.T.ravel(), fill, shape=shape), operand.dtype
        )


def _convert_scalars(inputs: Sequence[Any]) -> list[Any]:
    dtype = next((operand.dtype for operand in reversed(inputs) if hasattr(operand, "dtype")), None)
    return [np.asarray(t, dtype) if type(t) in (bool, int, float) else t for t in inputs]
