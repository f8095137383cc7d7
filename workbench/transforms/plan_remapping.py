"""Carries a file's offline memory plan over to an edit of its main graph."""

from collections.abc import Mapping

from workbench.errors import UnsupportedError
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import Graph, Network, Op, Tensor
from workbench.graph.editor import GraphEditor
from workbench.memory.tflm.offline_plan import embed_offline_plan, read_offsets


def remap_offline_plan(source: Network, editor: GraphEditor, result: Network) -> Network:
    """Return `result` with the offsets of `source` that are still safe.

    An offset is safe unless its tensor now lives longer. tflite-micro allocates the other tensors.

    Args:
        source: The network before the edit.
        editor: The finalized editor of its main graph, which kept the order of the ops.
        result: The edited network, whose main graph has the tensor indices of `editor`.

    Raises:
        UnsupportedError: A tensor that an Ethos-U command stream addresses would lose its offset.
    """
    source_offsets = read_offsets(source)
    if not source_offsets:
        return result
    op_indices = {editor.get_copy(op): index for index, op in enumerate(source.main.ops)}
    before = _find_lifetimes(source.main, {op: i for i, op in enumerate(source.main.ops)})
    after, kept_tensors = _find_lifetimes(editor.graph, op_indices), set(editor.graph.tensors)
    offsets: dict[Tensor, int] = {}
    for tensor, offset in source_offsets.items():
        if (copy := editor.get_copy(tensor)) in kept_tensors:
            first, last = before.get(tensor, (0, 0))
            new_first, new_last = after.get(copy, (first, last))
            if first <= new_first and new_last <= last:
                offsets[result.main.tensors[copy.index]] = offset
    _check_command_streams(result, offsets)
    return embed_offline_plan(result, offsets)


def _find_lifetimes(graph: Graph, op_indices: Mapping[Op, int]) -> dict[Tensor, tuple[int, int]]:
    """Return the first and last time of each input and result. Op i reads at 2i, writes at 2i + 1.

    The ops that `op_indices` lacks take no time. They come before or after all of the others.
    """
    indices = [op_indices[op] for op in graph.ops if op in op_indices] or [0]
    start, end = 2 * indices[0], 2 * indices[-1] + 1
    lifetimes, time = dict.fromkeys(graph.inputs, (start, start)), start
    for op in graph.ops:
        read_time = 2 * op_indices[op] if op in op_indices else time
        time = read_time + (op in op_indices)
        lifetimes |= {t: (lifetimes[t][0], read_time) for t in op.operands if t in lifetimes}
        lifetimes |= {t: (time, time) for t in op.outputs if not t.is_variable}
    return lifetimes | {t: (lifetimes[t][0], end) for t in graph.outputs if t in lifetimes}


def _check_command_streams(network: Network, offsets: Mapping[Tensor, int]) -> None:
    for op in list_ethos_u_ops(network):
        for tensor in (*op.operands, *op.outputs):
            if tensor.data is None and tensor.size and tensor not in offsets:
                raise UnsupportedError(
                    f"Vela fixed the address of {tensor.name!r}, and other tensors may overwrite "
                    "it in the edited model. Edit the original model, and run Vela on that."
                )
