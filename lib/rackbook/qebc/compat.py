"""Released plots and tables that the notebook now makes in its own cells.

Each takes the result of `measure`, or its `summary`, `launches` or `per_launch` table.
"""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from rackbook.errors import UsageError
from rackbook.qebc.analysis import CASE, Measurement, as_measurement, like_first_row
from rackbook.qebc.workload import UNSHARDED
from rackbook.report.display import Note, Table
from rackbook.report.plots import log_axis, set_title, size_axis, standalone

_MAX_POOLING_FACTORS = 3
_MEDIAN_AND_RANGE = {
    "hue": "variant",
    "estimator": "median",
    "errorbar": ("pi", 100),
    "marker": "o",
}


def _titled(plot: Any, measured: Measurement, text: str) -> Any:
    incomplete = "" if measured.summary["complete"].all() else "; some results are incomplete"
    plot.tight_layout()
    set_title(plot, f"{text} ({measured.node['hardware']}{incomplete})")
    return plot


def _curves(measured: Measurement, rows: pd.DataFrame, ylabel: str, **options: Any) -> Any:
    rows = like_first_row(rows, "threads", "replicas")
    rows = rows[rows["pooling"].isin(rows["pooling"].unique()[:_MAX_POOLING_FACTORS])]
    options |= {"col": "dtype", "row": "pooling", "hue_order": measured.summary["variant"].unique()}
    options |= {"height": 3.2, "aspect": 3.2 / rows["dtype"].nunique(), **_MEDIAN_AND_RANGE}
    grid = sns.relplot(rows, x="batch", y="value", kind="line", **options)
    size_axis(grid, label="{:,.0f}".format)
    log_axis(grid)
    grid.set_titles("{col_name}, pooling {row_name:.4g}")
    return grid.set_axis_labels("batch size", ylabel)


@standalone
def plot_latency(measured: Measurement | pd.DataFrame) -> Any:
    """Plot p50 and p99 latency against the batch size, for up to three pooling factors."""
    measured = as_measurement(measured)
    rows = measured.per_launch.rename(columns={"p50_us": "p50", "p99_us": "p99"})
    grid = _curves(measured, rows.melt(CASE, ["p50", "p99"], "time"), "latency (µs)", style="time")
    return _titled(grid, measured, "p50 and p99 (dashed) latency: median and range over launches")


@standalone
def plot_speedup(measured: Measurement | pd.DataFrame) -> Any:
    """Plot the speedup over eager and its 95% interval, for up to three pooling factors."""
    measured = as_measurement(measured)
    rows = measured.summary.query("variant != 'eager'")
    if rows.empty:
        return Note("Only `eager` was timed.")
    ends = rows.melt(CASE, ["speedup_low", "speedup", "speedup_high"])
    grid = _curves(measured, ends, "speedup (×)", err_style="bars").refline(y=1)
    grid.set(ylim=(min(1, rows["speedup"].min()) / 2, max(1, rows["speedup"].max()) * 2))
    return _titled(grid, measured, "Speedup over eager with the same dtype, and its 95% interval")


@standalone
def plot_bounds(measured: Measurement | pd.DataFrame) -> Any:
    """Plot the time spent in Python and on memory access, and the memory bandwidth used."""
    measured = as_measurement(measured)
    rows = like_first_row(measured.per_launch, "dtype", "pooling", "threads", "replicas")
    rows = rows[rows["variant"].isin(UNSHARDED)]
    if rows["python_share"].isna().all():
        return Note("This is measured only with the first dtype, which has no results.")
    figure, panels = plt.subplots(1, 3)
    labels = {"python_share": "fraction outside the kernel"}
    labels |= {"memory_share": "fraction waiting for memory", "gb_s": "memory traffic (GB/s)"}
    for axes, (y, label) in zip(panels, labels.items(), strict=True):
        sns.lineplot(rows, x="batch", y=y, ax=axes, legend=y == "gb_s", **_MEDIAN_AND_RANGE)
        axes.set(xlabel="batch size", ylabel=label)
    axes.axhline(rows["limit_gb_s"].median(), color="0.3", linestyle="--")
    size_axis(figure, label="{:,.0f}".format)
    title = f"What limits {rows['dtype'].iloc[0]} lookups; dashed: sequential read bandwidth"
    return _titled(figure, measured, title)


@standalone
def plot_scaling(measured: Measurement | pd.DataFrame) -> Any:
    """Plot a node's throughput by threads, replicas and p99 latency.

    `measured` is the result of `measure`, or its `launches` or `summary` table.
    """
    measured = as_measurement(measured)
    rows = like_first_row(measured.per_launch, "dtype", "pooling")
    rows = rows[rows["variant"].isin(UNSHARDED)].assign(rate=rows["lookups_per_s"] / 1e6)
    if rows.empty:
        return Note("Scaling is measured only for the unsharded variants.")
    figure, panels = plt.subplots(1, 3, sharey=True)
    for axes, x, fixed in [(panels[0], "threads", "replicas"), (panels[1], "replicas", "threads")]:
        lines = like_first_row(rows[rows["batch"] == rows["batch"].max()], fixed)
        sns.lineplot(lines, x=x, y="rate", ax=axes, legend=False, **_MEDIAN_AND_RANGE)
        axes.set(xticks=lines[x].unique(), ylabel="million lookups/s", title="Largest batch size")
    cases = rows.groupby(CASE, sort=False, as_index=False)[["p99_us", "rate"]].median()
    sns.scatterplot(cases, x="p99_us", y="rate", hue="variant", ax=panels[2])
    panels[2].axvline(measured.spec.p99_limit_ms * 1e3, color="0.3", linestyle="--")
    panels[2].set(title="All cases", xlabel="p99 (µs); dashed: the limit", ylim=(0, None))
    log_axis(panels[2], "x")
    return _titled(figure, measured, f"Throughput per node with {rows['dtype'].iloc[0]}")


def latency_table(measured: Measurement | pd.DataFrame) -> Table:
    """Show the latency, throughput and speedup with the first thread and replica counts."""
    rows = like_first_row(as_measurement(measured).summary, "threads", "replicas")
    columns = [*CASE[:4], "p50_us", "p99_us", "lookups_per_s", "gb_s", "speedup", "speedup_low"]
    return Table(rows[[*columns, "speedup_high", "complete"]].rename(columns={"gb_s": "GB/s"}))


def variant_table(measured: Measurement | pd.DataFrame) -> Table:
    """Show the status, memory, build time and error of each variant, from the `variants` table."""
    rows = measured.variants if isinstance(measured, Measurement) else measured
    if "build_s" not in rows:
        raise UsageError("pass the result of `measure`, or its `variants` table.")
    rows = rows.assign(added_bytes=rows["added_bytes"].clip(lower=0))
    formats = {"error": "{:.2%}".format, "huge_pages": "{:.0%}".format}
    return Table(rows.drop(columns=["difference", "hosts"]), formats=formats)
