"""Reduce a rank's trace to what the report needs, so that its events can be discarded."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rackbook.nsight.analysis import steps
from rackbook.nsight.analysis.activity import CATEGORIES, Activity
from rackbook.nsight.analysis.tally import Tally
from rackbook.nsight.readers.names import without_numbers, without_serial
from rackbook.nsight.readers.trace import Damage, Events, Ints, Mask, Trace, ints

# The kinds of summary, each with the unit of its values.
KINDS = {
    "kernels": "ns",
    "step_kernels": "ns",  # these three have only the events within intact steps
    "step_api": "ns",
    "step_ranges": "ns",
    "kernel_pace": "ns",  # from each launch of a kernel to its next
    "graphs": "ns",
    "cuda_api": "ns",
    "memory_time": "ns",
    "memory_size": "bytes",
    "ranges": "ns",
    "grouped_ranges": "ns",  # without the serial numbers that PyTorch adds to the names
}
_MAP_BINS, _TIMELINE_BINS, _TIMELINE_STEPS = 400, 1500, 5
_LONGEST_SYNCS = 50  # as in nsys's cuda_api_sync rule


class Strip(NamedTuple):
    """The share of each category in equal intervals of time."""

    start: int
    end: int
    shares: NDArray[np.float16]


@dataclass(frozen=True, kw_only=True)
class Digest:
    """What is kept of one rank's trace. Times are nanoseconds since the epoch."""

    about: dict[str, Any]
    rank_hints: dict[str, int]
    is_rank: bool
    steps: Ints  # one row per step: its start, then the time per category
    intact: Mask  # the steps that lost no event
    damage: Damage
    diagnostics: Sequence[str]
    calls: pd.DataFrame
    syncs: list[tuple[str, int, int]]
    whole: Strip | None
    excerpt: Strip | None
    sampled: dict[str, pd.DataFrame]

    def without_steps(self) -> "Digest":
        calls = self.calls.assign(step=-1)
        return replace(
            self, steps=self.steps[:0], intact=self.intact[:0], calls=calls, excerpt=None
        )

    @property
    def counted(self) -> Mask:
        return _counted(self.intact)


def _counted(intact: Mask) -> Mask:
    """Select the intact steps for the results. If every step lost events, select all steps."""
    return intact | ~intact.any()


def _times(events: Events) -> Tally:
    return Tally(events.label, events.name, events.duration)


