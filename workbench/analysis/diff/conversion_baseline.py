"""A diff's baseline for a converted model and its source, on either side of the diff."""

import numpy as np

from workbench.analysis.diff.baselines import CustomOpFactories, encode_values
from workbench.analysis.diff.model_baseline import ModelBaseline
from workbench.analysis.diff.tensor_matching import TensorMap, find_qdq_sources
from workbench.graph import Network, Op, Shape, Tensor
from workbench.transforms.convert import find_counterparts
from workbench.transforms.convert.translation import Counterpart
from workbench.transforms.quantize.channel_factors import read_channel_factors
from workbench.utils.formatting import format_count


def create_model_baseline(
    network: Network, reference: Network, custom_ops: CustomOpFactories | None = None
) -> ModelBaseline:
    """Return the baseline that matches the tensors of `network` to those of `reference`."""
    for converted, source in ((network, reference), (reference, network)):
        counterparts = find_counterparts(converted, source)
        if _is_reduced(converted) != _is_reduced(source):
            counterparts = _share_across_conversions(converted, counterparts)
        if counterparts and counterparts.keys() >= set(converted.main.inputs):
            return ConversionBaseline(network, reference, counterparts, custom_ops)
    return ModelBaseline(network, reference, custom_ops)


def _is_reduced(network: Network) -> tuple[bool, bool]:
    """Return whether `network` computes with narrow integers, and whether with narrow floats."""
    results = [tensor for op in network.main.ops for tensor in op.outputs]
    kinds = {tensor.dtype.kind for tensor in results if tensor.dtype.itemsize <= 2}
    return not kinds.isdisjoint("iu"), not kinds.isdisjoint("fV")


def _share_across_conversions(
    network: Network, counterparts: dict[Tensor, Counterpart]
) -> dict[Tensor, Counterpart]:
    """Give the float and the quantized forms of a tensor the same counterpart."""
    roots = find_qdq_sources(network)
    by_root = {roots.get(tensor, tensor): match for tensor, match in counterparts.items()}
    shared = {tensor: by_root[root] for tensor, root in roots.items() if root in by_root}
    return by_root | shared | counterparts


class ConversionBaseline(ModelBaseline):
    """The converter says which tensors match, whatever their ops' types and their layouts."""

    is_bit_exact = False

    def __init__(
        self,
        network: Network,
        reference: Network,
        counterparts: dict[Tensor, Counterpart],
        custom_ops: CustomOpFactories | None = None,
    ) -> None:
        self._counterparts, self._is_source = (
            counterparts,
            counterparts.keys().isdisjoint(network.main.tensors),
        )
        self._channel_factors = read_channel_factors(reference if self._is_source else network)
        super().__init__(network, reference, custom_ops)
        self._is_mixed_precision = _is_reduced(network) != _is_reduced(reference)
        self.unmatched = ()
        if count := sum(self._tensor_map.keys().isdisjoint(op.outputs) for op in self._ops):
            self.findings = (
                f"{reference.name} has no tensor for the results of {format_count(count, 'op')}, "
                "so their errors count towards the ops after them.",
            )

    def _match_tensors(self) -> TensorMap:
        if not self._is_source:
            return {tensor: match.tensor for tensor, match in self._counterparts.items()}
        graph = self._reference.main
        # Of several matches, one at the interface counts, or else the first that is computed.
        candidates = reversed([*graph.inputs, *graph.outputs, *graph.get_producers()])
        return {self._counterparts[t].tensor: t for t in candidates if t in self._counterparts}

    def _reorder(self, tensor: Tensor, values: np.ndarray, is_to_reference: bool) -> np.ndarray:
        """Change the layout of `values`, and apply or remove the factors of equalization."""
        converted = self._tensor_map[tensor] if self._is_source else tensor
        counterpart, factors = self._counterparts[converted], self._channel_factors.get(converted)
        if is_to_reference is self._is_source:
            values = counterpart.to_converted(values, converted)
            return values if factors is None else values * factors.astype(np.float32)
        return counterpart.layout.load(values if factors is None else values / factors)

    def _has_same_integers(self, tensor: Tensor) -> bool:
        """TOSA's integers have no scale, and are those of the converted tensor."""
        match = self._tensor_map[tensor]
        return tensor.dtype == match.dtype and not (tensor.quantization and match.quantization)

    def _encode(self, tensor: Tensor, array: np.ndarray) -> np.ndarray:
        values = array if self._has_same_integers(tensor) else tensor.dequantize(array)
        return encode_values(self._tensor_map[tensor], self._reorder(tensor, values, True))

    def _decode(self, tensor: Tensor, array: np.ndarray, shape: Shape) -> np.ndarray:
        encoding = tensor if self._has_same_integers(tensor) else self._tensor_map[tensor]
        return self._reorder(tensor, encoding.dequantize(array), False)

    def _is_unmatched_qdq(self, op: Op) -> bool:
        return self._is_mixed_precision and super()._is_unmatched_qdq(op)

    def has_different_precision(self, op: Op) -> bool:
        return self._is_mixed_precision

    def describe_static_mismatch(self, op: Op) -> str:
        return ""
