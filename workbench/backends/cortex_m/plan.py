"""A compiled model before linking: its calls in execution order, and the layout of its arena."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.kernel import Call
from workbench.backends.cortex_m.layers import Layer
from workbench.core.graph import Group, Operand, State, Value


@dataclass(eq=False)
class LayerGraph:
    """A core graph, lowered to layers. As there, the last inputs and outputs are those of `state`.

    Attributes:
        outputs: Each is an input, a layer's output or a constant. One may appear twice.
        layers: In execution order. Each reads only inputs and the outputs of earlier layers.
        aliases: For each reshaped value, the input or the layer's output that holds its bytes.
    """

    inputs: list[Value]
    outputs: list[Operand]
    layers: list[Layer]
    state: list[State]
    aliases: dict[Value, Value]


class WrittenRange(NamedTuple):
    """Bytes of `value`, from `value_offset` on, that are at `arena_offset` after a step."""

    value: Value
    value_offset: int
    arena_offset: int
    byte_count: int


class Step(NamedTuple):
    """The calls for one stripe of a layer, or for a copy.

    Attributes:
        group: The group that its cost is attributed to, or None.
        calls: Their pointers are relative to "arena" or to a constant.
        written: None for a copy, of a rolling buffer's rows or of a variable.
    """

    group: Group | None
    calls: Sequence[Call]
    written: WrittenRange | None = None


@dataclass(eq=False)
class Plan:
    """What `invoke` does, and where.

    Attributes:
        arena_bytes: Includes the variables, scratch memory, and room for overreads.
        input_offsets: For each of the model's inputs. `invoke` may overwrite them.
        output_offsets: For each of the model's outputs.
        variables: Each variable's offset and initial value. No other buffer overlaps it.
        offsets: For each value that is stored whole.
        estimated_instructions: The sum of the kernels' estimates.
    """

    steps: list[Step]
    arena_bytes: int
    input_offsets: list[int]
    output_offsets: list[int]
    variables: list[tuple[int, np.ndarray]]
    offsets: Mapping[Value, int]
    estimated_instructions: float
