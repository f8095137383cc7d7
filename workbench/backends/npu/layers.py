"""The scheduler's unit of work: a layer is the hardware operations that write one tensor."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from workbench.backends.cascades.graph import ReceptiveField, compute_input_rows
from workbench.backends.npu.stream.encoder import MAX_KERNEL_STRIDE
from workbench.backends.npu.stream.operation import (
    ActivationFunction,
    Kernel,
    OperandScaling,
    Operator,
    Padding,
    Rounding,
    Scale,
)
from workbench.backends.npu.stream.weights import ScaleRecords
from workbench.backends.npu.tensor_view import TensorView, get_nhwc_shape
from workbench.core import window
from workbench.core.graph import Group, Value

MAX_STRIDE = MAX_KERNEL_STRIDE  # a larger one takes an operation for each output row or column
MAX_PADDING = 127


@dataclass(eq=False)
class Filter:
    """The constants of a convolution. `weights` are OHWI, with their zero point subtracted."""

    weights: np.ndarray
    records: ScaleRecords


class TensorOperation(NamedTuple):
    """A hardware operation on NHWC views, of any batch, size and stride. See `KernelOperation`."""

    operator: Operator
    output: TensorView
    inputs: tuple[TensorView, ...]
    kernel: Kernel = Kernel()
    padding: Padding = Padding()
    filter: Filter | None = None
    scale: Scale | None = None
    rounding: Rounding = Rounding.DOUBLE
    operand_scaling: OperandScaling = OperandScaling()
    are_operands_reversed: bool = False
    clamp: tuple[int, int] | None = None
    function: ActivationFunction = ActivationFunction.NONE
    table: bytes = b""

    @property
    def is_copy(self) -> bool:
        """Whether it changes no element, except by its clamp and its function."""
        source, output = self.inputs[0], self.output
        return (
            (self.operator, self.kernel, self.scale) == (Operator.AVERAGE_POOL, Kernel(), Scale())
            and (source.dtype, source.zero_point) == (output.dtype, output.zero_point)
            and source.dtype == output.source.dtype
        )

    @property
    def is_batch_of_pixels(self) -> bool:
        """Whether its batch can run as the columns of one operation."""
        views = self.output, *self.inputs
        return (
            self.output.shape[0] > 1
            and not any(self.padding)
            and all(view.shape[1:3] == (1, 1) and view.strides[0] >= 0 for view in views)
        )

    def get_window(self, axis: int) -> tuple[int, int, int]:
        """Return the extent, the stride and the leading padding along the height or the width."""
        kernel = self.kernel
        if axis == 1:
            return kernel.dilated_height, kernel.stride_y, self.padding.top
        return kernel.dilated_width, kernel.stride_x, self.padding.left

    def crop(self, axis: int, start: int, stop: int) -> TensorOperation:
        """Return the operation that computes only `start` to `stop` along `axis` of the output."""
        output, source = self.output.slice(axis, start, stop - start), self.inputs[0]
        if axis == 3 and self.operator in (Operator.CONVOLUTION, Operator.REDUCE_SUM):
            return self._replace(output=output)
        if axis in (0, 3) or len(self.inputs) > 1:
            inputs = tuple(view.slice(axis, start, stop - start) for view in self.inputs)
            return self._replace(output=output, inputs=inputs)
        extent, stride, before = self.get_window(axis)
        rows = compute_input_rows(start, stop, source.shape[axis], extent, stride, 1, before)
        padding = list(self.padding)
        padding[axis - 1 :: 2] = rows.before, rows.after
        source = source.slice(axis, rows.start, rows.stop - rows.start)
        return self._replace(output=output, inputs=(source,), padding=Padding(*padding))

    def crop_to_stripe(self, axis: int, start: int, stop: int) -> TensorOperation | None:
        """Like `crop`, in the coordinates of the output tensor. None if it has no row there."""
        box = self.output.find_box()
        assert box
        start, stop = start - box.origin[axis], stop - box.origin[axis]
        start, stop = max(start, 0), min(stop, self.output.shape[axis])
        return self.crop(axis, start, stop) if start < stop else None


@dataclass(eq=False)
class Layer:
    """`operations` write disjoint parts of `output`. Their cost goes to the first of `groups`."""

    output: Value
    operations: list[TensorOperation]
    groups: list[Group]

    @cached_property
    def inputs(self) -> list[Value]:
        sources = (view.source for operation in self.operations for view in operation.inputs)
        return list({source: None for source in sources if isinstance(source, Value)})

    @cached_property
    def receptive_fields(self) -> dict[int, dict[Value, ReceptiveField | None]]:
        """For each axis that the layer can be striped along, the receptive field of each input.

        It is None for an input whose rows are not read in order, such as a transposed one.
        """
        boxes = [operation.output.find_box() for operation in self.operations]
        return {
            axis: {value: self._compute_receptive_field(value, axis) for value in self.inputs}
            for axis in (1, 2)
            if all(box and box.steps[axis] == 1 for box in boxes)
        }

    def _compute_receptive_field(self, value: Value, axis: int) -> ReceptiveField | None:
        """Return the window that covers every read of `value`, if all advance at one rate."""
        shapes, strides, starts, stops = set(), set(), [], []
        for operation in self.operations:
            extent, stride, before = operation.get_window(axis)
            for view in (view for view in operation.inputs if view.source is value):
                shapes.add(shape := view.infer_source_shape())
                box, output_box = view.find_box(shape), operation.output.find_box()
                if box is None or output_box is None:
                    return None
                step = box.steps[axis]
                strides.add(stride * step)
                starts.append(box.origin[axis] - (output_box.origin[axis] * stride + before) * step)
                stops.append(starts[-1] + window.compute_kernel_extent(extent, step))
        if len(shapes) > 1 or len(strides) > 1:
            return None
        extent, is_reshaped = max(stops) - min(starts), shape != get_nhwc_shape(value.shape)
        return ReceptiveField(shape[axis], extent, strides.pop(), -min(starts), is_reshaped)


def fuse_layers(layers: Sequence[Layer], stored_values: Collection[Value]) -> list[Layer]:
    """Fuse each activation into the layer before it, and each pad into the convolution after it.

    `stored_values` are read by something other than `layers`, and so must reach memory.
    """
    use_counts = Counter(value for layer in layers for value in layer.inputs)
    fused: list[Layer] = []
    for layer in layers:
        link = fused[-1].output if fused else None
        if link and [link] == layer.inputs and use_counts[link] == 1 and link not in stored_values:
            merged = _fuse_activation(fused[-1], layer) or _fuse_padding(fused[-1], layer)
            if merged:
                fused[-1] = merged
                continue
        fused.append(layer)
    return fused


def _fuse_activation(producer: Layer, consumer: Layer) -> Layer | None:
    activation, *others = consumer.operations
    views = activation.output, *activation.inputs
    covers_tensors = all(view.is_dense and view.size == view.source.size for view in views)
    if others or not activation.is_copy or not covers_tensors:
        return None
    if any(
        (operation.clamp and activation.clamp)
        or operation.function
        or operation.output.dtype != activation.output.dtype
        for operation in producer.operations
    ):
        return None
    operations = [
        operation._replace(
            output=operation.output._replace(source=consumer.output),
            clamp=operation.clamp or activation.clamp,
            function=activation.function,
            table=activation.table,
        )
        for operation in producer.operations
    ]
    return Layer(consumer.output, operations, [*dict.fromkeys(producer.groups + consumer.groups)])


def _fuse_padding(producer: Layer, consumer: Layer) -> Layer | None:
    """Fuse if `producer` copies a tensor and surrounds it with the convolution's zero point."""
    (copy, *fills), (convolution, *others) = producer.operations, consumer.operations
    padded, box = convolution.inputs[0], copy.output.find_box()
    padded_box = padded.find_box()
    if others or not (convolution.filter and fills and box and padded_box):
        return None
    is_plain_pad = (
        all(item.is_copy and not (item.clamp or item.function) for item in producer.operations)
        and box.steps == padded_box.steps == (1, 1, 1, 1)
        and padded_box.origin == (0, 0, 0, 0)
        and copy.output.dtype == padded.dtype
        and copy.output.shape[::3] == padded.shape[::3] == producer.output.shape[::3]
    )
    constants = (fill.inputs[0].source for fill in fills)
    if not is_plain_pad or not all(
        isinstance(item, np.ndarray) and (item == padded.zero_point).all() for item in constants
    ):
        return None
    _, top, left, _ = box.origin
    operation = convolution._replace(
        inputs=(copy.inputs[0]._replace(zero_point=padded.zero_point),),
        padding=Padding(convolution.padding.top + top, convolution.padding.left + left),
    )
    for axis in (1, 2):
        operation = operation.crop(axis, 0, operation.output.shape[axis])
        if max(operation.padding[axis - 1 :: 2]) >= min(operation.get_window(axis)[0], MAX_PADDING):
            return None
    return Layer(consumer.output, [operation], [*dict.fromkeys(consumer.groups + producer.groups)])
