"""Matching the ops of many parallel branches."""

import numpy as np
import pytest

import workbench as wb
from workbench.analysis.diff import tensor_matching
from workbench.analysis.diff.tensor_matching import match_tensors

BRANCH_COUNT = 60


def make_branches(filters, activations, order):
    """Return a network with one convolution for each index in `order`, and their results."""
    b = wb.Builder()
    x = b.input((1, 2, 2, 8))
    bias = np.zeros(4, np.float32)
    branches = [
        b.conv_2d(x, filters[index], bias, fused_activation_function=activations[index])
        for index in order
    ]
    network = b.build(b.add_n(*branches)).network
    return network, {
        index: op.outputs[0] for index, op in zip(order, network.main.ops, strict=False)
    }


def assert_matches_shuffled_branches(filters, reference_filters, activations, order):
    network, results = make_branches(filters, activations, range(BRANCH_COUNT))
    reference, expected = make_branches(reference_filters, activations, order)
    tensor_map = match_tensors(network, reference)
    assert {index: tensor_map[tensor] for index, tensor in results.items()} == expected


@pytest.mark.parametrize("step", [1e-9, 0.02, 0.3])  # float32, int8 and int4 rounding
def test_branches_match_by_weights_with_few_full_comparisons(step, monkeypatch):
    rng, counts, find_nearest_op = np.random.default_rng(0), [], tensor_matching.find_nearest_op
    monkeypatch.setattr(
        tensor_matching,
        "find_nearest_op",
        lambda *arguments: counts.append(len(arguments[1])) or find_nearest_op(*arguments),
    )
    filters = rng.standard_normal((BRANCH_COUNT, 4, 1, 1, 8), np.float32)
    rounded = (np.round(filters / step) * step).astype(np.float32)
    order = rng.permutation(BRANCH_COUNT).tolist()
    assert_matches_shuffled_branches(filters, rounded, ["NONE"] * BRANCH_COUNT, order)
    assert max(counts) <= 4


def test_branches_with_equal_weights_match_by_attributes():
    rng = np.random.default_rng(0)
    filters = rng.standard_normal((BRANCH_COUNT // 2, 4, 1, 1, 8), np.float32).repeat(2, axis=0)
    activations, order = ["NONE", "RELU"] * (BRANCH_COUNT // 2), rng.permutation(BRANCH_COUNT)
    assert_matches_shuffled_branches(filters, filters, activations, order.tolist())


def test_identical_branches_with_infinite_weights_match_in_order():
    filters = np.full((BRANCH_COUNT, 4, 1, 1, 8), -np.inf, np.float32)
    assert_matches_shuffled_branches(filters, filters, ["NONE"] * BRANCH_COUNT, range(BRANCH_COUNT))
