"""Seeded random core graphs for the cpu backend."""

import numpy as np

from workbench.core import ops
from workbench.core.accumulation import get_accumulator_dtype
from workbench.core.dtypes import get_dtype_range
from workbench.core.fixed_point import quantize_multiplier

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float32", "float64"]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def pick_sizes(rng, count, maximum, minimum=1):
    return tuple(rng.integers(minimum, maximum + 1, count).tolist())


def make_array(rng, shape, dtype, edges=False):
    """Return random elements, over all of an integer dtype. With `edges`, many are special."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        values = rng.standard_normal(shape).astype(dtype)
        special = [np.nan, np.inf, -np.inf, 0, 0.5, -2.5, 1e10, -3e9, 100.5, 1]
        values = values * pick(rng, 1, 10) if edges else values
    else:
        low, high = get_dtype_range(dtype)
        values = rng.integers(low, high, shape, dtype, endpoint=True)
        special = [low, high, 0, 1, 3, 7, 31, max(low, -1)]
    if edges:
        values = np.where(
            rng.random(shape) < 0.4, rng.choice(np.array(special, dtype), shape), values
        )
    return np.asarray(values, dtype)


def pick_zero_point(rng, dtype):
    dtype = np.dtype(dtype)
    return int(make_array(rng, (), dtype)) * pick(rng, 0, 1, 1) if dtype.kind != "f" else 0


def _pick_operand_dtypes(rng):
    common = [("int8", "int8"), ("uint8", "uint8"), ("uint8", "int8"), ("float32", "float32")]
    rare = [("int16", "int8"), ("int16", "int16"), ("int32", "int32"), ("float64", "float64")]
    return pick(rng, *common * 3, *rare)


def _make_epilogue(rng, x, weight, terms, channels):
    """Return what follows a sum of products: nothing, or a rescale and an activation."""
    if pick(rng, True, False, False) or (x.dtype.itemsize > 2 and x.dtype.kind != "f"):
        return lambda sums: sums
    if x.dtype.kind == "f":
        return lambda sums: ops.clamp(sums, min_val=0, max_val=6)
    scale = (
        rng.uniform(0.3, 2, pick(rng, (), (channels,)))
        / terms**0.5
        / get_dtype_range(weight.dtype)[1]
    )
    multiplier, shift = quantize_multiplier(scale)
    zero, rounding = pick_zero_point(rng, x.dtype), pick(rng, "double", "double", "single")
    clamp_min = pick(rng, zero, get_dtype_range(x.dtype)[0])
    return lambda sums: ops.clamp(
        ops.rescale(
            sums,
            multiplier=multiplier,
            shift=shift,
            dtype=x.dtype,
            output_zp=zero,
            rounding=rounding,
        ),
        min_val=clamp_min,
        max_val=get_dtype_range(x.dtype)[1],
    )


def _make_weights(rng, shape, dtype):
    """Return weights and their zero point. Most are small, so that 8-bit dots take them."""
    weight, zero = make_array(rng, shape, dtype), pick_zero_point(rng, dtype)
    if weight.itemsize > 1 or pick(rng, True, False, False):
        return weight, zero
    small = (zero + rng.normal(0, pick(rng, 8, 15, 25), shape)).clip(*get_dtype_range(weight.dtype))
    return np.where(rng.random(shape) < 0.001, weight, small.astype(dtype)), zero


def _make_product_case(rng, op, shape, weight_shape, channels, **attributes):
    source, stored = _pick_operand_dtypes(rng)
    x = make_array(rng, shape, source, edges=source in INTEGERS and pick(rng, True, False))
    weight, weight_zp = _make_weights(rng, weight_shape, stored)
    total = get_accumulator_dtype(x.dtype, weight.dtype)
    bias = pick(rng, None, *[(1000 * rng.standard_normal(n)).astype(total) for n in (channels, 1)])
    bias = bias / 1000 if bias is not None and total.kind == "f" else bias
    if x.dtype.itemsize <= 2:
        attributes |= {"input_zp": pick_zero_point(rng, source), "weight_zp": weight_zp}
    narrow = _make_epilogue(rng, x, weight, weight.size // channels, channels)
    if pick(rng, True, False, False, False):
        inputs = [x, weight] if bias is None else [x, weight, bias]
        return inputs, lambda *operands: narrow(op(*operands, **attributes))
    return [x], lambda x: narrow(op(x, weight, bias, **attributes))


def _pick_geometry(rng, axes=2, maximum=4):
    kernel = pick(rng, (1,) * axes, (3,) * axes, (3,) * axes, pick_sizes(rng, axes, maximum))
    stride, dilation = (pick(rng, (1,) * axes, pick_sizes(rng, axes, 3)) for _ in range(2))
    pad = pick(rng, (0,) * 2 * axes, (1,) * 2 * axes, pick_sizes(rng, 2 * axes, 3, 0))
    extra = [pick(rng, 0, *pick_sizes(rng, 4, 36 // axes)) for _ in kernel]
    image = [(k - 1) * d + 1 + e for k, d, e in zip(kernel, dilation, extra, strict=True)]
    return (
        kernel,
        (pick(rng, 1, 1, 2), *image),
        {"stride": stride, "dilation": dilation, "pad": pad},
    )


def _pick_channel_count(rng):
    return pick(rng, 1, 3, 8, 16, 24, 32, 64, *pick_sizes(rng, 5, 75))


def make_conv2d_case(rng):
    kernel, image, attributes = _pick_geometry(rng)
    groups, inputs, outputs = (
        pick(rng, 1, 1, 1, 2, 3),
        _pick_channel_count(rng),
        _pick_channel_count(rng),
    )
    shapes = (*image, groups * inputs), (groups * outputs, *kernel, inputs)
    return _make_product_case(
        rng, ops.conv2d, *shapes, groups * outputs, groups=groups, **attributes
    )


def make_winograd_case(rng):
    """Return a 3×3 convolution that is large enough for Winograd."""
    inputs, outputs = pick_sizes(rng, 2, 50, 12)
    shapes = (pick(rng, 1, 2), *pick_sizes(rng, 2, 22, 8), inputs), (outputs, 3, 3, inputs)
    return _make_product_case(rng, ops.conv2d, *shapes, outputs, pad=pick_sizes(rng, 4, 1, 0))


def make_small_image_case(rng):
    """Return a convolution whose tiles wrap across rows, and whose windows are mostly padding."""
    kernel, _, attributes = _pick_geometry(rng)
    extents = [(k - 1) * d for k, d in zip(kernel, attributes["dilation"], strict=True)]
    attributes["pad"] = tuple(
        n for each in extents for n in (each // 2 + pick(rng, 0, 2), each - each // 2)
    )
    inputs, outputs = pick(rng, 32, 37, 70), pick(rng, 16, 40, 96)
    shapes = (pick(rng, 1, 2), *pick_sizes(rng, 2, 9, 2), inputs), (outputs, *kernel, inputs)
    return _make_product_case(rng, ops.conv2d, *shapes, outputs, **attributes)


def make_tiny_image_case(rng):
    """Return a convolution in which some taps read only padding."""
    kernel, stride, dilation, image = (pick_sizes(rng, 2, maximum) for maximum in (5, 3, 3, 3))
    pad = []
    for taps, axis_dilation, size in zip(kernel, dilation, image, strict=True):
        total = max((taps - 1) * axis_dilation + 1 - size, 0) + pick(rng, 0, 1, 2)
        pad += [before := int(rng.integers(total + 1)), total - before]
    attributes, channels = (
        {"stride": stride, "dilation": dilation, "pad": pad},
        _pick_channel_count(rng),
    )
    op, weight = pick(
        rng,
        (ops.conv2d, (channels, *kernel, channels)),
        (ops.depthwise_conv2d, (*kernel, channels, 1)),
    )
    return _make_product_case(rng, op, (2, *image, channels), weight, channels, **attributes)


def make_few_channels_case(rng):
    """Return a convolution whose adjacent positions are folded into channels."""
    kernel, _, attributes = _pick_geometry(rng)
    attributes["dilation"], inputs, outputs = (1, 1), pick(rng, 1, 3, 8), pick(rng, 1, 2, 4, 8, 16)
    width = 23 * attributes["stride"][1] + kernel[1] - sum(attributes["pad"][2:])
    image = (pick(rng, 1, 2), 5, width + pick(rng, 0, attributes["stride"][1] - 1))
    if pick(rng, True, False):
        shapes = (*image, outputs), (*kernel, outputs, 1)
        return _make_product_case(rng, ops.depthwise_conv2d, *shapes, outputs, **attributes)
    shapes = (*image, inputs), (outputs, *kernel, inputs)
    return _make_product_case(rng, ops.conv2d, *shapes, outputs, **attributes)


def make_pointwise_case(rng):
    inputs, outputs = pick(rng, 16, 96, *pick_sizes(rng, 2, 200)), _pick_channel_count(rng)
    shapes = (1, *pick_sizes(rng, 2, pick(rng, 1, 7, 30)), inputs), (outputs, 1, 1, inputs)
    return _make_product_case(rng, ops.conv2d, *shapes, outputs)


def make_depthwise_case(rng):
    kernel, image, attributes = _pick_geometry(rng, maximum=9)
    channels, multiplier = _pick_channel_count(rng), pick(rng, 1, 1, 1, 1, 2, 8)
    shapes = (*image, channels), (*kernel, channels, multiplier)
    return _make_product_case(
        rng, ops.depthwise_conv2d, *shapes, channels * multiplier, **attributes
    )


def make_conv3d_case(rng):
    kernel, image, attributes = _pick_geometry(rng, axes=3, maximum=3)
    inputs, outputs = pick_sizes(rng, 2, 10)
    return _make_product_case(
        rng, ops.conv3d, (*image, inputs), (outputs, *kernel, inputs), outputs, **attributes
    )


def make_transpose_conv_case(rng):
    kernel, stride, (inputs, outputs) = (
        pick_sizes(rng, 2, 4),
        pick_sizes(rng, 2, 3),
        pick_sizes(rng, 2, 20),
    )
    shapes = (pick(rng, 1, 2), *pick_sizes(rng, 2, 7, 3), inputs), (outputs, *kernel, inputs)
    attributes = {"stride": stride, "out_pad": pick_sizes(rng, 4, 3, -1)}
    return _make_product_case(rng, ops.transpose_conv2d, *shapes, outputs, **attributes)


def make_matmul_case(rng):
    (source, stored), batch = _pick_operand_dtypes(rng), pick_sizes(rng, pick(rng, 0, 1, 2), 3)
    rows, terms, columns = (
        pick(rng, 1, 600, *pick_sizes(rng, 3, 40)),
        _pick_channel_count(rng),
        _pick_channel_count(rng),
    )
    a = make_array(rng, (*(pick(rng, n, n, 1) for n in batch), rows, terms), source)
    b = make_array(rng, (*(pick(rng, n, n, 1) for n in batch), terms, columns), stored)
    attributes = {}
    if a.dtype.itemsize <= 2:
        attributes = {"a_zp": pick_zero_point(rng, source), "b_zp": pick_zero_point(rng, stored)}
    return pick(
        rng,
        ([a, b], lambda a, b: ops.matmul(a, b, **attributes)),
        ([a], lambda a: ops.matmul(a, b, **attributes)),
        ([b], lambda b: ops.matmul(a, b, **attributes)),
    )


def make_pool_case(rng):
    kernel, dtype = pick_sizes(rng, 2, 5), pick(rng, "int8", "uint8", "int16", "float32")
    pad = tuple(int(rng.integers(k)) * pick(rng, 0, 1) for k in kernel for _ in range(2))
    x = make_array(
        rng,
        (pick(rng, 1, 2), *pick_sizes(rng, 2, 12, 5), _pick_channel_count(rng)),
        dtype,
        edges=True,
    )
    attributes = {"kernel": kernel, "stride": pick_sizes(rng, 2, 3), "pad": pad}
    if pick(rng, True, False):
        attributes["nan_mode"] = pick(rng, "propagate", "ignore")
        return [x], lambda x: ops.max_pool2d(x, **attributes)
    attributes |= {
        "input_zp": pick_zero_point(rng, dtype),
        "output_zp": pick_zero_point(rng, dtype),
    }
    attributes["rounding"] = pick(rng, "reciprocal", "half_away")
    return [make_array(rng, x.shape, dtype)], lambda x: ops.avg_pool2d(x, **attributes)


def make_resize_case(rng):
    x = make_array(
        rng,
        (*pick_sizes(rng, 3, 5, 2), _pick_channel_count(rng)),
        pick(rng, "int8", "int16", "float32"),
    )
    attributes = {
        "scale": pick_sizes(rng, 4, 6),
        "offset": pick_sizes(rng, 2, 0, -2),
        "border": pick_sizes(rng, 2, 2, 0),
    }
    attributes["mode"] = pick(rng, "nearest", "bilinear")
    return [x], lambda x: ops.resize(x, **attributes)


def _pick_shape(rng):
    return (*pick_sizes(rng, pick(rng, 0, 1, 2, 3), 5), _pick_channel_count(rng))


def make_reduction_case(rng):
    name = pick(rng, "sum", "product", "max", "min", "all", "any", "argmax", "argmax", "cumsum")
    dtype = "bool" if name in ("all", "any") else pick(rng, *INTEGERS, *FLOATS * 4)
    takes_nan = name in ("max", "min", "argmax")
    x = make_array(
        rng, rng.permutation(_pick_shape(rng)), dtype, takes_nan and pick(rng, True, False)
    )
    attributes = {"axis": int(rng.integers(x.ndim))}
    if takes_nan:
        attributes["nan_mode"] = pick(rng, "propagate", "ignore")
    op = getattr(ops, name, None) or getattr(ops, f"reduce_{name}")
    return [x], lambda x: op(x, **attributes)


_UNARY = {
    "abs negate": INTEGERS + FLOATS,
    "ceil floor round cos sin exp log sqrt rsqrt reciprocal sigmoid tanh erf": FLOATS,
    "clz": ["int32", "uint32"],
    "bitwise_not": INTEGERS,
    "logical_not": ["bool"],
}
_BINARY = {
    "add sub mul fmod maximum minimum equal greater greater_equal": INTEGERS + FLOATS * 2,
    "div pow atan2": FLOATS,
    "intdiv bitwise_and bitwise_or bitwise_xor": INTEGERS,
    "logical_left_shift logical_right_shift arithmetic_right_shift": INTEGERS,
    "logical_and logical_or logical_xor": ["bool"],
}
ELEMENTWISE = [
    (name, dtype, count)
    for count, table in enumerate((_UNARY, _BINARY), 1)
    for names, dtypes in table.items()
    for name in names.split()
    for dtype in dict.fromkeys(dtypes)
]


def make_elementwise_case(rng, op_case=None):
    name, dtype, count = op_case or pick(rng, *ELEMENTWISE)
    shape, attributes = _pick_shape(rng), {}
    other = pick(rng, shape, shape, (), tuple(pick(rng, 1, n) for n in shape))
    arrays = [make_array(rng, each, dtype, edges=True) for each in (shape, other)[:count]]
    if name in ("intdiv", "fmod") and dtype in INTEGERS:
        arrays[1][arrays[1] == 0] = 5
    if name in ("maximum", "minimum"):
        attributes = {"nan_mode": pick(rng, "propagate", "ignore")}
    if name == "arithmetic_right_shift":
        attributes = {"round": pick(rng, True, False)}
    if name == "mul" and dtype == "int32":
        attributes = {"shift": pick(rng, 0, 1, 31, 63)}
    constants = arrays[1:] if pick(rng, True, False) else []
    op = getattr(ops, name)
    return arrays[: count - len(constants)], lambda *values: op(*values, *constants, **attributes)


def make_conversion_case(rng):
    shape, kind = (
        _pick_shape(rng),
        pick(rng, "cast", "cast", "quantize", "dequantize", "table", "clamp"),
    )
    every, stored = [*INTEGERS, *FLOATS * 3, "bool"], pick(rng, *INTEGERS[:6])
    x, dtype = make_array(rng, shape, pick(rng, *every), edges=True), pick(rng, *every)
    if kind == "cast":
        return [x], lambda x: ops.cast(x, dtype=dtype)
    if kind == "table":
        x = make_array(rng, shape, pick(rng, "int8", "uint8", "int16"), edges=True)
        table = make_array(rng, 513, "int16") if x.dtype == "int16" else make_array(rng, 256, dtype)
        return [x, table], ops.table
    real = make_array(rng, shape, "float32", edges=True)
    if kind == "clamp":
        attributes = {"min_val": -1, "max_val": 2, "nan_mode": pick(rng, "propagate", "ignore")}
        return [real], lambda x: ops.clamp(x, **attributes)
    axis = int(rng.integers(len(shape)))
    scale = pick(rng, 1.0, 0.25, rng.uniform(0.01, 1, shape[axis]))
    attributes = {"scale": scale, "zero_point": pick_zero_point(rng, stored), "axis": axis}
    if kind == "dequantize":
        return [make_array(rng, shape, stored)], lambda x: ops.dequantize(x, **attributes)
    attributes |= {"dtype": stored, "rounding": pick(rng, "half_even", "half_away")}
    return [real], lambda x: ops.quantize(x, **attributes)


def make_rescale_case(rng):
    source, dtype = (pick(rng, *INTEGERS[:5], "int8", "int32") for _ in range(2))
    x = make_array(rng, _pick_shape(rng), pick(rng, source, source, "int64"), edges=True)
    x = x >> 33 if x.dtype == "int64" else x >> pick(rng, 0, 0, 14) * (x.itemsize == 4)
    channels, middle = pick(rng, (), x.shape[-1:]), pick(rng, 4, 20, 31, 33, 40, 59)
    attributes = {
        # A power of two makes exact halves, where the roundings differ.
        "multiplier": pick(
            rng, rng.integers(0, 2**31, channels), np.full(channels, 2**30)
        ).tolist(),
        "shift": rng.integers(middle - 3, middle + 4, channels).tolist(),
        "input_zp": pick_zero_point(rng, x.dtype) if x.itemsize < 4 else 0,
        "output_zp": pick_zero_point(rng, dtype),
        "rounding": pick(rng, "single", "double", "double", "half_even"),
    }
    return [x], lambda x: ops.rescale(x, dtype=dtype, **attributes)


def make_quantized_add_case(rng, real_scales=False):
    """Return TFLite's quantized ADD or SUB. Round scales give ties, which no affine fit matches."""
    dtype, combine = pick(rng, "int8", "uint8"), pick(rng, ops.add, ops.add, ops.sub)
    shape = (130, pick(rng, 16, 24, 70))
    arrays = [
        make_array(rng, each, dtype) for each in (shape, pick(rng, shape, shape, (1, shape[1])))
    ]
    scales = rng.uniform(0.05, 0.5, 3)
    scales = scales if real_scales else pick(rng, scales, scales, (0.5, 0.25, 0.5))
    zeros = [pick_zero_point(rng, dtype) for _ in scales]
    clamp_min = pick(rng, get_dtype_range(arrays[0].dtype)[0], zeros[2])

    def apply_rescale(x, factor, dtype="int32", **attributes):
        multiplier, shift = quantize_multiplier(factor)
        attributes |= {"multiplier": multiplier, "shift": shift, "rounding": "double"}
        return ops.rescale(x, dtype=dtype, **attributes)

    def stage(*inputs):
        terms = zip(inputs, zeros, scales, strict=False)
        total = combine(
            *(apply_rescale(apply_rescale(x, 2**20, input_zp=z), by) for x, z, by in terms)
        )
        result = apply_rescale(total, 2**-20 / scales[2], dtype, output_zp=zeros[2])
        return ops.clamp(result, min_val=clamp_min, max_val=get_dtype_range(result.dtype)[1])

    return arrays, stage


