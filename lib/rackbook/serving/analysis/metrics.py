"""The `metrics` table, which `rackbook compare` and `--expect` read."""

import pandas as pd

from rackbook.errors import UsageError
from rackbook.serving.analysis.frontier import load_values

_CURVES = {
    "output_tokens_per_s": ("tokens/s", "higher"),
    "tokens_per_s_per_gpu": ("tokens/s", "higher"),
    "tokens_per_s_per_user": ("tokens/s", "higher"),
    "goodput_tokens_per_s": ("tokens/s", "higher"),
    "ttft_ms_p50": ("ms", "lower"),
    "ttft_ms_p99": ("ms", "lower"),
    "itl_ms_p50": ("ms", "lower"),
    "itl_ms_p99": ("ms", "lower"),
    "errors": ("requests", "lower"),
}
_PEAKS = ["output_tokens_per_s", "tokens_per_s_per_gpu", "goodput_tokens_per_s"]
_FLOORS = ["ttft_ms_p50", "itl_ms_p50"]


def metrics(launches: pd.DataFrame) -> pd.DataFrame:
    """Convert `measure(...).launches` to the `metrics` table that every notebook saves.

    Columns: `case` (the deployment), `x` (the load), `metric`, `unit`, `better`, `launch`, `value`
    and `complete`. Metrics named `peak_...` and `least_...` are a launch's best over all loads.
    A single deployment is the case `serving`, so that runs on different hosts can be compared.
    """
    if not {"launch", *_CURVES} <= set(launches) or launches.empty:
        raise UsageError("`metrics` needs one row per launch. Pass the `launches` table.")
    alone = launches["deployment"].nunique() == 1
    parts = []
    for name, rows in launches.groupby("deployment", sort=False):
        case = ("serving" if alone else name) + (" by rate" if rows["rate"].notna().all() else "")
        rows = rows.assign(case=case, x=load_values(rows), complete=rows["fault"].isna())
        keys = ["case", "x", "launch", "complete"]
        curves = rows.astype({"errors": "float64"}).melt(keys, list(_CURVES), "metric")
        parts.append(curves.dropna(subset="x").assign(kind=curves["metric"]))
        # If a launch has an invalid or missing load, its true peak may be at that load.
        valid = rows[rows["complete"]].groupby(["case", "launch"])
        whole = valid.size() == rows["load"].nunique()
        for word, best in {"peak": valid[_PEAKS].max(), "least": valid[_FLOORS].min()}.items():
            best = best.assign(complete=whole).reset_index()
            best = best.melt(["case", "launch", "complete"], var_name="kind")
            parts.append(best.assign(metric=f"{word}_" + best["kind"].astype(str)))
    table = pd.concat(parts, ignore_index=True).dropna(subset="value")
    about = pd.DataFrame(_CURVES, index=["unit", "better"]).T
    return table.join(about, on="kind").drop(columns="kind")
