"""`index.html`: every notebook of a run, with its status and its headline figures."""

from collections.abc import Mapping, Sequence
from typing import Any

from rackbook.errors import UsageError
from rackbook.launch import health
from rackbook.record.folder import RunFolder, write_text
from rackbook.record.result import Finding, Result, at_most, load
from rackbook.report import environment
from rackbook.report.display import Table, templates

_MOST_TABLES = 24


def write_index(run: RunFolder, order: Sequence[str], waiting: Mapping[str, str]) -> list[Finding]:
    """Write the index, and return what only shows across its results.

    `order` has the folders as planned, and `waiting` says why one has no result.
    """
    while True:
        stamps = _stamps(run)
        results = [load(folder.path) for folder in run.notebooks()]
        places = {name: place for place, name in enumerate(order)}
        results.sort(key=lambda result: places.get(result.folder.path.name, len(order)))
        findings, figures = _across(results)
        page = templates.get_template("index.html").render(
            title=f"rackbook run {run.path.resolve().name}",
            entries=[_entry(result, with_table=len(results) <= _MOST_TABLES) for result in results],
            waiting=waiting,
            findings=findings,
            figures=figures,
        )
        write_text(run.index, page)
        # Another job of this run may have ended meanwhile, and its index must not be undone.
        if _stamps(run) == stamps:
            return findings


def _stamps(run: RunFolder) -> list[tuple[str, str]]:
    return [(folder.path.name, load(folder.path).status) for folder in run.notebooks()]


def _has_metrics(result: Result) -> bool:
    return (result.folder.tables / "metrics.parquet").exists()  # asked without importing pandas


def _entry(result: Result, *, with_table: bool) -> dict[str, Any]:
    entry = {"result": result, "where": environment.where(result.environment), "table": ""}
    if with_table and _has_metrics(result):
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
    if any(map(_has_metrics, results)):
        from rackbook.report import headlines
    for alike in peers.values():
        # Each of them probed only itself.
        if nodes := [node for result in alike for node in result.environment.get("nodes", [])]:
            findings += health.differences(nodes)
            findings += health.silent_gpus(nodes, 0) if any(n["gpus"] for n in nodes) else []
        if measured := list(filter(_has_metrics, alike)):
            findings += headlines.standing_out(measured)
    for points in sweeps.values():
        if measured := list(filter(_has_metrics, points)):
            figures += headlines.sweep_figures(measured)
    return at_most(findings), figures
