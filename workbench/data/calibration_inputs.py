"""Streams the prepared inputs of a data set, without its labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data.annotations.discovery import open_annotated_inputs
from workbench.data.audio import MODEL_SERVICES
from workbench.data.datasets import Dataset, decode_sample
from workbench.data.inputs import prepare_inputs
from workbench.data.options import InputOptions
from workbench.errors import InputError, prefix_errors
from workbench.graph import Network
from workbench.utils.formatting import format_count
from workbench.utils.messages import warn_user
from workbench.utils.progress import track_progress


def iterate_inputs(
    network: Network, data: Any, options: InputOptions, title: str
) -> Iterator[list[np.ndarray]]:
    """Yield the input arrays of each sample, or of each window of a sound, with a progress bar.

    An annotated data set gives the inputs that `evaluate` runs, and never its masks. Unreadable
    files are skipped with a warning. A sample that mismatches the inputs is an error.
    """
    annotated = open_annotated_inputs(data)
    dataset = annotated or Dataset(network, data)
    inputs, unreadable, run = None, [], None
    for sample in track_progress(annotated.samples if annotated else dataset, title, dataset.size):
        try:
            value = decode_sample(network, sample)
        except InputError as error:
            if not isinstance(sample.value, Path):
                raise
            unreadable.append(str(error))
            continue
        with prefix_errors(sample.name):
            inputs = prepare_inputs(network, network.main, value, options)
            if any(array.dtype.kind == "f" and np.isnan(array).any() for array in inputs.arrays):
                raise InputError(
                    "it holds NaN, which no scale covers. Leave the sample out, or replace the "
                    "NaN, as numpy.nan_to_num does."
                )
        if inputs.audio and inputs.audio.feedback:  # only a run gives the next window's state
            run = run or MODEL_SERVICES["create_runner"](network)
        yield from (arrays for arrays, _ in inputs.iterate_runs(run or (lambda _: [])))
    if inputs is None:
        advice = unreadable[0] if unreadable else "Pass inputs like those the model will see."
        raise InputError(f"There are no samples. {advice}")
    if unreadable:
        count = format_count(len(unreadable), "file")
        warn_user(f"{count} left out. {unreadable[0]}")
