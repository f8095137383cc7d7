"""`Model.diff`: resolves `against` to a baseline, runs both sides and compares them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from workbench.analysis.device_logs.baselines import (
    DeviceCapture,
    load_arrays,
    load_log,
    load_tensor_files,
)
from workbench.analysis.device_logs.directory import is_tensor_file
from workbench.analysis.diff.baselines import BackendBaseline, Baseline
from workbench.analysis.diff.conversion_baseline import create_model_baseline
from workbench.analysis.diff.result import Diff
from workbench.analysis.diff.runtime_baseline import create_runtime_baseline
from workbench.analysis.result import Result
from workbench.analysis.tasks.comparison import attach_predictions
from workbench.api.base import ModelBase, load_network
from workbench.api.diff_runner import DiffRunner
from workbench.api.options import resolve_backend_names
from workbench.backends import BACKENDS
from workbench.data.default_input import DefaultInput
from workbench.data.input_files import read_input
from workbench.data.inputs import Inputs
from workbench.data.options import InputOptions
from workbench.errors import InputError, ModelFileError
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import Network
from workbench.lowering.registry import FORMATS
from workbench.runtime import external_runtimes
from workbench.runtime.options import CompileOptions
from workbench.runtime.protocols import InterpreterProtocol
from workbench.utils.filesystem import expand_user_path
from workbench.utils.gc_utils import disable_gc
from workbench.utils.messages import format_option, format_option_name

# The name of a backend or an external runtime, a device's tensors, or a reference model.
BaselineSource = str | DeviceCapture | Network


def diff(
    model: ModelBase,
    inputs: Any,
    backends: Sequence[str] | str,
    against: Any,
    tolerance: float | None,
    compile_options: CompileOptions | None = None,
    interpreters: Mapping[str, InterpreterProtocol] | None = None,
    *,
    input_options: InputOptions | None = None,
) -> Diff:
    """Run `model` on each of `backends`, and compare it with `against`.

    `interpreters`, by backend name, are reused instead of compiling. They are left reset.
    """
    if tolerance is not None and not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise InputError(
            f"{format_option_name('tolerance')} must be a number of at least 0, not {tolerance!r}."
        )
    names, compile_options = resolve_backend_names(backends), compile_options or CompileOptions()
    against = load_baseline(model, against)
    # A collection would traverse a large graph's objects just before they are freed. A device's
    # log may have many inferences, so the collector runs between those.
    with (
        nullcontext() if isinstance(against, DeviceCapture) else disable_gc(),
        DiffRunner(model, names, compile_options, interpreters or {}, tolerance) as runner,
    ):
        prepared = prepare_diff_inputs(model, inputs, input_options or InputOptions(), against)
        if isinstance(against, DeviceCapture):
            result = runner.compare_with_device(against, prepared)
        else:
            baseline = _create_baseline(model, against, prepared, compile_options)
            result = runner.compare(baseline, prepared)
    attach_predictions(result, model.decoder, prepared)
    return result


def load_baseline(model: ModelBase, against: Any) -> BaselineSource:
    """Read the capture or model that `against` names. A backend's or runtime's name is kept."""
    names = [*BACKENDS, *external_runtimes.RUNTIME_MODULES]
    if isinstance(against, DeviceCapture | Network) or (
        isinstance(against, str) and against in names
    ):
        return against
    return _try_load_capture(model.network, against) or _load_reference_network(
        against, [*names, "an .npz", "a log", "a directory"]
    )


def prepare_diff_inputs(
    model: ModelBase, inputs: Any, options: InputOptions, against: BaselineSource
) -> Inputs:
    """Prepare `inputs`. If the caller named none, a dump's inputs take precedence over defaults."""
    if isinstance(inputs, Inputs):
        return inputs
    is_default = isinstance(inputs, DefaultInput | None) and not options.to_keywords()
    graph = model.network.main
    if isinstance(against, DeviceCapture) and (arrays := against.first.get_inputs()):
        if is_default:
            note = f"No input given: using the input in {against.first.name}."
            return replace(model.prepare_for_graph(graph, arrays, options), notes=[note])
        if against.uses_own_inputs:  # so the notes would describe an input that is not run
            return replace(model.prepare_for_graph(graph, inputs, options), notes=[])
    return model.prepare_for_graph(graph, inputs, options)


def _try_load_capture(network: Network, against: Any) -> DeviceCapture | None:
    if isinstance(against, Result):
        against = against.tensors if against.captured else against.outputs
    if isinstance(against, Mapping):
        return load_arrays(network, "the dump", against)
    if not isinstance(against, str | os.PathLike):
        return None
    path = expand_user_path(against, ModelFileError)
    if path.suffix.lower() == ".npz":
        arrays = read_input(against)
        if not isinstance(arrays, Mapping):
            raise InputError(f"{against} is not an .npz of named tensors.")
        return load_arrays(network, path.name, arrays)
    if path.is_dir():
        return load_tensor_files(network, path)
    if not _is_dump_file(path):
        return None
    return (load_tensor_files if is_tensor_file(path, network) else load_log)(network, path)


def _is_dump_file(path: Path) -> bool:
    """Whether `path` is a .log, or a file with neither a model's extension nor its header."""
    suffix = path.suffix.lower().lstrip(".")
    if suffix not in ("log", *FORMATS) and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            header = file.read(4096)
            return not any(FORMATS[name].matches(header) for name in FORMATS)
    return suffix == "log"


def _create_baseline(
    model: ModelBase, against: str | Network, inputs: Inputs, options: CompileOptions
) -> Baseline:
    network, custom_ops, rounding = model.network, options.custom_ops, options.rounding or "double"
    if list_ethos_u_ops(network):
        from workbench.analysis.diff.precompiled_baseline import create_precompiled_baseline

        return create_precompiled_baseline(network, against, custom_ops)
    if isinstance(against, Network):
        return create_model_baseline(network, against, custom_ops)
    if against in BACKENDS:
        return BackendBaseline(network, against, custom_ops, rounding)
    return create_runtime_baseline(network, against, inputs.arrays, rounding)


def resolve_evaluation_baseline(against: Any) -> str | Network:
    """Return the backend name or the reference network for one `against` of `Model.evaluate`."""
    is_backend = isinstance(against, str) and against in BACKENDS
    return against if is_backend else _load_reference_network(against, list(BACKENDS))


def _load_reference_network(against: Any, other_choices: Sequence[str]) -> Network:
    if isinstance(against, ModelBase):
        return against.network
    is_bare_name = isinstance(against, str) and against.replace("-", "_").isidentifier()
    if Path(against).exists() if is_bare_name else isinstance(against, str | os.PathLike | bytes):
        return load_network(against)[0]
    description = repr(against) if is_bare_name else f"of type {type(against).__name__}"
    raise InputError(
        f"{format_option('against')} cannot be {description}. "
        f"Give {', '.join(other_choices)} or a model."
    )
