"""Fuses a chain of elementwise ops that is a function of one byte into one lookup table (LUT).

Examples are x × sigmoid(x), and a float op between a dequantize and a quantize.
"""

from collections.abc import Iterable

import numpy as np

from workbench.backends.byte_functions import ChainFinder, enumerate_byte_values, evaluate_nodes
from workbench.backends.cpu.codegen.transcendental import TRANSCENDENTAL_OPCODES
from workbench.backends.cpu.low_level_ir import LowLevelBuilder
from workbench.backends.cpu.lowering.elementwise import add_table_lookup
from workbench.backends.cpu.lowering.int8_strength_reduction import is_elementwise
from workbench.core.dtypes import INT8, UINT8
from workbench.core.graph import CoreGraph, Group, Node, Operand


def _is_fusible(group: Group) -> bool:
    def is_table(node: Node) -> bool:
        return node.op.name == "table" and isinstance(node.inputs[1], np.ndarray) and not node.check

    return (
        len(group.outputs) == 1
        and all(is_table(node) or is_elementwise(node) for node in group.nodes)
        and all(value.shape == group.outputs[0].shape for value in group.inputs)
    )


class LutFuser:
    """Finds such chains among the `supported_groups` of `graph`."""

    def __init__(self, graph: CoreGraph, supported_groups: Iterable[Group]) -> None:
        self._chains = ChainFinder(graph, filter(_is_fusible, supported_groups))

    def try_fuse(self, builder: LowLevelBuilder, group: Group) -> Operand | None:
        """Lower `group` to a table if it ends a costlier chain, else return None."""
        output = next((x for x in group.outputs if x.dtype in (INT8, UINT8)), None)
        if output is None:
            return None
        source, groups = self._chains.find_longest_chain(output)
        nodes = [node for member in groups for node in member.nodes]
        is_costly = any(node.op.name in (*TRANSCENDENTAL_OPCODES, "table") for node in nodes)
        if not (is_costly or (builder.target.is_avx512 and len(nodes) > 3)):
            return None
        builder.absorbed_groups[group] = groups[:-1]
        table = evaluate_nodes(nodes, [source], output, enumerate_byte_values([source]))
        return add_table_lookup(builder, builder.lookup_value(source), table)
