"""Seeded networks with varying tensor sizes and long, crossing, badly ordered branches."""

from tests.support.random_graphs import RandomGraphBuilder


def make_branching_network(seed, dtype="int8", layers=9):
    builder = RandomGraphBuilder(seed, dtype)
    height, width = builder.pick([(32, 32), (41, 27), (48, 20), (1, 600), (19, 64)])
    tensors = [builder.input(builder.pick([1, 1, 1, 2]), height, width, builder.pick([1, 3, 4]))]

    def add_bottleneck(x):
        return builder.add_conv(
            builder.add_depthwise(builder.add_conv(x, builder.pick([12, 24, 33]), (1, 1))),
            4,
            (1, 1),
        )

    def add_block(x):
        return builder.add_conv(builder.add_conv(x, 16, (3, 3)), x.shape[3], (3, 3))

    def add_merge(x):
        other = builder.pick([t for t in tensors if t.shape == x.shape])
        return builder.b.op(
            builder.pick(["ADD", "MUL", "SUB"]), x, other, **builder.sample_output_options(5)
        )

    def add_fork(x):
        wide = [builder.add_conv(x, 20, (3, 3)) for _ in range(3)]
        first, second, third = (builder.add_conv(y, 2, (1, 1)) for y in wide)
        return builder.b.add(
            builder.b.add(first, second, **builder.sample_qparams(4)),
            third,
            **builder.sample_qparams(5),
        )

    def add_activation(x):
        kinds = ["TANH", "LOGISTIC"] if dtype != "int16" else ["RELU"]
        return builder.b.op(builder.pick(kinds), x)

    def add_offset(x):
        return builder.b.add(x, builder.constant(x.shape[3]), **builder.sample_qparams(4))

    kinds = [
        add_bottleneck,
        add_bottleneck,
        add_block,
        add_merge,
        add_merge,
        add_fork,
        add_activation,
        add_offset,
        builder.add_conv,
    ]
    kinds += [
        builder.add_depthwise,
        builder.add_pool,
        builder.pad,
        builder.add_residual_block,
        builder.add_squeeze_excitation,
        builder.add_branches,
    ]
    for _ in range(layers):
        tensors.append(builder.pick(kinds)(builder.pick([tensors[-1]] * 5 + tensors[-3:])))
    read = {tensor for op in builder.b.network(tensors[-1]).main.ops for tensor in op.operands}
    names = {tensor.name for tensor in read}
    return builder.b.network(*(tensor for tensor in tensors[1:] if tensor.name not in names))
