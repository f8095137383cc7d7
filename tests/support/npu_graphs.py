"""Core graphs for the NPU's tests, built without any file format."""

import numpy as np

import workbench as wb
from workbench.backends import BACKENDS
from workbench.backends.npu.codegen import DeviceCode
from workbench.backends.npu.hardware import ACCELERATORS
from workbench.core import ops, window
from workbench.core.fixed_point import quantize_multiplier
from workbench.core.graph import CoreGraph, Group, Value
from workbench.graph import Op, Tensor
from workbench.runtime.arena import allocate_aligned


class CoreGraphBuilder:
    """Builds a core graph. Each op is scaled so that its values span the range of their dtype."""

    def __init__(self, seed=0, dtype=np.int8):
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(dtype)
        self.inputs, self.groups, self._trace, self._tensors = [], [], [], {}

    def add_input(self, *shape, dtype=None):
        self.inputs.append(Value(shape, np.dtype(dtype or self.dtype), self._trace))
        return self.inputs[-1]

    def add_op(self, op_type, result):
        """Wrap the nodes traced since the previous op in a group of type `op_type`."""
        index = len(self.groups)
        group = Group(Op(index, op_type, [], []), (), self._trace[:], {}, [result])
        self._trace.clear()
        group.op.inputs = [self._get_tensor(value) for value in group.inputs]
        group.members, group.results = (group.op,), {self._get_tensor(result): result}
        self.groups.append(group)
        return result

    def _get_tensor(self, value):
        index = len(self._tensors)
        return self._tensors.setdefault(value, Tensor(index, f"x{index}", value.shape, value.dtype))

    def build(self, *outputs):
        return CoreGraph(self.inputs, list(outputs), self.groups)

    def make_random(self, shape, dtype=None):
        bounds = np.iinfo(dtype or self.dtype)
        return self.rng.integers(bounds.min, bounds.max, shape, dtype or self.dtype, endpoint=True)

    def _requantize(self, x, scale):
        multiplier, shift = quantize_multiplier(scale)
        return ops.rescale(x, multiplier=multiplier, shift=shift, dtype=self.dtype)

    def _compute_padding(self, x, padding, kernel, stride, dilation=(1, 1)):
        return window.compute_padding(padding, x.shape[1:3], kernel, stride, dilation)

    def add_conv(self, x, channels, kernel=(3, 3), stride=(1, 1), dilation=(1, 1), padding="SAME"):
        """Add a convolution, which is depthwise if `channels` is None."""
        shape = (channels, *kernel, x.shape[3]) if channels else (*kernel, x.shape[3], 1)
        convolve = ops.conv2d if channels else ops.depthwise_conv2d
        pad = self._compute_padding(x, padding, kernel, stride, dilation)
        weights = self.make_random(shape, np.int8)
        zero_point = 3 if self.dtype == np.int8 else 0
        sums = convolve(x, weights, pad=pad, stride=stride, dilation=dilation, input_zp=zero_point)
        terms = weights.size / sums.shape[3]
        return self.add_op("CONV", self._requantize(sums, 1 / (74 * terms**0.5)))

    def add_pool(self, x, kernel=(3, 3), stride=(1, 1), padding="VALID", pool=ops.max_pool2d):
        pad = self._compute_padding(x, padding, kernel, stride)
        return self.add_op("POOL", pool(x, kernel=kernel, stride=stride, pad=pad))

    def add_sum(self, a, b):
        total = ops.add(*(ops.cast(x, dtype=np.int32) for x in (a, b)))
        return self.add_op("ADD", self._requantize(total, 0.7))

    def add_cpu_op(self, x):
        return self.add_op("SORT", ops.cast(ops.argsort(x, axis=3), dtype=self.dtype))


