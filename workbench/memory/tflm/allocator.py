"""The arena size that tflite-micro needs, computed by replaying its allocations in order.

The arena has a head, where activations and scratch buffers share space, and a tail of persistent
allocations, which grows down from the end. During `AllocateTensors()` the head holds temporary
structures instead; for a small model those can determine the arena size.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

from workbench.formats.tflite.format_data import get_tensor_data
from workbench.graph import Network, Op, Tensor
from workbench.memory.buffers import Buffer, align_size, build_interference_graph
from workbench.memory.liveness import UNWRITTEN, LiveRange, is_planned
from workbench.memory.tensor_allocation import allocate_first_fit
from workbench.memory.tflm.operands import get_input, get_output
from workbench.memory.tflm.requests import ArenaRequests
from workbench.memory.tflm.struct_sizes import StructSizes, get_kernel_sizes, get_struct_sizes
from workbench.targets.target import Cpu

CATEGORIES = ("activations", "scratch", "variables", "per-op data", "bookkeeping", "set-up")

# By op type, the inputs that `Prepare` fetches twice. -1 is the output.
_REPEATED_LOOKUPS = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), (0, 1, -1)),
    **dict.fromkeys(("MEAN", "REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN", "SUM"), (0, 1, -1)),
    **dict.fromkeys(("CONCATENATION", "TANH"), (0,)),
    "TRANSPOSE_CONV": (1, 2, -1),
}
_CMSIS_NN_REPEATED_LOOKUPS = _REPEATED_LOOKUPS | {"AVERAGE_POOL_2D": (0, -1)}
_PLANNER_RECORD_BYTES = 40
_MAX_SCRATCH_BUFFERS_PER_OP = 12
_MAX_PAIRS = 1_000_000


class HeadAllocation(NamedTuple):
    offsets: list[int]  # one per live range
    activations: int  # bytes
    scratch: int  # bytes that the scratch buffers add
    variables: frozenset[Tensor] = frozenset()  # those that the offline plan puts in the head


def plan_head(
    network: Network, live_ranges: Sequence[LiveRange], offline_offsets: Mapping[Tensor, int]
) -> HeadAllocation | None:
    """Emulate tflite-micro's greedy planner. Return None if too many buffers are live at once."""
    # Tensors that no op accesses are allocated too, all live at one step before the first.
    accessed = {live_range.tensor for live_range in live_ranges}
    unused = [t for g in network.graphs for t in g.tensors if is_planned(t) and t not in accessed]
    buffers = [live_range.buffer for live_range in live_ranges]
    buffers += [Buffer(UNWRITTEN, 0, align_size(tensor.nbytes)) for tensor in unused]
    tensors = [*(live_range.tensor for live_range in live_ranges), *unused]
    offsets = [offline_offsets.get(tensor, -1) if tensor else -1 for tensor in tensors]
    # Largest first; among equal sizes, the last in the file first.
    order = [i for i in reversed(range(len(buffers))) if offsets[i] < 0]
    order.sort(key=lambda i: -buffers[i].size)
    neighbors = build_interference_graph(buffers, _MAX_PAIRS) if order else []
    if neighbors is None:
        return None
    allocate_first_fit(buffers, neighbors, order, offsets)
    ends = [offset + buffer.size for offset, buffer in zip(offsets, buffers, strict=True)]
    activations = max((end for end, t in zip(ends, tensors, strict=True) if t), default=0)
    variables = frozenset(tensor for tensor in offline_offsets if tensor.is_variable)
    return HeadAllocation(
        offsets[: len(live_ranges)], activations, max(ends, default=0) - activations, variables
    )


def count_temporary_bytes(network: Network, cpu: Cpu) -> dict[Op, int]:
    """Return, by op, the bytes of the `TfLiteTensor` structures that its `Prepare` fetches."""
    lookups = _CMSIS_NN_REPEATED_LOOKUPS if cpu.uses_cmsis_nn else _REPEATED_LOOKUPS
    tensor_bytes = cache(partial(_count_tensor_struct_bytes, struct_sizes=get_struct_sizes(cpu)))
    temporary_bytes = {}
    for op in network.iterate_ops():
        repeated = [
            get_input(op, i) if i >= 0 else get_output(op) for i in lookups.get(op.type, ())
        ]
        inputs = op.operands[1:] if op.type == "TRANSPOSE_CONV" else op.operands  # not the shape
        temporary_bytes[op] = sum(map(tensor_bytes, (*inputs, *op.outputs, *repeated)))
    return temporary_bytes


def compute_arena_breakdown(
    network: Network,
    requests: Mapping[Op, ArenaRequests],
    temporary_bytes: Mapping[Op, int],
    head: HeadAllocation,
    cpu: Cpu,
) -> dict[str, int]:
    """Return the bytes for each of `CATEGORIES`. They sum to the smallest arena, 16-aligned."""
    arena = _ArenaEmulator(get_struct_sizes(cpu))
    kernels = {op: get_kernel_sizes(op.type, cpu) for op in network.iterate_ops()}
    arena.allocate_model(network)
    for kernel in kernels.values():
        arena.allocate_persistent("per-op data", kernel.options, kernel.options_alignment)
    for op, kernel in kernels.items():
        for size in (kernel.op_data, *requests[op].initial):
            arena.allocate_persistent("per-op data", size)
    handles = _map_handles_to_variables(network)
    for op in network.iterate_ops():
        arena.prepare_op(requests[op], temporary_bytes[op])
        if op.type == "ASSIGN_VARIABLE" and len(op.operands) == 2:
            arena.allocate_variable(handles.get(op.operands[0], op.operands[0]), op.operands[1])
    arena.commit_memory_plan(network, head)
    arena.allocate_io_tensors(network)
    sizes = arena.bytes_by_category + Counter(activations=head.activations, scratch=head.scratch)
    steady_bytes = sizes.total()
    sizes["bookkeeping"] += align_size(steady_bytes) - steady_bytes
    sizes["set-up"] = max(align_size(arena.peak_bytes) - align_size(steady_bytes), 0)
    return {category: sizes[category] for category in CATEGORIES}


