"""The metadata that records equalization, so that a diff can compare with the source model.

It is a zlib stream of records: a tensor's key, its channel count, and one int8 per channel, which
is 4 × log2 of the channel's factor. Runtimes ignore it.
"""

import struct
import zlib

import numpy as np

from workbench.errors import InvalidModelError
from workbench.graph import Network, Tensor
from workbench.transforms.quantize.calibration import ChannelValues

METADATA_KEY = "workbench_channel_factors"
_STEPS_PER_OCTAVE = 4
_RECORD_HEADER = struct.Struct("<II")


def round_factors(factors: np.ndarray) -> np.ndarray:
    """Round positive `factors` to the nearest that the metadata can hold."""
    return _decode_factors(_encode_factors(factors))


def write_channel_factors(network: Network, factors: ChannelValues) -> None:
    """Record the `factors` of the tensors of `network` in its metadata, if there are any."""
    records = [
        _RECORD_HEADER.pack(_compute_key(tensor), values.size) + _encode_factors(values).tobytes()
        for tensor, values in factors.items()
    ]
    if records:
        network.metadata[METADATA_KEY] = zlib.compress(b"".join(records), 9)


def read_channel_factors(network: Network) -> ChannelValues:
    """Return the ratios of each equalized tensor's channels to those of the source model."""
    if METADATA_KEY not in network.metadata:
        return {}
    tensors = network.main.tensors
    max_bytes = sum(_RECORD_HEADER.size + sum(tensor.shape[-1:]) for tensor in tensors)
    try:  # the limit allows for a network that has since lost most of its tensors
        data = zlib.decompressobj().decompress(
            network.metadata[METADATA_KEY], max_bytes + (1 << 24)
        )
    except zlib.error as error:
        raise InvalidModelError(f"The metadata {METADATA_KEY} is damaged: {error}.") from error
    records, offset = {}, 0
    while (start := offset + _RECORD_HEADER.size) <= len(data):
        key, channel_count = _RECORD_HEADER.unpack_from(data, offset)
        offset = start + channel_count
        records[key] = np.frombuffer(data[start:offset], np.int8)
    return {
        tensor: _decode_factors(steps)
        for tensor in tensors
        if (steps := records.get(_compute_key(tensor))) is not None
        if steps.shape == tensor.shape[-1:]
    }


def _compute_key(tensor: Tensor) -> int:
    """Return a key that survives renumbering, and tells tensors of the same name apart."""
    scales = tensor.quantization.scales.astype("<f4").tobytes() if tensor.quantization else b""
    return zlib.crc32(tensor.name.encode(errors="replace") + scales)


def _encode_factors(factors: np.ndarray) -> np.ndarray:
    return np.rint(_STEPS_PER_OCTAVE * np.log2(factors)).clip(-127, 127).astype(np.int8)


def _decode_factors(steps: np.ndarray) -> np.ndarray:
    return 2.0 ** (steps / _STEPS_PER_OCTAVE)
