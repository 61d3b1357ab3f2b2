"""Statistics over launches. Iterations of one process are not independent; launches are."""

from collections.abc import Mapping, Sequence
from statistics import median

MIN_LAUNCHES = 3  # fewer give no verdict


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
