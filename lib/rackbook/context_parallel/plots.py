"""The picture of the attention mask. The notebook draws its other plots with seaborn."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from rackbook.context_parallel.analysis.counting import Counts, require_counts
from rackbook.errors import UsageError
from rackbook.inputs.values import one_of
from rackbook.report.plots import set_title, shorten, standalone

_MAX_PIXELS = 256  # per side of a mask


@standalone
def plot_masks(counts: Counts, *, plan: str | None = None, ax: Any = None) -> Any:
    """Draw the attention mask of the typical batch, with each row in the colour of its rank.

    counts: the result of `count`.
    plan: the name of one plan to draw. Default: every plan, each in its own panel.
    ax: the Axes to draw on, or a list with one Axes per plan. Default: a new figure.
    """
    require_counts(counts, "plot_masks")
    names = [one_of(plan, counts.plans)] if plan else list(counts.plans)
    panels = _new_panels(len(names)) if ax is None else list(np.ravel(ax))
    if len(panels) != len(names):
        raise UsageError(f"`ax` needs {len(names)} Axes, one per plan. Or choose one with `plan`.")

    mask, ranks = counts.plans[names[0]].mask, counts.study.ranks
    step = -(-mask.blocks // _MAX_PIXELS)
    # Pick a random row of each group. At a fixed offset, a striped plan would show only one rank.
    rows = np.arange(0, mask.blocks, step)
    rows = (rows + np.random.RandomState(0).randint(step, size=len(rows))).clip(max=mask.blocks - 1)
    empty = ~mask.dense(rows, step)
    palette = ListedColormap(sns.color_palette("viridis", ranks))
    colours = ScalarMappable(Normalize(-0.5, ranks - 0.5), palette)
    for axes, name in zip(panels, names, strict=True):
        picture = colours.to_rgba(
            np.broadcast_to(counts.plans[name].owner[rows, None], empty.shape)
        )
        picture[empty, 3] = 0.12
        axes.imshow(picture, extent=(0, mask.blocks, mask.blocks, 0), interpolation="nearest")
        axes.set(title=shorten(name, 30), xlabel="key block", ylabel="query block")
        axes.locator_params(nbins=4, integer=True)
        axes.grid(False)
    ticks = MaxNLocator(8, integer=True, min_n_ticks=1)
    figure = panels[0].figure
    figure.colorbar(colours, ax=panels, label="rank", ticks=ticks, shrink=0.6, fraction=0.06)
    if ax is None:
        sampling = f". One row in {step:,} is drawn" if step > 1 else ""
        set_title(figure, f"Attention mask, coloured by rank: {counts.typical_label}{sampling}")
    return figure


def _new_panels(count: int) -> list[Axes]:
    columns, rows = min(3, count), -(-count // 3)
    figure = plt.figure(figsize=(1.3 + 3.4 * columns, 3.5 * rows))
    figure.subplots_adjust(left=0.05, right=1, bottom=0.05, top=0.95, wspace=0.3, hspace=0.25)
    return [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
