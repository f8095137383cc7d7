"""The part of a model that programs, diffs and reports depend on."""

import hashlib
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from workbench.analysis.tables import make_op_table
from workbench.analysis.tasks.decoder import Decoder, TaskOption
from workbench.analysis.tasks.resolution import resolve_decoder
from workbench.api.options import check_keywords
from workbench.data.default_input import DefaultInput
from workbench.data.inputs import Inputs, prepare_inputs
from workbench.data.labels import append_onnx_labels, embed_labels, get_embedded_labels
from workbench.data.normalization import append_onnx_normalization, find_first_normalization
from workbench.data.options import InputOptions, Normalize
from workbench.errors import InputError, UnsupportedError, prefix_errors
from workbench.formats.loading import read_network
from workbench.graph import Graph, Network, Tensor
from workbench.lowering.network_analysis import NetworkAnalysis, analyze_network
from workbench.lowering.registry import FORMATS
from workbench.lowering.shape_inference import resize_inputs
from workbench.runtime.custom import get_requested_buffer_sizes
from workbench.runtime.options import CustomOpClasses
from workbench.runtime.package import PortableModel
from workbench.sources.loader import Source, read_source
from workbench.targets.target import Target, resolve_target
from workbench.utils.byte_size import resolve_byte_size
from workbench.utils.display import Displayable

if TYPE_CHECKING:
    import pandas as pd

    from workbench.analysis.model_summary import ModelSummary
    from workbench.backends.npu.precompiled.description import PrecompiledModel
    from workbench.memory.plan import Plan


def load_network(location: Any, shapes: Any = None, samples: bool = True) -> tuple[Network, Source]:
    """Read and parse the model at `location`, which is the `source` that `load` documents."""
    source = read_source(location, samples)
    network = resize_inputs(read_network(source.data, source.name, source.locator), shapes)
    network.is_sample = source.is_sample
    return network, source._replace(locator=None)


