"""The `workbench` command. It exits with 0, with 1 for a failed gate, or with 2 for an error."""

import json
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from workbench.cli import actions, commands
from workbench.cli.commands import CommandResult
from workbench.errors import BudgetError, InputError, ModelFileError, WorkbenchError
from workbench.version import VERSION

_GATE_OPTIONS = {"budget", "sram", "arena_size", "against", "tolerance", "target"}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments. Return the exit code."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    try:
        if name in ("-h", "--help", "--version"):
            print(VERSION if name == "--version" else _format_overview())
            return 0
        if name == "lab" and not {"-h", "--help"} & set(arguments):
            from workbench.cli.lab import start_jupyterlab

            return start_jupyterlab(arguments)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _print_sanitized(
                f"warning: {message}", sys.stderr
            )
            command_result = _run_command(name, arguments)
        with commands.ALL_COMMANDS[name].use_flag_spelling():  # a summary may name an option
            _print_sanitized(
                json.dumps(_to_json(command_result), indent=1)
                if "--json" in arguments
                else _to_text(command_result)
            )
    except WorkbenchError as error:
        if "--json" in arguments:
            print(json.dumps({"passed": False, "error": str(error)}))
        _print_sanitized(f"error: {error}", sys.stderr)
        return 1 if isinstance(error, BudgetError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    return 0 if command_result.passed else 1


def _format_overview() -> str:
    lines = (
        f"  {name:<17} {item.help.split('. ')[0].rstrip('.')}"
        for name, item in commands.ALL_COMMANDS.items()
    )
    return "\n".join(
        [
            "usage: workbench COMMAND [MODEL] [options]\n",
            *lines,
            "\n`workbench COMMAND --help` lists a command's options.",
            "Exit codes: 0 passed, 1 over the budget or the tolerance, 2 an error.",
        ]
    )


def _run_command(name: str, argv: Sequence[str]) -> CommandResult:
    if name not in commands.ALL_COMMANDS:
        raise InputError(
            f"There is no command {name!r}. Choose from {', '.join(commands.ALL_COMMANDS)}."
        )
    command = commands.ALL_COMMANDS[name]
    keywords = command.parse(f"workbench {name}", argv)
    if name not in commands.MODEL_COMMANDS:
        return cast(CommandResult, command.action(**keywords))
    keywords.pop("json", None)
    # A gate that passed on a sample, because the user's file was missing, would be a false pass.
    is_gate = name == "diff" or (name != "evaluate" and not _GATE_OPTIONS.isdisjoint(keywords))
    samples = keywords.pop("sample", False) or not is_gate
    for source in (keywords["model"], keywords.get("against")):
        if not samples and source in _find_samples_without_file():
            raise ModelFileError(
                f"Cannot read {source}: there is no such file here, and a command that gates "
                "does not fall back to a sample. Check the path, or add --sample."
            )
    with command.use_flag_spelling():
        model_keywords = {
            key: keywords.pop(key, None) for key in ("model", "shapes", "labels", "task")
        }
        model = actions.load_model(**model_keywords, samples=samples)
        command_result: CommandResult = command.action(model, **keywords)
    if model.source and model.source.origin and name != "info":
        _print_sanitized(f"{model.name} is {model.source.origin}.", sys.stderr)
    return command_result


def _find_samples_without_file() -> list[str]:
    from workbench.sources.loader import list_sample_names

    return [name for name in list_sample_names() if not Path(name).exists()]


def _to_json(command_result: CommandResult) -> dict[str, Any]:
    results = {
        name: {
            "summary": result.summary(),
            "table": commands.to_json_records(result.table),
        }
        for name, result in command_result.results.items()
    }
    return {"passed": command_result.passed, **command_result.fields, **results}


def _to_text(command_result: CommandResult) -> str:
    field_names = (
        command_result.fields.keys() & {"saved"}
        if command_result.results
        else command_result.fields
    )
    fields = "\n".join(f"{name}: {command_result.fields[name]}" for name in field_names)
    return "\n\n".join(filter(None, [*map(repr, command_result.results.values()), fields]))


def _print_sanitized(text: str, stream: Any = None) -> None:
    """Print `text` with control codes and unencodable characters replaced: models supply names."""
    encoding = (stream or sys.stdout).encoding or "utf-8"
    sanitized = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)
    print(sanitized.encode(encoding, "replace").decode(encoding), file=stream, flush=True)
