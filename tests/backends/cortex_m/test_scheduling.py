"""Plans for layers with synthetic kernels, verified byte by byte."""

import random

import numpy as np
import pytest

from tests.support.cortex_m_plans import create_verified_plan, verify_plan
from tests.support.shared import select_quick_cases
from workbench.backends.cortex_m.kernel import MAX_OVERREAD_BYTES, Kernel
from workbench.backends.cortex_m.layers import ImageShape, Layer, LayerInput, Window
from workbench.backends.cortex_m.plan import LayerGraph
from workbench.core.dtypes import INT8
from workbench.core.graph import State, Value
from workbench.errors import BudgetError

UNLIMITED = 1 << 30


class SyntheticKernel(Kernel):
    def __init__(self, layer, instructions_per_byte, scratch_per_row=0, setup_instructions=100):
        super().__init__(layer)
        self._per_row = instructions_per_byte * layer.output_row_bytes
        self._scratch_per_row, self._setup_instructions = scratch_per_row, setup_instructions

    @property
    def in_place_inputs(self):
        expected = self.layer.output_shape, Window()
        return tuple(i for i, x in enumerate(self.layer.inputs) if (x.shape, x.rows) == expected)

    def get_scratch_bytes(self, row_count):
        return self._scratch_per_row * row_count

    def estimate_instructions(self, row_count):
        return self._setup_instructions + self._per_row * row_count

    def create_calls(self, stripe):
        raise NotImplementedError


def list_one_kernel(layer):
    return [SyntheticKernel(layer, 20)]


