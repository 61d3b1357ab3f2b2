"""Findings about one deployment: its knee, and the highest load within the latency limits."""

from collections.abc import Iterator

import pandas as pd

from rackbook.prose import listing
from rackbook.record.findings import Finding
from rackbook.record.shared_findings import unstable
from rackbook.serving.analysis import frontier
from rackbook.serving.analysis.points import GOOD_SHARE, is_overloaded, valid
from rackbook.serving.findings.phrases import load, loads, throughput


def capacity(
    name: str, summary: pd.DataFrame, launches: pd.DataFrame, limits: dict[str, float]
) -> Iterator[Finding]:
    if (points := valid(summary)).empty:
        return
    closed = points[points["rate"].isna()]  # in an open loop, random arrivals set the throughput
    spreads = {load(row): row.get("throughput_spread", 0) for _, row in closed.iterrows()}
    remedy = "Measure more requests, with no other load on the server."
    yield from unstable(spreads, f"{name}: throughput", remedy, [name])

    at_top = points.index[-1] == summary.index[-1]  # no higher load was excluded as invalid
    top = launches[launches["load"] == points["load"].iloc[-1]]
    is_full = is_overloaded(top) | top["fault"].isin(["failed"]) | (top["refusals"].fillna(0) > 0)
    has_headroom = at_top and not is_full.any()
    yield _knee(name, points, has_headroom)
    if limits:
        yield _limits(name, points, limits, at_top)


def _knee(name: str, points: pd.DataFrame, has_headroom: bool) -> Finding:
    peak = points.loc[points["output_tokens_per_s"].idxmax()]
    if (knee := frontier.knee(points)) is None:
        text = f"{name} serves {throughput(peak)} at {load(peak)}."
        if has_headroom and len(points) > 1:
            text += " Throughput has not levelled off yet. Try higher loads."
        return Finding("info", "no-knee", text, [name])
    gain = peak["output_tokens_per_s"] / knee["output_tokens_per_s"] - 1
    added = f"at most {gain:.0%} more throughput" if gain >= 0.005 else "no more throughput"
    text = (
        f"{name}: throughput levels off at {load(knee)}, where it is {throughput(knee)}. Higher "
        f"loads give {added}."
    )
    return Finding("info", "knee", text, [name, knee["load"]])


def _limits(name: str, points: pd.DataFrame, limits: dict[str, float], at_top: bool) -> Finding:
    values = listing(f"{what} ≤ {ms:,g} ms" for what, ms in limits.items())
    named = f"the latency limits ({values})"
    if len(met := points[points["meets_limits"].fillna(False)]):
        best = met.iloc[-1]
        text = f"{name} keeps {GOOD_SHARE:.0%} of requests within {named} up to {load(best)}"
        if at_top and best.name == points.index[-1]:
            text += ", the highest load measured."
        else:
            text += f", where it serves {throughput(best)}."
        if len(missed := points.loc[: best.name].query("meets_limits == False")):
            text += f" However, it misses the limits at {loads(missed)}."
        return Finding("info", "meets-limits", text, [name, best["load"]])
    if points["meets_limits"].notna().all():
        text = f"{name}: at every load, over {1 - GOOD_SHARE:.0%} of requests fail or miss {named}."
        return Finding("warning", "misses-limits", f"{text} Try a lower load.", [name])
    text = f"{name}: the results do not show whether it meets {named}."
    return Finding("info", "limits-unknown", text, [name])
