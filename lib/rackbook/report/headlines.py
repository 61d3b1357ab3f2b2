"""What the index says about results. It reads only `metrics`, so it serves every notebook."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.prose import count, listing
from rackbook.record.findings import Finding
from rackbook.record.result import Result
from rackbook.record.tables import per_launch, x_label
from rackbook.report import environment
from rackbook.stats.variation import MIN_LAUNCHES, stragglers

_MOST_SERIES = 14
_MOST_PANELS = 9


def headline(result: Result) -> pd.DataFrame:
    """The metrics that have no `x`, or, where there are only curves, the far end of each."""
    metrics = result.tables["metrics"]
    if metrics["x"].notna().all():
        far = metrics.groupby(["case", "metric"])["x"].transform("max")
        metrics = metrics[metrics["x"] == far]
        metrics = metrics.assign(
            case=metrics["case"] + " at " + metrics["x"].map(x_label).astype(str)
        )
    else:
        metrics = metrics[metrics["x"].isna()]
    return per_launch(metrics)


def _heading(rows: pd.DataFrame) -> pd.Series:
    """`time (µs)` for `time_us`, which does not say its unit twice."""

    def heading(metric: str, unit: str) -> str:
        spelt = re.escape(unit.lower().replace("µ", "u")).replace("/", "_(per_)?")
        return f"{re.sub(f'_{spelt}$', '', metric)} ({unit})" if unit else metric

    return pd.Series(list(map(heading, rows["metric"], rows["unit"])), rows.index, "string")


def table(result: Result) -> pd.DataFrame:
    """One row a case and one column a metric, each the median of the launches."""
    rows = headline(result)
    grouped = rows.assign(heading=_heading(rows)).groupby(
        ["case", "subject", "heading"], sort=False
    )
    text = grouped["value"].median().map(format_number).astype(object)
    text += grouped["complete"].all().map({True: "", False: " (incomplete)"}).astype(object)
    wide = text.unstack(sort=False).reset_index().rename_axis(columns=None)
    return wide if any(wide["subject"]) else wide.drop(columns="subject")


def _together(results: Sequence[Result]) -> pd.DataFrame:
    """The complete headline rows of every point, with the point's index in `at`."""
    rows = pd.concat([headline(result).assign(at=at) for at, result in enumerate(results)])
    return rows[rows["complete"]].reset_index(drop=True)


def sweep_figures(results: Sequence[Result]) -> Iterator[Any]:
    """For each swept parameter, every headline metric against it."""
    from rackbook.report import figures  # seaborn takes a second to import

    rows = _together(results)
    hardware = listing(dict.fromkeys(environment.hardware(r.environment) for r in results))
    swept = [name for name in results[0].point if len({str(r.point[name]) for r in results}) > 1]
    for name in swept if len(rows) else ():
        values = [result.point[name] for result in results]
        labels = [result.labels[name] for result in results]
        numeric = all(isinstance(v, int | float) and not isinstance(v, bool) for v in values)
        places = values if numeric else [list(dict.fromkeys(labels)).index(x) for x in labels]
        others = [
            "".join(f", {key}={result.labels[key]}" for key in swept if key != name)
            for result in results
        ]
        rows["place"] = [places[at] for at in rows["at"]]
        rows["series"] = rows["case"] + [others[at] for at in rows["at"]]
        metrics = list(rows.groupby(_heading(rows), sort=False))
        # A metric that only one point has makes no curve.
        metrics = [m for m in metrics if m[1]["place"].nunique() > 1][:_MOST_PANELS] or metrics[:1]
        shown = list(rows["series"].unique())
        title = f"{results[0].notebook} against {name}" + (f" ({hardware})" if hardware else "")
        title += ". Lines are medians; bands run from the worst launch to the best."
        if len(shown) > _MOST_SERIES:
            title += f" The first {_MOST_SERIES} of {len(shown)} series."
        with figures.panels(len(metrics), title, sharex=True) as (figure, panels):
            legend = figures.Legend(figure)
            for axes, (heading, metric) in zip(panels, metrics, strict=True):
                for series, line in metric.groupby("series", sort=False):
                    if series in shown[:_MOST_SERIES]:
                        figures.band(axes, line, "place", "value", **legend.style(series))
                if numeric and min(places) > 0 and max(places) >= 4 * min(places):
                    axes.set_xscale("log")
                    axes.minorticks_off()
                ticks = sorted(dict(zip(places, labels, strict=True)).items())
                ticks = ticks[:: 1 + len(ticks) // 12]
                texts = [figures.shorten(label, 20) for _, label in ticks]
                tilt = 30 if len("".join(texts)) > 24 else 0
                axes.set_xticks([place for place, _ in ticks], texts, rotation=tilt)
                axes.set(title=heading, xlabel=name)
                axes.tick_params(labelbottom=True)
                axes.set_ylabel(f"{metric['better'].iloc[0]} is better")
                axes.set_ylim(bottom=min(0, metric["value"].min()))
            legend.draw()
        yield figure


def standing_out(results: Sequence[Result]) -> list[Finding]:
    """The nodes, or the GPUs on them, that are worse than their peers in the same notebook."""
    rows = _together(results)
    rows["node"] = [results[at].point["node"] for at in rows["at"]]
    own = (rows["subject"] != "") & (rows["subject"] != rows["node"])
    rows["who"] = rows["node"].where(~own, rows["node"] + " " + rows["subject"])
    evidence: dict[str, list[str]] = {}
    for (case, metric, better), group in rows.groupby(["case", "metric", "better"], sort=False):
        launches = group.groupby("who")["value"].agg(list).to_dict()
        for who, ratio in stragglers(launches, better).items():
            evidence.setdefault(who, []).append(f"{case}'s {metric} is {ratio:.2f} × the median")
    nodes = dict(zip(rows["who"], rows["node"], strict=True))
    findings = [
        Finding(
            "problem",
            "node-stands-out",
            f"{who} stands out in every launch: {listing(lines, 3)}. Run it again alone, with "
            f"--nodelist={nodes[who]}, before you drain it.",
            [nodes[who]],
        )
        for who, lines in evidence.items()
    ]
    enough = rows.groupby("who")["launch"].nunique() >= MIN_LAUNCHES
    if enough.sum() < 3:
        text = "Inconclusive: naming a node takes three nodes, each with three complete launches."
    else:
        text = f"Of {count(len(set(nodes.values())), 'node')}, none stands out beyond the scatter."
    return findings or [Finding("info", "nodes-compared", text)]
