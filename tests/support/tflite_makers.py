"""Add single TFLite ops with random operands, given a RandomGraphBuilder and the op's type."""

import numpy as np


def add_image_input(gen, channels=None):
    return gen.input(
        gen.sample_int(1, 2),
        gen.sample_int(5, 9),
        gen.sample_int(5, 9),
        channels or gen.sample_int(1, 6),
    )


def add_4d_input(gen):
    return gen.input(2, 4, 6, 4)


def add_wide_input(gen):
    return gen.input(4, 256, max_abs=gen.pick([1, 4, 9]))


def add_broadcast_inputs(gen):
    shapes = gen.pick([[(3, 9, 40), (3, 9, 40)], [(3, 9, 40), (40,)], [(3, 1, 40), (1, 9, 1)]])
    return [gen.input(*shape, max_abs=gen.pick([1, 3, 7])) for shape in shapes]


def add_same_scale_inputs(gen, *shapes):
    qparams = gen.sample_qparams()
    return [gen.b.input(shape, gen.dtype, **qparams) for shape in shapes]


def add_positive_input(gen):
    """Add an input whose real values are positive."""
    if gen.dtype.kind == "f":
        return gen.b.add(gen.b.abs(add_wide_input(gen)), 0.1)
    low = max(np.iinfo(gen.dtype).min, -128) * (gen.dtype.itemsize == 1)
    qparams = {**gen.sample_qparams(), "zero_point": low}
    x = gen.b.input((4, 256), gen.dtype, **qparams)
    return gen.b.maximum(x, gen.b.constant(np.full((1,), low + 3), gen.dtype, **qparams))


def add_nonzero_constant(gen, *shape):
    """Add a constant whose elements are far from zero."""
    values = gen.rng.uniform(1, 3, shape) * gen.rng.choice([-1, 1], shape)
    qparams = gen.sample_qparams(5)
    return gen.b.constant(
        values if qparams or gen.dtype.kind == "f" else np.rint(3 * values), gen.dtype, **qparams
    )


def add_hybrid_op(gen, op_type):
    """Add a float op with int8 weights."""
    options = {
        "per_channel": op_type == "DEPTHWISE_CONV_2D" or gen.pick([False, True]),
        "dtype": "int8",
    }
    if op_type == "FULLY_CONNECTED":
        x, w = gen.input(3, 40), gen.add_weights((6, 40), **options)
        return gen.b.op(
            op_type, x, w, gen.add_bias(x, w, 6), asymmetric_quantize_inputs=gen.pick([False, True])
        )
    return (gen.add_conv if op_type == "CONV_2D" else gen.add_depthwise)(
        add_image_input(gen, 4), **options
    )


def add_int4_op(gen, op_type):
    layer = {
        "CONV_2D": gen.add_conv,
        "DEPTHWISE_CONV_2D": gen.add_depthwise,
        "FULLY_CONNECTED": gen.add_dense,
    }[op_type]
    return layer(gen.input(1, 6, 7, 4), dtype="int4")


def add_op_with_int32_bias(gen, op_type):
    """Add an op with an int32 bias or none, which for int16 selects an int32 accumulator."""
    x = add_image_input(gen, 4)
    w = gen.add_weights(
        {"CONV_2D": (8, 3, 3, 4), "FULLY_CONNECTED": (24, 4)}[op_type],
        per_channel=op_type == "CONV_2D",
    )
    bias = gen.b.constant(gen.rng.integers(-999, 999, w.shape[0]), "int32")
    return gen.b.op(op_type, x, w, gen.pick([bias, None]), **gen.sample_qparams())


def add_grouped_conv(gen, op_type):
    x, w = add_image_input(gen, 6), gen.add_weights((4, 3, 3, 3))
    return gen.b.op(op_type, x, w, gen.add_bias(x, w, 4), **gen.sample_output_options())


def add_conv_with_input_weights(gen, op_type):
    return gen.b.op(op_type, gen.input(1, 5, 5, 3), gen.input(4, 2, 2, 3), gen.input(4))


def add_transpose_conv(gen, op_type):
    x, kernel, stride = (
        add_image_input(gen),
        [gen.sample_int(1, 4) for _ in "hw"],
        [gen.sample_int(1, 3) for _ in "hw"],
    )
    padding, w = gen.pick(["SAME", "VALID"]), gen.add_weights((5, *kernel, x.shape[3]))
    sizes = np.multiply(x.shape[1:3], stride)
    sizes += np.maximum(np.subtract(kernel, stride), 0) * (padding == "VALID")
    shape = [x.shape[0], *sizes.tolist(), 5]
    return gen.b.op(
        op_type,
        shape,
        w,
        x,
        gen.add_bias(x, w, 5),
        stride=stride,
        padding=padding,
        **gen.sample_output_options(),
    )


