"""What the points say: the knee, the load that meets the limits, and which deployment wins."""

import shlex
from collections.abc import Iterator

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.prose import listing
from rackbook.record.findings import Finding, at_most
from rackbook.serving import frontier
from rackbook.serving.doubts import at, doubts
from rackbook.serving.frontier import SPEED
from rackbook.serving.points import GOOD_SHARE, Measurement, is_overloaded, summarize
from rackbook.serving.spec import Sweep
from rackbook.stats.variation import MIN_LAUNCHES, spread

_UNSTABLE = 0.2
_UNLIKE = 1.25  # lengths this far apart are different workloads
_UNLIKE_LOADS = 2  # within one curve, where a light load may draw few prompts from a dataset
_LENGTHS = ["input_tokens", "output_tokens"]
_SLIVER = 1.03  # a range of speeds narrower than this is not worth a sentence


def explain(measured: Measurement, sweep: Sweep) -> list[Finding]:
    launches, requests = measured.launches, measured.requests
    summary = summarize(launches)
    found = list(measured.findings)
    for name, rows in launches.groupby("deployment", sort=False):
        found += doubts(name, rows, requests[requests["deployment"] == name])
        found += _unstable(name, frontier.sound(rows))
        tried = summary[summary["deployment"] == name]
        if len(points := frontier.sound(tried)):
            at_top = points.index[-1] == tried.index[-1]  # no higher load was tried and left out
            top = rows[rows["load"] == points["load"].iloc[-1]]
            has_room = at_top and not (is_overloaded(top) | top["fault"].isin(["failed"])).any()
            found += [_knee(name, points, has_room), *_limits(name, points, sweep, at_top)]
            found += _unlike_loads(name, points)
    return [*_comparison(summary, launches, sweep), *at_most(found)]


def _serves(point: pd.Series) -> str:
    text = f"{format_number(point['output_tokens_per_s'])} tokens/s"
    if pd.notna(point["gpus"]):
        text += f" ({format_number(point['tokens_per_s_per_gpu'])} a GPU)"
    if pd.notna(point[SPEED]):
        text += f" at {format_number(point[SPEED])} tokens/s a user"
    return text


def _knee(name: str, points: pd.DataFrame, has_room: bool) -> Finding:
    peak = points.loc[points["output_tokens_per_s"].idxmax()]
    if (knee := frontier.knee(points)) is None:
        text = f"{name} serves {_serves(peak)}, at {at(points.loc[[peak.name]])}. "
        text += "It has not levelled off: try higher loads." if has_room and len(points) > 1 else ""
        return Finding("info", "no-knee", text.strip(), [name])
    gain = peak["output_tokens_per_s"] / knee["output_tokens_per_s"] - 1
    text = f"{name} has its knee at {at(points.loc[[knee.name]])}, with {_serves(knee)}. "
    text += f"More load adds {f'at most {gain:.0%}' if gain >= 0.005 else 'only waiting'}."
    return Finding("info", "knee", text, [name, knee["load"]])


def _limits(name: str, points: pd.DataFrame, sweep: Sweep, at_top: bool) -> Iterator[Finding]:
    named = {"TTFT": sweep.max_ttft_ms, "ITL": sweep.max_itl_ms}
    if not (limits := listing(f"{what} ≤ {ms:,g} ms" for what, ms in named.items() if ms)):
        return
    met = points[points["meets_limits"].fillna(False)]
    if len(met):
        best = met.iloc[-1]
        text = f"{name} keeps {GOOD_SHARE:.0%} of requests within {limits} up to {at(met.tail(1))}"
        if at_top and best.name == points.index[-1]:
            text += ", the highest load measured."
        else:
            text += f", where it serves {_serves(best)}."
        if len(missed := points.loc[: best.name].query("meets_limits == False")):
            text += f" Yet it misses them at {at(missed)}."
        yield Finding("info", "meets-limits", text, [name, best["load"]])
    elif points["meets_limits"].notna().all():
        text = (
            f"{name}: at every load, over {1 - GOOD_SHARE:.0%} of requests fail or miss {limits}."
        )
        yield Finding("warning", "misses-limits", f"{text} Try a lighter load.", [name])
    else:
        text = f"{name}: inconclusive. Its figures do not show whether it keeps {limits}."
        yield Finding("info", "limits-unknown", text, [name])


