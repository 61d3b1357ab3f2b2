"""The tables of a profile that are saved in the run folder."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from rackbook.nsight.analysis.activity import CATEGORIES
from rackbook.nsight.analysis.digest import KINDS
from rackbook.nsight.analysis.profile import Profile
from rackbook.nsight.readers import names

_SUMMARIES = [kind for kind in KINDS if not kind.startswith(("step_", "grouped_"))]
_MAP_BINS = 100
_MATCHED = ["call", "rank", "communicator", "group_size", "members", "complete", "operation"]
_MATCHED += ["bytes", "step", "kernel_start_ns", "kernel_ns", "transfer_ns", "wait_ns"]
_MATCHED += ["exposed_ns"]


def saved(profile: Profile) -> dict[str, Callable[[], pd.DataFrame]]:
    """A function that builds each table. Some tables are large, so they are built on demand."""
    return {
        **{kind: partial(_summary, profile, kind) for kind in _SUMMARIES},
        **{f"{kind}_by_rank": partial(_summary, profile, kind, True) for kind in _SUMMARIES},
        "sync": profile.synchronising,
        "sync_by_rank": partial(profile.synchronising, by_rank=True),
        "longest_syncs": partial(_longest_syncs, profile),
        "ranks": lambda: profile.ranks,
        "steps": lambda: profile.steps,
        "utilisation": partial(utilisation, profile),
        "gpu_metrics": partial(gpu_metrics, profile),
        "nic_metrics": partial(sampled, profile, "nic_metrics"),
        "messages": profile.messages,
        "nccl": partial(nccl_summary, profile),
        "nccl_by_rank": partial(nccl_summary, profile, "rank"),
        "matched": lambda: profile.matched.launches[_MATCHED],
        "lateness": lambda: profile.late,
    }


def _summary(profile: Profile, kind: str, by_rank: bool = False) -> pd.DataFrame:
    table = profile.summary("grouped_ranges" if kind == "ranges" else kind, by_rank=by_rank)
    if kind.startswith("kernel") and not by_rank:
        table["short_name"] = table["name"].map(names.short)
    return table


def _longest_syncs(profile: Profile) -> pd.DataFrame:
    rows = [(rank, *call) for rank, own in profile.digests.items() for call in own.syncs]
    return pd.DataFrame(rows, columns=["rank", "name", "start_ns", "time_ns"])


def nccl_summary(profile: Profile, *also_by: str) -> pd.DataFrame:
    """Per collective, the host time to enqueue its calls and the GPU time of its kernels."""
    calls = profile.calls
    sharing = calls.groupby(["rank", "launch"])["launch"].transform("size")
    calls = calls.assign(kernel_ns=calls["kernel_ns"] / sharing)
    groups = calls.groupby([*also_by, "collective"], observed=True)
    table = groups.agg(count=("rank", "size"), host_ns=("host_ns", "sum"))
    table["kernel_ns"] = groups["kernel_ns"].sum().round().astype("int64")
    table["bytes"] = groups["bytes"].sum(min_count=1).astype("Int64")
    return table.reset_index().astype({"collective": "string"})


def utilisation(profile: Profile) -> pd.DataFrame:
    """The percentage of each time interval that each rank spent computing and communicating."""
    clocks = profile.matched.clocks
    strips = {rank: own.whole for rank, own in profile.digests.items() if own.whole}
    starts = {rank: strip.start - clocks.get(rank, 0) for rank, strip in strips.items()}
    zero = min(starts.values(), default=0)
    end = max(
        (starts[r] - zero + strip.end - strip.start for r, strip in strips.items()), default=0
    )
    edges, parts = np.linspace(0, end, _MAP_BINS + 1), []
    for rank, strip in strips.items():
        own = starts[rank] - zero + np.linspace(0, strip.end - strip.start, len(strip.shares) + 1)
        shares = dict(zip(CATEGORIES, strip.shares.astype(float).T, strict=True))
        seen = np.diff(edges.clip(own[0], own[-1]))
        part = {"rank": rank, "time_s": edges[:-1] / 1e9}
        for name, other in (("compute", "compute"), ("communication", "exposed")):
            passed = np.r_[0, np.cumsum((shares[other] + shares["hidden"]) * np.diff(own))]
            busy = np.diff(np.interp(edges, own, passed)) / np.where(seen > 0, seen, np.nan)
            part[f"{name}_percent"] = (100 * busy).clip(0, 100).round(1)
        parts.append(pd.DataFrame(part))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def sampled(profile: Profile, name: str) -> pd.DataFrame:
    """The `gpu_metrics` or `nic_metrics` of every node."""
    parts = [
        own.sampled[name].assign(host=own.about["host"] or "")[["host", *own.sampled[name]]]
        for own in profile.digests.values()
        if name in own.sampled
    ]
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def gpu_metrics(profile: Profile) -> pd.DataFrame:
    """The mean and the peak of each sampled metric, on each GPU."""
    if (rows := sampled(profile, "gpu_metrics")).empty:
        return rows
    table = rows.groupby(["host", "gpu", "metric"]).agg(
        mean=("total", "sum"), peak=("peak", "max"), samples=("samples", "sum")
    )
    return table.assign(mean=table["mean"] / table["samples"]).reset_index()


def metrics(profiles: list[Profile]) -> pd.DataFrame:
    """The `metrics` table: the step time and its parts, with one value per launch."""
    rows = []
    for launch, profile in enumerate(profiles):
        case = profile.period + (" on CPU" if profile.on_cpu else "")
        mean, is_complete = profile.steps.mean(), not (profile.unread or profile.has_gaps)
        statistics = {
            "time_ms": mean["total_ns"],
            "compute_ms": mean["compute_ns"] + mean["hidden_ns"],
            "exposed_communication_ms": mean["exposed_ns"],
            "copies_ms": mean["copies_ns"],
            "idle_ms": mean["idle_ns"],
        }
        for metric, value in statistics.items() if len(profile.steps) else ():
            rows.append((case, metric, launch, value / 1e6, is_complete))
    table = pd.DataFrame(rows, columns=["case", "metric", "launch", "value", "complete"])
    return table.assign(unit="ms", better="lower")
