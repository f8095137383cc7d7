"""Tables as CSV, charts as SVG, and profiles as Chrome traces."""

import json
import re
from collections import Counter
from typing import TYPE_CHECKING, Any

from workbench.errors import InputError
from workbench.utils.output_files import OutputKind
from workbench.views.markup import decode_json_attribute

if TYPE_CHECKING:
    import pandas as pd

    from workbench.analysis.profile import Profile

SVG_OUTPUT = OutputKind("an SVG file", rb'<svg xmlns="[^>]* class="picture"><style>')
# The markup of elements.render_download. Text cannot imitate it, since its "<" is escaped.
_SVG_DOWNLOAD = re.compile(r'<span data-file="(\w+)\.svg"[^>]* data-content="([^"]*)"')


def to_csv(table: "pd.DataFrame") -> str:
    """Return `table` as CSV. Text that a spreadsheet would evaluate gets a leading quote."""
    escaped = table.rename(columns=_escape_formula)
    for position, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            escaped.isetitem(
                position, table.iloc[:, position].astype(object).map(_escape_formula).to_numpy()
            )
    return escaped.to_csv(index=False, lineterminator="\r\n")


def _escape_formula(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def to_svg(result: Any) -> dict[str, str]:
    """Return each chart of `result` as a standalone SVG document, by file name.

    These are the files that the charts' SVG buttons download.

    Args:
        result: Any result that displays itself in a notebook.

    Raises:
        InputError: If `result` has no view.
    """
    if not hasattr(result, "_repr_html_"):
        raise InputError(
            f"result must have a view, as model.plan() does, got {type(result).__name__}."
        )
    files, counts = {}, Counter[str]()
    for stem, content in _SVG_DOWNLOAD.findall(result._repr_html_()):
        counts[stem] += 1
        suffix = f"-{counts[stem]}" * (counts[stem] > 1)
        files[f"{stem}{suffix}.svg"] = decode_json_attribute(content)
    return files


def chrome_trace(profile: "Profile") -> str:
    """Return JSON for Perfetto or chrome://tracing, with each op's median time in sequence."""
    title = {"name": f"Workbench on {profile.backend}"}
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": title}]
    start = 0.0
    for span in profile.spans:
        op, duration = span.ops[0], span.seconds * 1e6
        placement = profile.placements.get(op)
        events.append(
            {
                "ph": "X",
                "name": f"{op.index} {op.type}",
                "cat": placement.backend if placement else profile.backend,
                "pid": 1,
                "tid": 1,
                "ts": start,
                "dur": duration,
                "args": {"name": op.name, "ops": [member.index for member in span.ops]},
            }
        )
        start += duration
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
