"""Networks of well-known kinds with seeded weights, to check the NPU's cost model on."""

import numpy as np

import workbench as wb

QPARAMS = {"scale": 0.05, "zero_point": 0}


class NetworkBuilder:
    def __init__(self, shape, dtype="int8"):
        self.builder, self.rng = wb.Builder(), np.random.default_rng(0)
        self.input = self.builder.input(shape, dtype, **QPARAMS)

    def _make_operands(self, x, shape, channels):
        weights = np.clip(self.rng.laplace(0, 20, shape), -127, 127).astype(np.int8)
        bias = np.zeros(channels, np.int32 if x.dtype == np.int8 else np.int64)
        return (
            self.builder.constant(weights, scale=0.002, zero_point=0),
            self.builder.constant(bias, scale=0.002 * x.quantization.scale, zero_point=0),
        )

    def add_conv(self, x, channels, kernel=3, **options):
        """Add a convolution, which is depthwise if `channels` is None."""
        kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
        depth = x.shape[3]
        shape = (channels, *kernel, depth) if channels else (1, *kernel, depth)
        op = self.builder.conv_2d if channels else self.builder.depthwise_conv_2d
        options = {"padding": "SAME", "activation": "RELU", **QPARAMS, **options}
        return op(x, *self._make_operands(x, shape, channels or depth), **options)

    def add_dense(self, x, channels):
        flat = self.builder.reshape(x, [1, x.size]) if len(x.shape) > 2 else x
        operands = self._make_operands(x, (channels, x.size), channels)
        return self.builder.fully_connected(flat, *operands, **QPARAMS)

    def add_pool(self, x, size=2):
        return self.builder.max_pool_2d(x, filter=size, stride=2, padding="SAME")

    def build_classifier(self, x, classes):
        return self.builder.build(
            self.builder.softmax(self.add_dense(self.builder.mean(x, [1, 2], **QPARAMS), classes))
        )


def make_lenet():
    net = NetworkBuilder((1, 28, 28, 1))
    x = net.add_pool(
        net.add_conv(net.add_pool(net.add_conv(net.input, 6, 5)), 16, 5, padding="VALID")
    )
    return net.builder.build(
        net.builder.softmax(net.add_dense(net.add_dense(net.add_dense(x, 120), 84), 10))
    )


def make_vgg(dtype="int8"):
    net = NetworkBuilder((1, 64, 64, 3), dtype)
    x = net.input
    for channels in (24, 48, 96, 128):
        x = net.add_pool(net.add_conv(net.add_conv(x, channels), channels))
    return net.builder.build(net.add_dense(x, 20))


def make_vgg_int16():
    return make_vgg("int16")


def make_squeezenet():
    net = NetworkBuilder((1, 128, 128, 3))
    x = net.add_pool(net.add_conv(net.input, 64, stride=2), 3)
    for index, squeezed in enumerate((16, 16, 32, 32, 48, 48)):
        x = net.add_conv(x, squeezed, 1)
        x = net.builder.concatenation(
            net.add_conv(x, 4 * squeezed, 1), net.add_conv(x, 4 * squeezed), axis=3
        )
        x = net.add_pool(x, 3) if index in (1, 3) else x
    return net.build_classifier(x, 100)


def make_resnet():
    net = NetworkBuilder((1, 112, 112, 3))
    x = net.add_pool(net.add_conv(net.input, 32, 7, stride=2), 3)
    for channels, stride in ((32, 1), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1)):
        branch = net.add_conv(net.add_conv(x, channels, stride=stride), channels, activation="NONE")
        x = net.builder.add(
            branch, x if stride == 1 else net.add_conv(x, channels, 1, stride=2), **QPARAMS
        )
    return net.build_classifier(x, 50)


def make_efficientnet():
    net = NetworkBuilder((1, 96, 96, 3))
    x = net.add_conv(net.input, 16, stride=2)
    for channels, kernel, stride in ((24, 3, 2), (24, 3, 1), (40, 5, 2), (40, 5, 1), (80, 5, 2)):
        expanded = net.builder.hard_swish(
            net.add_conv(x, 4 * x.shape[3], 1, activation="NONE"), **QPARAMS
        )
        expanded = net.add_conv(expanded, None, kernel, stride=stride)
        gate = net.add_conv(
            net.builder.mean(expanded, [1, 2], keep_dims=True, **QPARAMS), x.shape[3], 1
        )
        gate = net.builder.logistic(net.add_conv(gate, expanded.shape[3], 1, activation="NONE"))
        projected = net.add_conv(
            net.builder.mul(expanded, gate, **QPARAMS), channels, 1, activation="NONE"
        )
        x = net.builder.add(x, projected, **QPARAMS) if stride == 1 else projected
    return net.build_classifier(x, 10)


def make_unet():
    net = NetworkBuilder((1, 96, 96, 3))
    x, skips = net.input, []
    for channels in (16, 32, 64):
        skips.append(net.add_conv(x, channels))
        x = net.add_pool(skips[-1])
    for skip in reversed(skips):
        x = net.builder.resize_nearest_neighbor(
            net.add_conv(x, skip.shape[3]), list(skip.shape[1:3])
        )
        x = net.add_conv(net.builder.concatenation(x, skip, axis=3), skip.shape[3])
    return net.builder.build(net.add_conv(x, 2, 1))


def make_temporal():
    net = NetworkBuilder((1, 1, 256, 8))
    x = net.add_conv(net.input, 48, (1, 5))
    for dilation in (1, 2, 4, 8):
        x = net.builder.add(
            x, net.add_conv(net.add_conv(x, 48, (1, 3), dilation=(1, dilation)), 48, 1), **QPARAMS
        )
    return net.build_classifier(x, 6)


def make_atrous():
    net = NetworkBuilder((1, 128, 128, 3))
    x = net.add_conv(net.add_conv(net.input, 24, stride=2), 40, stride=2)
    branches = [net.add_conv(net.add_conv(x, None, dilation=rate), 32, 1) for rate in (1, 3, 6)]
    return net.builder.build(
        net.add_conv(
            net.add_conv(net.builder.concatenation(*branches, axis=3), 32, dilation=4), 8, 1
        )
    )


def make_inception():
    net = NetworkBuilder((1, 80, 80, 3))
    x = net.add_conv(net.add_conv(net.input, 32, stride=2), 64, stride=2)
    for width in (32, 48):
        factored = net.add_conv(
            net.add_conv(net.add_conv(x, width, 1), width, (1, 7)), width, (7, 1)
        )
        pooled = net.add_conv(
            net.builder.average_pool_2d(x, filter=3, stride=1, padding="SAME"), width, 1
        )
        x = net.builder.concatenation(
            net.add_conv(x, width, 1), net.add_conv(x, width, 5), factored, pooled, axis=3
        )
    return net.build_classifier(x, 30)


NETWORKS = {
    make.__name__.removeprefix("make_"): make
    for make in (
        *(make_lenet, make_vgg, make_vgg_int16, make_squeezenet, make_resnet, make_efficientnet),
        *(make_unet, make_temporal, make_atrous, make_inception),
    )
}
