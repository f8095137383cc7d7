import gc

import numpy as np
import pytest

import workbench as wb
from tests.support.models import HOST_BACKENDS, make_floats, make_model_with_custom_op

X = make_floats(1, 2, 3, 4)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def counter(calls):
    class AddCount(wb.CustomOp):
        """Adds the number of runs so far."""

        def init(self, options):
            calls.append(("init", options))

        def prepare(self, context):
            self.work = context.request_scratch(1000)
            self.count = context.request_persistent(24)

        def invoke(self, inputs, outputs):
            self.work.array[:] = 255
            self.count.array[0] += 1
            outputs[0][...] = inputs[0] + self.count.array[0]

        def free(self):
            calls.append("free")

    return {"Count": AddCount}


@pytest.mark.parametrize("executor", ["graph", "vm"])
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_custom_op_lifecycle_calls_init_and_free_once(backend, executor, counter, calls):
    model = make_model_with_custom_op("Count", options=b"abc")
    with model.compile(backend, executor=executor, custom_ops=counter) as program:
        assert program.run(X).arrays[0].tolist() == [-3, -5, -7, -9]
        program.benchmark(X, 2, 2)
        program.reset()
        assert program.run(X).arrays[0].tolist() == [-4, -6, -8, -10]
        assert program.arena.categories["op data"] == 24
        assert program.arena.categories["scratch"] >= 1000
    assert calls == [("init", b"abc"), "free"]
    with pytest.raises(wb.InputError, match="closed"):
        program.run(X)


def test_buffers_appear_in_the_device_plan(counter, calls):
    model = make_model_with_custom_op("Count")
    plan = model.plan(custom_ops=counter)
    assert plan.size >= model.plan().size + 1000
    assert "scratch" in set(plan.table["kind"])
    assert calls[-1] == "free"


def test_garbage_collection_frees_custom_ops(counter, calls):
    make_model_with_custom_op("Count", "Count").compile(custom_ops=counter)
    gc.collect()
    assert calls.count("free") == 2


def test_registration_is_never_global(counter):
    model = make_model_with_custom_op("Count")
    model.compile(custom_ops=wb.Resolver(counter))
    with pytest.raises(wb.UnsupportedError, match="op 1 Count"):
        model.compile()


@pytest.mark.parametrize("executor", ["graph", "vm"])
def test_all_missing_ops_are_named_at_once_and_the_rest_freed(executor, counter, calls):
    with pytest.raises(wb.UnsupportedError, match="op 1 First; op 3 Last: this custom op"):
        make_model_with_custom_op("First", "Count", "Last").compile(
            custom_ops=counter, executor=executor
        )
    assert calls.count("free") == 1


@pytest.mark.parametrize("stage", ["init", "prepare", "invoke"])
def test_failure_names_op_and_stage_and_still_frees(stage, counter, calls):
    resolver = wb.Resolver(counter)
    resolver.register("Bad")(type("Bad", (counter["Count"],), {stage: lambda *_: 1 / 0}))
    with pytest.raises(wb.WorkbenchError, match=f"op 2 Bad.*{stage} raised ZeroDivisionError"):
        make_model_with_custom_op("Count", "Bad").run(X, custom_ops=resolver)
    assert calls.count("free") == 2


def test_inputs_are_read_only():
    class Scribble(wb.CustomOp):
        def invoke(self, inputs, outputs):
            inputs[0][...] = 0

    with pytest.raises(wb.WorkbenchError, match="read-only"):
        make_model_with_custom_op("Scribble").run(X, custom_ops={"Scribble": Scribble})


def test_prepare_follows_dynamic_shapes():
    class Twice(wb.CustomOp):
        def prepare(self, context):
            self.size = context.inputs[0].shape[0]
            context.resize_output(0, [2 * self.size])

        def invoke(self, inputs, outputs):
            outputs[0][: self.size] = outputs[0][self.size :] = inputs[0]

    b = wb.Builder()
    program = b.build(b.custom("Twice", b.input((None,)))).compile(custom_ops={"Twice": Twice})
    for size in (2, 3, 2):
        assert program.run(X[:size]).arrays[0].tolist() == np.tile(X[:size], 2).tolist()


def test_diff_against_onnxruntime_leaves_custom_op_unchecked(counter):
    diff = make_model_with_custom_op("Count").diff(X, custom_ops=counter)
    assert diff.table["verdict"].tolist() == ["agrees", "unchecked", "agrees"]