def make_random_graph(seed):
    """Return a chain, or a graph with residuals, branches, several outputs and CPU fallbacks."""
    net = CoreGraphBuilder(seed, np.int16 if seed % 7 == 6 else np.int8)
    rng = net.rng

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def pick_pair(*choices):
        return pick(*choices), pick(*choices)

    def add_window_op(x, same_shape=False):
        kernel, stride = (
            pick_pair(1, 2, 3, 3, 5),
            (1, 1) if same_shape else pick_pair(1, 1, 1, 2, 3),
        )
        dilation = pick_pair(1, 1, 2)
        is_large = min(x.shape[1:3]) > 9 and not same_shape
        padding = pick("SAME", "VALID") if is_large else "SAME"
        if rng.random() < 0.25:
            return net.add_pool(x, kernel, stride, padding, pick(ops.max_pool2d, ops.avg_pool2d))
        channels = pick(None, x.shape[3] if same_shape else pick(1, 5, 16, 17, 33))
        return net.add_conv(x, channels, kernel, stride, dilation, padding)

    def add_residual(x):
        branch = x
        for _ in range(pick(1, 2, 3)):
            branch = add_window_op(branch, same_shape=True)
        return net.add_sum(*pick((x, branch), (branch, x)))

    def add_shortcut(x):
        main = net.add_conv(net.add_conv(x, 12, stride=(2, 2)), 20)
        return net.add_sum(net.add_conv(x, 20, (1, 1), (2, 2)), main)

    def add_concat(x):
        return net.add_op(
            "CONCAT", ops.concat(x, add_window_op(x, same_shape=True), axis=pick(1, 3, 3))
        )

    def add_pad(x):
        sides = ((0, 0), pick_pair(0, 1, 3), pick_pair(0, 2), (0, pick(0, 2)))
        return net.add_op("PAD", ops.pad(x, padding=sides, value=5))

    def add_slice(x):
        start, step = (0, *(pick(0, size // 3) for size in x.shape[1:])), (1, *pick_pair(1, 2), 1)
        size = [
            max((n - offset) // stride, 1)
            for n, offset, stride in zip(x.shape, start, step, strict=True)
        ]
        return net.add_op("SLICE", ops.slice(x, start=start, size=size, step=step))

    def add_broadcast(x):
        shape = [pick(1, size) for size in x.shape]
        return net.add_sum(
            x, net.make_random(shape) if rng.random() < 0.6 else net.add_input(*shape)
        )

    def add_layout_change(x):
        if rng.random() < 0.5:
            batch, height, width, depth = x.shape
            return net.add_op("RESHAPE", ops.reshape(x, shape=(batch, width, height, depth)))
        perms = pick((0, 2, 3, 1), (0, 2, 1, 3), (2, 1, 0, 3))
        return net.add_op("TRANSPOSE", ops.transpose(x, perms=perms))

    def add_clamp(x):
        return net.add_op("RELU", ops.clamp(x, min_val=-100, max_val=120))

    op_makers = [add_window_op] * 5
    if seed % 3:
        op_makers += [
            add_residual,
            add_residual,
            add_shortcut,
            add_concat,
            add_pad,
            add_broadcast,
            add_layout_change,
            add_clamp,
        ]
        op_makers += [add_slice, *[net.add_cpu_op] * (seed % 3 - 1)]
    x = net.add_input(3 if seed % 5 == 4 else 1, *pick_pair(7, 12, 19, 26, 33), pick(1, 3, 8, 17))
    outputs = []
    for _ in range(pick(3, 5, 7)):
        x = pick(*op_makers)(x)
        outputs += [x] * (seed % 3 == 2 and rng.random() < 0.15)
    return net.build(*outputs, x)


def make_inputs(graph, seed=0):
    net = CoreGraphBuilder(seed)
    return [
        net.rng.normal(size=value.shape).astype(value.dtype)
        if value.dtype.kind == "f"
        else net.make_random(value.shape, value.dtype)
        for value in graph.inputs
    ]


def bind_runner(executable):
    """Bind `executable` to randomly initialized memory, as on a device."""
    size = executable.activation_bytes + executable.scratch_bytes
    memory = allocate_aligned(size)
    memory[...] = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    return executable.bind(memory)


def compile_for_npu(graph, **options):
    return BACKENDS["npu"].compile(graph, **options)


def get_machine_options(seed):
    """Return each accelerator with each of its memory modes in turn."""
    name = list(ACCELERATORS)[seed % 6]
    modes = ("shared-sram", "sram-only", "dedicated-sram" if "u65" in name else "shared-sram")
    return {"accelerator": name, "memory_mode": modes[(seed + seed // 6) % 3]}


def corrupt_buffers(monkeypatch, change):
    """Make the compiler address `change(buffers)`, a list, in place of the buffers it allocated."""
    create_buffers = DeviceCode._create_buffers

    def create_corrupt_buffers(code):
        buffers = create_buffers(code)
        return dict(zip(buffers, change(list(buffers.values())), strict=True))

    monkeypatch.setattr(DeviceCode, "_create_buffers", create_corrupt_buffers)


def shrink_rolling_buffer(monkeypatch, index):
    def shrink(buffers):
        target = [buffer for buffer in buffers if buffer.axis][index]
        return [item._replace(rows=item.rows - (item is target)) for item in buffers]

    corrupt_buffers(monkeypatch, shrink)


def assert_export_equals_reference(model, runs, **options):
    """Load the exported bytes as any other file, and compare its outputs on each of `runs`."""
    program = model.compile("npu", check=True, **options)
    exported = wb.load(wb.Model(program.to_ethos_u_network()).to_bytes())
    device, reference = exported.compile("npu", check=True), model.compile("reference")
    for inputs in runs:
        expected = reference.run(inputs).arrays
        for runner in (device, program):
            for actual, array in zip(runner.run(inputs).arrays, expected, strict=True):
                np.testing.assert_array_equal(actual, array, strict=True)
    return program, exported


def assert_equals_reference(graph, executable, inputs=None):
    """Compare the outputs of a run, and every op's captured result, with the reference backend."""
    inputs = make_inputs(graph) if inputs is None else inputs
    reference, npu = bind_runner(BACKENDS["reference"].compile(graph)), bind_runner(executable)
    values = dict(zip(graph.inputs, inputs, strict=True))
    steps = zip(graph.groups, reference.steps(inputs), npu.steps(inputs), strict=True)
    for group, expected, actual in steps:
        values.update(expected)
        assert actual.keys() == expected.keys()
        for value, array in expected.items():
            np.testing.assert_array_equal(actual[value], array, strict=True, err_msg=repr(group))
    for output, actual in zip(graph.outputs, npu.run(inputs), strict=True):
        expected = values[output] if isinstance(output, Value) else output
        np.testing.assert_array_equal(actual, expected, strict=True)
