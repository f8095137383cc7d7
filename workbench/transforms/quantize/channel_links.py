"""Finds the channels that can be multiplied by a positive factor without changing the outputs.

A weighted op can scale its output channels and undo a scale of its input channels. Between two such
ops, every op must commute with the scale: f(s × x) = s × f(x). Channels that must have the same
factor, as the operands of an ADD must, share a variable.
"""

from dataclasses import dataclass

import numpy as np

from workbench.graph import Network, Op, Tensor
from workbench.transforms.quantize.calibration import Statistics
from workbench.transforms.quantize.op_constraints import WEIGHTED_OPS
from workbench.transforms.quantize.weights import get_input_channels, get_weighted_operands

# These commute with a factor of input 0, if the last axis keeps its size.
_CHANNELWISE_OPS = {
    "ABS", "AVERAGE_POOL_2D", "LEAKY_RELU", "MAX_POOL_2D", "MIRROR_PAD", "NEG", "PRELU", "RELU",
    "RELU6", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR",
}  # fmt: skip
_BATCHING_OPS = {"BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND"}
_REDUCING_OPS = {"MEAN", "REDUCE_MAX", "REDUCE_MIN", "SUM"}
_RESHAPING_OPS = {"EXPAND_DIMS", "RESHAPE", "SQUEEZE"}
JOINING_OPS = {"ADD", "MAXIMUM", "MINIMUM", "SUB"}  # all operands take the output's factors


class DisjointSets:
    """Union-find over the integers below `size`, on arrays of them."""

    def __init__(self, size: int) -> None:
        self._parents = np.arange(size)

    def find_roots(self, items: np.ndarray) -> np.ndarray:
        while not np.array_equal(parents := self._parents[items], items):
            items = parents
        return items

    def merge(self, first: np.ndarray, second: np.ndarray) -> None:
        """Merge the sets of the items at each position. The arrays are broadcast."""
        while True:  # of several writes to one root only the last holds
            roots = self.find_roots(first), self.find_roots(second)
            low, high = np.minimum(*roots), np.maximum(*roots)
            if not (differs := low != high).any():
                return
            self._parents[high[differs]] = low[differs]


@dataclass(frozen=True)
class ChannelLinks:
    """The factors that the channels of a graph can take.

    Attributes:
        variables: For each float activation, the variable of each index of its last axis.
        is_fixed: For each variable, whether its factor must be 1.
        weighted_ops: The ops whose weights can absorb the factors of their input and output.
        clamped_tensors: The results of a ReLU6, which commutes only with values that stay below 6.
    """

    variables: dict[Tensor, np.ndarray]
    is_fixed: np.ndarray
    weighted_ops: list[Op]
    clamped_tensors: list[Tensor]


def find_channel_links(network: Network, statistics: Statistics) -> ChannelLinks:
    """Analyze the main graph. Only tensors with finite `statistics` can take factors."""
    return _LinkFinder(network, statistics).find_links()


