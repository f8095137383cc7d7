"""Checks of the file as it was loaded, where that differs from the network that `save` writes."""

import math
from collections.abc import Iterator, Mapping

from workbench.graph import Network, Op, Shape, Tensor
from workbench.graph.tensor import format_shape
from workbench.targets.support.findings import Finding, miscompute, refuse

# These copy as many bytes as their input has, whatever the two shapes are.
_COPYING_OPS = ("RESHAPE", "SQUEEZE")


def check_loaded_file(network: Network, remedy: str) -> Iterator[tuple[int, Op, Finding]]:
    """Yield the graph index, the op and a finding for each op that only loading has repaired."""
    file = network.loaded_file
    if file is None or not (file.stated_shapes or file.nonstandard_encodings):
        return
    stated_shapes = {network.main.tensors[i]: shape for i, shape in file.stated_shapes.items()}
    first_findings: dict[str, Finding] = {}  # one example stands for all ops, so that they group
    for op in network.main.ops:
        if finding := _check_shapes(op, stated_shapes, remedy):
            yield 0, op, first_findings.setdefault(finding.kind, finding)
    encodings = {
        network.graphs[graph_index].tensors[index]: description
        for (graph_index, index), description in file.nonstandard_encodings.items()
    }
    for graph_index, graph in enumerate(network.graphs):
        for op in graph.ops:
            for description in dict.fromkeys(map(encodings.get, (*op.operands, *op.outputs))):
                if description:
                    cause = f"the file has {description}, which tflite-micro does not read"
                    yield graph_index, op, miscompute(cause, remedy)


def _check_shapes(op: Op, stated_shapes: Mapping[Tensor, Shape], remedy: str) -> Finding | None:
    def get_stated_size(tensor: Tensor) -> int:
        return math.prod(stated_shapes.get(tensor, tensor.shape))

    is_copy = op.type in _COPYING_OPS and not op.is_custom and bool(op.operands and op.outputs)
    stale_tensors = (
        tensor
        for tensor in (*op.outputs, *op.operands)
        if tensor in stated_shapes
        if get_stated_size(tensor) != tensor.size or not (is_copy or tensor.size == 1)
    )
    if (tensor := next(stale_tensors, None)) is None:
        return None
    cause = (
        f"tflite-micro trusts the file's shapes, and tensor {tensor.index} is stated as "
        f"{format_shape(stated_shapes[tensor])} but is {format_shape(tensor.shape)}"
    )
    is_checked = is_copy and get_stated_size(op.operands[0]) != get_stated_size(op.outputs[0])
    return (refuse if is_checked else miscompute)(cause, remedy)
