"""A temporary progress line under a notebook cell.

A text bar would leave an empty stderr output behind, and a widget its saved state.
"""

import sys
import threading
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from html import escape
from time import monotonic

DELAY_SECONDS, REFRESH_SECONDS = 1.0, 0.5


@dataclass(eq=False)
class ProgressTask:
    title: str
    total: int | None = None
    done: int = 0
    finished: threading.Event = field(default_factory=threading.Event)

    def __str__(self) -> str:
        if self.total and self.total > 1:
            return f"{self.title}: {self.done:,} of {self.total:,}"
        return f"{self.title}: {self.done:,}" if self.done else self.title


_tasks: list[ProgressTask] = []  # the outermost first


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


@contextmanager
def show_notebook_progress(title: str, total: int | None = None) -> Iterator[ProgressTask]:
    """Show `title` while the block runs. Nested tasks share a line; other threads show none."""
    task = ProgressTask(title, total)
    if not is_in_notebook() or threading.current_thread() is not threading.main_thread():
        yield task
        return
    # The context tells the kernel which cell the line is for.
    ticker = threading.Thread(
        target=copy_context().run, args=(_refresh_until_finished, task.finished), daemon=True
    )
    if not _tasks:
        sys.modules["IPython"].get_ipython().events.register("post_run_cell", _finish_all)
        ticker.start()
    _tasks.append(task)
    try:
        yield task
    finally:
        _tasks[:] = [other for other in _tasks if other is not task]
        task.finished.set()
        if ticker.is_alive():
            ticker.join()


def _finish_all(_: object) -> None:
    """End all tasks. An interrupted loop's generator stays alive in its traceback."""
    while _tasks:
        _tasks.pop().finished.set()


def track_notebook_progress[Item](
    items: Iterable[Item], title: str, total: int | None
) -> Iterator[Item]:
    with show_notebook_progress(
        title, len(items) if isinstance(items, Sized) and not total else total
    ) as task:
        for item in items:
            yield item
            task.done += 1


def _refresh_until_finished(finished: threading.Event) -> None:
    from IPython.display import DisplayHandle

    start, line = monotonic(), DisplayHandle()
    if finished.wait(DELAY_SECONDS):
        return
    line.display(_render_line(monotonic() - start), raw=True)
    while not finished.wait(REFRESH_SECONDS):
        line.update(_render_line(monotonic() - start), raw=True)
    line.update({"text/html": "", "text/plain": ""}, raw=True)


def _render_line(seconds: float) -> dict[str, str]:
    tasks = list(_tasks)
    text = " · ".join([*map(str, tasks), f"{seconds:.0f} s"])
    counts = (f' value="{task.done}" max="{task.total}"' for task in tasks if (task.total or 0) > 1)
    html = f'<div role="status"><progress{next(counts, "")}></progress> {escape(text)}</div>'
    return {"text/html": html, "text/plain": text}
