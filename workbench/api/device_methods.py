"""The methods of `Model` that concern a board and its firmware."""

from pathlib import Path
from typing import TYPE_CHECKING

from workbench.api.base import ModelBase
from workbench.api.options import check_keywords
from workbench.runtime.options import CustomOpClasses
from workbench.targets.target import Target, resolve_target
from workbench.utils.filesystem import PathLike
from workbench.utils.notebook_progress import show_notebook_progress

if TYPE_CHECKING:
    from workbench.analysis.device_logs.profile import DeviceProfile
    from workbench.analysis.fit import Fit


class DeviceMethods(ModelBase):
    @check_keywords
    @show_notebook_progress("Checking")
    def check_fit(
        self, target: Target | str, *, custom_ops: CustomOpClasses | None = None
    ) -> "Fit":
        """Judge whether the model works on a board, and estimate how fast it is there.

        For a board with an NPU, the model is compiled for it, unless it already is. An ONNX or a
        TOSA model is judged as the .tflite file that `save` would write.

        Args:
            target: A `Target`, or the name of a CPU, such as "cortex-m4".
            custom_ops: As for `plan`.

        Returns:
            The verdict, RAM, flash, instructions, latency and problems, and what would help.

        Raises:
            InputError: `target` is invalid.
            InvalidModelError: An op breaks a rule.
        """
        from workbench.api.fit import check_converted_fit

        return check_converted_fit(self, target, custom_ops)

    @check_keywords
    def export_c(
        self,
        path: PathLike,
        name: str | None = None,
        *,
        target: Target | str | None = None,
        trace: bool = False,
        overwrite: bool = False,
    ) -> list[Path]:
        """Write the model as a C array, with its arena size and op registrations.

        Args:
            path: The source file, the header, their common stem, or an existing directory.
            name: The prefix of the C symbols. The default is the file's stem.
            target: The device, or its CPU's name. By default the arena suits every built-in one.
                For a board with an NPU, the model is compiled as `check_fit` compiles it.
            trace: If true, also write a tracer whose output `diff` and `load_profile` read.
            overwrite: If true, replace files even if they are inputs or not earlier exports.

        Returns:
            The paths of the source file, the header and, with `trace`, the tracer's header.

        Raises:
            BudgetError: The model exceeds the RAM or the flash of `target`.
            InputError: An option is invalid, or a file may not be replaced.
            UnsupportedError: The model would not run correctly on `target`.
        """
        from workbench.api.fit import require_sizes
        from workbench.transforms.c_export import export_c

        board, model = resolve_target(target), self.get_tflite_model()
        model.validate()
        network = require_sizes(model.check_fit(board)).plan.network if board else model.network
        return export_c(network, path, name, self.source_paths, overwrite, target, trace)

    @check_keywords
    def load_profile(
        self,
        path: PathLike,
        *,
        clock_hz: float | str | None = None,
        ticks_per_second: float | None = None,
    ) -> "DeviceProfile":
        """Read the time of each op from a device's log.

        Args:
            path: The output of the tracer of `export_c`, or of tflite-micro's `MicroProfiler`.
            clock_hz: The CPU's clock, such as 80e6 or "80MHz", if the ticks are cycles.
            ticks_per_second: The rate of any other timer. The default is the rate in the log.

        Returns:
            The median over the log's runs, in seconds or, if the rate is unknown, in ticks.

        Raises:
            InputError: The log is cut off, damaged or of another model, or a rate is invalid.
        """
        from workbench.analysis.device_logs.profile import load_profile

        return load_profile(self.network, self.analysis.macs, path, clock_hz, ticks_per_second)
