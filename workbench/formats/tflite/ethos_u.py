"""The `ethos-u` custom op of a compiled .tflite file, and the driver payload that it holds.

The op's inputs are the payload, the constants, the scratch and the fast scratch, and then the
tensors that it reads. `backends.npu.precompiled` runs it.
"""

import struct
from typing import NamedTuple

from workbench.errors import InvalidModelError, UnsupportedError, translate_exceptions
from workbench.graph import Network, Op

OP_TYPE = "ethos-u"
FIXED_INPUT_COUNT = 4
UNVERIFIED_METADATA = "workbench.unverified"  # present in the files that Workbench exports

_PRODUCTS = ("ethos-u55", "ethos-u65", "ethos-u85")
_CONFIG_ACTION, _STREAM_ACTION, _NOP_ACTION = 1, 2, 5  # of a COP1 payload
_OPTIMIZER_RELEASE = 0x10  # release 0, patch 1
_ARCHITECTURE_ID = 0x10066001  # the high half is version 1.0.6, which the driver checks
_STREAM_ENTRY, _LOCAL_ADDRESSING = 1, 2  # of a COP2 payload


class Payload(NamedTuple):
    """What the driver gives to the hardware.

    Attributes:
        accelerator_name: The only hardware that the driver accepts it for, as "ethos-u55-256".
        commands: The command stream.
        has_separate_io: Whether inputs and outputs have regions of their own, outside the scratch.
    """

    accelerator_name: str
    commands: bytes
    has_separate_io: bool = False


def is_ethos_u_op(op: Op) -> bool:
    return op.is_custom and op.type == OP_TYPE


def list_ethos_u_ops(network: Network) -> list[Op]:
    return list(filter(is_ethos_u_op, network.iterate_ops()))


def read_payload(op: Op) -> Payload:
    """Return the payload of the `ethos-u` op `op`.

    Raises:
        InvalidModelError: The payload is damaged.
        UnsupportedError: The op has no payload, or one of an unknown format or product.
    """
    tensors = op.inputs[:FIXED_INPUT_COUNT]
    data = tensors[0].data if len(tensors) == FIXED_INPUT_COUNT and all(tensors) else None  # type: ignore[union-attr]
    if data is None:
        raise UnsupportedError(
            "its first inputs are not a command stream, constants and two scratch tensors."
        )
    return parse_payload(data.tobytes())


def get_accelerator_name(op: Op) -> str:
    """Return the hardware that `op` is compiled for. Raises as `read_payload` does."""
    return read_payload(op).accelerator_name


def parse_payload(data: bytes) -> Payload:
    """Parse a driver payload of the format COP1 or COP2. Raises as `read_payload` does."""
    parse = {b"COP1": _parse_cop1, b"COP2": _parse_cop2}.get(data[:4])
    if parse is None:
        raise UnsupportedError(f"the payload's format is {data[:4]!r}, not COP1 or COP2.")
    with translate_exceptions(InvalidModelError, lambda _: "the payload is truncated."):
        return parse(data)


def create_payload(accelerator_name: str, shram_kilobytes: int, commands: bytes) -> bytes:
    """Return a COP1 payload. Its stream starts at a multiple of 16 bytes, as the driver needs."""
    product, _, mac_count = accelerator_name.rpartition("-")
    config = _PRODUCTS.index(product) << 28 | shram_kilobytes << 8 | int(mac_count).bit_length() - 1
    count_high, count_low = divmod(len(commands) // 4, 1 << 16)
    return b"".join(
        (
            b"COP1",
            struct.pack("<BxHII", _CONFIG_ACTION, _OPTIMIZER_RELEASE, config, _ARCHITECTURE_ID),
            struct.pack("<I", _NOP_ACTION) * 3,
            struct.pack("<BBH", _STREAM_ACTION, count_high, count_low),
            commands,
        )
    )


def _parse_cop1(data: bytes) -> Payload:
    offset, config = 4, None
    while True:
        action, count_high, count_low = struct.unpack_from("<BBH", data, offset)
        offset += 4
        if action == _CONFIG_ACTION:
            config, _ = struct.unpack_from("<II", data, offset)
            offset += 8
        elif action == _STREAM_ACTION and config is not None:
            end = offset + 4 * (count_high << 16 | count_low)
            if any(word != _NOP_ACTION for word in data[end::4]):
                raise UnsupportedError("the payload has more actions after its command stream.")
            return Payload(_get_config_name(config), _get_commands(data, offset, end))
        elif action != _NOP_ACTION:
            raise InvalidModelError(
                f"the payload has the unexpected action {action} at byte {offset - 4}."
            )


def _parse_cop2(data: bytes) -> Payload:
    version, entry_type, entry_length, metadata_length = struct.unpack_from("<4xH10xIII", data)
    metadata_type, config, features = struct.unpack_from("<4s8xI4xI", data, 28)
    if (version, entry_type, metadata_type) != (1, _STREAM_ENTRY, b"VEUM"):
        raise UnsupportedError("the COP2 payload is not one command stream of version 1.")
    commands = _get_commands(data, 28 + metadata_length, 24 + entry_length)
    return Payload(_get_config_name(config), commands, bool(features & _LOCAL_ADDRESSING))


def _get_commands(data: bytes, start: int, end: int) -> bytes:
    if not start <= end <= len(data):
        raise InvalidModelError(
            f"the command stream spans bytes {start:,} to {end:,} of a payload of {len(data):,}."
        )
    return data[start:end]


def _get_config_name(config: int) -> str:
    product, log2_mac_count = config >> 28, config & 0xF
    if product >= len(_PRODUCTS):
        raise UnsupportedError(f"the payload is for the unknown NPU product {product}.")
    return f"{_PRODUCTS[product]}-{1 << log2_mac_count}"
