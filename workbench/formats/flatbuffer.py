"""Encode flatbuffer tables from dictionaries, and decode them with every offset checked."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import flatbuffers
import numpy as np

from workbench.errors import ModelFileError
from workbench.version import WRITER_NAME

BUFFER_ALIGNMENT = 16
_OFFSET = struct.Struct("<I")
_VTABLE_OFFSET = struct.Struct("<i")
_UINT16 = struct.Struct("<H")

Record = dict[str, Any]


class Field(NamedTuple):
    """One field of a table. A union's tag is the field `<name>_type`, one slot before it."""

    name: str
    slot: int
    kind: Literal["scalar", "string", "vector", "table", "tables", "strings", "union"]
    flags: Any = None  # the flatbuffers number type of a scalar, or of a vector's elements
    default: Any = None
    table: Table | None = None
    member: Callable[[int], Table | None] | None = None  # the table for a union's tag


@dataclass(eq=False)
class Table:
    name: str
    fields: list[Field]

    @property
    def defaults(self) -> Record:
        return {field.name: field.default for field in self.fields}

    @property
    def slot_count(self) -> int:
        return max((field.slot + 1 for field in self.fields), default=0)


_PresentField = tuple[Field, int, Callable[..., tuple[Any, ...]] | None]


class Decoder:
    """Decodes one flatbuffer. Vectors are views of it, and absent fields hold their defaults.

    Fields from a newer schema are named under the key "unknown" of their record, and in `unknown`.
    """

    def __init__(self, data: bytes) -> None:
        self.unknown: set[str] = set()
        self._data = data
        self._vtables: dict[tuple[Table, int], tuple[Record, list[_PresentField]]] = {}
        # Bounds the decoding work: offsets may share a target, so a small file can expand hugely.
        self._decode_budget = 4 * len(data) + 100_000

    def read_root(self, table: Table) -> Record:
        try:
            return self._read_table(table, self._follow_offset(0))
        except (struct.error, ValueError) as error:
            raise ModelFileError(
                "the file is truncated or damaged: an offset points outside it. Get a fresh copy."
            ) from error

    def _follow_offset(self, position: int) -> int:
        return position + int(_OFFSET.unpack_from(self._data, position)[0])

    def _consume_budget(self, amount: int) -> None:
        self._decode_budget -= amount
        if self._decode_budget < 0:
            raise ModelFileError(
                "the file is damaged: it lists more data than it can hold. Get a fresh copy."
            )

    def _read_vtable(self, table: Table, position: int) -> tuple[Record, list[_PresentField]]:
        """Return the default record of `table`, and the fields present in the vtable."""
        if position < 0:
            raise ValueError(position)
        count = max(_UINT16.unpack_from(self._data, position)[0] // 2 - 2, 0)
        self._consume_budget(count)
        offsets = struct.unpack_from(f"<{count}H", self._data, position + 4)
        defaults = table.defaults
        unknown_slot = next(
            (slot for slot in range(table.slot_count, count) if offsets[slot]), None
        )
        if unknown_slot is not None:
            self._record_unknown(defaults, f"field {unknown_slot} of {table.name}")
        present_fields: list[_PresentField] = [
            (f, offsets[f.slot], f.flags.packer_type.unpack_from if f.kind == "scalar" else None)
            for f in table.fields
            if f.slot < count and offsets[f.slot]
        ]
        return defaults, present_fields

    def _record_unknown(self, record: Record, description: str) -> None:
        record["unknown"] = description
        self.unknown.add(description)

    def _read_table(self, table: Table, position: int) -> Record:
        data = self._data
        key = (table, position - _VTABLE_OFFSET.unpack_from(data, position)[0])
        if key not in self._vtables:
            self._vtables[key] = self._read_vtable(*key)
        defaults, present_fields = self._vtables[key]
        record = defaults.copy()
        for field, offset, unpack in present_fields:
            if unpack:
                record[field.name] = unpack(data, position + offset)[0]
            else:
                record[field.name] = self._read_target(
                    field, self._follow_offset(position + offset), record
                )
        return record

    def _read_target(self, field: Field, position: int, record: Record) -> Any:
        if field.kind == "string":
            return self._read_string(position)
        if field.kind == "union":
            assert field.member
            tag = record[f"{field.name}_type"]
            member = field.member(tag)
            if tag and not member:
                self._record_unknown(record, f"kind {tag} of {field.name}")
            return member and self._read_table(member, position)
        if field.kind == "table":
            assert field.table
            return self._read_table(field.table, position)
        count = _OFFSET.unpack_from(self._data, position)[0]
        if field.kind == "vector":
            vector = np.frombuffer(self._data, field.flags.name, count, position + 4)
            self._consume_budget(count if vector.itemsize > 1 else 1)
            return vector
        offsets = np.frombuffer(self._data, "<u4", count, position + 4)
        self._consume_budget(8 * count)
        targets = [
            position + 4 + 4 * index + offset for index, offset in enumerate(offsets.tolist())
        ]
        if field.table:
            return [self._read_table(field.table, target) for target in targets]
        return [self._read_string(target) for target in targets]

    def _read_string(self, position: int) -> str:
        size = _OFFSET.unpack_from(self._data, position)[0]
        if position + 4 + size > len(self._data):
            raise ValueError(position)
        self._consume_budget(size)
        return self._data[position + 4 : position + 4 + size].decode(errors="replace")


def encode(table: Table, record: Mapping[str, Any], identifier: bytes, size_hint: int = 0) -> bytes:
    """Return the flatbuffer of `record`, which may omit fields. `size_hint` is in bytes."""
    builder = flatbuffers.Builder(size_hint + 1024)
    root = _add_record(builder, table, record)
    builder.CreateString(WRITER_NAME)  # unreferenced; the last object built is first in the file
    builder.Finish(root, identifier)
    return bytes(builder.Output())


def _add_record(builder: flatbuffers.Builder, table: Table, record: Mapping[str, Any]) -> int:
    present = [field for field in table.fields if record.get(field.name) is not None]
    targets = [(f, _add_target(builder, f, record)) for f in present if f.kind != "scalar"]
    builder.StartObject(table.slot_count)
    for field, target in targets:
        builder.PrependUOffsetTRelativeSlot(field.slot, target, 0)
    for field in present:
        if field.kind == "scalar" and record[field.name] != field.default:
            value = field.flags.py_type(record[field.name])
            builder.PrependSlot(field.flags, field.slot, value, field.default)
    return int(builder.EndObject())


def _add_target(builder: flatbuffers.Builder, field: Field, record: Mapping[str, Any]) -> int:
    value = record[field.name]
    if field.kind == "string":
        return int(builder.CreateString(value))
    if field.kind == "vector":
        vector = np.asarray(value, field.flags.name).reshape(-1)
        if vector.dtype == np.uint8:  # runtimes read weights in place, with aligned loads
            builder.Prep(BUFFER_ALIGNMENT, vector.size)
        return int(builder.CreateNumpyVector(vector))
    table = field.member(record[f"{field.name}_type"]) if field.member else field.table
    if field.kind in ("table", "union"):
        assert table
        return _add_record(builder, table, value)
    items = [_add_record(builder, table, v) if table else builder.CreateString(v) for v in value]
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return int(builder.EndVector())
