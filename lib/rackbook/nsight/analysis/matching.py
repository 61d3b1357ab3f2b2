"""Match each collective call across ranks, to separate its waiting time from its transfer time.

The kernels of one collective end together, whenever each started. The shortest kernel belongs to
the last rank to arrive, and its duration is the transfer time. Only durations are compared, so the
clocks of the nodes do not have to agree.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rackbook.inputs.nccl_conventions import ROOTED
from rackbook.nsight.analysis.activity import exposed_end
from rackbook.nsight.analysis.numbering import REPEATED
from rackbook.nsight.readers import names
from rackbook.nsight.readers.trace import Ints, Mask

Floats = NDArray[np.float64]

UNNAMED = "unnamed"  # for calls that do not name their communicator
_MAX_SHIFT = 64  # calls, on either side of the alignment that the clocks suggest
_PROBES = 64
_SLACK_NS, _DRIFT = 50_000, 5e-5
_MAX_UNNAMED_SKEW_NS = 10_000_000
_MIN_AGREEMENT = 0.7  # share of two ranks' calls that must agree to count as the same calls


class Matched(NamedTuple):
    launches: pd.DataFrame  # one row for each rank and collective kernel
    clocks: dict[int, int]  # how far each rank's clock is ahead, in nanoseconds


class CallSequence(NamedTuple):
    """One rank's calls on one communicator, in order. Times are NaN where a kernel is missing."""

    kind: Ints
    start: Floats
    end: Floats
    rooted: Mask


def group_sizes(calls: pd.DataFrame, ranks: pd.DataFrame, given: int | None) -> pd.Series:
    """Each call's communicator size: as recorded, or counted if all ranks were captured."""
    groups = calls.groupby("communicator", observed=True)
    sizes = calls["group_size"].fillna(groups["group_size"].transform("max"))
    world = set(ranks["world_size"].fillna(0))
    if world == {len(ranks)} and set(ranks["rank"]) == set(range(len(ranks))):
        together = calls[~_operations(calls).isin(names.POINT_TO_POINT)]
        members = together.groupby("communicator", observed=True)["rank"].nunique()
        counted = calls["communicator"].astype(object).map(members.to_dict()).astype(float)
        sizes = sizes.fillna(counted.where(counted > 1))
    return sizes.fillna(given) if given else sizes


def _operations(calls: pd.DataFrame) -> pd.Series:
    return calls["collective"].map(names.operation).astype("category")


def launches_of(calls: pd.DataFrame) -> pd.DataFrame:
    """Merge grouped calls into the one collective that they form, sized as in nccl-tests."""
    operation = _operations(calls)
    sends, receives = operation == "send", operation == "recv"
    size = calls["bytes"] * calls["group_size"].where(calls["is_share"], 1)
    alone = -1 - np.arange(len(calls))
    again = calls.duplicated(["rank", "launch", "collective", "peer"]) & calls["peer"].notna()
    parts = pd.DataFrame(
        {
            "calls": 1,
            "sends": sends,
            "receives": receives,
            "again": again,
            "unsized": size.isna(),
            "out": size.mask(receives, 0),
            "in": size.where(receives, 0),
            "recorded": calls["bytes"],
        }
    )
    key = calls.groupby(["rank", calls["launch"].where(calls["launch"] >= 0, alone)], sort=False)
    key = key.ngroup()
    sums = parts.groupby(key).sum().reset_index(drop=True)
    first = ~key.duplicated()
    rows = calls[first].reset_index(drop=True)

    kind = operation[first].astype(object).reset_index(drop=True)
    kind[(operation.cat.codes.groupby(key).nunique() > 1).to_numpy()] = "mixed"
    kind[sums["sends"] + sums["receives"] == sums["calls"]] = "sendrecv"
    # PyTorch builds its all-to-all from a send to every rank and a receive from every rank.
    exchange = (kind == "sendrecv") & (sums["sends"] == sums["receives"]) & (sums["sends"] > 1)
    exchange &= sums["again"] == 0  # a ring may send its keys and values to one neighbour
    kind[exchange & (sums["sends"] == rows["group_size"])] = "alltoall"
    return rows.drop(columns=["collective", "peer", "is_share", "host_ns"]).assign(
        communicator=rows["communicator"].astype(object).fillna(UNNAMED).astype("category"),
        operation=kind.astype("category"),
        bytes=sums[["out", "in"]].max(axis=1).mask(sums["unsized"] > 0),
        recorded_bytes=sums["recorded"].mask(rows["bytes"].isna()),
        of_all=~kind.isin(["sendrecv", "other"]) | (exchange & rows["group_size"].isna()),
    )


def match(calls: pd.DataFrame, ranks: pd.DataFrame) -> Matched:
    rows = launches_of(calls)
    call, clocks = np.arange(len(rows)), dict[int, int]()
    whole = np.zeros(len(rows), bool)
    if not (ranks["numbered_by"] == REPEATED).any():  # otherwise they are from several jobs
        groups = [group for _, group in rows[rows["of_all"]].groupby("communicator", observed=True)]
        world = max(rows["rank"].nunique(), ranks["world_size"].fillna(0).max())
        groups = [group for group in groups if not _mixes_groups(group, world)]
        for group in sorted(groups, key=lambda group: -group["rank"].nunique()):
            call[group.index], ahead = _align(group)
            known = next((rank for rank in ahead if rank in clocks), None)
            base = 0 if known is None else clocks[known] - ahead[known]
            clocks = {rank: base + time for rank, time in ahead.items()} | clocks
            whole[group.index] = _is_complete(group)

    hosts = ranks.set_index("rank")["host"]
    rows = rows.assign(call=call, host=rows["rank"].map(hosts).astype("category"))
    rows = rows.assign(complete=whole)[rows["launch"] >= 0]
    same = rows.groupby("call")
    members, transfer = same["rank"].transform("size"), same["kernel_ns"].transform("min")
    rows = rows.assign(
        members=members,
        complete=rows["complete"] & (members == rows["group_size"]),
        nodes=same["host"].transform("nunique"),
        bytes=same["bytes"].transform("mean").round(),  # all-to-all sizes differ by rank
        transfer_ns=transfer,
        wait_ns=(rows["kernel_ns"] - transfer).where(members > 1),
    )
    rows["exposed_wait_ns"] = (rows["exposed_ns"] - exposed_end(rows, transfer)).where(members > 1)
    return Matched(rows.drop(columns="launch").reset_index(drop=True), clocks)


