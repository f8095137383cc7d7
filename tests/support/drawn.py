"""The sample models' data set, generated again from its seeds."""

import runpy
from functools import cache

from tests.support.shared import ROOT

_drawing = runpy.run_path(str(ROOT / "sample_models" / "drawing.py"))
LABELS = _drawing["LABELS"]
HELD_OUT = _drawing["HELD_OUT"]
draw = _drawing["draw"]


@cache
def generate_test_set(count):
    """Pixels as uint8 N×96×96×3, and classes."""
    return _drawing["draw_many"](HELD_OUT[:count])


@cache
def generate_training_set(count):
    """Return the first `count` training images. The standard converter calibrated on 300."""
    first = _drawing["FIRST_TRAINING"]
    return _drawing["draw_many"](range(first, first + count))[0]
