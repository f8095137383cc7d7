"""A cascade, as an option of the compiler and in a schedule. Packages store its fields."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

from workbench.errors import InputError

AXES = {"height": 1, "width": 2}  # of NHWC


@dataclass(frozen=True, init=False)
class Cascade:
    """Consecutive ops that run interleaved, at most `stripe` rows (or columns) at a time.

    Their intermediate tensors are stored in rolling buffers of a few rows, never whole.

    Args:
        ops: Indices of ops in the main graph.
        axis: "height" to stripe by rows, or "width" to stripe by columns.
        stripe: The maximum number of rows or columns per stripe.

    Raises:
        InputError: `ops` is empty or not integers, `axis` is unknown, or `stripe` is below 1.
    """

    ops: tuple[int, ...]
    axis: str
    stripe: int

    def __init__(self, ops: Iterable[int], axis: str = "height", stripe: int = 1) -> None:
        try:
            indices = tuple(sorted(set(map(operator.index, ops))))
            rows = operator.index(stripe)
        except TypeError as error:
            raise InputError(
                f"A cascade takes integer ops and stripe, got ops={ops!r:.60}, "
                f"stripe={stripe!r:.60}. Write Cascade(ops=[0, 1, 2], stripe=4)."
            ) from error
        if not indices:
            raise InputError("A cascade needs at least one op. For no cascades, pass cascades=[].")
        if not isinstance(axis, str) or axis not in AXES:
            raise InputError(f'The axis of a cascade is "height" or "width", not {axis!r}.')
        if rows < 1:
            raise InputError(f"The stripe of a cascade is at least 1, not {rows}.")
        vars(self).update(ops=indices, axis=axis, stripe=rows)

    def __repr__(self) -> str:
        first, last = self.ops[0], self.ops[-1]
        is_range = len(self.ops) == last + 1 - first > 3
        ops = range(first, last + 1) if is_range else list(self.ops)
        return f"Cascade(ops={ops}, axis={self.axis!r}, stripe={self.stripe})"
