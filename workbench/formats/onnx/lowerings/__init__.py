"""Lowers ONNX ops to core ops. Importing a module registers its lowerings in `LOWERINGS`."""

from workbench.formats.onnx.lowerings import (  # noqa: F401
    control,
    einsum,
    elementwise,
    functions,
    indexing,
    linear,
    microsoft,
    quantized,
    recurrent,
    reductions,
    resampling,
    selection,
    shapes,
    signals,
    windows,
)
from workbench.formats.onnx.lowerings.registry import LOWERINGS, get_lowering

__all__ = ["LOWERINGS", "get_lowering"]
