"""The captures of one job, as tables."""

import warnings
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from rackbook.errors import UsageError
from rackbook.inputs.paths import Paths, as_text
from rackbook.nsight.analysis import digest, lateness, matching, numbering
from rackbook.nsight.analysis.activity import CATEGORIES
from rackbook.nsight.analysis.digest import KINDS, Digest
from rackbook.nsight.analysis.events import read_events
from rackbook.nsight.analysis.tally import Pool, Tally
from rackbook.nsight.readers import formats, names, nsys
from rackbook.nsight.readers.trace import CPU
from rackbook.prose import count, listing, suggest

_PLAUSIBLE_KERNEL_NS = 10**9  # a longer kernel needs the checks of a full read
TIMES = [f"{name}_ns" for name in CATEGORIES]


def read(
    paths: Paths,
    *,
    step: str | None = None,
    group_size: int | None = None,
    communication: str | Sequence[str] | None = None,
) -> "Profile":
    """Read the captures of one job, and return them as a `Profile`.

    paths: nsys reports, their SQLite exports or PyTorch traces, as a file, folder, glob or list.

    step: part of the name of a range or kernel that occurs once per step.

    group_size: the number of ranks per communicator, if the captures do not record it.

    communication: more kernels to count as communication, as parts of names or regular expressions.

    A file that cannot be read causes a warning. If no file can be read, a ValueError is raised.
    """
    profile = Profile(paths, step, group_size, communication)
    profile.kernel_summary()
    for path, reason in profile.unread.items():
        warnings.warn(f"{path} was skipped: {reason}.", stacklevel=2)
    for warning in profile.stale.values():
        warnings.warn(warning, stacklevel=2)
    for own in profile.digests.values() if "_reduced" in vars(profile) else ():
        if number := sum(own.damage.impossible.values()):
            left_out = f"events with impossible times were left out ({number:,})"
            warnings.warn(f"{own.about['source']}: {left_out}.", stacklevel=2)
    return profile


