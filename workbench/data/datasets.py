"""Streams samples from a directory, from arrays or their files, or from an iterable."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from numbers import Number, Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.data import images
from workbench.data.input_files import (
    StreamedArray,
    list_array_members,
    parse_input,
    translate_read_errors,
)
from workbench.data.inputs import match_input_keys
from workbench.errors import InputError
from workbench.graph import Network, Tensor
from workbench.graph.tensor import format_shape
from workbench.lowering.registry import FORMATS
from workbench.utils import filesystem

LABEL_KEYS = ("labels", "label", "y", "y_test", "targets")
_IGNORED_NAMES = {"thumbs.db", "desktop.ini", "__macosx"}


class Sample(NamedTuple):
    name: str
    value: Any  # what `prepare_inputs` takes, or the bytes of a file
    label: Any = None  # the task's truth; a row of a DataFrame is a dict by column


class Dataset:
    """Iterates over samples without keeping them in memory. `size` is None if it is unknown."""

    def __init__(self, network: Network, data: Any) -> None:
        self._network = network
        self._data = data() if callable(data) else data  # like TFLite's representative_dataset
        self.size: int | None = None
        self.class_directories: list[str] = []
        self._directory: Path | None = None
        if isinstance(data, str | os.PathLike) and filesystem.expand_user_path(data).is_dir():
            self._directory = filesystem.expand_user_path(data)
            self.class_directories = [
                n for n in list_directory(self._directory) if (self._directory / n).is_dir()
            ]
            self.size = sum(1 for _ in walk_files(self._directory))
        elif _is_x_and_y(data, network):
            self.size = len(data[0])
        elif isinstance(data, list) or (isinstance(data, np.ndarray) and data.ndim):
            self.size = len(data)

    def __iter__(self) -> Iterator[Sample]:
        data = self._data
        if self._directory is not None:
            for path in walk_files(self._directory):
                relative_path = path.relative_to(self._directory)
                yield Sample(
                    relative_path.as_posix(),
                    path,
                    relative_path.parts[0] if relative_path.parts[1:] else None,
                )
        elif isinstance(data, str | os.PathLike):
            yield from self._iterate_file(data)
        elif isinstance(data, Mapping):
            yield from self._iterate_named_arrays(data, "the samples")
        elif hasattr(data, "shape"):
            yield from self._iterate_rows([data], None)
        elif images.is_image(data):
            yield Sample("sample 0", data)
        elif _is_x_and_y(data, self._network) and _has_items(*data):
            yield from self._iterate_items(zip(*data, strict=True))
        elif _is_x_and_y(data, self._network):
            yield from self._iterate_rows([data[0]], data[1])
        elif isinstance(data, Iterable) and not isinstance(data, bytes):
            yield from self._iterate_items(data)
        else:
            raise InputError(
                f"Samples cannot be of type {type(data).__name__}. "
                "Pass a directory, a .npy or .npz file, an array, or an iterable of inputs."
            )

    def _iterate_file(self, path: filesystem.PathLike) -> Iterator[Sample]:
        with ExitStack() as stack:
            try:
                file = stack.enter_context(filesystem.expand_user_path(path).open("rb"))
            except OSError as error:
                raise InputError(
                    f"Cannot read {path}: {error.strerror}. Check the path."
                ) from error
            magic = file.peek(2)[:2]
            if magic == b"PK":
                with translate_read_errors(path):
                    archive = stack.enter_context(zipfile.ZipFile(file))
                    streams = {
                        key: stack.enter_context(archive.open(member))
                        for key, member in list_array_members(archive).items()
                    }
                arrays = {key: StreamedArray(member, path) for key, member in streams.items()}
                yield from self._iterate_named_arrays(arrays, str(path))
            elif magic == b"\x93N":
                yield from self._iterate_rows([StreamedArray(file, path)], None)
            else:
                yield Sample(Path(path).name, path)

    def _iterate_named_arrays(self, arrays: Mapping[str, Any], source: str) -> Iterator[Sample]:
        graph = self._network.main
        input_names = {tensor.name for tensor in graph.inputs}
        candidates = (*LABEL_KEYS, f"arr_{len(graph.inputs)}")
        label_key = next(
            (key for key in candidates if key in arrays and key not in input_names), None
        )
        array_keys = [key for key in arrays if key != label_key]
        if label_key == "y_test" and "x_test" in array_keys:
            array_keys = ["x_test"]
        keys = match_input_keys(self._network, graph, array_keys, source)
        for position, tensor in enumerate(graph.inputs):
            if position not in keys:
                raise InputError(f"There is no array for {tensor.name} in {source}. Add one.")
        columns = [arrays[keys[position]] for position in range(len(graph.inputs))]
        return self._iterate_rows(columns, None if label_key is None else arrays[label_key])

    def _iterate_rows(self, columns: list[Any], labels: Any) -> Iterator[Sample]:
        """Yield samples along the first axis of `columns`, which has one array per input."""
        columns = list(map(_to_array_like, columns))
        tensors = self._network.main.inputs
        if len(columns) != len(tensors):
            raise InputError(
                f"{self._network.name} takes {len(tensors)} inputs. "
                "Pass a dict of arrays by name, or a list of inputs for each sample."
            )
        if all(
            _is_single_sample(tensor, column)
            for tensor, column in zip(tensors, columns, strict=True)
        ):
            columns = [np.asarray(column)[np.newaxis] for column in columns]
        if labels is not None:
            columns = [*columns, _to_array_like(labels)]
        counts = {tuple(column.shape[:1]) for column in columns}
        if len(counts) != 1 or counts == {()}:
            shapes = ", ".join(format_shape(tuple(column.shape)) for column in columns)
            raise InputError(f"The arrays are {shapes}. Give each one row for each sample.")
        column_names = list(getattr(labels, "columns", ()))
        is_named = len(column_names) > 1 and all(isinstance(name, str) for name in column_names)
        for sample_index, row in enumerate(zip(*columns, strict=True)):
            label = None if labels is None else row[-1]
            label = dict(zip(column_names, row[-1], strict=True)) if is_named else label
            yield Sample(f"sample {sample_index}", list(row[: len(tensors)]), label)

    def _iterate_items(self, items: Iterable[Any]) -> Iterator[Sample]:
        tensors = self._network.main.inputs
        sample_index = 0
        for item in items:
            value, label = item if _is_labelled(item, self._network) else (item, None)
            unwrapped = value[0] if isinstance(value, list) and len(value) == 1 else value
            is_batch = len(tensors) == 1 and _is_batch(tensors[0], unwrapped)
            for sample in (
                self._iterate_rows([unwrapped], label) if is_batch else [Sample("", value, label)]
            ):
                is_file = isinstance(value, str | os.PathLike)
                yield sample._replace(name=str(value) if is_file else f"sample {sample_index}")
                sample_index += 1


def load_sample(sample: Sample) -> Sample:
    """Return `sample` with its file's bytes instead of the path, so any process can use it."""
    is_file = isinstance(sample.value, str | os.PathLike)
    return sample._replace(value=filesystem.read_bytes(sample.value)) if is_file else sample


