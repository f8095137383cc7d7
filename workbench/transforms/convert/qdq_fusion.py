"""Fuses dequantize → op → quantize to one integer op, where TFLite's kernel is within a step."""

import math

import numpy as np

from workbench.core.dtypes import INT8, INT16, INT32, INT64, UINT8, get_dtype_range
from workbench.graph import Quantization
from workbench.transforms.convert import terms, windows
from workbench.transforms.convert.lifting import dequantize, quantize, reinterpret
from workbench.transforms.convert.scales import get_builtin_quantization, get_stated_quantization
from workbench.transforms.convert.simplification import hoist_above_view
from workbench.transforms.convert.terms import (
    SCALE_PRESERVING_OPS,
    VIEWS,
    RuleSet,
    Term,
    TermGraph,
    get_scalar,
    make_constant,
)

_WEIGHTED_OPS = ("conv2d", "depthwise_conv2d", "transpose_conv2d")
_RESCALING_OPS = (
    *("add", "sub", "mul", "matmul", "mean", "reduce_sum"),
    *("prelu", "hard_swish", "elu", "abs"),
)
_AVERAGING_OPS = ("avg_pool2d", "resize_bilinear")
_INT16_OPS = (*_WEIGHTED_OPS, "add", "sub", "mul", "mean", "avg_pool2d")
# The scale and the zero point, above the type's minimum, that a kernel's 8-bit output must have.
_FIXED_OUTPUTS = {"sigmoid": (1 / 256, 0), "softmax": (1 / 256, 0), "tanh": (1 / 128, 128)}
# A result that is rounded twice is within a step if the first scale is at most this much coarser.
_MAX_INTERMEDIATE_SCALE_RATIO = 1.5
_MIN_SCALE_AFTER_INT16 = 2**-10  # the int16 LOGISTIC and TANH are within half of this
_MAX_CONSTANT_ERROR_STEPS = 0.4

fuse_qdq = RuleSet()


def _get_quantized_operand(real: Term) -> Term | None:
    stated = get_builtin_quantization(real) if real.op == "dequantize" else None
    return reinterpret(real.inputs[0], stated) if stated else None


def _requantize(x: Term, dtype: np.dtype, quantization: Quantization) -> Term:
    if x.dtype == dtype and reinterpret(x, quantization) is x:
        return x
    if x.data is not None and x.quantization:
        real = x.quantization.dequantize(x.data)
        return make_constant(quantization.quantize(real, dtype), quantization=quantization)
    return Term("requantize", (x,), x.shape, dtype, quantization=quantization)


@fuse_qdq.register("dequantize")
def _reinterpret_operand(term: Term) -> Term | None:
    x = _get_quantized_operand(term)
    return term.derive(x) if x and x is not term.inputs[0] else None


@fuse_qdq.register("concat", "maximum", "minimum")
def _unify_operands(term: Term) -> Term | None:
    if not term.quantization:
        return None
    inputs = [reinterpret(x, term.quantization) for x in term.inputs]
    return None if inputs == list(term.inputs) else term.derive(*inputs)


@fuse_qdq.register(*VIEWS)
def _sink_dequantize(term: Term) -> Term | None:
    x = _get_quantized_operand(term.inputs[0])
    if not (x and x.quantization):
        return None
    return dequantize(Term(term.op, (x,), term.shape, x.dtype, term.attributes), x.quantization)


@fuse_qdq.register("quantize")
def _fuse_with_producer(term: Term) -> Term | None:
    (real,), output = term.inputs, get_builtin_quantization(term)
    if output is None:
        return None
    term.quantization = output
    if x := _get_quantized_operand(real):
        return _requantize(x, term.dtype, output)
    if real.use_count > 1:
        return None
    if real.op == "clamp":
        bounds = np.array([real.attributes["min_val"], real.attributes["max_val"]])
        low, high = output.quantize(bounds, term.dtype).tolist()
        unclamped = quantize(real.inputs[0], term.dtype, output)
        return terms.apply_elementwise("clamp", unclamped, min_val=low, max_val=high)
    if real.op in VIEWS:
        return hoist_above_view(term)
    if real.op in SCALE_PRESERVING_OPS:
        return _fuse_data_movement(real, term.dtype, output)
    if not (real.inputs and (term.dtype != INT16 or real.op in _INT16_OPS)):
        return None
    if real.op in _WEIGHTED_OPS:
        return _fuse_weighted_op(real, term.dtype, output)
    return _fuse_arithmetic(real, term.dtype, output) or _fuse_affine(real, term.dtype, output)


