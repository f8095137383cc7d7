"""The definition of core ops: argument binding, shape inference, tracing and eager execution."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import update_wrapper, wraps
from typing import Any

import numpy as np

from workbench import limits
from workbench.core.attributes import get_normalizer
from workbench.core.dtypes import INTEGERS, NUMBERS, is_representable
from workbench.core.graph import CompositeCall, Node, Spec, Value
from workbench.errors import InputError, InvalidModelError, WorkbenchError

CORE_OPS: dict[str, CoreOp] = {}
MAX_RANK = 32


class CoreOp:
    """A core op: its shape inference, its MAC counter and its NumPy kernel.

    Called on arrays, it validates them and computes, for the eager API and constant folding.
    Called on any `Value`, it validates the arguments and adds a node to that value's trace.
    """

    def __init__(
        self,
        kernel: Callable[..., Any],
        infer_spec: Callable[..., Spec | list[Spec]],
        count_macs: Callable[[Node], int] | None,
    ) -> None:
        update_wrapper(self, kernel)
        self.name = kernel.__name__.rstrip("_")
        self.kernel = kernel
        self.infer_spec = infer_spec
        self.count_macs = count_macs
        self.signature = inspect.signature(kernel)
        parameters = self.signature.parameters.values()
        keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._normalizers = {p.name: get_normalizer(p.annotation) for p in keywords}
        self._defaults = {
            p.name: self._normalizers[p.name](p.default)
            for p in keywords
            if p.default is not p.empty
        }
        self._operand_count = len(positional)  # 0 if the op is variadic
        self._required_count = sum(p.default is p.empty for p in positional)

    def __call__(self, *operands: Any, **keywords: Any) -> Any:
        # Written for speed: compiling makes dozens of calls for each model op.
        try:
            inputs, attributes = self.bind_arguments(operands, keywords)
            result = self.infer_spec(*inputs, **attributes)
            specs: Any = result if type(result) is list else (result,)
            for shape, dtype in specs:
                check_size(shape, dtype, "the result")
        except WorkbenchError as error:
            error.args = (f"{self.name}: {error}",)
            raise

        outputs: list[Any]
        for operand in inputs:
            if type(operand) is Value:
                outputs = [Value(shape, dtype, operand.trace) for shape, dtype in specs]
                operand.trace.append(Node(self, inputs, tuple(outputs), attributes))
                break
        else:
            outputs = self.compute(inputs, attributes)
        return outputs if specs is result else outputs[0]

    def bind_arguments(
        self, operands: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the operands as arrays or values, and all attributes in normalized form."""
        attributes, normalizers = self._defaults | keywords, self._normalizers
        count = self._operand_count or len(operands)
        if len(operands) != count or attributes.keys() != normalizers.keys():
            # `Signature.bind` is slow, so only incomplete or invalid calls use it.
            try:
                bound = self.signature.bind(*operands, **keywords)
            except TypeError as error:
                raise InputError(f"{error}.") from error
            bound.apply_defaults()
            operands, keywords = bound.args, bound.kwargs
            attributes = dict(keywords)
        for name, value in keywords.items():
            try:
                attributes[name] = normalizers[name](value)
            except (TypeError, ValueError, OverflowError) as error:
                raise InvalidModelError(f"{name} cannot be {value!r}: {error}.") from error
        for operand in operands:
            if type(operand) is not Value and not (
                type(operand) is np.ndarray and operand.dtype.isnative
            ):
                operands = as_operands(operands)
                for required in operands[: self._required_count or None]:
                    if required is None:
                        raise InvalidModelError("a required operand is missing.")
                break
        if "axis" in attributes and operands and -operands[0].ndim <= attributes["axis"] < 0:
            attributes["axis"] += operands[0].ndim
        return operands, attributes

    @np.errstate(all="ignore")  # infinity and NaN are results, not warnings
    def compute(self, arrays: Sequence[Any], attributes: dict[str, Any]) -> list[np.ndarray]:
        """Run the kernel on operands that have passed shape inference."""
        result = self.kernel(*arrays, **attributes)
        return list(map(np.asarray, result)) if type(result) is list else [np.asarray(result)]

    def __repr__(self) -> str:
        return f"<core op {self.name}>"


def core_op(
    infer_spec: Callable[..., Spec | list[Spec]], count_macs: Callable[[Node], int] | None = None
) -> Callable[[Callable[..., Any]], CoreOp]:
    """Return a decorator that registers a NumPy kernel as the core op of the same name.

    The kernel's positional parameters are operands and its keyword-only ones are attributes.
    Attributes are normalized according to their annotations, and `axis` is never negative.

    Args:
        infer_spec: Shape inference. It takes the kernel's arguments, reads only the operands'
            shapes and dtypes, and returns the result's Spec. For an op with several results, both
            it and the kernel return a list.
        count_macs: Returns the number of multiply-accumulates of a node, if the op has any.
    """

    def register_op(kernel: Callable[..., Any]) -> CoreOp:
        op = CoreOp(kernel, infer_spec, count_macs)
        CORE_OPS[op.name] = op
        return op

    return register_op


def composite[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Record each call of `function` in `Value.calls` of its result.

    A converter can then write one op of its format for the call, in place of the decomposition.
    """

    @wraps(function)
    def record_call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        result = function(*arguments, **keywords)
        if isinstance(result, Value) and not any(result is argument for argument in arguments):
            result.calls = (CompositeCall(function.__name__, arguments, keywords), *result.calls)
        return result

    return record_call


def require(condition: object, message: str) -> None:
    """Raise InvalidModelError with `message` unless `condition` is true."""
    if not condition:
        raise InvalidModelError(message)


def check_size(shape: Sequence[int], dtype: np.dtype, subject: str) -> None:
    """Check an array against `limits.tensor_bytes` and `MAX_RANK`, before it is allocated."""
    # NumPy rejects huge dimensions even in an empty array.
    size = (math.prod(shape) or math.prod(filter(None, shape))) * dtype.itemsize
    if size > limits.tensor_bytes:
        limits.check("tensor_bytes", size, f"the size in bytes of {subject}")
    if len(shape) > MAX_RANK:
        raise InvalidModelError(
            f"{subject} has {len(shape)} dimensions; the maximum is {MAX_RANK}."
        )


def as_operands(operands: Sequence[Any]) -> tuple[Any, ...]:
    """Convert all operands but values and None to arrays.

    A Python number takes the dtype of the last operand that has one.
    """
    return tuple([item if type(item) is Value else _as_array(item, operands) for item in operands])


def _as_array(item: Any, operands: Sequence[Any]) -> np.ndarray | None:
    if item is None:
        return None
    if type(item) in (bool, int, float):
        for other in reversed(operands):
            if (dtype := getattr(other, "dtype", None)) is None:
                continue
            if dtype not in NUMBERS:
                break
            if not is_representable(dtype, item):
                raise InvalidModelError(
                    f"{item} is not a value of {dtype}, the other operand's dtype."
                )
            if dtype in INTEGERS:
                return np.asarray(item, dtype)
            with np.errstate(over="ignore"):
                return np.asarray(item, dtype)
    try:
        array = np.asarray(item)
    except ValueError as error:
        raise InputError(f"an operand is not an array: {error}") from error
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
