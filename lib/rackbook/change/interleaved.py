"""Two points of an interleaved sweep, for the index."""

from dataclasses import replace
from typing import Any

from rackbook.change.analysis import Change
from rackbook.change.findings import explain
from rackbook.change.plots import plot_ratios
from rackbook.change.spec import Match
from rackbook.change.tables import verdict_table
from rackbook.record.result import Result
from rackbook.report.figures import Figure

# Each point reports its own failures and problems.
_SAID_ELSEWHERE = ("incomplete-run", "new-problem", "lasting-problem")


def contest(first: Result, other: Result) -> dict[str, Any]:
    """The verdicts of `rackbook compare`. But a worse setting is an answer here, and no problem."""
    a, b = (
        result.folder.path.name.removeprefix(f"{result.notebook}-") for result in (first, other)
    )
    change = Change([Match(first.notebook, first, other)], names=(a, b))
    title = f"{first.notebook}: {b} against {a}"
    findings = [
        replace(
            found,
            level="info" if found.level == "info" else "warning",
            text=f"{b} against {a}. {found.text}",
        )
        for found in explain(change)
        if found.code not in _SAID_ELSEWHERE and not found.code.startswith("noise-")
    ]
    table = verdict_table(change)._repr_html_()
    return {
        "title": title,
        "findings": findings,
        "plots": [(it.png(), it.alt) for it in [plot_ratios(change)] if isinstance(it, Figure)],
        "table": table,
    }
