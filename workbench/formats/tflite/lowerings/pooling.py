"""Pooling ops."""

from typing import Any

from workbench.core import ops, window
from workbench.core.graph import Operand
from workbench.core.shape_checks import check_rank
from workbench.formats.tflite.lowerings.operands import (
    activate_and_quantize,
    get_dequantized_input,
    get_nhwc_input,
)
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext


def _get_window_attributes(ctx: LoweringContext, x: Operand) -> dict[str, Any]:
    kernel = [ctx.get_attribute("filter_height"), ctx.get_attribute("filter_width")]
    stride = [ctx.get_attribute("stride_h"), ctx.get_attribute("stride_w")]
    pad = window.compute_padding(ctx.get_attribute("padding"), x.shape[1:3], kernel, stride)
    return {"kernel": kernel, "stride": stride, "pad": pad}


@lowers("AVERAGE_POOL_2D")
def lower_average_pool_2d(ctx: LoweringContext) -> Operand:
    x = get_nhwc_input(ctx)
    return activate_and_quantize(
        ctx, ops.avg_pool2d(x, rounding="half_away", **_get_window_attributes(ctx, x))
    )


@lowers("MAX_POOL_2D")
def lower_max_pool_2d(ctx: LoweringContext) -> Operand:
    x = get_nhwc_input(ctx)
    return activate_and_quantize(ctx, ops.max_pool2d(x, **_get_window_attributes(ctx, x)))


@lowers("L2_POOL_2D")
def lower_l2_pool_2d(ctx: LoweringContext) -> Operand:
    x = get_dequantized_input(ctx, 0)
    check_rank(x, 4)
    return activate_and_quantize(
        ctx, ops.sqrt(ops.avg_pool2d(ops.mul(x, x), **_get_window_attributes(ctx, x)))
    )
