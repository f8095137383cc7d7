"""Subgraph extraction: the backward slice of some tensors, up to some others, in any format."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from workbench.data.labels import remove_labels
from workbench.errors import InputError
from workbench.graph import Graph, Network, Op, Tensor
from workbench.graph.editor import GraphEditor
from workbench.graph.op_traits import OpFamily, OpKind
from workbench.lowering.registry import FORMATS
from workbench.transforms.plan_remapping import remap_offline_plan
from workbench.utils.formatting import shorten_name
from workbench.utils.messages import format_option_name

TensorSelector = str | int | Tensor | Op
Selection = TensorSelector | Iterable[TensorSelector] | None
_ItemIndex = dict[str | Tensor | Op, list[Tensor | Op]]
_MAX_LISTED_TENSORS = 6


class Extraction(NamedTuple):
    network: Network
    has_same_inputs: bool
    has_same_classes: bool  # an output is one of the source's, or holds its logits


def extract_subgraph(network: Network, inputs: Selection, outputs: Selection) -> Extraction:
    """Return the part of the main graph that computes `outputs` from `inputs`.

    The ops that update the state which that part reads are kept, so that it gives the source's
    values over any sequence of runs.

    Raises:
        InputError: A selector is unknown or ambiguous, or `inputs` do not determine `outputs`.
    """
    graph = network.main
    if inputs is None and outputs is None:
        raise InputError(
            f"Say where to cut: give {format_option_name('inputs')}, "
            f"{format_option_name('outputs')} or both, as tensor names or op indices."
        )
    computed = _find_computed_tensors(network)
    new_inputs = graph.inputs if inputs is None else _select(graph, computed, inputs, "inputs")
    new_outputs = graph.outputs if outputs is None else _select(graph, computed, outputs, "outputs")
    live_ops, state_keys = _find_live_ops(network, graph, new_inputs, new_outputs, set())
    used_tensors = {*new_outputs, *(tensor for op in live_ops for tensor in op.operands)}
    if inputs is None:
        new_inputs = [tensor for tensor in new_inputs if tensor in used_tensors]
    else:
        _check_cut(graph, live_ops, used_tensors, new_inputs, new_outputs)

    editor = GraphEditor(network)
    editor.remove_ops(op for op in graph.ops if op not in live_ops)
    editor.set_inputs(new_inputs)
    editor.set_outputs(new_outputs)
    for tensor in editor.graph.inputs:
        tensor.is_shape_hint = False
    result = _prune_initializers(editor.finalize(), state_keys)
    _remove_unreachable_graphs(result)
    _complete_signatures(result)
    input_positions = {tensor: position for position, tensor in enumerate(graph.inputs)}
    input_origins = [input_positions.get(tensor) for tensor in new_inputs]
    output_positions = _map_equivalent_outputs(network)
    output_origins = [output_positions.get(tensor) for tensor in new_outputs]
    FORMATS[network.format].remap_interface(network, result, input_origins, output_origins)
    has_same_classes = any(origin is not None for origin in output_origins)
    if not has_same_classes:
        remove_labels(result)
    result = remap_offline_plan(network, editor, result)
    return Extraction(result, new_inputs == graph.inputs, has_same_classes)


def _find_computed_tensors(network: Network) -> set[Tensor]:
    """Return the tensors of the main graph whose values can differ between runs."""
    get_traits, computed = FORMATS[network.format].get_op_traits, set(network.main.inputs)
    for op in network.main.ops:
        if get_traits(op).kind is OpKind.RANDOM or any(
            tensor in computed or tensor.is_variable or tensor.is_resource for tensor in op.operands
        ):
            computed.update(op.outputs)
    return {tensor for tensor in computed if not (tensor.is_variable or tensor.is_resource)}


def _select(graph: Graph, computed: set[Tensor], selection: Selection, side: str) -> list[Tensor]:
    """Return the tensors that `selection` names. An op stands for its own inputs or outputs."""
    option = format_option_name(side)
    is_many = isinstance(selection, Iterable) and not isinstance(selection, str)
    selectors = list(selection) if isinstance(selection, Iterable) and is_many else [selection]
    if not selectors:
        raise InputError(f"{option} is empty. Give tensor names or op indices, or omit it.")
    tensors: list[Tensor] = []
    items_by_key = _index_items(graph)
    for selector in selectors:
        item = _find_item(graph, items_by_key, selector, option)
        candidates = [item] if isinstance(item, Tensor) else item.outputs
        candidates = item.operands if isinstance(item, Op) and side == "inputs" else candidates
        if computed.isdisjoint(candidates):
            raise InputError(
                f"{option} contains {selector!r}, which gives only constants or variables. "
                "Cut at a tensor that is computed from the model's inputs."
            )
        tensors += [tensor for tensor in candidates if tensor in computed]
    return list(dict.fromkeys(tensors))


def _index_items(graph: Graph) -> _ItemIndex:
    """Return each tensor and op under itself and its name. A tensor's name hides an op's."""
    ops: _ItemIndex = {}
    tensors: _ItemIndex = {}
    items: list[Tensor | Op] = [*graph.tensors, *graph.ops]
    for item in items:
        for key in (item, item.name):
            (ops if isinstance(item, Op) else tensors).setdefault(key, []).append(item)
    return ops | tensors


def _find_item(
    graph: Graph, items_by_key: _ItemIndex, selector: object, option: str
) -> Tensor | Op:
    if isinstance(selector, int | np.integer) and not isinstance(selector, bool):
        if not -len(graph.ops) <= selector < len(graph.ops):
            raise InputError(
                f"{option} contains op {selector}, but the ops are 0 to {len(graph.ops) - 1}."
            )
        return graph.ops[selector]
    items = items_by_key.get(selector, []) if isinstance(selector, str | Tensor | Op) else []
    if len(items) == 1:
        return items[0]
    if items:
        raise InputError(f"{len(items)} tensors or ops are named {selector!r}. Give an op's index.")
    names = [tensor.name for tensor in graph.tensors] + [op.name for op in graph.ops]
    suggestions = get_close_matches(str(selector), names, n=1)
    advice = f"Did you mean {suggestions[0]!r}?" if suggestions else "See the model's ops."
    raise InputError(f"{option} contains {selector!r}, which is no tensor, op or index. {advice}")


def _collect_state_keys(network: Network, graph: Graph) -> dict[Op, set[Hashable]]:
    """Return the variables that each op of `graph` accesses, also through its subgraphs."""
    handles = {t: op for op in graph.ops for t in op.outputs if t.is_resource}
    keys: dict[Op, set[Hashable]] = {}
    for op in graph.ops:
        keys[op] = {tensor.name or tensor for tensor in op.operands if tensor.is_variable}
        keys[op] |= {repr(handles[t].attributes) for t in op.operands if t in handles}
        for index in op.subgraphs.values():
            keys[op].update(*_collect_state_keys(network, network.graphs[index]).values())
    return keys


def _find_live_ops(
    network: Network,
    graph: Graph,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    state_keys: set[Hashable],
) -> tuple[set[Op], set[Hashable]]:
    """Return the ops and variables on which `outputs` and `state_keys` depend, up to `inputs`."""
    keys_by_op = _collect_state_keys(network, graph)
    writers: dict[Hashable, list[Op]] = {t: [op] for t, op in graph.get_producers().items()}
    writers |= {tensor: [] for tensor in inputs}
    for op, keys in keys_by_op.items():
        is_read_only = op.outputs and not op.subgraphs and len(op.operands) == 1
        for key in () if is_read_only else keys:
            writers.setdefault(key, []).append(op)
    live_ops: set[Op] = set()
    live_keys, worklist = set(state_keys), [*outputs, *state_keys]
    while worklist:
        for op in writers.pop(worklist.pop(), ()):
            read_keys = set() if _is_initializer(op) else keys_by_op[op]
            worklist += [] if op in live_ops else [*op.operands, *read_keys]
            live_ops.add(op)
            live_keys |= read_keys
    return live_ops, live_keys


def _is_initializer(op: Op) -> bool:
    """Return whether `op` only runs a subgraph for its effect on variables, as CALL_ONCE does."""
    return bool(op.subgraphs) and not (op.operands or op.outputs)


def _check_cut(
    graph: Graph,
    live_ops: set[Op],
    used_tensors: set[Tensor],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
) -> None:
    option = format_option_name("inputs")
    if unused := [tensor for tensor in inputs if tensor not in used_tensors]:
        raise InputError(
            f"No output depends on {_list_names(unused)}. "
            f"Remove it from {option}, or cut the outputs later."
        )
    if unknown := [tensor for tensor in inputs if not tensor.shape_known]:
        raise InputError(f"The shape of {_list_names(unknown)} is not known. Cut somewhere else.")
    # The tensors before the cut are those that need an input of the source and no new input.
    after, before = set(inputs), set(graph.inputs) - set(inputs)
    crossing: list[Tensor] = []
    for op in (op for op in graph.ops if op in live_ops):
        if not after.isdisjoint(op.operands) or not op.outputs:
            crossing += [tensor for tensor in op.operands if tensor in before]
            after.update(op.outputs)
        elif not before.isdisjoint(op.operands):
            before.update(tensor for tensor in op.outputs if tensor not in after)
    crossing += [tensor for tensor in outputs if tensor in before]
    # An op that only updates a variable may need an input of the source, too.
    if crossing := crossing or [t for t in graph.inputs if t in before and t in used_tensors]:
        raise InputError(
            f"The subgraph also needs {_list_names(crossing)}, from before the cut. "
            f"Add that to {option}, or cut where the graph has one path."
        )
    for op in live_ops:
        if written := [tensor for tensor in op.outputs if tensor in inputs]:
            raise InputError(
                f"{_list_names(written)} cannot be an input, as {op} writes it together with "
                "a tensor that the subgraph needs. Cut at all of that op's outputs."
            )


def _list_names(tensors: Sequence[Tensor]) -> str:
    names = [repr(shorten_name(tensor.name, 200)) for tensor in dict.fromkeys(tensors)]
    rest_count = len(names) - _MAX_LISTED_TENSORS
    return ", ".join(names[:_MAX_LISTED_TENSORS]) + f" and {rest_count} more" * (rest_count > 0)


def _prune_initializers(network: Network, state_keys: set[Hashable]) -> Network:
    """Remove the initialization of each variable that is not in `state_keys`."""
    for op in filter(_is_initializer, network.main.ops):
        for index in op.subgraphs.values():
            graph, editor = network.graphs[index], GraphEditor(network, index)
            live_ops, _ = _find_live_ops(network, graph, (), graph.outputs, state_keys)
            editor.remove_ops(op for op in graph.ops if op not in live_ops)
            network = editor.finalize()
    return network


def _remove_unreachable_graphs(network: Network) -> None:
    """Remove the graphs that the main graph never calls, other entry points among them."""
    indices = [0]
    new_indices = {0: 0}
    for index in indices:
        for op in network.graphs[index].ops:
            for callee in op.subgraphs.values():
                if callee not in new_indices:
                    new_indices[callee] = len(indices)
                    indices.append(callee)
            op.subgraphs = {role: new_indices[callee] for role, callee in op.subgraphs.items()}
    network.graphs = [network.graphs[index] for index in indices]
    network.signatures = [signature for signature in network.signatures if signature.graph == 0]


def _complete_signatures(network: Network) -> None:
    """Add the new inputs and outputs to each signature, under their tensor names."""

    def add_names(indices: dict[str, int], tensors: Sequence[Tensor]) -> dict[str, int]:
        result = dict(indices)
        for tensor in (tensor for tensor in tensors if tensor.index not in indices.values()):
            is_available = tensor.name and tensor.name not in result
            result[tensor.name if is_available else f"tensor_{tensor.index}"] = tensor.index
        return result

    graph = network.main
    network.signatures = [
        replace(
            signature,
            inputs=add_names(signature.inputs, graph.inputs),
            outputs=add_names(signature.outputs, graph.outputs),
        )
        for signature in network.signatures
    ]


def _map_equivalent_outputs(network: Network) -> dict[Tensor, int]:
    """Map each output, and the inputs of its last activations and conversions, to its position."""
    get_traits, graph = FORMATS[network.format].get_op_traits, network.main
    positions = {tensor: position for position, tensor in enumerate(graph.outputs)}
    for op in reversed(graph.ops):
        traits = get_traits(op)
        keeps_order = traits.family in (OpFamily.ACTIVATION, OpFamily.CONVERSION)
        if (keeps_order or traits.kind is OpKind.RESHAPE) and op.operands and op.outputs:
            source, result = op.operands[0], op.outputs[0]
            if result in positions and source.size == result.size:
                positions.setdefault(source, positions[result])
    return positions
