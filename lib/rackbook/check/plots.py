"""The map of all nodes."""

import math
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from rackbook.report.display import Note
from rackbook.report.plots import set_title, shorten, standalone

_COLORS = {"ok": "#b9dcf0", "suspect": "#f5c04a", "bad": "#c2410c", "not_checked": "#dcdcdc"}
_MOST_NAMED = 96  # on a larger map only the first node of each row is named


@standalone
def plot_nodes(nodes: pd.DataFrame, title: str = "Verdict per node", ax: Axes | None = None) -> Any:
    """Draw one tile per row of the table `nodes`, coloured by its verdict, in reading order."""
    if nodes.empty:
        return Note("The runs do not name their nodes.")
    names, is_named = [shorten(name, 16) for name in nodes["node"]], len(nodes) <= _MOST_NAMED
    width = 8 if is_named else 32 if len(nodes) <= 512 else 64 * math.ceil(len(nodes) / 4096)
    height = math.ceil(len(nodes) / width)
    if ax is None:
        _, ax = plt.subplots(figsize=(11.5, height * (0.5 if is_named else 11 / width)))
    rows, columns = zip(*(divmod(at, width) for at in range(len(nodes))), strict=True)
    colors = list(nodes["verdict"].map(_COLORS))
    ax.bar(columns, 0.88, 0.94 if is_named else 0.88, [y - 0.44 for y in rows], color=colors, lw=0)
    if is_named:
        for x, y, name, verdict in zip(columns, rows, names, nodes["verdict"], strict=True):
            color = "white" if verdict == "bad" else "black"
            ax.text(x, y, name, ha="center", va="center", fontsize=9, color=color)
    labelled = [] if is_named else list(range(0, height, math.ceil(height / 16)))
    ax.set_yticks(labelled, [names[row * width] for row in labelled], fontsize=8)
    ax.set(xticks=[], xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), frame_on=False)
    ax.grid(False)
    counts = nodes["verdict"].value_counts()
    legend = [
        Patch(color=color, label=f"{verdict.replace('_', ' ')}: {counts[verdict]:,}")
        for verdict, color in _COLORS.items()
        if verdict in counts
    ]
    ax.legend(handles=legend, loc="upper left", bbox_to_anchor=(0, 0), ncols=4, frameon=False)
    set_title(ax, title)
    return ax
