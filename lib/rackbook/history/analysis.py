"""The lasting changes and the outliers of every series."""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from rackbook.history.readers import History
from rackbook.record.tables import case_name
from rackbook.stats.change_points import MIN_RUNS, segment

SERIES = ["notebook", "settings", "case", "x", "subject", "metric", "unit", "better"]
_CHANGE = ["date", *SERIES, "before", "after", "ratio", "verdict", "status", "name", "run"]
_CHANGE += ["previous_run", "command"]
_OUTLIER = ["date", *SERIES, "usual", "value", "verdict", "is_latest", "name", "run", "command"]

# For all series together. Setting outliers aside makes the test optimistic, so this is below 1%.
_ALPHA = 0.005
_POSSIBLE_ALPHA = 0.05
_MIN_PAUSE = pd.Timedelta(days=7)  # before a series counts as discontinued


@dataclass
class Changes:
    history: History
    series: pd.DataFrame
    changes: pd.DataFrame
    possible: pd.DataFrame
    outliers: pd.DataFrame


def find_changes(values: pd.DataFrame, history: History) -> Changes:
    """Find the lasting changes in `values`, which has one row per run of each series.

    The result has these DataFrames:
    - `series`: one row per series, with its number of `runs`, its `latest` value and its `noise`.
    - `changes`: one row per change of a series, with its `date`, the levels `before` and `after`,
      their `ratio`, a `verdict` (worse or better) and a `status` (lasting, ended or discontinued).
    - `possible`: the same, for changes that are not significant among this many series.
    - `outliers`: the runs whose `value` is far from the `usual` one, for one or two runs only.
    """
    values = values.sort_values("date", kind="stable")
    values = values.assign(command=history.runs["command"].loc[values["run"]].to_numpy())
    groups = values.groupby(SERIES, dropna=False, observed=True, sort=False)
    is_curve = Counter(groups.head(1)["x"].notna())
    newest = history.runs.groupby("notebook")["date"].max()
    series, steps, outliers = [], [], []
    for key, rows in groups:
        about = dict(zip(SERIES, key, strict=True))
        about["name"] = case_name(SimpleNamespace(**about))
        measured = rows["value"].to_numpy()
        own = rows if (is_number := np.isfinite(measured)).all() else rows[is_number]
        series.append(about | {"runs": len(own), "latest": measured[-1], "noise": np.nan})
        if len(own) < 2 * MIN_RUNS:
            continue
        found = segment(measured[is_number], history.period.tolerance)
        series[-1]["noise"] = found.noise
        if not (found.steps or found.outliers):
            continue
        # The headline metrics get half of the error rate, however many points the curves have.
        tests = len(is_curve) * is_curve[pd.notna(about["x"])]
        pause = newest[about["notebook"]] - rows["date"].iloc[-1]
        is_current = pause <= max(_MIN_PAUSE, MIN_RUNS * own["date"].diff().median())
        for step in (step for step in found.steps if step.p_value * tests <= _POSSIBLE_ALPHA):
            status = "ended" if step.has_returned else "lasting" if is_current else "discontinued"
            row = about | {"before": step.before, "after": step.after, "status": status}
            row["verdict"] = _verdict(step.before, step.after, about["better"])
            row["is_significant"] = step.p_value * tests <= _ALPHA
            row["starts"] = {own["command"].iloc[at]: at for at in step.plausible}
            steps.append(row | {"own": own, "command": own["command"].iloc[step.position]})
        for at, (usual, p_value) in found.outliers.items():
            is_latest = is_current and all(n in found.outliers for n in range(at, len(own)))
            if p_value * tests * (1 if is_latest else len(own)) <= _ALPHA:
                row = about | own.iloc[at].to_dict() | {"usual": usual, "is_latest": is_latest}
                outliers.append(row | {"verdict": _verdict(usual, row["value"], about["better"])})
    changes = pd.DataFrame(_aligned(steps), columns=[*_CHANGE, "is_significant"])
    changes = changes.astype({"before": float, "after": float, "is_significant": bool})
    changes["date"] = pd.to_datetime(changes["date"], utc=True)
    changes["ratio"] = changes["after"] / changes["before"]
    changes = changes.sort_values("date", kind="stable", ignore_index=True)
    # A weaker change counts if it happened together with a significant one.
    is_real = changes.groupby(["command", "verdict", "status"])["is_significant"].transform("any")
    return Changes(
        history,
        pd.DataFrame(series, columns=[*SERIES, "name", "runs", "latest", "noise"]),
        changes.loc[is_real, _CHANGE].reset_index(drop=True),
        changes.loc[~is_real, _CHANGE].reset_index(drop=True),
        pd.DataFrame(outliers, columns=_OUTLIER).sort_values("date", ignore_index=True),
    )


def _verdict(before: float, after: float, better: str) -> str:
    return "better" if (after > before) == (better == "higher") else "worse"


def _aligned(steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Date each step. Noise moves some dates, so a step takes the most common date that fits it."""
    votes = Counter((step["verdict"], step["command"]) for step in steps)
    for step in steps:
        support = {it: (votes[step["verdict"], it], it == step["command"]) for it in step["starts"]}
        command = max(support, key=support.__getitem__)
        previous, first = (step["own"].iloc[step["starts"][command] + at] for at in (-1, 0))
        step |= {"date": first["date"], "run": first["run"], "previous_run": previous["run"]}
        step["command"] = command
    return steps
