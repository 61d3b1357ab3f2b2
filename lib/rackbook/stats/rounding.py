"""What values that a tool printed with few decimals can and cannot show."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

_MAX_DECIMALS = 4


def resolution(values: Iterable[float]) -> float:
    """The step to which the values were rounded, such as 0.01, or 0 if they were not rounded."""
    finite = list(filter(math.isfinite, values))
    for decimals in range(_MAX_DECIMALS + 1):
        # Some values may be the mean of two rounded values.
        if sum(round(value, decimals) == value for value in finite) > 0.75 * len(finite):
            return 10.0**-decimals
    return 0


def is_rounding(
    before: Sequence[float], after: Sequence[float], step: float, tolerance: float
) -> bool:
    """Whether the ratio would come from rounding to `step`, as it does from 0.01 to 0.

    Values with fewer than two decimals are usually counts or exact, so they are trusted.
    """
    if not (before and after and 0 < step < 0.1):
        return False
    low, high = sorted(abs(fmean(side)) for side in (before, after))
    if not low:
        return 0 < high < 10 * step
    return 0 < high - low < 1.5 * step and step > tolerance * low


def least_gain(before: Sequence[float], after: Sequence[float], better: str, step: float) -> float:
    """The smallest factor between any launch of one side and any of the other, despite rounding.

    It is above 1 if `after` is better, below 1 if it is worse, and 1 if the sides overlap.
    """
    values = [*before, *after]
    # A rate of 0 is a total loss. But errors that start from 0 have grown by no known factor.
    if not (before and after) or min(values) < 0 or (min(values) == 0 and better == "lower"):
        return 1
    low, high = sorted((before, after), key=fmean)
    if top := max(low) + step / 2:
        factor = max(1, (min(high) - step / 2) / top)
    else:
        factor = math.inf if min(high) else 1
    return factor if (high is after) == (better == "higher") else 1 / factor
