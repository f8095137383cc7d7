"""The format-independent model graph: a file's tensors, ops and quantization."""

from workbench.graph.network import OFFLINE_PLAN_KEY, Graph, Network, Op, Signature
from workbench.graph.tensor import BlockQuantization, Quantization, Shape, Tensor

__all__ = [
    "OFFLINE_PLAN_KEY",
    "BlockQuantization",
    "Graph",
    "Network",
    "Op",
    "Quantization",
    "Shape",
    "Signature",
    "Tensor",
]
