"""Infers from a device's results which of tflite-micro's two roundings its firmware uses."""

from collections.abc import Mapping

import numpy as np

from workbench.analysis.diff.baselines import ComparisonTensors
from workbench.core.fixed_point import Rounding
from workbench.graph import Graph, Op, Tensor
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option

ROUNDINGS: tuple[Rounding, ...] = ("double", "single")


class RoundingEvidence:
    """For each rounding, the ops whose results it reproduces exactly and the other does not."""

    def __init__(self, graph: Graph) -> None:
        self._producers = graph.get_producers()
        self._ops: dict[Rounding, set[Op]] = {rounding: set() for rounding in ROUNDINGS}

    def add_comparison(self, compared: Mapping[Rounding, ComparisonTensors]) -> None:
        """Take one backend's comparison with the device under each rounding."""
        double, single = (self._find_exact_ops(compared[rounding]) for rounding in ROUNDINGS)
        self._ops["double"] |= double - single
        self._ops["single"] |= single - double

    def add_tensor(self, rounding: Rounding, tensor: Tensor) -> None:
        """Record that only `rounding` reproduces the device's `tensor`."""
        self._ops[rounding].add(self._producers[tensor])

    def _find_exact_ops(self, compared: ComparisonTensors) -> set[Op]:
        return {
            self._producers[tensor]
            for tensor, expected in compared.expected.items()
            if tensor in self._producers and tensor in compared.actual
            if np.array_equal(compared.actual[tensor], expected)
        }

    @property
    def best_fit(self) -> Rounding:
        """The rounding that explains more ops; the default in a tie."""
        return max(ROUNDINGS, key=lambda rounding: len(self._ops[rounding]))

    @property
    def rounding(self) -> Rounding | None:
        """The device's rounding, or None if there is evidence for neither or for both."""
        return self.best_fit if bool(self._ops["double"]) != bool(self._ops["single"]) else None

    def describe(self, name: str, requested: Rounding | None) -> str:
        """Say what the baseline called `name` shows. `requested` is the caller's `rounding=`."""
        if not any(self._ops.values()):
            return f"These results cannot tell whether {name} uses single or double rounding."
        if self.rounding is None:
            return (
                f"There are two roundings in {name}: {self._describe_ops('double')}, and "
                f"{self._describe_ops('single')}. Check that the firmware defines both "
                "TFLITE_SINGLE_ROUNDING=1 and CMSIS_NN_USE_SINGLE_ROUNDING, or neither."
            )
        text = f"The rounding in {name} is {self.rounding}"
        if requested not in (None, self.rounding):
            return f"{text}, but this diff was asked for {format_option('rounding', requested)}."
        is_default = requested or self.rounding == "double"
        single = format_option("rounding", "single")
        return f"{text}." if is_default else f"{text}, so this diff uses {single}."

    def _describe_ops(self, rounding: Rounding) -> str:
        first, *others = sorted(self._ops[rounding], key=lambda op: op.index)
        suffix = f" and {format_count(len(others), 'other op')}" * bool(others)
        return f"{rounding} at op {first.index} {first.type}{suffix}"
