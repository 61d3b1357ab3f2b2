"""Released functions that the notebook no longer uses. It now draws these plots in its cells."""

from statistics import median_high, median_low
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from rackbook.collectives.analysis.summaries import curve_summary
from rackbook.collectives.plots import curve_points, describe
from rackbook.report.display import Note, Table
from rackbook.report.plots import log_axis, set_title, size_axis, standalone


def highlights(launches: pd.DataFrame) -> Table:
    """Show the plateau, peak and latency of each curve, as a table whose `.frame` is numeric.

    This is `curve_summary(launches)` without its empty columns.
    """
    return Table(curve_summary(launches).dropna(axis="columns", how="all"))


@standalone
def plot_bandwidth(launches: pd.DataFrame) -> Any:
    """Plot bus bandwidth by message size, from a `launches`, `summary` or `read_logs` table."""
    return _plot_by_size(launches, "busbw_gb_s", "Bus bandwidth (GB/s)")


@standalone
def plot_latency(launches: pd.DataFrame) -> Any:
    """Plot the time per call by message size, from a `launches`, `summary` or `read_logs` table."""
    return _plot_by_size(launches, "time_us", "Time per call (µs)")


def _plot_by_size(launches: pd.DataFrame, y: str, label: str) -> Any:
    points = curve_points(launches).dropna(subset=y)
    if points.empty:
        return Note("There are no results to plot.")
    columns = min(3, points["collective"].nunique())
    colors = sns.color_palette(n_colors=len(points["line"].cat.categories))
    median = median_high if y == "time_us" else median_low
    grid = sns.relplot(
        points, x="bytes", y=y, kind="line", estimator=median, errorbar=("pi", 100),
        hue="line", palette=colors, style="line", markers=True, dashes=False,
        col="collective", col_wrap=columns, height=2.8, aspect=4.1 / columns,
        facet_kws={"legend_out": False},
    )  # fmt: skip
    bound = points.query("launch_bound").groupby(["collective", "line", "bytes"])[y]
    for (collective, _, size), value in bound.agg(median).items():
        grid.axes_dict[collective].plot(size, value, "ko", fillstyle="none")
    grid.set_titles("{col_name}").set_axis_labels("Message size", label)
    sns.move_legend(grid, "upper left", bbox_to_anchor=(0.03, 0), ncols=2, title=None)
    size_axis(grid)
    if y == "time_us":
        log_axis(grid)
    else:
        grid.set(ylim=(0, None))
    note = ". Circles mark sizes limited by launch overhead" if points["launch_bound"].any() else ""
    set_title(grid, f"{label}: {describe(launches)}{note}")
    return grid


@standalone
def plot_spread(launches: pd.DataFrame) -> Any:
    """Plot how much the bandwidth varies between launches at each size, for up to 40 curves."""
    points = curve_points(launches)
    spread = points.pivot_table("bandwidth_spread", "curve", "message_size", "max")[:40]
    if spread.empty:
        return Note("No size was measured in more than one launch, so there is no spread to show.")
    _, ax = plt.subplots(figsize=(11.5, 1 + 0.3 * len(spread)))
    sns.heatmap(100 * spread, vmin=0, vmax=50, cmap="Oranges", annot=True, fmt=".0f", ax=ax)
    ax.set(xlabel="Message size", ylabel="")
    ax.tick_params(axis="y", rotation=0)
    set_title(ax, f"Spread of the bandwidth between launches (%): {describe(launches)}")
    return ax
