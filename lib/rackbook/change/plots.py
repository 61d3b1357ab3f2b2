"""The plot of ratios, which the index of an interleaved sweep shows too."""

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes

from rackbook.change.analysis import ORDER, Change
from rackbook.report.display import Note
from rackbook.report.plots import set_title, shorten, standalone
from rackbook.report.theme import BLUE, GREEN, ORANGE

_MOST_PER_VERDICT = 12
_COLOURS = dict(zip(ORDER, [ORANGE, "0.55", BLUE, GREEN], strict=True))


@standalone
def plot_ratios(change: Change, ax: Axes | None = None) -> Axes | Note:
    """Plot the ratio and 95% interval of up to 12 cases per verdict, over the tolerance band.

    Pass `ax` to draw into your own figure.
    """
    cases = change.cases[change.cases["ratio"].between(0, np.inf, "neither")]
    if cases.empty:
        return Note("No case has a ratio.")
    rows = cases.groupby("verdict").head(_MOST_PER_VERDICT)
    rows = rows.assign(row=range(len(rows)))
    ax = ax or plt.subplots(figsize=(7, 0.8 + 0.26 * len(rows)))[1]
    edge = 1.25 * max(1 + 2 * change.tolerance, rows["ratio"].max(), 1 / rows["ratio"].min())
    ax.axvspan(1 / (1 + change.tolerance), 1 + change.tolerance, color="0.9")
    ax.hlines(rows["row"], rows["low"], rows["high"], color="0.55")
    sns.scatterplot(rows, x="ratio", y="row", hue="verdict", palette=_COLOURS, zorder=3, ax=ax)
    sns.move_legend(ax, "upper left", bbox_to_anchor=(1, 1))
    ax.set_yticks(rows["row"], [shorten(it, 64) for it in rows["name"] + ": " + rows["metric"]])
    ax.set(xlim=(max(0, 2 - edge), edge), ylim=(len(rows) - 0.4, -0.6), ylabel="")
    ax.set_xlabel(f"{change.names[1]} ÷ {change.names[0]}")
    set_title(ax, f"{len(rows)} of {len(cases):,} ratios. {change.hardware}")
    return ax
