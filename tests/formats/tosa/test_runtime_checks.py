"""Every backend enforces TOSA's REQUIREs."""

import numpy as np
import pytest

import workbench as wb
from tests.support.tosa_cases import DEFAULT_CONV_ATTRIBUTES, SINGLE, UNPREDICTABLE, ZEROS, i4
from tests.support.tosa_files import (
    TosaBlockBuilder,
    TosaConstant,
    make_rescale_operands,
    make_tosa_file,
)

pytestmark = pytest.mark.parametrize("backend", ["reference", "cpu", "npu"])


@pytest.mark.parametrize("name", UNPREDICTABLE)
def test_failed_require_raises_unpredictable_error(name, backend):
    file, inputs, message_pattern = UNPREDICTABLE[name]
    with pytest.raises(wb.UnpredictableError, match=f"op 0 {name.split()[0]}.*{message_pattern}"):
        wb.load(file).run(inputs, backend=backend)


def test_rescale_check_detects_single_out_of_range_sum(backend):
    """Sums are 8 × the input, and must be below 2**9 in magnitude."""
    block, shape = TosaBlockBuilder(), (1, 9, 7, 19)
    x = np.full((1, 9, 7, 1), 63, np.int8)
    factors = [x, TosaConstant(np.full((19, 1, 1, 1), 8, np.int8)), TosaConstant(i4(0)), *ZEROS]
    sums = block.op(
        "CONV2D", factors, ("INT32", shape), **DEFAULT_CONV_ATTRIBUTES, acc_type="INT32"
    )
    scale = make_rescale_operands(128, 10, "i4", "i1")
    result = block.op("RESCALE", [sums, *scale], ("INT8", shape), **SINGLE)
    program = wb.load(make_tosa_file(block.set_outputs(result))).compile(backend)
    assert set(program.profile(x).table.backend) == {backend}
    x[0, -1, -1] = 64
    with pytest.raises(wb.UnpredictableError, match="a value to rescale is outside"):
        program.run(x)
    x[0, -1, -1] = -64
    assert (program.run(x).outputs["output_0"] == x).all()


def test_rescale_check_covers_fused_quantized_add(backend):
    """Operands are widened by 2**22, and their sum must stay below 2**29."""
    block, x = TosaBlockBuilder(), np.zeros((1, 64, 64, 8), np.int8)
    int32_spec, scale = ("INT32", x.shape), make_rescale_operands(2**30, 8, "i1", "i4")
    a, b = (block.op("RESCALE", [x, *scale], int32_spec, **SINGLE) for _ in "ab")
    scale = make_rescale_operands(2**8, 30, "i4", "i1")
    total = block.op("ADD", [a, b], int32_spec)
    result = block.op("RESCALE", [total, *scale], ("INT8", x.shape), **SINGLE)
    program = wb.load(make_tosa_file(block.set_outputs(result))).compile(backend)
    assert (program.run([x + 64, x + 63]).outputs["output_0"] == 127).all()
    with pytest.raises(wb.UnpredictableError, match="a value to rescale is outside"):
        program.run([x + 64, x + 64])
