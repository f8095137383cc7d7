"""Networks with name scopes and repeated structure, for tests of the graph's blocks."""

import random

from tests.support.html_pages import make_network_from_edges

# The name, the type, and the operands as distances to the ops that write them.
_ENCODER_LAYER = [
    ("attention/query/MatMul", "BATCH_MATMUL", (1, 1)),
    ("attention/key/MatMul", "BATCH_MATMUL", (2, 2)),
    ("attention/value/MatMul", "BATCH_MATMUL", (3, 3)),
    ("attention/MatMul", "BATCH_MATMUL", (3, 2)),
    ("attention/Softmax", "SOFTMAX", (1,)),
    ("attention/MatMul_1", "BATCH_MATMUL", (1, 3)),
    ("Add", "ADD", (1, 7)),
    ("norm/Mean", "MEAN", (1,)),
    ("norm/Sub", "SUB", (2, 1)),
    ("norm/Rsqrt", "RSQRT", (1,)),
    ("norm/Mul", "MUL", (2, 1)),
    ("mlp/up", "FULLY_CONNECTED", (1,)),
    ("mlp/Gelu", "GELU", (1,)),
    ("mlp/down", "FULLY_CONNECTED", (1,)),
    ("Add_1", "ADD", (1, 4)),
]
LAYER_OP_COUNT = len(_ENCODER_LAYER)
EMBEDDING_OP_COUNT = 3


def make_named_network(ops):
    """`ops` holds each op's name, type and operands. Op `i` writes tensor `i + 1`."""
    network = make_network_from_edges([operands for _, _, operands in ops])
    for op, (name, op_type, _) in zip(network.main.ops, ops, strict=True):
        op.name, op.type, op.outputs[0].name = name, op_type, name
    return network


def make_transformer_network(layer_count=8, has_names=True):
    """A graph to draw, not to run."""
    ops = [(f"embeddings/{name}", name, (1,)) for name in ("GATHER", "CAST", "RESHAPE")]
    for layer in range(layer_count):
        ops += [(f"encoder/layer.{layer}/{name}", *rest) for name, *rest in _ENCODER_LAYER]
    ops.append(("pooler", "TANH", (1,)))
    return make_named_network(
        [
            (name * has_names, op_type, [index + 1 - distance for distance in distances])
            for index, (name, op_type, distances) in enumerate(ops)
        ]
    )


def make_random_scoped_network(seed, op_count):
    """A random DAG whose scopes interleave and form cycles, with several inputs and outputs."""
    rng, ops, scope = random.Random(seed), [], []
    for index in range(op_count):
        if rng.random() < 0.2:
            scope = [rng.choice("abcdef") for _ in range(rng.randint(0, 3))]
        reach = rng.choice([1, 1, 2, 6, index + 1])
        operand_count = rng.choice([0, 1, 1, 1, 1, 2, 2, 3])
        operands = [rng.randint(max(0, index + 1 - reach), index) for _ in range(operand_count)]
        ops.append(
            ("/".join([*scope, f"op_{index}"]), rng.choice(["ADD", "MUL", "RELU"]), operands)
        )
    network = make_named_network(ops)
    network.main.outputs = rng.sample(network.main.tensors, rng.randint(1, 12))
    return network
