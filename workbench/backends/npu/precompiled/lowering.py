"""The lowering of the `ethos-u` op: a call of the simulator, which every backend can make."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.backends import BACKENDS
from workbench.backends.base import Executable, Placement
from workbench.backends.npu.precompiled.call import EthosUCall, allocate_memory
from workbench.backends.npu.precompiled.decoded_file import DecodedFile, decode_file
from workbench.core import ops
from workbench.core.graph import CoreGraph, Operand, Spec
from workbench.errors import InputError, InvalidModelError
from workbench.formats.tflite.ethos_u import is_ethos_u_op
from workbench.graph.tensor import format_spec
from workbench.lowering.context import LoweringContext
from workbench.utils.messages import format_option, format_option_name


@dataclass(frozen=True)
class _StreamFunction:
    """The function of the core's `custom_call`."""

    file: DecodedFile
    call: EthosUCall

    @property
    def macs(self) -> int:
        return self.call.macs

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        """Take the op's inputs, and return its results, each followed by any shared memories."""
        # Checked here and not in the lowering, so that a wrong plan can still be drawn.
        self.file.check_plan()
        inputs, shared = arrays[: len(self.call.inputs)], arrays[len(self.call.inputs) :]
        memories = shared or list(map(allocate_memory, self.call.memories))
        return [*self.call.run(inputs, memories), *shared]


def lower_ethos_u(ctx: LoweringContext) -> list[Operand]:
    file = decode_file(ctx.network)
    call = file.get_call(ctx.op)
    indices = {tensor: index for index, tensor in enumerate(ctx.op.inputs)}
    operands = [ctx.input(indices[tensor]) for tensor in call.inputs]
    for tensor, operand in zip(call.inputs, operands, strict=True):
        if operand.shape != tensor.shape:
            raise InvalidModelError(
                f"it is compiled for an input of {format_spec(tensor)}, got {format_spec(operand)}."
            )
    # Vela leaves a tensor that only NPU ops use in the scratch, and does not list it as an operand.
    # So where there are several ops, the scratch is state that passes from each to the next.
    shared = call.memories if len(file.ops) > 1 else []
    memories = [ctx.read_state(tensor, allocate_memory(tensor)) for tensor in shared]
    specs = [Spec(item.shape, item.dtype) for item in (*call.results, *memories)]
    function = _StreamFunction(file, call)
    results = ops.custom_call(*operands, *memories, function=function, results=specs)
    output_count, result_count = len(ctx.op.outputs), len(call.results)
    for tensor, value in zip(call.results[output_count:], results[output_count:], strict=False):
        ctx.assign_variable(indices[tensor], value)
    for tensor, value in zip(shared, results[result_count:], strict=True):
        ctx.write_state(tensor, value)
    return list(results[:output_count])


def compile_precompiled(graph: CoreGraph, options: dict[str, Any]) -> Executable:
    """Compile for the npu backend a graph that has `ethos-u` ops. Its other ops stay on the CPU."""
    if fixed := [
        n for n in sorted(options.keys() - {"accelerator", "check"}) if options[n] is not None
    ]:
        raise InputError(
            f"{fixed[0]}= has no effect: this file is already compiled for the NPU. Leave it out, "
            "or compile the original model."
        )
    functions = (node.attributes.get("function") for node in graph.iterate_nodes())
    stream_functions = [item for item in functions if isinstance(item, _StreamFunction)]
    for call in (item.call for item in stream_functions):
        name = call.accelerator.name
        if options.get("accelerator", name) != name:
            raise InputError(
                f"{format_option('accelerator', options['accelerator'])} cannot run {call.op}, "
                f"which is compiled for {name}. Leave {format_option_name('accelerator')} out, "
                "or compile the original model."
            )
    if options.get("check") and stream_functions:
        stream_functions[0].file.check_hazards()
    executable = BACKENDS["cpu"].compile(graph)
    placements = [
        Placement("npu")
        if is_ethos_u_op(group.op)
        else Placement(placement.backend, "the file leaves it on the CPU")
        for group, placement in zip(graph.groups, executable.placements, strict=True)
    ]
    return replace(executable, placements=placements)
