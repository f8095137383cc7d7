"""Seeded random quantized networks, bit for bit at every layer."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.random_graphs import make_random_inputs, make_random_network
from tests.support.shared import select_quick_cases

SEEDS = [
    (dtype, seed)
    for dtype, count in (("int8", 60), ("int16", 24), ("uint8", 24))
    for seed in range(count)
]


@pytest.mark.parametrize("case", select_quick_cases(SEEDS, 3), ids=str)
def test_backends_equal_external_runtime(case):
    dtype, seed = case
    model = wb.Model(make_random_network(seed, dtype=dtype, head=seed % 2 == 0))
    inputs = make_random_inputs(model.network, seed)
    expected = (
        external_runtimes.capture_on_litert
        if dtype == "uint8"
        else external_runtimes.capture_on_tflm
    )(model, inputs)
    for backend in ("reference", "cpu"):
        program = model.compile(backend)
        actual = program.run(inputs, capture=True).tensors
        for op in model.network.main.ops:
            index = op.outputs[0].index
            np.testing.assert_array_equal(actual[index], expected[index], f"{op} on {backend}")
        # A run without capture fuses more ops.
        assert wb.compare(program.run(inputs), expected[model.outputs[0].index], steps=0)
