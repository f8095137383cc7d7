"""The int8 tables of a network's logistic and tanh ops, which are computed together."""

import numpy as np
import pytest

import workbench as wb

VALUES = np.arange(-128, 128, dtype=np.int8)
OUTPUT_QPARAMS = {"logistic": (1 / 256, -128), "tanh": (1 / 128, 0)}


def run_ops(cases):
    b, outputs = wb.Builder(), []
    for name, scale, zero_point in cases:
        x = b.input(VALUES.shape, "int8", scale=scale, zero_point=zero_point)
        output_scale, output_zero_point = OUTPUT_QPARAMS[name]
        outputs.append(getattr(b, name)(x, scale=output_scale, zero_point=output_zero_point))
    result = b.build(*outputs).run([VALUES] * len(cases), backend="reference")
    return list(result.outputs.values())


@pytest.mark.parametrize("seed", range(2))
def test_table_does_not_depend_on_the_other_ops(seed):
    rng = np.random.default_rng(seed)
    cases = [
        (name, 10 ** rng.uniform(-4, 1), int(rng.integers(-128, 128)))
        for name in [*OUTPUT_QPARAMS] * 4
    ]
    np.testing.assert_equal(run_ops(cases), [run_ops([case])[0] for case in cases])
