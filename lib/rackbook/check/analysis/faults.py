"""Merging the findings of all stages into faults, each with one cause."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rackbook.check.analysis import coverage
from rackbook.check.analysis.causes import CAUSES, cause_of
from rackbook.check.analysis.coverage import Doubt
from rackbook.check.readers import Stage, Stages
from rackbook.inputs.paths import natural
from rackbook.record import failures
from rackbook.record.exclusion import read_exclude
from rackbook.record.findings import Finding


class Symptom(NamedTuple):
    stage: Stage | None  # None for a rule of the site
    finding: Finding

    @property
    def cause(self) -> str:
        of_gpus = self.stage and self.stage.notebook == "node_health"
        return (
            "compute"
            if of_gpus and self.finding.code == "all-slow"
            else cause_of(self.finding.code)
        )

    @property
    def nodes(self) -> set[str]:
        return self.stage.nodes_in(self.finding) if self.stage else set()


@dataclass(eq=False)
class Fault:
    """A cause, and its symptoms. It belongs to one `node`, or else to the cluster."""

    cause: str  # a key of CAUSES
    symptoms: list[Symptom]
    node: str | None = None
    # What it leaves of the speed, as a share of healthy. NaN if that is not known.
    compute_share: float = 1
    bandwidth_share: float = 1

    @property
    def title(self) -> str:
        words = CAUSES[self.cause]
        return f"{self.node} {words.of_node}" if self.node else words.of_cluster


@dataclass
class Diagnosis:
    stages: Stages
    faults: list[Fault]
    doubts: list[Doubt] = field(default_factory=list)

    @property
    def bad(self) -> list[str]:
        return sorted({fault.node for fault in self.faults if fault.node}, key=natural)

    def without_bad_nodes(self, stage: Stage) -> Stage | None:
        """The run of the same notebook on just the healthy nodes of this one, if there is one."""
        rest = stage.hosts.difference(self.bad)
        runs = self.stages.of(stage.notebook) if rest and rest != stage.hosts else []
        return next((run for run in runs if run.hosts == rest), None)

    @property
    def verdict(self) -> str:
        return "fail" if self.faults else "inconclusive" if self.doubts else "pass"


def diagnose(stages: Stages) -> Diagnosis:
    """Merge the stages' findings under their causes, and list what prevents a pass.

    The result has `verdict` (pass, fail or inconclusive), `faults`, `doubts` and the `bad` nodes.
    """
    broken = failures.broken([stage.result for stage in stages.all])
    symptoms = [Symptom(stage, it) for stage in stages.all for it in _problems(stage, broken)]
    bad = broken.union(*(read_exclude(stage.result.folder.path) for stage in stages.all))
    bad |= {node for it in symptoms if it.finding.code == "slow-rank" for node in it.nodes}
    faults = [
        _of_node(node, own)
        for node in sorted(bad, key=natural)
        if (own := [symptom for symptom in symptoms if _names(symptom, node, bad)])
    ]
    explained = [symptom for fault in faults for symptom in fault.symptoms]
    shared: dict[str, Fault] = {}
    for symptom in (symptom for symptom in symptoms if symptom not in explained):
        if causes := _explaining(symptom, faults, symptoms, stages):
            for fault in causes:
                fault.symptoms.append(symptom)
        else:
            shared.setdefault(symptom.cause, Fault(symptom.cause, [])).symptoms.append(symptom)
    faults += shared.values()
    if missed := [Symptom(None, rule) for rule in stages.rules if rule.level == "problem"]:
        faults.append(Fault("rule", missed))
    shares = coverage.node_shares(stages).to_dict("index")
    for fault in faults:
        _measure(fault, shares.get(fault.node, {}))
    return Diagnosis(stages, faults, list(coverage.doubts(stages, bad)))


def _problems(stage: Stage, broken: set[str]) -> Iterator[Finding]:
    result = stage.result
    if down := sorted((failures.blamed(result) & broken) - failures.without_gpus(result)):
        yield Finding("problem", "launch-failed", str(result.error), down)
    yield from (finding for finding in result.findings if coverage.is_fault(stage, finding))


def _names(symptom: Symptom, node: str, bad: set[str]) -> bool:
    """Whether a symptom is about this node. One that also names healthy nodes may be about them."""
    is_pair = symptom.finding.code.endswith("-pair") and len(symptom.nodes - bad) == 1
    return node in symptom.nodes and (symptom.nodes <= bad or is_pair)


def _of_node(node: str, symptoms: list[Symptom]) -> Fault:
    """A node is one fault. Its cause is the symptom that would explain the others."""
    order = list(CAUSES)
    symptoms = sorted(symptoms, key=lambda symptom: order.index(symptom.cause))
    return Fault(symptoms[0].cause, symptoms, node)


def _explaining(
    symptom: Symptom, faults: list[Fault], symptoms: list[Symptom], stages: Stages
) -> list[Fault]:
    """The faulty nodes that explain a symptom of a whole job, such as a slow all_reduce."""
    stage = symptom.stage
    if not stage or stage.notebook not in ("collectives", "training"):
        return []
    # Imported logs may not name their nodes.
    present = [fault for fault in faults if fault.node in stage.hosts or not stage.hosts]
    bad = {fault.node for fault in faults}
    fewest = 2 if symptom.cause == "network" else 1
    runs = stages.of(stage.notebook)
    without = [it for it in runs if len(it.hosts) >= fewest and not it.hosts & bad]
    if any(it.stage in without and it.cause == symptom.cause for it in symptoms):
        return []  # the healthy nodes show it too
    alike = [it for it in present if symptom.cause in {own.cause for own in it.symptoms}]
    # Any fault of a node can slow a job. But a slow node does not explain a wrong result.
    return alike or (present if without and symptom.cause in ("compute", "network") else [])


def _measure(fault: Fault, of_node: dict[str, float]) -> None:
    """Find out how much speed a fault leaves."""
    causes = {symptom.cause for symptom in fault.symptoms}
    stages = list({symptom.stage: None for symptom in fault.symptoms if symptom.stage})
    if not fault.node:
        if "compute" in causes:
            ratios = (it.table("devices", ["gemm_ratio"]) for it in stages)
            fault.compute_share = _lowest([rows["gemm_ratio"].min() for rows in ratios])
        if "network" in causes:
            fault.bandwidth_share = _lowest(list(map(coverage.bandwidth_share, stages)))
    elif "compute" in causes:
        ranks = [it.table("ranks", ["host", "slowdown"]) for it in stages]
        shares = [1 / it.loc[it["host"] == fault.node, "slowdown"].max() for it in ranks]
        fault.compute_share = _lowest([of_node.get("compute_share", math.nan), *shares])
    elif fault.cause in ("network", "setup"):
        # A fault such as a missing NVLink does not show in the pairs, so its effect is unknown.
        is_in_pairs = any(stage.notebook == "node_pairs" for stage in stages)
        is_in_pairs &= any(it.finding.code.startswith("slow-") for it in fault.symptoms)
        fault.bandwidth_share = _lowest([of_node["network_share"]] if is_in_pairs else [])


def _lowest(shares: list[float]) -> float:
    return min((min(1, share) for share in shares if share > 0), default=math.nan)
