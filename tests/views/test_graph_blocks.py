"""Blocks in the graph view, without a browser: geometry, measures, tables and export."""

import random
import re
from itertools import combinations
from xml.etree import ElementTree

import pytest

import workbench as wb
from tests.support.block_graphs import make_random_scoped_network, make_transformer_network
from tests.support.html_pages import MARKUP_NAMES, Page, get_svg_texts, make_residual_network
from tests.support.shared import SHARED
from workbench.views.export import to_svg
from workbench.views.graph import GraphView


def parse_export(graph):
    return ElementTree.fromstring(to_svg(graph)["graph.svg"])


def iterate_marks(element, x=0, y=0):
    """Yield each <g> that has a class, with its absolute origin."""
    for child in element.findall("{*}g"):
        dx, dy = map(int, re.findall(r"-?\d+", child.get("transform", "0 0")))
        if child.get("class"):
            yield child, x + dx, y + dy
        else:
            yield from iterate_marks(child, x + dx, y + dy)


def collect_boxes(figure):
    """Return (mark, left, top, right, bottom) for each node, port and frame."""
    return [
        (mark, x, y, x + int(mark[0].get("width")), y + int(mark[0].get("height")))
        for mark, x, y in iterate_marks(figure)
        if "edge" not in mark.get("class")
    ]


def is_inside(inner, outer):
    return (
        outer[0] <= inner[0]
        and outer[1] <= inner[1]
        and inner[2] <= outer[2]
        and inner[3] <= outer[3]
    )


def is_disjoint(a, b):
    return a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


