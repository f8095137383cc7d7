"""The actions that the command line and the magics share. Each returns the API's own object.

An action takes a model and the parsed options as keywords. It names the options that it consumes,
and forwards the rest to the API, which checks them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.backends import BACKENDS
from workbench.cli import options as o
from workbench.cli.parser import define_command
from workbench.data.default_input import DefaultInput
from workbench.data.options import INPUT_OPTION_NAMES
from workbench.errors import InputError, UnsupportedError
from workbench.targets.target import Target
from workbench.utils.output_files import write_output

if TYPE_CHECKING:
    from workbench.api.model import Model
    from workbench.api.program import Program

_DEFAULT_SIMULATOR = "npu"
# A command with a target takes the cortex-m backend's options from that.
_COMPILE_OPTIONS = (*o.COMPILE_OPTIONS, *o.CORTEX_M_OPTIONS)
_RUN_OPTIONS = (*o.INPUT_OPTIONS, o.BACKEND, o.SIGNATURE, *_COMPILE_OPTIONS)


def load_model(
    model: Any,
    shapes: list[Any] | None = None,
    labels: Any = None,
    task: Any = None,
    *,
    samples: bool = True,
) -> "Model":
    """Load the MODEL argument, which in a notebook may already be a `Model`."""
    from workbench.api.loading import load
    from workbench.api.model import Model

    shapes = shapes and o.merge_shapes(shapes)
    if isinstance(model, Model):
        is_unchanged = shapes is None and labels is None and task is None
        return model if is_unchanged else model.reconfigure(shapes, labels, task)
    return load(model, shapes, labels, task=task, samples=samples)


def resolve_inputs(items: Sequence[Any]) -> Any:
    """Convert the INPUT arguments to the API's `inputs`."""
    if items and all(isinstance(i, str) and "=" in i and not Path(i).exists() for i in items):
        return dict(item.split("=", 1) for item in items)
    return items[0] if len(items) == 1 else list(items) or None


def compile_program(
    model: "Model",
    inputs: Sequence[Any] = (),
    **keywords: Any,
) -> tuple["Program", dict[str, Any]]:
    """Return the compiled program, and the keywords that pass it its inputs."""
    input_keywords = {name: keywords.pop(name) for name in INPUT_OPTION_NAMES if name in keywords}
    return model.compile(**keywords), {"inputs": resolve_inputs(inputs), **input_keywords}


def _is_simulator(backend: str | None) -> bool:
    return backend is not None and BACKENDS[backend].is_simulator


@define_command(
    o.OVERLAY,
    o.BLOCKS,
    o.NO_BLOCKS,
    *o.INPUT_OPTIONS,
    o.BACKEND,
    *o.TARGET_OPTIONS,
    o.DEVICE_PROFILE,
    *o.COMPILE_OPTIONS,
)
def draw_graph(
    model: "Model",
    overlay: str | None = None,
    backend: str = "cpu",
    target: Target | None = None,
    profile: Any = None,
    blocks: bool | None = None,
    no_blocks: bool = False,
    **keywords: Any,
) -> Any:
    """Draw the graph, with shapes on its edges."""
    results: dict[str, Any] = {"blocks": False if no_blocks else blocks}
    if target or overlay == "estimate":
        model = model.get_tflite_model()  # the estimates are for its ops
        fit = results["fit"] = check_fit.action(model, target)
        results["plan"] = None if fit.schedule else fit.plan
        results["schedule"] = fit.schedule
    if BACKENDS[backend].is_emulator:
        from workbench.api.fit import get_board_options

        keywords |= get_board_options(model, backend, target)
        if code := keywords.get("ram") and results["fit"].generated_code:
            keywords["ram"] = code.ram  # the smallest code, if none is within the board's RAM
        overlay = overlay or "time"
    if profile is not None:
        is_log = isinstance(profile, str | PathLike)
        results["profile"] = model.load_profile(profile) if is_log else profile
    if overlay is None and not _is_simulator(backend):
        overlay = "estimate" if target else "time" if profile is not None else None
    if overlay == "time":
        if profile is None:
            results["profile"] = profile_model.action(model, backend=backend, **keywords)
    elif overlay == "error":
        results["diff"] = diff_model.action(model, backends=backend, **keywords)
    elif overlay in ("cycles", "placement") or _is_simulator(backend):
        if model.precompiled is not None:  # each ethos-u op opens into its layers and their cycles
            return model.graph(**results)
        simulator = backend if _is_simulator(backend) else _DEFAULT_SIMULATOR
        if not results.get("schedule"):
            results["schedule"] = compile_program(model, backend=simulator, **keywords)[0].schedule
        overlay = overlay or "placement"
    elif not isinstance(resolve_inputs(keywords.get("inputs", ())), DefaultInput | None):
        raise InputError("A graph takes an input only with --overlay time or --overlay error.")
    return model.graph(overlay, **results)


