"""Ranking settings by their launches, case by case and over all cases."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import NamedTuple

import pandas as pd

from rackbook.stats.comparison import TOLERANCE, Comparison, compare_many
from rackbook.stats.variation import MIN_LAUNCHES


class Case(NamedTuple):
    name: str
    metric: str
    better: str


Launches = Mapping[Case, Sequence[float]]  # the finite values of one setting, one per launch
ALL_CASES = Case("all cases", "geometric mean", "higher")


def ranks(settings: Mapping[str, Launches]) -> pd.DataFrame:
    """Rank the settings in each case, with one row per case and setting.

    `ratio` is the `value` divided by the best value. `standing` is `best`, `tied` or `worse`, by
    the test of `rackbook compare`. It is `unknown` if there are too few launches for that test.
    """
    rows, tests = [], []
    for case in dict.fromkeys(case for own in settings.values() for case in own):
        means = {name: _mean(own[case]) for name, own in settings.items() if own.get(case)}
        order = sorted(means, key=means.__getitem__, reverse=case.better == "higher")
        for rank, name in enumerate(order, 1):
            row = {"case": case.name, "metric": case.metric, "setting": name, "rank": rank}
            rows.append(row | {"value": means[name], "ratio": 1.0, "standing": "best"})
            if rank > 1:
                best, own = settings[order[0]][case], settings[name][case]
                tests.append((rows[-1], (best, own, case.better)))
    comparisons = compare_many(test for _, test in tests)
    for (row, (best, own, _)), found in zip(tests, comparisons, strict=True):
        standing = "worse" if found.verdict == "worse" else "tied"
        is_testable = min(len(best), len(own)) >= MIN_LAUNCHES
        row |= {"ratio": found.ratio, "standing": standing if is_testable else "unknown"}
    columns = ["case", "metric", "setting", "rank", "value", "ratio", "standing"]
    return pd.DataFrame(rows, columns=columns)


def scores(settings: Mapping[str, Launches]) -> dict[str, float]:
    """Give each setting the geometric mean of the cases that all have. The best comes first."""
    overall = dict(zip(settings, map(_mean, _overall(list(settings.values()))), strict=True))
    return dict(sorted(overall.items(), key=lambda item: -item[1]))


@dataclass(frozen=True)
class Contrast:
    """One setting compared with the default, in each case and in `ALL_CASES`."""

    comparisons: dict[Case, Comparison]

    @classmethod
    def of(cls, default: Launches, setting: Launches) -> "Contrast":
        pairs = {case: (own, setting[case]) for case, own in default.items() if case in setting}
        pairs = {case: pair for case, pair in pairs.items() if pair[0]}
        if len(pairs) > 1:  # a small gain in every case may be significant in none of them
            before, after = _overall([default, setting])
            pairs = {ALL_CASES: (before, after)} | pairs
        found = compare_many((*pair, case.better) for case, pair in pairs.items())
        return cls(dict(zip(pairs, found, strict=True)))

    @property
    def better(self) -> list[Case]:
        """The cases that are significantly better. The largest gain comes first."""
        cases = [case for case, found in self.comparisons.items() if found.verdict == "better"]
        return sorted(cases, key=self.gain, reverse=True)

    @property
    def worse(self) -> list[Case]:
        """The cases that are worse, probably worse, or without a value. The worst comes first."""
        cases = [
            case
            for case, found in self.comparisons.items()
            if found.verdict == "worse"
            or math.isnan(found.ratio)
            or (case.better == "higher" and found.interval[1] < 1 / (1 + TOLERANCE))
            or (case.better == "lower" and found.interval[0] > 1 + TOLERANCE)
        ]
        return sorted(cases, key=self.gain)

    @property
    def overall_gain(self) -> float:
        return self.gain(next(iter(self.comparisons))) if self.comparisons else 1.0

    def gain(self, case: Case) -> float:
        """The ratio to the default, inverted where necessary so that above 1 is better."""
        ratio = self.comparisons[case].ratio
        return ratio if case.better == "higher" else 1 / ratio if ratio else math.inf


def _overall(settings: Sequence[Launches]) -> list[list[float]]:
    """For each setting and launch, the geometric mean of the cases. Higher is better.

    A case counts if it has a positive value in every launch of every setting.
    """
    launches = [max(map(len, own.values()), default=0) for own in settings]
    shared = [
        case
        for case in (settings[0] if settings else ())
        if all(
            own.get(case) and len(own[case]) == number and min(own[case]) > 0
            for own, number in zip(settings, launches, strict=True)
        )
    ]
    if not shared:
        return [[1.0] for _ in settings]
    powers = {case: 1 if case.better == "higher" else -1 for case in shared}
    return [
        [geometric_mean(own[case][at] ** powers[case] for case in shared) for at in range(number)]
        for own, number in zip(settings, launches, strict=True)
    ]


def _mean(values: Sequence[float]) -> float:
    return geometric_mean(values) if min(values) > 0 else fmean(values)
