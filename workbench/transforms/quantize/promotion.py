"""Orders the steps from narrow to wide types, by the noise that each removes for its cost."""

from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from workbench.graph import Graph, Op, Quantization, Tensor
from workbench.targets.instructions import estimate_instructions, estimate_network_instructions
from workbench.targets.target import CPUS, Cpu, Target
from workbench.transforms.quantize.builder import (
    QuantizedNetwork,
    build_network,
    exclude_unquantizable_ops,
    find_failing_ops,
)
from workbench.transforms.quantize.calibration import CalibratedNetwork
from workbench.transforms.quantize.channel_links import DisjointSets
from workbench.transforms.quantize.instrumentation import insert_op_switches, insert_tensor_switches
from workbench.transforms.quantize.measurement import NoiseMeter
from workbench.transforms.quantize.op_constraints import (
    QuantizationRule,
    get_rule,
    propagate_shared_ranges,
)
from workbench.transforms.quantize.options import Precisions
from workbench.transforms.quantize.range_analysis import exclude_sentinels
from workbench.utils.progress import track_progress

DEFAULT_CPU = "cortex-m4"  # for estimates where no Cortex-M is named
_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)
_MAX_BLOCK_COUNT = 48  # consecutive tensors or ops beyond this count are promoted together
_SAMPLE_COUNT = 16  # for each block


def order_int8_promotions(
    calibrated: CalibratedNetwork, precisions: Precisions, indices: Set[int], meter: NoiseMeter
) -> list[Precisions]:
    """Return `precisions`, then with fewer and fewer of the ops `indices` in int4, but not none."""
    instrumented, ops = insert_op_switches(calibrated, precisions)
    blocks = _merge_into_blocks([[op] for op in ops if op.index in indices])
    switches = [[op in block for op in ops] for block in blocks]
    weight_counts = [sum(op.operands[1].size for op in block) for block in blocks]
    ratios = _measure_switched_noise(instrumented, switches, meter) / weight_counts
    steps = []
    for position in np.argsort(-ratios, kind="stable"):
        steps.append(precisions)
        promoted = {op.index for op in blocks[position]}
        precisions = replace(precisions, int4_ops=precisions.int4_ops - promoted)
    return steps


def order_int16_promotions(
    calibrated: CalibratedNetwork,
    precisions: Precisions,
    meter: NoiseMeter,
    target: Target | None,
    ram_bytes: int,
) -> list[Precisions]:
    """Return `precisions` with more and more ops in int16, up to all that `target` runs so.

    A tensor gains precision only once its producer and all its consumers are int16, so each step
    promotes the ops around some tensors. `ram_bytes` is the arena for `precisions`.
    """
    graph = calibrated.network.main
    if precisions.default_dtype == _INT16:
        return []

    def promote_ops(indices: Set[int]) -> Precisions:
        return replace(
            precisions, op_dtypes={**precisions.op_dtypes, **dict.fromkeys(indices, _INT16)}
        )

    indices = {op.index for op in graph.ops} - precisions.op_dtypes.keys() - precisions.int4_ops
    narrow, _ = exclude_unquantizable_ops(calibrated, precisions)
    wide, _ = exclude_unquantizable_ops(calibrated, promote_ops(indices))
    networks = build_network(calibrated, narrow), build_network(calibrated, wide)
    indices &= {op.index for op in graph.ops if wide.get_dtype(op) is not None}
    indices -= find_failing_ops(networks[1], target)
    if not indices:
        return []
    int8_ops = {op for op in graph.ops if narrow.get_dtype(op) == _INT8}
    ranges = propagate_shared_ranges(graph, int8_ops, exclude_sentinels(graph, calibrated.ranges))
    fixed = {t for op in int8_ops if op.index not in indices for t in (*op.operands, *op.outputs)}
    rounded = {t for op in int8_ops for t in (*op.operands, *op.outputs) if t in ranges}
    groups = _group_by_shared_scale(graph, rounded, int8_ops)
    blocks = _merge_into_blocks([group for group in groups if fixed.isdisjoint(group)])
    instrumented = insert_tensor_switches(replace(calibrated, ranges=ranges), blocks)
    noise = _measure_switched_noise(instrumented, np.eye(len(blocks), dtype=bool).tolist(), meter)
    is_promotable = np.array([op.index in indices for op in graph.ops])
    cost_model = _CostModel(graph, narrow, networks, target, ram_bytes)
    block_ops = np.array([cost_model.find_adjacent_ops(block) for block in blocks], bool)
    masks = _order_greedily(
        block_ops.reshape(-1, len(graph.ops)) & is_promotable, noise, cost_model
    )
    if not (masks and np.array_equal(masks[-1], is_promotable)):
        masks.append(is_promotable)
    return [promote_ops({graph.ops[i].index for i in np.flatnonzero(mask)}) for mask in masks]


def _order_greedily(
    block_ops: np.ndarray, noise: np.ndarray, cost_model: _CostModel
) -> list[np.ndarray]:
    """Return masks of more and more ops. `block_ops` has the mask of each block's ops as a row."""
    mask, masks = np.zeros(block_ops.shape[1], bool), []
    while (is_pending := (block_ops & ~mask).any(axis=1)).any():
        candidates = block_ops[is_pending] | mask
        is_completed = (~candidates).astype(np.float32) @ block_ops[is_pending].T == 0
        costs, exceeds_ram = cost_model.estimate_costs(np.vstack([mask, candidates]))
        gains, extra_costs = is_completed @ noise[is_pending], costs[1:] - costs[0]
        ratios = gains / extra_costs.clip(1e-3)
        mask = candidates[np.lexsort([-ratios, exceeds_ram[1:]])[0]]
        masks.append(mask)
    return masks


