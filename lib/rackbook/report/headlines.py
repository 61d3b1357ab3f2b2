"""The headline metrics of a result. They come from `metrics`, so this serves every notebook."""

from collections.abc import Sequence

import pandas as pd

from rackbook.record.result import Result
from rackbook.record.tables import per_launch, x_label
from rackbook.report.columns import metric_heading


def headline(result: Result) -> pd.DataFrame:
    """The metrics that have no `x`. If there are only curves, the last point of each."""
    metrics = result.tables["metrics"]
    if metrics["x"].notna().all():
        last = metrics.groupby(["case", "metric"])["x"].transform("max")
        metrics = metrics[metrics["x"] == last]
        metrics = metrics.assign(
            case=metrics["case"] + " at " + metrics["x"].map(x_label).astype(str)
        )
    else:
        metrics = metrics[metrics["x"].isna()]
    rows = per_launch(metrics)
    return rows.assign(heading=list(map(metric_heading, rows["metric"], rows["unit"])))


def table(result: Result) -> pd.DataFrame:
    """One row per case and one column per metric, with the median of the launches."""
    rows = headline(result)
    keys = ["case", "subject"] if any(rows["subject"]) else ["case"]
    wide = rows.groupby([*keys, "heading"], sort=False)["value"].median().unstack(sort=False)
    if not rows["complete"].all():
        is_complete = rows.groupby(keys)["complete"].all()
        wide["note"] = is_complete.map({True: "", False: "incomplete"})
    return wide


def of_all(results: Sequence[Result]) -> pd.DataFrame:
    """The complete headline rows of several results. `at` is the position of a row's result."""
    rows = pd.concat([headline(result).assign(at=at) for at, result in enumerate(results)])
    return rows[rows["complete"]].reset_index(drop=True)
