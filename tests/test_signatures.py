import inspect
import pkgutil
from importlib import import_module

import pytest

import workbench


def iterate_functions(module):
    for member in vars(module).values():
        if getattr(member, "__module__", None) == module.__name__:
            members = vars(member).values() if inspect.isclass(member) else [member]
            yield from [each for each in members if inspect.isfunction(each)]


def test_every_function_has_an_inspectable_signature():
    """`inspect.signature` fails on an unquoted annotation that is imported only for typing."""
    names = [
        module_info.name for module_info in pkgutil.walk_packages(workbench.__path__, "workbench.")
    ]
    modules = [import_module(name) for name in names if name != "workbench.__main__"]
    signatures = {f: inspect.signature(f) for module in modules for f in iterate_functions(module)}
    assert "budget" in signatures[workbench.Model.shrink].parameters


def list_public_methods(owner):
    members = inspect.getmembers(owner, inspect.isfunction)
    return [method for name, method in members if not name.startswith("_")]


@pytest.mark.parametrize(
    "function",
    [
        workbench.load,
        workbench.load_program,
        *list_public_methods(workbench.Model),
        *list_public_methods(workbench.Program),
    ],
    ids=lambda function: function.__qualname__,
)
def test_public_function_has_only_backend_options_as_variadic_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    assert {p.name for p in parameters if p.kind is p.VAR_KEYWORD} <= {"backend_options"}


def test_program_run_shows_its_keywords_despite_the_fast_path():
    assert {"capture", "signature", "seed"} < set(
        inspect.signature(workbench.Program.run).parameters
    )


@pytest.mark.parametrize(
    ("method", "implementation"),
    [
        ("plan", "memory.plan:plan_memory"),
        ("quantize", "transforms.quantize.options:QuantizeOptions"),
        ("sensitivity", "transforms.quantize.options:QuantizeOptions"),
    ],
)
def test_model_method_defaults_equal_those_of_its_implementation(method, implementation):
    expected = inspect.signature(pkgutil.resolve_name(f"workbench.{implementation}")).parameters
    actual = inspect.signature(getattr(workbench.Model, method)).parameters
    names = actual.keys() & expected.keys()
    assert len(names) >= 3
    assert {n: actual[n].default for n in names} == {n: expected[n].default for n in names}
