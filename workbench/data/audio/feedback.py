"""State that a model gives as an output, and takes as an input of its next run."""

import re

import numpy as np

from workbench.errors import InputError
from workbench.graph import Graph, Tensor
from workbench.graph.tensor import format_spec

FEEDBACK_PATTERN = r"none|\d{1,4}to\d{1,4}(\+\d{1,4}to\d{1,4})*"


def resolve_feedback(graph: Graph, audio_position: int, setting: str | None) -> dict[int, int]:
    """Return, for the position of each state input, the position of the output that feeds it.

    Args:
        graph: The graph that will run.
        audio_position: The input that takes the sound.
        setting: The front end's `feedback`, such as "1to2+2to1". With None, an input is state if
            an output has its shape and type, and another output is left for the result.

    Raises:
        InputError: `setting` names no matching tensors, or is None where the pairs are ambiguous.
    """
    candidates = {
        position: [index for index, output in enumerate(graph.outputs) if _can_feed(output, tensor)]
        for position, tensor in enumerate(graph.inputs)
        if position != audio_position
    }
    if setting is None:
        return _infer_feedback(graph, candidates) if len(graph.outputs) > 1 else {}
    feedback: dict[int, int] = {}
    for source, target in (map(int, pair) for pair in re.findall(r"(\d+)to(\d+)", setting)):
        if source not in candidates.get(target, ()) or target in feedback:
            raise InputError(
                f"feedback cannot pass output {source} to input {target}. Each state input takes "
                f"one output of its own shape and type. {_describe_interface(graph)}"
            )
        feedback[target] = source
    return feedback


def _can_feed(output: Tensor, tensor: Tensor) -> bool:
    are_real = all(each.dtype.kind == "f" or each.quantization for each in (output, tensor))
    return output.shape == tensor.shape and (are_real or output.dtype == tensor.dtype)


def _infer_feedback(graph: Graph, candidates: dict[int, list[int]]) -> dict[int, int]:
    """Where several outputs match an input, its name decides: "h" takes "hn" or "next_h"."""
    matches = {position: indices for position, indices in candidates.items() if indices}
    for position, indices in matches.items():
        name = re.escape(graph.inputs[position].name)
        named = [i for i in indices if re.search(rf"^{name}(?!\d)|_{name}$", graph.outputs[i].name)]
        matches[position] = named or indices
    sources = [index for indices in matches.values() for index in indices]
    if not len(matches) == len(sources) == len(set(sources)) < len(graph.outputs):
        raise InputError(
            "the model seems to pass state from its outputs to its inputs, but the pairs are "
            'ambiguous. Add a setting to the front end, such as ":feedback=1to2+2to1" (output 1 to '
            f'input 2, and 2 to 1) or ":feedback=none". {_describe_interface(graph)}'
        )
    return dict(zip(matches, sources, strict=True))


def _describe_interface(graph: Graph) -> str:
    inputs, outputs = (
        ", ".join(f"{i} ({tensor.name}, {format_spec(tensor)})" for i, tensor in enumerate(side))
        for side in (graph.inputs, graph.outputs)
    )
    return f"The inputs are {inputs}. The outputs are {outputs}."


def convert_state(array: np.ndarray, output: Tensor, tensor: Tensor) -> np.ndarray:
    """Return the value `array` of `output` in the type and the scale of the input `tensor`."""
    if (output.dtype, output.quantization) == (tensor.dtype, tensor.quantization):
        return array
    return encode_state(output.dequantize(array), tensor)


def encode_state(values: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Return the real `values` in the type and the scale of `tensor`."""
    if tensor.quantization:
        return tensor.quantization.quantize(values, tensor.dtype)
    return values.astype(tensor.dtype)
