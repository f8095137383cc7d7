"""Cross-layer equalization and bias correction."""

import numpy as np
import pytest

import workbench as wb
from tests.support import external_runtimes
from tests.support.drawn import generate_test_set, generate_training_set
from tests.support.float_models import (
    FLOAT_MODELS,
    compare_snr_db,
    generate_samples,
    load_float_model,
)
from tests.support.random_graphs import make_random_network
from tests.support.shared import select_quick_cases
from tests.support.unbalanced import make_unbalanced_sample
from workbench.runtime.interpreter import Interpreter
from workbench.transforms.quantize.calibration import calibrate
from workbench.transforms.quantize.channel_factors import METADATA_KEY
from workbench.transforms.quantize.channel_links import find_channel_links
from workbench.transforms.quantize.equalization import apply_factors, compute_group_factors

PLAIN = {"equalize": False, "correct_bias": False}
SHAPE = (1, 4, 4, 4)
SAMPLES = np.random.default_rng(0).normal(size=(48, *SHAPE[1:])).astype(np.float32)
IMBALANCE = np.float32([150, 1, 1, 1])


def make_weights(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) / 3).astype(np.float32)


def add_unbalanced_conv(b, x, seed=1, **attributes):
    weights = make_weights(4, 1, 1, 4, seed=seed) * IMBALANCE[:, None, None, None]
    return b.conv_2d(x, weights, make_weights(4, seed=seed) * IMBALANCE, **attributes)


# What lies between an unbalanced convolution `y` of `x` and the op that undoes the imbalance.
COMMUTING_PATHS = {
    "relu": lambda b, x, y: b.relu(y),
    "prelu": lambda b, x, y: b.prelu(y, make_weights(1, 1, 4)),
    "max_pool": lambda b, x, y: b.max_pool_2d(y, filter=2, stride=2),
    "average_pool": lambda b, x, y: b.average_pool_2d(y, filter=2, stride=2),
    "mean": lambda b, x, y: b.mean(y, np.int32([1, 2])),
    "pad": lambda b, x, y: b.pad(y, np.int32([[0, 0], [1, 1], [1, 1], [4, 0]])),
    "resize": lambda b, x, y: b.resize_nearest_neighbor(y, np.int32([8, 8])),
    "transpose": lambda b, x, y: b.transpose(y, np.int32([0, 2, 1, 3])),
    "residual": lambda b, x, y: b.add(y, add_unbalanced_conv(b, x, seed=2)),
    "constant": lambda b, x, y: b.add(y, make_weights(4) * IMBALANCE),
    "concatenation": lambda b, x, y: b.concatenation(y, add_unbalanced_conv(b, x, seed=2), axis=3),
    "gate": lambda b, x, y: b.mul(b.logistic(x), y),
    "depthwise": lambda b, x, y: b.depthwise_conv_2d(y, make_weights(1, 3, 3, 4), padding="same"),
}
OTHER_PATHS = {
    "hard_swish": lambda b, x, y: b.hard_swish(y),
    "swish": lambda b, x, y: b.mul(y, b.logistic(y)),
    "square": lambda b, x, y: b.mul(y, y),
    "scalar_add": lambda b, x, y: b.add(y, 1.0),
    "input_add": lambda b, x, y: b.add(y, x),
    "channel_mean": lambda b, x, y: b.sub(y, b.mean(y, np.int32([3]), keep_dims=True)),
    "channel_transpose": lambda b, x, y: b.transpose(y, np.int32([0, 3, 1, 2])),
    "padv2": lambda b, x, y: b.padv2(y, np.int32([[0, 0], [1, 1], [1, 1], [0, 0]]), 1.0),
    "partial_concatenation": lambda b, x, y: b.concatenation(y, x, axis=3),
    "depth_multiplier": lambda b, x, y: b.depthwise_conv_2d(y, make_weights(1, 3, 3, 8)),
    "groups": lambda b, x, y: b.conv_2d(y, make_weights(8, 3, 3, 2)),
    "transpose_conv": lambda b, x, y: b.transpose_conv(
        np.int32([1, 8, 8, 4]), make_weights(4, 2, 2, 4), y, stride=2
    ),
}


def make_unbalanced_model(path):
    b = wb.Builder()
    x = b.input(SHAPE)
    y = path(b, x, add_unbalanced_conv(b, x))
    size = int(np.prod(y.shape))
    weights = make_weights(16, size, seed=3) / np.resize(IMBALANCE, size)
    return b.build(b.fully_connected(b.reshape(y, [1, size]), weights))


