"""The first result of a diff that differs, and its first differing element on each side."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.graph import Op, Tensor
from workbench.graph.op_lists import format_index_ranges
from workbench.utils.messages import format_option


class Mismatch(NamedTuple):
    """The first result that differs. `actual` and `expected` are its real values at `element`.

    `skipped_ops` lead to `op` and have no result in the dump, so the fault may be in any of them.
    """

    backend: str
    op: Op
    tensor: Tensor
    description: str
    element: tuple[int, ...] | None  # index of the first element that differs
    actual: float | None
    expected: float | None
    skipped_ops: tuple[Op, ...] = ()
    element_text: str = ""  # the element on each side, as `format_sides` gives it

    def __str__(self) -> str:
        if not self.skipped_ops:
            return self._describe_difference()
        indices = format_index_ranges([op.index for op in (*self.skipped_ops, self.op)])
        return (
            f"one of ops {indices}, of which only the last was dumped. The difference shows at "
            f"{self._describe_difference()} To find the op, dump every op's result, as "
            f"C source that is exported with {format_option('trace', True)} does."
        )

    def _describe_difference(self) -> str:
        text = f"{self.op} on {self.backend}: {self.description}."
        if self.element is None:
            return text
        return f"{text} First at {list(self.element)}: {self.element_text}."


def format_sides(
    tensor: Tensor, sides: Sequence[tuple[str, np.ndarray]], index: tuple[int, ...]
) -> str:
    """Format the element at `index` of each (name, real values) in `sides`, once if they match."""
    texts = []
    for _, values in sides:
        element = describe_element(tensor, values, index)
        stored = element.get("stored")
        texts.append(f"stored {stored}, real {element['real']}" if stored else element["real"])
    if len(set(texts)) == 1:
        return texts[0]
    return "; ".join(f"{text} on {name}" for text, (name, _) in zip(texts, sides, strict=True))


def describe_element(tensor: Tensor, real: np.ndarray, index: tuple[int, ...]) -> dict[str, str]:
    """Return the real value at `index`, and the integer that `tensor` stores for it, if any.

    A value that no integer represents, such as a float model's, gets a fraction after "≈".
    """
    value = real[index]
    if tensor.quantization is None or tensor.dtype.kind not in "iu" or not np.isfinite(value):
        return {"real": str(value)}  # the shortest digits that tell it from its neighbours
    scale, zero_point = (
        np.broadcast_to(parameter, real.shape)[index].item()
        for parameter in tensor.quantization.broadcast_parameters(real.ndim)
    )
    stored = float(value) / scale + zero_point
    # Real values are float32, which identifies an integer only below 2**23.
    is_integer = abs(stored - zero_point) < 2**23 and (
        np.float32((round(stored) - zero_point) * scale) == value
    )
    return {
        "stored": f"{round(stored)}" if is_integer else f"≈ {stored:.2f}",
        "real": f"{value:.6g}",
    }
