"""What one op takes from the arena on one CPU. The results depend only on `Cpu.kernels`."""

from collections.abc import Sequence

from workbench.graph import Op
from workbench.memory.buffers import align_size
from workbench.memory.tflm.cmsis_nn_requests import CMSIS_NN_REQUESTS
from workbench.memory.tflm.custom_requests import get_custom_requests
from workbench.memory.tflm.reference_requests import REFERENCE_REQUESTS, ArenaRequests
from workbench.memory.tflm.struct_sizes import get_kernel_sizes, get_struct_sizes
from workbench.targets.target import CPUS, Cpu

__all__ = [
    "DISTINCT_CPUS",
    "ArenaRequests",
    "compute_persistent_bytes",
    "get_arena_requests",
    "get_struct_sizes",
]

# The first CPU with each kernel library.
DISTINCT_CPUS = tuple({cpu.kernels: cpu for cpu in reversed(CPUS.values())}.values())[::-1]
_NO_REQUESTS = ArenaRequests()


def get_arena_requests(op: Op, cpu: Cpu) -> ArenaRequests:
    """Return the scratch and persistent buffers that the kernel for `op` requests on `cpu`."""
    if op.is_custom:
        return get_custom_requests(op, cpu) or _NO_REQUESTS
    request = (CMSIS_NN_REQUESTS if cpu.uses_cmsis_nn else REFERENCE_REQUESTS).get(op.type)
    return request(op, cpu) if request else _NO_REQUESTS


def compute_persistent_bytes(op_type: str, cpu: Cpu, persistent: Sequence[int] = ()) -> int:
    """Return the tail bytes of one more op with one output, which requests `persistent`."""
    kernel, structs = get_kernel_sizes(op_type, cpu), get_struct_sizes(cpu)
    buffer_bytes = sum(map(align_size, (kernel.op_data, *persistent)))
    return structs.node + structs.eval_tensor + kernel.options + buffer_bytes
