"""The weight codec, against itself and against Vela's."""

import numpy as np
import pytest

from workbench.backends.npu.hardware import ACCELERATORS
from workbench.backends.npu.stream.weight_codec import compress_weights, decompress_weights
from workbench.backends.npu.stream.weights import (
    ScaleRecords,
    WeightLayout,
    choose_traversal,
    decode_scales,
    decode_weights,
    encode_scales,
    encode_weights,
    reorder_weights,
)
from workbench.errors import InvalidModelError, LimitError

U55, U65_512 = ACCELERATORS["ethos-u55-256"], ACCELERATORS["ethos-u65-512"]


@pytest.fixture
def mlw_codec():
    return pytest.importorskip("ethosu.mlw_codec", reason="Vela is not installed")


def make_sequence(seed):
    """Return weights whose spread, sparsity and alphabet change along the sequence."""
    rng = np.random.default_rng(seed)
    pieces = []
    for _ in range(rng.integers(1, 4)):
        count = int(rng.choice([1, 7, 100, 1500]))
        values = rng.laplace(rng.choice([0, 0, 30]), rng.choice([0.3, 3, 30, 300]), count)
        if rng.random() < 0.3:
            values = rng.choice(rng.integers(-255, 256, rng.integers(1, 34)), count)
        pieces.append(values * (rng.random(count) < rng.choice([1, 1, 0.6, 0.05])))
    return np.concatenate(pieces).round().clip(-255, 255).astype(np.int16)


SEQUENCES = [
    *(make_sequence(seed) for seed in range(150)),
    np.zeros(70_000, np.int16),
    np.full(40_000, -255, np.int16),
    np.arange(-255, 256, dtype=np.int16),
    np.resize(np.int16([3, 0, 0, 0, -9, 0]), 120_000),  # several slices of the greatest length
    np.pad(np.int16([5]), 50_000),
]


def make_layout(seed):
    rng = np.random.default_rng(seed)
    accelerator = list(ACCELERATORS.values())[seed % len(ACCELERATORS)]
    traversal = str(rng.choice(["depth-first", "part-kernel", "depthwise"]))
    height, width = rng.choice([1, 1, 2, 3, 5, 9], 2).tolist()
    input_depth = 1 if traversal == "depthwise" else int(rng.integers(1, 45))
    layout = WeightLayout(
        accelerator,
        (int(rng.integers(1, 50)), height, width, input_depth),
        int(rng.choice([16, 32, 48])),
        traversal,
        int(rng.choice([8, 16])),
        tuple(rng.integers(1, 3, 2).tolist()),
    )
    return layout, rng.integers(-127, 128, layout.shape, np.int16)


def test_sequences_round_trip():
    for weights in SEQUENCES:
        stream = compress_weights(weights)
        assert len(stream) % 16 == 0
        np.testing.assert_array_equal(decompress_weights(stream, len(weights)), weights)


def test_vela_decodes_our_streams(mlw_codec):
    for weights in SEQUENCES:
        assert mlw_codec.decode(bytearray(compress_weights(weights))) == weights.tolist()


def test_streams_from_vela_decode(mlw_codec):
    for weights in SEQUENCES:
        stream = bytes(mlw_codec.encode(weights.tolist()))
        np.testing.assert_array_equal(decompress_weights(stream, len(weights)), weights)


@pytest.mark.parametrize("spread", [0.5, 4, 40])
@pytest.mark.parametrize("density", [1, 0.5, 0.1])
def test_streams_are_as_small_as_those_from_vela(mlw_codec, spread, density):
    rng = np.random.default_rng(0)
    weights = rng.laplace(0, spread, 20_000) * (rng.random(20_000) < density)
    weights = weights.round().clip(-127, 127).astype(np.int16)
    assert len(compress_weights(weights)) <= 1.02 * len(mlw_codec.encode(weights.tolist()))


def test_every_layout_round_trips():
    for seed in range(90):
        layout, weights = make_layout(seed)
        streams = encode_weights(weights, layout)
        assert len(streams) == layout.accelerator.core_count
        np.testing.assert_array_equal(decode_weights(streams, layout), weights)


def test_order_matches_vela(mlw_codec):
    for seed in range(90):
        layout, weights = make_layout(seed)
        core_count = layout.accelerator.core_count
        core_weights = np.ascontiguousarray(weights[::core_count])
        stream, count = mlw_codec.reorder_encode(
            8,
            layout.accelerator.micro_block[2],
            core_weights,
            layout.block_depth // core_count,
            layout.traversal == "depthwise",
            layout.traversal == "part-kernel",
            layout.input_bits,
            *(8 // dilation for dilation in layout.dilation),
        )
        assert count == layout.count_padded_weights(len(core_weights))
        expected = decompress_weights(bytes(stream), count)
        np.testing.assert_array_equal(reorder_weights(core_weights, layout), expected)


def test_damaged_streams_give_weights_or_an_error():
    rng = np.random.default_rng(0)
    error_count = 0
    for weights in SEQUENCES[:150]:
        stream = compress_weights(weights)
        flipped = bytearray(stream)
        flipped[rng.integers(min(len(stream), 8))] ^= 1 << rng.integers(8)
        for damaged in (flipped, stream[: rng.integers(len(stream))], rng.bytes(200), bytes(64)):
            try:
                decoded = decompress_weights(bytes(damaged), len(weights))
            except InvalidModelError:
                error_count += 1
            else:
                assert decoded.shape == weights.shape and np.abs(decoded).max() <= 255
    assert error_count > 400


@pytest.mark.parametrize(("count", "message"), [(99, "more weights"), (101, "100 weights instead")])
def test_stream_of_another_length_is_refused(count, message):
    with pytest.raises(InvalidModelError, match=message):
        decompress_weights(compress_weights(np.arange(100)), count)


def test_huge_layout_is_refused_before_allocation():
    layout = WeightLayout(U55, (65536, 65536, 65536, 65536), 16, "depth-first")
    with pytest.raises(LimitError):
        decode_weights([bytes(16)], layout)


def test_weight_of_ten_bits_is_refused():
    with pytest.raises(InvalidModelError, match="got -256 to 0"):
        compress_weights(np.int16([0, -256]))


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((8, 3, 3, 3), "part-kernel"), ((8, 1, 1, 16), "depth-first"), ((8, 3, 3, 64), "depth-first")],
)
def test_choose_traversal(shape, expected):
    assert choose_traversal(shape, 8) == expected


def test_scale_records_alternate_between_cores():
    records = ScaleRecords(
        np.array([-2, (1 << 39) - 1, -(1 << 39)]),
        np.array([0xFEDCBA98, 1, 2]),
        np.array([63, 0, 5]),
    )
    streams = encode_scales(records, U65_512)
    assert list(map(len, streams)) == [32, 16]
    assert streams[0][:10].hex() == "feffffffff" + "98badcfe" + "3f"
    np.testing.assert_array_equal(decode_scales(streams, 3, U65_512), records)
    with pytest.raises(InvalidModelError, match="need 20 bytes"):
        decode_scales(streams, 4, U65_512)


def test_bias_past_40_bits_is_refused():
    with pytest.raises(InvalidModelError, match="bias must be"):
        encode_scales(ScaleRecords(np.array([1 << 39]), np.array([1]), np.array([0])), U55)
