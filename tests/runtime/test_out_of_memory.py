"""A failed allocation is a LimitError, and temporaries stay proportional to an op's tensors."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import workbench as wb
from tests.support.models import (
    HOST_BACKENDS,
    make_accumulator_model,
    make_chain_model,
    make_floats,
)
from workbench.backends.chunking import compute_in_chunks
from workbench.backends.npu.stream.simulator import Simulator
from workbench.core import ops
from workbench.core.graph import Node, Value

QPARAMS = {"scale": 0.1, "zero_point": 3}


@contextmanager
def fail_allocation(owner, method_name, shape=(1 << 60,)):
    """Make a method request an array that no machine can allocate."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method_name, lambda *_: np.empty(shape, np.uint8))
        yield


@pytest.mark.parametrize("executor", ["graph", "vm"])
@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize(
    ("shape", "size_text"), [((1 << 60,), "1.00 EiB"), ((1 << 60, 16), "address space")]
)
def test_kernel_failure_names_op_and_preserves_state(executor, capture, shape, size_text):
    program = make_accumulator_model().compile("reference", executor=executor)
    program.run(make_floats(1, 2))
    raises = pytest.raises(wb.LimitError, match=rf"op \d ADD.*out of memory.*{size_text}")
    with fail_allocation(Node, "compute", shape), raises:
        program.run(make_floats(10, 10), capture=capture)
    assert program.run(make_floats(1, 2)).arrays[0].tolist() == [2, 4]


def test_npu_kernel_failure_names_op():
    builder = wb.Builder()
    x = builder.input((4,), "int8", **QPARAMS)
    program = builder.build(builder.add(x, x, **QPARAMS)).compile("npu")
    raises = pytest.raises(wb.LimitError, match=r"op 0 ADD.*EiB")
    with fail_allocation(Simulator, "read_feature_map"), raises:
        program.run()


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_runner_failure_leaves_program_usable(backend):
    program = make_chain_model().compile(backend)
    program.allocate()
    idle_runners = program.interpreter.executor._idle_runners
    ((runner, _),) = idle_runners
    idle_runners[0] = runner, None
    with fail_allocation(runner, "run"), pytest.raises(wb.LimitError, match="out of memory"):
        program.run(make_floats(1, 2, 3, -4))
    assert program.run(make_floats(1, 2, 3, -4)).arrays[0].tolist() == [3, 5, 7, 0]


@pytest.mark.parametrize("arena_size", [1 << 60, 1 << 70])
def test_arena_failure_names_size(arena_size):
    with pytest.raises(wb.LimitError, match=f"arena of {arena_size:,} bytes"):
        make_chain_model().compile("reference", arena_size=arena_size).allocate()


@pytest.mark.parametrize("capture", [False, True])
def test_failed_run_restores_custom_op_data(capture):
    class Counter(wb.CustomOp):
        def prepare(self, context):
            self.count = context.request_persistent(1)

        def invoke(self, inputs, outputs):
            self.count.array[0] += 1
            outputs[0][...] = self.count.array[0]

    builder = wb.Builder()
    model = builder.build(builder.neg(builder.custom("Counter", builder.input((1,)))))
    program = model.compile("reference", custom_ops={"Counter": Counter})
    assert program.run(make_floats(0)).arrays[0] == -1
    with fail_allocation(ops.negate, "kernel"), pytest.raises(wb.LimitError, match="NEG"):
        program.run(make_floats(0), capture=capture)
    assert program.run(make_floats(0)).arrays[0] == -2


@pytest.mark.parametrize(
    ("dtype", "add_op"),
    [
        ("float32", lambda builder, x: builder.gelu(x)),
        ("float32", lambda builder, x: builder.quantize(x, dtype="int8", **QPARAMS)),
        ("int8", lambda builder, x: builder.add(x, x, **QPARAMS)),
        ("int8", lambda builder, x: builder.softmax(x, scale=1 / 256, zero_point=-128)),
    ],
)
@pytest.mark.whole
def test_temporaries_are_a_few_32_bit_tensors(dtype, add_op):
    shape, builder = (2048, 1024), wb.Builder()
    x = builder.input(shape, dtype, **(QPARAMS if dtype == "int8" else {}))
    interpreter = builder.build(add_op(builder, x)).compile("reference").interpreter
    interpreter.allocate()
    array = np.ones(shape, dtype)
    tracemalloc.start()
    try:
        interpreter.run([array])
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * array.size * 4


@pytest.mark.parametrize(
    "trace_op",
    [
        lambda x: ops.mul(x, np.arange(601, dtype=np.int8).reshape(1, 601)),
        lambda x: ops.table(x, np.arange(256, dtype=np.int16)[::-1].astype(np.int8)),
        lambda x: ops.dequantize(x, scale=0.5, zero_point=3, axis=1),
        lambda x: ops.dequantize(x, scale=np.linspace(1, 2, 601), axis=1),
    ],
)
def test_chunks_equal_whole_computation(trace_op):
    array = np.random.default_rng(0).integers(-128, 128, (601, 503), np.int8).T
    (node,) = trace_op(Value(array.shape, array.dtype, [])).trace
    operands = [array, *node.inputs[1:]]
    (result,) = compute_in_chunks(node, operands, node.attributes)
    np.testing.assert_array_equal(result, node.compute(operands)[0], strict=True)
