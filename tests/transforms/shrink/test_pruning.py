import numpy as np
import pytest

import workbench as wb
from tests.support.external_runtimes import make_litert_runner
from tests.support.random_graphs import RandomGraphBuilder, make_random_inputs, make_random_network
from tests.support.shared import select_quick_cases
from tests.support.tflm_arena import matches_original_on_tflm, serialize_network
from workbench.errors import WorkbenchError
from workbench.graph import Quantization
from workbench.runtime.interpreter import Interpreter
from workbench.transforms.shrink import shrink
from workbench.transforms.shrink.pruning import prune_channels
from workbench.transforms.shrink.ranges import ChannelRangeAnalysis, match_int8_convolution
from workbench.transforms.shrink.verify import verify_equivalence

QPARAMS = {"scale": 0.05, "zero_point": -20}


def add_conv(generator, x, channels, kernel=1, constant=(), unused=(), level=1.0, **options):
    """Filters in `constant` always output `level`. Input channels in `unused` have zero weights."""
    weights = generator.add_weights((channels, kernel, kernel, x.shape[3]))
    bias = generator.add_bias(x, weights, channels)
    weights.data, bias.data = weights.data.copy(), bias.data.copy()
    weights.data[list(constant)] = weights.data[..., list(unused)] = 0
    quantized = level / x.quantization.scale / weights.quantization.scales
    bias.data[list(constant)] = np.rint(quantized[list(constant)])
    return generator.b.conv_2d(x, weights, bias, **QPARAMS, **options)


def prune_and_verify(network):
    """Check the outputs on LiteRT and with single rounding, and return the remaining channels."""
    result, channels = prune_channels(network)
    inputs = make_random_inputs(network)
    np.testing.assert_array_equal(
        make_litert_runner(result)(inputs), make_litert_runner(network)(inputs)
    )
    actual, expected = (Interpreter(n, "reference", rounding="single") for n in (result, network))
    np.testing.assert_array_equal(actual.run(inputs), expected.run(inputs))
    return [indices.tolist() for indices in channels.values()]


@pytest.fixture
def generator():
    return RandomGraphBuilder(0)


@pytest.fixture
def half_dead(generator):
    """A tensor whose first four channels are a nonzero constant."""
    return add_conv(generator, generator.input(1, 6, 6, 3), 8, constant=range(4))


def test_pruning_folds_constant_channels_into_next_bias(generator, half_dead):
    network = generator.b.network(add_conv(generator, half_dead, 5, 3, padding="VALID"))
    assert prune_and_verify(network) == [[4, 5, 6, 7]]
    assert half_dead.shape[3] == network.main.ops[0].inputs[1].shape[0] == 8


@pytest.mark.parametrize("padding_op", ["convolution", "depthwise", "PAD"])
@pytest.mark.parametrize("level", [1.0, -1.0])
def test_pruning_keeps_padded_constant_unless_zero(generator, padding_op, level):
    x = add_conv(
        generator, generator.input(1, 6, 6, 3), 8, constant=range(4), level=level, activation="RELU"
    )
    if padding_op == "depthwise":
        weights = generator.add_weights((1, 3, 3, 8), axis=3)
        x = generator.b.depthwise_conv_2d(
            x, weights, np.zeros(8, np.int32), padding="SAME", **QPARAMS
        )
    elif padding_op == "PAD":
        x = generator.b.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])
    last = add_conv(generator, x, 5, 3, padding="SAME" if padding_op == "convolution" else "VALID")
    pruned_count = 0 if level > 0 else 1 + (padding_op != "convolution")
    assert prune_and_verify(generator.b.network(last)) == [[4, 5, 6, 7]] * pruned_count


def test_pruning_requires_zero_weights_in_every_consumer(generator):
    x = add_conv(generator, generator.input(1, 6, 6, 3), 12)
    outputs = (
        add_conv(generator, x, 4, unused=range(8)),
        add_conv(generator, x, 4, unused=range(4, 12)),
    )
    assert prune_and_verify(generator.b.network(*outputs)) == [[0, 1, 2, 3, 8, 9, 10, 11]]


def test_pruning_leaves_positive_multiple_of_four_channels(generator):
    x = add_conv(generator, generator.input(1, 6, 6, 3), 12, constant=range(7))
    x = add_conv(generator, x, 12, constant=range(12))
    assert list(map(len, prune_and_verify(generator.b.network(add_conv(generator, x, 3))))) == [
        4,
        4,
    ]


