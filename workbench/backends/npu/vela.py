"""Arm's compiler Vela, where it is installed, as a baseline for Workbench's schedules."""

import csv
import hashlib
import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

from workbench.backends.npu.stream.cost import Machine
from workbench.backends.npu.stream.decoder import decode_commands
from workbench.backends.npu.stream.timeline import estimate_stream
from workbench.errors import UnsupportedError, WorkbenchError, translate_exceptions
from workbench.formats.tflite.ethos_u import list_ethos_u_ops, read_payload
from workbench.formats.tflite.reader import read_network
from workbench.formats.tflite.writer import write_network
from workbench.graph import Network
from workbench.utils.disk_cache import Cache

TIMEOUT_SECONDS = 300.0

# Vela takes the ports to be 8 bytes wide only if the system's name says U55, and else 16.
_U55_CONFIG_NAME, _U65_CONFIG_NAME = "Ethos_U55_Workbench", "Ethos_U65_Workbench"


class VelaFigures(NamedTuple):
    """What Vela makes of a model. Cycles are estimates, and exclude the ops on the CPU.

    Attributes:
        version: Vela's version.
        sram: The bytes of SRAM that Vela reports and, in "sram-only", those of `flash`.
        flash: The bytes of its command streams and their constants.
        cycles: The cycles of its streams by Workbench's model, as for Workbench's own schedules.
        reported_cycles: The cycles by Vela's own model.
        cpu_op_count: The ops that it leaves to the CPU.
        sram_option: The `sram` of `measure_vela` that these figures are for.
    """

    version: str
    sram: int
    flash: int
    cycles: int
    reported_cycles: int
    cpu_op_count: int
    sram_option: int | Literal["min"] | None

    def describe_run(self, budget: int | Literal["min"] | None) -> str:
        """Say which option Vela ran with, and whether its SRAM exceeds `budget`."""
        option = " ".join(_list_sram_options(self.sram_option)[-2:])
        if isinstance(budget, int) and self.sram > budget:
            return f"Vela does not meet the budget of {budget:,} bytes, even with {option}."
        return f"Vela ran with {option}."


def get_vela_version() -> str | None:
    """Return the version of the installed Vela, or None if there is none."""
    try:
        return importlib.metadata.version("ethos-u-vela")
    except importlib.metadata.PackageNotFoundError:
        return None


def measure_vela(
    network: Network, machine: Machine, sram: int | Literal["min"] | None = None
) -> VelaFigures | str:
    """Return the figures of `network` as Vela compiles it, or a sentence on why there are none.

    Vela runs in a subprocess, and its output is cached on disk.

    Args:
        network: A TFLite model.
        machine: The accelerator, the memory mode and the system.
        sram: As the option of the `npu` backend: "min" is Vela's `--optimise Size`, and a number
            of bytes its `--arena-cache-size`. If Vela exceeds that, the figures are those of
            "min": an infeasible size makes its schedule slower and no smaller.
    """
    try:
        data, summary = compile_with_vela(network, machine, sram)
        compiled = read_network(data)
        npu_ops = list_ethos_u_ops(compiled)
        streams = [decode_commands(read_payload(op).commands) for op in npu_ops]
    except WorkbenchError as error:
        return str(error)
    constants = {tensor for op in npu_ops for tensor in op.operands[:2]}
    flash_bytes = sum(tensor.nbytes for tensor in constants)
    sram_bytes = summary.sram + flash_bytes * (machine.memory_mode.constants == "sram")
    if isinstance(sram, int) and sram_bytes > sram:
        return measure_vela(network, machine, "min")
    costs = (cost for stream in streams for cost in estimate_stream(stream, machine))
    return VelaFigures(
        version=get_vela_version() or "",
        sram=sram_bytes,
        flash=flash_bytes,
        cycles=round(sum(cost.cycles for cost in costs)),
        reported_cycles=summary.cycles,
        cpu_op_count=len(list(compiled.iterate_ops())) - len(npu_ops),
        sram_option=sram,
    )


class VelaSummary(NamedTuple):
    sram: int
    cycles: int


