"""The C++ tracer that `export_c` can add, and the fingerprints that identify a model in its log.

The tracer wraps the op resolver, so it reads each op's outputs before a later op reuses their
memory. `analysis.device_logs.trace` parses what it prints.
"""

import zlib
from pathlib import Path
from string import Template

import numpy as np

from workbench.graph import Network

TRACE_VERSION = 1
_TEMPLATE_PATH = Path(__file__).with_name("c_tracer.h.in")
_CRC32_POLYNOMIAL = 0xEDB88320


def compute_graph_fingerprint(network: Network) -> str:
    """Hash the ops, their connections, and the types and shapes of their results."""
    description = [
        (
            op.type,
            [tensor.index for tensor in op.operands],
            [(t.index, t.type_name, [int(size) for size in t.shape]) for t in op.outputs],
        )
        for op in network.iterate_ops()
    ]
    return f"{zlib.crc32(ascii(description).encode()):08x}"


def compute_constants_fingerprint(network: Network) -> str:
    """Hash the constants and the quantization parameters of every op's operands and results."""
    crc = 0
    tensors = (tensor for op in network.iterate_ops() for tensor in (*op.operands, *op.outputs))
    for tensor in dict.fromkeys(tensors):
        arrays: list[np.ndarray] = []
        if tensor.data is not None and not tensor.data.dtype.hasobject:
            arrays.append(tensor.data)
        if tensor.quantization:
            arrays += [tensor.quantization.scales, tensor.quantization.zero_points]
        for array in arrays:
            crc = zlib.crc32(array.tobytes(), crc)
    return f"{crc:08x}"


def render_tracer(network: Network, symbol: str, model_name: str, kernel_count: int) -> str:
    """Return the header that defines the class `{symbol}_tracer`.

    `model_name` must be safe in a C comment. `kernel_count` is the number of distinct op types.
    """
    graph = network.main
    table = [f"0x{_shift_crc_nibble(nibble):08x}u" for nibble in range(16)]
    return Template(_TEMPLATE_PATH.read_text("ascii")).substitute(
        symbol=symbol,
        macro=symbol.upper(),
        model_name=model_name,
        version=TRACE_VERSION,
        graph_fingerprint=compute_graph_fingerprint(network),
        constants_fingerprint=compute_constants_fingerprint(network),
        kernel_count=kernel_count,
        op_count=len(graph.ops),
        input_indices="".join(f"{tensor.index}, " for tensor in graph.inputs),
        output_indices="".join(f"{tensor.index}, " for tensor in graph.outputs),
        crc_table=",\n".join(" " * 8 + ", ".join(table[i : i + 4]) for i in range(0, 16, 4)),
    )


def _shift_crc_nibble(crc: int) -> int:
    for _ in range(4):
        crc = (crc >> 1) ^ (_CRC32_POLYNOMIAL * (crc & 1))
    return crc
