"""Labels for the points of the Pareto plot. The notebook draws the plot itself."""

from itertools import product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox


def label_loads(ax: Axes, points: pd.DataFrame, x: str, y: str) -> None:
    """Write each point's `load` beside it, and leave out labels that would overlap.

    `points` has the plotted rows, and `x` and `y` name their columns. Set the axes' limits first.
    """
    colours = {line.get_label(): line.get_markerfacecolor() for line in ax.lines}  # of the legend
    taken: list[Bbox] = []
    for _, point in points.iloc[::-1].iterrows():
        for (across, align), up in product([(4, "left"), (-4, "right")], [4, -11]):
            label = ax.annotate(
                point["load"], (point[x], point[y]), (across, up), textcoords="offset points"
            )
            label.set(ha=align, fontsize=8, in_layout=False)
            label.set_color(colours.get(point["deployment"], "0.2"))
            if not (box := label.get_window_extent()).count_overlaps(taken):
                taken.append(box)
                break
            label.remove()
