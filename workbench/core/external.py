"""Ops whose results come from outside the graph: random numbers and a user's function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.core.attributes import Ints
from workbench.core.dtypes import FLOAT32, INTEGERS
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import core_op
from workbench.core.shape_checks import check_at_least, check_dtype
from workbench.errors import InputError, InvalidModelError
from workbench.graph import Shape
from workbench.graph.tensor import format_shape


def _infer_random_spec(counter: Operand, *, shape: Shape, seed: int) -> Spec:
    check_dtype(counter.dtype, INTEGERS, "counter")
    if counter.size != 1:
        raise InvalidModelError(f"counter must be one integer, got shape {counter.shape}.")
    check_at_least(0, shape=shape)
    return Spec(shape, FLOAT32)


@core_op(_infer_random_spec)
def random_uniform(counter: np.ndarray, *, shape: Ints, seed: int) -> np.ndarray:
    """Return uniform float32 samples in [0, 1), which depend only on `seed` and `counter`."""
    generator = np.random.default_rng([seed % 2**64, counter.item() % 2**64])
    return generator.random(shape, np.float32)


def _infer_custom_call_specs(
    *inputs: Operand, function: object, results: Sequence[Spec]
) -> list[Spec]:
    return [Spec(tuple(map(int, shape)), np.dtype(dtype)) for shape, dtype in results]


@core_op(_infer_custom_call_specs, lambda node: getattr(node.attributes["function"], "macs", 0))
def custom_call(
    *inputs: np.ndarray, function: Callable[..., Any], results: Sequence[Spec]
) -> list[np.ndarray]:
    """Call `function` on copies of `inputs`. It must return the arrays that `results` specify.

    The op's MAC count is the function's attribute `macs`, if it has one.
    """
    returned = function(*map(np.array, inputs))
    arrays = [
        np.asarray(a) for a in (returned if isinstance(returned, list | tuple) else [returned])
    ]
    if [(a.shape, a.dtype) for a in arrays] != [(tuple(shape), dtype) for shape, dtype in results]:
        actual, expected = (
            ", ".join(f"{np.dtype(item.dtype)} {format_shape(item.shape)}" for item in items)
            for items in (arrays, results)
        )
        raise InputError(
            f"function returned {actual or 'nothing'}, but the model declares {expected}."
        )
    return arrays
