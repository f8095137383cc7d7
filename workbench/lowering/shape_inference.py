"""Shape inference: resizes a network's inputs and propagates the shapes to its other tensors."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any

from workbench.core.graph import Group, Spec
from workbench.errors import InputError, WorkbenchError, prefix_errors
from workbench.graph import Graph, Network, Shape, Tensor
from workbench.graph.editor import GraphEditor
from workbench.graph.tensor import format_shape
from workbench.lowering.lowerer import Lowerer
from workbench.lowering.network_analysis import analyze_network
from workbench.lowering.registry import FORMATS
from workbench.lowering.resize_checks import (
    check_fixed_sizes,
    check_windows_fit,
    resize_global_pools,
)
from workbench.utils.formatting import format_count
from workbench.utils.validation import require_count


def resize_inputs(network: Network, shapes: Any = None) -> Network:
    """Infer the shapes of the main graph, optionally for other input shapes.

    Args:
        network: The network, which is not modified.
        shapes: A shape per input in input order, or a mapping from input names to shapes and from
            symbolic dimensions to sizes. None keeps the input shapes.

    Returns:
        A copy in which every tensor and op has the same index, as tensor dumps refer to those, or
        `network` itself if there is nothing to infer. Unless an input was resized, its
        `loaded_file` records the shapes that were replaced.

    Raises:
        InputError: `shapes` is malformed, or an op cannot run with those shapes.
        LimitError: A resized tensor exceeds `limits.tensor_bytes`.
    """
    graph = network.main
    requested = _parse_input_shapes(graph, shapes) if shapes is not None else {}
    requested = {tensor: shape for tensor, shape in requested.items() if shape != tensor.shape}
    # A converter may write 1 for each size that it did not infer, as after a dynamic batch.
    has_placeholders = FORMATS[network.format].has_placeholder_shapes
    is_complete = all(t.is_static if has_placeholders else t.shape_known for t in graph.tensors)
    if is_complete and not requested:
        return network
    editor = GraphEditor(network)
    resized, graph = editor.network, editor.graph
    requested = {editor.get_copy(tensor): shape for tensor, shape in requested.items()}
    exported = {tensor: _restore_static_sizes(tensor, shape) for tensor, shape in requested.items()}
    overrides_static_size = exported != requested
    shapes_text = ", ".join(map(format_shape, requested.values()))
    with (
        prefix_errors(f"{network.name} cannot take inputs of {shapes_text}")
        if requested
        else nullcontext()
    ):
        if overrides_static_size:
            exported_shapes, _ = _infer_shapes(resized, exported)
            resize_global_pools(resized, exported_shapes, _make_specs(requested))
        inferred, errors = _infer_shapes(resized, requested)
        if overrides_static_size:
            check_fixed_sizes(resized, exported_shapes, inferred)
        if requested:
            check_windows_fit(resized, inferred)
            if errors:
                raise InputError(str(errors[0]))
    changed = [
        tensor for tensor in graph.tensors if inferred.get(tensor, tensor.shape) != tensor.shape
    ]
    has_corrected_shapes = any(tensor.shape_known for tensor in changed)
    if network.loaded_file and not requested:
        stated_shapes = {t.index: t.shape for t in changed} | network.loaded_file.stated_shapes
        resized.loaded_file = replace(network.loaded_file, stated_shapes=stated_shapes)
    for tensor in graph.tensors:
        if tensor in inferred:
            tensor.shape, tensor.shape_known = inferred[tensor], True
            tensor.signature = _update_signature(tensor, overrides_static_size)
        elif requested and tensor.data is None and not tensor.is_variable:
            tensor.shape_known = tensor.shape_known and tensor in graph.inputs
    if requested or has_corrected_shapes:
        return editor.finalize(keep_dead_tensors=True, keep_indices=True)
    return resized  # no stated shape changed, so the offline plan is still valid


def _infer_shapes(
    network: Network, input_shapes: Mapping[Tensor, Shape]
) -> tuple[dict[Tensor, Shape], list[WorkbenchError]]:
    """Return the shapes inferred from `input_shapes`, and the op errors that they cause."""
    result = analyze_network(network, _make_specs(input_shapes), entry=network.main)
    declared = {tensor: tensor.shape for tensor in network.main.inputs if tensor.shape_known}
    shapes = {**declared, **result.shapes, **input_shapes}
    for group in result.groups:
        _add_inner_shapes(network, group, shapes)
    return shapes, result.errors


def _make_specs(shapes: Mapping[Tensor, Shape]) -> dict[Tensor, Spec]:
    return {tensor: Spec(shape, tensor.dtype) for tensor, shape in shapes.items()}


def _restore_static_sizes(tensor: Tensor, shape: Shape) -> Shape:
    """Return `shape` with the file's size on each axis that `tensor` does not declare dynamic."""
    if not tensor.shape_known and tensor.signature is None:
        return shape
    if len(shape) != len(tensor.shape):
        return tensor.shape
    sizes = zip(tensor.signature or tensor.shape, shape, strict=True)
    return tuple(old if isinstance(old, int) and old != -1 else new for old, new in sizes)


