"""Released functions that the notebook no longer uses. Each also accepts a saved table."""

from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from rackbook.context_parallel.analysis.counting import Counts, summary_of, table_of
from rackbook.context_parallel.measuring import Timings
from rackbook.report.display import Note, Table
from rackbook.report.plots import set_title, size_axis, standalone

_BY_PLAN: dict[str, Any] = {"hue": "plan", "style": "plan"}
_DASHED: dict[str, Any] = {"color": "0.2", "linestyle": "--", "linewidth": 1}


def highlights(figures: Counts | Timings | pd.DataFrame) -> Table:
    """Show one row per plan: the summary of the counts, or the median times over the launches."""
    ratios = ["imbalance", "worst_imbalance", "measured_imbalance", "bound", "speedup"]
    formats = dict.fromkeys(ratios, "{:.3f}".format)
    if not isinstance(figures, Timings):
        return Table(summary_of(figures), formats=formats)
    values = ["imbalance", "measured_imbalance", "attention_ms", "gather_ms"]
    flags = {"correct_output": "all", "launch_bound": "any", "complete": "all"}
    rows = figures.launches.groupby("plan", sort=False).agg(dict.fromkeys(values, "median") | flags)
    return Table(rows, figures.label, formats, if_empty=figures.why_empty)


@standalone
def plot_work(counts: Counts | pd.DataFrame) -> Any:
    """Plot the work of each rank, from the result of `count` or its `shares` table."""
    rows = table_of(counts, "shares", ["plan", "rank", "work_blocks"])
    rows = rows.drop_duplicates(["plan", "rank"])  # the timings table repeats them per launch
    grid = sns.FacetGrid(rows, col="plan", hue="plan", col_wrap=3, height=2.4, aspect=1.6)
    grid.map_dataframe(sns.histplot, x="rank", weights="work_blocks", discrete=True, element="step")
    grid.set_titles("{col_name}").set_ylabels("non-empty blocks")
    grid.axes[0].locator_params(integer=True, min_n_ticks=1)
    set_title(grid, "Work per rank on the typical batch")
    return grid


@standalone
def plot_trade_off(counts: Counts | pd.DataFrame) -> Any:
    """Plot imbalance and communication, from the result of `count` or its `summary` table."""
    rows, axes = summary_of(counts), plt.figure().gca()
    sns.scatterplot(rows, x="remote_share", y="imbalance", s=120, ax=axes, **_BY_PLAN)
    axes.set(xlabel="share of the remote keys and values that a rank needs", xlim=(-0.02, 1.02))
    set_title(axes, "Imbalance and communication over all batches")
    return axes


@standalone
def plot_scaling(counts: Counts | pd.DataFrame) -> Any:
    """Plot imbalance by number of ranks, from the result of `count` or its `scaling` table."""
    rows = table_of(counts, "scaling", ["plan", "ranks", "imbalance", "remote_share"])
    rows = rows.melt(["plan", "ranks"], ["imbalance", "remote_share"])
    grid = sns.FacetGrid(rows, col="variable", hue="plan", sharey=False, height=4, aspect=1.25)
    grid.map(sns.lineplot, "ranks", "value", marker="o", estimator=None)
    size_axis(grid.add_legend().set_titles("{col_name}").set_ylabels(""), label="{:,.0f}".format)
    set_title(grid, "Imbalance and communication by number of ranks")
    return grid


@standalone
def plot_timing(counts: Counts | pd.DataFrame, timings: Timings | pd.DataFrame) -> Any:
    """Plot each rank's time and work, from the result of `measure` or the `timings` table."""
    if isinstance(timings, Timings) and timings.shares.empty:
        return Note(timings.why_empty)
    rows = timings.shares if isinstance(timings, Timings) else timings
    rows = table_of(rows, "timings", ["plan", "work_blocks", "attention_ms"])
    axes = plt.figure().gca()
    sns.scatterplot(rows, x="work_blocks", y="attention_ms", s=50, ax=axes, **_BY_PLAN)
    axes.axline((0, 0), rows[["work_blocks", "attention_ms"]].mean().tolist(), **_DASHED)
    axes.set(xlabel="non-empty blocks", ylabel="attention time (ms)")
    label = timings.label if isinstance(timings, Timings) else "saved table"
    set_title(axes, f"Attention time per rank and launch ({label})")
    return axes
