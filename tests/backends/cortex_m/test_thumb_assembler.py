"""Every encoding of the Thumb assembler equals that of the GNU assembler."""

import random
import subprocess

import pytest

from tests.support.c_compiler import run_compiler
from workbench.backends.cortex_m.assembler.thumb import Label, ThumbAssembler
from workbench.backends.cortex_m.assembler.thumb_operands import (
    LR,
    PC,
    R0,
    R1,
    R4,
    R9,
    SP,
    Condition,
    Indexing,
    Register,
    Shifted,
)

GENERAL_REGISTERS = [register for register in Register if register not in (SP, PC)]
THREE_REGISTERS = "lsl lsr asr sadd16 pkhbt"
FOUR_REGISTERS = "mla smlabb smlabt smlad smmla smmlar smull"


def format_operand(operand):
    if isinstance(operand, Shifted):
        return f"{operand.register.name}, {operand.kind} #{operand.amount}"
    return operand.name if isinstance(operand, Register) else f"#{operand}"


def format_address(base, offset, indexing):
    pattern = {Indexing.OFFSET: "[{}, {}]", Indexing.PRE: "[{}, {}]!", Indexing.POST: "[{}], {}"}
    return pattern[indexing].format(base.name, format_operand(offset))


class Listing:
    """Builds a function and its source text side by side."""

    cpu = "cortex-m4"

    def __init__(self):
        self.assembler, self.lines = ThumbAssembler(), []

    def add(self, mnemonic, *operands, text=None):
        start = len(self.assembler.code)
        getattr(self.assembler, mnemonic)(*operands)
        text = text or f"{mnemonic.rstrip('_')} {', '.join(map(format_operand, operands))}"
        self.lines.append((text, start, len(self.assembler.code)))

    def assert_matches_gnu(self, directory):
        source = "\n".join([".syntax unified", ".thumb", *(line[0] for line in self.lines), ""])
        (directory / "code.s").write_text(source)
        run_compiler(directory, "arm-none-eabi-gcc", f"-mcpu={self.cpu}", "-c", "code.s")
        command = ["arm-none-eabi-objcopy", "-O", "binary", "code.o", "code.bin"]
        subprocess.run(command, cwd=directory, check=True)
        expected = (directory / "code.bin").read_bytes()
        code = self.assembler.finish("test").code
        for text, start, stop in self.lines:
            assert code[start:stop].hex() == expected[start:stop].hex(), text


def sample_registers(rng, count):
    return rng.sample(rng.choice([GENERAL_REGISTERS, GENERAL_REGISTERS[:8]]), count)


def test_data_processing_matches_gnu(tmp_path):
    rng, listing = random.Random(0), Listing()
    for _ in range(60):
        a, b, c, d = sample_registers(rng, 4)
        amount, bit_count = rng.randint(1, 31), rng.randint(1, 31)
        shifted = getattr(c, rng.choice(["lsl", "lsr", "asr", "ror"]))(amount)
        factor = rng.choice([1, 1, 0x10001, 0x1000100, 0x1010101, 1 << rng.randint(1, 24)])
        immediate = rng.randint(1, rng.choice([7, 255])) * factor
        for mnemonic in THREE_REGISTERS.split():
            listing.add(mnemonic, a, b, c)
        for mnemonic in FOUR_REGISTERS.split():
            listing.add(mnemonic, a, b, c, d)
        for operand in (c, shifted, immediate):
            for mnemonic in ("and_", "bic", "orr", "eor", "adc", "rsb", "adds", "subs"):
                listing.add(mnemonic, rng.choice([a, b]), b, operand)
            listing.add("mov", a, operand)
            listing.add("cmp", a, operand)
        for operand in (c, shifted, rng.randint(1, 4095), 255 << rng.randint(0, 23)):
            listing.add("add", rng.choice([a, b]), b, operand)
            listing.add("sub", rng.choice([a, b]), b, operand)
        listing.add("cmp", a, -amount)
        listing.add("mov", a, -amount - 1)
        for mnemonic in ("ssat", "usat"):
            listing.add(mnemonic, a, bit_count, rng.choice([b, b.lsl(amount), b.asr(amount)]))
        rotation = rng.choice([0, 8, 16, 24])
        listing.add("sxtb16", a, b, rotation, text=f"sxtb16 {a.name}, {b.name}, ror #{rotation}")
        text = f"pkhbt {a.name}, {b.name}, {c.name}, lsl #{amount}"
        listing.add("pkhbt", a, b, c, amount, text=text)
    listing.add("mov", R9, 0xABCD, text="movw r9, #0xABCD")
    listing.add("mov", R9, 0x9ABCDEF1, text="movw r9, #0xDEF1; movt r9, #0x9ABC")
    listing.add("add", R0, R1, -0x12345, text="sub r0, r1, #0x12200; subw r0, r0, #0x145")
    listing.add("add", R0, R1, 0, text="mov r0, r1")
    listing.assert_matches_gnu(tmp_path)


