"""The result of a conversion."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from workbench.core.dtypes import FLOAT32, FLOATS
from workbench.graph import Network, Op
from workbench.graph.op_lists import group_by_cause
from workbench.graph.tensor import format_shape
from workbench.targets.support.kernels import find_unmet_requirement
from workbench.transforms.convert.interface import NHWC_ORDER
from workbench.transforms.convert.translation import Translation
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option

if TYPE_CHECKING:
    import pandas as pd

_MAX_LISTED_TENSORS = 4


@dataclass(eq=False, repr=False)
class ConversionResult(Displayable):
    """A .tflite network, and what was done to obtain it.

    Attributes:
        errors: The own error of each checked op of `translation`: a fraction of the largest
            magnitude for floats, and steps for integers. None if no check was possible.
    """

    source: Network
    network: Network
    translation: Translation
    errors: Mapping[Op, float] | None

    @property
    def _ops(self) -> list[Op]:
        return self.translation.network.main.ops

    @property
    def transpose_count(self) -> int:
        return sum(op.type == "TRANSPOSE" for op in self._ops)

    @property
    def fused_activation_count(self) -> int:
        return sum(bool(_get_activation(op)) for op in self._ops)

    @property
    def ops(self) -> "pd.DataFrame":
        """One row for each op, with the source op that it was made for and its own error."""
        import pandas as pd

        rows = [
            {
                "op": op.index,
                "type": op.type,
                "activation": _get_activation(op),
                "name": op.name,
                "shape": format_shape(op.outputs[0].shape),
                "source": f"{origin.index} {origin.type}" if origin else "",
                "error": (self.errors or {}).get(op),
            }
            for op, origin in self.translation.origins.items()
        ]
        return pd.DataFrame(rows)

    @property
    def table(self) -> "pd.DataFrame":
        """One row for each type of source op, with the builtins that it became."""
        import pandas as pd

        counts = Counter(op.type for op in self.source.main.ops)
        builtins = {source_type: Counter[str]() for source_type in counts}
        for op, origin in self.translation.origins.items():
            if origin:
                builtins[origin.type][op.type] += 1
        rows = [
            (name, count, ", ".join(f"{n} {t}" for t, n in builtins[name].most_common()))
            for name, count in counts.most_common()
        ]
        table = pd.DataFrame(rows, columns=["source_type", "count", "became"])
        return table.replace({"became": {"": "folded or fused"}})

    def summary(self) -> str:
        transposes = format_count(self.transpose_count, "transpose")
        heading = (
            f"Converted {self.source.name} to {self.network.name}: "
            f"{format_count(len(self.source.main.ops), 'op')} became {len(self._ops):,}, with "
            f"{format_count(self.fused_activation_count, 'fused activation')} and "
            f"{transposes if self.transpose_count else 'no transpose'}."
        )
        lines = [*self._describe_interface(), self._describe_check(), *self.caveats]
        return "\n".join([heading, *lines, *self.source.provenance_notes])

    def _describe_interface(self) -> Iterator[str]:
        graph, source = self.translation.network.main, self.source.main
        images = [
            f"{tensor.name} is {format_shape(tensor.shape)}"
            for tensor in (*graph.inputs, *graph.outputs)
            for digits in [self.translation.counterparts[tensor].layout.digits]
            if tuple(digit.axis for digit in digits) == NHWC_ORDER
        ]
        if images:
            listed = ", ".join(images[:_MAX_LISTED_TENSORS])
            yield (
                f"Images are now NHWC: {listed}{', …' * (len(images) > _MAX_LISTED_TENSORS)}. "
                f"For NCHW, pass {format_option('io_layout', 'keep')}."
            )
        if dynamic := [
            f"{t.name} is {format_shape(t.shape)}" for t in source.inputs if t.signature
        ]:
            yield f"Dynamic sizes are now fixed: {', '.join(dynamic)}."
        dtypes = {t.dtype for t in source.tensors if t.dtype in FLOATS and t.data is None}
        if names := sorted(dtype.name for dtype in dtypes - {FLOAT32}):
            yield f"Tensors of {' and '.join(names)} are now float32."

    def _describe_check(self) -> str:
        if self.errors is None:
            return "Not checked: the source's result is undefined for the generated inputs."
        floats, integers = (
            [e for op, e in self.errors.items() if (op.outputs[0].dtype == FLOAT32) is is_float]
            for is_float in (True, False)
        )
        outcome = f"differ by at most {max(floats, default=0):.2g} of their range"
        parts = [f"floats {outcome if any(floats) else 'are equal'}"] * bool(floats)
        steps = format_count(int(max(integers, default=0)), "step")
        outcome = f"differ by at most {steps}" if any(integers) else "are equal"
        parts += [f"integers {outcome}"] * bool(integers)
        return (
            f"Checked against the source at {format_count(len(self.errors), 'op')}, on a generated "
            f"input: {' and '.join(parts)}."
        )

    @property
    def caveats(self) -> list[str]:
        """What stands between the converted model and a device."""
        causes = {op: found.cause for op in self._ops if (found := find_unmet_requirement(op))}
        lines = [f"For LiteRT only: {line}." for line in group_by_cause(causes)]
        producers = self.translation.network.main.get_producers()
        dequantized = {t for t, op in producers.items() if op.type == "DEQUANTIZE"}
        float_ops = [op for op in self._ops if not dequantized.isdisjoint(op.operands)]
        float_ops = [op for op in float_ops if op.type not in ("RESHAPE", "TRANSPOSE")]
        if float_ops:
            cause = "no integer builtin gives the source's result within a step"
            lines += [
                f"In float: {line}." for line in group_by_cause(dict.fromkeys(float_ops, cause))
            ]
        return lines


def _get_activation(op: Op) -> str:
    return str(op.attributes.get("fused_activation_function", "")).removeprefix("NONE")
