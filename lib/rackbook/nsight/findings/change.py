"""What changed since an earlier capture, and why. The tables are from `compare_steps`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from rackbook.inputs.units import format_number
from rackbook.nsight.analysis.change import SAVED_NAMES
from rackbook.nsight.analysis.profile import Profile
from rackbook.nsight.findings import caveats, damage
from rackbook.nsight.findings.causes import Cause
from rackbook.nsight.findings.wording import PERIODS, ms
from rackbook.prose import listing, sentence
from rackbook.record.findings import Finding, at_most

_MIN_CHANGE = 0.05  # of a step
_GROWN = 1.15  # the ratio at which a count or a median counts as larger
_CATEGORIES = {"idle": "idle", "exposed-communication": "exposed", "memory-copies": "copies"}


class Reason(NamedTuple):
    clause: str  # follows "because"
    details: str
    subjects: tuple[str, ...] = ()


def find(before: Profile, after: Profile, table: pd.DataFrame) -> Iterator[Finding]:
    warnings = (finding for finding in damage.find(before) if finding.level == "warning")
    yield from at_most([*caveats.about_files(before), *warnings])
    if table.empty:
        text = "The captures in `before` were not compared: the jobs have no kernels in common."
        yield Finding("warning", "not-comparable", text)
        return
    reason = _reason(before, after, table)
    parts = [sentence(headline(before, after, table)), reason.details if reason else ""]
    parts.append(f"The largest changes are in {_largest(table, 'category', 2)}.")
    if not reason and (kernel := _largest(table, "kernel", 1)):
        parts.append(f"Largest change by kernel: {kernel}.")
    if len(after.ranks) > 1 and (rank := _largest(_own_work(table), "rank", 1)):
        parts.append(f"Largest change by rank: {rank}.")
    if before.label != after.label:
        parts.append(f"The earlier job had {before.label}, and this job has {after.label}.")
    parts.append("Two runs can differ by chance, so repeat the captures to confirm a change.")
    text = " ".join(filter(None, parts))
    is_slower = _is_slower(before, after, table)
    yield Finding(
        "warning" if is_slower else "info", "change", text, reason.subjects if reason else ()
    )


def headline(before: Profile, after: Profile, table: pd.DataFrame) -> str:
    step = table.iloc[0]
    share = step["change_ns"] / step["before_ns"]
    what = PERIODS[after.period] + (" on CPUs" if after.on_cpu else "")
    times = f"{ms(step['after_ns'])}, compared with {ms(step['before_ns'])}"
    if abs(share) < _MIN_CHANGE:
        return f"{what} takes about as long as before ({times})"
    direction = "more" if share > 0 else "less"
    clause = f"{what} takes {abs(share):.0%} {direction} time than before ({times})"
    if not _exceeds_variation(before, after, table):
        return f"{clause}, but single {after.period}s vary as much"
    reason = _reason(before, after, table)
    return f"{clause}, because {reason.clause}" if reason else clause


def with_history(
    causes: list[Cause], before: Profile, after: Profile, table: pd.DataFrame
) -> list[Cause]:
    """Say which causes were there before, so that none of them is blamed for a slowdown."""
    categories = _rows(table, "category").set_index("name")
    is_slower, found = _is_slower(before, after, table), []
    for cause in causes:
        if cause.code in _CATEGORIES:
            earlier = categories["before_ns"][SAVED_NAMES[_CATEGORIES[cause.code]]]
            history = f"In the earlier capture, this category took {ms(earlier)} in total."
            if is_slower:  # the general advice is about habits that the job may always have had
                cause = cause._replace(level="info", details=history)
            else:
                cause = cause._replace(details=f"{history} {cause.details}")
        elif cause.code == "late-rank" and cause.subjects[0] in before.late_ranks:
            cause = cause._replace(headline=f"{cause.headline}, and was also late before")
        found.append(cause)
    return found


def _is_slower(before: Profile, after: Profile, table: pd.DataFrame) -> bool:
    step = table.iloc[0]
    is_large = step["change_ns"] >= _MIN_CHANGE * step["before_ns"]
    return is_large and _exceeds_variation(before, after, table)


def _exceeds_variation(before: Profile, after: Profile, table: pd.DataFrame) -> bool:
    """Whether the change exceeds two standard errors, or the median left the earlier range."""
    step = table.iloc[0]
    # The ranks wait for each other, so a step is one sample.
    then, now = (profile.steps.groupby("step")["total_ns"].mean() for profile in (before, after))
    then *= step["before_ns"] / before.step_ns
    error = np.sqrt(np.nansum([then.sem() ** 2, now.sem() ** 2]))
    return bool(abs(step["change_ns"]) > 2 * error or not then.min() <= now.median() <= then.max())


def _rows(table: pd.DataFrame, by: str) -> pd.DataFrame:
    """The rows of one kind, with the largest increase first."""
    return table[table["by"] == by].sort_values("change_ns", ascending=False)


def _own_work(table: pd.DataFrame) -> pd.DataFrame:
    """Leave out communication, because one slow rank raises that of all other ranks."""
    return table[~table["name"].isin([SAVED_NAMES["hidden"], SAVED_NAMES["exposed"]])]


def _largest(table: pd.DataFrame, by: str, number: int) -> str:
    rows = _rows(table, by).sort_values("change_ns", key=abs, ascending=False).head(number)
    return listing(
        f"{row.label} ({'−' if row.change_ns < 0 else '+'}{ms(abs(row.change_ns))})"
        for row in rows.itertuples()
    )


def _reason(before: Profile, after: Profile, table: pd.DataFrame) -> Reason | None:
    """Why the job is slower: the category that grew most, and the events that grew in it."""
    if before.has_gaps or after.has_gaps or not _is_slower(before, after, table):
        return None
    slowdown = table["change_ns"].iloc[0]
    ranks = _rows(table, "rank")
    if ranks.empty:  # the captures have different ranks
        ranks = _rows(table, "category").assign(rank=0)
    ranks = ranks.pivot(index="rank", columns="name", values="change_ns")
    ranks = ranks.rename(columns={name: key for key, name in SAVED_NAMES.items()})
    # Less overlap turns overlapped time into time with compute only, but adds no compute.
    own = ranks.assign(compute=ranks["compute"] + ranks["hidden"])[["compute", "copies", "idle"]]
    rank, category = own.stack().idxmax()
    grown = own[category][rank]
    kernels = _rows(table, "kernel")
    communicates = kernels["name"].map(after.is_communication).astype(bool)
    if grown < max(slowdown / 2, ranks["exposed"].min()) and ranks["exposed"].mean() > 0:
        return _communication(kernels[communicates], slowdown, after)
    if category == "idle":
        reason = _host(table, grown, after)
    elif category == "compute":
        details = _growth(kernels[~communicates].head(3), after)
        reason = Reason("compute takes longer", details, tuple(kernels["label"][~communicates][:1]))
    else:
        reason = Reason("memory copies take longer", "Check their sizes, and the PCIe links.")
    # Name the ranks only if most others did not change in this way.
    affected = own.index[own[category] > grown / 4]
    if len(affected) <= len(own) / 2:
        where = f" on rank{'s' * (len(affected) > 1)} {listing(affected)}"
        reason = reason._replace(clause=reason.clause + where)
    return reason


def _communication(kernels: pd.DataFrame, slowdown: float, after: Profile) -> Reason:
    if kernels["change_ns"].sum() < slowdown / 2:
        return Reason(
            "less communication overlaps with compute", "Check the job's overlap settings."
        )
    details = _growth(kernels.head(2), after)
    details += " A kernel's time includes waiting for other ranks, also those not captured."
    return Reason("communication takes longer", details, tuple(kernels["label"][:1]))


def _host(table: pd.DataFrame, grown: float, after: Profile) -> Reason:
    """Why the GPU waits longer for the host."""
    api, ranges = _rows(table, "api"), _rows(table, "range")
    is_sync = api["name"].str.contains("Synchronize")
    syncs, calls = api[is_sync], api[~is_sync]
    # A range that spans most of a step, such as its marker, grows with any slowdown.
    ranges = ranges[ranges["before_ns"] < 0.8 * table["before_ns"].iloc[0]]
    both = pd.concat([calls, ranges])
    frequent = both[both[["before_count", "after_count"]].min(axis=1) >= 1]
    slower = frequent[frequent["after_median_ns"] > _GROWN * frequent["before_median_ns"]]
    launch = calls[calls["name"].str.contains("Launch")].nlargest(1, "after_count")

    added = syncs[syncs["after_count"] > _GROWN * syncs["before_count"] + 0.25]
    if len(added):
        details = f"{_growth(added.head(1), after)} Each call empties the GPU's queue."
        return Reason("the host waits for the GPU more often", details, tuple(added["name"][:1]))
    # A launch also blocks if the GPU's queue is full, but the GPU is then not idle.
    if launch.index.isin(slower.index).any() and len(slower) >= len(frequent) / 3:
        details = _growth(launch, after)
        if len(frequent) > 1:
            details += (
                f" In all, {len(slower):,} of the {len(frequent):,} frequent API calls and ranges "
                "are slower."
            )
        details += (
            " Check the CPU binding and clock speed, other load on the node, and whether both "
            "captures used the same profiler options."
        )
        return Reason("the host is slower", details, tuple(launch["name"]))
    if (launch["after_count"] > _GROWN * launch["before_count"]).any():
        return Reason(
            "the host launches more kernels", _growth(launch, after), tuple(launch["name"])
        )
    # Of nested ranges that grew equally, the shortest is the most specific.
    largest = both[both["change_ns"] >= max(grown / 4, 0.8 * both["change_ns"].max())]
    if len(largest := largest.nsmallest(1, "after_ns")):
        clause = f"the host spends more time in {largest['label'].iloc[0]}"
        return Reason(clause, _growth(largest, after), tuple(largest["name"]))
    details = (
        "No traced call or range explains it. Check the data loader, and mark more of the host's "
        "work with ranges."
    )
    return Reason("more time is spent waiting for the host", details)


def _growth(rows: pd.DataFrame, after: Profile) -> str:
    """For each kernel, call or range: whether it is more frequent, or each one takes longer."""
    sentences, most = [], rows["change_ns"].max()
    for row in rows[rows["change_ns"] >= min(most, most / 3)].itertuples():
        if row.after_count > _GROWN * row.before_count:
            counts = f"{row.before_count:,.4g} to {row.after_count:,.4g}"
            sentences.append(f"The count of {row.label} went from {counts} {after.per}.")
        elif row.after_median_ns > _GROWN * row.before_median_ns:
            medians = (format_number(t / 1e3) for t in (row.before_median_ns, row.after_median_ns))
            sentences.append(f"The median {row.label} went from {' to '.join(medians)} µs.")
        else:
            times = f"{ms(row.before_ns)} to {ms(row.after_ns)}"
            sentences.append(f"The time in {row.label} went from {times} {after.per}.")
    return " ".join(sentences)
