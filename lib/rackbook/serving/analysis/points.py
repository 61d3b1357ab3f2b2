"""The `requests` and `launches` tables. Our client and other tools' files give the same columns."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.record.findings import Finding
from rackbook.record.tables import typed

TIMES = ("ttft_ms", "itl_ms", "latency_ms")
STATISTICS = {"mean": None, "p50": 0.5, "p90": 0.9, "p99": 0.99}
GOOD_SHARE = 0.9  # a point meets the latency limits if this share of its requests does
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
    "load": "string",  # a label: "8" for 8 users, or "2.5/s"
    "concurrency": "Int64",
    "rate": "float64",
    "requests": "Int64",  # including failed ones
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
    "input_tokens": "float64",  # the token counts are means per request
    "asked_input_tokens": "float64",
    "output_tokens": "float64",
    "asked_output_tokens": "float64",
    "cached_tokens": "float64",
    "shared_prefix": "float64",
    "counted_by": "string",
    "in_flight": "float64",  # requests, on average over the point
    "slowdown": "float64",  # latency of the last quarter of the requests, divided by the first's
    "queueing": "float64",  # growth of TTFT between those quarters, in seconds per second
    "cut_off_share": "float64",  # requests that the other tool's time limit left unfinished
    "buffered_share": "float64",  # responses that arrived in bursts
    "bursts": "float64",  # per response, on average
    "client_cpu": "float64",  # the busiest process's share of a core
    "client_lag_ms": "float64",
    "fault": "string",  # why the row is invalid and excluded from conclusions, if it is
    "gpus": "Int64",
    "model": "string",
    "tool": "string",
    "source": "string",
    "launch": "int64",
    "complete": "bool",
    "users": "float64",  # the concurrency in a closed loop, and otherwise the requests in flight
    "max_ttft_ms": "float64",  # the limits behind goodput and `meets_limits`
    "max_itl_ms": "float64",
    "refusals": "Int64",  # responses such as HTTP 429, whether or not the request was sent again
    "admission_limit": "Int64",  # the most requests that the server accepts at once
    "peak_rate": "float64",  # only if another tool changed the rate during the point
    "text_tokens": "float64",  # output tokens, as another tool counted them again in the text
}
_NEW_COLUMNS = ("refusals", "admission_limit", "peak_rate", "text_tokens")

MIN_ACTIVE_SHARE = 0.75  # of the users must have a request in flight
MAX_CUT_OFF_SHARE = 0.1
MIN_BUFFERED_TOKENS = 4  # a shorter response may well arrive at once
TEMPLATE_TOKENS = 64  # a chat template adds up to about this many tokens to every prompt

_BUSY_CPU = 0.85
_MIN_BURSTS = 20  # with this many bursts per response, ITL is accurate to 5%
_LAG_MS, _LAG_SHARE = 5, 0.05  # a client is saturated if its lag is over 5 ms and 5% of TTFT


class Measurement(NamedTuple):
    """The result of `measure`, which describes the fields."""

    launches: pd.DataFrame
    requests: pd.DataFrame
    findings: list[Finding]


def table(rows: Any) -> pd.DataFrame:
    return typed(rows, COLUMNS)


def with_new_columns(points: pd.DataFrame) -> pd.DataFrame:
    """Add the columns that the findings need, and that a table of an earlier version lacks."""
    return points.assign(**{name: np.nan for name in _NEW_COLUMNS if name not in points})


def load_label(
    concurrency: float | None, rate: float | None, in_flight: float | None = None
) -> str:
    if rate:
        return f"{rate:.4g}/s" + (f" ≤{concurrency:.0f}" if concurrency else "")
    if concurrency:
        return f"{concurrency:.0f}"
    return f"≈{format_number(in_flight)}" if in_flight else "?"


def request_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    """Tabulate one point's requests, with times relative to the start of the first."""
    requests = typed(rows, REQUESTS).sort_values("request", ignore_index=True)
    requests[["start_s", "end_s"]] -= requests["start_s"].min()
    # Reasoning tokens that were counted but not streamed were generated before the first token.
    seen = requests["output_tokens"] - requests["unseen_tokens"].fillna(0)
    gaps = (seen - 1).where(seen > 1)
    return requests.assign(itl_ms=(requests["latency_ms"] - requests["ttft_ms"]) / gaps)


def statistics(requests: pd.DataFrame) -> dict[str, Any]:
    """Aggregate one point's requests. Failed requests add time, but no tokens or latencies."""
    good, seconds = requests[requests["error"].isna()], requests["end_s"].max()
    bursts = good["bursts"]
    buffered = (good["chunks"] >= 3 * bursts) | (
        (bursts == 1) & (good["output_tokens"] >= MIN_BUFFERED_TOKENS)
    )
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
    """Compare the last quarter of requests with the first. With long responses, use TTFT too."""
    times, quarter = served[["start_s", "ttft_ms", "latency_ms"]], len(served) // 4
    first, last = times.head(quarter).median(), times.tail(quarter).median()
    grown = last - first
    has_queue = last["ttft_ms"] > 2 * first["ttft_ms"] and grown["start_s"] > 0
    return {
        "slowdown": last["latency_ms"] / first["latency_ms"],
        "queueing": grown["ttft_ms"] / 1e3 / grown["start_s"] if has_queue else 0,
    }


