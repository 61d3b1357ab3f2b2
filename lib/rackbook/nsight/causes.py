"""What costs the job time, the dearest first."""

from collections.abc import Iterator
from typing import NamedTuple

import pandas as pd

from rackbook.inputs.paths import natural
from rackbook.inputs.units import format_number, format_size, format_time
from rackbook.nsight import names
from rackbook.nsight.baseline import SAME, layout
from rackbook.nsight.lateness import HELD_UP, LATE
from rackbook.nsight.profile import TIMES, Profile
from rackbook.prose import listing
from rackbook.record.findings import Finding

_NEGLIGIBLE, _GRAVE = 0.01, 0.25  # of a step
_SLOW_PERCENT = 80  # of the baseline, which has the GPU to itself
_MOST_NODES = 5


class Cause(NamedTuple):
    cost_ns: float
    code: str
    text: str
    subjects: tuple[object, ...] = ()
    is_fault: bool = False  # and not merely a place where the time goes


def duration(nanoseconds: float) -> str:
    return format_time(nanoseconds / 1e3)


def ranked(profile: Profile, rates: pd.DataFrame) -> list[Finding]:
    if profile.steps.empty:
        return []
    late = list(_late_ranks(profile)) or list(_held_up(profile))
    slow = list(_slow_collectives(profile, rates))
    # Ranks that are late together cost the time once.
    explained = max((cause.cost_ns for cause in late), default=0) + sum(c.cost_ns for c in slow)
    found = [*late, *slow, *_categories(profile, explained)]
    least = _NEGLIGIBLE * profile.step_ns
    faults = [cause.cost_ns for cause in found if cause.is_fault and cause.cost_ns >= least]
    # Warnings are shown first, so whatever costs more than one of them is one too.
    grave = min(faults + ([] if profile.on_cpu else [_GRAVE * profile.step_ns]), default=None)
    return [
        Finding("warning" if grave and cost >= grave else "info", code, text, subjects)
        for cost, code, text, subjects, is_fault in sorted(found, key=lambda c: -c.cost_ns)
        if cost >= least or is_fault
    ]


def _cost(profile: Profile, nanoseconds: float) -> str:
    return f"{duration(nanoseconds)} {profile.per} ({nanoseconds / profile.step_ns:.0%})"


def _judged(profile: Profile, verdict: str) -> pd.DataFrame:
    """The dearest row of each rank with this verdict. Its groups all wait for the one delay."""
    rows = profile.late[profile.late["verdict"] == verdict].fillna({"host": ""})
    return rows.sort_values("cost_ns", ascending=False).drop_duplicates("rank")


def _who(numbers: list[int], nodes: list[str]) -> str:
    where = f" on {listing(nodes)}" if nodes else ""
    return f"Rank{'s' * (len(numbers) > 1)} {listing(numbers, 8)}{where}"


def _nodes(ranks: pd.DataFrame) -> list[str]:
    return sorted(set(ranks["host"]) - {""}, key=natural)


def _held_up(profile: Profile) -> Iterator[Cause]:
    """A delay that no late rank explains, as where one node's own links are slow."""
    if len(ranks := _judged(profile, HELD_UP)):
        cost = ranks["cost_ns"].iloc[0]
        text = (
            f"{_who(sorted(ranks['rank']), _nodes(ranks))} came late to one group after a longer "
            f"time in another's calls, which costs {_cost(profile, cost)}. Suspect the links of "
            "that other group, or a member of it that was not captured."
        )
        yield Cause(cost, "held-up", text, is_fault=True)


def _late_ranks(profile: Profile) -> Iterator[Cause]:
    ranks = _judged(profile, LATE)
    hosts = list(ranks["host"].unique())
    parts = [[host] for host in hosts] if len(hosts) <= _MOST_NODES else [hosts]
    for part in parts:
        own = ranks[ranks["host"].isin(part)]
        worst, numbers, nodes = own.iloc[0], sorted(own["rank"]), _nodes(own)
        whole_node = numbers[1:] and profile.ranks["host"].isin(part).sum() == len(numbers)
        text = (
            f"{_who(numbers, nodes)} {'are' if numbers[1:] else 'is'} late, which costs the others "
            f"{_cost(profile, worst['cost_ns'])}. {'The worst' if numbers[1:] else 'It'} causes "
            f"{worst['late_in']:,} of the {worst['long_waits']:,} long waits in its group, coming "
            f"{duration(worst['behind_ns'])} behind. {_why_late(profile, numbers, worst)}"
        )
        if whole_node and nodes:
            text += " Every captured rank there is late: suspect the node."
        yield Cause(worst["cost_ns"], "late-rank", text, (*numbers, *nodes), is_fault=True)


