"""From requests to points: the one table that our client and other tools' files both give."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.record.findings import Finding
from rackbook.record.tables import typed

TIMES = ("ttft_ms", "itl_ms", "latency_ms")
STATISTICS = {"mean": None, "p50": 0.5, "p90": 0.9, "p99": 0.99}
GOOD_SHARE = 0.9  # of a point's requests must be within the limits, for it to meet them
POINT = ["deployment", "load", "launch"]

REQUESTS = {
    "deployment": "string",
    "load": "string",
    "launch": "int64",
    "request": "int64",
    **dict.fromkeys(["start_s", "end_s", "late_ms", *TIMES], "float64"),
    **dict.fromkeys(["input_tokens", "cached_tokens", "output_tokens"], "float64"),
    **dict.fromkeys(["asked_output_tokens", "unseen_tokens", "chunks", "bursts"], "float64"),
    **dict.fromkeys(["counted_by", "finish_reason", "error", "message"], "string"),
}
COLUMNS = {
    "deployment": "string",
    "load": "string",  # as it is marked on a plot: 8 users, or 2.5/s
    "concurrency": "Int64",
    "rate": "float64",
    "requests": "Int64",  # with those that failed
    "errors": "Int64",
    "output_tokens_per_s": "float64",
    "tokens_per_s_per_user": "float64",
    "tokens_per_s_per_gpu": "float64",
    "requests_per_s": "float64",
    **{f"{time}_{statistic}": "float64" for time in TIMES for statistic in STATISTICS},
    "good_share": "float64",
    "goodput_requests_per_s": "float64",
    "goodput_tokens_per_s": "float64",
    "meets_limits": "boolean",
    "input_tokens": "float64",  # means, as achieved
    "asked_input_tokens": "float64",
    "output_tokens": "float64",
    "asked_output_tokens": "float64",
    "cached_tokens": "float64",
    "shared_prefix": "float64",
    "counted_by": "string",
    "in_flight": "float64",  # requests, on average over the point
    "slowdown": "float64",  # latency of the last quarter of the requests over that of the first
    "queueing": "float64",  # seconds that TTFT grew a second, between the same two quarters
    "cut_off_share": "float64",  # of the requests, those that the tool's time limit left unfinished
    "buffered_share": "float64",  # of the answers, those that came in bursts
    "bursts": "float64",  # in an answer, on average
    "client_cpu": "float64",  # the busiest process's share of a core
    "client_lag_ms": "float64",
    "fault": "string",  # why this point is left out of the verdicts, if it is
    "gpus": "Int64",
    "model": "string",
    "tool": "string",
    "source": "string",
    "launch": "int64",
    "complete": "bool",
}

FILLED = 0.75  # of the users must have a request in flight
CUT_OFF = 0.1

_BUSY_CPU = 0.85
_FINE_BURSTS = 20  # with so many in an answer, ITL is within 5%
_LAG_MS, _LAG_SHARE = 5, 0.05  # a client is too slow past both: the second is a share of TTFT


class Measurement(NamedTuple):
    launches: pd.DataFrame  # one row a deployment, load and launch, with COLUMNS
    requests: pd.DataFrame  # one row a request that we measured now
    findings: list[Finding]  # about how the figures came about


def table(rows: Any) -> pd.DataFrame:
    return typed(rows, COLUMNS)


def load_label(
    concurrency: float | None, rate: float | None, in_flight: float | None = None
) -> str:
    if rate:
        return f"{rate:.4g}/s" + (f" ≤{concurrency:.0f}" if concurrency else "")
    if concurrency:
        return f"{concurrency:.0f}"
    return f"≈{format_number(in_flight)}" if in_flight else "?"


def request_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """One point's requests, on a clock that starts with the first."""
    requests = typed(rows, REQUESTS).sort_values("request", ignore_index=True)
    requests[["start_s", "end_s"]] -= requests["start_s"].min()
    # Reasoning that is counted and never streamed was done before the first token came.
    seen = requests["output_tokens"] - requests["unseen_tokens"].fillna(0)
    gaps = (seen - 1).where(seen > 1)
    return requests.assign(itl_ms=(requests["latency_ms"] - requests["ttft_ms"]) / gaps)


def figures(requests: pd.DataFrame) -> dict[str, Any]:
    """What one point's requests come to. Those that failed take up time, and add nothing."""
    good, seconds = requests[requests["error"].isna()], requests["end_s"].max()
    bursts = good["bursts"]
    buffered = (good["chunks"] >= 3 * bursts) | ((bursts == 1) & (good["output_tokens"] >= 4))
    return {
        "requests": len(requests),
        "errors": len(requests) - len(good),
        "output_tokens_per_s": good["output_tokens"].sum(skipna=False) / seconds,
        "requests_per_s": len(good) / seconds,
        **{
            f"{time}_{name}": good[time].quantile(share) if share else good[time].mean()
            for time in TIMES
            for name, share in STATISTICS.items()
        },
        **good[["input_tokens", "output_tokens", "cached_tokens"]].mean(),
        "asked_output_tokens": (good if len(good) else requests)["asked_output_tokens"].mean(),
        "counted_by": ", ".join(sorted(good["counted_by"].unique())) or None,
        "in_flight": (requests["end_s"] - requests["start_s"]).sum() / seconds,
        **(_trend(good) if len(good) >= 12 else {}),
        "buffered_share": buffered.mean(),
        "bursts": bursts.mean(),
    }


