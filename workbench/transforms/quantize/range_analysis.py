"""Uses calibrated ranges to find tensors whose values no single scale can represent."""

from collections.abc import Set

import numpy as np

from workbench.graph import Graph, Op, Tensor
from workbench.transforms.quantize.calibration import Range, Ranges, get_range
from workbench.transforms.quantize.op_constraints import (
    AVERAGING_OPS,
    WEIGHTED_OPS,
    QuantizationRule,
    commutes_with_clipping,
    compute_scale,
    get_rule,
)
from workbench.transforms.quantize.weights import to_channel_rows

_MIN_SIGNAL_LSBS = 8  # a signal that spans fewer LSBs counts as erased
_MAX_NOISE_FRACTION = 1 / 32  # of a weighted op's output span, from rounding its input
_MASK_THRESHOLD = -9000.0  # attention masks are -10,000, -1e9, the lowest float or minus infinity
_SOFTMAX_OPS = ("SOFTMAX", "LOG_SOFTMAX")
_SLICING_OPS = {"GATHER", "GATHER_ND", "SLICE", "SPLIT", "SPLIT_V", "STRIDED_SLICE", "UNPACK"}
_MAXIMIZING_OPS = {"MAXIMUM", "MAX_POOL_2D", "REDUCE_MAX"}
# Against a constant, these pass the other operand through at its own magnitude.
_UNIT_GAIN_OPS = {"ADD", "SUB", "MAXIMUM", "MINIMUM", "SELECT", "SELECT_V2"}


def exclude_sentinels(graph: Graph, ranges: Ranges) -> Ranges:
    """Return `ranges` without the joined constants that later ops discard.

    A -FLT_MAX pad before a max pool then saturates to the lowest integer, with the same result.
    """
    data_ranges, narrowed, consumers = dict(ranges), dict(ranges), graph.get_consumers()
    ops = [op for op in graph.ops if commutes_with_clipping(op) and op.outputs[0] in ranges]
    for op in ops:
        if sources := [data_ranges[tensor] for tensor in op.operands if tensor in ranges]:
            data_ranges[op.outputs[0]] = _merge_ranges(sources)
    clipping_ops = set(ops)
    for op in reversed(ops):
        tensor = op.outputs[0]
        if tensor not in graph.outputs and clipping_ops.issuperset(consumers[tensor]):
            required = [narrowed[consumer.outputs[0]] for consumer in consumers[tensor]]
            low, high = _merge_ranges([data_ranges[tensor], *required])
            narrowed[tensor] = max(ranges[tensor][0], low), min(ranges[tensor][1], high)
    return narrowed


def find_masked_logits(graph: Graph, ranges: Ranges) -> set[Tensor]:
    """Return the masked logits of each softmax, and the masked tensors that they are made from.

    A mask counts even if it hid nothing in the samples: it is then a large negative constant, or
    an addend that was always zero.
    """
    masked = {tensor for tensor in graph.tensors if _is_mask(get_range(tensor, ranges))}
    masked |= _find_zero_addends(graph, ranges)
    for op in graph.ops:
        is_elementwise = op.type in _UNIT_GAIN_OPS or op.type in ("MUL", "FILL")
        propagates = (is_elementwise or _is_data_movement(op)) and op.type not in _MAXIMIZING_OPS
        if propagates and not masked.isdisjoint(op.operands):
            masked.update(op.outputs)
    logits = {op.operands[0] for op in graph.ops if op.type in _SOFTMAX_OPS} & masked
    for op in reversed(graph.ops):
        if not logits.isdisjoint(op.outputs):
            logits.update(t for t in op.operands if t in masked and not t.is_constant)
    return logits


def get_mask_input_ranges(graph: Graph, ranges: Ranges, masked: Set[Tensor]) -> Ranges:
    """Return a range that holds a mask value, for each mask input that was always zero."""
    inputs = (tensor for tensor in graph.inputs if tensor in masked)
    return {tensor: (_MASK_THRESHOLD, 0.0) for tensor in inputs if ranges.get(tensor) == (0, 0)}


def find_probabilities(graph: Graph) -> set[Tensor]:
    """Return the tensors that hold softmax or logistic results, whose full span is 1."""
    probabilities: set[Tensor] = set()
    for op in graph.ops:
        if (
            op.type in ("SOFTMAX", "LOGISTIC")
            or (_is_data_movement(op) and not probabilities.isdisjoint(op.operands))
            or (op.type == "MUL" and probabilities.issuperset(op.operands))
        ):
            probabilities.update(op.outputs)
    return probabilities


