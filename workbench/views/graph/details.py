"""The side panel's data on each op, block and tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.analysis.blocks import Block, BlockTree
from workbench.graph import Op, Tensor
from workbench.utils.formatting import shorten_text
from workbench.views.graph.block_table import count_block_weight_bytes
from workbench.views.graph.edges import format_shape_label
from workbench.views.graph.npu_layers import LayerNode
from workbench.views.summaries import Summary, format_range, summarize_tensors

_UNSET = ("quantized_bias_type", "FLOAT32")  # TFLite's type number 0, which here means none


def describe_op(op: Op, family: str) -> dict[str, Any]:
    attributes = ((key, _format_attribute(value)) for key, value in op.attributes.items())
    return {
        "type": op.type,
        "name": op.name,
        "tone": family,
        "attributes": dict(pair for pair in attributes if pair != _UNSET),
        "inputs": [tensor.index for tensor in op.operands],
        "outputs": [tensor.index for tensor in op.outputs],
        "subgraphs": op.subgraphs,
        **({"layers": list(op.layer_indices)} if isinstance(op, LayerNode) else {}),
    }


def describe_block(tree: BlockTree, block: Block, family: str) -> dict[str, Any]:
    inputs, outputs = tree.boundaries[block.index]
    return {
        "name": block.name,
        "kind": block.kind,
        "scope": block.scope,
        "parent": block.parent and block.parent.index,
        "tone": family,
        "weightBytes": count_block_weight_bytes(tree, block),
        "inputs": [tensor.index for tensor in inputs],
        "outputs": [tensor.index for tensor in outputs],
    }


def _format_attribute(value: object) -> str:
    if isinstance(value, int):
        return str(value)
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= 16 else f"{value.dtype} {value.shape}"
    return f"{value:.6g}" if isinstance(value, float) else shorten_text(str(value), 200)


def describe_tensors(tensors: Sequence[Tensor]) -> list[dict[str, Any]]:
    summaries = summarize_tensors(
        {tensor: tensor.data for tensor in tensors if tensor.data is not None}
    )
    return [_describe_tensor(tensor, summaries.get(tensor, {})) for tensor in tensors]


def _describe_tensor(tensor: Tensor, summary: Summary) -> dict[str, Any]:
    return summary | {
        "name": tensor.name,
        "type": f"{tensor.type_name} {format_shape_label(tensor)}",
        "role": "state" if tensor.is_variable else "constant" if tensor.is_constant else "",
        "facts": {
            "bytes": f"{tensor.nbytes:,}",
            **_describe_quantization(tensor),
            **summary.get("facts", {}),
        },
    }


def _describe_quantization(tensor: Tensor) -> dict[str, str]:
    quantization = tensor.quantization
    if quantization is None or tensor.dtype.kind not in "iu":
        return {}
    if quantization.per_channel:
        shifted = "(q - zero_point[c])" if np.count_nonzero(quantization.zero_points) else "q"
        scales = quantization.scales.tolist()
        return {
            "real": f"scale[c] × {shifted}",
            "scales": f"{quantization}: {format_range(min(scales), max(scales))}",
        }
    level_count = 2 ** (tensor.bits or 8 * tensor.dtype.itemsize)
    minimum = (-level_count // 2 if tensor.dtype.kind == "i" else 0) - quantization.zero_point
    scale = quantization.scale
    real_range = format_range(minimum * scale, (minimum + level_count - 1) * scale)
    return {"real": str(quantization), "range": real_range}
