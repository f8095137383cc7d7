"""Match the tensors of two versions of one network, such as its float and its int8 model."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from workbench.analysis.diff.branch_matching import BranchCandidates, find_nearest_op
from workbench.graph import Network, Op, Shape, Tensor
from workbench.lowering.registry import FORMATS
from workbench.utils.formatting import format_count

TensorMap = dict[Tensor, Tensor]


def match_tensors(network: Network, reference: Network, trusts_names: bool = False) -> TensorMap:
    """Map the activations of the main graph of `network` to those of `reference`.

    Inputs and outputs match by position, other tensors by the ops between them, else by name.
    Names come last because TFLite's converter renumbers them on each export, so one name can mean
    two tensors. With `trusts_names`, they come first, and count between ops of any types.
    """
    graph, reference_graph = network.main, reference.main
    get_traits, get_reference_traits = (
        FORMATS[side.format].get_op_traits for side in (network, reference)
    )
    tensor_map = {
        **_match_interface(graph.inputs, reference_graph.inputs),
        **_match_interface(graph.outputs, reference_graph.outputs),
    }
    producers, reference_producers = graph.get_producers(), reference_graph.get_producers()

    def can_match_by_name(op: Op, reference_op: Op) -> bool:
        return (
            op.type == reference_op.type
            or get_traits(op).inherits_name
            or get_reference_traits(reference_op).inherits_name
        )

    reference_by_name = _index_by_unique_name(reference)
    name_matches = {
        tensor: match
        for name, tensor in _index_by_unique_name(network).items()
        if (match := reference_by_name.get(name)) and _has_compatible_shape(tensor, match)
        if trusts_names or can_match_by_name(producers[tensor], reference_producers[match])
    }
    tensor_map = name_matches | tensor_map if trusts_names else tensor_map
    _propagate_matches(network, reference, tensor_map, name_matches)
    # An op's result matches the reference op's result, not a quantized copy of that result.
    reference_sources = find_qdq_sources(reference)
    for tensor, match in tensor_map.items():
        if tensor in producers and not get_traits(producers[tensor]).is_qdq:
            tensor_map[tensor] = reference_sources.get(match, match)
    return tensor_map


def _match_interface(tensors: list[Tensor], reference_tensors: list[Tensor]) -> TensorMap:
    """Match inputs or outputs by name if both sides have the same names, else by position."""
    by_name = {tensor.name: tensor for tensor in reference_tensors}
    has_same_names = len(by_name) == len(tensors) and all(t.name in by_name for t in tensors)
    matches = [by_name[tensor.name] for tensor in tensors] if has_same_names else reference_tensors
    return {a: b for a, b in zip(tensors, matches, strict=False) if _has_compatible_shape(a, b)}


def find_interface_mismatches(
    network: Network, reference: Network, tensor_map: TensorMap
) -> Iterator[str]:
    """Describe the inputs and outputs that are missing, moved or different in `reference`."""
    sources = find_qdq_sources(network) | find_qdq_sources(reference)
    sides = (network, reference)
    for role in ("input", "output"):
        tensors, reference_tensors = (getattr(side.main, f"{role}s") for side in sides)
        if len(tensors) != len(reference_tensors):
            yield (
                f"{network.name} has {format_count(len(tensors), role)}, but the other model "
                f"({reference.name}) has {len(reference_tensors)}."
            )
        reference_sources = [sources.get(tensor, tensor) for tensor in reference_tensors]
        positions, reference_positions = (_get_signature_positions(side, role) for side in sides)
        moved = {
            index: reference_positions[name]
            for name, index in positions.items()
            if reference_positions.get(name, index) != index
        }
        for index, tensor in enumerate(tensors[: len(reference_tensors)]):
            match = tensor_map.get(tensor)
            source, expected_source = match and sources.get(match, match), reference_sources[index]
            label = f"{role.capitalize()} {index} ({tensor.name})"
            if source is not expected_source and source in reference_sources:
                moved[index] = reference_sources.index(source)
            if index in moved:
                yield f"{label} is {role} {moved[index]} of the other model ({reference.name})."
            elif match is None or source is not expected_source:
                yield f"{label} does not match the other model's, {reference_tensors[index]}."
            elif tensor.data is not None and not _has_constant_value(
                reference_sources[index], tensor
            ):
                yield f"{label} is a constant, and differs in {reference.name}."


def _get_signature_positions(network: Network, role: str) -> dict[tuple[str, str], int]:
    """Return the position of each named input or output of the main graph's signatures."""
    tensors = getattr(network.main, f"{role}s")
    positions = {tensor.index: position for position, tensor in enumerate(tensors)}
    return {
        (signature.key, name): positions[index]
        for signature in network.signatures
        if network.graphs[signature.graph] is network.main
        for name, index in getattr(signature, f"{role}s").items()
        if index in positions
    }


