"""The report's sentences: what costs time, what changed, and what the captures cannot say."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from rackbook.nsight import causes, names
from rackbook.nsight.baseline import commands
from rackbook.nsight.causes import duration
from rackbook.nsight.change import CAVEAT
from rackbook.nsight.lateness import CLEAR, HELD_UP, LATE
from rackbook.nsight.matching import UNNAMED
from rackbook.nsight.numbering import GUESSED, REPEATED
from rackbook.nsight.profile import Profile
from rackbook.nsight.wrapper import export_command
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, at_most

_FEW_CALLS = 10
_LONGEST_COMMAND = 400


def explain(profile: Profile, rates: pd.DataFrame) -> list[Finding]:
    """Findings about one job. `rates` is from `against_baseline`."""
    remarks = [
        *_about_files(profile),
        *_about_baseline(profile, rates),
        *_about_lateness(profile),
        *_about_steps(profile),
        *_about_events(profile),
    ]
    # at_most gathers findings by their kind, which would undo the order of the causes.
    return [*causes.time_split(profile), *causes.ranked(profile, rates), *at_most(remarks)]


def _signed(nanoseconds: float) -> str:
    return f"{'−' if nanoseconds < 0 else '+'}{duration(abs(nanoseconds))}"


def explain_change(before: Profile, after: Profile, change: pd.DataFrame) -> list[Finding]:
    """Findings about what `since` gives."""
    found = at_most(_about_files(before))
    if change.empty:
        text = "The captures have no kernels in common to measure a step by, so are not compared."
        return [*found, Finding("warning", "not-comparable", text)]
    step = change.iloc[0]

    def largest(by: str) -> pd.DataFrame:
        rows = change[change["by"] == by]
        # Every rank's communication grows when one is slow, so it is their own work that tells.
        rows = rows[~rows["name"].str.contains("communication")] if by == "rank" else rows
        return rows.loc[rows["change_ns"].abs().nlargest(2).index]

    what = "The same work" if after.period == "capture" else after.per.capitalize()
    text = (
        f"{what} took {duration(step['before_ns'])} before and takes {duration(step['after_ns'])} "
        f"now ({step['change_ns'] / step['before_ns']:+.1%}). The largest changes are in "
    )
    text += listing(f"{r.name} ({_signed(r.change_ns)})" for r in largest("category").itertuples())
    for row in largest("kernel").head(1).itertuples():
        text += f"; by kernel, in {names.short(row.name)} ({_signed(row.change_ns)})"
    for row in largest("rank").head(int(len(after.ranks) > 1)).itertuples():
        text += f"; by rank, in rank {row.rank}'s {row.name} ({_signed(row.change_ns)})"
    text += f". {CAVEAT}"
    if before.label != after.label:
        text += f" The earlier is of {before.label}, and this of {after.label}."
    return [*found, Finding("info", "change", text)]


def _about_files(profile: Profile) -> Iterator[Finding]:
    for path, reason in profile.unread.items():
        yield Finding("warning", "unreadable-capture", f"{path} is left out: {reason}.", [path])
    doubts = profile.stale.items()
    yield from at_most(Finding("warning", "stale-export", text, [path]) for path, text in doubts)
    ranks = profile.ranks
    if len(repeated := ranks["source"][ranks["numbered_by"] == REPEATED].unique()):
        text = (
            f"{listing(repeated, 3)}: another file has the same rank, so these are not one capture "
            "of one job. They are summed under unused numbers, and no calls are matched. Give one "
            "job's files."
        )
        yield Finding("warning", "repeated-rank", text, list(repeated))


def _about_baseline(profile: Profile, rates: pd.DataFrame) -> Iterator[Finding]:
    compared = rates[rates["percent_of_baseline"].notna()]
    if len(sure := compared[compared["complete"]]):
        weights = sure["transfer_us"] * sure["calls"]
        percent = (sure["percent_of_baseline"] * weights).sum() / weights.sum()
        text = (
            f"Over {count(len(sure), 'size')}, weighted by their time, the collectives get "
            f"{percent:.0f}% of the baseline's bus bandwidth. Reaching it would save "
            f"{duration(sure['exposed_cost_s'].sum() * 1e9)} {profile.per}."
        )
        yield Finding("info", "baseline", text)
    if len(unsure := compared[~compared["complete"]]):
        text = (
            f"For {count(len(unsure), 'size')}, the calls were not matched on every member of the "
            "group, so waiting cannot be told from transfer: the job's bandwidth is at least what "
            "is shown, and reaching the baseline would save at most "
            f"{duration(unsure['exposed_cost_s'].sum() * 1e9)} {profile.per}."
        )
        yield Finding("info", "baseline-bound", text)
    missed = rates[rates["percent_of_baseline"].isna()]
    if len(missed):
        where, command = next(commands(missed, on_cpu=profile.on_cpu))
        reasons = listing(missed["baseline"].dropna().unique(), 3)
        text = f"Of {count(len(rates), 'size')}, {len(missed):,} cannot be held against the "
        text += f"baseline, which {reasons}."
        text = text if reasons else "With a baseline, the report says what slow collectives cost."
        too_long = len(command) > _LONGEST_COMMAND
        command = "the command in the report" if too_long else f"`{command}`"
        text += f" To measure one on {where}, use {command}."
        yield Finding("warning" if reasons else "info", "baseline-missing", text)


def _about_lateness(profile: Profile) -> Iterator[Finding]:
    launches, late = profile.matched.launches, profile.late
    groups = launches[launches["of_all"]].groupby("communicator", observed=True)
    groups = groups.agg(
        seen=("rank", "nunique"), size=("group_size", "max"), ok=("complete", "any")
    )
    groups = groups[~groups["ok"]]

    def whose(rows: pd.DataFrame) -> str:
        named = [f"communicator {name}" for name in rows.index if name != UNNAMED]
        return listing(named + ["the calls that name no communicator"] * (UNNAMED in rows.index), 3)

    if len(unknown := groups[groups["size"].isna()]):
        text = (
            f"The group's size is unknown for {whose(unknown)}, so no rank is named as late and no "
            "bus bandwidth is given. Capture every rank from start to end or, if the groups are "
            "all of one size, give -p group_size=N."
        )
        yield Finding("info", "group-unknown", text)
    if len(partial := groups[groups["seen"] < groups["size"]]):
        seen, size = partial.iloc[0][["seen", "size"]]
        text = (
            f"Members were not captured for {whose(partial)} ({seen:,.0f} of {size:,.0f} ranks"
            f"{' in the first' if len(partial) > 1 else ''}). The others may all wait for one of "
            "those, so no rank is named as late. Capture every rank."
        )
        yield Finding("info", "members-missing", text)
    if len(unmatched := groups[groups["seen"] >= groups["size"]]):
        text = (
            f"The ranks' calls do not line up for {whose(unmatched)}, so no rank is named as late. "
            "The captures may be of different times or groups."
        )
        yield Finding("info", "calls-unmatched", text)
    held = late["rank"][late["verdict"] == HELD_UP].unique()
    if len(held) and (late["verdict"] == LATE).any():
        text = (
            f"A delay is passed on by {count(len(held), 'rank')}, late to one group only after "
            "a longer time in another, and so not its cause. The table has them."
        )
        yield Finding("info", "delay-passed-on", text)
    elif set(late["verdict"]) == {CLEAR}:
        calls = late.groupby("communicator")["calls"].first().sum()
        text = f"No rank is shown to keep the others waiting, in {count(calls, 'matched call')}."
        text += " So few are inconclusive: capture more steps." if calls < _FEW_CALLS else ""
        yield Finding("info", "nobody-late", text)


def _about_events(profile: Profile) -> Iterator[Finding]:
    ranks, calls = profile.ranks, profile.calls
    if profile.on_cpu:
        text = (
            "These are CPU figures: PyTorch's operators stand in for kernels, and Gloo's calls for "
            "NCCL's. They say nothing about a GPU."
        )
        yield Finding("info", "cpu-stand-in", text)
    unsized = calls[calls["bytes"].isna() & (calls["collective"] != "gloo:barrier")]
    if len(unsized) > len(calls) / 2:
        source = Path(ranks.set_index("rank")["source"][unsized["rank"].iloc[0]])
        if str(unsized["collective"].iloc[0])[4:5].isupper():  # as in ncclAllReduce
            report = source.with_suffix(".nsys-rep")
            command = shlex.join(export_command("nsys", report, report.with_suffix(".sqlite")))
            remedy = "A default export leaves them out, as does any by nsys 2024.3 or older. "
            remedy += f"Export each report again: `{command}`."
        else:
            remedy = "Profile with torch 2.2 or later, and for Gloo with record_shapes=True."
        text = f"{count(len(unsized), 'call')} of collectives have no message size. {remedy}"
        yield Finding("warning", "no-message-sizes", text)
    kernels = ranks["communication_kernels"].sum()
    if (loose := kernels - len(profile.matched.launches)) > max(kernels / 10, 2 * len(ranks)):
        text = (
            f"{loose:,} of {count(kernels, 'NCCL kernel')} lead back to no call, so have no size "
            "and are not matched across ranks. Capture with -t cuda,nvtx. A CUDA graph's replays "
            "make no calls."
        )
        yield Finding("info", "kernels-without-calls", text)
    if len(graphs := profile.summary("graphs")):
        text = (
            f"{graphs['count'].sum():,} launches of CUDA graphs take "
            f"{duration(graphs['total_ns'].sum())}. They count as compute, and their kernels, "
            "NCCL's too, are in no summary. To see them, capture with --cuda-graph-trace=node."
        )
        yield Finding("info", "cuda-graphs", text)
    if len(ranks) > 1 and (ranks["numbered_by"] == GUESSED).any():
        text = "The captures do not give every rank's number, so ranks are numbered as they come."
        yield Finding("info", "ranks-unnumbered", text)


def _about_steps(profile: Profile) -> Iterator[Finding]:
    ranks = profile.ranks
    if not ranks["total_ns"].any():
        text = "The captures hold no work on a GPU, only the host's calls and ranges."
        yield Finding("info", "no-gpu-work", text)
    elif profile.period == "cycle":
        mark = profile.stepped["step_mark"].iloc[0]
        text = (
            f"No range marks the steps, so figures are for a cycle: from one {mark} to the next, "
            "which may be only a layer. Use mark_steps in the job, or name a range or kernel with "
            "-p step=..."
        )
        yield Finding("info", "steps-inferred", text)
    elif profile.step and profile.period != "step":
        text = f"No range or recurring kernel has {profile.step!r} in its name. Check `step`."
        yield Finding("warning", "step-not-found", text)
    if len(profile.stepped) < (working := (ranks["total_ns"] > 0).sum()):
        text = (
            f"The same steps were found on only {len(profile.stepped):,} of {working:,} ranks, so "
            f"the figures {profile.per} and the timeline are theirs. Mark steps on every rank."
        )
        yield Finding("info", "steps-on-some-ranks", text, list(profile.stepped["rank"]))