def decode_sample(network: Network, sample: Sample) -> Any:
    """Return what `prepare_inputs` takes for `sample`. In a data set, uint8 pixels are an image."""
    value = load_sample(sample).value
    if isinstance(value, bytes):
        value = parse_input(value, sample.name)
    tensors = network.main.inputs
    if isinstance(value, Mapping) and len(value) == len(tensors) == 1:
        (value,) = value.values()
    items = value if isinstance(value, list | tuple) else [value]
    if _takes_one_number(network) and len(items) == 1 and isinstance(items[0], Real):
        return np.full(
            tensors[0].shape, items[0], np.float32 if isinstance(items[0], float) else None
        )
    if value is None:
        raise InputError(f"{sample.name} is None. Give an input for each sample.")
    if len(items) != len(tensors) or not any(isinstance(item, np.ndarray) for item in items):
        return value
    return [_convert_pixels_to_image(network, *pair) for pair in zip(tensors, items, strict=True)]


def _convert_pixels_to_image(network: Network, tensor: Tensor, item: Any) -> Any:
    if not isinstance(item, np.ndarray) or item.dtype != np.uint8:
        return item
    if tensor.dtype == np.uint8 and tensor.shape in (item.shape, (1, *item.shape)):
        return item
    pixels = item[0] if item.ndim == 4 and len(item) == 1 else item
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    is_image = pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,), (4,))
    is_channels_first = FORMATS[network.format].is_channels_first
    if not is_image or images.infer_image_layout(tensor, is_channels_first) is None:
        return item
    from PIL import Image

    return Image.fromarray(pixels)


def _to_array_like(rows: Any) -> Any:
    is_array = hasattr(rows, "shape") and not hasattr(rows, "columns")  # not a DataFrame
    try:
        return rows if is_array else np.asarray(rows)
    except ValueError as error:
        raise InputError("The rows differ in shape. Pass an iterable of samples.") from error


