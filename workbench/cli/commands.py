"""The commands of the command line."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.cli import actions
from workbench.cli import options as o
from workbench.cli.options import Option
from workbench.cli.parser import define_command
from workbench.utils.byte_size import parse_bytes

if TYPE_CHECKING:
    from workbench.api.model import Model
    from workbench.utils.display import Displayable


@dataclass
class CommandResult:
    """Results to print, by name; further fields for --json; and whether the gate passed."""

    results: dict[str, "Displayable"]
    fields: dict[str, Any] = field(default_factory=dict)
    passed: bool = True


def to_json_records(table: Any) -> Any:
    """Return the rows of a DataFrame as JSON data."""
    return json.loads(table.to_json(orient="records", double_precision=15))


@define_command()
def show_info(model: "Model") -> CommandResult:
    """Show a model's inputs, outputs, ops, MACs, and weight and arena bytes."""
    model.validate()
    summary = model.model_summary
    fields = {
        name: getattr(summary, name) for name in ("macs", "weight_bytes", "op_counts", "problems")
    }
    return CommandResult(
        {"info": summary}, {**fields, "sha256": model.sha256, **_get_plan_sizes(summary.plan)}
    )


@define_command(
    *actions.run_model.options, o.TOP_K, o.OUTPUT_NAME, o.THRESHOLD, o.PROFILE, *o.BENCHMARK_OPTIONS
)
def run_model(
    model: "Model",
    *,
    outputs: str | None = None,
    capture: bool = False,
    overwrite: bool = False,
    k: int | None = None,
    output: int | str | None = None,
    threshold: float | None = None,
    profile: bool = False,
    repeat: int | None = None,
    number: int | None = None,
    **keywords: Any,
) -> CommandResult:
    """Run a model. With --repeat or --number, time it too."""
    program, input_keywords = actions.compile_program(model, **keywords)
    result = program.run(**input_keywords, capture=capture)
    if outputs:
        result.save(outputs, overwrite=overwrite)
    command_result = CommandResult({"outputs": result})
    if top_k_keywords := _drop_unset(k=k, output=output):
        command_result.results["top"] = result.top_k(**top_k_keywords)
    if result.run.decoder.has_prediction or threshold is not None:
        prediction = result.get_prediction(**_drop_unset(threshold=threshold))
        command_result.results[type(prediction).__name__.lower()] = prediction
    if profile:
        command_result.results["profile"] = program.profile(**input_keywords)
    if counts := _drop_unset(repeat=repeat, number=number):
        benchmark = command_result.results["benchmark"] = program.benchmark(
            **input_keywords, **counts
        )
        command_result.fields["times"] = benchmark.times
    for other_result in list(command_result.results.values())[1:]:
        vars(other_result)["notes"] = []  # the outputs already describe the input
    return command_result


