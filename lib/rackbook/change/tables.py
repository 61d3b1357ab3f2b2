"""A comparison as tables: for a page, and as Markdown for a pull request."""

import re
from typing import TYPE_CHECKING

from rackbook.change.analysis import Change
from rackbook.record.folder import write_text
from rackbook.record.result import load
from rackbook.record.secrets import Secrets
from rackbook.report.display import Table

if TYPE_CHECKING:
    from rackbook.run import Run

MARKDOWN = "comparison.md"
_MOST_IN_MARKDOWN = 25  # rows per table, because GitHub allows 65,536 characters per comment


def verdict_table(change: Change) -> Table:
    """Show the verdict of each case, the worst first.

    The table has both values, their ratio and its 95% interval. `.frame` is the numeric DataFrame.
    """
    cases = change.cases.assign(verdict=change.cases["verdict"].fillna(change.cases["note"]))
    cases[["low", "high"]] = cases[["low", "high"]].where(cases["high"] < float("inf"))
    columns = ["verdict", "name", "metric", "unit", "before", "after", "ratio", "low", "high"]
    headings = {"name": "case", "low": "95% low", "high": "95% high"}
    headings |= dict(zip(["before", "after"], change.names, strict=True))
    shown = cases[[*columns, "launches_needed"]].dropna(axis="columns", how="all")
    caption = "Each value is the geometric mean of the launches."
    return Table(shown.rename(columns=headings), caption, formats={"ratio": "{:.3f}".format})


def difference_table(change: Change) -> Table:
    """Show the parameters, variables, versions and hardware that differ between the two runs.

    A difference that several notebooks share is listed once.
    """
    keys = ["kind", "name", "before", "after"]
    rows = change.differences.groupby(keys, sort=False)["notebook"].agg(", ".join).reset_index()
    return Table(rows if change.matches[1:] else rows[keys], if_empty="No setting differs.")


def save_markdown(change: Change, run: "Run") -> None:
    """Write `comparison.md` into the run's folder, for a pull request.

    It has the run's answer and findings so far, the cases that changed, and what else differed.
    """
    result = load(run.folder)
    findings = (f"- **{found.level}** {_escaped(found.text)}" for found in result.findings)
    verdicts = verdict_table(change)
    if len(changed := verdicts.frame[change.cases["verdict"].isin(["worse", "better"])]):
        verdicts = Table(changed.dropna(axis="columns", how="all"), formats=verdicts.formats)
    parts = ["### Did it change?", _escaped(result.answer or ""), "\n".join(findings)]
    parts += map(_markdown, (verdicts, difference_table(change)))
    text = "\n\n".join(filter(None, parts)) + "\n"
    write_text(run.folder / MARKDOWN, Secrets(result.parameters).hide(text))


def _markdown(table: Table) -> str:
    if not len(table.frame):
        return ""
    cells = table.formatted().head(_MOST_IN_MARKDOWN).map(_escaped).rename(columns=_escaped)
    text: str = cells.to_markdown(index=False, disable_numparse=True)
    rest = len(table.frame) - _MOST_IN_MARKDOWN
    return f"{text}\n\nThe report has {rest:,} more rows." if rest > 0 else text


def _escaped(text: str) -> str:
    """Escape Markdown in a user's text. An underscore inside a word is harmless, so it stays."""
    return re.sub(r"[\\`*\[\]<>|&$~#@!]|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
