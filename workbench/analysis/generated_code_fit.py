"""How a model fits a board as the cortex-m backend's code, instead of on tflite-micro."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from workbench.backends.cortex_m.backend import CPU_NAMES, NAME
from workbench.errors import BudgetError, WorkbenchError
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import Network
from workbench.runtime.interpreter import Interpreter
from workbench.targets.latency import CycleRange, estimate_generated_cycles, format_latency
from workbench.targets.target import Target
from workbench.utils.formatting import shorten_text
from workbench.utils.messages import format_option, get_flag_spelling
from workbench.utils.notebook_progress import is_in_notebook, show_notebook_progress

if TYPE_CHECKING:
    from workbench.backends.cortex_m.model_library import ModelLibrary

_MAX_OPS = 1000  # a larger graph takes too long to compile for a check that nobody asked for
_MAX_REASON_LENGTH = 300


@dataclass(frozen=True)
class GeneratedCodeFit:
    """The sizes of the library that `export_library` would write. They are exact.

    Attributes:
        target: The board.
        library: The code, or None if there is none.
        reason: Why there is none.
        ram: The option `ram` that gives this code, or None for the default.
        is_converted: Whether the code is of the .tflite form of an ONNX or a TOSA model.
    """

    target: Target
    library: "ModelLibrary | None"
    reason: str = ""
    ram: int | None = None
    is_converted: bool = False

    @property
    def fits(self) -> bool | None:
        """Whether it is within the sizes that the target states; None without sizes or code."""
        library, target = self.library, self.target
        if library is None or not (target.ram or target.flash):
            return None
        sizes = (library.arena_bytes, target.ram), (library.flash_bytes, target.flash)
        return all(size <= (limit or size) for size, limit in sizes)

    @property
    def instruction_count(self) -> int | None:
        """The compiler's estimate for one inference, or None without code."""
        return round(self.library.plan.estimated_instructions) if self.library else None

    @property
    def cycles(self) -> CycleRange | None:
        """The low, typical and high estimate for one inference, or None without code."""
        if (library := self.library) is None:
            return None
        return estimate_generated_cycles(
            library.plan.estimated_instructions, library.constant_bytes, library.cpu
        )

    def summary(self) -> str:
        """Return the sizes, the latency and the call that exports the code, or `reason`."""
        if not ((library := self.library) and (cycles := self.cycles)):
            return f"The {NAME} backend generates no code for it. {self.reason}"
        subject = {
            True: "It fits as generated code",
            False: "It does not fit as generated code",
            None: "As generated code",
        }[self.fits]
        text = (
            f"{subject}, in place of tflite-micro: {library.arena_bytes:,} bytes of RAM, "
            f"{library.flash_bytes:,} of flash, and an estimated "
            f"{format_latency(cycles.typical, self.target.clock_hz)}."
        )
        return text if self.fits is False else f"{text} To write it, {self._format_export()}."

    def _format_export(self) -> str:
        options = [format_option("cpu", self.target.cpu)]
        options += [format_option("ram", self.ram)] * bool(self.ram)
        subject = " on the converted model" * self.is_converted
        if get_flag_spelling():
            command = "%export_library" if is_in_notebook() else "export-library"
            return f"run {command}{subject} with {' '.join(options)}"
        return f'call compile("{NAME}", {", ".join(options)}){subject}, then export_library'


def select_ram_option(limit: int | None, runtime_arena_bytes: int) -> int | None:
    """Return `limit` if that is below the backend's default, which is the runtime's arena."""
    return limit if limit and limit < runtime_arena_bytes else None


@show_notebook_progress("Generating code")
def check_generated_code(
    network: Network, target: Target, runtime_arena_bytes: int, is_converted: bool
) -> GeneratedCodeFit | None:
    """Compile within the board's RAM if possible. None if the backend does not apply."""
    if target.cpu not in CPU_NAMES or target.npu or list_ethos_u_ops(network):
        return None
    if (op_count := len(network.main.ops)) > _MAX_OPS:
        reason = f"It is tried up to {_MAX_OPS:,} ops, not {op_count:,}: compile the model to see."
        return GeneratedCodeFit(target, None, reason)

    def compile_within(ram: int | None) -> GeneratedCodeFit:
        library = Interpreter(network, NAME, cpu=target.cpu, ram=ram).get_library()
        return GeneratedCodeFit(target, library, ram=ram, is_converted=is_converted)

    try:
        try:
            return compile_within(select_ram_option(target.ram, runtime_arena_bytes))
        except BudgetError as error:
            return compile_within(error.needed)
    except WorkbenchError as error:
        # The error names the model, and lists each cause on a line. One cause is enough here.
        lines = str(error).removeprefix(f"{network.name}: ").split("\n")
        reason = shorten_text(" ".join(" ".join(lines[:2]).split()), _MAX_REASON_LENGTH)
        return GeneratedCodeFit(target, None, reason)
