"""Networks of well-known kinds, with seeded weights."""

from functools import partial

from benchmarks.cpu_layers import SeededNetworkBuilder, make_case


def build_alexnet():
    n = SeededNetworkBuilder(1, 131, 131, 3)
    x = n.add_max_pool(n.add_conv(n.input, 40, 11, stride=4, padding="VALID"), 3)
    x = n.add_max_pool(n.add_conv(x, 104, 5), 3)
    x = n.add_max_pool(n.add_conv(n.add_conv(x, 160), 104), 3)
    return n, n.b.softmax(n.add_dense(n.add_dense(x, 300, activation="RELU"), 100))


def build_densenet():
    n = SeededNetworkBuilder(1, 40, 40, 3)
    x = n.add_conv(n.input, 20)
    for _ in range(3):
        for _ in range(4):
            x = n.b.concatenation(x, n.add_conv(n.add_conv(x, 40, 1), 10), axis=3)
        x = n.b.average_pool_2d(n.add_conv(x, x.shape[3] // 2, 1), filter=2, stride=2)
    return n, n.add_classifier(x, 10)


def build_mnasnet():
    n = SeededNetworkBuilder(1, 160, 160, 3)
    x = n.add_linear_conv(n.add_conv(n.add_conv(n.input, 24, stride=2), None), 12)
    for channels, kernel, growth in ((20, 3, 3), (36, 5, 3), (68, 5, 6), (132, 3, 6)):
        for stride in (2, 1):
            wide = n.add_conv(n.add_conv(x, growth * x.shape[3], 1), None, kernel, stride=stride)
            narrow = n.add_linear_conv(wide, channels)
            x = n.b.add(x, narrow) if stride == 1 else narrow
    return n, n.add_classifier(n.add_conv(x, 640, 1), 200)


def build_regnet():
    """Build a network of grouped convolutions."""
    n = SeededNetworkBuilder(1, 120, 120, 3)
    x = n.add_conv(n.input, 32, stride=2)
    for channels, stride in ((32, 2), (80, 2), (80, 1), (176, 2), (176, 1)):
        y = n.add_conv(n.add_conv(x, channels, 1), channels, groups=channels // 16, stride=stride)
        x = x if stride == 1 else n.add_linear_conv(x, channels, stride=2)
        x = n.b.add(x, n.add_linear_conv(y, channels), activation="RELU")
    return n, n.add_classifier(x, 100)


def build_darknet():
    n = SeededNetworkBuilder(1, 80, 144, 3)

    def add_leaky_conv(x, channels, kernel, **options):
        return n.b.leaky_relu(n.add_linear_conv(x, channels, kernel, **options), alpha=0.1)

    x = add_leaky_conv(n.input, 20, 3)
    for channels in (40, 80, 160):
        x = add_leaky_conv(x, channels, 3, stride=2)
        x = n.b.add(x, add_leaky_conv(add_leaky_conv(x, channels // 2, 1), channels, 3))
    return n, n.add_linear_conv(x, 45)


def build_pyramid():
    """Build a segmentation network of separable convolutions, with a feature pyramid."""
    n = SeededNetworkBuilder(1, 176, 176, 3)
    levels = [n.add_conv(n.input, 16, stride=2)]
    for channels in (32, 56, 112):
        x = n.add_conv(n.add_conv(levels[-1], None, stride=2), channels, 1)
        levels.append(n.add_conv(n.add_conv(x, None), channels, 1))
    x = n.add_linear_conv(levels[-1], 64)
    for level in reversed(levels[1:-1]):
        x = n.b.resize_nearest_neighbor(x, list(level.shape[1:3]))
        x = n.add_conv(n.add_conv(n.b.add(x, n.add_linear_conv(level, 64)), None), 64, 1)
    return n, n.b.logistic(n.add_transpose_conv(x, 4, 2))


def build_upscaler():
    n = SeededNetworkBuilder(1, 54, 96, 1)
    x = n.add_conv(n.add_conv(n.input, 56, 5), 12, 1)
    for _ in range(3):
        x = n.add_conv(x, 12)
    return n, n.b.depth_to_space(n.add_linear_conv(n.add_conv(x, 56, 1), 9, 3), block_size=3)


def build_speech():
    """Build a network of residual convolutions along time."""
    n = SeededNetworkBuilder(1, 202, 1, 40)
    x = n.add_conv(n.input, 32, (3, 1))
    for channels in (48, 72, 104):
        y = n.add_linear_conv(n.add_conv(x, channels, (9, 1), stride=(2, 1)), channels, (9, 1))
        x = n.b.add(y, n.add_conv(x, channels, 1, stride=(2, 1)), activation="RELU")
    return n, n.add_classifier(x, 35)


def build_mixer():
    """Build a network of dense layers, alternately across patches and across channels."""
    n = SeededNetworkBuilder(1, 72, 72, 3)
    x = n.b.reshape(n.add_linear_conv(n.input, 112, 8, stride=8), [81, 112])
    for _ in range(3):
        across = n.add_dense(n.add_dense(n.b.transpose(x, [1, 0]), 56, activation="RELU"), 81)
        x = n.b.add(x, n.b.transpose(across, [1, 0]))
        x = n.b.add(x, n.add_dense(n.add_dense(x, 336, activation="RELU"), 112))
    return n, n.add_dense(n.b.mean(x, [0], keep_dims=True), 10)


_ALL_NETWORKS = (
    build_alexnet,
    build_densenet,
    build_mnasnet,
    build_regnet,
    build_darknet,
    build_pyramid,
    build_upscaler,
    build_speech,
    build_mixer,
)
_NETWORKS = {
    "int8": _ALL_NETWORKS,
    "uint8": (build_alexnet, build_mnasnet, build_darknet),
    "int16": (build_densenet, build_speech, build_pyramid),
    "float": _ALL_NETWORKS,
}


def list_cases():
    for kind, networks in _NETWORKS.items():
        for network in networks:
            yield (
                f"{network.__name__.removeprefix('build_')}_{kind}",
                partial(make_case, network, kind),
            )
