import os
import re

import pytest

# The skips that --strict-skips permits: those that installing a package cannot remove.
PERMITTED_SKIP_REASONS = (
    r"\.\./shared/.* is absent",
    r"Hugging Face hub",
    r"\b(AVX|AMX|VNNI)",  # instruction sets that the host may lack
    r"git checkout|commit ba2666f",
    r"network namespace",
    r"onnxruntime stores no telemetry",
)


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="run whole vector sets and slow tests")
    parser.addoption(
        "--strict-skips",
        action="store_true",
        help="fail a test that skips for a missing peer, browser, compiler or emulator",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("whole")])
        items[:] = [item for item in items if not item.get_closest_marker("whole")]


def fail_unexpected_skip(report, config):
    """Under --strict-skips, turn `report` into a failure if its skip reason is not permitted."""
    if config.getoption("--strict-skips") and report.skipped and not hasattr(report, "wasxfail"):
        path, line_number, reason = report.longrepr
        if not any(re.search(pattern, reason) for pattern in PERMITTED_SKIP_REASONS):
            report.outcome = "failed"
            report.longrepr = (
                f"{path}:{line_number}: {reason}\n--strict-skips permits only the "
                "PERMITTED_SKIP_REASONS of tests/conftest.py. Install the missing dependency."
            )
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["WORKBENCH_CACHE"] = str(tmp_path_factory.mktemp("cache"))