def reduce(
    trace: Trace, step: str | None, patterns: Sequence[str]
) -> tuple[Digest, dict[str, Tally]]:
    activity, kernels, zero = Activity(trace, patterns), trace.kernels, trace.zero_ns
    edges, found_by, mark, host_edges = steps.find(trace, activity.span, step)
    counted = _counted(intact := _intact(trace, edges))
    middle = max(0, (len(edges) - 1 - _TIMELINE_STEPS) // 2)
    synchronising = trace.api[trace.api.named(lambda name: "Synchronize" in name)]
    longest = synchronising[np.argsort(-synchronising.duration)[:_LONGEST_SYNCS]]
    split = activity.split(activity.span).sum(axis=0)
    digest = Digest(
        about={
            "host": trace.host,
            "pid": trace.pid,
            "device": trace.device,
            "source": trace.source,
            "world_size": trace.world_size,
            "steps_by": found_by,
            "step_mark": mark,
            "communication_kernels": activity.communication_kernels,
            "total_ns": int(split.sum()),
            **{f"{name}_ns": int(time) for name, time in zip(CATEGORIES, split, strict=True)},
        },
        rank_hints=trace.rank_hints,
        is_rank=trace.is_rank,
        steps=np.column_stack([edges[:-1] + zero, activity.split(edges)]),
        intact=intact,
        damage=trace.damage,
        diagnostics=trace.diagnostics,
        calls=_calls_with_exposure(trace, activity, edges, counted),
        syncs=[
            (longest.names[name], int(start + zero), int(time))
            for name, start, time in zip(longest.name, longest.start, longest.duration, strict=True)
        ],
        whole=_strip(activity, activity.span, _MAP_BINS, zero),
        excerpt=_strip(
            activity, edges[middle : middle + _TIMELINE_STEPS + 1], _TIMELINE_BINS, zero
        ),
        sampled=trace.sampled,
    )
    ranges = trace.ranges if trace.owns_host else Events()

    def in_steps(events: Events, edges: Ints | None) -> Events:
        return events if edges is None else events[step_of(events.start, edges, counted) >= 0]

    tallies = {
        "kernels": _times(kernels),
        "step_kernels": _times(in_steps(kernels.only(), edges)),
        "step_api": _times(in_steps(trace.api, host_edges)),
        "step_ranges": _times(in_steps(ranges, host_edges).renamed(without_numbers)),
        "kernel_pace": _pace(kernels),
        "graphs": _times(trace.graphs),
        "cuda_api": _times(trace.api),
        "memory_time": _times(trace.copies),
        "memory_size": Tally(trace.copies.label, trace.copies.name, trace.copies.column("bytes")),
        "ranges": _times(ranges),
        "grouped_ranges": _times(ranges.renamed(without_serial)),
    }
    return digest, tallies


def with_consistent_steps(ranks: dict[int, Digest]) -> dict[int, Digest]:
    """Remove the steps of ranks whose steps are not comparable with the others'.

    A job may mark its steps on one rank only, and the cycle inferred on another rank may be just
    one layer.
    """
    found = {rank: own.about["steps_by"] for rank, own in ranks.items() if len(own.steps)}
    best = min(found.values(), key=steps.METHODS.index, default=None)
    kept = [rank for rank, way in found.items() if way == best]
    if best == "kernel":
        times = [np.median(ranks[rank].steps[:, 1:].sum(axis=1)) for rank in kept]
        usual = statistics.median_high(times)
        kept = [rank for rank, time in zip(kept, times, strict=True) if 2 / 3 < time / usual < 1.5]
    others = found.keys() - kept
    return {rank: own.without_steps() if rank in others else own for rank, own in ranks.items()}


def step_of(starts: Ints, edges: Ints, counted: Mask) -> Ints:
    """The step in which each event starts, or -1 if that is not a `counted` step."""
    numbers = np.r_[-1, np.where(counted, np.arange(len(counted)), -1), -1]
    return np.asarray(numbers[np.searchsorted(edges, starts, side="right")])


def _intact(trace: Trace, edges: Ints) -> Mask:
    """A lost kernel would count as idle time, and a lost marker would join two steps."""
    lengths = np.diff(edges)
    damaged = step_of(trace.damage.beside, edges, np.ones(len(lengths), bool))
    intact = ~np.isin(np.arange(len(lengths)), damaged)
    if "ranges" in trace.damage.impossible and len(lengths):
        intact &= lengths < 1.5 * np.median(lengths)
    return intact


def _pace(kernels: Events) -> Tally:
    order = np.argsort(kernels.start, kind="stable")
    small = kernels.name[order].astype(np.min_scalar_type(len(kernels.names)))  # sorts by radix
    order = order[np.argsort(small, kind="stable")]
    name, start = kernels.name[order], kernels.start[order]
    again = name[1:] == name[:-1]
    return Tally(kernels.label, name[1:][again], np.diff(start)[again])


def _calls_with_exposure(
    trace: Trace, activity: Activity, edges: Ints, counted: Mask
) -> pd.DataFrame:
    """The collective calls, each with the step and the exposed time of its kernel."""
    calls = trace.calls
    launch, start = calls["launch"].to_numpy(), calls["kernel_start_ns"].to_numpy()
    _, first, each = np.unique(launch, return_index=True, return_inverse=True)
    end = start + calls["kernel_ns"].to_numpy()
    columns = {name: calls[name].to_numpy() for name in calls if name != "device"}
    columns |= {
        name: own[each] for name, own in activity.exposure(start[first], end[first]).items()
    }
    columns["start_ns"] = columns["start_ns"] + trace.zero_ns
    columns["kernel_start_ns"] = start + trace.zero_ns
    step = np.where(launch >= 0, step_of(start, edges, counted), -1)
    return pd.DataFrame(columns | {"step": step})


def _strip(activity: Activity, span: Ints, bins: int, zero: int) -> Strip | None:
    if len(span) < 2 or span[-1] <= span[0]:
        return None
    edges = span[0] + ints(np.linspace(0, span[-1] - span[0], bins + 1))
    shares = activity.split(edges) / np.diff(edges).clip(1)[:, None]
    return Strip(int(span[0] + zero), int(span[-1] + zero), shares.astype(np.float16))
