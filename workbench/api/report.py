"""`Model.report`: writes the results of every analysis as one HTML file."""

import platform
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from workbench.analysis.profile import Profile
from workbench.analysis.report_data import Finding, ReportData
from workbench.analysis.tables import make_dataframe
from workbench.api.base import ModelBase
from workbench.api.report_data import ReportOptions, collect_report_data
from workbench.utils.display import Displayable
from workbench.utils.filesystem import PathLike
from workbench.utils.formatting import shorten_text
from workbench.utils.output_files import OutputKind, check_output_path, write_output
from workbench.version import VERSION
from workbench.views.elements import render_summary
from workbench.views.markup import join
from workbench.views.page import render_report_page
from workbench.views.registry import render_result
from workbench.views.report_view import render_findings

if TYPE_CHECKING:
    import pandas as pd

_RECORDED_LIBRARIES = ("numpy", "llvmlite", "onnxruntime")
REPORT_OUTPUT = OutputKind("a report", "<!doctype html>.*· Workbench report</title>".encode())


@dataclass(repr=False)
class Report(Displayable):
    """A report that was written to `path`."""

    path: Path
    findings: Sequence[Finding]
    notes: Sequence[str]  # describe the input that the file embeds
    passed: bool  # whether the model is known to meet the limits and tolerances given

    @property
    def table(self) -> "pd.DataFrame":
        return make_dataframe(
            (finding._asdict() for finding in self.findings), ["question", "answer"]
        )

    def summary(self) -> str:
        return " ".join([f"Wrote {self.path}.", *self.notes])

    def __repr__(self) -> str:
        answers = (
            f"{question} {' '.join(answer.split())}" for question, answer, *_ in self.findings
        )
        return "\n".join([self.summary(), *answers])

    def __fspath__(self) -> str:
        return str(self.path)


@render_result.register(Report)
def _render_report(report: Report) -> Markup:
    return join([render_summary(report.summary()), render_findings(report.findings)])


def write_report(
    model: ModelBase,
    path: PathLike,
    inputs: Any,
    backends: Sequence[str],
    options: ReportOptions,
    overwrite: bool,
) -> Report:
    check_output_path(path, REPORT_OUTPUT, model.source_paths, overwrite)
    report_data = collect_report_data(model, inputs, backends, options, benchmark=True)
    page = render_report_page(report_data, _describe_provenance(model, report_data, options))
    written_path = write_output(path, page.encode(), REPORT_OUTPUT, model.source_paths, overwrite)
    must_agree = options.against is not None or options.tolerance is not None
    agrees = not must_agree or bool(report_data.diff and report_data.diff.agrees)
    notes = report_data.inputs.notes if report_data.inputs else []
    return Report(written_path, report_data.findings(), notes, report_data.meets_limits and agrees)


def _describe_provenance(
    model: ModelBase, report_data: ReportData, options: ReportOptions
) -> dict[str, str]:
    """Return the rows of the report's record: hashes, options, versions, host and time."""
    from llvmlite.binding import get_host_cpu_name

    record = {"Model": model.name, "Model SHA-256": model.sha256}
    if report_data.inputs:
        data = b"".join(array.tobytes() for array in report_data.inputs.arrays)
        record["Input"] = " ".join(report_data.inputs.notes)
        record["Input SHA-256"] = sha256(data).hexdigest()
    versions = [f"Workbench {VERSION}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in _RECORDED_LIBRARIES]
    keywords = {**options.to_keywords(), "backends": list(report_data.backends)}
    assignments = (
        f"{name}={shorten_text(_describe_option(value), 200)}" for name, value in keywords.items()
    )
    return record | {
        "Options": ", ".join(assignments),
        "Versions": ", ".join(versions),
        "CPU": f"{get_host_cpu_name()} ({platform.machine()}, {platform.system()})",
        "Written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    }


def _describe_option(value: object) -> str:
    if isinstance(value, Profile):
        return value.describe_measurement()
    return value.name if isinstance(value, ModelBase) else repr(value)
