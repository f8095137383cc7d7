"""Op fusion: finds QDQ groups, and chains of float ops that are lowered together.

No op outside a fusion group reads its intermediate tensors. The group runs at the position of its
last op.
"""

from collections.abc import Container, Sequence
from functools import partial

from workbench.formats.onnx.format_data import OnnxFusedOpData
from workbench.formats.onnx.lowerings.chains import ACTIVATIONS, LINEAR_OPS, lower_chain
from workbench.formats.onnx.lowerings.qdq import INTEGER_LOWERINGS, QdqLowering
from workbench.formats.onnx.lowerings.quantized import DEQUANTIZERS, QUANTIZERS
from workbench.formats.onnx.lowerings.registry import is_implemented
from workbench.graph import Graph, Op, Tensor
from workbench.lowering.format import Lowering, OpGroup

_ACTIVATION = "|".join(ACTIVATIONS)
# Each op reads the output of the previous one. An op marked ? is optional, and matches only if its
# other inputs are constant.
_CHAIN_PATTERNS = [
    [(set(token.rstrip("?").split("|")), token.endswith("?")) for token in pattern.split()]
    for pattern in (
        f"{'|'.join(LINEAR_OPS)} BatchNormalization? Mul? Add? {_ACTIVATION}?",
        f"BatchNormalization Mul? Add? {_ACTIVATION}?",
        "MatMulInteger|ConvInteger Cast Mul Add? Relu|Clip?",
        "ReduceMean Sub Pow|Mul ReduceMean Add Sqrt Div Mul? Add?",  # layer normalization
        "Pow ReduceMean Add Sqrt Div|Reciprocal Mul Mul?",  # RMS normalization
        "ReduceMax Sub Exp ReduceSum Log Sub",  # log-softmax
        "Div|Mul Erf Add Mul Mul?",  # GELU
        "Pow Mul Add Mul Tanh Add Mul Mul?",  # GELU by tanh
        "Sigmoid|HardSigmoid Mul",  # swish
        "Div|Mul Add Softmax",  # attention weights
        "Div|Mul|Add Softmax",
        "Add|Sum Relu|Clip",
    )
]


def find_op_groups(graph: Graph) -> list[OpGroup]:
    """Partition the ops of `graph` into fusion groups, in execution order."""
    matcher = _FusionMatcher(graph)
    for op in graph.ops:
        if op.type in QUANTIZERS:
            matcher.match_qdq_group(op)
    matcher.assign_dequantizers()
    for op in graph.ops:
        matcher.match_chain(op)
    last_ops = (
        op for op in graph.ops if op in matcher.groups_by_last_op or op not in matcher.fused_ops
    )
    return [matcher.groups_by_last_op.get(op) or OpGroup(op, (op,)) for op in last_ops]


def get_group_ops(group: OpGroup) -> Sequence[Op]:
    """Return the group's members, and any DequantizeLinear that it shares with other groups."""
    data = group.op.format_data
    return data.ops if isinstance(data, OnnxFusedOpData) else group.members


