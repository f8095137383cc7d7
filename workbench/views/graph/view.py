"""The graph as a result: static images, and the data that the script draws from."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from markupsafe import Markup

from workbench.analysis.blocks import Block, BlockTree, Item, build_block_tree
from workbench.analysis.diff.result import Diff
from workbench.analysis.fit import Fit
from workbench.analysis.profile import Profile
from workbench.analysis.tables import get_op_columns, make_dataframe, make_op_table
from workbench.backends.npu.schedule import Schedule
from workbench.errors import InputError
from workbench.graph import Graph, Network
from workbench.lowering.network_analysis import NetworkAnalysis, analyze_network
from workbench.memory.plan import Plan, plan_memory
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count, shorten_text
from workbench.utils.gc_utils import disable_gc
from workbench.views.elements import render_legend, render_table_section
from workbench.views.graph import overlays
from workbench.views.graph.block_table import BlockTable, find_blocks
from workbench.views.graph.details import describe_block, describe_op, describe_tensors
from workbench.views.graph.drawing import instantiate_levels
from workbench.views.graph.layout import COLUMN_HEIGHT, SHORT_COLUMN_HEIGHT
from workbench.views.graph.levels import Level, LevelDrawer
from workbench.views.graph.nodes import NodeStyle, summarize_block
from workbench.views.graph.npu_layers import expand_npu_ops
from workbench.views.graph.overlays import Overlay
from workbench.views.graph.pages import render_pages
from workbench.views.markup import encode_json_attribute, join, tag
from workbench.views.naming import get_op_families, make_family_legend
from workbench.views.registry import render_result

if TYPE_CHECKING:
    import pandas as pd

# Overlay → the result that it needs, if any.
OVERLAYS = {
    "macs": "",
    "live": "",
    "time": "profile",
    "estimate": "fit",
    "cycles": "schedule",
    "error": "diff",
    "placement": "profile",
}
_SOURCES = {
    "profile": "program.profile()",
    "schedule": "program.schedule",
    "diff": "model.diff()",
    "plan": "model.plan()",
    "fit": "model.check_fit(board)",
}
_RESULT_TYPES = {"profile": Profile, "schedule": Schedule, "diff": Diff, "plan": Plan, "fit": Fit}
MAX_ANALYZED_OPS = 2000


class GraphView(Displayable):
    """A network's graphs. Each result passed adds overlays; `overlay` names the first shown."""

    def __init__(
        self,
        network: Network,
        overlay: str | None = None,
        *,
        profile: Profile | None = None,
        diff: Diff | None = None,
        schedule: Schedule | None = None,
        plan: Plan | None = None,
        fit: Fit | None = None,
        blocks: bool | None = None,
        analysis: NetworkAnalysis | None = None,
    ) -> None:
        results = {"profile": profile, "diff": diff, "schedule": schedule, "plan": plan, "fit": fit}
        for name, result in results.items():
            if result is not None and not isinstance(result, _RESULT_TYPES[name]):
                type_name = type(result).__name__
                raise InputError(f"{name}= takes {_SOURCES[name]}, not this {type_name}.")
        if blocks is not None and not isinstance(blocks, bool):
            raise InputError(f"blocks must be True, False or None, got {blocks!r:.60}.")
        self.network, self.overlay, self._is_grouped = network, overlay, blocks
        families = get_op_families(network.format, network.main.ops)
        with disable_gc():
            self._tree = build_block_tree(network.main, [*families.values()], blocks)
        self._open_blocks: frozenset[int] = frozenset()
        self.profile, self.diff, self.plan, self.fit = profile, diff, plan, fit
        self.schedule = schedule or (profile and profile.schedule)
        # Counting MACs lowers every op, which a huge graph should not wait for unless asked.
        is_quick = len(network.main.ops) <= MAX_ANALYZED_OPS
        self._analysis = analysis or (
            analyze_network(network) if is_quick or overlay == "macs" else None
        )
        if overlay is not None and overlay not in OVERLAYS:
            raise InputError(f"There is no overlay {overlay!r}. Choose from {', '.join(OVERLAYS)}.")
        self.overlays = self._make_overlays()
        if overlay and overlay not in self.overlays:
            name = OVERLAYS[overlay]
            raise InputError(f"The {overlay} overlay needs a result: give {name}={_SOURCES[name]}.")

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per op. With blocks, `block` is the index of the innermost one around it."""
        table = make_op_table(self.network.main, self._analysis or analyze_network(self.network))
        if self._tree.blocks:
            innermost = {op: block.index for block in self._tree.blocks for op in block.ops}
            table["block"] = table["op"].map(innermost).astype("Int64")
        return table

    @cached_property
    def blocks(self) -> BlockTable:
        """The main graph's blocks, with the measure of each overlay in `.table`."""
        return BlockTable(self._tree, self.overlays.values())

    def open_blocks(self, *blocks: int | str) -> Self:
        """Return a view that is shown and exported with `blocks` open.

        Args:
            *blocks: Indices, names or scopes from `.blocks.table`. The blocks around each are
                opened too. With no argument, every block is.

        Raises:
            InputError: No block has one of the indices, names or scopes.
        """
        found = [block for key in blocks for block in find_blocks(self._tree, key)]
        indices = set(self._open_blocks)
        for block in found if blocks else self._tree.blocks:
            ancestor: Block | None = block
            while ancestor:
                indices.add(ancestor.index)
                ancestor = ancestor.parent
        view = copy.copy(self)
        view._open_blocks = frozenset(indices)
        return view

    def get_terminal_table(self) -> "pd.DataFrame":
        """A notebook requests the text with the image, so this must not wait for an analysis."""
        if self._analysis:
            return self.table
        return make_dataframe(map(get_op_columns, self.network.main.ops), ["op", "type", "name"])

    def summary(self) -> str:
        graphs = self.network.graphs
        others = f", and {format_count(len(graphs) - 1, 'subgraph')}" if len(graphs) > 1 else ""
        return f"{self.network.name}: {format_count(len(graphs[0].ops), 'op')}{others}."

    def _make_overlays(self) -> dict[str, Overlay]:
        plan, profile, schedule, blocks = self.plan, self.profile, self.schedule, self._tree.blocks
        if plan is None and self.overlay == "live":
            plan = plan_memory(self.network)
        op_counts = [
            plan and len(plan.live_bytes),
            profile and len(profile.graph.ops),
            self.fit and len(self.fit.op_cycles),
            self.diff and len(self.diff.graph.ops),
            schedule and len(schedule.table),
        ]
        if any(count not in (None, len(self.network.main.ops)) for count in op_counts):
            raise InputError(f"A result given for an overlay is not of {self.network.name}.")
        available = []
        if self._analysis:
            available.append(overlays.make_macs_overlay(self.network.main, self._analysis, blocks))
        if plan:
            available.append(overlays.make_live_bytes_overlay(plan, blocks))
        if profile:
            available.append(overlays.make_time_overlay(profile, blocks))
        if self.fit:
            available.append(overlays.make_estimate_overlay(self.fit, blocks))
        if self.diff:
            available.append(overlays.make_error_overlay(self.diff, blocks))
        if schedule:
            available.append(overlays.make_cycles_overlay(schedule, blocks))
        if source := schedule or (profile if profile and profile.is_host_time else None):
            table = source.table
            backends = table["runs_on" if schedule else "backend"].tolist()
            reasons = table["reason"].tolist()
            available.append(overlays.make_placement_overlay(backends, reasons, blocks))
        return {overlay.key: overlay for overlay in available}

    def _collect_badges(self) -> dict[Item, str]:
        """Return the badges that every overlay shows: on what fell back or differs."""
        badges: dict[Item, str] = {}
        for key, op_badge, block_badge in (
            ("placement", "on {}", "fallback"),
            ("error", "differs", "differs"),
        ):
            if overlay := self.overlays.get(key):
                marked = enumerate(zip(overlay.tones, overlay.labels, strict=True))
                badges |= {
                    op: op_badge.format(label) for op, (tone, label) in marked if tone == "bad"
                }
                tones = zip(self._tree.blocks, overlay.blocks.tones, strict=True)
                badges |= {block: block_badge for block, tone in tones if tone == "bad"}
        return badges

    @disable_gc()
    def render_panel(self, lanes: Sequence[Markup] = (), guide: Markup | None = None) -> Markup:
        """Render the graph over `lanes`. `guide` fills the side panel while nothing is selected."""
        graphs, families = expand_npu_ops(self.network)
        height = SHORT_COLUMN_HEIGHT if lanes else COLUMN_HEIGHT
        shown = self.overlays.get(self.overlay or "")
        legend = make_family_legend(families.values())
        serialized, drawings = [], []
        for index, graph in enumerate(graphs):
            graph_families = [families[op] for op in graph.ops]
            if index == 0:
                tree, overlay, badges = self._tree, shown, self._collect_badges()
            else:  # the layers of an ethos-u op, which follow the file's graphs, are never grouped
                is_grouped = self._is_grouped if index < len(self.network.graphs) else False
                tree, overlay, badges = (
                    build_block_tree(graph, graph_families, is_grouped),
                    None,
                    {},
                )
            levels, data = _draw_graph(graph, tree, graph_families, overlay, badges, height)
            serialized.append(data)
            drawings.append(instantiate_levels(levels, () if index else self._open_blocks))
        data = {
            "graphs": serialized,
            "overlays": [*map(_serialize_overlay, self.overlays.values())],
            "overlay": self.overlay,
            "openBlocks": sorted(self._open_blocks),
            "legend": legend,
        }
        pages = render_legend(shown.legend if shown else legend), render_pages(drawings)
        parts = [
            tag("div", *pages, class_="pages"),
            tag("div", *lanes, class_="lanes") if lanes else None,
            guide and tag("div", guide, class_="guide", hidden=True),
        ]
        tables = [
            self._analysis and render_table_section(self.table, "Ops"),
            bool(self._analysis and self._tree.blocks)
            and render_table_section(self.blocks.get_terminal_table(), "Blocks", link="block"),
        ]
        return join([tag("div", parts, data_graph=encode_json_attribute(data)), tables])


