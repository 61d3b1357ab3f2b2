"""Statistics by name, per rank and for the whole job, without keeping the events."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from rackbook.nsight.readers.trace import Ints, ints

_MAX_DISTINCT = 500_000  # distinct values kept for the job's medians, before rounding starts
_ROUNDED_BITS = 11  # within 0.05%


class Counts(NamedTuple):
    """How often each value occurred for each name, sorted by name and then by value."""

    name: Ints
    value: Ints
    times: Ints

    @classmethod
    def of(cls, name: Ints, value: Ints, times: Ints | None = None) -> "Counts":
        if not len(name):
            return cls(ints(), ints(), ints())
        low = int(value.min())
        width = int(value.max()) - low + 1
        if width * (int(name.max()) + 1) >= 2**63:
            order = np.lexsort((value, name))
        elif times is None:  # sorting one key without weights is much faster
            keys, counted = np.unique(name * width + (value - low), return_counts=True)
            return cls(keys // width, keys % width + low, counted)
        else:
            order = np.argsort(name * width + (value - low), kind="stable")
        name, value = name[order], value[order]
        first = np.flatnonzero(np.r_[True, (np.diff(name) != 0) | (np.diff(value) != 0)])
        weights = np.ones_like(name) if times is None else times[order]
        return cls(name[first], value[first], np.add.reduceat(weights, first))

    @property
    def firsts(self) -> Ints:
        return np.flatnonzero(np.diff(self.name, prepend=-1))

    def medians(self) -> NDArray[np.float64]:
        passed, count = np.cumsum(self.times), np.add.reduceat(self.times, self.firsts)
        before = np.cumsum(count) - count
        low, high = (
            self.value[np.searchsorted(passed, before + place, side="right")]
            for place in ((count - 1) // 2, count // 2)
        )
        return np.asarray((low + high) / 2)


class Tally:
    """The statistics of one kind of event on one rank."""

    def __init__(self, label: Callable[[int], str], name: Ints, value: Ints) -> None:
        self.counts = name, value, times = Counts.of(name, value)
        firsts = self.counts.firsts
        self.names = list(map(label, name[firsts].tolist()))
        self.lengths = lengths = np.diff(firsts, append=len(name))
        count, total = np.add.reduceat(times, firsts), np.add.reduceat(value * times, firsts)
        apart = value - np.repeat(total / count, lengths)
        self.columns = {
            "count": count,
            "total": total,
            "median": self.counts.medians(),
            "min": value[firsts],
            "max": value[firsts + lengths - 1],
            "squares": np.add.reduceat(apart**2 * times, firsts),
        }


class Pool:
    """The tallies of all ranks. Its size grows with the number of names, hardly with the events."""

    def __init__(self, unit: str = "ns") -> None:
        self._unit = unit
        self._names: dict[str, int] = {}
        self._rows: list[dict[str, NDArray[Any]]] = []
        self._counts: list[Counts] = []
        self._kept = 0

    def add(self, who: int, tally: Tally) -> None:
        name = ints(self._names.setdefault(name, len(self._names)) for name in tally.names)
        self._rows.append(tally.columns | {"name": name, "who": np.full(len(name), who)})
        self._counts.append(tally.counts._replace(name=np.repeat(name, tally.lengths)))

    def compact(self) -> None:
        """Limit the memory in use. Call it between files, so that one file's medians stay exact."""
        if sum(len(counts.name) for counts in self._counts) > self._kept + _MAX_DISTINCT / 5:
            name, value, times = merged = self._merged()
            if len(name) > _MAX_DISTINCT:
                step = 2 ** (np.frexp(value)[1].astype(np.int64) - _ROUNDED_BITS).clip(0)
                merged = Counts.of(name, (value + step // 2) // step * step, times)
            self._counts, self._kept = [merged], len(merged.name)

    def _merged(self) -> Counts:
        return Counts.of(*map(np.concatenate, zip(*self._counts, strict=True)))

    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {key: np.concatenate([rows[key] for rows in self._rows]) for key in self._rows[0]}
        )

    def of_job(self) -> pd.DataFrame:
        rows = self._table()
        alike = rows.groupby("name")
        mean = alike["total"].transform("sum") / alike["count"].transform("sum")
        rows["squares"] += rows["count"] * (rows["total"] / rows["count"] - mean) ** 2
        how = {"count": "sum", "total": "sum", "min": "min", "max": "max", "squares": "sum"}
        job = rows.groupby("name").agg(how).reset_index()
        job["median"] = np.clip(self._merged().medians(), job["min"], job["max"])
        job = self._finish(job, job["total"].sum()).astype({"name": "str"})
        return job.sort_values(f"total_{self._unit}", ascending=False, ignore_index=True)

    def by_rank(self, ranks: Sequence[int | None]) -> pd.DataFrame:
        """One row per rank and name. `ranks[who]` is None for a process that is not a rank."""
        rows = self._table()
        table = self._finish(rows, rows.groupby("who")["total"].transform("sum"))
        table.insert(0, "rank", pd.array(ranks, dtype="Int64")[rows["who"].to_numpy()])
        order = ["rank", f"total_{self._unit}"]
        return table.sort_values(order, ascending=[True, False], ignore_index=True)

    def _finish(self, rows: pd.DataFrame, whole: "pd.Series | int") -> pd.DataFrame:
        rows = rows.assign(
            mean=rows["total"] / rows["count"],
            std=np.sqrt(rows["squares"] / (rows["count"] - 1).clip(lower=1)),
        )
        statistics = ("total", "mean", "median", "min", "max", "std")
        return pd.DataFrame(
            {
                "name": pd.Categorical.from_codes(rows["name"], list(self._names)),
                "count": rows["count"],
                **{f"{statistic}_{self._unit}": rows[statistic] for statistic in statistics},
                "percent": 100 * rows["total"] / whole,
            }
        )