def _drop_unset(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


@define_command(
    *o.INPUT_OPTIONS, o.BENCHMARK_BACKEND, o.SIGNATURE, *o.COMPILE_OPTIONS, *o.BENCHMARK_OPTIONS
)
def benchmark_model(model: "Model", inputs: Sequence[Any] = (), **keywords: Any) -> CommandResult:
    """Time whole runs: --repeat measurements (default 10) of --number runs (default 100)."""
    benchmark = model.benchmark(actions.resolve_inputs(inputs), **keywords)
    return CommandResult({"benchmark": benchmark}, {"times": benchmark.times})


@define_command(*actions.diff_model.options)
def diff_model(model: "Model", **keywords: Any) -> CommandResult:
    """Compare each op with onnxruntime, another model or a dump. Exits with 1 unless it agrees."""
    diff = actions.diff_model.action(model, **keywords)
    mismatch = diff.first_fault
    fields = {"first_fault": mismatch and mismatch.op.index, "unchecked": diff.count("unchecked")}
    return CommandResult({"diff": diff}, {**fields, "problems": diff.problems}, diff.agrees)


@define_command(*actions.plan_arena.options)
def plan_arena(model: "Model", **keywords: Any) -> CommandResult:
    """Plan a device's arena. Exits with 1 unless the model is known to fit --budget."""
    plan = actions.plan_arena.action(model, **keywords)
    if hasattr(plan, "stack_bytes"):
        return CommandResult({"plan": plan}, _get_library_sizes(plan))
    if hasattr(plan, "sram"):
        return CommandResult({"plan": plan}, {"sram": plan.sram, "estimated_cycles": plan.cycles})
    is_sound = plan.target is None or all(problem.is_caveat for problem in plan.problems)
    passed = bool(plan.fits) if plan.budget else is_sound
    return CommandResult({"plan": plan}, _get_plan_sizes(plan), passed)


def _get_plan_sizes(plan: Any) -> dict[str, Any]:
    return {name: getattr(plan, name) for name in ("size", "lower_bound", "total", "verdict")}


@define_command(*actions.shrink_model.options)
def shrink_model(model: "Model", **keywords: Any) -> CommandResult:
    """Rewrite a model to need less arena. Exits with 1 if it cannot meet --budget or the board."""
    keywords.setdefault("save", f"{Path(model.name).stem}_small.tflite")
    shrunk_model = actions.shrink_model.action(model, **keywords)
    target = keywords.get("target")
    fields = {"saved": keywords["save"], **_get_plan_sizes(shrunk_model.plan(target=target))}
    exceeds_flash = target and target.flash and shrunk_model.check_fit(target).fits_flash is False
    return CommandResult({"shrink": shrunk_model}, fields, not exceeds_flash)


@define_command(*actions.convert_model.options)
def convert_model(model: "Model", **keywords: Any) -> CommandResult:
    """Convert an ONNX or a TOSA model to .tflite, and check the result against it."""
    keywords.setdefault("save", f"{Path(model.name).stem}.tflite")
    converted = actions.convert_model.action(model, **keywords)
    return CommandResult({"convert": converted}, {"saved": keywords["save"]})


@define_command(*actions.quantize_model.options)
def quantize_model(model: "Model", **keywords: Any) -> CommandResult:
    """Turn a float model into an integer one, calibrated on samples, or a uint8 one into int8."""
    keywords.setdefault("save", f"{Path(model.name).stem}_quantized.tflite")
    quantized = actions.quantize_model.action(model, **keywords)
    result = quantized.transform_result
    fields = {"snr_db": result.snr_db, "tradeoff": to_json_records(result.tradeoff)}
    return CommandResult({"info": quantized}, {"saved": keywords["save"], **fields})


@define_command(*actions.extract_subgraph.options)
def extract_subgraph(model: "Model", **keywords: Any) -> CommandResult:
    """Cut a model at tensors or ops, for example to drop a softmax or a detector's head."""
    extension = "onnx" if model.format == "onnx" else "tflite"
    keywords.setdefault("save", f"{Path(model.name).stem}_subgraph.{extension}")
    subgraph = actions.extract_subgraph.action(model, **keywords)
    return CommandResult({"info": subgraph}, {"saved": keywords["save"]})


@define_command(*actions.cast_io.options)
def cast_io(model: "Model", **keywords: Any) -> CommandResult:
    """Change the types of a model's inputs and outputs."""
    keywords.setdefault("save", f"{Path(model.name).stem}_cast.tflite")
    cast_model = actions.cast_io.action(model, **keywords)
    return CommandResult({"info": cast_model}, {"saved": keywords["save"]})


@define_command(*actions.measure_sensitivity.options)
def measure_sensitivity(model: "Model", **keywords: Any) -> CommandResult:
    """Rank a float model's ops by the error that quantizing each one causes."""
    return CommandResult({"sensitivity": actions.measure_sensitivity.action(model, **keywords)})


@define_command(*actions.draw_and_save_graph.options)
def draw_graph(model: "Model", **keywords: Any) -> CommandResult:
    """Write a model's graph as SVG."""
    keywords.setdefault("save", f"{Path(model.name).stem}.svg")
    actions.draw_and_save_graph.action(model, **keywords)
    return CommandResult({}, {"saved": keywords["save"]})


@define_command(*actions.compile_model.options)
def compile_model(model: "Model", **keywords: Any) -> CommandResult:
    """Compile a model, and show where each op runs."""
    program = actions.compile_model.action(model, **keywords)
    return CommandResult({"program": program}, _drop_unset(saved=keywords.get("save")))


@define_command(*actions.save_model.options)
def save_model(model: "Model", **keywords: Any) -> CommandResult:
    """Write a model to a file, in its own format or as .onnx."""
    return CommandResult({}, {"saved": str(actions.save_model.action(model, **keywords))})


@define_command(*actions.evaluate_model.options)
def evaluate_model(model: "Model", **keywords: Any) -> CommandResult:
    """Measure accuracy on a data set, and agreement with another backend or model."""
    evaluation = actions.evaluate_model.action(model, **keywords)
    fields = {
        name: to_json_records(getattr(evaluation, name))
        for name in ("changed", "mistakes", "worst", "per_class", "unreadable")
        if hasattr(evaluation, name)
    }
    # JSON has neither NaN nor infinity.
    metrics = {k: v if math.isfinite(v) else None for k, v in evaluation.metrics.items()}
    return CommandResult({"evaluation": evaluation}, {"metrics": metrics, **fields})


@define_command(*actions.export_model.options)
def export_model(model: "Model", **keywords: Any) -> CommandResult:
    """Write a model as C source for tflite-micro, or as a .tflite compiled for an Ethos-U."""
    exported = actions.export_model.action(model, **keywords)
    if isinstance(exported, list):
        return CommandResult({}, {"saved": ", ".join(map(str, exported))})
    return CommandResult({"info": exported}, {"saved": keywords["file"]})


@define_command(*actions.export_library.options)
def export_library(model: "Model", **keywords: Any) -> CommandResult:
    """Compile a model for a Cortex-M, and write it as a static library with a C header."""
    exported = actions.export_library.action(model, **keywords)
    fields = {"files": [*map(str, exported)], **_get_library_sizes(exported.library)}
    return CommandResult({"library": exported}, fields)


def _get_library_sizes(library: Any) -> dict[str, int]:
    return {name: getattr(library, name) for name in ("arena_bytes", "stack_bytes", "flash_bytes")}


@define_command(*actions.check_fit.options)
def check_fit(model: "Model", **keywords: Any) -> CommandResult:
    """Check a model against a board. Exits with 1 unless it is known to run and to fit."""
    fit = actions.check_fit.action(model, **keywords)
    names = ("fits", "ram_bytes", "flash_bytes", "instruction_count", "latency_seconds")
    fields = {name: getattr(fit, name) for name in (*names, "latency_range_seconds", "advice")}
    fields |= {"problems": [*map(str, fit.problems)], "caveats": [*map(str, fit.caveats)]}
    if library := fit.generated_code and fit.generated_code.library:
        sizes = {"ram_bytes": library.arena_bytes, "flash_bytes": library.flash_bytes}
        fields["generated_code"] = {"fits": fit.generated_code.fits, **sizes}
    return CommandResult({"fit": fit}, fields, fit.passed)


@define_command(*actions.compare_models.options)
def compare_models(model: "Model", **keywords: Any) -> CommandResult:
    """Compare models: RAM, flash, MACs, latency, accuracy and changed layers."""
    comparison = actions.compare_models.action(model, **keywords)
    changes = to_json_records(comparison.changes)
    return CommandResult({"comparison": comparison}, {"changes": changes})


@define_command(*actions.load_profile.options)
def load_profile(model: "Model", **keywords: Any) -> CommandResult:
    """Show the time of each op that a device measured, from its log."""
    return CommandResult({"profile": actions.load_profile.action(model, **keywords)})


@define_command(*actions.profile_model.options)
def profile_model(model: "Model", **keywords: Any) -> CommandResult:
    """Measure the time of each op."""
    profile = actions.profile_model.action(model, **keywords)
    totals = () if profile.is_host_time else ("instruction_count", "cycles")
    return CommandResult({"profile": profile}, {name: getattr(profile, name) for name in totals})


_REPORT_FILE = Option(
    "path", "the file to write (default: MODEL.html, here)", "FILE", flags=("--output", "-o")
)


@define_command(*actions.write_report.options, _REPORT_FILE)
def write_report(model: "Model", **keywords: Any) -> CommandResult:
    """Write every view to one HTML file. Exits with 1 unless it meets --budget and --against."""
    report = actions.write_report.action(model, **keywords)
    return CommandResult({"report": report}, passed=report.passed)


JSON = Option("json", "print JSON")
_SAMPLE = Option("sample", "take MODEL as a sample's name even where the exit code is a gate")

MODEL_COMMANDS = {
    name: shared.add_options([o.MODEL], [*o.LOAD_OPTIONS, _SAMPLE, JSON])
    for name, shared in {
        "info": show_info,
        "graph": draw_graph,
        "compile": compile_model,
        "run": run_model,
        "benchmark": benchmark_model,
        "profile": profile_model,
        "load-profile": load_profile,
        "diff": diff_model,
        "plan": plan_arena,
        "fit": check_fit,
        "compare": compare_models,
        "shrink": shrink_model,
        "export": export_model,
        "export-library": export_library,
        "convert": convert_model,
        "quantize": quantize_model,
        "extract-subgraph": extract_subgraph,
        "cast-io": cast_io,
        "sensitivity": measure_sensitivity,
        "save": save_model,
        "evaluate": evaluate_model,
        "report": write_report,
    }.items()
}


@define_command(
    Option("host", "the address to listen on (default 127.0.0.1: this machine alone)", "ADDRESS"),
    Option("port", "the port to listen on (default 8470; 0 for any free one)", "N", int),
    Option(
        "token",
        "the token that clients must send (default: $WORKBENCH_TOKEN, else a new one)",
        "TOKEN",
    ),
    Option("certificate", "a PEM certificate, to serve over TLS", "FILE"),
    Option("key", "its private key, if that is a separate file", "FILE"),
    Option("max_bytes", "the largest request (default 256MB)", "SIZE", parse_bytes),
    Option("max_seconds", "the longest that one request may take (default 300)", "S", float),
    Option("max_programs", "programs kept compiled at once (default 8)", "N", int),
    JSON,
)
def serve(json: bool = False, **keywords: Any) -> CommandResult:
    """Run, profile and benchmark models here for `compile(..., remote=...)` elsewhere."""
    from workbench.runtime.remote.server import serve

    serve(as_json=json, **keywords)
    return CommandResult({})


@define_command(Option("action", "clear, to empty it", "clear", nargs="?", positional=True), JSON)
def manage_cache(action: str | None = None, json: bool = False) -> CommandResult:
    """Show the size of the compile cache, or clear it."""
    from workbench.errors import InputError
    from workbench.utils.disk_cache import Cache

    if action not in (None, "clear"):
        raise InputError(f"There is no `cache {action}`. Run `workbench cache clear`.")
    cache = Cache()
    if action:
        cache.clear()
    return CommandResult({}, {"folder": str(cache.directory), "bytes": cache.get_size()})


@define_command()
def start_lab() -> None:
    """Open JupyterLab on the tour, with the magics loaded. Other arguments go to JupyterLab."""


ALL_COMMANDS = {"lab": start_lab, **MODEL_COMMANDS, "serve": serve, "cache": manage_cache}
