"""The cortex-m backend's options and its compile stages: lowering, scheduling and linking."""

from dataclasses import dataclass
from typing import Any, Literal

from workbench.backends.base import Backend, Executable, Placement
from workbench.core.graph import CoreGraph
from workbench.errors import InputError
from workbench.targets.target import CPUS, resolve_name
from workbench.utils.byte_size import resolve_byte_size
from workbench.utils.messages import format_option_name
from workbench.utils.validation import require_count

NAME = "cortex-m"
CPU_NAMES = tuple(name for name, cpu in CPUS.items() if cpu.has_simd)


@dataclass(frozen=True)
class CortexMOptions:
    """The compile options of the cortex-m backend.

    Attributes:
        cpu: One of `CPU_NAMES`.
        ram: The most bytes that the arena may take, as a number or as text such as "64KB", or
            "min". The default is the arena that tflite-micro needs for the model on `cpu`.

    Raises:
        InputError: An option has an invalid value.
    """

    cpu: str = "cortex-m4"
    ram: int | str | None = None

    def __post_init__(self) -> None:
        vars(self).update(cpu=resolve_name("cpu", self.cpu, CPU_NAMES), ram=_resolve_ram(self.ram))


def _resolve_ram(ram: Any) -> int | Literal["min"] | None:
    if ram is None:
        return None
    if isinstance(ram, str) and ram == "min":
        return "min"
    try:
        require_count("ram", byte_count := resolve_byte_size(ram))
    except InputError:
        raise InputError(
            f'{format_option_name("ram")} must be a number of bytes, such as 65536 or "64KB", '
            f'or "min", got {ram!r:.60}.'
        ) from None
    return int(byte_count or 0)


class CortexMBackend(Backend):
    options_type = CortexMOptions
    supports_single_rounding = True
    is_emulator = True
    manages_memory = True

    def compile(self, graph: CoreGraph, **options: Any) -> Executable:
        # Imported here so that listing every backend's options does not load the compiler.
        from workbench.backends.cortex_m.compiler import compile_graph
        from workbench.backends.cortex_m.runner import CortexMRunner

        valid_options = CortexMOptions(**options)
        compiled = compile_graph(graph, CPUS[valid_options.cpu], valid_options.ram)
        return Executable(
            [Placement(NAME)] * len(graph.groups),
            lambda _: CortexMRunner(compiled),
            activation_bytes=compiled.arena_bytes,
            offsets=compiled.plan.offsets,
            library=compiled,
        )


BACKEND = CortexMBackend()
