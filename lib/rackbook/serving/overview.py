"""The points as the shared `metrics` table, and as small tables for the report."""

import pandas as pd

from rackbook.report.display import Note, Table
from rackbook.serving import frontier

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
    """A curve against the load for each figure, and each launch's peaks and floors.

    A lone deployment is the case `serving`, so that runs compare whatever their hosts and ports.
    """
    alone = launches["deployment"].nunique() == 1
    parts = []
    for name, rows in launches.groupby("deployment", sort=False):
        case = ("serving" if alone else name) + (" by rate" if rows["rate"].notna().all() else "")
        rows = rows.assign(case=case, x=frontier.size(rows), complete=rows["fault"].isna())
        keys = ["case", "x", "launch", "complete"]
        curves = rows.astype({"errors": "float64"}).melt(keys, list(_CURVES), "metric")
        parts.append(curves.dropna(subset="x").assign(kind=curves["metric"]))
        # A launch that lacks a sound point may lack the very one with the peak.
        sound = rows[rows["complete"]].groupby(["case", "launch"])
        whole = sound.size() == rows["load"].nunique()
        for word, best in {"peak": sound[_PEAKS].max(), "least": sound[_FLOORS].min()}.items():
            best = best.assign(complete=whole).reset_index()
            best = best.melt(["case", "launch", "complete"], var_name="kind")
            parts.append(best.assign(metric=f"{word}_" + best["kind"].astype(str)))
    table = pd.concat(parts, ignore_index=True).dropna(subset="value")
    about = pd.DataFrame(_CURVES, index=["unit", "better"]).T
    return table.join(about, on="kind").drop(columns="kind")


def _shown(summary: pd.DataFrame, headings: dict[str, str]) -> Table:
    """Those columns, less the empty ones, and the deployment's where there is only one."""
    names = ["deployment"] * (summary["deployment"].nunique() > 1)
    rows = summary[[*names, "load", *headings]].dropna(axis="columns", how="all")
    return Table(rows.rename(columns=headings))


def highlights(summary: pd.DataFrame) -> Table:
    """The few figures that most readers want, for each point."""
    verdict = summary["meets_limits"].map({True: "yes", False: "no"})
    return _shown(
        summary.assign(meets_limits=verdict),
        {
            "output_tokens_per_s": "tokens/s",
            "tokens_per_s_per_gpu": "a GPU",
            "tokens_per_s_per_user": "a user",
            "goodput_tokens_per_s": "goodput",
            "ttft_ms_p50": "TTFT p50 (ms)",
            "ttft_ms_p99": "p99",
            "itl_ms_p50": "ITL p50 (ms)",
            "itl_ms_p99": "p99 ",
            "meets_limits": "in limits",
            "errors": "errors",
            "fault": "left out",
        },
    )


def workload(summary: pd.DataFrame) -> Table:
    """What each point really was, beside what was asked for."""
    return _shown(
        summary.assign(client_cpu=100 * summary["client_cpu"]),
        {
            "requests": "requests",
            "in_flight": "in flight",
            "input_tokens": "tokens in",
            "asked_input_tokens": "asked",
            "cached_tokens": "cached",
            "output_tokens": "tokens out",
            "asked_output_tokens": "asked ",
            "counted_by": "counted by",
            "client_cpu": "client CPU (%)",
        },
    )


def failures(requests: pd.DataFrame) -> Table | Note:
    """The failed requests of all launches, by kind."""
    kinds = requests.groupby(["deployment", "load", "error"], sort=False)["message"]
    if not kinds.ngroups:
        return Note("No request failed." if len(requests) else "No requests were sent in this run.")
    return Table(kinds.agg(requests="size", example="first").reset_index())
