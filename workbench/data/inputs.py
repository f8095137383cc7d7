"""Converts user inputs (arrays, images, audio and files) to the exact arrays that a graph takes."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.data import images, normalization
from workbench.data.audio.clips import Audio
from workbench.data.audio.windows import AudioWindows, prepare_audio
from workbench.data.exporter_metadata import get_default_resize
from workbench.data.image_geometry import ImageGeometry
from workbench.data.input_files import read_input
from workbench.data.input_quantization import quantize_input
from workbench.data.options import DEFAULT_INPUT_OPTIONS, InputOptions
from workbench.data.synthetic_inputs import FILLS, generate_input
from workbench.errors import InputError, prefix_errors
from workbench.graph import Graph, Network, Shape, Tensor
from workbench.graph.tensor import format_shape
from workbench.lowering.registry import FORMATS
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option, format_option_name
from workbench.utils.validation import require_count

if TYPE_CHECKING:
    from PIL.Image import Image

type RunFunction = Callable[[list[np.ndarray]], list[np.ndarray]]


@dataclass(frozen=True)
class Inputs:
    """The prepared inputs of a graph. Each list has one entry per input.

    Attributes:
        arrays: The arrays to run.
        notes: A description of the preprocessing that produced each array.
        images: The converted and resized image, or None if the input was not an image.
        is_synthetic: Whether a fill generated any of the arrays.
        raw_arrays: The caller's array before quantization, or None for an image or a fill.
        geometries: For the first input that is an image, how each item of its batch was resized.
        originals: Those items before the resize, upright.
        is_bgr: Whether images were given to the model with blue first.
        audio: The windows of the input that is a sound, or None. `arrays` has the loudest.
    """

    arrays: list[np.ndarray]
    notes: list[str]
    images: "list[Image | None]"
    is_synthetic: bool = False
    raw_arrays: list[np.ndarray | None] = field(default_factory=list, repr=False)
    geometries: list[ImageGeometry] = field(default_factory=list, repr=False)
    originals: "list[Image]" = field(default_factory=list, repr=False)
    is_bgr: bool = field(default=False, repr=False)
    audio: AudioWindows | None = field(default=None, repr=False)

    def iterate_runs(self, run: RunFunction) -> Iterator[tuple[list[np.ndarray], list[np.ndarray]]]:
        """Call `run` on each window of a sound, or else on `arrays`. Yield its inputs and outputs.

        State that passes through an output and an input is carried from one call to the next.
        """
        if self.audio is None:
            yield self.arrays, run(self.arrays)
            return
        state: dict[int, np.ndarray] = {}
        for index in range(self.audio.window_count):
            changes = state | {self.audio.position: self.audio.get_window(index)}
            arrays = [changes.get(position, array) for position, array in enumerate(self.arrays)]
            outputs = run(arrays)
            state = self.audio.get_next_state(outputs)
            yield arrays, outputs

    def run_sample(self, run: RunFunction) -> list[np.ndarray]:
        """Return the outputs of `run` that stand for these inputs, as a `Result` has them."""
        if self.audio is None or not self.audio.is_streaming:
            return run(self.arrays)
        best: list[np.ndarray] = []
        for index, (_, outputs) in enumerate(self.iterate_runs(run)):
            best = outputs if self.audio.is_preferred(index, outputs, best) else best
        return best


class _InputValue(NamedTuple):
    value: Any
    origin: str = ""  # the name of the file from which `value` was read


def prepare_inputs(
    network: Network,
    graph: Graph,
    values: Any,
    options: InputOptions = DEFAULT_INPUT_OPTIONS,
) -> Inputs:
    """Convert `values` to C-contiguous, native-endian arrays with the dtypes of the inputs.

    Args:
        network: The network, whose metadata may state an image normalization.
        graph: The graph of `network` that will run.
        values: An array, an image or a path; a list of them in input order; a dict of them by
            input name; or None.
        options: The preprocessing. `fill` is "random" by default if `values` is None.

    Returns:
        The arrays, with a note on the preprocessing of each.

    Raises:
        InputError: An option is invalid, or a value is missing, unreadable or does not match its
            input.
        LimitError: A file exceeds one of `workbench.limits`.
    """
    fill, seed = options.fill, 0 if options.seed is None else options.seed
    if not isinstance(fill, str | None) or fill not in (None, *FILLS):
        raise InputError(
            f'{format_option_name("fill")} must be "zeros", "ones" or "random", got {fill!r}.'
        )
    require_count("seed", seed, minimum=0)
    if options.normalize is not None:
        normalization.parse_normalization(options.normalize)
    for name, choices in (
        ("resize", images.RESIZE_MODES),
        ("channel_order", images.CHANNEL_ORDERS),
    ):
        if not isinstance(value := getattr(options, name), str | None) or value not in (
            None,
            *choices,
        ):
            raise InputError(
                f"{format_option_name(name)} must be one of {', '.join(choices)}, "
                f"got {value!r:.60}."
            )
    fill = fill or ("random" if values is None else None)
    items = _assign_values(network, graph, values)
    consumers = graph.get_consumers() if fill == "random" else {}
    audio, audio_note = _prepare_audio_input(network, graph, items, options)
    inputs = Inputs([], [], [], is_bgr=options.channel_order == "bgr", audio=audio)
    for position, (tensor, item) in enumerate(zip(graph.inputs, items, strict=True)):
        image = raw_array = None
        with prefix_errors(_describe_input(network, graph, position)):
            if audio and item.value is None and (default := audio.get_default_input(position)):
                array, note = default
            elif item.value is None:
                inputs = replace(inputs, is_synthetic=True)
                if fill is None:
                    raise InputError(
                        f"a value was not given. Pass one, or {format_option('fill', 'zeros')} "
                        "for omitted inputs."
                    )
                rng = np.random.default_rng([seed, position])
                array = generate_input(network, tensor, consumers, fill, rng)
                note = f"random fill, seed {seed}" if fill == "random" else f"filled with {fill}"
            elif audio and position == audio.position:
                array, note = audio.get_window(audio.loudest_index), audio_note
            elif batch := _collect_images(item):
                array, note, converted = _prepare_images(network, graph, tensor, batch, options)
                image = converted[0].image
                if not inputs.geometries:
                    inputs.geometries.extend(each.geometry for each in converted)
                    inputs.originals.extend(each.original for each in converted)
            else:
                raw_array = _to_array(tensor, item.value)
                array = convert_array(tensor, raw_array)
                conversions = _list_conversions(tensor, raw_array, array)
                note = f"{item.origin or 'array'}: {', '.join(conversions) or 'used as it is'}"
        inputs.arrays.append(array)
        inputs.notes.append(note if len(items) == 1 else f"input_{position}: {note}")
        inputs.images.append(image)
        inputs.raw_arrays.append(raw_array)
    return inputs


def _describe_input(network: Network, graph: Graph, position: int) -> str:
    return f"Input {position} ({graph.inputs[position].name}) of {network.name}"


def _prepare_audio_input(
    network: Network, graph: Graph, items: Sequence[_InputValue], options: InputOptions
) -> tuple[AudioWindows | None, str]:
    """Return the windows and the note of the one item that is a sound, or None if there is none."""
    positions = [position for position, item in enumerate(items) if isinstance(item.value, Audio)]
    if not positions:
        return None, ""
    position, (clip, origin) = positions[-1], items[positions[-1]]
    with prefix_errors(_describe_input(network, graph, position)):
        if len(positions) > 1:
            raise InputError("only one input can be audio. Pass the others as arrays.")
        audio, steps = prepare_audio(network, graph, position, clip, options.frontend)
    return audio, f"{origin or 'audio'}: {', '.join(steps)}"


def _load_value(value: Any, origin: str = "") -> _InputValue:
    if isinstance(value, str | os.PathLike):
        return _InputValue(read_input(value), Path(value).name)
    return _InputValue(value, origin)


def _assign_values(network: Network, graph: Graph, values: Any) -> list[_InputValue]:
    """Return the value for each input of `graph`, with None for an omitted one."""
    count = len(graph.inputs)
    value, origin = _load_value(values)
    if value is None:
        return [_InputValue(None)] * count
    if isinstance(value, Mapping):
        keys = match_input_keys(network, graph, list(value), origin)
        return [
            _load_value(value[keys[position]] if position in keys else None, origin)
            for position in range(count)
        ]
    if not isinstance(value, list | tuple):
        if not count:
            raise InputError(f"{network.name} takes no inputs. Run it with none.")
        return [_InputValue(value, origin), *[_InputValue(None)] * (count - 1)]
    if count == 1 and _is_single_input(graph.inputs[0], value):
        return [_InputValue(value)]
    if len(value) != count:
        names = ", ".join(tensor.name for tensor in graph.inputs)
        raise InputError(
            f"{network.name} takes {format_count(count, 'input')} ({names}), not {len(value)}. "
            "Give one for each, in that order, or a dict by name."
        )
    return [_load_value(item) for item in value]


def _is_single_input(tensor: Tensor, items: Sequence[Any]) -> bool:
    """Return whether `items` is one input's numbers or image batch, not one item per input."""
    if len(items) > 1 and all(map(_is_image_or_path, items)):
        return True
    depth, first = 0, items
    while isinstance(first, list | tuple) and first:
        depth, first = depth + 1, first[0]
    return type(first) in (bool, int, float) and (len(items) > 1 or depth <= len(tensor.shape))


