"""NCCL's calls in an nsys export, each joined to its size and to the kernel that did the work."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rackbook.conventions import CHUNKED
from rackbook.nsight import names, nvtx
from rackbook.nsight.database import Database
from rackbook.nsight.trace import Events, calls_table

# By whole names: thousands of other ranges, such as ncclNetIrecv(), also start with nccl.
_CALL = re.compile(
    "nccl(AllReduce|AllGather|ReduceScatter|All[tT]oAllv?|Broadcast|Bcast|Reduce|Gather|Scatter"
    "|Send|Recv)"
)
_BEGINS = re.compile(r"ncclComm(Init\w+|Split|Shrink|Grow)")
_ENDS = re.compile("ncclComm(Destroy|Abort)")
_OPEN, _CLOSE = "ncclGroupStart", "ncclGroupEnd"
_ID, _SIZE, _RANK = "NCCL communicator ID", "No. of ranks", "Rank"


class Range(NamedTuple):
    start: int
    end: int
    name: str
    payload: dict[str, int]


class Calls:
    """The ranges of NCCL's API, by process and thread."""

    def __init__(self, db: Database) -> None:
        self._threads: dict[int, dict[int, list[Range]]] = defaultdict(lambda: defaultdict(list))
        self._lives: dict[int, list[Range]] = defaultdict(list)  # communicators made and ended
        self.callers: set[int] = set()
        for process, thread, found in _ranges(db):
            if _BEGINS.fullmatch(found.name) or _ENDS.fullmatch(found.name):
                self._lives[process].append(found)
            elif (called := _CALL.fullmatch(found.name)) or found.name in (_OPEN, _CLOSE):
                self._threads[process][thread].append(found)
                self.callers |= {process} if called else set()

    def claims(self, pid: int) -> dict[str, int]:
        """The process's rank in its largest communicator."""
        known = [life.payload for life in self._lives[pid] if {_SIZE, _RANK} <= life.payload.keys()]
        return {"NCCL": max(known, key=lambda payload: payload[_SIZE])[_RANK]} if known else {}

    def joined(self, pid: int, kernels: Events) -> pd.DataFrame:
        sizes = {life.payload.get(_ID): life.payload.get(_SIZE) for life in self._lives[pid]}
        # Older NCCL does not say whose a call is, which is plain only if all groups are alike.
        places = {(life.payload.get(_SIZE), life.payload.get(_RANK)) for life in self._lives[pid]}
        sizes[None] = places.pop()[0] if len(places) == 1 else None
        ours = np.flatnonzero(kernels.named(names.is_communication))
        ours = ours[np.argsort(kernels.column("launched")[ours], kind="stable")]
        rows = []
        for thread, ranges in self._threads[pid].items():
            own = ours[kernels.column("thread")[ours] == thread]
            for calls, first, last in _groups(ranges, kernels.column("launched")[own].tolist()):
                for call, work in _share_out(calls, own[first:last].tolist(), kernels):
                    rows.append(_row(call, sizes) | work)
        return calls_table(sorted(rows, key=lambda row: row["start_ns"]))


def _ranges(db: Database) -> Iterator[tuple[int, int, Range]]:
    payloads = nvtx.Payloads(db)
    registered = dict(db.rows("StringIds", "id", "value", where="value GLOB 'nccl[A-Z]*'"))
    text, text_id = db.existing(nvtx.TABLE, "text", "textId")
    where = f"{text} GLOB 'nccl[A-Z]*' OR {text_id} IN ({', '.join(map(str, registered))})"
    where = f"{nvtx.IS_RANGE} AND end IS NOT NULL AND ({where})"
    # A program may wrap a call in a range of the same name. NCCL's own are in its domain.
    (domain,) = db.existing(nvtx.TABLE, "domainId")
    if db.value(nvtx.TABLE, "start", f"{where} AND {domain} > 0") is not None:
        where += f" AND {domain} > 0"
    columns = ("start", "end", nvtx.pid("globalTid"), "globalTid", "textId", "text")
    for start, end, pid, thread, index, name, blob, json, json_id in db.rows(
        nvtx.TABLE, *columns, "binaryData", "jsonText", "jsonTextId", where=where
    ):
        payload = payloads.decode(blob, db.string(json_id) if json_id else json)
        yield pid, thread, Range(start, end, registered.get(index) or name, payload)


def _groups(ranges: list[Range], launched: list[int]) -> Iterator[tuple[list[Range], int, int]]:
    """Calls, with the slice of a thread's launches that serves them.

    A call launches its own kernel, unless it is in a group: then the outermost ncclGroupEnd
    launches one for them all.
    """
    waiting: list[Range] = []
    depth, call_end = 0, -1
    for found in sorted(ranges, key=lambda found: (found.start, -found.end)):
        first, last = bisect_left(launched, found.start), bisect_right(launched, found.end)
        if found.start < call_end:  # NCCL's own use of its API
            continue
        if found.name == _OPEN:
            if not depth and waiting:
                yield waiting, 0, 0
                waiting = []
            depth += 1
        elif found.name == _CLOSE:
            depth = max(0, depth - 1)
            if last > first:
                yield waiting, first, last
                waiting, depth = [], 0
        else:
            call_end = found.end
            if last > first:
                yield [found], first, last
            else:
                waiting.append(found)
    yield waiting, 0, 0


def _share_out(
    calls: list[Range], launched: list[int], kernels: Events
) -> Iterator[tuple[Range, dict[str, int]]]:
    """Each call with its kernel's figures, or with none where the capture leaves a doubt."""

    def figures(own: list[int]) -> dict[str, int]:
        return {
            "launch": own[0],
            "kernel_start_ns": int(kernels.start[own[0]]),
            "kernel_ns": sum(int(kernels.end[at] - kernels.start[at]) for at in own),
            "device": int(kernels.column("device")[own[0]]),
        }

    devices = {kernels.column("device")[at] for at in launched}
    if len(devices) == 1 and len({call.payload.get(_ID) for call in calls}) == 1:
        shared = figures(launched)
        yield from ((call, shared) for call in calls)
    elif len(launched) == len(calls):  # one thread drives several GPUs or communicators
        yield from ((call, figures([at])) for call, at in zip(calls, launched, strict=True))
    else:
        yield from ((call, {}) for call in calls)


def _row(call: Range, sizes: dict[int | None, int | None]) -> dict[str, Any]:
    communicator = call.payload.get(_ID) or None  # 0 is a NULL communicator's
    return {
        "communicator": communicator and f"{communicator:#x}",
        "group_size": sizes.get(communicator),
        "collective": call.name,
        "bytes": call.payload.get("Message size [bytes]", call.payload.get("Bytes")),
        "is_share": names.operation(call.name) in CHUNKED,
        "start_ns": call.start,
        "host_ns": call.end - call.start,
    }