def _unstable(name: str, launches: pd.DataFrame) -> Iterator[Finding]:
    closed = launches[launches["rate"].isna()]  # in an open loop, chance arrivals set the pace
    spreads = closed.groupby("load")["output_tokens_per_s"].agg(lambda v: spread(list(v)))
    if len(wide := spreads[spreads > _UNSTABLE]):
        text = (
            f"{name}: launches differ by up to {wide.max():.0%} in throughput at "
            f"{at(closed[closed['load'].isin(wide.index)])}. Measure more requests, with no other "
            "load on the server."
        )
        yield Finding("warning", "unstable", text, [name])


def _comparison(summary: pd.DataFrame, launches: pd.DataFrame, sweep: Sweep) -> Iterator[Finding]:
    points = frontier.sound(summary).dropna(subset=SPEED)
    if points["deployment"].nunique() < 2:
        return
    by, unit = frontier.yardstick(summary)
    if uncounted := list(summary.loc[summary["gpus"].isna(), "deployment"].unique()):
        example = shlex.quote("gpus=" + ",".join(f"{name}=8" for name in uncounted[:2]))
        text = (
            f"The GPUs of {listing(uncounted)} are not known, so deployments are compared by their "
            f"totals, which favours the larger. Give each, as in -p {example}."
        )
        yield Finding("warning", "gpus-unknown", text, uncounted)
    yield from _unlike(points)

    margin = frontier.margin(launches)
    verdicts = list(_by_speed(points, by, unit, margin))
    if sweep.max_ttft_ms or sweep.max_itl_ms:
        verdicts[:0] = _within_limits(points, by, unit, margin)
    yield from verdicts
    if points["launches"].min() < MIN_LAUNCHES and any(v.code != "level" for v in verdicts):
        text = "Some points have under three launches, so a narrow win may be chance."
        yield Finding("info", "few-launches", text)


def _within_limits(points: pd.DataFrame, by: str, unit: str, margin: float) -> Iterator[Finding]:
    met = points[points["meets_limits"].fillna(False)].sort_values(by, ascending=False)
    if (best := met.drop_duplicates("deployment")).empty:
        return
    close = best[best[by] * (1 + margin) >= best[by].iloc[0]]
    names, most = list(close["deployment"]), f"{format_number(best[by].iloc[0])} {unit}"
    if names[1:]:
        text = f"Within the limits, {listing(names)} are too close to call, at about {most}."
        yield Finding("info", "level", text, names)
        return
    others = [f"{format_number(row[by])} for {row['deployment']}" for _, row in best[1:].iterrows()]
    text = f"Within the limits, {names[0]} serves the most: {most} at {at(close)}"
    text += f", against {listing(others, 3)}." if others else ". No other is seen to meet them."
    yield Finding("info", "best-within-limits", text, names)


def _by_speed(points: pd.DataFrame, by: str, unit: str, margin: float) -> Iterator[Finding]:
    leads = list(frontier.leads(points, by, margin))
    for lead in [lead for lead in leads if lead.high > _SLIVER * lead.low] or leads[:1]:
        low, high, speed = map(format_number, (lead.low, lead.high, lead.speed))
        text = f"{f'At {low}' if low == high else f'From {low} to {high}'} tokens/s a user, "
        if lead.names[1:]:
            text += f"{listing(lead.names)} are too close to call."
        else:
            text += f"{lead.names[0]} wins. At {speed} it serves {format_number(lead.best)} {unit}"
            rival = format_number(lead.runner_up)
            text += (
                f", and the next best {rival}." if lead.runner_up else ", and no other is as fast."
            )
        yield Finding("info", "level" if lead.names[1:] else "wins", text, lead.names)


def _unlike(points: pd.DataFrame) -> Iterator[Finding]:
    groups = points.groupby("deployment", sort=False)
    differences = _ranges(lengths := groups[_LENGTHS].median(), _UNLIKE)
    if len(models := points["model"].dropna().unique()) > 1:
        differences.append(f"the models {listing(models, 4)}")
    if differences:
        text = f"The deployments did not do the same work ({'; '.join(differences)})."
        yield Finding("warning", "unlike-workloads", f"{text} Compare with care.", lengths.index)


def _unlike_loads(name: str, points: pd.DataFrame) -> Iterator[Finding]:
    if differences := _ranges(points[_LENGTHS], _UNLIKE_LOADS):
        text = (
            f"{name}: its loads did not do the same work ({'; '.join(differences)}), so its curve, "
            "knee and limits mix workloads. Give each workload's files a folder of their own."
        )
        yield Finding("warning", "unlike-workloads", text, [name])


def _ranges(lengths: pd.DataFrame, factor: float) -> list[str]:
    return [
        f"{format_number(column.min())} to {format_number(column.max())} {name.replace('_', ' ')}"
        for name, column in lengths.items()
        if column.max() > factor * column.min()
    ]
