"""The offline memory plan in a .tflite file's metadata: one arena offset per tensor."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from workbench.errors import InvalidModelError
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import OFFLINE_PLAN_KEY, Network, Tensor
from workbench.memory.tflm.operands import get_input
from workbench.utils.formatting import format_count

_HEADER_FIELD_COUNT = 3  # version, subgraph, number of offsets
_ONLINE_PLANNED = -1
_MISMATCH = f"the embedded plan ({OFFLINE_PLAN_KEY}) does not match the graph"


def read_offsets(network: Network) -> dict[Tensor, int]:
    """Return the offsets in the offline plan. tflite-micro allocates the other tensors itself."""
    content = network.metadata.get(OFFLINE_PLAN_KEY)
    if content is None:
        return {}
    fields = np.frombuffer(content, "<i4", len(content) // 4).tolist()
    tensors = _list_tensors(network)
    offsets = fields[_HEADER_FIELD_COUNT : _HEADER_FIELD_COUNT + len(tensors)]
    is_complete = fields[2:_HEADER_FIELD_COUNT] == [len(tensors)] and len(offsets) == len(tensors)
    if not is_complete:
        count = max(len(fields) - _HEADER_FIELD_COUNT, 0)
        raise InvalidModelError(
            f"{_MISMATCH}: it has {format_count(count, 'offset')} for "
            f"{format_count(len(tensors), 'tensor')}"
        )
    if min(offsets, default=0) < _ONLINE_PLANNED:
        raise InvalidModelError(f"the embedded plan has the negative offset {min(offsets)}")
    planned = {t: offset for t, offset in zip(tensors, offsets, strict=True) if offset >= 0}
    for op in list_ethos_u_ops(network):
        # The command stream addresses tensors from its scratch tensor, which starts the arena.
        if (scratch := get_input(op, 2)).size and planned.get(scratch) != 0:
            raise InvalidModelError(
                f"{_MISMATCH}: the scratch tensor of op {op.index} {op.type} is not at offset 0"
            )
    return planned


def embed_offline_plan(network: Network, offsets: Mapping[Tensor, int]) -> Network:
    """Return `network` with `offsets` as its offline plan, replacing any other."""
    all_offsets = [offsets.get(tensor, _ONLINE_PLANNED) for tensor in _list_tensors(network)]
    content = np.array([1, 0, len(all_offsets), *all_offsets], "<i4").tobytes()
    return replace(network, metadata={**network.metadata, OFFLINE_PLAN_KEY: content})


def _list_tensors(network: Network) -> list[Tensor]:
    return [tensor for graph in network.graphs for tensor in graph.tensors]
