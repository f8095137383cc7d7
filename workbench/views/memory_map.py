"""A chart of buffers as rectangles: their live ranges against their address ranges."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from workbench.utils.formatting import shorten_name
from workbench.views.amounts import format_size
from workbench.views.plot import Plot, create_op_plot, make_linear_axis

if TYPE_CHECKING:
    import pandas as pd

KIND_TONES = {
    "activation": "conv",
    "input": "dense",
    "output": "activation",
    "rolling": "depthwise",
    "weights": "math",
    "scratch": "math",
    "variable": "pool",
}
MAX_INTERACTIVE_BUFFERS = 1500  # with more buffers than this, each is too thin for a tooltip
MIN_LABELLED_SIZE = 15  # in pixels
IN_PLACE_INSET = 0.15  # in columns


class SizeLine(NamedTuple):
    """A labelled horizontal line at `size` bytes."""

    size: int
    label: str
    tone: str = "plain"


def render_memory_map(
    title: str,
    buffers: "pd.DataFrame",
    op_types: Sequence[str],
    live_bytes: Sequence[int],
    levels: Sequence[SizeLine],
    bands: Sequence[tuple[int, int, str]] = (),
    top: int = 0,
    is_lane: bool = False,
    step_name: str = "op",
) -> Markup:
    """`op_types` and `live_bytes` are per op. `bands` label ranges of ops. `top` fixes the axis.

    `step_name` is what the chart calls a column, if the columns are not the graph's ops.
    """
    allocated = buffers.dropna(subset="offset")
    used_bytes = int((allocated["offset"] + allocated["bytes"]).max()) if len(allocated) else 0
    # A line far above the arena would flatten the chart, so it is omitted.
    levels = [level for level in levels if level.size <= (top or 4 * used_bytes)]
    headroom = 1.06 if bands else 1  # for their labels
    max_bytes = headroom * max([used_bytes, top, *(level.size for level in levels)])
    axis = make_linear_axis(max_bytes, format_size, 16, binary=True)
    ops = range(len(op_types))
    tips = [f"{step_name} {op} {op_types[op]}\n{live_bytes[op]:,} bytes live" for op in ops]
    plot = create_op_plot(title, ops, tips, axis, is_lane, is_tall=True, column_name=step_name)
    for first, last, label in bands:
        plot.draw_box((first, last + 1), (0, axis.high), class_="band", data_tone="depthwise")
        plot.label_box((first, last + 1), 0.94 * axis.high, [label, label.split()[-1]], "soft")
    _draw_buffers(plot, allocated, len(op_types), step_name)
    legend = [(tone, f"┅ {label} {format_size(size)}") for size, label, tone in levels]
    if ops:
        peak = max(ops, key=live_bytes.__getitem__)
        plot.draw_box((peak, peak + 1), (0, axis.high), class_="band peak", data_tone="bad")
        legend.insert(0, ("bad", f"┃ peak at {step_name} {peak}"))
    for size, _, tone in levels:
        plot.draw_line([(0, size), (len(ops), size)], "dashed", tone)
    plot.draw_legend(legend)  # labels on the lines would cover buffers
    if is_lane:  # which leaves the buffers' kinds to their tooltips, to save height
        return plot.render()
    kinds = [(KIND_TONES.get(kind, "none"), f"■ {kind}") for kind in allocated["kind"].unique()]
    if any(map(_get_reused_buffer, allocated.itertuples())):
        kinds.append(("conv", "□ overwrites rows already read"))
    plot.draw_legend(kinds + [("depthwise", "▮ numbered cascades")] * bool(bands), below=True)
    return plot.render()


def _draw_buffers(plot: Plot, buffers: "pd.DataFrame", op_count: int, step_name: str) -> None:
    rows: Any = buffers.astype(object).where(buffers.notna(), None).itertuples()
    for index, row in enumerate(rows):
        xs, ys = (row.first_op, row.last_op + 1), (row.offset, row.offset + row.bytes)
        if _get_reused_buffer(row):  # keeps its outline apart from those of adjacent buffers
            xs = xs[0] + IN_PLACE_INSET, xs[1] - IN_PLACE_INSET
        style = "block" + " over" * bool(_get_reused_buffer(row))
        tone = KIND_TONES.get(row.kind, "none")
        attributes = {"class_": style, "data_tone": tone}
        if len(buffers) > MAX_INTERACTIVE_BUFFERS or not op_count:
            plot.draw_box(xs, ys, **attributes)
            continue
        first = min(max(row.first_op, 0), op_count - 1)
        plot.draw_box(
            xs,
            ys,
            _format_tooltip(row, step_name),
            **attributes,
            data_op=first,
            data_last=row.last_op,
        )
        (left, right), (bottom, top) = map(plot.to_pixel_x, xs), map(plot.to_pixel_y, ys)
        if min(right - left, bottom - top) <= MIN_LABELLED_SIZE or _get_reused_buffer(row):
            continue
        if not _is_covered(buffers.iloc[index + 1 :], sum(xs) / 2, sum(ys) / 2):
            plot.label_box(xs, sum(ys) / 2, [format_size(row.bytes)], "label", tone)


def _is_covered(buffers: "pd.DataFrame", column: float, address: float) -> bool:
    """Return whether one of `buffers` is drawn at this point, as in-place buffers overlap."""
    first, last, offset, size = (
        buffers[name].to_numpy() for name in ("first_op", "last_op", "offset", "bytes")
    )
    is_live = (first < column) & (column < last + 1)
    if "reuses" in buffers:  # such a buffer is drawn translucent
        is_live &= (buffers["reuses"] == "").to_numpy(bool)
    return bool((is_live & (offset < address) & (address < offset + size)).any())


def _get_reused_buffer(row: Any) -> str:
    """Return the name of the buffer that `row` overlaps in an NPU schedule, or ""."""
    return str(getattr(row, "reuses", ""))


def _format_tooltip(row: Any, step_name: str) -> str:
    lines = [
        shorten_name(row.name, 90),
        f"{row.kind}, {row.bytes:,} bytes at {row.offset:,}",
        f"live from {step_name} {row.first_op} to {step_name} {row.last_op}",
    ]
    if row.kind == "rolling":
        lines.append(f"holds {row.rows} rows; whole, it would take {row.whole_bytes:,} bytes")
    if _get_reused_buffer(row):
        lines.append(f"overwrites the consumed rows of {shorten_name(row.reuses, 60)}")
    return "\n".join(lines)
