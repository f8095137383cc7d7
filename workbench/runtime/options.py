"""The options with which a network is compiled."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, Self

from workbench.backends import BACKENDS
from workbench.core.fixed_point import Rounding
from workbench.errors import InputError, UnsupportedError
from workbench.graph import Network, Op
from workbench.lowering.registry import FORMATS
from workbench.runtime.custom import CustomOp
from workbench.utils.messages import format_option, format_option_name
from workbench.utils.validation import require_options

type CustomOpClasses = Mapping[str, Callable[[], CustomOp]]

# The options that `Interpreter` takes for every backend.
INTERPRETER_OPTIONS = ("executor", "rounding", "arena_size", "custom_ops", "profiler")


class Profiler(Protocol):
    """Callbacks around each op of each run. Fused ops all begin, and then all end."""

    def begin(self, op: Op) -> None: ...

    def end(self, op: Op) -> None: ...


@dataclass(frozen=True, kw_only=True)
class CompileOptions:
    """The keywords of `Model.compile`, which documents them. None means not set."""

    signature: str | None = None
    executor: str | None = None
    rounding: Rounding | None = None
    arena_size: int | str | None = None
    custom_ops: CustomOpClasses | None = None
    profiler: Profiler | None = None
    remote: str | None = None
    token: str | None = field(default=None, repr=False)
    certificate: str | None = None
    backend_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.rounding is not None:
            _check_rounding_name(self.rounding)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Split `keywords` into the options that every backend takes, and `backend_options`."""
        common = {name: value for name, value in keywords.items() if name in COMMON_OPTIONS}
        specific = {name: value for name, value in keywords.items() if name not in common}
        return cls(**common, backend_options=specific)

    def to_keywords(self, common_names: Iterable[str] | None = None) -> dict[str, Any]:
        """Return `backend_options` and those of `common_names` that are set.

        By default `common_names` is every option but `token`, which must never be stored or shown.
        """
        if common_names is None:
            common_names = (name for name in COMMON_OPTIONS if name != "token")
        common = {
            name: value for name in common_names if (value := getattr(self, name)) is not None
        }
        return {**common, **self.backend_options}

    def select_for_backend(self, backend: str, all_backends: Iterable[str]) -> Self:
        """Drop the `backend_options` that only other backends in `all_backends` take."""
        foreign_names = self.backend_options.keys() - set(BACKENDS[backend].option_names)
        if not foreign_names:
            return self
        dropped = foreign_names & collect_option_names(all_backends)
        selected = {name: v for name, v in self.backend_options.items() if name not in dropped}
        return replace(self, backend_options=selected)


COMMON_OPTIONS = tuple(f.name for f in fields(CompileOptions) if f.name != "backend_options")


def collect_option_names(backends: Iterable[str]) -> set[str]:
    """Return the option names of `backends`, skipping any plugin that fails to import."""
    names: set[str] = set()
    for backend in backends:
        with suppress(UnsupportedError):  # it is reported when that backend is selected
            names.update(BACKENDS[backend].option_names)
    return names


def _check_rounding_name(rounding: object) -> None:
    if rounding not in ("double", "single"):
        raise InputError(
            f'{format_option_name("rounding")} must be "double" or "single", got {rounding!r:.60}.'
        )


def check_rounding(network: Network, backend: str, rounding: object) -> None:
    """Raise a WorkbenchError unless `backend` can run `network` with `rounding`."""
    _check_rounding_name(rounding)
    if rounding == "single" and not BACKENDS[backend].supports_single_rounding:
        raise UnsupportedError(
            f"The {backend} backend does not take {format_option('rounding', 'single')}. "
            f'Use "cpu", "cortex-m" or "reference", or leave {format_option_name("rounding")} out.'
        )
    if rounding == "single" and not FORMATS[network.format].runs_on_tflm:
        raise UnsupportedError(
            f"{format_option('rounding', 'single')} selects a build of tflite-micro, but "
            f"{network.name} is a .{network.format} model, whose format defines its rounding. "
            f"Leave {format_option_name('rounding')} out."
        )


def select_baseline_rounding(network: Network, backend: str, rounding: Rounding) -> Rounding:
    """Return the `rounding` under test if a baseline can have it too, and otherwise the default."""
    is_supported = BACKENDS[backend].supports_single_rounding
    return rounding if is_supported and FORMATS[network.format].runs_on_tflm else "double"


def check_option_names(backend: str, names: Iterable[str]) -> None:
    """Raise InputError if `Interpreter` does not take one of `names` for `backend`."""
    valid_names = (*INTERPRETER_OPTIONS, *BACKENDS[backend].option_names)
    # A single-threaded backend accepts threads=1. `Interpreter` checks the value.
    require_options(f"The {backend} backend", (n for n in names if n != "threads"), valid_names)
