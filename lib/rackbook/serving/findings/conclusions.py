"""`explain` and `answer`."""

import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.prose import count, listing, sentence
from rackbook.record.findings import Finding, at_most
from rackbook.serving.analysis import frontier
from rackbook.serving.analysis.points import (
    Measurement,
    admission_limit,
    request_table,
    valid,
    with_new_columns,
)
from rackbook.serving.analysis.summary import latency_limits, summarize
from rackbook.serving.findings.capacity import capacity
from rackbook.serving.findings.comparison import comparison, unlike_loads
from rackbook.serving.findings.phrases import load, loads
from rackbook.serving.findings.sanity_checks import sanity_checks
from rackbook.serving.spec import Sweep

_UNFAIR = {
    "unlike-workloads": "the deployments ran different workloads",
    "gpus-unknown": "this ignores how many GPUs each deployment has",
}


def explain(measured: Measurement | pd.DataFrame, sweep: Sweep | None = None) -> list[Finding]:
    """Return the findings: invalid measurements, each deployment's capacity, and which is best.

    measured: the result of `measure`, or a `launches` or `summary` table. A summary holds one
        launch per load, so the other launches are not checked.
    sweep: needed only for a table from an earlier version, which does not record its latency
        limits. To apply other limits, read the run again with `Sweep(results=...)`.
    """
    if not isinstance(measured, Measurement):
        measured = Measurement(measured, request_table([]), [])
    launches = with_new_columns(measured.launches).reset_index(drop=True)
    summary, requests = summarize(launches), measured.requests
    limits = latency_limits(summary, sweep)
    found = list(measured.findings)
    for name, rows in launches.groupby("deployment", sort=False):
        points = summary[summary["deployment"] == name]
        found += sanity_checks(name, rows, requests[requests["deployment"] == name])
        found += [*capacity(name, points, rows, limits), *unlike_loads(name, points)]
    return [*comparison(summary, bool(limits)), *at_most(found)]


def answer(measured: Measurement | pd.DataFrame, sweep: Sweep | None = None) -> str:
    """Return one sentence with the highest throughput within the latency limits.

    If most requests failed at some load, it says that first. The arguments are as for `explain`.
    """
    launches = measured.launches if isinstance(measured, Measurement) else measured
    summary = summarize(launches)
    result = _best_result(summary, bool(latency_limits(summary, sweep)))
    if len(failed := launches[launches["fault"].isin(["failed"])]):
        names = failed["deployment"].unique()
        place = f"at {loads(failed)}" if len(names) == 1 else "at one or more loads"
        result = result and f"; in the remaining results, {result}"
        return f"Most requests to {listing(names, 3)} failed {place}{result}."
    if not result:
        return "No load gave a valid measurement, so the throughput is unknown."
    if len(invalid := summary.drop(valid(summary).index)):
        result += f"; {len(invalid):,} of {len(summary):,} loads had no valid result"
    limited = with_new_columns(launches).dropna(subset="admission_limit")
    if len(names := limited["deployment"].unique()) == 1:
        result += (
            f"; {names[0]} admits at most {count(admission_limit(limited) or 0, 'request')} at once"
        )
    return sentence(result)


def _best_result(summary: pd.DataFrame, has_limits: bool) -> str:
    if (points := valid(summary)).empty:
        return ""
    if points[frontier.SPEED].notna().any():  # the points that `comparison` ranks
        points = points.dropna(subset=frontier.SPEED)
    is_comparison = points["deployment"].nunique() > 1
    text = "the highest throughput"
    if has_limits and points["meets_limits"].any():
        points, text = (
            points[points["meets_limits"].fillna(False)],
            f"{text} within the latency limits",
        )
    elif has_limits:
        verb = "meets" if points["meets_limits"].notna().all() else "is known to meet"
        text = f"no load {verb} the latency limits, and {text}"

    by, unit = frontier.throughput_column(summary)
    ranked = frontier.ranking(points, by, frontier.margin(summary) if is_comparison else 0)
    best, names = ranked.iloc[0], list(ranked.loc[ranked["leads"], "deployment"])
    text += f" is {format_number(best[by])} {unit}"
    if pd.notna(speed := best[frontier.SPEED]):
        text += f", at {format_number(speed)} tokens/s per user"
    tied = f", tied with {listing(names[1:], 3)}" if names[1:] else ""
    text += f" ({names[0]} at {load(best)}{tied})"
    codes = {finding.code for finding in comparison(summary, has_limits)}
    return text + next((f", but {why}" for code, why in _UNFAIR.items() if code in codes), "")
