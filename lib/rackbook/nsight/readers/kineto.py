"""Read torch.profiler (Kineto) traces. Without a GPU, operators are treated as kernels."""

import re
from array import array
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rackbook.nsight.readers import chrome_json, kineto_calls, names, sanity_checks
from rackbook.nsight.readers.chrome_json import Event
from rackbook.nsight.readers.trace import (
    CPU,
    Events,
    Ints,
    Trace,
    UnreadableError,
    by_gpu,
    calls_table,
    ints,
    whole_number,
    zero_of,
)

_KINDS = {  # the categories of torch 2, then those of torch 1
    **dict.fromkeys(["kernel"], "kernels"),
    **dict.fromkeys(["gpu_memcpy", "gpu_memset", "memcpy", "memset"], "copies"),
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "runtime"], "api"),
    **dict.fromkeys(["cpu_op", "operator"], "operators"),
    **dict.fromkeys(["user_annotation"], "ranges"),
    **dict.fromkeys(["trace"], "window"),
}
_NUMBERS = {  # the arguments that become columns
    "kernels": ("correlation", "device", "stream"),
    "copies": ("correlation", "device", "bytes"),
    "api": ("correlation",),
}
_MAX_MICROSECONDS = 4e15  # a start and a duration must fit in 64 bits as nanoseconds
_CPU_KERNEL = re.compile(r"(?!_?c10d|autograd|torch::)\w+::\w+")


class _Numbers(msgspec.Struct, gc=False):
    correlation: Any = None
    device: Any = 0
    stream: Any = None
    bytes: Any = 0


_decode_numbers = msgspec.json.Decoder(_Numbers | None).decode


class _Columns:
    """Collects the events of one kind as integer columns.

    The column `detail` indexes `details`, which has the JSON arguments of collective calls.
    """

    def __init__(self, kind: str, threads: dict[Any, int], details: list[bytes]) -> None:
        self._numbers, self._threads, self._details = _NUMBERS.get(kind, ()), threads, details
        self._names: dict[str, int] = {}
        keys = ("start", "end", "name", "thread", "detail", *self._numbers)
        self._columns = {key: array("q") for key in keys}

    def add(self, events: list[Event]) -> None:
        known, threads, columns = self._names, self._threads, self._columns
        start, duration = (
            _nanoseconds([e.ts for e in events]),
            _nanoseconds([e.dur for e in events]),
        )
        columns["start"].frombytes(start.tobytes())
        columns["end"].frombytes((start + duration).tobytes())
        columns["name"].extend([known.setdefault(e.name, len(known)) for e in events])
        columns["thread"].extend([threads.setdefault(e.tid, len(threads)) for e in events])
        columns["detail"].extend([self._keep(e) if _has_details(e.name) else -1 for e in events])
        numbers = [_decode_numbers(e.args) or _Numbers() for e in events] if self._numbers else []
        for key in self._numbers:
            values = [getattr(own, key) for own in numbers]
            columns[key].extend([v if type(v) is int else whole_number(v, -1) for v in values])

    def _keep(self, event: Event) -> int:
        self._details.append(bytes(event.args))
        return len(self._details) - 1

    def events(self) -> Events:
        """The events by start, with each before those that it encloses."""
        more = {key: np.frombuffer(column, np.int64) for key, column in self._columns.items()}
        start, end, name = (more.pop(key) for key in ("start", "end", "name"))
        return Events(start, end, name, list(self._names), more)[np.lexsort([-end, start])]