def add_conv_3d_transpose(gen, op_type):
    kernel, stride, dilation = (
        [gen.sample_int(1, max_value) for _ in "dhw"] for max_value in (3, 3, 2)
    )
    x, padding = gen.input(2, 2, 3, 4, 3), gen.pick(["SAME", "VALID"])
    sizes = np.multiply(x.shape[1:4], stride)
    sizes += np.maximum(np.subtract(kernel, 1) * dilation + 1 - stride, 0) * (padding == "VALID")
    options = {"stride": stride[1:], "stride_d": stride[0]}
    options |= {"dilation": dilation[1:], "dilation_d_factor": dilation[0]}
    operands = [[2, *sizes.tolist(), 2], gen.constant(*kernel, 2, 3), x, gen.constant(2)]
    return gen.b.op(op_type, *operands, padding=padding, **options, **gen.sample_output_options())


def add_batch_matmul(gen, op_type):
    flags = {"adj_x": gen.pick([False, True]), "adj_y": gen.pick([False, True])}
    a = gen.input(2, 3, *(7, 9)[:: -1 if flags["adj_x"] else 1])
    return gen.b.op(
        op_type,
        a,
        gen.input(3, *(9, 8)[:: -1 if flags["adj_y"] else 1]),
        **flags,
        **gen.sample_qparams(12),
    )


def add_resize(gen, op_type):
    flags = gen.pick([{}, {"align_corners": True}, {"half_pixel_centers": True}])
    return gen.b.op(
        op_type, add_image_input(gen), [gen.sample_int(1, 23), gen.sample_int(1, 23)], **flags
    )


def add_reduction(gen, op_type):
    qparams = gen.sample_qparams(9 if op_type == "SUM" else 1) if op_type in ("SUM", "MEAN") else {}
    axes = gen.pick([[1, 2], [-1], [0, 2], [2, 1, 2]])
    return gen.b.op(
        op_type, add_image_input(gen), axes, keep_dims=gen.pick([False, True]), **qparams
    )


def add_strided_slice(gen, op_type):
    masks = {f"{name}_mask": gen.sample_int(0, 3) for name in ("begin", "end")}
    return gen.b.op(
        op_type,
        add_4d_input(gen),
        [0, -1, 1, 2],
        [2, 0, 9, 3],
        [1, -2, 2, 1],
        shrink_axis_mask=8,
        **masks,
    )


def add_quantize(gen, op_type):
    dtype = gen.pick(
        {"int8": ["int8", "uint8", "int16", "int32"], "uint8": ["int8"]}.get(
            gen.dtype.name, ["int8", "int16"]
        )
    )
    return gen.b.op(
        op_type,
        add_wide_input(gen),
        dtype=dtype,
        **(gen.sample_qparams(4, dtype) or {"scale": 1e-4}),
    )


def add_lstm_operands(gen, x, units, features, weight_type=None):
    """Return the 17 weights and biases of one direction, and its output size."""
    is_integer = gen.dtype.kind == "i"
    output_size = units // 2 if "projection" in features and "peephole" not in features else units
    gates = [None if "cifg" in features else 1, 1, 1, 1]

    def add_matrix(*shape):
        return gen.add_weights(shape, per_channel=False, dtype=weight_type)

    def add_peephole():
        return gen.b.constant(
            gen.rng.uniform(-1, 1, units),
            *(["int16"] * is_integer),
            **({"scale": 2**-15} if is_integer else {}),
        )

    forward = [gate and add_matrix(units, x.shape[-1]) for gate in gates]
    recurrent = [gate and add_matrix(units, output_size) for gate in gates]
    peepholes = [gate and add_peephole() if "peephole" in features else None for gate in gates[:3]]
    biases = [w and gen.add_bias(x, w, units) for w in forward]
    projection = add_matrix(output_size, units) if "projection" in features else None
    return [
        *forward,
        *recurrent,
        *peepholes,
        *biases,
        projection,
        projection and gen.add_bias(x, projection, output_size),
    ], output_size


