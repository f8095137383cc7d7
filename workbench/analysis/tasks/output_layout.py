"""The facts about a graph's outputs from which a task is inferred and a head is decoded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.data.exporter_metadata import read_exporter_metadata
from workbench.data.image_geometry import Size
from workbench.data.images import ImageLayout, infer_image_layout
from workbench.graph import Graph, Network, Op, Shape, Tensor
from workbench.graph.op_traits import OpKind
from workbench.graph.tensor import Quantization, format_shape
from workbench.lowering.registry import FORMATS

_POST_PROCESS_OP = "TFLite_Detection_PostProcess"
# By op type in lower case, without underscores, which covers the three formats.
_ACTIVATIONS = {
    **dict.fromkeys(("softmax", "logsoftmax", "qlinearsoftmax"), "softmax"),
    **dict.fromkeys(("logistic", "sigmoid", "qlinearsigmoid"), "sigmoid"),
    "argmax": "argmax",
}
_VALUE_PRESERVING_KINDS = (OpKind.QUANTIZE, OpKind.DEQUANTIZE, OpKind.CAST, OpKind.RESHAPE)
_VALUE_PRESERVING_TYPES = ("transpose", "identity", "squeeze", "unsqueeze", "expanddims", "flatten")
# A map's two strides may differ by this ratio, since each side is rounded.
_MAX_STRIDE_RATIO = 1.2


class OutputSpec(NamedTuple):
    """One output that is not a recurrent state.

    Attributes:
        position: Its index among all outputs.
        activation: "softmax", "sigmoid" or "argmax" if that op computes its values, else "".
        is_integer: True if it holds integers that have no scale.
    """

    position: int
    shape: Shape
    quantization: Quantization | None
    activation: str
    is_integer: bool

    @property
    def vector_length(self) -> int | None:
        """The length of the one vector that each batch item has, as in N×C×1×1; else None."""
        sizes = [size for size in self.shape[1:] or self.shape if size != 1]
        return None if len(sizes) > 1 else next(iter(sizes), 1)

    @property
    def has_probability_range(self) -> bool:
        """Whether it has the 8-bit quantization that TFLite fixes for a softmax or a sigmoid."""
        q = self.quantization
        return bool(q and not q.per_channel and q.scale == 1 / 256 and q.zero_point in (0, -128))


class MapShape(NamedTuple):
    """The shape of an output that is a feature map over the input image."""

    height: int
    width: int
    channels: int
    is_channels_first: bool

    def to_channels_last(self, array: np.ndarray) -> np.ndarray:
        """Return one batch item of this map as [height, width, channels]."""
        if self.is_channels_first:
            return array.reshape(self.channels, self.height, self.width).transpose(1, 2, 0)
        return array.reshape(self.height, self.width, self.channels)


@dataclass(frozen=True)
class OutputLayout:
    """A graph's outputs, without the graph. It is small and can be pickled.

    Attributes:
        input_size: The size of the first image input, or None if there is none or it is dynamic.
        is_channels_first: Whether that input has its channels before its rows.
        batch_size: The batch size of that input, or None if it is dynamic.
        is_dynamic: Whether the shapes of a run can differ from those of `outputs`.
        exporter: The settings that YOLOv5 or Ultralytics wrote into the file.
        post_process_positions: The positions of the boxes, classes, scores and count that
            TFLite_Detection_PostProcess gives, or () without that op.
    """

    outputs: tuple[OutputSpec, ...]
    input_size: Size | None
    is_channels_first: bool
    batch_size: int | None
    is_dynamic: bool
    exporter: Mapping[str, Any]
    post_process_positions: tuple[int, ...]
    post_process_class_count: int | None

    def bind_shapes(self, arrays: Sequence[np.ndarray], input_size: Size | None) -> OutputLayout:
        """Return the layout of one run, whose outputs are `arrays`."""
        outputs = tuple(spec._replace(shape=arrays[spec.position].shape) for spec in self.outputs)
        return replace(
            self, outputs=outputs, input_size=input_size or self.input_size, is_dynamic=False
        )

    def get_map_shape(self, spec: OutputSpec) -> MapShape | None:
        """Return the shape of `spec` if it has the input image's aspect ratio, else None."""
        if self.input_size is None or len(spec.shape) not in (3, 4):
            return None
        first, second, third = (*spec.shape[1:], 1)[:3]
        candidates = [MapShape(first, second, third, False), MapShape(second, third, first, True)]
        width, height = self.input_size
        for shape in candidates[:: -1 if self.is_channels_first else 1]:
            if min(shape.height, shape.width) > 1 and shape.channels:
                ratio = (width / shape.width) / (height / shape.height)
                if max(ratio, 1 / ratio) <= _MAX_STRIDE_RATIO:
                    return shape
        return None

    def format_shapes(self) -> str:
        shapes = [format_shape(spec.shape) for spec in self.outputs]
        return ", ".join(shapes[:9]) + ", …" * (len(shapes) > 9)


