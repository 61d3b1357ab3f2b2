"""Figures of a survey."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from rackbook.inputs.units import format_number
from rackbook.node_pairs.tables import pair_table
from rackbook.node_pairs.verdicts import Verdicts
from rackbook.report import figures
from rackbook.report.display import Note
from rackbook.report.figures import Figure

_MOST_CELLS = 64  # along a side; more nodes are drawn as points
_MOST_FIGURES = 18  # along a side, for each cell to hold its rate
_COLOURS = {"ok": figures.BLUE, "slow": figures.ORANGE, "failed": "black"}
_SHADES = sns.blend_palette(["#7f2000", figures.ORANGE, "#f7dcc4", "#d3e6f3"], as_cmap=True)


def plot_map(verdicts: Verdicts) -> Figure:
    """Node by node, with the sender down the side."""
    pairs, nodes = pair_table(verdicts), verdicts.nodes
    title = f"Bandwidth of each pair: {verdicts.source}"
    title += f", the worst of {len(verdicts.rails)} rails" if verdicts.rails[1:] else ""
    with figures.panels(1, title) as (figure, (axes,)):
        figure.set_figheight(min(8, 2.6 + 0.3 * len(nodes)))
        (_cells if len(nodes) <= _MOST_CELLS else _points)(axes, pairs, verdicts)
        step = -(-len(nodes) // (40 if len(nodes) <= _MOST_CELLS else 16))
        ticks = np.arange(0, len(nodes), step) + 0.5
        names = [figures.shorten(node, 22) for node in nodes[::step]]
        axes.set_xticks(ticks, names, rotation=0 if len("".join(names)) < 70 else 90)
        axes.set_yticks(ticks, names, rotation=0)
        axes.set(xlabel="" if verdicts.logged else "to", ylabel="" if verdicts.logged else "from")
        axes.grid(False)
    return figure


def _cells(axes: Axes, pairs: pd.DataFrame, verdicts: Verdicts) -> None:
    scale, unit = verdicts.scale
    place = {node: place for place, node in enumerate(verdicts.nodes)}
    a, b = (pairs[end].map(place).to_numpy(int) for end in ("node_a", "node_b"))
    grid = np.full((len(place), len(place)), np.nan)
    grid[a, b] = pairs["a_to_b_gb_s"].fillna(pairs["busbw_gb_s"]) * scale
    grid[b, a] = pairs["b_to_a_gb_s"].fillna(pairs["busbw_gb_s"]) * scale
    sns.heatmap(
        grid,
        ax=axes,
        cmap=_SHADES,
        vmin=0,
        vmax=verdicts.norm * scale if verdicts.norm > 0 else 1,
        annot=len(place) <= _MOST_FIGURES and np.vectorize(format_number)(grid),
        fmt="",
        annot_kws={"size": 8},
        linewidths=0.5,
        cbar_kws={"label": unit, "extend": "max", "pad": 0.01},
    )
    if (failed := (pairs["verdict"] == "failed").to_numpy()).any():
        x, y = np.r_[a[failed], b[failed]] + 0.5, np.r_[b[failed], a[failed]] + 0.5
        axes.scatter(x, y, marker="x", color="black", s=min(60, 1200 / len(place)), label="failed")
        axes.figure.legend(loc="outside lower left", frameon=False)


def _points(axes: Axes, pairs: pd.DataFrame, verdicts: Verdicts) -> None:
    """A cell would be smaller than a pixel, so the few that matter are drawn large."""
    place = {node: place + 0.5 for place, node in enumerate(verdicts.nodes)}
    for verdict, colour in _COLOURS.items():
        rows = pairs[pairs["verdict"] == verdict]
        a, b = (rows[end].map(place).to_numpy(float) for end in ("node_a", "node_b"))
        size = 3 if verdict == "ok" or len(rows) > 2000 else 22
        style: dict[str, Any] = {
            "marker": "X" if verdict == "failed" else "s",
            "s": size,
            "linewidths": 0,
        }
        style |= {"alpha": 0.35 if verdict == "ok" else 1, "label": f"{verdict}: {len(rows):,}"}
        axes.scatter(np.r_[a, b], np.r_[b, a], color=colour, **style)
    axes.set(xlim=(0, len(place)), ylim=(len(place), 0))
    axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)


def plot_distribution(verdicts: Verdicts) -> Figure | Note:
    """How the rates, and the latencies where there are any, are spread."""
    links = verdicts.links.dropna(subset="busbw_gb_s")
    if len(links) < 3:
        return Note("There are too few pairs for a distribution.")
    scale, unit = verdicts.scale
    columns = {
        f"bandwidth, {unit}": links["busbw_gb_s"] * scale,
        "latency, µs": links["latency_us"],
    }
    columns = {label: values for label, values in columns.items() if values.notna().any()}
    what = "links" if verdicts.rails[1:] else "pairs"
    title = f"The {len(links):,} {what} that gave a figure: {verdicts.source}"
    with figures.panels(len(columns), title) as (figure, panels):
        figure.set_figheight(3.2)
        for axes, (label, values) in zip(panels, columns.items(), strict=True):
            kinds = [kind for kind in ("ok", "slow") if (links["verdict"] == kind).any()]
            axes.hist(
                [values[links["verdict"] == kind] for kind in kinds],
                bins=np.linspace(0, values.max() * 1.05, 61).tolist(),
                color=[_COLOURS[kind] for kind in kinds],
                label=kinds,
                stacked=True,
                log=len(links) > 200,
            )
            figures.count_y(axes)
            axes.set(xlabel=label, ylabel=what)
        marks = {"slow below": (verdicts.norm * verdicts.limit, "--")}
        if verdicts.link_gbit_s and not verdicts.logged:
            marks["the link's rate"] = (verdicts.link_gbit_s / 8, ":")
        for label, (rate, line) in marks.items():
            panels[0].axvline(rate * scale, color="0.3", linestyle=line, label=label)
        handles = panels[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=4, frameon=False)
    return figure
