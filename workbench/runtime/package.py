"""Program packages: a model, backend, options and schedule in one versioned file, with no code."""

from annotationlib import Format
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from workbench.backends import BACKENDS
from workbench.errors import InputError, ModelFileError
from workbench.formats.loading import read_network
from workbench.graph import Network
from workbench.lowering.shape_inference import resize_inputs
from workbench.runtime.serialization import deserialize, serialize
from workbench.utils.output_files import OutputKind

VERSION = 1
_KIND = "workbench program"
# The archive's first member is "0.bin", stored uncompressed and dated 1980-01-01.
PACKAGE_OUTPUT = OutputKind("a program package", rb"PK\x03\x04.{4}\x00{4}!\x00.{16}0\.bin")
# A package or a request may set these. Others may name one machine's paths, secrets or code.
PORTABLE_OPTIONS = (
    *("executor", "signature", "rounding", "arena_size", "threads"),
    *("accelerator", "sram", "cascades", "system", "check"),
)
# These have scalar types, but describe the host that compiles.
_HOST_OPTIONS = ("cache", "cache_token", "instruction_set")
# Those that a later release may be unable to meet. A package opens without them, with a warning.
MEMORY_OPTIONS = ("arena_size", "sram", "cascades")


@dataclass(frozen=True)
class PortableModel:
    """A model file and its input shapes, which together rebuild a network on another machine."""

    data: bytes
    name: str
    shapes: list[list[int]]

    def to_network(self) -> Network:
        # With no external data locator, the model cannot cause a file to be read.
        return resize_inputs(read_network(self.data, self.name), self.shapes or None)


@dataclass(frozen=True)
class Package:
    model: PortableModel
    backend: str
    options: Mapping[str, Any]
    labels: Sequence[str] | None = None
    task: str | None = None

    def to_bytes(self) -> bytes:
        options = {name: _to_json_value(value) for name, value in self.options.items()}
        content = {"backend": self.backend, "options": options, "labels": self.labels}
        content |= {"task": self.task} if self.task else {}
        return serialize({"kind": _KIND, "version": VERSION, "model": vars(self.model), **content})

    @classmethod
    def from_bytes(cls, data: bytes) -> Package:
        match deserialize(data):
            case {"kind": "workbench program", "version": int(version)} if version > VERSION:
                raise ModelFileError(
                    f"the package has version {version}, and this Workbench reads up to {VERSION}. "
                    "Upgrade edge-workbench."
                )
            case {
                "kind": "workbench program",
                "version": 1,
                "model": {"data": bytes(model), "name": str(name), "shapes": list(shapes)},
                "backend": str(backend),
                "options": dict(options),
                "labels": None | list() as labels,
                **others,
            }:
                for option in find_unportable_options(backend, options):
                    raise ModelFileError(f"the package sets {option!r}, which a package may not.")
                labels = labels and [str(label) for label in labels]
                task = str(others["task"]) if others.get("task") else None
                portable = PortableModel(model, name, shapes)
                return cls(portable, backend, _decode_cascades(options), labels, task)
        raise ModelFileError("the file is not a package. Write one with Program.save.")


def find_unportable_options(backend: str, names: Iterable[str]) -> list[str]:
    """Return those of `names` that neither a package nor a request to a server may set.

    Besides `PORTABLE_OPTIONS`, a field of the backend's `options_type` is portable if its declared
    type is bool, int, float, str, a Literal or a union of these. A backend excludes such a field,
    for example a secret, with `field(metadata={"portable": False})`.
    """
    candidates = [name for name in names if name not in PORTABLE_OPTIONS]
    if not candidates:
        return []
    options_type = BACKENDS[backend].options_type
    annotations = get_type_hints(options_type, format=Format.FORWARDREF)
    portable_names = {
        field.name
        for field in fields(options_type)
        if _is_scalar_type(annotations[field.name]) and field.metadata.get("portable", True)
    }
    return [name for name in candidates if name in _HOST_OPTIONS or name not in portable_names]


def _is_scalar_type(annotation: Any) -> bool:
    if isinstance(annotation, UnionType):
        return all(map(_is_scalar_type, get_args(annotation)))
    return annotation in (bool, int, float, str, NoneType) or get_origin(annotation) is Literal


def select_saved_options(backend: str, options: Mapping[str, Any], schedule: Any) -> dict[str, Any]:
    """Return the portable `options`, with `cascades` pinned to those of `schedule`."""
    unportable = find_unportable_options(backend, options)
    selected = {name: value for name, value in options.items() if name not in unportable}
    if schedule is not None and "cascades" in BACKENDS[backend].option_names:
        selected["cascades"] = schedule.cascades
    return selected


def _to_json_value(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return {name: _to_json_value(item) for name, item in asdict(value).items()}
    return (
        [_to_json_value(item) for item in value]
        if isinstance(value, list | tuple | range)
        else value
    )


def _decode_cascades(options: dict[str, Any]) -> dict[str, Any]:
    if not options.get("cascades"):
        return options
    from workbench.backends.npu.cascade import Cascade

    try:
        return {**options, "cascades": [Cascade(**entry) for entry in options["cascades"]]}
    except TypeError as error:
        raise InputError(f"the package's cascades are damaged ({error}).") from error
