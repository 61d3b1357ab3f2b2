"""The causes of lost time in a job, most costly first."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from rackbook.inputs.paths import natural
from rackbook.inputs.units import format_gb_s, format_size
from rackbook.nsight.analysis.bandwidth import SAME, layout
from rackbook.nsight.analysis.lateness import HELD_UP, LATE
from rackbook.nsight.analysis.profile import TIMES, Profile
from rackbook.nsight.findings.wording import cost, ms, ranks_on
from rackbook.prose import sentence
from rackbook.record.findings import Finding, Level

_NEGLIGIBLE_SHARE, _LARGE_SHARE = 0.01, 0.25  # of a step
_SLOW_PERCENT = 80  # of the baseline, which does not share the GPU with compute
_MAX_NODES = 5


class Cause(NamedTuple):
    cost_ns: float
    code: str
    headline: str  # a clause that the answer can reuse
    details: str
    subjects: tuple[object, ...] = ()
    is_fault: bool = False  # false for time that a healthy job also spends
    level: Level = "info"

    def finding(self) -> Finding:
        text = f"{sentence(self.headline)} {self.details}".strip()
        return Finding(self.level, self.code, text, self.subjects)


def ranked(profile: Profile, rates: pd.DataFrame) -> list[Cause]:
    if not profile.step_ns > 0:
        return []
    late = list(_late_ranks(profile)) or list(_held_up(profile))
    slow = list(_slow_collectives(profile, rates))
    # Ranks that are late together cost the time only once.
    explained = max((cause.cost_ns for cause in late), default=0) + sum(c.cost_ns for c in slow)
    found = [*late, *slow, _exposed(profile, explained), _idle(profile), *_copies(profile)]
    if profile.has_gaps:  # the time of a lost kernel looks like idle time
        found = [cause for cause in found if cause.code != "idle"]
    minimum = _NEGLIGIBLE_SHARE * profile.step_ns
    faults = [cause.cost_ns for cause in found if cause.is_fault and cause.cost_ns >= minimum]
    # Warnings are shown first, so any cause that costs more than a warning is a warning too.
    warn = min(faults + ([] if profile.on_cpu else [_LARGE_SHARE * profile.step_ns]), default=None)
    return [
        cause._replace(level="warning") if warn and cause.cost_ns >= warn else cause
        for cause in sorted(found, key=lambda cause: -cause.cost_ns)
        if cause.cost_ns >= minimum or cause.is_fault
    ]


def _with_verdict(profile: Profile, verdict: str) -> pd.DataFrame:
    """Each rank's most costly row. All its communicators wait for the same delay."""
    rows = profile.late[profile.late["verdict"] == verdict].fillna({"host": ""})
    return rows.sort_values("cost_ns", ascending=False).drop_duplicates("rank")


def _nodes(ranks: pd.DataFrame) -> list[str]:
    return sorted(set(ranks["host"]) - {""}, key=natural)


def _held_up(profile: Profile) -> Iterator[Cause]:
    """A delay that no late rank explains, for example because one node's links are slow."""
    if len(ranks := _with_verdict(profile, HELD_UP)):
        time = ranks["cost_ns"].iloc[0]
        headline = (
            f"{ranks_on(sorted(ranks['rank']), _nodes(ranks))} arrived late after spending longer "
            f"in another communicator, which costs {cost(profile, time)}"
        )
        details = "Check the links of that communicator, and its ranks that were not captured."
        yield Cause(time, "held-up", headline, details, is_fault=True)


def _late_ranks(profile: Profile) -> Iterator[Cause]:
    ranks = _with_verdict(profile, LATE)
    hosts = list(ranks["host"].unique())
    parts = [[host] for host in hosts] if len(hosts) <= _MAX_NODES else [hosts]
    for part in parts:
        own = ranks[ranks["host"].isin(part)]
        worst, numbers, nodes = own.iloc[0], sorted(own["rank"]), _nodes(own)
        several = len(numbers) > 1
        headline = (
            f"{ranks_on(numbers, nodes)} {'are' if several else 'is'} late, which costs the other "
            f"ranks {cost(profile, worst['cost_ns'])}"
        )
        details = (
            f"Rank {worst['rank']} caused {worst['late_in']:,} of the {worst['long_waits']:,} long "
            f"waits in its communicator, and typically arrived {ms(worst['behind_ns'])} after the "
            f"other ranks. {_why_late(profile, numbers, worst)}"
        )
        if several and nodes and profile.ranks["host"].isin(part).sum() == len(numbers):
            details += " All captured ranks there are late, so check the node itself."
        subjects = (*numbers, *nodes)
        yield Cause(worst["cost_ns"], "late-rank", headline, details, subjects, is_fault=True)


