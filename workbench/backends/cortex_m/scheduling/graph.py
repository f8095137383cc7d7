"""A layer graph as cascade scheduling sees it."""

from collections.abc import Mapping
from typing import NamedTuple

from workbench.backends.cascades.graph import (
    FeatureMap,
    ReceptiveField,
    StepGraph,
    analyze_liveness,
)
from workbench.backends.cortex_m.layers import Layer, LayerInput
from workbench.backends.cortex_m.plan import LayerGraph
from workbench.backends.cortex_m.scheduling.variables import Copy, insert_copies
from workbench.core.graph import Value
from workbench.graph import Shape

_ROW_AXIS = 1


class _LayerFields(NamedTuple):
    """A `StripedLayer`."""

    output: Value
    receptive_fields: dict[int, dict[Value, ReceptiveField | None]]


class ScheduleGraph(StepGraph[FeatureMap]):
    """Variables count as spilled: they have fixed offsets, after the memory that is allocated.

    Attributes:
        variable_offsets: For each variable's old and new value, relative to the first variable.
        variable_bytes: The size of all variables.
    """

    def __init__(self, graph: LayerGraph) -> None:
        self.steps, self.outputs, variable_indices = insert_copies(graph)
        self.inputs = graph.inputs[: len(graph.inputs) - len(graph.state)]
        self.variables = graph.inputs[len(self.inputs) :]
        shapes = {
            step.output: (step.batch_size, *step.output_shape)
            for step in self.steps
            if isinstance(step, Layer)
        }

        def create_feature_map(value: Value) -> FeatureMap:
            shape = shapes.get(value, (1, 1, 1, value.size))
            return FeatureMap(value, shape, is_spilled=value in variable_indices or not value.size)

        empty_values = [layer.output for layer in graph.layers if not layer.output.size]
        operands = [(_list_inputs(step), [step.output]) for step in self.steps]
        feature_maps = analyze_liveness(
            graph.inputs + empty_values, operands, self.outputs, create_feature_map
        )
        # In a cascade, the writes to a variable could precede reads of its old value.
        self.striped_layers = [
            _describe_layer(step, shapes, step.output not in variable_indices)
            for step in self.steps
        ]
        self.set_feature_maps(feature_maps)
        offsets = [0]
        for value in self.variables:
            offsets.append(offsets[-1] + feature_maps[value].get_allocated_bytes())
        self.variable_offsets = {value: offsets[i] for value, i in variable_indices.items()}
        self.variable_bytes = offsets[-1]


def _list_inputs(step: Layer | Copy) -> list[Value]:
    if isinstance(step, Copy):
        return [step.source] if isinstance(step.source, Value) else []
    return list(dict.fromkeys(operand.value for operand in step.inputs))


def _describe_layer(
    step: Layer | Copy, shapes: Mapping[Value, Shape], allows_stripes: bool
) -> _LayerFields:
    if (
        isinstance(step, Copy)
        or not allows_stripes
        or step.batch_size > 1
        or step.output_shape.height == 1
    ):
        return _LayerFields(step.output, {})
    fields: dict[Value, ReceptiveField | None] = {}
    for operand in step.inputs:
        field = _compute_receptive_field(operand, shapes.get(operand.value))
        fields[operand.value] = field if fields.get(operand.value, field) == field else None
    return _LayerFields(step.output, {_ROW_AXIS: fields})


def _compute_receptive_field(
    operand: LayerInput, written_shape: Shape | None
) -> ReceptiveField | None:
    rows, height = operand.rows, operand.shape.height
    if rows is None or operand.shape.size != operand.value.size or not operand.value.size:
        return None
    is_reshaped = written_shape is None or written_shape[:2] != (1, height)
    return ReceptiveField(height, rows.extent, rows.stride, rows.pad_before, is_reshaped)
