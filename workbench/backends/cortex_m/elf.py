"""Writes a relocatable ELF object for Arm, and a static library that holds it."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.utils.int_math import round_up

_SHT_PROGBITS, _SHT_SYMTAB, _SHT_STRTAB, _SHT_REL, _SHT_ARM_ATTRIBUTES = 1, 2, 3, 9, 0x70000003
_SHF_ALLOC, _SHF_EXECINSTR, _SHF_INFO_LINK = 2, 4, 0x40
_STT_NOTYPE, _STT_OBJECT, _STT_FUNC, _STB_GLOBAL = 0, 1, 2, 1
_R_ARM_ABS32 = 2
_FILE_HEADER, _SECTION_HEADER = struct.Struct("<16sHHIIIIIHHHHHH"), struct.Struct("<10I")
_SYMBOL = struct.Struct("<IIIBBH")

# Build attributes. With Tag_ABI_VFP_args at 3, the object links under every float ABI.
_COMMON_ATTRIBUTES = {7: ord("M"), 24: 1, 25: 1, 28: 3, 34: 1}
_ARMV7EM = {6: 13, 9: 2}  # Tag_CPU_arch, Tag_THUMB_ISA_use
_ARMV8M = {6: 17, 9: 3, 46: 1}  # and Tag_DSP_extension
_ARMV81M = {6: 21, 9: 3, 46: 1, 48: 1}  # and Tag_MVE_arch
_CPU_ATTRIBUTES = {
    "cortex-m4": _ARMV7EM,
    "cortex-m7": _ARMV7EM,
    "cortex-m33": _ARMV8M,
    "cortex-m55": _ARMV81M,
    "cortex-m85": _ARMV81M,
}


class Symbol(NamedTuple):
    """A function in a code section, or an object in any other. A size of 0 makes it a label."""

    name: str
    offset: int
    size: int = 0
    is_global: bool = False


@dataclass(eq=False)
class Section:
    """Code, if `name` starts with ".text", or else read-only data.

    Attributes:
        relocations: By offset, the symbol whose address the linker adds to the word there.
    """

    name: str
    data: bytes
    symbols: Sequence[Symbol]
    relocations: dict[int, str] = field(default_factory=dict)

    @property
    def is_code(self) -> bool:
        return self.name.startswith(".text")


class _RawSection(NamedTuple):
    name: str
    type: int
    data: bytes
    flags: int = 0
    link: int = 0
    info: int = 0
    entry_size: int = 0


def write_object(sections: Sequence[Section], cpu: str, producer: bytes) -> bytes:
    """Return the object file. `producer` is its first bytes after the header, as a comment."""
    strings = bytearray(1)

    def add_string(text: str) -> int:
        strings.extend(f"{text}\0".encode())
        return len(strings) - len(text) - 1

    first_index = 3  # of `sections`, after the null section, the comment and the attributes
    symbol_table_index = first_index + len(sections)
    symbols = sorted(
        (
            (symbol, index, section.is_code)
            for index, section in enumerate(sections, first_index)
            for symbol in section.symbols
        ),
        key=lambda entry: entry[0].is_global,
    )
    symbol_indices = {symbol.name: index for index, (symbol, *_) in enumerate(symbols, 1)}
    symbol_table = bytearray(_SYMBOL.size)
    for (name, offset, size, is_global), index, is_code in symbols:
        kind = _STT_NOTYPE if not size else _STT_FUNC if is_code else _STT_OBJECT
        value = offset | (kind == _STT_FUNC)  # the low bit marks Thumb code
        info = is_global * _STB_GLOBAL << 4 | kind
        symbol_table += _SYMBOL.pack(add_string(name), value, size, info, 0, index)
    local_count = 1 + sum(not symbol.is_global for symbol, *_ in symbols)
    raw_sections = [
        _RawSection(".comment", _SHT_PROGBITS, producer + b"\0"),
        _RawSection(".ARM.attributes", _SHT_ARM_ATTRIBUTES, _encode_attributes(cpu)),
        *(
            _RawSection(s.name, _SHT_PROGBITS, s.data, _SHF_ALLOC | s.is_code * _SHF_EXECINSTR)
            for s in sections
        ),
        _RawSection(
            ".symtab", _SHT_SYMTAB, bytes(symbol_table), 0, symbol_table_index + 1, local_count, 16
        ),
    ]
    relocation_sections = []
    for index, section in enumerate(sections, first_index):
        entries = b"".join(
            struct.pack("<II", offset, symbol_indices[name] << 8 | _R_ARM_ABS32)
            for offset, name in section.relocations.items()
        )
        if entries:
            links = _SHF_INFO_LINK, symbol_table_index, index
            relocation_sections.append(
                _RawSection(f".rel{section.name}", _SHT_REL, entries, *links, entry_size=8)
            )
    names = [*(s.name for s in raw_sections), ".strtab", *(s.name for s in relocation_sections)]
    name_offsets = list(map(add_string, names))
    raw_sections += [_RawSection(".strtab", _SHT_STRTAB, bytes(strings)), *relocation_sections]
    return _lay_out_file(raw_sections, name_offsets, symbol_table_index + 1)


def _lay_out_file(
    sections: Sequence[_RawSection], name_offsets: Sequence[int], string_table_index: int
) -> bytes:
    body, headers = bytearray(_FILE_HEADER.size), bytearray(_SECTION_HEADER.size)
    for section, name_offset in zip(sections, name_offsets, strict=True):
        _, kind, data, flags, link, info, entry_size = section
        alignment = 4 if flags or entry_size else 1
        headers += _SECTION_HEADER.pack(
            name_offset, kind, flags, 0, len(body), len(data), link, info, alignment, entry_size
        )
        body += data.ljust(round_up(len(data), 4), b"\0")
    identity = b"\x7fELF\x01\x01\x01"  # 32 bits, little-endian, version 1
    fields = (1, 40, 1, 0, 0, len(body), 0x05000000)  # relocatable, for Arm, with EABI version 5
    sizes = (_FILE_HEADER.size, 0, 0, _SECTION_HEADER.size, len(sections) + 1)
    _FILE_HEADER.pack_into(body, 0, identity, *fields, *sizes, string_table_index)
    return bytes(body + headers)


def _encode_attributes(cpu: str) -> bytes:
    pairs = sorted((_COMMON_ATTRIBUTES | _CPU_ATTRIBUTES[cpu]).items())
    tags = bytes(number for pair in pairs for number in pair)
    subsection = b"aeabi\0" + struct.pack("<BI", 1, 5 + len(tags)) + tags
    return b"A" + struct.pack("<I", 4 + len(subsection)) + subsection


def write_archive(object_file: bytes, global_names: Sequence[str]) -> bytes:
    """Return a static library of one object, with the symbol index that linkers require."""

    def format_member(name: str, data: bytes) -> bytes:
        header = f"{name:<16}{0:<12}{0:<6}{0:<6}{644:<8}{len(data):<10}`\n"
        return header.encode() + data + b"\n" * (len(data) % 2)

    def format_index(object_offset: int) -> bytes:
        count, names = len(global_names), "".join(f"{name}\0" for name in global_names)
        offsets = struct.pack(f">{1 + count}I", count, *[object_offset] * count)
        return b"!<arch>\n" + format_member("/", offsets + names.encode())

    return format_index(len(format_index(0))) + format_member("model.o/", object_file)
