"""Resize or reject ops whose attributes or constants assume the exported input size."""

import math
from collections.abc import Mapping
from typing import Any

from workbench.core.graph import Spec
from workbench.errors import InputError
from workbench.graph import Network, Op, Shape, Tensor
from workbench.graph.op_traits import OpKind, OpTraits, PoolLayout
from workbench.graph.tensor import format_shape
from workbench.lowering.context import LoweringContext
from workbench.lowering.format import Lowering
from workbench.lowering.network_analysis import analyze_network
from workbench.lowering.registry import FORMATS

Shapes = Mapping[Tensor, Shape]


def resize_global_pools(network: Network, old_shapes: Shapes, specs: Mapping[Tensor, Spec]) -> None:
    """Make each pool that spanned its input in `old_shapes` span it for the inputs in `specs`."""
    graph, model_format = network.main, FORMATS[network.format]

    def lower_pool(ctx: LoweringContext) -> Any:
        pool = graph.ops[ctx.op.index]  # `ctx.op` may be the fused op of a QDQ group
        layout = model_format.get_op_traits(pool).pool_layout
        if layout and (old_shape := old_shapes.get(ctx.get_tensor(0))):
            _resize_window(pool, layout, old_shape, ctx.get_lazy_operand(0).shape)
        lowering = model_format.get_lowering(ctx.op)
        assert lowering
        return lowering(ctx)

    def get_lowering(op: Op) -> Lowering | None:
        is_pool = model_format.get_op_traits(op).pool_layout is not None
        return lower_pool if is_pool and model_format.get_lowering(op) else None

    analyze_network(network, specs, custom=get_lowering, entry=graph)


def check_fixed_sizes(network: Network, old_shapes: Shapes, new_shapes: Shapes) -> None:
    """Raise InputError for the first op whose constants suit `old_shapes` but not `new_shapes`."""
    graph, get_traits = network.main, FORMATS[network.format].get_op_traits
    is_batch_changed = any(
        old_shapes.get(tensor, ())[:1] != new_shapes.get(tensor, ())[:1] for tensor in graph.inputs
    )
    for op in graph.ops:
        traits = get_traits(op)
        tensors = [*op.inputs[traits.data_input :][:1], *op.outputs[:1]]
        known_tensors = [t for t in tensors if t and t in old_shapes and t in new_shapes]
        if len(known_tensors) < 2:
            continue
        old, new = (
            [shapes[tensor] for tensor in known_tensors] for shapes in (old_shapes, new_shapes)
        )
        if old[0] != new[0] and _has_fixed_size(
            op, traits, old[0], old[1], new[0], new[1], is_batch_changed
        ):
            before, after = (" into ".join(map(format_shape, pair)) for pair in (old, new))
            raise InputError(
                f"{op} has the original size built in: it turns {before}, and would turn {after}. "
                "Export the model again at the new size."
            )


def check_windows_fit(network: Network, shapes: Shapes) -> None:
    """Raise InputError for the first pool or convolution whose window exceeds its input."""
    get_traits = FORMATS[network.format].get_op_traits
    for op in network.main.ops:
        traits = get_traits(op)
        if traits.pool_layout or traits.kind is OpKind.CONVOLUTION:
            input_shape, output_shape = shapes.get(op.operands[0]), shapes.get(op.outputs[0])
            if input_shape and output_shape and 0 in output_shape and 0 not in input_shape:
                raise InputError(
                    f"{op} has a window larger than its input of {format_shape(input_shape)}, "
                    "so its result is empty. Use a larger input."
                )


def _resize_window(pool: Op, layout: PoolLayout, old_shape: Shape, new_shape: Shape) -> None:
    """Resize the window of `pool` if, on each axis, it spanned `old_shape` or had size 1."""
    attributes = pool.attributes
    old_sizes, new_sizes = old_shape[layout.axes], new_shape[layout.axes]
    kernel = _read_sizes(attributes, layout.kernel)
    is_padded = any(attributes.get(layout.pads, ()))
    if is_padded or old_sizes == new_sizes or not len(kernel) == len(old_sizes) == len(new_sizes):
        return
    stride = _read_sizes(attributes, layout.stride) or [1] * len(kernel)
    is_same_padded = str(attributes.get(layout.padding_mode)).startswith("SAME")
    is_single_pixel = math.prod(old_sizes) == 1
    for axis, size in enumerate(old_sizes):
        spans_axis = kernel[axis] >= size and (stride[axis] >= size or not is_same_padded)
        if spans_axis and (kernel[axis] > 1 or is_single_pixel):
            kernel[axis] = stride[axis] = new_sizes[axis]
        elif kernel[axis] > 1:
            return
    for names, sizes in ((layout.kernel, kernel), (layout.stride, stride)):
        attributes.update(zip(names, sizes if len(names) > 1 else [tuple(sizes)], strict=True))


def _read_sizes(attributes: Mapping[str, Any], names: tuple[str, ...]) -> list[int]:
    if len(names) > 1:
        return [attributes[name] for name in names]
    return list(attributes.get(names[0], ()))


def _has_fixed_size(
    op: Op,
    traits: OpTraits,
    old_input: Shape,
    old_output: Shape,
    new_input: Shape,
    new_output: Shape,
    is_batch_changed: bool,
) -> bool:
    if 0 in new_output and 0 not in (*old_output, *new_input):
        return True
    if traits.kind in (OpKind.RESHAPE, OpKind.FULLY_CONNECTED):
        loses_batch = old_input[:1] == old_output[:1] and new_input[:1] != new_output[:1]
        if loses_batch and not (is_batch_changed and set(new_input[:1]) <= set(new_output)):
            return True
    if traits.kind is OpKind.RESHAPE and len(old_input) == len(new_input):
        # A 1×1 map that was squeezed into a row of features would now have its pixels in that row.
        was_squeezed = len(old_output) == 2 and old_input[:1] == old_output[:1]
        if was_squeezed and old_output[1] in old_input[1:] and new_output[1] not in new_input[1:]:
            return True
        old, new = _match_axes(old_input, old_output), _match_axes(new_input, new_output)
        pairs = zip(old, new, strict=False)
        return any(before and before.isdisjoint(after) for before, after in pairs)
    axes = zip(old_input, old_output, new_input, new_output, strict=False)
    unchanged_axes = [
        (size, result) for size, result, *new in axes if new[0] != size and new[1] == result
    ]
    if traits.kind is OpKind.SLICE and len(old_input) == len(old_output):
        return any(size == result > 1 for size, result in unchanged_axes)
    return bool(unchanged_axes) and _has_constant_size(op, traits)


def _has_constant_size(op: Op, traits: OpTraits) -> bool:
    if isinstance(traits.output_size, int):
        sizes = op.inputs[traits.output_size :][:1]
        return any(tensor and tensor.is_constant and tensor.size for tensor in sizes)
    return traits.output_size in op.attributes


def _match_axes(source: Shape, target: Shape) -> list[set[int]]:
    """For each axis of `target`, return the axes of `source` that start at the same stride."""
    return [
        {axis for axis in range(len(source) + 1) if math.prod(source[:axis]) == count}
        for count in (math.prod(target[:axis]) for axis in range(len(target)))
    ]
