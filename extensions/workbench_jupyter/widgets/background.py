"""A kernel's one background measurement, which pauses while a cell or an explorer computes."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from IPython.core.getipython import get_ipython

_POLL_SECONDS = 0.05
_CELL = object()  # pauses the measurement while a cell runs


class BackgroundMeasurement:
    """Runs a measurement on a thread, in batches, between which it can be paused or stopped."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._stop_event = threading.Event()
        self._batch_lock = threading.Lock()
        self._pause_tokens: set[object] = set()
        self._shell: Any = None

    def start(self, measure: Callable[[], None], stop_event: threading.Event) -> None:
        """Stop any running measurement, then run `measure`, which must obey `stop_event`."""
        self.stop()
        previous_thread = self._thread

        def run_after_previous() -> None:
            if previous_thread:
                previous_thread.join()
            measure()

        self._install_hooks()
        if threading.current_thread() is threading.main_thread():
            self._pause_tokens.discard(_CELL)  # the running cell asks for the measurement
        self._stop_event = stop_event
        thread = threading.Thread(target=run_after_previous, name="workbench-timing", daemon=True)
        thread.start()
        self._thread = thread

    def stop(self) -> None:
        self._stop_event.set()

    def wait(self) -> None:
        """Block until the measurement ends. It runs meanwhile, even inside a cell."""
        self._pause_tokens.discard(_CELL)
        if self._thread:
            self._thread.join()

    def run_batch[T](self, batch: Callable[[], T], stop_event: threading.Event) -> T | None:
        """Return `batch()` once nothing pauses the measurement, or None if it is stopped first."""
        while not stop_event.is_set():
            with self._batch_lock:
                if not self._pause_tokens:
                    return batch()
            stop_event.wait(_POLL_SECONDS)
        return None

    @contextmanager
    def pause(self) -> Iterator[None]:
        token = object()
        try:
            self._add_pause_token(token)
            yield
        finally:
            self._pause_tokens.discard(token)

    def _add_pause_token(self, token: object) -> None:
        self._pause_tokens.add(token)
        with self._batch_lock:  # waits for the current batch
            pass

    def _install_hooks(self) -> None:
        shell = get_ipython()
        if shell is None or shell is self._shell:
            return
        self._shell = shell
        shell.events.register("pre_run_cell", lambda _: self._add_pause_token(_CELL))
        shell.events.register("post_run_cell", self._resume_after_cell)
        if io_loop := getattr(getattr(shell, "kernel", None), "io_loop", None):
            io_loop.add_callback(self._handle_idle_interrupts, io_loop)

    def _resume_after_cell(self, result: Any) -> None:
        if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
            self.stop()
        self._pause_tokens.discard(_CELL)

    def _handle_idle_interrupts(self, io_loop: Any) -> None:
        """Replace the SIG_IGN of an idle ipykernel, which restores the handler after each cell."""
        handler = signal.getsignal(signal.SIGINT)
        if handler == signal.SIG_IGN:
            signal.signal(signal.SIGINT, lambda *_: self.stop())
        elif handler is signal.default_int_handler:  # a cell is running
            io_loop.call_later(_POLL_SECONDS, self._handle_idle_interrupts, io_loop)


MEASUREMENT = BackgroundMeasurement()
