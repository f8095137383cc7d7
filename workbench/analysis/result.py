"""The outputs and captured tensors of one run."""

import io
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.analysis.tables import make_dataframe
from workbench.analysis.tasks.class_scores import find_output_ambiguity, find_ranking_problem
from workbench.analysis.tasks.decoder import GETTERS, Decoder, format_matching_heads
from workbench.analysis.tasks.predictions import Detections, Keypoints, Prediction, Segmentation
from workbench.analysis.top_k import TopK
from workbench.core.dtypes import is_extension_dtype
from workbench.data.image_geometry import ImageGeometry
from workbench.data.inputs import Inputs, prepare_inputs
from workbench.data.labels import get_embedded_labels
from workbench.errors import InputError, UnknownNameError
from workbench.graph import Graph, Network, Tensor
from workbench.graph.tensor import format_shape
from workbench.utils.display import Displayable
from workbench.utils.filesystem import PathLike
from workbench.utils.messages import format_option
from workbench.utils.output_files import OutputKind, write_output

if TYPE_CHECKING:
    import pandas as pd

    from workbench.analysis.audio_timeline import Timeline
    from workbench.data.audio.windows import AudioWindows

# An .npy header may end in any number of spaces. More than NumPy adds mark a file as Workbench's.
_NPY_PADDING = b" " * 128
_RESULT_OUTPUT = OutputKind(
    "a saved result", rb"(PK\x03\x04.*?)?\x93NUMPY.{4}\{[^\n]*" + _NPY_PADDING + rb"\n"
)


