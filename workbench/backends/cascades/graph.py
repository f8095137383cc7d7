"""What cascade scheduling knows of a model: time steps, receptive fields and live ranges."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Protocol

from workbench.core import window
from workbench.core.graph import Value
from workbench.graph import Shape
from workbench.utils.int_math import round_up

ALIGNMENT = 16  # bytes, of every buffer

compute_input_rows = lru_cache(maxsize=1 << 14)(window.compute_input_rows)


class ReceptiveField(NamedTuple):
    """The rows, of an input's `size`, that a layer's output rows depend on."""

    size: int
    extent: int = 1
    stride: int = 1  # 0 for an input that is broadcast
    pad_before: int = 0
    is_reshaped: bool = False  # then these are not the rows that the input's producer writes

    def compute_input_rows(self, start: int, stop: int) -> window.Stripe:
        return compute_input_rows(
            start, stop, self.size, self.extent, self.stride, 1, self.pad_before
        )

    def reverse(self, output_size: int) -> ReceptiveField:
        """Return the same field with input and output rows both counted from the end."""
        input_extent = window.compute_input_extent(output_size, self.stride, self.extent)
        return self._replace(pad_before=input_extent - self.size - self.pad_before)


class StripedLayer(Protocol):
    """A time step that can be part of a cascade."""

    @property
    def output(self) -> Value: ...

    @property
    def receptive_fields(self) -> Mapping[int, Mapping[Value, ReceptiveField | None]]:
        """For each NHWC axis that it can be striped along, the receptive field of each input.

        It is None for an input whose rows are not read in order.
        """


@dataclass(eq=False)
class FeatureMap:
    """A value in memory, and its live range in time steps."""

    value: Value
    shape: Shape  # NHWC
    first_step: int = -1  # the producer, or -1 for a graph input
    last_step: int = 0  # the last consumer, inclusive
    is_spilled: bool = False  # outside the memory that is allocated, unless in a rolling buffer
    consumer_count: int = 0
    depth: int = 0  # layers on the longest path from a graph input

    @cached_property
    def whole_bytes(self) -> int:
        return self.value.nbytes

    @cached_property
    def allocated_bytes(self) -> int:
        """The memory that is allocated for the whole feature map."""
        return 0 if self.is_spilled else self.get_allocated_bytes()

    def get_storage_bytes(self, axis: int = 0, rows: int = 0) -> int:
        """Return the size of the whole feature map or, with `axis`, of `rows` rows along it."""
        return self.whole_bytes // self.shape[axis] * rows if axis else self.whole_bytes

    def get_allocated_bytes(self, axis: int = 0, rows: int = 0) -> int:
        """Return `get_storage_bytes(axis, rows)`, rounded up to `ALIGNMENT`."""
        return round_up(self.get_storage_bytes(axis, rows), ALIGNMENT)


class StepGraph[MapType: FeatureMap = Any]:
    """The time steps of a model, and the feature maps that they read and write.

    Attributes:
        striped_layers: For each time step, its layer, or None if no cascade can include it.
        maps_by_first_step: The feature maps that are not spilled, as is `maps_by_last_step`.
    """

    striped_layers: Sequence[StripedLayer | None]

    def set_feature_maps(self, feature_maps: dict[Value, MapType]) -> None:
        self.feature_maps = feature_maps
        times = range(-1, len(self.striped_layers) + 1)
        self.maps_by_first_step: dict[int, list[MapType]] = {step: [] for step in times}
        self.maps_by_last_step: dict[int, list[MapType]] = {step: [] for step in times}
        for feature_map in (item for item in feature_maps.values() if not item.is_spilled):
            self.maps_by_first_step[feature_map.first_step].append(feature_map)
            self.maps_by_last_step[feature_map.last_step].append(feature_map)

    def get_output_map(self, step: int) -> MapType:
        layer = self.striped_layers[step]
        assert layer is not None
        return self.feature_maps[layer.output]


def analyze_liveness[MapType: FeatureMap](
    inputs: Iterable[Value],
    steps: Sequence[tuple[Iterable[Value], Iterable[Value]]],
    outputs: Iterable[Value],
    create_feature_map: Callable[[Value], MapType],
) -> dict[Value, MapType]:
    """Return a feature map for each value. `steps` are the inputs and outputs of each step."""
    feature_maps = {value: create_feature_map(value) for value in inputs}
    for index, (step_inputs, step_outputs) in enumerate(steps):
        sources = [feature_maps[value] for value in step_inputs]
        for source in sources:
            source.last_step = index
            source.consumer_count += 1
        depth = 1 + max((source.depth for source in sources), default=0)
        for value in step_outputs:
            output = feature_maps[value] = create_feature_map(value)
            output.first_step, output.last_step, output.depth = index, index, depth
    for value in outputs:
        feature_maps[value].last_step = len(steps)
    return feature_maps