def read(path: Path, source: str) -> list[Trace]:
    details: list[bytes] = []
    document, found = _load(path, details)
    spans = found.pop("window")
    if not any(map(len, found.values())):
        raise UnreadableError("it is a trace, but has no torch.profiler events")
    window = (int(spans.start.min()), int(spans.end.max())) if len(spans) else None
    launches = found["api"].named(sanity_checks.LAUNCH.match)
    on_gpu = bool(len(found["kernels"]) or len(found["copies"]) or launches.any())
    kinds, damage = sanity_checks.screen(found | {"graphs": Events()}, window)

    job = document.distributed_info or {}
    if on_gpu:
        kernels, calls = kinds["kernels"], kineto_calls.of_nccl(kinds, details)
    else:
        kernels = _cpu_kernels(kinds["operators"], kinds["ranges"])
        calls = kineto_calls.of_gloo(kernels, details, job)
    latest = max(events.start.max(initial=0) for events in kinds.values())
    trace = Trace(
        source=source,
        host=str(document.rackbook_node or document.host_name or "") or None,
        gpus={gpu.get("id"): str(gpu.get("name")) for gpu in document.device_properties or ()},
        device="GPU" if on_gpu else CPU,
        zero_ns=zero_of(latest, document.base_time_nanoseconds),
        rank_hints={} if (rank := whole_number(job.get("rank"), -1)) < 0 else {"RANK": rank},
        world_size=whole_number(job.get("world_size"), 0) or None,
        kernels=kernels.only("launched", "device", "stream"),
        copies=replace(kinds["copies"].renamed(_copy_name), more=kinds["copies"].more),
        api=kinds["api"].only(),
        ranges=kinds["ranges"].only(),
        calls=calls_table(list(calls)),
        damage=damage,
    )
    return list(by_gpu(trace))


def _load(path: Path, details: list[bytes]) -> tuple[chrome_json.Document, dict[str, Events]]:
    threads: dict[Any, int] = {}
    columns = {kind: _Columns(kind, threads, details) for kind in _KINDS.values()}

    def take(events: list[Event]) -> None:
        by_kind = defaultdict(list)
        for event in events:
            if event.ph == "X" and (kind := _KINDS.get(str(event.cat).lower())):
                event.name = name = str(event.name)
                if kind == "operators" and name.startswith(("ProfilerStep", "nccl:", "gloo:")):
                    kind = "ranges"
                by_kind[kind].append(event)
        for kind, own in by_kind.items():
            columns[kind].add(own)

    document = chrome_json.read(path, take)
    return document, {kind: columns.pop(kind).events() for kind in list(columns)}


@lru_cache(4096)
def _has_details(name: str) -> bool:
    return name == kineto_calls.DESCRIPTION or names.is_collective(name)


def _nanoseconds(microseconds: list[Any]) -> Ints:
    """Convert in two parts, because a float has too few digits for nanoseconds since the epoch.

    A time that is missing or out of range becomes very negative, and so impossible.
    """
    times = np.array(microseconds, float)
    whole, part = np.divmod(np.where(abs(times) < _MAX_MICROSECONDS, times, -_MAX_MICROSECONDS), 1)
    return np.asarray(whole.astype(np.int64) * 1000 + (part * 1000).round().astype(np.int64))


def _copy_name(name: str) -> str:
    if match := re.match("Memcpy ([HDAP])to([HDAP])", name):
        return names.copy(match[1] + match[2])
    return names.FILL if name.startswith("Memset") else name


def _cpu_kernels(operators: Events, ranges: Events) -> Events:
    """Gloo's collectives and each thread's outermost operators, so that no time counts twice."""
    gloo = ranges[ranges.named(lambda name: name.startswith("gloo:"))]
    operators = operators[operators.named(_CPU_KERNEL.fullmatch)]
    start, end = np.r_[gloo.start, operators.start], np.r_[gloo.end, operators.end]
    name = np.r_[gloo.name, operators.name + len(gloo.names)]
    thread, detail = (np.r_[gloo.more[key], operators.more[key]] for key in ("thread", "detail"))
    busy_until: dict[int, int] = {}
    outermost = []
    for at in np.lexsort([-end, start]).tolist():
        if at < len(gloo) or start[at] >= busy_until.get(thread[at], 0):
            busy_until[thread[at]] = end[at]
            outermost.append(at)
    none = np.full(len(start), -1)
    more = {"launched": start, "device": none, "stream": none, "detail": detail}
    labels = [*gloo.names, *operators.names]
    return Events.labelled(start, end, name, labels.__getitem__, **more)[ints(outermost)]
