"""What `quantize` did, and how accurate its result is."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from workbench.graph import Network, Op
from workbench.graph.tensor import format_shape
from workbench.transforms.quantize.channel_factors import read_channel_factors
from workbench.transforms.quantize.measurement import Accuracy
from workbench.transforms.quantize.op_constraints import WEIGHTED_OPS
from workbench.transforms.quantize.search import Mix, SearchResult
from workbench.transforms.quantize.tuning import Correction
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count, format_seconds, format_si_count

if TYPE_CHECKING:
    import pandas as pd

_MAX_LISTED_OPS = 6


@dataclass(eq=False, repr=False)
class QuantizeResult(Displayable):
    """A quantized network, its measured accuracy, and how it was obtained.

    Attributes:
        network: The result.
        source_name: The name of the model that it was measured against.
        accuracy: The noise of its outputs.
        sample_description: The samples of `accuracy.retained`, to follow "measured on".
        saturating_types: The types of the final ops before which `logit_snr_db` is measured.
        source_indices: For each op of `network`, the source's op; -1 or absent for a conversion.
        corrections: The corrections that were tried, and whether each was applied.
        held_out_count: The number of samples that were held out.
        float_ops: The source's ops that stay in float, by the reason.
        search: The mixes that were measured for `min_snr_db`, or None.
        notes: Other facts about the result, as sentences.
    """

    network: Network
    source_name: str
    accuracy: Accuracy
    sample_description: str
    saturating_types: Sequence[str] = ()
    source_indices: Sequence[int] = ()
    corrections: Sequence[Correction] = ()
    held_out_count: int = 0
    float_ops: Mapping[str, Sequence[Op]] = field(default_factory=dict)
    search: SearchResult | None = None
    notes: Sequence[str] = ()

    @property
    def snr_db(self) -> float:
        """The signal-to-noise ratio of the worst output, against the source model."""
        return self.accuracy.snr_db

    @property
    def logit_snr_db(self) -> float:
        """The same before a final softmax or logistic, whose saturation can hide errors."""
        return self.accuracy.logit_snr_db

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per op of the result. `source_op` is the index that `keep_float` takes."""
        import pandas as pd

        factors, source_indices = (
            read_channel_factors(self.network),
            dict(enumerate(self.source_indices)),
        )
        rows = [
            (
                op.index,
                None if (index := source_indices.get(op.index, -1)) < 0 else index,
                op.type,
                op.name,
                op.outputs[0].type_name if op.outputs else "",
                op.operands[1].type_name if op.type in WEIGHTED_OPS else "",
                any(tensor in factors for tensor in op.outputs),
            )
            for op in self.network.main.ops
        ]
        columns = ["op", "source_op", "type", "name", "activations", "weights", "equalized"]
        return pd.DataFrame(rows, columns=columns).astype({"source_op": "Int64"})

    @cached_property
    def tradeoff(self) -> "pd.DataFrame":
        """One row per mix that the search measured. It is empty without `min_snr_db`."""
        import pandas as pd

        clock_hz = self.search and self.search.target.clock_hz
        rows = [
            (
                mix.name,
                self.get_verdict(mix),
                mix.snr_db,
                mix.cost.ram_bytes,
                mix.cost.cycles
                and (1e3 * mix.cost.cycles / clock_hz if clock_hz else round(mix.cost.cycles)),
                mix.cost.flash_bytes,
            )
            for mix in (self.search.mixes if self.search else ())
        ]
        latency = "time (ms, estimated)" if clock_hz else "cycles (estimated)"
        columns = ["mix", "verdict", "snr_db", "ram_bytes", latency, "flash_bytes (estimated)"]
        return pd.DataFrame(rows, columns=columns)

    def get_verdict(self, mix: Mix) -> str:
        assert self.search
        if mix is self.search.chosen:
            return "chosen"
        if not mix.is_deployable:
            return (
                "does not run" if mix.cost.problem else f"exceeds {' and '.join(mix.cost.exceeded)}"
            )
        return "costs more" if mix.snr_db >= self.search.min_snr_db else "too noisy"

    def format_cycles(self, cycles: float) -> str:
        """Format `cycles` as a time if the search's target has a clock, else as a count."""
        clock_hz = self.search and self.search.target.clock_hz
        return (
            format_seconds(cycles / clock_hz) if clock_hz else f"{format_si_count(cycles)} cycles"
        )

    def describe_accuracy(self) -> str:
        retained, held_out = self.accuracy
        output = "worst output" if retained.outputs.errors.shape[1] > 1 else "output"
        if not retained.outputs.errors.size:
            return f"{self.network.name} has no real-valued output whose noise could be measured."
        types = " and ".join(self.saturating_types)
        logits = f" ({self.logit_snr_db:.1f} dB before the final {types})" if types else ""
        method = f"measured on {self.sample_description}"
        if held_out:
            method = (
                f"the lower of {held_out.outputs.snr_db:.1f} dB on {self.held_out_count} held-out "
                "samples, with ranges calibrated without them, and "
                f"{retained.outputs.snr_db:.1f} dB on {self.sample_description}"
            )
        return (
            f"{self.network.name}: the {output}'s signal-to-noise against {self.source_name} is "
            f"{self.snr_db:.1f} dB{logits}, {method}."
        )

    def describe_search(self) -> list[str]:
        if not self.search:
            return []
        search, cost = self.search, self.search.chosen.cost
        latency = f" and an estimated {self.format_cycles(cost.cycles)}" if cost.cycles else ""
        return [
            f"Cheapest mix with at least {search.min_snr_db:g} dB on {search.target.name}, of "
            f"{len(search.mixes)} measured: {search.chosen.name}. It takes {cost.ram_bytes:,} "
            f"bytes of RAM{latency}."
        ]

    def _describe_types(self) -> str:
        graph = self.network.main
        weights = [op.operands[1] for op in graph.ops if op.type in WEIGHTED_OPS]
        ops = [op for op in graph.ops if op.type not in ("QUANTIZE", "DEQUANTIZE")]
        results = [op.outputs[0] for op in ops if op.outputs]
        sentences = []
        for role, tensors in (("Ops", results), ("Weights", weights)):
            counts = Counter(tensor.type_name for tensor in tensors).most_common()
            if counts:
                sentences.append(f"{role}: {', '.join(f'{n} {name}' for name, n in counts)}.")
        if conversion_count := len(graph.ops) - len(ops):
            sentences.append(f"Conversions between types: {conversion_count}.")
        for role, tensors in (("Input", graph.inputs), ("Output", graph.outputs)):
            specs = ", ".join(f"{t.type_name} {format_shape(t.shape)}" for t in tensors)
            sentences.append(f"{role}{'s' * (len(tensors) != 1)}: {specs}.")
        return " ".join(sentences)

    def describe_changes(self) -> list[str]:
        """Return sentences on the types, the corrections and the ops that stay in float."""
        samples = format_count(self.held_out_count, "held-out sample")
        corrections = (
            f"{item.name} is {'applied' if item.is_applied else 'left out, with no clear gain'}: "
            f"{item.snr_before_db:.1f} → {item.snr_after_db:.1f} dB"
            f"{' in the logits' * bool(self.saturating_types)} on {samples}."
            for item in self.corrections
        )
        float_ops = (
            f"Left in float, {reason}: {format_op_list(ops)}."
            for reason, ops in self.float_ops.items()
        )
        notes = [*self.notes, *self.network.provenance_notes]
        return [self._describe_types(), *corrections, *float_ops, *notes]

    def summary(self) -> str:
        lines = [self.describe_accuracy(), *self.describe_search(), *self.describe_changes()]
        return "\n".join(lines)

    def get_terminal_table(self) -> "pd.DataFrame":
        return self.tradeoff


def format_op_list(ops: Sequence[Op]) -> str:
    """Format as "op 3 SIN, op 7 COS" or, for many ops, as counts by type."""
    if len(ops) <= _MAX_LISTED_OPS:
        return ", ".join(f"op {op.index} {op.type}" for op in ops)
    return ", ".join(f"{count} {name}" for name, count in Counter(op.type for op in ops).items())
