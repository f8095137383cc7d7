"""Areas of boxes. The last axis holds the low corner, then the high one; the others broadcast.

The arrays are typed as `Any`, since mypy takes a minute to choose among NumPy's overloads here.
"""

from typing import Any


def compute_area(boxes: Any) -> Any:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_intersection(first: Any, second: Any) -> Any:
    """Return the area that the boxes of `first` share with those of `second`."""
    height, width = (
        second[..., i + 2].clip(max=first[..., i + 2]) - second[..., i].clip(min=first[..., i])
        for i in (0, 1)
    )
    return height.clip(0) * width.clip(0)
