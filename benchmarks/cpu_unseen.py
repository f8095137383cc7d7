"""Networks that the cpu backend was not tuned on. Keep them out of any tuning."""

from functools import partial

from benchmarks.cpu_layers import SeededNetworkBuilder, make_case


def build_squeezenet():
    n = SeededNetworkBuilder(1, 117, 117, 3)
    x = n.add_conv(n.input, 48, stride=2)
    for channels in (12, 24, 36):
        x = n.add_max_pool(x, 3)
        for _ in range(2):
            x = n.add_conv(x, channels, 1)
            branches = (n.add_conv(x, 4 * channels, kernel) for kernel in (1, 3))
            x = n.b.concatenation(*branches, axis=3)
    return n, n.add_classifier(x, 50)


def build_ghostnet():
    """Build a network whose layers get half of their channels from a depthwise convolution."""
    n = SeededNetworkBuilder(1, 128, 128, 3)

    def add_ghost_module(x, channels, **options):
        half = n.add_conv(x, channels // 2, 1, **options)
        return n.b.concatenation(half, n.add_conv(half, None, **options), axis=3)

    x = n.add_conv(n.input, 16, stride=2)
    for wide, narrow, kernel in ((48, 24, 3), (72, 40, 5), (240, 80, 3)):
        x = n.add_linear_conv(add_ghost_module(x, wide), None, kernel, stride=2)
        x = add_ghost_module(x, narrow, activation="NONE")
        x = n.b.add(x, add_ghost_module(add_ghost_module(x, 3 * narrow), narrow, activation="NONE"))
    return n, n.add_classifier(n.add_conv(x, 480, 1), 20)


def build_gated():
    """Build inverted bottlenecks with hard swish, and squeeze and excitation."""
    n = SeededNetworkBuilder(1, 144, 112, 3)
    x = n.b.hard_swish(n.add_linear_conv(n.input, 16, 3, stride=2))
    for wide, narrow, stride in ((64, 24, 2), (88, 24, 1), (96, 48, 2), (192, 48, 1), (288, 96, 2)):
        y = n.b.hard_swish(n.add_linear_conv(x, wide))
        y = n.b.hard_swish(n.add_linear_conv(y, None, 5, stride=stride))
        squeezed = n.add_conv(n.b.mean(y, [1, 2], keep_dims=True), wide // 4, 1)
        y = n.add_linear_conv(n.b.mul(y, n.b.logistic(n.add_linear_conv(squeezed, wide))), narrow)
        x = n.b.add(x, y) if stride == 1 else y
    return n, n.add_classifier(x, 30)


def build_unet():
    n = SeededNetworkBuilder(1, 64, 80, 1)
    x, skips = n.input, []
    for channels in (12, 24, 48):
        skips.append(n.add_conv(n.add_conv(x, channels), channels))
        x = n.add_max_pool(skips[-1])
    x = n.add_conv(x, 96)
    for skip in reversed(skips):
        x = n.b.resize_bilinear(n.add_conv(x, skip.shape[3], 1), list(skip.shape[1:3]))
        x = n.add_conv(n.b.concatenation(x, skip, axis=3), skip.shape[3])
    return n, n.b.logistic(n.add_linear_conv(x, 2))


def build_temporal():
    """Build separable, dilated convolutions along time."""
    n = SeededNetworkBuilder(1, 1, 150, 26)
    x = n.add_conv(n.input, 88, (1, 5))
    for dilation in (1, 2, 4, 8):
        y = n.add_linear_conv(x, None, (1, 7), dilation=(1, dilation))
        x = n.b.add(x, n.add_linear_conv(y, 88), activation="RELU")
    return n, n.add_classifier(x, 12)


def build_autoencoder():
    n = SeededNetworkBuilder(1, 384)
    x = n.input
    for channels in (200, 90, 18, 90, 200):
        x = n.add_dense(x, channels, activation="RELU")
    return n, n.add_dense(x, 384)


_NETWORKS = (
    build_squeezenet,
    build_ghostnet,
    build_gated,
    build_unet,
    build_temporal,
    build_autoencoder,
)


def list_cases():
    for kind in ("int8", "float"):
        for network in _NETWORKS:
            name = f"{network.__name__.removeprefix('build_')}_{kind}"
            yield name, partial(make_case, network, kind)
