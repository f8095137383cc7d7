"""The arena that a network needs on each CPU: its allocation plus the runtime's own data."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from workbench.graph import Network, Op
from workbench.lowering.registry import FORMATS
from workbench.memory.network_allocation import NetworkAllocation
from workbench.memory.tflm import allocator
from workbench.memory.tflm.requests import ArenaRequests, get_arena_requests
from workbench.targets.target import Cpu

# For each custom op, the sizes in bytes of its scratch buffers and of its persistent buffers.
type CustomRequests = Mapping[Op, tuple[Sequence[int], Sequence[int]]]


class _Build(NamedTuple):
    requests: dict[Op, ArenaRequests]
    allocation: NetworkAllocation


def collect_arena_requests(
    network: Network, custom_requests: CustomRequests, cpu: Cpu
) -> dict[Op, ArenaRequests]:
    """Return the buffers that the kernels of `cpu` and the custom ops request, by op."""
    builtin_ops = network.iterate_ops() if FORMATS[network.format].runs_on_tflm else ()
    requests = {op: get_arena_requests(op, cpu) for op in builtin_ops}
    return requests | {op: ArenaRequests(*sizes) for op, sizes in custom_requests.items()}


class ArenaAccounting:
    """One network's arena on any CPU. CPUs with equal scratch buffers share one allocation."""

    def __init__(self, network: Network, custom_requests: CustomRequests, effort: float) -> None:
        self._network, self._custom_requests, self._effort = network, custom_requests, effort
        self._allocations: dict[object, NetworkAllocation] = {}  # by scratch buffers
        self._builds: dict[str, _Build] = {}  # by `Cpu.kernels`
        self._breakdowns: dict[str, dict[str, int]] = {}  # by `Cpu.kernels`
        self._temporary_bytes: dict[bool, dict[Op, int]] = {}  # by `Cpu.uses_cmsis_nn`

    def get_allocation(self, cpu: Cpu) -> NetworkAllocation:
        return self._get_build(cpu).allocation

    def get_breakdown(self, cpu: Cpu) -> dict[str, int]:
        """Return the bytes for each of `allocator.CATEGORIES`."""
        if cpu.kernels not in self._breakdowns:
            self._breakdowns[cpu.kernels] = self._compute_breakdown(cpu)
        return self._breakdowns[cpu.kernels]

    def _get_build(self, cpu: Cpu) -> _Build:
        if cpu.kernels not in self._builds:
            requests = collect_arena_requests(self._network, self._custom_requests, cpu)
            scratch = {op: tuple(r.scratch) for op, r in requests.items() if r.scratch}
            key = tuple(scratch.items())
            if key not in self._allocations:
                self._allocations[key] = NetworkAllocation(self._network, scratch, self._effort)
            self._builds[cpu.kernels] = _Build(requests, self._allocations[key])
        return self._builds[cpu.kernels]

    def _compute_breakdown(self, cpu: Cpu) -> dict[str, int]:
        (requests, allocation), network = self._get_build(cpu), self._network
        if allocation.runs_on_tflm:
            head = allocation.tflm_head or allocator.HeadAllocation([], allocation.lower_bound, 0)
            if (key := cpu.uses_cmsis_nn) not in self._temporary_bytes:
                self._temporary_bytes[key] = allocator.count_temporary_bytes(network, cpu)
            temporary_bytes = self._temporary_bytes[key]
            return allocator.compute_arena_breakdown(network, requests, temporary_bytes, head, cpu)
        tensors = (tensor for graph in network.graphs for tensor in graph.tensors)
        return dict.fromkeys(allocator.CATEGORIES, 0) | {
            "activations": allocation.size,
            "variables": sum(tensor.nbytes for tensor in tensors if tensor.is_variable),
            "per-op data": sum(sum(request.persistent) for request in requests.values()),
        }