def find_mixed_tensors(graph: Graph, ranges: Ranges, dtype: np.dtype) -> dict[Tensor, Op]:
    """Return the tensors whose scale would erase a signal that is needed later.

    Each maps to the op that mixes that signal with far larger values, or slices it from them.
    """
    probabilities, consumers = find_probabilities(graph), graph.get_consumers()
    constants = {tensor for tensor in graph.tensors if tensor.is_constant}
    spans = {t: max(high - low, float(t in probabilities)) for t, (low, high) in ranges.items()}
    finest_spans = dict(spans)  # of the smallest signal in each tensor
    mixed: dict[Tensor, Op] = {}

    def is_signal_erased(tensor: Tensor, span: float) -> bool:
        return 0 < span < _MIN_SIGNAL_LSBS * compute_scale(ranges[tensor], dtype)

    for op in graph.ops:
        outputs = [tensor for tensor in op.outputs if tensor in ranges]
        floats = [tensor for tensor in op.operands if tensor.dtype == np.float32]
        signals = [tensor for tensor in floats if tensor in ranges and tensor not in constants]
        if constants.issuperset(floats if op.type == "FILL" else op.operands):
            constants.update(outputs)
        elif op.type in _SLICING_OPS:
            for tensor in signals:
                if any(is_signal_erased(tensor, spans[output]) for output in outputs):
                    mixed.setdefault(tensor, op)
        elif outputs and _has_separate_signals(op, constants, ranges):
            output = outputs[0]
            candidates = (finest_spans[tensor] for tensor in (output, *signals))
            finest_spans[output] = min(filter(None, candidates), default=0.0)
            if is_signal_erased(output, finest_spans[output]):
                mixed[output] = next((mixed[t] for t in signals if t in mixed), op)

    def needs_signal(op: Op, tensor: Tensor) -> bool:
        if op.type in WEIGHTED_OPS:
            return _is_rounding_amplified(op, compute_scale(ranges[tensor], dtype), spans)
        if _is_data_movement(op) and op.outputs[0] in unneeded:
            return False
        return op.type != "SHAPE"

    unneeded: set[Tensor] = set()
    for tensor in (t for op in reversed(graph.ops) for t in op.outputs if t in mixed):
        is_needed = any(needs_signal(op, tensor) for op in consumers[tensor])
        if not is_needed and tensor not in graph.outputs:
            unneeded.add(tensor)
    return {tensor: op for tensor, op in mixed.items() if tensor not in unneeded}


def find_adjacent_ops(graph: Graph, tensors: Set[Tensor]) -> set[Op]:
    """Return the ops that read or write `tensors`."""
    return {op for op in graph.ops if not tensors.isdisjoint((*op.operands, *op.outputs))}


def _has_separate_signals(op: Op, constants: Set[Tensor], ranges: Ranges) -> bool:
    """Return whether each non-constant operand is a separate signal in the output.

    In a sum or a maximum of two non-constant tensors, a small one is negligible in float too.
    """
    if op.type not in _UNIT_GAIN_OPS:
        return _is_data_movement(op) and op.type not in AVERAGING_OPS
    floats = (tensor for tensor in op.operands if tensor.dtype == np.float32)
    return any(tensor in constants or _is_mask(get_range(tensor, ranges)) for tensor in floats)


def _is_rounding_amplified(op: Op, input_scale: float, spans: dict[Tensor, float]) -> bool:
    """Return whether the weights of `op` amplify input rounding error beyond the noise limit."""
    weights = op.operands[1].data
    if weights is None:
        return True
    rows = to_channel_rows(op, weights)
    noise = input_scale / 12**0.5 * float(np.linalg.norm(rows, axis=1).max(initial=0))
    return not noise <= _MAX_NOISE_FRACTION * spans.get(op.outputs[0], 0.0) < np.inf


def _find_zero_addends(graph: Graph, ranges: Ranges) -> set[Tensor]:
    """Return the operands of an ADD that were always zero, and the tensors they were moved from."""
    zeros = {tensor for tensor, bounds in ranges.items() if bounds == (0, 0)}
    addends: set[Tensor] = set()
    for op in reversed(graph.ops):
        if op.type == "ADD" or (_is_data_movement(op) and not addends.isdisjoint(op.outputs)):
            addends |= zeros.intersection(op.operands)
    return addends


def _is_data_movement(op: Op) -> bool:
    return get_rule(op) in (QuantizationRule.KEEPS, QuantizationRule.JOINS)


def _is_mask(bounds: Range) -> bool:
    return bounds[0] <= _MASK_THRESHOLD and bounds[1] < -bounds[0] / 10


def _merge_ranges(ranges: list[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)
