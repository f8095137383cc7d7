"""The .tflite file around compiled command streams, as tflite-micro's `ethos-u` kernel runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.backends.npu.hardware import SRAM_ALIGNMENT, Accelerator, MemoryMode
from workbench.backends.npu.stream.encoder import encode_payload
from workbench.errors import UnsupportedError
from workbench.formats.tflite.ethos_u import OP_TYPE, UNVERIFIED_METADATA
from workbench.graph import Network, Op, Tensor
from workbench.graph.editor import GraphEditor
from workbench.memory.tflm.offline_plan import embed_offline_plan
from workbench.utils.int_math import round_up

_DESCRIPTION = "Compiled for {} ({}) by Workbench. Not verified on silicon."
_CUSTOM_OPTIONS = bytes((1, 4, 1))  # a FlexBuffer of the integer 1, which the kernel requires


class NpuCall(NamedTuple):
    """One `ethos-u` op. Its stream addresses `inputs` and `outputs` as parts of the scratch.

    A variable that the stream reads or updates is among the inputs.
    """

    payload: bytes
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class CompiledGraph(NamedTuple):
    """The main graph of a network, compiled.

    Attributes:
        steps: In execution order: `ethos-u` ops, and the source's ops that run on the CPU.
        constants: Region 0, which all streams share.
        offsets: The arena offset of every operand of an `NpuCall`. tflite-micro allocates the
            tensors that have none.
        scratch_bytes: The size of region 1, which starts the arena.
        fast_scratch_bytes: The size of region 2, if `memory_mode` makes it a separate memory.
    """

    accelerator: Accelerator
    memory_mode: MemoryMode
    steps: Sequence[Op | NpuCall]
    constants: bytes
    offsets: Mapping[Tensor, int]
    scratch_bytes: int
    fast_scratch_bytes: int = 0


def export_network(source: Network, compiled: CompiledGraph) -> Network:
    """Return a TFLite network that runs `compiled` in place of the main graph of `source`.

    The other graphs, the signatures, the metadata and the attached files are kept.

    Raises:
        UnsupportedError: An op of a source that is not TFLite runs on the CPU, or a tensor is at
            an address that the driver refuses.
    """
    _check_exportable(source, compiled)
    editor = GraphEditor(source)
    editor.remove_ops(source.main.ops)
    offsets = {editor.get_copy(tensor): offset for tensor, offset in compiled.offsets.items()}
    constants = _create_constant("read_only", compiled.constants or bytes(SRAM_ALIGNMENT))
    scratch = fast_scratch = _create_scratch("scratch", compiled.scratch_bytes)
    offsets[scratch] = 0
    if compiled.memory_mode.has_separate_fast_scratch:
        # The driver substitutes its fast memory. If it has none, these bytes are used instead.
        fast_scratch = _create_scratch("scratch_fast", compiled.fast_scratch_bytes)
        offsets[fast_scratch] = scratch.size
    for step in _keep_variables_live(compiled):
        if isinstance(step, NpuCall):
            payload = _create_constant("ethos_u_command_stream", step.payload)
            step = Op(
                0,
                OP_TYPE,
                [payload, constants, scratch, fast_scratch, *step.inputs],
                list(step.outputs),
                name=step.outputs[0].name if step.outputs else "",
                is_custom=True,
                custom_options=_CUSTOM_OPTIONS,
                version=1,
            )
        editor.insert_ops([step])
    # No op writes a scratch tensor, which `finalize` accepts only of a graph input.
    inputs = list(editor.graph.inputs)
    editor.set_inputs(dict.fromkeys([*inputs, scratch, fast_scratch]))
    network = editor.finalize()
    network.main.inputs = inputs
    if source.format != "tflite":
        _convert_to_tflite(network)
    network.description = _DESCRIPTION.format(compiled.accelerator.name, compiled.memory_mode.name)
    network.metadata[UNVERIFIED_METADATA] = compiled.memory_mode.name.encode()
    return embed_offline_plan(network, offsets)


def _check_exportable(source: Network, compiled: CompiledGraph) -> None:
    cpu_ops = [step for step in compiled.steps if isinstance(step, Op)]
    if cpu_ops and source.format != "tflite":
        raise UnsupportedError(
            f"{cpu_ops[0]} runs on the CPU, and a .tflite file cannot hold an op of the format "
            f"{source.format}. Compile a TFLite model, or one whose ops all run on the NPU."
        )
    for call in (step for step in compiled.steps if isinstance(step, NpuCall)):
        for tensor in (*call.inputs, *call.outputs):
            offset = compiled.offsets.get(tensor)
            if offset is None or offset % SRAM_ALIGNMENT:
                raise UnsupportedError(
                    f"The driver needs tensor {tensor.name!r} at a multiple of {SRAM_ALIGNMENT} "
                    f"bytes in the arena, got the offset {offset}."
                )


def _keep_variables_live(compiled: CompiledGraph) -> list[Op | NpuCall]:
    """Return the steps, with an empty stream at the end if the planned variables need one.

    tflite-micro takes a planned variable to be dead after its last use, and may put the scratch
    buffer of a later kernel over it. The scratch tensor of a last `ethos-u` op prevents that.
    """
    steps = list(compiled.steps)
    variables = [tensor for tensor in compiled.offsets if tensor.is_variable]
    if variables and steps and isinstance(steps[-1], Op):
        steps.append(NpuCall(encode_payload([], compiled.accelerator), variables, []))
    return steps


def _create_constant(name: str, content: bytes) -> Tensor:
    data = np.frombuffer(content, np.uint8)
    return Tensor(0, name, data.shape, data.dtype, data=data)


def _create_scratch(name: str, byte_count: int) -> Tensor:
    return Tensor(0, name, (round_up(max(byte_count, 1), SRAM_ALIGNMENT),), np.dtype(np.uint8))


def _convert_to_tflite(network: Network) -> None:
    """Drop what only the source's format has from a network of nothing but `ethos-u` ops."""
    network.format, network.format_data = "tflite", None
    network.graphs = [replace(network.main, format_data=None)]
    network.signatures = [item for item in network.signatures if item.graph == 0]
    for tensor in network.main.tensors:
        tensor.format_data = None
