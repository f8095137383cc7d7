"""Every error that a user can cause."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class WorkbenchError(Exception):
    """The base of every error that a user can cause. Its message names the cause and the remedy."""


class ModelFileError(WorkbenchError):
    """A file is missing, or is not a readable model."""


class InvalidModelError(WorkbenchError):
    """A graph, or the operands of an op, break a rule of the format."""


class UnsupportedError(WorkbenchError):
    """The model or the request is valid, but Workbench does not support it."""


class UnpredictableError(WorkbenchError):
    """An op's result is undefined for the values of a run, such as an index out of range."""


class InputError(WorkbenchError):
    """An input or an option has an invalid type or value."""


class UnknownNameError(InputError, KeyError):
    """A mapping has no entry of this name."""

    def __str__(self) -> str:
        return str(self.args[0])


class LimitError(WorkbenchError):
    """An input exceeds one of `workbench.limits`, or the host is out of memory."""


class RemoteError(WorkbenchError):
    """A server cannot be reached, or will not serve a request."""


class BudgetError(WorkbenchError):
    """A memory budget cannot be met. `needed` is the smallest budget that can, in bytes."""

    def __init__(self, message: str, needed: int = 0) -> None:
        super().__init__(message)
        self.needed = needed


@contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Prefix the message of any WorkbenchError raised inside with `prefix`."""
    try:
        yield
    except WorkbenchError as error:
        error.args = (f"{prefix}: {error}",)
        raise


@contextmanager
def translate_exceptions(
    error_type: type[WorkbenchError], format_message: Callable[[Exception], str]
) -> Iterator[None]:
    """Raise `error_type` for any foreign exception, as from zipfile, whose errors share no base."""
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:
        raise error_type(format_message(error)) from error
