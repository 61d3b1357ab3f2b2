"""`index.html`: every notebook of a run, with its status and its headline figures."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rackbook.errors import UsageError
from rackbook.launch import health
from rackbook.record.findings import Finding, at_most
from rackbook.record.folder import RunFolder, write_text
from rackbook.record.result import Result, load_all
from rackbook.report import environment
from rackbook.report.display import Table
from rackbook.report.junit import junit
from rackbook.report.templating import templates

_MOST_TABLES = 24


def write_index(
    run: RunFolder,
    order: Sequence[str],
    waiting: Mapping[str, str],
    judge: Callable[[Sequence[Result]], Iterable[Finding]],
) -> list[Finding]:
    """Write the index and `junit.xml`, and return what only shows across the results.

    `order` has the folders as planned, `waiting` says why one has no result, and `judge` adds
    findings once all have ended.
    """
    while True:
        stamps = _stamps(run)
        results = load_all(run.notebooks())
        places = {name: place for place, name in enumerate(order)}
        results.sort(key=lambda result: places.get(result.folder.path.name, len(order)))
        findings, figures = _across(results)
        over = not waiting and all(result.status != "running" for result in results)
        contests = list(_contests(results))
        findings = [*(judge(results) if over else ()), *findings]
        findings += [found for contest in contests for found in contest.pop("findings")]
        page = templates.get_template("index.html").render(
            title=f"rackbook run {run.path.resolve().name}",
            entries=[_entry(result, with_table=len(results) <= _MOST_TABLES) for result in results],
            waiting=waiting,
            findings=findings,
            plots=[(figure.png(), figure.alt) for figure in figures],
            comparisons=contests[:_MOST_TABLES],
        )
        write_text(run.index, page)
        write_text(run.junit, junit(results, waiting, findings))
        # Another job of this run may have ended meanwhile, and its index must not be undone.
        if _stamps(run) == stamps:
            return findings


def _stamps(run: RunFolder) -> list[tuple[str, str]]:
    return [(result.folder.path.name, result.status) for result in load_all(run.notebooks())]


def _contests(results: Sequence[Result]) -> Iterator[dict[str, Any]]:
    """Each interleaved point against the first of its sweep."""
    firsts: dict[str, Result] = {}
    for result in results:
        mark = result.environment.get("interleaved")
        if (
            mark
            and result.status != "running"
            and (first := firsts.setdefault(mark, result)) != result
        ):
            from rackbook.change.interleaved import contest

            yield contest(first, result)


def _entry(result: Result, *, with_table: bool) -> dict[str, Any]:
    entry = {"result": result, "where": environment.where(result.environment), "table": ""}
    if with_table and result.has_metrics:
        from rackbook.report import headlines

        try:
            if len(result.tables["metrics"]):
                entry["table"] = Table(headlines.table(result))._repr_html_()
        except UsageError as error:
            entry["where"] = str(error)
    return entry


def _across(results: Sequence[Result]) -> tuple[list[Finding], list[Any]]:
    sweeps: dict[tuple[str, ...], list[Result]] = {}
    peers: dict[str, list[Result]] = {}  # the same point on each node
    for result in (result for result in results if result.point and result.status != "running"):
        sweeps.setdefault((result.notebook, *result.point), []).append(result)
        if "node" in result.point:
            peers.setdefault(f"{result.notebook} {result.point | {'node': ''}}", []).append(result)
    findings: list[Finding] = []
    figures: list[Any] = []
    if any(result.has_metrics for result in results):
        from rackbook.report import headlines
    for alike in peers.values():
        # Each of them probed only itself.
        if nodes := [node for result in alike for node in result.environment.get("nodes", [])]:
            findings += health.differences(nodes)
            findings += health.silent_gpus(nodes, 0) if any(n["gpus"] for n in nodes) else []
        if measured := [result for result in alike if result.has_metrics]:
            findings += headlines.standing_out(measured)
    for points in sweeps.values():
        if measured := [result for result in points if result.has_metrics]:
            figures += headlines.sweep_figures(measured)
    return at_most(findings), figures
