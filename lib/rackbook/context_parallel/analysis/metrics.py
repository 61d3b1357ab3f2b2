"""The `metrics` table, which has the same columns for every notebook."""

import pandas as pd

from rackbook.context_parallel.analysis.counting import Counts, require_counts
from rackbook.context_parallel.measuring import Timings

_UNITS = {
    "imbalance": "× mean, counted",
    "remote_share": "of remote blocks",
    "planning_ms": "ms",
    "measured_imbalance": "× mean",
    "attention_ms": "ms",
    "gather_ms": "ms",
}


def metrics(counts: Counts, timings: Timings | None = None) -> pd.DataFrame:
    """Build the `metrics` table from the result of `count` and, optionally, of `measure`.

    The columns are `case` (the plan), `x` (the number of ranks), `metric`, `unit`, `better`,
    `launch`, `value` and `complete`. Counts are recorded once, as launch 0. Times are recorded per
    launch, except for plans with wrong output and attention times that were launch-bound.
    """
    require_counts(counts, "metrics")
    parts = [
        counts.summary.melt("plan", ["imbalance", "remote_share", "planning_ms"], "metric"),
        counts.scaling.rename(columns={"ranks": "x"}).melt(["plan", "x"], ["imbalance"], "metric"),
    ]
    parts = [part.assign(launch=0, complete=True) for part in parts]
    if timings and len(timings.shares):
        correct = timings.launches.query("correct_output")
        device_bound = correct[~correct["launch_bound"]]
        keys = ["plan", "launch", "complete"]
        parts += [
            device_bound.melt(keys, ["measured_imbalance", "attention_ms"], "metric").dropna(),
            correct.melt(keys, ["gather_ms"], "metric").dropna(),
        ]
    rows = pd.concat(parts, ignore_index=True).rename(columns={"plan": "case"})
    return rows.assign(unit=rows["metric"].map(_UNITS), better="lower")
