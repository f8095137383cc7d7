"""Rewrites tiled regions as builtin ops."""

from collections.abc import Sequence

from workbench.graph import Network, Op, Tensor
from workbench.graph.editor import GraphEditor
from workbench.targets.support.kernels import MAX_CONCATENATION_INPUTS
from workbench.transforms.shrink.op_factory import StripeOpFactory
from workbench.transforms.shrink.stripes import StripeOp, TensorSlice, make_tensor_slice
from workbench.transforms.shrink.tiling import RegionTiling


def apply_tilings(
    network: Network, tilings: Sequence[RegionTiling], allow_overlap: bool = False
) -> tuple[Network, dict[int, Tensor]]:
    """Return a copy of `network` with `tilings` applied, without dead tensors or an offline plan.

    The second result maps the index in `network` of each tensor that survives to its copy.
    """
    editor = GraphEditor(network)
    constants: dict[tuple, Tensor] = {}
    for tiling in tilings:
        factory = StripeOpFactory(tiling.region.axis, allow_overlap, constants)
        original_ops = [layer.op for layer in tiling.region.layers]
        editor.replace_ops(original_ops, _TilingEmitter(tiling, factory).ops)
    result = editor.finalize()
    live_tensors = set(result.main.tensors)
    copies = {tensor.index: editor.get_copy(tensor) for tensor in network.main.tensors}
    return result, {index: copy for index, copy in copies.items() if copy in live_tensors}


class _TilingEmitter:
    """Emits into `ops` the stripes of one region, then the concatenation of their outputs."""

    def __init__(self, tiling: RegionTiling, factory: StripeOpFactory) -> None:
        self.ops: list[Op] = []
        self._axis, self._factory = tiling.region.axis, factory
        sources = {tensor: self._make_full_slice(tensor) for tensor in tiling.region.inputs}
        for index, iteration in enumerate(tiling.iterations):
            factory.label = f"strip {index}"
            for input_slice in iteration.stripe.inputs:
                self._emit_slice(sources[input_slice.tensor], input_slice)
            for tensor, start in iteration.trimmed_starts.items():
                remainder = make_tensor_slice(tensor, self._axis, start, tensor.shape[self._axis])
                self._emit_slice(sources[tensor], remainder)
                sources[tensor] = remainder
            self.ops += map(factory.create_op, iteration.stripe.ops)
        factory.label = "strips"
        for position, tensor in enumerate(tiling.region.outputs):
            slices = [iteration.stripe.outputs[position] for iteration in tiling.iterations]
            self._emit_concatenation(slices, self._make_full_slice(tensor))

    def _make_full_slice(self, tensor: Tensor) -> TensorSlice:
        full_slice = make_tensor_slice(tensor, self._axis, 0, tensor.shape[self._axis])
        self._factory.tensors[full_slice] = tensor
        return full_slice

    def _emit_slice(self, source: TensorSlice, target: TensorSlice) -> None:
        if (source.start, source.stop) == (target.start, target.stop):
            self._factory.tensors[target] = self._factory.get_tensor(source)
        else:
            self.ops.append(self._factory.create_op(StripeOp("SLICE", (source,), target)))

    def _emit_concatenation(self, slices: list[TensorSlice], output: TensorSlice) -> None:
        while len(slices) > MAX_CONCATENATION_INPUTS:
            count = min(len(slices) - MAX_CONCATENATION_INPUTS + 1, MAX_CONCATENATION_INPUTS)
            prefix = make_tensor_slice(output.tensor, self._axis, 0, slices[count - 1].stop)
            self._emit_concatenation(slices[:count], prefix)
            slices = [prefix, *slices[count:]]
        self.ops.append(self._factory.create_op(StripeOp("CONCATENATION", tuple(slices), output)))
