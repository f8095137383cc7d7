"""Rolling buffers without modular addressing: a full buffer's live rows are copied to its start."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench.backends.cascades.stripes import StripePattern


class Slide(NamedTuple):
    """Before a stripe is written, `row_count` rows move `distance` rows towards the start."""

    distance: int = 0
    row_count: int = 0


def iterate_slides(pattern: StripePattern) -> Iterator[Slide]:
    """Yield the slide that precedes each stripe of a layer that writes a rolling buffer."""
    capacity, used_rows = pattern.rolling_rows, 0
    for height, retained_rows in zip(*pattern, strict=True):
        if used_rows + height > capacity:
            yield Slide(used_rows - retained_rows, retained_rows)
            used_rows = retained_rows
        else:
            yield Slide()
        used_rows += height
