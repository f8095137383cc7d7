"""Ops that ONNX defines as functions of other ops. The onnx package supplies their bodies."""

from onnx import FunctionProto, ModelProto, TypeProto, helper

from workbench.core.dtypes import INTEGERS
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.onnx.format_data import get_op_data
from workbench.formats.onnx.lowerings.operands import get_operand
from workbench.formats.onnx.lowerings.registry import lowers
from workbench.formats.onnx.parsing import inline_functions, translate_onnx_errors
from workbench.formats.onnx.reader import read_model_proto
from workbench.formats.onnx.schemas import get_schema
from workbench.formats.onnx.storage import get_element_type
from workbench.formats.onnx.writer import build_node_proto
from workbench.lowering.context import DataDependentError, LoweringContext
from workbench.lowering.lowerer import LazyOperand, Lowerer

_DOMAIN = "workbench.expanded"


@lowers(
    "AffineGrid",
    "Attention",
    "BlackmanWindow",
    "CausalConvWithState",
    "CenterCropPad",
    "GeGLU",
    "GroupedMatMul",
    "HammingWindow",
    "HannWindow",
    "LinearAttention",
    "LogCumSumExp",
    "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss",
    "Pack",
    "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
    "Unpack",
)
def lower_function_op(ctx: LoweringContext) -> list[LazyOperand | None]:
    network = read_model_proto(inline_functions(_build_function_call(ctx)), None)
    present = [position for position in range(len(ctx.op.inputs)) if ctx.has_input(position)]
    operands = [get_operand(ctx, position) for position in present]
    try:
        results = Lowerer(network).inline(network.main, operands)
    except DataDependentError:  # an integer input is a size or a shape
        pairs = zip(present, operands, strict=True)
        operands = [ctx.constant(position) if x.dtype in INTEGERS else x for position, x in pairs]
        try:
            results = Lowerer(network).inline(network.main, operands)
        except DataDependentError as error:
            raise UnsupportedError(
                "the op's function body has a loop too long to unroll."
            ) from error
    by_slot = dict(zip(get_op_data(ctx.op).output_slots, results, strict=True))
    return [by_slot.get(slot) for slot in range(max(by_slot) + 1)]


def _build_function_call(ctx: LoweringContext) -> ModelProto:
    """Build a model that calls the op's function body on inputs of the current shapes."""
    schema, node = get_schema(ctx.op), build_node_proto(ctx.network, ctx.op)
    assert schema is not None
    ctx.unread_attributes -= schema.attributes.keys()
    for name, attribute in schema.attributes.items():
        if name not in ctx.op.attributes and attribute.default_value.type:
            node.attribute.append(attribute.default_value)
    node.input[:] = [name and f"input {position}" for position, name in enumerate(node.input)]
    types = [
        helper.make_tensor_type_proto(
            get_element_type(ctx.get_tensor(position)), ctx.get_lazy_operand(position).shape
        )
        if name
        else TypeProto()
        for position, name in enumerate(node.input)
    ]
    with translate_onnx_errors(InvalidModelError, "onnx cannot expand the op's function body"):
        if schema.has_context_dependent_function:  # type: ignore[attr-defined]
            version = min(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
            arguments = (
                node.SerializeToString(),
                [type_proto.SerializeToString() for type_proto in types],
            )
            data = schema.get_context_dependent_function_with_opset_version(version, *arguments)  # type: ignore[attr-defined]
        else:
            data = schema.get_function_with_opset_version(min(schema.function_opset_versions))  # type: ignore[attr-defined]
    if not data:
        raise UnsupportedError("onnx defines no function body for these attributes and types.")
    body = FunctionProto.FromString(data)
    body.domain = node.domain = _DOMAIN
    inputs = [
        helper.make_value_info(*pair) for pair in zip(node.input, types, strict=True) if pair[0]
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opsets = [*body.opset_import, helper.make_opsetid(_DOMAIN, 1)]
    graph = helper.make_graph([node], ctx.op.type, inputs, outputs)
    return helper.make_model(graph, opset_imports=opsets, functions=[body])