def _why_late(profile: Profile, late: list[int], worst: pd.Series) -> str:
    means = profile.steps.groupby("rank")[TIMES].mean()
    means["compute_ns"] += means["hidden_ns"]
    is_late = means.index.isin(late)
    # Against its own group: another pipeline stage has other work.
    group = profile.late.loc[profile.late["communicator"] == worst["communicator"], "rank"]
    peers = means[~is_late & means.index.isin(group)]
    more = (means[is_late].mean() - peers.median())[["compute_ns", "copies_ns", "idle_ns"]]
    if not more.max() > 0:
        return "Look at what it does before these calls."
    device = "CPU" if profile.on_cpu else "GPU"
    wording = {
        "compute_ns": ("computes", f"check the {device}'s clocks, and whether it has more work"),
        "copies_ns": ("copies memory", "check its PCIe link and NUMA binding"),
        "idle_ns": ("stands idle", "check its data loader, its logging and its CPU binding"),
    }
    sentences = []
    # Each large part is named, since one long pause can outweigh a steady delay of another kind.
    for part, extra in more[more >= more.max() / 3].sort_values(ascending=False).items():
        does, remedy = wording[part]
        sentences.append(f"It {does} {duration(extra)} longer than the others: {remedy}.")
    return " ".join(sentences)


def _slow_collectives(profile: Profile, rates: pd.DataFrame) -> Iterator[Cause]:
    slow = rates[rates["complete"] & (rates["percent_of_baseline"] < _SLOW_PERCENT)]
    remedy = (
        " If the baseline is from other nodes, measure these. Else suspect the job's "
        "settings, or the work that runs beside the calls."
    )
    groups = slow.groupby(["collective", "group_size", "nodes"], dropna=False, sort=False)
    for (collective, ranks, nodes), own in groups:
        cost, excess = own[["exposed_cost_s", "excess_s"]].sum() * 1e9
        if excess < _NEGLIGIBLE * profile.step_ns:
            continue
        worst = own.iloc[0]
        text = f"{collective} ({layout(ranks, nodes)}) is slower than the baseline, which costs "
        text += _cost(profile, cost)
        text += f", with {duration(excess - cost)} more behind compute" * int(cost < 0.9 * excess)
        text += f". At {format_size(worst['bytes'])}, with waiting left out, its bus bandwidth is "
        text += f"{format_number(worst['busbw_gb_s'])} GB/s against "
        text += f"{format_number(worst['baseline_busbw_gb_s'])}."
        if worst["baseline"] != SAME:
            text += " The baseline's layout may differ, so the cost is only a guide."
        subjects = (collective, *own["bytes"])
        yield Cause(cost, "slow-collective", text + remedy, subjects, is_fault=True)
        remedy = ""


def _categories(profile: Profile, explained_ns: float) -> Iterator[Cause]:
    mean, launches = profile.steps[TIMES].mean(), profile.matched.launches
    rest = max(0, mean["exposed_ns"] - explained_ns)
    text = f"Communication that no compute hides costs {_cost(profile, rest)}"
    text += ", besides what is put down to late ranks and slow calls." if explained_ns else "."
    if launches["wait_ns"].notna().any() and not explained_ns:
        waiting = launches["exposed_wait_ns"][launches["step"] >= 0].sum() / len(profile.steps)
        sure = launches["complete"].mean() > 0.9
        text += f" Of that, {'' if sure else 'about '}{duration(waiting)} is waiting for other "
        text += "ranks." if sure else "captured ranks."
    text += " Overlap it with compute, or send less."
    yield Cause(rest, "exposed-communication", text)

    if profile.on_cpu:
        text = f"Time in no operator, such as in Python, costs {_cost(profile, mean['idle_ns'])}."
    else:
        text = f"The GPU stands idle for {_cost(profile, mean['idle_ns'])}, waiting for the host."
        syncs = profile.synchronising()
        # One that is rare, or that finds the GPU done already, is not why it stands idle.
        blocks = syncs["total_ns"] >= _NEGLIGIBLE * profile.ranks["total_ns"].sum()
        if len(syncs := syncs[blocks & (syncs["count"] >= len(profile.steps))]):
            text += f" The capture has {syncs['count'].iloc[0]:,} × {syncs['name'].iloc[0]}, and "
            text += "each empties the GPU's queue. Remove those you can, and check the data loader."
        else:
            text += " Check the data loader, and launch fewer, larger kernels or CUDA graphs."
    yield Cause(mean["idle_ns"], "idle", text)

    if len(copies := profile.summary("memory_time")):
        most = copies["name"].iloc[0].strip("[]").removeprefix("CUDA ")
        text = f"Memory copies that nothing hides cost {_cost(profile, mean['copies_ns'])}. The "
        text += f"longest in all is {most}. Copy less, or on a stream of its own."
        yield Cause(mean["copies_ns"], "memory-copies", text)


def time_split(profile: Profile) -> Iterator[Finding]:
    """The answer in one sentence."""
    if profile.steps.empty:
        return
    share = profile.steps[TIMES].mean() / profile.step_ns
    what = "The work spans" if profile.period == "capture" else f"A {profile.period} takes"
    text = f"{what} {duration(profile.step_ns)}"
    if abs((median := profile.steps["total_ns"].median()) / profile.step_ns - 1) > 0.2:
        text += f" on average, and the median one {duration(median)}"
    text += (
        f" ({profile.label}): {share['compute_ns']:.0%} compute alone, {share['hidden_ns']:.0%} "
        f"compute with communication behind it, {share['exposed_ns']:.0%} exposed communication, "
        f"{share['copies_ns']:.0%} copies and {share['idle_ns']:.0%} idle."
    )
    for name, time in profile.step_kernels["total_ns"].items():
        if not names.is_communication(name):
            text += f" The most compute is in {names.short(name)}, {duration(time)} {profile.per}."
            break
    yield Finding("info", "time-split", text)
