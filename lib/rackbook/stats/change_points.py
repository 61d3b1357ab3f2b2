"""Finding lasting changes of level in a series that has one value per run.

ruptures has the same partitioning, but its release 1.1.10 cannot be installed on Python 3.14.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import special

MIN_RUNS = 3  # at each level. A shorter excursion is an outlier.

_ALPHA = 0.01  # for one series. The caller corrects for the number of series.
_OUTLIER_SIGMAS = 5
_MIN_NOISE = 1e-4  # so that a constant series has a variance
_MAX_RANGE = 1e12  # of the largest value to the scale, so that no square overflows
_PLAUSIBLE = 2 * math.log(1000)  # a position is plausible if the best is under 1,000 times likelier

Values = NDArray[np.float64]


@dataclass(frozen=True)
class Step:
    position: int  # of the first run at the new level
    plausible: range  # the positions that the noise does not rule out
    before: float
    after: float
    p_value: float  # corrected for the number of positions
    has_returned: bool  # to the level before, or beyond it


@dataclass(frozen=True)
class Segmentation:
    steps: list[Step]
    outliers: dict[int, tuple[float, float]]  # by position: the usual value, and a p-value
    noise: float  # the standard deviation between runs, as a share of the level


def segment(values: Values, tolerance: float) -> Segmentation:
    """Split at least 2 × MIN_RUNS values into levels that differ by more than `tolerance`."""
    is_positive = values.min() > 0
    scale = np.median(np.abs(values[values != 0])) if values.any() else 1
    scale = max(scale, np.abs(values).max() / _MAX_RANGE)
    scaled = np.log(values) if is_positive else values / scale
    margin = math.log1p(tolerance)

    def unscaled(level: float) -> float:
        return math.exp(level) if is_positive else float(level * scale)

    # Differences between neighbours show the noise, and their median ignores steps and outliers.
    noise = max(_MIN_NOISE, 1.4826 * float(np.median(np.abs(np.diff(scaled)))) / math.sqrt(2))
    windows = sliding_window_view(scaled, 2 * MIN_RUNS - 1)
    windows = np.pad(windows, [(MIN_RUNS - 1, MIN_RUNS - 1), (0, 0)], mode="edge")
    local = np.median(windows, axis=1)
    # A faulty link is often erratic too. Its runs are a new level, not a row of outliers.
    scatter = 3 * np.median(np.abs(windows - local[:, None]), axis=1)
    is_kept = np.abs(scaled - local) <= np.maximum(scatter, max(_OUTLIER_SIGMAS * noise, margin))
    at, kept = np.flatnonzero(is_kept), scaled[is_kept]
    if len(kept) < MIN_RUNS:
        return Segmentation([], {}, noise)
    edges = [0, len(kept)]
    if np.ptp(local) > margin:
        edges = _partition(kept, penalty=2 * math.log(len(kept)) * noise**2)
    edges, p_values, variance = _prune(kept, edges, margin)
    levels = [kept[start:end].mean() for start, end in pairwise(edges)]

    steps = []
    for n, (before, after) in enumerate(pairwise(levels)):
        # The share of this step that remains at each later level, and in the last runs.
        *later, last = (np.array([*levels[n + 1 :], kept[-MIN_RUNS:].mean()]) - before) / (
            after - before
        )
        tolerated = margin / abs(after - before)
        has_returned = min(later) < tolerated or last < min(tolerated, 0.5)
        first, best, final = (
            edges[n] + it for it in _splits(kept[edges[n] : edges[n + 2]], variance)
        )
        position = int(at[best])
        while (
            position - 1 > at[best - 1] and (scaled[position - 1] - before) / (after - before) > 0.5
        ):
            position -= 1  # an extreme first run was set aside, but it belongs to the change
        plausible = range(at[first - 1] + 1, at[final] + 1)
        ends = unscaled(before), unscaled(after)
        steps.append(Step(position, plausible, *ends, p_values[n], bool(has_returned)))

    usual = np.repeat(levels, np.diff([0, *(step.position for step in steps), len(values)]))
    distance = np.abs(scaled - usual)
    chance = 2 * special.stdtr(len(kept) - len(levels), -distance / math.sqrt(variance))
    far = np.flatnonzero(~is_kept & (distance > margin))
    outliers = {int(n): (unscaled(usual[n]), float(chance[n])) for n in far}
    return Segmentation(steps, outliers, math.sqrt(variance))


def _partition(values: Values, penalty: float) -> list[int]:
    """The edges that minimize the squared error plus a penalty per segment, found exactly."""
    sums = np.concatenate([[0], np.cumsum(values - values.mean())])
    positions = np.arange(len(sums))
    costs, starts = np.full(len(sums), np.inf), np.zeros(len(sums), int)
    costs[0] = 0
    for end in range(MIN_RUNS, len(sums)):
        first = slice(end - MIN_RUNS + 1)
        options = costs[first] - (sums[end] - sums[first]) ** 2 / (end - positions[first])
        starts[end] = options.argmin()
        costs[end] = options[starts[end]] + penalty
    edges = [len(values)]
    while edges[0]:
        edges.insert(0, int(starts[edges[0]]))
    return edges


def _prune(values: Values, edges: list[int], margin: float) -> tuple[list[int], list[float], float]:
    """Merge neighbouring segments, the most similar first, until each step passes a t-test.

    Returns the remaining edges, the p-value of each step, and the variance within segments.
    """
    while True:
        sizes = np.diff(edges)
        means = np.add.reduceat(values, edges[:-1]) / sizes
        squares = np.add.reduceat((values - np.repeat(means, sizes)) ** 2, edges[:-1])
        df = len(values) - len(sizes)
        variance = max(_MIN_NOISE**2, squares.sum() / df)
        # A noisy period must not be judged by the variance of the quiet ones.
        nearby = np.maximum(variance, (squares[:-1] + squares[1:]) / (sizes[:-1] + sizes[1:] - 2))
        jumps = np.abs(np.diff(means))
        t = jumps / np.sqrt(nearby * (1 / sizes[:-1] + 1 / sizes[1:]))
        # The search chose the best position, or for a level between two steps the best pair.
        choices = len(values) ** min(2, len(jumps))
        p_values = 2 * special.stdtr(df, -t) * choices
        is_weak = (p_values > _ALPHA) | (jumps <= margin)
        if not is_weak.any():
            return edges, p_values.tolist(), float(variance)
        weakest = 1 + int(np.where(is_weak, t, np.inf).argmin())
        edges = edges[:weakest] + edges[weakest + 1 :]


def _splits(values: Values, variance: float) -> tuple[int, int, int]:
    """The first plausible, the best and the last plausible position of a single step."""
    sizes = np.arange(MIN_RUNS, len(values) - MIN_RUNS + 1)
    sums = np.cumsum(values - values.mean())[sizes - 1]
    explained = sums**2 * len(values) / (sizes * (len(values) - sizes))
    plausible = sizes[explained >= explained.max() - _PLAUSIBLE * variance]
    return int(plausible[0]), int(sizes[explained.argmax()]), int(plausible[-1])