@pytest.mark.parametrize("seed", range(8))
def test_any_open_blocks_nest_without_overlap(seed):
    graph = GraphView(make_random_scoped_network(seed, 40 + 12 * seed), blocks=True)
    table = graph.blocks.table
    opened = random.Random(seed).sample(range(len(table)), 1 + len(table) * seed // 8)
    figure = parse_export(graph.open_blocks(*opened))
    boxes = collect_boxes(figure)
    frames = {int(m.get("data-block")): box for m, *box in boxes if "expanded" in m.get("class")}
    assert set(opened) <= set(frames)
    bounds = 0, 0, int(figure.get("width")), int(figure.get("height"))
    shown_ops = []
    for mark, *box in boxes:
        assert is_inside(box, bounds)
        if mark.get("data-op") or "collapsed" in mark.get("class"):
            ops = (
                [int(op)]
                if (op := mark.get("data-op"))
                else table["ops"][int(mark.get("data-block"))]
            )
            shown_ops += ops
            for block, frame in frames.items():
                assert (
                    is_inside(box, frame)
                    if ops[0] in table["ops"][block]
                    else is_disjoint(box, frame)
                )
    assert sorted(shown_ops) == list(range(len(graph.network.main.ops)))
    nodes = [box for mark, *box in boxes if "expanded" not in mark.get("class")]
    assert all(is_disjoint(a, b) for a, b in combinations(nodes, 2))
    # Each arrow's tip touches the top of a box.
    for mark, x, y in iterate_marks(figure):
        for tip in mark.findall("{*}path[@class='tip']"):
            dx, dy = map(int, re.findall(r"-?\d+", tip.get("d"))[:2])
            assert any(
                top == y + dy and left <= x + dx <= right for _, left, top, right, _ in boxes
            )


def test_open_blocks_takes_names_scopes_and_indices():
    graph = GraphView(make_transformer_network())

    def list_open_names(view):
        frames = [
            mark
            for mark, *_ in collect_boxes(parse_export(view))
            if "expanded" in mark.get("class")
        ]
        return [get_svg_texts(frame)[0] for frame in frames]

    assert list_open_names(graph.open_blocks("encoder/layer.2/mlp")) == ["layer.2", "mlp"]
    assert list_open_names(graph.open_blocks("layer.1").open_blocks(0)) == ["embeddings", "layer.1"]
    assert len(list_open_names(graph.open_blocks())) == len(graph.blocks.table)
    assert list_open_names(graph) == []
    for key in ("layer.99", 999, True, ""):
        with pytest.raises(wb.InputError, match="block must be an index, a name or a scope"):
            graph.open_blocks(key)
    with pytest.raises(wb.InputError, match="blocks must be True, False or None"):
        GraphView(graph.network, blocks="yes")


def test_block_names_stay_text():
    network = make_transformer_network()
    for op in network.main.ops:
        op.name = op.name.replace("layer.0", MARKUP_NAMES[0]).replace("layer.1", "<1+2>${x}")
    texts = get_svg_texts(parse_export(GraphView(network).open_blocks()))
    assert "<1+2>${x}" in texts and any(text.endswith("onerror=alert(1)>") for text in texts)


def test_block_table_aggregates_each_measure():
    model = wb.load("mobilenet.tflite")
    dump = dict(model.run(backend="reference", capture=True).tensors)
    name = model.network.main.ops[5].outputs[0].name
    dump[name] = dump[name] ^ 64
    diff = model.diff(backends="reference", against=dump)
    profile, plan = model.compile("reference").profile(runs=1), model.plan()
    fit = model.check_fit("cortex-m4")
    graph = model.graph("time", profile=profile, diff=diff, plan=plan, fit=fit, blocks=True)
    rows = graph.blocks.table.to_dict("records")
    overlays = {
        overlay["key"]: overlay["blocks"] for overlay in Page(graph._repr_html_()).graph["overlays"]
    }
    assert len(rows) > 1
    for row in rows:
        ops, block = row["ops"], row["block"]
        assert row["macs"] == model.ops["macs"][ops].sum()
        assert row["weight_bytes"] == model.ops["weight_bytes"][ops].sum()
        assert row["time (ms)"] == pytest.approx(profile.table["time (ms)"][ops].sum())
        assert row["cycles (estimated)"] == pytest.approx(
            sum(fit.typical_op_cycles[op] for op in ops)
        )
        assert row["peak_live_bytes"] == max(plan.live_bytes[op] for op in ops)
        assert row["max_own_steps"] == diff.table["own_steps"][ops].max()
        assert row["differing_ops"] == (diff.table["verdict"][ops] == "differs").sum()
        assert (
            (row["verdict"] == "differs")
            == (overlays["error"]["tones"][block] == "bad")
            == (row["differing_ops"] > 0)
        )
        assert overlays["time"]["topOps"][block] == profile.table["time (ms)"][ops].idxmax()
        assert overlays["time"]["labels"][block].startswith(
            f"Σ {profile.format_duration(row['time (ms)'] / 1e3)}"
        )
    faulty = rows[graph.table["block"][5]]
    assert 5 in faulty["ops"] and faulty["verdict"] == "differs"
    assert "differs" in get_svg_texts(parse_export(graph))  # the closed block's badge
    assert "at the top level" in Page(graph.blocks._repr_html_()).text


def test_block_counts_fallbacks():
    model = wb.load("mobilenet_float.tflite")
    schedule = model.compile("npu").schedule
    graph = model.graph("placement", schedule=schedule, blocks=True)
    first = graph.blocks.table.iloc[0]
    count = len(set(schedule.fallbacks["op"]) & set(first["ops"]))
    assert first["fallback_ops"] == count > 0
    assert f"{count} of {first['op_count']} fell back" in get_svg_texts(parse_export(graph))


def test_small_graph_has_no_blocks():
    graph = wb.load("mobilenet.tflite").graph()
    assert graph.blocks.table.empty and "block" not in graph.table
    assert "blocks=True" in repr(graph.blocks)


@pytest.mark.whole
def test_page_size_is_linear():
    small, large = (len(GraphView(make_residual_network(n)).render_panel()) for n in (2100, 6300))
    assert large < 3.3 * small


@pytest.mark.whole
def test_yolox_opens_as_at_most_30_nodes():
    path = SHARED / "field/openmv_yolox_nano_coco_256.tflite"
    if not path.exists():
        pytest.skip("../shared is absent")
    graph = wb.load(path).graph()
    assert 10 <= len(collect_boxes(parse_export(graph))) <= 30
    assert graph.blocks.table.query("parent.isna()")["macs"].sum() == graph.table["macs"].sum()
