"""A verdict for each case of two runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, geometric_mean
from typing import TYPE_CHECKING, Any

import pandas as pd

from rackbook.change.differences import Difference, differences
from rackbook.change.spec import Match, Sides
from rackbook.record.result import Result
from rackbook.record.tables import METRICS, per_launch, typed
from rackbook.report import environment
from rackbook.stats.comparison import TOLERANCE, compare_many

if TYPE_CHECKING:
    from rackbook.run import Run

SIDES = ("before", "after")
KEYS = ["notebook", "case", "x", "subject", "metric", "unit", "better"]
ORDER = ["worse", "inconclusive", "same", "better"]
_FIGURES = ["before", "after", "ratio", "low", "high"]
_COUNTS = ["launches_before", "launches_after", "launches_needed"]


@dataclass
class Change:
    """From one run to another."""

    matches: Sequence[Match]
    tolerance: float = TOLERANCE
    only_before: Sequence[Result] = ()
    only_after: Sequence[Result] = ()
    names: tuple[str, str] = SIDES  # what to call the two

    @cached_property
    def launches(self) -> pd.DataFrame:
        """One value for each side, case and launch."""
        nothing = typed([], METRICS)
        return pd.concat(
            per_launch(result.tables.get("metrics", nothing)).assign(notebook=name, side=side)
            for name, *results in self.matches
            for side, result in zip(SIDES, results, strict=True)
        )

    @cached_property
    def cases(self) -> pd.DataFrame:
        """One row a case, the worst first. One with no verdict has a `note` that says why."""
        rows: list[dict[str, Any]] = []
        tested = []
        for key, own in self.launches.groupby(KEYS, sort=False, dropna=False):
            row = dict(zip(KEYS, key, strict=True))
            values: dict[str, list[float]] = {side: [] for side in own["side"]}
            done = own[own["complete"]]
            for side, value in zip(done["side"], done["value"], strict=True):
                values[side].append(value)
            broken = [side for side, kept in values.items() if not all(map(math.isfinite, kept))]
            for side, kept in values.items():
                row |= {side: _middle(kept), f"launches_{side}": len(kept)}
            if len(values) == 1:
                row["note"] = f"only {next(iter(values))}"
            elif broken:
                row["note"] = f"not a number {_where(broken)}"
            elif empty := [side for side, kept in values.items() if not kept]:
                row["note"] = f"incomplete {_where(empty)}"
            else:
                tested.append((row, (values["before"], values["after"], row["better"])))
            rows.append(row)
        comparisons = compare_many((case for _, case in tested), tolerance=self.tolerance)
        for (row, _), found in zip(tested, comparisons, strict=True):
            row |= {"verdict": found.verdict, "ratio": found.ratio}
            row |= {"low": found.interval[0], "high": found.interval[1]}
            row["launches_needed"] = found.launches_needed
        kinds = dict.fromkeys(_FIGURES, "float64") | dict.fromkeys(_COUNTS, "Int64")
        kinds |= {"verdict": "string", "note": "string"}
        cases = pd.DataFrame(rows, columns=[*KEYS, *kinds]).astype(kinds)
        order = pd.DataFrame({"verdict": cases["verdict"].map(ORDER.index, na_action="ignore")})
        order["gain"] = cases["ratio"].where(cases["better"] == "higher", 1 / cases["ratio"])
        return cases.loc[order.sort_values(["verdict", "gain"]).index].reset_index(drop=True)

    @cached_property
    def differences(self) -> pd.DataFrame:
        rows = [
            (match.name, *difference)
            for match in self.matches
            for difference in differences(match.before, match.after)
        ]
        return pd.DataFrame(rows, columns=["notebook", *Difference._fields], dtype="string")

    @property
    def is_interleaved(self) -> bool:
        marks = {r.environment.get("interleaved") for _, *two in self.matches for r in two}
        return len(marks) == 1 and None not in marks


def _where(sides: list[str]) -> str:
    return "in both" if sides[1:] else sides[0]


def _middle(values: list[float]) -> float:
    """The mean that the ratio is a ratio of."""
    if not values or not all(map(math.isfinite, values)):
        return math.nan
    return geometric_mean(values) if min(values) > 0 else fmean(values)


def compare_runs(sides: Sides, run: "Run | None" = None) -> Change:
    """The change from one side to the other. A run's report then says what they were."""
    matches, only_before, only_after = sides.match()
    if run:
        first = (
            environment.where(result.environment)
            for result in (matches[0].before, matches[0].after)
        )
        named = zip(SIDES, (sides.before, sides.after), first, strict=True)
        texts = (f"{side}: {path}" + f" ({where})" * bool(where) for side, path, where in named)
        run.environment["imported"] = " · ".join(texts)
    return Change(matches, sides.tolerance, only_before, only_after)