def add_lstm(gen, op_type, features=(), weight_type=None):
    time_major, units, is_integer = gen.pick([False, True]), 8, gen.dtype.kind == "i"
    x = gen.input(2, 5) if op_type == "LSTM" else gen.input(*((4, 2) if time_major else (2, 4)), 5)
    operands, output_size = add_lstm_operands(gen, x, units, features, weight_type)
    qparams, cell_qparams = (
        gen.sample_qparams(1),
        {"scale": 2.0 ** gen.pick([-11, -12, -13])} if is_integer else {},
    )
    state = [
        gen.b.variable((2, output_size), gen.dtype, **qparams),
        gen.b.variable((2, units), "int16" if is_integer else gen.dtype, **cell_qparams),
    ]
    norm_type = {"dtype": "int16", "scale": 2**-15} if is_integer else {}
    norms = [
        w and gen.b.constant(gen.rng.uniform(0.2, 0.9, units), **norm_type)
        if "norm" in features
        else None
        for w in operands[:4]
    ]
    options = {} if op_type == "LSTM" else {"time_major": time_major}
    if is_integer:
        hidden_qparams = gen.sample_qparams(1) if "projection" in features else qparams
        gates = [gen.b.tensor([0], "int16", scale=2**-11) for _ in range(4)]
        options["intermediates"] = [*gates, gen.b.tensor([0], gen.dtype, **hidden_qparams)]
    return gen.b.op(
        op_type,
        x,
        *operands,
        *state,
        *norms,
        activation="TANH",
        cell_clip=gen.pick([0, 0.7]),
        **options,
        **qparams,
    )


def add_lstm_variant(gen, op_type):
    features = [name for name in ("cifg", "peephole", "projection", "norm") if gen.pick([0, 1])]
    return add_lstm(gen, op_type, features or ["cifg"])


def add_basic_lstm(gen, op_type):
    b, is_integer = gen.b, gen.dtype.kind == "u"
    activation_qparams = {"scale": 2**-7, "zero_point": 128} if is_integer else {}
    wide_type, cell_qparams, gate_qparams = (
        ("int16", {"scale": 2**-11}, {"scale": 2**-12}) if is_integer else (gen.dtype, {}, {})
    )
    x, hidden, w = (
        b.input((2, 3), gen.dtype, **activation_qparams),
        b.input((2, 6), gen.dtype, **activation_qparams),
        gen.add_weights((24, 9)),
    )
    bias = gen.add_bias(x, w, 24)
    if is_integer:
        bias = b.constant(bias.data, scale=2**-7 * w.quantization.scale)
    initial_cell = b.constant(gen.rng.uniform(-3, 3, (2, 6)), wide_type, **cell_qparams)
    outputs = [
        b.tensor((2, 6), gen.dtype, **activation_qparams),
        b.tensor((2, 6), wide_type, **cell_qparams),
        b.tensor((2, 9), gen.dtype, **activation_qparams),
        b.tensor((2, 24), wide_type, **gate_qparams),
    ]
    return b.op(
        op_type,
        x,
        hidden,
        w,
        bias,
        b.reshape(initial_cell, [2, 6]),
        outputs=outputs,
        kernel_type="BASIC",
        activation="TANH",
    )[0]


def add_bidirectional_lstm(gen, op_type):
    x = gen.input(4, 2, 5)
    directions = [add_lstm_operands(gen, x, 6, ["peephole"])[0] for _ in range(2)]
    state = [gen.b.variable((2, 6)) for _ in range(4)]
    return gen.b.op(
        op_type,
        x,
        *directions[0],
        *directions[1],
        *state,
        *[None] * 9,
        activation="TANH",
        merge_outputs=gen.pick([False, True]),
    )


def add_rnn(gen, op_type, weight_type=None):
    x = gen.input(2, 5) if op_type == "RNN" else gen.input(2, 4, 5)
    operands = []
    for _ in range(1 + op_type.startswith("BI")):
        weights = [
            gen.add_weights((6, size), per_channel=False, dtype=weight_type) for size in (5, 6)
        ]
        operands += [*weights, gen.constant(6), gen.b.variable((2, 6))]
    return gen.b.op(
        op_type,
        x,
        *operands,
        *[None] * 3 * op_type.startswith("BI"),
        activation=gen.pick(["TANH", "RELU"]),
    )


def add_svdf(gen, op_type, weight_type=None):
    x, feature_weights = (
        gen.input(2, 7),
        gen.add_weights((12, 7), per_channel=False, dtype=weight_type),
    )
    if gen.dtype.kind == "f":
        time_weights, state = (
            gen.add_weights((12, 4), per_channel=False, dtype=weight_type),
            gen.b.variable((2, 48)),
        )
    else:
        time_weights = gen.b.constant(gen.rng.uniform(-1, 1, (12, 4)), "int16", scale=1 / 500)
        state = gen.b.variable((2, 48), "int16", scale=1 / 999)
    bias = gen.constant(6) if gen.dtype.kind == "f" else gen.rng.integers(-9999, 9999, 6).tolist()
    return gen.b.op(
        op_type,
        x,
        feature_weights,
        time_weights,
        bias,
        state,
        rank=2,
        activation="RELU",
        **gen.sample_qparams(6),
    )


def add_if(gen, op_type):
    x, graphs = gen.input(2, 3), []
    for branch_op_type in ("ADD", "MUL"):
        graphs.append(gen.b.subgraph())
        inner = graphs[-1].input((2, 3))
        graphs[-1].output(graphs[-1].op(branch_op_type, inner, inner))
    return gen.b.if_(gen.b.input([1], bool), x, then=graphs[0], else_=graphs[1])


