"""Allocation failures, reported as a WorkbenchError."""

from collections.abc import Iterator
from contextlib import contextmanager

from workbench.errors import LimitError, prefix_errors


def make_out_of_memory_error(detail: object) -> LimitError:
    """Return the error for a failed allocation. NumPy's MemoryError, as `detail`, has the size."""
    cause = str(detail).rstrip(".") or "An allocation failed"
    return LimitError(
        f"This machine is out of memory. {cause}. Use smaller input shapes, or free memory."
    )


@contextmanager
def translate_memory_errors(where: object) -> Iterator[None]:
    """Like `errors.context`, and also convert allocation failures to a LimitError."""
    with prefix_errors(where):
        try:
            yield
        except MemoryError as error:
            raise make_out_of_memory_error(error) from None
        except ValueError as error:
            if not str(error).startswith("array is too big"):
                raise
            raise make_out_of_memory_error("An array is larger than the address space") from None
