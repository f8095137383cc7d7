"""The `format_data` of TOSA networks, ops and tensors."""

from dataclasses import dataclass, field

from workbench.graph import Op, Shape, Tensor


@dataclass(frozen=True)
class TosaNetworkData:
    """The file that a network was read from. An extracted subgraph has none."""

    source_bytes: bytes = field(repr=False)


@dataclass
class TosaOpData:
    fused_ops: tuple[Op, ...] = ()  # the members of a fusion group, if the op replaces one
    uninitialized_variable: str | None = None  # a variable that the op reads before it has a value


@dataclass
class TosaTensorData:
    type_name: str  # from `schema.TYPES`, or "UNDECLARED" if the block only refers to the tensor
    is_unranked: bool = False
    invalid_shape: Shape | None = None  # the declared shape, if it has a size below -1
    variable_name: str = ""  # shared by all blocks that use the variable
    declaration: tuple[int, int] = (0, 0)  # graph and tensor index of a variable's first use


def get_op_data(op: Op) -> TosaOpData:
    op_data: TosaOpData = op.format_data
    return op_data


def get_tensor_data(tensor: Tensor) -> TosaTensorData:
    tensor_data: TosaTensorData = tensor.format_data
    return tensor_data
