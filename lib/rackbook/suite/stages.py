"""The stages of `rackbook check`, and which nodes each of them runs on.

Every decision is taken from the results on disk, so another job can continue a check.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rackbook.record import failures
from rackbook.record.exclusion import read_exclude
from rackbook.record.findings import Finding
from rackbook.record.result import Result, results_in
from rackbook.suite import catalog, expectations
from rackbook.suite.catalog import Notebook
from rackbook.suite.plan import PAGE, Plan
from rackbook.suite.points import Point

_MOST_ATTEMPTS = 5
_HEALTHY = "-healthy"
# In these stages every rank waits for the slowest, so one fault would hide any other.
_SYNCHRONOUS = ("collectives", "training")
# What a check changes in every preset of its stages: it needs one training job, and its traffic.
_STAGES: dict[str, dict[str, object]] = {
    "node_health": {},
    "node_pairs": {},
    "collectives": {"collectives": ["all_reduce", "all_gather", "reduce_scatter", "alltoall"]},
    "training": {"parallelism": "fsdp"},
    PAGE: {},
}


def notebooks() -> list[Notebook]:
    """The stages in order, and last the notebook that gives the verdict."""
    return [
        replace(
            stage, presets={name: it | _STAGES[stage.name] for name, it in stage.presets.items()}
        )
        for stage in catalog.select(list(_STAGES))
    ]


def rule_findings(plan: Plan) -> list[Finding]:
    """The outcome of each of the site's rules, for the notebook that gives the verdict."""
    *measuring, page = plan.points
    results = [result for stage in measuring for result in plan.results(stage)]
    results += [it for run in page.parameters.get("runs") or () for it in results_in(run).values()]
    return list(expectations.of_check(results, plan.expect))


def next_point(plan: Plan, stage: Point) -> Point | None:
    """What a stage has to run next, or None if it is complete."""
    own = sorted(plan.results(stage), key=lambda result: result.started)
    if stage.name == PAGE:
        return None if own else stage
    everything = [result for point in plan.points for result in plan.results(point)]
    broken = failures.broken(everything)
    healthy = [result for result in own if _HEALTHY in result.folder.path.name]
    whole = [result for result in own if result not in healthy]
    if not whole:
        return _attempt(stage, stage.name, [], broken)
    faulty = broken.union(*(read_exclude(result.folder.path) for result in everything))
    hosts = set(failures.hosts_of(whole[-1])) - broken
    needs_healthy = Path(stage.notebook).stem in _SYNCHRONOUS and hosts & faulty and hosts - faulty
    # If a faulty node is known, it explains a failure. Trying again with it would be in vain.
    may_retry = failures.lost(whole[-1]) or not needs_healthy
    if may_retry and (point := _attempt(stage, stage.name, whole, broken)):
        return point
    return _attempt(stage, stage.name + _HEALTHY, healthy, faulty) if needs_healthy else None


def _attempt(stage: Point, name: str, earlier: Sequence[Result], out: set[str]) -> Point | None:
    """The next attempt without the nodes `out`, unless the earlier ones have settled the matter.

    A lost node is left out at once. Any other node is left out only after it has failed twice. If
    the stage still fails then, the nodes are not the cause.
    """
    if earlier:
        last, suspects = earlier[-1], failures.blamed_twice(earlier) - out
        hosts = set(failures.hosts_of(last))
        if last.status != "failed" or not failures.blamed(last) or len(earlier) == _MOST_ATTEMPTS:
            return None
        if not failures.lost(last) and suspects and (suspects - hosts or len(hosts - suspects) < 2):
            return None
        if hosts and hosts <= out:
            return None
        name, out = f"{name}-retry{len(earlier)}", out | suspects
    excluded = {"exclude_nodes": sorted(out)} if out else {}
    return replace(stage, name=name, parameters=stage.parameters | excluded)
