"""Float networks with seeded weights, and their quantized forms."""

import math

import numpy as np

import workbench as wb
from workbench.graph import Quantization


class SeededNetworkBuilder:
    def __init__(self, *shape):
        self.b, self.rng = wb.Builder(), np.random.default_rng(0)
        self.input = self.b.input(shape)

    def _make_weights_and_bias(self, shape, channels):
        deviation = math.sqrt(
            2 * channels / math.prod(shape)
        )  # keeps the activations' variance stable
        weights, bias = self.rng.normal(0, deviation, shape), self.rng.normal(0, 0.1, channels)
        return weights.astype(np.float32), bias.astype(np.float32)

    def add_conv(self, x, channels, kernel=3, groups=1, **options):
        """Add a convolution, which is depthwise if `channels` is None."""
        kernel, depth = np.broadcast_to(kernel, 2).tolist(), x.shape[3]
        shape = (channels, *kernel, depth // groups) if channels else (1, *kernel, depth)
        op = self.b.conv_2d if channels else self.b.depthwise_conv_2d
        options = {"padding": "SAME", "activation": "RELU", **options}
        return op(x, *self._make_weights_and_bias(shape, channels or depth), **options)

    def add_linear_conv(self, x, channels, kernel=1, **options):
        return self.add_conv(x, channels, kernel, activation="NONE", **options)

    def add_transpose_conv(self, x, channels, kernel):
        weights, bias = self._make_weights_and_bias(
            (channels, kernel, kernel, x.shape[3]), channels
        )
        shape = [1, 2 * x.shape[1], 2 * x.shape[2], channels]
        return self.b.transpose_conv(shape, weights, x, bias, stride=2, padding="SAME")

    def add_dense(self, x, channels, **options):
        flat = self.b.reshape(x, [1, x.size]) if len(x.shape) > 2 else x
        operands = self._make_weights_and_bias((channels, flat.shape[1]), channels)
        return self.b.fully_connected(flat, *operands, **options)

    def add_max_pool(self, x, side=2):
        return self.b.max_pool_2d(x, filter=side, stride=2, padding="SAME")

    def add_classifier(self, x, classes):
        return self.b.softmax(self.add_dense(self.b.mean(x, [1, 2]), classes))


def _convert_to_uint8(model):
    """Convert an int8 model to TFLite's legacy scheme: uint8, with per-tensor weight scales."""
    network = model.network.copy()
    for tensor in network.main.tensors:
        if tensor.dtype != np.int8:
            continue
        quantization = tensor.quantization
        tensor.dtype = np.dtype(np.uint8)
        if tensor.data is None:
            tensor.quantization = Quantization.create(
                quantization.scale, quantization.zero_point + 128
            )
            continue
        dequantized = quantization.dequantize(tensor.data)
        low, high = min(dequantized.min(), 0), max(dequantized.max(), 0)
        tensor.quantization = Quantization.create(
            (high - low) / 255, round(255 * low / (low - high))
        )
        tensor.data = tensor.quantization.quantize(dequantized, np.uint8)
    for op in network.main.ops:
        *factors, bias = op.operands
        if bias.dtype == np.int32 and bias.quantization:
            dequantized = bias.quantization.dequantize(bias.data)
            scales = [tensor.quantization.scale for tensor in factors[-2:]]
            bias.quantization = Quantization.create(math.prod(scales))
            bias.data = bias.quantization.quantize(dequantized, np.int32)
    return wb.Model(network)


def make_case(make_network, kind):
    """Return the model that `make_network` builds, in the data type `kind`, and an input for it."""
    layers, output = make_network()
    model = layers.b.build(output)
    sample = layers.rng.normal(0, 1, layers.input.shape).astype(np.float32)
    if kind == "float":
        return model, [sample]
    model = model.quantize([sample], activations="int16" if kind == "int16" else "int8")
    model = _convert_to_uint8(model) if kind == "uint8" else model
    (tensor,) = model.inputs
    return model, [tensor.quantization.quantize(sample, tensor.dtype)]
