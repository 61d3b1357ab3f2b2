"""Variation between launches, and between peers such as nodes."""

from collections.abc import Mapping, Sequence
from statistics import median

MIN_LAUNCHES = 3  # the minimum for a verdict
GOOD_LAUNCHES = 5  # the recommended number


def spread(values: Sequence[float]) -> float:
    """Return the range of the values (one per launch) as a fraction of their median."""
    middle = median(values)
    return (max(values) - min(values)) / abs(middle) if middle else 0.0


def stragglers(
    launches: Mapping[str, Sequence[float]], better: str, margin: float = 0.1
) -> dict[str, float]:
    """Find the subjects that are clearly worse than their peers, with their ratio to the median.

    A subject must be worse in every launch, by `margin` and by five times the variation between
    subjects and between launches. With fewer than three subjects there is no majority to compare
    with, so the result is empty.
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
