"""Read torch.profiler (Kineto) traces. Without a GPU, operators are treated as kernels."""

import json
import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson

from rackbook.inputs import files
from rackbook.nsight.readers import names
from rackbook.nsight.readers.trace import (
    CPU,
    Events,
    Trace,
    UnreadableError,
    by_gpu,
    calls_table,
    ints,
    zero_of,
)

Event = dict[str, Any]

MAX_CHARACTERS = 1 << 32
_KINDS = {  # the categories of torch 2, then those of torch 1
    **dict.fromkeys(["kernel"], "kernel"),
    **dict.fromkeys(["gpu_memcpy", "gpu_memset", "memcpy", "memset"], "copy"),
    **dict.fromkeys(["cuda_runtime", "cuda_driver", "runtime"], "api"),
    **dict.fromkeys(["cpu_op", "operator"], "operator"),
    **dict.fromkeys(["user_annotation"], "range"),
}
_ITEM_BYTES = {
    name: size
    for size, spellings in {
        1: "byte char bool unsignedchar signedchar qint8 quint8",
        2: "half bfloat16 short shortint uint16",
        4: "float int uint32 qint32 complexhalf",
        8: "double long longint longlong uint64 complexfloat",
        16: "complexdouble",
    }.items()
    for name in spellings.split()
}


def read(path: Path, source: str) -> list[Trace]:
    document = _load(path)
    kinds: dict[str, list[Event]] = defaultdict(list)
    for event in document.pop("traceEvents"):
        if event.get("ph") == "X" and (kind := _KINDS.get(str(event.get("cat")).lower())):
            start = _nanoseconds(event["ts"])
            event |= {"start": start, "end": start + _nanoseconds(event.get("dur", 0))}
            event["name"], event["args"] = str(event.get("name", "")), event.get("args") or {}
            if kind == "operator" and event["name"].startswith(("ProfilerStep", "nccl:", "gloo:")):
                kind = "range"
            kinds[kind].append(event)
    if not kinds:
        raise UnreadableError("it is a trace, but has no torch.profiler events")
    for events in kinds.values():
        events.sort(key=lambda event: (event["start"], -event["end"]))

    job = document.get("distributedInfo") or {}
    on_gpu = bool(kinds["kernel"] or kinds["copy"])
    kernels = kinds["kernel"] if on_gpu else _cpu_kernels(kinds)
    launches = {event["args"].get("correlation"): event for event in kinds["api"]}
    launches.pop(None, None)
    launch = [launches.get(kernel["args"].get("correlation"), kernel) for kernel in kernels]
    calls = _nccl_calls(kernels, launch, kinds) if on_gpu else _gloo_calls(kernels, job)
    first = next(events for events in kinds.values() if events)[0]
    trace = Trace(
        source=source,
        host=str(document.get("host_name") or "") or None,
        gpus={
            gpu.get("id"): str(gpu.get("name")) for gpu in document.get("deviceProperties") or ()
        },
        device="GPU" if on_gpu else CPU,
        zero_ns=zero_of(first["start"], document.get("baseTimeNanoseconds")),
        rank_hints={} if (rank := _count(job.get("rank"))) is None else {"RANK": rank},
        world_size=_count(job.get("world_size")),
        kernels=_events(
            kernels,
            str,
            launched=[event["start"] for event in launch],
            device=[_device(event) if on_gpu else -1 for event in kernels],
            stream=list(map(_stream, kernels)),
        ),
        copies=_events(
            kinds["copy"],
            _copy_name,
            device=list(map(_device, kinds["copy"])),
            bytes=[event["args"].get("bytes", 0) for event in kinds["copy"]],
        ),
        api=_events(kinds["api"]),
        ranges=_events(kinds["range"]),
        calls=calls_table(list(calls)),
    )
    return list(by_gpu(trace))


def _load(path: Path) -> dict[str, Any]:
    with files.open_text(path) as file:
        text = file.read(4096)
        if not text.lstrip().startswith(("{", "[")):
            raise UnreadableError("it is not an nsys report, its SQLite export or a PyTorch trace")
        too_large = path.stat().st_size > MAX_CHARACTERS
        text += "" if too_large else file.read(MAX_CHARACTERS)
        if too_large or file.read(1):
            raise UnreadableError("it is over 4 GiB of JSON. Profile fewer steps")
    try:
        document = orjson.loads(text)
    except ValueError:
        try:  # Kineto does not escape every name, and writes NaN
            document = json.loads(text, strict=False)
        except ValueError as error:
            raise UnreadableError(f"its JSON is truncated or damaged ({error})") from None
    document = {"traceEvents": document} if isinstance(document, list) else document
    if not isinstance(document.get("traceEvents"), list):
        raise UnreadableError("it is JSON, but not a PyTorch trace")
    return dict(document)


def _nanoseconds(microseconds: float | str) -> int:
    """Convert in two parts, because a float has too few digits for nanoseconds since the epoch."""
    whole, part = divmod(float(microseconds), 1)
    return int(whole) * 1000 + round(part * 1000)


def _count(value: Any) -> int | None:
    """Kineto writes -1 for none, and a tool that rewrote the trace may write 8 as 8.0 or "8"."""
    return int(float(value)) if re.fullmatch(r"\d+(\.0)?", str(value)) else None


