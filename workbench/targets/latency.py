"""Estimates of cycles from instruction counts, and the results on boards that they rest on."""

from typing import NamedTuple

from workbench.targets.target import Cpu
from workbench.utils.formatting import format_seconds, format_si_count

OMITTED_NPU_TIME = "the driver's time, and contention for memory with the CPU or a camera"


class CycleRange(NamedTuple):
    low: float
    typical: float
    high: float


class PublishedResult(NamedTuple):
    """One submission to MLPerf Tiny.

    Attributes:
        cycles: By benchmark, the clock frequency divided by the published throughput.
        uses_cmsis_nn: Whether it ran the kernels whose instructions Workbench estimates.
    """

    cpu: str
    submitter: str
    software: str
    cycles: dict[str, float]
    uses_cmsis_nn: bool


PUBLISHED_CREDIT = "MLCommons, MLPerf Tiny v1.1 and v1.2"
BENCHMARK_MACS = {"kws": 2_656_768, "vww": 7_489_664, "ResNet-8": 12_501_632, "ad01": 264_192}
PUBLISHED_RESULTS = tuple(
    PublishedResult(
        cpu,
        submitter,
        software,
        {name: value * 1e6 for name, value in zip(BENCHMARK_MACS, megacycles, strict=True)},
        "CMSIS-NN" in software,
    )
    for cpu, submitter, software, megacycles in (
        ("cortex-m4", "microTVM", "microTVM with CMSIS-NN", (12.0, 36.1, 46.8, 1.03)),
        ("cortex-m4", "Plumerai", "its own engine", (5.7, 11.9, 20.1, 0.49)),
        ("cortex-m4", "ST", "its own engine", (5.2, 10.7, 19.8, 0.63)),
        ("cortex-m33", "Krai", "microTVM with CMSIS-NN", (9.79, 29.9, 40.7, 0.805)),
        ("cortex-m7", "ST", "its own engine", (3.2, 6.7, 11.4, 0.34)),
        ("cortex-m85", "Renesas", "tflite-micro with CMSIS-NN", (1.7, 6.4, 4.1, 0.25)),
    )
)

# The typical values of the M4, M33 and M85 follow their published results. The others, and all
# bounds, are assumptions, for which `docs/estimates.md` gives the reasons.
_CYCLES_PER_INSTRUCTION = {
    "cortex-m0plus": CycleRange(1.3, 1.6, 2.3),
    "cortex-m4": CycleRange(1.2, 1.52, 2.0),
    "cortex-m7": CycleRange(0.7, 1.0, 1.6),
    "cortex-m33": CycleRange(1.1, 1.27, 1.8),
    "cortex-m55": CycleRange(1.0, 1.3, 2.0),
    "cortex-m85": CycleRange(0.8, 0.95, 1.5),
}
# Waiting for weights to arrive from flash, which dominates a fully connected model on a fast core.
_CYCLES_PER_CONSTANT_BYTE = CycleRange(0.0, 0.55, 1.5)
# Generated code's cycles per instruction over those of CMSIS-NN: the mean that the cortex-m
# backend's cycle model gives for the four benchmarks, on the M4 and on the M55 alike.
_GENERATED_CODE_FACTOR = 1.2
# An assumption: the NPU's cycle model has been compared with Vela's estimates, not with silicon.
_NPU_CYCLE_FACTORS = CycleRange(0.7, 1.0, 1.6)


def estimate_cycles(instruction_count: int, constant_bytes: int, cpu: Cpu) -> CycleRange | None:
    """Estimate the cycles of one inference, or return None for the host."""
    if not cpu.uses_cmsis_nn:
        return None
    rates = zip(_CYCLES_PER_INSTRUCTION[cpu.name], _CYCLES_PER_CONSTANT_BYTE, strict=True)
    return CycleRange(
        *(
            per_instruction * instruction_count + per_byte * constant_bytes
            for per_instruction, per_byte in rates
        )
    )


def estimate_generated_cycles(
    instruction_count: float, constant_bytes: int, cpu: Cpu
) -> CycleRange | None:
    """Estimate the cycles of the cortex-m backend's code, whose instructions each do more work."""
    return estimate_cycles(round(_GENERATED_CODE_FACTOR * instruction_count), constant_bytes, cpu)


def format_latency(cycles: float, clock_hz: float | None) -> str:
    """Format `cycles` as a time if there is a clock, else as a count."""
    return format_seconds(cycles / clock_hz) if clock_hz else f"{format_si_count(cycles)} cycles"


def estimate_npu_cycles(modelled_cycles: int) -> CycleRange:
    """Put a range around the result of the NPU's cycle model."""
    return CycleRange(*(factor * modelled_cycles for factor in _NPU_CYCLE_FACTORS))


def describe_basis(cpu: Cpu) -> str:
    """Return a sentence that says what the cycles per instruction of `cpu` rest on."""
    if not cpu.uses_cmsis_nn:
        return "There is no latency estimate for the host."
    low, typical, high = _CYCLES_PER_INSTRUCTION[cpu.name]
    rate = f"{typical:g} cycles per instruction ({low:g} to {high:g})"
    if any(result.cpu == cpu.name and result.uses_cmsis_nn for result in PUBLISHED_RESULTS):
        return f"The estimate uses {rate}, calibrated to one published {cpu.name} board."
    return (
        f"The estimate assumes {rate}: Workbench has no published result with CMSIS-NN "
        f"for the {cpu.name}."
    )
