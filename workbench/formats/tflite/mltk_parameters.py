"""The dictionary of parameters that Silicon Labs' MLTK writes into a model's metadata."""

from typing import Any

from flatbuffers import number_types

from workbench.errors import ModelFileError
from workbench.formats.flatbuffer import Decoder
from workbench.formats.tflite.metadata import define_table
from workbench.graph import Network

MLTK_KEY = "SL_PARAMSv1"
_SCALAR_NAMES = "Bool Int8 Uint8 Int16 Uint16 Int32 Uint32 Int64 Uint64 Float32 Float64"
_VALUE_KINDS = (
    *(getattr(number_types, f"{name}Flags") for name in _SCALAR_NAMES.split()),
    *(str, [str], [number_types.Int32Flags], [number_types.Float32Flags]),
    [number_types.Uint8Flags],
)
_ENTRY = define_table(
    "Entry", key=str, value=tuple(define_table("Value", value=kind) for kind in _VALUE_KINDS)
)
DICTIONARY = define_table("Dictionary", version=number_types.Uint8Flags, entries=[_ENTRY])


def read_mltk_parameters(network: Network) -> dict[str, Any]:
    """Return the parameters by name, or {} if the file has none or they are damaged."""
    if MLTK_KEY not in network.metadata:
        return {}
    try:
        entries = Decoder(network.metadata[MLTK_KEY]).read_root(DICTIONARY)["entries"] or []
    except ModelFileError:
        return {}
    return {entry["key"]: entry["value"]["value"] for entry in entries if entry["value"]}
