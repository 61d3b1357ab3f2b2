"""The node-by-node map of a survey."""

import textwrap

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from rackbook.inputs.units import format_number
from rackbook.node_pairs.analysis import Verdicts, nodes_in
from rackbook.node_pairs.tables import pair_table
from rackbook.report.display import Note
from rackbook.report.plots import set_title, shorten, standalone
from rackbook.report.theme import BLUE, ORANGE

COLORS = {"ok": BLUE, "slow": ORANGE, "failed": "black"}
_MAX_HEATMAP_NODES = 64
_MAX_ANNOTATED_NODES = 18
_SHADES = sns.blend_palette(["#7f2000", ORANGE, "#f7dcc4", "#d3e6f3"], as_cmap=True)


@standalone
def plot_map(verdicts: Verdicts | pd.DataFrame, *, ax: Axes | None = None) -> Axes | Note:
    """Draw every pair, with senders as rows and receivers as columns. Returns the Figure.

    Up to 64 nodes, this is a heat map of bandwidth. With more, each pair is a point whose color is
    its verdict.

    verdicts: the result of `measure`, `from_logs` or `read_runs`, or a `pairs` or `links` table.
    ax: the Axes to draw on. Default: a new figure.
    """
    pairs = pair_table(verdicts)
    if not (nodes := nodes_in(pairs)):
        return Note("There are no pairs to draw.")
    axes = ax or plt.subplots(figsize=(12, min(8, 1.6 + 0.32 * len(nodes))))[1]
    position = {node: position for position, node in enumerate(nodes)}
    a, b = (pairs[end].map(position).astype(int) for end in ("node_a", "node_b"))
    forward = pairs.assign(row=a, column=b, gb_s=pairs["a_to_b_gb_s"])
    backward = pairs.assign(row=b, column=a, gb_s=pairs["b_to_a_gb_s"])
    cells = pd.concat([forward, backward], ignore_index=True)
    if is_heatmap := len(nodes) <= _MAX_HEATMAP_NODES:
        _draw_heatmap(axes, cells, len(nodes))
    else:
        _draw_points(axes, cells, len(nodes))

    step = -(-len(nodes) // (40 if is_heatmap else 16))
    ticks = np.arange(0, len(nodes), step) + 0.5
    names = [shorten(node, 22) for node in nodes[::step]]
    axes.set_xticks(ticks, names, rotation=0 if len("".join(names)) < 70 else 90)
    axes.set_yticks(ticks, names, rotation=0)
    if pairs["a_to_b_gb_s"].notna().any():  # logs do not give the directions
        axes.set(xlabel="receiver", ylabel="sender")
    axes.grid(False)
    title = f"{'Bandwidth' if is_heatmap else 'Verdict'} of each pair"
    title += " on its worst rail" if pairs["rail"].any() else ""
    title += f": {pairs['source'].iloc[0]}"
    if ax:
        axes.set_title(textwrap.fill(title, 60))
    else:
        set_title(axes, title)
    return axes


def _draw_heatmap(axes: Axes, cells: pd.DataFrame, size: int) -> None:
    grid = np.full((size, size), np.nan)
    grid[cells["row"], cells["column"]] = cells["gb_s"].fillna(cells["busbw_gb_s"])
    healthy = cells["busbw_gb_s"] / cells["share"]
    shades, top, label = grid.copy(), healthy.median(), "bandwidth (GB/s)"
    if "nvlink" in cells and cells["nvlink"].nunique() > 1:  # or the network would look faulty
        shades[cells["row"], cells["column"]] /= healthy / 100
        top, label = 100, "% of healthy (NVLink or network)"
    sns.heatmap(
        shades,
        ax=axes,
        cmap=_SHADES,
        vmin=0,
        vmax=top if top > 0 else 1,
        annot=size <= _MAX_ANNOTATED_NODES and np.vectorize(format_number)(grid),
        fmt="",
        linewidths=0.5,
        cbar_kws={"label": label, "extend": "max", "pad": 0.01, "fraction": 0.04},
    )
    if len(failed := cells[cells["verdict"] == "failed"]):
        x, y = failed["column"] + 0.5, failed["row"] + 0.5
        axes.scatter(x, y, marker="x", color="black", s=min(60, 1200 / size), label="failed")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0)


def _draw_points(axes: Axes, cells: pd.DataFrame, size: int) -> None:
    """A cell could be smaller than a pixel, so slow and failed pairs are drawn larger."""
    for verdict, color in COLORS.items():
        rows = cells[cells["verdict"] == verdict]
        axes.scatter(
            rows["column"] + 0.5,
            rows["row"] + 0.5,
            s=3 if verdict == "ok" or len(rows) > 4000 else 22,
            color=color,
            marker="X" if verdict == "failed" else "s",
            alpha=0.35 if verdict == "ok" else 1,
            linewidths=0,
            label=f"{verdict}: {len(rows) // 2:,}",
        )
    axes.set(xlim=(0, size), ylim=(size, 0))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), title="pairs")
