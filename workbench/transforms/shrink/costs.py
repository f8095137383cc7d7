"""What a rewrite costs on the target: estimated instructions, and arena bytes besides tensors."""

from collections.abc import Hashable, Iterable, Sequence

from workbench.graph import Network, Op
from workbench.memory.buffers import align_size
from workbench.memory.plan import Plan
from workbench.memory.tflm.requests import (
    compute_persistent_bytes,
    get_arena_requests,
    get_struct_sizes,
)
from workbench.targets.instructions import estimate_instructions, estimate_network_instructions
from workbench.targets.target import CPUS, Cpu, Target
from workbench.transforms.shrink.op_factory import StripeOpFactory
from workbench.transforms.shrink.stripes import OpCost, StripeOp

# The host has no instruction estimates. This CPU's plain C kernels are the nearest to its own.
_HOST_PROXY = "cortex-m0plus"
_SIGNIFICANT_ROW_BITS = 3


class InstructionEstimator:
    """Estimates instruction counts relative to those of an original network.

    Attributes:
        cpus: The CPUs that are estimated: the target's or, with no target, every Cortex-M.
        original_counts: The instructions of the original network on each of `cpus`.
    """

    def __init__(self, original: Network, target: Target | None) -> None:
        if target is None:
            self.cpus = [cpu for cpu in CPUS.values() if cpu.uses_cmsis_nn]
        else:
            self.cpus = [target.core if target.core.uses_cmsis_nn else CPUS[_HOST_PROXY]]
        self.original_counts = self.count_instructions(original)
        counts = dict(zip(self.cpus, self.original_counts, strict=True))
        self._distinct_counts = {cpu: counts[cpu] for cpu in _list_distinct_cpus(self.cpus)}

    def count_instructions(self, network: Network) -> list[int]:
        """Return a count for each of `cpus`. Ops with no estimate, such as custom ops, count 0."""
        return [sum(filter(None, estimate_network_instructions(network, c))) for c in self.cpus]

    def estimate_overhead(self, network: Network) -> float:
        """Return the largest relative increase of `network` over the original on any CPU."""
        pairs = zip(self.count_instructions(network), self.original_counts, strict=True)
        return max((count - original) / max(original, 1) for count, original in pairs)

    def estimate_fractions(self, op: Op) -> tuple[float, ...]:
        """Return the instructions of `op` as a fraction of the original's, per kernel library."""
        return tuple(
            (estimate_instructions(op, cpu) or 0) / max(original, 1)
            for cpu, original in self._distinct_counts.items()
        )


class CostModel:
    """The cost of each op that tiling may create, on all of the CPUs that a plan is for.

    The total is the maximum over those CPUs. Persistent bytes are therefore those of the CPU that
    has the most, and another CPU's scratch counts only where it exceeds the difference.

    Args:
        plan: The memory plan of the network to tile.
        instructions: The estimator for the target.
        allow_overlap: Whether an op's output may overlap its input.
    """

    def __init__(self, plan: Plan, instructions: InstructionEstimator, allow_overlap: bool) -> None:
        self.instructions, self.allow_overlap = instructions, allow_overlap
        tails = get_persistent_bytes(plan)
        self._largest_cpu = CPUS[max(tails, key=tails.__getitem__)]
        self._spare_bytes = {
            cpu: max(tails.values()) - tails[cpu.name]
            for cpu in _list_distinct_cpus(CPUS[name] for name in plan.cpus)
        }
        self._stripe_op_costs: dict[Hashable, OpCost] = {}
        self._samples: dict[Hashable, tuple[OpCost, int]] = {}  # with the row count of each

    def get_scratch_buffers(self, op: Op) -> tuple[Sequence[int], int]:
        """Return the scratch buffers of `op` that add most to the total, and the bytes they add."""
        buffers: Sequence[int] = ()
        added_bytes = 0
        for cpu, spare_bytes in self._spare_bytes.items():
            sizes = get_arena_requests(op, cpu).scratch
            if (excess_bytes := sum(map(align_size, sizes)) - spare_bytes) > added_bytes:
                buffers, added_bytes = sizes, excess_bytes
        return buffers, added_bytes

    def compute_op_cost(self, op: Op) -> OpCost:
        cpu = self._largest_cpu
        persistent = get_arena_requests(op, cpu).persistent
        # A copy has a constant of its own. Other ops share theirs.
        constant_bytes = get_struct_sizes(cpu).eval_tensor * (op.type in ("SLICE", "GATHER"))
        return OpCost(
            self.get_scratch_buffers(op)[1],
            compute_persistent_bytes(op.type, cpu, persistent) + constant_bytes,
            self.instructions.estimate_fractions(op),
        )

    def get_stripe_op_cost(self, axis: int, stripe_op: StripeOp) -> OpCost:
        """Return the cost of `stripe_op`. It is cached by shape, as the search asks very often."""
        op_type, _, output, _, has_valid_padding = stripe_op
        row_count = output.stop - output.start
        key = (output.tensor, axis, op_type, has_valid_padding, output.padding_columns, row_count)
        cost = self._stripe_op_costs.get(key)
        if cost is None:
            # The cost is nearly proportional to the rows, so similar heights share one estimate.
            shift = max(row_count.bit_length() - _SIGNIFICANT_ROW_BITS, 0)
            sample_key = (*key[:-1], row_count >> shift << shift)
            if sample_key not in self._samples:
                op = StripeOpFactory(axis, self.allow_overlap, {}).create_op(stripe_op)
                self._samples[sample_key] = self.compute_op_cost(op), row_count
            sample, sample_row_count = self._samples[sample_key]
            scaled = tuple(n * row_count / sample_row_count for n in sample.instructions)
            cost = self._stripe_op_costs[key] = sample._replace(instructions=scaled)
        return cost


def get_persistent_bytes(plan: Plan) -> dict[str, int]:
    """Return, by CPU name, the bytes of the arena that are neither activations nor scratch."""
    return {
        name: sum(items.values()) - items["activations"] - items["scratch"]
        for name, items in plan.items_by_cpu.items()
    }


def _list_distinct_cpus(cpus: Iterable[Cpu]) -> list[Cpu]:
    """Return the first of `cpus` with each kernel library."""
    first_cpus: dict[str, Cpu] = {}
    for cpu in cpus:
        first_cpus.setdefault(cpu.kernels, cpu)
    return list(first_cpus.values())
