"""Emulators that execute generated code, and a model of its cycles."""

from workbench.backends.cortex_m.emulation.emulator import Emulator
from workbench.targets.target import Cpu


def create_emulator(cpu: Cpu, memory_bytes: int, code_bytes: int) -> Emulator:
    """Return an emulator of `cpu`, whose memory starts with `code_bytes` of code."""
    if cpu.kernels == "mve":
        from workbench.backends.cortex_m.emulation.qemu import QemuEmulator

        return QemuEmulator(memory_bytes)
    from workbench.backends.cortex_m.emulation.unicorn import UnicornEmulator

    return UnicornEmulator(memory_bytes, code_bytes)
