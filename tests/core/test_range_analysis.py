"""Range analysis bounds every result that the operands' ranges allow."""

from itertools import product

import numpy as np
import pytest

from workbench.core import ops
from workbench.core.graph import Value
from workbench.core.range_analysis import get_range, propagate_ranges

SCALES = {"multiplier": [3, 1000], "shift": [4, 9], "input_zp": 5, "output_zp": -7}
FUNCTIONS = {
    "add": ops.add,
    "sub": ops.sub,
    "mul": ops.mul,
    "shifted mul": lambda a, b: ops.mul(a, b, shift=3),
    "shift": lambda a, b: ops.arithmetic_right_shift(a, ops.add(b, 9), round=True),
    "comparison": lambda a, b: ops.logical_and(ops.greater_equal(a, b), ops.greater_equal(b, -9)),
    "cast": lambda a, _: ops.cast(ops.mul(a, 3), dtype=np.int8),
    "rescale": lambda a, _: ops.rescale(a, dtype=np.int32, **SCALES),
    "cumsum": lambda a, _: ops.cumsum(a, axis=1),
    "matmul": lambda a, b: ops.matmul(a, b, a_zp=3, b_zp=-20),
    "conv2d": lambda a, b: ops.conv2d(
        ops.reshape(a, shape=(1, 1, 2, 2)),
        ops.reshape(b, shape=(1, 1, 2, 2)),
        np.int32([-50]),
        input_zp=-100,
        pad=(1, 0, 1, 0),
    ),
}


def infer_output_range(function, *ranges):
    trace = []
    result = function(
        *(Value((2, 2), np.dtype(np.int32), trace, value_range) for value_range in ranges)
    )
    propagate_ranges(trace)
    return get_range(result)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_inferred_range_bounds_results(name):
    for ranges in product([(-90, -20), (-30, 41), (17, 60)], [(-9, -2), (-3, 4), (1, 8)]):
        low, high = infer_output_range(FUNCTIONS[name], *ranges)
        assert high - low < 10_000
        for corner in product(*ranges):
            results = FUNCTIONS[name](*(np.full((2, 2), x, np.int32) for x in corner))
            assert low <= results.min() <= results.max() <= high


def test_possible_overflow_gives_dtype_range():
    assert infer_output_range(ops.add, (1, 2**31 - 2), (1, 1)) == (2, 2**31 - 1)
    assert infer_output_range(ops.add, (1, 2**31 - 1), (1, 1)) == (-(2**31), 2**31 - 1)
