"""Figures of the collectives: their durations, the waiting in them, and the baseline."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from rackbook.inputs.nccl_conventions import bus_factor
from rackbook.inputs.units import format_number, format_size
from rackbook.nsight import plots
from rackbook.nsight.baseline import layout
from rackbook.nsight.causes import duration
from rackbook.nsight.plots import AMBER, BLUE, GREY, RED, SKY
from rackbook.nsight.profile import Profile
from rackbook.prose import count
from rackbook.report import figures
from rackbook.report.display import Note
from rackbook.report.figures import Figure, Legend

_MOST_PANELS, _MOST_BARS, _MOST_LABELS = 12, 12, 3


def waiting(profile: Profile) -> Figure | Note:
    """Each rank's time in collectives, as transfer and as waiting for the last to arrive."""
    rows = profile.matched.launches
    if rows["wait_ns"].isna().all():
        return Note("No call was matched across ranks, so waiting cannot be told from transfer.")
    alone = rows["wait_ns"].isna()
    parts = {
        "transfer": rows["transfer_ns"].mask(alone, 0),
        "waiting": rows["wait_ns"],
        "not matched": rows["kernel_ns"].where(alone, 0),
    }
    sums = pd.DataFrame(parts).groupby(rows["rank"]).sum()
    colours = {"transfer": BLUE, "waiting": AMBER} | ({"not matched": GREY} if alone.any() else {})
    scale, unit = plots.unit_for(sums.sum(axis=1).max())
    title = f"Time in collectives: {profile.label}"
    if rows["complete"].mean() < 0.5:
        title += ". The groups are not known to be whole, so this is waiting among these ranks only"
    with figures.panels(1, title) as (figure, (axes,)):
        figure.set_figheight(plots.height_for(len(sums)))
        plots.stack(axes, sums[list(colours)] / scale, colours.values())
        plots.rank_axis(axes, profile, list(sums.index))
        axes.set_xlabel(f"{unit} in the capture")
        waits = sums["waiting"][rows["wait_ns"].notna().groupby(rows["rank"]).any()]
        figure.alt += f". Rank {waits.idxmin()} waits least, {duration(waits.min())}, and rank "
        figure.alt += f"{waits.idxmax()} most, {duration(waits.max())}."
        plots.key(figure, colours)
    return figure


def durations(profile: Profile) -> Figure | None:
    """A histogram of the kernels' durations for each collective and size."""
    rows = profile.matched.launches
    if rows.empty:
        return None
    sizes = rows["recorded_bytes"].map(format_size, na_action="ignore")
    labels = rows["operation"].astype(str) + ", " + sizes.astype(object).fillna("size unknown")
    totals = rows.groupby(labels)["kernel_ns"].sum()
    shown = totals.nlargest(_MOST_PANELS).index
    title = f"Durations of one call, by its recorded size: {profile.label}"
    title += f". The {len(shown)} longest of {len(totals):,}" if len(shown) < len(totals) else ""
    with figures.panels(len(shown), title) as (figure, panels):
        figure.set_figheight(1 + 1.7 * len({axes.get_position().y0 for axes in panels}))
        for axes, label in zip(panels, shown, strict=True):
            own = rows[labels == label]
            # A single long wait, as at start-up, would squeeze all the rest into one bar.
            top = min(own["kernel_ns"].max(), 2 * own["kernel_ns"].quantile(0.95)) * 1.02 + 1
            scale, unit = plots.unit_for(top)
            bins = list(np.linspace(0, top / scale, 41))
            times = own["kernel_ns"].clip(upper=top * 0.999) / scale
            last = own["wait_ns"] == 0
            parts = [times[last], times[own["wait_ns"] > 0], times[own["wait_ns"].isna()]]
            axes.hist(parts, bins, stacked=True, color=[BLUE, AMBER, "0.6"], linewidth=0)
            beyond = " (the last bar holds all longer)" * bool(own["kernel_ns"].max() > top)
            axes.set(title=label, xlabel=unit + beyond, ylabel="kernels")
            axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        figure.alt += f". A histogram each for {'; '.join(shown)}."
        kinds = {"the last to arrive: transfer alone": BLUE, "transfer and waiting": AMBER}
        kinds = kinds if rows["wait_ns"].notna().any() else {}
        plots.key(figure, kinds | ({"not matched": "0.6"} if rows["wait_ns"].isna().any() else {}))
    return figure


def bandwidth(
    profile: Profile, rates: pd.DataFrame, baseline: pd.DataFrame | None
) -> Figure | Note:
    """The job's bus bandwidth at each of its sizes, under the curve that the fabric can reach."""
    if rates.empty:
        return Note("Bus bandwidth needs calls with a kernel, a message size and a group's size.")
    groups = list(rates.groupby(["collective", "group_size", "nodes"], dropna=False, sort=False))
    title = "Bus bandwidth, the job's" + ("" if baseline is None else " against the baseline's")
    with figures.panels(len(groups[:9]), f"{title}: {profile.label}") as (figure, panels):
        figure.set_figheight(max(4.2, figure.get_figheight()))
        legend = Legend(figure)
        for axes, ((collective, ranks, nodes), own) in zip(panels, groups, strict=False):
            sizes = own["bytes"]
            if baseline is not None and own["baseline_ranks"].notna().any():
                sizes = pd.concat([sizes, _draw_curve(axes, own, baseline, profile, legend)])
            _draw_job(axes, own, profile, legend)
            figures.log_x(axes, sizes, format_size, 4 if panels[1:] else 12)
            axes.set_xlim(sizes.min() / 1.6, sizes.max() * 1.6)
            highest = max(np.max(line.get_ydata()) for line in axes.lines)
            axes.set_ylim(0, min(axes.dataLim.ymax, 2 * highest) * 1.1)
            axes.set(title=f"{collective}\n{layout(ranks, nodes)}", xlabel="size", ylabel="GB/s")
            best = format_number(own["busbw_gb_s"].max())
            figure.alt += f". {collective} of {layout(ranks, nodes)} gets up to {best} GB/s"
        legend.draw()
    return figure