class _CostModel:
    """A quick estimate of RAM and instructions for any set of int16 ops, to order the steps."""

    def __init__(
        self,
        graph: Graph,
        narrow: Precisions,
        networks: tuple[QuantizedNetwork, QuantizedNetwork],
        target: Target | None,
        ram_bytes: int,
    ) -> None:
        cpu = target.core if target and target.core.uses_cmsis_nn else CPUS[DEFAULT_CPU]
        activations = [*graph.inputs, *(tensor for op in graph.ops for tensor in op.outputs)]
        self._columns = {tensor: i for i, tensor in enumerate(dict.fromkeys(activations))}
        self._sizes = np.array([tensor.size for tensor in self._columns], np.float32)
        self._uses = np.zeros((len(graph.ops), len(self._columns)), np.float32)  # [op, tensor]
        for row, op in zip(self._uses, graph.ops, strict=True):
            row[[self._columns[t] for t in (*op.operands, *op.outputs) if t in self._columns]] = 1
        self._is_live = (self._uses.cumsum(0) > 0) & (self._uses[::-1].cumsum(0)[::-1] > 0)
        self._is_int8, self._is_int16 = (
            np.array([narrow.get_dtype(op) == dtype for op in graph.ops])
            for dtype in (_INT8, _INT16)
        )
        narrow_counts, wide_counts = (_count_instructions(graph, side, cpu) for side in networks)
        self._instruction_count = max(narrow_counts.sum(), 1)
        self._added_instructions = wide_counts - narrow_counts
        self._conversion_instructions = self._sizes * _estimate_conversion_rate(cpu)
        self._ram_bytes, self._ram_limit = ram_bytes, target and target.ram

    def find_adjacent_ops(self, tensors: Sequence[Tensor]) -> np.ndarray:
        columns = [self._columns[tensor] for tensor in tensors]
        return np.asarray(self._uses[:, columns].any(axis=1))

    def estimate_costs(self, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return for each mask of int16 ops its relative cost, and whether it exceeds the RAM."""
        masks = np.vstack([np.zeros_like(masks[0]), masks])
        is_wide = (masks | self._is_int16) @ self._uses > 0
        is_narrow = (~masks & self._is_int8) @ self._uses > 0
        peaks = ((is_narrow + 2.0 * is_wide) * self._sizes @ self._is_live.T).max(axis=1)
        ram_bytes = self._ram_bytes + peaks - peaks[0]
        added = masks @ self._added_instructions
        added += (is_wide & is_narrow) @ self._conversion_instructions
        costs = ram_bytes / self._ram_bytes + added / self._instruction_count
        return costs[1:], ram_bytes[1:] > (self._ram_limit or np.inf)


def _count_instructions(graph: Graph, quantized: QuantizedNetwork, cpu: Cpu) -> np.ndarray:
    """Return the estimated instructions that each op of `graph` takes in `quantized`."""
    counts = dict.fromkeys((op.index for op in graph.ops), 0.0)
    estimates = estimate_network_instructions(quantized.network, cpu)
    for index, count in zip(quantized.source_indices, estimates, strict=True):
        if index in counts:
            counts[index] += count or 0
    return np.array(list(counts.values()))


def _estimate_conversion_rate(cpu: Cpu) -> float:
    """Return the instructions per element of a QUANTIZE from int8 to int16."""
    source, result = (Tensor(0, "", (4096,), t, Quantization.create(1)) for t in (_INT8, _INT16))
    return (estimate_instructions(Op(0, "QUANTIZE", [source], [result]), cpu) or 0) / source.size


def _group_by_shared_scale(graph: Graph, tensors: Set[Tensor], ops: Set[Op]) -> list[list[Tensor]]:
    """Group the activations among `tensors` that one of `ops` gives the same scale."""
    activations = dict.fromkeys([*graph.inputs, *(t for op in graph.ops for t in op.outputs)])
    positions = {t: i for i, t in enumerate(filter(tensors.__contains__, activations))}
    sets = DisjointSets(len(positions))
    for op in ops:
        if get_rule(op) in (QuantizationRule.KEEPS, QuantizationRule.JOINS):
            items = np.array(
                [positions[t] for t in (*op.operands, *op.outputs) if t in positions], int
            )
            sets.merge(items, items[:1])
    groups: dict[int, list[Tensor]] = {}
    for tensor, root in zip(positions, sets.find_roots(np.arange(len(positions))), strict=True):
        groups.setdefault(root, []).append(tensor)
    return list(groups.values())


def _merge_into_blocks[Item](groups: list[list[Item]]) -> list[list[Item]]:
    parts = np.array_split(np.arange(len(groups)), _MAX_BLOCK_COUNT)
    return [[item for index in part for item in groups[index]] for part in parts if part.size]


def _measure_switched_noise(
    instrumented: QuantizedNetwork, switches: Sequence[Sequence[bool]], meter: NoiseMeter
) -> np.ndarray:
    """Return the relative noise power in the outputs for each setting of the switches."""
    interpreter = meter.compile(instrumented.network, instrumented.tensor_map)
    measurements = [
        meter.measure(interpreter, list(map(np.array, setting)), _SAMPLE_COUNT)
        for setting in track_progress(switches, "Measuring each layer's noise")
    ]
    powers = [[side.relative_errors.sum() for side in item] for item in measurements]
    outputs, logits = np.nan_to_num(powers, posinf=1e6).reshape(-1, 2).T
    # After a softmax a few samples hold all the noise, so the logits rank the settings better.
    is_before_logits = logits > 1e-6 * outputs
    gain = outputs[is_before_logits].sum() / (logits.sum() or 1)
    return np.asarray(np.where(is_before_logits, gain * logits, outputs))