def _why_late(profile: Profile, late: list[int], worst: pd.Series) -> str:
    means = profile.steps.groupby("rank")[TIMES].mean()
    means["compute_ns"] += means["hidden_ns"]
    is_late = means.index.isin(late)
    # Compare within the communicator, because another pipeline stage does different work.
    group = profile.late.loc[profile.late["communicator"] == worst["communicator"], "rank"]
    peers = means[~is_late & means.index.isin(group)]
    more = (means[is_late].mean() - peers.median())[["compute_ns", "copies_ns", "idle_ns"]]
    if not more.max() > 0:
        return "Check what it does before these calls."
    device = "CPU" if profile.on_cpu else "GPU"
    wording = {
        "compute_ns": ("compute", f"its {device} clock speed, and whether it has more work"),
        "copies_ns": ("memory copy", "its PCIe link and NUMA binding"),
        "idle_ns": ("idle", "its data loader, logging and CPU binding"),
    }
    # Name every large part, because one long pause can outweigh a steady delay of another kind.
    sentences = []
    for part, extra in more[more >= more.max() / 3].sort_values(ascending=False).items():
        kind, remedy = wording[part]
        sentences.append(f"Its {kind} time is {ms(extra)} longer {profile.per}. Check {remedy}.")
    return " ".join(sentences)


def _slow_collectives(profile: Profile, rates: pd.DataFrame) -> Iterator[Cause]:
    slow = rates[rates["complete"] & (rates["percent_of_baseline"] < _SLOW_PERCENT)]
    remedy = (
        " If the baseline was measured on other nodes, repeat it on the job's nodes. Otherwise, "
        "check the job's NCCL settings and the work that runs at the same time."
    )
    groups = slow.groupby(["collective", "group_size", "nodes"], dropna=False, sort=False)
    for (collective, ranks, nodes), own in groups:
        exposed, excess = own[["exposed_cost_s", "excess_s"]].sum() * 1e9
        if excess < _NEGLIGIBLE_SHARE * profile.step_ns:
            continue
        worst = own.iloc[0]
        headline = (
            f"the {collective} calls of {layout(ranks, nodes)} are slower than the baseline, which "
            f"costs {cost(profile, exposed)}"
        )
        details = (
            f"At {format_size(worst['bytes'])}, their bus bandwidth without waiting is "
            f"{format_gb_s(worst['busbw_gb_s'])}, compared with "
            f"{format_gb_s(worst['baseline_busbw_gb_s'])} in the baseline."
        )
        if exposed < 0.9 * excess:
            details += (
                f" The calls lose another {ms(excess - exposed)} {profile.per}, but that time "
                "overlaps with compute and does not slow the job."
            )
        if worst["baseline"] != SAME:
            details += " The baseline's rank layout may differ, so the cost is a rough estimate."
        subjects = (collective, *own["bytes"])
        yield Cause(exposed, "slow-collective", headline, details + remedy, subjects, is_fault=True)
        remedy = ""


def _exposed(profile: Profile, explained_ns: float) -> Cause:
    launches = profile.matched.launches
    rest = max(0, profile.steps["exposed_ns"].mean() - explained_ns)
    headline = f"communication that does not overlap with compute costs {cost(profile, rest)}"
    details = "Overlap it with compute, or send less data."
    if explained_ns:
        headline += ", not counting late ranks and slow collectives"
    elif launches["wait_ns"].notna().any():
        waiting = ms(profile.per_step(launches, launches["exposed_wait_ns"]))
        if launches["complete"].mean() > 0.9:
            details = f"Of that, {waiting} is waiting for other ranks. {details}"
        else:
            details = f"Of that, about {waiting} is waiting for other captured ranks. {details}"
    return Cause(rest, "exposed-communication", headline, details)


def _idle(profile: Profile) -> Cause:
    time = profile.steps["idle_ns"].mean()
    if profile.on_cpu:
        headline = f"time outside PyTorch operators, such as in Python, costs {cost(profile, time)}"
        return Cause(time, "idle", headline, "")
    details = "Check the data loader. Launch fewer and larger kernels, or use CUDA graphs."
    syncs = profile.synchronising()
    # A synchronisation that is rare, or that finds the GPU already done, does not cause idle time.
    blocks = syncs["total_ns"] >= _NEGLIGIBLE_SHARE * profile.ranks["total_ns"].sum()
    if len(syncs := syncs[blocks & (syncs["count"] >= len(profile.steps))]):
        details = (
            f"The captures have {syncs['count'].iloc[0]:,} calls of {syncs['name'].iloc[0]}, and "
            "each empties the GPU's queue. Remove them where possible, and check the data loader."
        )
    headline = f"the GPU is idle, waiting for the host, for {cost(profile, time)}"
    return Cause(time, "idle", headline, details)


def _copies(profile: Profile) -> Iterator[Cause]:
    if len(copies := profile.summary("memory_time")):
        time = profile.steps["copies_ns"].mean()
        longest = copies["name"].iloc[0].strip("[]").removeprefix("CUDA ")
        headline = f"memory copies that do not overlap with kernels cost {cost(profile, time)}"
        details = f"Most copy time is in {longest}. Copy less data, or use a separate stream."
        yield Cause(time, "memory-copies", headline, details)
