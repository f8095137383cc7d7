"""The family by which views colour an op, and the short name that they show."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress

from workbench.analysis.blocks.scopes import split_op_name
from workbench.graph import Op
from workbench.graph.op_traits import OpFamily
from workbench.lowering.registry import FORMATS

FAMILY_TITLES: dict[str, str] = {
    OpFamily.DEPTHWISE: "Depthwise",
    OpFamily.CONVOLUTION: "Convolution",
    OpFamily.DENSE: "Dense, recurrent",
    OpFamily.POOL: "Pool, reduce",
    OpFamily.ACTIVATION: "Activation, norm",
    OpFamily.CONVERSION: "Conversion",
    OpFamily.CONTROL_FLOW: "Control flow",
    OpFamily.DATA_MOVEMENT: "Data movement",
    OpFamily.ELEMENTWISE: "Elementwise",
    OpFamily.CUSTOM: "Custom",
}


def get_op_families(format_name: str, ops: Iterable[Op]) -> dict[Op, str]:
    """Return each op's family, which is also the name of its CSS tone."""
    get_traits = FORMATS[format_name].get_op_traits
    return {op: get_traits(op).family.value for op in ops}


def shorten_op_names(names: Sequence[str]) -> list[str]:
    """Return the distinctive part of each name: `net/b1/Relu6;net/b1/Conv2D` gives `b1`."""
    paths = [*map(split_op_name, names)]
    uses = Counter(part for path in paths for part in set(path[:-1]))
    common = {part for part, count in uses.items() if count > max(1, len(names) / 2)}
    # The last part repeats the op's type, so it is kept only where nothing else is left.
    return [
        "/".join([part for part in path[:-1] if part not in common] or path[-1:]) for path in paths
    ]


def make_family_legend(families: Iterable[str]) -> list[tuple[str, str]]:
    present = set(families)
    return [(str(family), title) for family, title in FAMILY_TITLES.items() if family in present]


def make_column_legend(
    values: Iterable[float], families: Iterable[str], is_lane: bool
) -> list[tuple[str, str]]:
    """Return an entry for each family that has a column. A lane shares the graph's legend."""
    drawn = [] if is_lane else compress(families, values)
    return [(family, f"■ {title}") for family, title in make_family_legend(drawn)]
