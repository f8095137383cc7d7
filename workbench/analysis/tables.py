"""Tables of ops and tensors, and the columns that they share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.formats.tflite.format_data import get_tensor_data
from workbench.graph import Graph, Op, Tensor
from workbench.graph.tensor import format_shape
from workbench.lowering.network_analysis import NetworkAnalysis

if TYPE_CHECKING:
    import pandas as pd


def make_dataframe(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> "pd.DataFrame":
    import pandas as pd  # takes 0.25 s, which a run without tables avoids

    return pd.DataFrame(list(rows), columns=list(columns))


def get_op_columns(op: Op) -> dict[str, Any]:
    return {"op": op.index, "type": op.type, "name": op.name}


def count_weight_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the size of the constants and their scale tensors. A shared buffer counts once."""
    buffers = set()
    for tensor in tensors:
        for constant in (tensor, *tensor.quantization_tensors.values()):
            if constant.is_constant:
                encoded = get_tensor_data(constant).encoded_constant
                array = (
                    encoded.buffer if encoded and encoded.values is constant.data else constant.data
                )
                assert array is not None
                buffers.add((array.ctypes.data, constant.nbytes))
    return sum(size for _, size in buffers)


def make_op_table(graph: Graph, analysis: NetworkAnalysis) -> "pd.DataFrame":
    rows = (
        {
            **get_op_columns(op),
            "inputs": [tensor and tensor.index for tensor in op.inputs],
            "outputs": [tensor.index for tensor in op.outputs],
            "shape": ", ".join(format_shape(tensor.shape) for tensor in op.outputs),
            "dtype": ", ".join(dict.fromkeys(tensor.type_name for tensor in op.outputs)),
            "macs": analysis.macs[op],
            "weight_bytes": count_weight_bytes(op.operands),
        }
        for op in graph.ops
    )
    return make_dataframe(
        rows, ["op", "type", "name", "inputs", "outputs", "shape", "dtype", "macs", "weight_bytes"]
    )


def make_tensor_table(graph: Graph, offsets: Mapping[Tensor, int]) -> "pd.DataFrame":
    """Return one row per tensor, with its arena offset if `offsets` has one."""
    rows = (
        {
            "tensor": tensor.index,
            "name": tensor.name,
            "shape": format_shape(tensor.shape),
            "dtype": tensor.type_name,
            "kind": "variable"
            if tensor.is_variable
            else "constant"
            if tensor.is_constant
            else "activation",
            "bytes": tensor.nbytes,
            "offset": offsets.get(tensor),
        }
        for tensor in graph.tensors
    )
    columns = ["tensor", "name", "shape", "dtype", "kind", "bytes", "offset"]
    return make_dataframe(rows, columns).astype({"offset": "Int64"})
