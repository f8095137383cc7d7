"""Pools of 8-bit images, and the reductions that are pools. Lanes hold adjacent channels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.kernel import Call, Constant, Pointer
from workbench.backends.cortex_m.layers import ImageShape, LayerInput, Stripe, Window, WindowLayer
from workbench.backends.cortex_m.ops.builder import (
    CALL_INSTRUCTIONS,
    I32,
    VECTOR_BYTES,
    InstructionSet,
    OpBuilder,
)
from workbench.backends.cortex_m.ops.expression import Expression
from workbench.backends.cortex_m.ops.layer import OpKernel, OpLayer
from workbench.backends.cortex_m.ops.rescale import Rescale, emit_rescale
from workbench.backends.cortex_m.refusals import make_dtype_error
from workbench.backends.llvm.builder import Index, LLVMType, Register
from workbench.core.dtypes import INT8, UINT8, get_dtype_range
from workbench.core.fixed_point import compute_reciprocal_scale
from workbench.core.graph import Group, Node, Value
from workbench.errors import UnsupportedError
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div

MAX_HALFWORD_TERMS = 256  # so many bytes sum to a halfword
# Below these window sizes, a rounded product with a reciprocal is the exact mean, with ties away
# from zero. Both of the core op's roundings are too.
_MAX_AVERAGED_TERMS, _MAX_PADDED_AVERAGED_TERMS = 1 << 20, 2047


class Average(NamedTuple):
    input_zero_point: int
    output_zero_point: int


class Sum(NamedTuple):
    """Sums `input - zero_point`, and applies the `epilogue`, whose result has 8 bits."""

    zero_point: int
    epilogue: Expression


@dataclass(eq=False, kw_only=True)
class Pool(WindowLayer, OpLayer):
    """Reduces each window, without its padding: by `reduction` or, with none, to its maximum."""

    reduction: Average | Sum | None

    @property
    def data(self) -> bytes:
        return self.reduction.epilogue.data if isinstance(self.reduction, Sum) else b""

    def create_kernel(self, instruction_set: InstructionSet) -> PoolKernel:
        return PoolKernel(self, instruction_set)


def create_pool(group: Group, node: Node) -> Pool:
    """Return the layer of a `max_pool2d` or an `avg_pool2d` node."""
    source, attributes = node.inputs[0], node.attributes
    assert isinstance(source, Value)
    if source.dtype not in (INT8, UINT8):
        raise make_dtype_error(group, node.op.name, source.dtype)
    reduction = None
    if node.op.name == "avg_pool2d":
        reduction = Average(attributes["input_zp"], attributes["output_zp"])
        count = math.prod(map(min, attributes["kernel"], source.shape[1:3], strict=True))
        is_padded = any(attributes["pad"])
        limit = _MAX_PADDED_AVERAGED_TERMS if is_padded else _MAX_AVERAGED_TERMS
        if count > limit:
            raise UnsupportedError(
                f"it averages {count:,} elements, past the limit of {limit:,} "
                f"{'with' if is_padded else 'without'} padding; pool in two steps"
            )
    return _create_layer(group, node, attributes["kernel"], reduction, node.output)


def is_window_sum(node: Node) -> bool:
    """Return whether `node` is a depthwise convolution with ones, as ONNX's average pool is."""
    if node.op.name != "depthwise_conv2d":
        return False
    (source, weights, *biases), attributes = node.inputs, node.attributes
    assert source is not None
    return (
        isinstance(weights, np.ndarray)
        and weights.shape[3] == 1
        and bool((weights == attributes["weight_zp"] + 1).all())
        and all(bias is None for bias in biases)
        and source.dtype in (INT8, UINT8)
        and tuple(attributes["dilation"]) == (1, 1)
        and all(pad < weights.shape[index // 2] for index, pad in enumerate(attributes["pad"]))
    )


def create_window_sum(group: Group, node: Node, epilogue: Expression) -> Pool:
    """Return the layer of a `node` for which `is_window_sum` holds, and of the nodes after it."""
    reduction = Sum(node.attributes["input_zp"], epilogue)
    return _create_layer(
        group, node, np.asarray(node.inputs[1]).shape[:2], reduction, epilogue.output
    )


def _create_layer(
    group: Group, node: Node, sizes: Shape, reduction: Average | Sum | None, output: Value
) -> Pool:
    source, attributes = node.inputs[0], node.attributes
    assert isinstance(source, Value)
    rows, columns = map(
        Window, sizes, attributes["stride"], (1, 1), attributes["pad"][::2], strict=True
    )
    input_shape, output_shape = ImageShape(*source.shape[1:]), ImageShape(*node.output.shape[1:])
    if input_shape.height == output_shape.height == 1:
        # One row is the same bytes as one column, which can run in stripes.
        input_shape, output_shape = (ImageShape(w, h, c) for h, w, c in (input_shape, output_shape))
        rows, columns = columns, Window()
    return Pool(
        group=group,
        inputs=(LayerInput(source, input_shape, rows),),
        output=output,
        output_shape=output_shape,
        columns=columns,
        reduction=reduction,
    )


class _Taps(NamedTuple):
    """A loop over one axis of a window, whose `size` is at most `max_size`."""

    size: Index
    max_size: int
    stride: int


@dataclass(frozen=True)
class PoolWindows:
    """The function `(output, input, [data], row_count, top)`.

    `top` is the first window's first row in the whole input, which is negative in the padding.
    """

    instruction_set: InstructionSet
    layer: Pool

    @property
    def lanes(self) -> int:
        if self.instruction_set == "dsp":
            return 4
        return VECTOR_BYTES // 2 if self.layer.reduction else VECTOR_BYTES

    def build_function(self, name: str) -> OpBuilder:
        layer, shape = self.layer, self.layer.output_shape
        code = OpBuilder(name, self.instruction_set, 2 + bool(layer.data), 2)
        output, source, *data, row_count, top = code.parameters
        unroll = 4 if layer.rows.size * layer.columns.size <= 4 else 1
        for row, row_taps in self._walk_windows(code, 0, row_count, top, [output, source]):
            left = code.to_int32(-layer.columns.pad_before)
            for pixel, column_taps in self._walk_windows(code, 1, shape.width, left, row):
                taps = [row_taps, column_taps]
                blocks = code.walk_blocks(shape.channels, pixel, (1, 1), self.lanes, unroll)
                for (destination, corner), active_count in blocks:
                    if layer.reduction:
                        sums = self._sum_window(code, corner, taps)
                        count = row_taps.size * column_taps.size
                        results = [self._finish_sum(code, x, count, *data) for x in sums]
                    else:
                        results = [self._find_maximum(code, corner, taps)]
                    _store_results(code, results, destination, active_count)
        return code.finish()

    def _walk_windows(
        self, code: OpBuilder, axis: int, count: Index, first: Register, pointers: list[Register]
    ) -> Iterator[tuple[list[Register], _Taps]]:
        """Loop over `count` windows along `axis`, from the one at the position `first`."""
        layer, input_shape = self.layer, self.layer.inputs[0].shape
        window, size = (layer.rows, layer.columns)[axis], input_shape[axis]
        output_stride, stride = (
            math.prod(s[axis + 1 :]) for s in (layer.output_shape, input_shape)
        )
        extent = window.compute_input_range(0, layer.output_shape[axis], size)
        if not (extent.before or extent.after):
            for current in code.walk(count, pointers, (output_stride, stride * window.stride)):
                yield current, _Taps(window.size, window.size, stride)
            return
        origin = pointers[1] + code.call_intrinsic("smax", first, 0) * -stride
        position = [first]
        for (output,) in code.walk(count, pointers[:1], [output_stride], position):
            start = code.call_intrinsic("smax", position[0], 0)
            tap_count = code.emit_min(position[0] + window.size, size) - start
            yield (
                [output, origin + start * stride],
                _Taps(tap_count, min(window.size, size), stride),
            )
            position[0] += window.stride

    def _find_maximum(self, code: OpBuilder, corner: Register, taps: Sequence[_Taps]) -> Register:
        is_signed = self.layer.inputs[0].value.dtype == INT8
        type = LLVMType("i8", VECTOR_BYTES) if code.has_vectors else I32
        is_unrolled = _is_unrolled(taps)
        maximum = [] if is_unrolled else [code.load(type, corner)]
        for address in _walk_taps(code, corner, taps, maximum):
            element = code.load(type, address)
            if not maximum:
                maximum.append(element)
            elif code.has_vectors:
                maximum[0] = code.call_intrinsic(
                    "smax" if is_signed else "umax", maximum[0], element
                )
            else:  # the subtraction sets the flags by which `sel` selects each byte
                code.call(f"llvm.arm.{'s' if is_signed else 'u'}sub8", I32, maximum[0], element)
                maximum[0] = code.call("llvm.arm.sel", I32, maximum[0], element)
        return maximum[0]

    def _sum_window(
        self, code: OpBuilder, corner: Register, taps: Sequence[_Taps]
    ) -> list[Register]:
        """Return i32 sums: of each channel or, as vectors, of the even and of the odd channels."""
        dtype = self.layer.inputs[0].value.dtype
        if math.prod(item.max_size for item in taps) > MAX_HALFWORD_TERMS:
            totals = [code.to_register(code.word_type, 0)] * (2 if code.has_vectors else 4)
            for (address,) in code.walk(taps[0].size, [corner], [taps[0].stride], totals):
                parts = self._sum_window(code, address, taps[1:])
                totals[:] = map(Register.__add__, totals, parts, strict=True)
            return totals
        type = LLVMType("i16", VECTOR_BYTES // 2) if code.has_vectors else I32
        sums = [code.to_register(type, 0)] * (1 if code.has_vectors else 2)
        for address in _walk_taps(code, corner, taps, sums):
            if code.has_vectors:
                sums[0] += code.load_elements(dtype, address, type)
                continue
            word, name = code.load(I32, address), f"llvm.arm.{'s' if dtype == INT8 else 'u'}xtab16"
            words = [word, code.call_intrinsic("fshr", word, word, 8)]
            sums[:] = (code.call(name, I32, *pair) for pair in zip(sums, words, strict=True))
        words = [code.bitcast(x, "i32") if code.has_vectors else x for x in sums]
        shift = "ashr" if dtype == INT8 else "lshr"
        return [code.emit_binary(shift, x << bits, 16) for bits in (16, 0) for x in words]

    def _finish_sum(
        self, code: OpBuilder, total: Register, count: Index, data: Register | None = None
    ) -> Register:
        reduction, dtype, lanes = self.layer.reduction, self.layer.output.dtype, total.type.lanes
        if isinstance(reduction, Sum):
            zero_point, epilogue = reduction
            offset = count * zero_point
            offset = code.broadcast(offset, lanes) if isinstance(offset, Register) else offset
            return epilogue.emit(code, {epilogue.inputs[0]: total - offset}, data)
        assert reduction
        input_zp, output_zp = reduction
        low, high = (int(bound) for bound in get_dtype_range(dtype))
        if isinstance(count, int):
            multiplier, shift = map(int, compute_reciprocal_scale(count))
            rescale = Rescale(multiplier, shift, dtype, input_zp * count, output_zp)
            return emit_rescale(code, total, (low * count, high * count), rescale)
        reciprocal = code.call_intrinsic("umin", code.to_int32(1 << 31) // count + 1, 2**31 - 1)
        centered = total - code.broadcast(count * input_zp, lanes)
        mean = code.multiply_high(centered << 1, code.broadcast(reciprocal, lanes), rounds=True)
        return mean + output_zp if input_zp == output_zp else code.clip(mean + output_zp, low, high)


def _is_unrolled(taps: Sequence[_Taps]) -> bool:
    is_fixed = all(isinstance(item.size, int) for item in taps)
    return is_fixed and math.prod(item.max_size for item in taps) <= 9


def _walk_taps(
    code: OpBuilder, corner: Register, taps: Sequence[_Taps], carried: list[Register]
) -> Iterator[Register]:
    """Loop over the address of each element of a window."""
    if not taps:
        yield corner
        return
    count, _, stride = taps[0]
    if isinstance(count, Register):
        addresses = code.walk(count, [corner], [stride], carried)
    else:
        is_innermost = all(item.max_size == 1 for item in taps[1:])
        unroll = 8 if is_innermost or _is_unrolled(taps) else 1
        addresses = code.walk_unrolled(count, [corner], [stride], unroll, carried)
    for (address,) in addresses:
        yield from _walk_taps(code, address, taps[1:], carried)


def _store_results(
    code: OpBuilder, results: Sequence[Register], address: Register, active_count: Index | None
) -> None:
    """Store the first `active_count` channels of packed maxima, or of what `_sum_window` gave."""
    if code.has_vectors:
        if len(results) == 2:
            even, odd = (code.bitcast(x, "i16") for x in results)
            results = [code.shuffle([0, 8, 2, 10, 4, 12, 6, 14], even, odd)]
        code.store_elements(results[0], 1, address, active_count)
    elif len(results) == 1 and active_count is None:
        code.store(results[0], address)
    else:
        assert not isinstance(active_count, Register)
        for index in range(active_count or 4):
            result = results[index] if len(results) > 1 else results[0] >> 8 * index
            code.store_elements(result, 1, address + index)


class PoolKernel(OpKernel[Pool]):
    def estimate_instructions(self, row_count: int) -> float:
        layer, shape = self.layer, self.layer.output_shape
        lanes = PoolWindows(self.instruction_set, layer).lanes
        per_tap = 2 if self.has_vectors else 3
        per_block = per_tap * layer.rows.size * layer.columns.size + 14 * bool(layer.reduction)
        per_pixel = ceil_div(shape.channels, lanes) * per_block + 5
        return CALL_INSTRUCTIONS + row_count * shape.width * per_pixel

    def create_calls(self, stripe: Stripe) -> list[Call]:
        layer = self.layer
        data = [Pointer(Constant(layer.data))] if layer.data else []
        top = stripe.start * layer.rows.stride - layer.rows.pad_before
        pointers = Pointer("output"), Pointer(0), *data
        return [Call(PoolWindows(self.instruction_set, layer), (*pointers, stripe.row_count, top))]
