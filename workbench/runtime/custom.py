"""Custom ops written in Python."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from workbench import limits
from workbench.core import ops
from workbench.core.graph import Operand, Spec
from workbench.errors import InputError, WorkbenchError, translate_exceptions
from workbench.graph import Network, Op
from workbench.lowering.context import LoweringContext
from workbench.lowering.format import Lowering
from workbench.lowering.network_analysis import analyze_network
from workbench.runtime.arena import AllocationRequest

_STATE_KEY = object()


class CustomOpError(WorkbenchError):
    """A custom op's own code raised. The original is the `__cause__`."""


class CustomOp:
    """The base class of custom ops. Each use of the op in a program gets its own instance."""

    def init(self, options: bytes) -> None:
        """Initialize the instance, once. `options` is the op's custom options in the file."""

    def prepare(self, context: PrepareContext) -> None:
        """Check the tensors of `context` and request buffers, once per set of input shapes."""

    def invoke(self, inputs: list[Any], outputs: list[np.ndarray]) -> None:
        """Compute the op.

        Args:
            inputs: One read-only array per input, or None for an omitted optional input.
            outputs: One zeroed array per output, to be written in place.
        """
        raise NotImplementedError("the class has no invoke method")

    def free(self) -> None:
        """Release resources, once: when the program is closed or collected, or fails to compile."""


class CustomOpBuffer:
    """Arena bytes that a custom op requested. `array` is valid only during `invoke`."""

    def __init__(self, request: AllocationRequest) -> None:
        self.request = request
        self.array = np.empty(0, np.uint8)


class PrepareContext:
    """The argument of `CustomOp.prepare`: the op, and its input and output shapes and dtypes."""

    def __init__(self, op: Op, inputs: Sequence[Operand | None]) -> None:
        self.op = op
        self.inputs = [None if item is None else Spec(item.shape, item.dtype) for item in inputs]
        self.outputs = [Spec(tensor.shape, tensor.dtype) for tensor in op.outputs]
        self.buffers: list[CustomOpBuffer] = []

    def resize_output(self, position: int, shape: Sequence[int]) -> None:
        """Set the shape of the output with index `position`."""
        self.outputs[position] = self.outputs[position]._replace(shape=tuple(shape))

    def request_scratch(self, nbytes: int) -> CustomOpBuffer:
        """Return a buffer of `nbytes` bytes whose contents are valid for one `invoke`."""
        return self._request_buffer("scratch", nbytes)

    def request_persistent(self, nbytes: int) -> CustomOpBuffer:
        """Return a zeroed buffer of `nbytes` bytes that persists across runs and `reset`."""
        return self._request_buffer("op data", nbytes)

    def _request_buffer(self, category: str, nbytes: int) -> CustomOpBuffer:
        if nbytes < 0:
            raise InputError(f"nbytes must be at least 0, got {nbytes}.")
        limits.check("tensor_bytes", nbytes, "The size in bytes of a custom op's buffer")
        key = (self.op, len(self.buffers), nbytes)
        self.buffers.append(CustomOpBuffer(AllocationRequest(key, category, nbytes)))
        return self.buffers[-1]


class Resolver(dict[str, Callable[[], CustomOp]]):
    """Custom op classes by name, to share between programs: `compile(custom_ops=resolver)`."""

    def register(self, name: str) -> Callable[[type[CustomOp]], type[CustomOp]]:
        """Return a class decorator that registers a `CustomOp` under the op name `name`."""

        def register_class(op_class: type[CustomOp]) -> type[CustomOp]:
            self[name] = op_class
            return op_class

        return register_class


class CustomInstances:
    """One program's custom ops, from `init` to `free`."""

    def __init__(
        self,
        network: Network,
        classes: Mapping[str, Callable[[], CustomOp]],
        get_buffer: Callable[[AllocationRequest], np.ndarray],
    ) -> None:
        if not isinstance(classes, Mapping):
            raise InputError(f"custom_ops= takes a dict of classes by name, not {classes!r}.")
        self.buffers: dict[Op, list[CustomOpBuffer]] = {}
        self._get_buffer = get_buffer
        self._instances: dict[Op, CustomOp] = {}
        with ExitStack() as cleanup:
            for op in network.iterate_ops():
                if op.type in classes:
                    instance = self._instances[op] = _call_user_code(
                        op, "the constructor", classes[op.type]
                    )
                    cleanup.callback(instance.free)
                    _call_user_code(op, "init", instance.init, op.custom_options or b"")
            self.free = cleanup.pop_all().close

    def get_requests(self) -> list[AllocationRequest]:
        return [buffer.request for buffers in self.buffers.values() for buffer in buffers]

    def get_lowering(self, op: Op) -> Lowering | None:
        return self._lower if op in self._instances else None

    def _lower(self, ctx: LoweringContext) -> list[Operand]:
        op, instance, get_buffer = ctx.op, self._instances[ctx.op], self._get_buffer
        ctx.unread_attributes.clear()
        inputs = [ctx.get_optional_input(position) for position in range(len(op.inputs))]
        context = PrepareContext(op, inputs)
        _call_user_code(None, "prepare", instance.prepare, context)
        buffers_by_op = self.buffers
        buffers_by_op[op] = context.buffers

        def invoke(_: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
            if buffers_by_op[op] is not context.buffers:  # it was last prepared for other shapes
                context.buffers = buffers_by_op[op] = []
                _call_user_code(None, "prepare", instance.prepare, context)
            for buffer in context.buffers:
                buffer.array = get_buffer(buffer.request)
            present = (np.broadcast_to(array, array.shape) for array in arrays)  # read-only
            op_inputs = [None if item is None else next(present) for item in context.inputs]
            outputs = [np.zeros(*spec) for spec in context.outputs]
            _call_user_code(None, "invoke", instance.invoke, op_inputs, list(outputs))
            return outputs

        # Reading state prevents constant folding of the op, and serializes the program's runs.
        token = ctx.read_state(_STATE_KEY, np.empty(0, np.uint8))
        operands = [item for item in inputs if item is not None]
        return list(ops.custom_call(token, *operands, function=invoke, results=context.outputs))


def get_requested_buffer_sizes(
    network: Network, classes: Mapping[str, Callable[[], CustomOp]]
) -> dict[Op, tuple[list[int], list[int]]]:
    """Return the sizes, in bytes, of the scratch and the persistent buffers of each custom op."""
    instances = CustomInstances(network, classes, lambda request: np.empty(0, np.uint8))
    try:
        for error in analyze_network(network, custom=instances.get_lowering).errors:
            raise error
    finally:
        instances.free()

    def get_sizes(buffers: list[CustomOpBuffer], category: str) -> list[int]:
        return [b.request.nbytes for b in buffers if b.request.category == category]

    return {
        op: (get_sizes(b, "scratch"), get_sizes(b, "op data"))
        for op, b in instances.buffers.items()
    }


def _call_user_code(op: Op | None, stage: str, method: Callable[..., Any], *arguments: Any) -> Any:
    def describe_error(error: Exception) -> str:
        prefix = f"{op}: " if op else ""
        return f"{prefix}{stage} raised {type(error).__name__}: {error}"

    with translate_exceptions(CustomOpError, describe_error):
        return method(*arguments)
