"""Measures that colour the main graph's ops and blocks."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from workbench.analysis.blocks import Block
from workbench.graph import Graph
from workbench.utils.formatting import format_si_count
from workbench.views.amounts import format_size
from workbench.views.sections.diff import VERDICT_TONES, format_error, select_worst_rows

if TYPE_CHECKING:
    from workbench.analysis.diff.result import Diff
    from workbench.analysis.fit import Fit
    from workbench.analysis.profile import Profile
    from workbench.backends.npu.schedule import Schedule
    from workbench.lowering.network_analysis import NetworkAnalysis
    from workbench.memory.plan import Plan

HEAT_LEVELS = 5


class BlockOverlay(NamedTuple):
    """A measure per block. Each list has one entry per block.

    Attributes:
        aggregation: How a block's value follows from its ops', for the side panel.
        top_ops: The op inside that contributes most, or None.
        columns: The values, as columns of the table of blocks.
    """

    tones: list[str]
    labels: list[str]
    aggregation: str
    top_ops: list[int | None]
    columns: dict[str, list[Any]]


class Overlay(NamedTuple):
    """`tones`, `labels` (on the node) and `notes` (in the side panel) have one entry per op."""

    key: str
    title: str
    tones: list[str]
    labels: list[str]
    legend: list[tuple[str, str]]
    blocks: BlockOverlay
    notes: list[str] | None = None


def _compute_heat_tones(values: Sequence[float]) -> list[str]:
    maximum = max(values, default=0) or 1
    return [f"heat{math.ceil(HEAT_LEVELS * (value / maximum))}" for value in values]


def _find_top_ops(blocks: Sequence[Block], values: Sequence[float]) -> list[int | None]:
    top_ops = [max(block.ops, key=values.__getitem__) for block in blocks]
    return [op if values[op] else None for op in top_ops]


def _sum_per_block(blocks: Sequence[Block], values: Sequence[float]) -> list[float]:
    return [sum(map(values.__getitem__, block.ops)) for block in blocks]


def _make_heat_overlay(
    key: str,
    title: str,
    values: Sequence[float],
    label: Callable[[float], str],
    blocks: BlockOverlay,
    block_legend: str,
) -> Overlay:
    maximum = max(values, default=0) or 1
    levels = [
        (f"heat{n}", f"≤ {label(maximum * n / HEAT_LEVELS)}") for n in range(1, HEAT_LEVELS + 1)
    ]
    labels = [label(value) if value else "" for value in values]
    legend = [("", f"{title}:"), ("heat0", "none"), *levels]
    legend += [("", block_legend)] * bool(blocks.tones)
    return Overlay(key, title, _compute_heat_tones(values), labels, legend, blocks)


def _make_additive_overlay(
    key: str,
    title: str,
    values: Sequence[float],
    label: Callable[[float], str],
    blocks: Sequence[Block],
    columns: dict[str, Sequence[float]],
    caveat: str = "",
) -> Overlay:
    """Make an overlay whose blocks show sums. `columns` holds per-op values for the table."""
    sums, total = _sum_per_block(blocks, values), sum(values)
    per_block = BlockOverlay(
        _compute_heat_tones(sums),
        [f"Σ {label(value)} · {_format_share(value / total)}" if value else "" for value in sums],
        f"The sum over its ops, and its share of the model's. {caveat}".strip(),
        _find_top_ops(blocks, values),
        {name: _sum_per_block(blocks, column) for name, column in columns.items()},
    )
    block_legend = f"blocks: sums, on a scale up to {label(max(sums, default=0))}"
    return _make_heat_overlay(key, title, values, label, per_block, block_legend)


def _format_share(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"


def make_macs_overlay(
    graph: Graph, analysis: "NetworkAnalysis", blocks: Sequence[Block]
) -> Overlay:
    counts = [analysis.macs.get(op, 0) for op in graph.ops]
    return _make_additive_overlay(
        "macs", "MACs", counts, lambda n: f"{format_si_count(n)} MACs", blocks, {"macs": counts}
    )


def make_live_bytes_overlay(plan: "Plan", blocks: Sequence[Block]) -> Overlay:
    live_bytes = plan.live_bytes
    peaks = [max(map(live_bytes.__getitem__, block.ops)) for block in blocks]
    per_block = BlockOverlay(
        _compute_heat_tones([*peaks, max(live_bytes, default=0)])[:-1],
        [f"peak {format_size(peak)}" for peak in peaks],
        "The maximum over its ops, which reuse memory. It counts tensors that bypass the block.",
        _find_top_ops(blocks, live_bytes),
        {"peak_live_bytes": peaks},
    )
    return _make_heat_overlay(
        "live", "live bytes", live_bytes, format_size, per_block, "blocks: their peak"
    )


def make_time_overlay(profile: "Profile", blocks: Sequence[Block]) -> Overlay:
    anchor_indices = profile.anchor_indices
    overlay = _make_additive_overlay(
        "time",
        f"{profile.quantity} on {profile.label}",
        profile.durations,
        profile.format_duration,
        blocks,
        {
            name: profile.table[name].tolist()
            for name in ("time (ms)", "ticks", "instructions (emulated)", "share")
            if blocks and name in profile.table
        },
        "A fused op counts with the op that it is fused into." * bool(anchor_indices),
    )
    for op, anchor_index in anchor_indices.items():
        overlay.labels[op.index] = f"fused into op {anchor_index}"
    return overlay


def make_estimate_overlay(fit: "Fit", blocks: Sequence[Block]) -> Overlay:
    notes = fit.table["problem"].tolist()
    problem_column, unknown_column = "ops_with_problems", "ops_without_estimate"
    overlay = _make_additive_overlay(
        "estimate",
        f"latency on {fit.target.name} (estimated)",
        fit.typical_op_cycles,
        fit.format_cycles,
        blocks,
        {
            "cycles (estimated)": fit.typical_op_cycles,
            unknown_column: [cycles is None for cycles in fit.op_cycles],
            problem_column: [*map(bool, notes)],
        },
        "≥ marks a sum that lacks some ops' estimates." * (None in fit.op_cycles),
    )
    for index, (cycles, problem) in enumerate(zip(fit.op_cycles, notes, strict=True)):
        if problem:
            overlay.tones[index], overlay.labels[index] = "bad", problem.partition(":")[0]
        elif cycles is None:
            overlay.labels[index] = "no estimate"
    tones, labels, _, top_ops, columns = overlay.blocks
    for index, block in enumerate(blocks):
        if columns[unknown_column][index]:
            labels[index] = labels[index].replace("Σ", "≥").partition(" · ")[0] or "no estimate"
        if problem_count := columns[problem_column][index]:
            tones[index] = "bad"
            labels[index] = f"problem in {problem_count:,} of {len(block.ops):,}"
            top_ops[index] = next(op for op in block.ops if notes[op])
    legend = overlay.legend + [("bad", "has a problem")] * any(notes)
    return overlay._replace(legend=legend, notes=notes)


def make_cycles_overlay(schedule: "Schedule", blocks: Sequence[Block]) -> Overlay:
    counts = schedule.table["cycles"].fillna(0).tolist()
    return _make_additive_overlay(
        "cycles",
        "NPU cycles (estimated)",
        counts,
        lambda n: f"{format_si_count(n)} cycles",
        blocks,
        {"npu_cycles (estimated)": counts},
        "Ops that fall back to the CPU are not counted.",
    )


def make_error_overlay(diff: "Diff", blocks: Sequence[Block]) -> Overlay:
    rows: list[Any] = list(select_worst_rows(diff).itertuples())
    legend = [("", f"against {diff.against}:"), *((t, v) for v, t in VERDICT_TONES.items())]
    legend += [("", "blocks: their worst op")] * bool(blocks)
    labels = [
        f"{row.verdict} · {format_error(row.own_steps, row.own_error)}".strip(" ·") for row in rows
    ]
    tones = [VERDICT_TONES[row.verdict] for row in rows]
    notes = [f"on {row.backend}: {row.finding}" if row.finding else "" for row in rows]
    per_block = _aggregate_errors(rows, blocks)
    return Overlay("error", "own error", tones, labels, legend, per_block, notes)


def _aggregate_errors(rows: Sequence[Any], blocks: Sequence[Block]) -> BlockOverlay:
    names = "verdict", "differing_ops", "unchecked_ops", "max_own_steps", "max_own_error"
    aggregation = "The worst verdict and the largest own error of its ops. Errors do not add up."
    result = BlockOverlay([], [], aggregation, [], {name: [] for name in names})
    for block in blocks:
        members = [rows[op] for op in block.ops]
        counts = Counter(row.verdict for row in members)
        verdict = max(counts, key=list(VERDICT_TONES).index)
        steps = _get_maximum([row.own_steps for row in members])
        error = _get_maximum([row.own_error for row in members])
        inexact = [row for row in members if row.own_error > 0]
        has_steps = not any(math.isnan(row.own_steps) for row in inexact)
        size = f" · max {format_error(steps if has_steps else math.nan, error)}" * bool(inexact)
        label = {
            "agrees": f"agrees{size or ' · exact' * (error == 0)}",
            "unchecked": f"{counts['unchecked']:,} unchecked{size}",
            "differs": f"{counts['differs']:,} differ{'s' * (counts['differs'] == 1)}{size}",
        }
        suspects = [row for row in members if row.verdict == "differs"] or inexact
        worst = max(
            suspects, key=lambda row: row.own_steps if has_steps else row.own_error, default=None
        )
        result.tones.append(VERDICT_TONES[verdict])
        result.labels.append(label[verdict])
        result.top_ops.append(worst and worst.op)
        values = verdict, counts["differs"], counts["unchecked"], steps, error
        for name, value in zip(names, values, strict=True):
            result.columns[name].append(value)
    return result


def _get_maximum(values: Sequence[float]) -> float:
    return max((value for value in values if not math.isnan(value)), default=math.nan)


def make_placement_overlay(
    backends: Sequence[str], reasons: Sequence[str], blocks: Sequence[Block]
) -> Overlay:
    """Colour ops by `backends`. An op with an entry in `reasons` fell back."""
    pairs = list(zip(backends, reasons, strict=True))
    tones = [
        "bad" if reason else "none" if backend == "folded" else "good" for backend, reason in pairs
    ]
    legend = [("good", "runs where asked"), ("bad", "fell back"), ("none", "folded away")]
    notes = [f"{backend}: {reason}" if reason else "" for backend, reason in pairs]
    fallbacks = [[op for op in block.ops if reasons[op]] for block in blocks]
    per_block = BlockOverlay(
        [],
        [],
        "The number of its ops that fell back; if none did, where they run.",
        [next(iter(ops), None) for ops in fallbacks],
        {"fallback_ops": [*map(len, fallbacks)]},
    )
    for block, ops in zip(blocks, fallbacks, strict=True):
        used = sorted({backends[op] for op in block.ops} - {"folded"})
        per_block.tones.append("bad" if ops else "good" if used else "none")
        label = f"{len(ops):,} of {len(block.ops):,} fell back" if ops else ", ".join(used)
        per_block.labels.append(label or "folded")
    return Overlay("placement", "placement", tones, list(backends), legend, per_block, notes)
