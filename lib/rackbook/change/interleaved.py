"""Comparing the points of an interleaved sweep, for the index."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rackbook.change.analysis import Change
from rackbook.change.findings import explain
from rackbook.change.spec import Match
from rackbook.record.findings import Finding
from rackbook.record.result import Result

# Each point reports its own failures and problems.
_REPORTED_BY_THE_POINT = ("incomplete-run", "new-problem", "lasting-problem", "noise-")


def changes(results: Sequence[Result]) -> Iterator[Change]:
    """Compare each interleaved point with the first point of its sweep."""
    firsts: dict[str, Result] = {}
    for result in results:
        first = firsts.setdefault(result.environment["interleaved"], result)
        if first is not result:
            names = _point_name(first), _point_name(result)
            yield Change([Match(first.notebook, first, result)], names=names)


def _point_name(result: Result) -> str:
    return result.folder.path.name.removeprefix(f"{result.notebook}-")


def title(change: Change) -> str:
    return f"{change.names[1]} compared with {change.names[0]}"


def findings(change: Change) -> list[Finding]:
    """The findings of `rackbook compare`. Here a worse setting is an answer, not a problem."""
    return [
        replace(
            found,
            level="info" if found.level == "info" else "warning",
            text=f"{title(change)}: {found.text}",
        )
        for found in explain(change)
        if not found.code.startswith(_REPORTED_BY_THE_POINT)
    ]
