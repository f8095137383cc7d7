"""Lowers ops on float16 as the core defines them: computed in float32, and then rounded."""

from typing import Any

from workbench.backends.cpu.low_level_ir import LoweringRule, LowLevelBuilder
from workbench.core import ops
from workbench.core.dtypes import FLOAT16, FLOAT32
from workbench.core.graph import Node, Operand

# These only copy bits, or convert by themselves.
OPS_WITHOUT_WIDENING = frozenset({"bitcast", "cast", "dequantize", "quantize", "select"})


def with_float16_widening(rule: LoweringRule) -> LoweringRule:
    """Wrap `rule`, so that it gets no float16 operand."""

    def lower_widened(builder: LowLevelBuilder, node: Node, *operands: Any) -> Operand:
        if operands[0].dtype != FLOAT16:
            return rule(builder, node, *operands)
        widened = (x if x is None else ops.cast(x, dtype=FLOAT32) for x in operands)
        result: Operand = node.op(*widened, **node.attributes)
        return ops.cast(result, dtype=FLOAT16) if node.output.dtype == FLOAT16 else result

    return lower_widened
