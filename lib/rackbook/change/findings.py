"""The findings of a comparison, and its one-sentence answer."""

import math
from collections.abc import Iterator

import pandas as pd

from rackbook.change.analysis import ORDER, ROUNDED, SIDES, Change
from rackbook.inputs.units import format_number
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level, at_most
from rackbook.record.result import Result
from rackbook.stats.variation import GOOD_LAUNCHES, MIN_LAUNCHES


def explain(change: Change) -> list[Finding]:
    """Return the findings of a comparison, such as `regression` and `inconclusive`.

    If the two runs used different setups, the finding `unlike-runs` comes first.
    """
    findings = [*_changed(change), *_run_problems(change), *_inconclusive(change), *_noise(change)]
    findings += [*_one_side_only(change), *_no_verdict(change), *_totals(change)]
    setup = change.differences.query("kind == 'setup'").drop_duplicates(["name", *SIDES])
    if len(setup):
        what = listing((f"{r.name} ({r.before}, then {r.after})" for r in setup.itertuples()), 8)
        text = (
            f"The runs differ in {what}. Each ratio therefore compares two different setups, and "
            "does not show a change in one setup."
        )
        # Findings are sorted by level, and this one must be read first.
        has_problem = any(finding.level == "problem" for finding in findings)
        level: Level = "problem" if has_problem else "warning"
        findings.insert(0, Finding(level, "unlike-runs", text, list(setup["name"])))
    return at_most(findings)


def answer(change: Change) -> str:
    """Answer "Did it change?" in one sentence.

    Pass the result to `run.answer`.
    """
    worse, unclear, same, better = (len(_with(change, verdict)) for verdict in ORDER)
    total = count(worse + unclear + same + better, "case")
    if worse:
        sentence = f"Yes, performance is worse in {worse:,} of {total}"
        ratio = _with(change, "worse")["ratio"].iloc[0]
        if 0 < ratio < math.inf and (factor := max(ratio, 1 / ratio)) >= 2:
            sentence += f", by a factor of {'up to ' * (worse > 1)}{factor:,.1f}"
    elif better:
        sentence = f"Yes, performance is better in {better:,} of {total}"
    elif unclear:
        sentence = f"Inconclusive: more launches are needed for {unclear:,} of {total}"
    elif same:
        sentence = f"No, the results agree within {change.tolerance:.0%} in {total}"
    else:
        return _nothing_compared(change)
    if unclear and (worse or better):
        sentence += f" ({unclear:,} inconclusive)"
    levels = {finding.level for finding in (*_run_problems(change), *_no_verdict(change))}
    if "problem" in levels or any(match.after.has_problem for match in change.matches):
        return f"{sentence}, and the second run has a problem that needs attention."
    return f"{sentence}."


def _nothing_compared(change: Change) -> str:
    if change.cases["note"].isin([ROUNDED]).any():
        return "The values have too few digits to be compared."
    return "The runs have no complete case in common, so nothing could be compared."


def _with(change: Change, verdict: str) -> pd.DataFrame:
    return change.cases[change.cases["verdict"].isin([verdict])]


def _first_case(rows: pd.DataFrame) -> str:
    row = next(rows.itertuples())
    values = f"from {format_number(row.before)} to {format_number(row.after)} {row.unit}".rstrip()
    interval = f", 95% interval {row.low:.2f} to {row.high:.2f}" if math.isfinite(row.high) else ""
    return f"{row.name}, where {row.metric} went {values} ({row.ratio:.2f}×{interval})"


def _changed(change: Change) -> Iterator[Finding]:
    total = count(change.cases["verdict"].notna().sum(), "case")
    worse, better = _with(change, "worse"), _with(change, "better")[::-1]
    for verdict, rows in (("worse", worse), ("better", better)):
        if rows.empty:
            continue
        cases = list(rows["case"].unique())
        text = f"{len(rows):,} of {total} got {verdict}."
        text += f" The largest change is in {_first_case(rows)}."
        if cases[1:]:
            text += f" Also {verdict}: {listing(cases[1:])}."
        if (_fewest_launches(rows) < MIN_LAUNCHES).any():
            text += " There are few launches, but noise does not cause changes of this size."
        if verdict == "worse":
            yield Finding("problem", "regression", text, cases)
        else:
            yield Finding("info", "improvement", text, cases)
    if (len(worse) or len(better)) and not change.is_interleaved:
        text = (
            "The runs were made one after the other, so drift in the machine would also look like "
            "a change. If both setups can still run, confirm with `--sweep` and `--interleave`."
        )
        yield Finding("info", "not-interleaved", text)


def _run_problems(change: Change) -> Iterator[Finding]:
    """Equal results must not hide that the second run failed or found a problem."""
    for name, before, after in change.matches:
        for side, result in zip(change.names, (before, after), strict=True):
            if result.status != "passed":
                text = (
                    f"{name} ({side}) has the status {result.status}: "
                    f"{result.error or 'it has not ended.'} Its incomplete cases get no verdict."
                )
                is_new = before.status == "passed"
                yield Finding("problem" if is_new else "warning", "incomplete-run", text, [name])
        yield from _problems(f"{name} ({change.names[1]})", before, after)


