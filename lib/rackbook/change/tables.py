"""A comparison as people read it: in a page, and in a pull request."""

import math
import re
from typing import TYPE_CHECKING, Any

import pandas as pd

from rackbook.change.analysis import Change
from rackbook.record.folder import write_text
from rackbook.record.result import load
from rackbook.record.secrets import Secrets
from rackbook.record.tables import case_name
from rackbook.report.columns import cell
from rackbook.report.display import Note, Table

if TYPE_CHECKING:
    from rackbook.run import Run

MARKDOWN = "comparison.md"
_MOST_IN_MARKDOWN = 25  # rows a table; GitHub takes 65,536 characters in a comment


def name_of(change: Change, row: Any) -> str:
    return f"{row.notebook}: " * (len(change.matches) > 1) + case_name(row)


def interval_of(row: Any) -> str:
    return f"{row.low:.2f} to {row.high:.2f}" if math.isfinite(row.high) else ""


def _verdicts(change: Change) -> pd.DataFrame:
    before, after = change.names
    rows = [
        {
            "verdict": row.note if pd.isna(row.verdict) else row.verdict,
            "case": name_of(change, row),
            "metric": row.metric,
            "unit": row.unit,
            before: row.before,
            after: row.after,
            "ratio": None if pd.isna(row.ratio) else f"{row.ratio:.3f}",
            "95% interval": interval_of(row) or None,
            "launches needed": row.launches_needed,
        }
        for row in change.cases.itertuples()
    ]
    return pd.DataFrame(rows).dropna(axis="columns", how="all")


def _differences(change: Change) -> pd.DataFrame:
    """A difference that several notebooks share is said once."""
    keys = ["kind", "name", "before", "after"]
    rows = change.differences.groupby(keys, sort=False)["notebook"].agg(", ".join).reset_index()
    return rows if len(change.matches) > 1 else rows[keys]


def verdict_table(change: Change) -> Table:
    return Table(_verdicts(change))


def difference_table(change: Change) -> Table | Note:
    if change.differences.empty:
        return Note("Nothing that was recorded differs.")
    return Table(_differences(change))


def save_markdown(change: Change, run: "Run") -> None:
    """Write `comparison.md`: the findings so far, the cases that changed, and what differed."""
    result = load(run.folder)
    lines = ["### Did it change?", ""]
    lines += [f"- **{found.level}** {_escaped(found.text)}" for found in result.findings]
    verdicts = _verdicts(change)
    if len(changed := verdicts[change.cases["verdict"].isin(["worse", "better"])]):
        verdicts = changed.dropna(axis="columns", how="all")
    for table in (verdicts, _differences(change)):
        lines += _markdown(table) if len(table) else []
    write_text(run.folder / MARKDOWN, Secrets(result.parameters).hide("\n".join(lines) + "\n"))


def _markdown(table: pd.DataFrame) -> list[str]:
    rows = [table.columns, *table.head(_MOST_IN_MARKDOWN).itertuples(index=False)]
    lines = [f"| {' | '.join(_escaped(cell(value)) for value in row)} |" for row in rows]
    lines.insert(1, "|---" * len(table.columns) + "|")
    rest = len(table) - _MOST_IN_MARKDOWN
    return ["", *lines, *(["", f"And {rest:,} more, in the report."] if rest > 0 else [])]


def _escaped(text: str) -> str:
    """Users' text as text. An underscore inside a word is harmless, and stays readable."""
    return re.sub(r"[\\`*\[\]<>|&$~#@!]|(?<!\w)_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
