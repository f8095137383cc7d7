"""The Ethos-U55 and U65: accelerator configurations, memory modes and the system's memories."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Literal, NamedTuple

from workbench.errors import InputError
from workbench.utils.messages import format_option, format_option_name

BRICK_DEPTH = 16  # channels per brick in the NHCWB16 layout
SRAM_ALIGNMENT = 16  # bytes, of every buffer in SRAM
INPUT_GROUP_DEPTH = 8  # the input channels of one dot product
MAX_SUBKERNEL_SIZE = 8  # the hardware splits a larger (dilated) kernel into 8×8 subkernels
MAX_PENDING_KERNEL_COUNT = 2  # the kernel operations that can be unfinished at once

SHRAM_BANK_BYTES = 1024
OUTPUT_BANK_COUNT = 2  # the first banks of SHRAM buffer the output
LUT_BANK_COUNT = 2  # the last banks hold lookup tables

type MemoryName = Literal["sram", "flash"]


@dataclass(frozen=True)
class SystemConfig:
    """The clock and the two memory ports. The defaults are those of an Ethos-U55.

    "Flash" is the memory on the second port. On an Ethos-U65 that may be DRAM.
    """

    clock: float = 500e6  # Hz
    sram_bandwidth: float = 4e9  # bytes per second
    flash_bandwidth: float = 0.5e9
    sram_latency: float = 32  # cycles
    flash_latency: float = 64

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            minimum = 0 if name.endswith("latency") else 1
            if not (isinstance(value, Real) and minimum <= float(value) < 1e15):
                raise InputError(f"The system's {name} must be a positive number, not {value!r}.")

    @property
    def sram_bytes_per_cycle(self) -> float:
        return self.sram_bandwidth / self.clock

    @property
    def flash_bytes_per_cycle(self) -> float:
        return self.flash_bandwidth / self.clock


# The figures of Vela's defaults: Ethos_U55_High_End_Embedded and Ethos_U65_Client_Server.
_U55_SYSTEM = SystemConfig()
_U65_SYSTEM = SystemConfig(1e9, 16e9, 12e9, 32, 500)


class BankGranules(NamedTuple):
    """The multiples to which the bank counts of SHRAM's buffers are rounded up."""

    input: int  # of 8 or 16 bits
    input_32: int
    accumulator_32: int
    accumulator_40: int


@dataclass(frozen=True)
class Accelerator:
    """One configuration of the NPU.

    Attributes:
        micro_block: The width, height and channels of the outputs that a core computes at once.
        output_units: The units of a core that rescale, add and clamp in parallel.
        bank_count: The banks of a core's SHRAM, the memory for a block's inputs and accumulators.
        core_count: The cores, among which consecutive output channels alternate.
    """

    name: str
    micro_block: tuple[int, int, int]
    output_units: int
    bank_count: int
    granules: BankGranules
    core_count: int = 1

    @property
    def is_u65(self) -> bool:
        return self.name.startswith("ethos-u65")

    @property
    def macs(self) -> int:
        """MACs per cycle: eight for each element of each core's micro-block."""
        return INPUT_GROUP_DEPTH * math.prod(self.micro_block) * self.core_count

    @property
    def shram_bytes(self) -> int:
        """The size of one core's SHRAM."""
        return self.bank_count * SHRAM_BANK_BYTES

    @property
    def lut_address(self) -> int:
        """The offset in SHRAM of the first lookup table."""
        return self.shram_bytes - LUT_BANK_COUNT * SHRAM_BANK_BYTES

    @property
    def has_lut_banks(self) -> bool:
        """Whether tables have banks of their own. If not, an operation with none destroys them."""
        return self.bank_count > 16

    @property
    def bus_bytes(self) -> int:
        """The width of a memory port."""
        return 16 if self.is_u65 else 8

    @property
    def max_pending_dma_count(self) -> int:
        """The DMA transfers that can be unfinished at once."""
        return 2 if self.is_u65 else 1

    @property
    def default_system(self) -> SystemConfig:
        return _U65_SYSTEM if self.is_u65 else _U55_SYSTEM


ACCELERATORS = {
    accelerator.name: accelerator
    for accelerator in (
        Accelerator("ethos-u55-32", (1, 1, 4), 1, 16, BankGranules(2, 4, 4, 4)),
        Accelerator("ethos-u55-64", (1, 1, 8), 2, 16, BankGranules(2, 4, 4, 8)),
        Accelerator("ethos-u55-128", (2, 1, 8), 4, 24, BankGranules(4, 8, 8, 12)),
        Accelerator("ethos-u55-256", (2, 2, 8), 8, 48, BankGranules(8, 16, 16, 20)),
        Accelerator("ethos-u65-256", (2, 2, 8), 8, 48, BankGranules(8, 16, 16, 20)),
        Accelerator("ethos-u65-512", (2, 2, 8), 8, 48, BankGranules(8, 16, 16, 20), core_count=2),
    )
}


class MemoryMode(NamedTuple):
    """The memory that holds each address region of a command stream."""

    name: str
    constants: MemoryName  # region 0, and the command stream itself
    scratch: MemoryName  # region 1: the tensor arena
    fast_scratch: MemoryName = "sram"  # region 2

    @property
    def has_separate_fast_scratch(self) -> bool:
        """Whether region 2 is a memory of its own. If not, it is the same bytes as region 1."""
        return self.scratch != self.fast_scratch


MEMORY_MODES = {
    mode.name: mode
    for mode in (
        MemoryMode("shared-sram", constants="flash", scratch="sram"),
        MemoryMode("sram-only", constants="sram", scratch="sram"),
        MemoryMode("dedicated-sram", constants="flash", scratch="flash"),
    )
}


def get_accelerator(name: object) -> Accelerator:
    if not isinstance(name, str) or name not in ACCELERATORS:
        raise InputError(
            f"There is no accelerator {name!r}. Choose from {', '.join(ACCELERATORS)}."
        )
    return ACCELERATORS[name]


def get_memory_mode(name: object, accelerator: Accelerator) -> MemoryMode:
    if not isinstance(name, str) or name not in MEMORY_MODES:
        raise InputError(
            f"{format_option_name('memory_mode')} must be one of {', '.join(MEMORY_MODES)}, "
            f"got {name!r:.60}."
        )
    if MEMORY_MODES[name].scratch == "flash" and not accelerator.is_u65:
        raise InputError(
            f"{format_option('memory_mode', name)} needs an Ethos-U65: the second memory port of "
            f"{accelerator.name} is read-only. Use 'shared-sram' or 'sram-only'."
        )
    return MEMORY_MODES[name]


def parse_system_config(system: object, accelerator: Accelerator) -> SystemConfig:
    """Return `system` if it is a `SystemConfig`, else the default with the overrides in a dict."""
    if isinstance(system, SystemConfig):
        return system
    names = [field.name for field in fields(SystemConfig)]
    overrides = {} if system is None else system
    if not isinstance(overrides, dict) or not set(overrides) <= set(names):
        raise InputError(f"system= takes a dict with any of {', '.join(names)}; got {system!r}.")
    return replace(accelerator.default_system, **overrides)
