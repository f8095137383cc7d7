"""Small models that show one behaviour of the runtime each."""

import numpy as np

import workbench as wb

HOST_BACKENDS = ["reference", "cpu", "npu"]
ALL_BACKENDS = [*HOST_BACKENDS, "onnxruntime"]


def make_floats(*values):
    return np.array(values, np.float32)


def make_chain_model(shape=(4,)):
    """relu(2x + 1), in three ops."""
    b = wb.Builder("chain")
    x = b.input(shape, name="x")
    b.output(y=b.relu(b.add(b.mul(x, 2.0, name="doubled"), 1.0)))
    return b.build()


def make_accumulator_model():
    """Gives the sum of all inputs so far. The signature "peek" reads it without adding."""
    b = wb.Builder("accumulator", signature="add")
    x = b.input((2,))
    handle = b.var_handle(shared_name="total")
    total = b.add(b.read_variable(handle, shape=(2,), dtype="float32"), x)
    b.assign_variable(handle, total)
    peek = b.subgraph(signature="peek")
    scale = peek.input((2,))
    peek.output(peek.mul(peek.read_variable(peek.var_handle(shared_name="total")), scale))
    return b.build(total)


def make_doubling_loop_model(limit=100.0):
    """Doubles its input until it is at least `limit`."""
    b = wb.Builder("loop")
    x = b.input((1,))
    cond, body = b.subgraph(), b.subgraph()
    cond.output(cond.less(cond.input((1,)), limit))
    body.output(body.mul(body.input((1,)), 2.0))
    return b.build(b.while_(x, cond=cond, body=body))


def make_model_with_custom_op(*codes, options=b""):
    b = wb.Builder("custom")
    x = b.mul(b.input((4,)), 2.0)
    for code in codes:
        x = b.custom(code, x, options=options)
    return b.build(b.neg(x))