def compile_with_vela(
    network: Network, machine: Machine, sram: int | Literal["min"] | None = None
) -> tuple[bytes, VelaSummary]:
    """Return the file that Vela writes for `network`, and the figures that it reports.

    Raises:
        UnsupportedError: Vela is not installed, does not take `network`, fails or times out.
    """
    if (version := get_vela_version()) is None:
        raise UnsupportedError("Vela is not installed. Install edge-workbench[vela] to compare.")
    if network.format != "tflite":
        raise UnsupportedError(f"Vela is run on TFLite models only, not on {network.format}.")
    if list_ethos_u_ops(network):
        raise UnsupportedError("The model is already compiled for an Ethos-U.")
    model, config = write_network(network), _format_config(machine)
    config_name = _get_config_name(machine)
    options = ["--accelerator-config", machine.accelerator.name]
    options += ["--system-config", config_name, "--memory-mode", config_name]
    options += _list_sram_options(sram)
    cache, key = Cache(), f"vela {version} {hashlib.sha256(model).hexdigest()} {options} {config}"
    if (entry := cache.get(key)) is None:
        entry = _run_vela(model, config, options)
        cache.put(key, entry)
    header, _, data = entry.partition(b"\n")
    return data, VelaSummary(*map(int, header.split()))


def _list_sram_options(sram: int | Literal["min"] | None) -> list[str]:
    options = ["--optimise", "Size" if sram == "min" else "Performance"]
    return options + ["--arena-cache-size", str(sram)] * isinstance(sram, int)


def _run_vela(model: bytes, config: str, options: list[str]) -> bytes:
    """Return a line with the fields of `VelaSummary`, followed by the compiled file."""
    with (
        translate_exceptions(UnsupportedError, lambda error: f"Vela gave no result: {error}"),
        tempfile.TemporaryDirectory() as directory_name,
    ):
        directory = Path(directory_name)
        (directory / "model.tflite").write_bytes(model)
        (directory / "system.ini").write_text(config)
        command = [sys.executable, "-m", "ethosu.vela", "model.tflite", "--output-dir", "."]
        command += ["--config", str(directory / "system.ini"), *options]
        try:
            process = subprocess.run(
                command,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise UnsupportedError(f"Vela did not finish in {TIMEOUT_SECONDS:g} s.") from None
        if process.returncode:
            last_line = (process.stderr.strip() or process.stdout.strip()).rpartition("\n")[2]
            raise UnsupportedError(
                f"Vela failed with exit status {process.returncode}: {last_line:.200}"
            )
        [summary_path] = directory.glob("model_summary_*.csv")
        [row] = csv.DictReader(summary_path.read_text().splitlines())
        sram_bytes, cycles = 1024 * float(row["sram_memory_used"]), float(row["cycles_total"])
        header = f"{round(sram_bytes)} {round(cycles)}\n"
        return header.encode() + (directory / "model_vela.tflite").read_bytes()


def _get_config_name(machine: Machine) -> str:
    return _U65_CONFIG_NAME if machine.accelerator.is_u65 else _U55_CONFIG_NAME


def _format_config(machine: Machine) -> str:
    """Return Vela's configuration file. What `SystemConfig` lacks is as in Vela's default."""
    accelerator, mode, system = machine
    is_u65 = accelerator.is_u65
    external = "Dram" if is_u65 else "OffChipFlash"
    ports = {"sram": "Axi0", "flash": "Axi1"}
    sram_transactions = 16 if is_u65 else 8
    return f"""\
[System_Config.{_get_config_name(machine)}]
core_clock={system.clock}
axi0_port=Sram
axi1_port={external}
Sram_clock_scale={system.sram_bytes_per_cycle / accelerator.bus_bytes}
Sram_burst_length=64
Sram_read_latency={round(system.sram_latency)}
Sram_write_latency={round(system.sram_latency)}
Sram_max_reads={sram_transactions}
Sram_max_writes={sram_transactions}
{external}_clock_scale={system.flash_bytes_per_cycle / accelerator.bus_bytes}
{external}_burst_length={128 if is_u65 else 64}
{external}_read_latency={round(system.flash_latency)}
{external}_write_latency={round(system.flash_latency / 2) if is_u65 else 0}
{external}_max_reads={24 if is_u65 else 2}
{external}_max_writes={12 if is_u65 else 0}

[Memory_Mode.{_get_config_name(machine)}]
const_mem_area={ports[mode.constants]}
arena_mem_area={ports[mode.scratch]}
cache_mem_area={ports[mode.fast_scratch]}
"""
