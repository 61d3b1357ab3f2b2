"""Read NCCL calls from an nsys export, and join each to its message size and its kernel."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rackbook.inputs.nccl_conventions import CHUNKED
from rackbook.nsight.readers import names, nvtx
from rackbook.nsight.readers.database import Database
from rackbook.nsight.readers.trace import Events, calls_table

# Match whole names, because many other ranges, such as ncclNetIrecv(), also start with nccl.
_CALL = re.compile(
    "nccl(AllReduce|AllGather|ReduceScatter|All[tT]oAllv?|Broadcast|Bcast|Reduce|Gather|Scatter"
    "|Send|Recv)"
)
_CREATED = re.compile(r"ncclCommInit\w+")
_DERIVED = re.compile("ncclComm(Split|Shrink|Grow)")
_ENDED = re.compile("ncclComm(Destroy|Abort)")
_OPEN, _CLOSE = "ncclGroupStart", "ncclGroupEnd"
_ID, _RANK = "NCCL communicator ID", "Rank"


class Range(NamedTuple):
    start: int
    end: int
    name: str
    payload: dict[str, int]

    @property
    def size(self) -> int | None:
        """The size of the communicator that this call creates or destroys."""
        return self.payload.get("No. of ranks", self.payload.get("No. of devices"))


class Calls:
    """The NVTX ranges of NCCL's API in one process.

    The payload of a split has the new communicator's id, but the parent's size and rank
    (ncclCommSplit in NCCL's src/init.cc). The new communicator's size is recorded only when it is
    destroyed.
    """

    def __init__(self, threads: dict[int, list[Range]]) -> None:
        def named(pattern: re.Pattern[str]) -> list[Range]:
            found = (each for own in threads.values() for each in own)
            return [each for each in found if pattern.fullmatch(each.name)]

        self._threads, self.calls = threads, named(_CALL)
        self._created, self._derived, self._ended = map(named, (_CREATED, _DERIVED, _ENDED))

    def rank_hints(self) -> dict[str, int]:
        """The process's rank in its largest communicator."""
        lifecycle = (*self._created, *self._derived, *self._ended)
        places = [
            (event.size, event.payload[_RANK]) for event in lifecycle if _RANK in event.payload
        ]
        return {"NCCL": max(places, key=lambda place: place[0] or 0)[1]} if places else {}

    def world_size(self) -> int | None:
        """The size of the communicator that the others were split from."""
        return max((event.size or 0 for event in self._derived), default=0) or None

    def _sizes(self) -> dict[int | None, int | None]:
        """The size of each communicator, by id.

        Older NCCL records no id. The size is then known only if all communicators were seen and
        have the same size.
        """
        sized = [event for event in (*self._created, *self._ended) if event.size]
        begun = [*self._created, *self._derived]
        all_ended = len(self._ended) >= max(1, len(begun))
        all_made = not self._derived and all(event.size for event in self._created)
        first = min([*begun, *self.calls], key=lambda each: each.start, default=None)
        all_seen = all_ended or (all_made and first in self._created)
        alike = len({(event.size, event.payload.get(_RANK)) for event in sized}) == 1
        by_id = {event.payload.get(_ID): event.size for event in sized}
        return by_id | {None: sized[0].size if all_seen and alike else None}

    def joined(self, kernels: Events) -> pd.DataFrame:
        sizes = self._sizes()
        ours = np.flatnonzero(kernels.named(names.is_collective))
        ours = ours[np.argsort(kernels.column("launched")[ours], kind="stable")]
        rows = []
        for thread, ranges in self._threads.items():
            own = ours[kernels.column("thread")[ours] == thread]
            for calls, first, last in _groups(ranges, kernels.column("launched")[own].tolist()):
                for call, work in _assign_kernels(calls, own[first:last].tolist(), kernels):
                    rows.append(_row(call, sizes) | work)
        return calls_table(sorted(rows, key=lambda row: row["start_ns"]))


def by_process(db: Database) -> dict[int, Calls]:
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
    found: dict[int, dict[int, list[Range]]] = defaultdict(lambda: defaultdict(list))
    for start, end, pid, thread, index, name, blob, json, json_id in db.rows(
        nvtx.TABLE, *columns, "binaryData", "jsonText", "jsonTextId", where=where
    ):
        payload = payloads.decode(blob, db.string(json_id) if json_id else json)
        found[pid][thread].append(Range(start, end, registered.get(index) or name, payload))
    return {pid: Calls(threads) for pid, threads in found.items()}


def _groups(ranges: list[Range], launched: list[int]) -> Iterator[tuple[list[Range], int, int]]:
    """Yield groups of calls, each with the slice of the thread's kernel launches that runs them.

    A call launches its own kernel, unless it is in a group. Then the outermost ncclGroupEnd
    launches one kernel for all calls of the group.
    """
    waiting: list[Range] = []
    depth, call_end = 0, -1
    for found in sorted(ranges, key=lambda found: (found.start, -found.end)):
        first, last = bisect_left(launched, found.start), bisect_right(launched, found.end)
        if found.start < call_end:  # NCCL calls its own API internally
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
        elif _CALL.fullmatch(found.name):
            call_end = found.end
            if last > first:
                yield [found], first, last
            else:
                waiting.append(found)
    yield waiting, 0, 0


def _assign_kernels(
    calls: list[Range], launched: list[int], kernels: Events
) -> Iterator[tuple[Range, dict[str, int]]]:
    """Yield each call with its kernel's columns, which are empty if the kernel is ambiguous."""

    def kernel_columns(own: list[int]) -> dict[str, int]:
        return {
            "launch": own[0],
            "kernel_start_ns": int(kernels.start[own[0]]),
            "kernel_ns": sum(int(kernels.end[at] - kernels.start[at]) for at in own),
            "device": int(kernels.column("device")[own[0]]),
        }

    devices = {kernels.column("device")[at] for at in launched}
    kinds = {(call.name, call.payload.get(_ID), _bytes(call)) for call in calls}
    if len(devices) == 1 and len({call.payload.get(_ID) for call in calls}) == 1:
        shared = kernel_columns(launched)
        yield from ((call, shared) for call in calls)
    # One thread may drive several GPUs. Their kernels are not launched in the order of the calls
    # (ncclGroupCommJoin in NCCL's src/include/group.h), so the calls must be interchangeable.
    elif len(devices) == len(launched) == len(calls) and len(kinds) == 1:
        yield from ((call, kernel_columns([at])) for call, at in zip(calls, launched, strict=True))
    else:
        yield from ((call, {}) for call in calls)


def _bytes(call: Range) -> int | None:
    return call.payload.get("Message size [bytes]", call.payload.get("Bytes"))


def _row(call: Range, sizes: dict[int | None, int | None]) -> dict[str, Any]:
    communicator = call.payload.get(_ID) or None  # 0 is a NULL communicator's
    return {
        "communicator": communicator and f"{communicator:#x}",
        "group_size": sizes.get(communicator),
        "collective": call.name,
        "bytes": _bytes(call),
        "peer": call.payload.get("Peer rank"),
        "is_share": names.operation(call.name) in CHUNKED,
        "start_ns": call.start,
        "host_ns": call.end - call.start,
    }
