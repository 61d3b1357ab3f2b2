"""The shape of a curve of bandwidth by message size: its plateau, latency and dips."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import pandas as pd

from rackbook.collectives.analysis.tables import UNKNOWN, as_launches
from rackbook.stats.variation import spread

SMALL_BYTES = 64 << 10  # up to this size, the time of a call is mostly latency
_FLAT = 1.07  # a plateau changes by less than this factor per doubling of the size
_DIP = 0.8  # of the bandwidth at a smaller size


class End(NamedTuple):
    """A curve at its largest sizes. The trend is "unknown" if the sweep is too short."""

    trend: Literal["plateau", "rising", "falling", "unknown"]
    busbw_gb_s: float
    sizes: list[int]  # the sizes that the bandwidth is taken from


@dataclass
class Curve:
    """One collective of one series."""

    series: str
    collective: str
    name: str  # for use in a sentence
    all_rows: pd.DataFrame

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The rows of one placement: out of place if it was measured, as is customary."""
        rows = self.all_rows
        return rows if rows["in_place"].all() else rows[~rows["in_place"]]

    @cached_property
    def setup(self) -> pd.Series:
        """The first row, for the columns that are the same in every row."""
        return self.rows.iloc[0]

    @cached_property
    def by_size(self) -> pd.DataFrame:
        """The median launch at each size. Of two middle launches, the slower one is used."""
        sizes = self.rows.groupby("bytes")
        medians = sizes[["algbw_gb_s", "busbw_gb_s"]].quantile(0.5, interpolation="lower")
        medians["time_us"] = sizes["time_us"].quantile(0.5, interpolation="higher")
        return medians.assign(rate=_rate(medians.index.to_series(), medians))

    @property
    def on_cpu(self) -> bool:
        return bool(self.setup["gpu"] == "CPU")

    @property
    def has_one_rank(self) -> bool:
        return bool(pd.notna(self.setup["group_size"]) and self.setup["group_size"] == 1)

    @cached_property
    def end(self) -> End:
        """The median over the last two doublings of size if they are flat, else the last value."""
        sizes = list(self.by_size.index)
        top = [size for size in sizes if size > sizes[-1] / 4.2]
        top = top if top[1:] else sizes[-2:]
        last = float(self.by_size["busbw_gb_s"].iloc[-1])
        rates = self.by_size["rate"][top]
        if top[-1] < max(1.9 * top[0], SMALL_BYTES + 1) or not rates.min() > 0:
            return End("unknown", last, top[-1:])
        gain = (rates.iloc[-1] / rates.iloc[0]) ** (1 / math.log2(top[-1] / top[0]))
        if not 1 / _FLAT <= gain <= _FLAT:
            return End("rising" if gain > 1 else "falling", last, top[-1:])
        # Computed per launch, as in `metrics`, so that expectations check the reported value.
        plateaus = self.per_launch("busbw_gb_s", top)["value"]
        if plateaus.empty:
            return End("plateau", float(self.by_size["busbw_gb_s"][top].median()), top)
        return End("plateau", float(plateaus.quantile(0.5, "lower")), top)

    @cached_property
    def latency_bytes(self) -> int | None:
        """The small size with the shortest time."""
        times = self.by_size["time_us"].loc[:SMALL_BYTES].dropna()
        return int(times.idxmin()) if len(times) else None

    @property
    def latency_us(self) -> float | None:
        return self.latency_bytes and float(self.by_size["time_us"][self.latency_bytes])

    @property
    def half_bytes(self) -> int | None:
        """The first size that reaches half of the plateau. None if the sweep starts above it."""
        reached = self.by_size["busbw_gb_s"] >= self.end.busbw_gb_s / 2
        return None if self.end.trend != "plateau" or reached.iloc[0] else int(reached.idxmax())

    def per_launch(self, column: str, sizes: list[int]) -> pd.DataFrame:
        """The median over `sizes` of each launch that measured all of them."""
        grouped = self.rows[self.rows["bytes"].isin(sizes)].groupby("launch")
        values = grouped.agg(value=(column, "median"), complete=("complete", "all"))
        return values[grouped["bytes"].nunique() == len(sizes)].reset_index()

    @cached_property
    def spread(self) -> float | None:
        """The spread between launches at the largest sizes."""
        values = self.per_launch("busbw_gb_s", self.end.sizes)["value"]
        return spread(list(values)) if len(values) > 1 else None

    @cached_property
    def dip(self) -> tuple[int, int] | None:
        """The size with the largest drop in bandwidth, and the smaller size that it drops from.

        The drop must occur in every launch and placement, start from at least 10% of the peak
        bandwidth, and be at a size above SMALL_BYTES.
        """
        rows = self.all_rows
        rates = _rate(rows["bytes"], rows).groupby(rows["bytes"]).agg(["min", "max"])
        before = rates["min"].cummax().shift()
        shares = (rates["max"] / before)[before >= rates["max"].max() / 10].dropna()
        shares = shares[shares.index > SMALL_BYTES]
        if shares.empty or shares.min() >= _DIP:
            return None
        return int(shares.idxmin()), int(rates["min"].loc[: shares.idxmin()].idxmax())


def _rate(sizes: pd.Series, rows: pd.DataFrame) -> pd.Series:
    """The most precise algbw. Logs print small rates as 0.00, and long times as 1.6e+07."""
    return rows["algbw_gb_s"].where(rows["algbw_gb_s"] >= 1, sizes / rows["time_us"] / 1e3)


def curves_of(table: pd.DataFrame) -> list[Curve]:
    rows = as_launches(table).query("bytes > 0")
    several = rows["series"].nunique() > 1
    return [
        Curve(series, collective, curve_name(collective, series if several else None), own)
        for (series, collective), own in rows.groupby(["series", "collective"], sort=False)
    ]


def curve_name(collective: str, series: str | None) -> str:
    name = "the unknown collective" if collective == UNKNOWN else collective
    return f"{name} in {series}" if series else name