def _problems(name: str, before: Result, after: Result) -> Iterator[Finding]:
    """Repeat each problem of the second run, so that `same` is never read as healthy."""
    known = [found for found in before.findings if found.level == "problem"]
    for found in after.findings:
        if found.level != "problem" or found.text == after.error:
            continue
        alike = [old for old in known if old.code == found.code]
        subjects = [subject for old in alike for subject in old.subjects]
        if alike and all(subject in subjects for subject in found.subjects):
            text = f"{name} still has a problem: {found.text}"
            # Its numbers may have changed, and the same nodes may form other pairs.
            same = max(alike, key=lambda old: sum(it in found.subjects for it in old.subjects))
            if same.text != found.text:
                text += f" Before: {same.text}"
            yield Finding("warning", "lasting-problem", text, found.subjects)
        else:
            text = f"{name} has a new problem: {found.text}"
            if subjects:
                text += f" The first run had this problem with {listing(dict.fromkeys(subjects))}."
            yield Finding("problem", "new-problem", text, found.subjects)


def _fewest_launches(rows: pd.DataFrame) -> pd.Series:
    return rows[["launches_before", "launches_after"]].min(axis="columns")


def _inconclusive(change: Change) -> Iterator[Finding]:
    rows = _with(change, "inconclusive")
    if len(few := rows[_fewest_launches(rows) < MIN_LAUNCHES]):
        text = (
            f"There are too few launches for a verdict on {count(len(few), 'case')}: one run has "
            f"only {_fewest_launches(few).max()}. The minimum is {MIN_LAUNCHES} per run, and "
            f"{GOOD_LAUNCHES} are recommended. The worst ratio is in {_first_case(few)}."
        )
        yield Finding("warning", "too-few-launches", text, list(few["case"].unique()))
    noisy, edge = rows.drop(few.index), 1 + change.tolerance
    beyond = (noisy["low"] > edge).where(noisy["better"] == "lower", noisy["high"] < 1 / edge)
    if len(likely := noisy[beyond.astype(bool)]):
        text = (
            f"{count(len(likely), 'case')} probably got worse, but among so many cases this could "
            f"be chance. The worst is {_first_case(likely)}. Repeat both runs with at least "
            f"{likely['launches_needed'].min():,} launches before you accept the change."
        )
        yield Finding("warning", "probably-worse", text, list(likely["case"].unique()))
    if len(noisy := noisy.drop(likely.index)):
        needed = noisy["launches_needed"].quantile(0.5, interpolation="higher")
        text = (
            f"In {count(len(noisy), 'case')}, the launches vary too much to confirm or rule out a "
            f"change of {change.tolerance:.0%}. The worst ratio is in {_first_case(noisy)}. About "
            f"{needed:,} launches per run would give a verdict for "
            f"{'it' if len(noisy) == 1 else 'half of these cases'}."
        )
        yield Finding("warning", "inconclusive", text, list(noisy["case"].unique()))


def _noise(change: Change) -> Iterator[Finding]:
    """Repeat the known causes of noise, if noise may explain a verdict."""
    has_enough_launches = _fewest_launches(_with(change, "inconclusive")) >= MIN_LAUNCHES
    if not (has_enough_launches.any() or len(_with(change, "worse"))):
        return
    causes: dict[tuple[str, str], Finding] = {}
    for _, *results in change.matches:
        for side, result in zip(change.names, results, strict=True):
            causes |= {(side, f.code): f for f in result.findings if f.code.startswith("noise-")}
    for (side, code), found in causes.items():
        yield Finding("info", code, f"In the run `{side}`: {found.text}", found.subjects)


def _one_side_only(change: Change) -> Iterator[Finding]:
    unpaired = (change.only_before, change.only_after)
    for side, label, results in zip(SIDES, change.names, unpaired, strict=True):
        rows = change.cases[change.cases["note"].isin([f"only {side}"])]
        names = [result.folder.path.name for result in results]
        names += dict.fromkeys(f"{row.name} ({row.metric})" for row in rows.itertuples())
        if names:
            text = f"Not compared, because only the run `{label}` has it: {listing(names, 4)}."
            yield Finding("warning", "one-side-only", text, names[:100])


def _no_verdict(change: Change) -> Iterator[Finding]:
    """Cases that both runs have, but for which one run has no usable value."""
    rows = change.cases[~change.cases["note"].isin(["only before", "only after", ROUNDED])]
    for note, own in rows.groupby("note"):
        names = [f"{row.name} ({row.metric})" for row in own.itertuples()]
        text = f"No verdict for {listing(names, 4)}: the result is {note}."
        cases = list(own["case"].unique())
        if note.endswith("after"):
            yield Finding("problem", "no-figure", f"{text} See the second run's report.", cases)
        else:
            yield Finding("warning", "no-figure", text, cases)


def _totals(change: Change) -> Iterator[Finding]:
    tally = change.cases["verdict"].value_counts()
    if tally.empty:
        text = f"{_nothing_compared(change)} Name two runs of one notebook, with the same cases."
        yield Finding("problem", "nothing-compared", text)
        return
    verdicts = listing(f"{tally[verdict]:,} {verdict}" for verdict in ORDER if verdict in tally)
    text = f"Verdicts for {count(tally.sum(), 'case')}: {verdicts}."
    if "same" in tally:
        text += f' "Same" means within {change.tolerance:.0%}.'
    if len(changed := change.differences.query("kind != 'setup'")["name"].unique()):
        text += f" These settings differ: {listing(changed, 8)}."
    yield Finding("info", "compared", text)