def _make_integer_op(real: Term, inputs: list[Term], dtype: np.dtype, output: Quantization) -> Term:
    fused = real.derive(*inputs)
    fused.dtype, fused.quantization = dtype, output
    fused.attributes["is_quantized"] = True
    return fused


def _is_same_width(dtype: np.dtype, other: np.dtype) -> bool:
    return dtype.itemsize == other.itemsize


def _fuse_data_movement(real: Term, dtype: np.dtype, output: Quantization) -> Term | None:
    if not any(map(_get_quantized_operand, real.data_inputs)):
        return None
    inputs = [
        make_constant(output.quantize(x.data, dtype), quantization=output)
        if x.data is not None
        else quantize(x, dtype, output)
        for x in real.data_inputs
    ]
    fused = _make_integer_op(real, [*inputs, *real.inputs[len(inputs) :]], dtype, output)
    if real.op == "pad":
        fused.attributes["value"] = output.quantize(
            np.array(real.attributes["value"]), dtype
        ).item()
    return fused


def _fuse_weighted_op(real: Term, dtype: np.dtype, output: Quantization) -> Term | None:
    x = _get_quantized_operand(real.inputs[0])
    if not (x and _is_same_width(x.dtype, dtype) and real.inputs[1].op == "dequantize"):
        return None
    constants = []
    bias_dtype = INT64 if dtype == INT16 else INT32
    for operand, expected_dtype in zip(real.inputs[1:], (INT8, bias_dtype), strict=True):
        stored = operand.inputs[0] if operand.op == "dequantize" else operand
        if stored.data is None or stored.dtype != expected_dtype:
            return None
        constants.append(make_constant(stored.data, quantization=get_stated_quantization(operand)))
    return _make_integer_op(real, [x, *constants], dtype, output)


def _fuse_arithmetic(real: Term, dtype: np.dtype, output: Quantization) -> Term | None:
    if real.op not in (*_RESCALING_OPS, *_AVERAGING_OPS, *_FIXED_OUTPUTS):
        return None
    operands = list(map(_get_quantized_operand, real.inputs))
    x = next(filter(None, operands), None)
    if not (x and x.quantization and _is_same_width(x.dtype, dtype)):
        return None
    for index, operand in enumerate(real.inputs):
        if real.op == "prelu" and index and (get_scalar(operand) or 0) > 0:
            operands[index] = operand  # LEAKY_RELU holds it as a float
        elif operand.data is not None and real.op != "matmul":
            operands[index] = _quantize_constant(operand.data, real.op, x, output)
    if None in operands:
        return None
    own_output = output
    if real.op in _FIXED_OUTPUTS:
        scale, offset = _FIXED_OUTPUTS[real.op]
        own_output = Quantization.create(scale, get_dtype_range(dtype)[0] + offset)
    elif real.op in _AVERAGING_OPS:
        own_output = x.quantization
        if x.dtype != dtype or not windows.has_exact_integer_kernel(real):
            return None
    if own_output.scale > _MAX_INTERMEDIATE_SCALE_RATIO * output.scale:
        if real.op not in ("sigmoid", "tanh") or output.scale < _MIN_SCALE_AFTER_INT16:
            return None
        wide = _requantize(x, INT16, Quantization.create(2**-12))
        return _requantize(
            _make_integer_op(real, [wide], INT16, Quantization.create(2**-15)), dtype, output
        )
    fused = _make_integer_op(real, list(filter(None, operands)), dtype, own_output)
    return _requantize(fused, dtype, output)


