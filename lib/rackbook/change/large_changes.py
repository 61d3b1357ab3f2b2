"""Changes that are too large to be noise, and so need no statistical test."""

import numpy as np
import pandas as pd

from rackbook.change.differences import differences
from rackbook.record.result import Result
from rackbook.stats.comparison import BEYOND_NOISE

# Rates are averages over many operations, so they vary less than times, which include tails.
_ON_GPUS = {"higher": 1.8, "lower": 3.0}
# On two cores shared with other work, ten launches of one Gloo all_reduce differed 35-fold.
_ON_BUSY_CPUS = 100.0
_BUSY = {"noise-other-load", "noise-few-cores"}
_ADJACENT_POINTS = 3


def noise_limits(before: Result, after: Result) -> dict[str, float]:
    """The factor that noise cannot explain, where `higher` is better and where `lower` is."""
    runs = (before, after)
    is_alike = all(difference.kind != "setup" for difference in differences(before, after))
    environment = after.environment
    if is_alike and (environment.get("device") == "cuda" or "imported" in environment):
        return _ON_GPUS
    is_busy = any(found.code in _BUSY for run in runs for found in run.findings)
    return dict.fromkeys(_ON_GPUS, _ON_BUSY_CPUS if is_busy else BEYOND_NOISE)


def beyond_noise(cases: pd.DataFrame, curve: list[str]) -> pd.Series:
    """Whether each case changed by more than noise can explain.

    cases: has `x`, the `noise_limit`, and the `least_gain` that its launches allow.
    curve: the columns that the points of one curve share.

    A single point of a curve can be a hiccup of a few milliseconds, so adjacent points must agree.
    The last point takes longest to measure, and may collapse alone.
    """
    points = cases.dropna(subset="least_gain").sort_values("x")
    gain, limit = points["least_gain"], points["noise_limit"]
    direction = (gain > limit).astype(int) - (gain < 1 / limit)
    curves = points.groupby([*curve, points["x"].isna()], dropna=False).ngroup()
    by_curve = direction.groupby(curves)
    stretches = (direction != by_curve.shift()).groupby(curves).cumsum()
    adjacent = direction.groupby([curves, stretches]).transform("size")
    is_sustained = adjacent >= np.minimum(_ADJACENT_POINTS, by_curve.transform("size"))
    collapses = by_curve.shift(-1).isna() & ~gain.between(1 / BEYOND_NOISE, BEYOND_NOISE)
    return ((direction != 0) & (is_sustained | collapses)).reindex(cases.index, fill_value=False)
