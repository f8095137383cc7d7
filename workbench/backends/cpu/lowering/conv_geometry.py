"""What the lowerings of direct and depthwise convolutions share: operands, windows and stripes."""

from typing import Any

from workbench.backends.cpu.codegen.targets import DotProduct
from workbench.backends.cpu.kernels.input_packing import PackedInput
from workbench.backends.cpu.lowering.weight_packing import ProductOperands
from workbench.core import ops, window
from workbench.core.graph import Node, Operand
from workbench.graph import Shape
from workbench.utils.int_math import ceil_div

# The maximum size of a stripe of packed input that stays in the L1 or the L2 cache.
L1_BUDGET_BYTES, L2_BUDGET_BYTES = 16 << 10, 160 << 10


def count_stripes(rows: int, max_rows: int, thread_count: int) -> int:
    """Return how many stripes of at most `max_rows` cover `rows`, with as many for each thread.

    A thread then keeps its own band of the image in its own cache from layer to layer.
    """
    return min(ceil_div(rows, max(max_rows, 1) * thread_count) * thread_count, rows)


def make_packed_input(node: Node, x: Operand, kernel: Shape, dot: DotProduct) -> PackedInput:
    stride, dilation, pad = (node.attributes[name] for name in ("stride", "dilation", "pad"))
    positions = (node.output.shape[2] - 1) * stride[1] + window.compute_kernel_extent(
        kernel[1], dilation[1]
    )
    _, height, width, channels = x.shape
    pitch = channels * dot.data.itemsize
    return PackedInput(
        (x.dtype, dot.data), height, width, channels, pad[0], pad[2], positions, pitch
    )


def make_product(
    node: Node, x: Operand, weight: Any, bias: Operand | None, shape: Shape
) -> ProductOperands:
    zero_points = node.attributes["input_zp"], node.attributes["weight_zp"]
    return ProductOperands(x, ops.reshape(weight, shape=shape), bias, *zero_points)


def repeat_bias(bias: Any, count: int) -> Any:
    return bias if bias is None or bias.size == 1 else ops.tile(bias, multiples=(count,))


def lower_column_conv(
    node: Node, x: Any, weight: Any, bias: Operand | None, weight_shape: Shape
) -> Operand:
    """Lower a convolution along one column as one along a row, since tiles lie along rows."""
    attributes = node.attributes
    swapped = {name: (1, attributes[name][0]) for name in ("stride", "dilation")}
    result = node.op(
        ops.reshape(x, shape=(x.shape[0], 1, x.shape[1], x.shape[3])),
        ops.reshape(weight, shape=weight_shape),
        bias,
        **attributes | swapped | {"pad": (0, 0, *attributes["pad"][:2])},
    )
    return ops.reshape(result, shape=node.output.shape)