def _fuse_affine(real: Term, dtype: np.dtype, output: Quantization) -> Term | None:
    """Write `x × a + b`, such as a batch normalization, as a 1×1 depthwise convolution.

    Its scale for each channel holds `a` exactly, which the constant of a MUL could not.
    """
    constants, operand = {"add": np.zeros(()), "mul": np.ones(())}, real
    for op in constants:
        if operand.op == op and (values := operand.inputs[1].data) is not None:
            constants[op], operand = values, operand.inputs[0]
    x = _get_quantized_operand(operand)
    offsets, factors = np.broadcast_arrays(*constants.values())
    axes = [axis for axis, size in enumerate(factors.shape) if size > 1] or [len(real.shape) - 1]
    if not (x and x.quantization and x.dtype.itemsize == 1 and x.shape == real.shape != ()):
        return None
    if len(axes) > 1 or not (np.isfinite(offsets).all() and np.isfinite(factors).all()):
        return None
    perms = sorted(range(len(x.shape)), key=axes.__contains__)
    moved = terms.transpose(x, perms)
    offsets, factors = (np.broadcast_to(c.ravel(), moved.shape[-1:]) for c in (offsets, factors))
    scales = np.maximum(np.abs(factors) / 127, np.abs(offsets) / x.quantization.scale / 2**30)
    scales = np.maximum(scales, output.scale / x.quantization.scale / 2**30)
    weight, bias = (
        Quantization.create(scales, 0, 3),
        Quantization.create(scales * x.quantization.scale),
    )
    inner_shape = (1, 1, *moved.shape)[-3:]
    image = terms.reshape(moved, (math.prod(moved.shape[:-3]), *inner_shape))
    inputs = [
        image,
        make_constant(weight.quantize(factors.reshape(1, 1, 1, -1), INT8), quantization=weight),
        make_constant(bias.quantize(offsets, INT32), quantization=bias),
    ]
    window = {"pad": (0,) * 4, "stride": (1, 1), "dilation": (1, 1)}
    layer = Term("depthwise_conv2d", (), image.shape, dtype, window, origin=real.origin)
    result = terms.reshape(_make_integer_op(layer, inputs, dtype, output), moved.shape)
    return terms.transpose(result, np.argsort(perms).tolist())


def _quantize_constant(values: np.ndarray, op: str, x: Term, output: Quantization) -> Term | None:
    """Quantize an operand of `op` that lowering has folded, if that hardly changes the result."""
    assert x.quantization is not None
    low, high = get_dtype_range(x.dtype)
    first, last = min(float(values.min()), 0), max(float(values.max()), 0)
    if not (math.isfinite(last - first) and last > first):
        return None
    scale = (last - first) / (high - low)
    quantization = Quantization.create(scale, round(low - first / scale))
    if x.dtype == INT16:
        quantization = Quantization.create(max(-first, last) / high)
    quantized = quantization.quantize(values, x.dtype)
    error = np.abs(quantization.dequantize(quantized) - values).max()
    if op in ("mul", "prelu"):
        error *= np.abs(x.quantization.dequantize(np.array([low, high]))).max()
    is_close = error <= _MAX_CONSTANT_ERROR_STEPS * output.scale
    return make_constant(quantized, quantization=quantization) if is_close else None


def convert_uint8_to_int8(graph: TermGraph) -> None:
    """Shift quantized uint8 terms to int8, as tflite-micro and Vela need. The interface stays."""
    quantized_ops = {*_WEIGHTED_OPS, *_RESCALING_OPS, *_AVERAGING_OPS, *_FIXED_OUTPUTS}
    quantized_ops |= {*SCALE_PRESERVING_OPS, "requantize", "reinterpret", "table"}
    shifted: set[Term] = set()

    def shift(term: Term, offset: int) -> Quantization:
        assert term.quantization is not None
        return Quantization.create(term.quantization.scale, term.quantization.zero_point + offset)

    def read_unsigned(x: Term) -> Term:
        if x not in shifted:
            return x
        return Term("requantize", (x,), x.shape, UINT8, {"is_final": True}, shift(x, 128))

    def read_signed(x: Term) -> Term:
        if x.dtype != UINT8 or not x.quantization:
            return x
        if x.data is not None:
            return make_constant((x.data ^ 128).view(INT8), quantization=shift(x, -128))
        return Term("requantize", (x,), x.shape, INT8, {"is_final": True}, shift(x, -128))

    def convert(term: Term) -> Term | None:
        if term.attributes.get("is_final") or term in shifted:
            return None
        if term.op == "dequantize" and term.inputs[0] in shifted:
            return term.derive(zero_point=term.attributes["zero_point"] - 128, is_final=True)
        if not (term.quantization and (term.op in quantized_ops or term.op == "quantize")):
            has_shifted_input = not shifted.isdisjoint(term.inputs)
            return term.derive(*map(read_unsigned, term.inputs)) if has_shifted_input else None
        inputs = tuple(map(read_signed, term.inputs))
        if term.dtype != UINT8:
            return None if inputs == term.inputs else term.derive(*inputs)
        signed = _make_integer_op(term, list(inputs), INT8, shift(term, -128))
        for name in signed.attributes.keys() & {"min_val", "max_val", "value", "zero_point"}:
            signed.attributes[name] -= 128
        shifted.add(signed)
        return signed

    graph.rewrite(convert)
    graph.outputs = list(map(read_unsigned, graph.outputs))
    graph.rewrite(lambda _: None)
