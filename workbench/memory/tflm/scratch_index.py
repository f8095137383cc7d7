"""The one failure of a kernel that depends on the scratch buffers of the ops before it."""

from workbench.graph import Network, Op
from workbench.memory.tflm.requests import DISTINCT_CPUS, get_arena_requests
from workbench.targets.problems import Problem
from workbench.targets.support.findings import IN_DEBUG_BUILDS
from workbench.targets.support.linear import asserts_scratch_index
from workbench.targets.target import CPUS

_MIN_ASSERTED_INDEX = 4


def find_scratch_index_problems(network: Network, cpus: tuple[str, ...]) -> list[Problem]:
    """Return the ops at which CMSIS-NN's FULLY_CONNECTED finds its scratch index below 4."""
    kernels_by_op: dict[Op, set[str]] = {}
    for cpu in (cpu for cpu in DISTINCT_CPUS if cpu.uses_cmsis_nn):
        scratch_count = 0
        for op in network.main.ops:
            if scratch_count >= _MIN_ASSERTED_INDEX:
                break
            if asserts_scratch_index(op):
                kernels_by_op.setdefault(op, set()).add(cpu.kernels)
            scratch_count += len(get_arena_requests(op, cpu).scratch)
    cause = "CMSIS-NN's kernel asserts that 4 scratch buffers were requested before its own"
    remedy = "Define NDEBUG, or quantize its weights with a scale for each channel."
    return [
        Problem(op, "aborts", names, cause, remedy, IN_DEBUG_BUILDS, is_caveat=True)
        for op, kernels in kernels_by_op.items()
        if (names := tuple(name for name in cpus if CPUS[name].kernels in kernels))
    ]
