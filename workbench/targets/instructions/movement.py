"""Ops that copy elements. Their cost depends on the size of an element, and not on its type."""

import math

from workbench.graph import Op
from workbench.graph.tensor import Shape
from workbench.targets.instructions.loops import (
    ONCE,
    KernelCall,
    KernelModel,
    TripCounts,
    add_counts,
    count_copies,
    count_levels,
    get_constant,
    get_input,
    nest,
    unroll,
)


def _name_kernel(op: Op) -> str:
    return f"{op.type} {op.outputs[0].dtype.itemsize}-byte"


def _model_constant_time(op: Op, isa: str) -> KernelCall:
    return KernelCall(op.type, {})


def _model_single_copy(op: Op, isa: str) -> KernelCall:
    tensor = get_input(op, 1) if op.type == "ASSIGN_VARIABLE" else op.outputs[0]
    return KernelCall(
        op.type, count_copies("copy", 1, tensor.nbytes, 0) | {"rank": len(tensor.shape)}
    )


def _model_flat_loop(op: Op, isa: str) -> KernelCall:
    return KernelCall(_name_kernel(op), {"elements": op.outputs[0].size})


def _model_loop_nest(op: Op, isa: str) -> KernelCall:
    """Model a kernel with one loop for each axis."""
    tensor = get_input(op, 0) if op.type == "SPACE_TO_DEPTH" else op.outputs[0]
    name = f"{op.type} {tensor.type_name}" if op.type == "RESIZE_BILINEAR" else _name_kernel(op)
    return KernelCall(name, count_levels(tensor.shape) | {"rank": len(tensor.shape)})


def _count_row_copies(shape: Shape, item_bytes: int, *other_offsets: int) -> TripCounts:
    """Return the trip counts of one `memcpy` for each row. `other_offsets` count elements."""
    levels = count_levels(shape)
    del levels["level0"]
    alignment = math.gcd(shape[-1], *other_offsets) * item_bytes
    return levels | count_copies("copy", levels["level1"], shape[-1] * item_bytes, alignment)


def _model_row_copies(op: Op, isa: str) -> KernelCall:
    tensor = get_input(op, 0) if op.type == "BATCH_TO_SPACE_ND" else op.outputs[0]
    return KernelCall(op.type, _count_row_copies(tensor.shape, tensor.dtype.itemsize))


def _model_strided_slice(op: Op, isa: str) -> KernelCall:
    output, mask = op.outputs[0], op.attributes.get("shrink_axis_mask", 0)
    sizes = iter(output.shape)
    shape = tuple(
        1 if mask >> axis & 1 else next(sizes, 1) for axis in range(len(get_input(op, 0).shape))
    )
    if get_constant(op, 3)[-1:] == [1]:
        offsets = (get_input(op, 0).shape[-1], *get_constant(op, 1)[-1:])
        return KernelCall(op.type, _count_row_copies(shape, output.dtype.itemsize, *offsets))
    return KernelCall(_name_kernel(op), count_levels(shape))