@define_command(*draw_graph.options, replace(o.SAVE, help="write the graph as SVG"), o.FORCE)
def draw_and_save_graph(
    model: "Model", save: str | None = None, overwrite: bool = False, **keywords: Any
) -> Any:
    """Draw the graph, with shapes on its edges."""
    from workbench.views.export import SVG_OUTPUT, to_svg

    graph = draw_graph.action(model, **keywords)
    if save:
        svg = to_svg(graph)["graph.svg"]
        write_output(save, svg.encode(), SVG_OUTPUT, model.source_paths, overwrite)
    return graph


@define_command(
    o.BUDGET,
    *o.TARGET_OPTIONS,
    replace(
        o.BACKEND,
        help="npu for the NPU's SRAM instead, or cortex-m for the arena of generated code",
        suggestions=(_DEFAULT_SIMULATOR, "cortex-m"),
    ),
    *o.NPU_OPTIONS,
)
def plan_arena(
    model: "Model",
    budget: int | None = None,
    target: Target | None = None,
    backend: str | None = None,
    **npu_options: Any,
) -> Any:
    """Plan the arena that a device needs, and check it against a budget."""
    if backend is not None and BACKENDS[backend].is_emulator:
        from workbench.api.fit import compile_library

        return compile_library(model, target, budget, **npu_options)
    if not (_is_simulator(backend) or npu_options):
        return model.plan(budget, target=target)
    if target:
        raise InputError(
            "--target plans tflite-micro's arena, and --backend npu the NPU's SRAM alone. "
            "For both together, use fit with --npu."
        )
    if backend is not None and not _is_simulator(backend):
        raise InputError(f"--{next(iter(npu_options))} needs --backend npu, not {backend}.")
    if budget is not None and npu_options.setdefault("sram", budget) != budget:
        raise InputError("For the NPU, --budget and --sram mean the same. Give one of them.")
    program = model.compile(backend or _DEFAULT_SIMULATOR, **npu_options)
    if program.schedule is not None:
        return program.schedule
    if model.precompiled is not None:
        return model.precompiled
    if program.executor != "vm":
        raise UnsupportedError(f"The {backend} backend has no schedule. Plan without --backend.")
    raise UnsupportedError(
        f"{model.name} has shapes or control flow that depend on values, so the NPU runs it "
        "one op at a time, with no schedule for the whole. Plan it without the NPU."
    )


@define_command(o.POSITIONAL_TARGET, *o.TARGET_OPTIONS)
def check_fit(model: "Model", target: Target | None = None) -> Any:
    """Check the model against a board: RAM, flash, problems and estimated latency."""
    if target is None:
        raise InputError(
            "Name a board, as in: --target cortex-m4 --ram 256KB --flash 1MB --clock 80MHz."
        )
    return model.check_fit(target)


@define_command(
    o.OTHER_MODELS,
    *o.TARGET_OPTIONS,
    o.COMPARISON_DATA,
    o.ANNOTATIONS,
    *o.PREPROCESSING_OPTIONS,
    o.FILL,
)
def compare_models(model: "Model", models: Sequence[Any] = (), **keywords: Any) -> Any:
    """Set models side by side: RAM, flash, MACs, latency, accuracy and changed layers."""
    from workbench.api.compare_models import compare_models

    return compare_models(
        [model, *models], task=model.user_task, labels=model.user_labels, **keywords
    )


@define_command(o.LOG, o.CLOCK, o.TICK_RATE)
def load_profile(model: "Model", log: str, **keywords: Any) -> Any:
    """Show the time of each op that a device measured, from its log."""
    return model.load_profile(log, **keywords)


