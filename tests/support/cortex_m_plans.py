"""Verifies a Cortex-M plan by tracking what each byte of its arena holds, without running code."""

from typing import NamedTuple

import numpy as np

from workbench.backends.cortex_m.kernel import (
    ALIGNMENT,
    MAX_OVERREAD_BYTES,
    Call,
    Constant,
    Kernel,
    Pointer,
)
from workbench.backends.cortex_m.layers import Stripe
from workbench.backends.cortex_m.scheduling import create_plan
from workbench.core.graph import Value

_UNDEFINED = -1


class _KernelCall(NamedTuple):
    kernel: Kernel
    stripe: Stripe


class _TracingKernel(Kernel):
    """Has the estimates of `kernel`, and one call per stripe that receives every pointer."""

    def __init__(self, kernel):
        super().__init__(kernel.layer)
        self._kernel = kernel

    @property
    def in_place_inputs(self):
        return self._kernel.in_place_inputs

    def get_scratch_bytes(self, row_count):
        return self._kernel.get_scratch_bytes(row_count)

    def estimate_instructions(self, row_count):
        return self._kernel.estimate_instructions(row_count)

    def create_calls(self, stripe):
        bases = ["output", "scratch", *range(len(self.layer.inputs))]
        return [Call(_KernelCall(self, stripe), tuple(map(Pointer, bases)))]


def create_verified_plan(graph, list_kernels, instruction_set, ram):
    """Return a plan of tracing calls, after asserting that each reads the bytes that it should."""
    plan = create_plan(
        graph, lambda layer: list(map(_TracingKernel, list_kernels(layer))), instruction_set, ram
    )
    assert ram == "min" or plan.arena_bytes <= ram
    verify_plan(graph, plan)
    return plan


def verify_plan(graph, plan):
    arena = _TaggedArena(plan.arena_bytes)
    variable_offsets = [offset for offset, _ in plan.variables]
    for value, offset in zip(graph.inputs, plan.input_offsets + variable_offsets, strict=True):
        assert offset % ALIGNMENT == 0
        arena.get_range(offset, value.nbytes)[:] = arena.create_tags(value)
    for step in plan.steps:
        for function, arguments in step.calls:
            if isinstance(function, _KernelCall):
                arena.run_kernel(*function, step.written, *(item.offset for item in arguments))
            else:
                arena.copy(*arguments)
    for value, offset in zip(graph.outputs, plan.output_offsets + variable_offsets, strict=True):
        assert np.array_equal(arena.get_range(offset, value.nbytes), arena.create_tags(value))


class _TaggedArena:
    """Each element identifies a byte of a value, or is the byte of a constant."""

    def __init__(self, size):
        self._tags, self._value_ids = np.full(size, _UNDEFINED), {}

    def get_range(self, offset, byte_count):
        assert not byte_count or 0 <= offset <= self._tags.size - byte_count - MAX_OVERREAD_BYTES
        return self._tags[offset : offset + byte_count]

    def create_tags(self, value, start=0, byte_count=None):
        if not isinstance(value, Value):
            return np.frombuffer(value.tobytes(), np.uint8)
        start += self._value_ids.setdefault(value, len(self._value_ids) + 1) << 32
        return np.arange(start, start + (value.nbytes if byte_count is None else byte_count))

    def copy(self, destination, source, byte_count):
        if isinstance(source.base, Constant):
            data = np.frombuffer(source.base.data, np.uint8, byte_count, source.offset)
        else:
            data = self.get_range(source.offset, byte_count).copy()
        self.get_range(destination.offset, byte_count)[:] = data

    def run_kernel(self, kernel, stripe, written, output, scratch, *inputs):
        layer = kernel.layer
        image, row = divmod(
            written.value_offset // layer.output_row_bytes, layer.output_shape.height
        )
        output_bytes = stripe.row_count * layer.output_row_bytes
        assert (row, written.arena_offset, written.byte_count) == (
            stripe.start,
            output,
            output_bytes,
        )
        assert output % np.gcd(layer.output_row_bytes, ALIGNMENT) == scratch % ALIGNMENT == 0
        # Both are clobbered first, since a kernel may write them before its last read.
        scratch_range = self.get_range(scratch, kernel.get_scratch_bytes(stripe.row_count))
        scratch_range[:] = _UNDEFINED
        in_place = [index for index in kernel.in_place_inputs if inputs[index] == output]
        for index in in_place:
            self._check_input(layer.inputs[index], stripe, image, inputs[index])
        self.get_range(output, output_bytes)[:] = _UNDEFINED
        for index in set(range(len(inputs))).difference(in_place):
            self._check_input(layer.inputs[index], stripe, image, inputs[index])
        tags = self.create_tags(layer.output, written.value_offset, output_bytes)
        self.get_range(output, output_bytes)[:] = tags
        scratch_range[:] = _UNDEFINED

    def _check_input(self, operand, stripe, image, offset):
        start, stop, _, _ = operand.compute_rows(stripe)
        image %= operand.value.size // operand.shape.size
        first_byte = (image * operand.shape.height + start) * operand.row_bytes
        expected = self.create_tags(operand.value, first_byte, (stop - start) * operand.row_bytes)
        assert np.array_equal(self.get_range(offset, expected.size), expected), (operand, stripe)
        assert offset % np.gcd(operand.row_bytes, ALIGNMENT) == 0