def _apply_random_movement(rng, x):
    rank, axis = x.ndim, int(rng.integers(x.ndim))
    start = [int(rng.integers(n)) for n in x.shape]
    step = [pick(rng, 1, 1, 2, -1) for _ in start]
    size = [len(range(n)[a::by]) for n, a, by in zip(x.shape, start, step, strict=True)]
    other = make_array(rng, [pick(rng, 1, n) for n in x.shape], x.dtype)
    return pick(
        rng,
        lambda: ops.transpose(x, perms=rng.permutation(rank).tolist()),
        lambda: ops.reshape(x, shape=rng.permutation(x.shape).tolist()),
        lambda: ops.reverse(x, axis=axis),
        lambda: ops.slice(x, start=start, size=size, step=step),
        lambda: ops.tile(x, multiples=[1 + (i == axis) for i in range(rank)]),
        lambda: ops.pad(x, padding=[pick_sizes(rng, 2, 1, 0) for _ in start], value=3),
        lambda: ops.concat(x, ops.negate(x), axis=axis),
        lambda: ops.add(x, other),
        lambda: ops.maximum(x, ops.reduce_min(ops.add(x, other), axis=axis)),
        lambda: ops.add(x, ops.reshape(ops.reverse(x, axis=axis), shape=x.shape)),
    )()


