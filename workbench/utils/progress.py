"""A progress bar for long loops, in a terminal or a notebook."""

import sys
from collections.abc import Iterable

from workbench.utils.notebook_progress import track_notebook_progress


def track_progress[Item](
    items: Iterable[Item], title: str, total: int | None = None
) -> Iterable[Item]:
    """Yield `items`, showing a bar once a second has passed, and removing it at the end."""
    if "ipykernel" in sys.modules:
        return track_notebook_progress(items, title, total)
    from tqdm import tqdm

    return tqdm(
        items, desc=title, total=total, delay=1.0, leave=False, disable=not sys.stderr.isatty()
    )