@render_result.register(GraphView)
def render_graph(graph: GraphView) -> Markup:
    return join([tag("p", graph.summary()), graph.render_panel()])


@render_result.register(BlockTable)
def render_blocks(blocks: BlockTable) -> Markup:
    table = render_table_section(blocks.get_terminal_table(), "Blocks", is_open=True)
    return join([tag("p", blocks.summary()), table])


def _draw_graph(
    graph: Graph,
    tree: BlockTree,
    families: Sequence[str],
    overlay: Overlay | None,
    badges: Mapping[Item, str],
    column_height: int,
) -> tuple[list[Level], dict[str, Any]]:
    """Return the levels of `graph`, and its data for the script."""
    summaries = [summarize_block(block, graph.ops, families) for block in tree.blocks]

    def get_style(item: Item) -> NodeStyle:
        index = item.index if isinstance(item, Block) else item
        if overlay:
            measure = overlay.blocks if isinstance(item, Block) else overlay
            return NodeStyle(measure.tones[index], measure.labels[index], badges.get(item))
        family = summaries[index].family if isinstance(item, Block) else families[index]
        return NodeStyle(family, None, badges.get(item))

    captions = [summary.caption for summary in summaries]
    levels = LevelDrawer(graph, tree, captions, get_style, column_height).draw_levels()
    return levels, {
        "name": shorten_text(graph.name, 40),
        "levels": [level._asdict() for level in levels],
        "blocks": [
            describe_block(tree, block, summary.family)
            for block, summary in zip(tree.blocks, summaries, strict=True)
        ],
        "ops": [describe_op(*pair) for pair in zip(graph.ops, families, strict=True)],
        "tensors": describe_tensors(graph.tensors),
    }


def _serialize_overlay(overlay: Overlay) -> dict[str, Any]:
    tones, labels, aggregation, top_ops, _ = overlay.blocks
    blocks = {"tones": tones, "labels": labels, "aggregation": aggregation, "topOps": top_ops}
    return overlay._asdict() | {"blocks": blocks}
