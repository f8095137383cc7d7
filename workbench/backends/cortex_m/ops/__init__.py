"""Every op but convolutions and fully connected layers: its layers and their kernels."""

from workbench.backends.cortex_m.kernel import Kernel
from workbench.backends.cortex_m.layers import Layer
from workbench.backends.cortex_m.ops.builder import InstructionSet
from workbench.backends.cortex_m.ops.layer import OpLayer
from workbench.backends.cortex_m.ops.lowering import fuse_tables, lower_nodes
from workbench.backends.cortex_m.ops.pooling import is_window_sum

__all__ = ["OpLayer", "fuse_tables", "is_window_sum", "list_kernels", "lower_nodes"]


def list_kernels(layer: Layer, instruction_set: InstructionSet) -> list[Kernel]:
    """Return the kernels of `layer`: none if it is not one of this package's."""
    return [layer.create_kernel(instruction_set)] if isinstance(layer, OpLayer) else []
