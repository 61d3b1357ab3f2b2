"""The stages of `rackbook check`, and which nodes each of them runs on.

Every decision is taken from the results on disk, so another job can continue a check.
"""

from collections import Counter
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
_STAGES = ("node_health", "node_pairs", *_SYNCHRONOUS, PAGE)

# A check needs only the collectives of a training job, and few repeats.
_ALWAYS: dict[str, dict[str, object]] = {
    "collectives": {"collectives": ["all_reduce", "all_gather", "reduce_scatter"], "launches": 1},
    "training": {"launches": 1},
}
_FULL: dict[str, dict[str, object]] = {"collectives": {"iterations": 20, "launches": 2}}
# For parameters that neither the preset nor the user has set. GPUs need large messages and a real
# model to show their speed. On CPUs the links may be a thousand times slower, and steps are noisy.
_BY_DEVICE: dict[tuple[str, str], dict[str, object]] = {
    ("collectives", "cuda"): {"max_bytes": 4 << 30},
    ("collectives", "cpu"): {"max_bytes": 4 << 20, "warmup": 0, "iterations": 3},
    ("training", "cuda"): {"model": "1B", "sequence_length": 2048, "batch_size": 2},
    ("training", "cpu"): {"parallelism": "fsdp", "iterations": 20},
}


def notebooks() -> list[Notebook]:
    """The stages in order, and last the notebook that gives the verdict."""
    stages = []
    for stage in catalog.select(_STAGES):
        presets = {name: it | _ALWAYS.get(stage.name, {}) for name, it in stage.presets.items()}
        presets["full"] = presets.get("full", {}) | _FULL.get(stage.name, {})
        stages.append(replace(stage, presets=presets))
    return stages


def _sized(stage: Point, earlier: Sequence[Result]) -> Point:
    """Fit a stage to the devices that the earlier stages found."""
    if stage.name == "node_pairs" and (per_node := stage.parameters["link_gbit_s"]):
        # In a check this is the total of a node, as for the collectives. node_pairs needs a rail's.
        placed = (result.environment.get("ranks", []) for result in earlier)
        counts = [Counter(rank["host"] for rank in ranks) for ranks in placed]
        rails = max((number for per_host in counts for number in per_host.values()), default=1)
        return stage.with_values(link_gbit_s=per_node / rails)
    device = next(filter(None, (result.environment.get("device") for result in earlier)), "")
    values = _BY_DEVICE.get((stage.name, device), {})
    if "model" in stage.given and "model" in values:  # this batch may not fit with another model
        return stage
    unset = {name: value for name, value in values.items() if name not in stage.given}
    return stage.with_values(**unset)


def rule_findings(plan: Plan) -> list[Finding]:
    """The outcome of each of the site's rules, for the notebook that gives the verdict."""
    *measuring, page = plan.points
    results = plan.results(*measuring)
    results += [it for run in page.parameters.get("runs") or () for it in results_in(run).values()]
    return list(expectations.of_check(results, plan.expect))


def next_point(plan: Plan, stage: Point) -> Point | None:
    """What a stage has to run next, or None if it is complete."""
    own = sorted(plan.results(stage), key=lambda result: result.started)
    if stage.name == PAGE:
        return None if own else stage
    everything = plan.results(*plan.points)
    stage, broken = _sized(stage, everything), failures.broken(everything)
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
