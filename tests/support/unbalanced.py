"""The float sample model with one channel scaled, and its outputs unchanged."""

import numpy as np

import workbench as wb

# The sample's linear tensors: the ops that write each one, and the ops that read it. A residual
# addition ties several together.
LINEAR_LAYERS = [
    ([2], [3]),
    ([5, 8], [6, 10]),
    ([12, 15], [13, 17]),
    ([19, 22], [20, 24]),
    ([26, 29], [27, 31]),
]


def make_unbalanced_sample(layer, channel, factor=150.0):
    """Multiply `channel` of `LINEAR_LAYERS[layer]` by `factor`, and divide its readers' weights."""
    network = wb.load("mobilenet_float.tflite").network.copy()
    ops, (writers, readers) = network.main.ops, LINEAR_LAYERS[layer]
    factors = np.ones(ops[writers[0]].outputs[0].shape[-1], np.float32)
    factors[channel] = factor
    for index in writers:
        _, weights, bias = ops[index].inputs
        weights.data, bias.data = weights.data * factors[:, None, None, None], bias.data * factors
    for index in readers:
        ops[index].inputs[1].data = ops[index].inputs[1].data / factors
    return wb.Model(network)
