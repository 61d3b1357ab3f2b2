"""Read the SQLite exports of Nsight Systems, schema 2.9 and later."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from rackbook.nsight.analysis.tally import Tally
from rackbook.nsight.readers import counters, names, nccl, nvtx, sanity_checks
from rackbook.nsight.readers.database import Database
from rackbook.nsight.readers.trace import (
    MIN_KERNEL_SHARE,
    Events,
    Trace,
    UnreadableError,
    by_gpu,
    zero_of,
)
from rackbook.nsight.wrapper.marks import RANK_VARIABLES, SIZE_VARIABLES
from rackbook.record.provenance import NODE_VARIABLE

KERNELS, API = "CUPTI_ACTIVITY_KIND_KERNEL", "CUPTI_ACTIVITY_KIND_RUNTIME"
GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
COPIES, FILLS = "CUPTI_ACTIVITY_KIND_MEMCPY", "CUPTI_ACTIVITY_KIND_MEMSET"

# CUpti_ActivityMemcpyKind from 1, then nsys's three kinds for unified memory. Old schemas have no
# table of these names.
_DIRECTIONS = ("HD", "DH", "HA", "AH", "AA", "AD", "DA", "DD", "HH", "PP", "HD", "DH", "DD")
_LAST_PLAIN, _FILL = 10, -2


@contextmanager
def _opened(path: Path) -> Iterator[Database]:
    with closing(Database(path)) as db:
        if "StringIds" not in db.tables:
            raise UnreadableError("it is a database, but not an export of Nsight Systems")
        held = (KERNELS, GRAPHS, COPIES, FILLS, API, counters.GPUS, counters.NICS)
        is_empty = all(db.value(table, "min(rowid)") is None for table in held)
        if is_empty and db.value(nvtx.TABLE, "start", nvtx.IS_RANGE) is None:
            raise UnreadableError("it has no CUDA or NVTX events. Capture with `-t cuda,nvtx`")
        yield db


def _name_column(db: Database) -> str:
    return f"coalesce({', '.join(db.existing(KERNELS, 'demangledName', 'shortName'))}, 0)"


def kernel_times(path: Path) -> Tally:
    """Read only kernel names and durations, packed into one column to save a table scan."""
    with _opened(path) as db:
        ids = (db.value("StringIds", "max(id)") or 0) + 2
        (packed,) = db.columns(KERNELS, f"(end - start) * {ids} + {_name_column(db)}")
        duration = packed // ids
        packed -= duration * ids
        return Tally(db.string, packed, duration)


def read(path: Path, source: str) -> list[Trace]:
    """One trace per process and GPU."""
    with _opened(path) as db:
        kinds = {
            "kernels": _on_gpu(db, KERNELS, _name_column(db)),
            "graphs": _on_gpu(db, GRAPHS, "graphId"),
            "copies": _copies(db),
            "api": _api(db),
            "ranges": nvtx.ranges(db),
        }
        callers, variables = nccl.by_process(db), _rank_variables(db)
        gpus = db.rows("TARGET_INFO_GPU", "id", "name")
        used_gpu = any(len(kinds[kind]) for kind in ("kernels", "graphs", "copies"))
        starts = np.concatenate([events.start[::100] for events in kinds.values()])
        shared = Trace(
            source=source,
            device="GPU" if used_gpu else "an unknown device",
            host=_host(db),
            gpus={index: str(name) for index, name in gpus if name},
            zero_ns=zero_of(
                int(np.median(starts)) if len(starts) else 0,
                db.value("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"),
            ),
            sampled=counters.read(db),
            diagnostics=_diagnostics(db),
        )
        length = db.value("ANALYSIS_DETAILS", "duration")
    counted = (pd.Series(events.column("pid")).value_counts() for events in kinds.values())
    sizes = pd.concat(counted).groupby(level=0).sum().to_dict()  # each process's number of events
    working = _gpu_processes(kinds, {pid for pid in callers if callers[pid].calls})
    ranks = working or [max(sizes, key=sizes.get, default=0)]
    traces: list[Trace] = []
    for pid in dict.fromkeys([*ranks, *sizes]):
        own = {kind: events[events.column("pid") == pid] for kind, events in kinds.items()}
        own, damage = sanity_checks.screen(own, (0, length) if length else None)
        for kind in ("kernels", "graphs"):
            own[kind] = _with_threads(own[kind], own["api"])
        own["api"] = own["api"].only()
        calls = callers.get(pid, nccl.Calls({}))
        # If a file has several ranks, the variables are their launcher's and identify no rank.
        told = variables if len(ranks) == 1 else {}
        rank_hints = calls.rank_hints() | {
            name: told[name] for name in RANK_VARIABLES if name in told
        }
        worlds = (told[name] for name in SIZE_VARIABLES if name in told)
        traces += by_gpu(
            replace(
                shared,
                **own,  # type: ignore[arg-type]
                pid=pid,
                rank_hints=rank_hints,
                world_size=next(worlds, calls.world_size()),
                is_rank=pid in ranks,
                damage=damage,
                calls=calls.joined(own["kernels"]),
            )
        )
        shared = replace(shared, sampled={})
    return traces


def _gpu_processes(kinds: dict[str, Events], calling: set[int]) -> list[int]:
    """The processes that count as ranks because they launch GPU work or call NCCL.

    In a job that uses NCCL, a process with no NCCL calls and very few kernels is only a helper.
    """
    launchers = np.concatenate([kinds[kind].column("pid") for kind in ("kernels", "graphs")])
    work = pd.Series(launchers).value_counts()
    least = MIN_KERNEL_SHARE * work.max() if calling else 0
    return sorted(calling.union(work.index[work >= least].tolist()))


def _on_gpu(db: Database, table: str, name: str) -> Events:
    start, end, ids, process, device, stream, correlation = db.columns(
        table, "start", "end", name, nvtx.pid("globalPid"), "deviceId", "streamId", "correlationId"
    )
    label = db.string if table == KERNELS else "graph {}".format
    more = {"pid": process, "device": device, "stream": stream, "correlation": correlation}
    return Events.labelled(start, end, ids, label, **more)


def _copies(db: Database) -> Events:
    common = ("start", "end", nvtx.pid("globalPid"), "deviceId", "bytes", "correlationId")
    both = db.columns(COPIES, *common, "copyKind"), db.columns(FILLS, *common, str(_FILL))
    start, end, process, device, size, correlation, kind = map(
        np.concatenate, zip(*both, strict=True)
    )

    def label(kind: int) -> str:
        if 0 < kind <= len(_DIRECTIONS):
            return names.copy(_DIRECTIONS[kind - 1], unified=kind > _LAST_PLAIN)
        return names.FILL if kind == _FILL else "[CUDA memcpy Unknown]"

    more = {"pid": process, "device": device, "bytes": size, "correlation": correlation}
    return Events.labelled(start, end, kind, label, **more)


def _api(db: Database) -> Events:
    start, end, name, thread, correlation = db.columns(
        API, "start", "end", "nameId", "globalTid", "correlationId"
    )
    more = {"pid": nvtx.pids(thread), "thread": thread, "correlation": correlation}
    return Events.labelled(start, end, name, db.string, **more)


def _with_threads(work: Events, api: Events) -> Events:
    """Keep the columns that the analysis needs, and add the thread of each launch."""
    thread = np.r_[api.column("thread"), -1][work.column("launch")]
    work = replace(work, more=work.more | {"thread": thread})
    return work.only("device", "stream", "launched", "thread")


def _diagnostics(db: Database) -> list[str]:
    """nsys's warnings and errors about CUDA and metrics, except the usual `No ... events`."""
    rows = db.rows("DIAGNOSTIC_EVENT", "text", where="severity IN (2, 3)")
    texts = dict.fromkeys(" ".join(str(text).split()) for (text,) in rows)
    return [text for text in texts if re.match(r"(?!No ).*\b(CUDA|CUPTI|NIC|[Mm]etrics)\b", text)]


def _host(db: Database) -> str | None:
    """The node's name. In a pod, only a variable can tell it."""
    is_node = f"name LIKE '%ENVIRONMENT_VARIABLE' AND value GLOB '{NODE_VARIABLE}=*'"
    node = str(db.value("META_DATA_CAPTURE", "value", is_node) or "").partition("=")[2].strip('"')
    return node or db.value("TARGET_INFO_SYSTEM_ENV", "value", "name = 'Hostname'") or None


def _rank_variables(db: Database) -> dict[str, int]:
    """Read the rank and world size. Other variables may hold secrets, and are skipped."""
    number = re.compile(rf'({"|".join(RANK_VARIABLES + SIZE_VARIABLES)})="?(\d{{1,7}})"?')
    values = db.rows("META_DATA_CAPTURE", "value", where="name LIKE '%ENVIRONMENT_VARIABLE'")
    matches = (number.fullmatch(str(value)) for (value,) in values)
    return {match[1]: int(match[2]) for match in matches if match}