def assert_free_factors_keep_function(network, samples):
    """Give every free channel a random factor. ReLU6 is the solver's concern, so it fixes them."""
    links = find_channel_links(network, calibrate(network, samples).statistics)
    values = np.where(
        links.is_fixed, 1, np.random.default_rng(0).uniform(0.2, 5, links.is_fixed.size)
    )
    for tensor in links.clamped_tensors:
        values[links.variables[tensor]] = 1
    factors = {
        t: values[items] for t, items in links.variables.items() if np.any(values[items] != 1)
    }
    expected, actual = (
        Interpreter(side, "reference").capture(samples[0])
        for side in (network, apply_factors(network, factors))
    )
    assert factors.keys().isdisjoint([*network.main.inputs, *network.main.outputs])
    for tensor, array in expected.items():
        tolerance = 1e-4 * np.abs(array).max()
        np.testing.assert_allclose(actual[tensor] / factors.get(tensor, 1), array, atol=tolerance)


@pytest.mark.parametrize("name", select_quick_cases([*COMMUTING_PATHS, *OTHER_PATHS], 6))
def test_factors_keep_the_float_function(name):
    network = make_unbalanced_model((COMMUTING_PATHS | OTHER_PATHS)[name]).network
    assert_free_factors_keep_function(network, [[SAMPLES[:1]]])


@pytest.mark.whole
@pytest.mark.parametrize("seed", range(6))
def test_factors_keep_the_function_of_a_random_network(seed):
    network, rng = make_random_network(seed, dtype="float32"), np.random.default_rng(seed)
    sample = [rng.normal(size=t.shape).astype(np.float32) for t in network.main.inputs]
    assert_free_factors_keep_function(network, [sample])


def make_random_unbalanced_network(rng):
    """Mix dead channels, shared constants, clipping activations, residuals and a second output."""
    b = wb.Builder()
    tensors = [b.input(SHAPE)]
    shared_weights, shared_bias = b.constant(make_weights(4, 1, 1, 4)), b.constant(make_weights(4))

    def add_conv(x, activation):
        gains = rng.lognormal(0, 1.5, (4, 1, 1, 1)) * (rng.random((4, 1, 1, 1)) > 0.1)
        weights = np.float32(gains * rng.normal(size=(4, 1, 1, 4)) / 2)
        return b.conv_2d(x, weights, *[shared_bias] * rng.integers(2), activation=activation)

    other_ops = [
        lambda x, activation: b.conv_2d(x, shared_weights, activation=activation),
        lambda x, activation: b.add(x, rng.choice(tensors), activation=activation),
        lambda x, activation: b.mul(x, rng.choice(tensors), activation=activation),
        lambda x, activation: b.sub(shared_bias, x, activation=activation),
        lambda x, _: b.relu6(x),
    ]
    for index in range(9):
        add_op = rng.choice(other_ops) if index % 2 else add_conv
        tensors.append(add_op(tensors[-1], str(rng.choice(["none", "relu", "relu6"]))))
    return b.build(tensors[-1], rng.choice(tensors[1:-1])).network


@pytest.mark.whole
def test_solved_factors_keep_the_function_of_unbalanced_networks():
    samples, equalized_count = [[2 * sample] for sample in SAMPLES[:5, None]], 0
    for seed in range(12):
        network = make_random_unbalanced_network(np.random.default_rng(seed))
        groups = compute_group_factors(network, calibrate(network, samples))
        factors = {tensor: values for group in groups for tensor, values in group.factors.items()}
        equalized_count += any((values != 1).any() for values in factors.values())
        sides = [Interpreter(n, "reference") for n in (network, apply_factors(network, factors))]
        for arrays in samples:
            for expected, actual in zip(*(side.run(arrays) for side in sides), strict=True):
                np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())
    assert equalized_count >= 8


@pytest.mark.parametrize("name", select_quick_cases(list(COMMUTING_PATHS), 1))
def test_equalization_restores_an_unbalanced_model(name):
    model = make_unbalanced_model(COMMUTING_PATHS[name])
    int8 = wb.load(model.quantize(SAMPLES[:32], correct_bias=False).to_bytes())
    plain = model.quantize(SAMPLES[:32], **PLAIN)
    before, after, _ = compare_snr_db(model, plain, int8, list(SAMPLES[32:, None]))
    assert after > max(before + 10, 22)
    assert list(int8.ops["type"]) == list(model.ops["type"])
    arrays = int8.prepare(SAMPLES[:1]).arrays
    (expected,) = external_runtimes.make_tflm_runner(int8)(arrays)
    assert np.array_equal(int8.run(arrays, "reference").arrays[0], expected)


