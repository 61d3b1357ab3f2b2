"""The shape of a curve of bandwidth by message size: its plateau, latency and drops.

A curve has a few dozen points, and a folder of logs has thousands of curves. At that size, lists
are much faster than one DataFrame per curve.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import median, median_high, median_low
from typing import Literal, NamedTuple, TypeVar

import pandas as pd

from rackbook.collectives.analysis.tables import UNKNOWN, as_launches
from rackbook.stats.variation import spread

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

SMALL_BYTES = 64 << 10  # up to this size, the time of a call is mostly latency
LARGE_BYTES = 32 << 20  # from this size, a healthy GPU system repeats within a few percent
_FLAT = 1.07  # a plateau changes by less than this factor per doubling of the size
_DIP = 0.8  # of the bandwidth at a smaller size, or of the fastest repeat
_COLLAPSE = 0.5


class Setup(NamedTuple):
    """The columns that are the same in every row of a curve. An unknown number is 0."""

    source: str
    series: str
    collective: str
    gpu: str
    dtype: str
    reduction: str
    algorithm: str
    cluster: str
    ranks: int
    nodes: int
    group_size: int
    nvlink_domains: int
    nics: int
    link_gbit_s: float
    link_detected: bool
    mean_time_us: float  # only torch measures it


class Sample(NamedTuple):
    launch: int
    bytes: int
    in_place: bool
    time_us: float  # 0 if the log has none
    algbw_gb_s: float
    busbw_gb_s: float
    wrong: int | None
    complete: bool
    launch_bound: bool
    failed: bool

    @property
    def rate(self) -> float:
        """The most precise algbw. Logs print small rates as 0.00, and long times as 1.6e+07."""
        if self.algbw_gb_s >= 1 or not self.time_us:
            return self.algbw_gb_s
        return self.bytes / self.time_us / 1e3


class End(NamedTuple):
    """A curve at its largest sizes. The trend is "unknown" if those are too few or uneven."""

    trend: Literal["plateau", "rising", "falling", "unknown"]
    busbw_gb_s: float
    sizes: list[int]  # the sizes that the bandwidth is taken from
    gain: float = 1  # the factor by which a plateau changes per doubling of the size


class SlowRepeats(NamedTuple):
    """Repeats of one size that are much slower than the fastest."""

    bytes: int
    slow: int
    repeats: int
    worst_gb_s: float
    best_gb_s: float


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(eq=False)
class Curve:
    """One collective of one series."""

    setup: Setup
    name: str  # for use in a sentence
    all_samples: list[Sample]

    @property
    def on_cpu(self) -> bool:
        return self.setup.gpu == "CPU"

    @property
    def has_one_rank(self) -> bool:
        return self.setup.group_size == 1

    @property
    def is_complete(self) -> bool:
        return all(sample.complete for sample in self.all_samples)

    @cached_property
    def samples(self) -> list[Sample]:
        """Those of one placement: out of place if it was measured, as is customary."""
        return [sample for sample in self.all_samples if not sample.in_place] or self.all_samples

    @cached_property
    def by_size(self) -> dict[int, list[Sample]]:
        return dict(sorted(grouped(self.samples, lambda sample: sample.bytes).items()))

    @cached_property
    def busbw(self) -> dict[int, float]:
        """The median at each size. Of two middle launches, the slower one is used."""
        return {size: median_low(s.busbw_gb_s for s in own) for size, own in self.by_size.items()}

    def rate(self, size: int) -> float:
        return median_low(sample.rate for sample in self.by_size[size])

    @cached_property
    def peak_bytes(self) -> int:
        return max(self.by_size, key=self.rate)

    @cached_property
    def end(self) -> End:
        """The median over the last two doublings of size if they are flat, else the last value."""
        sizes = list(self.by_size)
        top = [size for size in sizes if size > sizes[-1] / 4.2]
        top = top if top[1:] else sizes[-2:]
        last, rates = self.busbw[top[-1]], list(map(self.rate, top))
        if top[-1] < max(1.9 * top[0], SMALL_BYTES + 1) or not min(rates) > 0:
            return End("unknown", last, top[-1:])
        gain = (rates[-1] / rates[0]) ** (1 / math.log2(top[-1] / top[0]))
        if gain > _FLAT and rates[-1] * _FLAT < rates[-2]:  # it rose, and then fell
            return End("unknown", last, top[-1:])
        if not 1 / _FLAT <= gain <= _FLAT:
            return End("rising" if gain > 1 else "falling", last, top[-1:])
        # Computed per launch, as in `metrics`, so that expectations check the reported value.
        plateaus = [median(s.busbw_gb_s for s in own) for own in self.per_launch(top).values()]
        value = median_low(plateaus) if plateaus else median(self.busbw[size] for size in top)
        return End("plateau", value, top, gain)

    @cached_property
    def _small_times(self) -> dict[int, float]:
        small = (sample for sample in self.samples if sample.bytes <= SMALL_BYTES)
        sizes = grouped((sample for sample in small if sample.time_us), lambda sample: sample.bytes)
        return {size: median_high(s.time_us for s in own) for size, own in sizes.items()}

    @property
    def latency_bytes(self) -> int | None:
        """The small size with the shortest time."""
        return min(self._small_times, key=self._small_times.__getitem__, default=None)

    @property
    def latency_us(self) -> float | None:
        return min(self._small_times.values(), default=None)

    @property
    def half_bytes(self) -> int | None:
        """The first size that reaches half of the plateau. None if the sweep starts above it."""
        reached = (size for size, busbw in self.busbw.items() if busbw >= self.end.busbw_gb_s / 2)
        first = next(reached, None)
        return first if self.end.trend == "plateau" and first != min(self.busbw) else None

    def per_launch(self, sizes: list[int]) -> dict[int, list[Sample]]:
        """The samples at `sizes` of each launch that measured all of them."""
        launches = grouped((s for size in sizes for s in self.by_size[size]), lambda s: s.launch)
        return {n: own for n, own in launches.items() if {s.bytes for s in own} == set(sizes)}

    @cached_property
    def repeats(self) -> list[float]:
        """The bandwidth at the largest sizes in each launch, and in each cycle of a launch (-N)."""
        values: list[float] = []
        for own in self.per_launch(self.end.sizes).values():
            cycles = zip(*grouped(own, lambda sample: sample.bytes).values(), strict=False)
            values += [median(sample.busbw_gb_s for sample in cycle) for cycle in cycles]
        return values

    @property
    def spread(self) -> float | None:
        return spread(self.repeats) if self.repeats[1:] else None

    @property
    def launches(self) -> Counter[int]:
        """The number of cycles of each launch."""
        return Counter(sample.launch for sample in self.by_size[max(self.by_size)])

    @cached_property
    def slow_repeats(self) -> SlowRepeats | None:
        """The worst large size at which some repeats are slow. Only the last sizes are strict."""
        large = (s for s in self.all_samples if s.bytes >= LARGE_BYTES and not self.on_cpu)
        found = []
        for (size, _), own in grouped(large, lambda s: (s.bytes, s.in_place)).items():
            values = [sample.busbw_gb_s for sample in own]
            limit = max(values) * (_DIP if size in self.end.sizes else _COLLAPSE)
            if slow := sum(value < limit for value in values):
                found.append(SlowRepeats(size, slow, len(values), min(values), max(values)))
        return min(found, key=lambda it: it.worst_gb_s / it.best_gb_s, default=None)

    @cached_property
    def has_collapsed(self) -> bool:
        """Whether a curve on GPUs ends at less than half of its peak."""
        last = max(self.by_size)
        is_large = last >= LARGE_BYTES and not self.on_cpu
        return is_large and self.rate(last) < _COLLAPSE * self.rate(self.peak_bytes)

    @cached_property
    def dip(self) -> tuple[int, int] | None:
        """The size with the largest drop in bandwidth, and the smaller size that it drops from.

        The drop must occur in every launch and placement, start from at least 10% of the peak
        bandwidth, and be at a size above SMALL_BYTES.
        """
        sizes = sorted(grouped(self.all_samples, lambda sample: sample.bytes).items())
        peak = max(sample.rate for sample in self.all_samples)
        drops, before, before_bytes = [], 0.0, 0
        for size, own in sizes:
            rates = [sample.rate for sample in own]
            if size > SMALL_BYTES and before >= peak / 10 and max(rates) < _DIP * before:
                drops.append((max(rates) / before, size, before_bytes))
            if min(rates) > before:
                before, before_bytes = min(rates), size
        return min(drops)[1:] if drops else None


def curves_of(table: pd.DataFrame) -> list[Curve]:
    rows = as_launches(table)
    rows = rows[(rows["bytes"] > 0) & rows["busbw_gb_s"].between(0, math.inf, inclusive="left")]
    counts = rows["wrong"].astype(object).where(rows["wrong"].notna(), None)
    known = rows.assign(wrong=counts, time_us=rows["time_us"].fillna(0))
    samples = list(map(Sample, *(known[name].tolist() for name in Sample._fields)))
    keys = ["series", "collective"]
    positions = rows.groupby(keys, sort=False).indices
    first = rows.drop_duplicates(keys)[list(Setup._fields)]
    first = first.fillna(dict.fromkeys(first.select_dtypes("number"), 0))
    several = rows["series"].nunique() > 1
    return [
        Curve(
            setup,
            curve_name(setup.collective, setup.series if several else None),
            [samples[at] for at in positions[setup.series, setup.collective]],
        )
        for setup in map(Setup, *(first[name].tolist() for name in Setup._fields))
    ]


def curve_name(collective: str, series: str | None) -> str:
    name = "the unknown collective" if collective == UNKNOWN else collective
    return f"{name} in {series}" if series else name
