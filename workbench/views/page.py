"""A report as one HTML document that makes no network request."""

import base64
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from workbench.analysis.report_data import ReportData
from workbench.views.assets import read_script, read_style_sheet, render_view
from workbench.views.elements import render_figures
from workbench.views.markup import encode_json_attribute, tag
from workbench.views.report_view import (
    describe_op_output,
    make_anchor,
    render_anchored_section,
    render_findings,
    render_sections,
)
from workbench.views.sections.runs import render_model_summary

MAX_OUTPUT_BYTES = 1_000_000  # for all ops' feature maps together
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
)
_OMITTED_OUTPUT = {
    "note": "Left out to keep the report small; %explore shows it.",
    "maps": [],
    "facts": {},
}


def render_report_page(data: ReportData, record: Mapping[str, str]) -> str:
    title = data.model_summary.network.name
    sections = {
        "Model": render_anchored_section("Model", render_model_summary(data.model_summary)),
        **render_sections(data),
        "Record": render_anchored_section("Record", render_figures(record, "facts")),
    }
    links = [[tag("a", name, href=f"#{make_anchor(name)}"), " "] for name in sections]
    header = tag("header", tag("h1", title), render_findings(data.findings()), tag("nav", links))
    overview = tag("div", sections.pop("Model"), sections.pop("Outputs", None), class_="abreast")
    sheet = tag("main", header, overview, *sections.values(), class_="sheet")
    digest = base64.b64encode(hashlib.sha256(read_script().encode()).digest()).decode()
    policy = f"{_CONTENT_SECURITY_POLICY}; script-src 'sha256-{digest}'"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · Workbench report"),
        tag("link", rel="icon", href="data:,"),
        tag("style", Markup(read_style_sheet())),
    )
    body = tag(
        "body",
        render_view(sheet, data_outputs=encode_json_attribute(collect_op_outputs(data))),
        tag("script", Markup(read_script()), type="module"),
        class_="report",
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def collect_op_outputs(data: ReportData) -> dict[int, Any]:
    """Return each op's output until `MAX_OUTPUT_BYTES` are used, starting with ops that differ."""
    if data.result is None:
        return {}
    differing_ops = set(data.diff.table.query("verdict == 'differs'")["op"]) if data.diff else set()
    outputs, remaining_bytes = {}, MAX_OUTPUT_BYTES
    op_count = len(data.model_summary.network.main.ops)
    for op in sorted(range(op_count), key=lambda op: op not in differing_ops):
        outputs[op] = describe_op_output(data, op) if remaining_bytes > 0 else _OMITTED_OUTPUT
        remaining_bytes -= len(json.dumps(outputs[op]))
    return outputs
