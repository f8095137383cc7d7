"""The inputs and outputs of a source model: which are images, and which have unset sizes."""

from collections.abc import Iterator

from workbench.errors import InputError
from workbench.graph import Network, Op, Tensor
from workbench.graph.op_traits import OpFamily, OpKind, OpTraits
from workbench.graph.tensor import format_shape
from workbench.lowering.lowerer import describe_shapes_remedy
from workbench.lowering.registry import FORMATS

NHWC_ORDER = (0, 2, 3, 1)


def _is_image_op(traits: OpTraits) -> bool:
    is_convolution = traits.family in (OpFamily.CONVOLUTION, OpFamily.DEPTHWISE)
    return is_convolution or traits.pool_layout is not None


def _keeps_axes(traits: OpTraits) -> bool:
    moves_axes = traits.kind in (OpKind.RESHAPE, OpKind.TRANSPOSE) or traits.index_layout
    return not moves_axes and traits.family not in (OpFamily.DENSE, OpFamily.CONTROL_FLOW)


def find_nchw_tensors(network: Network) -> set[Tensor]:
    """Return the tensors of rank 4 that have the axes of a convolution's or a pool's feature map.

    A model that transposes an NHWC input itself has none at its interface, and neither has a
    recurrent state that only happens to have rank 4.
    """
    graph, model_format = network.main, FORMATS[network.format]
    if not model_format.is_channels_first:
        return set()
    constants = {tensor for tensor in graph.tensors if tensor.is_constant}
    neighbors: dict[Tensor, list[list[Tensor]]] = {}
    pending: list[Tensor] = []

    def list_feature_maps(op: Op, operands: list[Tensor]) -> list[Tensor]:
        return [t for t in (*operands, *op.outputs) if len(t.shape) == 4 and t not in constants]

    for op in graph.ops:
        traits = model_format.get_op_traits(op)
        if constants.issuperset(op.operands):
            constants.update(op.outputs)
        elif _is_image_op(traits):
            pending += list_feature_maps(op, op.operands[:1])
        elif _keeps_axes(traits):
            for tensor in (members := list_feature_maps(op, op.operands)):
                neighbors.setdefault(tensor, []).append(members)
    found: set[Tensor] = set()
    while pending:
        if (tensor := pending.pop()) not in found:
            found.add(tensor)
            pending += (other for members in neighbors.get(tensor, ()) for other in members)
    return found


def check_image_sizes(source: Network) -> None:
    """Raise `InputError` for an image input whose dynamic height and width are both still 1."""
    for tensor in source.main.inputs:
        is_unset = tensor.shape[2:] == (1, 1) and 1 not in (tensor.signature or tensor.shape)[2:]
        if is_unset and tensor in find_nchw_tensors(source):
            raise InputError(
                f"{source.name} has a dynamic image size, and a .tflite file needs a fixed one. "
                f"{describe_shapes_remedy(tensor)}"
            )


def describe_implicit_choices(source: Network, converted: Network, io_layout: str) -> Iterator[str]:
    """Yield what a verdict on `converted` must add, as its reader may not have seen the card."""
    inputs, outputs = source.main.inputs, source.main.outputs
    batch_names = {tensor.signature[0] for tensor in inputs if tensor.signature} - {-1}
    for tensor in inputs:
        sizes = list(zip(tensor.signature or (), tensor.shape, strict=False))[1:]
        if any(declared != size == 1 and declared not in batch_names for declared, size in sizes):
            shape = format_shape(tensor.shape)
            yield f"Its input {tensor.name} is {shape}, with a dynamic size of 1."
    if io_layout == "keep" and any(op.type == "TRANSPOSE" for op in converted.main.ops):
        images = find_nchw_tensors(source).intersection([*inputs, *outputs])
        if any(1 < image.shape[1] < image.size // image.shape[0] for image in images):
            yield (
                "Its images are NCHW, which costs a TRANSPOSE of each on the device. To avoid "
                "that, start from model.convert_to_tflite() or the convert command, and pass an "
                "NCHW array as x.transpose(0, 2, 3, 1)."
            )
