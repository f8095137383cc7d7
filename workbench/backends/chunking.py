"""Evaluation of large elementwise nodes in chunks, which bounds their temporaries."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core.graph import Node

_CHUNK_ELEMENTS = 1 << 16
# Elementwise kernels whose temporaries are several times as large as their operands.
_CHUNKED_OPS = {
    *("quantize", "dequantize", "cast", "table", "erf", "sigmoid"),
    *("mul", "intdiv", "clz", "arithmetic_right_shift"),
}


def compute_in_chunks(
    node: Node, operands: Sequence[Any], attributes: dict[str, Any]
) -> list[np.ndarray]:
    """Return the same arrays as `node.compute(operands, attributes)`."""
    if node.op.name not in _CHUNKED_OPS or node.output.size <= 4 * _CHUNK_ELEMENTS:
        return node.compute(operands, attributes)
    if any(isinstance(value, np.ndarray) for value in attributes.values()):
        return node.compute(operands, attributes)  # per-channel parameters require the full rank
    count = 1 if node.op.name == "table" else len(operands)  # a lookup table is not broadcast
    iterated = operands[:count]
    result = np.empty(np.broadcast_shapes(*(array.shape for array in iterated)), node.output.dtype)
    flat_result, start = result.reshape(-1), 0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for chunks in np.nditer(iterated, flags, order="C", buffersize=_CHUNK_ELEMENTS):
        arrays = chunks if count > 1 else [chunks]
        (chunk_result,) = node.compute([*arrays, *operands[count:]], attributes)
        flat_result[start : start + chunk_result.size] = chunk_result
        start += chunk_result.size
    return [result]