def _has_constant_value(tensor: Tensor, constant: Tensor) -> bool:
    """Return whether `tensor` has the real values of `constant`, within the larger scale."""
    if tensor.data is None or constant.data is None:
        return False
    sides = (tensor, constant)
    atol = max((side.quantization.scales.max() for side in sides if side.quantization), default=0)
    values = tensor.dequantize(tensor.data).ravel(), constant.dequantize(constant.data).ravel()
    return tensor.size == constant.size and np.allclose(*values, rtol=0, atol=atol)


def _has_compatible_shape(tensor: Tensor, other: Tensor) -> bool:
    """Compare shapes, ignoring dynamic dimensions, for which a file may store any size."""
    shape, other_shape = (side.signature or side.shape for side in (tensor, other))
    return squeeze_shape(tensor.shape) == squeeze_shape(other.shape) or (
        len(shape) == len(other_shape)
        and all(a == b or -1 in (a, b) for a, b in zip(shape, other_shape, strict=True))
    )


def squeeze_shape(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _index_by_unique_name(network: Network) -> dict[str, Tensor]:
    """Return the non-constant op results whose name no other one has, by name."""
    sources = find_qdq_sources(network)
    results = [
        t for op in network.main.ops for t in op.outputs if not sources.get(t, t).is_constant
    ]
    counts = Counter(tensor.name for tensor in results)
    by_name = {t.name: t for t in results if t.name and counts[t.name] == 1}
    # A QLinear op's output is "x_quantized" where the float op's was "x".
    return by_name | {
        name.removesuffix("_quantized"): tensor
        for name, tensor in by_name.items()
        if name.endswith("_quantized") and tensor.quantization
    }


def _propagate_matches(
    network: Network, reference: Network, tensor_map: TensorMap, name_matches: TensorMap
) -> None:
    """Extend `tensor_map` through ops with the same type, output shapes and matched inputs.

    The search skips quantize and dequantize ops, which a converter adds or removes freely.
    """
    sources, reference_sources = find_qdq_sources(network), find_qdq_sources(reference)

    def get_activations(op: Op, qdq_sources: TensorMap) -> list[Tensor]:
        operands = (qdq_sources.get(tensor, tensor) for tensor in op.operands)
        return [tensor for tensor in operands if tensor.data is None and not tensor.is_variable]

    def make_key(op: Op, inputs: list[Tensor | None]) -> object:
        shapes = tuple(squeeze_shape(tensor.shape) for tensor in op.outputs)
        return op.type, frozenset(inputs), shapes

    source_map = {sources.get(a, a): reference_sources.get(b, b) for a, b in tensor_map.items()}
    matched = set(source_map.values())
    ops_by_key: dict[object, list[Op]] = {}
    for op in get_compute_ops(reference):
        if matched.isdisjoint(op.outputs):
            key = make_key(op, list(get_activations(op, reference_sources)))
            ops_by_key.setdefault(key, []).append(op)
    all_sources, producers = sources | reference_sources, reference.main.get_producers()
    branches = {key: BranchCandidates(ops, all_sources, matched) for key, ops in ops_by_key.items()}
    for op in get_compute_ops(network):
        key = make_key(op, [source_map.get(t) for t in get_activations(op, sources)])
        candidates = [
            producers[source_map[t]] for t in op.outputs if source_map.get(t) in producers
        ] or (branches[key].list_nearest(op) if key in branches else [])
        matches = {
            t: all_sources.get(name_matches[t], name_matches[t])
            for t in op.outputs
            if t in name_matches
        }
        if candidates and (nearest := find_nearest_op(op, candidates, all_sources)).type == op.type:
            matches = dict(zip(op.outputs, nearest.outputs, strict=False))
        matches = {a: b for a, b in matches.items() if a not in source_map and b not in matched}
        source_map.update(matches)
        matched.update(matches.values())
    converted = {(source, tensor.dtype): tensor for tensor, source in reference_sources.items()}
    for tensor in (*network.main.inputs, *(t for op in network.main.ops for t in op.outputs)):
        if match := source_map.get(sources.get(tensor, tensor)):
            if tensor in sources:
                name_match = name_matches.get(tensor, match)
                has_same_source = reference_sources.get(name_match) is match
                match = (
                    name_match if has_same_source else converted.get((match, tensor.dtype), match)
                )
            tensor_map.setdefault(tensor, match)


def get_compute_ops(network: Network) -> list[Op]:
    """Return the ops of the main graph that neither quantize nor dequantize."""
    get_traits = FORMATS[network.format].get_op_traits
    return [op for op in network.main.ops if not get_traits(op).is_qdq]


def find_qdq_sources(network: Network) -> TensorMap:
    """Map each result of a chain of quantize and dequantize ops to the input of that chain."""
    get_traits = FORMATS[network.format].get_op_traits
    sources: TensorMap = {}
    for op in network.main.ops:
        if get_traits(op).is_qdq and op.operands and op.outputs:
            sources[op.outputs[0]] = sources.get(op.operands[0], op.operands[0])
    return sources
