"""How two captures of a job differ. This is a description, not a statistical test."""

import numpy as np
import pandas as pd

from rackbook.nsight.analysis.activity import LABELS
from rackbook.nsight.analysis.profile import TIMES, Profile
from rackbook.nsight.readers import names
from rackbook.record.tables import typed

COLUMNS = {
    "by": "string",  # step, category, kernel or rank
    "rank": "Int64",
    "name": "string",
    "before_ns": "float64",  # per step, as the mean over the ranks
    "after_ns": "float64",
    "change_ns": "float64",
    "label": "string",  # for plots: a short name, with the rank if there is one
}
_SAVED_NAMES = LABELS | {"hidden": "communication behind compute"}  # fixed by run folder format 1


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
    """The change in step time: in total, then by category, by kernel and by rank.

    The table is empty if the captures have no kernels in common.
    """
    if before is None or before.steps.empty or after.steps.empty:
        return typed([], COLUMNS)
    if not (scale := _scale(before, after)) > 0:
        return typed([], COLUMNS)
    both = pd.concat({"before_ns": _parts(before) * scale, "after_ns": _parts(after)}, axis=1)
    both = both.rename_axis(["by", "rank", "name"]).reset_index()
    # A kernel that is missing from one capture took no time there. A missing rank is unknown.
    both = both[(both["by"] != "rank") | both[["before_ns", "after_ns"]].notna().all(axis=1)]
    both = both.fillna({"before_ns": 0, "after_ns": 0})
    both["rank"] = both["rank"].mask(both["rank"] < 0)
    both["change_ns"] = both["after_ns"] - both["before_ns"]
    labels = pd.Series(map(_label, both["by"], both["rank"], both["name"]), both.index)
    nth = labels.groupby([both["by"], labels]).cumcount() + 1  # kernels can share a short name
    both["label"] = labels.where(nth == 1, labels + " (" + nth.astype(str) + ")")
    return typed(both, COLUMNS)


def _label(by: str, rank: float, name: str) -> str:
    if by == "kernel":
        return names.short(name)
    name = LABELS["hidden"] if name == _SAVED_NAMES["hidden"] else name
    return f"rank {rank:.0f}, {name}" if by == "rank" else name


def _parts(profile: Profile) -> pd.Series:
    steps = profile.steps
    labels = list(_SAVED_NAMES.values())
    parts = {("step", -1, "step"): profile.step_ns}
    parts |= {("category", -1, n): steps[c].mean() for n, c in zip(labels, TIMES, strict=True)}
    parts |= {("kernel", -1, name): time for name, time in profile.step_kernels["total_ns"].items()}
    for rank, *times in steps.groupby("rank")[TIMES].mean().itertuples():
        parts |= {("rank", rank, name): time for name, time in zip(labels, times, strict=True)}
    return pd.Series(parts)
