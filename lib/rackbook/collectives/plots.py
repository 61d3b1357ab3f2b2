"""Figures of a measurement's `launches` table: one panel a collective."""

import re
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from rackbook.collectives.curves import curves_of
from rackbook.inputs.units import format_size, format_time
from rackbook.prose import count, listing
from rackbook.report import figures
from rackbook.report.display import Note
from rackbook.report.figures import Figure, Legend

_MOST_LINES = 8  # in a panel; more become one band, with the slowest drawn over it
_MOST_ROWS = 40
_HOLLOW: dict[str, Any] = {"markerfacecolor": "white", "linestyle": "", "markersize": 5}


def plot_bandwidth(launches: pd.DataFrame) -> Figure | None:
    """Bus bandwidth against size."""
    return _against_size(launches, "busbw_gb_s", "Bus bandwidth", "GB/s")


def plot_latency(launches: pd.DataFrame) -> Figure | None:
    """The time of one call against size."""
    return _against_size(launches, "time_us", "Time of one call", "time")


def _what(rows: pd.DataFrame) -> str:
    if rows["series"].nunique() > 1:
        return count(rows["series"].nunique(), "run")
    ranks = listing(rows["group_size"].dropna().unique())
    return figures.shorten(rows["series"].iloc[0], 80) + (f", {ranks} ranks" if ranks else "")


def _against_size(launches: pd.DataFrame, column: str, title: str, unit: str) -> Figure | None:
    rows = launches[(launches["bytes"] > 0) & launches[column].notna()]
    if rows.empty:
        return None
    several = rows["series"].nunique() > 1
    if several:  # one placement each, or the lines could not be told apart
        rows = pd.concat(curve.rows for curve in curves_of(rows)).assign(line=lambda r: r["series"])
    else:
        rows = rows.assign(line=rows["in_place"].map({False: "out of place", True: "in place"}))
    title += f": {_what(rows)}" + ("" if rows["complete"].all() else " (some incomplete)")
    if rows["launch"].nunique() > 1:
        title += f". Median and range of {rows['launch'].nunique()} launches"
    collectives = list(rows.groupby("collective", sort=False))
    with figures.panels(len(collectives), title, sharey=True) as (figure, panels):
        legend = Legend(figure)
        for line in () if several else sorted(rows["line"].unique(), reverse=True):
            legend.style(line)
        for axes, (collective, own) in zip(panels, collectives, strict=True):
            _draw_lines(axes, own, column, legend)
            figures.log_x(axes, rows["bytes"], format_size, 4 if collectives[1:] else 12)
            axes.set_title(figures.shorten(collective, 30))
            axes.set(xlabel="message size", ylabel=unit if axes.get_yticklabels() else "")
        limits = [limit for axes in panels for limit in axes.get_xlim()]
        for axes in panels:  # not shared, which would take the ticks off the upper rows
            axes.set_xlim(min(limits), max(limits))
        if column == "time_us":
            figures.log_y(panels, lambda us: re.sub(r"\.0+ ", " ", format_time(us)))
        else:
            panels[0].set_ylim(0, rows[column].max() * 1.08 or 1)
        legend.draw()
    return figure


def _draw_lines(axes: Axes, rows: pd.DataFrame, column: str, legend: Legend) -> None:
    lines = list(rows["line"].unique())
    if len(lines) > _MOST_LINES:
        style = legend.style("median and range of all", color="0.35")
        figures.band(axes, rows, "bytes", column, **style)
        ends = rows.sort_values("bytes").groupby("line")["busbw_gb_s"].last()
        lines = list(ends.nsmallest(3).index)
    for line in lines:
        own, style = rows[rows["line"] == line], legend.style(line)
        figures.band(axes, own, "bytes", column, **style)
        points = own.groupby("bytes").agg({column: "median", "launch_bound": "any"})
        if len(bound := points[points["launch_bound"]]):
            legend.style("bound by launch cost", color="0.35", marker="o", **_HOLLOW)
            axes.plot(bound.index, bound[column], **(style | _HOLLOW))


def plot_spread(launches: pd.DataFrame) -> Figure | Note:
    """How far the launches are apart at each size."""
    curves = [curve for curve in curves_of(launches) if curve.rows["launch"].nunique() > 1]
    several = len({curve.series for curve in curves}) > 1
    spreads = {}
    for curve in curves[:_MOST_ROWS]:
        times = curve.rows.groupby("bytes")["time_us"].agg(["min", "max", "median", "size"])
        spread = (100 * (times["max"] - times["min"]) / times["median"])[times["size"] > 1]
        name = f"{curve.collective} in {curve.series}" if several else curve.collective
        # Chunked sizes fall a few bytes short of the round ones, and belong in their column.
        spreads[name] = spread.groupby(spread.index.map(_rounded)).max()
    grid = pd.DataFrame(spreads).sort_index().T
    if not grid.notna().any(axis=None):
        return Note("No size was launched twice here, so there is no spread to show.")
    title = f"Spread over launches, slowest less fastest in % of the median: {_what(launches)}"
    with figures.panels(1, title) as (figure, (axes,)):
        figure.set_figheight(1.5 + 0.28 * len(grid))
        sns.heatmap(
            grid.rename(columns=format_size, index=lambda name: figures.shorten(name, 44)),
            ax=axes,
            cmap="Oranges",
            vmin=0,
            vmax=50,
            annot=grid.shape[1] <= 36,
            fmt=".0f",
            annot_kws={"size": 8},
            linewidths=0.5,
            yticklabels=True,
            cbar_kws={"label": "%", "extend": "max", "pad": 0.01},
        )
        axes.grid(False)
        axes.set(xlabel="message size", ylabel="")
        axes.tick_params(axis="y", rotation=0)
        axes.tick_params(axis="x", rotation=0 if grid.shape[1] < 13 else 45)
    return figure


def _rounded(size: int) -> int:
    power = 1 << size.bit_length()
    return power if size > 0.98 * power else size