class ModelBase:
    """A network with its labels and source: static analysis, input preparation and serialization.

    Attributes:
        network: The graphs, in the terms of the model's file format.
        labels: The class names: `user_labels`, else those embedded in the file, else None.
        user_labels: The caller's class names. They apply to every output, whereas embedded labels
            belong to one output.
        user_task: The caller's `task`, or None.
        source: The file that the model was read from, or None if it was built or transformed.
        sample_image: A built-in sample's default input, or None.
        source_paths: The files that the model derives from, which no output may replace.
    """

    transform_result: Displayable | None = None
    user_task: TaskOption | None = None

    def __init__(
        self, network: Network, labels: Sequence[str] | None = None, source: Source | None = None
    ) -> None:
        self.network = network
        self.user_labels = None if labels is None else list(labels)
        self.labels = get_embedded_labels(network) if labels is None else self.user_labels
        self.source = source
        self.sample_image = source.image if source else None
        self.source_paths = (source.path,) if source and source.path else ()

    def get_tflite_model(self, io_layout: str = "keep") -> Self:
        """Return this model if it is .tflite, else its conversion, which is made once."""
        if FORMATS[self.format].runs_on_tflm:
            return self
        if io_layout not in self._conversions:
            from workbench.transforms.convert import convert

            result = convert(self.network, io_layout)
            converted = self._derive_model(
                result.network, self.user_labels, transform_result=result
            )
            self._conversions[io_layout] = converted
        return self._conversions[io_layout]

    def get_model_for_target(self, target: Target | None) -> Self:
        """Return the model that a verdict on `target` is about: the .tflite form, if any."""
        try:
            return self.get_tflite_model() if target else self
        except UnsupportedError:  # its verdict is then that the runtime cannot read the format
            return self

    @cached_property
    def _conversions(self) -> dict[str, Self]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the caches, which hold unpicklable functions and are recomputed on use."""
        cache_names = ("analysis", "decoder", "model_summary", "_conversions", "_default_program")
        return {name: value for name, value in vars(self).items() if name not in cache_names}

    def _derive_model(
        self,
        network: Network,
        labels: Sequence[str] | None,
        source: Source | None = None,
        *,
        transform_result: Displayable | None = None,
    ) -> Self:
        model = type(self)(network, labels, source)
        model.transform_result = transform_result
        model.sample_image, model.source_paths = self.sample_image, self.source_paths
        model.user_task = self.user_task
        return model

    def _apply_task(self, task: TaskOption | None) -> Self:
        """Return this model with `task`, checked against its outputs. None keeps the task."""
        if task is None:
            return self
        model = copy(self)  # without the cached `decoder`
        model.user_task = task
        model.decoder.validate()
        return model

    @cached_property
    def decoder(self) -> Decoder:
        """What turns the main graph's outputs into detections, a segmentation or keypoints."""
        return resolve_decoder(self.network, self.user_task, self.user_labels)

    @property
    def task(self) -> str | None:
        """What the model does: "classification", "detection", "segmentation" or "pose".

        It is None unless the caller or the file states it, or the outputs leave no doubt. Only the
        caller can state "regression".
        """
        return self.decoder.task

    @property
    def name(self) -> str:
        return self.network.name

    @property
    def format(self) -> str:
        return self.network.format

    @property
    def inputs(self) -> list[Tensor]:
        return list(self.network.main.inputs)

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.network.main.outputs)

    @property
    def signatures(self) -> list[str]:
        """The keys of the model's entry points."""
        return [signature.key for signature in self.network.signatures]

    def get_entry_graph(self, signature: str | None = None) -> Graph:
        """Return the graph that `signature` runs, or the main graph for None."""
        graphs = {s.key: self.network.graphs[s.graph] for s in self.network.signatures}
        if signature is not None and signature not in self.signatures:
            raise InputError(f"{self.name} has no signature {signature!r}; it has {list(graphs)}.")
        return self.network.main if signature is None else graphs[signature]

    @cached_property
    def analysis(self) -> NetworkAnalysis:
        return analyze_network(self.network)

    @property
    def ops(self) -> "pd.DataFrame":
        """One row per op of the main graph, in file order."""
        return make_op_table(self.network.main, self.analysis)

    @cached_property
    def sha256(self) -> str:
        """The hex digest of the source file or, without one, of `to_bytes()`."""
        return hashlib.sha256(self.source.data if self.source else self.to_bytes()).hexdigest()

    @cached_property
    def model_summary(self) -> "ModelSummary":
        from workbench.analysis.model_summary import ModelSummary
        from workbench.memory.plan import plan_memory

        origin = self.source.origin if self.source else ""
        plan, label_count = plan_memory(self.network), len(self.labels or ())
        return ModelSummary(self.network, self.analysis, plan, origin, label_count)

    @property
    def precompiled(self) -> "PrecompiledModel | None":
        """For a file that is compiled for an Ethos-U, its memories, cycles and layers."""
        return self.model_summary.precompiled

    def validate(self) -> None:
        """Check the graph without running it.

        Raises:
            InvalidModelError: An op breaks a rule. The message names the op and the rule.
        """
        with prefix_errors(self.name):
            FORMATS[self.format].validate(self.network)
            for error in self.analysis.errors:
                raise type(error)(str(error))

    @check_keywords
    def plan(
        self,
        budget: int | str | None = None,
        custom_ops: CustomOpClasses | None = None,
        *,
        target: Target | str | None = None,
        reorder: bool = False,
        effort: float = 0.1,
    ) -> "Plan":
        """Plan the arena that the model needs on a device.

        Args:
            budget: The available arena, in bytes or as text such as "64KB". The default is the
                target's `ram`.
            custom_ops: `CustomOp` classes by op name. The buffers that they request are counted.
            target: A `Target`, or the name of a CPU such as "cortex-m4". With None, the total
                and the verdict hold for every built-in target. With one, an ONNX or a TOSA model
                is planned as the .tflite file that `save` would write.
            reorder: If true, plan the best op order found instead of the file's.
            effort: The relative length of the search for a smaller allocation, from 0 up.

        Returns:
            The allocation of every buffer, the arena size, and the verdict on `budget`.

        Raises:
            InputError: `budget`, `target` or `effort` is invalid.
            InvalidModelError: An op breaks a rule.
        """
        from workbench.memory.plan import plan_memory

        target = resolve_target(target)
        self.validate()
        network = self.get_model_for_target(target).network
        extra = get_requested_buffer_sizes(network, custom_ops) if custom_ops else None
        budget = resolve_byte_size(budget)
        return plan_memory(
            network,
            budget,
            target=target,
            custom_requests=extra,
            reorder=reorder,
            effort=effort,
        )

    @check_keywords
    def prepare(
        self,
        inputs: Any = None,
        *,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        seed: int | None = None,
    ) -> Inputs:
        """Convert `inputs` to the arrays that a run would take.

        Args:
            inputs: An array, an image or a file; a list of these in input order; or a dict of them
                by name. With neither `inputs` nor `fill`, a sample uses its own image and any
                other model a random fill.
            normalize: The scaling of image pixels: "[0,1]", "[-1,1]", "[0,255]", "imagenet", or a
                dict with "mean" and "std". The default is in the model's metadata.
            resize: How an image of another size is fitted: "stretch", "letterbox" or "crop".
                The default is "stretch", or what the model's exporter does.
            channel_order: The order of the colour channels that the model takes: "rgb" or "bgr".
            frontend: What turns audio into the model's features: "micro", "logmel", "mfcc",
                "waveform", or a preprocessor model or its path. Settings follow a colon, as in
                "mfcc:coefficients=13,step_ms=10", or are a dict with the key "type".
            fill: "zeros", "ones" or "random", for each input that `inputs` omits.
            seed: The seed of a random fill. The default is 0.

        Returns:
            The `arrays`, and `notes` that say where each came from.

        Raises:
            InputError: An input is missing or does not match its tensor, or an option is invalid.
        """
        options = InputOptions(normalize, resize, channel_order, frontend, fill, seed)
        return self.prepare_for_graph(self.network.main, inputs, options)

    def prepare_for_graph(self, graph: Graph, inputs: Any, options: InputOptions) -> Inputs:
        """Convert `inputs` as `prepare` does, for any entry graph."""
        if isinstance(inputs, Inputs):  # only checked against `graph`
            return replace(inputs, arrays=prepare_inputs(self.network, graph, inputs.arrays).arrays)
        if inputs is None and options.fill is None:
            if not (self.sample_image and graph is self.network.main):
                prepared = prepare_inputs(self.network, graph, None, options)
                note = f"No input given: using a random fill, seed {options.seed or 0}."
                return replace(prepared, notes=[note])
            note = "No input given: using the sample's own image."
            inputs = DefaultInput(self.sample_image, {}, note)
        if not isinstance(inputs, DefaultInput):
            return prepare_inputs(self.network, graph, inputs, options)
        options = InputOptions(**{**inputs.options, **options.to_keywords()})
        prepared = prepare_inputs(self.network, graph, inputs.value, options)
        return replace(prepared, notes=[inputs.note, *prepared.notes])

    @check_keywords
    def to_bytes(self, format: str | None = None) -> bytes:
        """Serialize the model, with its labels.

        Args:
            format: The model's own format, which is the default, "tflite" or "onnx".

        Returns:
            The content of a model file.

        Raises:
            UnsupportedError: `format` cannot represent the model or its labels.
        """
        format = format or self.format
        if format == "tflite" != self.format:
            return self.get_tflite_model().to_bytes()
        if format == self.format and self.user_labels:
            return self._serialize(embed_labels(self.network, self.user_labels), format)
        data = self._serialize(self.network, format)
        if format == self.format or FORMATS[format].label_storage != "metadata":
            return data
        if normalization := find_first_normalization(self.network):
            data = append_onnx_normalization(data, normalization)
        return append_onnx_labels(data, self.labels) if self.labels else data

    def _serialize(self, network: Network, format: str) -> bytes:
        if format in FORMATS and FORMATS[format].can_write(network):
            return FORMATS[format].write(network)
        choices = " or .".join(
            name for name in FORMATS if name == "tflite" or FORMATS[name].can_write(network)
        )
        raise UnsupportedError(f"{self.name} can be saved as .{choices}, not as .{format}.")

    def to_portable(self) -> PortableModel:
        """Return the model file and input shapes that a package or a server needs."""
        if not FORMATS[self.format].can_write(self.network):
            raise UnsupportedError(
                f"A package or a server needs the model's file, and the {self.format} format "
                "cannot write one. Save the model as .onnx, and load that."
            )
        shapes = [list(tensor.shape) for tensor in self.inputs]
        return PortableModel(self._serialize(self.network, self.format), self.name, shapes)