class _LinkFinder:
    """Gives each channel of each activation a variable, and merges those that an op links."""

    def __init__(self, network: Network, statistics: Statistics) -> None:
        self._network, self._consumers = network, network.main.get_consumers()
        self._variables: dict[Tensor, np.ndarray] = {}
        variable_count = 0
        for tensor, channels in statistics.items():
            is_static = tensor.shape_known and (tensor.signature or tensor.shape)[-1:] == (
                channels.low.size,
            )
            if is_static and not tensor.is_variable and np.isfinite(channels.square_total).all():
                self._variables[tensor] = variable_count + np.arange(channels.low.size)
                variable_count += channels.low.size
        self._sets = DisjointSets(variable_count)
        self._is_fixed = np.zeros(variable_count, bool)

    def find_links(self) -> ChannelLinks:
        graph = self._network.main
        signatures = (signature for signature in self._network.signatures if not signature.graph)
        named = (graph.tensors[index] for item in signatures for index in item.outputs.values())
        self._fix_tensors([*graph.inputs, *graph.outputs, *named])
        weighted_ops = []
        clamped_tensors: list[Tensor] = []
        for op in graph.ops:
            if op.type == "SHAPE":
                continue
            is_known = not op.is_custom and len(op.outputs) == 1
            if not (is_known and op.outputs[0] in self._variables):
                self._fix_tensors([*op.operands, *op.outputs])
            elif self._can_absorb_factors(op):
                weighted_ops.append(op)
            elif not self._link_op(op):
                self._fix_tensors([*op.operands, *op.outputs])
            activation = op.attributes.get("fused_activation_function", "NONE")
            if "RELU6" in (activation, op.type):
                clamped_tensors += filter(self._variables.__contains__, op.outputs)
            elif activation not in ("NONE", "RELU"):
                self._fix_tensors(op.outputs)
        variables = {t: self._sets.find_roots(items) for t, items in self._variables.items()}
        self._is_fixed[self._sets.find_roots(np.flatnonzero(self._is_fixed))] = True
        return ChannelLinks(variables, self._is_fixed, weighted_ops, clamped_tensors)

    def _fix_tensors(self, tensors: list[Tensor]) -> None:
        for tensor in filter(self._variables.__contains__, tensors):
            self._is_fixed[self._sets.find_roots(self._variables[tensor])] = True

    def _can_absorb_factors(self, op: Op) -> bool:
        """Weights that another op reads too are left alone, since a copy would cost flash."""
        if op.type not in WEIGHTED_OPS:
            return False
        data, weights, bias = get_weighted_operands(op)
        return (
            data in self._variables
            and all(t.is_constant and t.dtype == np.float32 for t in (weights, bias) if t)
            and self._consumers[weights] == [op]
            and get_input_channels(op, data.shape[-1]) is not None
        )

    def _link_op(self, op: Op) -> bool:
        """Merge the variables of the output with those of the operands, if `op` commutes."""
        output = self._variables[op.outputs[0]]
        if op.type in (*JOINING_OPS, "CONCATENATION"):
            return self._link_joining_op(op, output)
        operand = self._select_scaled_factor(op) if op.type == "MUL" else op.inputs[0]
        if operand not in self._variables:
            return False
        source, rank = self._variables[operand], len(operand.shape)
        others = [tensor for tensor in op.operands if tensor is not operand]
        parameter = others[0].data if others and others[0].is_constant else None
        if op.type == "PAD" and parameter is not None and len(others) == 1:
            output = output[parameter[-1][0] :][: source.size]
        elif op.type in _RESHAPING_OPS and output.size % source.size == 0:
            source = np.resize(source, output.size)
        elif not (
            op.type in _CHANNELWISE_OPS
            or op.type == "MUL"
            or (op.type in _BATCHING_OPS and rank == 4)
            or (parameter is not None and _keeps_last_axis(op, parameter, rank))
        ):
            return False
        if source.size != output.size or op.operands.count(operand) > 1:
            return False
        self._sets.merge(source, output)
        self._fix_tensors(others)
        return True

    def _select_scaled_factor(self, op: Op) -> Tensor | None:
        """Return the operand of a MUL that passes its factors on: the one that is not a gate."""

        def count_free_channels(tensor: Tensor) -> int:
            roots = self._sets.find_roots(self._variables[tensor])
            return int(np.count_nonzero(~self._is_fixed[roots]))

        operands = filter(self._variables.__contains__, op.operands)
        return max(operands, key=count_free_channels, default=None)

    def _link_joining_op(self, op: Op, output: np.ndarray) -> bool:
        rank = len(op.outputs[0].shape)
        is_concatenation = op.type == "CONCATENATION"
        operands = [t for t in op.operands if is_concatenation or not t.is_constant]
        if not all(tensor in self._variables for tensor in operands):
            return False
        sources = [self._variables[tensor] for tensor in operands]
        if is_concatenation and op.attributes.get("axis", 0) % rank == rank - 1:
            sources = [np.concatenate(sources)]
        elif any(tensor.shape[-1:] != (output.size,) for tensor in op.operands):
            return False
        for source in sources:
            self._sets.merge(source, output)
        return bool(sources)


def _keeps_last_axis(op: Op, axes: np.ndarray, rank: int) -> bool:
    """Return whether `op` is a reduction or a transposition that leaves the last axis alone."""
    if op.type == "TRANSPOSE":
        return bool(axes[-1] % rank == rank - 1)
    return op.type in _REDUCING_OPS and rank - 1 not in axes % rank