def test_loads_and_stores_match_gnu(tmp_path):
    rng, listing = random.Random(1), Listing()
    for _ in range(100):
        a, b, c = sample_registers(rng, 3)
        base, indexing = rng.choice([c, c, SP]), rng.choice(list(Indexing))
        offsets = [4 * rng.randint(0, 40), rng.randint(-255, 4095), b]
        addresses = [(base, offset, Indexing.OFFSET) for offset in offsets]
        for address in [*addresses[: 2 + (a > 7)], (c, rng.randint(-255, 255), indexing)]:
            for name in ("ldr", "ldrb", "ldrsb", "str", "strb"):
                listing.add(name, a, *address, text=f"{name} {a.name}, {format_address(*address)}")
        address = (base, 4 * rng.randint(-255, 255), indexing)
        for name in ("ldrd", "strd"):
            text = f"{name} {a.name}, {b.name}, {format_address(*address)}"
            listing.add(name, a, b, *address, text=text)
        base, *registers = sample_registers(rng, rng.randint(3, 7))
        registers.sort()
        names = "{" + ", ".join(register.name for register in registers) + "}"
        for name, mark in (("ldm", ""), ("ldm", "!"), ("stm", ""), ("stm", "!")):
            listing.add(
                name, base, registers, bool(mark), text=f"{name} {base.name}{mark}, {names}"
            )
        listing.add("push", registers, text=f"push {names}")
        listing.add("pop", registers, text=f"pop {names}")
    listing.add("push", [R9], text="push {r9}")
    listing.add("pop", [R9], text="pop {r9}")
    listing.add("pop", [R4, PC], text="pop {r4, pc}")
    listing.add("ldm", R0, [R9], True, text="ldr r9, [r0], #4")
    listing.add("allocate_stack", 24, text="sub sp, #24")
    listing.add("allocate_stack", -1024, text="add sp, #1024")
    listing.assert_matches_gnu(tmp_path)


@pytest.mark.parametrize("gap_bytes", [0, 240, 2040, 300_000])
def test_branches_match_gnu(tmp_path, gap_bytes):
    listing, end = Listing(), Label()
    start = listing.assembler.bind()
    listing.add("b", end, text="1: b.w 2f")
    listing.add("b", end, Condition.EQ, text="beq.w 2f")
    listing.add("bl", end, text="bl 2f")
    listing.add("emit", *[0] * (gap_bytes // 2), text=f".fill {gap_bytes}")
    listing.add("bind", end, text="2:")
    listing.add("b", start, text="b 1b")
    for index, condition in enumerate(Condition):
        name, count = condition.name, 1 + index % 4
        listing.add("b", start, condition, text=f"b{name} 1b")
        listing.add("it", condition, count, text=f"i{'t' * count} {name}")
        for _ in range(count):
            listing.add("mov", R0, R1, text=f"mov{name} r0, r1")
    listing.add("bx", LR)
    listing.assert_matches_gnu(tmp_path)


def test_finish_reports_deepest_stack():
    assembler = ThumbAssembler()
    assembler.push([R4, LR])
    assembler.allocate_stack(16)
    assembler.allocate_stack(-16)
    assembler.pop([R4, PC])
    assert assembler.finish("test").stack_bytes == 24


@pytest.mark.parametrize(
    ("mnemonic", "operands"),
    [
        ("ldr", (R0, R1, 4096)),
        ("ldr", (R0, R1, 256, Indexing.POST)),
        ("ldrd", (R0, R1, R4, 2)),
        ("ldm", (R0, [R4, R1])),
        ("ldm", (R0, [R0, R1], True)),
        ("stm", (R0, [R1, SP])),
        ("ldrd", (R0, R0, R4)),
        ("strb", (R0, R0, 1, Indexing.POST)),
        ("smull", (R0, R0, R1, R4)),
        ("smlad", (R0, R1, R4, SP)),
        ("eor", (R0, R1, 0x101)),
        ("ssat", (R0, 8, R1.lsr(1))),
    ],
)
def test_unpredictable_or_unencodable_operand_raises(mnemonic, operands):
    with pytest.raises(ValueError, match=r"must|not a|shifts by"):
        getattr(ThumbAssembler(), mnemonic)(*operands)
