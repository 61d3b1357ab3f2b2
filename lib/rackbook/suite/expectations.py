"""Checking results against acceptance rules. A rule that cannot be checked never passes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from rackbook.errors import UsageError
from rackbook.inputs.units import format_number, unit_factor
from rackbook.prose import listing, squash, suggest
from rackbook.record.findings import Finding
from rackbook.record.result import Result
from rackbook.suite import catalog
from rackbook.suite.rules import Rule, parse

if TYPE_CHECKING:
    import pandas as pd

PREFIX = "expectation-"
MET, MISSED, UNMATCHED = "expectation-met", "expectation-missed", "expectation-unmatched"
_HOW_TO_FIX = " To fix it without measuring again, run `rackbook report RUN --expect RULE`."

# With one of these problems, the results that remain do not represent the whole run.
_DEAD_OR_INVALID = {
    *("launch-failed", "run-died", "unreadable-run", "incomplete", "failed-pair", "failed-node"),
    *("most-failed", "wrong-values", "wrong-output", "separate-copies"),
}


class _NoMatch(Exception):
    """The result does not have this metric, but another notebook of the run may."""


class _Absent(Exception):
    """The rule is valid for this notebook, but this run has no value for it."""


def outcomes(result: Result, rules: Sequence[str], *, only_notebook: bool) -> list[Finding]:
    """Return one finding per rule that applies to this result."""
    findings = []
    for rule in map(parse, () if result.status in ("skipped", "running") else rules):
        if rule.notebook and squash(rule.notebook) != squash(result.notebook):
            continue
        try:
            findings.append(_check(rule, result))
        except _Absent as error:
            findings.append(_missed(rule.text, str(error)))
        except UsageError as error:
            findings.append(_unmatched(rule.text, str(error)))
        except _NoMatch as error:
            if only_notebook or rule.notebook:
                # A run that died may lack anything, so the rule itself need not be wrong.
                outcome = _missed if _fault(result) else _unmatched
                findings.append(outcome(rule.text, str(error)))
    return findings


def judge(result: Result, rules: Sequence[str], *, only_notebook: bool) -> Result:
    """Put a finding for each rule at the head of a result, and of its report."""
    findings = outcomes(result, rules, only_notebook=only_notebook)
    earlier, result.findings = result.findings, []
    result.add(*findings, *(found for found in earlier if not found.code.startswith(PREFIX)))
    if result.findings != earlier:
        from rackbook.report.page import write_report

        result.save()
        write_report(result.folder)
    return result


def across(results: Sequence[Result], rules: Sequence[str]) -> Iterator[Finding]:
    """Report the rules that matched no result, or only some points of a sweep."""
    for rule in rules:
        judged = [r for r in results if any(_is_about(found, rule) for found in r.findings)]
        notebooks = {result.notebook for result in judged}
        spared = [r for r in results if r.notebook in notebooks and r.status == "passed"]
        if not judged:
            why = "no notebook of this run has this metric. Each metrics.csv lists the valid names."
            yield _unmatched(rule, why)
        elif names := [r.folder.path.name for r in spared if not any(r is j for j in judged)]:
            yield _missed(rule, f"{listing(names)} did not record it, but other sweep points did.")


def of_check(stages: Sequence[Result], rules: Sequence[str]) -> Iterator[Finding]:
    """Return each rule's worst outcome in the stages of a check.

    A rule that matches nothing is only a warning here, since it says nothing about the cluster.
    """
    passed = [stage for stage in stages if stage.status == "passed"]
    for rule in rules:
        found = [it for stage in passed for it in outcomes(stage, [rule], only_notebook=False)]
        by_code = {finding.code: finding for finding in reversed(found)}
        if outcome := by_code.get(MISSED) or by_code.get(MET):
            yield outcome
        else:
            why = "no stage that finished has this metric. Each metrics.csv lists the valid names."
            text = found[0].text if found else f"The rule `{rule}` matches no result: {why}"
            yield Finding("warning", UNMATCHED, text.removesuffix(_HOW_TO_FIX), [rule])


def has_invalid_rule(findings: Sequence[Finding]) -> bool:
    """Whether a rule matches nothing. If it matches one point of a sweep, it is valid for all."""
    outcomes = [found for found in findings if found.code.startswith(PREFIX)]
    valid = [found.subjects for found in outcomes if found.code != UNMATCHED]
    return any(found.subjects not in valid for found in outcomes)


def _is_about(finding: Finding, rule: str) -> bool:
    return finding.code.startswith(PREFIX) and finding.subjects[:1] == [rule]


def _missed(rule: str, why: str) -> Finding:
    return Finding("problem", MISSED, f"The rule `{rule}` is not met: {why}", [rule])


def _unmatched(rule: str, why: str) -> Finding:
    text = f"The rule `{rule}` matches no result: {why}{_HOW_TO_FIX}"
    return Finding("problem", UNMATCHED, text, [rule])


def _fault(result: Result) -> str | None:
    """Why the run's results cannot be accepted, if a part of it died or gave invalid results."""
    problems = {found.code for found in result.findings if found.level == "problem"}
    if codes := sorted(problems & _DEAD_OR_INVALID):
        return f"a part of the run failed ({listing(codes)})"
    return None if result.status == "passed" else f"the run has the status {result.status}"


