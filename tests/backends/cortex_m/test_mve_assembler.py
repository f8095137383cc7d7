"""Every encoding of the MVE assembler equals that of the GNU assembler."""

import random

import pytest

from tests.backends.cortex_m.test_thumb_assembler import GENERAL_REGISTERS, Listing, format_address
from workbench.backends.cortex_m.assembler.mve import (
    Q0,
    Q1,
    Q5,
    S8,
    S16,
    S32,
    ElementType,
    MveAssembler,
    VectorRegister,
)
from workbench.backends.cortex_m.assembler.thumb_operands import LR, R0, R1, R8, SP, Indexing


class MveListing(Listing):
    cpu = "cortex-m55"

    def __init__(self):
        self.assembler, self.lines = MveAssembler(), []

    def add_typed(self, mnemonic, prefix, element, *operands):
        """`prefix` replaces the sign of the data type, unless it is None."""
        suffix = element.name if prefix is None else f"{prefix}{element.bit_count}"
        names = [getattr(operand, "name", f"#{operand}") for operand in operands]
        self.add(mnemonic, element, *operands, text=f"{mnemonic}.{suffix} {', '.join(names)}")


def test_arithmetic_and_moves_match_gnu(tmp_path):
    rng, listing = random.Random(0), MveListing()
    for element in list(ElementType) * 8:
        qd, qn, qm = rng.sample(list(VectorRegister), 3)
        rt, rt2 = rng.sample(GENERAL_REGISTERS, 2)
        for mnemonic, prefix in (("vadd", "i"), ("vqdmulh", "s"), ("vqrdmulh", "s")):
            listing.add_typed(mnemonic, prefix, element, qd, qn, qm)
            listing.add_typed(mnemonic, prefix, element, qd, qn, rt)
        for mnemonic in ("vmax", "vmin", "vmulh", "vqshl"):
            listing.add_typed(mnemonic, None, element, qd, qn, qm)
        accumulator = rng.choice([r for r in GENERAL_REGISTERS if r % 2 == 0])
        listing.add_typed("vmladava", None, element, accumulator, qn, qm)
        listing.add_typed("vqrdmlash", "s", element, qd, qn, rt)
        listing.add_typed("vctp", "", element, rt)
        if element.size > 0:
            listing.add_typed("vqmovnb", None, element, qd, qm)
            listing.add_typed("vqmovnt", None, element, qd, qm)
        if element.size < 2:
            listing.add_typed("vrev32", "", element, qd, qm)
        amount, lane, value = rng.choice([1, 8, 31, 32]), rng.randint(0, 1), rng.randint(-128, 255)
        listing.add("vshlc", qd, rt, amount, text=f"vshlc {qd.name}, {rt.name}, #{amount}")
        listing.add("vmov_byte", qd, value, text=f"vmov.i8 {qd.name}, #{value & 255}")
        text = f"vmov {qd.name}[{lane + 2}], {qd.name}[{lane}], {rt.name}, {rt2.name}"
        listing.add("vmov_lanes", qd, lane, rt, rt2, text=text)
    listing.assert_matches_gnu(tmp_path)


def test_loads_and_stores_match_gnu(tmp_path):
    rng, listing = random.Random(0), MveListing()
    for element in list(ElementType) * 8:
        qd, qm = rng.sample(list(VectorRegister), 2)
        for size, letter in [(0, "b"), (2, "w")][: 1 + (element.size == 2)]:
            registers = GENERAL_REGISTERS if size == element.size else GENERAL_REGISTERS[:8]
            addresses = [(rng.choice(registers), indexing) for indexing in Indexing]
            if size == 2:
                addresses += [(qm, Indexing.OFFSET), (qm, Indexing.PRE), (SP, Indexing.OFFSET)]
            for base, indexing in addresses:
                offset = rng.randint(-127, 127) << size
                address = format_address(base, offset, indexing)
                for mnemonic, suffix in (("vldr", element.name), ("vstr", element.bit_count)):
                    text = f"{mnemonic}{letter}.{suffix} {qd.name}, {address}"
                    listing.add(mnemonic + letter, element, qd, base, offset, indexing, text=text)
        first, base = VectorRegister(rng.randint(0, 4)), rng.choice(GENERAL_REGISTERS)
        names = ", ".join(f"q{first + index}" for index in range(4))
        stages = [f"vst4{i}.{element.bit_count} {{{names}}}, [{base.name}]" for i in range(4)]
        listing.add("vst4", element, first, base, text="\n".join(stages) + "!")
    listing.add("vpush", text="vpush {d8-d15}")
    listing.add("vpop", text="vpop {d8-d15}")
    listing.assert_matches_gnu(tmp_path)


@pytest.mark.parametrize("gap_bytes", [0, 2, 4002])
def test_loops_and_predication_match_gnu(tmp_path, gap_bytes):
    listing = MveListing()
    listing.add("mov", LR, R8, text="mov lr, r8\n1:")
    start = listing.assembler.bind()
    listing.add("emit", *[0] * (gap_bytes // 2), text=f".fill {gap_bytes}")
    for count in range(1, 5):
        listing.add("vpst", count, text="vps" + "t" * count)
        for _ in range(count):
            listing.add("vadd", S8, Q0, Q1, Q5, text="vaddt.i8 q0, q1, q5")
    listing.add("le", start, text="le lr, 1b")
    listing.assert_matches_gnu(tmp_path)


@pytest.mark.parametrize(
    ("mnemonic", "operands"),
    [
        ("vldrw", (S32, Q0, Q0)),
        ("vldrw", (S32, Q0, R0, 2)),
        ("vldrw", (S32, Q0, SP, 16, Indexing.POST)),
        ("vldrb", (S8, Q0, R0, 128)),
        ("vstrb", (S16, Q0, R8)),
        ("vmladava", (S8, R1, Q0, Q1)),
        ("vmax", (S8, Q0, Q1, LR)),
        ("vctp", (S8, SP)),
        ("vst4", (S8, Q5, R0)),
    ],
)
def test_unpredictable_or_unencodable_operand_raises(mnemonic, operands):
    with pytest.raises(ValueError, match=r"must|requires|no form"):
        getattr(MveAssembler(), mnemonic)(*operands)
