"""Set aside the events of a process whose times are impossible, and count its missing kernels.

Profilers write such events when CUPTI has no time for one, or when a clock jumps. A single one
would stretch a step to days.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from rackbook.nsight.readers.trace import Damage, Events, Ints, Mask, ints

Window = tuple[int, int]

LAUNCH = re.compile(r"(cuda|cu|hip\w*)(Launch(Cooperative)?Kernel|GraphLaunch)")
_ON_GPU = ("kernels", "graphs", "copies")
_US, _SECOND = 1000, 10**9
_HOUR = 3600 * _SECOND
_SAMPLE = 10_000  # events of each kind that locate the capture
# The GPU's clock is converted to the host's, so a kernel may seem to start before its launch.
_MIN_SKEW, _MAX_SKEW = 50 * _US, _SECOND // 10
_NEIGHBOURS = 3  # with programmatic dependent launch, a kernel may overlap fewer than these
_MAX_MISSING_SHARE = 0.05


def screen(
    found: Mapping[str, Events], recorded: Window | None
) -> tuple[dict[str, Events], Damage]:
    """Return the possible events of each kind. `recorded` is the capture's window, if it has one.

    Kernels and graphs get two more columns: `launch`, the index of the API call or -1, and the time
    when they were `launched`.
    """
    kinds, lost = dict(found), [ints()]

    def remove(kind: str, impossible: Mask) -> None:
        if kind in _ON_GPU:
            lost.append(kinds[kind].column("correlation")[impossible])
        kinds[kind] = kinds[kind][~impossible]

    (first, last), is_recorded = _window(kinds, recorded)
    for kind, events in found.items():
        on_gpu = kind in _ON_GPU
        # A range on the host may begin long before a recorded window.
        begin = events.end if is_recorded and not on_gpu else events.start
        outside = (begin < first) | (events.end > last) | (events.end < events.start)
        remove(kind, outside | ((events.start == 0) & (events.end == 0) & on_gpu))
    for kind in () if is_recorded else found:
        remove(kind, _ends_long_after_the_rest(kind, kinds))
    for kind in ("kernels", "graphs"):
        kinds[kind] = _with_launches(kinds[kind], kinds["api"])
        remove(kind, _contradicts_its_stream(kinds[kind]))

    missing = _launches_without_kernels(found, kinds)
    counts = {kind: len(found[kind]) - len(kinds[kind]) for kind in found}
    beside = _kernels_beside(np.concatenate([*lost, missing]), kinds)
    return kinds, Damage({kind: n for kind, n in counts.items() if n}, len(missing), beside)


def _window(kinds: Mapping[str, Events], recorded: Window | None) -> tuple[Window, bool]:
    """The times that an event can have, with a wide margin, and whether the file recorded them."""
    # Use distinct times, because most events of a damaged trace may have the time 0.
    samples = [events.start[:: len(events) // _SAMPLE + 1] for events in kinds.values()]
    if not len(starts := np.unique(np.concatenate(samples))):
        return (0, 0), False
    middle = int(starts[len(starts) // 2])
    if recorded and recorded[0] <= middle <= recorded[1]:
        margin = max(_SECOND, recorded[1] - recorded[0])
        return (recorded[0] - margin, recorded[1] + margin), True
    reach = max(_HOUR, 100 * int(np.median(abs(starts - float(middle)))))
    return (middle - reach, middle + reach), False


def _ends_long_after_the_rest(kind: str, kinds: Mapping[str, Events]) -> Mask:
    """A few events that no other kind of event confirms, as a call confirms a hung kernel."""
    events = kinds[kind]
    if not (others := [own for name, own in kinds.items() if name != kind and len(own)]):
        return np.zeros(len(events), bool)
    first, last = min(int(o.start.min()) for o in others), max(int(o.end.max()) for o in others)
    late = events.end > last + max(_SECOND, 100 * (last - first))
    late &= (events.start <= last) | (kind in _ON_GPU)  # the host may do something else later
    return np.asarray(late & (late.sum() <= len(late) / 5))


def _with_launches(work: Events, api: Events) -> Events:
    launch, launched = np.full(len(work), -1), work.start
    if len(work) and len(api):
        ids, wanted = api.column("correlation"), work.column("correlation")
        order = np.argsort(ids, kind="stable")
        call = order[np.searchsorted(ids[order], wanted).clip(max=len(ids) - 1)]
        launch = np.where((ids[call] == wanted) & (wanted >= 0), call, -1)
        launched = np.where(launch >= 0, api.start[call], launched)
    return replace(work, more=work.more | {"launch": launch, "launched": launched})


def _contradicts_its_stream(work: Events) -> Mask:
    """A stream runs its kernels one at a time, in the order of their launches."""
    if not len(work):
        return np.zeros(0, bool)
    launch, launched, stream = map(work.column, ("launch", "launched", "stream"))
    delay = work.start - launched
    impossible: Mask = delay < min(0, int(delay.max())) - _MAX_SKEW
    # The kernels of a CUDA graph share a launch, and its branches run at the same time.
    alone = (launch < 0) | (np.bincount(launch + 1)[launch + 1] == 1)
    usable = np.flatnonzero(alone & (stream >= 0) & ~impossible)
    lanes = (work.column("device") << 32 | stream)[usable]
    for lane in pd.Series(usable).groupby(lanes).indices.values():
        own = usable[lane]
        own = own[np.argsort(work.start[own], kind="stable")]
        impossible[_too_long(work, own)] = True
        own = own[(launch[own] >= 0) & ~impossible[own]]
        own = own[np.argsort(launched[own], kind="stable")]
        impossible[own[work.start[own] > _latest_of_next(work.end[own])]] = True
        own = own[~impossible[own]]
        overtakes = work.start[own] < np.maximum.accumulate(work.start[own])
        impossible[own[overtakes & (delay[own] < -_MIN_SKEW)]] = True
    return impossible


def _too_long(work: Events, stream: Ints) -> Ints:
    """The kernels that outlast their successors, and are ten times as long as usual."""
    covering = stream[work.end[stream] > _latest_of_next(work.end[stream])]
    if not len(covering):
        return covering
    usual = pd.Series(work.duration[stream]).groupby(work.name[stream]).median()
    return np.asarray(
        covering[work.duration[covering] > 10 * usual[work.name[covering]].to_numpy()]
    )


def _latest_of_next(times: Ints) -> Ints:
    padded = np.r_[times, np.full(_NEIGHBOURS, 2**62)]
    following = [padded[step : step + len(times)] for step in range(1, _NEIGHBOURS + 1)]
    return np.asarray(np.maximum.reduce(following))


def _launches_without_kernels(found: Mapping[str, Events], kinds: Mapping[str, Events]) -> Ints:
    """The correlation ids of launches whose kernel the profiler lost, if there are many."""
    api, work = kinds["api"], [found["kernels"], found["graphs"]]
    is_launch, recorded = api.named(LAUNCH.match), sum(map(len, work))
    allowed = _MAX_MISSING_SHARE * is_launch.sum()
    # While a CUDA graph is being recorded, launches run nothing.
    records_graph = recorded and api.named(lambda name: "BeginCapture" in name).any()
    if is_launch.sum() - recorded <= allowed or records_graph:
        return ints()
    launches = api[is_launch]
    ids = launches.column("correlation")
    is_missing = ~np.isin(ids, np.concatenate([events.column("correlation") for events in work]))
    if not is_missing.all():  # the last launches may still have been queued when the capture ended
        done = max(kinds[kind].end.max(initial=0) for kind in ("kernels", "graphs"))
        is_missing &= (launches.start < launches.start[~is_missing].max()) | (launches.start > done)
    return ids[is_missing] if is_missing.sum() > allowed else ints()


def _kernels_beside(lost: Ints, kinds: Mapping[str, Events]) -> Ints:
    """The start of each kernel that was launched just before or after a lost GPU event."""
    work = [kinds["kernels"], kinds["graphs"]]
    if not len(lost := lost[lost >= 0]) or not any(map(len, work)):
        return ints()
    ids = np.concatenate([events.column("correlation") for events in work])
    order = np.argsort(ids, kind="stable")
    after = np.searchsorted(ids[order], lost)
    beside = order[np.unique(np.r_[after - 1, after].clip(0, len(ids) - 1))]
    return np.asarray(np.concatenate([events.start for events in work])[beside])
