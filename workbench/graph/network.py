"""Ops, graphs and networks."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.graph.tensor import Shape, Tensor
from workbench.utils.formatting import shorten_name

OFFLINE_PLAN_KEY = "OfflineMemoryAllocation"  # the metadata that holds tensors' arena offsets


@dataclass(eq=False, repr=False)
class Op:
    """One op, in its format's vocabulary: CONV_2D with stride_h, or Conv with strides."""

    index: int
    type: str
    inputs: list[Tensor | None]  # None for an omitted optional input
    outputs: list[Tensor]
    attributes: dict[str, Any] = field(default_factory=dict)  # enumerations as their names
    name: str = ""  # the file's name for the op, else its first output's
    subgraphs: dict[str, int] = field(default_factory=dict)  # role → index in Network.graphs
    is_custom: bool = False
    custom_options: bytes | None = None  # a custom op's opaque attributes
    intermediates: list[Tensor] = field(default_factory=list)  # quantization of inner results
    version: int | None = None  # the kernel version that the file requires, if it states one
    format_data: Any = None  # a dataclass of the op's format; `Graph.copy` copies it shallowly

    @property
    def operands(self) -> list[Tensor]:
        """The inputs that are present."""
        return [tensor for tensor in self.inputs if tensor is not None]

    def __repr__(self) -> str:
        name = shorten_name(self.name, 60)
        return f"op {self.index} {self.type}" + (f" ({name})" if name else "")


@dataclass(eq=False, repr=False)
class Graph:
    """Ops in execution order. The `index` of a tensor or an op is its position in these lists."""

    name: str
    tensors: list[Tensor]
    ops: list[Op]
    inputs: list[Tensor]
    outputs: list[Tensor]
    format_data: Any = None  # a dataclass of the graph's format

    def get_producers(self) -> dict[Tensor, Op]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    def get_consumers(self) -> dict[Tensor, list[Op]]:
        consumers: dict[Tensor, list[Op]] = {tensor: [] for tensor in self.tensors}
        for op in self.ops:
            for tensor in dict.fromkeys(op.operands):
                consumers[tensor].append(op)
        return consumers

    def list_required_tensors(self) -> list[Tensor]:
        """Return `tensors`, then any intermediates and quantization tensors that it lacks.

        No op reads those, so a transform that removes unused tensors may have removed them.
        """
        intermediates = (tensor for op in self.ops for tensor in op.intermediates)
        required = dict.fromkeys([*self.tensors, *intermediates])
        worklist = list(required)
        for tensor in worklist:
            for other in tensor.quantization_tensors.values():
                if other not in required:
                    required[other] = None
                    worklist.append(other)
        return worklist

    def copy(self) -> Graph:
        """Return a copy with new tensors and ops, in the same order. Constant data is shared."""
        copies = {
            t: replace(t, format_data=copy(t.format_data)) for t in self.list_required_tensors()
        }
        for index, tensor in enumerate(copies.values()):
            if index >= len(self.tensors):
                tensor.index = index
            if references := tensor.quantization_tensors:
                tensor.quantization_tensors = {k: copies[t] for k, t in references.items()}
        ops = [
            replace(
                op,
                inputs=[tensor and copies[tensor] for tensor in op.inputs],
                outputs=[copies[tensor] for tensor in op.outputs],
                attributes=dict(op.attributes),
                intermediates=[copies[tensor] for tensor in op.intermediates],
                format_data=copy(op.format_data),
            )
            for op in self.ops
        ]
        inputs, outputs = ([copies[t] for t in side] for side in (self.inputs, self.outputs))
        return Graph(
            self.name,
            list(copies.values()),
            ops,
            inputs,
            outputs,
            copy(self.format_data),
        )

    def renumber(self) -> None:
        """Set each index to its position, in a new graph. To edit a graph, use `GraphEditor`."""
        for index, tensor in enumerate(self.tensors):
            tensor.index = index
        for index, op in enumerate(self.ops):
            op.index = index


@dataclass(frozen=True)
class Signature:
    """A named entry point: a graph, and names for its inputs and outputs."""

    key: str
    graph: int
    inputs: dict[str, int]  # name → tensor index
    outputs: dict[str, int]


@dataclass(frozen=True, repr=False)
class LoadedFile:
    """The file that a network was read from, and what writing the network would change in it.

    Attributes:
        stated_shapes: By index in the main graph, the file's shape of each tensor for which shape
            inference gave another.
        nonstandard_encodings: By graph index and tensor index, a description of how the file
            stores a tensor, where a writer would store it in the standard way.
    """

    data: bytes
    stated_shapes: dict[int, Shape] = field(default_factory=dict)
    nonstandard_encodings: dict[tuple[int, int], str] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Network:
    """The contents of a model file. Treated as read-only once built: transforms edit a copy."""

    format: str  # a name in `FORMATS`, such as "tflite", "onnx" or "tosa"
    graphs: list[Graph]
    name: str = "model"
    description: str = ""
    metadata: dict[str, bytes] = field(default_factory=dict)
    signatures: list[Signature] = field(default_factory=list)
    attachments: dict[str, bytes] = field(default_factory=dict)  # packed files, such as labels
    format_data: Any = None  # a dataclass of the network's format
    is_sample: bool = False  # a built-in sample, or made from one
    converted_from: str = ""  # the name of the model of another format that this is made from
    conversion_notes: tuple[str, ...] = ()  # the choices of that conversion that affect a verdict
    # Not copied: a derived network stands for the bytes that writing it gives.
    loaded_file: LoadedFile | None = field(default=None, init=False)

    @property
    def provenance_notes(self) -> list[str]:
        """The notes that every verdict adds, so that it is not taken for one on another file."""
        conversion = f"This is about {self.name}, converted from {self.converted_from}."
        sample = f"{self.name} is {'made from ' * (not self.loaded_file)}a built-in sample."
        conversion_notes = [conversion, *self.conversion_notes] if self.converted_from else []
        return conversion_notes + [sample] * self.is_sample

    @property
    def main(self) -> Graph:
        return self.graphs[0]

    def iterate_ops(self) -> Iterator[Op]:
        return (op for graph in self.graphs for op in graph.ops)

    def copy(self) -> Network:
        return replace(
            self,
            graphs=[graph.copy() for graph in self.graphs],
            metadata=dict(self.metadata),
            signatures=list(self.signatures),
            attachments=dict(self.attachments),
            format_data=copy(self.format_data),
        )
