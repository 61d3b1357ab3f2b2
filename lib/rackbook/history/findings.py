"""The findings of a history, and its one-sentence answer."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from rackbook.change.differences import between, differences
from rackbook.history.analysis import Changes
from rackbook.inputs.paths import natural
from rackbook.inputs.units import format_number
from rackbook.prose import count, listing
from rackbook.record.findings import Finding, Level, at_most
from rackbook.record.result import Result
from rackbook.report.columns import metric_heading
from rackbook.stats.change_points import MIN_RUNS

_KINDS: dict[tuple[str, str], tuple[Level, str, str]] = {
    ("worse", "lasting"): ("problem", "regression", "It has not recovered."),
    ("worse", "ended"): ("info", "past-regression", "It has recovered since."),
    ("worse", "discontinued"): ("warning", "discontinued", "It was not measured again lately."),
}


def explain(found: Changes) -> list[Finding]:
    """Return the findings of a history, such as `regression`, one per date and direction."""
    return at_most([*_changes(found), *_outliers(found), *_gaps(found)])


def answer(found: Changes) -> str:
    """Answer "When did it change?" in one sentence. Pass the result to `run.answer`."""
    tested, changes = found.series.dropna(subset="noise"), found.changes
    if tested.empty:
        return (
            f"Inconclusive: no series has the {2 * MIN_RUNS} runs that are needed to find a change."
        )
    if len(lasting := changes.query("verdict == 'worse' and status == 'lasting'")):
        dates = listing(dict.fromkeys(lasting["date"].dt.strftime("%Y-%m-%d")), 3)
        cases = len(lasting.drop_duplicates(["notebook", "settings", "name", "metric"]))
        total = count(len(tested), "case")
        return f"Performance got worse on {dates} in {cases:,} of {total}, and has not recovered."
    if len(changes):
        last = changes.iloc[-1]
        sentence = (
            f"No regression is in effect; the last change was on {last['date']:%Y-%m-%d}, when "
            f"performance got {last['verdict']}"
        )
    else:
        sentence = (
            f"No lasting change was found in {count(len(tested), 'case')}, which typically vary by "
            f"{tested['noise'].median():.1%} between runs"
        )
    codes = {finding.code for finding in explain(found)}
    if "latest-run-worse" in codes:
        return f"{sentence}, but the latest run is unusually bad."
    if "no-value" in codes:
        return f"{sentence}, but some values of the latest run are not numbers."
    if "possible-regression" in codes:
        return f"{sentence}, but performance may have got worse."
    return f"{sentence}."


def _changes(found: Changes) -> Iterator[Finding]:
    events = found.changes[::-1].groupby(["command", "verdict", "status"], sort=False)
    for (_, verdict, status), rows in events:
        level, code, outlook = _KINDS.get((verdict, status), ("info", "improvement", ""))
        parts = [f"On {_when(rows)}, {_cases(rows, f'got {verdict}', 'before', 'after')}.", outlook]
        text = " ".join(filter(None, [*parts, _what_else(rows, found)]))
        yield Finding(level, code, text, _subjects(rows))
    suspects = found.possible.query("verdict == 'worse' and status == 'lasting'")
    for _, rows in suspects.groupby("command"):
        text = (
            f"On {_when(rows)}, {_cases(rows, 'may have got worse', 'before', 'after')}. "
            "Among this many cases, that could still be noise. More runs will decide."
        )
        yield Finding("warning", "possible-regression", text, _subjects(rows))


def _outliers(found: Changes) -> Iterator[Finding]:
    nights = found.outliers[::-1].groupby(["command", "verdict", "is_latest"], sort=False)
    for (_, verdict, is_latest), rows in nights:
        text = (
            f"On {_when(rows)}, {_cases(rows, f'measured {verdict} than usual', 'usual', 'value')}."
        )
        if is_latest:
            text += f" This counts as a change once it has lasted for {MIN_RUNS} runs."
        if is_latest and verdict == "worse":
            yield Finding("warning", "latest-run-worse", text, _subjects(rows))
        else:
            yield Finding("info", "outlier", text, _subjects(rows))


def _gaps(found: Changes) -> Iterator[Finding]:
    skipped = [
        Finding("warning", "skipped-run", f"Skipped {folder}: {reason}", [folder])
        for folder, reason in sorted(found.history.skipped.items(), reverse=True)
    ]
    yield from at_most(skipped, 3)
    if len(broken := found.series[~np.isfinite(found.series["latest"].astype(float))]):
        names = broken["notebook"] + ": " + broken["name"] + " " + broken["metric"]
        text = f"The latest run has a value that is not a number for {listing(names, 3)}."
        yield Finding("warning", "no-value", text, _subjects(broken))
    if len(short := found.series[found.series["noise"].isna()]):
        text = (
            f"{len(short):,} of {count(len(found.series), 'case')} have fewer than {2 * MIN_RUNS} "
            "runs with the same settings, and were not tested. Use `rackbook compare` for them."
        )
        yield Finding("warning", "too-few-runs", text, list(short["notebook"].unique()))


def _when(rows: pd.DataFrame) -> str:
    return f"{rows['date'].min():%Y-%m-%d %H:%M} UTC"


def _subjects(rows: pd.DataFrame) -> list[str]:
    """The nodes or GPUs that are affected, or else the cases."""
    return sorted(set(filter(None, rows["subject"])) or set(rows["case"]), key=natural)


def _cases(rows: pd.DataFrame, verb: str, old: str, new: str) -> str:
    """Count the cases, and describe the largest change, of a headline metric if there is one."""
    sizes = (rows[new] - rows[old]).abs() / (rows[new].abs() + rows[old].abs())
    row = rows.loc[(sizes + rows["x"].isna()).idxmax()]
    ratio = row[new] / row[old] if row[old] > 0 else math.nan
    values = f"from {format_number(row[old])} to {format_number(row[new])}"
    values += f" ({ratio - 1:+.0%})" if math.isfinite(ratio) else ""
    name = f"{row['name']}: {metric_heading(row['metric'], row['unit'])} went {values}"
    places = rows["notebook"] + (" (" + rows["settings"] + ")").replace(" ()", "")
    subjects = listing(sorted(set(filter(None, rows["subject"])), key=natural))
    where = f"of {listing(places.unique(), 3)}" + (f" on {subjects}" if subjects else "")
    return f"{count(len(rows), 'case')} {where} {verb}. {'For example, ' * (len(rows) > 1)}{name}"


def _what_else(rows: pd.DataFrame, found: Changes) -> str:
    results = found.history.results
    pairs = rows[["previous_run", "run"]].drop_duplicates().itertuples(index=False)
    items = dict.fromkeys(
        it for old, new in pairs for it in _differences(results[old], results[new])
    )
    if not items:
        return "No recorded version, variable or node changed at that time."
    return f"Also changed at that time: {listing(items, 8)}."


def _differences(before: Result, after: Result) -> Iterator[str]:
    old, new = ({it["host"]: it for it in r.environment.get("nodes", [])} for r in (before, after))
    for hosts, verb in ((new.keys() - old.keys(), "added"), (old.keys() - new.keys(), "removed")):
        if hosts:
            yield f"{listing(sorted(hosts, key=natural))} {verb}"
    shared = [it for it in differences(before, after) if it.name != "hosts"]
    # The parameters of one series differ only in ways that are unlikely to be the cause.
    for it in sorted(shared, key=lambda it: it.kind == "parameter" or it.name == "commit"):
        width = 10 if it.name == "commit" else None
        yield f"{it.name} from {it.before[:width]} to {it.after[:width]}"
    # A run records the versions of its first node as its own, but another node may differ.
    for host in sorted(old.keys() & new.keys(), key=natural):
        for it in between("version", old[host].get("versions", {}), new[host].get("versions", {})):
            if it not in shared:
                yield f"{it.name} from {it.before} to {it.after} on {host}"
