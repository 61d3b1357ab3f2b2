"""`show`, which the first release's notebook calls for each of its plots and tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
import seaborn as sns

from rackbook.errors import UsageError
from rackbook.inputs.units import format_size, format_time
from rackbook.nsight.analysis.profile import Profile
from rackbook.nsight.job import Analysis, as_analysis
from rackbook.nsight.plots import COLOURS, NO_WORK, plot_timeline, plot_utilisation
from rackbook.prose import suggest
from rackbook.report.display import Listings, Note, Table
from rackbook.report.plots import log_axis, set_title, size_axis, standalone

_SUMMARIES = {
    "kernels": "Kernels",
    "kernel_pace": "Time between launches of the same kernel",
    "graphs": "CUDA graphs",
    "cuda_api": "CUDA API calls",
    "sync": "Synchronising CUDA API calls",
    "ranges": "Ranges on the host",
    "memory_time": "Memory copies by time",
    "memory_size": "Memory copies by size",
}
_STATISTICS = ["total", "mean", "median", "min", "max"]
_COLUMNS = {
    "nic_metrics": "host nic port metric mean_gb_s peak_gb_s",
    "lateness": "rank host communicator verdict late_in long_waits behind_ms cost_ms",
    "baseline": "collective group_size nodes bytes complete transfer_ms busbw_gb_s "
    "baseline_busbw_gb_s percent_of_baseline exposed_cost_ms baseline",
    "nccl": "collective count bytes host_ms kernel_ms",
}
_NO_CALLS = Note("The captures have no suitable collective calls for this plot.")


def show(job: Analysis | Profile, part: str, most: int = 12) -> object:
    """Return a plot, or a `Table` of the top `most` rows, by the name of a part of the report.

    In new code, use `job.table(name)` with pandas and seaborn, as the notebook does.
    """
    job = as_analysis(job)
    parts: dict[str, Callable[[Analysis], object]] = {
        "split": _split,
        "timeline": plot_timeline,
        "change": _change,
        "utilisation": plot_utilisation,
        "pace": _pace,
        "gpu_metrics": _gpu_metrics,
        "waiting": _waiting,
        "bandwidth": _bandwidth,
        "cost": _cost,
        "commands": _commands,
        "durations": _durations,
        **{name: partial(_table, name=name, most=most) for name in _COLUMNS},
        **{kind: partial(_summary, kind=kind, most=most) for kind in _SUMMARIES},
    }
    if part not in parts:
        raise UsageError(f"the report has no part {part!r}. {suggest(part, parts)}")
    return parts[part](job)


def _summary(job: Analysis, kind: str, most: int) -> Table:
    rows = job.table(kind)
    if kind == "kernel_pace":  # of the kernels that take the most time
        rows = job.table("kernels")[["name"]].merge(rows, on="name")
    rows = rows.head(most).rename(columns=lambda name: name.removesuffix("_ms"))
    rows = rows.rename(columns=lambda name: name.removesuffix("_bytes"))
    rows = rows.assign(
        name=rows.get("short_name", rows["name"].str[:64]), share=rows["percent"] / 100
    )
    # Ranges can nest, and the times between launches overlap, so their shares would mislead.
    share = [] if kind in ("kernel_pace", "ranges") else ["share"]
    as_text = format_size if kind == "memory_size" else lambda time: format_time(time * 1e3)
    return Table(
        rows[["name", *share, "count", *_STATISTICS]],
        _SUMMARIES[kind],
        formats=dict.fromkeys(_STATISTICS, as_text),
        if_empty=f"{_SUMMARIES[kind]}: none in these captures.",
    )


def _table(job: Analysis, name: str, most: int) -> Table:
    rows = job.table(name).reindex(columns=_COLUMNS[name].split())
    if name == "nic_metrics":
        rows = rows.sort_values("mean_gb_s", ascending=False)
    rows = rows.head(most) if name in ("nic_metrics", "lateness") else rows
    return Table(rows.dropna(axis=1, how="all"), if_empty=f"The `{name}` table has no rows.")


def _commands(job: Analysis) -> Listings | Note:
    rows = job.table("commands").itertuples(index=False)
    blocks = {f"Measure a baseline for {layout}": command for layout, command in rows}
    return Listings(blocks) if blocks else Note("The captures have no message sizes to measure.")


def _titled(plot: Any, title: str, job: Analysis) -> Any:
    set_title(plot, f"{title}: {job.profile.label}")
    return plot


def _facets(cases: int, height: float) -> dict[str, Any]:
    across = min(3, cases)
    return {"col": "case", "col_wrap": across, "height": height, "aspect": 10 / across / height}


def _stacked(rows: pd.DataFrame, colours: dict[str, str], xlabel: str) -> Any:
    rows = rows.set_index("label").rename(columns=lambda name: name[:-3].replace("_", " "))
    size = (12, 0.6 + 0.27 * len(rows))
    ax = rows[list(colours)][::-1].plot.barh(stacked=True, width=0.8, color=colours, figsize=size)
    ax.set(xlabel=xlabel, ylabel="")
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5)
    return ax


def _by_rank(job: Analysis, colours: dict[str, str], title: str) -> Any:
    """At most 24 ranks: the late ones, and those with the least and most exposed communication."""
    if (ranks := job.table("time_per_rank")).empty:
        return NO_WORK
    order = ranks.sort_values(
        ["is_late", "exposed_communication_ms"], ascending=[False, True]
    ).index
    shown = ranks.loc[order[:12].union(order[-12:])].sort_index()
    title += f" ({len(shown)} ranks shown)" if len(shown) < len(ranks) else ""
    return _titled(_stacked(shown, colours, "time in the capture (ms)"), title, job)


@standalone
def _split(job: Analysis) -> Any:
    return _by_rank(job, COLOURS, "Time per rank")


@standalone
def _waiting(job: Analysis) -> Any:
    if job.profile.matched.launches["wait_ns"].isna().all():
        return _NO_CALLS
    colours = {"transfer": "C0", "waiting": "C4", "unmatched": "0.85"}
    partial_groups = job.profile.matched.launches["complete"].mean() < 0.5
    return _by_rank(
        job, colours, "Time in collectives" + ", among these ranks only" * int(partial_groups)
    )


@standalone
def _cost(job: Analysis) -> Any:
    if (rows := job.table("cost")).empty:
        return Note("The cost of slow collectives needs a comparable `baseline`.")
    colours = {"baseline transfer": "C0", "exposed excess": "C1", "overlapped excess": "C5"}
    ax = _stacked(rows.head(12), colours | {"waiting": "0.75"}, f"time {job.profile.per} (ms)")
    bound = "" if rows["complete"].all() else " (an upper bound)"
    return _titled(ax, f"Time in excess of the baseline{bound}", job)


@standalone
def _bandwidth(job: Analysis) -> Any:
    if (rows := job.table("bandwidth")).empty:
        return _NO_CALLS
    rows = rows[rows["case"].isin(rows["case"].unique()[:9])]
    facets = _facets(rows["case"].nunique(), height=3.2)
    facets["facet_kws"] = {"sharex": False, "sharey": False}
    grid = sns.relplot(
        rows, x="bytes", y="busbw_gb_s", hue="series", kind="line", marker="o", **facets
    )
    grid.set_titles("{col_name}").set(xlabel="size", ylabel="bus bandwidth (GB/s)", ylim=(0, None))
    size_axis(grid)
    return _titled(grid, "Bus bandwidth", job)


@standalone
def _durations(job: Analysis) -> Any:
    if (rows := job.table("durations")).empty:
        return _NO_CALLS
    cases = rows.groupby("case")["kernel_ms"].sum().nlargest(12).index
    facets = _facets(len(cases), height=2.2)
    bars = {"multiple": "stack", "element": "step", "bins": 40, "log_scale": True}
    grid = sns.displot(
        rows[rows["case"].isin(cases)], x="kernel_ms", hue="arrival", **bars, **facets
    )
    grid.set_titles("{col_name}").set_axis_labels("kernel duration (ms)", "kernels")
    log_axis(grid, "x")
    return _titled(grid, "Durations of collective kernels", job)


@standalone
def _change(job: Analysis) -> Any:
    if (rows := job.table("change")[1:]).empty:
        return Note("Set `before` to earlier captures of the same job to see what changed.")
    rows = rows.sort_values("change_ms", key=abs, ascending=False)
    rows = rows.groupby(["by", "name"]).head(3).groupby("by").head(8)
    facets = {"row": "by", "sharey": False, "height": 2.2, "aspect": 5}
    grid = sns.catplot(rows, x="change_ms", y="label", kind="bar", errorbar=None, **facets)
    grid.set_titles("by {row_name}").set_axis_labels(f"change {job.profile.per} (ms)", "")
    return _titled(grid, "Change since the earlier captures", job)


@standalone
def _pace(job: Analysis) -> Any:
    if (steps := job.table("steps"))["step"].nunique() < 2:
        return Note("The captures have fewer than two steps.")
    ax = plt.subplots(figsize=(12, 2.4))[1]
    sns.lineplot(steps, x="step", y="total_ms", estimator="median", errorbar=("pi", 100), ax=ax)
    ax.set(xlabel=job.profile.period, ylabel="time (ms)", ylim=(0, steps["total_ms"].max() * 1.1))
    return _titled(ax, f"Time {job.profile.per}, median and range of the ranks", job)


@standalone
def _gpu_metrics(job: Analysis) -> Any:
    if (rows := job.table("gpu_samples")).empty:
        return Note("The captures have no GPU metrics. Use `rackbook profile --metrics`.")
    grid = rows.pivot(index="metric", columns="time_ms", values="percent").rename(columns=round)
    ax = plt.subplots(figsize=(11.5, 1 + 0.2 * len(grid)))[1]
    sns.heatmap(grid, vmin=0, vmax=100, cmap="Greens", xticklabels=10, yticklabels=True, ax=ax)
    ax.set(xlabel="time (ms)", ylabel="")
    return _titled(ax, "GPU metrics in percent, mean over the GPUs", job)
