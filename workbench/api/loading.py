"""The functions that load a model or a program."""

from typing import Any

from workbench.analysis.tasks.decoder import TaskOption
from workbench.api.base import load_network
from workbench.api.model import Model
from workbench.api.options import check_keywords
from workbench.api.program import Program
from workbench.data.labels import get_embedded_labels, read_labels
from workbench.errors import BudgetError, InputError, UnsupportedError, prefix_errors
from workbench.runtime.package import MEMORY_OPTIONS, Package
from workbench.sources.loader import Source
from workbench.utils.filesystem import PathLike, read_bytes
from workbench.utils.messages import warn_user
from workbench.utils.output_files import collect_paths


@check_keywords
def load(
    source: Any,
    shapes: Any = None,
    labels: Any = None,
    *,
    task: TaskOption | None = None,
    samples: bool = True,
) -> Model:
    """Load a .tflite, .onnx or .tosa model. The format is detected from the content.

    Args:
        source: A path, bytes, an `onnx.ModelProto`, a sample's name or "hf://owner/repo/file".
        shapes: Input shapes by name or in order, or sizes of symbolic dimensions by name.
        labels: The class names, as a file or a list. They replace those in the model's file.
        task: What the outputs mean, if the file does not say: a task such as "detection", a head
            such as "yolox", or a function that decodes the outputs.
        samples: If true, a bare file name that is not in the working directory names a sample.

    Returns:
        The model.

    Raises:
        ModelFileError: `source` is missing, damaged or not a model.
        InvalidModelError: The graph breaks a structural rule.
        InputError: `shapes`, `labels` or `task` is invalid.
        LimitError: The model exceeds one of `workbench.limits`.
    """
    network, fetched = load_network(source, shapes, samples)
    return Model(network, None if labels is None else read_labels(labels), fetched)._apply_task(
        task
    )


def load_program(path: PathLike, **backend_options: Any) -> Program:
    """Open a package that `Program.save` wrote, and compile it.

    If the saved `arena_size`, `sram` or `cascades` cannot be met and `backend_options` sets none
    of them, the package is compiled without them, with a warning.

    Args:
        path: The package file.
        **backend_options: Keywords of `Model.compile`. They override the saved ones.

    Returns:
        The program, on the backend that it was saved with.

    Raises:
        ModelFileError: The file is missing, damaged, or of a newer package version.
        InputError: An option is invalid, or the package's backend is not installed.
    """
    if "backend" in backend_options:
        raise InputError(
            "load_program has no option backend. Use load_program(path).model.compile(backend)."
        )
    data = read_bytes(path)
    with prefix_errors(f"Cannot load {path}"):
        package = Package.from_bytes(data)
    (absolute_path,) = collect_paths(path)
    source = Source(
        package.model.data, package.model.name, origin="from a package", path=absolute_path
    )
    network = package.model.to_network()
    is_embedded = package.labels == get_embedded_labels(network)
    model = Model(network, None if is_embedded else package.labels, source)._apply_task(
        package.task
    )
    saved_constraints = {n: package.options[n] for n in MEMORY_OPTIONS if n in package.options}
    try:
        return model.compile(package.backend, **{**package.options, **backend_options})
    except (BudgetError, InputError, UnsupportedError) as error:
        if not saved_constraints or not backend_options.keys().isdisjoint(MEMORY_OPTIONS):
            raise
        # Another release or host may need more memory than the one that saved the package.
        relaxed = {n: value for n, value in package.options.items() if n not in MEMORY_OPTIONS}
        relaxed |= {"sram": "min"} if saved_constraints.get("sram") else {}
        program = model.compile(package.backend, **relaxed | backend_options)
        names = " and ".join(saved_constraints)
        warn_user(f"{path} was compiled without its saved {names}: {error}")
        return program
