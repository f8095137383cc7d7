"""The fast path of `Program.run`, for inputs that are arrays already."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import numpy as np

from workbench.analysis.result import Result, RunContext
from workbench.data.inputs import convert_array, match_input_keys
from workbench.errors import InputError
from workbench.runtime.protocols import InterpreterProtocol


class EntryPoint:
    """Runs one graph of a program on arrays, without the general preparation of inputs.

    A method returns None for inputs that it cannot take, and raises no error about them: the
    general path then handles the inputs, or explains what is wrong with them.
    """

    def __init__(self, interpreter: InterpreterProtocol, context: RunContext) -> None:
        self.interpreter, self.context, self.graph = interpreter, context, context.graph
        inputs = self.graph.inputs
        self.only_input_shape = inputs[0].shape if len(inputs) == 1 else None
        self._ordered_keys: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def order_values(self, inputs: dict[Any, Any]) -> tuple[Any, ...] | None:
        """Return the values of `inputs` in input order."""
        keys = tuple(inputs)
        if (ordered := self._ordered_keys.get(keys)) is None:
            try:
                keys_by_position = match_input_keys(self.context.network, self.graph, keys)
            except InputError:
                return None
            if len(keys_by_position) != len(self.graph.inputs):
                return None
            ordered = tuple(key for _, key in sorted(keys_by_position.items()))
            self._ordered_keys[keys] = ordered
        return tuple(inputs.values() if ordered == keys else map(inputs.__getitem__, ordered))

    def convert_and_run(self, values: tuple[Any, ...], keeps_values: bool) -> Result | None:
        """Run on `values`, which may need quantizing, a contiguous copy or another executor."""
        tensors = self.graph.inputs
        if len(values) != len(tensors):
            return None
        arrays, kept_values = [], []
        for tensor, value in zip(tensors, values, strict=True):
            if type(value) is not np.ndarray and not isinstance(value, np.number):
                return None
            try:
                arrays.append(convert_array(tensor, np.asarray(value)))
            except InputError:
                return None
            # The notes count the clipped values later, when the caller's may have changed.
            is_quantized = value.dtype.kind != tensor.dtype.kind
            kept_values.append(value.copy() if is_quantized else value)
            keeps_values |= is_quantized
        result = Result(self.context, self.interpreter.run(arrays, self.graph))
        if keeps_values:
            result.input_values = tuple(kept_values)
        return result


def add_fast_path[Run: Callable[..., Result]](run: Run) -> Run:
    """Make `Program.run` try its `EntryPoint` first, unless a keyword needs the general path.

    A small model runs in a microsecond, so even binding the keyword defaults would be measurable.
    """
    default_items, array_type = cast(Any, run).__wrapped__.__kwdefaults__.items(), np.ndarray

    @wraps(run)
    def run_with_fast_path(self: Any, inputs: Any = None, **keywords: Any) -> Result:
        entry: EntryPoint = self._entry_point
        if keywords:
            others = keywords
            if type(keywords.get("signature")) is str:
                others = keywords.copy()
                entry = self._get_entry_point(others.pop("signature"))
            try:
                are_defaults = others.items() <= default_items
            except ValueError:  # an array was compared
                are_defaults = False
            if not are_defaults:
                return run(self, inputs, **keywords)
        form, keeps_values = type(inputs), True
        values: tuple[Any, ...] | None = None
        if form is array_type:
            values = (inputs,)
            # The results of a plain loop over arrays must not keep all those arrays alive.
            keeps_values = True if keywords else inputs.shape != entry.only_input_shape
        elif form is list or form is tuple:
            values = tuple(inputs)
        elif form is dict:
            values = entry.order_values(inputs)
        if values is None:
            return run(self, inputs, **keywords)
        if (outputs := entry.interpreter.try_run(values, entry.graph)) is None:
            return entry.convert_and_run(values, keeps_values) or run(self, inputs, **keywords)
        result = Result(entry.context, outputs)
        if keeps_values:
            result.input_values = values
        return result

    return cast(Run, run_with_fast_path)
