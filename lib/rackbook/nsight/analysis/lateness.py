"""Find the ranks that others wait for. Being last once proves nothing: some rank always is."""

from typing import Any

import numpy as np
import pandas as pd

from rackbook.inputs.nccl_conventions import ROOTED
from rackbook.nsight.analysis.matching import Floats
from rackbook.nsight.readers.trace import Mask

LATE, HELD_UP, CLEAR = "late", "late, after longer in other calls", "not shown to be late"

COLUMNS = {
    "communicator": "string",
    "rank": "int64",
    "host": "string",
    "verdict": "string",
    "calls": "int64",
    "long_waits": "int64",  # this communicator's calls in which the median rank waited long
    "late_in": "int64",  # the long waits in which this rank arrived late
    "behind_ns": "float64",  # its median delay in those calls, after the median of the other ranks
    "cost_ns": "float64",  # the other ranks' exposed waiting for it, per step
}
_FALSE_ALARMS = 0.01  # the highest rate per job, if ranks are last at random
_LATE_RATE = 0.95  # how often a late rank is assumed to be late in the longest waits
_MIN_CALLS = 4
_ONE_SIDED = 0.75  # of a late rank's delays must remain after subtracting its own waiting
# The smallest total delay, as a share of the time that the calls span. CPU ranks share their cores,
# so they always differ somewhat.
_MIN_SHARE, _MIN_SHARE_ON_CPU = 0.02, 0.15


def judge(launches: pd.DataFrame, steps: pd.DataFrame, *, on_cpu: bool) -> pd.DataFrame:
    """A verdict for each rank of each communicator whose ranks were all captured."""
    # A root does not have to wait for other ranks, so its short kernel is no evidence.
    rooted = launches["operation"].isin(ROOTED)
    usable = launches[launches["complete"] & (launches["members"] > 1) & ~rooted]
    candidates = len(usable.drop_duplicates(["communicator", "rank"]))
    min_share = _MIN_SHARE_ON_CPU if on_cpu else _MIN_SHARE
    parts, unjoined = [pd.DataFrame(columns=list(COLUMNS))], _without_calls(launches, steps)
    for name, group in usable.groupby("communicator", observed=True):
        members = _evidence(group, steps, candidates, min_share)
        late = members["late"]
        elsewhere = _longer_elsewhere(group, launches, unjoined) if late.any() else 0
        is_held_up = elsewhere >= members["net_ns"] / 2
        members["verdict"] = np.select([late & is_held_up, late], [HELD_UP, LATE], CLEAR)
        parts.append(members.reset_index().assign(communicator=name)[list(COLUMNS)])
    table = pd.concat(parts).astype(COLUMNS)
    return table.sort_values(["verdict", "cost_ns"], ascending=[True, False], ignore_index=True)


def _evidence(
    group: pd.DataFrame, steps: pd.DataFrame, candidates: int, min_share: float
) -> pd.DataFrame:
    """The evidence that each rank of one communicator is late."""

    def grid(column: str) -> Any:
        return group.pivot(index="call", columns="rank", values=column).to_numpy()

    times = grid("kernel_ns").astype(float)
    calls, size = times.shape
    ordered = np.sort(times, axis=1)
    upper, lower = ordered[:, [size // 2]], ordered[:, [(size - 1) // 2]]
    behind = np.where(times < upper, upper, lower) - times  # the median of the other ranks
    gap = upper - ordered[:, :1]
    late = (behind > gap / 2) & (gap > 0)

    # One very long wait, as at start-up, must neither create evidence nor hide it.
    cap = np.sort(gap[:, 0])[-min(calls, _MIN_CALLS)]
    long = (gap >= cap / 4) & (gap > 0)
    capped = behind.clip(-cap, cap) * long
    net = capped.sum(axis=0)
    one_sided = net >= _ONE_SIDED * capped.clip(0).sum(axis=0)
    starts, trim = np.sort(grid("kernel_start_ns")[:, 0]), calls // 10
    span = (starts[-1 - trim] - starts[trim]) * calls / max(1, calls - 1 - 2 * trim)
    caused = late & long
    lasting = calls - 1 - caused[::-1].argmax(axis=0) - caused.argmax(axis=0) >= calls / 3
    consistent = _consistently_late(late, gap[:, 0], candidates)

    exposed = np.sort(grid("exposed_wait_ns"), axis=1)[:, [size // 2]]
    cost = np.minimum(behind.clip(0), exposed)
    counts = steps["rank"].value_counts().reindex(np.unique(group["rank"]), fill_value=0)
    if counts.any():  # count the steps of the rank that has the most
        cost = cost[grid("step")[:, counts.argmax()] >= 0] / counts.max()
    else:
        cost = cost.clip(max=cap) * steps["total_ns"].mean() / max(1, span)
    columns = {
        "host": group.groupby("rank")["host"].first(),
        "late": consistent & one_sided & lasting & (net >= min_share * span),
        "net_ns": net,
        "calls": calls,
        "long_waits": long.sum(),
        "late_in": caused.sum(axis=0),
        "behind_ns": pd.DataFrame(behind).where(caused).median().fillna(0).to_numpy(),
        "cost_ns": cost.sum(axis=0),
    }
    return pd.DataFrame(columns)


def _consistently_late(late: Mask, gap: Floats, candidates: int) -> Mask:
    """Which ranks are late more often than chance explains, in the calls with the longest waits.

    This is a sequential likelihood-ratio test. It starts at the longest wait, because a rank may be
    late only in the first call of each step. By Ville's inequality, the test may stop at any point.
    """
    late = late[np.argsort(-gap, kind="stable")]
    late = late[late.any(axis=1)]
    chance = late.mean(axis=1, keepdims=True)
    evidence = np.log(np.where(late, _LATE_RATE / chance, (1 - _LATE_RATE) / (1 - chance))).cumsum(
        axis=0
    )
    enough = evidence >= np.log(candidates / _FALSE_ALARMS)
    return np.asarray((enough & (late.cumsum(axis=0) >= _MIN_CALLS)).any(axis=0))


def _without_calls(launches: pd.DataFrame, steps: pd.DataFrame) -> pd.Series:
    """Each rank's exposed communication per step that belongs to no call, as in a CUDA graph."""
    exposed = steps.groupby("rank")["exposed_ns"]
    joined = launches[launches["step"] >= 0].groupby("rank")["exposed_ns"].sum()
    return (exposed.sum().sub(joined, fill_value=0) / exposed.size()).clip(lower=0)


def _longer_elsewhere(
    group: pd.DataFrame, launches: pd.DataFrame, unjoined: pd.Series
) -> pd.Series:
    """How much longer than its peers each rank spent in the calls of other communicators."""
    others = launches[launches["rank"].isin(group["rank"]) & ~launches.index.isin(group.index)]
    during = group.groupby("rank")["kernel_start_ns"].agg(["min", "max"])
    first, last = (others["rank"].map(during[edge]) for edge in ("min", "max"))
    others = others[others["kernel_start_ns"].between(first, last)]
    spent = others.groupby("rank")["exposed_ns"].sum().reindex(during.index, fill_value=0)
    steps = group[group["step"] >= 0].groupby("rank")["step"].nunique()
    spent = spent + (unjoined * steps).reindex(during.index).fillna(0)
    return spent - spent.quantile(0.5, interpolation="lower")
