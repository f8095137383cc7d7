"""A future for both threads and asyncio."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any


class AwaitableFuture[T](Future[T]):
    """A `concurrent.futures.Future` that can also be awaited."""

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def execute_job(self, job: Callable[[], T]) -> None:
        """Set this future's result or exception from `job`, unless it was cancelled."""
        if self.set_running_or_notify_cancel():
            try:
                self.set_result(job())
            except BaseException as error:
                self.set_exception(error)
