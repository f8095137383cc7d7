"""Copies between overlapping ranges, as a sliding window makes them."""

import itertools
import math

import numpy as np
import pytest

from tests.support.cortex_m import CORES, require_emulator
from workbench.backends.cortex_m.emulation.device import EmulatedDevice
from workbench.backends.cortex_m.kernel import Pointer
from workbench.backends.cortex_m.library import Library
from workbench.backends.cortex_m.ops.copy import create_copy_calls
from workbench.backends.cortex_m.plan import Plan, Step
from workbench.targets.target import CPUS


@pytest.mark.parametrize("cpu", CORES)
def test_overlapping_copy_is_exact_in_both_directions(cpu):
    require_emulator(cpu)
    distances, sizes = (-64, -20, -3, -1, 1, 3, 4, 20, 64), (1, 5, 16, 31, 64, 100, 213, 256)
    cases = list(itertools.product(distances, sizes))
    initial = np.random.default_rng(0).integers(0, 256, 512 * len(cases), np.uint8)
    expected, calls = initial.copy(), []
    for index, (distance, size) in enumerate(cases):
        source = 512 * index + 128
        expected[source + distance :][:size] = initial[source:][:size]
        pointers = Pointer("arena", source + distance), Pointer("arena", source)
        calls += create_copy_calls(*pointers, size, CPUS[cpu].kernels, math.gcd(distance, 16))
    plan = Plan([Step(None, calls)], initial.size, [], [], [], {}, 0)
    device = EmulatedDevice(Library(plan, CPUS[cpu]))
    device.arena[:] = initial
    device.invoke()
    np.testing.assert_array_equal(device.arena, expected)
