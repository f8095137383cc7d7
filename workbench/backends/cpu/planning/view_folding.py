"""Folds data movement ops into strided views, and emits a copy where no view can express one."""

import math

import numpy as np

from workbench.backends.cpu.arrays import intern_constant
from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.low_level_ir import (
    InsertAttributes,
    LowLevelOp,
    SliceAttributes,
    TileAttributes,
    TransposeAttributes,
)
from workbench.backends.cpu.planning.call_emission import CallEmitter
from workbench.backends.cpu.strided_view import (
    ArenaBlock,
    Dims,
    StridedView,
    join_axes,
    make_dense_dims,
    make_dense_view,
    merge_dims,
    slice_axes,
    split_dims_by_axis,
)
from workbench.backends.strides import compute_row_major_strides
from workbench.core.graph import Group, Operand, Value
from workbench.graph import Op, Shape


class ViewFolder:
    """Maps each stored value and each constant to the strided view that holds it."""

    def __init__(self, emitter: CallEmitter) -> None:
        self.value_views: dict[Value, StridedView] = {}
        self._emitter = emitter
        # By `id`. Each array is referenced, so that no other reuses its id.
        self._constant_views: dict[int, tuple[np.ndarray, StridedView]] = {}
        self._producers: dict[Value, Group] = {}  # to which a copy of the value is attributed
        self._constant_owner: tuple[Op, ...] = ()

    def begin_op(self, op: LowLevelOp) -> None:
        """Attribute the result of `op`, and the constants read from now on, to its group."""
        self._producers[op.result] = op.group
        self._constant_owner = op.group.members

    def allocate(self, value: Value) -> StridedView:
        view = self.value_views[value] = make_dense_view(value.size, value.dtype)
        return view

    def get_view(self, operand: Operand) -> StridedView:
        if isinstance(operand, Value):
            return self.value_views[operand]
        if id(operand) not in self._constant_views:
            if operand.flags.c_contiguous and operand.flags.aligned:
                base = operand.reshape(-1)
            else:
                base = intern_constant(operand, self._constant_owner)
            view = StridedView(base, operand.dtype, make_dense_dims(operand.size))
            self._constant_views[id(operand)] = operand, view
        return self._constant_views[id(operand)][1]

    def materialize(self, operand: Operand) -> StridedView:
        """Return a dense view of `operand`, and emit a copy first if its view is strided."""
        view = self.get_view(operand)
        if isinstance(operand, Value) and not view.is_dense:
            view = self._emitter.emit_copy(view, self._producers[operand])
            self.value_views[operand] = view
        return view

    def broadcast(self, operand: Operand, shape: Shape) -> StridedView:
        if operand.size == math.prod(shape):
            return self.get_view(operand)
        if operand.size == 1:  # the commonest case: a scale or a bound
            base, dtype, _, start = self.get_view(operand)
            return StridedView(base, dtype, ((math.prod(shape), 0),), start)
        view, axes = self._split_axes(operand, (1,) * (len(shape) - operand.ndim) + operand.shape)
        broadcast_axes = (axis or ((size, 0),) for axis, size in zip(axes, shape, strict=True))
        return view._replace(dims=join_axes(broadcast_axes))

    def allocate_destination(self, op: LowLevelOp) -> StridedView:
        """Return the view that `op` writes, and allocate its result if no earlier op has."""
        view = self.value_views.get(op.result) or self.allocate(op.result)
        if op.opcode != Opcode.INSERT:
            return view
        region, strides = InsertAttributes.from_op(op), compute_row_major_strides(op.result.shape)
        start = sum(index * stride for index, stride in zip(region.start, strides, strict=True))
        return view._replace(dims=merge_dims(zip(region.shape, strides, strict=True)), start=start)

    def fold_reshape(self, source: Operand, result: Value) -> None:
        self.value_views[result] = self.get_view(source)
        if source_group := isinstance(source, Value) and self._producers.get(source):
            self._producers[result] = source_group  # a later copy is due to the op that strided it

    def fold_view_op(self, op: LowLevelOp) -> None:
        self.value_views[op.result] = self._apply_view_op(op)

    def _apply_view_op(self, op: LowLevelOp) -> StridedView:
        (source,) = op.operands
        if op.opcode == Opcode.EXTEND_ROWS:
            return self._extend_rows(source, op.result.shape[-1], op.group)
        view, axes = self._split_axes(source, source.shape)
        if op.opcode == Opcode.TRANSPOSE:
            perms = TransposeAttributes.from_op(op).perms
            return view._replace(dims=join_axes(axes[axis] for axis in perms))
        if op.opcode == Opcode.TILE:
            pairs = zip(TileAttributes.from_op(op).multiples, axes, strict=True)
            return view._replace(dims=join_axes(((count, 0), *axis) for count, axis in pairs))
        attributes = SliceAttributes.from_op(op)
        sliced = slice_axes(axes, attributes.start, op.result.shape, attributes.step)
        if sliced is None:
            self.materialize(source)
            return self._apply_view_op(op)
        dims, offset = sliced
        return view._replace(dims=dims, start=view.start + offset)

    def _extend_rows(self, source: Operand, length: int, group: Group) -> StridedView:
        """Return a view whose rows run on into the next, and grow the block for the last row."""
        view, pitch = self.materialize(source), source.shape[-1]
        if not isinstance(view.base, ArenaBlock):
            view = self._emitter.emit_copy(view, group)
        assert isinstance(view.base, ArenaBlock)
        end = view.start + source.size + length - pitch
        view.base.size = max(view.base.size, end * view.dtype.itemsize)
        return view._replace(dims=merge_dims([(source.size // pitch, pitch), (length, 1)]))

    def _split_axes(self, operand: Operand, shape: Shape) -> tuple[StridedView, list[Dims]]:
        """Return a view of `operand` and its dimensions for each axis of `shape`."""
        axes = split_dims_by_axis(self.get_view(operand).dims, shape)
        if axes is None:
            self.materialize(operand)
            return self._split_axes(operand, shape)
        return self.get_view(operand), axes
