"""A verdict for each case of two runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, geometric_mean
from typing import TYPE_CHECKING, Any

import pandas as pd

from rackbook.change.differences import Difference, differences
from rackbook.change.large_changes import beyond_noise, noise_limits
from rackbook.change.spec import Match, Sides
from rackbook.prose import listing
from rackbook.record.result import Result
from rackbook.record.tables import METRICS, case_name, per_launch, typed
from rackbook.report import environment
from rackbook.report.columns import metric_heading
from rackbook.stats.comparison import TOLERANCE, compare_many
from rackbook.stats.rounding import is_rounding, least_gain, resolution

if TYPE_CHECKING:
    from rackbook.run import Run

SIDES = ("before", "after")
KEYS = ["notebook", "case", "x", "subject", "metric", "unit", "better"]
_CURVE = [key for key in KEYS if key != "x"]
ORDER = ["worse", "inconclusive", "same", "better"]
ROUNDED = "differs only by rounding"  # a note
_VALUES = ["before", "after", "ratio", "low", "high", "least_gain", "noise_limit"]
_COUNTS = ["launches_before", "launches_after", "launches_needed"]


@dataclass
class Change:
    """The comparison of two runs."""

    matches: Sequence[Match]
    tolerance: float = TOLERANCE
    only_before: Sequence[Result] = ()
    only_after: Sequence[Result] = ()
    names: tuple[str, str] = SIDES  # the labels of the two runs

    @cached_property
    def launches(self) -> pd.DataFrame:
        """One row per side, case and launch."""
        nothing = typed([], METRICS)
        return pd.concat(
            per_launch(result.tables.get("metrics", nothing)).assign(notebook=name, side=side)
            for name, *results in self.matches
            for side, result in zip(SIDES, results, strict=True)
        )

    @cached_property
    def cases(self) -> pd.DataFrame:
        """One row per case, the worst first. If a case has no verdict, `note` says why."""
        rows: list[dict[str, Any]] = []
        tested = []
        limits = {name: noise_limits(before, after) for name, before, after in self.matches}
        steps = self.launches.groupby(["notebook", "metric"])["value"].agg(resolution).to_dict()
        for key, own in self.launches.groupby(KEYS, sort=False, dropna=False):
            row = dict(zip(KEYS, key, strict=True))
            values: dict[str, list[float]] = {side: [] for side in own["side"]}
            done = own[own["complete"]]
            for side, value in zip(done["side"], done["value"], strict=True):
                values[side].append(value)
            broken = [side for side, kept in values.items() if not all(map(math.isfinite, kept))]
            for side, kept in values.items():
                row |= {side: _mean(kept), f"launches_{side}": len(kept)}
            step = steps[row["notebook"], row["metric"]]
            if len(values) == 1:
                row["note"] = f"only {next(iter(values))}"
            elif broken:
                row["note"] = f"not a number {_where(broken)}"
            elif empty := [side for side, kept in values.items() if not kept]:
                row["note"] = f"incomplete {_where(empty)}"
            elif is_rounding(values["before"], values["after"], step, self.tolerance):
                row["note"] = ROUNDED
            else:
                case = values["before"], values["after"], row["better"]
                row["least_gain"] = least_gain(*case, step)
                row["noise_limit"] = limits[row["notebook"]][row["better"]]
                tested.append((row, case))
            rows.append(row)
        comparisons = compare_many((case for _, case in tested), tolerance=self.tolerance)
        for (row, _), found in zip(tested, comparisons, strict=True):
            row |= {"verdict": found.verdict, "ratio": found.ratio}
            row |= {"low": found.interval[0], "high": found.interval[1]}
            row["launches_needed"] = found.launches_needed
        kinds = dict.fromkeys(_VALUES, "float64") | dict.fromkeys(_COUNTS, "Int64")
        kinds |= {"verdict": "string", "note": "string"}
        cases = pd.DataFrame(rows, columns=[*KEYS, *kinds]).astype(kinds)
        is_large = beyond_noise(cases, _CURVE)
        cases.loc[is_large, "verdict"] = "worse"
        cases.loc[is_large & (cases["least_gain"] > 1), "verdict"] = "better"
        cases.loc[is_large, "launches_needed"] = pd.NA
        cases = cases.drop(columns=["least_gain", "noise_limit"])
        cases["name"] = pd.array(list(map(self.name_of, cases.itertuples())), "string")
        order = pd.DataFrame({"verdict": cases["verdict"].map(ORDER.index, na_action="ignore")})
        order["gain"] = cases["ratio"].where(cases["better"] == "higher", 1 / cases["ratio"])
        return cases.loc[order.sort_values(["verdict", "gain"]).index].reset_index(drop=True)

    @cached_property
    def curves(self) -> pd.DataFrame:
        """The complete launches of metrics that have an `x`, with a label in the column `curve`.

        Curves that changed come first. Each case's first metric comes before any second metric,
        which usually shows the same change.
        """
        compared = self.cases.dropna(subset=["x", "verdict"])
        is_unchanged = ~compared["verdict"].isin(["worse", "better"])
        curves = compared.iloc[is_unchanged.argsort(kind="stable")].drop_duplicates(_CURVE)
        curves = curves.iloc[curves.groupby(["notebook", "case"]).cumcount().argsort(kind="stable")]
        rows = curves.assign(x=math.nan).itertuples()
        labels = [f"{self.name_of(row)}\n{metric_heading(row.metric, row.unit)}" for row in rows]
        points = self.launches.query("complete and x.notna()")
        return curves[_CURVE].assign(curve=labels).merge(points, on=_CURVE)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """One row per parameter, variable, version or hardware trait that differs."""
        rows = [
            (match.name, *difference)
            for match in self.matches
            for difference in differences(match.before, match.after)
        ]
        return pd.DataFrame(rows, columns=["notebook", *Difference._fields], dtype="string")

    @property
    def hardware(self) -> str:
        results = (result for _, *both in self.matches for result in both)
        labels = (environment.hardware(result.environment) for result in results)
        return listing(dict.fromkeys(filter(None, labels)))

    def name_of(self, row: Any) -> str:
        return f"{row.notebook}: {case_name(row)}" if self.matches[1:] else case_name(row)

    @property
    def is_interleaved(self) -> bool:
        marks = {r.environment.get("interleaved") for _, *two in self.matches for r in two}
        return len(marks) == 1 and None not in marks


def _where(sides: list[str]) -> str:
    return "in both" if sides[1:] else sides[0]


def _mean(values: list[float]) -> float:
    """The geometric mean, as the test uses it. Values that are not positive get a plain mean."""
    if not values or not all(map(math.isfinite, values)):
        return math.nan
    return geometric_mean(values) if min(values) > 0 else fmean(values)


def compare_runs(sides: Sides, run: "Run | None" = None) -> Change:
    """Compare every metric of two runs. If `run` is given, its report names the two runs.

    The result has these DataFrames:
    - `cases`: one row per case and metric, the worst first, with `name`, `metric`, `unit`,
      `before`, `after`, `ratio`, its 95% interval (`low`, `high`), `verdict` and `launches_needed`.
    - `launches`: the `value` of each launch, with its `side`.
    - `curves`: the launches of the metrics that have an `x`, labelled in the column `curve`.
    - `differences`: the `kind`, `name`, `before` and `after` of each setting that differs.
    """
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
