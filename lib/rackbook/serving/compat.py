"""Released functions that the notebook no longer uses. It has pandas and seaborn cells instead."""

from statistics import median_low

import pandas as pd
import seaborn as sns

from rackbook.errors import UsageError
from rackbook.report.columns import heading
from rackbook.report.display import Note, Table
from rackbook.report.plots import log_axis, set_title, size_axis, standalone
from rackbook.serving.analysis.frontier import SPEED, throughput_column
from rackbook.serving.analysis.points import users, valid
from rackbook.serving.analysis.summary import summarize
from rackbook.serving.plots import label_loads
from rackbook.serving.spec import Sweep


def _plotted(table: pd.DataFrame) -> pd.DataFrame:
    names = table["deployment"]
    return table.assign(deployment=names.str.wrap(30))[names.isin(names.unique()[:20])]


@standalone
def plot_pareto(launches: pd.DataFrame, sweep: Sweep | None = None) -> sns.FacetGrid | Note:
    """Plot throughput and speed per user from `launches` or `summary`, with the ITL limit."""
    summary = summarize(launches)
    y, unit = throughput_column(summary)
    if (points := _plotted(summary).dropna(subset=[SPEED, y])).empty:
        return Note("No load has both a throughput and a speed per user.")
    xy = {"x": SPEED, "y": y, "hue": "deployment", "hue_order": points["deployment"].unique()}
    status = points["fault"].isna().map({True: "valid", False: "invalid"}).rename("measurement")
    grid = sns.relplot(points, **xy, style=status, markers={"valid": "o", "invalid": "X"}, aspect=2)
    sns.lineplot(points.query("on_frontier"), **xy, estimator=None, legend=False)
    sns.scatterplot(valid(_plotted(launches)), **xy, s=12, alpha=0.3, legend=False)
    if itl_ms := sweep and sweep.max_itl_ms:
        grid.refline(x=1000 / itl_ms, linestyle=":")
    grid.ax.plot(0, 0)  # extends the axes to the origin
    grid.set(xlim=0, ylim=0, xlabel="tokens/s per user", ylabel=f"output {unit}")
    label_loads(grid.ax, points, SPEED, y)
    set_title(grid, "Throughput and speed per user, for up to 20 deployments")
    return grid


@standalone
def plot_load(launches: pd.DataFrame, sweep: Sweep | None = None) -> sns.FacetGrid | Note:
    """Plot throughput, TTFT and ITL against the load, from a `launches` or `summary` table."""
    x = "rate" if summarize(launches)["rate"].notna().all() else "users"
    rows = _plotted(launches).assign(users=users).query("fault.isna()")
    times = ["ttft_ms_p50", "ttft_ms_p99", "itl_ms_p50", "itl_ms_p99"]
    curves = rows.melt(["deployment", x], ["output_tokens_per_s", *times])
    if (curves := curves.query(f"value > 0 and {x} > 0")).empty:
        return Note("No valid measurement has a known load.")
    curves["metric"] = curves["variable"].str.replace("_p(50|99)", "", regex=True)
    curves["percentile"] = curves["variable"].str.extract("(p99)")[0].fillna("p50")
    lines = {"kind": "line", "marker": "o", "estimator": median_low, "errorbar": ("pi", 100)}
    panels = {"col": "metric", "height": 3.3, "facet_kws": {"sharey": False}}
    grid = sns.relplot(
        curves, x=x, y="value", hue="deployment", style="percentile", **lines, **panels
    )
    for metric, ax in grid.axes_dict.items():
        ax.set(title=heading(metric), ylabel="")
        if limit := getattr(sweep, f"max_{metric}", None):
            ax.axhline(limit, color="0.5", linestyle=":")
    size_axis(grid, label="{:,g}".format)
    log_axis(grid)
    grid.tight_layout()
    set_title(grid, "The median and range of the launches, for up to 20 deployments")
    return grid


def _table(summary: pd.DataFrame, columns: str) -> Table:
    rows = summarize(summary).filter(regex=f"^(deployment|load|{columns})$")
    return Table(rows.dropna(axis="columns", how="all"), formats={"client_cpu": "{:.0%}".format})


def highlights(summary: pd.DataFrame) -> Table:
    """Show the throughput, latency and errors of each deployment and load.

    `summary` is the result of `summarize`. The table's `.frame` is numeric.
    """
    return _table(summary, ".*tokens_per_s.*|(ttft|itl)_ms_p(50|99)|meets_limits|errors|fault")


def workload(summary: pd.DataFrame) -> Table:
    """Show the actual and the requested lengths of each deployment and load."""
    return _table(summary, "requests|in_flight|.*_tokens|counted_by|client_cpu")


def failures(requests: pd.DataFrame) -> Table | Note:
    """Count the failed requests of `measure(...).requests`, by kind of error.

    There is one row per deployment, load and kind of error.
    """
    if "error" not in requests:
        raise UsageError("`failures` needs the `requests` table.")
    kinds = requests.groupby(["deployment", "load", "error"], sort=False)["message"]
    if not kinds.ngroups:
        return Note("No request failed." if len(requests) else "No requests were sent in this run.")
    return Table(kinds.agg(requests="size", example="first").reset_index())