@pytest.mark.parametrize("consumer", ["user", "pool"])
def test_pruning_skips_tensor_with_other_use(generator, half_dead, consumer):
    other = half_dead if consumer == "user" else generator.b.max_pool_2d(half_dead, filter=1)
    network = generator.b.network(add_conv(generator, half_dead, 8), other)
    assert prune_channels(network).network is network


def test_pruning_keeps_channel_at_rounding_tie(generator):
    x = add_conv(
        generator, generator.input(1, 6, 6, 3), 8, constant=range(4), level=10.5 * QPARAMS["scale"]
    )
    assert prune_and_verify(generator.b.network(add_conv(generator, x, 4))) == []


def test_shrink_reports_pruning_and_honours_prune_false(generator, half_dead):
    model = wb.load(serialize_network(generator.b.network(add_conv(generator, half_dead, 2))))
    result, unpruned = model.shrink().shrinking, model.shrink(prune=False).shrinking
    assert result.after.total < unpruned.after.total and result.extra_macs == -4 * 36 * (3 + 2)
    assert "4 dead channels dropped from 1 tensor" in result.summary() and not unpruned.channels
    assert matches_original_on_tflm(result, deep=1)


def test_pruning_renames_every_changed_tensor(generator, half_dead):
    model = wb.load(
        serialize_network(
            generator.b.network(add_conv(generator, add_conv(generator, half_dead, 8), 2))
        )
    )
    small = model.shrink()
    before = {tensor.name: tensor for tensor in model.network.main.tensors}
    unchanged = [tensor for tensor in small.network.main.tensors if tensor.name in before]
    assert len(before) - len(unchanged) == 5  # the pruned tensor, and the constants on either side
    for tensor in unchanged:
        assert tensor.shape == before[tensor.name].shape
        np.testing.assert_array_equal(tensor.data, before[tensor.name].data)
    assert small.diff(backends=["reference"], against=model).agrees


def test_verify_equivalence_detects_wrong_channels(generator, half_dead):
    before = generator.b.network(add_conv(generator, half_dead, 2))
    after, channels = prune_channels(before)
    tensor_map = dict(zip(before.main.tensors, after.main.tensors, strict=False))
    assert verify_equivalence(before, after, tensor_map, channels).endswith(
        "no change in 2 tensors, the outputs among them, 1 in the channels that remain."
    )
    with pytest.raises(WorkbenchError, match="changed tensor"):
        verify_equivalence(
            before, after, tensor_map, {tensor: indices - 1 for tensor, indices in channels.items()}
        )


def make_decayed_network(seed):
    """Return a random network in which half of the filters are near zero, as after weight decay."""
    network, rng = make_random_network(seed, 7), np.random.default_rng(seed)
    for op in (op for op in network.main.ops if op.type == "CONV_2D"):
        _, weights, bias = op.inputs
        decay = np.where(rng.random(bias.shape) < 0.5, 10 ** rng.uniform(-5, -2, bias.shape), 1)
        scales = weights.quantization.scales * decay
        weights.quantization = Quantization.create(scales)
        bias.data = np.clip(bias.data / decay, -(2**30), 2**30).astype(np.int32)
        bias.quantization = Quantization.create(scales * op.inputs[0].quantization.scale)
    return network


@pytest.mark.parametrize("seed", select_quick_cases(range(36), 3))
def test_channel_bounds_hold_and_pruned_network_matches_original(seed):
    network, rounding = make_decayed_network(seed), ("double", "single")[seed % 2]
    graph, ranges = network.main, ChannelRangeAnalysis(network.main)
    inputs = dict(zip(graph.inputs, make_random_inputs(network), strict=True))
    values = inputs | Interpreter(network, "reference", rounding=rounding).replay(inputs)
    for convolution in filter(None, map(match_int8_convolution, graph.ops)):
        source = convolution.op.inputs[0]
        quantized = values[source].astype(int) - source.quantization.zero_point
        low, high = ranges.get_input_bounds(convolution)
        assert (low <= quantized).all() and (quantized <= high).all()
    assert matches_original_on_tflm(shrink(network), seed=1, deep=1)
