"""A comparison in words."""

from collections.abc import Iterator

import pandas as pd

from rackbook.change.analysis import ORDER, SIDES, Change
from rackbook.change.tables import interval_of, name_of
from rackbook.inputs.units import format_number
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, at_most
from rackbook.record.result import Result
from rackbook.stats.variation import GOOD_LAUNCHES, MIN_LAUNCHES


def explain(change: Change) -> list[Finding]:
    """What changed, led by any reason why the two runs are not alike."""
    findings = [*_moved(change), *_health(change), *_unsettled(change), *_unmatched(change)]
    findings += [*_unusable(change), *_overall(change)]
    unlike = change.differences.query("kind == 'setup'").drop_duplicates(
        ["name", "before", "after"]
    )
    if len(unlike):
        what = listing((f"{r.name} ({r.before}, then {r.after})" for r in unlike.itertuples()), 8)
        text = f"These runs are not alike: they differ in {what}. Read each ratio as one between "
        # Findings stand in the order of their levels, and this must be read first.
        grave = any(finding.level == "problem" for finding in findings)
        findings.insert(
            0,
            Finding(
                "problem" if grave else "warning",
                "unlike-runs",
                f"{text}two setups, and not as a change in one.",
                list(unlike["name"]),
            ),
        )
    return at_most(findings)


def _with(change: Change, verdict: str) -> pd.DataFrame:
    return change.cases[change.cases["verdict"].isin([verdict])]


def _example(change: Change, rows: pd.DataFrame) -> str:
    row = next(rows.itertuples())
    interval = interval_of(row)
    return (
        f"{name_of(change, row)}, whose {row.metric} went from {format_number(row.before)} to "
        f"{format_number(row.after)} {row.unit}".rstrip()
        + f": {row.ratio:.2f} ×"
        + f" ({interval})" * bool(interval)
    )


def _moved(change: Change) -> Iterator[Finding]:
    total = count(change.cases["verdict"].notna().sum(), "case")
    for verdict, rows in (
        ("worse", _with(change, "worse")),
        ("better", _with(change, "better")[::-1]),
    ):
        if rows.empty:
            continue
        text = f"{len(rows):,} of {total} {'is' if len(rows) == 1 else 'are'} {verdict}"
        text += f"{', most of all' if len(rows) > 1 else ':'} {_example(change, rows)}."
        if len(others := rows["case"].unique()[1:]):
            text += f" So {'is' if len(others) == 1 else 'are'} {listing(others)}."
        cases = list(rows["case"].unique())
        if verdict == "worse":
            yield Finding("problem", "regression", text, cases)
        else:
            yield Finding("info", "improvement", text, cases)
    if change.cases["verdict"].isin(["worse", "better"]).any() and not change.is_interleaved:
        text = "The runs were made one after the other, so a drift of the machine would look the "
        text += "same. Where both can still be run, confirm with a sweep and --interleave."
        yield Finding("info", "not-interleaved", text)


def _health(change: Change) -> Iterator[Finding]:
    """Equal figures must not hide that the second run broke."""
    for name, before, after in change.matches:
        for side, result in zip(change.names, (before, after), strict=True):
            if result.status != "passed":
                broke = before.status == "passed"
                text = f"{name} ({side}) is {result.status}: {result.error or 'it has not ended.'}"
                text += " What it left incomplete gets no verdict."
                yield Finding("problem" if broke else "warning", "incomplete-run", text, [name])
        yield from _problems(f"{name} ({change.names[1]})", before, after)


def _problems(name: str, before: Result, after: Result) -> Iterator[Finding]:
    """Each problem of the second run, so that `same` is never read as `healthy`."""
    known = [found for found in before.findings if found.level == "problem"]
    for found in after.findings:
        if found.level != "problem" or found.text == after.error:
            continue
        alike = [old for old in known if old.code == found.code]
        subjects = [subject for old in alike for subject in old.subjects]
        if alike and all(subject in subjects for subject in found.subjects):
            text = f"{name} still has a problem: {found.text}"
            # Its figures may have moved, and the same nodes may form other pairs.
            same = max(alike, key=lambda old: sum(it in found.subjects for it in old.subjects))
            text += f" Before: {same.text}" * (same.text != found.text)
            yield Finding("warning", "lasting-problem", text, found.subjects)
        else:
            text = f"{name} has a new problem: {found.text}"
            if subjects:
                text += f" Before, one of this kind concerned {listing(dict.fromkeys(subjects))}."
            yield Finding("problem", "new-problem", text, found.subjects)


