"""Native partial sorts: the reference backend's indices, also for ties, zeros and NaN."""

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_checks import check_against_reference, get_runnable_targets, make_graph
from tests.support.shared import select_quick_cases
from workbench.backends.cpu.lowering import get_unsupported_reason
from workbench.backends.cpu.lowering.top_k import MAX_SORTED_COUNT
from workbench.core import ops

DTYPES = ["float32", "int8", "uint8", "int16", "int32", "uint32"]


@pytest.mark.parametrize("seed", select_quick_cases(range(48), 6))
def test_argsort_matches_reference(seed):
    rng, targets = np.random.default_rng(seed), get_runnable_targets()
    shape, axis = list(cases.pick_sizes(rng, 3, 4)), cases.pick(rng, 0, 1, 2, 2)
    shape[axis] = length = cases.pick(rng, 1, 3, 16, 17, 100, 500)
    x = cases.make_array(rng, shape, DTYPES[seed % len(DTYPES)], edges=True)
    x = np.where(rng.random(shape) < 0.2, -x, x)  # both zeros, and NaN of both signs
    count = cases.pick(rng, None, 1, int(rng.integers(1, length + 1)))
    check_against_reference(
        [x],
        lambda x: [
            ops.argsort(x, axis=axis, descending=flag, count=count) for flag in (True, False)
        ],
        target=targets[seed % len(targets)],
    )


def test_row_of_equal_maxima_keeps_order():
    x = np.full((2, 70), 2**31 - 1, np.int32)
    check_against_reference([x], lambda x: ops.argsort(x, axis=1, count=37))


def test_long_sort_is_left_to_reference():
    graph = make_graph(
        [np.zeros(MAX_SORTED_COUNT + 1, np.float32)], lambda x: ops.argsort(x, axis=0)
    )
    assert str(MAX_SORTED_COUNT) in get_unsupported_reason(graph.groups[0])
