"""Public models and vectors in ../shared. Tests that need them skip where they are absent."""

import random
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"


def get_shared_path(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"../shared/{relative} is absent")
    return path


def get_shared_model_path(name):
    return get_shared_path(f"models/{name}.tflite")


def load_examples(file):
    """Return the (inputs, outputs) of each example in an examples.npz, in order."""
    with np.load(file) as archive:
        examples = {}
        for key in archive.files:
            number, side, position = key.split("/")
            examples.setdefault(int(number), {"input": {}, "output": {}})[side][int(position)] = (
                archive[key]
            )
    return [
        tuple([array for _, array in sorted(sides[side].items())] for side in ("input", "output"))
        for _, sides in sorted(examples.items())
    ]


def select_quick_cases(cases, count):
    """Return parameters for all `cases`, of which a seeded `count` run without --whole."""
    quick = set(random.Random(0).sample(range(len(cases)), min(count, len(cases))))
    return [
        pytest.param(case, marks=[] if index in quick else [pytest.mark.whole])
        for index, case in enumerate(cases)
    ]
