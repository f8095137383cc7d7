import random
from itertools import combinations

import pytest

from tests.support.allocation import CAPACITY, PROBLEMS, load_problem
from tests.support.shared import select_quick_cases
from workbench.memory.buffers import Buffer, compute_peak_bytes
from workbench.memory.tensor_allocation import allocate_buffers
from workbench.memory.verifier import find_overlapping_pairs


def make_random_buffers(seed, count, max_length):
    rng = random.Random(seed)
    starts = [rng.randrange(count) for _ in range(count)]
    return [Buffer(s, s + rng.randint(0, max_length), rng.randint(0, 900)) for s in starts]


@pytest.mark.parametrize("effort", [0, 0.2])
@pytest.mark.parametrize("seed", range(12))
def test_live_buffers_never_share_bytes(seed, effort):
    buffers, alignment = make_random_buffers(seed, 40, 3 + 3 * seed), 4 ** (seed % 4)
    offsets, size = allocate_buffers(buffers, alignment, effort)
    allocated = [
        (b, o) for b, o in zip(buffers, offsets, strict=True) if b.size and b.start < b.end
    ]
    assert all(o % alignment == 0 and 0 <= o <= size - b.size for b, o in allocated)
    for (a, offset), (b, other_offset) in combinations(allocated, 2):
        are_live_together = a.start < b.end and b.start < a.end
        assert not (
            are_live_together and offset < other_offset + b.size and other_offset < offset + a.size
        )


def test_empty_buffers_take_no_space():
    assert allocate_buffers([]) == ([], 0)
    assert allocate_buffers([Buffer(0, 5, 0), Buffer(3, 3, 64)]) == ([0, 0], 0)


def test_long_chain_reaches_lower_bound_at_zero_effort():
    rng = random.Random(0)
    chain = [Buffer(step, step + 2, 16 * rng.randint(1, 999)) for step in range(10_000)]
    assert allocate_buffers(chain, effort=0).size == compute_peak_bytes(chain)


def test_dense_interference_is_allocated_near_lower_bound():
    buffers = make_random_buffers(0, 3_000, 3_000)
    offsets, size = allocate_buffers(buffers, 1, effort=0)
    assert not find_overlapping_pairs(buffers, offsets)
    assert size < 1.15 * compute_peak_bytes(buffers)


def test_search_improves_size_deterministically():
    buffers = make_random_buffers(2, 120, 12)
    searched = allocate_buffers(buffers, 1, effort=0.2)
    assert (
        compute_peak_bytes(buffers) == searched.size < allocate_buffers(buffers, 1, effort=0).size
    )
    assert searched == allocate_buffers(buffers, 1, effort=0.2)


@pytest.mark.parametrize("name", select_quick_cases(PROBLEMS, 1))
def test_hard_problems_fit_within_110_percent_of_capacity(name):
    buffers = load_problem(name)
    offsets, size = allocate_buffers(buffers)
    assert not find_overlapping_pairs(buffers, offsets)
    assert size <= 1.1 * CAPACITY


def test_verifier_detects_single_shared_byte():
    buffers = [Buffer(0, 2, 10), Buffer(1, 3, 10), Buffer(2, 4, 10)]
    assert find_overlapping_pairs(buffers, [0, 10, 0]) == []
    assert find_overlapping_pairs(buffers, [0, 10, 1]) == [(1, 2)]
