"""The plots of a sweep: each headline metric as a function of a swept parameter."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import seaborn as sns

from rackbook.prose import listing
from rackbook.record.result import Result
from rackbook.report import environment, headlines
from rackbook.report.plots import set_title, shorten, standalone

_MOST_SERIES = 10  # the colours of the palette
_MOST_PANELS = 9


def sweep_plots(results: Sequence[Result]) -> Iterator[Any]:
    """Yield one figure per parameter that has several values."""
    rows = headlines.of_all(results)
    swept = [name for name in results[0].point if len({str(r.point[name]) for r in results}) > 1]
    for name in swept if len(rows) else ():
        others = [
            "".join(f", {key}={result.labels[key]}" for key in swept if key != name)
            for result in results
        ]
        series = rows["case"] + [others[at] for at in rows["at"]]
        yield _plot(rows.assign(series=series.map(shorten)), results, name)


@standalone
def _plot(rows: pd.DataFrame, results: Sequence[Result], name: str) -> sns.FacetGrid:
    values = [result.point[name] for result in results]
    labels = [result.labels[name] for result in results]
    is_numeric = all(type(value) in (int, float) for value in values)
    positions = values if is_numeric else list(pd.factorize(pd.Series(labels))[0])
    rows["position"] = [positions[at] for at in rows["at"]]
    rows["panel"] = rows["heading"] + "\n" + rows["better"] + " is better"
    points = rows.groupby("panel", sort=False)["position"].nunique()
    panels = list(points.index[points > 1][:_MOST_PANELS]) or [points.index[0]]
    series = list(rows["series"].unique())
    across = min(3, len(panels))
    grid = sns.relplot(
        rows[rows["series"].isin(series[:_MOST_SERIES])],
        x="position",
        y="value",
        hue="series",
        col="panel",
        col_order=panels,
        col_wrap=across,
        kind="line",
        marker="o",
        estimator="median",
        errorbar=("pi", 100),
        height=3,
        aspect=3.2 / across,
        facet_kws={"sharey": False},
    )
    if is_numeric and min(positions) > 0 and max(positions) >= 4 * min(positions):
        grid.set(xscale="log")
    ticks = sorted(dict(zip(positions, labels, strict=True)).items())
    ticks = ticks[:: 1 + len(ticks) // 12]
    texts = [shorten(label, 20) for _, label in ticks]
    tilt = 30 if len("".join(texts)) > 24 else 0
    for axes in grid.axes.flat:
        axes.minorticks_off()
        axes.set_xticks([position for position, _ in ticks], texts, rotation=tilt)
        axes.set_ylim(bottom=min(0, axes.dataLim.ymin))
    grid.set_titles("{col_name}").set_axis_labels(name, "").tight_layout()
    hardware = listing(dict.fromkeys(environment.hardware(r.environment) for r in results))
    title = f"{results[0].notebook} by {name}" + (f" ({hardware})" if hardware else "")
    title += ": median and range of the launches"
    if len(series) > _MOST_SERIES:
        title += f", for the first {_MOST_SERIES} of {len(series)} series"
    set_title(grid, title)
    return grid