class NamedArrays(Mapping[str, np.ndarray]):
    """An ordered mapping of arrays, which also accepts an alias in place of a key."""

    def __init__(self, arrays: dict[str, np.ndarray], aliases: Mapping[Any, str]) -> None:
        self._arrays, self._aliases = arrays, aliases

    def resolve_key(self, name: Any) -> str:
        key = name if name in self._arrays else self._aliases.get(name)
        if key not in self._arrays:
            key_list = ", ".join(map(repr, list(self._arrays)[:8]))
            raise UnknownNameError(
                f"There is no tensor {name!r} here. The first names are {key_list}."
            )
        return str(key)

    def __getitem__(self, name: Any) -> np.ndarray:
        return self._arrays[self.resolve_key(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(self._arrays)


class RunContext(NamedTuple):
    """What all results of one program and entry point share."""

    network: Network
    graph: Graph
    backend: str
    labels: Sequence[str] | None  # set by the user; override the model file's
    decoder: Decoder


class Result(Displayable):
    """The outputs of one run, as `Program.run` returns them. Later runs do not change them.

    Attributes:
        arrays: The outputs in order, in the model's dtypes.
        input_values: The caller's arrays, if `inputs` has yet to be derived from them.
        captured: Every input and op result if the run had `capture=True`, else None.
        input_paths: The files that the run read, which `save` must not overwrite.
        timeline: For audio of several windows, the first output over time; otherwise None.
    """

    input_values: tuple[Any, ...] | None = None
    captured: Mapping[Tensor, np.ndarray] | None = None
    input_paths: Sequence[Path] = ()
    timeline: "Timeline | None" = None

    def __init__(self, run: RunContext, arrays: list[np.ndarray]) -> None:
        self.run = run
        self.arrays = arrays

    @cached_property
    def inputs(self) -> Inputs | None:
        """The preprocessed inputs. None if `Program.run` got only an array, and used it as is."""
        if self.input_values is None:
            return None
        return prepare_inputs(self.run.network, self.run.graph, self.input_values)

    @property
    def backend(self) -> str:
        return self.run.backend

    @property
    def notes(self) -> list[str]:
        """The source and the preprocessing of each input."""
        return self.inputs.notes if self.inputs else []

    @property
    def image(self) -> Any:
        """The first input that was an image, as a PIL image, or None."""
        images = self.inputs.images if self.inputs else []
        return next((image for image in images if image is not None), None)

    @property
    def audio(self) -> "AudioWindows | None":
        """The clip, its features and its windows, if an input was audio."""
        return self.inputs.audio if self.inputs else None

    @cached_property
    def outputs(self) -> NamedArrays:
        """The outputs by tensor name, signature name, `output_N` or position, in that priority."""
        keys, aliases = _name_outputs(self.run.network, self.run.graph)
        return NamedArrays(dict(zip(keys, self.arrays, strict=True)), aliases)

    @cached_property
    def tensors(self) -> NamedArrays:
        """Every input and op result, by name or by tensor index.

        Raises:
            InputError: The run did not have `capture=True`.
        """
        if self.captured is None:
            capture = format_option("capture", True)
            raise InputError(f"This run captured no intermediate tensors. Run with {capture}.")
        keys = get_dump_keys(self.run.graph)
        aliases = {alias: keys[t] for t in self.captured for alias in (t, t.index)}
        return NamedArrays(
            {keys[tensor]: array for tensor, array in self.captured.items()}, aliases
        )

    def top_k(self, k: int = 5, output: int | str = 0) -> TopK:
        """Return the classes with the highest dequantized scores.

        Args:
            k: The maximum number of classes for each row of the output.
            output: The name or position of the output that holds the scores.

        Returns:
            The classes and their scores, with labels if the model has them.

        Raises:
            InputError: `k` is less than 1, or `output` is unknown, empty or not class scores.
        """
        position = list(self.outputs).index(self.outputs.resolve_key(output))
        if problem := self.find_ranking_problem(position):
            raise InputError(problem)
        tensor = self.run.graph.outputs[position]
        labels = self.run.labels or get_embedded_labels(self.run.network, position, self.run.graph)
        top = TopK(tensor.dequantize(self.arrays[position]), k, labels, self.image, self.notes)
        top.audio, top.timeline = self.audio, self.timeline
        return top

    def find_ranking_problem(self, position: int = 0) -> str | None:
        """Return why the output at `position` is not class scores, or None if it can be."""
        run, shape = self.run, self.arrays[position].shape
        problem = find_ranking_problem(run.network, run.graph, run.decoder, position, shape)
        return problem or (None if position else find_output_ambiguity(run.decoder))

    def get_detections(
        self, threshold: float = 0.5, *, iou_threshold: float | None = None, batch_index: int = 0
    ) -> Detections:
        """Return the objects that a detector found.

        Args:
            threshold: The minimum score.
            iou_threshold: The overlap above which a box of the same class is suppressed, for a
                head that leaves that to its caller. The default is that of the head's own project.
            batch_index: The image of the batch.

        Returns:
            The boxes, as fractions of the original image's width and height.

        Raises:
            InputError: The task is not detection, or the labels do not match the classes.
        """
        return self._get_typed_prediction(Detections, threshold, iou_threshold, batch_index)

    def get_segmentation(self, *, batch_index: int = 0) -> Segmentation:
        """Return the class of each pixel of image `batch_index`, at the original image's size.

        Raises:
            InputError: The task is not segmentation, or the labels do not match the classes.
        """
        return self._get_typed_prediction(Segmentation, 0.5, None, batch_index)

    def get_keypoints(
        self, threshold: float = 0.5, *, iou_threshold: float | None = None, batch_index: int = 0
    ) -> Keypoints:
        """Return the keypoints that a pose model found.

        Args:
            threshold: The minimum score of an instance, for a model that finds several.
            iou_threshold, batch_index: As for `get_detections`.

        Returns:
            Every keypoint of each instance, as fractions of the original image's width and height.

        Raises:
            InputError: The task is not pose.
        """
        return self._get_typed_prediction(Keypoints, threshold, iou_threshold, batch_index)

    def _get_typed_prediction[P: Prediction](
        self, expected: type[P], threshold: float, iou_threshold: float | None, batch_index: int
    ) -> P:
        decoder = self.run.decoder
        if not decoder.function and decoder.task != expected.task:
            raise InputError(decoder.describe_usage(expected.task))
        prediction = self.get_prediction(threshold, iou_threshold, batch_index)
        if not isinstance(prediction, expected):
            raise InputError(
                f"The task's function returned {type(prediction).__name__}. "
                f"Use result.{GETTERS[prediction.task]}."
            )
        return prediction

    def get_prediction(
        self, threshold: float = 0.5, iou_threshold: float | None = None, batch_index: int = 0
    ) -> Prediction:
        """Return the detections, the segmentation or the keypoints, whichever the task gives."""
        geometries = self.inputs.geometries if self.inputs else []
        originals = self.inputs.originals if self.inputs else []
        geometry = dict(enumerate(geometries)).get(batch_index) or self._get_array_geometry()
        prediction = self.run.decoder.decode(
            self.arrays, geometry, threshold, iou_threshold, batch_index
        )
        prediction.image, prediction.notes = dict(enumerate(originals)).get(batch_index), self.notes
        return prediction

    def _get_array_geometry(self) -> ImageGeometry | None:
        """Return the size of an array that a dynamic image input was given, as a geometry."""
        layout = self.run.decoder.layout
        if not (layout.is_dynamic and self.inputs and self.inputs.arrays[0].ndim == 4):
            return None
        height, width = self.inputs.arrays[0].shape[1 + layout.is_channels_first :][:2]
        return ImageGeometry.from_resize((width, height), (width, height), "stretch")

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the result to a NumPy file.

        Args:
            path: An .npy for the only output; otherwise the file is an .npz of the outputs and
                any captured tensors.
            overwrite: Replace an existing file even if it is not a saved result.

        Returns:
            The path that was written.

        Raises:
            InputError: `path` is an .npy and there are several outputs.
            WorkbenchError: The file cannot be written, or must not be replaced.
        """
        data = self._encode_npy() if str(path).lower().endswith(".npy") else self._encode_npz()
        return write_output(path, data, _RESULT_OUTPUT, self.input_paths, overwrite)

    def _encode_npy(self) -> bytes:
        if len(self.arrays) != 1:
            raise InputError(f"An .npy holds one array, not {len(self.arrays)}. Use .npz.")
        return _encode_array(self.arrays[0])

    def _encode_npz(self) -> bytes:
        arrays = {**self.outputs, **(self.tensors if self.captured else {})}
        file = io.BytesIO()
        # np.savez takes names as keywords, so it cannot save a tensor that is called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                archive.writestr(f"{name}.npy", _encode_array(array))
        return file.getvalue()

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per output, with the range of its real values."""
        rows = []
        for (key, array), tensor in zip(self.outputs.items(), self.run.graph.outputs, strict=True):
            row = {"output": key, "name": tensor.name, "shape": format_shape(array.shape)}
            rows.append(
                {**row, "dtype": tensor.type_name, **_compute_statistics(tensor.dequantize(array))}
            )
        return make_dataframe(rows, ["output", "name", "shape", "dtype", "min", "max", "mean"])

    def get_terminal_table(self) -> "pd.DataFrame":
        """Return `table`, marking the statistics of quantized outputs as real values."""
        if not any(tensor.quantization for tensor in self.run.graph.outputs):
            return self.table
        return self.table.rename(columns={name: f"real {name}" for name in ("min", "max", "mean")})

    def summary(self) -> str:
        peaks = [self.timeline.summary()] if self.timeline else []
        heading = f"{self.run.network.name} ran on {self.backend}."
        return "\n".join([heading, *peaks, *self._list_task_hints(), *self.notes])

    def _list_task_hints(self) -> list[str]:
        decoder = self.run.decoder
        heads = self.image and not decoder.name and format_matching_heads(decoder.layout)
        hint = f"The model does not state its task. To decode its outputs, pass {heads}."
        return [hint] if heads else []

    def __repr__(self) -> str:
        sparklines = [self.timeline.format_sparklines()] if self.timeline else []
        return "\n".join([super().__repr__(), *sparklines])


def get_dump_keys(graph: Graph) -> dict[Tensor, str]:
    """Return each tensor's key in a dump: its name if that is unique, else `tensor_INDEX`."""
    keys: dict[str, Tensor] = {}
    for tensor in graph.tensors:
        is_valid_key = tensor.name and tensor.name not in keys and "\0" not in tensor.name
        keys[tensor.name if is_valid_key else f"tensor_{tensor.index}"] = tensor
    return {tensor: key for key, tensor in keys.items()}


def _name_outputs(network: Network, graph: Graph) -> tuple[list[str], dict[Any, str]]:
    """Return each output's key, and a map from every alias of an output to its key.

    Keys are `output_N`, unless the model uses one of those names for another tensor. Then they are
    the tensor names, so that no key of a result or of a saved capture is ambiguous.
    """
    tensors = {
        name: graph.tensors[index]
        for signature in network.signatures
        if network.graphs[signature.graph] is graph
        for name, index in signature.outputs.items()
    } | {tensor.name: tensor for tensor in (*graph.tensors, *graph.outputs)}
    keys = numbered = [f"output_{position}" for position in range(len(graph.outputs))]
    if any(tensors.get(key, t) is not t for key, t in zip(keys, graph.outputs, strict=True)):
        tensor_keys, keys = get_dump_keys(graph), []
        for position, tensor in enumerate(graph.outputs):
            keys.append(tensor_keys[tensor] + f":{position}" * (tensor_keys[tensor] in keys))
    key_by_tensor = dict(zip(graph.outputs, keys, strict=True))
    aliases: dict[Any, str] = dict(enumerate(keys))
    aliases |= zip(numbered, keys, strict=True)
    aliases |= {name: key_by_tensor[t] for name, t in tensors.items() if t in key_by_tensor}
    return keys, aliases


def _encode_array(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    # An .npy cannot name bfloat16 or float8; float32 holds their values exactly.
    np.save(file, array.astype(np.float32) if is_extension_dtype(array.dtype) else array)
    data = file.getvalue()
    length = int.from_bytes(data[8:10], "little")  # after the magic string and the version
    padded_length = (length + len(_NPY_PADDING)).to_bytes(2, "little")
    return data[:8] + padded_length + data[10 : 9 + length] + _NPY_PADDING + data[9 + length :]


def _compute_statistics(values: np.ndarray) -> dict[str, float]:
    if not values.size:
        return {}
    with np.errstate(all="ignore"):
        real_values = np.abs(values) if values.dtype.kind == "c" else values.astype(np.float64)
        return {"min": real_values.min(), "max": real_values.max(), "mean": real_values.mean()}
