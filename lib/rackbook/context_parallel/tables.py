"""The plans side by side: for the reader, and as the metrics that every notebook shares."""

import pandas as pd

from rackbook.context_parallel.counting import Counts
from rackbook.context_parallel.measuring import Timings
from rackbook.inputs.units import format_time
from rackbook.report.display import Table

_UNITS = {
    "imbalance": "× mean, counted",
    "remote_share": "of remote blocks",
    "planning_ms": "ms",
    "measured_imbalance": "× mean",
    "attention_ms": "ms",
    "gather_ms": "ms",
}


def highlights(figures: Counts | Timings) -> Table | None:
    """One row a plan: over all batches, or the medians over the launches."""
    if isinstance(figures, Counts):
        rows = figures.summary
        columns = {
            "imbalance": rows["imbalance"].map("{:.3f}".format),
            "worst batch": rows["worst_imbalance"].map("{:.3f}".format),
            "lower bound": rows["bound"].map("{:.3f}".format),
            "speed over head_tail": rows["speedup"].map("{:.2f} ×".format),
            "remote data needed": rows["remote_share"].map("{:.1%}".format),
            "by the neediest rank": rows["most_remote_share"].map("{:.1%}".format),
            "planning": (rows["planning_ms"] * 1e3).map(format_time),
        }
    elif figures.shares.empty:
        return None
    else:
        rows = figures.launches.groupby("plan", sort=False).median().reset_index()
        columns = {
            "predicted imbalance": rows["imbalance"].map("{:.3f}".format),
            "measured": rows["measured_imbalance"].map("{:.3f}".format),
            f"attention, slowest rank ({figures.hardware})": (rows["attention_ms"] * 1e3).map(
                format_time
            ),
            "gathering": (rows["gather_ms"] * 1e3).map(format_time, na_action="ignore"),
            "result": ["WRONG" if name in figures.wrong else "right" for name in rows["plan"]],
        }
        if rows["launch_bound"].any():
            columns["pace set by"] = [
                "the host" if it else "the GPU" for it in rows["launch_bound"]
            ]
        if not figures.shares["complete"].all():
            columns["launches"] = "some incomplete"
    return Table(pd.DataFrame({"plan": rows["plan"], **columns}))


def metrics(counts: Counts, timings: Timings | None = None) -> pd.DataFrame:
    """Counts are exact and stand as launch 0. Times have one value a launch."""
    parts = [
        counts.summary.melt("plan", ["imbalance", "remote_share", "planning_ms"], "metric"),
        counts.scaling.rename(columns={"ranks": "x"}).melt(["plan", "x"], ["imbalance"], "metric"),
    ]
    parts = [part.assign(launch=0, complete=True) for part in parts]
    if timings and len(timings.shares):
        right = timings.launches.loc[lambda rows: ~rows["plan"].isin(timings.wrong)]
        paced_by_gpu = right[~right["launch_bound"]]
        keys = ["plan", "launch", "complete"]
        parts += [
            paced_by_gpu.melt(keys, ["measured_imbalance", "attention_ms"], "metric").dropna(),
            right.melt(keys, ["gather_ms"], "metric").dropna(),
        ]
    rows = pd.concat(parts, ignore_index=True).rename(columns={"plan": "case"})
    return rows.assign(unit=rows["metric"].map(_UNITS), better="lower")
