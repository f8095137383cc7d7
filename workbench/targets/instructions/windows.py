"""Convolutions and pooling, with the dispatch of CMSIS-NN's wrapper functions."""

import math
from functools import lru_cache
from typing import NamedTuple

from workbench.graph import Op, Tensor
from workbench.targets.instructions.loops import (
    ONCE,
    KernelCall,
    KernelModel,
    TripCounts,
    add_counts,
    count_copies,
    get_input,
    nest,
    unroll,
)
from workbench.targets.instructions.matrix import (
    MAX_INT16_FAST_DEPTH,
    count_product,
    get_arithmetic,
)

_MVE_CHANNEL_BLOCK = 124  # CH_IN_BLOCK_MVE
_MIN_REVERSED_CHANNELS = 17  # one more than REVERSE_TCOL_EFFICIENT_THRESHOLD
_MAX_ENUMERATED_TAPS = 256


class _Axis(NamedTuple):
    input_size: int
    output_size: int
    kernel: int
    stride: int
    dilation: int

    @property
    def total_padding(self) -> int:
        extent = (self.output_size - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        return max(extent - self.input_size, 0)

    @property
    def padding(self) -> int:
        return self.total_padding // 2


@lru_cache(maxsize=4096)
def _count_valid_taps(axis: _Axis) -> int:
    """Return the number of (output, tap) pairs that read the input and not its padding."""
    taps = range(0, axis.kernel, -(-axis.kernel // _MAX_ENUMERATED_TAPS))  # samples a huge kernel
    count = 0
    for tap in taps:
        offset = tap * axis.dilation - axis.padding
        first = max(-(offset // axis.stride), 0)
        last = min((axis.input_size - 1 - offset) // axis.stride, axis.output_size - 1)
        count += max(last - first + 1, 0)
    return count * axis.kernel // len(taps)


class _Window(NamedTuple):
    batch_size: int
    y: _Axis
    x: _Axis

    @classmethod
    def create(cls, op: Op, source: Tensor, output: Tensor, kernel: tuple[int, ...]) -> _Window:
        y, x = (
            _Axis(
                source.shape[index],
                output.shape[index],
                kernel[index - 1],
                op.attributes.get(f"stride_{name}", 1),
                op.attributes.get(f"dilation_{name}_factor", 1),
            )
            for index, name in ((1, "h"), (2, "w"))
        )
        return cls(source.shape[0], y, x)

    @property
    def pixel_count(self) -> int:
        """The number of output pixels in one batch item."""
        return self.y.output_size * self.x.output_size

    @property
    def tap_count(self) -> int:
        return self.y.kernel * self.x.kernel

    @property
    def is_dilated(self) -> bool:
        return self.y.dilation * self.x.dilation > 1

    def count_visits(self) -> TripCounts:
        """Return the output pixels, and the rows and taps of their windows, in and out of range."""
        pixels = self.batch_size * self.pixel_count
        valid_y = self.batch_size * _count_valid_taps(self.y)
        rows, taps = valid_y * self.x.output_size, valid_y * _count_valid_taps(self.x)
        return {
            "pixels": pixels,
            "rows": rows,
            "taps": taps,
            "padding-rows": pixels * self.y.kernel - rows,
            "padding-taps": pixels * self.tap_count - taps,
        }


def _model_conv(op: Op, isa: str) -> KernelCall:
    source, weights, arithmetic = get_input(op, 0), get_input(op, 1), get_arithmetic(op)
    window = _Window.create(op, source, op.outputs[0], weights.shape[1:3])
    columns, channels = weights.shape[0], weights.shape[3]
    if arithmetic == "int16":
        bias = op.inputs[2] if len(op.inputs) > 2 else None
        is_wide = bool(bias and bias.type_name == "int64")
        counts = _count_im2col(window, arithmetic, isa, channels, columns, is_wide)
        return KernelCall(f"CONV_2D int16{' wide' * is_wide}", counts)
    if arithmetic in ("int8", "int4"):
        return _model_quantized_conv(window, arithmetic, isa, source.shape[3], channels, columns)
    visits = window.count_visits()
    counts = nest(visits, {"n": columns}) | {"macs": visits["taps"] * columns * channels}
    return KernelCall(f"CONV_2D {arithmetic}", counts | {"pixels": visits["pixels"]})


def _model_quantized_conv(
    window: _Window, arithmetic: str, isa: str, input_channels: int, channels: int, columns: int
) -> KernelCall:
    batch_size, y, x = window
    group_count, routine = input_channels // channels, f"matmul {arithmetic}"
    if group_count == 1 and window.tap_count == 1 and not window.is_dilated:
        is_strided = y.stride * x.stride > 1
        call_count = batch_size * y.output_size if is_strided else 1
        rows = batch_size * window.pixel_count // call_count
        counts = nest({"": call_count}, count_product(routine, isa, rows, columns, channels))
        return KernelCall(f"CONV_2D {arithmetic} 1x1", counts)
    is_one_row = y.input_size == y.kernel == x.dilation == group_count == 1
    if isa == "mve" and is_one_row and x.stride * channels % 4 == 0:
        left, right = (-(-side // x.stride) for side in (x.padding, x.total_padding - x.padding))
        if left + right <= x.output_size:
            products = (
                count_product(routine, isa, rows, columns, x.kernel * channels)
                for rows in (left, x.output_size - left - right, right)
            )
            counts = nest({"": batch_size}, add_counts(*products, {"edge": x.kernel * channels}))
            return KernelCall(f"CONV_2D {arithmetic} 1x1", counts)
    counts = _count_im2col(window, arithmetic, isa, channels, columns // group_count)
    variant = " grouped" * (group_count > 1)
    if arithmetic == "int4" and window.tap_count * channels % 2:
        variant = " odd"
    return KernelCall(f"CONV_2D {arithmetic}{variant}", nest({"": group_count}, counts))


def _count_im2col(
    window: _Window, arithmetic: str, isa: str, channels: int, columns: int, is_wide: bool = False
) -> TripCounts:
    visits, depth = window.count_visits(), window.tap_count * channels
    tap_bytes = channels * (2 if arithmetic == "int16" else 1)
    if arithmetic == "int4" and isa != "mve":  # widens each tap to int16 in place of a copy
        copies = nest({"taps": visits["taps"]}, ONCE | unroll("c", channels, (4, 1)))
    else:
        copies = count_copies("copy", visits["taps"], tap_bytes, tap_bytes, isa == "mve")
    return (
        {"pixels": visits["pixels"], "rows": visits["pixels"] * window.y.kernel}
        | {"lines": window.batch_size * window.y.output_size}
        | copies
        | count_copies("fill", visits["padding-taps"], tap_bytes, tap_bytes, isa == "mve")
        | _count_buffered_product(window, arithmetic, isa, columns, depth, is_wide)
    )


def _count_buffered_product(
    window: _Window, arithmetic: str, isa: str, columns: int, depth: int, is_wide: bool = False
) -> TripCounts:
    """Return the trip counts for multiplying the im2col buffer, and for widening it to int16."""
    max_fast_depth = MAX_INT16_FAST_DEPTH if is_wide else math.inf
    rows, routine = window.pixel_count, f"im2col {arithmetic}"
    counts = count_product(routine, isa, rows, columns, depth, max_fast_depth)
    counts = {name: count for name, count in counts.items() if not name.startswith("n/")}
    if arithmetic == "int8" and isa != "mve":
        counts |= nest({"widen": rows}, unroll("k", depth, (4, 1)))
    return nest({"": window.batch_size}, counts)


def _model_depthwise(op: Op, isa: str) -> KernelCall:
    source, weights, arithmetic = get_input(op, 0), get_input(op, 1), get_arithmetic(op)
    window = _Window.create(op, source, op.outputs[0], weights.shape[1:3])
    input_channels, channels = source.shape[3], weights.shape[3]
    if (arithmetic, isa, input_channels) == ("int8", "mve", 1) and channels > 1:
        kernel, counts = _model_quantized_conv(window, arithmetic, isa, 1, 1, channels)
        return KernelCall(kernel, counts | {"transpose": 1, "transposed-weights": weights.size})
    visits, name = window.count_visits(), f"{op.type} {arithmetic}"
    is_simple = window.batch_size == 1 and not window.is_dilated
    if is_simple and channels == input_channels and arithmetic in ("int8", "int4"):
        if arithmetic == "int8" and isa != "mve" and window.y.kernel == window.x.kernel == 3:
            counts = nest(visits, unroll("c", channels, (4, 1))) | {"pixels": visits["pixels"]}
            return KernelCall(f"{name} 3x3", counts)
        if isa != "scalar":
            count = _count_depthwise_mve if isa == "mve" else _count_depthwise_dsp
            return KernelCall(f"{name} im2col", count(window, visits, channels))
    if arithmetic == "int8" and is_simple and channels // input_channels % 4 == 0:
        name += " x4"
    elif arithmetic == "int4":
        multiplier = channels // input_channels
        name += " odd" if input_channels % 2 else f" x{min(multiplier, 2 + multiplier % 2)}"
    dilated_count = (window.y.dilation > 1) + (window.x.dilation > 1)
    per_pixel = {"": 1, "inputs": input_channels, "dilated": channels * dilated_count}
    counts = nest(visits, {"c": channels}) | nest({"pixels": visits["pixels"]}, per_pixel)
    if isa == "mve":  # the compiler unrolls the loop over a row's taps
        counts |= nest({"rows": visits["rows"] * channels}, unroll("x", window.x.kernel, (4, 1)))
    return KernelCall(name, counts)


def _count_depthwise_dsp(window: _Window, visits: TripCounts, channels: int) -> TripCounts:
    channel_counts = unroll("c", channels, (4, 1))
    side_taps = visits["padding-taps"] - visits["padding-rows"] * window.x.kernel
    return (
        visits
        | nest({"taps": visits["taps"]}, channel_counts)
        | count_copies("fill", side_taps, 2 * channels, 2 * channels)
        | {"filled-row-elements": visits["padding-rows"] * window.x.kernel * channels}
        | nest(
            {"pixels": visits["pixels"]},
            channel_counts,
            ONCE | unroll("k", window.tap_count, (2, 1)),
        )
    )


def _count_depthwise_mve(window: _Window, visits: TripCounts, channels: int) -> TripCounts:
    full_count, remainder = divmod(channels, _MVE_CHANNEL_BLOCK)
    blocks = {"blocks": full_count + (remainder > 0)}
    vector_count = full_count * -(-_MVE_CHANNEL_BLOCK // 16) - (-remainder // 16)
    pixel_counts = unroll("m", window.pixel_count, (4, 1))
    return (
        nest(blocks, ONCE | visits | pixel_counts | {"lines": window.y.output_size})
        | {"copied-vectors": visits["taps"] * vector_count}
        | {"filled-vectors": visits["padding-taps"] * vector_count}
        | nest(
            pixel_counts,
            {"c/4": channels // 4, "c-tail": channels % 4 > 0},
            ONCE | unroll("k", window.tap_count, (4, 1)),
        )
    )


def _model_transpose_conv(op: Op, isa: str) -> KernelCall:
    weights, source, output = get_input(op, 1), get_input(op, 2), op.outputs[0]
    arithmetic, (columns, _, _, channels) = get_arithmetic(op, 2), weights.shape
    window = _Window.create(op, output, source, weights.shape[1:3])  # of the forward convolution
    visits, name = window.count_visits(), f"{op.type} {arithmetic}"
    batch_size, y, x = window
    if arithmetic != "int8":
        counts = nest(visits, {"k": channels}) | {"macs": visits["taps"] * channels * columns}
        return KernelCall(name, counts | {"pixels": visits["pixels"], "outputs": output.size})
    if max(y.stride, x.stride) <= 2 and channels >= _MIN_REVERSED_CHANNELS:
        # A convolution with reversed weights, over the input with zeros between its pixels.
        y, x = (_Axis(axis.input_size, axis.input_size, axis.kernel, 1, 1) for axis in (y, x))
        upscaled, depth = _Window(batch_size, y, x), window.tap_count * channels
        pixel_count = batch_size * upscaled.pixel_count
        counts = (
            _count_buffered_product(upscaled, arithmetic, isa, columns, depth)
            | nest({"pixels": pixel_count}, ONCE | {"taps": window.tap_count, "k": depth})
            | nest({"copies": visits["taps"]}, ONCE | {"bytes": channels})
            | nest({"reversed": columns * window.tap_count}, ONCE | {"bytes": channels})
        )
        return KernelCall(f"{name} reversed", counts)
    product = count_product("scatter int8", isa, x.output_size, columns, channels)
    row_count = batch_size * _count_valid_taps(y)
    counts = nest({"": row_count * x.kernel}, product) | nest(
        {"lines": batch_size * y.output_size, "rows": row_count},
        ONCE | nest(unroll("m", x.output_size, (4, 2, 1)), {"n": columns}),
    )
    flushed = nest({"flushed": output.size // columns}, ONCE | unroll("n", columns, (4, 1)))
    buffer_size = batch_size * x.input_size * columns * max(y.kernel, y.stride)
    return KernelCall(name, counts | flushed | {"buffer": buffer_size})


def _model_pool(op: Op, isa: str) -> KernelCall:
    source = get_input(op, 0)
    kernel = (op.attributes["filter_height"], op.attributes["filter_width"])
    visits = _Window.create(op, source, op.outputs[0], kernel).count_visits()
    channels, item_bytes = source.shape[3], source.dtype.itemsize
    widths: tuple[int, ...] = (1,)
    if source.dtype.kind == "i" and isa == "mve":
        widths = (16 // item_bytes,)
    elif source.dtype.kind == "i" and op.type == "MAX_POOL_2D":
        widths = (4 // item_bytes, 1)
    counts = nest(visits, ONCE | unroll("c", channels, widths))
    if source.dtype.kind == "i" and op.type == "MAX_POOL_2D" and isa != "mve":
        pixel_bytes = channels * item_bytes
        counts |= count_copies("first", visits["pixels"], pixel_bytes, pixel_bytes)
    return KernelCall(f"{op.type} {source.type_name}", counts)


MODELS: dict[str, KernelModel] = {
    "CONV_2D": _model_conv,
    "DEPTHWISE_CONV_2D": _model_depthwise,
    "TRANSPOSE_CONV": _model_transpose_conv,
    **dict.fromkeys(("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D"), _model_pool),
}
