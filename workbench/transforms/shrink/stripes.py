"""Stripes: the ops that compute a row range of a region's outputs, and their cost."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from workbench.core.window import Stripe, compute_input_rows
from workbench.formats.tflite.op_geometry import POOLS
from workbench.graph import Tensor
from workbench.memory.buffers import align_size
from workbench.transforms.shrink.layers import TileableLayer, TilingRegion
from workbench.utils.int_math import ceil_div

RowRange = tuple[int, int]


class OpCost(NamedTuple):
    scratch_bytes: int
    persistent_bytes: int
    instructions: tuple[float, ...]  # per kernel library, as a fraction of the original network's


class HaloMode(Enum):
    """How a convolution with SAME padding handles the boundary of a stripe."""

    EXPLICIT_PAD = "a PAD op, then VALID: no row is recomputed, but the input is copied"
    SAME_IF_STRIDED = "as EXPLICIT_PAD, but strided convolutions keep SAME and waste a row"
    SAME = "all keep SAME, and incorrect rows are sliced off at the end: the fewest ops"


@dataclass(eq=False, slots=True)
class TensorSlice:
    """Rows `start` to `stop` of a tensor. With padding, they may lie outside its bounds."""

    tensor: Tensor
    start: int
    stop: int
    nbytes: int
    padding_columns: int = 0


class StripeOp(NamedTuple):
    type: str  # "SLICE" (which may become a GATHER), "PAD", "CONCATENATION", or "" for `layer`
    inputs: tuple[TensorSlice, ...]
    output: TensorSlice
    layer: TileableLayer | None = None
    has_valid_padding: bool = False  # whether the copy uses VALID padding, after a PAD op if needed


@dataclass
class RegionStripe:
    inputs: list[TensorSlice]  # one for each input of the region
    outputs: list[TensorSlice] = field(default_factory=list)
    ops: list[StripeOp] = field(default_factory=list)
    costs: list[OpCost] = field(default_factory=list)  # one for each of `ops`
    peak: int = 0


def make_tensor_slice(
    tensor: Tensor, axis: int, start: int, stop: int, padding_columns: int = 0
) -> TensorSlice:
    batch, _, _, depth = tensor.shape
    row_bytes = batch * (tensor.shape[3 - axis] + padding_columns) * depth * tensor.dtype.itemsize
    return TensorSlice(tensor, start, stop, align_size(row_bytes * (stop - start)), padding_columns)


def build_stripe(
    region: TilingRegion,
    halo_mode: HaloMode,
    rows: RowRange,
    allow_overlap: bool,
    get_cost: Callable[[StripeOp], OpCost],
) -> RegionStripe | None:
    """Build the stripe for output `rows`. Return None if a layer would read only padding."""
    axis, row_count = region.axis, region.row_count
    output_rows = {
        t: (rows[0] * t.shape[axis] // row_count, rows[1] * t.shape[axis] // row_count)
        for t in region.outputs
    }
    required_rows = dict(output_rows)
    layer_inputs = []
    for layer in reversed(region.layers):
        input_rows, keeps_padding = _compute_layer_input_rows(
            layer, axis, required_rows[layer.output], halo_mode
        )
        if input_rows.start >= input_rows.stop:
            return None
        layer_inputs.append((layer, input_rows, keeps_padding))
        for tensor in layer.tiled_inputs:
            start, stop = required_rows.get(tensor, input_rows[:2])
            required_rows[tensor] = (min(start, input_rows.start), max(stop, input_rows.stop))
    builder = _StripeBuilder(region, required_rows, allows_extra_rows=halo_mode is HaloMode.SAME)
    for layer, input_rows, keeps_padding in reversed(layer_inputs):
        builder.add_layer(layer, input_rows, keeps_padding)
    stripe = builder.stripe
    stripe.outputs = [
        builder.slice_rows(tensor, *row_range) for tensor, row_range in output_rows.items()
    ]
    stripe.costs = list(map(get_cost, stripe.ops))
    stripe.peak = _compute_peak_bytes(stripe, allow_overlap)
    return stripe


def _compute_layer_input_rows(
    layer: TileableLayer, axis: int, rows: RowRange, halo_mode: HaloMode
) -> tuple[Stripe, bool]:
    """Return the input rows for output `rows`, and whether the op keeps its implicit padding."""
    extent, stride, before, _ = layer.window
    size = layer.tiled_inputs[0].shape[axis]
    exact = compute_input_rows(*rows, size, extent, stride, before=before)
    if not layer.has_implicit_padding:
        return exact, False
    # SAME pads a stripe as it pads the full tensor if both ends are aligned to the stride.
    start, stop = exact.start - exact.start % stride, exact.stop + (size - exact.stop) % stride
    adds_no_rows = (start // stride, ceil_div(stop, stride)) == rows
    prefers_same = halo_mode is HaloMode.SAME or (
        halo_mode is HaloMode.SAME_IF_STRIDED and stride > 1
    )
    # A pool excludes implicit padding from its window, but would include the values of a PAD.
    if adds_no_rows or prefers_same or layer.op.type in POOLS:
        return Stripe(start, stop, 0, 0), True
    return exact, False


class _StripeBuilder:
    def __init__(
        self, region: TilingRegion, required_rows: dict[Tensor, RowRange], allows_extra_rows: bool
    ) -> None:
        self._axis, self._required_rows, self._allows_extra_rows = (
            region.axis,
            required_rows,
            allows_extra_rows,
        )
        self._slices = {
            t: make_tensor_slice(t, region.axis, *required_rows[t]) for t in region.inputs
        }
        self.stripe = RegionStripe(list(self._slices.values()))

    def slice_rows(self, tensor: Tensor, start: int, stop: int) -> TensorSlice:
        available = self._slices[tensor]
        if (available.start, available.stop) == (start, stop):
            return available
        return self._append_op(
            StripeOp("SLICE", (available,), make_tensor_slice(tensor, self._axis, start, stop))
        )

    def _append_op(self, op: StripeOp) -> TensorSlice:
        self.stripe.ops.append(op)
        return op.output

    def add_layer(self, layer: TileableLayer, input_rows: Stripe, keeps_padding: bool) -> None:
        extent, stride = layer.window[:2]
        start, stop = (
            self._choose_input_rows(layer, input_rows, keeps_padding)
            if self._allows_extra_rows
            else input_rows[:2]
        )
        inputs = tuple(self.slice_rows(tensor, start, stop) for tensor in layer.tiled_inputs)
        if keeps_padding:
            rows = (start // stride, ceil_div(stop, stride))
        elif layer.has_implicit_padding or layer.op.type == "PAD":
            rows = self._required_rows[layer.output]
        else:
            rows = (start // stride, (stop - extent) // stride + 1)
        if layer.has_implicit_padding and not keeps_padding:
            inputs = (self._add_padding(layer, inputs[0], input_rows),)
        output = self._slices[layer.output] = make_tensor_slice(layer.output, self._axis, *rows)
        self._append_op(StripeOp("", inputs, output, layer, has_valid_padding=not keeps_padding))

    def _choose_input_rows(
        self, layer: TileableLayer, input_rows: Stripe, keeps_padding: bool
    ) -> RowRange:
        """Return all available rows if `layer` can read them directly, which avoids a SLICE."""
        start = max(self._slices[tensor].start for tensor in layer.tiled_inputs)
        stop = min(self._slices[tensor].stop for tensor in layer.tiled_inputs)
        size, stride = layer.tiled_inputs[0].shape[self._axis], layer.window.stride
        is_aligned = start % stride == 0 and not (keeps_padding and (size - stop) % stride)
        return (start, stop) if is_aligned and layer.op.type != "PAD" else input_rows[:2]

    def _add_padding(
        self, layer: TileableLayer, tensor_slice: TensorSlice, input_rows: Stripe
    ) -> TensorSlice:
        columns = layer.cross_window.before + layer.cross_window.after
        if not (columns or input_rows.before or input_rows.after):
            return tensor_slice
        start, stop = input_rows.start - input_rows.before, input_rows.stop + input_rows.after
        padded = make_tensor_slice(tensor_slice.tensor, self._axis, start, stop, columns)
        return self._append_op(StripeOp("PAD", (tensor_slice,), padded, layer))


def _compute_peak_bytes(stripe: RegionStripe, allow_overlap: bool) -> int:
    """Return the peak bytes of tensors and scratch. With `allow_overlap`, this is an estimate."""
    last_uses = {tensor_slice: op for op in stripe.ops for tensor_slice in op.inputs}
    for tensor_slice in stripe.outputs:
        last_uses.pop(tensor_slice, None)
    live_bytes = peak = sum(tensor_slice.nbytes for tensor_slice in stripe.inputs)
    for op, cost in zip(stripe.ops, stripe.costs, strict=True):
        freed_sizes = [
            tensor_slice.nbytes for tensor_slice in op.inputs if last_uses.get(tensor_slice) is op
        ]
        output_bytes = op.output.nbytes
        overlap_bytes = (
            min(max(freed_sizes), output_bytes) - _compute_overlap_margin(op)
            if allow_overlap and freed_sizes
            else 0
        )
        peak = max(peak, live_bytes + output_bytes + cost.scratch_bytes - max(overlap_bytes, 0))
        live_bytes += output_bytes - sum(freed_sizes)
    return peak


def _compute_overlap_margin(op: StripeOp) -> int:
    """Return the input bytes that an op with implicit padding reads behind its output row."""
    if op.layer is None or op.type or op.has_valid_padding:
        return 0
    row_bytes = op.output.nbytes // (op.output.stop - op.output.start)
    return row_bytes * op.layer.window.before
