"""The signal ops against tflite-micro: values of every magnitude, state, and arena sizes."""

import numpy as np
import pytest

import workbench as wb
from tests.support import signal_makers
from tests.support.external_runtimes import make_tflm_runner
from tests.support.random_graphs import RandomGraphBuilder
from tests.support.tflm_arena import find_min_arena_size, is_bit_identical
from workbench.targets.support.custom_ops import CUSTOM_KERNELS

CASES = [(op_type, dtype) for op_type, dtypes in signal_makers.DTYPES.items() for dtype in dtypes]


def make_model(op_type, dtype, seed=0, **overrides):
    gen = RandomGraphBuilder(seed, dtype)
    results = signal_makers.add_signal_op(gen, op_type, **overrides)
    return wb.Model(gen.b.network(*(results if isinstance(results, list) else [results])))


def sample_inputs(model, rng):
    """Return inputs whose magnitudes span the dtype, with its extremes among them."""

    def sample_values(tensor):
        if tensor.dtype.kind == "f":
            return rng.normal(0, 10.0 ** rng.integers(-3, 4), tensor.shape).astype(tensor.dtype)
        info = np.iinfo(tensor.dtype)
        values = rng.integers(info.min, info.max, tensor.shape, tensor.dtype, endpoint=True)
        values >>= rng.integers(0, rng.choice([1, info.bits]), tensor.shape, tensor.dtype)
        for extreme in (info.min, info.max):
            values[rng.random(tensor.shape) < rng.choice([0, 0.2])] = extreme
        return values

    return [sample_values(tensor) for tensor in model.inputs]


def test_every_signal_kernel_of_tflite_micro_has_a_case():
    assert {name for name in CUSTOM_KERNELS if name.startswith("Signal")} == {*signal_makers.MAKERS}


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.whole)], ids=["few", "many"]
)
@pytest.mark.parametrize(("op_type", "dtype"), CASES)
def test_outputs_are_bit_identical_to_tflite_micro(op_type, dtype, seeds):
    for seed in seeds:
        model, rng = make_model(op_type, dtype, seed), np.random.default_rng(seed)
        program, run_expected = model.compile("reference"), make_tflm_runner(model, 1 << 17)
        for _ in range(5):
            inputs = sample_inputs(model, rng)
            assert is_bit_identical(program.run(inputs).arrays, run_expected(inputs)), seed


@pytest.mark.parametrize(
    ("op_type", "overrides"),
    [
        ("SignalFramer", {"prefill": False}),
        ("SignalStacker", {"right": 2, "step": 1}),
        ("SignalStacker", {"right": 0, "step": 2}),
        ("SignalStacker", {"right": 1, "step": 9}),
    ],
)
def test_valid_flag_and_valid_frames_equal_tflite_micro(op_type, overrides):
    flags = set()
    for seed in range(6):
        model, rng = make_model(op_type, "int16", seed, **overrides), np.random.default_rng(seed)
        program, run_expected = model.compile("reference"), make_tflm_runner(model, 1 << 16)
        for _ in range(16):
            inputs = sample_inputs(model, rng)
            (frames, is_valid), expected = program.run(inputs).arrays, run_expected(inputs)
            assert is_valid == expected[1]
            assert not is_valid or np.array_equal(frames, expected[0])
            flags.add(bool(is_valid))
    assert flags == {False, True}


def test_square_root_rounds_at_every_boundary():
    model = make_model("SignalFilterBankSquareRoot", "uint64", seed=1)
    roots = [*(2**bits - 1 for bits in range(1, 33)), *range(2**32 - 9, 2**32 - 1)]
    sums = np.uint64(
        [root * root + offset for root in roots for offset in (-1, 0, root, root + 1, 2 * root)]
    )
    assert is_bit_identical(model.run(sums, "reference").arrays, make_tflm_runner(model)([sums]))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_state_persists_until_reset(backend):
    b = wb.Builder()
    model = b.build(b.custom("SignalDelay", b.input((2,), "int16"), options={"delay_length": 3}))
    program = model.compile(backend)
    outputs = [program.run(np.int16([1, 2]) + 2 * step).arrays[0].tolist() for step in range(3)]
    assert outputs == [[0, 0], [0, 1], [2, 3]]
    assert program.state["SignalDelay_0/history"].tolist() == [4, 5, 6]
    program.reset()
    assert program.run(np.int16([1, 2])).arrays[0].tolist() == [0, 0]


def test_default_diff_names_the_runtime_that_checks_signal_ops():
    diff = make_model("SignalWindow", "int16").diff(backend="reference")
    assert diff.count("unchecked") == 1 and 'against="tflite-micro"' in diff.summary()


@pytest.mark.whole
@pytest.mark.parametrize(("op_type", "dtype"), CASES)
def test_arena_total_is_the_smallest_that_tflite_micro_accepts(op_type, dtype):
    for seed in range(3):
        model = make_model(op_type, dtype, seed)
        plan, inputs = model.plan(target="host"), sample_inputs(model, np.random.default_rng(seed))
        assert plan.is_exact
        assert plan.total == find_min_arena_size(model.to_bytes(), inputs, 1 << 16)


@pytest.mark.parametrize(
    ("op_type", "shape", "options", "message"),
    [
        ("SignalRfft", (8,), {"T": 7, "fft_length": 14}, "no prime factor above 5, got 14"),
        ("SignalRfft", (9,), {"T": 7, "fft_length": 8}, "at most fft_length=8, got 9"),
        ("SignalRfft", (8,), {"T": 0, "fft_length": 8}, "T must be 7"),
        ("SignalDelay", (8,), b"abc", "has no integer delay_length"),
        ("SignalDelay", (8,), {"delay_length": -1}, "delay_length must be in"),
        ("SignalDelay", (8,), {"delay_length": 2**31 - 1}, "past the limit"),
        ("SignalOverlapAdd", (1, 8), {"T": 7, "frame_step": 9}, r"in \[1, 8\], got 9"),
        ("SignalFilterBankLog", (8,), {}, "must be non-empty uint32 of rank 1"),
    ],
)
def test_invalid_op_is_rejected_by_name(op_type, shape, options, message):
    b = wb.Builder()
    with pytest.raises(wb.WorkbenchError, match=message):
        b.build(b.custom(op_type, b.input(shape, "int16"), options=options)).compile("reference")
