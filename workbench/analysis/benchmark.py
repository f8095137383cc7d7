"""Whole-run timings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.analysis.tables import make_dataframe
from workbench.backends import BACKENDS
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count, format_seconds

if TYPE_CHECKING:
    import pandas as pd


@dataclass(repr=False)
class Benchmark(Displayable):
    """`times` holds seconds per run, one for each repeat of `number` runs.

    `configuration` says how onnxruntime or LiteRT was set up, and is empty for other backends.
    """

    backend: str
    times: Sequence[float]
    number: int
    notes: Sequence[str] = ()
    configuration: str = ""

    @property
    def repeat(self) -> int:
        return len(self.times)

    @cached_property
    def table(self) -> "pd.DataFrame":
        milliseconds = np.array(self.times) * 1e3
        statistics = (np.mean, np.median, np.min, np.max, np.std)
        row: dict[str, Any] = {
            f"{statistic.__name__} (ms)": statistic(milliseconds) for statistic in statistics
        }
        if self.configuration:
            row["configuration"] = self.configuration
        return make_dataframe([{"backend": self.backend, **row}], ["backend", *row])

    def summary(self) -> str:
        name = format_backend(self.backend)
        target = name if name == self.backend else f"the {name} (not a device)"
        target += f" ({self.configuration})" if self.configuration else ""
        line = (
            f"{format_seconds(float(np.median(self.times)))} per run on {target}: the median of "
            f"{format_count(self.repeat, 'repeat')} of {format_count(self.number, 'run')}."
        )
        if _is_emulator(self.backend):
            line += " For a board's instructions and cycles, use profile."
        return "\n".join([line, *self.notes])


def resolve_counts(backend: str, repeat: int | None, number: int | None) -> tuple[int, int]:
    """Apply the defaults of `repeat` and `number`. One run on an emulator may take seconds."""
    default_repeat, default_number = (3, 1) if _is_emulator(backend) else (10, 100)
    return (
        default_repeat if repeat is None else repeat,
        default_number if number is None else number,
    )


def format_backend(backend: str) -> str:
    """Return `backend`, followed by "simulator" or "emulator" if it is one."""
    return backend + " simulator" * is_simulator(backend) + " emulator" * _is_emulator(backend)


def _is_emulator(backend: str) -> bool:
    return backend in BACKENDS and BACKENDS[backend].is_emulator


def is_simulator(backend: str) -> bool:
    """Return whether `backend` simulates a device. A server's backend may not be installed here."""
    return backend in BACKENDS and BACKENDS[backend].is_simulator