@define_command(o.EXPORT_FILE, *o.TARGET_OPTIONS, o.C_NAME, o.TRACE, *o.NPU_OPTIONS, o.FORCE)
def export_model(
    model: "Model",
    file: str,
    target: Target | None = None,
    overwrite: bool = False,
    **keywords: Any,
) -> "list[Path] | Model":
    """Write the model as C source for tflite-micro, or as a .tflite compiled for an Ethos-U."""
    c_keywords = {name: keywords.pop(name) for name in ("name", "trace") if name in keywords}
    if Path(file).suffix.lower() != ".tflite":
        if keywords:
            raise InputError(
                "--accelerator, --memory-mode and --sram are for a .tflite FILE. For C source, "
                "describe the board with --target, --npu and --ram."
            )
        return model.export_c(file, target=target, overwrite=overwrite, **c_keywords)
    if c_keywords:
        raise InputError("--name and --trace are for C source, not for a .tflite FILE.")
    if target:
        if keywords or not target.npu:
            raise InputError(
                "For a .tflite FILE, give either --target with --npu and --ram, "
                "or --accelerator, --memory-mode and --sram."
            )
        from workbench.api.fit import require_sizes

        schedule = require_sizes(model.check_fit(target)).schedule
        keywords = {"accelerator": target.npu, "sram": schedule.budget if schedule else None}
    path = model.compile(_DEFAULT_SIMULATOR, **keywords).export_tflite(file, overwrite)
    return load_model(path)  # its summary names the accelerator that the file needs


@define_command(
    o.LIBRARY_DIRECTORY,
    *o.CORTEX_M_OPTIONS,
    replace(o.C_NAME, help="the prefix of the C symbols (default: the model's name)"),
    o.ROUNDING,
    o.SIGNATURE,
    replace(o.INPUT_OPTIONS[1], help="the example that the self-test stores (default: random)"),
    o.FORCE,
)
def export_library(
    model: "Model",
    directory: str,
    name: str | None = None,
    inputs: Sequence[Any] = (),
    overwrite: bool = False,
    **keywords: Any,
) -> Any:
    """Compile the model for a Cortex-M, and write it as a static library with a C header."""
    program = model.compile("cortex-m", **keywords)
    example = resolve_inputs(inputs)
    return program.export_library(directory, name, inputs=example, overwrite=overwrite)


@define_command(
    o.BACKEND, o.SIGNATURE, *_COMPILE_OPTIONS, replace(o.SAVE, help="write a package"), o.FORCE
)
def compile_model(
    model: "Model", save: str | None = None, overwrite: bool = False, **keywords: Any
) -> "Program":
    """Compile the model, and show where each op runs."""
    program = model.compile(**keywords)
    if save:
        program.save(save, overwrite=overwrite)
    return program


@define_command(*_RUN_OPTIONS, o.OUTPUTS, o.CAPTURE, o.FORCE)
def run_model(
    model: "Model",
    outputs: str | None = None,
    capture: bool = False,
    overwrite: bool = False,
    **keywords: Any,
) -> Any:
    """Run the model once."""
    program, input_keywords = compile_program(model, **keywords)
    result = program.run(**input_keywords, capture=capture)
    if outputs:
        result.save(outputs, overwrite=overwrite)
    return result


@define_command(*_RUN_OPTIONS, o.TOP_K, o.OUTPUT_NAME)
def rank_classes(model: "Model", k: int = 5, output: int | str = 0, **keywords: Any) -> Any:
    """Run the model, and show the classes with the highest scores."""
    return run_model.action(model, **keywords).top_k(k, output)


@define_command(*_RUN_OPTIONS)
def profile_model(model: "Model", **keywords: Any) -> Any:
    """Measure the time of each op."""
    program, input_keywords = compile_program(model, **keywords)
    return program.profile(**input_keywords)


@define_command(*o.INPUT_OPTIONS, o.BACKEND_LIST, o.AGAINST, o.TOLERANCE, *_COMPILE_OPTIONS)
def diff_model(model: "Model", inputs: Sequence[Any] = (), **keywords: Any) -> Any:
    """Compare each op's result with onnxruntime's, another model's, or a dump's."""
    return model.diff(resolve_inputs(inputs), **keywords)


