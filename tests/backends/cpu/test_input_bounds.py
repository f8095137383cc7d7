"""A kernel that reads the caller's array in place reads no byte outside it."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from tests.support import cpu_cases as cases
from tests.support.cpu_checks import check_against_reference, get_runnable_targets
from tests.support.shared import select_quick_cases
from workbench.backends.cpu.runtime import io_binding

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")

CASE_GENERATORS = (
    cases.make_conv2d_case,
    cases.make_pointwise_case,
    cases.make_matmul_case,
    cases.make_winograd_case,
    cases.make_depthwise_case,
)


def copy_beside_guard_page(array, is_at_end):
    """Return a copy of `array` with an unreadable page directly after it, or directly before."""
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + size):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (size - array.nbytes) * is_at_end
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


@pytest.mark.parametrize("seed", select_quick_cases(range(60), 10))
def test_kernel_reads_only_its_bound_input(seed, monkeypatch):
    monkeypatch.setattr(io_binding, "_BINDING_COST_BYTES", 0)
    monkeypatch.setattr(io_binding, "_RELOCATION_COST_BYTES", 0)
    rng = np.random.default_rng(seed)
    arrays, stage = CASE_GENERATORS[seed % len(CASE_GENERATORS)](rng)
    guarded = [copy_beside_guard_page(array, seed % 4 > 0) for array in arrays]
    check_against_reference(guarded, stage, target=cases.pick(rng, *get_runnable_targets()))
