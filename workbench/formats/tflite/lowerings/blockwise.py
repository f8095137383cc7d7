"""Block-wise quantized weights. LiteRT supports them in three ops, all with float results."""

from workbench.core import compose, ops
from workbench.core.dtypes import FLOAT32, FLOATS
from workbench.core.graph import Operand
from workbench.errors import UnsupportedError
from workbench.graph import BlockQuantization, Op
from workbench.lowering.context import LoweringContext

_WEIGHTS_INDEX = {"FULLY_CONNECTED": 1, "EMBEDDING_LOOKUP": 1, "DEQUANTIZE": 0}


def check_block_quantization(op: Op) -> None:
    """Raise UnsupportedError if a tensor is block-wise quantized where `op` cannot read that."""
    for index, tensor in enumerate((*op.inputs, *op.outputs)):
        if tensor and isinstance(tensor.quantization, BlockQuantization):
            has_float_result = all(result.dtype in FLOATS for result in op.outputs)
            if index != _WEIGHTS_INDEX.get(op.type) or not has_float_result:
                raise UnsupportedError(
                    f"{tensor.name} uses block-wise quantization, which is supported only for "
                    f"the weights of {', '.join(_WEIGHTS_INDEX)} with a float result."
                )


def has_block_quantization(ctx: LoweringContext, index: int) -> bool:
    return isinstance(ctx.get_tensor(index).quantization, BlockQuantization)


def dequantize_blocks(
    ctx: LoweringContext, index: int, row_indices: Operand | None = None
) -> Operand:
    """Return the input at `index` as float32: all of it, or only the rows at `row_indices`."""
    quantization = ctx.get_tensor(index).quantization
    assert isinstance(quantization, BlockQuantization)
    values = ctx.input(index)
    scales: Operand = quantization.scales.reshape(quantization.scales_shape)
    if row_indices is not None:
        values, scales = (compose.take(table, row_indices, 0) for table in (values, scales))
    blocks = compose.reshape(ops.cast(values, dtype=FLOAT32), (-1, quantization.block_size))
    return compose.reshape(ops.mul(blocks, compose.reshape(scales, (-1, 1))), values.shape)
