"""The `summary` table: one row per deployment and load."""

from typing import Any

import numpy as np
import pandas as pd

from rackbook.errors import UsageError
from rackbook.serving.analysis.frontier import SPEED, frontier
from rackbook.serving.analysis.points import COLUMNS, GOOD_SHARE, valid
from rackbook.stats.variation import spread

_SPREADS = {"throughput_spread": "output_tokens_per_s", "speed_spread": SPEED}


def summarize(launches: pd.DataFrame) -> pd.DataFrame:
    """Reduce `measure(...).launches` to one row per deployment and load. It accepts a summary too.

    Each row is the launch with the median throughput (the slower one, if there are two), so its
    values are consistent with each other. A launch with a `fault` is used only if all have one.
    These columns describe all of the launches:

    launches: how many there were to choose from.
    errors, good_share, meets_limits: the most errors in a launch, the share of requests within the
        latency limits, and whether that is at least 90%. Launches that mostly failed also count.
    throughput_spread, speed_spread: the range of the launches, as a fraction of their median.
    on_frontier: whether no other load of the deployment has more throughput and speed per user.
    """
    if not {"deployment", "load", "fault", SPEED} <= set(launches) or launches.empty:
        raise UsageError("expected rows of the serving notebook's `launches` or `summary` table.")
    summary = launches.reset_index(drop=True)
    if "launch" in summary:
        points = summary.groupby(["deployment", "load"], sort=False)
        totals = pd.DataFrame([_aggregate(point) for _, point in points]).set_index("median_row")
        totals = totals.astype({name: COLUMNS[name] for name in ("errors", "meets_limits")})
        summary = summary.loc[totals.index].assign(**totals).drop(columns="launch")
    summary = summary.reset_index(drop=True).assign(on_frontier=False)
    for _, rows in valid(summary).groupby("deployment"):
        summary.loc[frontier(rows, "output_tokens_per_s").index, "on_frontier"] = True
    return summary


def _aggregate(point: pd.DataFrame) -> dict[str, Any]:
    """The index of a point's median launch, and the columns that describe all of its launches."""
    if not (usable := point["fault"].isna()).any():
        usable = ~usable  # all launches have a fault, so use them all
    ranked, rows = point.loc[usable, "output_tokens_per_s"].sort_values(), valid(point)
    return {
        "median_row": ranked.index[(len(ranked) - 1) // 2],
        **_pooled(point[usable | point["fault"].isin(["failed"])]),
        "launches": len(ranked),
        **{
            name: spread(list(rows[column].fillna(0))) if len(rows) else np.nan
            for name, column in _SPREADS.items()
        },
    }


def _pooled(launches: pd.DataFrame) -> dict[str, Any]:
    requests, verdicts = launches["requests"].astype("float64"), launches["meets_limits"]
    share = (launches["good_share"] * requests).sum(skipna=False) / (requests.sum() or np.nan)
    if verdicts.nunique(dropna=False) == 1:
        meets = verdicts.iloc[0]
    elif share < GOOD_SHARE:
        meets = False
    else:
        meets = True if share >= GOOD_SHARE and verdicts.notna().all() else pd.NA
    return {"errors": launches["errors"].max(), "good_share": share, "meets_limits": meets}


def latency_limits(table: pd.DataFrame, fallback: object) -> dict[str, float]:
    """The limits on "TTFT" and "ITL" that `meets_limits` was computed with, if any, in ms.

    Tables from earlier versions do not record them. They then come from `fallback`, a Sweep.
    """
    source: Any = table.iloc[0] if "max_itl_ms" in table else fallback
    if source is None:
        raise UsageError("this table does not record its latency limits. Also pass its `Sweep`.")
    limits = {"TTFT": source.max_ttft_ms, "ITL": source.max_itl_ms}
    return {name: ms for name, ms in limits.items() if pd.notna(ms)}
