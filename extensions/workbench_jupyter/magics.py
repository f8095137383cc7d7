"""The magics. Each acts on the last model loaded and returns the API's own object."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakKeyDictionary

from IPython.core.error import TryNext
from IPython.core.magic import no_var_expand
from IPython.utils.text import DollarFormatter

from workbench.cli import actions
from workbench.cli import options as o
from workbench.cli.options import Option
from workbench.cli.parser import Command, define_command
from workbench.data.default_input import DefaultInput
from workbench.data.options import INPUT_OPTION_NAMES
from workbench.errors import InputError, WorkbenchError
from workbench.utils.filesystem import expand_user_path
from workbench.utils.messages import show_warnings_as_notes
from workbench.utils.notebook_progress import show_notebook_progress
from workbench.views.markup import tag
from workbench_jupyter.notes import render_cell_note
from workbench_jupyter.statements import MagicTable, deliver_result, get_calling_frame

if TYPE_CHECKING:
    from workbench.api.model import Model

_LAST_INPUT_NOTE = "Using the last input given."


@define_command(
    *o.INPUT_OPTIONS, o.BENCHMARK_BACKEND_LIST, *o.BENCHMARK_OPTIONS, *o.COMPILE_OPTIONS
)
def _show_benchmark(model: "Model", inputs: Sequence[Any] = (), **keywords: Any) -> Any:
    """Time whole runs, with sliders for repeat and number."""
    from workbench_jupyter.widgets.benchmark import BenchmarkPanel

    return BenchmarkPanel(model, actions.resolve_inputs(inputs), **keywords)


@define_command(
    *o.INPUT_OPTIONS,
    *(o.BACKEND, o.TOP_K, o.BUDGET, o.AGAINST, o.TOLERANCE),
    *(*o.TARGET_OPTIONS, o.DEVICE_PROFILE),
    *o.COMPILE_OPTIONS,
)
def _show_explorer(model: "Model", inputs: Sequence[Any] = (), **keywords: Any) -> Any:
    """Graph, arena, profile and diff, linked: select an op in one and all follow."""
    return model.explore(actions.resolve_inputs(inputs), **keywords)


@define_command(o.MODEL, *o.LOAD_OPTIONS)
def _load_model() -> None:
    """Load a model, or take the Model in $name, and show its summary. Other magics act on it."""


@define_command(*o.LOAD_OPTIONS)
def _define_model() -> None:
    """Load the model that the rest of the cell defines in ONNX's text syntax."""


_REPORT_FILE = Option(
    "path", "the .html file to write (default: MODEL.html)", "FILE", nargs="?", positional=True
)


def _is_report_path(argument: Any) -> bool:
    """Return whether the first argument of `%report` is its FILE, not its first INPUT."""
    from workbench.api.report import REPORT_OUTPUT

    if not isinstance(argument, str | os.PathLike):
        return False
    path = expand_user_path(argument)
    is_new_bare_name = not (path.suffix or path.is_file())
    return (
        is_new_bare_name or path.suffix.lower() in (".html", ".htm") or REPORT_OUTPUT.matches(path)
    )


def _copy_inputs(inputs: Any) -> Any:
    """Return a copy that neither a write into an array nor a change of directory affects."""
    if isinstance(inputs, dict):
        return {name: _copy_inputs(value) for name, value in inputs.items()}
    if isinstance(inputs, list | tuple):
        return [_copy_inputs(value) for value in inputs]
    is_path = isinstance(inputs, str | os.PathLike)
    return expand_user_path(inputs).absolute() if is_path else deepcopy(inputs)


MODEL_MAGICS = {
    "graph": actions.draw_and_save_graph,
    "arena": actions.plan_arena,
    "fit": actions.check_fit,
    "compile": actions.compile_model,
    "run_model": actions.run_model,
    "topk": actions.rank_classes,
    "profile": actions.profile_model,
    "diff": actions.diff_model,
    "benchmark": _show_benchmark,
    "explore": _show_explorer,
    "report": actions.write_report.add_options([_REPORT_FILE]),
    "shrink": actions.shrink_model,
    "export": actions.export_model,
    "export_library": actions.export_library,
    "convert": actions.convert_model,
    "quantize": actions.quantize_model,
    "extract_subgraph": actions.extract_subgraph,
    "cast_io": actions.cast_io,
    "sensitivity": actions.measure_sensitivity,
    "save_model": actions.save_model,
    "evaluate": actions.evaluate_model.add_options(after=[o.LABELS, o.TASK, o.METRIC]),
}
_TASK_MAGICS = ("run_model", "topk", "diff", "explore", "report")  # --task, for one call


