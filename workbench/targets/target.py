"""The description of a device. This imports no NumPy, so that the command line starts quickly."""

import re
from dataclasses import dataclass, fields
from numbers import Real
from typing import Literal, Never

from workbench.errors import InputError
from workbench.utils.byte_size import resolve_byte_size
from workbench.utils.messages import format_option, format_option_name
from workbench.utils.validation import require_count, require_options


@dataclass(frozen=True)
class Cpu:
    """A processor, and the build of tflite-micro that runs on it.

    Attributes:
        kernels: "reference", or the code path of CMSIS-NN: "scalar" (plain C), "dsp" (the DSP
            extension) or "mve" (Helium).
    """

    name: str
    pointer_bytes: int
    kernels: Literal["reference", "scalar", "dsp", "mve"]

    @property
    def uses_cmsis_nn(self) -> bool:
        return self.kernels != "reference"

    @property
    def has_simd(self) -> bool:
        """Whether it has the DSP extension or Helium, as the cortex-m backend requires."""
        return self.kernels in ("dsp", "mve")


CPUS = {
    cpu.name: cpu
    for cpu in (
        Cpu("host", 8, "reference"),
        Cpu("cortex-m0plus", 4, "scalar"),
        Cpu("cortex-m4", 4, "dsp"),
        Cpu("cortex-m7", 4, "dsp"),
        Cpu("cortex-m33", 4, "dsp"),
        Cpu("cortex-m55", 4, "mve"),
        Cpu("cortex-m85", 4, "mve"),
    )
}
NPU_NAMES = (
    *(f"ethos-u55-{mac_count}" for mac_count in (32, 64, 128, 256)),
    *(f"ethos-u65-{mac_count}" for mac_count in (256, 512)),
)
_MIN_CLOCK_HZ, _MAX_CLOCK_HZ = 1e4, 1e11


@dataclass(frozen=True, init=False)
class Target:
    """A board that runs tflite-micro.

    Attributes:
        cpu: "host", "cortex-m0plus", "cortex-m4", "cortex-m7", "cortex-m33", "cortex-m55" or
            "cortex-m85". A Cortex-M uses the CMSIS-NN kernels, and "host" the reference kernels.
        npu: An Ethos-U, such as "ethos-u55-256", or None.
        ram: The bytes available for the model, or None. Text such as "512KB" is converted.
        flash: The bytes available for the model, the runtime and its kernels, or None.
        clock_hz: The clock frequency, or None. Text such as "80MHz" is converted.
    """

    cpu: str
    npu: str | None
    ram: int | None
    flash: int | None
    clock_hz: float | None

    def __init__(
        self,
        cpu: str,
        npu: str | None = None,
        ram: int | str | None = None,
        flash: int | str | None = None,
        clock_hz: float | str | None = None,
        **unknown_keywords: Never,
    ) -> None:
        require_options("Target", unknown_keywords, [field.name for field in fields(self)])
        cpu = resolve_name("cpu", cpu, tuple(CPUS))
        if npu is not None and not CPUS[cpu].uses_cmsis_nn:
            raise InputError(
                f"{format_option('npu', npu)} needs a Cortex-M, such as cortex-m55, not {cpu}."
            )
        vars(self).update(
            cpu=cpu,
            npu=None if npu is None else resolve_name("npu", npu, NPU_NAMES),
            ram=_resolve_size("ram", ram),
            flash=_resolve_size("flash", flash),
            clock_hz=None if clock_hz is None else resolve_frequency(clock_hz),
        )

    @property
    def core(self) -> Cpu:
        return CPUS[self.cpu]

    @property
    def name(self) -> str:
        """The processors, such as "cortex-m55 with ethos-u55-256"."""
        return f"{self.cpu} with {self.npu}" if self.npu else self.cpu


def resolve_target(target: Target | str | None) -> Target | None:
    """Convert a `target=` argument, which may be the name of a CPU."""
    if target is None or isinstance(target, Target):
        return target
    return Target(resolve_name("target", target, tuple(CPUS)))


def resolve_frequency(frequency: object) -> float:
    """Convert a number of hertz, or text such as "80MHz" or "80e6"."""
    hertz = float(frequency) if isinstance(frequency, Real) else 0.0
    pattern = r"(?i)\s*(\d+(?:\.\d+)?(?:e\+?\d\d?)?)\s*([kmg]?)(?:hz)?\s*"
    if isinstance(frequency, str) and (match := re.fullmatch(pattern, frequency)):
        hertz = float(match[1]) * 1000 ** " kmg".index(match[2].lower() or " ")
    if not _MIN_CLOCK_HZ <= hertz <= _MAX_CLOCK_HZ:
        raise InputError(
            f"{format_option_name('clock_hz')} must be between 10 kHz and 100 GHz, "
            f"such as 80e6 or '80MHz', got {frequency!r:.60}."
        )
    return hertz


def resolve_name(parameter: str, name: object, known_names: tuple[str, ...]) -> str:
    """Accept the spellings of data sheets, such as "Cortex-M0+"."""
    key = name.strip().lower().replace("+", "plus") if isinstance(name, str) else None
    if key not in known_names:
        raise InputError(f"{parameter} must be one of {', '.join(known_names)}, got {name!r:.60}.")
    return key


def _resolve_size(parameter: str, size: int | str | None) -> int | None:
    if (byte_count := resolve_byte_size(size)) is None:
        return None
    is_whole_float = isinstance(byte_count, float) and byte_count.is_integer()
    require_count(parameter, int(byte_count) if is_whole_float else byte_count)
    return int(byte_count)