def match_input_keys(
    network: Network, graph: Graph, keys: Sequence[Any], file_name: str = ""
) -> dict[int, Any]:
    """Map input positions to the `keys` that name them. A `file_name` may hold extra arrays."""
    positions_by_name: dict[Any, int] = {
        tensor.name: position for position, tensor in enumerate(graph.inputs)
    }
    positions_by_index = {tensor.index: position for position, tensor in enumerate(graph.inputs)}
    for signature in network.signatures:
        if network.graphs[signature.graph] is graph:
            positions_by_name = {
                name: positions_by_index[i]
                for name, i in signature.inputs.items()
                if i in positions_by_index
            } | positions_by_name
    positions_by_alias = {
        f"{prefix}_{position}": position
        for prefix in ("input", "arr")
        for position in positions_by_index.values()
    }
    # Keras names tensors input_1 and input_2, so prefer a single scheme that covers all keys.
    scheme = next(
        (n for n in (positions_by_name, positions_by_alias) if set(keys) <= set(n)),
        positions_by_alias | positions_by_name,
    )
    if file_name and len(keys) == len(graph.inputs) == 1:
        return {0: keys[0]}
    keys_by_position: dict[int, Any] = {}
    for key in keys:
        if key in scheme and keys_by_position.setdefault(scheme[key], key) != key:
            raise InputError(
                f"{keys_by_position[scheme[key]]} and {key} name the same input. Give it once."
            )
    unknown = [key for key in keys if key not in scheme]
    if unknown and not (file_name and keys_by_position):
        names = ", ".join(f"{t.name} (input_{position})" for position, t in enumerate(graph.inputs))
        origin = file_name and f", which {file_name} holds"
        raise InputError(
            f"{network.name} has no input {unknown[0]!r}{origin}. Its inputs are {names}."
        )
    return keys_by_position