def add_while(gen, op_type):
    cond, body = gen.b.subgraph(), gen.b.subgraph()
    cond.output(cond.less(cond.input([1]), 20.0))
    cond.input([3])
    count, total = body.input([1]), body.input([3])
    body.output(body.add(count, 4.0), body.mul(total, 1.5))
    return gen.b.while_(gen.input(1), gen.input(3), cond=cond, body=body)


def add_composite(gen, op_type):
    inner = gen.b.subgraph()
    inner.output(inner.tanh(inner.input([5])))
    x = gen.input(5)
    return gen.b.op(op_type, x, decomposition=inner, outputs=[gen.b.tensor([5])])


def add_resource_variable(gen, op_type):
    b, init = gen.b, gen.b.subgraph()
    init.assign_variable(init.var_handle(shared_name="total"), np.float32([1, 2, 3]))
    b.call_once(init=init)
    handle = b.var_handle(shared_name="total")
    total = b.add(b.read_variable(handle), gen.input(3))
    b.assign_variable(handle, total)
    return total


def add_detection(gen, op_type):
    b, corners = gen.b, gen.rng.uniform(0.2, 0.8, (60, 4))
    anchors = b.constant(
        corners, gen.dtype, **({"scale": 1 / 255} if gen.dtype.kind == "u" else {})
    )
    options = {
        "max_detections": 5,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "detections_per_class": 3,
    }
    options |= {
        "nms_score_threshold": 0.1,
        "nms_iou_threshold": 0.4,
        "use_regular_nms": gen.pick([False, True]),
    }
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    outputs = [b.tensor(shape) for shape in [(1, 5, 4), (1, 5), (1, 5), (1,)]]
    return b.custom(
        op_type, gen.input(1, 60, 4), gen.input(1, 60, 4), anchors, outputs=outputs, options=options
    )


def add_non_max_suppression(gen, op_type):
    is_soft = op_type.endswith("5")
    outputs = [
        gen.b.tensor([6], "int32"),
        *([gen.b.tensor([6])] if is_soft else []),
        gen.b.tensor([], "int32"),
    ]
    return gen.b.op(
        op_type, gen.input(20, 4), gen.input(20), 6, 0.3, 1.5, *[0.4] * is_soft, outputs=outputs
    )


def add_fft_and_complex_op(gen, op_type):
    complex_ = gen.b.rfft2d(gen.input(3, 2, 12), [2, 16], dtype="complex64")
    return gen.b.op(op_type, gen.b.reshape(complex_, [6, 9]), dtype="float32")


def add_sparse_constant(gen, op_type):
    values = gen.rng.uniform(-1, 1, (3, 4, 5)) * (gen.rng.random((3, 4, 5)) < 0.3)
    return gen.b.add(gen.input(5), gen.b.densify(gen.b.constant(values, sparse=True)))


def add_unary_op(gen, op_type):
    return gen.b.op(op_type, add_wide_input(gen))


def add_rescaling_op(gen, op_type):
    return gen.b.op(op_type, add_wide_input(gen), **gen.sample_qparams(5))


def add_binary_op(gen, op_type):
    return gen.b.op(op_type, *add_broadcast_inputs(gen))


def sample_indices(gen, count, size):
    return gen.rng.integers(0, size, count).tolist()


def add_transpose_conv_bias(gen, op_type):
    x, stride = add_image_input(gen), [gen.sample_int(1, 3) for _ in "hw"]
    weights = gen.add_weights((5, gen.sample_int(3, 4), gen.sample_int(3, 4), x.shape[3]))
    result = gen.b.tensor((x.shape[0], *np.multiply(x.shape[1:3], stride).tolist(), 5))
    options = np.int32([1, *stride[::-1]]).tobytes()  # SAME, stride_w, stride_h
    return gen.b.custom(op_type, x, weights, gen.constant(5), outputs=[result], options=options)


def add_compressed_constant(gen, op_type):
    index_bits, x = gen.sample_int(1, 7), gen.input(3, 8)
    header = bytes([0, 1, 0, 0, 1, index_bits, 2**index_bits]).ljust(16, b"\0")
    table = gen.rng.integers(-100, 100, 2**index_bits).astype(gen.dtype).tobytes()
    buffers = gen.rng.bytes(3 * index_bits), header + table
    inputs = [gen.b.constant(np.frombuffer(data, np.uint8), "uint8") for data in buffers]
    result = gen.b.tensor(x.shape, gen.dtype, **gen.sample_qparams())
    return gen.b.add(x, gen.b.custom(op_type, *inputs, outputs=[result]), **gen.sample_qparams(5))
