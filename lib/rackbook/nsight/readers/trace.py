"""What every capture reader returns: one rank's events, as arrays of nanoseconds."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

CPU = "CPU"  # the device of a trace whose operators are treated as kernels

# One row for each call of a collective. Calls that were grouped share a `launch`.
CALLS = {
    "communicator": "object",
    "group_size": "float64",
    "collective": "object",
    "bytes": "float64",
    "peer": "float64",  # of a send or a receive
    "is_share": "bool",  # `bytes` is one rank's part of the size as nccl-tests defines it
    "start_ns": "int64",
    "host_ns": "int64",
    "launch": "int64",  # the index of its first kernel, or -1
    "kernel_start_ns": "int64",
    "kernel_ns": "int64",
    "device": "int64",
}
# A process or GPU with less than this share of the busiest one's kernels is not a rank. Many ranks
# use GPU 0 once, by accident.
MIN_KERNEL_SHARE = 0.1


class UnreadableError(Exception):
    """A file cannot be read. The message says why."""


def ints(values: Iterable[Any] = ()) -> Ints:
    return np.fromiter(values, np.int64)


def whole_number(value: Any, otherwise: int) -> int:
    """Kineto writes -1 for none, and a tool that rewrote the trace may write 8 as 8.0 or "8"."""
    return int(float(value)) if re.fullmatch(r"\d+(\.0)?", str(value)) else otherwise


def zero_of(a_time: int, base: Any) -> int:
    """The origin of a file's times. Some files give a base although they count from the epoch."""
    return 0 if a_time > 10**18 else int(base or 0)


def calls_table(rows: Sequence[dict[str, Any]]) -> pd.DataFrame:
    columns = {}
    for name, kind in CALLS.items():
        missing = {"launch": -1, "device": -1, "kernel_start_ns": 0, "kernel_ns": 0}.get(name)
        columns[name] = np.array([row.get(name, missing) for row in rows], kind)
    return pd.DataFrame(columns)


@dataclass(frozen=True)
class Events:
    """Named intervals. `name` indexes `names`, and `more` holds any further columns."""

    start: Ints = field(default_factory=ints)
    end: Ints = field(default_factory=ints)
    name: Ints = field(default_factory=ints)
    names: Sequence[str] = ()
    more: dict[str, Ints] = field(default_factory=dict)

    @classmethod
    def labelled(
        cls, start: Ints, end: Ints, ids: Ints, label: Callable[[int], str], **more: Ints
    ) -> "Events":
        """Events whose names are looked up once for each id."""
        codes, distinct = pd.factorize(ids)
        merged, names = pd.factorize(np.array(list(map(label, distinct.tolist())), object))
        return cls(start, end, merged[codes], list(names), more)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, which: Mask | Ints) -> "Events":
        if which.dtype == bool and which.all():
            return self
        more = {key: column[which] for key, column in self.more.items()}
        return Events(self.start[which], self.end[which], self.name[which], self.names, more)

    def renamed(self, rename: Callable[[str], str]) -> "Events":
        """The same events under new names. Events whose new names are equal are one kind."""
        return self.labelled(self.start, self.end, self.name, lambda at: rename(self.names[at]))

    def only(self, *columns: str) -> "Events":
        return replace(self, more={key: self.column(key) for key in columns})

    def label(self, name: int) -> str:
        return self.names[name]

    def column(self, key: str) -> Ints:
        return self.more[key] if len(self) else ints()

    def named(self, test: Callable[[str], object]) -> Mask:
        return np.array([bool(test(name)) for name in self.names], bool)[self.name]

    @property
    def duration(self) -> Ints:
        return self.end - self.start


@dataclass(frozen=True)
class Damage:
    """What a profiler recorded wrongly or not at all."""

    impossible: dict[str, int] = field(default_factory=dict)  # events set aside, by kind
    missing: int = 0  # launches without a kernel
    beside: Ints = field(default_factory=ints)  # the starts of the kernels next to lost GPU events


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One process. Its times count from `zero_ns`, a time since the epoch."""

    source: str
    host: str | None = None
    pid: int | None = None
    gpus: dict[int, str] = field(default_factory=dict)
    device: str = "GPU"
    zero_ns: int = 0
    # its rank number, according to each source
    rank_hints: dict[str, int] = field(default_factory=dict)
    world_size: int | None = None
    is_rank: bool = True  # not a launcher or a data loader
    owns_host: bool = True  # if a process has several GPUs, only one counts its ranges
    kernels: Events = field(default_factory=Events)  # with `device`, `stream` and `launched`
    graphs: Events = field(default_factory=Events)  # the same
    copies: Events = field(default_factory=Events)  # with `device` and `bytes`
    api: Events = field(default_factory=Events)
    ranges: Events = field(default_factory=Events)
    calls: pd.DataFrame = field(default_factory=lambda: calls_table([]))
    damage: Damage = field(default_factory=Damage)
    diagnostics: Sequence[str] = ()  # the profiler's own warnings
    # The counters sampled on its node: `gpu_metrics` and `nic_metrics`.
    sampled: dict[str, pd.DataFrame] = field(default_factory=dict)


def by_gpu(trace: Trace) -> Iterator[Trace]:
    """Split a process that uses several GPUs into one rank per GPU."""
    used = np.concatenate([trace.kernels.column("device"), trace.graphs.column("device")])
    found, work = np.unique(used, return_counts=True)
    devices = found[work >= MIN_KERNEL_SHARE * work.max(initial=0)].tolist()
    if len(devices) < 2:
        name = trace.gpus.get(devices[0], trace.device) if devices else trace.device
        yield replace(trace, device=name)
        return
    for place, device in enumerate(devices):
        # The first rank also gets the work of the GPUs that are hardly used.
        own = partial(np.isin, test_elements=[device] if place else devices[1:], invert=not place)
        yield replace(
            trace,
            device=trace.gpus.get(device, trace.device),
            rank_hints={},
            world_size=None,
            kernels=trace.kernels[own(trace.kernels.column("device"))],
            graphs=trace.graphs[own(trace.graphs.column("device"))],
            copies=trace.copies[own(trace.copies.column("device"))],
            calls=trace.calls[own(trace.calls["device"].to_numpy())],
            api=Events() if place else trace.api,
            sampled={} if place else trace.sampled,
            owns_host=not place,
            damage=Damage(beside=trace.damage.beside) if place else trace.damage,
        )
