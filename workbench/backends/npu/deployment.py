"""A schedule as a TFLite network: which of the model's ops and tensors surround its streams."""

from dataclasses import replace

import numpy as np

from workbench.backends.npu.codegen import DeviceCode, Stream
from workbench.backends.npu.export import CompiledGraph, NpuCall, export_network
from workbench.backends.npu.stream.operation import Region
from workbench.core.graph import Group, Value
from workbench.errors import UnsupportedError
from workbench.graph import Network, Op, Tensor


def create_deployable_network(code: DeviceCode, source: Network) -> Network:
    """Return the network that runs `code`, which was compiled from the main graph of `source`."""
    if code.graph.core_graph.state and source.format != "tflite":
        raise UnsupportedError(
            f"A .tflite file cannot hold the variables of a model in the format {source.format}. "
            "Make them inputs and outputs of the model."
        )
    return export_network(source, _GraphAssembler(code, source).assemble())


class _GraphAssembler:
    def __init__(self, code: DeviceCode, source: Network) -> None:
        self._code, self._main, core = code, source.main, code.graph.core_graph
        self._values: dict[Tensor, object] = dict(zip(self._main.inputs, core.inputs, strict=False))
        self._producers: dict[Tensor, Group] = {}
        for group in core.groups:
            self._values.update(group.results)
            self._producers.update(dict.fromkeys(group.results, group))
        self._steps: list[Op | NpuCall] = []
        self._defined: dict[Tensor, None] = {}  # what the steps so far provide
        self._tensors: dict[Value, Tensor] = {}  # the first of those in each buffer
        self._stream_outputs: dict[Value, list[Tensor]] = {}  # of the call that writes each value
        self._aliases: dict[Value, Tensor] = {}  # any tensor in each buffer
        for tensor, value in self._values.items():
            if isinstance(value, Value):
                self._aliases.setdefault(code.graph.resolve_alias(value), tensor)

    def assemble(self) -> CompiledGraph:
        code = self._code
        variables = {update.tensor: update.old for update in code.graph.variable_updates}
        self._values.update(variables)
        for tensor in (*self._main.inputs, *variables):
            self._define(tensor)
        for call in code.calls:
            if isinstance(call, Stream):
                inputs = [
                    self._tensors.get(v) or self._require(self._aliases[v]) for v in call.inputs
                ]
                outputs: list[Tensor] = []
                self._stream_outputs.update(dict.fromkeys(call.outputs, outputs))
                self._steps.append(NpuCall(call.payload, inputs, outputs))
            else:
                for op in (op for group in call.groups for op in group.members):
                    self._add_cpu_op(op)
        for tensor in self._main.outputs:
            if self._require(tensor) is not tensor:
                raise UnsupportedError(
                    f"The output {tensor.name!r} is computed from constants only. Remove it."
                )
        offsets = {
            tensor: buffer.address
            for tensor in self._defined
            if isinstance(value := self._values.get(tensor), Value)
            and (tensor in variables or not tensor.is_variable)
            and (buffer := code.get_buffer(value))
        }
        return CompiledGraph(
            *code.machine[:2],
            self._steps,
            code.constants,
            offsets,
            code.region_sizes[Region.SCRATCH],
            code.region_sizes.get(Region.FAST_SCRATCH, 0),
        )

    def _add_cpu_op(self, op: Op) -> None:
        inputs = [tensor and self._require(tensor) for tensor in op.inputs]
        self._steps.append(op if inputs == op.inputs else replace(op, inputs=inputs))
        for tensor in op.outputs:
            self._define(tensor)

    def _define(self, tensor: Tensor) -> None:
        self._defined[tensor] = None
        if isinstance(value := self._values.get(tensor), Value):
            self._tensors.setdefault(self._code.graph.resolve_alias(value), tensor)

    def _require(self, tensor: Tensor) -> Tensor:
        """Make a step provide `tensor`, and return it; or return the constant that replaces it."""
        if tensor in self._defined or tensor not in self._producers:
            return tensor
        value = self._values[tensor]
        if isinstance(value, np.ndarray):
            return replace(tensor, data=np.ascontiguousarray(value).reshape(value.shape))
        storage = self._code.graph.resolve_alias(value) if isinstance(value, Value) else None
        if storage in self._stream_outputs:
            self._stream_outputs[storage].append(tensor)
            self._define(tensor)
        else:  # a reshape of what the CPU wrote, which it runs in place
            for op in self._producers[tensor].members:
                self._add_cpu_op(op)
        return tensor
