"""Layers: the units that are scheduled, and for which kernels are generated.

Every tensor is dense, in row-major order. A layer sees its operands as a batch of images, and can
compute any range of its output's rows, a stripe, from a range of rows of each input.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.core import window
from workbench.core.fixed_point import Rounding, apply_scale
from workbench.core.graph import Group, Value


class ImageShape(NamedTuple):
    height: int
    width: int
    channels: int

    @property
    def size(self) -> int:
        return math.prod(self)


class Stripe(NamedTuple):
    """The rows of a layer's output from `start` up to `stop`."""

    start: int
    stop: int

    @property
    def row_count(self) -> int:
        return self.stop - self.start


class Window(NamedTuple):
    """A sliding window along one axis. The output's size implies the padding after the input."""

    size: int = 1
    stride: int = 1  # 0 for an input that is broadcast along the axis
    dilation: int = 1
    pad_before: int = 0

    @property
    def extent(self) -> int:
        return window.compute_kernel_extent(self.size, self.dilation)

    def compute_input_range(self, start: int, stop: int, input_size: int) -> window.Stripe:
        """Return the input positions, and the padding, that outputs `start` to `stop` read."""
        return window.compute_input_rows(start, stop, input_size, *self)


class LayerInput(NamedTuple):
    """An operand that is known only at run time.

    Attributes:
        value: The value whose bytes it reads. That may have another shape, after a reshape.
        shape: One image of the batch, as the layer sees it.
        rows: The rows that each output row reads, or None if each may read any.
    """

    value: Value
    shape: ImageShape
    rows: Window | None = Window()

    @property
    def row_bytes(self) -> int:
        return self.shape.width * self.shape.channels * self.value.dtype.itemsize

    def compute_rows(self, stripe: Stripe) -> window.Stripe:
        """Return the rows, and the padding above and below them, that `stripe` reads."""
        if self.rows is None:
            return window.Stripe(0, self.shape.height, 0, 0)
        return self.rows.compute_input_range(*stripe, self.shape.height)


@dataclass(eq=False, kw_only=True)
class Layer:
    """Computes one value. It runs once for each image, if its operands hold several.

    Attributes:
        group: The group that its cost is attributed to.
        output_shape: One image of the batch. A layer that cannot run in stripes has one row.
    """

    group: Group
    inputs: tuple[LayerInput, ...]
    output: Value
    output_shape: ImageShape

    @property
    def batch_size(self) -> int:
        return self.output.size // self.output_shape.size

    @property
    def output_row_bytes(self) -> int:
        return self.output_shape.width * self.output_shape.channels * self.output.dtype.itemsize


@dataclass(eq=False, kw_only=True)
class WindowLayer(Layer):
    """Slides a window over its only input: `columns` along the width, `rows` along the height."""

    columns: Window

    @property
    def rows(self) -> Window:
        rows = self.inputs[0].rows
        assert rows is not None
        return rows


@dataclass(eq=False, frozen=True)
class Requantization:
    """`clip(apply_scale(sum, multiplier, shift) + zero_point, low, high)`, from int32 to int8.

    `multiplier` and `shift` are int64 arrays with one entry for each output channel.
    """

    multiplier: np.ndarray
    shift: np.ndarray
    rounding: Rounding
    zero_point: int
    low: int = -128
    high: int = 127

    @property
    def is_per_tensor(self) -> bool:
        return not (np.ptp(self.multiplier) or np.ptp(self.shift))

    def apply(self, sums: np.ndarray) -> np.ndarray:
        scaled = apply_scale(sums, self.multiplier, self.shift, self.rounding == "double")
        return (scaled + self.zero_point).clip(self.low, self.high)


@dataclass(eq=False, kw_only=True)
class WeightedLayer(WindowLayer):
    """Sums `(input - input_zero_point) × weights + bias` over a window, and requantizes the sum.

    Padding counts as `input_zero_point`. The input, the weights and the output are int8, and
    sums wrap around in int32.

    Attributes:
        weights: Of shape (output channels, window height, window width, channels per group).
        bias: int32, with one entry for each output channel.
    """

    weights: np.ndarray
    bias: np.ndarray
    input_zero_point: int
    requantization: Requantization

    @property
    def input_shape(self) -> ImageShape:
        return self.inputs[0].shape

    @property
    def group_count(self) -> int:
        return self.input_shape.channels // self.weights.shape[3]


class Convolution(WeightedLayer):
    """A convolution, possibly grouped. A fully connected layer has a 1×1 window and a width of 1.

    A depthwise convolution of one input channel is also one of these.
    """


class DepthwiseConvolution(WeightedLayer):
    """Has one group for each of several input channels, so `weights.shape[3]` is 1.

    Output channel `c` reads input channel `c // depth_multiplier`.
    """

    @property
    def depth_multiplier(self) -> int:
        return self.output_shape.channels // self.input_shape.channels