def list_two_kernels(layer):
    return [SyntheticKernel(layer, 40), SyntheticKernel(layer, 20, layer.output_row_bytes // 2)]


class LayerGraphBuilder:
    def __init__(self):
        self.inputs, self.variables, self.layers = [], [], []

    def add_input(self, *shape):
        self.inputs.append(Value(shape, INT8, []))
        return self.inputs[-1]

    def add_variable(self, *shape):
        self.variables.append(Value(shape, INT8, []))
        return self.variables[-1]

    def add_layer(self, shape, *operands):
        """Each operand is a value, its window, and optionally the shape that the layer sees."""
        inputs = (
            LayerInput(x, ImageShape(*(view or x.shape[1:])), rows) for x, rows, *view in operands
        )
        output, image = Value(tuple(shape), INT8, []), ImageShape(*shape[1:])
        self.layers.append(Layer(group=None, inputs=(*inputs,), output=output, output_shape=image))
        return output

    def add_window(self, x, channels=None, size=3, stride=1, dilation=1):
        batch, height, width, depth = x.shape
        rows = Window(size, stride, dilation, (size - 1) * dilation // 2)
        shape = batch, -(-height // stride), -(-width // stride), channels or depth
        return self.add_layer(shape, (x, rows))

    def add_elementwise(self, *values):
        return self.add_layer(values[0].shape, *((x, Window()) for x in values))

    def add_row_concat(self, top, bottom):
        batch, height, *row = top.shape
        shape = batch, height + bottom.shape[1], *row
        return self.add_layer(shape, (top, Window()), (bottom, Window(pad_before=height)))

    def add_last_rows(self, x, row_count):
        rows = Window(pad_before=row_count - x.shape[1])
        return self.add_layer((x.shape[0], row_count, *x.shape[2:]), (x, rows))

    def build(self, *outputs, updates=()):
        state = [State(x, np.zeros(x.shape, INT8)) for x in self.variables]
        return LayerGraph(
            self.inputs + self.variables, [*outputs, *updates], self.layers, state, {}
        )


def make_random_graph(seed):
    net, rng = LayerGraphBuilder(), random.Random(seed)
    x = net.add_input(2 if seed % 9 == 8 else 1, rng.randint(6, 30), rng.randint(1, 9), 3)
    outputs, updates = [], []
    for _ in range(rng.randint(2, 9)):
        batch, height, width, depth = x.shape
        size, dilation = rng.choice([1, 2, 3, 3, 5]), rng.choice([1, 1, 2])
        match rng.choice(
            [*["window"] * 4, "residual", "concat", "pad", "reshape", "gate", "state", "output"]
        ):
            case "window":
                x = net.add_window(
                    x, rng.choice([None, 2, 7, 32]), size, rng.choice([1, 1, 2, 3]), dilation
                )
            case "residual":
                branch = net.add_window(net.add_window(x, 24, 1), depth, size, 1, dilation)
                x = net.add_elementwise(*rng.sample([x, branch], 2))
            case "concat":
                x = net.add_row_concat(*rng.choices([x, net.add_window(x, size=size)], k=2))
            case "pad":
                x = net.add_layer((batch, height + 5, width, depth), (x, Window(pad_before=size)))
            case "reshape":
                view = width, height, depth
                x = net.add_layer((batch, *view), (x, Window(size), *view))
            case "gate":
                gate = net.add_layer((1, 1, 1, depth), (x, None, batch * height, width, depth))
                x = net.add_layer(x.shape, (x, Window()), (gate, Window(stride=0)))
            case "state":
                old = net.add_variable(batch, size, width, depth)
                x = net.add_row_concat(old, x)
                updates.append(net.add_last_rows(x, size))
                if rng.random() < 0.5:
                    x = net.add_row_concat(x, old)
            case "output":
                outputs.append(rng.choice([x, net.add_window(x), *net.variables, *updates]))
    return net.build(x, *outputs, updates=updates)


def make_bottleneck():
    net = LayerGraphBuilder()
    x = net.add_input(1, 32, 16, 8)
    return net.build(
        net.add_elementwise(x, net.add_window(net.add_window(net.add_window(x, 48, 1)), 8, 1))
    )


def find_min_ram(graph, list_kernels):
    with pytest.raises(BudgetError) as caught:
        create_verified_plan(graph, list_kernels, "dsp", 0)
    return caught.value.needed


@pytest.mark.parametrize("seed", select_quick_cases(range(60), 8))
def test_random_graph_reads_no_overwritten_byte(seed):
    graph, instruction_set = make_random_graph(seed), ("dsp", "mve")[seed % 2]
    fastest, compact = (
        create_verified_plan(graph, list_two_kernels, instruction_set, ram)
        for ram in (UNLIMITED, "min")
    )
    assert compact.arena_bytes <= fastest.arena_bytes
    assert compact.estimated_instructions <= 1.2 * fastest.estimated_instructions
    min_ram = find_min_ram(graph, list_two_kernels)
    assert create_verified_plan(graph, list_two_kernels, "dsp", min_ram).arena_bytes == min_ram
    create_verified_plan(graph, list_two_kernels, "dsp", (min_ram + fastest.arena_bytes) // 2)


def test_verifier_detects_an_overwritten_input():
    graph = make_bottleneck()
    plan = create_verified_plan(graph, list_one_kernel, "dsp", "min")
    plan.steps = [step for step in plan.steps if step.written]
    with pytest.raises(AssertionError):
        verify_plan(graph, plan)


def test_budget_error_names_the_minimum():
    graph = make_bottleneck()
    min_ram = find_min_ram(graph, list_one_kernel)
    assert min_ram < 2 * graph.inputs[0].nbytes
    with pytest.raises(BudgetError, match=f"at least {min_ram:,} bytes of RAM.*ram={min_ram} or"):
        create_verified_plan(graph, list_one_kernel, "dsp", min_ram - 1)


def test_instructions_fall_as_the_budget_rises():
    graph = make_bottleneck()
    budgets = find_min_ram(graph, list_two_kernels), 12_000, 24_000, UNLIMITED
    plans = [create_verified_plan(graph, list_two_kernels, "dsp", ram) for ram in budgets]
    assert (np.diff([plan.estimated_instructions for plan in plans]) < 0).all()
    assert len(plans[-1].steps) == len(graph.layers)


@pytest.mark.parametrize("layer_count", [1, 2, 9])
def test_in_place_chain_does_not_drift(layer_count):
    net = LayerGraphBuilder()
    x = net.add_input(1, 20, 8, 16)
    for _ in range(layer_count):
        x = net.add_window(x)
    plan = create_verified_plan(net.build(x), list_one_kernel, "dsp", "min")
    assert plan.arena_bytes == (20 + 2) * 8 * 16 + MAX_OVERREAD_BYTES


def test_elementwise_layers_run_whole_and_in_place():
    net = LayerGraphBuilder()
    x = net.add_input(2, 4, 4, 16)
    graph = net.build(net.add_elementwise(net.add_elementwise(x, x)))
    plan = create_verified_plan(graph, list_one_kernel, "dsp", UNLIMITED)
    assert (plan.arena_bytes, len(plan.steps)) == (x.nbytes + MAX_OVERREAD_BYTES, 4)


def test_striping_shrinks_scratch_memory():
    net = LayerGraphBuilder()
    x = net.add_input(1, 64, 4, 4)
    graph = net.build(x, net.add_window(x))
    plan = create_verified_plan(graph, lambda layer: [SyntheticKernel(layer, 1, 100)], "dsp", 4000)
    assert [step.written.byte_count for step in plan.steps] == [16 * 16] * 4


def test_min_does_not_trade_many_instructions_for_memory():
    def list_kernels(layer):
        return [SyntheticKernel(layer, 20, setup_instructions=10_000)]

    graph = make_bottleneck()
    fastest, compact = (
        create_verified_plan(graph, list_kernels, "dsp", x) for x in (UNLIMITED, "min")
    )
    assert find_min_ram(graph, list_kernels) < compact.arena_bytes < fastest.arena_bytes
    assert compact.estimated_instructions <= 1.18 * fastest.estimated_instructions


def test_tall_image_takes_a_bounded_number_of_calls():
    net = LayerGraphBuilder()
    graph = net.build(net.add_window(net.add_window(net.add_input(1, 16_000, 1, 1), 16), 1))
    plan = create_verified_plan(graph, list_one_kernel, "dsp", find_min_ram(graph, list_one_kernel))
    assert plan.arena_bytes < 18_000
    assert sum(len(step.calls) for step in plan.steps) <= 3 * 256


def test_variable_is_written_without_a_copy_after_its_last_read():
    net = LayerGraphBuilder()
    joined = net.add_row_concat(net.add_variable(1, 4, 1, 8), net.add_input(1, 1, 1, 8))
    graph = net.build(net.add_window(joined), updates=[net.add_last_rows(joined, 4)])
    assert len(create_verified_plan(graph, list_one_kernel, "dsp", "min").steps) == 3


@pytest.mark.parametrize("seed", range(60))
def test_outputs_and_updates_may_be_any_operand(seed):
    net, rng = LayerGraphBuilder(), random.Random(seed)
    shape = 1, 2, 1, 5
    values = [net.add_input(*shape), *(net.add_variable(*shape) for _ in range(3))]
    for _ in range(seed % 4):
        values.append(net.add_elementwise(*rng.choices(values, k=2)))
    values.append(np.arange(10, dtype=INT8).reshape(shape))
    graph = net.build(*rng.choices(values, k=3), updates=rng.choices(values, k=3))
    create_verified_plan(graph, list_one_kernel, "dsp", rng.choice(["min", UNLIMITED]))


def test_graph_without_layers_needs_only_its_input():
    net = LayerGraphBuilder()
    graph = net.build(net.add_input(1, 2, 4, 4))
    assert find_min_ram(graph, list_one_kernel) == 32 + MAX_OVERREAD_BYTES
    assert not create_verified_plan(graph, list_one_kernel, "dsp", "min").steps


def test_segments_that_fragment_the_arena_are_replaced():
    def list_kernels(layer):
        return [SyntheticKernel(layer, 20), SyntheticKernel(layer, 16, layer.inputs[0].row_bytes)]

    net = LayerGraphBuilder()
    x = net.add_window(net.add_window(net.add_input(1, 96, 96, 3), 8, stride=2))
    x = net.add_window(net.add_window(net.add_window(x, 16, 1), stride=2), 32, 1)
    graph = net.build(net.add_window(net.add_window(x), 32, 1))
    plan = create_verified_plan(graph, list_kernels, "dsp", "min")
    assert plan.arena_bytes <= 1.04 * find_min_ram(graph, list_kernels)