def _mixes_groups(group: pd.DataFrame, world: int) -> bool:
    """Whether calls that name no communicator may come from several groups of this size."""
    return bool(group["communicator"].iloc[0] == UNNAMED and group["group_size"].max() < world)


def _is_complete(group: pd.DataFrame) -> bool:
    """Whether every rank of the communicator was captured."""
    members, sizes = set(group["rank"]), set(group["group_size"].fillna(0))
    named = group["communicator"].iloc[0] != UNNAMED
    return sizes == {len(members)} and (named or members == set(range(len(members))))


def _align(group: pd.DataFrame) -> tuple[Ints, dict[int, int]]:
    """For each row, the index of the same call on the rank with the most calls, or its own."""
    timed = group["launch"] >= 0
    start = (group["kernel_start_ns"] - group["kernel_start_ns"].max()).where(timed)
    size = group["recorded_bytes"].mask(group["operation"].isin(["alltoall", "sendrecv"]))
    kind = group.groupby(["operation", size.fillna(-1)], observed=True).ngroup()
    columns = (kind, start, start + group["kernel_ns"], group["operation"].isin(ROOTED))
    arrays = [column.to_numpy() for column in columns]
    places = group.groupby("rank").indices
    runs = {rank: CallSequence(*(array[own] for array in arrays)) for rank, own in places.items()}
    leader = max(runs, key=lambda rank: np.isfinite(runs[rank].end).sum())
    index = group.index.to_numpy()
    call, ahead = index.copy(), {int(leader): 0}
    # If nothing shows that these ranks form one group, their clocks must also agree.
    needs_same_clock = group["communicator"].iloc[0] == UNNAMED and group["group_size"].isna().any()
    for rank, run in runs.items():
        found = rank != leader and pair(runs[leader], run)
        if found and not (needs_same_clock and abs(found[2]) > _MAX_UNNAMED_SKEW_NS):
            theirs, ours, ahead[int(rank)] = found
            call[places[rank][ours]] = index[places[leader][theirs]]
    return call, ahead


def pair(a: CallSequence, b: CallSequence) -> tuple[Ints, Ints, int] | None:
    """The indices of the same calls in two sequences, and how far b's clock is ahead."""
    if (shift := _shift(a, b)) is None:
        return None
    ours = np.arange(max(0, -shift), min(len(b.kind), len(a.kind) - shift))
    ours = ours[np.isfinite(b.end[ours] - a.end[ours + shift])]
    theirs = ours + shift
    ahead = np.median(b.end[ours] - a.end[theirs])
    slack = _SLACK_NS + _DRIFT * np.ptp(b.end[ours])
    began = np.maximum(a.start[theirs], b.start[ours] - ahead)
    ended = np.minimum(a.end[theirs], b.end[ours] - ahead)
    # A root may finish before the others start. In other calls, all ranks run at the same time.
    same = (a.kind[theirs] == b.kind[ours]) & ((began <= ended + slack) | b.rooted[ours])
    return (theirs[same], ours[same], int(ahead)) if same.mean() >= _MIN_AGREEMENT else None


def _shift(a: CallSequence, b: CallSequence) -> int | None:
    """Find `shift` such that call i of b is call i + shift of a. Captures start at different calls.

    With the correct shift, the distance between the ends of paired calls stays constant. If several
    shifts do about equally well, as in a very regular job, the clocks decide.
    """
    timed = np.flatnonzero(np.isfinite(b.end))
    if not len(timed):
        return None
    middle = timed[len(timed) // 2]
    near = int(np.nanargmin(abs(a.end - b.end[middle]))) - middle
    shifts = np.unique(
        np.r_[near - _MAX_SHIFT : near + _MAX_SHIFT + 1, 0, len(a.kind) - len(b.kind)]
    )
    first, last = (-shifts).clip(0), np.minimum(len(b.kind), len(a.kind) - shifts)
    shorter = min(len(a.kind), len(b.kind))
    least = min(max(min(shorter, 4), shorter // 2), _PROBES)
    shifts, first, last = (column[last - first >= least] for column in (shifts, first, last))
    ours = np.linspace(first, last - 1, least, axis=1).round().astype(np.int64)
    theirs = ours + shifts[:, None]
    apart = np.ma.masked_invalid(b.end[ours] - a.end[theirs])
    agreeing = (a.kind[theirs] == b.kind[ours]).mean(axis=1) * (apart.count(axis=1) > 0)
    if not (likely := agreeing >= max(_MIN_AGREEMENT, agreeing.max(initial=0) - 0.1)).any():
        return None
    scatter = abs(np.diff(apart, axis=1)).sum(axis=1).filled(0) / least
    likely &= scatter <= 4 * scatter[likely].min() + 1000
    return int(shifts[likely][abs(apart.mean(axis=1))[likely].argmin()])
