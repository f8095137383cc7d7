"""Locality-sensitive hashing, as a Python custom call."""

import numpy as np

from workbench.core import ops
from workbench.core.dtypes import FLOAT32, INT32
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import require
from workbench.errors import UnsupportedError
from workbench.formats.tflite.lowerings.registry import lowers
from workbench.lowering.context import LoweringContext

_UINT64_MASK = 2**64 - 1
_K1, _K2 = 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def _compute_fingerprint(key: bytes) -> int:
    """Return FarmHash's signed Fingerprint64 of a `key` of 8 to 32 bytes."""

    def read_uint64(offset: int) -> int:
        return int.from_bytes(key[offset:][:8], "little")

    def rotate_right(value: int, bits: int) -> int:
        return ((value & _UINT64_MASK) * (2**64 + 1) >> bits) & _UINT64_MASK

    factor = _K2 + 2 * len(key)
    if len(key) <= 16:
        head, tail = read_uint64(0) + _K2, read_uint64(-8)
        u, v = rotate_right(tail, 37) * factor + head, (rotate_right(head, 25) + tail) * factor
    else:
        head, tail = read_uint64(0) * _K1, read_uint64(-8) * factor
        u = (
            rotate_right(head + read_uint64(8), 43)
            + rotate_right(tail, 30)
            + read_uint64(-16) * _K2
        )
        v = head + rotate_right(read_uint64(8) + _K2, 18) + tail
    for _ in range(2):
        u = (u ^ v) * factor & _UINT64_MASK
        u ^= u >> 47
    return (u * factor + 2**63 & _UINT64_MASK) - 2**63


@lowers("LSH_PROJECTION")
def lower_lsh_projection(ctx: LoweringContext) -> list[Operand]:
    seeds, items, kind = ctx.input(0), ctx.input(1), ctx.get_attribute("type")
    require(kind in ("SPARSE", "DENSE"), f"type must be SPARSE or DENSE, got {kind}.")
    require(
        seeds.dtype == FLOAT32 and seeds.ndim == 2,
        f"the seeds must be a float32 matrix, got {seeds.dtype} of shape {seeds.shape}.",
    )
    require(
        seeds.shape[1] <= 31 and items.ndim and items.size,
        "expected at least one item and at most 31 bits per hash, got items of shape "
        f"{items.shape} and {seeds.shape[1]} bits.",
    )
    item_bytes = items.nbytes // items.shape[0]
    if not 4 <= item_bytes <= 28:
        raise UnsupportedError(f"only items of 4 to 28 bytes can be hashed, got {item_bytes}.")
    weights = ctx.input(2) if ctx.has_input(2) else np.ones(items.shape[0], FLOAT32)
    require(
        weights.shape == items.shape[:1],
        f"expected one weight for each of {items.shape[0]} items, got shape {weights.shape}.",
    )
    hash_count, bit_count = seeds.shape

    def compute_projection(seeds: np.ndarray, items: np.ndarray, weights: np.ndarray) -> np.ndarray:
        hashes = [
            [_compute_fingerprint(s.tobytes() + item.tobytes()) for item in items]
            for s in seeds.flat
        ]
        bits = np.array(hashes, np.float64).reshape(-1, len(items)) @ weights > 0
        if kind == "DENSE":
            return bits.astype(INT32)
        signatures = bits.reshape(seeds.shape) @ (1 << np.arange(bit_count)[::-1])
        return (signatures + (np.arange(hash_count) << bit_count)).astype(INT32)

    result = Spec((seeds.size if kind == "DENSE" else hash_count,), INT32)
    return ops.custom_call(seeds, items, weights, function=compute_projection, results=[result])
