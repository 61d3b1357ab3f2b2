"""The comparison of the plans over all batches."""

import numpy as np
import pandas as pd

from rackbook.context_parallel.spec import BASELINE
from rackbook.errors import UsageError

_SIMILAR_SPEED = 1.01  # among plans this close in speed, the one with less communication wins


def summarize(batches: pd.DataFrame) -> pd.DataFrame:
    """One row per plan. `imbalance`, `bound` and `speedup` weight each batch by its work."""
    _require_baseline(batches)
    plans = batches.groupby("plan", sort=False)
    if plans["batch"].nunique().min() < batches["batch"].nunique():
        raise UsageError("to compare plans, the table must have the same batches for every plan.")
    busiest, mean = plans["busiest_blocks"].sum(), plans["mean_blocks"].sum()
    columns = {
        "imbalance": busiest / mean,
        "worst_imbalance": plans["imbalance"].max(),
        "bound": np.average(batches["bound"], weights=batches["mean_blocks"]),
        "speedup": busiest[BASELINE] / busiest,
        "remote_share": plans["remote_share"].mean(),
        "most_remote_share": plans["most_remote_share"].mean(),
        "planning_ms": plans["planning_ms"].median(),
    }
    return pd.DataFrame(columns).reset_index()


def best_plan(summary: pd.DataFrame) -> str:
    """Of the fastest plans, the one with the least remote data. A tie goes to the baseline."""
    _require_baseline(summary)
    fastest = summary[summary["speedup"] * _SIMILAR_SPEED >= summary["speedup"].max()]
    best = fastest[fastest["remote_share"] <= fastest["remote_share"].min() + 0.01]
    return BASELINE if BASELINE in set(best["plan"]) else str(best["plan"].iloc[0])


def _require_baseline(table: pd.DataFrame) -> None:
    if BASELINE not in set(table["plan"]):
        raise UsageError(f"plans are compared with {BASELINE}, so keep its rows in the table.")
