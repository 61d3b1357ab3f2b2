"""Figures of a comparison."""

from typing import Any

import numpy as np
from matplotlib.ticker import FuncFormatter, NullFormatter

from rackbook.change.analysis import KEYS, ORDER, SIDES, Change
from rackbook.change.tables import name_of
from rackbook.prose import listing
from rackbook.record.tables import x_label
from rackbook.report import environment, figures
from rackbook.report.display import Note
from rackbook.report.figures import Figure, Legend

_MOST_ROWS, _MOST_PANELS = 24, 9
_STYLES: dict[str, dict[str, Any]] = {
    "worse": {"color": figures.ORANGE, "marker": "v"},
    "inconclusive": {"color": "0.55", "marker": "o"},
    "same": {"color": figures.BLUE, "marker": "s"},
    "better": {"color": figures.GREEN, "marker": "^"},
}


def _hardware(change: Change) -> str:
    kinds = (environment.hardware(r.environment) for _, *two in change.matches for r in two)
    return f" ({text})" if (text := listing(dict.fromkeys(filter(None, kinds)))) else ""


def plot_ratios(change: Change) -> Figure | Note:
    """The ratio and its interval, for the cases at either end."""
    rows = every = change.cases[change.cases["ratio"].between(0, np.inf, "neither")]
    if rows.empty:
        return Note("No case has a ratio.")
    title = f"{change.names[1]} over {change.names[0]}{_hardware(change)}, with 95% intervals and "
    title += f"the tolerance of {change.tolerance:.0%}"
    if len(rows) > _MOST_ROWS:
        best = min(_MOST_ROWS // 3, rows["verdict"].isin(["better"]).sum())
        rows = rows.iloc[[*range(_MOST_ROWS - best), *range(-best, 0)]]
        title += f". The worst{' and the best' * bool(best)} {_MOST_ROWS} of {len(every):,} cases"
    edge = 1.25 * max(1 + 2 * change.tolerance, rows["ratio"].max(), 1 / rows["ratio"].min())
    with figures.panels(1, title) as (figure, (axes,)):
        figure.set_figheight(1.5 + 0.24 * len(rows))
        legend = Legend(figure)
        for verdict in filter(set(rows["verdict"]).__contains__, ORDER):
            legend.style(verdict, **_STYLES[verdict], markersize=6)
        for place, row in enumerate(rows.itertuples()):
            style = legend.style(row.verdict)
            power = 1 if row.better == "higher" else -1
            if np.isfinite(row.high):
                ends = np.clip([row.low, row.high], 1 / edge, edge) ** power
                axes.hlines(place, *ends, color=style["color"])
            axes.plot(row.ratio**power, place, **style)
        names = [f"{name_of(change, row)}: {row.metric}" for row in rows.itertuples()]
        axes.set_yticks(range(len(rows)), [figures.shorten(name, 64) for name in names])
        axes.axvspan(1 / (1 + change.tolerance), 1 + change.tolerance, color="0.9", zorder=0)
        axes.set(xscale="log", xlim=(1 / edge, edge), ylim=(len(rows) - 0.4, -0.6))
        axes.set_xticks([float(f"{tick:.2g}") for tick in np.geomspace(1 / edge, edge, 9)[1:-1]])
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g} ×"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_xlabel("← worse      ratio, inverted where lower is better      better →")
        legend.draw()
    return figure


def plot_curves(change: Change) -> Figure | Note:
    """Both sides of each curve, beginning with those that hold the worst cases."""
    keys = [key for key in KEYS if key != "x"]
    launches = change.launches[change.launches["complete"] & change.launches["x"].notna()]
    curves = dict(list(launches.groupby(keys)))
    compared = change.cases.dropna(subset=["x", "verdict"])
    moved_first = compared.sort_values(
        "verdict", key=lambda v: ~v.isin(["worse", "better"]), kind="stable"
    )
    # A case's second metric mostly tells the same as its first, so other cases go before it.
    ranked = moved_first.drop_duplicates(keys)
    ranked = ranked.iloc[ranked.groupby(["notebook", "case"]).cumcount().argsort(kind="stable")]
    if ranked.empty:
        return Note("The runs have no curve in common.")
    title = f"Median and range of the launches{_hardware(change)}"
    if len(ranked) > _MOST_PANELS:
        title += f". {_MOST_PANELS} of {len(ranked):,} curves, those that changed first"
    shown = ranked.head(_MOST_PANELS).assign(x=np.nan)
    with figures.panels(len(shown), title) as (figure, panels):
        legend = Legend(figure)
        for axes, row in zip(panels, shown.itertuples(), strict=True):
            own = curves[tuple(getattr(row, key) for key in keys)]
            for side, name in zip(SIDES, change.names, strict=True):
                figures.band(axes, own[own["side"] == side], "x", "value", **legend.style(name))
            if 0 < 8 * own["x"].min() <= own["x"].max():
                figures.log_x(axes, own["x"], x_label, 5 if len(shown) > 1 else 12)
            if 0 < 100 * own["value"].min() < own["value"].max():
                figures.log_y([axes], "{:,.10g}".format)
            else:
                axes.set_ylim(bottom=min(0, own["value"].min()))
            axes.set_title(figures.shorten(name_of(change, row), 32))
            axes.set(
                xlabel="x: its size or load",
                ylabel=figures.shorten(f"{row.metric} ({row.unit})", 30),
            )
        legend.draw()
    return figure
