"""Titles and axes for plots drawn with seaborn. Each function takes an Axes, a grid or a Figure."""

import base64
import io
import math
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, ParamSpec

import matplotlib as mpl
import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, NullLocator

from rackbook.inputs.units import format_size
from rackbook.report.display import Note
from rackbook.report.theme import THEME, describe, set_plot_display

P = ParamSpec("P")

_LETTERS_PER_INCH = 11.5  # of a title
_INCHES_PER_TICK = 0.7


def set_title(plot: Any, text: str) -> None:
    """Put a wrapped title above a whole plot. It is also the plot's alternative text."""
    figure = plot.figure
    if isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine):
        figure.draw_without_rendering()  # the title's position depends on the final layout
        figure.set_layout_engine("none")
    # matplotlib's own wrapping would read `$x$` as mathematics, whatever the theme says.
    box = figure.get_tightbbox()
    width = int(max(box.width, 6) * _LETTERS_PER_INCH)
    lines = "\n".join(textwrap.fill(line, width) for line in text.splitlines())
    x, y = box.x0 / figure.get_figwidth(), (box.y1 + 0.1) / figure.get_figheight()
    figure.suptitle(lines, x=x, y=y, ha="left", va="bottom", fontsize=11)


def size_axis(
    plot: Any, axis: Literal["x", "y"] = "x", label: Callable[[float], str] = format_size
) -> None:
    """Give a plot a base-2 logarithmic axis, with ticks such as `64 MiB`. Call it after drawing.

    For counts instead of bytes, pass a `label` function such as `"{:,.0f}".format`.
    """
    for axes in _axes_of(plot):
        low, high = _positive_range(axes, axis)
        if low > high:
            continue
        getattr(axes, f"set_{axis}scale")("log", base=2)
        first, last = round(math.log2(low)), round(math.log2(high))
        inches = axes.bbox.size["xy".index(axis)] / axes.figure.dpi
        step = math.ceil((last - first + 1) / max(2, inches // _INCHES_PER_TICK + 1))
        ticks = FixedLocator([2.0**power for power in range(last, first - 1, -step)])
        _set_ticks(getattr(axes, f"{axis}axis"), ticks, label)


def log_axis(
    plot: Any, axis: Literal["x", "y"] = "y", label: Callable[[float], str] = "{:,.10g}".format
) -> None:
    """Give a plot a base-10 logarithmic axis, with plain numbers as ticks. Call it after drawing.

    `label` turns the value of a tick into text.
    """
    for axes in _axes_of(plot):
        low, high = _positive_range(axes, axis)
        if low > high:
            continue
        getattr(axes, f"set_{axis}scale")("log")
        ticks = LogLocator(subs=(1, 2, 5) if high <= 200 * low else (1,))
        if high < 5 * low:  # so that there are at least two ticks
            getattr(axes, f"set_{axis}lim")(low / 2.5, high * 2.5)
        _set_ticks(getattr(axes, f"{axis}axis"), ticks, label)


def _axes_of(plot: Any) -> list[Axes]:
    return [plot] if isinstance(plot, Axes) else list(plot.figure.axes)


def _positive_range(axes: Axes, axis: str) -> tuple[float, float]:
    """The smallest positive and the largest value, over all panels that share the axis."""
    panels = getattr(axes, f"get_shared_{axis}_axes")().get_siblings(axes)
    limits = [panel.dataLim for panel in panels if panel.has_data()]
    low = min((getattr(limit, f"minpos{axis}") for limit in limits), default=math.inf)
    return low, max((getattr(limit, f"{axis}max") for limit in limits), default=0)


def _set_ticks(axis: Any, ticks: Any, label: Callable[[float], str]) -> None:
    axis.set_major_locator(ticks)
    axis.set_major_formatter(FuncFormatter(lambda value, _: label(value)))
    axis.set_minor_locator(NullLocator())


def shorten(label: str, most: int = 100) -> str:
    """Cut the middle out of a long label."""
    return label if len(label) <= most else f"{label[: most // 2 - 1]}…{label[-most // 2 :]}"


def standalone(draw: Callable[P, Any]) -> Callable[P, Figure | Note]:
    """Decorate a library function that draws a plot, or returns a Note if it has no data.

    The plot is drawn in rackbook's theme, and returned as a Figure that pyplot no longer tracks,
    so a cell shows it exactly once. If the caller passes `ax=`, the figure is left to the caller.
    """

    @wraps(draw)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> Figure | Note:
        set_plot_display()
        plt.close(plt.figure())  # starts the backend, whose settings the block below would undo
        with mpl.rc_context(THEME):
            plot = draw(*arguments, **options)
            if isinstance(plot, Note):
                return plot
            figure: Figure = plot.figure
            figure.draw_without_rendering()  # creates the tick labels while the theme applies
        if options.get("ax") is None:
            plt.close(figure)
        return figure

    return wrapper


def as_image(figure: Figure) -> tuple[str, str, int]:
    """Render a figure for a page. Return its PNG in base64, its description, and its width."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=2 * figure.dpi, bbox_inches="tight")
    width = round(figure.get_tightbbox().width * figure.dpi)
    return base64.b64encode(png.getvalue()).decode(), describe(figure), width
