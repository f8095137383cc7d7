"""Seeded random quantized networks whose activations neither saturate nor vanish."""

import numpy as np

from workbench.formats.tflite.builder import NetworkBuilder

ACTIVATIONS = ["NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"]


class RandomGraphBuilder:
    """Adds random operands and layers to the builder `b`. Real values stay near -3..3."""

    def __init__(self, seed, dtype="int8"):
        self.b = NetworkBuilder(f"random_{seed}")
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(dtype)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def sample_int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def sample_qparams(self, max_abs=3.0, dtype=None):
        """Return quantization keywords for about ±`max_abs`, or none if `dtype` is unquantized."""
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind not in "iu" or dtype.itemsize > 2:
            return {}
        scale = max_abs * self.rng.uniform(0.6, 1.6) / 2 ** (8 * dtype.itemsize - 1)
        midpoint = 128 * (dtype == np.uint8)
        return {
            "scale": scale,
            "zero_point": 0 if dtype.itemsize == 2 else midpoint + self.sample_int(-40, 40),
        }

    def input(self, *shape, max_abs=3.0):
        return self.b.input(shape, self.dtype, **self.sample_qparams(max_abs))

    def constant(self, *shape, max_abs=1.0):
        values = self.rng.uniform(-max_abs, max_abs, shape)
        qparams = self.sample_qparams(max_abs)
        return self.b.constant(
            values if qparams or self.dtype.kind == "f" else np.rint(values * 9),
            self.dtype,
            **qparams,
        )

    def add_weights(self, shape, axis=0, fan_in=None, per_channel=True, dtype=None):
        max_abs = 1.5 / np.sqrt(fan_in or np.prod(shape) / shape[axis])
        dtype = dtype or {"int16": "int8"}.get(self.dtype.name, self.dtype.name)
        if dtype.startswith("float"):
            return self.b.constant(self.rng.uniform(-max_abs, max_abs, shape), dtype)
        if dtype == "uint8":
            return self.b.constant(
                self.rng.integers(0, 256, shape), dtype, **self.sample_qparams(max_abs)
            )
        qmax = 7 if dtype == "int4" else 127
        scale = max_abs / qmax * self.rng.uniform(0.5, 1.5, shape[axis] if per_channel else 1)
        return self.b.constant(
            self.rng.integers(-qmax, qmax + 1, shape), dtype, scale=scale, axis=axis
        )

    def add_bias(self, x, weights, channels):
        values = self.rng.uniform(-0.5, 0.5, channels)
        if not x.quantization:
            return self.b.constant(values, x.dtype)
        quantized_values = np.rint(values / x.quantization.scale / weights.quantization.scales)
        return self.b.constant(quantized_values, "int64" if x.dtype == np.int16 else "int32")

    def sample_window(self, x, dilate=True):
        """Return a kernel size and the attributes of a window that fits `x`."""
        kernel = [self.pick([1, 2, 3, 3, 3, 5]) for _ in "hw"]
        stride = [self.pick([1, 1, 1, 2, 3]) if size > 5 else 1 for size in x.shape[1:3]]
        dilation = [self.pick([1, 1, 1, 2]) if dilate else 1 for _ in "hw"]
        fits = all((k - 1) * d < n for k, d, n in zip(kernel, dilation, x.shape[1:3], strict=True))
        padding = self.pick(["SAME", "SAME", "VALID"]) if fits else "SAME"
        return kernel, {"stride": stride, "padding": padding} | (
            {"dilation": dilation} if dilate else {}
        )

    def sample_output_options(self, max_abs=3.0):
        return {"activation": self.pick(ACTIVATIONS), **self.sample_qparams(max_abs)}

    def add_conv(self, x, channels=None, kernel=None, **weight_options):
        kernel, window = (kernel, {}) if kernel else self.sample_window(x)
        channels = channels or self.pick([1, 3, 4, 8, 13, 16, 24])
        w = self.add_weights((channels, *kernel, x.shape[3]), **weight_options)
        return self.b.conv_2d(
            x, w, self.add_bias(x, w, channels), **window, **self.sample_output_options()
        )

    def add_depthwise(self, x, kernel=None, **weight_options):
        multiplier = 1 if kernel or x.shape[3] > 12 else self.pick([1, 1, 2])
        kernel, window = (kernel, {}) if kernel else self.sample_window(x)
        w = self.add_weights((1, *kernel, x.shape[3] * multiplier), axis=3, **weight_options)
        return self.b.depthwise_conv_2d(
            x, w, self.add_bias(x, w, w.shape[3]), **window, **self.sample_output_options()
        )

    def add_dense(self, x, channels=None, per_channel=False, **weight_options):
        channels = channels or self.sample_int(2, 20)
        w = self.add_weights(
            (channels, x.size // x.shape[0]), per_channel=per_channel, **weight_options
        )
        return self.b.fully_connected(
            x, w, self.add_bias(x, w, channels), **self.sample_output_options()
        )

    def add_pool(self, x, kind=None):
        kernel, window = self.sample_window(x, dilate=False)
        return self.b.op(
            kind or self.pick(["MAX_POOL_2D", "AVERAGE_POOL_2D"]), x, filter=kernel, **window
        )

    def pad(self, x):
        amounts = [[self.sample_int(0, 2) for _ in "ab"] for _ in "hw"]
        return self.b.pad(x, [[0, 0], *amounts, [0, 0]])

    def add_residual_block(self, x):
        y = self.add_conv(x, self.pick([4, 8, 12, 32]), (1, 1))
        y = self.add_conv(self.add_depthwise(y, (3, 3)), x.shape[3], (1, 1))
        return self.b.op(
            self.pick(["ADD", "ADD", "SUB", "MUL"]), x, y, **self.sample_output_options(5)
        )

    def add_squeeze_excitation(self, x):
        """Add a squeeze-and-excitation block."""
        pooled = self.b.mean(x, [1, 2], keep_dims=True, **self.sample_qparams(1))
        return self.b.mul(
            x, self.b.logistic(self.add_conv(pooled, x.shape[3], (1, 1))), **self.sample_qparams(2)
        )

    def add_branches(self, x):
        return self.b.concatenation(x, self.b.max_pool_2d(x, filter=3), axis=3)

    def add_classifier_head(self, x):
        pooled = self.b.mean(x, [1, 2], **self.sample_qparams(1))
        return self.b.softmax(self.add_dense(pooled))


def make_random_network(seed, layers=6, dtype="int8", size=None, residual=True, head=False):
    """Return a chain of convolutions, pools and pads and, if `residual`, branching blocks."""
    gen = RandomGraphBuilder(seed, dtype)
    height, width = (size, size) if size else (gen.sample_int(6, 20), gen.sample_int(6, 20))
    x = gen.input(1, height, width, gen.pick([1, 3, 4, 8]))
    layer_factories = [
        gen.add_conv,
        gen.add_conv,
        gen.add_conv,
        gen.add_depthwise,
        gen.add_depthwise,
        gen.add_pool,
        gen.pad,
    ]
    if residual:
        layer_factories += [
            gen.add_residual_block,
            gen.add_residual_block,
            gen.add_residual_block,
            gen.add_squeeze_excitation,
            gen.add_branches,
        ]
    for _ in range(layers):
        x = gen.pick(layer_factories)(x)
    return gen.b.network(gen.add_classifier_head(x) if head else x)


def make_bottleneck_network(dtype="int8", shape=(1, 40, 24, 4), before=lambda generator, x: x):
    """Return an inverted bottleneck, whose wide inner tensors reward tiling."""
    generator = RandomGraphBuilder(5, dtype)
    x = generator.add_conv(before(generator, generator.input(*shape)), 32, (1, 1))
    return generator.b.network(generator.add_conv(generator.add_depthwise(x, (3, 3)), 4, (1, 1)))


def make_random_inputs(network, seed=0):
    """Return one array per input: the full range of a narrow integer type, else about -3..3."""
    rng = np.random.default_rng(seed)

    def make_values(tensor):
        if tensor.dtype.kind in "iu":
            info = np.iinfo(tensor.dtype)
            low, high = (info.min, info.max) if info.bits <= 16 else (max(info.min, -50), 50)
            return rng.integers(low, high, tensor.shape, endpoint=True)
        return (
            rng.random(tensor.shape) < 0.5
            if tensor.dtype == bool
            else rng.uniform(-3, 3, tensor.shape)
        )

    return [np.asarray(make_values(tensor), tensor.dtype) for tensor in network.main.inputs]