class Profile:
    """The captures of one job. Files are read on first use, and reduced one at a time.

    `kernel_summary`, `summary`, `messages` and `events` return DataFrames. `ranks` and `steps` are
    DataFrames with the time per category.
    """

    def __init__(
        self,
        paths: Paths,
        step: str | None = None,
        group_size: int | None = None,
        communication: str | Sequence[str] | None = None,
    ) -> None:
        self.step, self.group_size = step, group_size
        patterns = [communication] if isinstance(communication, str) else communication or ()
        self.communication = tuple(filter(None, patterns))
        self._paths = formats.choose(paths)
        self._summaries: dict[str, pd.DataFrame] = {}
        self.unread: dict[Path, str] = {}
        self.stale = formats.stale(self._paths)

    def __repr__(self) -> str:
        return f"Profile({count(len(self._paths) - len(self.unread), 'file')})"

    def kernel_summary(self) -> pd.DataFrame:
        """One row per kernel `name`, over all ranks, longest total time first.

        The columns are `name`, `count`, `total_ns`, `mean_ns`, `median_ns`, `min_ns`, `max_ns`,
        `std_ns` and `percent`.
        """
        if "_reduced" in vars(self) or not all(map(formats.is_export, self._paths)):
            return self.summary("kernels")
        quick = self._kernel_summary_only
        return self.summary("kernels") if quick is None else quick.copy()

    def is_communication(self, kernel: str) -> bool:
        return names.is_communication(kernel, self.communication)

    def summary(self, kind: str, *, by_rank: bool = False) -> pd.DataFrame:
        """The columns of `kernel_summary` for one kind of event, for the job or for each rank.

        kind: `kernels`, `kernel_pace`, `graphs`, `cuda_api`, `memory_time`, `memory_size` (in
        bytes), `ranges` (named as in nsys) or `grouped_ranges` (without PyTorch's serial numbers).
        """
        if kind not in KINDS:
            raise UsageError(f"there is no summary of {kind!r}. {suggest(kind, KINDS)}")
        pool = self._reduced[1][kind]
        if by_rank:
            table = pool.by_rank([rank for rank, _ in self._numbers])
        elif (table := self._summaries.get(kind)) is None:
            table = self._summaries[kind] = pool.of_job()
        if kind in ("cuda_api", "step_api"):
            # Strip the version after summing, as nsys does. With backtraces enabled, a call is
            # recorded under both names.
            return table.assign(name=table["name"].str.replace(r"_v\d{4}$", "", regex=True))
        return table.copy()

    def synchronising(self, *, by_rank: bool = False) -> pd.DataFrame:
        """The rows of the CUDA API summary whose calls block the host until the GPU is done."""
        calls = self.summary("cuda_api", by_rank=by_rank)
        return calls[calls["name"].str.contains("Synchronize")].reset_index(drop=True)

    def messages(self) -> pd.DataFrame:
        """One row per call of a collective. Grouped calls repeat the time of their shared kernel.

        The columns are `rank`, `communicator`, `group_size`, `collective`, `bytes`, `start_ns`,
        `kernel_ns`, `host_ns` and `launch`.
        """
        calls = self.calls
        table = calls[["rank", "communicator", "group_size", "collective", "bytes", "start_ns"]]
        kinds = {"communicator": "string", "collective": "string"}
        return table.astype(kinds | {"group_size": "Int64", "bytes": "Int64"}).assign(
            kernel_ns=calls["kernel_ns"].astype("Int64").mask(calls["launch"] < 0),
            host_ns=calls["host_ns"],
            launch=calls["launch"].astype("Int64").mask(calls["launch"] < 0),
        )

    def events(self, ranks: int | Iterable[int] | None = None) -> pd.DataFrame:
        """One row per kernel launch, sorted by rank and start.

        ranks: a rank or a list of ranks. Default: all. Their files are read again on each call,
            and the result takes about 50 bytes per kernel.

        The columns are `rank`, `stream` (empty on CPUs), `start_ns` (since the epoch, by the
        node's own clock), `duration_ns`, `step` (empty outside whole, intact steps),
        `is_communication`, `short_name` and `name`.
        """
        ranks = [int(ranks)] if isinstance(ranks, int | np.integer) else ranks
        wanted = set(self.digests if ranks is None else ranks)
        if missing := sorted(wanted - set(self.digests)):
            raise UsageError(
                f"the captures have no rank {listing(missing)}. They have {listing(self.digests)}."
            )
        files: dict[Path, list[int | None]] = {}
        paths = {as_text(path): path for path in self._paths}
        for (rank, _), own in zip(self._numbers, self._reduced[0], strict=True):
            files.setdefault(paths[own.about["source"]], []).append(
                rank if rank in wanted else None
            )
        return read_events(files, self.digests, self.is_communication)

    @cached_property
    def digests(self) -> dict[int, Digest]:
        pairs = zip(self._numbers, self._reduced[0], strict=True)
        ranks = dict(sorted((rank, own) for (rank, _), own in pairs if rank is not None))
        return digest.with_consistent_steps(ranks)

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """One row per rank: where it ran, and its time per category over the whole capture."""
        by = dict(self._numbers)
        rows = [{"rank": r, **own.about, "numbered_by": by[r]} for r, own in self.digests.items()]
        return pd.DataFrame(rows).astype({"host": "string", "pid": "Int64", "world_size": "Int64"})

    @cached_property
    def steps(self) -> pd.DataFrame:
        """One row per rank and step, with the time per category."""
        parts = [
            np.column_stack([np.full(len(own.steps), rank), np.arange(len(own.steps)), own.steps])[
                own.counted
            ]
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
        """The sum of `values` per step, as the mean over all ranks."""
        return float(values[launches["step"] >= 0].sum() / max(1, len(self.steps)))

    def step_summary(self, kind: str) -> pd.DataFrame:
        """Each name's mean `count` and `total_ns` per step, and its `median_ns`, longest first."""
        rows = self.summary(f"step_{kind}", by_rank=True)
        rows = rows[rows["rank"].isin(self.steps["rank"])].astype({"name": "str"})
        # If a process has several GPUs, only its first rank has the host's events.
        steps = (
            self.steps if kind == "kernels" else self.steps[self.steps["rank"].isin(rows["rank"])]
        )
        sums = rows.groupby("name")[["count", "total_ns"]].sum() / max(1, len(steps))
        # Use the same medians as the report's tables, where those have the same names.
        whole = self.summary({"kernels": "kernels", "api": "cuda_api"}.get(kind, f"step_{kind}"))
        medians = whole.groupby("name")["median_ns"].first()
        return sums.join(medians).sort_values("total_ns", ascending=False)

    @cached_property
    def step_kernels(self) -> pd.DataFrame:
        return self.step_summary("kernels")

    @cached_property
    def step_ns(self) -> float:
        return float(self.steps["total_ns"].mean())

    @cached_property
    def late(self) -> pd.DataFrame:
        return lateness.judge(self.matched.launches, self.steps, on_cpu=self.on_cpu)

    @property
    def late_ranks(self) -> list[int]:
        """The ranks that were found to be late, most costly first."""
        return list(self.late["rank"][self.late["verdict"] == lateness.LATE].unique())

    @property
    def has_gaps(self) -> bool:
        """Whether the values per step include steps that lost events, as no other steps remain."""
        return any(len(own.intact) and not own.intact.any() for own in self.digests.values())

    @property
    def on_cpu(self) -> bool:
        return bool((self.ranks["device"] == CPU).any())

    @property
    def label(self) -> str:
        """The number of ranks and their hardware, for plot titles."""
        devices = listing(self.ranks["device"].unique(), 3)
        where = "CPU (not GPU)" if devices == CPU else devices
        seen, world = len(self.ranks), int(self.ranks["world_size"].fillna(0).max())
        ranks = f"{seen:,} of {count(world, 'rank')}" if seen < world else count(seen, "rank")
        return f"{ranks} on {where}"

    @cached_property
    def stepped(self) -> pd.DataFrame:
        """The rows of `ranks` that the per-step values are computed from."""
        return self.ranks[self.ranks["rank"].isin(self.steps["rank"])]

    @property
    def period(self) -> str:
        """What per-step values refer to: a `step`, an inferred `cycle`, or the whole `capture`."""
        found_by = next(iter(self.stepped["steps_by"]), "nothing")
        if found_by == "nothing":
            return "capture"
        return "step" if self.step or found_by == "range" else "cycle"

    @property
    def per(self) -> str:
        return "in the capture" if self.period == "capture" else f"per {self.period}"

    @cached_property
    def _kernel_summary_only(self) -> pd.DataFrame | None:
        """Reading only the kernels is five times as fast. It gives None if anything looks wrong."""
        pool = Pool()
        for _, tally in formats.each(self._paths, nsys.kernel_times):
            if isinstance(tally, str):
                return None
            pool.compact()
            pool.add(0, tally)
        table = pool.of_job()
        is_plausible = (table["min_ns"] > 0) & (table["max_ns"] < _PLAUSIBLE_KERNEL_NS)
        return table if is_plausible.all() else None

    @cached_property
    def _reduced(self) -> tuple[list[Digest], dict[str, Pool]]:
        def reduce(path: Path) -> list[tuple[Digest, dict[str, Tally]]]:
            return [
                digest.reduce(trace, self.step, self.communication)
                for trace in formats.traces(path)
            ]

        digests: list[Digest] = []
        pools = {kind: Pool(unit) for kind, unit in KINDS.items()}
        for path, processes in formats.each(self._paths, reduce):
            if isinstance(processes, str):
                self.unread[path] = processes
                continue
            for pool in pools.values():
                pool.compact()
            for own, tallies in processes:
                for kind, tally in tallies.items():
                    pools[kind].add(len(digests), tally)
                digests.append(own)
        if len(self.unread) == len(self._paths):
            reasons = [f"{path}: {reason}." for path, reason in list(self.unread.items())[:3]]
            more = f" {len(self.unread) - 3:,} more files failed." if len(self.unread) > 3 else ""
            raise UsageError(f"no capture could be read. {' '.join(reasons)}{more}")
        return digests, pools

    @cached_property
    def _numbers(self) -> list[tuple[int | None, str]]:
        digests = self._reduced[0]
        numbers = iter(numbering.number([own for own in digests if own.is_rank]))
        return [next(numbers) if own.is_rank else (None, "") for own in digests]
