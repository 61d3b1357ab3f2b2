"""The Pareto frontier of throughput and speed per user, the knee, and the leading deployments."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from rackbook.errors import UsageError
from rackbook.serving.analysis.points import users

SPEED = "tokens_per_s_per_user"
KNEE_SHARE = 0.9  # of the peak

_MIN_MARGIN = 0.05
_STEPS = 400


def throughput_column(points: pd.DataFrame) -> tuple[str, str]:
    """The column to compare, and its unit. It is per GPU only if every GPU count is known."""
    if points["gpus"].notna().all():
        return "tokens_per_s_per_gpu", "tokens/s per GPU"
    return "output_tokens_per_s", "tokens/s"


def frontier(points: pd.DataFrame, by: str) -> pd.DataFrame:
    """The points that no other point beats on both axes, slowest first. Ties keep one point."""
    rows = points.dropna(subset=[SPEED, by]).sort_values(
        [SPEED, by], ascending=False, kind="stable"
    )
    return rows[rows[by] > rows[by].cummax().shift(fill_value=-1)].iloc[::-1]


def load_values(points: pd.DataFrame) -> pd.Series:
    """One deployment's loads as numbers: rates, or users, or else the requests in flight."""
    return points["rate"] if points["rate"].notna().all() else users(points)


def knee(points: pd.DataFrame) -> pd.Series | None:
    """The lowest load that nearly reaches peak throughput, if the sweep went well beyond it."""
    throughput, loads = points["output_tokens_per_s"], load_values(points)
    near = loads[throughput >= KNEE_SHARE * throughput.max()].dropna()
    return points.loc[near.idxmin()] if len(near) and loads.max() >= 1.5 * near.min() else None


class Lead(NamedTuple):
    """A range of speeds, and the deployments that no other clearly beats in that range."""

    names: tuple[str, ...]
    low: float
    high: float
    speed: float  # in the middle of the range
    best: float  # the leader's throughput there
    runner_up: float  # the best throughput of the others, or 0 if none reaches that speed


def margin(summary: pd.DataFrame) -> float:
    """The smallest relative difference that counts: the typical spread between launches, or 5%."""
    if "speed_spread" not in summary:
        raise UsageError("this summary lacks the spread between launches. Pass `launches` instead.")
    spreads = summary.groupby("deployment")[["throughput_spread", "speed_spread"]].median()
    return float(max(_MIN_MARGIN, *spreads.max()))


def ranking(points: pd.DataFrame, by: str, margin: float) -> pd.DataFrame:
    """Each deployment's best point, best first. `leads` marks those within `margin` of the top."""
    best = points.sort_values(by, ascending=False).drop_duplicates("deployment")
    return best.assign(leads=best[by] * (1 + margin) >= best[by].max())


def leads(points: pd.DataFrame, by: str, margin: float) -> Iterator[Lead]:
    """Find the deployments with the highest throughput at each speed, by linear interpolation."""
    curves = {name: frontier(rows, by) for name, rows in points.groupby("deployment", sort=False)}
    curves = {name: curve for name, curve in curves.items() if len(curve)}
    if len(curves) < 2:
        return
    known = pd.concat(curves.values())[SPEED]
    speeds = np.geomspace(known.min(), known.max(), _STEPS)

    def served(at: np.ndarray) -> np.ndarray:
        return np.array([np.interp(at, c[SPEED], c[by], right=0) for c in curves.values()])

    # On a steep frontier, a small change in speed is a large change in throughput. A deployment
    # therefore counts as beaten only if it still loses with the margin added on both axes.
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
