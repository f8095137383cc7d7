"""Checks of the kernels that copy, pad, slice and resize."""

from collections.abc import Iterator

from workbench.graph import Op
from workbench.targets.support.findings import (
    CMSIS_NN,
    FOR_SOME_INPUTS,
    REQUANTIZE,
    Finding,
    check_zero_points,
    checks,
    get_constant_values,
    get_input,
    get_optional_input,
    get_zero_point,
    miscompute,
    refuse,
)
from workbench.targets.support.kernels import MAX_CONCATENATION_INPUTS

_USE_FOUR_DIMENSIONS = "Reshape the tensor to 4 dimensions around the op."


@checks("CONCATENATION")
def _check_concatenation(op: Op) -> Iterator[Finding]:
    output = op.outputs[0]
    yield from check_zero_points([*op.operands, output])
    if len(op.inputs) > MAX_CONCATENATION_INPUTS:
        cause = f"the kernel takes at most {MAX_CONCATENATION_INPUTS} inputs"
        yield refuse(cause, "Concatenate in several steps.")
    if output.type_name == "int8" and any(
        tensor.quantization != output.quantization for tensor in op.operands
    ):
        yield refuse("its inputs and output differ in scale or zero point", REQUANTIZE)


@checks("PAD PADV2")
def _check_pad(op: Op) -> Iterator[Finding]:
    source, paddings, output = get_input(op, 0), get_input(op, 1), op.outputs[0]
    value, is_padded = get_optional_input(op, 2), source.shape != output.shape
    if paddings.type_name != "int32" and is_padded:
        yield refuse(f"input 1 is {paddings.type_name}", "Export the model with int32 there.")
    if source.type_name == "int8" and value and value.quantization != output.quantization:
        yield refuse("its pad value and output differ in scale or zero point", REQUANTIZE)
    if is_padded and not value:
        yield from check_zero_points([output], kind="wrong values")
    if source.type_name == "int8" and output.shape[:-4] not in ((), (1,)):
        cause = "CMSIS-NN's int8 kernel writes only the last 4 dimensions"
        yield miscompute(cause, _USE_FOUR_DIMENSIONS, CMSIS_NN)


@checks("SPACE_TO_BATCH_ND")
def _check_space_to_batch(op: Op) -> Iterator[Finding]:
    output = op.outputs[0]
    if get_zero_point(output) and output.size > get_input(op, 0).size:
        yield miscompute(
            "before 2026-11-05, the kernel pads with 0 instead of the zero point",
            "Pad with a PAD op first, use a dilated convolution, or build from later sources.",
        )


@checks("STRIDED_SLICE")
def _check_strided_slice(op: Op) -> Iterator[Finding]:
    remedy = "Export it with a begin, an end and a stride for each axis."
    for name in ("ellipsis_mask", "new_axis_mask", "offset"):
        if op.attributes.get(name):
            yield miscompute(f"the kernel ignores {name}", remedy)
    if get_input(op, 1).size < len(get_input(op, 0).shape):
        yield refuse("it has fewer bounds than its input has axes", remedy)


@checks("SLICE")
def _check_slice(op: Op) -> Iterator[Finding]:
    if get_input(op, 1).dtype != get_input(op, 2).dtype:
        yield miscompute("its begin and size differ in type", "Export both as int32.")


@checks("TRANSPOSE")
def _check_transpose(op: Op) -> Iterator[Finding]:
    source = get_input(op, 0)
    if min(get_constant_values(get_input(op, 1)), default=0) < 0:
        yield refuse("its permutation has a negative axis", "Export it with axes from 0.")
    if source.type_name == "int8" and len(source.shape) > 4:
        cause = "CMSIS-NN's int8 kernel writes nothing for more than 4 dimensions"
        yield miscompute(cause, _USE_FOUR_DIMENSIONS, CMSIS_NN)


@checks("REVERSE_V2")
def _check_reverse(op: Op) -> Iterator[Finding]:
    rank = max(len(get_input(op, 0).shape), 1)
    axes = sorted(axis % rank for axis in get_constant_values(get_input(op, 1)))
    remedy = "Reverse one axis in each op."
    if axes and axes != list(range(axes[0], axes[-1] + 1)):
        yield refuse("its axes are not adjacent", remedy)
    elif not axes and get_input(op, 1).size > 1:
        yield refuse("the kernel needs adjacent axes", remedy, condition=FOR_SOME_INPUTS)


@checks("GATHER_ND")
def _check_gather_nd(op: Op) -> Iterator[Finding]:
    if get_input(op, 1).shape[-1:] > (5,):
        yield refuse("its indices address more than 5 axes")


@checks("FILL")
def _check_fill(op: Op) -> Iterator[Finding]:
    if get_input(op, 1).shape:
        yield refuse("its value is not a scalar", "Export the value with shape ().")


@checks("EMBEDDING_LOOKUP")
def _check_embedding_lookup(op: Op) -> Iterator[Finding]:
    quantization = get_input(op, 1).quantization
    if len(get_input(op, 0).shape) != 1:
        yield refuse("its indices do not have 1 dimension", "Use GATHER, or flatten them.")
    if quantization and op.outputs[0].type_name == "float32":
        if quantization.zero_point:
            yield refuse("its table has a zero point other than 0", REQUANTIZE)
        elif quantization.per_channel:
            yield miscompute("the kernel applies the first channel's scale to all", REQUANTIZE)


@checks("RESIZE_BILINEAR")
def _check_resize_bilinear(op: Op) -> Iterator[Finding]:
    """The int8 kernel steps by a rounded ratio, and does not clamp the lower neighbor's index."""
    source, output = get_input(op, 0), op.outputs[0]
    if source.type_name != "int8":
        return
    for size, output_size in zip(source.shape[1:3], output.shape[1:3], strict=False):
        corner = int(bool(op.attributes.get("align_corners")) and output_size > 1)
        divisor = max(output_size - corner, 1)
        step = (1024 * (size - corner) + divisor // 2) // divisor
        offset = (step // 2 - 512) * bool(op.attributes.get("half_pixel_centers"))
        if (output_size - 1) * step + offset >= 1024 * size:
            cause = f"the int8 kernel reads past its input, resizing {size} to {output_size}"
            yield miscompute(cause, "Resize by a power of two, or in float32.")