class WorkbenchMagics:
    """One shell's magics, and the model that they act on."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.model: Model | None = None
        self.last_input: DefaultInput | None = None
        self.device_profile: Any = None
        self._new_models: WeakKeyDictionary[Model, str] = WeakKeyDictionary()  # and their variables

    def load_model(self, _: Command, keywords: dict[str, Any]) -> "Model":
        self.last_input = self.device_profile = None
        self.model = None  # after a failed load, later cells must not show the model before it
        self.model = actions.load_model(**keywords)
        self.model.validate()
        self.model.summary()  # so that a failure is this cell's error, not the display's
        return self.model

    def load_profile(self, command: Command, keywords: dict[str, Any]) -> Any:
        self.device_profile = None  # after a failed load, later cells must not show an older log
        self.device_profile = self.run_command(command, keywords)
        return self.device_profile

    def compare_models(self, command: Command, keywords: dict[str, Any]) -> Any:
        """Compare the models named or, if there is only one, the loaded model with it."""
        first, *others = keywords["models"]
        if not others:
            return self.run_command(command, keywords)
        return command.action(actions.load_model(first), **keywords | {"models": others})

    def run_command(self, command: Command, keywords: dict[str, Any]) -> Any:
        if self.model is None:
            raise InputError("No model is loaded. Run %load_model mobilenet.tflite first.")
        if self.device_profile and o.DEVICE_PROFILE in command.options:
            keywords.setdefault("profile", self.device_profile)
        if "path" in keywords and not _is_report_path(keywords["path"]):
            keywords["inputs"] = [keywords.pop("path"), *keywords.get("inputs", ())]
        model = actions.load_model(self.model, task=keywords.pop("task", None))
        if o.POSITIONAL_INPUTS not in command.options or "signature" in keywords:
            return command.action(model, **keywords)
        inputs = actions.resolve_inputs(keywords.get("inputs", ()))
        if inputs is None and "fill" not in keywords:
            if self.last_input:
                keywords["inputs"] = [self.last_input]
            return command.action(model, **keywords)
        result = command.action(model, **keywords)
        input_options = {name: keywords[name] for name in INPUT_OPTION_NAMES if name in keywords}
        self.last_input = DefaultInput(_copy_inputs(inputs), input_options, _LAST_INPUT_NOTE)
        return result

    def add_magic(
        self, name: str, command: Command, handler: Callable[..., Any], kind: str = "line"
    ) -> None:
        program = f"{'%' if kind == 'line' else '%%'}{name}"

        @no_var_expand
        def magic(line: str, cell: str | None = None, *, is_silenced: bool = False) -> Any:
            frame = get_calling_frame()
            with (
                _hide_traceback(),
                command.use_flag_spelling(),
                show_warnings_as_notes(),
                show_notebook_progress(program),
            ):
                argv, has_semicolon = _split_arguments(line)
                if {"-h", "--help"} & set(argv):
                    return print(magic.__doc__)
                keywords = command.parse(program, argv, partial(self._expand_argument, frame))
                result = handler(
                    command, keywords if cell is None else {**keywords, "model": cell.encode()}
                )
                self._keep_new_model(f"_{name}", result)
                return deliver_result(result, frame, is_silenced or has_semicolon)

        magic.__name__, magic.__doc__ = (
            name,
            command.create_parser(program, color=False).format_help(),
        )
        vars(magic)["silenced"] = no_var_expand(partial(magic, is_silenced=True))
        self.shell.register_magic_function(magic, kind, name)
        self.shell.set_hook("complete_command", _create_completer(command), str_key=program)

    def _keep_new_model(self, variable: str, result: Any) -> None:
        """Bind `variable` to a model that a magic made, so that it outlives its statement."""
        from workbench.api.model import Model

        if isinstance(result, Model) and result is not self.model:
            self.shell.user_ns[variable] = result
            self._new_models[result] = variable

    def render_model_card(self, model: "Model") -> str:
        """Return the HTML of `model` and, if a magic made it, of how to go on with it."""
        card = model._repr_html_()
        if model not in self._new_models or self.model in (None, model):
            return card
        names = [name for name, value in self.shell.user_ns.items() if value is model]
        names.sort(key=lambda name: (name.startswith("_"), name != self._new_models[model]))
        return card + render_cell_note(
            "The magics still act on the loaded model. To go on with this new one, run ",
            tag("code", f"%load_model ${next(iter(names), '_')}"),
            ". Then ",
            tag("code", "%save_model FILE"),
            " writes it.",
        )

    def _expand_argument(self, frame: FrameType, argument: str) -> Any:
        """Evaluate a whole `$name` or `{expression}` to an object, and an embedded one to text."""
        is_user_code = frame.f_globals is self.shell.user_global_ns
        variables = {**self.shell.user_ns, **(frame.f_locals if is_user_code else {})}
        if (
            argument.startswith("$")
            and not argument.startswith(("${", "$$"))
            and _is_expression(argument[1:])
        ):
            return _evaluate(argument[1:], variables)
        if match := re.fullmatch(r"\$?\{([^{}]+)\}", argument):
            return _evaluate(match[1], variables)
        try:
            return DollarFormatter().vformat(argument, [], variables)
        except Exception:  # as in IPython's magics, text that does not evaluate is literal
            return argument


def _evaluate(expression: str, variables: dict[str, Any]) -> Any:
    try:
        return eval(expression, variables)
    except Exception as error:
        raise InputError(f"Cannot evaluate {expression}: {error}.") from error


def _is_expression(text: str) -> bool:
    """Return whether `text` is a name with any subscripts. `$name.npy` and `$a/b` are paths."""
    return re.fullmatch(r"\w+(\[[^\]]*\])*", text) is not None


def _split_arguments(line: str) -> tuple[list[str], bool]:
    """Return the arguments before any comment, and whether a semicolon ends them."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""  # a Windows path has \
    try:
        argv = list(takewhile(lambda argument: not argument.startswith("#"), lexer))
    except ValueError as error:
        raise InputError(f"{error} in: {line}") from error
    if not (argv and argv[-1].endswith(";") and re.search(r";(\s+#.*|\s*)$", line)):
        return argv, False
    return [*argv[:-1], *filter(None, [argv[-1][:-1]])], True


