"""The .tflite file around command streams."""

import numpy as np
import pytest

import workbench as wb
from tests.support.npu_operations import make_convolutional_model, make_machine
from workbench.backends.npu.export import CompiledGraph, NpuCall, export_network
from workbench.backends.npu.hardware import ACCELERATORS
from workbench.backends.npu.stream.decoder import decode_commands
from workbench.backends.npu.stream.encoder import encode_payload
from workbench.backends.npu.stream.operation import KernelOperation, Region
from workbench.backends.npu.stream.weights import WeightLayout, decode_weights, reorder_weights
from workbench.errors import UnsupportedError
from workbench.formats.tflite.ethos_u import read_payload
from workbench.formats.tflite.reader import read_network
from workbench.formats.tflite.writer import write_network
from workbench.graph import Tensor
from workbench.memory.tflm.offline_plan import read_offsets


def make_source():
    b = wb.Builder("source", signature="serve")
    return b.build(b.abs(b.neg(b.abs(b.input((16,), name="x"))))).network


def compile_ends(source, machine=None, **changes):
    """Return `source` with empty streams in place of its first and last op."""
    accelerator, memory_mode, _ = machine or make_machine()
    payload = encode_payload([], accelerator)
    first, *middle, last = source.main.ops
    calls = [NpuCall(payload, op.operands, op.outputs) for op in (first, last)]
    offsets = {tensor: 64 * index for index, tensor in enumerate(source.main.tensors)}
    steps = [calls[0], *middle, calls[1]]
    return CompiledGraph(accelerator, memory_mode, steps, b"constant", offsets, 250)._replace(
        **changes
    )


def test_file_has_the_operands_that_the_kernel_passes_to_the_driver():
    source = make_source()
    data = write_network(export_network(source, compile_ends(source)))
    network = read_network(data)
    first, middle, last = network.main.ops
    assert [op.type for op in network.main.ops] == ["ethos-u", "NEG", "ethos-u"]
    assert first.custom_options == b"\x01\x04\x01"
    _, constants, scratch, fast_scratch, x = first.inputs
    assert last.inputs[1:] == [constants, scratch, fast_scratch, *middle.outputs]
    assert (scratch, scratch.shape, network.main.inputs) == (fast_scratch, (256,), [x])
    assert data.index(b"COP1") % 16 == data.index(b"constant") % 16 == 0
    offsets = read_offsets(network)
    assert [offsets[t] for t in (scratch, x, *first.outputs, *last.outputs)] == [0, 0, 64, 192]


def test_signature_and_metadata_are_kept_and_the_note_is_added():
    source = make_source()
    source.metadata["author"], source.attachments["labels.txt"] = b"someone", b"yes\nno"
    network = read_network(write_network(export_network(source, compile_ends(source))))
    [signature] = network.signatures
    assert [network.main.tensors[i] for i in signature.outputs.values()] == network.main.outputs
    assert (network.metadata["author"], network.attachments) == (b"someone", source.attachments)
    assert network.metadata["workbench.unverified"] == b"shared-sram"
    assert "Not verified on silicon" in network.description
    assert len(source.main.ops) == 3 and "workbench.unverified" not in source.metadata


def test_dedicated_fast_scratch_has_bytes_of_its_own():
    source, machine = make_source(), make_machine("ethos-u65-256", "dedicated-sram")
    network = export_network(source, compile_ends(source, machine, fast_scratch_bytes=1024))
    fast_scratch = network.main.ops[0].inputs[3]
    assert (fast_scratch.shape, read_offsets(network)[fast_scratch]) == ((1024,), 256)


def test_planned_variable_stays_live_to_the_last_op():
    source = make_source()
    compiled = compile_ends(source)
    variable = Tensor(0, "state", (16,), np.dtype(np.int8), is_variable=True)
    call = compiled.steps[0]._replace(inputs=[*source.main.inputs, variable])
    compiled = compiled._replace(
        steps=[call, *source.main.ops[1:]], offsets={**compiled.offsets, variable: 16}
    )
    last = export_network(source, compiled).main.ops[-1]
    assert (last.type, last.inputs[4].name, last.outputs) == ("ethos-u", "state", [])


def test_misaligned_tensor_is_refused():
    source = make_source()
    offsets = dict.fromkeys(source.main.tensors, 8)
    with pytest.raises(UnsupportedError, match=r"'x' at a multiple of 16 .* got the offset 8"):
        export_network(source, compile_ends(source, offsets=offsets))


def test_onnx_source_exports_only_without_cpu_ops(tmp_path):
    source = wb.load(wb.Model(make_source()).save(tmp_path / "source.onnx")).network
    compiled = compile_ends(source)
    with pytest.raises(UnsupportedError, match=r"Neg.* runs on the CPU"):
        export_network(source, compiled)
    call = compiled.steps[0]._replace(outputs=source.main.outputs)
    network = read_network(write_network(export_network(source, compiled._replace(steps=[call]))))
    assert [op.type for op in network.main.ops] == ["ethos-u"]


@pytest.mark.parametrize("accelerator", ["ethos-u55-32", "ethos-u65-512"])
def test_weights_of_an_exported_file_decode_with_the_codec_of_vela(accelerator):
    mlw_codec = pytest.importorskip("ethosu.mlw_codec", reason="Vela is not installed")
    program = make_convolutional_model().compile(
        "npu", accelerator=accelerator, memory_mode="sram-only"
    )
    [op] = read_network(write_network(program.to_ethos_u_network())).main.ops
    constants, weight_count = op.inputs[1].data.tobytes(), 0
    for operation in decode_commands(read_payload(op).commands):
        if isinstance(operation, KernelOperation) and operation.weights:
            assert {item.region for item in operation.weights} == {Region.CONSTANTS}
            streams = [constants[item.address : item.end] for item in operation.weights]
            layout = WeightLayout.from_operation(operation, ACCELERATORS[accelerator])
            weights = decode_weights(streams, layout)
            weight_count += weights.size
            for core, stream in enumerate(streams):
                expected = reorder_weights(weights[core :: len(streams)], layout)
                assert mlw_codec.decode(bytearray(stream)) == expected.tolist()
    assert weight_count > 96 * 3 * 3 * 32