@pytest.mark.whole
def test_relu6_channels_are_scaled_only_below_the_limit():
    magnitudes = np.float32([20, 0.02, 0.02, 0.02])
    b = wb.Builder()
    weights = make_weights(4, 1, 1, 4) * magnitudes[:, None, None, None]
    y = b.conv_2d(b.input(SHAPE), weights, activation="relu6")
    model = b.build(b.conv_2d(y, make_weights(8, 1, 1, 4, seed=1) / magnitudes))
    int8, plain = model.quantize(SAMPLES[:32]), model.quantize(SAMPLES[:32], **PLAIN)
    before, after, _ = compare_snr_db(model, plain, int8, list(SAMPLES[32:, None]))
    assert after > max(before + 10, 28)
    scales, plain_scales = (
        m.network.main.ops[0].inputs[1].quantization.scales for m in (int8, plain)
    )
    assert scales[0] == plain_scales[0] and (scales[1:] > 10 * plain_scales[1:]).all()


@pytest.mark.whole
def test_diff_matches_an_equalized_file_op_to_op_in_both_directions():
    model = make_unbalanced_model(COMMUTING_PATHS["residual"])
    int8 = wb.load(model.quantize(SAMPLES).to_bytes())
    for subject, baseline in ((int8, model), (model, int8)):
        diff = subject.diff(SAMPLES[:1], "reference", against=baseline)
        assert set(diff.table["verdict"]) == {"agrees"}
    network = int8.network.copy()
    del network.metadata[METADATA_KEY]
    assert not wb.Model(network).diff(SAMPLES[:1], "reference", against=model).agrees
    network.metadata[METADATA_KEY] = b"damaged"
    with pytest.raises(wb.InvalidModelError, match=METADATA_KEY):
        wb.Model(network).diff(SAMPLES[:1], "reference", against=model)


@pytest.mark.parametrize("op_type", select_quick_cases(["fully_connected", "conv_2d"], 1))
def test_bias_correction_cancels_the_mean_error_of_rounded_weights(op_type):
    b, samples = wb.Builder(), np.float32(1 + SAMPLES / 10)
    weights = make_weights(16, 64) if op_type == "fully_connected" else make_weights(16, 3, 3, 4)
    attributes = {} if op_type == "fully_connected" else {"padding": "valid"}
    model = b.build(getattr(b, op_type)(b.input(SHAPE), weights, **attributes))
    plain, corrected = (
        model.quantize(samples[:32], weights="int4", correct_bias=flag) for flag in (False, True)
    )
    before, after, _ = compare_snr_db(model, plain, corrected, list(samples[32:, None]))
    assert after > before + 10
    assert "Bias correction is applied" in corrected.summary()


def test_corrections_without_a_gain_are_left_out():
    b = wb.Builder()
    model = b.build(b.conv_2d(b.input(SHAPE), make_weights(8, 1, 1, 4)))
    int8 = model.quantize(SAMPLES)
    assert "Bias correction is left out" in int8.summary()
    assert int8.to_bytes() == model.quantize(SAMPLES, **PLAIN).to_bytes()
    assert "No correction was tried" in model.quantize(SAMPLES[:1]).summary()


@pytest.mark.whole
def test_calibration_reads_a_long_stream_once_and_fits_without_the_held_out_samples():
    b, buffer = wb.Builder(), np.zeros((1, 1), np.float32)
    network = b.build(b.abs(b.input((1, 1)))).network

    def generate_inputs():
        for value in range(1000):
            buffer[...] = value
            yield [buffer]

    calibration, tensor = calibrate(network, generate_inputs()), network.main.inputs[0]
    held_out = [arrays[0].item() for arrays in calibration.held_out_samples]
    assert (calibration.sample_count, len(calibration.retained_samples)) == (1000, 256)
    assert len(set(held_out)) == 32 and min(held_out) < 200 and max(held_out) > 800
    assert calibration.statistics[tensor].total == sum(range(1000))
    assert calibration.fitting_statistics[tensor].total == sum(range(1000)) - sum(held_out)


@pytest.mark.whole
def test_unbalanced_sample_loses_at_most_one_point_in_the_same_arena():
    model, samples = make_unbalanced_sample(layer=1, channel=4), generate_training_set(48)
    int8, plain = model.quantize(samples), model.quantize(samples, **PLAIN)
    result = model.evaluate(generate_test_set(300), against=[int8, plain])
    float_accuracy, accuracy, plain_accuracy = result.table["top_1"]
    assert accuracy >= float_accuracy - 0.01 > plain_accuracy
    assert set(int8.ops["dtype"]) == {"int8"}
    assert int8.plan().total == plain.plan().total


@pytest.mark.whole
def test_balanced_model_gets_no_worse_than_without_corrections():
    name = "models/pretrainedResnet"
    model = load_float_model(name)
    samples, held_out = (generate_samples(model, FLOAT_MODELS[name], 48, seed) for seed in (0, 1))
    plain, int8 = model.quantize(samples, **PLAIN), model.quantize(samples)
    before, after, standard_error = compare_snr_db(model, plain, int8, held_out)
    assert after >= before - 2 * standard_error
