"""GraphEditor: use lists, dead-code elimination and finalization."""

import random
from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from workbench.errors import InvalidModelError
from workbench.graph import OFFLINE_PLAN_KEY, Graph, Network, Op, Signature, Tensor
from workbench.graph.editor import GraphEditor
from workbench.lowering.shape_inference import resize_inputs


def make_tensor(name, index=-1, **fields):
    return Tensor(index, name, (1,), np.dtype(np.int64), **fields)


def make_network(*op_specs, outputs):
    """Build a network with input `x` from specs such as "c = a b". An op is named as its output."""
    tensors = {"x": make_tensor("x", 0)}
    ops = []
    for spec in op_specs:
        name, _, *operands = spec.split()
        for tensor_name in (*operands, name):
            tensors.setdefault(tensor_name, make_tensor(tensor_name, len(tensors)))
        ops.append(Op(len(ops), "SUM", [tensors[n] for n in operands], [tensors[name]], name=name))
    graph = Graph("main", [*tensors.values()], ops, [tensors["x"]], [tensors[n] for n in outputs])
    signature = Signature("serve", 0, {"in": 0}, {n: tensors[n].index for n in outputs})
    return Network("tflite", [graph], metadata={OFFLINE_PLAN_KEY: b"plan"}, signatures=[signature])


def make_chain():
    return make_network("a = x", "b = a", "c = b", outputs="c")


def join_names(items):
    return " ".join(item.name for item in items)


def evaluate_signature(network):
    """Run the SUM ops on x = 1, each adding its "bias", and return the signature's outputs."""
    graph, (signature,) = network.main, network.signatures
    values = {signature.inputs["in"]: 1}
    for op in graph.ops:
        total = sum(values[tensor.index] for tensor in op.operands)
        values[op.outputs[0].index] = total + op.attributes.get("bias", 0)
    return {name: values[index] for name, index in signature.outputs.items()}


def take_snapshot(network):
    graph = network.main
    ops = [(op, op.index, [*op.inputs], [*op.outputs]) for op in graph.ops]
    tensors = [(tensor, tensor.index) for tensor in graph.tensors]
    return ops, tensors, [*graph.outputs], repr(network.signatures), dict(network.metadata)


def test_finalize_removes_dead_tensors_and_remaps_signatures():
    source = make_chain()
    editor = GraphEditor(source)
    editor.replace_all_uses(source.main.tensors[2], source.main.tensors[1])
    editor.eliminate_dead_ops()
    result = editor.finalize()
    assert join_names(result.main.tensors) == "x a c"
    assert [tensor.index for tensor in result.main.tensors] == [0, 1, 2]
    assert [op.index for op in result.main.ops] == [0, 1]
    assert result.signatures[0].outputs == {"c": 2}
    assert OFFLINE_PLAN_KEY not in result.metadata


def test_finalize_options_preserve_dead_tensors_and_indices():
    editor = GraphEditor(make_network("a = x", "b = x", outputs="b"))
    editor.eliminate_dead_ops()
    result = editor.finalize(keep_dead_tensors=True, keep_indices=True)
    assert join_names(result.main.tensors) == "x a b"
    assert [op.index for op in result.main.ops] == [1]


def test_finalize_rejects_use_of_removed_result():
    editor = GraphEditor(make_chain())
    editor.remove_ops(editor.graph.ops[:1])
    with pytest.raises(InvalidModelError, match=r"tensor 1 \(a\) is used, but no op writes it"):
        editor.finalize()


def test_finalize_accepts_tensor_that_source_never_writes():
    result = GraphEditor(make_network("a = x scratch", outputs="a")).finalize()
    assert join_names(result.main.tensors) == "x scratch a"


def test_finalize_rejects_non_topological_order():
    editor = GraphEditor(make_chain())
    editor.set_op_order(reversed(editor.graph.ops))
    with pytest.raises(InvalidModelError, match="out of order"):
        editor.finalize()


def test_editor_rejects_missing_and_repeated_ops():
    editor = GraphEditor(make_chain())
    first, second, _ = editor.graph.ops
    with pytest.raises(ValueError, match="3 ops once, got 3 entries for 2 ops"):
        editor.set_op_order([first, second, second])
    with pytest.raises(ValueError, match="already in the graph"):
        editor.insert_ops([first])
    editor.remove_ops([first])
    with pytest.raises(ValueError, match="not in the graph"):
        editor.insert_ops([], before=first)


def test_replace_ops_inserts_at_last_replaced_op():
    source = make_network("a = x", "b = x", "c = a b", "d = c", outputs="d")
    x, _, b, c, _ = source.main.tensors
    editor = GraphEditor(source)
    editor.replace_ops(source.main.ops[0:3:2], [Op(-1, "SUM", [x, b], [c], name="fused")])
    assert editor.get_producer(c).name == "fused"
    assert join_names(editor.finalize().main.ops) == "b fused d"


def test_replace_inputs_transfers_signature_name():
    editor = GraphEditor(make_chain())
    old, new = editor.graph.inputs[0], make_tensor("raw")
    editor.insert_ops([Op(-1, "SUM", [new], [old], {"bias": 5})], before=editor.graph.ops[0])
    editor.replace_inputs({old: new})
    result = editor.finalize()
    assert result.main.inputs == [new]
    assert evaluate_signature(result) == {"c": 6}


def test_set_inputs_and_outputs_cut_graph():
    editor = GraphEditor(make_chain())
    editor.set_inputs([editor.graph.tensors[1]])
    editor.set_outputs([editor.graph.tensors[2]])
    editor.eliminate_dead_ops()
    result = editor.finalize()
    assert (join_names(result.main.tensors), join_names(result.main.ops)) == ("a b", "b")
    assert result.signatures == [Signature("serve", 0, {}, {})]