def _optional(result: Result) -> dict[str, list[str]]:
    """The `cases` and `metrics` that the notebook declares as valid, even if a run lacks them."""
    shipped = [path for path in catalog.shipped() if path.stem == result.notebook]
    declared: dict[str, list[str]] = {"cases": [], "metrics": []}
    with suppress(UsageError):  # a folder may have no notebook
        declared |= catalog.read(shipped[0] if shipped else result.folder.notebook).optional
    return declared


def _metrics_named(typed: str, metrics: Iterable[str]) -> list[str]:
    names = list(dict.fromkeys(metrics))
    exact = [name for name in names if squash(name) == squash(typed)]
    return exact or [name for name in names if name.lower().startswith(f"{typed.lower()}_")]


def _select(rule: Rule, result: Result) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """The rows that a rule names, and all those of its cases."""
    from rackbook.record.tables import per_launch, x_label

    if not result.has_metrics:
        raise _NoMatch(f"{result.notebook} saved no metrics.")
    every = per_launch(result.tables["metrics"])
    cases = list(every["case"].unique())
    rows = of_cases = every[every["case"].isin([it for it in cases if _names(rule.case, it)])]
    metrics = list(rows["metric"].unique())
    if not (meant := _metrics_named(rule.metric, metrics)):
        optional = _optional(result)
        if rows.empty and not any(_names(rule.case, case) for case in optional["cases"]):
            raise _NoMatch(f"there is no case {rule.case!r}. {suggest(rule.case, cases[:50])}")
        has = f"It has {listing(metrics or cases, 20) or 'no results'}."
        if valid := _metrics_named(rule.metric, [*every["metric"], *optional["metrics"]]):
            where = "" if rule.case == "*" else f" for {rule.case}"
            raise _Absent(f"this run has no {valid[0]}{where}, and its report may say why. {has}")
        raise _NoMatch(f"this run has no metric {rule.metric!r}. {has}")
    if meant[1:]:
        raise UsageError(f"{rule.metric!r} could be {listing(meant)}. Name one.")
    rows = rows[rows["metric"] == meant[0]]
    if rule.x is None:
        return rows[rows["x"].isna()] if rows["x"].isna().any() else rows, of_cases
    # A size may have been rounded down to fit the ranks.
    near = rows[(rows["x"] - rule.x).abs() <= (rule.x / 100 if rule.x > 4096 else 0)]
    if near.empty:
        places = listing(map(x_label, sorted(rows["x"].dropna().unique())), 20) or "no x"
        raise _Absent(f"{meant[0]} was not measured at {x_label(rule.x)}, only at {places}.")
    exact = (near["x"] == rule.x).groupby([near["case"], near["subject"]]).transform("any")
    return near[(near["x"] == rule.x) | ~exact], of_cases


