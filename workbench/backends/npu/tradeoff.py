"""The trade-off between SRAM and estimated cycles."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from workbench.utils.display import Displayable

if TYPE_CHECKING:
    import pandas as pd


class TradeoffPoint(NamedTuple):
    sram: int
    cycles: int
    cascades: int


class Tradeoff(Displayable):
    """The Pareto frontier: schedules that no other beats in both SRAM and estimated cycles.

    Compiling with `sram=` set to a row's bytes gives that row's schedule.
    """

    def __init__(self, points: Iterable[TradeoffPoint], chosen: tuple[int, int]) -> None:
        self.chosen = chosen  # (sram, cycles) of the compiled schedule
        self.points: list[TradeoffPoint] = []
        for point in sorted(points):
            if not self.points or point.cycles < self.points[-1].cycles:
                self.points.append(point)

    @property
    def table(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.points)

    def summary(self) -> str:
        smallest, fastest = self.points[0], self.points[-1]
        if smallest is fastest:
            return f"{fastest.sram:,} bytes of SRAM is both the least and the fastest."
        return (
            f"From {smallest.sram:,} bytes of SRAM at an estimated {smallest.cycles:,} cycles "
            f"to {fastest.sram:,} bytes at {fastest.cycles:,}."
        )
