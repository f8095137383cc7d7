from collections import Counter
from graphlib import TopologicalSorter

import pytest

import workbench as wb
from tests.support.block_graphs import (
    EMBEDDING_OP_COUNT,
    LAYER_OP_COUNT,
    make_named_network,
    make_random_scoped_network,
    make_transformer_network,
)
from tests.support.html_pages import make_network_from_edges, make_residual_network
from tests.support.hub import download_or_skip
from tests.support.shared import SHARED
from workbench.analysis.blocks import Block, build_block_tree, list_ops
from workbench.analysis.blocks.structure import MAX_CHILDREN, Repeat, find_tandem_repeats
from workbench.views.naming import get_op_families


def build_tree(network, is_grouped=True):
    families = get_op_families(network.format, network.main.ops)
    return build_block_tree(network.main, list(families.values()), is_grouped)


def list_top_blocks(tree):
    return [item for item in tree.items if isinstance(item, Block)]


def check_tree(network, tree):
    """Each op is in one place, levels are bounded, and no level has a cycle when collapsed."""
    graph = network.main
    assert sorted(list_ops(tree.items)) == list(range(len(graph.ops)))
    producers = graph.get_producers()
    for items in (tree.items, *(block.children for block in tree.blocks)):
        assert len(items) <= MAX_CHILDREN
        owners = {op: item for item in items for op in list_ops([item])}
        sorter = TopologicalSorter()
        for op, item in owners.items():
            sources = {producers[t].index for t in graph.ops[op].operands if t in producers}
            sorter.add(item, *{owners[source] for source in sources if source in owners} - {item})
        sorter.prepare()  # raises CycleError
    for block in tree.blocks:
        assert len(block.children) > 1 and block.name
        assert block in (block.parent.children if block.parent else tree.items)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_collapse_without_cycles(seed):
    network = make_random_scoped_network(seed, 20 + 15 * seed)
    tree = build_tree(network)
    check_tree(network, tree)
    assert len(tree.items) + len(network.main.inputs) + len(network.main.outputs) <= 30


@pytest.mark.parametrize(("op_count", "has_blocks"), [(0, False), (100, False), (101, True)])
def test_only_large_graphs_are_grouped_by_default(op_count, has_blocks):
    assert bool(build_tree(make_residual_network(op_count), None).blocks) == has_blocks


def test_scopes_become_nested_blocks():
    embeddings, *layers = list_top_blocks(build_tree(make_transformer_network(8)))
    assert embeddings.name == "embeddings"
    assert [layer.scope for layer in layers] == [f"encoder/layer.{index}" for index in range(8)]
    names = [child.name if isinstance(child, Block) else "op" for child in layers[0].children]
    assert names == ["attention", "op", "norm", "mlp", "op"]


@pytest.mark.parametrize("layer_count", [7, 12, 48, 200])
def test_layers_are_found_without_names(layer_count):
    tree = build_tree(make_transformer_network(layer_count, has_names=False))
    repeats = [block for block in tree.blocks if block.kind == "repeat"]
    starts = [EMBEDDING_OP_COUNT + LAYER_OP_COUNT * layer for layer in range(layer_count)]
    assert [block.ops for block in repeats] == [[*range(s, s + LAYER_OP_COUNT)] for s in starts]
    assert repeats[-1].name == f"repeat A.{layer_count}"
    assert len(tree.items) <= 16


def test_many_layers_are_named_by_their_range():
    names = [block.name for block in list_top_blocks(build_tree(make_transformer_network(48)))]
    assert names[:3] == ["embeddings", "layer.0 … 7", "layer.8 … 15"]


@pytest.mark.parametrize("has_names", [True, False])
def test_interleaved_branches_are_separated(has_names):
    """Four branches in breadth-first order, in which op `i` reads op `i - 4`."""
    types = ["CONV_2D", "RELU", "PAD", "MEAN", "TANH", "ABS", "EXP", "NEG"]
    ops = [(f"b{i % 4}/op{i}" * has_names, types[i // 4], [max(0, i - 3)]) for i in range(32)]
    tree = build_tree(make_named_network([*ops, ("", "CONCATENATION", [29, 30, 31, 32])]))
    assert [block.ops for block in list_top_blocks(tree)] == [[*range(i, 32, 4)] for i in range(4)]


def test_unnamed_and_constant_ops_join_their_scope():
    ops = [("", "DEQUANTIZE", [])] + [
        (f"s{i // 4}/op{i}", "ADD", [i + 1] if i else [0]) for i in range(16)
    ]
    ops[2] = ("tfl.quantize", "QUANTIZE", [2])
    ops[10][2].append(1)
    blocks = list_top_blocks(build_tree(make_named_network(ops)))
    assert [sorted(block.ops) for block in blocks[:3]] == [
        [1, 2, 3, 4],
        [5, 6, 7, 8],
        [0, 9, 10, 11, 12],
    ]


def test_segments_never_cut_a_residual_connection():
    network = make_network_from_edges([(i, i - 3 if i % 4 == 3 else i) for i in range(600)])
    tree = build_tree(network)
    check_tree(network, tree)
    assert {len(inputs) for inputs, _ in tree.boundaries} <= {1}


def test_find_tandem_repeats_returns_smallest_periods():
    assert find_tandem_repeats([9, *[1, 2, 3] * 4, 1, 8, 5, 5], 2) == [
        Repeat(1, 14, 3),
        Repeat(15, 17, 1),
    ]


@pytest.mark.whole
@pytest.mark.parametrize("has_names", [True, False])
def test_minilm_opens_as_its_six_layers(has_names):
    source = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
    download_or_skip(source)
    network = wb.load(source).network
    expected = [
        [op.index for op in network.main.ops if op.name.startswith(f"/encoder/layer.{layer}/")]
        for layer in range(6)
    ]
    for op in network.main.ops:
        op.name *= has_names
    tree = build_tree(network, None)
    assert [sorted(block.ops) for block in list_top_blocks(tree)[-6:]] == expected
    assert len(tree.items) <= 12


@pytest.mark.whole
def test_public_models_open_as_at_most_30_nodes():
    paths = [path for name in ("models", "field") for path in sorted((SHARED / name).glob("*"))]
    paths = [path for path in paths if path.suffix in (".tflite", ".onnx")]
    if not paths:
        pytest.skip("../shared is absent")
    kinds = Counter()
    for path in paths:
        network = wb.load(path).network
        tree = build_tree(network)
        check_tree(network, tree)
        assert len(tree.items) + len(network.main.inputs) + len(network.main.outputs) <= 30, path
        kinds.update(block.kind for block in tree.blocks)
    assert set(kinds) == {"scope", "repeat", "segment"}
