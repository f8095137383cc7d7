"""Builder ops whose results have fewer than 8 bits."""

import numpy as np
import pytest

import workbench as wb


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_quantize_to_int4_saturates_at_four_bits(backend):
    b = wb.Builder()
    quantized = b.quantize(b.input((4,)), dtype="int4", scale=1)
    assert quantized.type_name == b.transpose(quantized, [0]).type_name == "int4"
    model = wb.load(b.build(b.dequantize(quantized)).to_bytes())
    assert model.run(np.float32([-100, -3, 5, 100]), backend).outputs[0].tolist() == [-8, -3, 5, 7]


@pytest.mark.parametrize("option", ["dtype", "out_data_type"])
def test_cast_keeps_a_packed_result_type(option):
    b = wb.Builder()
    assert b.cast(b.input((4,)), **{option: "int4"}).type_name == "int4"
