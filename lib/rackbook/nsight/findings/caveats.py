"""Findings about the input: what is missing from the captures, and what they cannot show."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from rackbook.nsight.analysis.bandwidth import commands
from rackbook.nsight.analysis.lateness import CLEAR, HELD_UP
from rackbook.nsight.analysis.matching import UNNAMED
from rackbook.nsight.analysis.numbering import GUESSED, REPEATED
from rackbook.nsight.analysis.profile import Profile
from rackbook.nsight.findings.wording import ms
from rackbook.nsight.readers import names
from rackbook.nsight.wrapper.export import export_command
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, at_most

FEW_CALLS = 10
_MAX_COMMAND_LENGTH = 400


def find(profile: Profile, rates: pd.DataFrame) -> list[Finding]:
    """`rates` is from `compare_with_baseline`."""
    return at_most(
        [
            *about_files(profile),
            *_about_baseline(profile, rates),
            *_about_lateness(profile),
            *_about_steps(profile),
            *_about_events(profile),
            *_about_communication(profile),
        ]
    )


def about_files(profile: Profile) -> Iterator[Finding]:
    for path, reason in profile.unread.items():
        yield Finding("warning", "unreadable-capture", f"{path} was skipped: {reason}.", [path])
    stale = profile.stale.items()
    yield from at_most(Finding("warning", "stale-export", text, [path]) for path, text in stale)
    ranks = profile.ranks
    if len(repeated := ranks["source"][ranks["numbered_by"] == REPEATED].unique()):
        text = (
            f"The rank number in {listing(repeated, 3)} also occurs in another file, so the files "
            "are from more than one job. Repeated ranks were given unused numbers, and no calls "
            "were matched across ranks. Pass the files of one job only."
        )
        yield Finding("warning", "repeated-rank", text, list(repeated))


def _about_baseline(profile: Profile, rates: pd.DataFrame) -> Iterator[Finding]:
    compared = rates[rates["percent_of_baseline"].notna()]
    if len(complete := compared[compared["complete"]]):
        weights = complete["transfer_us"] * complete["calls"]
        percent = (complete["percent_of_baseline"] * weights).sum() / weights.sum()
        text = (
            f"The collectives reach {percent:.0f}% of the baseline's bus bandwidth (the "
            f"time-weighted mean of {count(len(complete), 'message size')}). Reaching the baseline "
            f"at every size would save {ms(complete['exposed_cost_s'].sum() * 1e9)} {profile.per}."
        )
        yield Finding("info", "baseline", text)
    if len(partial := compared[~compared["complete"]]):
        text = (
            f"For {count(len(partial), 'message size')}, the calls were not matched on all ranks, "
            "so their transfer time may include waiting. The bandwidth shown is a lower bound, and "
            "reaching the baseline would save at most "
            f"{ms(partial['exposed_cost_s'].sum() * 1e9)} {profile.per}."
        )
        yield Finding("info", "baseline-bound", text)
    if len(missed := rates[rates["percent_of_baseline"].isna()]):
        notes = list(missed["note"][missed["baseline"].notna()].unique())
        text = "Set `baseline` to see how much time slow collectives cost."
        if notes:
            text = (
                f"{len(missed):,} of {count(len(rates), 'message size')} could not be compared "
                f"with the baseline. {' '.join(notes[:3])}"
            )
        where, command = next(commands(missed, on_cpu=profile.on_cpu))
        too_long = len(command) > _MAX_COMMAND_LENGTH
        command = "the command in the report" if too_long else f"`{command}`"
        text += f" To measure a baseline for {where}, run {command}."
        yield Finding("warning" if notes else "info", "baseline-missing", text)


def incomplete_communicators(profile: Profile) -> pd.DataFrame:
    """The communicators with no call matched on all ranks, with their `size` and ranks `seen`."""
    launches = profile.matched.launches
    groups = launches[launches["of_all"]].groupby("communicator", observed=True)
    table = groups.agg(seen=("rank", "nunique"), size=("group_size", "max"), ok=("complete", "any"))
    return table[~table["ok"]]


def matched_calls(profile: Profile) -> int:
    return int(profile.late.groupby("communicator")["calls"].first().sum())


def _communicators(rows: pd.DataFrame) -> str:
    named = [f"communicator {name}" for name in rows.index if name != UNNAMED]
    return listing(named + ["an unnamed communicator"] * (UNNAMED in rows.index), 3)


def _about_lateness(profile: Profile) -> Iterator[Finding]:
    groups, late = incomplete_communicators(profile), profile.late
    if len(unknown := groups[groups["size"].isna()]):
        text = (
            f"The number of ranks in {_communicators(unknown)} is unknown, so late ranks and bus "
            "bandwidth cannot be determined there. Capture every rank from start to end. If all "
            "communicators have the same size, you can set `group_size` instead."
        )
        yield Finding("info", "group-unknown", text)
    if len(partial := groups[groups["seen"] < groups["size"]]):
        seen, size = partial.iloc[0][["seen", "size"]]
        text = (
            f"Not all ranks of {_communicators(partial)} were captured ({seen:,.0f} of {size:,.0f} "
            f"ranks{' in the first' if len(partial) > 1 else ''}). The late rank could be one of "
            "the missing ranks, so no rank is reported as late there. Capture every rank."
        )
        yield Finding("info", "members-missing", text)
    if len(unmatched := groups[groups["seen"] >= groups["size"]]):
        text = (
            f"The calls in {_communicators(unmatched)} could not be matched across ranks, so no "
            "rank is reported as late there. The captures may cover different times or groups."
        )
        yield Finding("info", "calls-unmatched", text)
    held = late["rank"][late["verdict"] == HELD_UP].unique()
    if len(held) and profile.late_ranks:
        text = (
            f"{count(len(held), 'rank')} arrived late only after waiting in another communicator. "
            "Such ranks are not the cause of the delay. See the `lateness` table."
        )
        yield Finding("info", "delay-passed-on", text)
    elif set(late["verdict"]) == {CLEAR}:
        calls = matched_calls(profile)
        text = f"No rank was consistently late in {count(calls, 'matched call')}."
        text += " That is too few calls to be sure. Capture more steps." * (calls < FEW_CALLS)
        yield Finding("info", "nobody-late", text)


def _about_events(profile: Profile) -> Iterator[Finding]:
    ranks, calls = profile.ranks, profile.calls
    if profile.on_cpu:
        text = (
            "These results were measured on CPUs, and do not predict GPU performance. PyTorch "
            "operators are shown as kernels, and Gloo calls in place of NCCL calls."
        )
        yield Finding("info", "cpu-stand-in", text)
    unsized = calls[calls["bytes"].isna() & (calls["collective"] != "gloo:barrier")]
    if len(unsized) > len(calls) / 2:
        source = Path(ranks.set_index("rank")["source"][unsized["rank"].iloc[0]])
        if str(unsized["collective"].iloc[0])[4:5].isupper():  # as in ncclAllReduce
            report = source.with_suffix(".nsys-rep")
            command = shlex.join(export_command("nsys", report, report.with_suffix(".sqlite")))
            remedy = "nsys omits sizes by default, and version 2024.3 or older cannot export them. "
            remedy += f"Export each report again: `{command}`."
        else:
            remedy = "Profile with torch 2.2 or later. For Gloo, also set `record_shapes=True`."
        text = f"The message size is missing for {count(len(unsized), 'collective call')}. {remedy}"
        yield Finding("warning", "no-message-sizes", text)
    launches = profile.summary("kernels").set_index("name")["count"]
    kernels = sum(number for name, number in launches.items() if names.is_collective(name))
    if (unlinked := kernels - len(profile.matched.launches)) > max(kernels / 10, 2 * len(ranks)):
        text = (
            f"{unlinked:,} of {count(kernels, 'NCCL kernel')} could not be linked to an NCCL call, "
            "so they have no message size and are not matched across ranks. Capture with "
            "`-t cuda,nvtx`. Kernels that a CUDA graph replays never have a call."
        )
        yield Finding("info", "kernels-without-calls", text)
    if len(graphs := profile.summary("graphs")):
        text = (
            f"{count(graphs['count'].sum(), 'CUDA graph launch')} took "
            f"{ms(graphs['total_ns'].sum())} in total. This time counts as compute. The kernels "
            "inside the graphs, including NCCL kernels, are missing from the tables. To see them, "
            "capture with `--cuda-graph-trace=node`."
        )
        yield Finding("info", "cuda-graphs", text)
    if len(ranks) > 1 and (ranks["numbered_by"] == GUESSED).any():
        text = "Some captures do not record their rank. Those ranks are numbered in reading order."
        yield Finding("info", "ranks-unnumbered", text)


def _about_communication(profile: Profile) -> Iterator[Finding]:
    kernels = profile.summary("kernels")["name"]
    others = [k for k in kernels if profile.is_communication(k) and not names.is_collective(k)]
    if short := list(dict.fromkeys(map(names.short, others))):
        text = (
            f"These kernels are not NCCL's, but count as communication: {listing(short)}. They are "
            "not matched across ranks, so they give no bandwidth and cannot show a late rank."
        )
        yield Finding("info", "other-communication", text, short)
    for pattern in profile.communication:
        if not any(names.matches(pattern, kernel) for kernel in kernels):
            text = (
                f"No kernel's name matches {pattern!r}. Compare `communication` with the names in "
                "the `kernels` table."
            )
            yield Finding("warning", "communication-not-found", text, [pattern])


def _about_steps(profile: Profile) -> Iterator[Finding]:
    ranks = profile.ranks
    if not ranks["total_ns"].any():
        text = "The captures contain no GPU work, only calls and ranges on the host."
        yield Finding("info", "no-gpu-work", text)
    elif profile.period == "cycle":
        mark = profile.stepped["step_mark"].iloc[0]
        text = (
            f"The captures have no step markers, so times are given per cycle: from one {mark} to "
            "the next. A cycle may be only one layer. Use `mark_steps` in the job, or set `step` "
            "to the name of a range or kernel that occurs once per step."
        )
        yield Finding("info", "steps-inferred", text)
    elif profile.step and profile.period != "step":
        text = f"No range or repeated kernel has {profile.step!r} in its name. Check `step`."
        yield Finding("warning", "step-not-found", text)
    if len(profile.stepped) < (working := (ranks["total_ns"] > 0).sum()):
        text = (
            f"Comparable steps were found on only {len(profile.stepped):,} of {working:,} ranks. "
            f"The timeline and the times {profile.per} cover only those ranks. Mark the steps on "
            "every rank."
        )
        yield Finding("info", "steps-on-some-ranks", text, list(profile.stepped["rank"]))