def _is_x_and_y(data: Any, network: Network) -> bool:
    """Return whether `data` is all inputs and then all labels, rather than two samples."""
    if not (isinstance(data, list | tuple) and len(data) == 2):
        return False
    x, y = data
    if not (isinstance(y, list | tuple | range) or len(getattr(y, "shape", ()))):
        return False
    is_sequence = isinstance(x, list) or len(getattr(x, "shape", ())) == 1
    if (
        is_sequence
        and isinstance(data, tuple)
        and _takes_one_number(network)
        and len(x) == len(y) > 1
    ):
        return True
    if isinstance(x, list | tuple):
        if isinstance(data, tuple) and len(x) == len(y) > 0 and not all(map(np.isscalar, y)):
            # `y` holds masks, boxes or true outputs, unless `x` and `y` are two (input, label).
            first, last, label = map(_get_value_kind, (x[0], x[-1], y[0]))
            return len(network.main.inputs) == 1 and (len(x) > 2 or first == last != label)
        may_be_pairs = len(x) == 2 and all(isinstance(item, str) for item in (x[1], *y))
        has_labels = may_be_pairs or any(isinstance(item, Number) for item in x)
        return len(x) == len(y) and all(map(np.isscalar, y)) and not has_labels
    if not getattr(x, "shape", ()):
        return False
    if _has_items(x, y):
        return True
    if _to_array_like(y).shape != x.shape:
        return isinstance(data, tuple) or len(x) == len(y)
    # With equal shapes they are two samples or, in a list, two batches, unless only `y` is one-hot.
    shapes = [tensor.shape for tensor in network.main.inputs]
    is_batch = len(shapes) == 1 and len(x.shape) >= max(len(shapes[0]), 2) and x.shape != shapes[0]
    return is_batch and (isinstance(data, tuple) or (_is_one_hot(y) and not _is_one_hot(x)))


def _takes_one_number(network: Network) -> bool:
    """Return whether the only input holds one value, and has no dynamic axis but the batch."""
    tensors = network.main.inputs
    shape = (tensors[0].signature or tensors[0].shape) if len(tensors) == 1 else None
    return shape is not None and tensors[0].size == 1 and all(size == 1 for size in shape[1:])


def _get_value_kind(value: Any) -> object:
    """Return a key that is equal for two inputs of one data set."""
    is_image = isinstance(value, str | os.PathLike) or images.is_image(value)
    return "image" if is_image else getattr(value, "shape", type(value))


def _has_items(x: Any, y: Any) -> bool:
    """Return whether `x` and `y` must be paired item by item, as one is no array."""
    is_ragged = isinstance(y, list | tuple) and len(x) == len(y) and any(map(_is_structured, y))
    return isinstance(x, list | tuple) or is_ragged


def _is_structured(label: Any) -> bool:
    """Return whether `label` is a table of boxes, an image or a prediction, not numbers."""
    if isinstance(label, list):
        return not label or isinstance(label[0], Mapping)
    is_numbers = np.isscalar(label) or isinstance(label, np.ndarray | tuple)
    return not is_numbers or np.ndim(label) > 2


def _is_one_hot(rows: Any) -> bool:
    array = np.asarray(rows)
    return array.ndim == 2 and bool(np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all())


def _is_labelled(item: Any, network: Network) -> bool:
    """Return whether `item` is (input, label), rather than two inputs or two numbers."""
    if not (isinstance(item, list | tuple) and len(item) == 2):
        return False
    if len(network.main.inputs) == 1:
        return not isinstance(item[0], int | float) or _takes_one_number(network)
    return isinstance(item[0], list | tuple | Mapping)


def _is_single_sample(tensor: Tensor, array: Any) -> bool:
    """Return whether `array` is one sample, rather than samples along its first axis."""
    has_input_shape = array.shape == tensor.shape and tensor.shape[:1] != (1,)
    return has_input_shape or (len(array.shape) > 1 and (1, *array.shape) == tensor.shape)


def _is_batch(tensor: Tensor, value: Any) -> bool:
    shape = tuple(getattr(value, "shape", ()))
    return len(shape) > 1 and shape[0] > 1 and (1, *shape[1:]) == tensor.shape


def list_directory(directory: Path) -> list[str]:
    try:
        names = sorted(os.listdir(directory))  # noqa: PTH208 - names take far less memory than paths
    except OSError as error:
        raise InputError(f"Cannot list {directory}: {error.strerror}.") from error
    return [
        name for name in names if not name.startswith(".") and name.lower() not in _IGNORED_NAMES
    ]


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    if directory.resolve() in ancestors:  # a symbolic link cycle
        return
    for name in list_directory(directory):
        path = directory / name
        if path.is_dir():
            yield from walk_files(path, (*ancestors, directory.resolve()))
        else:
            yield path
