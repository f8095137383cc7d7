"""Instruction selection for one group: from its outputs backwards, one rule for each core op."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench.backends.byte_functions import POINTWISE_OPS
from workbench.backends.npu.layers import MAX_STRIDE, Layer, TensorOperation
from workbench.backends.npu.stream.operation import Operator, Rounding, Scale
from workbench.backends.npu.tensor_view import TensorView, split_into_nhwc
from workbench.core import compose
from workbench.core.dtypes import INT8, INT16, INT32, UINT8, get_dtype_range
from workbench.core.graph import Group, Node, Operand, Value
from workbench.core.range_analysis import get_range, propagate_ranges
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div

NARROW_DTYPES = (INT8, UINT8, INT16)  # what the MAC array and the pools take
NPU_DTYPES = (*NARROW_DTYPES, INT32)
MAX_OPERATION_COUNT = 4096  # for one layer
MAX_AXIS_SIZE = 1 << 16  # of one operation
_MAX_DEPTH = 100
QUANTIZE_REMEDY = "quantize the model to int8, as model.quantize(samples) does"


class FallbackError(Exception):
    """The NPU cannot compute a group exactly, so it falls back to the CPU."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason, remedy)
        self.reason, self.remedy = reason, remedy


class OutputStage(NamedTuple):
    """How an operation scales, offsets and saturates its result, and the value that it writes.

    `multiplier` and `shift` are integers, or arrays with one entry for each channel.
    """

    output: Value
    multiplier: Any = 1
    shift: Any = 0
    rounding: Rounding = Rounding.HALF_UP
    zero_point: int = 0

    @property
    def scale(self) -> Scale | None:
        """The scale in its lowest terms, or None if it differs between channels."""
        if np.size(self.multiplier) > 1 or np.size(self.shift) > 1:
            return None
        multiplier, shift = np.asarray(self.multiplier).item(), np.asarray(self.shift).item()
        rounds_twice = self.rounding is Rounding.DOUBLE and shift > 31
        divisor = 1 if rounds_twice else math.gcd(multiplier, 1 << shift)
        return Scale(multiplier // divisor, shift + 1 - divisor.bit_length())

    def create_view(self, *shape: int) -> TensorView:
        view = TensorView.create_dense(self.output, self.output.dtype, shape)
        return view._replace(zero_point=self.zero_point)


# The operations that compute a node and apply a stage to it; or an equivalent expression of core
# ops, to lower instead; or None if the operations could not apply that stage.
type Lowered = list[TensorOperation] | Operand | None
type Rule = Callable[[LayerBuilder, Node, OutputStage], Lowered]


class LayerBuilder:
    """Lowers a copy of a group's nodes, on which rules may trace further core ops.

    Attributes:
        values: The copy of each of the group's values.
        layers: The layers so far, in execution order.
    """

    def __init__(self, group: Group, get_storage: Callable[[Value], Value], lower: Rule) -> None:
        self.group, self._lower = group, lower
        self.layers: list[Layer] = []
        self._depth = 0  # of the recursion of `store`
        self._trace: list[Node] = []
        self._producers: dict[Value, Node] = {}
        self.values = {value: replace(value, trace=self._trace) for value in group.inputs}
        self._storage = {self.values[value]: get_storage(value) for value in group.inputs}
        for node in group.nodes:
            inputs = tuple(self.values[x] if isinstance(x, Value) else x for x in node.inputs)
            output = self.values[node.output] = replace(node.output, trace=self._trace)
            self._trace.append(replace(node, inputs=inputs, outputs=(output,)))
        for node in self._trace:
            _infer_range(node)
        # No step of TFLite's fixed-point softmax overflows, which intervals are too coarse to show.
        self._source_nodes = set() if group.op.type == "SOFTMAX" else set(self._trace)

    def get_producer(self, operand: Operand | None) -> Node | None:
        for node in self._trace[len(self._producers) :]:
            self._producers[node.output] = node
        return self._producers.get(operand) if isinstance(operand, Value) else None

    def match_chain(self, operand: Operand | None, *names: str) -> list[Node]:
        """Return the producer of `operand`, that of its first input and so on, if so named."""
        nodes = []
        for name in names:
            node = self.get_producer(operand)
            if node is None or node.op.name != name:
                return []
            nodes.append(node)
            operand = node.inputs[0]
        return nodes

    def is_from_model(self, node: Node) -> bool:
        """Return False for a node that is known to stay in range: a rule's, or a softmax's."""
        return node in self._source_nodes

    def may_overflow(self, node: Node) -> bool:
        """Return whether the model's `node` may wrap around, where the hardware would saturate."""
        if node.op.name in ("abs", "negate") and node.output.dtype.kind == "i":
            is_bounded = get_range(get_operands(node)[0])[0] > get_dtype_range(node.output.dtype)[0]
        else:
            is_bounded = node.output.range is not None
        return self.is_from_model(node) and not is_bounded

    def require_no_overflow(self, node: Node) -> None:
        # A format's run-time check makes overflow an error, and the simulator verifies it.
        if self.may_overflow(node) and not node.check:
            raise FallbackError(
                f"its {node.output.dtype} {node.op.name} may wrap around, where the NPU saturates",
                QUANTIZE_REMEDY,
            )

    def create_temporary(self, shape: Shape, dtype: np.dtype) -> Value:
        """Return a value with no node, for a layer that a rule appends to `layers` itself."""
        return Value(shape, dtype, self._trace)

    def is_stored(self, value: Operand) -> bool:
        return isinstance(value, Value) and value in self._storage

    def store(self, value: Value) -> Value:
        """Emit the layers that compute `value`, and return the value whose bytes hold it."""
        if value not in self._storage:
            node = self.get_producer(value)
            assert node
            if (depth := self._depth) > _MAX_DEPTH:
                raise FallbackError(f"it has a chain of more than {_MAX_DEPTH} steps")
            self._depth += 1
            lowered = self._lower(self, node, OutputStage(value))
            if isinstance(lowered, Value):
                self._storage[value] = self.store(lowered)
            else:
                assert isinstance(lowered, list)
                require_operation_count(sum(map(count_operations, lowered)))
                self.layers.append(Layer(value, lowered, [self.group]))
                self._storage[value] = value
            self._depth = depth
        return self._storage[value]

    def create_view(self, operand: Operand) -> TensorView:
        """Return a dense view of `operand`, which is computed if need be."""
        if operand.dtype not in NPU_DTYPES:
            remedy = QUANTIZE_REMEDY if operand.dtype.kind not in "biu" else ""
            raise FallbackError(f"it computes on {operand.dtype}, which the NPU lacks", remedy)
        slices = [] if self.is_stored(operand) else self.match_chain(operand, "slice")
        if slices and not slices[0].attributes["step"]:  # adjacent elements need no copy
            view = self.create_view(get_operands(slices[0])[0])
            for axis, start in enumerate(slices[0].attributes["start"]):
                view = view.slice(axis, start, operand.shape[axis])
            if view.is_dense:
                return view.reshape(*operand.shape)
        source = self.store(operand) if isinstance(operand, Value) else np.array(operand, order="C")
        return TensorView.create_dense(source, operand.dtype, operand.shape)

    def create_int32_view(self, operand: Operand) -> TensorView:
        return self.create_view(compose.cast(operand, INT32))

    def find_narrow_source(self, operand: Operand) -> tuple[Value, int] | None:
        """Return an 8-bit or 16-bit value, and the zero point that `operand` subtracts from it."""
        if isinstance(operand, Value) and operand.dtype in NARROW_DTYPES:
            return operand, 0
        node = self.get_producer(operand)
        if node is None or operand.dtype != INT32:
            return None
        name, attributes, source = node.op.name, node.attributes, get_operands(node)[0]
        offset = 0 if name in ("cast", "reshape") else None
        if name == "sub" and source.size == operand.size:
            offset = get_scalar(node.inputs[1])
        elif name == "rescale" and np.all(attributes["multiplier"] == 1 << attributes["shift"]):
            offset = attributes["input_zp"] - attributes["output_zp"]
        if offset is None or not (narrow := self.find_narrow_source(source)):
            return None
        low, high = get_dtype_range(narrow[0].dtype)
        return (narrow[0], narrow[1] + offset) if low <= narrow[1] + offset <= high else None

    def create_narrow_view(self, operand: Operand) -> TensorView | None:
        """Return a view, with a zero point, of `find_narrow_source(operand)`."""
        if not (narrow := self.find_narrow_source(operand)):
            return None
        return self.create_view(narrow[0]).reshape(*operand.shape)._replace(zero_point=narrow[1])

    def collect_expression(self, operand: Operand) -> tuple[list[Node], set[Value]]:
        """Return the pointwise nodes that compute `operand`, and the values that they read."""
        nodes: dict[Node, None] = {}
        leaves, pending = set(), [operand]
        while pending:
            item = pending.pop()
            node = self.get_producer(item)
            if node is None or node.op.name not in POINTWISE_OPS or self.is_stored(item):
                leaves.update([item] if isinstance(item, Value) else [])
            elif node not in nodes:
                nodes[node] = None
                pending += get_operands(node)
        return list(nodes), leaves

    def substitute(self, operand: Operand, old: Value, new: Operand) -> Operand:
        """Trace the expression of `operand` again, with `new` in place of `old`."""
        if operand is old or not (node := self.get_producer(operand)):
            return new if operand is old else operand
        inputs = (self.substitute(item, old, new) for item in get_operands(node))
        result: Operand = node.op(*inputs, **node.attributes)
        return result

    def evaluate(self, operand: Any, arrays: Mapping[Value, np.ndarray]) -> np.ndarray:
        """Compute a pointwise expression on other `arrays`, whose shapes need only broadcast."""
        known = dict(arrays)

        def compute(operand: Any) -> Any:
            if not isinstance(operand, Value):
                return operand.reshape(()) if operand.size == 1 else operand
            if operand not in known:
                node = self.get_producer(operand)
                assert node
                inputs = [compute(item) for item in node.inputs]
                is_reshape = node.op.name == "reshape"
                known[operand] = (
                    inputs if is_reshape else node.op.compute(inputs, node.attributes)
                )[0]
            return known[operand]

        return np.asarray(compute(operand))


def _infer_range(node: Node) -> None:
    propagate_ranges([node])
    if node.output.dtype.kind not in "iu":
        return
    if node.op.name == "clamp":
        node.output.range = int(node.attributes["min_val"]), int(node.attributes["max_val"])
    elif node.op.name == "slice":
        node.output.range = get_range(get_operands(node)[0])


def get_operands(node: Node) -> list[Operand]:
    """Return the inputs of `node`, without the optional ones that it lacks."""
    return [operand for operand in node.inputs if operand is not None]


def get_scalar(operand: Operand | None) -> int | None:
    """Return the value of a constant whose elements are all equal, or None."""
    is_uniform = isinstance(operand, np.ndarray) and operand.min() == operand.max()
    return int(operand.flat[0]) if isinstance(operand, np.ndarray) and is_uniform else None


def enumerate_values(dtype: np.dtype) -> np.ndarray:
    low, high = get_dtype_range(dtype)
    return np.arange(low, high + 1).astype(dtype)


def require_operation_count(count: float) -> None:
    if count > MAX_OPERATION_COUNT:
        raise FallbackError(
            f"it would take more than {MAX_OPERATION_COUNT:,} NPU operations",
            "use a smaller batch or stride",
        )


def compute_part_shape(operation: TensorOperation) -> Shape:
    """Return the largest output shape for which one hardware operation can run `operation`."""
    sizes = []
    for axis in (1, 2):
        extent, stride, _ = operation.get_window(axis)
        is_input_long = operation.inputs[0].shape[axis] > MAX_AXIS_SIZE
        size = (MAX_AXIS_SIZE - extent) // stride + 1 if is_input_long else MAX_AXIS_SIZE
        sizes.append(size if stride <= MAX_STRIDE else 1)
    return 1, *sizes, MAX_AXIS_SIZE


def count_operations(operation: TensorOperation) -> int:
    """Return the number of hardware operations that `operation` is split into."""
    if operation.is_batch_of_pixels:
        return 1
    sizes = zip(operation.output.shape, compute_part_shape(operation), strict=True)
    return math.prod(ceil_div(size, part_size) for size, part_size in sizes)


def build_pointwise(
    operator: Operator, output: TensorView, inputs: Sequence[TensorView], **fields: Any
) -> list[TensorOperation]:
    """Return operations on views of any rank. `inputs` are broadcast to the shape of `output`."""
    if is_reversed := len(inputs) == 2 and _rank_as_first(inputs[1]) > _rank_as_first(inputs[0]):
        inputs = inputs[::-1]  # only the second input can be a scalar, or broadcast its channels
    views = [output, *(view.broadcast(output.shape) for view in inputs)]
    parts = split_into_nhwc(views, MAX_OPERATION_COUNT)
    require_operation_count(math.inf if parts is None else len(parts))
    return [
        TensorOperation(operator, part, tuple(others), are_operands_reversed=is_reversed, **fields)
        for part, *others in parts or ()
    ]


def _rank_as_first(view: TensorView) -> tuple[Shape, int, bool]:
    return view.shape[-1:], view.size, isinstance(view.source, Value)


def build_copy(output: TensorView, source: TensorView, **fields: Any) -> list[TensorOperation]:
    """Return operations that copy `source`: average pools of one element, as on a device."""
    if source.dtype == INT32:  # a pool takes at most 16 bits, so it copies each element in halves
        output, source = (
            view._replace(dtype=INT16, shape=(*view.shape, 2), strides=(*view.strides, 2))
            for view in (output, source.broadcast(output.shape))
        )
    return build_pointwise(Operator.AVERAGE_POOL, output, [source], **{"scale": Scale(), **fields})
