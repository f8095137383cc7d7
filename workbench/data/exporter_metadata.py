"""The settings that the exporters of YOLOv5 and Ultralytics write into a model file."""

import ast
import json
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from workbench.data.label_files import LITERAL_ERRORS
from workbench.graph import Network

_ONNX_KEYS = ("names", "stride", "task", "head", "kpt_shape", "kpt_names", "end2end", "args")
# Python's parser takes some hundred bytes of memory for each byte of a literal.
_MAX_LITERAL_BYTES = 1 << 20
_CACHE: WeakKeyDictionary[Network, dict[str, Any]] = WeakKeyDictionary()


def read_exporter_metadata(network: Network) -> dict[str, Any]:
    """Return the exporter's settings, or {} if the file has none. Never raises.

    An .onnx file has one `metadata_props` entry for each, and a .tflite file one attachment for
    all. Both exporters write `names` and `stride`; only Ultralytics writes `task`.
    """
    if network not in _CACHE:
        entries = {
            k: _parse_entry(network.metadata[k]) for k in _ONNX_KEYS if k in network.metadata
        }
        candidates = [entries, *map(parse_settings, reversed(network.attachments.values()))]
        _CACHE[network] = next(
            (c for c in candidates if "names" in c and not c.keys().isdisjoint(("stride", "task"))),
            {},
        )
    return _CACHE[network]


def get_default_resize(network: Network) -> str:
    """Return the `resize` of the exporter's own inference, or "stretch" if there is no exporter."""
    if not (settings := read_exporter_metadata(network)):
        return "stretch"
    if settings.get("task") == "classify":
        return "crop"
    return "stretch" if settings.get("head") == "RTDETRDecoder" else "letterbox"


def _parse_entry(content: bytes) -> Any:
    return parse_settings(b"{'value': %b}" % content).get("value", content.decode(errors="replace"))


def parse_settings(content: bytes) -> dict[str, Any]:
    """Parse a dict that was written as JSON or with `str`. Other content gives {}."""
    if not content.startswith(b"{") or len(content) > _MAX_LITERAL_BYTES:
        return {}
    text, settings = content.decode(errors="replace"), {}
    with suppress(*LITERAL_ERRORS):
        return dict(json.loads(text))
    with suppress(*LITERAL_ERRORS):
        match ast.parse(text, mode="eval").body:
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    # A value such as PosixPath("a") is no literal, and is left out.
                    with suppress(*LITERAL_ERRORS):
                        if isinstance(key, ast.Constant):
                            settings[str(key.value)] = ast.literal_eval(value)
    return settings
