import math

import numpy as np
import pytest

from workbench import InvalidModelError, UnpredictableError
from workbench.core import compose, ops
from workbench.core.graph import Value

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
INDICES = np.array([[1, 0], [1, 2]], np.int32)
A, B = np.array([-7, 7, -7, 6], np.int32), np.array([2, -2, -2, -3], np.int32)
SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)
GELU = X / 2 * (1 + np.vectorize(math.erf)(X / 2**0.5))
BLOCKS = np.arange(8, dtype=np.int8).reshape(1, 2, 4, 1)
BLOCKS_IN_DEPTH = np.array([[[[0, 1, 4, 5], [2, 3, 6, 7]]]])
PADDING = [(0, 0), (4, 1), (0, 2)]

CASES = [
    (lambda: compose.reshape(X, (-1, 8)), X.reshape(-1, 8)),
    (lambda: compose.move_axis(X, -1, 0), np.moveaxis(X, -1, 0)),
    (lambda: ops.add(*compose.align_ranks(X, X[0, 0])), X + X[0, 0]),
    (lambda: compose.broadcast_to(X[0, :, :1], (2, 3, 5)), np.broadcast_to(X[0, :, :1], (2, 3, 5))),
    (lambda: compose.slice_axes(X, {1: slice(None, None, -2), -1: slice(1, 99)}), X[:, ::-2, 1:]),
    (lambda: compose.slice_axes(X, {1: slice(-9, None, -1)}), X[:, :0]),
    (lambda: compose.split(X, [1, 0, 3], -1)[2], X[..., 1:]),
    (lambda: compose.stack([X, -X], -1), np.stack([X, -X], -1)),
    (lambda: compose.mirror_pad(X, PADDING, "reflect"), np.pad(X, PADDING, "reflect")),
    (lambda: compose.space_to_depth(BLOCKS, 2), BLOCKS_IN_DEPTH),
    (lambda: compose.depth_to_space(BLOCKS_IN_DEPTH, 2), BLOCKS),
    (lambda: compose.reduce_axes(ops.reduce_max, X, [0, -1]), X.max((0, 2), keepdims=True)),
    (lambda: compose.mean(X, [1, 2], keepdims=False), X.mean((1, 2))),
    (lambda: compose.take(X, INDICES, 1), X[:, INDICES]),
    (lambda: compose.take(X, INDICES, 2, 1), np.stack([X[0][:, INDICES[0]], X[1][:, INDICES[1]]])),
    (
        lambda: compose.take_along_axis(X[0], INDICES, 0),
        np.take_along_axis(X[0, :, :2], INDICES, 0),
    ),
    (lambda: compose.normalize_indices(A, 7), [0, 7, 0, 6]),
    (lambda: compose.gather_nd(X, INDICES), X[[1, 1], [0, 2]]),
    (lambda: compose.gather_nd(X, INDICES, 1), X[[0, 1], [1, 1], [0, 2]]),
    (lambda: compose.scatter_nd(np.zeros((2, 3), "i4"), INDICES, A[:2]), [[0, 0, 0], [-7, 0, 7]]),
    (lambda: compose.argmin(np.array([0, -128], np.int8), 0), 1),
    (lambda: compose.top_k(A, 3), [[7, 6, -7], [1, 3, 0]]),
    (lambda: compose.linear(X, X[0])[:, 0, 0], X.reshape(6, 4) @ X[0].T),
    (lambda: compose.standardize(X[0, 0], [0], 0)[0], (X[0, 0] - X[0, 0].mean()) / X[0, 0].std()),
    (lambda: compose.softmax(X, 1), SOFTMAX),
    (lambda: compose.softmax(np.array([1e30, -np.inf], "f4")), [1, 0]),
    (lambda: compose.log_softmax(X, 1), np.log(SOFTMAX)),
    (lambda: compose.gelu(X), GELU),
    (lambda: compose.gelu(np.float32(1), approximate=True), 0.841192),
    (lambda: compose.leaky_relu(X, 0.1), np.maximum(X, X / 10)),
    (lambda: compose.elu(X, 2), np.where(X < 0, 2 * np.expm1(X), X)),
    (lambda: compose.hard_swish(3 * X), 3 * X * np.clip(3 * X + 3, 0, 6) / 6),
    (lambda: compose.sign(np.array([-2, 0, 0.5, np.nan])), [-1, 0, 1, np.nan]),
    (lambda: compose.floor_div(A, B), A // B),
    (lambda: compose.floor_mod(A, B), A % B),
    (lambda: compose.cast_toward_zero(3 * X, np.int32), (3 * X).astype(np.int32)),
    (lambda: compose.cumsum(A, 0, exclusive=True, reverse=True), [6, -1, 6, 0]),
    (lambda: compose.window_sum(A, 0, 0, 1), [0, 0, -1, 6]),
]


@pytest.mark.parametrize(("compute", "expected"), CASES, ids=range(len(CASES)))
def test_composite_op_matches_numpy(compute, expected):
    actual = compute()
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_gather_nd_rejects_out_of_range_coordinate():
    with pytest.raises(UnpredictableError):
        compose.gather_nd(X, np.array([[0, 3]]))


def test_split_and_broadcast_reject_mismatched_sizes():
    with pytest.raises(InvalidModelError, match="do not add up"):
        compose.split(X, [1, 1], 1)
    with pytest.raises(InvalidModelError, match="does not broadcast"):
        compose.broadcast_to(X, (2, 6, 4))


def test_no_op_shape_change_adds_no_node():
    x = Value(X.shape, X.dtype, [])
    y = compose.transpose(compose.slice_axes(compose.reshape(x, X.shape), {0: slice(9)}), (0, 1, 2))
    assert compose.cast(compose.broadcast_to(y, X.shape), np.float32) is x
