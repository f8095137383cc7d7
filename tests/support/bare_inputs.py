"""Networks that consist only of their inputs, for testing input preparation."""

import numpy as np

from workbench.data.inputs import prepare_inputs
from workbench.data.options import InputOptions
from workbench.graph import Graph, Network, Quantization, Tensor


def make_tensor(shape, dtype="float32", scale=None, zero_point=0, name="x", **fields):
    quantization = scale and Quantization.create(scale, zero_point)
    return Tensor(0, name, shape, np.dtype(dtype), quantization, **fields)


def make_network(*inputs, ops=(), format="tflite"):
    tensors = [*inputs, *(t for op in ops for t in (*op.operands, *op.outputs))]
    graph = Graph("main", list(dict.fromkeys(tensors)), list(ops), list(inputs), [])
    graph.renumber()
    return Network(format, [graph])


def prepare_for_tensor(target, values, **options):
    network = target if isinstance(target, Network) else make_network(target)
    return prepare_inputs(network, network.main, values, InputOptions(**options))