def _unsettled(change: Change) -> Iterator[Finding]:
    rows = _with(change, "inconclusive")
    launches = rows[["launches_before", "launches_after"]].min(axis="columns")
    if len(few := rows[launches < MIN_LAUNCHES]):
        text = (
            f"Inconclusive for {count(len(few), 'case')}, with only "
            f"{count(launches[few.index].max(), 'launch')} on a side. A verdict needs "
            f"{GOOD_LAUNCHES} launches on each, and none is given under "
            f"{MIN_LAUNCHES}. The worst ratio is that of {_example(change, few)}."
        )
        yield Finding("warning", "too-few-launches", text, list(few["case"].unique()))
    noisy, edge = rows.drop(few.index), 1 + change.tolerance
    beyond = (noisy["low"] > edge).where(noisy["better"] == "lower", noisy["high"] < 1 / edge)
    if len(likely := noisy[beyond.astype(bool)]):
        text = (
            f"Probably worse, but not proven: {count(len(likely), 'case')}, led by "
            f"{_example(change, likely)}. Among so many cases, some intervals miss by chance. Run "
            f"{likely['launches_needed'].min():,} launches a side or more before you sign off."
        )
        yield Finding("warning", "probably-worse", text, list(likely["case"].unique()))
    if len(noisy := noisy.drop(likely.index)):
        needed = noisy["launches_needed"].quantile(0.5, interpolation="higher")
        text = (
            f"Inconclusive for {count(len(noisy), 'case')}: these launches neither "
            f"prove nor rule out a change of {change.tolerance:.0%}. The worst ratio is that of "
            f"{_example(change, noisy)}. About {needed:,} launches a side would settle "
            f"{'it' if len(noisy) == 1 else 'half of them'}."
        )
        yield Finding("warning", "inconclusive", text, list(noisy["case"].unique()))
    seen: dict[tuple[str, str], Finding] = {}
    for _, *results in (
        change.matches if len(rows) > len(few) or len(_with(change, "worse")) else ()
    ):
        for side, result in zip(change.names, results, strict=True):
            seen |= {(side, f.code): f for f in result.findings if f.code.startswith("noise-")}
    for (side, code), found in seen.items():
        yield Finding("info", code, f"In {side}: {found.text}", found.subjects)


def _unmatched(change: Change) -> Iterator[Finding]:
    lone = (change.only_before, change.only_after)
    for side, called, results in zip(SIDES, change.names, lone, strict=True):
        rows = change.cases[change.cases["note"].isin([f"only {side}"])]
        names = [result.folder.path.name for result in results]
        names += dict.fromkeys(
            f"{name_of(change, row)} ({row.metric})" for row in rows.itertuples()
        )
        if names:
            text = f"Only {called} has {listing(names, 4)}, so that is not compared."
            yield Finding("warning", "one-side-only", text, names[:100])


def _unusable(change: Change) -> Iterator[Finding]:
    """Cases that both sides have, and one has no figure for."""
    rows = change.cases[~change.cases["note"].fillna("only").str.startswith("only")]
    for note, own in rows.groupby("note"):
        names = [f"{name_of(change, row)} ({row.metric})" for row in own.itertuples()]
        lost = note.endswith("after")
        text = f"No verdict for {listing(names, 4)}: {note}." + " See why in its report." * lost
        yield Finding(
            "problem" if lost else "warning", "no-figure", text, list(own["case"].unique())
        )


def _overall(change: Change) -> Iterator[Finding]:
    tally = change.cases["verdict"].value_counts()
    if tally.empty:
        text = "Nothing was compared: the runs have no complete case in common. Give two runs of "
        yield Finding("problem", "nothing-compared", f"{text}one notebook, with the same cases.")
        return
    text = listing(f"{tally[verdict]:,} {verdict}" for verdict in ORDER if verdict in tally)
    text = f"Of {count(tally.sum(), 'case')}: {text}."
    text += f" Same means within {change.tolerance:.0%}." * ("same" in tally)
    changed = change.differences.query("kind != 'setup'")["name"].unique()
    text += f" What differed: {listing(changed, 8)}." if len(changed) else ""
    yield Finding("info", "compared", text)
