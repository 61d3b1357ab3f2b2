"""Counting and ordering the outcomes of a run, for its index and for the terminal."""

from collections import Counter
from collections.abc import Sequence

from rackbook.prose import count, listing
from rackbook.record.findings import Finding
from rackbook.record.result import Result

MOST_IN_FULL = 24  # with more results, only those that need attention are shown in full

_URGENT = ["failed", "interrupted", "with problems"]
_KINDS = [*_URGENT, "inconclusive", "running", "not run", "skipped", "passed"]


def _kind(result: Result) -> str:
    return "with problems" if result.status == "passed" and result.has_problem else result.outcome


def urgent(results: Sequence[Result]) -> list[Result]:
    """The results that need attention, with the failures first."""
    found = [result for result in results if _kind(result) in _URGENT]
    return sorted(found, key=lambda result: _KINDS.index(_kind(result)))


def tally(results: Sequence[Result], waiting: int, across: Sequence[Finding]) -> str:
    """One sentence, such as "6 results: 1 failed and 5 passed."."""
    counts = Counter(map(_kind, results)) + Counter({"not run": waiting})
    problems = sum(finding.level == "problem" for finding in across)
    words = {"passed": "without problems"} if counts["with problems"] else {}
    words |= {"passed": "finished"} if problems else {}
    parts = listing(f"{counts[it]:,} {words.get(it, it)}" for it in _KINDS if counts[it])
    together = f" The run as a whole has {count(problems, 'problem')}." if problems else ""
    return f"{count(counts.total(), 'result')}: {parts}.{together}"