def _events(events: list[Event], rename: Callable[[str], str] = str, **more: list[int]) -> Events:
    seen: dict[str, int] = {}
    ids = ints(seen.setdefault(event["name"], len(seen)) for event in events)
    start, end = (ints(event[edge] for event in events) for edge in ("start", "end"))
    labels, columns = list(map(rename, seen)), {key: ints(column) for key, column in more.items()}
    return Events.labelled(start, end, ids, labels.__getitem__, **columns)


def _device(event: Event) -> int:
    return int(event["args"].get("device", 0))


def _stream(event: Event) -> int:
    stream = _count(event["args"].get("stream"))
    return -1 if stream is None else stream


def _copy_name(name: str) -> str:
    if match := re.match("Memcpy ([HDAP])to([HDAP])", name):
        return names.copy(match[1] + match[2])
    return names.FILL if name.startswith("Memset") else name


def _cpu_kernels(kinds: dict[str, list[Event]]) -> list[Event]:
    """Gloo's collectives and each thread's outermost operators, so that no time counts twice."""
    found = [event for event in kinds["range"] if event["name"].startswith("gloo:")]
    found += [
        event
        for event in kinds["operator"]
        if re.fullmatch(r"(?!_?c10d|autograd|torch::)\w+::\w+", event["name"])
    ]
    busy_until: dict[Any, int] = {}
    outermost = []
    for event in sorted(found, key=lambda event: (event["start"], -event["end"])):
        gloo = event["name"].startswith("gloo:")
        if gloo or event["start"] >= busy_until.get(event.get("tid"), 0):
            busy_until[event.get("tid")] = event["end"]
            outermost.append(event)
    return outermost


def _bytes(elements: int | None, dtype: Any) -> int | None:
    name = re.sub(r"c10::|\W", "", str(dtype).lower())
    item = 1 if name.startswith(("float8", "float4")) else _ITEM_BYTES.get(name)
    return elements * item if item and elements is not None else None


def _call_row(index: int, kernel: Event, call: Event, collective: str) -> dict[str, Any]:
    return {
        "collective": collective,
        "is_share": names.operation(collective) in ("all_gather", "gather"),
        "start_ns": call["start"],
        "host_ns": 0 if call is kernel else call["end"] - call["start"],
        "launch": index,
        "kernel_start_ns": kernel["start"],
        "kernel_ns": kernel["end"] - kernel["start"],
        "device": _device(kernel),
    }


def _enclosing(events: list[Event]) -> Callable[[Event], Event | None]:
    """Return a function that finds which of `events` encloses a given event on its thread."""
    threads = defaultdict(list)
    for event in events:
        threads[event.get("tid")].append(event)

    def find(inner: Event) -> Event | None:
        own = threads.get(inner.get("tid"), [])
        at = bisect_right(own, inner["start"], key=lambda event: event["start"])
        return own[at - 1] if at and own[at - 1]["end"] >= inner["end"] else None

    return find


def _nccl_calls(
    kernels: list[Event], launches: list[Event], kinds: dict[str, list[Event]]
) -> Iterator[dict[str, Any]]:
    """New torch versions describe a call on its kernel, older ones on a range around its launch."""
    described = _enclosing([op for op in kinds["operator"] if "Collective name" in op["args"]])
    annotated = _enclosing([each for each in kinds["range"] if each["name"].startswith("nccl:")])
    for index, (kernel, launch) in enumerate(zip(kernels, launches, strict=True)):
        if names.is_communication(kernel["name"]):
            call = described(launch) or annotated(launch) or launch
            about = call["args"] | kernel["args"]
            named = call["name"] if call["name"].startswith("nccl:") else None
            collective = about.get("Collective name") or named or names.operation(kernel["name"])
            elements = _count(about.get("In msg nelems")) or _count(about.get("Out msg nelems"))
            yield _call_row(index, kernel, call, str(collective)) | {
                "communicator": _communicator(about),
                "group_size": _count(about.get("Group size")) or None,
                "bytes": _bytes(elements, about.get("dtype")),
            }


def _communicator(about: dict[str, Any]) -> str | None:
    """Groups that were split from one parent can share a name, so add their first rank."""
    if (name := about.get("Process Group Name", about.get("Process Group ID"))) is None:
        return None
    first = re.match(r"\[([1-9]\d*)", str(about.get("Process Group Ranks")))
    return f"{name}@{first[1]}" if first else str(name)


def _gloo_calls(kernels: list[Event], job: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A trace does not name a Gloo call's group. Its size is known if all groups span the job."""
    sizes = {group.get("pg_size") for group in job.get("pg_config") or ()}
    group_size = job.get("world_size") if sizes == {job.get("world_size")} else None
    for index, kernel in enumerate(kernels):
        if names.is_communication(kernel["name"]):
            shapes, types = (kernel["args"].get(key) or [] for key in ("Input Dims", "Input type"))
            parts = [
                _bytes(math.prod(dims), kind) for dims, kind in zip(shapes, types, strict=False)
            ]
            size = sum(filter(None, parts)) if parts and None not in parts else None
            about = {"group_size": group_size, "bytes": size}
            yield _call_row(index, kernel, kernel, kernel["name"]) | about
