"""The result of `shrink`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from workbench.graph import OFFLINE_PLAN_KEY, Network, Tensor
from workbench.lowering.network_analysis import analyze_network
from workbench.memory.plan import Plan
from workbench.targets.flash import estimate_saved_flash
from workbench.targets.target import Target
from workbench.transforms.shrink.costs import InstructionEstimator
from workbench.transforms.shrink.op_factory import CONSTANT_PREFIX
from workbench.transforms.shrink.tiling import RegionTiling
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count

if TYPE_CHECKING:
    import pandas as pd

_NPU_NOTE = (
    "For an NPU, no op is tiled and no plan is embedded: the NPU's compiler makes its own stripes "
    "and plan, and tflite-micro rejects a file in which Vela has kept an earlier plan. It also "
    'decides the SRAM: see compile("npu").schedule.'
)


@dataclass(eq=False, repr=False)
class ShrinkResult(Displayable):
    """A network that needs a smaller arena, and how it was obtained.

    Attributes:
        before: The memory plan of the original network.
        after: The memory plan of the shrunk network.
        target: The device, or None for every built-in target. If it has an NPU, the plans are for
            its CPU alone.
        tiled: The tiling of each region that was tiled.
        is_reordered: Whether the op order changed.
        channels: The remaining channel indices of each original tensor that was pruned.
        verification_note: A description of the numerical check of the result.
    """

    before: Plan
    after: Plan
    target: Target | None = None
    tiled: Sequence[RegionTiling] = ()
    is_reordered: bool = False
    channels: Mapping[Tensor, np.ndarray] = field(default_factory=dict)
    verification_note: str = ""

    @property
    def network(self) -> Network:
        return self.after.network

    @cached_property
    def macs(self) -> int:
        """The MAC count of the original network."""
        return sum(analyze_network(self.before.network).macs.values())

    @cached_property
    def instruction_counts(self) -> dict[str, tuple[int, int]]:
        """The estimated instructions before and after, by the name of each CPU that bounds them."""
        estimator = InstructionEstimator(self.before.network, self.target)
        counts = zip(
            estimator.original_counts, estimator.count_instructions(self.network), strict=True
        )
        return {cpu.name: pair for cpu, pair in zip(estimator.cpus, counts, strict=True) if pair[0]}

    @property
    def overheads(self) -> dict[str, float]:
        """The relative change of each of `instruction_counts`: 0.05 is 5% more."""
        return {
            name: after / before - 1 for name, (before, after) in self.instruction_counts.items()
        }

    @cached_property
    def extra_macs(self) -> int:
        """The MACs that tiling adds, minus those that pruning removes."""
        return sum(analyze_network(self.network).macs.values()) - self.macs

    @cached_property
    def _flash_bytes(self) -> tuple[int, int] | None:
        """The estimated flash before and after, if the target limits it and has no NPU."""
        if not (self.target and self.target.flash) or self.target.npu:
            return None
        cpu = self.target.core
        return estimate_saved_flash(self.before.network, cpu), estimate_saved_flash(
            self.network, cpu
        )

    @property
    def exceeds_flash(self) -> bool:
        """Whether the shrunk model's estimated flash is more than the target's."""
        limit = self.target and self.target.flash
        return bool(limit and self._flash_bytes and self._flash_bytes[1] > limit)

    def describe_flash(self) -> str:
        if not (self._flash_bytes and self.target):
            return ""
        before, after = self._flash_bytes
        text = f"Estimated flash goes from {before:,} to {after:,} bytes"
        if self.exceeds_flash:
            return f"{text}, so it does not fit the board's {self.target.flash:,}."
        return f"{text}."

    @cached_property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        rows = [(item, count, self.after.items[item]) for item, count in self.before.items.items()]
        rows += [
            ("total", self.before.total, self.after.total),
            ("ops", len(self.before.network.main.ops), len(self.network.main.ops)),
            ("MACs", self.macs, self.macs + self.extra_macs),
        ]
        if overheads := self.overheads:
            name = max(overheads, key=overheads.__getitem__)
            rows.append((f"instructions on {name} (estimate)", *self.instruction_counts[name]))
        return pd.DataFrame(rows, columns=["measure", "before", "after"])

    @cached_property
    def tilings(self) -> "pd.DataFrame":
        """One row per tiled region, with op indices as they were before tiling."""
        import pandas as pd

        rows = [
            (
                tiling.region.layers[0].op.index,
                tiling.region.layers[-1].op.index,
                "height" if tiling.region.axis == 1 else "width",
                len(tiling.iterations),
                round(100 * tiling.overhead, 1),
            )
            for tiling in self.tiled
        ]
        columns = ["first_op", "last_op", "axis", "strips", "extra instructions (%, estimate)"]
        return pd.DataFrame(rows, columns=columns)

    def summary(self) -> str:
        before, after = self.before, self.after
        is_for_npu = bool(self.target and self.target.npu and self.target != after.target)
        npu_note = self._describe_npu_policy() if is_for_npu else ""
        if after.network is before.network and is_for_npu:
            return f"No channel is dropped, so the model is unchanged.\n{npu_note}"
        if after.network is before.network:
            reason = "It is within the budget" if after.budget else "Nothing lowers the arena"
            return f"{reason}, so the model is unchanged. {after.verdict}"
        scope = f"on {after.target.cpu}" if after.target else "for every built-in target"
        needs_verdict = after.budget is not None or after.problems or not after.is_exact
        lines = [
            f"From {before.total_text} to {after.total_text} ({after.total / before.total:.0%}) "
            f"{scope}{' without the NPU' * is_for_npu}: {', '.join(self._list_changes())}.",
            self._describe_instructions() if self.channels or self.tiled else "",
            npu_note,
            *(
                [after.verdict]
                if needs_verdict and not is_for_npu
                else before.network.provenance_notes
            ),
            self.describe_flash(),
            self.verification_note,
            after.kernel_advice,
        ]
        return "\n".join(filter(None, lines))

    def _describe_npu_policy(self) -> str:
        is_tiled = any(t.name.startswith(CONSTANT_PREFIX) for t in self.network.main.tensors)
        warning = (
            " The stripes of an earlier shrink remain, and cost SRAM: start from the original."
        )
        return _NPU_NOTE + warning * is_tiled

    def _list_changes(self) -> list[str]:
        changes = ["ops reordered"] * self.is_reordered
        if self.channels:
            dropped_count = sum(
                tensor.shape[3] - len(indices) for tensor, indices in self.channels.items()
            )
            tensor_count_text = format_count(len(self.channels), "tensor")
            changes.append(
                f"{format_count(dropped_count, 'dead channel')} dropped from {tensor_count_text}"
            )
        if self.tiled:
            op_count = sum(len(tiling.region.layers) for tiling in self.tiled)
            changes.append(f"{format_count(op_count, 'op')} tiled")
        if self.after.is_embedded:
            changes.append("plan embedded")
        elif OFFLINE_PLAN_KEY in self.before.network.metadata:
            changes.append("embedded plan removed")
        return changes or ["the same ops"]

    def _describe_instructions(self) -> str:
        if not (overheads := self.overheads):
            return ""
        ranking = sorted(overheads, key=overheads.__getitem__)
        changes = [
            f"{overheads[name]:+.1%} on {name}" for name in dict.fromkeys([ranking[0], ranking[-1]])
        ]
        is_host = self.target is not None and not self.target.core.uses_cmsis_nn
        proxy_note = ", whose plain C kernels are the nearest to the host's" * is_host
        return f"Estimated instructions: {' to '.join(changes)}{proxy_note}."
