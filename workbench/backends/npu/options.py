"""The options of the `npu` backend. Program packages store them by name."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from workbench.backends.npu.cascade import Cascade
from workbench.backends.npu.hardware import (
    Accelerator,
    SystemConfig,
    get_accelerator,
    get_memory_mode,
    parse_system_config,
)
from workbench.errors import InputError, prefix_errors
from workbench.utils.byte_size import parse_bytes
from workbench.utils.messages import format_option

type SramBudget = int | Literal["min"] | None


@dataclass(frozen=True, init=False)
class NpuOptions:
    """Validated options of `model.compile("npu", ...)`.

    Args:
        accelerator: "ethos-u55-32", "ethos-u55-64", "ethos-u55-128", "ethos-u55-256",
            "ethos-u65-256" or "ethos-u65-512".
        sram: A budget in bytes or as text such as "64KB", "min" for the smallest schedule, or
            None for the fastest.
        cascades: The only cascades to use, or None to choose them to suit `sram`.
        system: Overrides of the fields of `SystemConfig`.
        check: Whether to verify that no command reads a stale or unwritten byte, or lacks a wait.
        memory_mode: "shared-sram", "sram-only" or, on an Ethos-U65, "dedicated-sram".

    Raises:
        InputError: An argument has an invalid type or value.
    """

    accelerator: Accelerator
    sram: SramBudget
    cascades: tuple[Cascade, ...] | None
    system: SystemConfig
    check: bool
    memory_mode: str

    def __init__(
        self,
        accelerator: str = "ethos-u55-256",
        sram: int | str | None = None,
        cascades: Iterable[Cascade] | Cascade | None = None,
        system: SystemConfig | dict[str, float] | None = None,
        check: bool = False,
        memory_mode: str = "shared-sram",
    ) -> None:
        vars(self).update(
            accelerator=get_accelerator(accelerator),
            system=parse_system_config(system, get_accelerator(accelerator)),
            cascades=_parse_cascades(cascades),
            sram=_parse_sram_budget(sram),
            check=bool(check),
            memory_mode=get_memory_mode(memory_mode, get_accelerator(accelerator)).name,
        )


def _parse_cascades(cascades: object) -> tuple[Cascade, ...] | None:
    if cascades is None:
        return None
    items: tuple[Any, ...] = tuple(cascades) if isinstance(cascades, Iterable) else (cascades,)
    if not all(isinstance(item, Cascade) for item in items):
        raise InputError(
            f"cascades= takes a list of wb.Cascade(ops, axis, stripe), not {cascades!r}."
        )
    return items


def _parse_sram_budget(sram: object) -> SramBudget:
    if sram is None:
        return None
    if isinstance(sram, str):
        if sram == "min":
            return "min"
        with prefix_errors(f'{format_option("sram")} takes bytes or "min"'):
            sram = parse_bytes(sram)
    if isinstance(sram, bool) or not isinstance(sram, Integral) or int(sram) < 0:
        raise InputError(
            f'{format_option("sram")} takes a whole number of bytes or "min", not {sram!r}.'
        )
    return int(sram)
