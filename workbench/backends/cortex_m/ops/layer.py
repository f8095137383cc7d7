"""The base of this package's layers and kernels, and how they see a tensor as rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.backends.cortex_m.kernel import Kernel
from workbench.backends.cortex_m.layers import ImageShape, Layer
from workbench.backends.cortex_m.ops.builder import InstructionSet
from workbench.backends.strides import compute_row_major_strides, merge_axes
from workbench.graph import Shape


@dataclass(eq=False, kw_only=True)
class OpLayer(Layer, ABC):
    """A layer that has one kernel for each instruction set."""

    @abstractmethod
    def create_kernel(self, instruction_set: InstructionSet) -> Kernel: ...


class OpKernel[LayerType: OpLayer](Kernel[LayerType]):
    def __init__(self, layer: LayerType, instruction_set: InstructionSet) -> None:
        super().__init__(layer)
        self.instruction_set = instruction_set
        self.has_vectors = instruction_set == "mve"


def find_row_axis(shape: Shape) -> int | None:
    """Return the first axis that is longer than 1, unless that is the last axis."""
    return next((axis for axis, size in enumerate(shape[:-1]) if size > 1), None)


def view_as_image(shape: Shape, row_axis: int | None) -> ImageShape:
    """Return one image of all the elements, whose rows run through `row_axis` and those before."""
    if row_axis is None:
        return ImageShape(1, 1, math.prod(shape))
    return ImageShape(
        math.prod(shape[: row_axis + 1]), math.prod(shape[row_axis + 1 : -1]), shape[-1]
    )


def compute_byte_strides(shape: Shape, item_bytes: int) -> Shape:
    return tuple(stride * item_bytes for stride in compute_row_major_strides(shape))


def merge_loops(axes: Sequence[Shape]) -> list[Shape]:
    """Return at least one loop for `axes`, each of which is a size followed by strides."""
    return merge_axes(list(axes)) or [axes[-1]]
