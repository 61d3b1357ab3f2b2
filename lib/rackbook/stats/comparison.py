"""Testing whether a metric changed between two sets of launches."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean
from typing import Literal

from scipy import special

from rackbook.errors import UsageError
from rackbook.stats.rounding import is_rounding, least_gain, resolution
from rackbook.stats.variation import GOOD_LAUNCHES, MIN_LAUNCHES

TOLERANCE = 0.05  # a smaller change counts as none
BEYOND_NOISE = 10.0  # a change by a larger factor gets a verdict even from one launch

_MIN_CASES_TO_POOL = 4
_MAX_PRIOR_DF = 20  # cases share their launches, so they are not fully independent

Verdict = Literal["better", "worse", "same", "inconclusive"]


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    ratio: float  # after divided by before
    interval: tuple[float, float]  # 95%; unbounded if a side has one launch
    launches_needed: int | None = None  # per side, to resolve an inconclusive verdict


def compare(
    before: Iterable[float],
    after: Iterable[float],
    better: str = "lower",
    *,
    tolerance: float = TOLERANCE,
) -> Comparison:
    """Test whether a metric changed, with Welch's t-test on the logarithms of its values.

    `before` and `after` hold one value per launch. Each needs at least three for a verdict, unless
    the two differ more than tenfold in every launch.
    `better` is "lower" or "higher". A relative change below `tolerance` counts as no change.

    The result has a `ratio` (after divided by before), its 95% `interval`, and a `verdict`:
    - `same`: the whole interval is inside the tolerance.
    - `better` or `worse`: the ratio is outside the tolerance, and statistically significant.
    - `inconclusive`: anything else. `launches_needed` then estimates how many would resolve it.
    """
    before, after = _finite(before), _finite(after)
    (found,) = compare_many([(before, after, better)], tolerance=tolerance)
    step = resolution([*before, *after])
    if is_rounding(before, after, step, tolerance):
        return replace(found, verdict="inconclusive")
    gain = least_gain(before, after, better, step)
    if not 1 / BEYOND_NOISE <= gain <= BEYOND_NOISE:
        return replace(found, verdict="better" if gain > 1 else "worse", launches_needed=None)
    return found


def _finite(values: Iterable[float]) -> list[float]:
    return list(filter(math.isfinite, map(float, values)))


def compare_many(
    cases: Iterable[tuple[Iterable[float], Iterable[float], str]], *, tolerance: float = TOLERANCE
) -> list[Comparison]:
    """Run the t-test on many cases, with a 1% probability that any `better` or `worse` is false.

    Holm's correction gives that rate. It costs most of the power, which pooling recovers.
    """
    changes = _pooled([_Change.of(*case) for case in cases])
    p_values = {at: change.p_value for at, change in enumerate(changes) if change.is_testable}
    alpha = 0.01 if len(p_values) > 1 else 0.05
    significant: set[int] = set()
    for at in sorted(p_values, key=p_values.__getitem__):
        if p_values[at] > alpha / (len(p_values) - len(significant)):
            break
        significant.add(at)
    corrected_alpha = alpha / max(1, len(p_values))
    return [
        change.judge(at in significant, tolerance, corrected_alpha)
        for at, change in enumerate(changes)
    ]


@dataclass(frozen=True)
class _Change:
    """A difference of two means: of logs, or where a value is not positive, of plain values."""

    difference: float
    variance: float  # of one launch
    df: float
    launches: tuple[int, int]
    better: str
    base: float | None  # the size of `before`, where the values are plain

    @classmethod
    def of(cls, before: Iterable[float], after: Iterable[float], better: str) -> "_Change":
        if better not in ("higher", "lower"):
            raise UsageError(f"`better` must be 'higher' or 'lower', not {better!r}.")
        sides = [_finite(before), _finite(after)]
        launches = len(sides[0]), len(sides[1])
        if not all(launches):
            return cls(math.nan, math.inf, 1, launches, better, None)
        base = None if min(map(min, sides)) > 0 else abs(fmean(sides[0]))
        if base is None:
            sides = [list(map(math.log, side)) for side in sides]
        difference = fmean(sides[1]) - fmean(sides[0])
        if min(launches) < 2:
            return cls(difference, math.inf, 1, launches, better, base)
        parts = [statistics.variance(side) / len(side) for side in sides]
        squares = sum(part**2 / (n - 1) for part, n in zip(parts, launches, strict=True))
        df = sum(parts) ** 2 / squares if squares else sum(launches) - 2
        variance = sum(parts) / sum(1 / n for n in launches)
        return cls(difference, variance, df, launches, better, base)

    @property
    def is_testable(self) -> bool:
        return min(self.launches) >= MIN_LAUNCHES

    @property
    def can_be_pooled(self) -> bool:
        return self.is_testable and self.base is None and self.variance > 0

    @property
    def error(self) -> float:
        return math.sqrt(self.variance * sum(1 / max(1, n) for n in self.launches))

    @property
    def p_value(self) -> float:
        """The two-sided p-value."""
        if not self.error:
            return float(not self.difference)
        return float(2 * special.stdtr(self.df, -abs(self.difference) / self.error))

    def _ratio(self, difference: float) -> float:
        if self.base is None:
            return math.inf if difference > 700 else math.exp(difference)
        if self.base:
            return 1 + difference / self.base
        return math.copysign(math.inf, difference) if difference else 1

    def judge(self, is_significant: bool, tolerance: float, corrected_alpha: float) -> Comparison:
        half_width = float(special.stdtrit(self.df, 0.975)) * self.error
        found = (
            self._ratio(self.difference),
            (self._ratio(self.difference - half_width), self._ratio(self.difference + half_width)),
        )
        margin = math.log1p(tolerance) if self.base is None else tolerance * self.base
        if not self.is_testable:
            return Comparison("inconclusive", *found, GOOD_LAUNCHES)
        if abs(self.difference) + half_width <= margin:
            return Comparison("same", *found)
        if is_significant and abs(self.difference) > margin:
            gained = (self.difference > 0) == (self.better == "higher")
            return Comparison("better" if gained else "worse", *found)
        # The sample size for 80% power to detect the observed change, or to rule one out.
        alpha = corrected_alpha if abs(self.difference) > margin else 0.05
        score = 0.84 - NormalDist().inv_cdf(alpha / 2)
        effect = max(abs(self.difference), margin) or 1
        needed = math.ceil(2 * self.variance * (score / effect) ** 2) + 2
        return Comparison("inconclusive", *found, max(needed, min(self.launches) + 2))


def _pooled(changes: list[_Change]) -> list[_Change]:
    """Add degrees of freedom to each case from the other cases, if their variances are similar.

    This is Smyth's moderated t (2004), made safe for a noisy case among quiet ones: no variance
    is ever lowered, and a case far above the prior variance is left unchanged.
    """
    known = [change for change in changes if change.can_be_pooled]
    if len(known) < _MIN_CASES_TO_POOL:
        return changes
    halves = [change.df / 2 for change in known]
    logs = [
        math.log(change.variance * half) - special.digamma(half)
        for change, half in zip(known, halves, strict=True)
    ]
    excess_variance = statistics.variance(logs) - fmean(special.polygamma(1, halves))
    prior_df = min(
        _MAX_PRIOR_DF, len(known), 2 / excess_variance + 1 if excess_variance > 0 else math.inf
    )
    prior_variance = math.exp(fmean(logs) + special.digamma(prior_df / 2)) * 2 / prior_df

    def pool(change: _Change) -> _Change:
        if not change.can_be_pooled or change.variance > 4 * prior_variance:
            return change
        df = change.df + prior_df
        variance = (change.df * change.variance + prior_df * prior_variance) / df
        return replace(change, variance=max(variance, change.variance), df=df)

    return list(map(pool, changes))
