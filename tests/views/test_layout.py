import random
from itertools import combinations

import pytest

from workbench.views.graph.layout import COLUMN_HEIGHT, NODE_HEIGHT, TensorEdge, lay_out

NODE_SIZE = 168, NODE_HEIGHT


def make_random_edges(seed, count):
    rng = random.Random(seed)
    wires = [TensorEdge(node, []) for node in range(count)]
    for node in range(1, count):
        reach = rng.choice([1, 2, 6, node])
        for source in {rng.randrange(max(0, node - reach), node) for _ in range(rng.randint(0, 3))}:
            wires[source].targets.append(node)
    return [(rng.choice([168, 200, 290]), NODE_HEIGHT) for _ in range(count)], wires


@pytest.mark.parametrize("seed", range(20))
def test_layout_has_no_overlap_and_routes_every_edge(seed):
    sizes, wires = make_random_edges(seed, 5 + 6 * seed)
    layout = lay_out(sizes, wires, input_count=1)
    for a, b in combinations(layout.nodes, 2):
        assert abs(a.x - b.x) >= (a.width + b.width) / 2 or abs(a.y - b.y) >= NODE_HEIGHT
    for node in layout.nodes:
        assert node.width / 2 <= node.x <= layout.column_edges[-1] - node.width / 2
        assert 0 < node.y < max(layout.column_heights) - NODE_HEIGHT
    reached = [{layout.nodes[wire.source]} for wire in wires]
    for link in (link for row in layout.links for link in row):
        assert link.upper in reached[link.wire]
        assert link.lower.y > link.upper.y or link.upper in layout.wraps
        reached[link.wire].add(link.lower)
    for index, wire in enumerate(wires):
        drawn = {t for t in wire.targets if index not in layout.stubs.get(t, ())}
        nodes = {cell for cell in reached[index] if cell.is_node}
        assert nodes == {layout.nodes[node] for node in (wire.source, *drawn)}


def test_chain_wraps_into_straight_columns():
    layout = lay_out(
        [NODE_SIZE] * 70, [TensorEdge(node, [node + 1]) for node in range(69)], input_count=1
    )
    assert len({node.x for node in layout.nodes}) == len(layout.column_edges) - 1 == 8
    assert max(layout.column_heights) < 1.3 * COLUMN_HEIGHT


def test_layout_removes_avoidable_crossings():
    pairs = [(0, 1), (0, 2), (0, 3), (3, 4), (1, 5), (2, 6), (6, 7), (4, 8), (5, 9)]
    layout = lay_out(
        [NODE_SIZE] * 10, [TensorEdge(source, [target]) for source, target in pairs], input_count=1
    )
    for row in layout.links:
        for a, b in combinations(row, 2):
            assert (a.upper.x - b.upper.x) * (a.lower.x - b.lower.x) >= 0


def test_input_is_ranked_just_above_its_consumer():
    wires = [TensorEdge(0, [2]), TensorEdge(1, [4]), TensorEdge(2, [3]), TensorEdge(3, [4])]
    nodes = lay_out([NODE_SIZE] * 5, wires, input_count=2).nodes
    assert nodes[1].row == nodes[4].row - 1


def test_virtual_node_count_is_linear():
    count = 2000
    wires = [TensorEdge(node, [node + 1, count]) for node in range(count - 1)]
    layout = lay_out(
        [NODE_SIZE] * (count + 1), [*wires, TensorEdge(count - 1, [count])], input_count=1
    )
    assert sum(map(len, layout.links)) < 12 * count
    assert len(layout.stubs[count]) > count / 2