def admission(rows: list[dict[str, Any]], refused_at: list[float]) -> dict[str, int]:
    """Count the refusals. If they came while the most requests were in flight, that is the limit.

    A limit on the rate of requests or tokens also refuses them when few are in flight.
    """
    served = [row for row in rows if "error" not in row]
    found = {"refusals": len(refused_at)}
    if refused_at and served:
        starts, ends = (np.sort([row[edge] for row in served]) for edge in ("start_s", "end_s"))

        def in_flight(times: list[float], share: float) -> int:
            counts = starts.searchsorted(times, "right") - ends.searchsorted(times, "right")
            return int(np.quantile(counts, share, method="higher"))

        # Not the maximum: the server frees a place a moment before the client sees the end.
        most = in_flight([row["start_s"] + row["ttft_ms"] / 1e3 for row in served], 0.95)
        if 0 < most <= in_flight(refused_at, 0.75):
            found["admission_limit"] = most
    return found


def admission_limit(points: pd.DataFrame) -> int | None:
    """The limit that most of these points found, if any did."""
    limits = points["admission_limit"].mode()
    return int(limits.max()) if len(limits) else None


def users(points: pd.DataFrame) -> pd.Series:
    """The `users` column. All launches of a point get the same value."""
    in_flight = points.groupby(["deployment", "load"])["in_flight"].transform("median")
    return points["concurrency"].astype("float64").where(points["rate"].isna()).fillna(in_flight)


def valid(points: pd.DataFrame) -> pd.DataFrame:
    """The rows that conclusions may rely on."""
    return points[points["fault"].isna() & (points["output_tokens_per_s"] > 0)]


def is_overloaded(points: pd.DataFrame) -> pd.Series:
    return points["rate"].notna() & ((points["slowdown"] > 2) | (points["queueing"] > 0.1))


def goodput(
    requests: pd.DataFrame, ttft_ms: float | None, itl_ms: float | None
) -> dict[str, float]:
    """The throughput of the requests within the latency limits. It needs the token counts."""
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
    """Add the columns that follow from the others, in the same way for every tool."""
    failed = (points["errors"] / points["requests"]).astype("float64").fillna(0)
    lag = points["client_lag_ms"]
    sent_per_user = (points["requests"] / points["concurrency"]).astype("float64")
    faults = {
        "failed": failed > 0.5,
        "incomplete": ~points["complete"],
        "client": (points["client_cpu"] > _BUSY_CPU)
        | ((lag > _LAG_MS) & (lag > _LAG_SHARE * points["ttft_ms_p50"])),
        "buffered": (points["buffered_share"] > 0.5) & ~(points["bursts"] >= _MIN_BURSTS),
        "unfilled": points["rate"].isna() & (sent_per_user < MIN_ACTIVE_SHARE),
    }
    fault = pd.Series(np.select(list(faults.values()), list(faults), ""), points.index, "string")

    # For other tools there are no individual requests, so compare percentiles with the limits.
    within = pd.Series(failed <= 1 - GOOD_SHARE, dtype="boolean")
    for time, limit in {"ttft_ms": ttft_ms, "itl_ms": itl_ms}.items():
        if limit:
            tail = points[f"{time}_p90"].astype("Float64")
            below = (points[f"{time}_p99"].astype("Float64") <= limit).replace(False, pd.NA)
            above = (points[f"{time}_p50"].astype("Float64") <= limit).replace(True, pd.NA)
            within &= (tail <= limit).fillna(below).fillna(above)
    meets = (points["good_share"].astype("Float64") >= GOOD_SHARE).fillna(within)
    # If a queue grows, or only the fastest requests finished, a longer run may miss the limits.
    unsteady = is_overloaded(points) | (
        points["rate"].notna() & (points["cut_off_share"] > MAX_CUT_OFF_SHARE)
    )
    unsteady |= points["peak_rate"].notna()
    # In a closed loop, the users who were refused have no request in the statistics.
    needed = GOOD_SHARE * points["concurrency"].astype("float64")
    unsteady |= (points["refusals"].fillna(0) > 0) & (points["in_flight"] < needed)
    meets = meets.mask(faults["buffered"] | (unsteady & meets.fillna(False)))
    meets = meets.mask(points["admission_limit"].astype("float64") < needed, False)

    itl = points["itl_ms_mean"]
    points = points.assign(
        fault=fault.replace("", pd.NA),
        tokens_per_s_per_user=1e3 / itl.where((itl > 0) & ~faults["buffered"]),
        tokens_per_s_per_gpu=points["output_tokens_per_s"] / points["gpus"].astype("float64"),
        meets_limits=meets,
        users=users(points),
        max_ttft_ms=ttft_ms,
        max_itl_ms=itl_ms,
    )
    points.loc[faults["buffered"], [name for name in COLUMNS if name.startswith("good")]] = np.nan
    return table(points)