def _is_image_or_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) or images.is_image(value)


def _collect_images(item: _InputValue) -> list[_InputValue]:
    if images.is_image(item.value):
        return [item]
    if not (isinstance(item.value, list | tuple) and all(map(_is_image_or_path, item.value))):
        return []
    batch = [_load_value(value) for value in item.value]
    for value, origin in batch:
        if isinstance(value, Audio):
            raise InputError(f"{origin} is audio, which runs one clip at a time. Use burst().")
        if not images.is_image(value):
            raise InputError(f"{origin} is not an image. Stack arrays into one to make a batch.")
    return batch


def _prepare_images(
    network: Network,
    graph: Graph,
    tensor: Tensor,
    batch: list[_InputValue],
    options: InputOptions,
) -> tuple[np.ndarray, str, list[images.ConvertedImage]]:
    layout = images.infer_image_layout(tensor, FORMATS[network.format].is_channels_first)
    if layout is None or tensor.dtype.kind in "bOSU":
        raise InputError(
            f"expected {_format_expected_spec(tensor)}, which is not an image. Pass an array."
        )
    scaling, source = normalization.choose_normalization(network, graph, tensor, options.normalize)
    resize = options.resize or get_default_resize(network)
    is_bgr = options.channel_order == "bgr" and layout.channels > 1
    first = images.convert_image(batch[0].value, layout, resize)
    layout = layout._replace(width=first.image.width, height=first.image.height)
    converted = [first, *(images.convert_image(item.value, layout, resize) for item in batch[1:])]
    array = np.concatenate(
        [images.convert_to_array(item.image, tensor, layout, scaling, is_bgr) for item in converted]
    )
    conversions = [*first.conversions, *["made BGR"] * is_bgr, f"{scaling} ({source})"]
    conversions += ["channels first"] if "CH" in layout.axes else []
    conversions += [f"quantized to {tensor.dtype}"] if tensor.quantization else []
    if not _matches_shape(tensor, array.shape):
        size = tensor.shape[0] if layout.axes[0] == "N" else 1
        if len(batch) > 1:
            raise InputError(
                f"expected {format_count(size, 'image')} at a time, not {len(batch)}. "
                "Use burst() or evaluate() for many."
            )
        array, converted = np.repeat(array, size, axis=0), converted * size
        conversions.append(f"repeated for a batch of {size}")
    batch_suffix = f" and {len(batch) - 1} more" if len(batch) > 1 else ""
    return array, f"{batch[0].origin or 'image'}{batch_suffix}: {', '.join(conversions)}", converted