@define_command(o.BUDGET, *o.TARGET_OPTIONS, o.KERNELS, o.NO_PRUNE, o.SAVE, o.FORCE)
def shrink_model(model: "Model", no_prune: bool = False, **keywords: Any) -> Any:
    """Rewrite the model to need less arena, with identical outputs."""
    return _transform_and_save(model, partial(model.shrink, prune=not no_prune), **keywords)


@define_command(o.IO_LAYOUT, o.SAVE, o.FORCE)
def convert_model(model: "Model", **keywords: Any) -> Any:
    """Convert an ONNX or a TOSA model to .tflite."""
    return _transform_and_save(model, model.convert_to_tflite, **keywords)


@define_command(o.SAMPLES, *o.QUANTIZE_OPTIONS, *o.PREPROCESSING_OPTIONS, o.SAVE, o.FORCE)
def quantize_model(model: "Model", data: Any = None, **keywords: Any) -> Any:
    """Turn a float model into an integer one, calibrated on samples, or a uint8 one into int8."""
    for name in ("equalize", "correct_bias"):
        keywords[name] = not keywords.pop(f"no_{name}", False)
    for name in keywords.keys() & {option.name for option in o.OP_TYPE_OPTIONS}:
        if all(isinstance(entry, dict) for entry in keywords[name]):
            keywords[name] = {op: value for entry in keywords[name] for op, value in entry.items()}
    return _transform_and_save(model, partial(model.quantize, data), **keywords)


@define_command(*o.CUT_OPTIONS, o.SAVE, o.FORCE)
def extract_subgraph(model: "Model", **keywords: Any) -> Any:
    """Cut the model at tensors or ops, for example to drop a softmax or a detector's head."""
    return _transform_and_save(model, model.extract_subgraph, **keywords)


@define_command(*o.IO_TYPE_OPTIONS, o.SAVE, o.FORCE)
def cast_io(model: "Model", **keywords: Any) -> Any:
    """Change the types of the model's inputs and outputs."""
    for side in keywords.keys() & {"inputs", "outputs"}:
        keywords[side] = o.merge_types(side, keywords[side])
    return _transform_and_save(model, model.cast_io, **keywords)


@define_command(o.DATA, *o.SENSITIVITY_OPTIONS, *o.PREPROCESSING_OPTIONS)
def measure_sensitivity(model: "Model", data: Any, **keywords: Any) -> Any:
    """Rank a float model's ops by the error that quantizing each one causes."""
    return model.sensitivity(data, **keywords)


@define_command(o.MODEL_FILE, o.FORCE)
def save_model(model: "Model", file: str, **keywords: Any) -> Path:
    """Write the model to a file, in its own format or as .onnx."""
    return model.save(file, **keywords)


def _transform_and_save(
    model: "Model",
    transform: Callable[..., "Model"],
    save: str | None = None,
    overwrite: bool = False,
    **keywords: Any,
) -> "Model":
    if save:
        model.check_save_path(save, overwrite=overwrite)  # before the transform, which may be slow
    transformed = transform(**keywords)
    if save:
        transformed.save(save, overwrite=overwrite)
    return transformed


@define_command(
    o.EVALUATION_DATA,
    *o.EVALUATE_OPTIONS,
    o.BACKEND,
    o.EVALUATE_AGAINST,
    *o.PREPROCESSING_OPTIONS,
    o.FILL,
    replace(o.OUTPUT_NAME, metavar="N", parse=int),
)
def evaluate_model(model: "Model", data: Any, **keywords: Any) -> Any:
    """Measure accuracy on a data set, and agreement with another backend or model."""
    return model.evaluate(data, **keywords)


@define_command(
    *o.INPUT_OPTIONS,
    *(o.BACKEND_LIST, o.BUDGET, o.TOP_K, o.AGAINST, o.TOLERANCE),
    *(*o.TARGET_OPTIONS, o.DEVICE_PROFILE),
    *o.COMPILE_OPTIONS,
    o.FORCE,
)
def write_report(
    model: "Model", path: str | None = None, inputs: Sequence[Any] = (), **keywords: Any
) -> Any:
    """Write every view to one HTML file that needs no network."""
    return model.report(path or f"{Path(model.name).stem}.html", resolve_inputs(inputs), **keywords)
