"""Finds the tensor that a label in a log, or a file's name, refers to."""

import re
from collections.abc import Iterable

from workbench.analysis.diff.dump_baseline import get_named_keys, get_numbered_keys
from workbench.graph import Network, Tensor

_MAX_LABEL_WORDS = 12
_WORD_START = re.compile(r"(?<![^\s\[\]:>().\"'\ufffd])[\w/]")
_ANNOTATION = re.compile(r"\s*(?:\([^()]*\)|\[[^\[\]]*\])$")
_OP_NUMBER = re.compile(r"(?i)\b(?:op|node|layer)[ _#\[]{0,3}\d")
_LAYER_NUMBER = re.compile(r"(?i)(?<![\w/])layer[ _#\[]{0,3}(\d{1,9})")
# In a normalized name, the noun of "input tensor" or "output 1 data".
_ROLE_NOUN = re.compile(r"\b((?:in|out)put(?: \d+)?)(?: (?:tensor|data|values|buffer))+\b")


class TensorNames:
    """The keys of a dump, in any case and with any punctuation: `op_3`, `Op[3]` or `op003`.

    Layers may count from 0 or from 1, and may omit ops. So `layer 3` names an op only if `texts`,
    the dump's lines or file names, have one layer number for every op.
    """

    def __init__(self, network: Network, texts: Iterable[str] = ()) -> None:
        graph = network.main
        self._exact = get_named_keys(network)
        numbered = {k: t for k, t in get_numbered_keys(graph).items() if isinstance(k, str)}
        for role, tensors in (("input", graph.inputs), ("output", graph.outputs)):
            if len(tensors) == 1:
                numbered[role] = tensors[0]
        first_numbers = {"op": 0, "node": 0}
        layer_numbers = {int(number) for text in texts for number in _LAYER_NUMBER.findall(text)}
        for first in (0, 1):
            if layer_numbers == set(range(first, first + len(graph.ops))):
                first_numbers["layer"] = first
        for op in graph.ops:
            for suffix in ("", " output", f" {op.type}", f" {op.type} output") * bool(op.outputs):
                for noun, first in first_numbers.items():
                    numbered[f"{noun} {first + op.index}{suffix}"] = op.outputs[0]
        self._normalized: dict[str, Tensor | None] = {_normalize(k): t for k, t in numbered.items()}
        named: dict[str, Tensor | None] = {}
        for key, tensor in self._exact.items():
            key = _normalize(key)
            named[key] = tensor if named.get(key, tensor) is tensor else None  # ambiguous
        self._normalized |= named

    def find_tensor(self, name: str) -> Tensor | None:
        key = _normalize(name)
        key = key if key in self._normalized else _ROLE_NOUN.sub(r"\1", key)
        return self._exact.get(name) or self._normalized.get(key)

    def find_label(self, text: str) -> tuple[Tensor, int] | None:
        """Return the tensor that `text` ends with, and the offset in `text` of its label.

        A label may be followed by a shape or a type in brackets. It is never a bare number, which
        could be the end of a timestamp.
        """
        for _ in range(3):
            text = text.rstrip()
            starts = [match.start() for match in _WORD_START.finditer(text)][-_MAX_LABEL_WORDS:]
            for start in starts:
                label = text[start:]
                if any(map(str.isalpha, label)) and (tensor := self.find_tensor(label)):
                    return tensor, start
                if _OP_NUMBER.match(label):  # "layer 2 output" is not the model's "output"
                    break
            text, removed_count = _ANNOTATION.subn("", text)
            if not removed_count:
                break
        return None


def _normalize(name: str) -> str:
    """Reduce `name` to its lower-case words and its numbers, without leading zeros."""
    words = re.findall(r"[^\W\d_]+|\d+", name.lower())
    return " ".join(word.lstrip("0") or "0" for word in words)
