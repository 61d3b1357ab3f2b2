"""The overall result: the step time, its change, and the one-sentence answer."""

from collections.abc import Iterator

import pandas as pd

from rackbook.nsight.analysis.activity import LABELS
from rackbook.nsight.analysis.numbering import REPEATED
from rackbook.nsight.analysis.profile import TIMES, Profile
from rackbook.nsight.findings import causes, caveats
from rackbook.nsight.findings.wording import ms, sentence
from rackbook.nsight.readers import names
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, at_most

_NOTABLE_COST = 0.1  # of a step
_PERIODS = {"step": "a step", "cycle": "one cycle of kernels", "capture": "the captured work"}


def answer(profile: Profile, rates: pd.DataFrame, change: pd.DataFrame) -> str:
    clauses = []
    if not profile.step_ns > 0:
        clauses.append("the captures contain no GPU work, only calls and ranges on the host")
    else:
        ranked = causes.ranked(profile, rates)
        worst = [cause for cause in ranked if cause.level == "warning"][:1]
        late = [cause for cause in ranked if cause.code in ("late-rank", "held-up")]
        clauses += [cause.headline for cause in dict.fromkeys(worst + late[:1])]
        if len(late) > 1:
            clauses[-1] += f", and {len(late) - 1} more of the nodes also had late ranks"
        step = _step_time(profile) + (" on CPUs" if profile.on_cpu else "")
        if all(cause.is_fault for cause in worst):  # otherwise the first clause gives the share
            step += f" ({', '.join(_shares(profile, lost_only=True)[:2]) or 'almost all compute'})"
        if len(change):
            step += f", compared with {ms(change['before_ns'].iloc[0])} before"
        clauses += [step] if late else [step, _why_no_rank_is_named(profile)]
    if (profile.ranks["numbered_by"] == REPEATED).any():
        clauses.insert(0, "the files are from more than one job")
    if profile.unread:
        clauses.insert(0, f"{count(len(profile.unread), 'file')} could not be read")
    return sentence("; ".join(clauses))


def _why_no_rank_is_named(profile: Profile) -> str:
    if profile.late.empty:
        return "these captures cannot show whether a rank is late"
    if caveats.matched_calls(profile) < caveats.FEW_CALLS:
        return "there are too few calls to tell whether a rank is late"
    if len(caveats.incomplete_communicators(profile)):
        return "no late rank was found, but some communicators could not be checked"
    checked = profile.late["rank"].nunique()
    if checked < max(len(profile.ranks), profile.ranks["world_size"].fillna(0).max()):
        return f"no late rank was found, but only {count(checked, 'rank')} could be checked"
    costliest = next(profile.late.sort_values("cost_ns", ascending=False).itertuples())
    if costliest.cost_ns >= _NOTABLE_COST * profile.step_ns:
        return f"rank {costliest.rank} causes the most waiting, but is not consistently late"
    return "no rank is consistently late"


def _step_time(profile: Profile) -> str:
    clause = f"{_PERIODS[profile.period]} takes {ms(profile.step_ns)}"
    if abs((median := profile.steps["total_ns"].median()) / profile.step_ns - 1) > 0.2:
        clause += f" on average, with a median of {ms(median)}"
    return clause


def _shares(profile: Profile, *, lost_only: bool = False) -> list[str]:
    """The categories that take at least 0.5% of a step, largest first."""
    shares = (profile.steps[TIMES].mean() / profile.step_ns).set_axis(list(LABELS.values()))
    if lost_only:  # the GPUs compute during both of these
        shares = shares.drop([LABELS["compute"], LABELS["hidden"]])
    largest = shares[shares >= 0.005].sort_values(ascending=False)
    return [f"{share:.0%} {label}" for label, share in largest.items()]


def time_split(profile: Profile) -> Iterator[Finding]:
    if not profile.step_ns > 0:
        return
    text = sentence(f"with {profile.label}, {_step_time(profile)}: {listing(_shares(profile))}")
    for name, time in profile.step_kernels["total_ns"].items():
        if not names.is_communication(name):
            text += (
                f" The top compute kernel is {names.short(name)}, with {ms(time)} {profile.per}."
            )
            break
    yield Finding("info", "time-split", text)


def change(before: Profile, after: Profile, table: pd.DataFrame) -> Iterator[Finding]:
    """Findings about the table from `compare_steps`."""
    yield from at_most(caveats.about_files(before))
    if table.empty:
        text = "The captures in `before` were not compared: the jobs have no kernels in common."
        yield Finding("warning", "not-comparable", text)
        return

    def largest(by: str, number: int) -> str:
        rows = table[table["by"] == by]
        if by == "rank":  # one slow rank raises the communication time of all other ranks
            rows = rows[~rows["name"].str.contains("communication")]
        rows = rows.loc[rows["change_ns"].abs().nlargest(number).index]
        return listing(
            f"{row.label} ({'−' if row.change_ns < 0 else '+'}{ms(abs(row.change_ns))})"
            for row in rows.itertuples()
        )

    step = table.iloc[0]
    text = sentence(
        f"{_PERIODS[after.period]} took {ms(step['before_ns'])} before and takes "
        f"{ms(step['after_ns'])} now ({step['change_ns'] / step['before_ns']:+.1%})"
    )
    text += f" The largest changes are in {largest('category', 2)}."
    if kernel := largest("kernel", 1):
        text += f" Largest change by kernel: {kernel}."
    if len(after.ranks) > 1 and (rank := largest("rank", 1)):
        text += f" Largest change by rank: {rank}."
    text += " This is not a statistical test: two captures can differ by chance."
    if before.label != after.label:
        text += f" The earlier job had {before.label}, and this job has {after.label}."
    yield Finding("info", "change", text)