def _update_signature(tensor: Tensor, overrides_static_size: bool) -> tuple[int | str, ...] | None:
    """Keep an overridden static size static, since the ops were checked for that size alone."""
    signature, shape = tensor.signature, tensor.shape
    if signature is None or _matches_signature(signature, shape):
        return signature
    if not overrides_static_size or len(signature) != len(shape):
        return (-1,) * len(shape)
    sizes = zip(signature, shape, strict=True)
    return tuple(old if old == -1 or isinstance(old, str) else new for old, new in sizes)


def _matches_signature(signature: tuple[int | str, ...], shape: Shape) -> bool:
    pairs = zip(signature, shape, strict=False)
    return len(signature) == len(shape) and all(
        d in (size, -1) or isinstance(d, str) for d, size in pairs
    )


def _parse_input_shapes(graph: Graph, shapes: Any) -> dict[Tensor, Shape]:
    if not isinstance(shapes, Mapping):
        is_single_shape = isinstance(shapes, Sequence) and all(
            isinstance(s, Integral) for s in shapes
        )
        shape_list = (
            shapes if isinstance(shapes, list | tuple) and not is_single_shape else [shapes]
        )
        if len(shape_list) != len(graph.inputs):
            shape_count, input_count = (
                format_count(len(shape_list), "shape"),
                format_count(len(graph.inputs), "input"),
            )
            raise InputError(
                f"shapes has {shape_count} for {input_count}. Pass one shape per input."
            )
        return {tensor: _parse_shape(s) for tensor, s in zip(graph.inputs, shape_list, strict=True)}
    by_name = {f"input_{position}": tensor for position, tensor in enumerate(graph.inputs)}
    by_name |= {tensor.name: tensor for tensor in graph.inputs}
    symbols = {d for tensor in graph.inputs for d in tensor.signature or () if isinstance(d, str)}
    for name in shapes.keys() - by_name.keys() - symbols:
        valid_keys = [*(tensor.name for tensor in graph.inputs), *sorted(symbols)]
        raise InputError(
            f"shapes has the unknown key {name!r}. Use an input or dimension: {valid_keys}."
        )
    # The command line cannot distinguish batch=4 from a shape with one dimension.
    sizes = {
        n: s[0] if isinstance(s, list) and len(s) == 1 else s
        for n, s in shapes.items()
        if n not in by_name
    }
    requested = {
        tensor: _parse_shape(
            [sizes.get(d, size) for d, size in zip(tensor.signature, tensor.shape, strict=True)]
        )
        for tensor in graph.inputs
        if tensor.signature is not None
    }
    return requested | {
        by_name[name]: _parse_shape(s) for name, s in shapes.items() if name in by_name
    }


def _parse_shape(sizes: Any) -> Shape:
    if not isinstance(sizes, Sequence) or isinstance(sizes, str):
        raise InputError(f"A shape is a list of sizes, such as (1, 96, 96, 3), not {sizes!r}.")
    for size in sizes:
        require_count("A dimension", size, minimum=0)
    return tuple(map(int, sizes))


def _add_inner_shapes(network: Network, group: Group, inferred: dict[Tensor, Shape]) -> None:
    """Add the shapes of tensors inside a fused `group`, which its fused lowering never computes."""
    if len(group.members) == 1:
        return
    lowerer = Lowerer(network)
    for op in group.members:
        for tensor in op.operands:
            if tensor.data is None and tensor not in lowerer.values:
                lowerer.add_placeholder(
                    tensor, Spec(inferred.get(tensor, tensor.shape), tensor.dtype)
                )
        try:
            results = lowerer.lower_op(op)
        except WorkbenchError:
            return
        for tensor, value in results.items():
            inferred.setdefault(tensor, value.shape)
