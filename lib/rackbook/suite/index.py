"""`index.html`: the outcomes of a run, its failures and problems, and each answer.

pandas and seaborn take a second to import, so they are loaded only if there is something to show.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rackbook.errors import UsageError
from rackbook.launch import health
from rackbook.record.findings import Finding, at_most
from rackbook.record.folder import RunFolder, write_text
from rackbook.record.result import Result, load_all
from rackbook.report import environment, outcomes
from rackbook.report.display import Table
from rackbook.report.junit import junit
from rackbook.report.outcomes import MOST_IN_FULL
from rackbook.report.templating import templates


@dataclass
class _Overview:
    """What only shows when the results of a run are seen together."""

    findings: list[Finding] = field(default_factory=list)
    plots: list[Any] = field(default_factory=list)
    comparisons: list[dict[str, Any]] = field(default_factory=list)
    rankings: list[Any] = field(default_factory=list)


def write_index(
    run: RunFolder,
    order: Sequence[str],
    waiting: Mapping[str, str],
    judge: Callable[[Sequence[Result]], Iterable[Finding]],
) -> list[Finding]:
    """Write the index and `junit.xml`, and return the findings that involve several results.

    `order` has the folder names as planned. `waiting` says why a folder has no result yet. `judge`
    adds findings once every notebook has ended.
    """
    positions = {name: position for position, name in enumerate(order)}
    while True:
        statuses = _statuses(run)
        results = load_all(run.notebooks())
        results.sort(key=lambda result: positions.get(result.folder.path.name, len(order)))
        ended = [result for result in results if result.status != "running"]
        overview = _Overview(list(judge(results)) if ended == results and not waiting else [])
        _add_nodes(overview, ended)
        _add_sweeps(overview, ended)
        _add_rankings(overview, run, results)
        _add_interleaved(overview, ended)
        page = templates.get_template("index.html").render(
            title=f"rackbook run {run.path.resolve().name}",
            tally=outcomes.tally(results, len(waiting), overview.findings),
            urgent=[{"result": result} for result in outcomes.urgent(results)],
            entries=[_entry(result, in_full=len(results) <= MOST_IN_FULL) for result in results],
            most=MOST_IN_FULL,
            waiting=waiting,
            **vars(overview),
        )
        if run.is_read_only:  # such as an archive, or another user's run
            return overview.findings
        write_text(run.index, page)
        write_text(run.junit, junit(results, waiting, overview.findings))
        # Another job of this run may have ended meanwhile, and its index must not be overwritten.
        if _statuses(run) == statuses:
            return overview.findings


def _statuses(run: RunFolder) -> list[tuple[str, str]]:
    return [(result.folder.path.name, result.status) for result in load_all(run.notebooks())]


def _entry(result: Result, *, in_full: bool) -> dict[str, Any]:
    entry = {"result": result, "where": environment.where(result.environment), "table": ""}
    if in_full and result.has_metrics:
        from rackbook.report import headlines

        try:
            if len(result.tables["metrics"]):
                entry["table"] = Table(headlines.table(result))._repr_html_()
        except UsageError as error:
            entry["where"] = str(error)
    return entry


def _add_nodes(overview: _Overview, results: Sequence[Result]) -> None:
    """Under --each-node, compare the nodes. Each result has probed and measured only its own."""
    peers: dict[str, list[Result]] = {}
    for result in (result for result in results if "node" in result.point):
        peers.setdefault(f"{result.notebook} {result.point | {'node': ''}}", []).append(result)
    findings: list[Finding] = []
    for group in peers.values():
        from rackbook.suite.outliers import standing_out

        if nodes := [node for result in group for node in result.environment.get("nodes", [])]:
            findings += health.differences(nodes)
            findings += health.silent_gpus(nodes, 0) if any(n["gpus"] for n in nodes) else []
        if measured := [result for result in group if result.has_metrics]:
            findings += standing_out(measured)
    overview.findings += at_most(findings)


def _add_sweeps(overview: _Overview, results: Sequence[Result]) -> None:
    sweeps: dict[tuple[str, ...], list[Result]] = {}
    for result in (result for result in results if result.point and result.has_metrics):
        sweeps.setdefault((result.notebook, *result.point), []).append(result)
    for points in sweeps.values():
        from rackbook.report.sweep_plots import sweep_plots

        overview.plots += _images(lambda points=points: sweep_plots(points))


def _add_rankings(overview: _Overview, run: RunFolder, results: Sequence[Result]) -> None:
    if any(result.point and result.has_metrics for result in results):
        from rackbook.suite.recommendation import sections

        overview.rankings, findings = sections(run, results)
        overview.findings += findings


def _add_interleaved(overview: _Overview, results: Sequence[Result]) -> None:
    if not (points := [result for result in results if result.environment.get("interleaved")]):
        return
    from rackbook.change import interleaved, plots, tables

    for change in interleaved.changes(points):
        overview.findings += interleaved.findings(change)
        if len(overview.comparisons) < MOST_IN_FULL:
            overview.comparisons.append(
                {
                    "title": f"{change.matches[0].name}: {interleaved.title(change)}",
                    "plots": _images(lambda change=change: [plots.plot_ratios(change)]),
                    "table": tables.verdict_table(change)._repr_html_(),
                }
            )


def _images(draw: Callable[..., Iterable[Any]]) -> list[tuple[str, str, int]]:
    """Draw figures without a display, and return the PNG, alternative text and width of each."""
    import matplotlib as mpl

    from rackbook.report.plots import as_image

    mpl.use("agg")
    return [as_image(figure) for figure in draw() if hasattr(figure, "savefig")]
