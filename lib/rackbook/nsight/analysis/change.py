"""How two captures of a job differ. This is a description, not a statistical test."""

import numpy as np
import pandas as pd

from rackbook.nsight.analysis.activity import LABELS
from rackbook.nsight.analysis.profile import TIMES, Profile
from rackbook.nsight.readers import names
from rackbook.record.tables import typed

COLUMNS = {
    "by": "string",  # step, category, kernel, api, range or rank
    "rank": "Int64",
    "name": "string",
    "before_ns": "float64",  # per step, as the mean over the ranks
    "after_ns": "float64",
    "change_ns": "float64",
    "label": "string",  # for plots: a short name, with the rank if there is one
    # For a kernel, an API call or a range: its count per step, and its median duration.
    "before_count": "float64",
    "after_count": "float64",
    "before_median_ns": "float64",
    "after_median_ns": "float64",
}
# Run folder format 1 fixes these names.
SAVED_NAMES = LABELS | {"compute": "compute", "hidden": "communication behind compute"}
_SHOWN_NAMES = {SAVED_NAMES[category]: label for category, label in LABELS.items()}
_EVENTS = {"kernel": "kernels", "api": "api", "range": "ranges"}


def _scale(before: Profile, after: Profile) -> float:
    """How many steps of `before` do the same work as one step of `after`.

    Without step markers, a cycle may be one layer in one capture and two layers in the other. The
    launch counts of the kernels that both have give the ratio.
    """
    if before.period == after.period == "step":
        return 1
    ratios = (after.step_kernels["count"] / before.step_kernels["count"]).dropna()
    ratio = float(ratios.median()) if len(ratios) else np.nan
    if before.period == after.period == "cycle" and 0.8 < ratio < 1.25:
        return 1
    return ratio


def compare_steps(before: Profile | None, after: Profile) -> pd.DataFrame:
    """The change in step time: in total, then by category, kernel, API call, range and rank.

    The table is empty if the captures have no kernels in common.
    """
    if before is None or before.steps.empty or after.steps.empty:
        return typed([], COLUMNS)
    if not (scale := _scale(before, after)) > 0:
        return typed([], COLUMNS)
    earlier = _parts(before)
    earlier[["ns", "count"]] *= scale
    both = pd.concat([earlier.add_prefix("before_"), _parts(after).add_prefix("after_")], axis=1)
    # If only one capture traced a kind of event, its events are not new.
    traced = both[["before_ns", "after_ns"]].notna().groupby(level=0).transform("any").all(axis=1)
    both = both[traced]
    both = both.rename_axis(["by", "rank", "name"]).reset_index()
    # A kernel that is missing from one capture took no time there. A missing rank is unknown.
    both = both[(both["by"] != "rank") | both[["before_ns", "after_ns"]].notna().all(axis=1)]
    both = both.fillna({"before_ns": 0, "after_ns": 0})
    counts = ["before_count", "after_count"]
    both[counts] = both[counts].fillna(0).where(both["by"].isin(_EVENTS), axis=0)
    both["rank"] = both["rank"].mask(both["rank"] < 0)
    both["change_ns"] = both["after_ns"] - both["before_ns"]
    labels = pd.Series(map(_label, both["by"], both["rank"], both["name"]), both.index)
    nth = labels.groupby([both["by"], labels]).cumcount() + 1  # kernels can share a short name
    both["label"] = labels.where(nth == 1, labels + " (" + nth.astype(str) + ")")
    return typed(both, COLUMNS)


def _label(by: str, rank: float, name: str) -> str:
    if by == "kernel":
        return names.short(name)
    if by in _EVENTS:
        return name[:56]
    name = _SHOWN_NAMES.get(name, name)
    return f"rank {rank:.0f}, {name}" if by == "rank" else name


def _parts(profile: Profile) -> pd.DataFrame:
    steps = profile.steps[["rank", *TIMES]].set_axis(["rank", *SAVED_NAMES.values()], axis=1)
    rows: list[tuple[object, ...]] = [("step", -1, "step", profile.step_ns, np.nan, np.nan)]
    for name, time in steps.drop(columns="rank").mean().items():
        rows.append(("category", -1, name, time, np.nan, np.nan))
    for by, kind in _EVENTS.items():
        events = profile.step_summary(kind)[["total_ns", "count", "median_ns"]]
        rows += [(by, -1, *row) for row in events.itertuples()]
    for (rank, name), time in steps.groupby("rank").mean().stack().items():
        rows.append(("rank", rank, name, time, np.nan, np.nan))
    columns = ["by", "rank", "name", "ns", "count", "median_ns"]
    return pd.DataFrame(rows, columns=columns).set_index(columns[:3])
