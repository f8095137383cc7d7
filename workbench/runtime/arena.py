"""The host arena: one allocation for a program's activations, scratch and persistent data."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench.backends.base import ARENA_ALIGNMENT
from workbench.errors import BudgetError
from workbench.utils.allocation import make_out_of_memory_error
from workbench.utils.display import Displayable
from workbench.utils.messages import format_option

if TYPE_CHECKING:
    import pandas as pd

CATEGORIES = ("activations", "scratch", "variables", "op data", "bookkeeping")
_HEAD_CATEGORIES = ("activations", "scratch")


class AllocationRequest(NamedTuple):
    """A buffer to allocate in the arena. `category` is one of `CATEGORIES`."""

    key: Hashable
    category: str
    nbytes: int


def allocate_aligned(nbytes: int) -> np.ndarray:
    """Return `nbytes` zeroed bytes whose address is a multiple of `ARENA_ALIGNMENT`."""
    try:
        raw = np.zeros(nbytes + ARENA_ALIGNMENT, np.uint8)
    except (MemoryError, ValueError) as error:
        detail = f"Unable to allocate an arena of {nbytes:,} bytes"
        raise make_out_of_memory_error(detail) from error
    start = -raw.ctypes.data % ARENA_ALIGNMENT
    return raw[start : start + nbytes]


class Arena(Displayable):
    """One block of memory: the head is non-persistent, and the tail persists between runs.

    "bookkeeping" is the padding that aligns each allocation. Code and weights are not included.
    """

    SERIALIZED_ATTRIBUTES = ("categories", "head", "tail", "used", "size", "allocated")

    def __init__(
        self,
        activations: int,
        scratch: int,
        requests: Sequence[AllocationRequest] = (),
        size: int | None = None,
    ) -> None:
        self.categories = dict.fromkeys(CATEGORIES, 0)
        self.categories.update(activations=activations, scratch=scratch)
        self._slices: dict[Hashable, slice] = {}
        self.head = end = activations + scratch
        for request in sorted(
            requests, key=lambda request: request.category not in _HEAD_CATEGORIES
        ):
            padding = -end % 16 if request.nbytes else 0
            self._slices[request.key] = slice(end + padding, end + padding + request.nbytes)
            end += padding + request.nbytes
            self.categories[request.category] += request.nbytes
            self.categories["bookkeeping"] += padding
            if request.category in _HEAD_CATEGORIES:
                self.head = end
        self.used = end
        self.tail = end - self.head
        self.size = end if size is None else size
        self.memory: np.ndarray | None = None
        self.allocated = False

    def require_fit(self) -> None:
        if self.used > self.size:
            raise BudgetError(
                f"The arena has {self.size:,} bytes but this program needs {self.used:,}. "
                f"Compile with {format_option('arena_size', self.used)} or more.",
                self.used,
            )

    def allocate(self) -> np.ndarray:
        if self.memory is None:
            self.require_fit()
            self.memory, self.allocated = allocate_aligned(self.size), True
        return self.memory

    def release(self) -> None:
        self.memory, self.allocated = None, False

    def get_region(self, key: Hashable) -> np.ndarray:
        return self.allocate()[self._slices[key]]

    def get_span(self, first_key: Hashable, last_key: Hashable) -> np.ndarray:
        """Return the bytes from the start of one region to the end of a later one."""
        return self.allocate()[self._slices[first_key].start : self._slices[last_key].stop]

    @property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.categories.items(), columns=["category", "bytes"])

    def summary(self) -> str:
        return (
            f"Host arena: {self.used:,} of {self.size:,} bytes used (head {self.head:,}, "
            f"tail {self.tail:,}){'' if self.allocated else ', not allocated'}."
        )
