"""What to use, what bounds it, and how it scales. These are pure functions of the tables."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from rackbook.inputs.units import format_number, format_size, format_time
from rackbook.prose import count, listing
from rackbook.qebc import caveats
from rackbook.qebc.measuring import CASE, Measurement, gain, like_the_first
from rackbook.qebc.spec import SHARDINGS, UNPOOLED, UNSHARDED
from rackbook.record.findings import Finding, at_most
from rackbook.stats.comparison import Comparison

_NEAR_LIMIT = 0.7
_LINEAR = 0.9  # of what the added cores would give, did they not hinder each other


def explain(measured: Measurement) -> list[Finding]:
    """The findings of a measurement."""
    found = [*_choices(measured), *_dtypes(measured), *_throughput(measured)]
    found += [*_bounds(measured.summary), *_scaling(measured), *_others(measured.summary)]
    return at_most([*measured.findings, *found, *caveats.about(measured)], most=12)


def shape(row: Any) -> str:
    return f"batch {row.batch:,} × {row.pooling:.4g}"


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def _rate(row: Any) -> str:
    return f"{format_number(row.lookups_per_s / 1e6)} million lookups a second"


def _gain(measured: Measurement, above: Any, below: Any, figure: str = "p50_us") -> Comparison:
    """A figure of one row of the summary over that of another."""

    def by_launch(row: Any) -> pd.Series:
        own = (measured.launches[CASE] == [getattr(row, name) for name in CASE]).all(axis=1)
        return measured.launches[own].groupby("launch")[figure].median()

    return gain(by_launch(above), by_launch(below))


def _unsure(verdict: str) -> str:
    return " (inconclusive)" * (verdict == "inconclusive")


def _usable(measured: Measurement) -> pd.DataFrame:
    """The unsharded cases within the limit of error, or else those with the least."""
    rows = measured.summary[measured.summary["variant"].isin(UNSHARDED)]
    return rows[rows["error"] <= max(measured.spec.max_error, rows["error"].min())]


def _choices(measured: Measurement) -> Iterator[Finding]:
    """For each shape the fastest variant, with the first dtype or a smaller, clearly faster one."""
    rows = like_the_first(_usable(measured), "threads", "replicas")
    for _, cases in rows.groupby(["pooling", "batch"], sort=False):
        usual = like_the_first(cases, "dtype")
        rivals = cases[cases["model_bytes"] <= usual["model_bytes"].max()]
        best, rival = (next(it.nsmallest(1, "p50_us").itertuples()) for it in (usual, rivals))
        best = rival if _gain(measured, best, rival).verdict == "better" else best
        if best.verdict == "same":
            best = next(cases.query("variant == 'eager' and dtype == @best.dtype").itertuples())
        what = f"{best.variant} with {best.dtype}"
        cost = f"{format_time(best.p50_us)} a call, at {percent(best.error)} error"
        speed = f"{best.speedup:.2f} × as fast as eager"
        if best.launches > 1:
            speed += f" ({best.speedup_low:.2f} to {best.speedup_high:.2f})"
        if best.variant == "eager":
            text = f"stay with eager and {best.dtype}: {cost}. No other variant was clearly faster."
        elif best.verdict == "better":
            text = f"use {what}: {cost}, and {speed}."
        else:
            text = f"{what} leads: {cost}, and {speed}. That is inconclusive; raise launches."
        yield Finding("info", "use", f"At {shape(best)}, {text}", [best.batch])


def _dtypes(measured: Measurement) -> Iterator[Finding]:
    rows = like_the_first(measured.summary, "threads", "replicas", "pooling")
    rows = rows[(rows["batch"] == rows["batch"].max()) & rows["variant"].isin(UNSHARDED)]
    first, *others = rows.loc[rows.groupby("dtype", sort=False)["p50_us"].idxmin()].itertuples()
    parts = []
    for row in others:
        found = _gain(measured, first, row)
        parts.append(
            f" {row.dtype} takes {format_size(row.model_bytes)} at {percent(row.error)}, and is "
            f"{found.ratio:.2f} × as fast{_unsure(found.verdict)}."
        )
    text = f"{first.dtype} takes {format_size(first.model_bytes)} at {percent(first.error)} error."
    if others:
        text += f"{''.join(parts)} Speeds are each dtype's best at {shape(first)}."
    text += " Errors are those of normal weights."
    if too_coarse := rows["error"].min() > measured.spec.max_error:
        text += (
            f" None is within max_error, {percent(measured.spec.max_error)}: time a wider dtype."
        )
    yield Finding("warning" if too_coarse else "info", "dtypes", text, list(rows["dtype"].unique()))


def _throughput(measured: Measurement) -> Iterator[Finding]:
    rows, limit_us = _usable(measured).dropna(subset="p99_us"), measured.spec.p99_limit_ms * 1e3
    limit = format_time(limit_us)
    if rows.empty:
        yield Finding("info", "no-p99", "A p99 takes 100 calls or more, so there is none.")
    for _, cases in rows.groupby("pooling", sort=False):
        within = cases[cases["p99_us"] <= limit_us]
        if within.empty:
            near = next(cases.nsmallest(1, "p99_us").itertuples())
            yield Finding(
                "warning",
                "over-p99-limit",
                f"Nothing keeps p99 under {limit}. The nearest is {near.variant} with "
                f"{near.dtype} at {shape(near)}: {format_time(near.p99_us)}.",
            )
            continue
        best = next(within.nlargest(1, "lookups_per_s").itertuples())
        stock = within[within["variant"] == "eager"].nlargest(1, "lookups_per_s")
        text = (
            f"With p99 under {limit}, a node serves {_rate(best)}: {best.variant} with "
            f"{best.dtype} at {shape(best)}, in {count(best.replicas, 'replica')} of "
            f"{count(best.threads, 'thread')} (p99 {format_time(best.p99_us)})."
        )
        if best.variant != "eager" and len(stock):
            text += f" Eager serves {_rate(next(stock.itertuples()))}."
        if best.batch == cases["batch"].max():
            text += " A larger batch may serve more."
        yield Finding("info", "best-throughput", text)


def _bounds(summary: pd.DataFrame) -> Iterator[Finding]:
    for variant, rows in summary.dropna(subset="python_share").groupby("variant", sort=False):
        ordered = rows.assign(ids=rows["batch"] * rows["pooling"]).sort_values("ids")
        parts = []
        for row in ordered.iloc[sorted({0, len(rows) - 1})].itertuples():
            shares = {"Python": row.python_share, "waiting for rows": row.memory_share}
            shares["the kernel's arithmetic"] = 1 - sum(shares.values())
            most = max(shares, key=shares.__getitem__)
            parts.append(f"{most} at {shape(row)} ({percent(shares[most])} of a call)")
        used, ending = row.gb_s / row.limit_gb_s, "."
        if used > 1:
            ending = ", since many rows come from the cache."
        elif used > _NEAR_LIMIT and most == "waiting for rows":
            ending = ", so only fewer bytes would help much."
        yield Finding(
            "info",
            "bound",
            f"{variant.capitalize()} spends most on {listing(parts)}. There it moves "
            f"{format_number(row.gb_s)} GB/s, {percent(used)} of the "
            f"{format_number(row.limit_gb_s)} GB/s at which memory is read in order{ending}",
            [variant],
        )


def _scaling(measured: Measurement) -> Iterator[Finding]:
    rows = like_the_first(measured.summary, "dtype", "pooling")
    rows = rows[rows["variant"].isin(["eager", "accelerated"])]
    rows = rows[rows["batch"] == rows["batch"].max()]
    for what, held in [("threads", "replicas"), ("replicas", "threads")]:
        parts, poor = [], []
        for variant, cases in like_the_first(rows, held).groupby("variant", sort=False):
            few, many = cases.sort_values(what).iloc[[0, -1]].itertuples()
            if (added := getattr(many, what) / getattr(few, what)) > 1:
                found = _gain(measured, many, few, "lookups_per_s")
                parts.append(
                    f"{variant} serves {found.ratio:.2f} × as much{_unsure(found.verdict)}"
                )
                poor += [variant] * (found.interval[1] < _LINEAR * added)
        if not parts:
            continue
        text = f"With {getattr(many, what)} {what} in place of {getattr(few, what)}, at "
        text += f"{shape(few)}, {listing(parts)}."
        if poor and what == "replicas":
            text += " They hinder each other: plan with the loaded figure."
        elif poor and measured.node["device"] == "cpu":
            text += f" With {listing(poor)}, try giving spare cores to replicas."
        yield Finding("info", f"{what.removesuffix('s')}-scaling", text)


def _others(summary: pd.DataFrame) -> Iterator[Finding]:
    rows = like_the_first(summary, "pooling")
    rows = rows[rows["variant"].isin([*SHARDINGS, *UNPOOLED])]
    if parts := [
        f"{row.variant} {1 / row.speedup:.1f} ×{_unsure(row.verdict)}"
        for row in rows[rows["batch"] == rows["batch"].max()].itertuples()
    ]:
        largest = next(rows.nlargest(1, "batch").itertuples())
        text = (
            f"At {shape(largest)}, a call takes this multiple of eager's time: {listing(parts, 8)}."
        )
        yield Finding("info", "sharded-and-unpooled", text, list(rows["variant"].unique()))
