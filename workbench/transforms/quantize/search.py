"""Searches for the cheapest mix of types that reaches a signal-to-noise ratio on a target."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.errors import BudgetError, UnsupportedError
from workbench.graph import Network
from workbench.targets.target import Target
from workbench.transforms.quantize.builder import (
    build_network,
    exclude_unquantizable_ops,
    exclude_unsupported_int4,
)
from workbench.transforms.quantize.calibration import CalibratedNetwork, Calibration
from workbench.transforms.quantize.measurement import Accuracy, NoiseMeter
from workbench.transforms.quantize.op_constraints import WEIGHTED_OPS
from workbench.transforms.quantize.options import Precisions, QuantizeOptions
from workbench.transforms.quantize.promotion import (
    DEFAULT_CPU,
    order_int8_promotions,
    order_int16_promotions,
)
from workbench.transforms.quantize.tuning import measure_accuracy
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option
from workbench.utils.notebook_progress import show_notebook_progress

_MIN_MIX_COUNT = 5  # evenly spaced ones are always measured, to show the trade-off


class DeviceCost(NamedTuple):
    """What a network takes on a target, as `check_fit` finds it. Flash and cycles are estimates.

    Attributes:
        exceeded: The memories that are too small: any of "RAM" and "flash".
        problem: Why the target would not run the network correctly, or "".
    """

    ram_bytes: int
    flash_bytes: int
    cycles: float | None
    exceeded: tuple[str, ...]
    problem: str


CostEstimator = Callable[[Network, Target], DeviceCost]


class Mix(NamedTuple):
    """One choice of types, with the measured SNR of its outputs and its cost."""

    precisions: Precisions
    int16_op_count: int
    int4_op_count: int
    accuracy: Accuracy
    cost: DeviceCost

    @property
    def snr_db(self) -> float:
        return self.accuracy.snr_db

    @property
    def is_deployable(self) -> bool:
        return not (self.cost.exceeded or self.cost.problem)

    @property
    def name(self) -> str:
        counts = {"int16": self.int16_op_count, "int4": self.int4_op_count}
        parts = [
            f"{format_count(count, 'op')} in {name}" for name, count in counts.items() if count
        ]
        return ", ".join(parts) or "all int8"


class SearchResult(NamedTuple):
    """The mixes that were measured, from the narrowest to the widest, and the chosen one."""

    min_snr_db: float
    target: Target
    mixes: list[Mix]
    chosen: Mix


@show_notebook_progress("Searching")
def search_precisions(
    calibrated: CalibratedNetwork,
    calibration: Calibration,
    precisions: Precisions,
    options: QuantizeOptions,
    meter: NoiseMeter,
    estimate_cost: CostEstimator,
) -> SearchResult:
    """Order mixes from narrow to wide, bisect that order, and choose among those measured.

    Mixes with int4 weights take part if `precisions` has some, or if int8 exceeds the flash.

    Raises:
        UnsupportedError: The target runs no mix.
        BudgetError: No mix reaches `options.min_snr_db` within the target's memories.
    """
    min_snr_db, target = options.min_snr_db, options.target or Target(DEFAULT_CPU)
    assert min_snr_db is not None
    ops, fixed_weight_ops = calibrated.network.main.ops, precisions.fixed_weight_ops

    def measure_mix(requested: Precisions) -> Mix:
        resolved, _ = exclude_unquantizable_ops(calibrated, requested)
        quantized = build_network(calibrated, resolved)
        return Mix(
            requested,
            sum(resolved.get_dtype(op) == np.int16 for op in ops),
            sum(resolved.get_weight_bits(op) == 4 for op in ops),
            measure_accuracy(calibrated, calibration, resolved, quantized, meter),
            estimate_cost(quantized.network, target),
        )

    plain = measure_mix(replace(precisions, int4_ops=precisions.int4_ops & fixed_weight_ops))
    if plain.cost.problem:
        raise UnsupportedError(f"No mix of types runs on {target.name}. {plain.cost.problem}")
    if "flash" in plain.cost.exceeded:
        indices = {op.index for op in ops if op.type in WEIGHTED_OPS} - fixed_weight_ops
        precisions = replace(precisions, int4_ops=precisions.int4_ops | indices)
        precisions = exclude_unsupported_int4(calibrated, precisions, options.target)
    int4_indices = precisions.int4_ops - fixed_weight_ops
    steps = (
        order_int8_promotions(calibrated, precisions, int4_indices, meter) if int4_indices else []
    )
    mixes = {len(steps): plain}
    steps.append(plain.precisions)
    steps += order_int16_promotions(
        calibrated, plain.precisions, meter, options.target, plain.cost.ram_bytes
    )

    def get_mix(index: int) -> Mix:
        if index not in mixes:
            mixes[index] = measure_mix(steps[index])
        return mixes[index]

    def find_first(predicate: Callable[[Mix], bool]) -> int:
        """Bisect between the measured mixes, and return `len(steps)` if none satisfies it."""
        high = min((i for i, mix in mixes.items() if predicate(mix)), default=len(steps))
        low = max((i + 1 for i in mixes if i < high), default=0)
        return bisect_left(range(len(steps)), True, low, high, key=lambda i: predicate(get_mix(i)))

    for index in np.linspace(0, len(steps) - 1, _MIN_MIX_COUNT).round().astype(int).tolist():
        get_mix(index)
    index = find_first(lambda mix: mix.snr_db >= min_snr_db)
    if index == len(steps) or not mixes[index].is_deployable:
        find_first(lambda mix: not mix.is_deployable)  # the one before is the best that fits

    def compute_relative_cost(mix: Mix) -> float:
        cost, base = mix.cost, plain.cost
        flash = cost.flash_bytes / base.flash_bytes if int4_indices else 0
        latency = cost.cycles / base.cycles if cost.cycles and base.cycles else 0
        return cost.ram_bytes / base.ram_bytes + latency + flash

    measured = [mixes[index] for index in sorted(mixes)]
    accepted = [mix for mix in measured if mix.is_deployable and mix.snr_db >= min_snr_db]
    if not accepted:
        raise _make_budget_error(measured, min_snr_db, target)
    return SearchResult(min_snr_db, target, measured, min(accepted, key=compute_relative_cost))


def _make_budget_error(mixes: list[Mix], min_snr_db: float, target: Target) -> BudgetError:
    """Describe the best SNR that fits `target`, and what a sufficient mix would need."""

    def describe_sizes(mix: Mix) -> str:
        cost = mix.cost
        return f"{cost.ram_bytes:,} bytes of RAM and an estimated {cost.flash_bytes:,} of flash"

    runnable = [mix for mix in mixes if not mix.cost.problem]
    sentences = [f"No mix reaches {format_option('min_snr_db', min_snr_db)} on {target.name}."]
    if fitting := [mix for mix in runnable if mix.is_deployable]:
        best = max(fitting, key=lambda mix: mix.snr_db)
        snr_db = np.floor(10 * best.snr_db) / 10  # so that passing this figure succeeds
        sentences.append(f"The best that fits is {snr_db:.1f} dB, with {best.name}.")
    else:
        smallest = min(runnable, key=lambda mix: (len(mix.cost.exceeded), mix.cost.ram_bytes))
        memories = " and ".join(smallest.cost.exceeded)
        sentences.append(
            f"None fits its {memories}: {smallest.name} takes {describe_sizes(smallest)}."
        )
    if sufficient := [mix for mix in runnable if mix.snr_db >= min_snr_db]:
        mix = sufficient[0]
        sentences.append(f"{mix.snr_db:.1f} dB takes {describe_sizes(mix)}, with {mix.name}.")
        needed = mix.cost.ram_bytes if "RAM" in mix.cost.exceeded else mix.cost.flash_bytes
        return BudgetError(" ".join(sentences), needed)
    if (snr_db := max(mix.accuracy.retained.outputs.snr_db for mix in runnable)) >= min_snr_db:
        return BudgetError(
            f"{' '.join(sentences)} {snr_db:.1f} dB is reached on the calibration samples, but "
            "held-out ones exceed the ranges of the others. Pass more samples."
        )
    option = format_option("keep_float")
    return BudgetError(
        f"{' '.join(sentences)} For more, name the ops that sensitivity() ranks first in {option}."
    )
