"""`ProgramBase`: a compiled model, and the export of the code that it has for a device."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.api.base import ModelBase
from workbench.api.options import check_keywords
from workbench.backends import BACKENDS
from workbench.data.options import InputOptions
from workbench.errors import UnsupportedError
from workbench.graph import Network
from workbench.lowering.registry import FORMATS
from workbench.runtime.factory import create_interpreter
from workbench.runtime.options import CompileOptions
from workbench.utils.filesystem import PathLike
from workbench.utils.output_files import MODEL_OUTPUT, write_output

if TYPE_CHECKING:
    from workbench.backends.cortex_m.model_library import ModelLibrary
    from workbench.transforms.library_export import ExportedLibrary


class ProgramBase:
    """The part of `Program` that does not run the model."""

    def __init__(self, model: ModelBase, backend: str, options: CompileOptions) -> None:
        graph = model.get_entry_graph(options.signature)
        self.model, self.backend, self.options = model, backend, options.to_keywords()
        self.interpreter = create_interpreter(
            model.network, graph, backend, options, model.to_portable
        )

    @property
    def executor(self) -> str:
        return self.interpreter.executor.name

    @property
    def schedule(self) -> Any:
        """The schedule of a simulated accelerator, such as the NPU; None on other backends."""
        is_simulator = BACKENDS[self.backend].is_simulator
        schedule = self.interpreter.executor.schedule if is_simulator else None
        if schedule is None:
            return None
        from workbench.backends.npu.schedule import Schedule  # slow to import

        if not isinstance(schedule, Schedule):
            raise UnsupportedError(
                f"The schedule of backend {self.backend} is a {type(schedule).__name__}. "
                "Set Executable.schedule to a workbench.backends.npu.schedule.Schedule, or to None."
            )
        schedule.notes, schedule.network = self.model.network.provenance_notes, self.model.network
        return schedule

    @property
    def library(self) -> "ModelLibrary | None":
        """The cortex-m backend's code, with its sizes in bytes; None on other backends."""
        return self.interpreter.get_library() if BACKENDS[self.backend].is_emulator else None

    @check_keywords
    def export_library(
        self,
        directory: PathLike,
        name: str | None = None,
        *,
        inputs: Any = None,
        overwrite: bool = False,
    ) -> "ExportedLibrary":
        """Write the code that the cortex-m backend runs as a static library, with its header.

        Args:
            directory: Where to write libNAME.a and NAME.h. It is created if it is missing.
            name: The prefix of the C symbols. The default is the stem of the model's file.
            inputs: The example that the self-test stores, as for `run`, or a result of
                `Model.prepare`. The default is random.
            overwrite: If true, replace files even if they are inputs or not earlier exports.

        Returns:
            The files that were written, with their sizes and how to call them.

        Raises:
            InputError: `name` or `inputs` is invalid, or a file may not be replaced.
            UnsupportedError: The program's backend is not "cortex-m".
        """
        if (library := self.library) is None:
            raise UnsupportedError(
                f"Only the cortex-m backend has a library to export, not {self.backend}. "
                'Use compile("cortex-m").'
            )
        from workbench.transforms.library_export import export_library  # slow to import

        model, graph = self.model, self.interpreter.graph
        is_random, source_paths = inputs is None, model.source_paths
        options = InputOptions(fill="random" if is_random else None)
        example = model.prepare_for_graph(graph, inputs, options).arrays
        return export_library(
            library, graph, model.name, example, is_random, directory, name, source_paths, overwrite
        )

    def to_ethos_u_network(self) -> Network:
        """Return the network that `export_tflite` writes.

        Raises:
            UnsupportedError: As `export_tflite`.
        """
        network, schedule = self.model.network, self.schedule
        if schedule is None or self.interpreter.graph is not network.main:
            raise UnsupportedError(
                "Only an NPU schedule of the main graph can be exported, and this program has none "
                f"(its backend is {self.backend}, and its executor {self.executor}). "
                'Use compile("npu") on a model that has fixed shapes and no control flow, and is '
                "not compiled for an Ethos-U already."
            )
        if len(schedule.fallbacks) and (model := self.model.get_tflite_model()) is not self.model:
            # The file can hold only TFLite's ops for the CPU. Cascades name the source's ops.
            options = {name: value for name, value in self.options.items() if name != "cascades"}
            program = ProgramBase(model, self.backend, CompileOptions.from_keywords(options))
            with closing(program.interpreter):
                return program.to_ethos_u_network()
        from workbench.backends.npu.deployment import create_deployable_network  # slow to import

        return create_deployable_network(schedule.code, network)

    @check_keywords
    def export_tflite(self, path: PathLike, overwrite: bool = False) -> Path:
        """Write the NPU's schedule as a .tflite file that runs wherever a file from Vela does.

        It has `ethos-u` ops, the fallback ops, and an offline plan of `schedule.arena_bytes`. It
        has not been verified on silicon, and says so. An ONNX or a TOSA model with fallback ops is
        converted to .tflite and compiled again, so its schedule may differ from this program's.

        Args:
            path: The file to write.
            overwrite: If true, replace `path` even if it is an input or not an earlier output.

        Returns:
            The path that was written.

        Raises:
            InputError: `path` may not be replaced.
            UnsupportedError: The program has no NPU schedule, every op falls back, or the model
                needs converting and cannot be.
        """
        network = self.to_ethos_u_network()
        if self.schedule and len(fallbacks := self.schedule.fallbacks) and not self.schedule.cycles:
            raise UnsupportedError(
                f"No op of {self.model.name} runs on the NPU, so there is nothing to export. "
                f"Op {fallbacks.op[0]} {fallbacks.type[0]}: {fallbacks.reason[0]}. "
                f"To fix that, {fallbacks.remedy[0]}."
            )
        data = FORMATS["tflite"].write(network)
        return write_output(path, data, MODEL_OUTPUT, self.model.source_paths, overwrite)
