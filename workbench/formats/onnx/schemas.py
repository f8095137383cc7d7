"""Looks up op schemas in the onnx package, and verifies nodes against them."""

from functools import lru_cache

from onnx import AttributeProto, NodeProto, TensorProto, defs

from workbench.errors import InvalidModelError
from workbench.formats.onnx.format_data import get_op_data, get_tensor_data
from workbench.formats.onnx.storage import get_element_type
from workbench.graph import Op


@lru_cache(maxsize=1024)
def _lookup_schema(op_type: str, domain: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, max(min(opset, 2**31 - 1), 0), domain)
    except defs.SchemaError:
        return None


def get_schema(op: Op) -> defs.OpSchema | None:
    data = get_op_data(op)
    return _lookup_schema(data.op_type, data.domain, data.opset)


def check_node(node: NodeProto, schema: defs.OpSchema) -> None:
    """Verify the operand counts and attribute types that lowerings and shape inference rely on."""
    operand_lists = (
        ("inputs", node.input, schema.inputs, schema.min_input, schema.max_input),
        ("outputs", node.output, schema.outputs, schema.min_output, schema.max_output),
    )
    for direction, names, formals, min_count, max_count in operand_lists:
        if not min_count <= len(names) <= max_count:
            raise InvalidModelError(f"this op type cannot have {len(names)} {direction}.")
        for position, name in enumerate(names):
            formal = formals[min(position, len(formals) - 1)]
            if not name and formal.option != defs.OpSchema.FormalParameterOption.Optional:
                raise InvalidModelError(f"the required operand {formal.name} is missing.")
    attribute_types = {attribute.name: attribute.type for attribute in node.attribute}
    for name, formal_attribute in schema.attributes.items():
        if name in attribute_types:
            type_name = formal_attribute.type.name  # type: ignore[attr-defined]
            actual_type = AttributeProto.AttributeType.Name(attribute_types[name])
            if actual_type != type_name:
                raise InvalidModelError(
                    f"the attribute {name} must be of type {type_name.lower()}, "
                    f"got {actual_type.lower()}."
                )
        elif formal_attribute.required:
            raise InvalidModelError(f"the attribute {name} is missing.")


def check_types(op: Op, schema: defs.OpSchema) -> None:
    formals = schema.inputs
    for position, tensor in enumerate(op.inputs[: len(op.inputs) - get_op_data(op).capture_count]):
        if tensor and (data := get_tensor_data(tensor)).has_type and data.non_tensor_type is None:
            formal = formals[min(position, len(formals) - 1)]
            type_name = TensorProto.DataType.Name(get_element_type(tensor)).lower()
            if f"tensor({type_name})" not in formal.types:
                raise InvalidModelError(f"the input {formal.name} cannot be {type_name}.")
