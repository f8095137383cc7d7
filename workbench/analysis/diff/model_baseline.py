"""A diff's baseline that is a reference model: the same network, perhaps in another precision."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse

import numpy as np

from workbench.analysis.diff.baselines import (
    Baseline,
    ComparisonTensors,
    CustomOpFactories,
    dequantize_tensors,
    encode_values,
    get_real_range,
    restore_shape,
)
from workbench.analysis.diff.metrics import LOST_SIGNAL_DB, compute_metrics
from workbench.analysis.diff.tensor_matching import (
    TensorMap,
    find_interface_mismatches,
    find_qdq_sources,
    get_compute_ops,
    match_tensors,
)
from workbench.backends import BACKENDS
from workbench.core.dtypes import get_dtype_range
from workbench.errors import InputError
from workbench.graph import Graph, Network, Op, Shape, Tensor
from workbench.graph.op_traits import OpKind
from workbench.lowering.format import OpGroup
from workbench.lowering.registry import FORMATS
from workbench.runtime.executors.base import Tensors
from workbench.runtime.interpreter import Interpreter
from workbench.runtime.options import select_baseline_rounding
from workbench.runtime.protocols import InterpreterProtocol
from workbench.transforms.quantize.calibration import Range, Ranges
from workbench.transforms.quantize.channel_factors import read_channel_factors
from workbench.transforms.quantize.op_constraints import commutes_with_clipping

_ACTIVATION_RANGES = {OpKind.RELU: (0, math.inf), OpKind.RELU6: (0, 6)}


class ModelBaseline(Baseline):
    """The reference model runs on the backend under test, or on cpu if that is a simulator."""

    is_same_model = False

    def __init__(
        self, network: Network, reference: Network, custom_ops: CustomOpFactories | None = None
    ) -> None:
        self.name, self.provenance_notes = reference.name, reference.provenance_notes
        self._network, self._reference, self._custom_ops = network, reference, custom_ops
        self._format, reference_format = FORMATS[network.format], FORMATS[reference.format]
        self._is_mixed_precision = _get_narrow_dtypes(network.graphs) != _get_narrow_dtypes(
            reference.graphs
        )
        tensor_map = self._match_tensors()
        # A QDQ group exposes only the quantized form of its op's result.
        groups = _get_op_groups(reference)
        last_ops = (group.members[-1] for group in groups if len(group.members) > 1)
        exposed = {
            op.operands[0]: op.outputs[0]
            for op in last_ops
            if reference_format.get_op_traits(op).is_qdq
        }
        self._reference_producers = {
            tensor: group.op for group in groups for tensor in group.op.outputs
        }
        self._tensor_map = {
            t: b if b in self._reference_producers else exposed.get(b, b)
            for t, b in tensor_map.items()
        }
        # Equalization multiplies channels by factors, so values are scaled between the sides.
        factors, reference_factors = map(read_channel_factors, (network, reference))
        self._factors = {
            tensor: ratios.astype(np.float32)
            for tensor, match in self._tensor_map.items()
            if tensor.shape[-1:] == match.shape[-1:]
            if np.any(
                (ratios := np.divide(factors.get(tensor, 1), reference_factors.get(match, 1))) != 1
            )
        }
        self._ops = [group.op for group in _get_op_groups(network)]
        self._qdq_sources = find_qdq_sources(network) | find_qdq_sources(reference)
        if not set(reference.main.inputs) <= set(tensor_map.values()):
            raise InputError(
                f"{reference.name} takes {reference.main.inputs} but {network.name} takes "
                f"{network.main.inputs}. Diff against a model with inputs of the same shapes."
            )
        self.problems = tuple(find_interface_mismatches(network, reference, tensor_map))
        matched = {*tensor_map, *tensor_map.values()}
        self.unmatched = tuple(
            f"{side.name}: {op}"
            for side in (network, reference)
            for op in get_compute_ops(side)
            if matched.isdisjoint(op.outputs)
        )

    def _match_tensors(self) -> TensorMap:
        network, reference = self._network, self._reference
        keeps_names = network.format == reference.format and self._format.keeps_names_when_quantized
        return match_tensors(network, reference, self._is_mixed_precision and keeps_names)

    def _encode(self, tensor: Tensor, array: np.ndarray) -> np.ndarray:
        """Return the stored values of `tensor` as those of its match in the reference model."""
        match = self._tensor_map[tensor]
        if tensor in self._factors:
            return encode_values(match, tensor.dequantize(array) / self._factors[tensor])
        return encode_for_reference(match, tensor, array)

    def _decode(self, tensor: Tensor, array: np.ndarray, shape: Shape) -> np.ndarray:
        """Return the stored values of the match of `tensor` as real values of `shape`."""
        values = restore_shape(self._tensor_map[tensor].dequantize(array), shape)
        return values * self._factors[tensor] if tensor in self._factors else values

    def collect_tensors(self, subject: InterpreterProtocol, captured: Tensors) -> ComparisonTensors:
        implementation = BACKENDS[subject.backend]
        is_device = implementation.is_simulator or implementation.is_emulator
        backend = "cpu" if is_device else subject.backend
        rounding = select_baseline_rounding(self._reference, backend, subject.rounding)
        interpreter = Interpreter(
            self._reference, backend, rounding=rounding, deferred=True, custom_ops=self._custom_ops
        )
        tensor_map = {
            tensor: self._tensor_map[tensor] for tensor in captured if tensor in self._tensor_map
        }
        encoded = {t: self._encode(t, captured[t]) for t in tensor_map}
        inputs = {tensor_map[t]: encoded[t] for t in subject.graph.inputs if t in tensor_map}

        def decode_values(tensor: Tensor, values: np.ndarray) -> np.ndarray:
            return self._decode(tensor, values, captured[tensor].shape)

        def map_back(results: Tensors, tensors: Iterable[Tensor]) -> Tensors:
            arrays = {**inputs, **results}
            return {
                t: decode_values(t, arrays[tensor_map[t]])
                for t in tensors
                if tensor_map.get(t) in arrays
            }

        # The reference model rounds and clips float operands, so both sides get the rounded ones.
        rounded = {
            tensor: decode_values(tensor, values).astype(tensor.dtype)
            for tensor, values in encoded.items()
            if tensor.dtype.kind == "f" and tensor_map[tensor].quantization
        }
        operands = {**captured, **rounded}
        actual_end_to_end = dequantize_tensors(captured)
        actual = dequantize_tensors(subject.replay(operands)) if rounded else actual_end_to_end
        expected: Tensors = {}
        default_operand_map = {
            reference_tensor: tensor for tensor, reference_tensor in tensor_map.items()
        }
        for operand_map, results in self._plan_replays(tensor_map):
            feeds = {
                t: encoded[source] for t, source in (default_operand_map | operand_map).items()
            }
            expected |= map_back(interpreter.replay(feeds), results)
        for op in filter(self._is_unmatched_qdq, self._ops):
            # The reference model's tensor would count the preceding op's error a second time.
            source = op.operands[0]
            if (values := operands.get(source, source.data)) is not None:
                expected[op.outputs[0]] = source.dequantize(values)
        if self._is_mixed_precision:
            actual = dict(actual)
            for tensor, limits in _compute_required_ranges(self._network).items():
                for side in (actual, expected) if tensor in expected and tensor in actual else ():
                    side[tensor] = np.clip(side[tensor], *limits)
        end_to_end = interpreter.replay(inputs)
        self.problems = tuple(dict.fromkeys([*self.problems, *self._find_lost_outputs(end_to_end)]))
        return ComparisonTensors(
            actual, expected, actual_end_to_end, map_back(end_to_end, tensor_map), operands
        )

    def _find_lost_outputs(self, results: Tensors) -> Iterator[str]:
        """Check the reference model's final conversions, which match no op under test."""
        for index, output in enumerate(self._reference.main.outputs):
            source = self._qdq_sources.get(output)
            if source is None or not results.keys() >= {source, output}:
                continue
            if all(tensor.quantization or tensor.dtype.kind == "f" for tensor in (source, output)):
                values = (tensor.dequantize(results[tensor]) for tensor in (output, source))
                if (snr_db := compute_metrics(output, *values).snr_db) < LOST_SIGNAL_DB:
                    yield (
                        f"The conversion of output {index} in the other model ({self.name}) has a "
                        f"signal to noise of {snr_db:.1f} dB."
                    )

    def _plan_replays(self, tensor_map: TensorMap) -> list[tuple[TensorMap, list[Tensor]]]:
        """Partition the ops into replays, each with its operand map and the results it yields.

        An operand map gives the tensor to feed for a tensor of the reference model. Several can
        match one, as a float tensor and its quantized copy do, and each reference op must get the
        one that the op under test reads.
        """
        replays: list[tuple[TensorMap, list[Tensor]]] = []
        for op in filterfalse(self._is_unmatched_qdq, self._ops):
            operand_map = {
                tensor_map[tensor]: tensor for tensor in op.operands if tensor in tensor_map
            }
            compatible = (
                r for r in replays if all(r[0].get(k, t) is t for k, t in operand_map.items())
            )
            if (replay := next(compatible, None)) is None:
                replays.append(replay := ({}, []))
            replay[0].update(operand_map)
            replay[1].extend(op.outputs)
        return replays

    def _find_reference_op(self, op: Op) -> Op | None:
        producers = (
            self._reference_producers.get(self._tensor_map[t])
            for t in op.outputs
            if t in self._tensor_map
        )
        return next(
            (
                reference_op
                for reference_op in producers
                if reference_op and reference_op.type == op.type
            ),
            None,
        )

    def _is_unmatched_qdq(self, op: Op) -> bool:
        """Return whether `op` quantizes or dequantizes, and the reference model has no such op.

        An op with a runtime scale does not count, as its real values are unknown.
        """
        return (
            self._format.get_op_traits(op).is_qdq
            and self._find_reference_op(op) is None
            and all(t.quantization or t.dtype.kind == "f" for t in (op.operands[0], *op.outputs))
        )

    def has_different_precision(self, op: Op) -> bool:
        reference_op = self._find_reference_op(op)
        if reference_op is None:
            return self._is_mixed_precision or self._is_unmatched_qdq(op)
        if self._get_op_dtypes(self._network, op) != self._get_op_dtypes(
            self._reference, reference_op
        ):
            return True
        # If the reference op reads a tensor that cannot be fed, it includes earlier ops' error.
        return self._is_mixed_precision and not self._has_matching_operands(op, reference_op)

    def _has_matching_operands(self, op: Op, reference_op: Op) -> bool:
        operands, reference_operands = (
            [t for t in side.operands if "float" in t.dtype.name and t.data is None]
            for side in (op, reference_op)
        )
        return [self._tensor_map.get(tensor) for tensor in operands] == reference_operands

    def get_max_scale(self, tensor: Tensor) -> float:
        tensors = (tensor, self._tensor_map.get(tensor, tensor))
        return max((side.quantization.scale for side in tensors if side.quantization), default=0.0)

    def get_representable_range(self, tensor: Tensor) -> Range:
        lows, highs = zip(
            *map(get_real_range, (tensor, self._tensor_map.get(tensor, tensor))), strict=True
        )
        return max(lows), min(highs)

    def describe_static_mismatch(self, op: Op) -> str:
        reference_op = self._find_reference_op(op)
        if reference_op is None or self.has_different_precision(op):
            return ""
        operands = zip(op.operands, reference_op.operands, strict=False)
        tensor_pairs = [
            *zip(op.outputs, reference_op.outputs, strict=False),
            *(
                (tensor, reference_tensor)
                for tensor, reference_tensor in operands
                if tensor.is_constant and reference_tensor.is_constant
            ),
        ]
        if any(
            tensor.size != reference_tensor.size
            for tensor, reference_tensor in tensor_pairs
            if tensor.is_constant
        ):
            # After channel pruning the bias differs, as it absorbs the pruned channels' output.
            tensor_pairs = tensor_pairs[: len(op.outputs)]
        for tensor, reference_tensor in tensor_pairs:
            if tensor.shape != reference_tensor.shape:
                continue
            if tensor.quantization != reference_tensor.quantization:
                return f"tensor {tensor.index} is quantized differently"
            if not _has_same_data(tensor, reference_tensor):
                return f"the constant tensor {tensor.index} differs"
        return ""

    def _get_op_dtypes(self, network: Network, op: Op) -> object:
        """Return the types that `op` computes with. Weights count as stored, such as float16."""
        sources = ((tensor, self._qdq_sources.get(tensor, tensor)) for tensor in op.operands)
        operands = (source if source.is_constant else tensor for tensor, source in sources)
        subgraph_types = _get_narrow_dtypes(
            network.graphs[index] for index in op.subgraphs.values()
        )
        return [tensor.type_name for tensor in (*operands, *op.outputs)], subgraph_types