def convert_array(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """Return `array` as the input `tensor` takes it: batched, quantized and C-contiguous.

    Raises:
        InputError: The shape, the dtype or a value of `array` does not match `tensor`.
    """
    if array.shape != tensor.shape and not _matches_shape(tensor, array.shape):
        if not _matches_shape(tensor, (1, *array.shape)):
            raise InputError(
                f"expected {_format_expected_spec(tensor)}, not {format_shape(array.shape)}. "
                f"{_describe_shape_fix(tensor, array)}"
            )
        array = array[np.newaxis]
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype == tensor.dtype:
        _check_value_range(tensor, array)
    elif dtype.kind == "f" and tensor.quantization and tensor.dtype.kind in "iu":
        array = quantize_input(tensor.quantization, array, tensor.dtype)
    else:
        advice = _describe_dtype_fix(tensor, array)
        raise InputError(f"expected dtype {tensor.dtype}, not {dtype}. {advice}")
    array = np.asarray(array, tensor.dtype, "C")
    return array if array.flags.aligned else array.copy()


def _list_conversions(tensor: Tensor, source: np.ndarray, array: np.ndarray) -> list[str]:
    """Describe how `convert_array` made `array` from `source`."""
    conversions = ["batch axis added"] if array.ndim > source.ndim else []
    if source.dtype.kind == "f" and tensor.dtype.kind in "iu":
        conversions.append(f"{source.dtype.name} quantized to {tensor.dtype}")
        if clipped := normalization.count_clipped(tensor, source):
            bounds = normalization.format_range(normalization.get_representable_range(tensor))
            conversions.append(f"{clipped:,} of {array.size:,} values clipped to {bounds}")
    return conversions


def _to_array(tensor: Tensor, value: Any) -> np.ndarray:
    """Convert `value` to an array. Python numbers take the dtype of `tensor` where they can."""
    if isinstance(value, Mapping):
        if len(value) != 1:
            raise InputError(f"expected one array, not {len(value)}. Choose one of them.")
        (value,) = value.values()
    try:
        array = np.asarray(value)
        if array.dtype.kind in "OSU" and tensor.dtype.kind not in "OSU":
            raise TypeError(f"this {type(value).__name__} holds no numbers")
        is_python_value = type(value) in (bool, int, float, list, tuple)
        kinds = "iuf" if array.dtype.kind == "i" else "f"
        if is_python_value and tensor.dtype.kind in kinds:
            return np.asarray(value, tensor.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"cannot convert the value to {_format_expected_spec(tensor)} ({error}). "
            "Pass an array, an image, or the path of an image, audio, .npy or .npz file."
        ) from error
    return array


def _check_value_range(tensor: Tensor, array: np.ndarray) -> None:
    if tensor.bits and tensor.dtype.kind in "iu":
        low = -(1 << tensor.bits - 1) if tensor.dtype.kind == "i" else 0
        high = low + (1 << tensor.bits) - 1
        if array.size and (array.min() < low or array.max() > high):
            raise InputError(f"values of {tensor.type_name} must be in [{low}, {high}].")


def _matches_shape(tensor: Tensor, shape: Shape) -> bool:
    declared = tensor.signature or tensor.shape
    return not tensor.shape_known or (
        len(shape) == len(declared)
        and all(d in (n, -1) or isinstance(d, str) for d, n in zip(declared, shape, strict=True))
    )


def _format_expected_spec(tensor: Tensor) -> str:
    sizes = tuple("any" if size == -1 else size for size in tensor.signature or tensor.shape)
    return f"{tensor.type_name} {format_shape(sizes)}"


def _describe_shape_fix(tensor: Tensor, array: np.ndarray) -> str:
    shape = (1, *array.shape) if array.ndim < len(tensor.shape) else array.shape
    if len(shape) == 4:
        for axes in ((0, 2, 3, 1), (0, 3, 1, 2)):
            if _matches_shape(tensor, tuple(shape[axis] for axis in axes)):
                permutation = axes if array.ndim == 4 else tuple(axis - 1 for axis in axes[1:])
                return f"Its channels are on another axis: use .transpose{permutation}."
    if array.size == tensor.size:
        return f"If the values are in that order, use .reshape({tensor.shape})."
    if tensor.shape in ((1, *array.shape[1:]), array.shape[1:]):
        return "For many samples, use burst() or evaluate()."
    if array.dtype == np.uint8 and array.ndim in (2, 3):
        return "To have an image resized, pass PIL.Image.fromarray(array)."
    if array.ndim == 1 and array.size >= 1000:
        return "Give an array of that shape or, for a sound, workbench.Audio(array, sample_rate)."
    return "Give an array of that shape."


def _describe_dtype_fix(tensor: Tensor, array: np.ndarray) -> str:
    advice = f"If the values are right as they are, use .astype(np.{tensor.dtype})"
    if array.dtype == np.uint8 and array.ndim >= 2:
        return (
            f"If these are pixels, pass PIL.Image.fromarray(array) to have them scaled. {advice}."
        )
    return f"{advice}; floats are quantized for you." if tensor.quantization else f"{advice}."
