"""The captures of one job, as tables."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.paths import Paths
from rackbook.nsight import digest, exported, lateness, matching, numbering, sources
from rackbook.nsight.activity import CATEGORIES
from rackbook.nsight.digest import KINDS, Digest
from rackbook.nsight.tally import Pool, Tally
from rackbook.nsight.trace import CPU
from rackbook.prose import count, listing, suggest

TIMES = [f"{name}_ns" for name in CATEGORIES]


def read(paths: Paths, *, step: str | None = None, group_size: int | None = None) -> "Profile":
    """Read a job's nsys reports, their SQLite exports or its PyTorch traces.

    `paths` is a file, a folder, a glob or a list of them. A file that cannot be read is named in
    a warning, or in a ValueError where none can. `step` is part of the name of a range or kernel
    that comes once a step, and `group_size` stands in where a capture does not give one.
    """
    profile = Profile(paths, step, group_size)
    profile.kernel_summary()
    for path, reason in profile.unread.items():
        warnings.warn(f"{path} is left out: {reason}.", stacklevel=2)
    for doubt in profile.stale.values():
        warnings.warn(doubt, stacklevel=2)
    return profile


class Profile:
    """Files are read when first needed, and reduced one by one."""

    def __init__(
        self, paths: Paths, step: str | None = None, group_size: int | None = None
    ) -> None:
        self.step, self.group_size = step, group_size
        self._paths = sources.choose(paths)
        self._summaries: dict[str, pd.DataFrame] = {}
        self.unread: dict[Path, str] = {}
        self.stale = sources.stale(self._paths)

    def __repr__(self) -> str:
        return f"Profile({count(len(self._paths) - len(self.unread), 'file')})"

    def kernel_summary(self) -> pd.DataFrame:
        """Each kernel's `name`, `count`, `total_ns` and statistics, over all ranks."""
        if "_reduced" in vars(self) or not all(map(sources.is_export, self._paths)):
            return self.summary("kernels")
        return self._kernels_alone.copy()

    def summary(self, kind: str, *, by_rank: bool = False) -> pd.DataFrame:
        """The same for `cuda_api`, `memory_time`, `memory_size`, `graphs`, `ranges` and others."""
        if kind not in KINDS:
            raise UsageError(f"there is no summary of {kind!r}. {suggest(kind, KINDS)}")
        pool = self._reduced[1][kind]
        if by_rank:
            table = pool.by_rank([rank for rank, _ in self._numbers])
        elif (table := self._summaries.get(kind)) is None:
            table = self._summaries[kind] = pool.of_job()
        if kind == "cuda_api":
            # Only now, as nsys does: with backtraces on, a call is recorded under both names.
            return table.assign(name=table["name"].str.replace(r"_v\d{4}$", "", regex=True))
        return table.copy()

    def synchronising(self, *, by_rank: bool = False) -> pd.DataFrame:
        """The rows of the CUDA API's summary that block the host until the GPU is done."""
        calls = self.summary("cuda_api", by_rank=by_rank)
        return calls[calls["name"].str.contains("Synchronize")].reset_index(drop=True)

    def messages(self) -> pd.DataFrame:
        """One row for each call of a collective. Grouped calls repeat their one kernel's time."""
        calls = self.calls
        table = calls[["rank", "communicator", "group_size", "collective", "bytes", "start_ns"]]
        kinds = {"communicator": "string", "collective": "string"}
        return table.astype(kinds | {"group_size": "Int64", "bytes": "Int64"}).assign(
            kernel_ns=calls["kernel_ns"].astype("Int64").mask(calls["launch"] < 0),
            host_ns=calls["host_ns"],
            launch=calls["launch"].astype("Int64").mask(calls["launch"] < 0),
        )

    @cached_property
    def digests(self) -> dict[int, Digest]:
        pairs = zip(self._numbers, self._reduced[0], strict=True)
        ranks = dict(sorted((rank, own) for (rank, _), own in pairs if rank is not None))
        return digest.with_steps_alike(ranks)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """One row a rank: where it ran, and its time from first to last work, split five ways."""
        by = dict(self._numbers)
        rows = [{"rank": r, **own.about, "numbered_by": by[r]} for r, own in self.digests.items()]
        return pd.DataFrame(rows).astype({"host": "string", "pid": "Int64", "world_size": "Int64"})

    @cached_property
    def steps(self) -> pd.DataFrame:
        """The same split for each rank and step."""
        parts = [
            np.column_stack([np.full(len(own.steps), rank), np.arange(len(own.steps)), own.steps])
            for rank, own in self.digests.items()
        ]
        table = pd.DataFrame(np.concatenate(parts), columns=["rank", "step", "start_ns", *TIMES])
        return table.assign(total_ns=table[TIMES].sum(axis=1))

    @cached_property
    def calls(self) -> pd.DataFrame:
        parts = [own.calls for own in self.digests.values()]
        calls = pd.concat(parts, ignore_index=True)
        calls = calls.astype({"communicator": "category", "collective": "category"})
        calls.insert(0, "rank", np.repeat(list(self.digests), list(map(len, parts))))
        return calls.assign(group_size=matching.group_sizes(calls, self.ranks, self.group_size))

    @cached_property
    def matched(self) -> matching.Matched:
        return matching.match(self.calls, self.ranks)

    def per_step(self, launches: pd.DataFrame, values: pd.Series) -> float:
        """What a figure of some launches adds up to in one step, as the mean over all ranks."""
        return float(values[launches["step"] >= 0].sum() / max(1, len(self.steps)))

    @cached_property
    def step_kernels(self) -> pd.DataFrame:
        """Each kernel's `count` and `total_ns` in the mean step, the longest first."""
        rows = self.summary("step_kernels", by_rank=True)
        rows = rows[rows["rank"].isin(self.steps["rank"])].astype({"name": "str"})
        sums = rows.groupby("name")[["count", "total_ns"]].sum()
        return sums.sort_values("total_ns", ascending=False) / max(1, len(self.steps))

    @cached_property
    def step_ns(self) -> float:
        return float(self.steps["total_ns"].mean())

    @cached_property
    def late(self) -> pd.DataFrame:
        return lateness.judge(self.matched.launches, self.steps, on_cpu=self.on_cpu)

    @property
    def on_cpu(self) -> bool:
        return bool((self.ranks["device"] == CPU).any())

    @property
    def label(self) -> str:
        """What was captured, for the title of every figure."""
        devices = listing(self.ranks["device"].unique(), 3)
        where = "CPU, with operators as kernels" if devices == CPU else devices
        seen, world = len(self.ranks), int(self.ranks["world_size"].fillna(0).max())
        ranks = f"{seen:,} of {count(world, 'rank')}" if seen < world else count(seen, "rank")
        return f"{ranks} on {where}"

    @cached_property
    def stepped(self) -> pd.DataFrame:
        """The rows of `ranks` that the figures of a step are of."""
        return self.ranks[self.ranks["rank"].isin(self.steps["rank"])]

    @property
    def period(self) -> str:
        """What a step really is: a `step`, an inferred `cycle`, or the whole `capture`."""
        found_by = next(iter(self.stepped["steps_by"]), "nothing")
        if found_by == "nothing":
            return "capture"
        return "step" if self.step or found_by == "range" else "cycle"

    @property
    def per(self) -> str:
        return "in the capture" if self.period == "capture" else f"a {self.period}"

    @cached_property
    def _kernels_alone(self) -> pd.DataFrame:
        """Five times as fast as reading everything."""
        pool = Pool()
        skimmed = sources.each(self._paths, exported.kernel_times)
        for tally in self._readable(skimmed):
            pool.make_room()
            pool.add(0, tally)
        return pool.of_job()

    @cached_property
    def _reduced(self) -> tuple[list[Digest], dict[str, Pool]]:
        def reduce(path: Path) -> list[tuple[Digest, dict[str, Tally]]]:
            return [digest.reduce(trace, self.step) for trace in sources.traces(path)]

        digests: list[Digest] = []
        pools = {kind: Pool(unit) for kind, unit in KINDS.items()}
        for processes in self._readable(sources.each(self._paths, reduce)):
            for pool in pools.values():
                pool.make_room()
            for own, tallies in processes:
                for kind, tally in tallies.items():
                    pools[kind].add(len(digests), tally)
                digests.append(own)
        return digests, pools

    @cached_property
    def _numbers(self) -> list[tuple[int | None, str]]:
        digests = self._reduced[0]
        numbers = iter(numbering.number([own for own in digests if own.is_rank]))
        return [next(numbers) if own.is_rank else (None, "") for own in digests]

    def _readable(self, outcomes: Iterator[tuple[Path, sources.T | str]]) -> Iterator[sources.T]:
        for path, outcome in outcomes:
            if isinstance(outcome, str):
                self.unread[path] = outcome
            else:
                yield outcome
        if len(self.unread) == len(self._paths):
            reasons = [f"{path}: {reason}." for path, reason in list(self.unread.items())[:3]]
            more = f" Nor could {len(self.unread) - 3:,} more." if len(self.unread) > 3 else ""
            raise UsageError(f"no capture could be read. {' '.join(reasons)}{more}")
