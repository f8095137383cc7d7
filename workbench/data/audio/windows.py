"""Fits a clip's features to a model's input, as one window or as a sequence of them."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench import limits
from workbench.data import normalization
from workbench.data.audio.clips import Audio
from workbench.data.audio.feedback import convert_state, encode_state, resolve_feedback
from workbench.data.audio.frontend import Framing, Frontend
from workbench.data.input_kinds import has_state
from workbench.errors import InputError
from workbench.graph import Graph, Network, Shape, Tensor
from workbench.graph.tensor import format_shape

_HOPS_PER_WINDOW = 10
_SAMPLE_RATE_NAME = re.compile(r"(?i)sr|sampl(e|ing)_?rate")


class _Layout(NamedTuple):
    shape: Shape  # with -1 on a dynamic time axis
    frame_count: int | None  # None if the input takes any number of frames
    is_features_first: bool


@dataclass(frozen=True, eq=False)
class AudioWindows:
    """The windows of a clip that a model runs on, in order.

    Attributes:
        clip: The sound as it was given.
        position: The index of the input that takes the windows.
        sample_rate: The front end's rate.
        features: The features [frames, features] of the padded clip, before `scale_window`.
        first_frames: The index in `features` at which each window starts.
        frame_count: The number of frames in a window.
        seconds: The start and the end of each window in the clip [windows, 2].
        is_streaming: Whether the model keeps state from one window to the next.
        loudest_index: The window whose samples have the most energy.
        graph: The graph that runs on the windows.
        feedback: For the position of each state input, that of the output which it takes next.
    """

    clip: Audio
    position: int
    sample_rate: int
    features: np.ndarray
    first_frames: np.ndarray
    frame_count: int
    seconds: np.ndarray
    is_streaming: bool
    loudest_index: int
    graph: Graph
    feedback: dict[int, int]
    _layout: _Layout
    _frontend: Frontend

    @property
    def window_count(self) -> int:
        return len(self.first_frames)

    @property
    def score_position(self) -> int:
        """The position of the first output that is not state."""
        sources = self.feedback.values()
        return next((index for index in range(len(self.graph.outputs)) if index not in sources), 0)

    @property
    def sample_note(self) -> str:
        """How a clip of several windows counts as one sample of a data set; "" for one window."""
        if self.window_count == 1:
            return ""
        if self.is_streaming:
            return "Each clip is streamed, and scored by its last run or by a lone score's peak."
        return "A clip that is longer than the model's window is scored on its loudest window."

    def get_window(self, index: int) -> np.ndarray:
        window = self.features[self.first_frames[index] :][: self.frame_count]
        window = self._frontend.scale_window(window)
        window = window.T if self._layout.is_features_first else window
        return window.copy().reshape(self._layout.shape)

    def get_default_input(self, position: int) -> tuple[np.ndarray, str] | None:
        """Return the value and the note of an omitted input that is state or the sample rate."""
        tensor = self.graph.inputs[position]
        if position in self.feedback:
            return encode_state(np.zeros(tensor.shape, np.float32), tensor), "zero at the start"
        if (
            _SAMPLE_RATE_NAME.fullmatch(tensor.name)
            and tensor.size == 1
            and not tensor.quantization
        ):
            rate = np.full(tensor.shape, self.sample_rate).astype(tensor.dtype)
            return rate, f"the sample rate, {self.sample_rate}"
        return None

    def get_next_state(self, outputs: list[np.ndarray]) -> dict[int, np.ndarray]:
        """Return, by position, the state inputs of the run that follows one with `outputs`."""
        return {
            target: convert_state(
                outputs[source], self.graph.outputs[source], self.graph.inputs[target]
            )
            for target, source in self.feedback.items()
        }

    def is_preferred(self, index: int, outputs: list[np.ndarray], best: list[np.ndarray]) -> bool:
        """Return whether window `index` stands for the clip, rather than an earlier one.

        That is the loudest window or, in a stream, the last run; but of a lone score, its peak.

        Args:
            index: The window that gave `outputs`.
            outputs: The outputs of its run.
            best: The outputs of the preferred window so far, or an empty list.
        """
        if not self.is_streaming:
            return index == self.loudest_index
        score = outputs[self.score_position]
        return not best or score.size != 1 or bool(score.item() > best[self.score_position].item())


def prepare_audio(
    network: Network, graph: Graph, position: int, clip: Audio, frontend_option: Any
) -> tuple[AudioWindows, list[str]]:
    """Return the windows of `clip` for input `position`, and a description of each step."""
    from workbench.data.audio import frontends  # only a run on audio pays for the import

    frontend, tensor = frontends.resolve_frontend(frontend_option, network), graph.inputs[position]
    feedback = resolve_feedback(graph, position, frontend.feedback)
    is_streaming = bool(feedback) or has_state(network)
    framing, rate = frontend.get_framing(is_streaming), frontend.sample_rate
    layout = _infer_layout(tensor, frontend, framing)
    if feedback and not (layout.frame_count or frontend.hop_ms):
        raise InputError(
            "the model passes state from run to run, and its file does not say how long a run is. "
            "Give the front end the hop_ms that the model was trained with: Silero VAD takes "
            '"waveform:hop_ms=32,context_ms=4". With feedback=none, one run takes the whole clip.'
        )
    context_length = frontend.count_samples("context_ms", frontend.context_ms, 0)
    samples = np.pad(clip.resample(rate), (context_length, 0))
    clip_length = len(samples)
    min_length = max(clip_length + frontend.count_samples("tail_ms", frontend.tail_ms, 0), 1)
    first_frames, frame_count = _plan_windows(layout, min_length, frontend, framing, is_streaming)
    window_length = (frame_count - 1) * framing.step + framing.length
    spans = first_frames[:, np.newaxis] * framing.step + [0, window_length]
    frame_bytes = 4 * max(framing.length, framing.feature_count)
    total_frames = int(first_frames[-1]) + frame_count
    limits.check("tensor_bytes", total_frames * frame_bytes, "the size in bytes of the frames")
    used_length = int(spans[-1, 1])
    samples = np.pad(samples, (0, max(used_length, min_length) - clip_length))
    features, conversions = frontend.compute_features(samples, framing, tensor), list[str]()
    if not frontend.scales_each_window:
        features, conversions = _convert_features(features, tensor)
    energy = np.cumulative_sum(np.square(samples), dtype=np.float64, include_initial=True)
    loudest_index = int(np.argmax(np.diff(energy[spans])))
    seconds = (spans - [0, context_length]) / rate  # without the context
    windows = AudioWindows(
        *(clip, position, rate, features, first_frames, frame_count, seconds),
        *(is_streaming, loudest_index, graph, feedback, layout, frontend),
    )
    steps = [f"{clip.seconds:.2f} s", *clip.notes]
    steps += [f"resampled from {clip.sample_rate:,} to {rate:,} Hz"] * (clip.sample_rate != rate)
    if (peak := np.abs(clip.samples).max()) > 1:
        steps.append(f"peaks at {peak:.3g} times full scale")
    steps += [frontend.describe(framing), *conversions]
    steps += ["features on the first axis"] * layout.is_features_first
    unused_ms = round(1000 * (clip_length - used_length) / rate, 2)
    if unused_ms < 0:
        steps.append(f"padded with {-unused_ms:,g} ms of silence")
    elif unused_ms and framing.length > 1:  # centred frames reach past their step
        steps.append(f"the last {unused_ms:,g} ms fill no frame")
    return windows, steps + _describe_windows(windows)


def _infer_layout(tensor: Tensor, frontend: Frontend, framing: Framing) -> _Layout:
    # A dynamic size of 1 was never set. On the first of several axes, it is the batch.
    declared = tensor.signature or tensor.shape
    shape = tuple(
        -1 if declared[axis] != size == 1 and (axis or len(declared) == 1) else size
        for axis, size in enumerate(tensor.shape)
    )
    sizes, count = [size for size in shape if size != 1], framing.feature_count
    if 0 not in sizes and sizes.count(-1) <= 1:
        if sizes == [-1]:
            return _Layout(shape, None, False)
        size = math.prod(sizes)
        if size == count or (len(sizes) == 1 and size % count == 0):
            return _Layout(shape, size // count, False)
        if len(sizes) == 2 and count in sizes:
            is_first = sizes[0] == count and (sizes[1] != count or frontend.puts_features_first)
            frame_count = sizes[1] if is_first else sizes[0]
            return _Layout(shape, None if frame_count < 0 else frame_count, is_first)
    raise InputError(
        f"the shape {format_shape(tensor.shape)} does not hold frames of "
        f"{frontend.describe(framing)}. Choose the front end and the settings that the model was "
        'trained with, such as "logmel:channels=64" or "mfcc:coefficients=13".'
    )


def _count_frames(name: str, milliseconds: float, frontend: Frontend, framing: Framing) -> int:
    count, remainder = divmod(frontend.count_samples(name, milliseconds), framing.step)
    if remainder:
        raise InputError(
            f"{name} must be a multiple of the frames' step of "
            f"{1000 * framing.step / frontend.sample_rate:g} ms, got {milliseconds:g}."
        )
    return count


def _plan_windows(
    layout: _Layout, sample_count: int, frontend: Frontend, framing: Framing, is_streaming: bool
) -> tuple[np.ndarray, int]:
    """Return the first frame of each window, and the number of frames in one.

    The last window ends with the `sample_count` samples, or in a stream after them.
    """
    clip_frames = max(sample_count - framing.length, 0) // framing.step + 1
    hop, context = (
        _count_frames(name, value, frontend, framing) if (value := getattr(frontend, name)) else 0
        for name in ("hop_ms", "context_ms")
    )
    frame_count = layout.frame_count or (context + hop if hop else clip_frames)
    if context + max(hop, 1) > frame_count:
        raise InputError(
            "hop_ms plus context_ms must be at most the window's "
            f"{1000 * frame_count * framing.step / frontend.sample_rate:g} ms, "
            f"got hop_ms={frontend.hop_ms} and context_ms={frontend.context_ms:g}."
        )
    is_consecutive = is_streaming or context > 0
    hop = hop or (frame_count - context if is_consecutive else frame_count // _HOPS_PER_WINDOW or 1)
    last_frame = max(clip_frames - frame_count, 0)
    window_count = -(-last_frame // hop) + 1
    limits.check("loop_iterations", window_count, "the number of windows in the clip")
    first_frames = hop * np.arange(window_count)
    return first_frames if is_consecutive else first_frames.clip(max=last_frame), frame_count


def _convert_features(features: np.ndarray, tensor: Tensor) -> tuple[np.ndarray, list[str]]:
    """Quantize real values. Integers must have the input's dtype, and are taken as they are."""
    if features.dtype == tensor.dtype or features.dtype.kind == tensor.dtype.kind == "f":
        return features.astype(tensor.dtype, copy=False), []
    if features.dtype.kind != "f" or not tensor.quantization:
        unscaled = "the input" if features.dtype.kind == "f" else "the features"
        raise InputError(
            f"the front end gives {features.dtype} and the input is {tensor.dtype}, with no scale "
            f"for {unscaled}. Use a front end that gives {tensor.dtype}."
        )
    if np.isnan(features).any():
        raise InputError("the front end gives NaN, which cannot be quantized. Check its model.")
    conversions = [f"quantized to {tensor.dtype}"]
    if clipped := normalization.count_clipped(tensor, features):
        bounds = normalization.format_range(normalization.get_representable_range(tensor))
        conversions.append(f"{clipped:,} of {features.size:,} values clipped to {bounds}")
    return tensor.quantization.quantize(features, tensor.dtype), conversions


def _describe_windows(windows: AudioWindows) -> list[str]:
    if windows.window_count == 1:
        return []
    start, end = windows.seconds[windows.loudest_index]
    loudest = f"the loudest, at {start:.2f}–{end:.2f} s"
    if windows.is_streaming:
        pairs = (
            f"output_{source} to input_{target}" for target, source in windows.feedback.items()
        )
        state = f" that pass {', '.join(pairs)}" if windows.feedback else ""
        runs = f"{windows.window_count:,} runs{state}"
        return [f"streamed in {runs}; a diff or a profile takes {loudest}"]
    return [f"{windows.window_count:,} windows; the outputs are those of {loudest}"]