def read_output_layout(network: Network, graph: Graph) -> OutputLayout:
    """Return the layout of the outputs of `graph`."""
    format, producers = FORMATS[network.format], graph.get_producers()
    image, batch_size = _find_image_input(graph, format.is_channels_first)
    state_shapes = [tensor.shape for tensor in graph.inputs[1:]]
    sources = [trace_source(network, producers, tensor) for tensor in graph.outputs]
    specs = [
        OutputSpec(
            position,
            tensor.shape,
            tensor.quantization if tensor.dtype.kind in "iu" else None,
            _ACTIVATIONS.get(_normalize_type(producers[source]), "") if source in producers else "",
            tensor.dtype.kind in "biu" and tensor.quantization is None,
        )
        for position, (tensor, source) in enumerate(zip(graph.outputs, sources, strict=True))
    ]
    positions, class_count = _find_post_process(graph, sources)
    return OutputLayout(
        tuple(
            [s for s in specs if s.shape not in state_shapes or s.position in positions] or specs
        ),
        (image.width, image.height) if image and image.width and image.height else None,
        "CH" in image.axes if image else format.is_channels_first,
        batch_size,
        any(not t.shape_known for t in graph.outputs)
        or bool(image and not (image.width and image.height)),
        read_exporter_metadata(network) if graph is network.main else {},
        positions,
        class_count,
    )


def _find_image_input(
    graph: Graph, is_channels_first: bool
) -> tuple[ImageLayout | None, int | None]:
    """Return the layout of the first input that can be an image, and its static batch size."""
    for tensor in graph.inputs:
        if (layout := infer_image_layout(tensor, is_channels_first)) and len(layout.axes) > 2:
            size = (tensor.signature or tensor.shape)[0] if layout.axes[0] == "N" else 1
            return layout, size if isinstance(size, int) and size > 0 else None
    return None, 1


def trace_source(network: Network, producers: Mapping[Tensor, Op], tensor: Tensor) -> Tensor:
    """Return the tensor whose values `tensor` holds, before any requantization or reshape."""
    get_traits = FORMATS[network.format].get_op_traits
    while (op := producers.get(tensor)) and op.operands:
        is_preserving = get_traits(op).kind in _VALUE_PRESERVING_KINDS
        if not (is_preserving or _normalize_type(op) in _VALUE_PRESERVING_TYPES):
            break
        tensor = op.operands[0]
    return tensor


def _normalize_type(op: Op) -> str:
    return op.type.rpartition(".")[2].replace("_", "").lower()


def _find_post_process(graph: Graph, sources: list[Tensor]) -> tuple[tuple[int, ...], int | None]:
    """Return the output positions of the post-processing op's results, and its class count."""
    for op in graph.ops:
        if op.type == _POST_PROCESS_OP and len(op.outputs) == 4 and set(op.outputs) <= set(sources):
            from workbench.formats.tflite.lowerings.detection import read_class_count

            return tuple(map(sources.index, op.outputs)), read_class_count(op)
    return (), None