def _lacking(named: "pd.DataFrame", of_cases: "pd.DataFrame") -> tuple[list[str], list[str]]:
    """The subjects that lack a metric which their peers have, and the cases that lack it."""
    has = set(zip(named["case"], named["subject"], strict=True))
    akin = of_cases[of_cases["x"].isna().isin(set(named["x"].isna()))]
    rest = dict.fromkeys(
        key for key in zip(akin["case"], akin["subject"], strict=True) if key not in has
    )
    cases = set(named["case"])
    subjects = [f"{case}, {subject}" for case, subject in rest if case in cases and subject]
    return subjects, list(dict.fromkeys(case for case, _ in rest if case not in cases))


def _names(typed: str, case: str) -> bool:
    words = case.split()
    starts = (squash(" ".join(words[:end])) for end in range(1, len(words) + 1))
    is_glob = not set(typed).isdisjoint("*?")
    return fnmatchcase(case.lower(), typed.lower()) if is_glob else squash(typed) in starts


def _check(rule: Rule, result: Result) -> Finding:
    """For every result that the rule names, the median of the complete launches must meet it."""
    from rackbook.record.tables import case_name

    named, of_cases = _select(rule, result)
    subjects, cases = _lacking(named, of_cases)
    if cases and rule.x is None:
        optional = _optional(result)
        if named["metric"].iloc[0] in optional["metrics"]:
            subjects += [case for case in cases if case in (optional["cases"] or cases)]
    missed = [(-math.inf, f"{subject} does not have this metric") for subject in subjects]
    met, unsteady = [], False
    for _, rows in named.groupby(["case", "x", "subject"], sort=False, dropna=False):
        row = next(rows.itertuples())
        bound = rule.bound * (unit_factor(rule.unit, row.unit) if rule.unit else 1)
        values = rows.loc[rows["complete"], "value"]
        if values.empty or not all(map(math.isfinite, values)):
            lack = "no complete launch" if values.empty else "a value that is not a number"
            missed.append((-math.inf, f"{case_name(row)} has {lack}"))
            continue
        middle = values.median()
        text = f"{case_name(row)} has {_format_near(middle, bound)} {row.unit}".rstrip()
        if rule.holds(middle, bound):
            if short := sum(not rule.holds(value, bound) for value in values):
                text, unsteady = f"{text}, but {short} of its {len(values)} launches miss it", True
            met.append((-short or abs(middle - bound), text))
        else:
            missed.append((-abs(middle - bound), text))
    if missed:
        shown = [text for _, text in sorted(missed)]
        shown[3:] = [f"and {len(shown) - 3:,} more"] if shown[4:] else shown[3:]
        return _missed(rule.text, f"{'; '.join(shown)}.")
    fault = _fault(result) or (None if named["complete"].all() else "a launch is incomplete")
    if fault and named["metric"].iloc[0] != "failed":  # such a rule says how many may fail
        return _missed(rule.text, f"{fault}. The remaining results meet it: {min(met)[1]}.")
    closest = f" by all {len(met):,} results. Closest to the limit" if met[1:] else ""
    text = f"The rule `{rule.text}` is met{closest}: {min(met)[1]}."
    if cases and rule.case != "*":
        text += f" These cases do not have the metric, and were not checked: {listing(cases)}."
        unsteady = True
    return Finding("warning" if unsteady else "info", MET, text, [rule.text])


def _format_near(value: float, bound: float) -> str:
    """Format a value with enough digits that 399.7 does not look like a limit of 400."""
    text = format_number(value)
    return f"{value:,.7g}" if text == format_number(bound) else text
