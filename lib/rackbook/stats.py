"""Statistics over launches. Iterations of one process are not independent; launches are."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, median, variance
from typing import Literal

from rackbook import student
from rackbook.errors import UsageError

MIN_LAUNCHES = 3  # fewer give no verdict
GOOD_LAUNCHES = 5
TOLERANCE = 0.05  # a smaller change counts as none

_FEWEST_TO_POOL = 4  # cases, before their variances say anything about each other
_MOST_BORROWED = 20  # degrees of freedom: cases share their launches, so they are worth less

Verdict = Literal["better", "worse", "same", "inconclusive"]


def spread(values: Sequence[float]) -> float:
    """The range of one value a launch, as a share of their median."""
    middle = median(values)
    return (max(values) - min(values)) / abs(middle) if middle else 0.0


def stragglers(
    launches: Mapping[str, Sequence[float]], better: str, margin: float = 0.1
) -> dict[str, float]:
    """The subjects that are clearly worse than their peers, each with its ratio to their median.

    Clearly: in every launch, by the margin and by five times the scatter between the subjects
    and between launches. It takes three subjects, since of two nobody can say which is off.
    """
    middles = {subject: median(values) for subject, values in launches.items()}
    if len(middles) < 3 or (usual := median(middles.values())) <= 0:
        return {}
    between = 1.48 * median(abs(value - usual) for value in middles.values()) / usual
    within = median(spread(values) for values in launches.values()) / 2
    limit = 1 + max(margin, 5 * between, 5 * within)
    return {
        subject: middles[subject] / usual
        for subject, values in launches.items()
        if len(values) >= MIN_LAUNCHES
        and (max(values) * limit < usual if better == "higher" else min(values) > usual * limit)
    }


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    ratio: float  # after over before
    interval: tuple[float, float]  # 95%, and unbounded where a side has one launch
    launches_needed: int | None = None  # on each side, to settle an inconclusive one


def compare(
    before: Iterable[float],
    after: Iterable[float],
    better: str = "lower",
    *,
    tolerance: float = TOLERANCE,
) -> Comparison:
    """Did it change? Each side has one value a launch, and the test is Welch's, on their logs.

    `same` means that the whole interval lies inside the tolerance. `better` and `worse` mean that
    the ratio lies outside it, and is no accident. Anything else is `inconclusive`.
    """
    return compare_many([(before, after, better)], tolerance=tolerance)[0]


def compare_many(
    cases: Iterable[tuple[Iterable[float], Iterable[float], str]], *, tolerance: float = TOLERANCE
) -> list[Comparison]:
    """`compare` for many cases, with a chance of 1% that any `better` or `worse` is false.

    Holm's correction gives that. Alone it would cost most of the power, which pooling wins back.
    """
    changes = _pooled([_Change.of(*case) for case in cases])
    chances = {at: change.chance for at, change in enumerate(changes) if change.is_testable}
    alarm = 0.01 if len(chances) > 1 else 0.05
    real: set[int] = set()
    for at in sorted(chances, key=chances.__getitem__):
        if chances[at] > alarm / (len(chances) - len(real)):
            break
        real.add(at)
    bar = alarm / max(1, len(chances))
    return [change.judge(at in real, tolerance, bar) for at, change in enumerate(changes)]


@dataclass(frozen=True)
class _Change:
    """A difference of two means: of logs, or where a value is not positive, of plain values."""

    step: float
    noise: float  # the variance of one launch
    freedom: float
    launches: tuple[int, int]
    better: str
    base: float | None  # the size of `before`, where the values are plain

    @classmethod
    def of(cls, before: Iterable[float], after: Iterable[float], better: str) -> "_Change":
        if better not in ("higher", "lower"):
            raise UsageError(f"better is 'higher' or 'lower', not {better!r}.")
        sides = [[v for v in map(float, side) if math.isfinite(v)] for side in (before, after)]
        launches = len(sides[0]), len(sides[1])
        if not all(launches):
            return cls(math.nan, math.inf, 1, launches, better, None)
        base = None if min(map(min, sides)) > 0 else abs(fmean(sides[0]))
        if base is None:
            sides = [list(map(math.log, side)) for side in sides]
        step = fmean(sides[1]) - fmean(sides[0])
        if min(launches) < 2:
            return cls(step, math.inf, 1, launches, better, base)
        parts = [variance(side) / len(side) for side in sides]
        squares = sum(part**2 / (n - 1) for part, n in zip(parts, launches, strict=True))
        freedom = sum(parts) ** 2 / squares if squares else sum(launches) - 2
        noise = sum(parts) / sum(1 / n for n in launches)
        return cls(step, noise, freedom, launches, better, base)

    @property
    def is_testable(self) -> bool:
        return min(self.launches) >= MIN_LAUNCHES

    @property
    def error(self) -> float:
        return math.sqrt(self.noise * sum(1 / max(1, n) for n in self.launches))

    @property
    def chance(self) -> float:
        """Of a step this large, had nothing changed."""
        if not self.error:
            return float(not self.step)
        return student.tails(self.step / self.error, self.freedom)

    def _ratio(self, step: float) -> float:
        if self.base is None:
            return math.inf if step > 700 else math.exp(step)
        return 1 + (step / self.base if self.base else step and math.copysign(math.inf, step))

    def judge(self, is_real: bool, tolerance: float, bar: float) -> Comparison:
        reach = student.reach(round(self.freedom, 2)) * self.error
        found = (
            self._ratio(self.step),
            (self._ratio(self.step - reach), self._ratio(self.step + reach)),
        )
        margin = math.log1p(tolerance) if self.base is None else tolerance * self.base
        if not self.is_testable:
            return Comparison("inconclusive", *found, GOOD_LAUNCHES)
        if abs(self.step) + reach <= margin:
            return Comparison("same", *found)
        if is_real and abs(self.step) > margin:
            gained = (self.step > 0) == (self.better == "higher")
            return Comparison("better" if gained else "worse", *found)
        # Enough to find, four times in five, the change that was seen, or else to show none.
        score = 0.84 - NormalDist().inv_cdf((bar if abs(self.step) > margin else 0.05) / 2)
        needed = math.ceil(2 * self.noise * (score / (max(abs(self.step), margin) or 1)) ** 2) + 2
        return Comparison("inconclusive", *found, max(needed, min(self.launches) + 2))


def _pooled(changes: list[_Change]) -> list[_Change]:
    """Let each case borrow degrees of freedom from the others, as far as their noise is alike.

    This is Smyth's moderated t (2004), made safe for a noisy case among quiet ones: no variance
    is ever lowered, and one far above the usual borrows nothing.
    """
    known = [c for c in changes if c.is_testable and c.base is None and c.noise > 0]
    if len(known) < _FEWEST_TO_POOL:
        return changes
    halves = [change.freedom / 2 for change in known]
    logs = [
        math.log(change.noise * half) - student.digamma(half)
        for change, half in zip(known, halves, strict=True)
    ]
    unlike = variance(logs) - fmean(map(student.trigamma, halves))
    borrowed = min(_MOST_BORROWED, len(known), 2 / unlike + 1 if unlike > 0 else math.inf)
    usual = math.exp(fmean(logs) + student.digamma(borrowed / 2)) * 2 / borrowed

    def pool(change: _Change) -> _Change:
        if not change.is_testable or change.base is not None or not 0 < change.noise <= 4 * usual:
            return change
        freedom = change.freedom + borrowed
        noise = (change.freedom * change.noise + borrowed * usual) / freedom
        return replace(change, noise=max(noise, change.noise), freedom=freedom)

    return list(map(pool, changes))
