"""Edits of files that have an offline memory plan."""

import numpy as np
import pytest

import workbench as wb
from tests.support.external_runtimes import make_tflm_runner
from tests.support.shared import get_shared_model_path, get_shared_path
from workbench.memory.tflm.offline_plan import embed_offline_plan, read_offsets

X = np.int8([np.arange(-8, 8)])


def build_planned_chain():
    """Return four additions whose tensors alternate between two offsets."""
    b = wb.Builder()
    tensors = [b.input((1, 16), "int8", scale=1.0)]
    for _ in range(4):
        tensors.append(b.add(tensors[-1], tensors[-1], scale=1.0))
    network = b.network(tensors[-1])
    offsets = {tensor: 16 * (index % 2) for index, tensor in enumerate(network.main.tensors)}
    return wb.Model(embed_offline_plan(network, offsets))


def test_cast_io_keeps_every_offset():
    model = build_planned_chain().cast_io("float32", "float32")
    assert list(read_offsets(model.network).values()) == [0, 16, 0, 16, 0]
    assert np.array_equal(make_tflm_runner(model)([X.astype(np.float32)])[0], 16.0 * X)


def test_tensor_that_lives_longer_loses_its_offset():
    model = build_planned_chain().extract_subgraph(outputs=[0, 2])
    assert set(model.network.main.tensors) - set(read_offsets(model.network)) == {model.outputs[0]}
    assert np.array_equal(make_tflm_runner(model)([X]), [2 * X, 8 * X])


def test_vela_file_runs_after_cast_io():
    source = wb.load(get_shared_model_path("person_detect_vela"))
    expected = source.run()
    model = wb.load(source.cast_io(outputs="float32").to_bytes())
    actual = model.run(expected.inputs.arrays).arrays[0]
    assert np.array_equal(actual, source.outputs[0].dequantize(expected.arrays[0]))


def test_cut_that_moves_a_tensor_of_a_command_stream_is_refused():
    model = wb.load(get_shared_path("field/himax_kwt1_relu_mfcc_fvp_aligned_vela.tflite"))
    assert read_offsets(model.extract_subgraph(outputs=6).network)
    with pytest.raises(wb.UnsupportedError, match="Vela fixed the address"):
        model.extract_subgraph(outputs=[6, 30])
