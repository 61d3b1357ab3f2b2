"""One look for every plot and table."""

import sys
import warnings
from typing import Any

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from rackbook.report.display import Table

BLUE, ORANGE, GREEN = "#0173b2", "#d55e00", "#029e73"  # normal, bad and good
_PALETTE = [sns.color_palette("colorblind")[index] for index in (0, 3, 2, 4, 1, 9, 5, 7, 6, 8)]

THEME: Any = {
    **sns.axes_style("whitegrid"),
    **sns.plotting_context("paper", font_scale=1.05),
    "axes.prop_cycle": cycler(color=_PALETTE),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "figure.dpi": 90,
    "figure.figsize": (11.5, 4),  # fills the width of a report
    "font.sans-serif": ["DejaVu Sans"],
    "grid.color": "0.92",
    "legend.frameon": False,
    "text.parse_math": False,  # a host may be called $x$
}


def set_theme() -> None:
    """Apply rackbook's look to the plots and DataFrames that this notebook displays.

    Plots get a colour-blind palette and fit the width of a report. DataFrames and Series are
    displayed as `Table` describes. Their values do not change.
    """
    formatters = set_plot_display()
    mpl.rcParams.update(THEME)
    for kind in (pd.DataFrame, pd.Series) if formatters else ():
        formatters["text/html"].for_type(kind, lambda frame: Table(frame)._repr_html_())


def set_plot_display() -> dict[str, Any]:
    """In a kernel, show plots sharply and with alternative text. Return IPython's formatters."""
    warnings.filterwarnings("ignore", "Glyph .* missing from")  # a name in another script
    ipython = sys.modules.get("IPython")
    if not (shell := ipython and ipython.get_ipython()):
        return {}
    from matplotlib_inline.backend_inline import set_matplotlib_formats

    set_matplotlib_formats("retina")
    formatters: dict[str, Any] = shell.display_formatter.formatters
    formatters["text/plain"].for_type(Figure, lambda figure, out, _: out.text(describe(figure)))
    return formatters


def describe(figure: Figure) -> str:
    """The alternative text of a plot: its title, or else the labels of its axes."""
    labels = (f"{axes.get_ylabel()} by {axes.get_xlabel()}" for axes in figure.axes)
    return " ".join((figure.get_suptitle() or f"A plot of {next(labels, 'nothing')}").split())
