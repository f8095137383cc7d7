"""Instruments a network so that boolean inputs switch parts of it from float to quantized.

Any combination then runs with a single compilation.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.errors import prefix_errors
from workbench.graph import Op, Tensor
from workbench.transforms.quantize.builder import QuantizedNetwork
from workbench.transforms.quantize.calibration import CalibratedNetwork
from workbench.transforms.quantize.op_constraints import select_rule
from workbench.transforms.quantize.options import Precisions
from workbench.transforms.quantize.range_analysis import (
    exclude_sentinels,
    find_adjacent_ops,
    find_masked_logits,
    find_mixed_tensors,
)
from workbench.transforms.quantize.rewriter import QuantizationRewriter


def insert_op_switches(
    calibrated: CalibratedNetwork, precisions: Precisions
) -> tuple[QuantizedNetwork, list[Op]]:
    """Return the network with one more bool input per returned op, which quantizes that op."""
    graph = calibrated.network.main
    ranges = exclude_sentinels(graph, calibrated.ranges)
    rewriter = QuantizationRewriter(replace(calibrated, ranges=ranges))
    inputs = [rewriter.add_input(tensor, None) for tensor in graph.inputs]
    switches: dict[Op, Tensor] = {}
    mixed = find_mixed_tensors(graph, ranges, precisions.default_dtype)
    unbounded = {tensor for tensor in mixed if np.isinf(ranges[tensor]).any()}
    float_ops = find_adjacent_ops(graph, find_masked_logits(graph, ranges) | unbounded)
    for op in graph.ops:
        results, dtype = list(rewriter.add_float_op(op)), precisions.get_dtype(op)
        if dtype is not None and select_rule(op, dtype) and op not in float_ops:
            switch = switches[op] = _create_switch(op.index)
            with prefix_errors(precisions.get_source_op(op)):
                variants = rewriter.add_quantized_op(op, dtype, precisions.get_weight_bits(op))
            for position, variant in enumerate(variants):
                if variant.quantization:
                    variant = rewriter.add_conversion(variant, None)
                results[position] = rewriter.add_select(switch, variant, results[position])
        rewriter.set_variants(op.outputs, results)
    return _finalize(rewriter, calibrated, [*inputs, *switches.values()]), list(switches)


def insert_tensor_switches(
    calibrated: CalibratedNetwork, groups: Sequence[Sequence[Tensor]]
) -> QuantizedNetwork:
    """Return the network with one more bool input per group, which rounds its tensors to int8."""
    graph = calibrated.network.main
    ranges = exclude_sentinels(graph, calibrated.ranges)
    rewriter = QuantizationRewriter(replace(calibrated, ranges=ranges))
    switches = list(map(_create_switch, range(len(groups))))
    switch_by_tensor = {t: s for group, s in zip(groups, switches, strict=True) for t in group}

    def add_switches(tensors: list[Tensor], variants: list[Tensor]) -> None:
        for tensor, variant in zip(tensors, variants, strict=True):
            if switch := switch_by_tensor.get(tensor):
                encoding = rewriter.compute_encoding(tensor, np.dtype(np.int8))
                rounded = rewriter.add_conversion(rewriter.add_conversion(variant, encoding), None)
                variant = rewriter.add_select(switch, rounded, variant)
            rewriter.set_variants([tensor], [variant])

    inputs = [rewriter.add_input(tensor, None) for tensor in graph.inputs]
    add_switches(graph.inputs, inputs)
    for op in graph.ops:
        add_switches(op.outputs, rewriter.add_float_op(op))
    return _finalize(rewriter, calibrated, [*inputs, *switches])


def _create_switch(index: int) -> Tensor:
    return Tensor(0, f"switch_{index}", (), np.dtype(bool))


def _finalize(
    rewriter: QuantizationRewriter, calibrated: CalibratedNetwork, inputs: list[Tensor]
) -> QuantizedNetwork:
    outputs = [rewriter.add_output(tensor, None) for tensor in calibrated.network.main.outputs]
    tensor_map, source_indices = rewriter.get_tensor_map(), rewriter.get_source_indices()
    return QuantizedNetwork(rewriter.finalize(inputs, outputs), tensor_map, source_indices)
