"""Variables and outputs: the copies that they need, inserted among the layers."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.layers import Layer
from workbench.backends.cortex_m.plan import LayerGraph
from workbench.core.graph import Operand, Value


@dataclass(eq=False)
class Copy:
    """A time step that copies a value or a constant."""

    source: Operand
    output: Value


class StepSequence(NamedTuple):
    """A layer graph whose variables are updated in place.

    Attributes:
        outputs: For each of the model's outputs, the value that holds it after the last step.
        variable_indices: For each variable's old and new value, the variable's index.
    """

    steps: list[Layer | Copy]
    outputs: list[Value]
    variable_indices: dict[Value, int]


def insert_copies(graph: LayerGraph) -> StepSequence:
    """Update each variable after the last read of its old value.

    The layer that computes the new value writes the variable itself if it runs after that read.
    """
    layers = [layer for layer in graph.layers if layer.output.size]
    outputs = [graph.aliases.get(x, x) if isinstance(x, Value) else x for x in graph.outputs]
    output_count = len(outputs) - len(graph.state)
    old_values = graph.inputs[len(graph.inputs) - len(graph.state) :]
    variable_indices = {old: index for index, old in enumerate(old_values)}
    updates = {
        old: new
        for old, new in zip(old_values, outputs[output_count:], strict=True)
        if new is not old and old.size
    }
    last_reads = {x.value: index for index, layer in enumerate(layers) for x in layer.inputs}
    producers = {layer.output: index for index, layer in enumerate(layers)}
    copies: dict[int, list[Copy]] = defaultdict(list)  # by the index of the preceding layer

    def add_copy(source: Operand, position: int) -> Value:
        output = Value(source.shape, source.dtype, [])
        copies[position].append(Copy(source, output))
        producers[output] = position
        return output

    # An old value that an output or another variable takes is saved before it is overwritten.
    taken = dict.fromkeys(
        x for x in (*outputs[:output_count], *updates.values()) if isinstance(x, Value)
    )
    saved = {old: add_copy(old, last_reads.get(old, -1)) for old in taken if old in updates}
    for old, new in updates.items():
        position = last_reads.get(old, -1)
        if isinstance(new, np.ndarray):
            target = add_copy(new, position)
        elif producers.get(new, -1) > position and new not in variable_indices:
            target = new
        else:
            source = saved.get(new, new)
            target = add_copy(source, max(position, producers.get(source, -1)))
        variable_indices[target] = variable_indices[old]
    output_values = [
        saved.get(x, x) if isinstance(x, Value) else add_copy(x, len(layers) - 1)
        for x in outputs[:output_count]
    ]
    steps: list[Layer | Copy] = [*copies[-1]]
    for index, layer in enumerate(layers):
        steps += [layer, *copies[index]]
    return StepSequence(steps, output_values, variable_indices)