class _ArenaEmulator:
    def __init__(self, struct_sizes: StructSizes) -> None:
        self.bytes_by_category: Counter[str] = Counter()
        self.peak_bytes = 0  # of head plus tail, during `AllocateTensors()`
        self._struct_sizes = struct_sizes
        self._tail = 0
        self._scratch_count = 0
        self._assigned: set[object] = set()

    def allocate_persistent(self, category: str, size: int, alignment: int = 16) -> None:
        if size:
            tail = align_size(self._tail + size, alignment)
            self.bytes_by_category[category] += tail - self._tail
            self._tail = tail

    def _allocate_bookkeeping(self, size: int) -> None:
        self.allocate_persistent("bookkeeping", size, self._struct_sizes.pointer)

    def _allocate_temporary(self, size: int, aligned_size: int = 0) -> None:
        """Add `size` bytes and then an aligned block to the list of scratch requests."""
        request_count = self._scratch_count + _MAX_SCRATCH_BUFFERS_PER_OP
        head_bytes = self._struct_sizes.scratch_request * request_count + size
        if aligned_size:
            head_bytes = align_size(head_bytes) + align_size(aligned_size)
        self.peak_bytes = max(self.peak_bytes, self._tail + head_bytes)

    def allocate_model(self, network: Network) -> None:
        struct_sizes = self._struct_sizes
        self._allocate_bookkeeping(struct_sizes.allocators)
        if variable_count := count_resource_variables(network):
            self.allocate_persistent("bookkeeping", struct_sizes.variable_table)
            self.allocate_persistent("bookkeeping", struct_sizes.variable * variable_count)
        self._allocate_bookkeeping(struct_sizes.options_allocator)
        self._allocate_bookkeeping(struct_sizes.subgraph * len(network.graphs))
        for graph in network.graphs:
            self._allocate_bookkeeping(
                struct_sizes.eval_tensor * len(graph.tensors) + struct_sizes.node * len(graph.ops)
            )

    def prepare_op(self, requests: ArenaRequests, temporary_bytes: int) -> None:
        for size in requests.persistent:
            self.allocate_persistent("per-op data", size)
        self._allocate_temporary(temporary_bytes)
        self._scratch_count += len(requests.scratch)

    def allocate_variable(self, variable: object, value: Tensor) -> None:
        if variable not in self._assigned:
            self._assigned.add(variable)
            self.allocate_persistent("variables", value.nbytes)

    def commit_memory_plan(self, network: Network, head: HeadAllocation) -> None:
        struct_sizes = self._struct_sizes
        tensors = [tensor for graph in network.graphs for tensor in graph.tensors]
        self._allocate_bookkeeping(struct_sizes.pointer * self._scratch_count)
        for tensor in tensors:
            if tensor.is_variable and tensor not in head.variables:
                self.allocate_persistent("variables", tensor.nbytes)
        count = sum(is_planned(t) and t.size > 0 for t in tensors)
        count += len(head.variables) + self._scratch_count
        records = struct_sizes.allocation_info * (len(tensors) + self._scratch_count)
        self._allocate_temporary(
            struct_sizes.pointer * len(network.graphs) + records, _PLANNER_RECORD_BYTES * count
        )

    def allocate_io_tensors(self, network: Network) -> None:
        """Allocate the `TfLiteTensor` that the interpreter keeps for each input and output."""
        for tensors in (network.main.inputs, network.main.outputs):
            self.allocate_persistent("bookkeeping", self._struct_sizes.pointer * len(tensors))
            for tensor in tensors:
                self._allocate_bookkeeping(_count_tensor_struct_bytes(tensor, self._struct_sizes))


def _count_tensor_struct_bytes(tensor: Tensor, struct_sizes: StructSizes) -> int:
    scales = (get_tensor_data(tensor).quantization_record or {}).get("scale", ())
    count = len(tensor.quantization.scales if tensor.quantization else scales)
    quantization = struct_sizes.quantization + 4 + 4 * count if count else 0
    return align_size(struct_sizes.tensor + quantization, struct_sizes.pointer)


def count_resource_variables(network: Network) -> int:
    """Return the capacity of the `MicroResourceVariables` that the arena is computed for."""
    return len(set(_map_handles_to_variables(network).values()))


def _map_handles_to_variables(network: Network) -> dict[Tensor, object]:
    """Map each handle tensor to the (container, name) of its resource variable."""
    return {
        tensor: (op.attributes.get("container"), op.attributes.get("shared_name"))
        for op in network.iterate_ops()
        if op.type == "VAR_HANDLE"
        for tensor in op.outputs
    }
