"""The receptive fields of TFLite ops: which input positions an output position depends on."""

from typing import NamedTuple

from workbench.core.window import compute_kernel_extent, compute_output_size, compute_same_padding
from workbench.graph import Op

# Ops whose output at a position depends only on the inputs at that position.
ELEMENTWISE = frozenset({
    "ABS", "ADD", "DEQUANTIZE", "ELU", "HARD_SWISH", "LEAKY_RELU", "LOGISTIC", "MAXIMUM", "MINIMUM",
    "MUL", "PRELU", "QUANTIZE", "RELU", "RELU6", "SQUARED_DIFFERENCE", "SUB", "TANH",
})  # fmt: skip
CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")


class Window(NamedTuple):
    """A window along one axis: its dilated extent, its stride and the op's implicit padding."""

    span: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0


def get_op_windows(op: Op) -> tuple[Window, Window] | None:
    """Return the height and width windows of a valid convolution or pool, or else None."""
    attributes = op.attributes
    if op.is_custom or not op.operands or len(op.outputs) != 1:
        return None
    input_tensor, *others = op.operands
    if op.type in CONVOLUTIONS and others and len(others[0].shape) == 4:
        kernel = others[0].shape[1:3]
    elif op.type in POOLS:
        kernel = (attributes.get("filter_height", 0), attributes.get("filter_width", 0))
    else:
        return None
    shape = op.outputs[0].shape
    if len(input_tensor.shape) != 4 or len(shape) != 4 or shape[0] != input_tensor.shape[0]:
        return None
    windows = []
    for axis_name, input_size, output_size, kernel_size in zip(
        "hw", input_tensor.shape[1:], shape[1:], kernel, strict=False
    ):
        stride = attributes.get(f"stride_{axis_name}", 0)
        dilation = attributes.get(f"dilation_{axis_name}_factor", 1)
        if min(kernel_size, stride, dilation) < 1:
            return None
        is_same = attributes.get("padding", "SAME") == "SAME"
        pad = compute_same_padding(input_size, kernel_size, stride, dilation) if is_same else (0, 0)
        if compute_output_size(input_size, kernel_size, stride, dilation, pad) != output_size:
            return None
        windows.append(Window(compute_kernel_extent(kernel_size, dilation), stride, *pad))
    return windows[0], windows[1]