def test_eliminate_dead_ops_preserves_side_effects_and_signature_outputs():
    source = make_network("a = x", "b = a", "c = x state", "d = x", "e = x", "f = x", outputs="f")
    source.main.ops[1].is_custom = True
    source.main.ops[2].operands[1].is_variable = True
    source.signatures[0].outputs["d"] = source.main.ops[3].outputs[0].index
    editor = GraphEditor(source)
    editor.eliminate_dead_ops()
    assert join_names(editor.graph.ops) == "a b c d f"
    editor.eliminate_dead_ops(is_required=lambda op: False)
    assert join_names(editor.graph.ops) == "d f"


def test_finalize_preserves_intermediates_and_quantization_tensors():
    source = make_network("a = x weights", outputs="a")
    (op,), weights = source.main.ops, source.main.tensors[1]
    scales, gate = make_tensor("scales", 3), make_tensor("gate", 4)
    source.main.tensors += [scales, gate]
    weights.data, weights.quantization_tensors = np.ones(1, np.int64), {"scales": scales}
    op.intermediates = [gate]
    editor = GraphEditor(source)
    editor.replace_ops([op], [replace(op, inputs=[op.inputs[0], replace(weights, name="new")])])
    graph = editor.finalize().main
    assert join_names(graph.tensors) == "x a scales gate new"
    assert graph.tensors[4].quantization_tensors == {"scales": graph.tensors[2]}
    assert graph.ops[0].intermediates == [graph.tensors[3]]
    assert (scales.index, gate.index) == (3, 4)


def test_editor_changes_only_selected_graph():
    source = make_network("a = x", "b = x", outputs="b")
    source.graphs.append(source.main.copy())
    source.signatures.append(Signature("second", 1, {"in": 0}, {"b": 2}))
    editor = GraphEditor(source, graph_index=1)
    editor.eliminate_dead_ops()
    result = editor.finalize()
    assert [join_names(graph.tensors) for graph in result.graphs] == ["x a b", "x b"]
    assert [signature.outputs for signature in result.signatures] == [{"b": 2}, {"b": 1}]


def insert_identity(editor, op, rng):
    old, new = rng.choice(op.operands), make_tensor("identity")
    first_consumer = next(other for other in editor.graph.ops if old in other.operands)
    editor.insert_ops([Op(-1, "SUM", [old], [new])], before=first_consumer)
    editor.replace_all_uses(old, new)


def split_op(editor, op, rng):
    partial, offset = make_tensor("partial"), rng.randrange(100)
    first = Op(-1, "SUM", op.operands, [partial], {"bias": op.attributes.get("bias", 0) + offset})
    editor.replace_ops([op], [first, Op(-1, "SUM", [partial], op.outputs, {"bias": -offset})])


def duplicate_op(editor, op, rng):
    duplicate = Op(-1, "SUM", op.operands, [make_tensor("duplicate")], op.attributes)
    editor.insert_ops([duplicate], before=op)
    editor.replace_all_uses(op.outputs[0], duplicate.outputs[0])


def shuffle_ops(editor, op, rng):
    priorities = {}
    for other in editor.graph.ops:
        producers = filter(None, map(editor.get_producer, other.operands))
        priorities[other] = max(map(priorities.get, producers), default=0) + rng.randint(1, 9)
    editor.set_op_order(sorted(priorities, key=priorities.get))


@pytest.mark.parametrize("seed", range(20))
def test_random_edits_preserve_results_and_invariants(seed):
    rng = random.Random(seed)
    names, specs = ["x"], []
    for index in range(12):
        specs.append(f"t{index} = {' '.join(rng.choices(names, k=rng.randint(1, 3)))}")
        names.append(f"t{index}")
    source = make_network(*specs, outputs=rng.sample(names[1:], 3))
    for op in source.main.ops:
        op.attributes["bias"] = rng.randrange(1000)
    snapshot, editor = take_snapshot(source), GraphEditor(source)

    for step in range(30):
        edit = rng.choice([insert_identity, split_op, duplicate_op, shuffle_ops])
        edit(editor, rng.choice(editor.graph.ops), rng)
        if step % 10 == 9:
            editor.eliminate_dead_ops()
        producers = editor.graph.get_producers()
        for tensor, consumers in editor.graph.get_consumers().items():
            assert editor.get_producer(tensor) is producers.get(tensor)
            assert set(editor.get_consumers(tensor)) == set(consumers)
    result = editor.finalize()

    graph = result.main
    assert evaluate_signature(result) == evaluate_signature(source)
    assert [tensor.index for tensor in graph.outputs] == [*result.signatures[0].outputs.values()]
    for items in (graph.tensors, graph.ops):
        assert [item.index for item in items] == list(range(len(items)))
    assert all(ops or tensor in graph.outputs for tensor, ops in graph.get_consumers().items())
    assert take_snapshot(source) == snapshot


def test_resize_inputs_preserves_tensor_indices_and_drops_offline_plan():
    builder = wb.Builder()
    source = builder.network(builder.relu(builder.input((1, 4)))).copy()
    source.main.tensors.insert(0, make_tensor("unused"))
    source.main.renumber()
    source.signatures, source.metadata = [], {OFFLINE_PLAN_KEY: b"plan"}
    result = resize_inputs(source, (2, 4))
    assert result.main.outputs[0].shape == (2, 4)
    assert join_names(result.main.tensors) == join_names(source.main.tensors)
    assert [tensor.index for tensor in result.main.tensors] == [0, 1, 2]
    assert not result.metadata
