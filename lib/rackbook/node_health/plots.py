"""The node-by-GPU map."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from rackbook.node_health.analysis import device_table
from rackbook.node_health.observations import Observations
from rackbook.report.display import Note
from rackbook.report.plots import set_title, shorten, standalone
from rackbook.report.theme import ORANGE

_SHADES = sns.blend_palette(["#7f2000", ORANGE, "#f7dcc4", "#d3e6f3", "#b5d5ec"], as_cmap=True)
_MARKERS = {"slow": "o", "faulty": "X", "inconclusive": "s"}
_NODES_PER_STRIP = 128
_MAX_ANNOTATED_NODES = 20


@standalone
def plot_map(
    devices: pd.DataFrame | Observations,
    column: str = "gemm_ratio",
    title: str = "",
    *,
    ax: Axes | None = None,
) -> Axes | Note:
    """Draw a heat map with a column per node and a row per device. Returns the Figure.

    devices: the result of `device_table`, `measure` or `read_files`.
    column: the ratio to draw, `gemm_ratio` or `memory_ratio`.
    ax: the Axes to draw on. Default: a new figure.

    More than 128 nodes are wrapped into several strips. Markers show every verdict other than ok.
    """
    if not isinstance(devices, pd.DataFrame) or "verdict" not in devices:
        devices = device_table(devices)
    if devices[column].isna().all():
        return Note("No speeds were measured, so there is no map.")
    node, hosts = pd.factorize(devices["host"])
    width, per_node = min(len(hosts), _NODES_PER_STRIP), devices.groupby("host").size().max()
    strip, x = np.divmod(node, width)
    y = strip * (per_node + 1) + devices.groupby("host").cumcount().to_numpy()
    grid = np.full((y.max() + 1, width), np.nan)
    grid[y, x] = 100 * devices[column]

    size = (min(12.5, 4 + 0.8 * width), min(9, 1.5 + 0.28 * len(grid)))
    axes = ax or plt.subplots(figsize=size)[1]
    is_annotated = width <= _MAX_ANNOTATED_NODES
    bar = {"label": "% of expected", "extend": "both", "pad": 0.01, "fraction": 0.04}
    shades = {"cmap": _SHADES, "vmin": 75, "vmax": 105, "linewidths": 0.5 * (width <= 64)}
    sns.heatmap(grid, ax=axes, annot=is_annotated, fmt=".0f", cbar_kws=bar, **shades)
    for verdict, marker in _MARKERS.items():
        if (chosen := (devices["verdict"] == verdict).to_numpy()).any():
            left = 0.12 if is_annotated else 0.5
            style: dict[str, Any] = {"marker": marker, "color": "black", "edgecolors": "white"}
            style["s"] = 30 if chosen.sum() < 500 else 4  # a fault of all must not hide the map
            axes.scatter(x[chosen] + left, y[chosen] + 0.5, label=verdict, **style)
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0)

    names = [shorten(host, 22) for host in hosts]
    if len(hosts) > width:
        firsts = range(0, strip.max() + 1, -(-(strip.max() + 1) // 24))
        middles = [first * (per_node + 1) + per_node / 2 for first in firsts]
        axes.set_yticks(middles, [names[first * width] for first in firsts], rotation=0)
        axes.set(xlabel="nodes after the first node of the strip", ylabel="first node of the strip")
    else:
        step = -(-width // 40)
        rotation = 0 if len("".join(names[::step])) < 7 * size[0] else 90
        axes.set_xticks(np.arange(0, width, step) + 0.5, names[::step], rotation=rotation)
        axes.tick_params(axis="y", rotation=0)
        axes.set(ylabel="device")
    axes.grid(False)
    (Axes.set_title if ax else set_title)(axes, title or column)
    return axes