def _trend(served: pd.DataFrame) -> dict[str, float]:
    """The last quarter of the requests against the first. Long answers hide a queue in latency."""
    times, quarter = served[["start_s", "ttft_ms", "latency_ms"]], len(served) // 4
    first, last = times.head(quarter).median(), times.tail(quarter).median()
    grown = last - first
    has_queue = last["ttft_ms"] > 2 * first["ttft_ms"] and grown["start_s"] > 0
    return {
        "slowdown": last["latency_ms"] / first["latency_ms"],
        "queueing": grown["ttft_ms"] / 1e3 / grown["start_s"] if has_queue else 0,
    }


def is_overloaded(points: pd.DataFrame) -> pd.Series:
    return points["rate"].notna() & ((points["slowdown"] > 2) | (points["queueing"] > 0.1))


def goodput(
    requests: pd.DataFrame, ttft_ms: float | None, itl_ms: float | None
) -> dict[str, float]:
    """What one point served within the limits. It is unknown where a count of tokens is."""
    served = requests[requests["error"].isna()]
    if itl_ms and served["output_tokens"].isna().any():
        return dict.fromkeys(
            ["good_share", "goodput_requests_per_s", "goodput_tokens_per_s"], np.nan
        )
    late = (served["ttft_ms"] > (ttft_ms or np.inf)) | (served["itl_ms"] > (itl_ms or np.inf))
    good, seconds = served[~late], requests["end_s"].max()
    return {
        "good_share": len(good) / len(requests),
        "goodput_requests_per_s": len(good) / seconds,
        "goodput_tokens_per_s": good["output_tokens"].sum(skipna=False) / seconds,
    }


def derive(points: pd.DataFrame, ttft_ms: float | None, itl_ms: float | None) -> pd.DataFrame:
    """Add what follows from the other columns, in the same way whoever measured them."""
    failed = (points["errors"] / points["requests"]).astype("float64").fillna(0)
    lag = points["client_lag_ms"]
    sent_a_user = (points["requests"] / points["concurrency"]).astype("float64")
    faults = {
        "failed": failed > 0.5,
        "incomplete": ~points["complete"],
        "client": (points["client_cpu"] > _BUSY_CPU)
        | ((lag > _LAG_MS) & (lag > _LAG_SHARE * points["ttft_ms_p50"])),
        "buffered": (points["buffered_share"] > 0.5) & ~(points["bursts"] >= _FINE_BURSTS),
        "unfilled": points["rate"].isna() & (sent_a_user < FILLED),
    }
    fault = pd.Series(np.select(list(faults.values()), list(faults), ""), points.index, "string")

    # Other tools keep no requests here, so their limits are held against a percentile.
    within = pd.Series(failed <= 1 - GOOD_SHARE, dtype="boolean")
    for time, limit in {"ttft_ms": ttft_ms, "itl_ms": itl_ms}.items():
        if limit:
            tail = points[f"{time}_p90"].astype("Float64")
            below = (points[f"{time}_p99"].astype("Float64") <= limit).replace(False, pd.NA)
            above = (points[f"{time}_p50"].astype("Float64") <= limit).replace(True, pd.NA)
            within &= (tail <= limit).fillna(below).fillna(above)
    meets = (points["good_share"].astype("Float64") >= GOOD_SHARE).fillna(within)
    # Where a queue grows, or only the quickest requests are known, a longer run may miss them.
    unsteady = is_overloaded(points) | (
        points["rate"].notna() & (points["cut_off_share"] > CUT_OFF)
    )
    meets = meets.mask(faults["buffered"] | (unsteady & meets.fillna(False)))

    itl = points["itl_ms_mean"]
    points = points.assign(
        fault=fault.replace("", pd.NA),
        tokens_per_s_per_user=1e3 / itl.where((itl > 0) & ~faults["buffered"]),
        tokens_per_s_per_gpu=points["output_tokens_per_s"] / points["gpus"].astype("float64"),
        meets_limits=meets,
    )
    points.loc[faults["buffered"], [name for name in COLUMNS if name.startswith("good")]] = np.nan
    return table(points)


def summarize(launches: pd.DataFrame) -> pd.DataFrame:
    """Each point as its middle launch had it, so that a row's figures agree with each other.

    Launches with a fault count only where all have one, and of two middle ones it is the slower.
    Errors and limits answer for all of those launches, and for any in which most requests failed.
    """
    rows = []
    for _, point in launches.groupby(["deployment", "load"], sort=False):
        sound = point[point["fault"].isna()]
        ranked = (sound if len(sound) else point).sort_values("output_tokens_per_s")
        judged = point[point.index.isin(ranked.index) | point["fault"].isin(["failed"])]
        middle = ranked.iloc[[(len(ranked) - 1) // 2]]
        rows.append(middle.assign(**_together(judged), launches=len(ranked)))
    kinds = {name: COLUMNS[name] for name in ("errors", "meets_limits")}
    return pd.concat([row.astype(kinds) for row in rows], ignore_index=True).drop(columns="launch")


def _together(launches: pd.DataFrame) -> dict[str, Any]:
    requests, verdicts = launches["requests"].astype("float64"), launches["meets_limits"]
    share = (launches["good_share"] * requests).sum(skipna=False) / (requests.sum() or np.nan)
    if verdicts.nunique(dropna=False) == 1:
        meets = verdicts.iloc[0]
    elif share < GOOD_SHARE:
        meets = False
    else:
        meets = True if share >= GOOD_SHARE and verdicts.notna().all() else pd.NA
    return {"errors": launches["errors"].max(), "good_share": share, "meets_limits": meets}
