"""An assembler for the integer and DSP instructions of Armv7E-M.

Methods have the names and the operand order of Arm's mnemonics. An instruction changes the flags
only if its mnemonic does (`adds`, `subs`, `cmp`), and takes a 16-bit form where one exists.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partialmethod

from workbench.backends.cortex_m.assembler.thumb_operands import (
    LR,
    PC,
    SP,
    Condition,
    Indexing,
    Operand,
    Register,
    Shifted,
    encode_modified_immediate,
    encode_register_list,
    require_general_registers,
    require_range,
    split_immediate,
)
from workbench.backends.cortex_m.kernel import MachineFunction

_AND, _BIC, _ORR, _ORN, _EOR, _ADD, _ADC, _SUB, _RSB = 0, 1, 2, 3, 4, 8, 10, 13, 14


@dataclass(eq=False)
class Label:
    offset: int | None = None


class ThumbAssembler:
    """Collects the code of one function.

    Attributes:
        stack_depth: How far the stack pointer is below its value on entry, in code order.
    """

    def __init__(self) -> None:
        self.code = bytearray()
        self.stack_depth = 0
        self._stack_bytes = 0
        self._fixups: list[tuple[int, Label, Callable[[int], tuple[int, int]]]] = []

    def emit(self, *halfwords: int) -> None:
        for halfword in halfwords:
            self.code += halfword.to_bytes(2, "little")

    def emit_relative(self, label: Label, encode: Callable[[int], tuple[int, int]]) -> None:
        """Emit the two halfwords `encode(distance)`, for the bytes from their end to `label`."""
        self._fixups.append((len(self.code), label, encode))
        self.emit(0, 0)

    def finish(self, name: str) -> MachineFunction:
        for offset, label, encode in self._fixups:
            if label.offset is None:
                raise ValueError(f"the label used at offset {offset} of {name} is not bound.")
            first, second = encode(label.offset - offset - 4)
            self.code[offset : offset + 4] = (first | second << 16).to_bytes(4, "little")
        return MachineFunction(name, bytes(self.code), self._stack_bytes)

    # Control flow

    def bind(self, label: Label | None = None) -> Label:
        """Place `label`, or a new one, at the next instruction."""
        label = label or Label()
        label.offset = len(self.code)
        return label

    def b(self, label: Label, condition: Condition | None = None) -> None:
        """Branch. Only a backward branch takes a 16-bit form."""
        if label.offset is not None:
            halfword_count = (label.offset - len(self.code) - 4) >> 1
            if condition is None and halfword_count >= -1024:
                return self.emit(0xE000 | halfword_count & 0x7FF)
            if condition is not None and halfword_count >= -128:
                return self.emit(0xD000 | condition << 8 | halfword_count & 0xFF)
        return self.emit_relative(label, lambda distance: _encode_branch(distance, condition))

    def bl(self, label: Label) -> None:
        def encode(distance: int) -> tuple[int, int]:
            first, second = _encode_branch(distance, None)
            return first, second | 0x4000

        self.emit_relative(label, encode)

    def bx(self, rm: Register = LR) -> None:
        self.emit(0x4700 | rm << 3)

    def blx(self, rm: Register) -> None:
        self.emit(0x4780 | rm << 3)

    def it(self, condition: Condition, count: int = 1) -> None:
        """Make the next `count` instructions conditional. None of them may set the flags."""
        require_range("count", count, 1, 4)
        repeated = 0b1111 * (condition & 1) >> 5 - count << 5 - count
        self.emit(0xBF00 | condition << 4 | repeated | 1 << 4 - count)

    @contextmanager
    def loop(self, counter: Register, count: int | None = None) -> Iterator[None]:
        """Repeat the body `count` times or, without one, `counter` times, but at least once.

        A `count` of 1 leaves `counter` alone.
        """
        if count == 1:
            yield
            return
        if count is not None:
            require_range("count", count, 1, 2**32 - 1)
            self.mov(counter, count)
        start = self.bind()
        yield
        self.subs(counter, counter, 1)
        self.b(start, Condition.NE)

    # The stack

    def push(self, registers: Iterable[Register]) -> None:
        mask = encode_register_list(registers)
        if not mask & 0xBF00:
            self.emit(0xB400 | mask >> 14 << 8 | mask & 0xFF)
        elif mask.bit_count() == 1:
            self.str(Register(mask.bit_length() - 1), SP, -4, Indexing.PRE)
        else:
            self.emit(0xE92D, mask)
        self._grow_stack(4 * mask.bit_count())

    def pop(self, registers: Iterable[Register]) -> None:
        """Pop `registers`. A return, which pops `PC`, leaves `stack_depth` as it is."""
        mask = encode_register_list(registers)
        if not mask & 0x7F00:
            self.emit(0xBC00 | mask >> 15 << 8 | mask & 0xFF)
        elif mask.bit_count() == 1:
            self.ldr(Register(mask.bit_length() - 1), SP, 4, Indexing.POST)
        else:
            self.emit(0xE8BD, mask)
        if not mask >> PC:
            self._grow_stack(-4 * mask.bit_count())

    def allocate_stack(self, byte_count: int) -> None:
        """Lower the stack pointer by `byte_count`, or raise it if that is negative."""
        self.add(SP, SP, -byte_count)
        self._grow_stack(byte_count)

    def _grow_stack(self, byte_count: int) -> None:
        self.stack_depth += byte_count
        self._stack_bytes = max(self._stack_bytes, self.stack_depth)

    # Data processing

    def _emit_immediate(self, first: int, rd: Register, field: int) -> None:
        self.emit(first | field >> 11 << 10, (field >> 8 & 7) << 12 | rd << 8 | field & 0xFF)

    def _emit_data_processing(
        self, opcode: int, rd: Register, rn: Register, operand: Operand, sets_flags: bool = False
    ) -> None:
        first = opcode << 5 | sets_flags << 4 | rn
        if isinstance(operand, Register):
            self.emit(0xEA00 | first, rd << 8 | operand)
        elif isinstance(operand, Shifted):
            self.emit(0xEA00 | first, rd << 8 | operand.encode())
        elif (field := encode_modified_immediate(operand)) is not None:
            self._emit_immediate(0xF000 | first, rd, field)
        else:
            raise ValueError(f"operand={operand:#x} is not a modified immediate.")

    and_ = partialmethod(_emit_data_processing, _AND)
    bic = partialmethod(_emit_data_processing, _BIC)
    orr = partialmethod(_emit_data_processing, _ORR)
    eor = partialmethod(_emit_data_processing, _EOR)
    adc = partialmethod(_emit_data_processing, _ADC)
    rsb = partialmethod(_emit_data_processing, _RSB)

    def mov(self, rd: Register, operand: Operand) -> None:
        """Move a register, shifted or not, or any 32-bit immediate in one or two instructions."""
        if isinstance(operand, Register):
            self.emit(0x4600 | rd >> 3 << 7 | operand << 3 | rd & 7)
        elif isinstance(operand, Shifted) or encode_modified_immediate(operand) is not None:
            self._emit_data_processing(_ORR, rd, PC, operand)
        elif encode_modified_immediate(~operand) is not None:
            self._emit_data_processing(_ORN, rd, PC, ~operand)
        else:
            self._emit_immediate(0xF240 | operand >> 12 & 0xF, rd, operand & 0xFFF)
            if high := operand >> 16 & 0xFFFF:
                self._emit_immediate(0xF2C0 | high >> 12, rd, high & 0xFFF)

    def add(self, rd: Register, rn: Register, operand: Operand) -> None:
        """Add. An immediate of any size and sign takes as many instructions as it needs."""
        if isinstance(operand, Register) and rd == rn:
            self.emit(0x4400 | rd >> 3 << 7 | operand << 3 | rd & 7)
        elif isinstance(operand, Register | Shifted):
            self._emit_data_processing(_ADD, rd, rn, operand)
        elif operand == 0 and rd != rn:
            self.mov(rd, rn)
        else:
            for part in split_immediate(abs(operand)):
                self._add_immediate(rd, rn, part, operand < 0)
                rn = rd

    def _add_immediate(self, rd: Register, rn: Register, value: int, subtracts: bool) -> None:
        if rd == rn == SP and value % 4 == 0 and value < 512:
            self.emit(0xB000 | subtracts << 7 | value >> 2)
        elif encode_modified_immediate(value) is not None:
            self._emit_data_processing(_SUB if subtracts else _ADD, rd, rn, value)
        else:
            self._emit_immediate((0xF2A0 if subtracts else 0xF200) | rn, rd, value)

    def sub(self, rd: Register, rn: Register, operand: Operand) -> None:
        if isinstance(operand, Register | Shifted):
            self._emit_data_processing(_SUB, rd, rn, operand)
        else:
            self.add(rd, rn, -operand)

    def _add_setting_flags(
        self, subtracts: bool, rd: Register, rn: Register, operand: Operand
    ) -> None:
        is_low = rd < 8 and rn < 8 and not isinstance(operand, Shifted) and operand >= 0
        if is_low and type(operand) is int and rd == rn and operand < 256:
            self.emit(0x3000 | subtracts << 11 | rd << 8 | operand)
        elif is_low and isinstance(operand, int) and operand < 8:
            is_immediate = not isinstance(operand, Register)
            self.emit(0x1800 | is_immediate << 10 | subtracts << 9 | operand << 6 | rn << 3 | rd)
        else:
            self._emit_data_processing(_SUB if subtracts else _ADD, rd, rn, operand, True)

    adds = partialmethod(_add_setting_flags, False)
    subs = partialmethod(_add_setting_flags, True)

    def cmp(self, rn: Register, operand: Operand) -> None:
        if isinstance(operand, Register):
            opcode = 0x4280 if rn < 8 and operand < 8 else 0x4500 | rn >> 3 << 7
            self.emit(opcode | operand << 3 | rn & 7)
        elif isinstance(operand, int) and rn < 8 and 0 <= operand < 256:
            self.emit(0x2800 | rn << 8 | operand)
        elif isinstance(operand, int) and encode_modified_immediate(operand) is None:
            self._emit_data_processing(_ADD, PC, rn, -operand, True)
        else:
            self._emit_data_processing(_SUB, PC, rn, operand, True)

    def _emit_registers(
        self, opcode: int, rd: Register, rn: Register, rm: Register, ra: Register | None = None
    ) -> None:
        """Emit `rd = rn op rm` or, for a multiplication that accumulates, `ra + rn op rm`."""
        require_general_registers(rd, rn, rm, ra)
        self.emit(opcode >> 8 | rn, (PC if ra is None else ra) << 12 | rd << 8 | opcode & 0xFF | rm)

    lsl = partialmethod(_emit_registers, 0xFA00_00)  # by a register; `mov` shifts by a constant
    lsr = partialmethod(_emit_registers, 0xFA20_00)
    asr = partialmethod(_emit_registers, 0xFA40_00)
    sadd16 = partialmethod(_emit_registers, 0xFA90_00)
    mla = partialmethod(_emit_registers, 0xFB00_00)
    smlabb = partialmethod(_emit_registers, 0xFB10_00)
    smlabt = partialmethod(_emit_registers, 0xFB10_10)
    smlad = partialmethod(_emit_registers, 0xFB20_00)
    smmla = partialmethod(_emit_registers, 0xFB50_00)
    smmlar = partialmethod(_emit_registers, 0xFB50_10)

    def smull(self, low: Register, high: Register, rn: Register, rm: Register) -> None:
        _require_distinct(low, high)
        self._emit_registers(0xFB80_00, high, rn, rm, low)

    def sxtb16(self, rd: Register, rm: Register, rotation: int = 0) -> None:
        require_general_registers(rd, rm)
        require_range("rotation", rotation, 0, 24, step=8)
        self.emit(0xFA2F, 0xF080 | rd << 8 | rotation << 1 | rm)

    def pkhbt(self, rd: Register, rn: Register, rm: Register, left_shift: int = 0) -> None:
        self.emit(0xEAC0 | rn, rd << 8 | rm.lsl(left_shift).encode())

    def _saturate(
        self, opcode: int, bias: int, rd: Register, bit_count: int, operand: Register | Shifted
    ) -> None:
        require_range("bit_count", bit_count, bias, 31 + bias)
        shifted = operand.lsl(0) if isinstance(operand, Register) else operand
        fields = shifted.encode()
        if fields & 0x10:
            raise ValueError(f"saturation shifts by lsl or asr, got {shifted}.")
        self.emit(
            opcode | fields & 0x20 | shifted.register, rd << 8 | fields & 0x70C0 | bit_count - bias
        )

    ssat = partialmethod(_saturate, 0xF300, 1)
    usat = partialmethod(_saturate, 0xF380, 0)

    # Memory

    def _transfer(
        self,
        opcode: int,
        narrow_opcode: int | None,
        rt: Register,
        rn: Register,
        offset: int = 0,
        indexing: Indexing = Indexing.OFFSET,
    ) -> None:
        """Load or store at an offset from -255 to 4095, to 255 with writeback, or in a register."""
        size_bits = opcode >> 5 & 3
        if indexing != Indexing.OFFSET:
            _require_distinct(rt, rn)
        if isinstance(offset, Register):
            return self.emit(opcode | rn, rt << 12 | offset)
        if indexing != Indexing.OFFSET or offset < 0:
            require_range("offset", offset, -255, 255)
            return self.emit(opcode | rn, rt << 12 | indexing | (offset >= 0) << 9 | abs(offset))
        require_range("offset", offset, 0, 4095)
        index, remainder = divmod(offset, 1 << size_bits)
        if narrow_opcode and rt < 8 and not remainder:
            if rn < 8 and index < 32:
                return self.emit(narrow_opcode | index << 6 | rn << 3 | rt)
            if rn == SP and size_bits == 2 and index < 256:
                return self.emit(narrow_opcode + 0x3000 | rt << 8 | index)
        return self.emit(opcode | 0x80 | rn, rt << 12 | offset)

    def _transfer_pair(
        self,
        opcode: int,
        rt: Register,
        rt2: Register,
        rn: Register,
        offset: int = 0,
        indexing: Indexing = Indexing.OFFSET,
    ) -> None:
        require_range("offset", offset, -1020, 1020, step=4)
        _require_distinct(rt, rt2, *[rn] * (indexing != Indexing.OFFSET))
        mode = (indexing >> 10 & 1) << 8 | (offset >= 0) << 7 | (indexing >> 8 & 1) << 5
        self.emit(opcode | mode | rn, rt << 12 | rt2 << 8 | abs(offset) >> 2)

    def _transfer_multiple(
        self, is_load: bool, rn: Register, registers: Sequence[Register], writeback: bool = False
    ) -> None:
        """Load or store `registers`, which must ascend, at increasing addresses from `rn`."""
        require_general_registers(*registers)
        _require_distinct(*registers, *[rn] * writeback)
        mask = encode_register_list(registers)
        if mask.bit_count() == 1:
            transfer = self.ldr if is_load else self.str
            addressing = (4, Indexing.POST) if writeback else ()
            transfer(Register(mask.bit_length() - 1), rn, *addressing)
        elif writeback and rn < 8 and mask < 256:
            self.emit(0xC000 | is_load << 11 | rn << 8 | mask)
        else:
            self.emit(0xE880 | writeback << 5 | is_load << 4 | rn, mask)

    ldm = partialmethod(_transfer_multiple, True)
    stm = partialmethod(_transfer_multiple, False)
    ldrd = partialmethod(_transfer_pair, 0xE850)
    strd = partialmethod(_transfer_pair, 0xE840)
    ldrsb = partialmethod(_transfer, 0xF910, None)
    ldrb = partialmethod(_transfer, 0xF810, 0x7800)
    ldr = partialmethod(_transfer, 0xF850, 0x6800)
    strb = partialmethod(_transfer, 0xF800, 0x7000)
    str = partialmethod(_transfer, 0xF840, 0x6000)  # last, since it hides the built-in type


def _require_distinct(*registers: Register) -> None:
    """Reject what the architecture makes UNPREDICTABLE, and an emulator may still execute."""
    if len(set(registers)) < len(registers):
        raise ValueError(f"registers must be distinct, got {registers}.")


def _encode_branch(distance: int, condition: Condition | None) -> tuple[int, int]:
    bit_count = 24 if condition is None else 20
    require_range("distance", distance, -(1 << bit_count), (1 << bit_count) - 2, step=2)
    sign, low = int(distance < 0), distance >> 1 & 0x7FF
    if condition is None:
        j1, j2 = ((distance >> bit ^ sign ^ 1) & 1 for bit in (23, 22))
        return 0xF000 | sign << 10 | distance >> 12 & 0x3FF, 0x9000 | j1 << 13 | j2 << 11 | low
    j1, j2 = (distance >> bit & 1 for bit in (18, 19))
    first = 0xF000 | sign << 10 | condition << 6 | distance >> 12 & 0x3F
    return first, 0x8000 | j1 << 13 | j2 << 11 | low