@contextmanager
def _hide_traceback() -> Iterator[None]:
    try:
        yield
    except WorkbenchError as error:
        lines = [f"{type(error).__name__}: {error}"]
        vars(error)["_render_traceback_"] = lambda: lines  # IPython shows these instead
        raise


def _create_completer(command: Command) -> Callable[[Any, Any], list[str]]:
    flags = {flag: option for option in command.options for flag in option.spellings}

    def complete(_: Any, event: Any) -> list[str]:
        *previous_arguments, argument = event.text_until_cursor.split(" ")
        if argument.startswith("-"):
            choices = [flag for flag in flags if flag.startswith("--")]
        elif previous_arguments[-1] in flags and flags[previous_arguments[-1]].suggestions:
            choices = list(flags[previous_arguments[-1]].suggestions)
        elif command is _load_model and argument:
            from workbench.sources.loader import list_sample_names

            choices = [*list_sample_names(), *(path.name for path in Path().iterdir())]
        else:
            choices = []
        # IPython replaces only the part of the word after its last delimiter.
        prefix_length = len(argument) - len(event.symbol)
        matches = [choice[prefix_length:] for choice in choices if choice.startswith(argument)]
        if not matches:
            raise TryNext  # IPython then completes paths
        return matches

    return complete


def register_magics(shell: Any) -> WorkbenchMagics:
    """Add the magics. Loading the extension again keeps the model."""
    magics = shell.meta.setdefault("workbench", WorkbenchMagics(shell))
    shell.magics_manager.magics["line"] = MagicTable(shell.magics_manager.magics["line"])
    html_formatter = shell.display_formatter.formatters["text/html"]
    html_formatter.for_type_by_name("workbench.api.model", "Model", magics.render_model_card)
    magics.add_magic("load_model", _load_model, magics.load_model)
    magics.add_magic("model", _define_model, magics.load_model, "cell")
    magics.add_magic("load_profile", actions.load_profile, magics.load_profile)
    magics.add_magic("compare", actions.compare_models, magics.compare_models)
    for name, command in MODEL_MAGICS.items():
        if name in _TASK_MAGICS:
            command = command.add_options(after=[o.TASK])
        magics.add_magic(name, command, magics.run_command)
    return cast(WorkbenchMagics, magics)
