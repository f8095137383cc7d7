"""Messages name an option as the interface in use spells it."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import workbench_jupyter
from workbench_jupyter.magics import MODEL_MAGICS

import workbench
from workbench.cli import actions, commands
from workbench.utils.messages import format_option, format_option_name

SOURCE_FILES = [
    path
    for package in (workbench, workbench_jupyter)
    for path in Path(package.__file__).parent.rglob("*.py")
]


@pytest.mark.parametrize(
    ("arguments", "in_python", "as_flag"),
    [
        (("normalize",), "normalize=", "--normalize"),
        (("normalize", "[0,1]"), 'normalize="[0,1]"', '--normalize "[0,1]"'),
        (("overwrite", True), "overwrite=True", "--force"),
        (("keep_float", [3, 5]), "keep_float=[3, 5]", "--keep-float 3 5"),
        (("sram", 1024), "sram=1024", "--sram 1024"),  # a flag of other commands
        (("custom_ops",), "custom_ops=", "custom_ops="),  # no flag exists
    ],
)
def test_format_option_follows_the_interface(arguments, in_python, as_flag):
    with actions.quantize_model.use_flag_spelling():
        assert format_option(*arguments) == as_flag
    assert format_option(*arguments) == in_python


def test_formatted_flags_parse_to_the_same_values():
    expected = {"normalize": "[-1, 1]", "keep_float": [3, "a b"], "float_io": True}
    with actions.quantize_model.use_flag_spelling():
        line = " ".join(format_option(*item) for item in expected.items())
        assert format_option_name("keep_float") == "--keep-float"
    parsed = actions.quantize_model.parse("quantize", ["samples", *shlex.split(line)])
    assert parsed == {"data": "samples", **expected}


def test_no_message_hard_codes_a_keyword_or_issues_a_raw_warning():
    all_commands = [*commands.MODEL_COMMANDS.values(), *MODEL_MAGICS.values()]
    keywords = {o.name for command in all_commands for o in command.options if o.spellings}
    pattern = re.compile(rf"(?:^|[\s(])(?:{'|'.join(keywords)})=")
    offences = []
    for path in SOURCE_FILES:
        source = path.read_text(encoding="utf-8")
        if path.name == "messages.py" or not (pattern.search(source) or "warn(" in source):
            continue
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Expr(ast.Constant() as docstring):
                    docstring.value = None
                # Generated C is the same from every interface, and a repr is Python.
                case ast.Constant(str(text)) if not re.match(r"#|\w+\(", text):
                    offences += [f"{path}:{node.lineno}"] * bool(pattern.search(text))
                case ast.Attribute(ast.Name("warnings"), "warn"):
                    offences.append(f"{path}:{node.lineno}")
    assert offences == [], "Use format_option and warn_user of workbench.utils.messages."
