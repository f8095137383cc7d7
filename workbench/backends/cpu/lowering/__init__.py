"""Lowers a core graph to the low-level IR, and finds the groups that need the reference backend."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from workbench.backends.cpu.codegen.opcodes import Opcode
from workbench.backends.cpu.codegen.targets import CodegenTarget
from workbench.backends.cpu.low_level_ir import FallbackAttributes, LowLevelBuilder
from workbench.backends.cpu.lowering import (
    conv_decomposition,
    conv_matmul,
    depthwise,
    elementwise,
    int8_strength_reduction,
    movement,
    pool_resize,
    reductions,
    requantization,
    top_k,
)
from workbench.backends.cpu.lowering.float16 import OPS_WITHOUT_WIDENING, with_float16_widening
from workbench.backends.cpu.lowering.lut_fusion import LutFuser
from workbench.backends.cpu.lowering.top_k import MAX_SORTED_COUNT
from workbench.core.dtypes import BOOLS, FLOAT16, FLOAT32, FLOAT64, INT64, INTEGERS, UINT64
from workbench.core.graph import CoreGraph, Group

_RULE_MODULES = (
    elementwise,
    pool_resize,
    movement,
    conv_decomposition,
    conv_matmul,
    depthwise,
    reductions,
    requantization,
    top_k,
)
RULES = {
    name: rule
    if module is movement or name in OPS_WITHOUT_WIDENING
    else with_float16_widening(rule)
    for module in _RULE_MODULES
    for name, rule in module.RULES.items()
}
_SUPPORTED_DTYPES = INTEGERS | BOOLS | {FLOAT16, FLOAT32, FLOAT64}
# Searching a layer's constants takes about a millisecond, and saves a tiny layer nanoseconds in
# each run. In a graph of many groups that adds up to seconds, so its tiny layers are not searched.
_MAX_FULLY_SEARCHED_GROUPS = 512
_MIN_SEARCHED_WORK = 16_000  # in MACs and output elements


def get_unsupported_reason(group: Group) -> str:
    """Return why no code is generated for `group`, or "" if it is supported."""
    for node in group.nodes:
        name, source = node.op.name, next((x.dtype for x in node.inputs if x is not None), None)
        if name not in RULES:
            return f"cpu has no kernel for {name}"
        if name == "pow" and node.output.dtype in INTEGERS:
            return "cpu has no kernel for powers of integers"
        if name == "argsort" and source in (INT64, UINT64, FLOAT64):
            return "cpu has no kernel that sorts 64-bit values"
        if name == "argsort" and node.output.shape[node.attributes["axis"]] > MAX_SORTED_COUNT:
            return f"cpu has no kernel that sorts more than {MAX_SORTED_COUNT} results"
        if name == "cast" and (source, node.output.dtype) == (FLOAT64, FLOAT16):
            return "cpu has no kernel that rounds float64 to float16"
        for operand in (*node.inputs, node.output):
            if operand is not None and operand.dtype not in _SUPPORTED_DTYPES:
                return f"cpu has no kernels for {operand.dtype}"
            if operand is not None and not operand.size:
                return "cpu has no kernels for an empty tensor"
    return ""


def _count_work(group: Group) -> int:
    return group.macs + sum(value.size for value in group.outputs)


def lower_graph(
    graph: CoreGraph,
    target: CodegenTarget,
    expects_finite: bool = True,
    thread_count: int = 1,
    finish_group: Callable[[LowLevelBuilder], None] | None = None,
    packed_weights: dict[Hashable, Any] | None = None,
) -> LowLevelBuilder:
    """Lower `graph`, and call `finish_group` after each group.

    `packed_weights` is a cache that lowerings of the same op, for other input shapes, may share.
    """
    builder = LowLevelBuilder(target, RULES, expects_finite, thread_count)
    if packed_weights is not None:
        builder.packed_weights = packed_weights
    for value in graph.inputs:
        builder.map_value(value)
    supported_groups = {group for group in graph.groups if not get_unsupported_reason(group)}
    lut_fuser = LutFuser(graph, supported_groups)
    is_huge_graph = len(graph.groups) > _MAX_FULLY_SEARCHED_GROUPS
    for group in graph.groups:
        builder.group = group
        builder.searches_constants = not is_huge_graph or _count_work(group) >= _MIN_SEARCHED_WORK
        if group not in supported_groups:
            results = [builder.map_value(value) for value in group.outputs]
            attributes = FallbackAttributes(tuple(results))
            builder.add_op(
                Opcode.FALLBACK, group.inputs, builder.make_value((), np.dtype(bool)), attributes
            )
        elif result := lut_fuser.try_fuse(
            builder, group
        ) or int8_strength_reduction.try_reduce_strength(builder, group):
            builder.map_value(group.outputs[0], builder.lookup_value(result))
        else:
            for node in group.nodes:
                builder.lower_node(node)
        if finish_group:
            finish_group(builder)
    return builder
