"""The card, graph, memory map and report of a file that Vela compiled."""

import re

import pandas as pd
import pytest

import workbench as wb
from tests.support.html_pages import Page, find_svg_marks, make_network_from_edges
from tests.support.random_graphs import RandomGraphBuilder
from tests.support.vela_files import compile_to_file, make_split_model
from workbench.analysis.report_data import ReportData
from workbench.views.amounts import format_size
from workbench.views.export import to_svg
from workbench.views.graph import GraphView
from workbench.views.graph.npu_layers import expand_npu_ops
from workbench.views.memory_map import render_memory_map
from workbench.views.sections.precompiled import render_precompiled_maps

# The forked child runs only Vela, which shares no lock with the other threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture(scope="module")
def classifier():
    """A convolution, a softmax and another convolution."""
    gen = RandomGraphBuilder(0)
    x = gen.b.softmax(gen.add_conv(gen.input(1, 6, 6, 4), 8, (3, 3)))
    return compile_to_file(wb.Model(gen.b.network(gen.add_conv(x, 4, (1, 1)))))


def render_svg(network, graph_index):
    return list(to_svg(GraphView(network)).values())[graph_index]


def collect_findings(model):
    profiles = [model.compile("reference").profile(runs=1)]
    data = ReportData(model.model_summary, model.plan(), ["reference"], profiles=profiles)
    data.problems["Diff"] = "It was not run."
    return {finding.question: finding for finding in data.findings()}


def test_report_says_where_each_op_runs():
    finding = collect_findings(compile_to_file(make_split_model()))["What fell back?"]
    expected = "On the NPU: ops 0, 2 ethos-u.\nOn the CPU: op 1 SPACE_TO_DEPTH."
    assert (finding.answer, finding.op) == (expected, 1)


def test_report_leads_with_the_npu_estimate(classifier):
    findings, description = collect_findings(classifier), classifier.precompiled
    first, second, *_ = findings["What is slowest?"].answer.splitlines()
    assert first.startswith(f"On ethos-u55-256: an estimated {description.cycles:,} cycles (")
    assert f"Slowest: layer {description.table['cycles (estimated)'].idxmax()} of op 0" in first
    assert second.startswith("On this computer")
    placement = findings["What fell back?"]
    assert placement.tone == "good" and placement.answer.endswith("No op runs on the CPU.")


def test_int32_layers_are_one_node_and_one_column(classifier):
    (_, graph), _ = expand_npu_ops(classifier.network)
    table = classifier.precompiled.table
    [group] = [op for op in graph.ops if op.type == "int32 arithmetic"]
    indices = list(group.layer_indices)
    assert set(table.index[table["dtype"] == "int32"]) < set(indices) and len(graph.ops) < 8
    assert [index for op in graph.ops for index in op.layer_indices] == table["layer"].tolist()
    assert group.attributes["cycles (estimated)"] == table["cycles (estimated)"][indices].sum()
    assert group.outputs == graph.ops[group.index + 1].inputs and len(group.inputs) == 2
    assert f'"index">{len(table) - 1}<' in render_svg(classifier.network, 1)
    [figure] = Page(render_precompiled_maps(classifier.precompiled)).figures
    last_column = max(int(mark.get("data-last")) for mark in find_svg_marks(figure, "block"))
    assert last_column == len(graph.ops) - 1


def test_graph_never_truncates_the_cycles_of_a_layer():
    gen = RandomGraphBuilder(0)
    x = gen.b.tanh(gen.add_conv(gen.input(1, 16, 16, 8), 16, (3, 3)))
    svg = render_svg(compile_to_file(wb.Model(gen.b.network(x))).network, 1)
    assert ">LUT<" in svg and "k cycles (estimate)" in svg and "…" not in svg


def test_graph_never_truncates_a_dimension():
    network = make_network_from_edges([(0, 0)])
    network.main.tensors[0].shape = (1000,) * 7
    assert re.search(">(1000×)+…<", render_svg(network, 0))


def test_memory_map_separates_consecutive_in_place_buffers():
    common = {"name": "y", "kind": "activation", "offset": 0, "bytes": 64, "reuses": "x"}
    buffers = pd.DataFrame([common | {"first_op": op, "last_op": op + 1} for op in (0, 2)])
    [figure] = Page(render_memory_map("SRAM", buffers, ["ADD"] * 4, [64] * 4, [])).figures
    first, second = find_svg_marks(figure, "over")
    assert float(second.get("x")) - float(first.get("x")) - float(first.get("width")) > 2


def test_card_shows_each_size_once(classifier):
    text = Page(classifier._repr_html_()).text
    assert text.count(format_size(classifier.precompiled.flash)) == 1
    assert "SRAM for tensors" in text and "Activations" not in text
    assert "bytes of weights" not in classifier.model_summary.summary()


def test_plan_shows_no_tensor_index_for_a_scratch_buffer(classifier):
    html = classifier.plan()._repr_html_()
    assert "scratch 0 of op 0" in html and ">-1<" not in html
