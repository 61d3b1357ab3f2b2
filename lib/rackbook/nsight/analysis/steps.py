"""Find where a rank's training steps begin on the GPU's timeline."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rackbook.nsight.readers import names
from rackbook.nsight.readers.trace import Events, Ints, Trace

_MARK = re.compile(
    r"(?:\w+:)?(?:profiler|global[ _]?|train(?:ing)?[ _]?)?(?:step|iter|iteration|batch)\W*_?\d*",
    re.IGNORECASE,
)
_AMBIGUOUS = re.compile(r"(?:\w+:)?(?:step|batch)[\W_]*", re.IGNORECASE)
_MAX_CANDIDATES = 60
METHODS = ("range", "kernel", "nothing")  # of finding steps, best first


class Steps(NamedTuple):
    edges: Ints
    found_by: str  # one of METHODS. With "nothing", the whole capture is one step.
    mark: str
    host_edges: Ints | None = None  # the same edges on the host's timeline


def find(trace: Trace, span: Ints, wanted: str | None) -> Steps:
    """Find steps by the range or kernel `wanted`, by common range names, or by a cycle."""
    for steps in _candidates(trace, span, wanted) if len(span) else ():
        if len(steps.edges) > 1:
            if steps.host_edges is None:
                return steps._replace(host_edges=_on_host(steps.edges, trace))
            return steps
    return Steps(span, "nothing", "")


def _candidates(trace: Trace, span: Ints, wanted: str | None) -> Iterator[Steps]:
    is_mark = trace.ranges.named(lambda name: wanted in name if wanted else _MARK.fullmatch(name))
    marks = trace.ranges[is_mark & (trace.ranges.more.get("is_open", 0) == 0)]
    if len(marks):
        # If an `iteration` contains the optimizer's `step`, use the longer range.
        family = marks.renamed(lambda name: re.sub(r"\W*\d+$", "", name))
        longest = int(np.bincount(family.name, family.duration).argmax())
        edges, host_edges = _on_gpu(marks := _outermost(family[family.name == longest]), trace)
        # A single short `step` is probably the optimizer's, and a `batch` the data loader's.
        is_ambiguous = len(marks) == 1 and _AMBIGUOUS.fullmatch(family.names[longest])
        if wanted or not is_ambiguous or np.diff(edges).sum() > np.ptp(span) / 2:
            yield Steps(edges, "range", family.names[longest], host_edges)
    if wanted:
        chosen = trace.kernels.named(lambda name: wanted in name)
        yield Steps(np.unique(trace.kernels.start[chosen]), "kernel", wanted)
    else:
        yield from _cycles(trace)


def _outermost(marks: Events) -> Events:
    """Sort the ranges, and drop those inside another, such as the optimizer's `step`."""
    marks = marks[np.lexsort([-marks.end, marks.start])]
    return marks[np.r_[True, marks.end[1:] > np.maximum.accumulate(marks.end)[:-1]]]


def _on_host(edges: Ints, trace: Trace) -> Ints:
    """The launch time of the kernel that starts at each edge."""
    launched = edges.copy()
    for work in (trace.kernels, trace.graphs):
        edge = np.searchsorted(edges, work.start).clip(max=len(edges) - 1)
        is_first = edges[edge] == work.start
        launched[edge[is_first]] = work.column("launched")[is_first]
    return np.maximum.accumulate(launched)


def _on_gpu(marks: Events, trace: Trace) -> tuple[Ints, Ints]:
    """The host runs ahead of the GPU, so a step begins with the first kernel launched in it."""
    work = (trace.kernels, trace.graphs)
    launched = np.concatenate([events.column("launched") for events in work])
    start = np.concatenate([events.start for events in work])
    end = np.concatenate([events.end for events in work])
    order = np.argsort(launched, kind="stable")
    launched, earliest = launched[order], np.minimum.accumulate(start[order][::-1])[::-1]
    first = np.searchsorted(launched, marks.start)
    used = first < np.r_[first[1:], np.searchsorted(launched, marks.end[-1])]
    marks, edges = marks[used], earliest[first[used]]
    # No later step ends the last one. It counts only if the ranges cover whole steps and it is not
    # much shorter than the others.
    period = np.diff(marks.start)
    whole = len(period) and np.median(marks.duration[:-1] / period) > 0.8
    if len(marks) == 1 or (whole and marks.duration[-1] > np.median(period) / 2):
        done = end[order[: np.searchsorted(launched, marks.end[-1])]].max()
        delay = int(np.median(edges - marks.start)) if len(period) else 0
        edges = np.r_[edges, max(done, marks.end[-1] + delay)]
    edges, kept = np.unique(edges, return_index=True)
    return edges, np.r_[marks.start, marks.end[-1:]][kept]


def _cycles(trace: Trace) -> Iterator[Steps]:
    """Candidates for a cycle, rarest first: events that repeat at a regular number of kernels."""
    kernels, calls = trace.kernels, trace.calls[trace.calls["launch"] >= 0]
    found = []
    for events in (kernels, trace.graphs):
        counts = np.bincount(events.name)
        rare = [at for at in np.argsort(counts, kind="stable") if counts[at] >= 3]
        for at in rare[:_MAX_CANDIDATES]:
            found.append((names.short(events.names[at]), events.start[events.name == at]))
    # All sizes of a collective run the same kernel, so one size can be rarer than any kernel.
    for (name, size), starts in calls.groupby(["collective", "bytes"])["kernel_start_ns"]:
        found.append((f"{name} of {size:,.0f} bytes", starts.to_numpy()))
    everything = np.sort(np.r_[kernels.start, trace.graphs.start], kind="stable")
    for name, starts in sorted(
        found, key=lambda each: (len(each[1]), names.is_communication(each[0]))
    ):
        between = np.diff(np.searchsorted(everything, edges := np.unique(starts)))
        if len(between) >= 2 and between.sum() >= len(everything) / 2:
            usual = np.median(between)
            if np.mean(abs(between - usual) <= 0.1 * usual) >= 0.7:
                yield Steps(edges, "kernel", name)