class _FusionMatcher:
    def __init__(self, graph: Graph) -> None:
        self._producers, self._consumers = graph.get_producers(), graph.get_consumers()
        self._outputs = set(graph.outputs)
        self._constants = {tensor for tensor in graph.tensors if tensor.is_constant}
        for op in graph.ops:
            if self._constants.issuperset(op.operands):
                self._constants.update(op.outputs)
        # DequantizeLinear → (consumer, last op of the consumer's group)
        self._dequantizer_consumers: dict[Op, list[tuple[Op, Op]]] = {}
        self.groups_by_last_op: dict[Op, OpGroup] = {}
        self.fused_ops: set[Op] = set()

    def _is_fusable(self, op: Op) -> bool:
        return op not in self.fused_ops and len(op.outputs) == 1 and is_implemented(op)

    def _has_no_external_uses(self, ops: Sequence[Op]) -> bool:
        """Return whether only `ops` read the outputs of all but the last of them."""
        intermediates = [op.outputs[0] for op in ops[:-1]]
        return self._outputs.isdisjoint(intermediates) and all(
            consumer in ops for tensor in intermediates for consumer in self._consumers[tensor]
        )

    def _add_group(
        self, ops: Sequence[Op], members: Sequence[Op], anchor: Op, lowering: Lowering
    ) -> None:
        outputs = {op.outputs[0] for op in ops}
        inputs = dict.fromkeys(t for op in ops for t in op.operands if t not in outputs)
        fused_op = Op(anchor.index, anchor.type, [*inputs], ops[-1].outputs, name=anchor.name)
        fused_op.format_data = OnnxFusedOpData(lowering, tuple(ops))
        self.groups_by_last_op[ops[-1]] = OpGroup(fused_op, tuple(members))
        self.fused_ops.update(members)

    def _find_producer(self, ops: list[Op], types: Container[str]) -> Op | None:
        """Return the op of one of `types` whose output only `ops` read, as their first input."""
        op = self._producers.get(ops[0].operands[0])
        is_match = (
            op
            and op.type in types
            and self._is_fusable(op)
            and self._has_no_external_uses([op, *ops])
        )
        return op if is_match else None

    def match_qdq_group(self, quantizer: Op) -> None:
        if not (self._is_fusable(quantizer) and quantizer.operands):
            return
        members = [quantizer]
        if clip := self._find_producer(members, ("Relu", "Clip")):
            members.insert(0, clip)
        if op := self._find_producer(members, INTEGER_LOWERINGS):
            members.insert(0, op)
        inputs = members[0].operands if op else members[0].operands[:1]
        sources = {tensor: self._producers.get(tensor) for tensor in inputs}
        dequantizers = {
            t: s for t, s in sources.items() if s and s.type in DEQUANTIZERS and self._is_fusable(s)
        }
        # Only the first member may read a dequantized tensor.
        other_inputs = [t for member in members for t in member.operands[1:] if member is not op]
        if not dequantizers or not dequantizers.keys().isdisjoint(other_inputs):
            return
        lowering = QdqLowering(dequantizers, op, clip, quantizer)
        self._add_group(lowering.ops, members, members[0], lowering)
        for source in dequantizers.values():
            self._dequantizer_consumers.setdefault(source, []).append((members[0], quantizer))

    def assign_dequantizers(self) -> None:
        """Add each DequantizeLinear that only QDQ groups read to the first of those groups.

        Any other is also lowered on its own.
        """
        for source, consumer_groups in self._dequantizer_consumers.items():
            (tensor,) = source.outputs
            if tensor not in self._outputs and len(consumer_groups) == len(self._consumers[tensor]):
                last = consumer_groups[0][1]
                op, members = self.groups_by_last_op[last]
                self.groups_by_last_op[last] = OpGroup(
                    op, tuple(sorted((source, *members), key=lambda m: m.index))
                )
                self.fused_ops.add(source)

    def match_chain(self, first: Op) -> None:
        for pattern in _CHAIN_PATTERNS:
            if first.type in pattern[0][0] and self._is_fusable(first):
                chain = self._follow_pattern(first, pattern[1:])
                min_length = max(sum(not is_optional for _, is_optional in pattern), 2)
                while len(chain) >= min_length and not self._has_no_external_uses(chain):
                    chain.pop()
                if len(chain) >= min_length:
                    self._add_group(chain, chain, first, partial(lower_chain, chain))

    def _follow_pattern(self, first: Op, pattern: Sequence[tuple[set[str], bool]]) -> list[Op]:
        chain = [first]
        for types, is_optional in pattern:
            output = chain[-1].outputs[0]
            consumers = (
                op for op in self._consumers[output] if op.type in types and self._is_fusable(op)
            )
            op = next(consumers, None)
            if op and not (is_optional and self._get_variable_inputs(op) != [output]):
                chain.append(op)
            elif not is_optional:
                return []
        return chain

    def _get_variable_inputs(self, op: Op) -> list[Tensor]:
        return [tensor for tensor in op.operands if tensor not in self._constants]
