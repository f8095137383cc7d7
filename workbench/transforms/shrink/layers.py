"""Ops that can run on a stripe of their input, and regions of consecutive such ops."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.formats.tflite.op_geometry import (
    CONVOLUTIONS,
    ELEMENTWISE,
    POOLS,
    Window,
    get_op_windows,
)
from workbench.graph import Op, Tensor

# tflite-micro has no SLICE for other types, such as uint8.
_SLICEABLE_TYPES = ("float32", "int8", "int16")


class TileableLayer(NamedTuple):
    """An op that can be tiled along one spatial axis. Positions on that axis are called rows."""

    op: Op
    tiled_inputs: tuple[
        Tensor, ...
    ]  # the inputs that are split into stripes; others are read in full
    window: Window
    cross_window: Window  # the window along the other axis
    has_implicit_padding: bool

    @property
    def output(self) -> Tensor:
        return self.op.outputs[0]


@dataclass(frozen=True, eq=False)
class TilingRegion:
    """Consecutive layers, and the tensors that cross their boundary."""

    axis: int
    layers: tuple[TileableLayer, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    last_use_inputs: frozenset[Tensor]  # inputs that no later op reads
    live_through_bytes: int  # of other tensors that are live throughout the region

    @property
    def row_count(self) -> int:
        """The row count of the shortest output, which is the unit of stripe bounds."""
        return min(tensor.shape[self.axis] for tensor in self.outputs)


def match_tileable_layer(op: Op, axis: int) -> TileableLayer | None:
    if op.is_custom or not op.operands or len(op.outputs) != 1 or len(op.outputs[0].shape) != 4:
        return None
    row_count = op.outputs[0].shape[axis]
    windows = _get_spatial_windows(op)
    if windows is None or row_count < 2:
        return None
    if op.type in (*CONVOLUTIONS, *POOLS, "PAD"):
        tiled_inputs, untiled_inputs = op.operands[:1], op.operands[1:]
        can_split = tiled_inputs[0] not in untiled_inputs
    else:
        tiled_inputs = [t for t in op.operands if len(t.shape) == 4 and t.shape[axis] == row_count]
        untiled_inputs = [tensor for tensor in op.operands if tensor not in tiled_inputs]
        can_split = all(
            t.shape[axis - 4 :][:1] == (1,) or len(t.shape) < 4 - axis for t in untiled_inputs
        )
    if not (can_split and tiled_inputs and all(map(_is_sliceable, (*tiled_inputs, *op.outputs)))):
        return None
    window, cross_window = windows if axis == 1 else windows[::-1]
    has_padding = op.type != "PAD" and any(window[2:] + cross_window[2:])
    return TileableLayer(op, tuple(dict.fromkeys(tiled_inputs)), window, cross_window, has_padding)


def _get_spatial_windows(op: Op) -> tuple[Window, Window] | None:
    if op.type in ELEMENTWISE or (
        op.type == "CONCATENATION" and op.attributes.get("axis") in (3, -1)
    ):
        return Window(), Window()
    if op.type == "PAD" and len(op.operands) == 2:
        paddings = op.operands[1].data
        if paddings is None or paddings.shape != (4, 2):
            return None
        return Window(1, 1, *paddings[1].tolist()), Window(1, 1, *paddings[2].tolist())
    # A hybrid convolution quantizes its input by the range of the entire tensor.
    if op.type in CONVOLUTIONS and (op.operands[0].dtype.kind == "f") != (
        op.operands[1].dtype.kind == "f"
    ):
        return None
    return get_op_windows(op)


def _is_sliceable(tensor: Tensor) -> bool:
    is_activation = tensor.data is None and not tensor.is_variable and tensor.size > 0
    is_per_channel = tensor.quantization is not None and tensor.quantization.per_channel
    return is_activation and tensor.type_name in _SLICEABLE_TYPES and not is_per_channel