def _get_op_groups(network: Network) -> Sequence[OpGroup]:
    return FORMATS[network.format].get_op_groups(network, network.main)


def _compute_required_ranges(network: Network) -> Ranges:
    """Return the range that matters of each tensor that only a later ReLU or clamp consumes.

    A quantizer may clip such a tensor early without changing the result.
    """
    graph, get_traits = network.main, FORMATS[network.format].get_op_traits
    unbounded, consumers, ranges = (-math.inf, math.inf), graph.get_consumers(), Ranges()

    def get_input_range(op: Op) -> Range:
        traits = get_traits(op)
        if not (traits.is_qdq or commutes_with_clipping(op)):
            return unbounded
        low, high = _ACTIVATION_RANGES.get(traits.kind, unbounded)
        for limits in (t.dequantize(t.data) for t in op.operands if t.data is not None and t.size):
            low = float(limits.min()) if traits.kind is OpKind.MAXIMUM else low
            high = float(limits.max()) if traits.kind is OpKind.MINIMUM else high
        output_range = ranges.get(op.outputs[0], unbounded)
        return max(low, output_range[0]), min(high, output_range[1])

    results = (tensor for op in reversed(graph.ops) for tensor in op.outputs)
    for tensor in (t for t in results if consumers[t] and t not in graph.outputs):
        lows, highs = zip(*map(get_input_range, consumers[tensor]), strict=True)
        ranges[tensor] = min(lows), max(highs)
    # A sentinel constant, such as the padding before a max pool, saturates by design.
    for op in filter(commutes_with_clipping, graph.ops):
        tensor = op.outputs[0]
        has_constant = any(t.is_constant and t.quantization for t in op.operands)
        may_saturate = has_constant and tensor in ranges and tensor.quantization
        if may_saturate and all(map(commutes_with_clipping, consumers[tensor])):
            low, high = tensor.dequantize(
                np.array(get_dtype_range(tensor.dtype), tensor.dtype)
            ).tolist()
            ranges[tensor] = max(low, ranges[tensor][0]), min(high, ranges[tensor][1])
    return {tensor: limits for tensor, limits in ranges.items() if limits != unbounded}


def _get_narrow_dtypes(graphs: Iterable[Graph]) -> set[str]:
    """Return the names of the types in `graphs` that are narrower than float32."""
    tensors = (tensor for graph in graphs for tensor in graph.tensors)
    return {t.type_name for t in tensors if t.dtype.kind != "b" and t.dtype.itemsize <= 2}


def encode_for_reference(reference_tensor: Tensor, tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """Convert `array`, the value of `tensor`, to the encoding and shape of `reference_tensor`."""
    has_same_encoding = (reference_tensor.dtype, reference_tensor.quantization) == (
        tensor.dtype,
        tensor.quantization,
    )
    encoded = (
        array if has_same_encoding else encode_values(reference_tensor, tensor.dequantize(array))
    )
    return (
        encoded.reshape(reference_tensor.shape)
        if encoded.size == reference_tensor.size
        else encoded
    )


def _has_same_data(tensor: Tensor, other: Tensor) -> bool:
    if tensor.data is None or other.data is None:
        return True
    return tensor.data.tobytes() == other.data.tobytes()
