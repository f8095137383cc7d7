"""Displays a magic's result according to the statement that called the magic.

IPython displays only a cell's last expression. An AST transformer cannot add the others, since the
cell that loads the extension is transformed before it runs. So this reads the caller's bytecode.
"""

import dis
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from IPython.display import display

from workbench_jupyter.notes import display_note


class MagicTable(dict[str, Any]):
    """A shell's line magics. IPython reads `%explore;` as a name, which is found but not listed."""

    def get(self, name: str, default: Any = None, /) -> Any:
        if name.endswith(";"):
            return getattr(super().get(name[:-1]), "silenced", default)
        return super().get(name, default)


def get_calling_frame() -> FrameType:
    """Return the frame whose statement invoked the magic function that calls this."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("run_line_magic", "run_cell_magic"):
        frame = frame.f_back
    return frame


def deliver_result(result: Any, frame: FrameType, is_silenced: bool) -> Any:
    """Return `result` if the statement in `frame` uses it. Otherwise display it, once."""
    instructions = dis.get_instructions(frame.f_code)
    consumer = next(each for each in instructions if each.offset > frame.f_lasti)
    show: Callable[[Any], Any]
    if consumer.opname == "POP_TOP":
        show = display
    elif consumer.argrepr == "INTRINSIC_PRINT":
        show = sys.displayhook  # the last expression, which also sets `_` and `Out`
    else:
        return result
    if is_silenced:
        return None
    if isinstance(result, Path | list):
        paths = result if isinstance(result, list) else [result]
        display_note(f"Wrote {', '.join(map(str, paths))}.")
    else:
        show(result)
    return None