def make_movement_case(rng):
    """Return a chain of data movement and arithmetic ops, which may include matmuls."""

    def build_chain(x):
        for _ in range(pick(rng, 1, 2, 4, 6)):
            if x.dtype == "int32" and x.ndim > 1 and pick(rng, True, False, False):
                x = ops.matmul(x, make_array(rng, (*[1] * (x.ndim - 2), x.shape[-1], 12), "int32"))
            x = _apply_random_movement(rng, x)
        return x

    shape = pick(rng, _pick_shape(rng), (*pick_sizes(rng, 3, 12, 6), pick(rng, 2, 3, 8)))
    return [
        make_array(rng, shape, pick(rng, "int8", "int16", "int32", "int32", "int64"))
    ], build_chain


def make_transpose_case(rng):
    shape = [pick(rng, 2, 3, 4, 8, 16, *pick_sizes(rng, 3, 40)) for _ in range(pick(rng, 2, 3, 3))]
    x, perms = make_array(rng, shape, pick(rng, *INTEGERS, *FLOATS)), rng.permutation(len(shape))
    after = pick(rng, ops.negate, lambda y: y)
    return [x], lambda x: after(ops.transpose(ops.reverse(x, axis=0), perms=perms.tolist()))


def make_indexing_case(rng):
    batch, count, index_count = pick_sizes(rng, 3, 20)
    values = make_array(
        rng, (batch, count, pick(rng, 1, _pick_channel_count(rng))), pick(rng, "int8", "float32")
    )
    indices = rng.integers(count, size=(batch, index_count)).astype(pick(rng, "int32", "int64"))
    rows = make_array(rng, (batch, index_count, values.shape[2]), values.dtype)
    return pick(
        rng,
        ([values, indices], lambda v, i: ops.add(ops.gather(v, i), rows)),
        ([values], lambda v: ops.gather(v, indices)),
        ([values, indices, rows], ops.scatter),
    )


CASE_GENERATORS = [
    *(
        make_conv2d_case,
        make_winograd_case,
        make_few_channels_case,
        make_pointwise_case,
        make_depthwise_case,
        make_conv3d_case,
        make_transpose_conv_case,
    ),
    *(
        make_matmul_case,
        make_pool_case,
        make_resize_case,
        make_reduction_case,
        make_elementwise_case,
        make_conversion_case,
        make_rescale_case,
        make_quantized_add_case,
        make_movement_case,
    ),
    *(make_transpose_case, make_indexing_case, make_small_image_case, make_tiny_image_case),
]
