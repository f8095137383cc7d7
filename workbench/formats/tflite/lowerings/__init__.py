"""The lowering of each TFLite op to core ops: a float reference and a bit-exact integer kernel."""

from functools import partial
from typing import Any

from workbench.core import ops
from workbench.core.dtypes import FLOAT16, FLOAT32
from workbench.errors import UnsupportedError
from workbench.formats.tflite.format_data import get_tensor_data
from workbench.formats.tflite.lowerings import (  # noqa: F401
    activations,
    arithmetic,
    control,
    conversions,
    convolutions,
    data_movement,
    decompression,
    detection,
    fft,
    generators,
    hashing,
    indexing,
    lstm,
    normalizations,
    pooling,
    recurrent,
    reductions,
    resize,
    signal,
    signal_buffers,
)
from workbench.formats.tflite.lowerings.blockwise import check_block_quantization
from workbench.formats.tflite.lowerings.registry import BUILTINS, CUSTOMS
from workbench.graph import Op
from workbench.lowering.context import LoweringContext
from workbench.lowering.format import Lowering
from workbench.lowering.registry import ACCELERATOR_OPS

# The metadata key that requests rounding of each op's float32 results to float16 precision.
RELAXED_METADATA_KEY = "relaxed_float16_results"


def find_lowering(op: Op) -> Lowering | None:
    lowering = (CUSTOMS if op.is_custom else BUILTINS).get(op.type)
    if lowering is None and op.is_custom and op.type in ACCELERATOR_OPS:
        lowering = ACCELERATOR_OPS[op.type]
    return partial(_lower_op, lowering) if lowering else None


def _lower_op(lowering: Lowering, ctx: LoweringContext) -> Any:
    """Reject unsupported tensors and options, then apply `lowering` and any float16 rounding."""
    for tensor in (*ctx.op.operands, *ctx.op.outputs):
        format_data = get_tensor_data(tensor)
        if format_data.unsupported_feature:
            raise UnsupportedError(f"{tensor.name} uses {format_data.unsupported_feature}.")
        if format_data.opaque_type or (
            tensor.dtype.kind == "c" and ctx.op.type not in fft.COMPLEX_OPS
        ):
            type_name = format_data.opaque_type or tensor.type_name
            raise UnsupportedError(f"the op does not support {tensor.name} of type {type_name}.")
    if "unknown" in ctx.op.attributes:
        raise UnsupportedError(f"the op uses {ctx.get_attribute('unknown')}, from a newer schema.")
    check_block_quantization(ctx.op)
    results = lowering(ctx)
    if RELAXED_METADATA_KEY not in ctx.network.metadata:
        return results
    return [
        ops.cast(ops.cast(x, dtype=FLOAT16), dtype=FLOAT32) if x.dtype == FLOAT32 else x
        for x in (results if isinstance(results, list) else [results])
    ]
