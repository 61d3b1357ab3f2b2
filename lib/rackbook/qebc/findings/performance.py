"""Findings about speed: which variant to use, what limits it, and how it scales."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from rackbook.inputs.units import format_gb_s, format_number, format_size
from rackbook.prose import count, listing
from rackbook.qebc.analysis import Measurement, candidates, compare_cases, like_first_row, recommend
from rackbook.qebc.workload import UNSHARDED
from rackbook.record.findings import Finding

_NEAR_LIMIT = 0.7  # fraction of the sequential read bandwidth
_NEAR_LINEAR = 0.9  # fraction of linear scaling


def findings(measured: Measurement) -> Iterator[Finding]:
    yield from _recommendations(measured)
    yield from _dtypes(measured)
    yield from _throughput(measured)
    yield from _bottlenecks(measured)
    yield from _scaling(measured)
    yield from _sharded_and_unpooled(measured.summary)


def shape(row: Any) -> str:
    return f"batch size {row.batch:,} and pooling factor {row.pooling:.4g}"


def microseconds(time_us: float) -> str:
    return f"{format_number(time_us)} µs"


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:.0%}"


def _rate(row: Any) -> str:
    return f"{format_number(row.lookups_per_s / 1e6)} million lookups/s"


def _if_inconclusive(verdict: str) -> str:
    return " (inconclusive)" if verdict == "inconclusive" else ""


def _recommendations(measured: Measurement) -> Iterator[Finding]:
    for best in recommend(measured).itertuples():
        choice = f"`{best.variant}` with {best.dtype}"
        speedup = f"It is {best.speedup:.2f}× as fast as `eager`"
        if best.launches > 1:
            speedup += f" (95% interval: {best.speedup_low:.2f} to {best.speedup_high:.2f})"
        if best.variant == "eager":
            advice = f"keep {choice}. No other variant was clearly faster."
        elif best.verdict == "better":
            advice = f"use {choice}. {speedup}."
        else:
            advice = f"{choice} was fastest. {speedup}, which is inconclusive. Increase `launches`."
        text = (
            f"At {shape(best)}, {advice} A call takes {microseconds(best.p50_us)}, and the "
            f"quantization error is {percent(best.error)}."
        )
        yield Finding("info", "use", text, [best.batch])


def _dtypes(measured: Measurement) -> Iterator[Finding]:
    rows = like_first_row(measured.summary, "threads", "replicas", "pooling")
    rows = rows[(rows["batch"] == rows["batch"].max()) & rows["variant"].isin(UNSHARDED)]
    first, *others = rows.loc[rows.groupby("dtype", sort=False)["p50_us"].idxmin()].itertuples()
    text = f"{first.dtype} tables use {format_size(first.model_bytes)}, with a quantization "
    text += f"error of {percent(first.error)} on normally distributed weights."
    for row in others:
        speed = compare_cases(measured, first, row)
        text += (
            f" {row.dtype} tables use {format_size(row.model_bytes)}, with {percent(row.error)} "
            f"error, and are {speed.ratio:.2f}× as fast as {first.dtype}"
            f"{_if_inconclusive(speed.verdict)}."
        )
    if others:
        text += f" This compares the fastest variant of each dtype at {shape(first)}."
    if too_coarse := rows["error"].min() > measured.spec.max_error:
        limit = percent(measured.spec.max_error)
        text = f"No dtype is within `max_error` ({limit}). Add one with more bits. {text}"
    yield Finding("warning" if too_coarse else "info", "dtypes", text, list(rows["dtype"].unique()))


def _throughput(measured: Measurement) -> Iterator[Finding]:
    rows, limit_us = candidates(measured).dropna(subset="p99_us"), measured.spec.p99_limit_ms * 1e3
    if rows.empty:
        yield Finding("info", "no-p99", "p99 latency was not measured. It needs `-p calls=100`.")
    for _, cases in rows.groupby("pooling", sort=False):
        within = cases[cases["p99_us"] <= limit_us]
        if within.empty:
            near = next(cases.nsmallest(1, "p99_us").itertuples())
            text = (
                f"No case meets the p99 latency limit of {microseconds(limit_us)}. The lowest p99 "
                f"is {microseconds(near.p99_us)}, for `{near.variant}` with {near.dtype} at "
                f"{shape(near)}."
            )
            yield Finding("warning", "over-p99-limit", text)
            continue
        best = next(within.nlargest(1, "lookups_per_s").itertuples())
        eager = within[within["variant"] == "eager"].nlargest(1, "lookups_per_s")
        text = (
            f"Within the p99 latency limit of {microseconds(limit_us)}, a node serves up to "
            f"{_rate(best)}. This uses `{best.variant}` with {best.dtype} at {shape(best)}, in "
            f"{count(best.replicas, 'replica')} with {count(best.threads, 'thread')} per replica. "
            f"Its p99 is {microseconds(best.p99_us)}."
        )
        if best.variant != "eager" and len(eager):
            text += f" `eager` serves up to {_rate(next(eager.itertuples()))}."
        if best.batch == cases["batch"].max():
            text += " A larger batch size may give more throughput."
        yield Finding("info", "best-throughput", text)


def _bottlenecks(measured: Measurement) -> Iterator[Finding]:
    overhead = "Python and kernel launches" if measured.node.get("device") == "cuda" else "Python"
    summary = measured.summary.dropna(subset="python_share")
    for variant, rows in summary.groupby("variant", sort=False):
        ordered = rows.assign(ids=rows["batch"] * rows["pooling"]).sort_values("ids")
        text = ""
        for row in ordered.iloc[sorted({0, len(rows) - 1})].itertuples():
            shares = {overhead: row.python_share, "memory access": row.memory_share}
            shares["arithmetic"] = 1 - sum(shares.values())
            largest = max(shares, key=shares.__getitem__)
            text += f"At {shape(row)}, the largest cost of `{variant}` is {largest} "
            text += f"({percent(shares[largest])} of a call). "
        used = row.gb_s / row.limit_gb_s
        text += f"At that size it moves {format_gb_s(row.gb_s)}, which is {percent(used)} "
        text += f"of the sequential read bandwidth ({format_gb_s(row.limit_gb_s)})."
        if used > 1:
            text += " This is possible because many rows come from the cache."
        elif used > _NEAR_LIMIT and largest == "memory access":
            text += " Only reading fewer bytes would make it much faster."
        yield Finding("info", "bound", text, [variant])


def _scaling(measured: Measurement) -> Iterator[Finding]:
    rows = like_first_row(measured.summary, "dtype", "pooling")
    rows = rows[rows["variant"].isin(["eager", "accelerated"])]
    rows = rows[rows["batch"] == rows["batch"].max()]
    for varied, fixed in [("threads", "replicas"), ("replicas", "threads")]:
        parts, sublinear = [], []
        for variant, cases in like_first_row(rows, fixed).groupby("variant", sort=False):
            few, many = cases.sort_values(varied).iloc[[0, -1]].itertuples()
            if (linear := getattr(many, varied) / getattr(few, varied)) > 1:
                gain = compare_cases(measured, many, few, "lookups_per_s")
                parts.append(f"{gain.ratio:.2f} for `{variant}`{_if_inconclusive(gain.verdict)}")
                if gain.interval[1] < _NEAR_LINEAR * linear:
                    sublinear.append(f"`{variant}`")
        if not parts:
            continue
        text = f"At {shape(few)}, going from {getattr(few, varied)} to {getattr(many, varied)} "
        text += f"{varied} multiplies the median throughput by {listing(parts)}."
        if sublinear and varied == "replicas":
            text += " Replicas slow each other down."
            text += " Plan capacity from the multi-replica throughput."
        elif sublinear and measured.node.get("device") == "cpu":
            text += f" For {listing(sublinear)}, try more replicas instead of more threads."
        yield Finding("info", f"{varied.removesuffix('s')}-scaling", text)


def _sharded_and_unpooled(summary: pd.DataFrame) -> Iterator[Finding]:
    rows = like_first_row(summary, "pooling")
    rows = rows[~rows["variant"].isin(UNSHARDED)]
    if largest := list(rows[rows["batch"] == rows["batch"].max()].itertuples()):
        parts = [
            f"{r.speedup:.2f}× for `{r.variant}`{_if_inconclusive(r.verdict)}" for r in largest
        ]
        text = f"At {shape(largest[0])}, the speed compared with `eager` is {listing(parts, 8)}."
        yield Finding("info", "sharded-and-unpooled", text, list(rows["variant"].unique()))
