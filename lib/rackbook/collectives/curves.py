"""The shape of bandwidth against size: its plateau, its latency floor, and its dips."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import pandas as pd

from rackbook.inputs.units import format_number, format_size, format_time
from rackbook.report.display import Table
from rackbook.stats.variation import spread

SMALL_BYTES = 64 << 10  # up to here, time is latency
_LEVEL = 1.07  # a curve is level where it changes less than this for each doubling of size
_DIP = 0.8


class End(NamedTuple):
    """How a curve ends. Only a `level` one has a plateau."""

    shape: Literal["level", "rising", "falling", "short"]
    busbw_gb_s: float
    sizes: list[int]  # that the figure was read at


@dataclass
class Curve:
    """One collective of one series."""

    series: str
    collective: str
    all_rows: pd.DataFrame

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Those of the placement that we quote: out of place, as nccl-tests' users do."""
        rows = self.all_rows
        return rows if rows["in_place"].all() else rows[~rows["in_place"]]

    @cached_property
    def about(self) -> pd.Series:
        """A row, for the columns that all share."""
        return self.rows.iloc[0]

    @cached_property
    def by_size(self) -> pd.DataFrame:
        """Each size's middle launch, or the slower of two: always a figure that was measured."""
        sizes = self.rows.groupby("bytes")
        medians = sizes[["algbw_gb_s", "busbw_gb_s"]].quantile(0.5, interpolation="lower")
        medians["time_us"] = sizes["time_us"].quantile(0.5, interpolation="higher")
        return medians.assign(rate=_rate(medians.index.to_series(), medians))

    @property
    def alone(self) -> bool:
        return bool(pd.notna(self.about["group_size"]) and self.about["group_size"] == 1)

    @cached_property
    def end(self) -> End:
        """The median over the top two doublings of size, where the curve is level there."""
        sizes = list(self.by_size.index)
        top = [size for size in sizes if size > sizes[-1] / 4.2]
        top = top if top[1:] else sizes[-2:]
        last = float(self.by_size["busbw_gb_s"].iloc[-1])
        rates = self.by_size["rate"][top]
        if top[-1] < max(1.9 * top[0], SMALL_BYTES + 1) or not rates.min() > 0:
            return End("short", last, top[-1:])
        gain = (rates.iloc[-1] / rates.iloc[0]) ** (1 / math.log2(top[-1] / top[0]))
        if not 1 / _LEVEL <= gain <= _LEVEL:
            return End("rising" if gain > 1 else "falling", last, top[-1:])
        # Launch by launch, as in `metrics`, so that a rule is held to the figure that is quoted.
        plateaus = self.per_launch("busbw_gb_s", top)["value"]
        if plateaus.empty:
            return End("level", float(self.by_size["busbw_gb_s"][top].median()), top)
        return End("level", float(plateaus.quantile(0.5, "lower")), top)

    @cached_property
    def floor_bytes(self) -> int | None:
        """The small size that takes the least time."""
        times = self.by_size["time_us"].loc[:SMALL_BYTES].dropna()
        return int(times.idxmin()) if len(times) else None

    @property
    def floor_us(self) -> float | None:
        return self.floor_bytes and float(self.by_size["time_us"][self.floor_bytes])

    @property
    def half_bytes(self) -> int | None:
        """The first size with half of the plateau, unless the sweep began above it."""
        reached = self.by_size["busbw_gb_s"] >= self.end.busbw_gb_s / 2
        return None if self.end.shape != "level" or reached.iloc[0] else int(reached.idxmax())

    def per_launch(self, column: str, sizes: list[int]) -> pd.DataFrame:
        """Each launch's median over the sizes, for the launches that got through them all."""
        grouped = self.rows[self.rows["bytes"].isin(sizes)].groupby("launch")
        values = grouped.agg(value=(column, "median"), complete=("complete", "all"))
        return values[grouped["bytes"].nunique() == len(sizes)].reset_index()

    @cached_property
    def spread(self) -> float | None:
        """How far the launches are apart at the curve's end."""
        values = self.per_launch("busbw_gb_s", self.end.sizes)["value"]
        return spread(list(values)) if len(values) > 1 else None

    @cached_property
    def dip(self) -> tuple[int, int] | None:
        """The size that falls furthest below a smaller one, and that smaller one.

        It must do so in every launch and placement, from a tenth of the peak or more, and at
        a size whose time is more than latency.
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
    """algbw to the best precision: a log prints small rates as 0.00 and long times as 1.6e+07."""
    return rows["algbw_gb_s"].where(rows["algbw_gb_s"] >= 1, sizes / rows["time_us"] / 1e3)


def curves_of(launches: pd.DataFrame) -> list[Curve]:
    grouped = launches[launches["bytes"] > 0].groupby(["series", "collective"], sort=False)
    return [Curve(series, collective, rows) for (series, collective), rows in grouped]


def highlights(launches: pd.DataFrame) -> Table:
    """One row a curve, to be read."""
    rows = [
        {
            "source": curve.series,
            "collective": curve.collective,
            "ranks": curve.about["group_size"],
            "busbw at the end": f"{format_number(curve.end.busbw_gb_s)} GB/s",
            "there, the curve is": curve.end.shape.replace("short", "too short to say"),
            "latency floor": curve.floor_us and format_time(curve.floor_us),
            "half of plateau": curve.half_bytes and format_size(curve.half_bytes),
            "launch spread": None if curve.spread is None else f"{curve.spread:.0%}",
        }
        for curve in curves_of(launches)
    ]
    return Table(pd.DataFrame(rows).dropna(axis="columns", how="all"))


def metrics(launches: pd.DataFrame) -> pd.DataFrame:
    """The table that every benchmark shares: the curves, and each curve's headline figures."""
    several = launches["series"].nunique() > 1
    points = (
        launches[launches["bytes"] > 0]
        .groupby(["series", "collective", "in_place", "launch", "bytes"], sort=False)
        .agg({"busbw_gb_s": "median", "time_us": "median", "complete": "all"})
        .reset_index()
    )
    placement = points["in_place"].map({True: " in place", False: " out of place"}).astype("string")
    points = points.assign(case=points["collective"] + placement, x=points["bytes"])
    parts = [points.assign(metric=name, value=points[name]) for name in ("busbw_gb_s", "time_us")]
    for curve in curves_of(launches):
        figures = {"peak_busbw_gb_s": ("busbw_gb_s", [curve.by_size["rate"].fillna(0).idxmax()])}
        if curve.end.shape == "level":
            figures["plateau_gb_s"] = ("busbw_gb_s", curve.end.sizes)
        if curve.floor_bytes:
            figures["latency_us"] = ("time_us", [curve.floor_bytes])
        for name, how in figures.items():
            values = curve.per_launch(*how)
            parts.append(values.assign(case=curve.collective, series=curve.series, metric=name))
    rows = pd.concat(parts, ignore_index=True).dropna(subset="value")
    timed = rows["metric"].astype("string").str.endswith("_us")
    return rows.assign(
        subject=rows["series"] if several else None,
        unit=timed.map({True: "µs", False: "GB/s"}),
        better=timed.map({True: "lower", False: "higher"}),
    )[["case", "x", "subject", "metric", "unit", "better", "launch", "value", "complete"]]
