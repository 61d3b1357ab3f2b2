"""The two plots that seaborn cannot draw: the timeline, and the map of all ranks over time."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from rackbook.errors import UsageError
from rackbook.nsight.analysis import tables
from rackbook.nsight.analysis.activity import LABELS
from rackbook.nsight.analysis.plot_data import rank_labels
from rackbook.nsight.analysis.profile import Profile
from rackbook.nsight.job import Analysis, as_analysis
from rackbook.prose import suggest
from rackbook.report.display import Note
from rackbook.report.plots import set_title, standalone
from rackbook.report.theme import BLUE, ORANGE

COLOURS = dict(zip(LABELS.values(), (BLUE, "#56b4e9", ORANGE, "#cc78bc", "0.85"), strict=True))
NO_WORK = Note("The captures contain no GPU work to plot.")
_COLOUR_MAPS = {"compute": "Blues", "communication": "Oranges"}
_MAX_TICKS, _MAX_LANES, _STEPS_SHOWN = 24, 8, 3


@standalone
def plot_timeline(job: Analysis | Profile, *, ax: Axes | None = None) -> Any:
    """Plot three steps from the middle of the capture, with one lane per rank.

    job: an `Analysis`, or the result of `read`.
    ax: the axes to draw on. Default: a new figure.

    At most eight ranks are shown: the late ranks, and an even sample of the others. Their clocks
    are aligned by the matched collectives. Vertical lines mark the start of each step.
    """
    profile = as_analysis(job).profile
    strips = {rank: own.excerpt for rank, own in profile.digests.items() if own.excerpt}
    if not strips:
        return NO_WORK
    sample = list(strips)[:: math.ceil(len(strips) / _MAX_LANES)]
    late = [rank for rank in profile.late_ranks if rank in strips][: _MAX_LANES // 2]
    ranks = sorted(list(dict.fromkeys(late + sample))[:_MAX_LANES])
    clocks, first = profile.matched.clocks, strips[ranks[0]]
    starts = profile.digests[ranks[0]].steps[:, 0].tolist()
    marks = [*(at for at in starts if first.start <= at < first.end), first.end]
    skipped = max(0, (len(marks) - 1 - _STEPS_SHOWN) // 2)
    marks = marks[skipped : skipped + _STEPS_SHOWN + 1]

    axes = ax or plt.subplots(figsize=(12.5, 0.5 + 0.45 * len(ranks)))[1]
    for lane, rank in enumerate(ranks):
        zero = marks[0] - clocks.get(ranks[0], 0) + clocks.get(rank, 0)
        start, end, shares = strips[rank]
        edges = np.linspace(start - zero, end - zero, len(shares) + 1) / 1e6
        floor = np.full(len(edges), lane + 0.9)
        for share, colour in zip(shares.astype(float).T, COLOURS.values(), strict=True):
            top = floor - 0.8 * np.r_[share, 0]
            axes.fill_between(edges, floor, top, step="post", color=colour, linewidth=0)
            floor = top
        own = (profile.digests[rank].steps[:, 0] - zero) / 1e6
        axes.vlines(own[(own >= edges[0]) & (own <= edges[-1])], lane, lane + 1, "0.1", lw=1)
    _label_ranks(axes, profile, ranks)
    axes.set(xlim=(0, (marks[-1] - marks[0]) / 1e6), xlabel="time (ms)")
    patches = [Patch(color=colour, label=label) for label, colour in COLOURS.items()]
    axes.legend(handles=patches, loc="lower left", bbox_to_anchor=(0, 1), ncols=5)
    if ax is None:
        what = "the capture" if profile.period == "capture" else f"a few {profile.period}s"
        set_title(axes, f"Timeline of {what}: {profile.label}")
    return axes


@standalone
def plot_utilisation(
    job: Analysis | Profile, activity: str | None = None, *, ax: Axes | None = None
) -> Any:
    """Plot how busy each rank was during the capture, as a map of ranks and time.

    job: an `Analysis`, or the result of `read`.
    activity: "compute" or "communication". Default: both, or compute if `ax` is given.
    ax: the axes to draw on. Default: a new figure.

    Times outside a rank's capture are grey.
    """
    if activity and activity not in _COLOUR_MAPS:
        raise UsageError(f"there is no activity {activity!r}. {suggest(activity, _COLOUR_MAPS)}")
    profile = as_analysis(job).profile
    if (rows := tables.utilisation(profile)).empty:
        return NO_WORK
    both = not activity and ax is None and rows["communication_percent"].any()
    activities = list(_COLOUR_MAPS) if both else [activity or "compute"]
    ranks, times_ms = list(rows["rank"].unique()), rows["time_s"].unique() * 1e3
    size, layout = (13.5, 0.9 + 0.22 * min(len(ranks), _MAX_TICKS)), {"wspace": 0.04}
    panels: Any = (
        ax or plt.subplots(1, len(activities), sharey=True, figsize=size, gridspec_kw=layout)[1]
    )
    for axes, name in zip(panels := np.ravel(panels), activities, strict=True):
        image = axes.imshow(
            rows.pivot(index="rank", columns="time_s", values=f"{name}_percent"),
            cmap=_COLOUR_MAPS[name],
            clim=(0, 100),
            aspect="auto",
            extent=(0, times_ms[-1] + times_ms[1], len(ranks), 0),
            interpolation="nearest" if len(ranks) < 400 else "auto",
        )
        aspect = np.clip(2 * len(ranks), 8, 40)
        axes.figure.colorbar(image, ax=axes, format="{x:.0f}%", pad=0.01, aspect=aspect)
        axes.set(title=name, xlabel="time (ms)", facecolor="0.8")
        axes.grid(False)
    _label_ranks(panels[0], profile, ranks)
    if ax is None:
        set_title(axes, f"Utilisation over time: {profile.label}")
    return axes


def _label_ranks(axes: Axes, profile: Profile, ranks: Sequence[int]) -> None:
    """Put ranks on the y-axis, from the top down. Late ranks get a label before any others."""
    labels, late = rank_labels(profile), set(profile.late_ranks)
    gap = math.ceil(len(ranks) / _MAX_TICKS)
    ticks: list[int] = []
    for row in [
        *(row for row, rank in enumerate(ranks) if rank in late),
        *range(0, len(ranks), gap),
    ]:
        if all(abs(row - other) >= gap for other in ticks):
            ticks.append(row)
    axes.set_yticks(np.add(ticks, 0.5), [labels[ranks[row]] for row in ticks])
    for row, label in zip(ticks, axes.get_yticklabels(), strict=False):
        if ranks[row] in late:
            label.set(color=ORANGE, fontweight="bold")
    axes.set_ylim(len(ranks), 0)
    axes.grid(False)
