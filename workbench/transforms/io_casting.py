"""Changes the types of a .tflite model's inputs and outputs, by conversion ops at its ends."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.formats.tflite.format_data import copy_without_encoding
from workbench.graph import Graph, Network, Op, Quantization, Tensor
from workbench.graph.editor import GraphEditor
from workbench.transforms.plan_remapping import remap_offline_plan
from workbench.utils.messages import format_option_name

TypeSelection = Any  # a type, a dict of types by tensor name or position, or None
_QUANTIZED_TYPES = ("int8", "uint8", "int16")
_TYPES = ("float32", *_QUANTIZED_TYPES, "int32", "int64")
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_PROBABILITY = Quantization.create(1 / 256, -128)


def cast_io(network: Network, inputs: TypeSelection, outputs: TypeSelection) -> Network:
    """Return `network` with inputs and outputs of other types, and the same real values.

    Raises:
        InputError: A type or a name is unknown, or a float tensor has no range to quantize with.
    """
    if inputs is None and outputs is None:
        raise InputError(
            f"Give a type for {format_option_name('inputs')}, {format_option_name('outputs')} or "
            f"both: {', '.join(_TYPES)}."
        )
    editor = GraphEditor(network)
    # An output that is also an input keeps its type while the input is converted.
    for position, dtype in _resolve_types(network, outputs, "outputs").items():
        _cast_output(editor, editor.graph.outputs[position], dtype)
    for position, dtype in _resolve_types(network, inputs, "inputs").items():
        _cast_input(editor, editor.graph.inputs[position], dtype)
    return remap_offline_plan(network, editor, editor.finalize())


def check_scales_are_known(before: Graph, after: Graph) -> None:
    """Refuse float32 where the scale in `before` is a placeholder, as in a converted .tosa model.

    Only the scale of a probability follows from the integer ops.
    """
    for old, new in zip(before.inputs + before.outputs, after.inputs + after.outputs, strict=True):
        if old.quantization not in (None, _PROBABILITY) and new.dtype.kind == "f":
            raise InputError(
                f"A .tosa file holds no scale for {old.name!r}, so its float32 values are not "
                "known. Give an integer type, or cast the model that the file was made from."
            )


def _resolve_types(network: Network, selection: TypeSelection, side: str) -> dict[int, np.dtype]:
    """Return the type of each position. One type for a whole side skips indices and masks."""
    tensors: Sequence[Tensor] = getattr(network.main, side)
    option = format_option_name(side)
    if selection is None:
        return {}
    if not isinstance(selection, Mapping):
        dtype = _resolve_type(selection, option)
        is_real_type = dtype.kind == "f" or dtype.name in _QUANTIZED_TYPES
        positions = [i for i, t in enumerate(tensors) if _holds_real_values(t) == is_real_type]
        return dict.fromkeys(positions or range(len(tensors)), dtype)
    indices: dict[Any, int] = {position: position for position in range(len(tensors))}
    indices |= {f"{side[:-1]}_{position}": position for position in range(len(tensors))}
    for signature in (s for s in network.signatures if s.graph == 0):
        by_index = {tensor.index: position for position, tensor in enumerate(tensors)}
        indices |= {k: by_index[i] for k, i in getattr(signature, side).items() if i in by_index}
    indices |= {tensor.name: position for position, tensor in enumerate(tensors)}
    for key in (key for key in selection if key not in indices):
        names = ", ".join(repr(tensor.name) for tensor in tensors)
        raise InputError(f"{option} names {key!r}, but the model's {side} are {names}.")
    dtypes = {indices[key]: _resolve_type(value, option) for key, value in selection.items()}
    dtypes_by_tensor: dict[Tensor, np.dtype] = {}
    for position, dtype in dtypes.items():
        if (other := dtypes_by_tensor.setdefault(tensors[position], dtype)) != dtype:
            raise InputError(
                f"{option} gives both {other} and {dtype} to {tensors[position].name!r}, which "
                "the model lists twice. Give it one type."
            )
    return dtypes


def _resolve_type(value: Any, option: str) -> np.dtype:
    name = np.dtype(value).name if isinstance(value, type | np.dtype) else value
    if not isinstance(name, str) or name not in _TYPES:
        raise InputError(f"{option} takes the types {', '.join(_TYPES)}, got {value!r}.")
    return np.dtype(name)


def _holds_real_values(tensor: Tensor) -> bool:
    return tensor.dtype.kind == "f" or tensor.quantization is not None


def _cast_input(editor: GraphEditor, tensor: Tensor, dtype: np.dtype) -> None:
    if tensor.dtype == dtype:
        return
    inner, consumers = tensor, editor.get_consumers(tensor)
    is_converted = consumers and not editor.is_exported(tensor)
    # Replace the model's own conversion. A converter may repeat it for each consumer.
    if is_converted and all(_is_same_conversion(op, consumers[0]) for op in consumers):
        inner = consumers[0].outputs[0]
        editor.remove_ops(consumers)
        for op in consumers[1:]:
            editor.replace_all_uses(op.outputs[0], inner)
    outer = _create_outer_tensor(tensor, inner, dtype, "input", editor.is_exported(tensor))
    if outer is not inner:
        first_op = next(iter(editor.graph.ops), None)
        editor.insert_ops(_create_conversions(outer, inner), before=first_op)
    editor.replace_inputs({tensor: outer})


def _is_same_conversion(op: Op, other: Op) -> bool:
    first, second = op.outputs[:1], other.outputs[:1]
    return (
        not op.is_custom
        and op.type in _CONVERSIONS
        and other.type == op.type
        and (first[0].dtype, first[0].quantization) == (second[0].dtype, second[0].quantization)
    )


def _cast_output(editor: GraphEditor, tensor: Tensor, dtype: np.dtype) -> None:
    if tensor.dtype == dtype:
        return
    inner, producer = tensor, editor.get_producer(tensor)
    if producer and not producer.is_custom and producer.type in _CONVERSIONS:
        source = producer.operands[0]
        is_shared = editor.is_exported(source) or source in editor.graph.inputs
        if not (is_shared or source.is_constant or editor.get_consumers(tensor)):
            inner = source
            editor.remove_ops([producer])
    outer = _create_outer_tensor(tensor, inner, dtype, "output", tensor in editor.graph.inputs)
    if outer is not inner:
        editor.insert_ops(_create_conversions(inner, outer))
    editor.replace_outputs({tensor: outer})


def _create_outer_tensor(
    original: Tensor, inner: Tensor, dtype: np.dtype, role: str, is_pass_through: bool
) -> Tensor:
    """Return the tensor that takes the name and position of `original`, which may be `inner`.

    `is_pass_through` means that `original` is both an input and an output, and so keeps its name.
    """
    name = original.name
    if inner.dtype == dtype:
        inner.name = name
        return inner
    outer = replace(copy_without_encoding(inner), name=name, dtype=dtype, data=None, bits=None)
    outer.quantization = None
    if dtype.name in _QUANTIZED_TYPES or (_holds_real_values(inner) and dtype.kind != "f"):
        source = inner if inner.quantization else original
        outer.quantization = _convert_quantization(source, dtype, f"The {role} {name!r}")
    elif inner.quantization and (inner.quantization.per_channel or inner.bits):
        raise InputError(f"The {role} {name!r} is {inner.type_name} with {inner.quantization}.")
    if inner is original and not is_pass_through:
        inner.name = f"{name}_{inner.type_name}"
    return outer


def _convert_quantization(source: Tensor, dtype: np.dtype, subject: str) -> Quantization:
    """Return the parameters of `dtype` for the range of `source`. From 8 bits, none is lost."""
    if source.quantization is None:
        raise InputError(
            f"{subject} is {source.type_name} with no scale, so it has no range for {dtype}. "
            "Quantize the model first, or give a type for each of the other tensors by name."
        )
    if dtype.name not in _QUANTIZED_TYPES or source.type_name not in _QUANTIZED_TYPES:
        raise InputError(
            f"{subject} is {source.type_name} with a scale, which cannot become {dtype}. "
            f"Scales convert among {', '.join(_QUANTIZED_TYPES)} and float32."
        )
    scale, zero_point = source.quantization.scale, source.quantization.zero_point
    if source.dtype.itemsize == dtype.itemsize:
        return Quantization.create(
            scale, zero_point - np.iinfo(source.dtype).min + np.iinfo(dtype).min
        )
    if dtype == np.int16:  # its zero point must be 0, so it spans 255 steps on either side
        return Quantization.create(scale / 128)
    return Quantization.create(scale * 256, np.iinfo(dtype).min + 128)


def _create_conversions(source: Tensor, result: Tensor) -> list[Op]:
    if {source.type_name, result.type_name} == {"int16", "uint8"} and result.quantization:
        # tflite-micro converts uint8 only to and from int8, and LiteRT has no int16 to uint8.
        unsigned, dtype = (source if source.dtype == np.uint8 else result), np.dtype(np.int8)
        signed = replace(copy_without_encoding(unsigned), name=f"{unsigned.name}_int8", dtype=dtype)
        signed.quantization = _convert_quantization(unsigned, dtype, repr(unsigned.name))
        return [*_create_conversions(source, signed), *_create_conversions(signed, result)]
    op_type = "QUANTIZE" if result.quantization else "DEQUANTIZE" if source.quantization else "CAST"
    return [Op(-1, op_type, [source], [result], name=result.name)]
