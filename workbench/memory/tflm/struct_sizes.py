"""The sizes of tflite-micro's structures, on a 64-bit host and on a Cortex-M."""

from typing import NamedTuple

from workbench.targets.target import Cpu


class StructSizes(NamedTuple):
    """The sizes in bytes of the runtime's own structures."""

    pointer: int
    allocators: int
    options_allocator: int
    subgraph: int
    eval_tensor: int
    node: int
    tensor: int
    quantization: int
    scratch_request: int
    allocation_info: int
    variable_table: int
    variable: int


class KernelSizes(NamedTuple):
    """What every op of one type takes, whatever its operands."""

    options: int = 0  # bytes of its parsed builtin options
    options_alignment: int = 1
    op_data: int = 0  # bytes that its `Init` function allocates


# The host has the recording allocator of tflite-micro's Python package, which is the larger.
_HOST_STRUCTS = StructSizes(8, 448, 16, 24, 24, 64, 64, 24, 16, 32, 16, 40)
_CORTEX_M_STRUCTS = StructSizes(4, 116, 8, 8, 12, 32, 32, 12, 12, 24, 12, 20)

# By op type: the fields of `KernelSizes` on the host, and on a Cortex-M with CMSIS-NN, where an
# enumeration takes one byte. The latter come from a log of the firmware's allocations.
_FAMILIES = {
    "ABS RSQRT": ((0, 1, 28), (0, 1, 20)),
    "ADD": ((8, 4, 60), (2, 1, 60)),
    "ARG_MAX ARG_MIN SHAPE": ((4, 4, 0), (1, 1, 0)),
    "ASSIGN_VARIABLE": ((0, 1, 4), (0, 1, 0)),
    "AVERAGE_POOL_2D MAX_POOL_2D": ((40, 4, 32), (40, 4, 36)),
    "BATCH_MATMUL": ((3, 1, 32), (3, 1, 36)),
    "CALL_ONCE": ((4, 4, 8), (4, 4, 8)),
    "CAST": ((8, 4, 0), (2, 1, 0)),
    "CONCATENATION": ((8, 4, 80), (8, 4, 24)),
    "CONV_2D DEPTHWISE_CONV_2D": ((28, 4, 80), (28, 4, 60)),
    "CUMSUM RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": ((2, 1, 0), (2, 1, 0)),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH SPLIT SPLIT_V": ((4, 4, 0), (4, 4, 0)),
    "DEQUANTIZE QUANTIZE": ((0, 1, 32), (0, 1, 32)),
    "DIV": ((4, 4, 28), (1, 1, 28)),
    "ELU": ((0, 1, 256), (0, 1, 256)),
    "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL": ((0, 1, 32), (0, 1, 36)),
    "FULLY_CONNECTED": ((32, 8, 72), (16, 4, 72)),
    "GATHER PACK UNPACK": ((8, 4, 0), (8, 4, 0)),
    "HARD_SWISH": ((0, 1, 20), (0, 1, 20)),
    "IF WHILE": ((8, 4, 8), (8, 4, 8)),
    "L2_NORMALIZATION": ((4, 4, 4), (1, 1, 4)),
    "L2_POOL_2D": ((40, 4, 0), (40, 4, 0)),
    "LEAKY_RELU": ((4, 4, 24), (4, 4, 24)),
    "LOGISTIC TANH": ((0, 1, 16), (0, 1, 16)),
    "MEAN REDUCE_ALL REDUCE_MAX REDUCE_MIN SUM": ((1, 1, 44), (1, 1, 44)),
    "MIRROR_PAD": ((4, 4, 20), (1, 1, 20)),
    "MUL": ((4, 4, 36), (1, 1, 36)),
    "PAD PADV2": ((0, 1, 56), (0, 1, 56)),
    "PRELU RELU": ((0, 1, 28), (0, 1, 28)),
    "RELU6": ((0, 1, 8), (0, 1, 8)),
    "RESHAPE SQUEEZE": ((36, 4, 0), (36, 4, 0)),
    "SELECT_V2": ((0, 1, 1), (0, 1, 1)),
    "SOFTMAX": ((4, 4, 80), (4, 4, 64)),
    "SPACE_TO_BATCH_ND": ((0, 1, 4), (0, 1, 4)),
    "SQUARED_DIFFERENCE": ((0, 1, 112), (0, 1, 112)),
    "STRIDED_SLICE": ((24, 4, 84), (24, 4, 84)),
    "SUB": ((8, 4, 52), (2, 1, 52)),
    "SVDF": ((12, 4, 36), (8, 4, 40)),
    "TRANSPOSE_CONV": ((20, 4, 88), (16, 4, 76)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": ((16, 8, 688), (16, 4, 912)),
    "VAR_HANDLE": ((16, 8, 4), (8, 4, 4)),
}
_KERNEL_SIZES = {
    name: (KernelSizes(*host), KernelSizes(*cortex_m))
    for names, (host, cortex_m) in _FAMILIES.items()
    for name in names.split()
}
_NO_SIZES = KernelSizes(), KernelSizes()


def get_struct_sizes(cpu: Cpu) -> StructSizes:
    return _CORTEX_M_STRUCTS if cpu.uses_cmsis_nn else _HOST_STRUCTS


def get_kernel_sizes(op_type: str, cpu: Cpu) -> KernelSizes:
    return _KERNEL_SIZES.get(op_type, _NO_SIZES)[cpu.uses_cmsis_nn]
