"""Total accessors for operands, so that a malformed op gets a size instead of an exception."""

import numpy as np

from workbench.graph import Op, Tensor

_ABSENT = Tensor(-1, "", (0,), np.dtype(bool))


def get_input(op: Op, position: int) -> Tensor:
    """Return an input, or an empty tensor if the op lacks it."""
    return (op.inputs[position] if position < len(op.inputs) else None) or _ABSENT


def get_output(op: Op) -> Tensor:
    return op.outputs[0] if op.outputs else _ABSENT


def get_dimension(tensor: Tensor, axis: int) -> int:
    return tensor.shape[axis] if -len(tensor.shape) <= axis < len(tensor.shape) else 1


def is_quantized(tensor: Tensor) -> bool:
    return tensor.type_name in ("int8", "int16")
