"""The imports, the declarations in pyproject.toml and the pins in requirements.lock agree."""

import ast
import re
import tomllib
from functools import cache
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.shared import ROOT

PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
LOCK_TEXT = (ROOT / "requirements.lock").read_text()
RUN_AS_PROGRAMS = {"jupyterlab"}
RELOCK_MESSAGE = "requirements.lock is out of date. Run: python3 dev.py lock"


def parse_requirements(*lists):
    """Parse the strings in `lists`, omitting include-group tables."""
    return [Requirement(entry) for entries in lists for entry in entries if isinstance(entry, str)]


REQUIRED = parse_requirements(PROJECT["dependencies"])
OPTIONAL = parse_requirements(*PROJECT["optional-dependencies"].values())
DEVELOPMENT = parse_requirements(*PYPROJECT["dependency-groups"].values())


def get_names(requirements):
    return {canonicalize_name(requirement.name) for requirement in requirements}


def find_imported_modules(path):
    """Yield the modules of the import statements and literal dynamic imports in file `path`."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, level=0):
                yield module
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="importorskip"),
                args=[ast.Constant(value=module), *_],
            ):
                yield module


get_distributions_by_package = cache(packages_distributions)


def find_imported_distributions(*directories):
    """Return the installed third-party distributions that the code in `directories` imports."""
    return {
        canonicalize_name(distribution)
        for directory in directories
        for path in (ROOT / directory).rglob("*.py")
        for module in find_imported_modules(path)
        if not (ROOT / (package := module.partition(".")[0])).is_dir()
        for distribution in get_distributions_by_package().get(package, [])
    } - {PROJECT["name"]}


@pytest.mark.whole
def test_package_declares_exactly_what_it_imports():
    imported = find_imported_distributions("workbench", "extensions")
    assert imported - get_names(OPTIONAL) == get_names(REQUIRED) - RUN_AS_PROGRAMS


def test_imports_of_tests_and_benchmarks_are_declared():
    imported = find_imported_distributions("tests", "benchmarks")
    assert "pytest" in imported
    assert imported - get_names(REQUIRED + DEVELOPMENT) == set()


def test_lock_file_matches_pyproject():
    direct_pins = re.findall(r"^(\S+)==(\S+) .*\(pyproject\.toml", LOCK_TEXT, re.MULTILINE)
    requirements = REQUIRED + OPTIONAL + DEVELOPMENT
    assert {name for name, _ in direct_pins} == get_names(requirements), RELOCK_MESSAGE
    for requirement in requirements:
        version = dict(direct_pins)[canonicalize_name(requirement.name)]
        assert requirement.specifier.contains(version, prereleases=True), RELOCK_MESSAGE


def test_lock_file_has_only_pins_and_no_url_or_path():
    assert all(re.match(r"#|[\w-]+==\d", line) for line in LOCK_TEXT.splitlines())
    assert not re.search(r"[/\\]", LOCK_TEXT)
