"""Throughput against speed per user: the frontier, its knee, and who wins where."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from rackbook.stats.variation import spread

SPEED = "tokens_per_s_per_user"
KNEE_SHARE = 0.9  # of the peak

_LEAST_MARGIN = 0.05
_STEPS = 400


def yardstick(points: pd.DataFrame) -> tuple[str, str]:
    """The column to compare by, and its unit. GPUs count only where every deployment's do."""
    if points["gpus"].notna().all():
        return "tokens_per_s_per_gpu", "tokens/s a GPU"
    return "output_tokens_per_s", "tokens/s"


def sound(points: pd.DataFrame) -> pd.DataFrame:
    return points[points["fault"].isna() & (points["output_tokens_per_s"] > 0)]


def frontier(points: pd.DataFrame, by: str) -> pd.DataFrame:
    """The points that no other beats on both axes, slowest first. Of equal ones, one stays."""
    rows = points.dropna(subset=[SPEED, by]).sort_values(
        [SPEED, by], ascending=False, kind="stable"
    )
    return rows[rows[by] > rows[by].cummax().shift(fill_value=-1)].iloc[::-1]


def size(points: pd.DataFrame) -> pd.Series:
    """One deployment's loads as numbers: rates, or users, or else the requests in flight."""
    if points["rate"].notna().all():
        return points["rate"]
    users = points["concurrency"].astype("float64").where(points["rate"].isna())
    return users.fillna(points["in_flight"])


def knee(points: pd.DataFrame) -> pd.Series | None:
    """The lightest load with nearly the peak's throughput, where the sweep went well past it."""
    throughput, loads = points["output_tokens_per_s"], size(points)
    near = loads[throughput >= KNEE_SHARE * throughput.max()].dropna()
    return points.loc[near.idxmin()] if len(near) and loads.max() >= 1.5 * near.min() else None


class Lead(NamedTuple):
    """A range of speeds, and the deployments that nobody clearly beats in it."""

    names: tuple[str, ...]
    low: float
    high: float
    speed: float  # in the middle of the range
    best: float  # the leader's throughput there
    runner_up: float  # the best of the others', or 0 where none reaches that speed


def margin(launches: pd.DataFrame) -> float:
    """How far apart two figures must be: further than the launches of one point usually are."""
    points = sound(launches).groupby(["deployment", "load"])[["output_tokens_per_s", SPEED]]
    spreads = points.agg(lambda values: spread(list(values.fillna(0))))
    return float(max(_LEAST_MARGIN, *spreads.groupby("deployment").median().max()))


def leads(points: pd.DataFrame, by: str, margin: float) -> Iterator[Lead]:
    """Who serves the most at each speed, reading each frontier along its straight segments."""
    curves = {name: frontier(rows, by) for name, rows in points.groupby("deployment", sort=False)}
    curves = {name: curve for name, curve in curves.items() if len(curve)}
    if len(curves) < 2:
        return
    known = pd.concat(curves.values())[SPEED]
    speeds = np.geomspace(known.min(), known.max(), _STEPS)

    def served(at: np.ndarray) -> np.ndarray:
        return np.array([np.interp(at, c[SPEED], c[by], right=0) for c in curves.values()])

    # On a steep frontier a slight change of speed is a large one of throughput, so a deployment
    # is beaten only where it would lose even with the margin granted on both axes.
    plain = served(speeds)
    unbeaten = served(speeds / (1 + margin)) * (1 + margin) >= plain.max(axis=0)
    for mask, group in groupby(range(_STEPS), lambda step: tuple(unbeaten[:, step])):
        steps, leading = list(group), np.array(mask)
        column = plain[:, steps[len(steps) // 2]]
        low, high, middle = speeds[[steps[0], steps[-1], steps[len(steps) // 2]]]
        yield Lead(
            tuple(name for name, leads in zip(curves, mask, strict=True) if leads),
            low,
            high,
            middle,
            column.max(),
            column[~leading].max(initial=0),
        )
