"""Builds the quantized network for one choice of precisions."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.errors import InputError, prefix_errors
from workbench.graph import Graph, Network, Op, Tensor
from workbench.targets.problems import find_problems
from workbench.targets.target import Target
from workbench.transforms.quantize.calibration import CalibratedNetwork, Ranges
from workbench.transforms.quantize.channel_factors import write_channel_factors
from workbench.transforms.quantize.decomposition import decompose_ops
from workbench.transforms.quantize.op_constraints import (
    has_quantized_form,
    is_float,
    propagate_shared_ranges,
)
from workbench.transforms.quantize.options import Precisions
from workbench.transforms.quantize.range_analysis import (
    exclude_sentinels,
    find_adjacent_ops,
    find_masked_logits,
    find_mixed_tensors,
    get_mask_input_ranges,
)
from workbench.transforms.quantize.rewriter import QuantizationRewriter
from workbench.utils.messages import format_option


class QuantizedNetwork(NamedTuple):
    """A quantized network, and how it corresponds to its source.

    Attributes:
        network: The result.
        tensor_map: For each activation of the source, the tensor that holds it.
        source_indices: For each op of the result, the index of the op that it came from, or -1.
    """

    network: Network
    tensor_map: dict[Tensor, Tensor]
    source_indices: list[int]


def exclude_unquantizable_ops(
    calibrated: CalibratedNetwork, precisions: Precisions
) -> tuple[Precisions, dict[str, list[Op]]]:
    """Leave in float each op that cannot take its requested type.

    Returns:
        The new precisions, and those ops by the reason, which continues "Left in float, ".

    Raises:
        InputError: Quantization would erase part of an input or output.
    """
    graph = calibrated.network.main
    ranges = exclude_sentinels(graph, calibrated.ranges)
    dtypes = {op: dtype for op in graph.ops if (dtype := precisions.get_dtype(op)) is not None}
    mixed = {
        dtype: find_mixed_tensors(graph, ranges, dtype)
        for dtype in {precisions.default_dtype, *dtypes.values()}
    }
    if not precisions.float_io:
        _require_quantizable_io(graph, mixed, ranges, precisions)
    masking_ops = find_adjacent_ops(graph, find_masked_logits(graph, ranges))
    mixing_ops = {dtype: find_adjacent_ops(graph, mixed[dtype].keys()) for dtype in mixed}
    op_dtypes, reasons = dict(precisions.op_dtypes), defaultdict(list)
    for op, dtype in dtypes.items():
        if not has_quantized_form(op, dtype):
            reason = f"with no {dtype} form"
        elif op in masking_ops:
            reason = "where an attention mask is applied"
        elif op in mixing_ops[dtype]:
            reason = f"where no {dtype} scale holds both large and small values"
        else:
            continue
        op_dtypes[op.index] = None
        if is_float(op):
            reasons[reason].append(op)
    return replace(precisions, op_dtypes=op_dtypes), dict(reasons)


def build_network(calibrated: CalibratedNetwork, precisions: Precisions) -> QuantizedNetwork:
    """Quantize `calibrated`. `precisions` must come from `exclude_unquantizable_ops`."""
    source = calibrated.network.main
    ranges = exclude_sentinels(source, calibrated.ranges)
    ranges |= get_mask_input_ranges(source, ranges, find_masked_logits(source, ranges))
    graph, ranges = decompose_ops(source, ranges, precisions.get_dtype)
    quantized_ops = {op for op in graph.ops if precisions.get_dtype(op) is not None}
    ranges = propagate_shared_ranges(graph, quantized_ops, ranges)
    rewriter = QuantizationRewriter(replace(calibrated, ranges=ranges))
    io_dtypes = {} if precisions.float_io else _select_io_dtypes(source, precisions)
    inputs = [rewriter.add_input(tensor, io_dtypes.get(tensor)) for tensor in graph.inputs]
    for op in graph.ops:
        if (dtype := precisions.get_dtype(op)) is None:
            results = rewriter.add_float_op(op)
        else:
            with prefix_errors(precisions.get_source_op(op)):
                results = rewriter.add_quantized_op(op, dtype, precisions.get_weight_bits(op))
        rewriter.set_variants(op.outputs, results)
    outputs = [rewriter.add_output(tensor, io_dtypes.get(tensor)) for tensor in graph.outputs]
    tensor_map = rewriter.get_tensor_map() | dict(zip(graph.outputs, outputs, strict=True))
    source_indices = rewriter.get_source_indices()
    network = rewriter.finalize(inputs, outputs)
    write_channel_factors(network, rewriter.get_variant_factors())
    return QuantizedNetwork(network, tensor_map, source_indices)


def find_failing_ops(quantized: QuantizedNetwork, target: Target | None) -> set[int]:
    """Return the source indices of the ops that fail on `target`, or on any CPU if it is None."""
    return {
        quantized.source_indices[problem.op.index]
        for problem in find_problems(quantized.network, target)
        if problem.op and problem.is_blocking and not problem.graph_index
    }


def exclude_unsupported_int4(
    calibrated: CalibratedNetwork, precisions: Precisions, target: Target | None
) -> Precisions:
    """Return `precisions` with int8 weights wherever `target` has no working int4 kernel."""
    if not precisions.int4_ops:
        return precisions
    if target and target.npu:  # Vela takes only 8-bit weights, and leaves other ops on the CPU
        return replace(precisions, int4_ops=frozenset())
    quantized = build_network(calibrated, exclude_unquantizable_ops(calibrated, precisions)[0])
    return replace(precisions, int4_ops=precisions.int4_ops - find_failing_ops(quantized, target))


def _select_io_dtypes(graph: Graph, precisions: Precisions) -> dict[Tensor, np.dtype]:
    """Give each input and output the widest type of the quantized ops that read or write it."""
    consumers, producers = graph.get_consumers(), graph.get_producers()
    dtypes = {}
    for tensor in (*graph.inputs, *graph.outputs):
        ops = [producers[tensor]] if tensor in producers else consumers[tensor]
        candidates = [dtype for op in ops if (dtype := precisions.get_dtype(op)) is not None]
        dtypes[tensor] = max(candidates, default=precisions.default_dtype)
    return dtypes


def _require_quantizable_io(
    graph: Graph, mixed: dict[np.dtype, dict[Tensor, Op]], ranges: Ranges, precisions: Precisions
) -> None:
    """Raise InputError if an input or output is in `mixed`, as it cannot stay in float."""
    for tensor, dtype in _select_io_dtypes(graph, precisions).items():
        if op := mixed[dtype].get(tensor):
            (low, high), role = ranges[tensor], "input" if tensor in graph.inputs else "output"
            raise InputError(
                f"{precisions.get_source_op(op)} gives a small signal the scale of {role} "
                f"{tensor.name}, which spans {low:.4g} to {high:.4g}, so {dtype} would erase that "
                f"signal. Pass {format_option('float_io', True)} to keep it in float, or make it a "
                f"separate {role}."
            )
