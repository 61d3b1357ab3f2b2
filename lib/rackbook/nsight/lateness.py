"""Which rank the others wait for. Somebody is last in every call, so that alone proves nothing."""

from typing import Any

import numpy as np
import pandas as pd

from rackbook.inputs.nccl_conventions import ROOTED
from rackbook.nsight.matching import Floats
from rackbook.nsight.trace import Mask

LATE, HELD_UP, CLEAR = "late", "late, after longer in other calls", "not shown to be late"

COLUMNS = {
    "communicator": "string",
    "rank": "int64",
    "host": "string",
    "verdict": "string",
    "calls": "int64",
    "long_waits": "int64",  # the calls in which the usual rank waits long, for this communicator
    "late_in": "int64",  # those of them that this rank came late to
    "behind_ns": "float64",  # after the middle of the others, in the median one of those
    "cost_ns": "float64",  # a step: the others' waiting for it that no compute hid
}
_FALSE_ALARMS = 0.01  # at most, in a whole job whose ranks take turns at being last
_HABIT = 0.95  # how often a late rank is taken to be late, in the calls with the most waiting
_LEAST_CALLS = 4
_ONE_SIDED = 0.75  # of a late rank's delays must be left, once its own waiting is taken off
# Of the time that the calls span. CPU ranks share their cores, and are never quite equal.
_LEAST_SHARE, _LEAST_SHARE_ON_CPU = 0.02, 0.15


def judge(launches: pd.DataFrame, steps: pd.DataFrame, *, on_cpu: bool) -> pd.DataFrame:
    """A verdict on each member of each communicator whose members were all captured."""
    # A root need not wait for anybody, so a short kernel says nothing there.
    rooted = launches["operation"].isin(ROOTED)
    usable = launches[launches["complete"] & (launches["members"] > 1) & ~rooted]
    suspects = len(usable.drop_duplicates(["communicator", "rank"]))
    least = _LEAST_SHARE_ON_CPU if on_cpu else _LEAST_SHARE
    parts, unjoined = [pd.DataFrame(columns=list(COLUMNS))], _without_calls(launches, steps)
    for name, group in usable.groupby("communicator", observed=True):
        members = _members(group, steps, suspects, least)
        late = members["late"]
        elsewhere = _longer_elsewhere(group, launches, unjoined) if late.any() else 0
        excused = elsewhere >= members["net_ns"] / 2
        members["verdict"] = np.select([late & excused, late], [HELD_UP, LATE], CLEAR)
        parts.append(members.reset_index().assign(communicator=name)[list(COLUMNS)])
    table = pd.concat(parts).astype(COLUMNS)
    return table.sort_values(["verdict", "cost_ns"], ascending=[True, False], ignore_index=True)


def _members(group: pd.DataFrame, steps: pd.DataFrame, suspects: int, least: float) -> pd.DataFrame:
    """The case against each rank of one communicator."""

    def grid(column: str) -> Any:
        return group.pivot(index="call", columns="rank", values=column).to_numpy()

    times = grid("kernel_ns").astype(float)
    calls, size = times.shape
    ordered = np.sort(times, axis=1)
    upper, lower = ordered[:, [size // 2]], ordered[:, [(size - 1) // 2]]
    behind = np.where(times < upper, upper, lower) - times  # the middle of the other ranks
    gap = upper - ordered[:, :1]
    late = (behind > gap / 2) & (gap > 0)

    # One very long wait, as at start-up, must neither make a case nor hide one.
    cap = np.sort(gap[:, 0])[-min(calls, _LEAST_CALLS)]
    long = (gap >= cap / 4) & (gap > 0)
    tamed = behind.clip(-cap, cap) * long
    net = tamed.sum(axis=0)
    one_sided = net >= _ONE_SIDED * tamed.clip(0).sum(axis=0)
    starts, trim = np.sort(grid("kernel_start_ns")[:, 0]), calls // 10
    span = (starts[-1 - trim] - starts[trim]) * calls / max(1, calls - 1 - 2 * trim)
    caused = late & long
    lasting = calls - 1 - caused[::-1].argmax(axis=0) - caused.argmax(axis=0) >= calls / 3
    habitual = _habitual(late, gap[:, 0], suspects)

    exposed = np.sort(grid("exposed_wait_ns"), axis=1)[:, [size // 2]]
    cost = np.minimum(behind.clip(0), exposed)
    counts = steps["rank"].value_counts().reindex(np.unique(group["rank"]), fill_value=0)
    if counts.any():  # by the steps of the member that has the most
        cost = cost[grid("step")[:, counts.argmax()] >= 0] / counts.max()
    else:
        cost = cost.clip(max=cap) * steps["total_ns"].mean() / max(1, span)
    case = {
        "host": group.groupby("rank")["host"].first(),
        "late": habitual & one_sided & lasting & (net >= least * span),
        "net_ns": net,
        "calls": calls,
        "long_waits": long.sum(),
        "late_in": caused.sum(axis=0),
        "behind_ns": pd.DataFrame(behind).where(caused).median().fillna(0).to_numpy(),
        "cost_ns": cost.sum(axis=0),
    }
    return pd.DataFrame(case)


def _habitual(late: Mask, gap: Floats, suspects: int) -> Mask:
    """Which ranks are late too often for chance, in the calls with the most waiting.

    A sequential likelihood-ratio test, from the longest wait down, since a rank may be late for
    only the first call of each step. By Ville's inequality it may stop wherever it does best.
    """
    late = late[np.argsort(-gap, kind="stable")]
    late = late[late.any(axis=1)]
    chance = late.mean(axis=1, keepdims=True)
    evidence = np.log(np.where(late, _HABIT / chance, (1 - _HABIT) / (1 - chance))).cumsum(axis=0)
    enough = evidence >= np.log(suspects / _FALSE_ALARMS)
    return np.asarray((enough & (late.cumsum(axis=0) >= _LEAST_CALLS)).any(axis=0))


def _without_calls(launches: pd.DataFrame, steps: pd.DataFrame) -> pd.Series:
    """Each rank's exposed communication a step that no call accounts for, as in a CUDA graph."""
    exposed = steps.groupby("rank")["exposed_ns"]
    joined = launches[launches["step"] >= 0].groupby("rank")["exposed_ns"].sum()
    return (exposed.sum().sub(joined, fill_value=0) / exposed.size()).clip(lower=0)


def _longer_elsewhere(
    group: pd.DataFrame, launches: pd.DataFrame, unjoined: pd.Series
) -> pd.Series:
    """How much longer than its peers each rank spent in other calls, where it may be held up."""
    others = launches[launches["rank"].isin(group["rank"]) & ~launches.index.isin(group.index)]
    during = group.groupby("rank")["kernel_start_ns"].agg(["min", "max"])
    first, last = (others["rank"].map(during[edge]) for edge in ("min", "max"))
    others = others[others["kernel_start_ns"].between(first, last)]
    spent = others.groupby("rank")["exposed_ns"].sum().reindex(during.index, fill_value=0)
    steps = group[group["step"] >= 0].groupby("rank")["step"].nunique()
    spent = spent + (unjoined * steps).reindex(during.index).fillna(0)
    return spent - spent.quantile(0.5, interpolation="lower")