def _model_parts(op: Op, isa: str) -> KernelCall:
    """Model an op that joins its inputs, or splits into its outputs, along one axis."""
    is_join = op.type in ("CONCATENATION", "PACK")
    parts = op.operands if is_join else op.outputs
    whole = op.outputs[0] if is_join else get_input(op, 1 if op.type == "SPLIT" else 0)
    axis = op.attributes.get("axis", 0)
    if op.type in ("SPLIT", "SPLIT_V"):
        (axis,) = get_constant(op, 0 if op.type == "SPLIT" else 2)
    outer_size = math.prod(whole.shape[:axis])
    counts = nest(
        ONCE | {"outer": outer_size, "rank": len(whole.shape)}, ONCE | {"parts": len(parts)}
    )
    if op.type == "CONCATENATION":
        sizes = [part.nbytes // outer_size for part in parts]
        alignment = math.gcd(*sizes)
        copies = (count_copies("copy", outer_size, size, alignment) for size in sizes)
        return KernelCall(op.type, add_counts(counts, *copies))
    return KernelCall(_name_kernel(op), counts | {"elements": whole.size})


def _model_pad(op: Op, isa: str) -> KernelCall:
    source, output = get_input(op, 0), op.outputs[0]
    if source.type_name != "int8":
        counts = count_levels(output.shape) | {"inputs": source.size}
        counts["input-rows"] = source.size // source.shape[-1] * output.shape[-1]
        return KernelCall(f"PAD {source.type_name}", counts)
    shape, output_shape = ((1, 1, 1, *tensor.shape)[-4:] for tensor in (source, output))
    paddings = ([0] * 8 + get_constant(op, 1))[-8:]
    axis_count = 3 if shape[3] == output_shape[3] else 4
    fills = [  # the call count and the byte count, before and after each axis
        (math.prod(shape[: index // 2]), padding * math.prod(output_shape[index // 2 + 1 :]))
        for index, padding in enumerate(paddings[: 2 * axis_count])
    ]
    copy_count = math.prod(shape[: axis_count - 1])
    copy_bytes, fill_bytes = source.size // copy_count, [byte_count for _, byte_count in fills]
    alignment = math.gcd(*([copy_bytes, *fill_bytes] if copy_count > 1 else fill_bytes[::2]))
    terms = [count_copies("fill", *fill, alignment, isa == "mve") for fill in fills]
    terms.append(count_copies("copy", copy_count, copy_bytes, alignment, isa == "mve"))
    return KernelCall("PAD int8", add_counts(*terms, {"lines": shape[0] * shape[1]}))


def _model_mirror_pad(op: Op, isa: str) -> KernelCall:
    output = op.outputs[0]
    counts = nest({"elements": output.size}, ONCE | {"rank": len(output.shape)})
    return KernelCall(_name_kernel(op), counts)


def _model_transpose(op: Op, isa: str) -> KernelCall:
    source, output, permutation = get_input(op, 0), op.outputs[0], get_constant(op, 1)
    if source.type_name != "int8" or len(permutation) > 4:
        calls = sum(math.prod(output.shape[:depth]) for depth in range(len(output.shape) - 1))
        counts = {"elements": output.size, "rows": output.size // output.shape[-1], "calls": calls}
        return KernelCall(_name_kernel(op), counts)
    if permutation in ([0], [0, 1]):
        return KernelCall("TRANSPOSE int8 identity", count_copies("copy", 1, output.nbytes, 0))
    if permutation in ([1, 0], [0, 1, 3, 2]):
        rows = output.size // output.shape[-1]
        counts = {"output-rows": rows, "vectors": rows * -(-output.shape[-1] // 8)}
        return KernelCall("TRANSPOSE int8 matrix", count_levels(source.shape) | counts)
    counts = count_levels(source.shape)
    if isa == "mve" and len(permutation) == 3:  # the compiler vectorizes only this case
        kind = "contiguous" if permutation[-1] == 2 else "strided"
        row_counts = ONCE | unroll("elements", source.shape[-1], (16, 4, 1))
        counts |= nest({kind: counts["level1"]}, row_counts)
    return KernelCall(f"TRANSPOSE int8 {len(permutation)}-D", counts)


def _model_gather(op: Op, isa: str) -> KernelCall:
    output = op.outputs[0]
    table, indices = op.operands[::-1] if op.type == "EMBEDDING_LOOKUP" else op.operands
    if table.dtype != output.dtype:
        return KernelCall(f"{op.type} dequantized", {"elements": output.size, "rows": indices.size})
    if op.type == "GATHER_ND":
        first_slice_axis = indices.shape[-1]
    else:
        first_slice_axis = op.attributes.get("axis", 0) % len(table.shape) + 1
    slice_bytes = math.prod(table.shape[first_slice_axis:]) * table.dtype.itemsize
    copy_count = output.nbytes // slice_bytes
    counts = {
        "rank": len(table.shape),
        "indices": indices.size,
        "outer": copy_count // indices.size,
    }
    return KernelCall(op.type, counts | count_copies("copy", copy_count, slice_bytes, slice_bytes))


def _model_broadcast_to(op: Op, isa: str) -> KernelCall:
    source, output = get_input(op, 0), op.outputs[0]
    shape = (1,) * (len(output.shape) - len(source.shape)) + source.shape
    axes = [axis for axis, size in enumerate(output.shape) if size != shape[axis]]
    if not axes:
        return KernelCall(op.type, count_copies("copy", 1, output.nbytes, 0))
    terms = [{"setup": 1, "calls": sum(math.prod(shape[:axis]) for axis in range(axes[-1] + 1))}]
    for axis in axes:
        block_bytes = math.prod(output.shape[axis + 1 :]) * output.dtype.itemsize
        copy_count = math.prod(shape[:axis]) * (output.shape[axis] - (axis != axes[-1]))
        terms.append(count_copies("copy", copy_count, block_bytes, block_bytes))
    return KernelCall(op.type, add_counts(*terms))


def _model_reverse(op: Op, isa: str) -> KernelCall:
    output = op.outputs[0]
    last_axis = max(axis % len(output.shape) for axis in get_constant(op, 1))
    copy_count = math.prod(output.shape[: last_axis + 1])
    counts, byte_count = (
        {"outer": copy_count // output.shape[last_axis]},
        output.nbytes // copy_count,
    )
    if copy_count == output.size:
        return KernelCall(op.type, {"rows": counts["outer"], "elements": output.size})
    return KernelCall(op.type, counts | count_copies("copy", copy_count, byte_count, byte_count))


def _model_update_slice(op: Op, isa: str) -> KernelCall:
    update, output = get_input(op, 1), op.outputs[0]
    counts = {"bytes": output.nbytes}
    if update.size < output.size:
        offsets = (output.shape[-1], *get_constant(op, 2)[-1:])
        counts |= _count_row_copies(update.shape, update.dtype.itemsize, *offsets)
    return KernelCall(op.type, counts | {"rank": len(output.shape)})


_OPS_BY_MODEL: dict[KernelModel, str] = {
    _model_constant_time: "BROADCAST_ARGS CALL_ONCE SHAPE VAR_HANDLE",
    _model_single_copy: "ASSIGN_VARIABLE READ_VARIABLE RESHAPE SQUEEZE",
    _model_flat_loop: "EXPAND_DIMS FILL ZEROS_LIKE",
    _model_loop_nest: "DEPTH_TO_SPACE RESIZE_BILINEAR SLICE SPACE_TO_DEPTH",
    _model_row_copies: "BATCH_TO_SPACE_ND RESIZE_NEAREST_NEIGHBOR SPACE_TO_BATCH_ND",
    _model_strided_slice: "STRIDED_SLICE",
    _model_parts: "CONCATENATION PACK SPLIT SPLIT_V UNPACK",
    _model_pad: "PAD PADV2",
    _model_mirror_pad: "MIRROR_PAD",
    _model_transpose: "TRANSPOSE",
    _model_gather: "EMBEDDING_LOOKUP GATHER GATHER_ND",
    _model_broadcast_to: "BROADCAST_TO",
    _model_reverse: "REVERSE_V2",
    _model_update_slice: "DYNAMIC_UPDATE_SLICE",
}
MODELS = {name: model for model, names in _OPS_BY_MODEL.items() for name in names.split()}