def _draw_curve(
    axes: Axes, own: pd.DataFrame, baseline: pd.DataFrame, profile: Profile, legend: Legend
) -> pd.Series:
    row = own[own["baseline_ranks"].notna()].iloc[0]
    ranks, nodes = row["baseline_ranks"], row["baseline_nodes"]
    keys = [row["collective"], profile.on_cpu, ranks, 0 if pd.isna(nodes) else nodes]
    curve = baseline[(baseline[["collective", "on_cpu", "ranks", "nodes"]] == keys).all(axis=1)]
    near = curve[curve["bytes"].between(own["bytes"].min() / 64, own["bytes"].max() * 64)]
    curve = near if len(near) else curve
    rate = curve["bytes"] / curve["time_us"] / 1e3 * bus_factor(row["collective"], ranks)
    other = own["baseline"].str.startswith("is of other").any()
    label = f"baseline, {layout(ranks, nodes)}" + (": other links, so not comparable" * bool(other))
    style = legend.style(label, color="0.35", marker=".", linestyle=":" if other else "-")
    axes.plot(curve["bytes"], rate, **style)
    return curve["bytes"]


def _draw_job(axes: Axes, own: pd.DataFrame, profile: Profile, legend: Legend) -> None:
    dot: dict[str, Any] = {"color": BLUE, "linestyle": "", "markersize": 7, "zorder": 4}
    for complete, rows in own.groupby("complete"):
        label = "job: median, and 10th to 90th percentile" if complete else "job: at least"
        style = legend.style(label, marker="o" if complete else "^", **dot)
        axes.plot(rows["bytes"], rows["busbw_gb_s"], **style)
    axes.vlines(own["bytes"], own["busbw_low_gb_s"], own["busbw_high_gb_s"], BLUE, lw=1, zorder=3)
    short = own[own["percent_of_baseline"] < 100]
    if len(short):
        legend.style(f"shortfall, with its cost {profile.per}", color=RED, marker="", linewidth=4)
        ends = (short["busbw_gb_s"], short["baseline_busbw_gb_s"])
        axes.vlines(short["bytes"], *ends, RED, linewidth=4, alpha=0.8)
    labelled: list[int] = []
    for row in short[short["exposed_cost_s"] > short["exposed_cost_s"].max() / 10].itertuples():
        if len(labelled) < _MOST_LABELS and all(not 1 / 8 < row.bytes / at < 8 for at in labelled):
            labelled.append(row.bytes)
            axes.annotate(
                ("" if row.complete else "≤") + duration(row.exposed_cost_s * 1e9),
                (row.bytes, (row.busbw_gb_s + row.baseline_busbw_gb_s) / 2),
                xytext=(7, 2),
                textcoords="offset points",
                va="bottom",
                color=RED,
                fontweight="bold",
            )


def cost(profile: Profile, rates: pd.DataFrame) -> Figure | None:
    """Each size's time in a step: what the fabric needs, what the job takes beyond, and waiting."""
    compared = rates[rates["excess_s"].notna() & (rates["transfer_s"] > 0)]
    if (rows := compared.head(_MOST_BARS)).empty:
        return None
    colours = {
        "at the baseline's rate": BLUE,
        "beyond it, exposed: the cost": RED,
        "beyond it, behind compute": SKY,
        "waiting for other ranks": "0.75",
    }
    times = [rows["transfer_s"] - rows["excess_s"], rows["exposed_cost_s"]]
    times += [rows["excess_s"] - rows["exposed_cost_s"], rows["wait_s"]]
    parts = pd.concat(times, axis=1, keys=colours) * 1e9
    scale, unit = plots.unit_for(parts.sum(axis=1).max())
    title = f"Reaching the baseline would save {'' if rows['complete'].all() else 'at most '}"
    title += f"{duration(compared['exposed_cost_s'].sum() * 1e9)} of the "
    title += f"{duration(profile.step_ns)} {profile.per}: {profile.label}"
    with figures.panels(1, title) as (figure, (axes,)):
        figure.set_figheight(1.5 + 0.3 * len(rows))
        plots.stack(axes, parts / scale, colours.values())
        labels = [
            f"{row.collective}, {format_size(row.bytes)}, {count(row.group_size, 'rank')}"
            for row in rows.itertuples()
        ]
        axes.set_yticks(np.arange(len(rows)) + 0.5, labels)
        axes.set(ylim=(len(rows), 0), xlabel=f"{unit} {profile.per}")
        axes.grid(False, axis="y")
        plots.key(figure, colours)
    return figure
