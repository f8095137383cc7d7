"""The forms of IR that shorten LLVM's work give the same results."""

import numpy as np
import pytest

import workbench as wb
from workbench.backends.cpu.codegen.kernel_builder import KernelBuilder
from workbench.backends.cpu.codegen.targets import get_host_target
from workbench.backends.cpu.kernels.tile import _find_repeated_group
from workbench.backends.cpu.runtime.jit import compile_to_object_code
from workbench.backends.llvm.builder import INDEX, POINTER, VOID


class NestedLoops:
    def build_function(self, name, target):
        code = KernelBuilder(name, VOID, [POINTER])
        for row in code.loop(0, 4):
            start = code.parameters[0] + row * 64
            for column in code.loop(0, 8):
                code.store(column, start + column * 8 + 8)
        code.store(code.to_register(INDEX, 0), start + 16)
        code.write("ret void")
        return code


def test_only_outer_counters_and_invariant_pointers_are_frozen():
    text = NestedLoops().build_function("f", None).to_text()
    assert (text.count("freeze i64"), text.count("freeze ptr")) == (1, 1)
    assert compile_to_object_code(NestedLoops(), "f", get_host_target(None))


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [
        ([((0, 0),), ((0, 8),), ((1, 0),), ((1, 8),)], (1, 2)),
        ([((0, 0), (1, 0)), ((2, 0), (3, 0))], (2, 1)),
        ([((0, 0), (1, 0)), ((2, 0), (3, 0)), ((4, 0),)], None),
        ([((0, 0),), ((0, 8),)], None),
    ],
)
def test_find_repeated_group(offsets, expected):
    assert _find_repeated_group([(pieces, {}) for pieces in offsets]) == expected


@pytest.mark.parametrize(("size", "channels"), [(1, 16), (3, 32), (1, 80), (3, 5), (1, 64)])
def test_epilogue_loop_with_a_lookup_table_is_exact(size, channels):
    rng, b = np.random.default_rng(channels), wb.Builder()
    x = b.input((1, 9, 7, 8), "int8", scale=0.05, zero_point=3)
    weights = b.constant(rng.integers(-127, 128, (channels, size, size, 8), np.int8), scale=0.002)
    x = b.conv_2d(x, weights, np.zeros(channels, np.int32), scale=0.06, zero_point=-2)
    model = b.build(b.logistic(x, scale=1 / 256, zero_point=-128))
    values = rng.integers(-128, 128, (1, 9, 7, 8), np.int8)
    actual, expected = (model.compile(name).run(values).outputs[0] for name in ("cpu", "reference"))
    np.testing.assert_array_equal(actual, expected)
