"""The overall result: the step time, its change, and the one-sentence answer."""

from collections.abc import Iterator

from rackbook.nsight.analysis.activity import LABELS
from rackbook.nsight.analysis.numbering import REPEATED
from rackbook.nsight.analysis.profile import TIMES, Profile
from rackbook.nsight.findings import causes, caveats, damage
from rackbook.nsight.findings.wording import PERIODS, ms
from rackbook.nsight.readers import names
from rackbook.prose import count, listing, sentence
from rackbook.record.findings import Finding

_NOTABLE_COST = 0.1  # of a step


def answer(profile: Profile, ranked: list[causes.Cause], change: str) -> str:
    """`change` is the clause that compares the job with an earlier capture, or empty."""
    clauses = [change] if change else []
    if profile.step_ns > 0:
        # After the change, name only faults. Other causes may have been there before.
        worst = [c for c in ranked if c.level == "warning" and (c.is_fault or not change)][:1]
        late = [cause for cause in ranked if cause.code in ("late-rank", "held-up")]
        clauses += [cause.headline for cause in dict.fromkeys(worst + late[:1])]
        if len(late) > 1:
            clauses[-1] += f", and {len(late) - 1} more of the nodes also had late ranks"
        if not change:
            step = _step_time(profile) + (" on CPUs" if profile.on_cpu else "")
            # A cause that is not a fault already gives its share.
            if all(cause.is_fault for cause in worst) and not profile.has_gaps:
                shares = _shares(profile, without=("compute",))[:2]
                step += f" ({', '.join(shares) or 'almost all compute'})"
            clauses.append(step)
        clauses += [] if late else [_why_no_rank_is_named(profile)]
    if damaged := damage.headline(profile):
        clauses.insert(0, damaged)
    elif not clauses:
        clauses.append("the captures contain no GPU work, only calls and ranges on the host")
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
    clause = f"{PERIODS[profile.period]} takes {ms(profile.step_ns)}"
    if abs((median := profile.steps["total_ns"].median()) / profile.step_ns - 1) > 0.2:
        clause += f" on average, with a median of {ms(median)}"
    return clause


def _shares(profile: Profile, without: tuple[str, ...] = ()) -> list[str]:
    """The categories that take at least 0.5% of a step, largest first."""
    shares = (profile.steps[TIMES].mean() / profile.step_ns).set_axis(list(LABELS.values()))
    # As in the `metrics` table, compute includes the time that overlaps with communication.
    shares["compute"] = shares.pop(LABELS["compute"]) + shares.pop(LABELS["hidden"])
    shares = shares.drop(list(without))
    largest = shares[shares >= 0.005].sort_values(ascending=False)
    return [f"{share:.0%} {label}" for label, share in largest.items()]


def time_split(profile: Profile) -> Iterator[Finding]:
    if not profile.step_ns > 0:
        return
    text = sentence(f"with {profile.label}, {_step_time(profile)}: {listing(_shares(profile))}")
    if (hidden := profile.steps["hidden_ns"].mean()) >= 0.005 * profile.step_ns:
        text += f" Communication overlaps with {ms(hidden)} of the compute time."
    for name, time in profile.step_kernels["total_ns"].items():
        if not profile.is_communication(name):
            text += (
                f" The top compute kernel is {names.short(name)}, with {ms(time)} {profile.per}."
            )
            break
    yield Finding("info", "time-split", text)
