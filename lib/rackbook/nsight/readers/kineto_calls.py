"""The collective calls of a PyTorch trace, each with its size, its group and its kernel."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from rackbook.nsight.readers import names
from rackbook.nsight.readers.trace import Events, Ints, whole_number

DESCRIPTION = "record_param_comms"  # the operator whose arguments describe a call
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


def of_nccl(kinds: Mapping[str, Events], details: Sequence[bytes]) -> Iterator[dict[str, Any]]:
    """New torch versions describe a call on its kernel, older ones on a range around its launch."""
    kernels, api, operators, ranges = (kinds[k] for k in ("kernels", "api", "operators", "ranges"))
    operators = operators[operators.named(lambda name: name == DESCRIPTION)]
    is_described = [
        "Collective name" in _args(operators, at, details) for at in range(len(operators))
    ]
    described = operators[np.array(is_described, bool)]
    annotated = ranges[ranges.named(lambda name: name.startswith("nccl:"))]
    ours = np.flatnonzero(kernels.named(names.is_collective))
    launch = kernels.column("launch")[ours]
    # For each kernel, the index of its call among these events, or -1. The first match is used.
    sources = [(events, _enclosing(events, api, launch)) for events in (described, annotated)]
    sources += [(api, launch), (kernels, ours)]
    for nth, index in enumerate(ours.tolist()):
        calls, at = next((events, found[nth]) for events, found in sources if found[nth] >= 0)
        about = _args(calls, at, details) | _args(kernels, index, details)
        kernel = kernels.names[kernels.name[index]]
        name = calls.names[calls.name[at]] if calls is annotated else names.operation(kernel)
        inputs, outputs = (
            whole_number(about.get(f"{side} msg nelems"), -1) for side in ("In", "Out")
        )
        yield _row(kernels, index, str(about.get("Collective name") or name)) | {
            "start_ns": calls.start[at],
            "host_ns": 0 if calls is kernels else calls.end[at] - calls.start[at],
            "communicator": _communicator(about),
            "group_size": whole_number(about.get("Group size"), 0) or None,
            "bytes": _bytes(inputs if inputs > 0 else outputs, about.get("dtype")),
        }


def of_gloo(
    kernels: Events, details: Sequence[bytes], job: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """A trace does not name a Gloo call's group. Its size is known if all groups span the job."""
    sizes = {group.get("pg_size") for group in job.get("pg_config") or ()}
    group_size = job.get("world_size") if sizes == {job.get("world_size")} else None
    for index in np.flatnonzero(kernels.named(names.is_collective)).tolist():
        about = _args(kernels, index, details)
        shapes, types = (about.get(key) or [] for key in ("Input Dims", "Input type"))
        parts = [_bytes(math.prod(dims), kind) for dims, kind in zip(shapes, types, strict=False)]
        yield _row(kernels, index, kernels.names[kernels.name[index]]) | {
            "start_ns": kernels.start[index],
            "host_ns": 0,
            "group_size": group_size,
            "bytes": sum(filter(None, parts)) if parts and None not in parts else None,
        }


def _args(events: Events, at: int, details: Sequence[bytes]) -> dict[str, Any]:
    index = events.column("detail")[at]
    return dict(msgspec.json.decode(details[index]) or {}) if index >= 0 else {}


def _row(kernels: Events, index: int, collective: str) -> dict[str, Any]:
    return {
        "collective": collective,
        "is_share": names.operation(collective) in ("all_gather", "gather"),
        "launch": index,
        "kernel_start_ns": kernels.start[index],
        "kernel_ns": kernels.end[index] - kernels.start[index],
        "device": kernels.column("device")[index],
    }


def _enclosing(outer: Events, api: Events, launch: Ints) -> Ints:
    """For each `launch` in `api`, the index of the event that encloses it on its thread, or -1."""
    found = np.full(len(launch), -1)
    for thread in np.unique(outer.column("thread")) if len(api) else ():
        own = np.flatnonzero(outer.column("thread") == thread)
        before = np.searchsorted(outer.start[own], api.start[launch], side="right") - 1
        inside = (before >= 0) & (outer.end[own[before]] >= api.end[launch])
        inside &= (launch >= 0) & (api.column("thread")[launch] == thread)
        found[inside] = own[before[inside]]
    return found


def _bytes(elements: int, dtype: Any) -> int | None:
    name = re.sub(r"c10::|\W", "", str(dtype).lower())
    item = 1 if name.startswith(("float8", "float4")) else _ITEM_BYTES.get(name)
    return elements * item if item and elements >= 0 else None


def _communicator(about: dict[str, Any]) -> str | None:
    """Groups that were split from one parent can share a name, so add their first rank."""
    if (name := about.get("Process Group Name", about.get("Process Group ID"))) is None:
        return None
    first = re.match(r"\[([1-9]\d*)", str(about.get("Process Group Ranks")))
    return f"{name}@{first[1]}" if first else str(name)
