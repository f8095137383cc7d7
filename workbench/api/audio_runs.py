"""Runs a program on every window of an audio clip."""

from dataclasses import replace

import numpy as np

from workbench import limits
from workbench.analysis.audio_timeline import Timeline, name_columns, reduce_to_row
from workbench.analysis.result import Result, RunContext
from workbench.data.audio.windows import AudioWindows
from workbench.data.inputs import Inputs
from workbench.data.labels import get_embedded_labels
from workbench.errors import UnsupportedError
from workbench.runtime.protocols import InterpreterProtocol


def run_clip(
    interpreter: InterpreterProtocol,
    context: RunContext,
    inputs: Inputs,
    audio: AudioWindows,
    capture: bool,
) -> Result:
    """Return the result of the window that stands for the clip, with the timeline of all."""
    graph, rows, selected_index = context.graph, list[np.ndarray](), 0
    result, position = Result(context, []), audio.score_position
    tensor, captured = graph.outputs[position], result.captured

    def run_window(arrays: list[np.ndarray]) -> list[np.ndarray]:
        nonlocal captured
        if not (capture and (audio.is_streaming or len(rows) == audio.loudest_index)):
            return interpreter.run(arrays, graph)
        outputs, captured = interpreter.run_capturing(arrays, graph)
        return outputs

    for index, (arrays, outputs) in enumerate(inputs.iterate_runs(run_window)):
        rows.append(reduce_to_row(tensor.dequantize(outputs[position])))
        if rows[-1].shape != rows[0].shape:
            raise UnsupportedError(
                f"The size of {tensor.name} changes from one window to the next, so it "
                "has no timeline. Pass a clip of one window."
            )
        if not index:
            size_bytes = audio.window_count * rows[0].nbytes
            limits.check("tensor_bytes", size_bytes, "The timeline's size in bytes")
        if audio.is_preferred(index, outputs, result.arrays):
            result, selected_index = Result(context, outputs), index
            result.inputs, result.captured = replace(inputs, arrays=arrays), captured
    if size := result.arrays[position].size:
        labels = context.labels or get_embedded_labels(context.network, position, graph)
        names = name_columns(size, labels, size > 1 and not result.find_ranking_problem())
        scores = np.stack(rows)
        result.timeline = Timeline(audio.seconds, scores, names, selected_index, audio.is_streaming)
    return result
